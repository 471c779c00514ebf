"""A file slice as Iceberg's data files and position deletes.

The base file is a data file, and so is each run of log blocks, once it is written as Parquet. These
have all their rows, live or not, and so stay the same from commit to commit. The slice's merge mask
gives each of them its deletes. A small commit thus costs its slices one small data file each, and
the deletes of the files whose rows it replaces.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from tempfile import SpooledTemporaryFile

import numpy as np
import pyarrow as pa
import xxhash

from hudi_flight_engine.arrow.arrays import Mask
from hudi_flight_engine.errors import using_temporary_directory
from hudi_flight_engine.format.base_files import ParquetFooter
from hudi_flight_engine.format.parquet_writer import ParquetOptions, write_parquet
from hudi_flight_engine.iceberg.compatibility import is_readable_in_place
from hudi_flight_engine.iceberg.content_files import (
    ContentFile,
    describe_data_file,
    describe_deletes,
    encode_deletes,
)
from hudi_flight_engine.iceberg.derived_files import DerivedFolder, digest, iceberg_uri
from hudi_flight_engine.iceberg.schema import IcebergSchema, NameMapping
from hudi_flight_engine.read.column_cache import join_pieces, read_live_block_rows
from hudi_flight_engine.read.decoder import LogFileBlock, fetch_parquet_footer
from hudi_flight_engine.read.file_group_reader import check_mergeable, merges_by_column, open_slice
from hudi_flight_engine.read.merge_mask import build_mask
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.schema.columns import dotted
from hudi_flight_engine.timeline.file_system_view import BaseFile, FileSlice

_RUN_BYTES, _RUN_BLOCKS = 256 << 10, 16
"""A run of log blocks ends at either size. Until then, each new block has it written again."""

_Run = list[tuple[LogFileBlock, Mask]]
"""Neighbouring blocks of rows, each with which of its rows are live."""


@dataclass(frozen=True)
class SliceContent:
    """The content files of a slice."""

    signature: str
    """A hash of the base file's name and of the log blocks, which decide the slice's rows."""
    files: dict[str, ContentFile] = field(default_factory=dict)
    """By a hash of what each is made from."""


class SliceConverter:
    """Turns the slices of one snapshot into content files, and writes those that are missing."""

    def __init__(
        self,
        reader: SnapshotReader,
        schema: IcebergSchema,
        mapping: NameMapping,
        folder: DerivedFolder,
    ) -> None:
        self._reader = reader
        self._schema = schema
        self._mapping = mapping
        self._folder = folder
        self._large_copy_lock = threading.Lock()
        """A file is whole in memory while it is stored, so large ones take turns."""

    def sign(self, file_slice: FileSlice) -> str:
        """Return the signature that the slice's content would have."""
        base, blocks = file_slice.base, self._reader.log_blocks(file_slice)
        return digest(base and base.path, [block.identity for block in blocks])

    def convert(self, file_slice: FileSlice, similar: SliceContent | None) -> SliceContent:
        """Convert a slice. What it shares with a `similar` one of this schema costs nothing."""
        content, known = SliceContent(self.sign(file_slice)), similar.files if similar else {}

        def add(key: str, make: Callable[[], ContentFile], live: Mask | None = None) -> None:
            if live is not None and not live.any():
                return
            data = known.get(key) or make()
            if data.num_rows:
                content.files[key] = data
            if live is not None and not live.all():
                key = digest(data.uri, xxhash.xxh3_128_hexdigest(np.packbits(live).data))
                content.files[key] = known.get(key) or self._derive_deletes(key, data, live)

        reader, base = self._reader, file_slice.base
        base_live = None
        if blocks := reader.log_blocks(file_slice):
            check_mergeable(reader)
            mask = build_mask(reader, base, blocks)
            if merges_by_column(reader, blocks):  # its live rows are in no block as they are
                base_live = ~mask.base_in_logs
                key = self._key((content.signature, reader.config.merge_rules))
                add(key, partial(self._derive_data, key, self._read_merged_rows(file_slice)))
            else:
                base_live = mask.base_live
                for run in _split_into_runs(zip(blocks, mask.logs_live, strict=True)):
                    key = self._key([block.identity for block, _ in run])
                    live = np.concatenate([live for _, live in run])
                    add(key, partial(self._derive_data, key, self._read_run(run)), live)
        if base:
            add(self._key(base.path), partial(self._convert_base, base), base_live)
        return content

    def _key(self, source: object) -> str:
        return digest(self._schema.columns_hash, source)

    def _convert_base(self, base: BaseFile) -> ContentFile:
        """Name the base file itself, or else a copy that has its rows in the same order."""
        reader, schema = self._reader, self._schema
        footer = reader.decoder.footer(base)
        if isinstance(footer, ParquetFooter) and is_readable_in_place(
            reader, base, footer, schema, self._mapping
        ):
            uri = f"{iceberg_uri(reader.snapshot.state.storage)}/{base.path}"
            paths = reader.projection(footer.schema, base.name.instant, schema.arrow.names)
            return describe_data_file(uri, base.size, footer, schema, paths.file_paths())
        chunks = (
            reader.read_base_rows(base, one, schema.arrow.names) for one in reader.chunks(base)
        )
        with self._large_copy_lock if base.size > reader.batch_bytes else nullcontext():
            return self._derive_data(self._key(base.path), chain.from_iterable(chunks))

    def _read_run(self, run: _Run) -> Iterator[pa.Table]:
        columns = self._schema.arrow.names
        # Small blocks are cached, since the next commit may need them again. A large one is last.
        small = [
            read_live_block_rows(self._reader, block, np.ones_like(live), columns)
            for block, live in run
            if block.size < _RUN_BYTES and len(live)
        ]
        yield from join_pieces(small)
        if (last := run[-1][0]).size >= _RUN_BYTES:
            yield self._reader.read_block_rows(last, columns)

    def _read_merged_rows(self, file_slice: FileSlice) -> Iterator[pa.Table]:
        columns = self._schema.arrow.names
        for piece in open_slice(self._reader, file_slice, columns, with_base=False):
            yield from piece

    def _derive_data(self, key: str, tables: Iterable[pa.Table]) -> ContentFile:
        """Describe the derived data file of this key. The rows are read only if it is missing."""
        folder, schema, name = self._folder, self._schema, f"data-{key}.parquet"
        bounded = [dotted(path) for path in schema.bounded_columns]
        options = ParquetOptions(schema.arrow, "snappy", {}, folder.storage.is_local, bounded)

        def encode() -> bytes:
            # A buffer that grows would take three times the size of a large file.
            with (
                using_temporary_directory(),
                SpooledTemporaryFile(self._reader.batch_bytes) as file,
            ):
                write_parquet(pa.PythonFile(file, "w"), options, tables)
                file.seek(0)
                return file.read()

        size = folder.ensure(name, encode)
        footer = ParquetFooter(fetch_parquet_footer(folder.storage, folder.path(name), size))
        paths = {path: path for path in schema.columns}
        return describe_data_file(folder.uri(name), size, footer, schema, paths)

    def _derive_deletes(self, key: str, data: ContentFile, live: Mask) -> ContentFile:
        name, positions = f"deletes-{key}.parquet", np.flatnonzero(~live)
        size = self._folder.ensure(name, partial(encode_deletes, data, positions))
        return describe_deletes(self._folder.uri(name), size, len(positions), data)


def _split_into_runs(blocks: Iterable[tuple[LogFileBlock, Mask]]) -> Iterator[_Run]:
    """Group the blocks of rows. A later block changes no run but the last."""
    run: _Run = []
    size = 0
    for block, live in blocks:
        if block.holds_deletes:
            continue
        run.append((block, live))
        if (size := size + block.size) >= _RUN_BYTES or len(run) == _RUN_BLOCKS:
            yield run
            run, size = [], 0
    if run:
        yield run
