"""NVTX colours: a name, an ARGB integer, or an index into the palette."""

import re

from .. import _checks as check

_NAMED = {
    "green": 0x008000,
    "blue": 0x0000FF,
    "yellow": 0xFFFF00,
    "magenta": 0xFF00FF,
    "cyan": 0x00FFFF,
    "red": 0xFF0000,
    "white": 0xFFFFFF,
    "orange": 0xFFA500,
    "purple": 0x800080,
    "darkgreen": 0x006400,
    "pink": 0xFFC0CB,
    "brown": 0xA52A2A,
    "gray": 0x808080,
    "grey": 0x808080,
    "black": 0x000000,
}
_PALETTE = list(_NAMED.values())[:12]
_OPAQUE = 0xFF000000


def resolve(color: str | int | None, color_id: int | None) -> int | None:
    if color is not None and color_id is not None:
        raise ValueError(f"give color or color_id, not both; got color={color!r} and color_id={color_id!r}")
    if color_id is not None:
        return _OPAQUE | _PALETTE[check.integer("color_id", color_id, 0) % len(_PALETTE)]
    if color is None:
        return None
    if not isinstance(color, str):
        return check.integer("color", color, 0, 0xFFFFFFFF)
    if re.fullmatch("#[0-9a-fA-F]{6}", color):
        return _OPAQUE | int(color[1:], 16)
    if color.lower() not in _NAMED:
        raise ValueError(
            check.complaint("color", color, f"an ARGB integer, '#rrggbb' or one of {', '.join(_NAMED)}")
        )
    return _OPAQUE | _NAMED[color.lower()]
