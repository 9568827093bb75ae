"""Reads stored records. Lines are listed first, so that only those that are asked for get decoded."""

import io
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from msgspec import structs

from .._faults import warn
from . import codec, storage
from .codec import ReportError, TornError
from .model import Head, Record

MAX_LINE_BYTES = 128 * 2**20


class Identity(NamedTuple):
    run_id: str
    stage: str
    epoch: int
    rank: int


class _Place(NamedTuple):
    file: str
    line: int
    offset: int
    size: int


class Archive:
    """The records in a file, or below a folder. With `keep`, all are decoded at once and kept.

    Damage raises `ReportError` if a file was named. In a folder it is skipped, and `warn` names it.
    """

    def __init__(self, path: str, *, keep: bool = False) -> None:
        files, self._is_folder = storage.find_files(path)
        self.started: dict[str, float] = {}
        self.skipped: dict[tuple[str, int], str] = {}
        self._versions: dict[Identity, list[_Place | Record]] = {}
        # Many epochs in a row may refer to one sampled epoch.
        self._sampled_epoch = lru_cache(maxsize=1)(self._newest)
        for file in files:
            try:
                self._list(file, keep)
            except OSError as error:
                if not self._is_folder:
                    raise
                self.skipped[file, 0] = f"{file}: skipped, as it cannot be read ({error})"

    def identities(self) -> list[Identity]:
        """Oldest run first, then by epoch and rank."""
        return sorted(self._versions, key=lambda i: (self.started[i.run_id], i.run_id, i.epoch, i.rank))

    def read(self, identity: Identity) -> Record | None:
        """The last sound record of that identity."""
        record = self._newest(identity)
        if record is None or record.latest_in is None:
            return record
        source = self._sampled_epoch(identity._replace(epoch=record.latest_in))
        latest = source.module_tree if source else None
        lost = f"they are in the record of epoch {record.latest_in}, which is missing"
        notes = record.notes if latest else (*record.notes, f"Module times are absent: {lost}.")
        return structs.replace(record, latest=latest, latest_in=None, notes=notes)

    def verify(self) -> None:
        """Decode every line, so that `skipped` is complete."""
        for version in chain.from_iterable(self._versions.values()):
            self._fetch(version)

    def warn(self) -> None:
        """One warning for each file with lines that were skipped."""
        by_file: dict[str, list[int]] = {}
        for file, line in sorted(self.skipped):
            by_file.setdefault(file, []).append(line)
        for file, (first, *rest) in by_file.items():
            lines = ", ".join(map(str, rest[:20])) + f" and {len(rest) - 20:,} more" * (len(rest) > 20)
            warn(f"{self.skipped[file, first]}." + f" Also skipped: line {lines}." * bool(rest))

    def _list(self, file: str, keep: bool) -> None:
        for (place, line), (_, following) in pairwise(chain(_lines(file), [(_Place(file, 0, 0, 0), b"")])):
            if len(line) < 40 and line.replace(b" ", b"") == storage.TORN_MARK:
                continue
            # On a full disk the mark can be torn too.
            may_be_torn = len(following) < 40 and storage.TORN_MARK.startswith(following.replace(b" ", b""))
            is_finished = not may_be_torn or (not following and place.size > len(line))
            head: Head | None = codec.peek(line) if is_finished and not keep else None
            record = None if head else self._decode(place, line, may_be_torn)
            if head := head or record:
                identity = Identity(head.run_id, head.stage, head.epoch, head.rank)
                self._versions.setdefault(identity, []).append(record if keep and record else place)
                self.started[head.run_id] = min(head.started, self.started.get(head.run_id, head.started))

    def _newest(self, identity: Identity) -> Record | None:
        return next(filter(None, map(self._fetch, reversed(self._versions.get(identity, ())))), None)

    def _fetch(self, version: _Place | Record) -> Record | None:
        if isinstance(version, Record):
            return version
        filesystem, name = storage.locate(version.file)
        with filesystem.open(name, "rb") as file:
            file.seek(version.offset)
            return self._decode(version, file.read(version.size), False)

    def _decode(self, place: _Place, line: bytes, may_be_torn: bool) -> Record | None:
        where = f"{place.file}, line {place.line}"
        try:
            if place.size > MAX_LINE_BYTES:
                raise ReportError(f"longer than the limit of {MAX_LINE_BYTES:,} bytes")
            return codec.decode(line)
        except ReportError as error:
            if may_be_torn and isinstance(error, TornError):
                what = "a torn record, which its run had not finished writing"
            elif self._is_folder:
                what = f"a damaged record: {error}"
            else:
                raise ReportError(f"{where}: {error}") from None
        self.skipped.setdefault((place.file, place.line), f"{where}: skipped {what}")
        return None


def _lines(file: str) -> Iterator[tuple[_Place, bytes]]:
    """A file's lines that are not blank. Bytes, so that one line that is not UTF-8 spoils no other."""
    filesystem, name = storage.locate(file)
    with filesystem.open(name, "rb") as raw, io.BufferedReader(raw, 2**18) as stream:
        number, offset = 1, 0
        while chunk := stream.readline(MAX_LINE_BYTES + 1):
            for piece in _pieces(chunk):
                if line := piece.removeprefix(b"\xef\xbb\xbf").strip():
                    yield _Place(file, number, offset, len(piece)), line
                offset += len(piece)
            number += chunk.endswith(b"\n")


def _pieces(chunk: bytes) -> list[bytes]:
    """A carriage return ends a line too. A power cut can leave NULs before or after a sound record."""
    if b"\0" in chunk and codec.peek(record := chunk.strip(b"\0\r\n")):
        return list(chunk.partition(record))
    return chunk.splitlines(keepends=True) if b"\r" in chunk else [chunk]


def load_records(path: str) -> list[Record]:
    archive = Archive(path, keep=True)
    archive.warn()
    return list(filter(None, map(archive.read, archive.identities())))
