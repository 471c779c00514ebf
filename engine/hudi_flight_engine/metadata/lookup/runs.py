"""What the files of an index hold: sorted runs of records, and lists of removed keys."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.delete_blocks import decode_deletes
from hudi_flight_engine.format.file_names import BaseName
from hudi_flight_engine.format.hfile.reader import HFileCells, HFileIndex
from hudi_flight_engine.format.log_blocks import BlockType, Header, LogBlock, Sliceable, scan_blocks
from hudi_flight_engine.metadata.folder import full_path
from hudi_flight_engine.storage.base import ByteRange, Storage
from hudi_flight_engine.storage.ranges import RangedFile
from hudi_flight_engine.timeline.file_system_view import AnyFile

_WHOLE_BYTES = 512 << 10
_HEAD_BYTES = 16 << 10
"""A log block's header holds the schema."""
_TAIL_BYTES = 32 << 10
_INDEX_SHARE = 256
"""A file's index takes less than one byte in this many, unless its keys are very long."""
_BATCH_BLOCKS = 64


@dataclass(frozen=True)
class _Source:
    folder: Storage
    file: AnyFile
    whole: bytes | None
    """A small file is kept, since its one request brought all of it."""

    def holding(self, spans: Sequence[ByteRange]) -> Sliceable:
        if self.whole is not None:
            return self.whole
        ranged = RangedFile(self.folder, self.file.path, self.file.size)
        ranged.hold(spans)
        return ranged


@dataclass(frozen=True)
class _Within:
    """A part of a file, as if it were the whole."""

    data: Sliceable
    span: ByteRange

    def __len__(self) -> int:
        return self.span.end - self.span.start

    def __getitem__(self, part: slice) -> bytes:
        start, end, _ = part.indices(len(self))
        return self.data[self.span.start + start : self.span.start + end]

    def find(self, wanted: bytes, start: int, /) -> int:
        return self[:].find(wanted, start)


@dataclass(frozen=True)
class Run:
    """An HFile: a base file, or a block of a log."""

    instant: str
    index: HFileIndex
    schema: str
    _source: _Source
    _span: ByteRange

    def cells(self, blocks: Sequence[int]) -> HFileCells:
        """The records of some blocks, which are fetched together."""
        with _reading(self._source.file):
            data = self._source.holding(self._spans(blocks))
            return self.index.cells(_Within(data, self._span), blocks)

    def stored(self, blocks: Sequence[int]) -> list[bytes]:
        """Some blocks as the file holds them."""
        spans = self._spans(blocks)
        with _reading(self._source.file):
            data = self._source.holding(spans)
            return [data[span.start : span.end] for span in spans]

    def batches(self, blocks: Sequence[int] | None = None) -> Iterator[HFileCells]:
        """Likewise, or all records, in key order and a few blocks at a time."""
        wanted = range(len(self.index.blocks)) if blocks is None else blocks
        for start in range(0, len(wanted), _BATCH_BLOCKS):
            yield self.cells(wanted[start : start + _BATCH_BLOCKS])

    def batches_near(self, sorted_keys: Iterable[bytes]) -> Iterator[HFileCells]:
        """Likewise for the blocks that may hold these keys. New keys are mostly in none."""
        sought = list(self.index.keys_by_block(sorted_keys).items())
        if len(sought) == len(self.index.blocks):  # read whole, its count of keys is checked too
            yield from self.batches()
            return
        for start in range(0, len(sought), _BATCH_BLOCKS):
            batch = dict(sought[start : start + _BATCH_BLOCKS])
            with _reading(self._source.file):
                data = self._source.holding(self._spans(list(batch)))
                cells = self.index.cells_near(_Within(data, self._span), batch)
            if len(cells.keys):
                yield cells

    def _spans(self, blocks: Sequence[int]) -> list[ByteRange]:
        places, start = (self.index.blocks[number] for number in blocks), self._span.start
        return [ByteRange(start + one.offset, start + one.offset + one.size) for one in places]


@dataclass(frozen=True)
class Removal:
    """A delete block."""

    instant: str
    _source: _Source
    _span: ByteRange

    def keys(self) -> "pa.Array[Any]":
        """Large binary, in any order."""
        file = self._source.file
        with _reading(file):
            content = self._source.holding([self._span])[self._span.start : self._span.end]
            return decode_deletes(content, full_path(file.path)).keys.cast(pa.large_binary())


@dataclass(frozen=True)
class Rollback:
    instant: str
    """Whose earlier blocks it cancels."""


@dataclass(frozen=True)
class Damage:
    """It matters only if the instant counts, or is not known."""

    instant: str
    message: str


@dataclass(frozen=True)
class Contents:
    parts: list[Run | Removal | Rollback | Damage]
    nbytes: int


def read_contents(folder: Storage, file: AnyFile) -> Contents:
    """Of a large file, only the headers and indexes are read."""
    is_base = isinstance(file.name, BaseName)
    with _reading(file):
        source = _Source(
            folder, file, folder.read(file.path) if file.size <= _WHOLE_BYTES else None
        )
        tail = ByteRange(file.size - _TAIL_BYTES - file.size // _INDEX_SHARE, file.size)
        data = source.holding([tail] if is_base else [ByteRange(0, _HEAD_BYTES), tail])
        parts: list[Run | Removal | Rollback | Damage]
        if is_base:
            parts = [_run(file.name.instant, source, data, ByteRange(0, len(data)), "")]
        else:
            # A log compaction only sums up blocks that stay in the slice beside it.
            blocks = [
                one for one in scan_blocks(data) if Header.COMPACTED_INSTANTS not in one.header
            ]
            parts = [_part(source, data, block) for block in blocks]
    indexes = sum(part.index.nbytes for part in parts if isinstance(part, Run))
    return Contents(parts, indexes + len(source.whole or b""))


def _part(source: _Source, data: Sliceable, block: LogBlock) -> Run | Removal | Rollback | Damage:
    span = ByteRange(block.start, block.end)
    if block.type == BlockType.COMMAND and Header.TARGET_INSTANT in block.header:
        return Rollback(block.header[Header.TARGET_INSTANT])
    if block.type == BlockType.DELETE and block.instant:
        return Removal(block.instant, source, span)
    if block.type != BlockType.HFILE or not block.instant:
        path = full_path(source.file.path)
        return Damage(block.instant, f"{path} is damaged or cut short at byte {block.start}")
    try:
        return _run(block.instant, source, data, span, block.header.get(Header.SCHEMA, ""))
    except CorruptError as error:
        return Damage(block.instant, str(error))


def _run(instant: str, source: _Source, data: Sliceable, span: ByteRange, schema: str) -> Run:
    index = HFileIndex(_Within(data, span), full_path(source.file.path))
    # The HFile's copy of the schema is under a checksum, and a header's is not.
    schema = index.info.get("schema", b"").decode("utf-8", "replace") or schema
    return Run(instant, index, schema, source, span)


@contextmanager
def _reading(file: AnyFile) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise CorruptError(f"{full_path(file.path)} is missing") from None
    except (ValueError, struct.error) as error:
        raise CorruptError(f"{full_path(file.path)} is damaged or cut short") from error
