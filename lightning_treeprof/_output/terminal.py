"""Prints lines, in colour where there is a terminal or a notebook."""

import sys
from collections.abc import Sequence

from .._render.lines import Line

_ASCII = str.maketrans({"├": "|", "└": "`", "│": "|", "─": "-"})


def show(lines: Sequence[Line], *, color: bool | None = None) -> None:
    if not lines or sys.stdout is None:
        return
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    texts = [_encodable(line.text, encoding) for line in lines]
    is_terminal = getattr(sys.stdout, "isatty", lambda: False)()
    if not (color if color is not None else is_terminal or "ipykernel" in sys.modules):
        print("\n".join(texts), flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    forced = {"force_terminal": True, "color_system": "standard", "no_color": False} if color else {}
    styled = Text("\n").join(Text(text, style=line.style) for text, line in zip(texts, lines, strict=True))
    Console(**forced).print(styled, soft_wrap=True)  # type: ignore[arg-type]


def _encodable(text: str, encoding: str) -> str:
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text
