"""A record as one line of JSON, and back, checked against the types in `model`."""

import dataclasses
import json
import types
import typing
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from .model import MAX_DEPTH, Record, Trace, Tree

FORMAT = 1
MAX_ROWS = 1_000_000
MAX_PATH_NAMES = 50_000_000
# How every line starts, which tells a torn record from a foreign line.
PREFIX = '{"treeprof":'
_MAX_NUMBER = 2**80

# Decodes many values of one type at once. Checking whole columns keeps a large report quick to load.
_Decoder = Callable[[Sequence[Any], str], Sequence[Any]]


class ReportError(ValueError):
    """A file is not a report that this release can read."""


def encode(record: Record) -> str:
    return json.dumps({"treeprof": FORMAT, **_fields(record)}, separators=(",", ":"), default=_fields)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def decode(data: object) -> Record:
    if not isinstance(data, dict) or "treeprof" not in data:
        raise ReportError("not a treeprof record (it has no 'treeprof' format number)")
    version = data["treeprof"]
    if type(version) is not int or version < 1:
        raise ReportError(f"the format number must be a positive integer, got {version!r:.60}")
    if version > FORMAT:
        raise ReportError(f"format {version} is newer than this release reads ({FORMAT}); please upgrade")
    record: Record = _decoder(Record)([data], "record")[0]
    for tree in (*record.trees, *filter(None, [record.latest])):
        _check_tree(tree)
    if record.trace:
        _check_trace(record.trace)
    return record


def _check_tree(tree: Tree) -> None:
    where = f"tree {tree.phase!r:.40}/{tree.tree!r:.40}"
    if tree.steps < 1 or not tree.rows:
        raise ReportError(f"{where} needs steps and rows, got {tree.steps} and {len(tree.rows)}")
    depths: list[int] = []
    for index, row in enumerate(tree.rows):
        if not -1 <= row.parent < index:
            raise ReportError(f"{where}: the parent of row {index} must come before it, got {row.parent}")
        if row.self_ns < 0 or row.calls < 0:
            raise ReportError(f"{where}: row {index} is negative: {row.calls} calls, {row.self_ns} ns")
        depths.append(depths[row.parent] + 1 if row.parent >= 0 else 0)
        if depths[-1] > MAX_DEPTH:
            raise ReportError(f"{where} is deeper than the limit of {MAX_DEPTH:,} levels")
    if sum(depths) > MAX_PATH_NAMES:
        raise ReportError(f"{where} has {sum(depths):,} names in its paths; the limit is {MAX_PATH_NAMES:,}")


def _check_trace(trace: Trace) -> None:
    for span in trace.spans:
        if not all(0 <= index < len(trace.names) for index in span[:3]):
            raise ReportError(f"a trace span names something that is not listed: {list(span)}")


def _expect(values: Sequence[Any], allowed: set[type], where: str, wanted: str) -> None:
    if not set(map(type, values)) <= allowed:
        wrong = next(value for value in values if type(value) not in allowed)
        raise ReportError(f"{where} must be {wanted}, got {wrong!r:.60}")


@cache
def _decoder(hint: Any) -> _Decoder:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _optional(_decoder(arguments[0]))
    if origin is tuple:
        return _sequence(_decoder(arguments[0]))
    if origin is dict:
        return _mapping(_decoder(arguments[1]))
    if dataclasses.is_dataclass(hint):
        return _object(hint)
    return _array(hint) if issubclass(hint, tuple) else _scalar(hint)


def _scalar(kind: type) -> _Decoder:
    wanted = {int: "an integer", float: "a number", str: "a string", bool: "true or false"}[kind]

    def decode_all(values: Sequence[Any], where: str) -> Sequence[Any]:
        _expect(values, {int, float} if kind is float else {kind}, where, wanted)
        if kind in (int, float):
            for value in values:
                if not -_MAX_NUMBER < value < _MAX_NUMBER:
                    raise ReportError(f"{where} is out of range: {value!r:.60}")
        return values

    return decode_all


def _optional(inner: _Decoder) -> _Decoder:
    def decode_all(values: Sequence[Any], where: str) -> Sequence[Any]:
        present = [value for value in values if value is not None]
        if (decoded := inner(present, where)) is present or not present:
            return values
        rest = iter(decoded)
        return [None if value is None else next(rest) for value in values]

    return decode_all


def _sequence(inner: _Decoder) -> _Decoder:
    def decode_all(values: Sequence[Any], where: str) -> Sequence[Any]:
        _expect(values, {list}, where, "a list")
        if (longest := max(map(len, values), default=0)) > MAX_ROWS:
            raise ReportError(f"{where} has {longest:,} entries; the limit is {MAX_ROWS:,}")
        return [tuple(inner(value, where)) for value in values]

    return decode_all


def _mapping(inner: _Decoder) -> _Decoder:
    def decode_all(values: Sequence[Any], where: str) -> Sequence[Any]:
        _expect(values, {dict}, where, "an object")
        return [dict(zip(value, inner(list(value.values()), where), strict=True)) for value in values]

    return decode_all


def _array(kind: Any) -> _Decoder:
    hints = typing.get_type_hints(kind)
    least = len(hints) - len(kind._field_defaults)
    blank = [kind._field_defaults.get(name) for name in hints]

    def decode_all(values: Sequence[Any], where: str) -> Sequence[Any]:
        _expect(values, {list}, where, "a list")
        if not values:
            return []
        if len(shortest := min(values, key=len)) < least:
            raise ReportError(f"{where} needs {least} values or more, got {shortest!r:.60}")
        if len(shortest) < len(blank):
            values = [value + blank[len(value) :] for value in values]
        columns = zip(hints.items(), zip(*values, strict=False), strict=False)
        decoded = [_decoder(hint)(column, f"{where}.{name}") for (name, hint), column in columns]
        return list(map(kind._make, zip(*decoded, strict=True)))

    return decode_all


def _object(kind: Any) -> _Decoder:
    hints = typing.get_type_hints(kind)
    fields = dataclasses.fields(kind)
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]

    def decode_one(value: dict[str, Any], where: str) -> Any:
        if missing := [name for name in required if name not in value]:
            raise ReportError(f"{where} lacks {missing[0]!r}")
        known = (name for name in hints if name in value)
        return kind(**{name: _decoder(hints[name])([value[name]], f"{where}.{name}")[0] for name in known})

    def decode_all(values: Sequence[Any], where: str) -> Sequence[Any]:
        _expect(values, {dict}, where, "an object")
        return [decode_one(value, where) for value in values]

    return decode_all
