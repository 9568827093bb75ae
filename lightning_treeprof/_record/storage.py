"""Report files: their names, appending to them, and reading them back, locally or through fsspec."""

import json
import os
import re
from collections.abc import Iterator
from typing import IO, Any

from .._faults import warn
from .codec import PREFIX, ReportError, decode, encode
from .model import Record

MAX_LINE_BYTES = 128 * 2**20

_FILE_NAME = re.compile(r"(fit|validate|test|predict|loop)(-.*)?-rank(\d+)\.jsonl")
# Written after a torn line, to tell it from damage once it is no longer the last.
_TORN_MARK = {"treeprof": 1, "torn": True}
_TORN_LINE = json.dumps(_TORN_MARK, separators=(",", ":"))


def file_stem(stage: str, filename: str | None, rank: int) -> str:
    return "-".join(filter(None, (stage, filename, f"rank{rank}")))


def is_url(path: str) -> bool:
    return "://" in path


def _remote(path: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    filesystem, inner = url_to_fs(path)
    return filesystem, inner


def open_file(path: str, mode: str) -> IO[bytes]:
    """Open in a binary mode, making the folder first when writing."""
    if is_url(path):
        filesystem, inner = _remote(path)
        if "r" not in mode:
            filesystem.makedirs(inner.rpartition("/")[0], exist_ok=True)
        file: IO[bytes] = filesystem.open(inner, mode)
        return file
    if "r" not in mode:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return open(path, mode)


def write_text(path: str, text: str, *, append: bool = False) -> None:
    with open_file(path, "ab" if append else "wb") as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def append_record(path: str, record: Record) -> None:
    mend = "" if _ends_cleanly(path) else f"\n{_TORN_LINE}\n"
    write_text(path, mend + encode(record) + "\n", append=True)


def _ends_cleanly(path: str) -> bool:
    try:
        with open_file(path, "rb") as file:
            if not (size := file.seek(0, os.SEEK_END)):
                return True
            file.seek(size - 1)
            return file.read(1) == b"\n"
    except FileNotFoundError:
        return True


def find_files(path: str) -> list[str]:
    """The report file at `path`, or those anywhere below that folder."""
    if is_url(path):
        filesystem, inner = _remote(path)
        exists, is_file = filesystem.exists(inner), filesystem.isfile(inner)
        names = [filesystem.unstrip_protocol(name) for name in filesystem.find(inner)]
    else:
        path = os.path.expanduser(path)
        exists, is_file = os.path.exists(path), not os.path.isdir(path)
        names = [os.path.join(folder, name) for folder, _, files in os.walk(path) for name in files]
    if not exists:
        raise FileNotFoundError(f"no such file or folder: {path!r}")
    if is_file:
        twin = path.removesuffix(".txt") + ".jsonl"
        is_text_log = path.endswith(".txt") and _FILE_NAME.fullmatch(os.path.basename(twin))
        return [twin if is_text_log else path]
    return sorted(name for name in names if _FILE_NAME.fullmatch(os.path.basename(name)))


def read_records(path: str) -> Iterator[Record]:
    """Every record of one file, in the order written."""
    torn: tuple[int, ReportError] | None = None
    for number, line in _lines(path):
        try:
            data = json.loads(line)
        except (ValueError, RecursionError) as error:
            if torn and _TORN_LINE.encode().startswith(line):
                continue  # On a full disk the mark can be torn too.
            cause = "nested too deeply" if isinstance(error, RecursionError) else str(error)
            failure = ReportError(f"{path}, line {number}: not a line of JSON ({cause}): {line[:40]!r}")
            if torn or not _looks_cut_short(line, error):
                raise (torn[1] if torn else failure) from None
            torn = number, failure
            continue
        if torn and data != _TORN_MARK:
            raise torn[1]
        if torn:
            _skip_torn(path, torn[0])
            torn = None
        if data != _TORN_MARK:
            try:
                yield decode(data)
            except ReportError as error:
                raise ReportError(f"{path}, line {number}: {error}") from None
    if torn:
        _skip_torn(path, torn[0])


def _looks_cut_short(line: bytes, error: Exception) -> bool:
    is_whole = isinstance(error, RecursionError) or getattr(error, "msg", "") == "Extra data"
    return not is_whole and PREFIX.encode().startswith(line[: len(PREFIX)])


def _skip_torn(path: str, number: int) -> None:
    warn(f"{path}, line {number}: skipped a torn record, which its run had not finished writing.")


def _lines(path: str) -> Iterator[tuple[int, bytes]]:
    with open_file(path, "rb") as file:
        if file.read(2) in (b"\xff\xfe", b"\xfe\xff"):
            raise ReportError(f"{path}, line 1: the file is UTF-16; save it as UTF-8")
        file.seek(0)
        number = 0
        # fsspec's buffered files take no limit in readline.
        while line := (file.readline() if is_url(path) else file.readline(MAX_LINE_BYTES + 1)):
            number += 1
            if len(line) > MAX_LINE_BYTES:
                raise ReportError(f"{path}, line {number}: longer than the limit of {MAX_LINE_BYTES:,} bytes")
            for part in line.removeprefix(b"\xef\xbb\xbf").split(b"\r"):
                if part := part.strip():
                    yield number, part


def newest(records: Iterator[Record]) -> list[Record]:
    """The last record of each run, stage, epoch and rank; oldest run first."""
    kept: dict[tuple[str, str, int, int], Record] = {}
    started: dict[str, float] = {}
    for record in records:
        kept[record.run_id, record.stage, record.epoch, record.rank] = record
        started[record.run_id] = min(record.started, started.get(record.run_id, record.started))
    return sorted(kept.values(), key=lambda r: (started[r.run_id], r.run_id, r.epoch, r.rank))


def load_records(path: str) -> list[Record]:
    return newest(record for file in find_files(path) for record in read_records(file))
