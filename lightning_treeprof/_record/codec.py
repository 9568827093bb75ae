"""A record as one line of JSON, and back. msgspec checks it against the types in `model`."""

import contextlib
import json
import re
from typing import Any

import msgspec

from . import format1
from .model import MAX_DEPTH, MAX_ENTRIES, Head, Record, Tree

FORMAT = 2
MAX_PATH_NAMES = 50_000_000

_LAYOUTS: dict[int, type[Record]] = {1: format1.Record, FORMAT: Record}
_PREFIX = b'{"treeprof":'
_STARTS = {b"%s%d," % (_PREFIX, version): layout for version, layout in _LAYOUTS.items()}
_TYPES = {"int": "an integer", "float": "a number", "str": "a string", "bool": "true or false"}
_TYPES |= {"array": "a list", "object": "an object"}


class ReportError(ValueError):
    """A file is not a report that this release can read."""


class TornError(ReportError):
    """A line starts as a record does, and may have been cut short."""


def encode(record: Record) -> bytes:
    try:
        fields = msgspec.json.encode(record)
    except UnicodeEncodeError:  # A name may hold a lone surrogate, which only `json` writes and reads.
        fields = json.dumps(msgspec.to_builtins(record), separators=(",", ":")).encode()
    return b"%s%d,%s" % (_PREFIX, FORMAT, fields[1:])


def peek(line: bytes) -> Head | None:
    """Which record a line holds, if it starts and ends as `encode` leaves it. The rest is not checked."""
    end = line.find(b',"trees":', 0, 1000)
    if end > 0 and line[: len(_PREFIX) + 2] in _STARTS and line.endswith(b"}"):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(line[:end] + b"}", type=Head)
    return None


def decode(line: bytes) -> Record:
    record = None
    if layout := _STARTS.get(line[: len(_PREFIX) + 2]):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            record = msgspec.json.decode(line, type=layout)
    record = record or _convert(_parse(line))
    for tree in (*record.trees, *filter(None, [record.latest])):
        _check_tree(tree)
    for span in record.trace.spans if record.trace else ():
        named = span.name, span.category, span.track
        if record.trace and not 0 <= min(named) <= max(named) < len(record.trace.names):
            raise ReportError(f"a trace span names something that is not listed: {span}")
    return format1.migrate(record) if isinstance(record, format1.Record) else record


def _parse(line: bytes) -> Any:
    """The slow way in, for a line that was saved by another program or has a fault to explain."""
    try:
        return json.loads(line.decode("utf-8-sig"))
    except RecursionError:
        cause = "nested too deeply"
    except UnicodeError:
        cause = "the file is not UTF-8"
    except ValueError as error:
        cause = "it has NUL bytes, so the file is damaged or not UTF-8" if b"\0" in line else str(error)
    is_torn = _PREFIX.startswith(line[: len(_PREFIX)]) and not cause.startswith(("nested", "Extra data"))
    raise (TornError if is_torn else ReportError)(f"not a line of JSON ({cause}): {line[:40]!r}")


def _convert(data: Any) -> Record:
    if not isinstance(data, dict) or "treeprof" not in data:
        raise ReportError("not a treeprof record (it has no 'treeprof' format number)")
    version = data["treeprof"]
    if type(version) is not int or version < 1:
        raise ReportError(f"the format number must be a positive integer, got {version!r:.60}")
    if version > FORMAT:
        raise ReportError(f"format {version} is newer than this release reads ({FORMAT}); please upgrade")
    try:
        return msgspec.convert(data, _LAYOUTS[version])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ReportError(_explain(str(error), data)) from None


def _explain(message: str, data: Any) -> str:
    """msgspec says where a value is wrong, but does not quote it, nor give its key in a mapping."""
    problem, _, path = message.partition(" - at `$")
    values = [data]
    for field, index in re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", path):
        if field or index == "...":
            values = [values[0][field]] if field else list(values[0].values())
        else:
            values = [v[int(index)] for v in values if isinstance(v, list) and len(v) > int(index)]
    odd = (v for v in values if not isinstance(v, list | None) and (type(v) is not int or abs(v) >= 2**63))
    where, value = "record" + path.removesuffix("`"), next(odd, values[0])
    if found := re.fullmatch(r"Expected `(\w+).*`, got `.*`", problem):
        return f"{where} must be {_TYPES.get(found[1], found[1])}, got {value!r:.60}"
    if found := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return f"{where} lacks {found[1]!r}"
    if "length <=" in problem:
        return f"{where} has too many entries; the limit is {MAX_ENTRIES:,}"
    is_number = isinstance(value, int | float)
    return f"{where} is out of range: {value!r:.60}" if is_number else f"{where}: {problem}: {value!r:.60}"


def _check_tree(tree: Tree) -> None:
    where = f"tree {tree.phase!r:.40}/{tree.tree!r:.40}"
    if tree.steps < 1 or not tree.rows:
        raise ReportError(f"{where} needs steps and rows, got {tree.steps} and {len(tree.rows)}")
    for name, values in tree.columns.items():
        if len(values) != len(tree.rows):
            raise ReportError(f"{where}: {name!r:.40} has {len(values)} values for {len(tree.rows)} rows")
    depths: list[int] = []
    for index, row in enumerate(tree.rows):
        if not -1 <= row.parent < index:
            raise ReportError(f"{where}: the parent of row {index} must come before it, got {row.parent}")
        if row.self_ns < 0 or row.calls < 0:
            raise ReportError(f"{where}: row {index} is negative: {row.calls} calls, {row.self_ns} ns")
        depths.append(depths[row.parent] + 1 if row.parent >= 0 else 0)
    if max(depths) > MAX_DEPTH:
        raise ReportError(f"{where} is deeper than the limit of {MAX_DEPTH:,} levels")
    if sum(depths) > MAX_PATH_NAMES:
        raise ReportError(f"{where} has {sum(depths):,} names in its paths; the limit is {MAX_PATH_NAMES:,}")
