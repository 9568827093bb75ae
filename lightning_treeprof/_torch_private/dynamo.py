"""Why Dynamo is compiling a function again."""

import re
import sys
from types import CodeType

from . import _find

# In `0/1: tensor 'x' size mismatch at index 0  # where the guard comes from`.
_GUARD = re.compile(r"(?:[!\d/_]+: )?(.*?)(?: +#.*)?$", re.MULTILINE)
_MAX_LENGTH = 200


def is_recompilation(arguments: object) -> bool:
    """Whether a compile callback's id, `frame/attempt`, is of a frame that was compiled before."""
    is_of_a_graph = _find(arguments, "callback_trigger.name") in ("DYNAMO", "LAZY_BACKWARD")
    return is_of_a_graph and re.search(r"/[1-9]\d*$", str(_find(arguments, "compile_id", ""))) is not None


def failed_guard(arguments: object) -> tuple[str | None, CodeType | None]:
    """As a recompilation starts: the guard that failed, and whose it was. Fallback: neither is known."""
    if _find(arguments, "callback_trigger.name") != "DYNAMO":
        return None, None
    utils = sys.modules.get("torch._dynamo.utils")
    context = _find(utils, "get_metrics_context", lambda: None)()
    reason = _find(context, "_metrics", {}).get("recompile_reason")
    if not isinstance(reason, str) or (match := _GUARD.match(reason)) is None:
        return None, None
    failures = list(_find(utils, "guard_failures", {}).items())
    code = next((code for code, reasons in reversed(failures) if reason in reasons), None)
    return match[1][:_MAX_LENGTH] or None, code if isinstance(code, CodeType) else None
