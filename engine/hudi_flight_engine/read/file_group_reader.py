"""Which rows of a file slice are live, judged by their keys and ordering values alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import (
    Indices,
    Mask,
    consolidate,
    dictionary_encode,
    filter_rows,
    rebatch,
    split_by_bytes,
    take,
)
from hudi_flight_engine.config.table_config import PROPERTIES_FILE
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.expr import Predicate
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.key_index import (
    KeyRun,
    base_runs,
    block_versions,
    count_versions,
    is_indexed,
    log_runs,
)
from hudi_flight_engine.read.merger import (
    KEY,
    NONE,
    PartialUpdateMerger,
    RecordMerger,
    find_missing_values,
)
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.runtime.spill import RowSet, SpillFile
from hudi_flight_engine.schema.columns import nulls
from hudi_flight_engine.timeline.file_system_view import BaseFile, FileSlice

_POSITION = "position"
_VERSION_BYTES = 64
_CONTEST_GROWTH = 2
"""A contest needs about as much again as the versions in it."""


@dataclass(frozen=True)
class MergeMask:
    keep: Mask
    """For each row of the base file."""
    contested: Mask
    """Likewise: whether a log has its key."""
    live: list[Mask]
    """For each entry of each block."""


@dataclass(frozen=True)
class _Hits:
    """The versions, in a base file or in logs, of the keys that are judged."""

    positions: Indices
    versions: pa.Table
    codes: Indices


def judge_in_memory(
    reader: SnapshotReader, base: BaseFile | None, blocks: list[LogFileBlock]
) -> MergeMask:
    """The logs are held, and the base file streams past them unless it is in the key index."""
    per_block = [block_versions(reader, block) for block in blocks]
    sizes = [one.num_rows for one in per_block]
    later = pa.concat_tables(per_block)
    codes, keys = dictionary_encode(later[KEY])
    wanted = KeyRun.from_keys(keys)
    find = _indexed_hits if base and is_indexed(reader, base) else _streamed_hits
    rivals = list(find(reader, base, wanted)) if base else []
    in_logs = _Hits(np.arange(len(codes)), later, codes)
    verdict = _judge(_num_rows(reader, base), rivals, sizes, [in_logs], len(wanted))
    return replace(verdict, keep=verdict.keep | ~verdict.contested)


def judge_keys(
    reader: SnapshotReader, base: BaseFile | None, blocks: list[LogFileBlock], wanted: KeyRun
) -> MergeMask | None:
    """Through the key index, for distinct keys. Other rows count as not live; None if all do."""
    rivals = list(_indexed_hits(reader, base, wanted)) if base else []
    runs = list(log_runs(reader, blocks))
    firsts = accumulate((len(run) for _, run in runs), initial=0)
    in_logs = [
        one for (_, run), n in zip(runs, firsts, strict=False) for one in _hits(run, n, wanted)
    ]
    if not (rivals or in_logs):
        return None
    sizes: list[int] = []
    for members, run in runs:
        sizes += [count_versions(reader, one) for one in members] if members[1:] else [len(run)]
    return _judge(_num_rows(reader, base), rivals, sizes, in_logs, len(wanted))


def judge_in_steps(
    reader: SnapshotReader,
    base: BaseFile | None,
    blocks: list[LogFileBlock],
    log_bytes: int,
    step: int,
) -> MergeMask:
    """All versions go to disk by key, and come back a share at a time."""
    num_base = _num_rows(reader, base)
    shuffle = Shuffle(log_bytes + num_base * _VERSION_BYTES, max(1, step // _CONTEST_GROWTH))
    sizes: list[int] = []

    def counted_versions(block: LogFileBlock) -> pa.Table:
        versions = reader.block_versions(block)
        sizes.append(versions.num_rows)
        return versions

    count = 0
    tables = chain(reader.base_versions(base) if base else (), map(counted_versions, blocks))
    for versions in rebatch(tables, step):
        positions = pa.array(np.arange(count, count + versions.num_rows))
        shuffle.add(versions.append_column(_POSITION, positions), versions[KEY])
        count += versions.num_rows

    live, contested = np.zeros(count, np.bool_), np.zeros(count, np.bool_)
    for share in shuffle:
        codes, keys = dictionary_encode(share[KEY])
        contest = RecordMerger.from_versions(share.drop_columns(_POSITION), codes, len(keys))
        places = np.asarray(share[_POSITION])
        live[places] = contest.live
        contested[places] = contest.winners[codes] != NONE
    return MergeMask(live[:num_base], contested[:num_base], _by_block(live[num_base:], sizes))


def _judge(
    num_base: int, rivals: list[_Hits], sizes: list[int], in_logs: list[_Hits], num_keys: int
) -> MergeMask:
    """Positions in the logs count on from block to block."""
    keep, contested = np.zeros(num_base, np.bool_), np.zeros(num_base, np.bool_)
    later = np.zeros(sum(sizes), np.bool_)
    hits = [*rivals, *in_logs]
    versions = pa.concat_tables(one.versions for one in hits)
    live = RecordMerger.from_versions(
        versions, np.concatenate([one.codes for one in hits]), num_keys
    ).live
    positions = np.concatenate([one.positions for one in hits])
    count = sum(len(one.positions) for one in rivals)
    contested[positions[:count]] = True
    keep[positions[:count]] = live[:count]
    later[positions[count:]] = live[count:]
    return MergeMask(keep, contested, _by_block(later, sizes))


def _streamed_hits(reader: SnapshotReader, base: BaseFile, wanted: KeyRun) -> Iterator[_Hits]:
    first = 0
    for stored in reader.base_versions(base):
        positions, codes = wanted.matches_in(stored[KEY])
        if len(codes):
            yield _Hits(first + positions, take(stored, positions), codes)
        first += stored.num_rows


def _indexed_hits(reader: SnapshotReader, base: BaseFile, wanted: KeyRun) -> Iterator[_Hits]:
    for first, run in base_runs(reader, base, wanted):
        yield from _hits(run, first, wanted)


def _hits(run: KeyRun, first: int, wanted: KeyRun) -> list[_Hits]:
    positions, codes = run.matches(wanted)
    return [_Hits(first + positions, take(run.versions, positions), codes)] if len(codes) else []


def _by_block(live: Mask, sizes: list[int]) -> list[Mask]:
    return [live[start:end] for start, end in pairwise([0, *accumulate(sizes)])]


def _num_rows(reader: SnapshotReader, base: BaseFile | None) -> int:
    return reader.decoder.footer(base).num_rows if base else 0


# No column of a table can have a space in its name.
_VERSION = "the version"
_SOURCE = "the source"


def blended_rows(
    reader: SnapshotReader,
    base: BaseFile | None,
    blocks: list[LogFileBlock],
    contested: Mask,
    log_bytes: int,
    step: int,
) -> Iterator[pa.Table]:
    """One row for each key in the logs, unless it is deleted."""
    everything = frozenset(reader.full_schema.names)
    written = [everything]
    written += [reader.block_columns(one) if one.is_partial else everything for one in blocks]
    entries = _entries(reader, base, blocks, contested)
    if log_bytes <= step:
        yield _blend(reader, pa.concat_tables(entries), written)
        return
    shuffle = Shuffle(2 * log_bytes, step)
    for rows in rebatch(entries, step):
        shuffle.add(rows, _versions(rows)[KEY])
    for share in shuffle:
        yield _blend(reader, share, written)


def _entries(
    reader: SnapshotReader, base: BaseFile | None, blocks: list[LogFileBlock], contested: Mask
) -> Iterator[pa.Table]:
    """Whole rows with their versions. The base file is source 0, and each block the next."""
    schema = reader.full_schema

    def entry(rows: pa.Table, versions: pa.Table, source: int) -> pa.Table:
        rows = rows.append_column(_VERSION, versions.to_struct_array())
        return rows.append_column(_SOURCE, pa.array(np.full(rows.num_rows, source)))

    if base and contested.any():
        for chunk in reader.chunks(base):
            for rows in reader.read_base_rows(base, chunk, schema.names, contested):
                if rows.num_rows:
                    yield entry(rows, reader.versions_of_base(rows), 0)
    for source, block in enumerate(blocks, start=1):
        versions = reader.block_versions(block)
        if block.holds_deletes:
            rows = pa.table([nulls(len(versions), field.type) for field in schema], schema=schema)
        else:
            rows = reader.read_block_rows(block, schema.names)
        yield entry(rows, versions, source)


def _blend(reader: SnapshotReader, entries: pa.Table, written: list[frozenset[str]]) -> pa.Table:
    versions, rows = _versions(entries), entries.drop_columns([_VERSION, _SOURCE])
    sources = np.asarray(entries[_SOURCE])
    lacking = find_missing_values(rows, reader.config.merging, reader.schema)
    for name in reader.schema.arrow.names:
        not_written = np.array([name not in columns for columns in written])[sources]
        lacking[name] = lacking.get(name, np.False_) | not_written
    codes, keys = dictionary_encode(versions[KEY])
    return PartialUpdateMerger(
        RecordMerger.from_versions(versions, codes, len(keys)), lacking
    ).live_rows(rows)


def _versions(entries: pa.Table) -> pa.Table:
    flat = entries.select([_VERSION]).flatten()
    return flat.rename_columns([name.removeprefix(f"{_VERSION}.") for name in flat.column_names])


_DEFAULT_ORDERING = ("ts",)
"""Spark may record this for a table that was given no ordering column and has none so named."""
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Merged:
    keep: Mask
    """For each row of the base file."""
    live: list[tuple[LogFileBlock, Mask]]
    """The blocks that have winners."""
    blended: RowSet = field(default_factory=RowSet)
    """Instead, where winners are made of several versions."""
    blended_bytes: int = 0

    @classmethod
    def of(cls, verdict: MergeMask, blocks: list[LogFileBlock]) -> "_Merged":
        pairs = zip(blocks, verdict.live, strict=True)
        return cls(verdict.keep, [(block, live) for block, live in pairs if live.any()])

    @property
    def nbytes(self) -> int:
        return self.keep.nbytes + sum(live.nbytes for _, live in self.live) + self.blended_bytes


def open_slice(
    reader: SnapshotReader,
    file_slice: FileSlice,
    columns: Sequence[str],
    predicate: Predicate | None = None,
    *,
    with_base: bool = True,
    keys: KeyRun | None = None,
) -> list[Iterator[pa.Table]]:
    """The merged rows, in pieces that can be read in parallel.

    The predicate and the keys, each named once, only save work. Other rows may come too.
    """
    merged = _merged(reader, file_slice, keys)
    pieces = []
    if with_base and (base := file_slice.base):
        keep = merged.keep if merged else None
        for chunk in reader.chunks(base, predicate, keep):
            pieces.append(reader.read_base_rows(base, chunk, columns, keep))
    if merged:
        pieces += [_winners(reader, blocks, columns) for blocks in _worth_a_piece(merged.live)]
    if merged and merged.blended:
        pieces.append(rows.select(list(columns)) for rows in merged.blended)
    return pieces


def read_slice(
    reader: SnapshotReader,
    file_slice: FileSlice,
    predicate: Predicate | None = None,
    keys: KeyRun | None = None,
) -> Iterator[pa.Table]:
    """Every column of the merged rows, read on the calling thread."""
    for piece in open_slice(reader, file_slice, reader.full_schema.names, predicate, keys=keys):
        yield from piece


def count_live_rows(reader: SnapshotReader, file_slice: FileSlice) -> int:
    if merged := _merged(reader, file_slice):
        masks = [merged.keep, *(live for _, live in merged.live)]
        return sum(int(np.count_nonzero(mask)) for mask in masks) + len(merged.blended)
    return reader.decoder.footer(file_slice.base).num_rows if file_slice.base else 0


def check_mergeable(reader: SnapshotReader) -> None:
    if needs := reader.config.merging.needs_java:
        raise UnsupportedError(f"merging rows with {needs}, which is Java code")
    declared = reader.config.merging.ordering
    if declared not in (reader.ordering, _DEFAULT_ORDERING):
        names = ",".join(declared)
        raise CorruptError(f'{PROPERTIES_FILE} orders rows by "{names}", which the schema lacks')


def _merged(
    reader: SnapshotReader, file_slice: FileSlice, keys: KeyRun | None = None
) -> _Merged | None:
    base, blocks = file_slice.base, reader.log_blocks(file_slice)
    if blocks:
        check_mergeable(reader)
    if keys is not None and not _blends(reader, blocks):
        verdict = judge_keys(reader, base, blocks, keys)
        return _Merged.of(verdict, blocks) if verdict else _Merged(np.zeros(0, np.bool_), [])
    if not blocks:
        return None
    files = base and base.path, *(block.identity for block in blocks)
    key = "merged", files, reader.schema, reader.config.merging
    return reader.cache.of_slice(key, lambda: _merge(reader, base, blocks), file_slice)


def _merge(reader: SnapshotReader, base: BaseFile | None, blocks: list[LogFileBlock]) -> _Merged:
    size, step = sum(block.decoded_size for block in blocks), reader.merge_step
    spills = size > step
    if spills:
        verdict = judge_in_steps(reader, base, blocks, size, step)
    else:
        verdict = judge_in_memory(reader, base, blocks)
    if not _blends(reader, blocks):
        return _Merged.of(verdict, blocks)

    keep = ~verdict.contested
    winners = blended_rows(reader, base, blocks, verdict.contested, size, step)
    if spills:
        file = SpillFile()
        parts = (
            file.put(part) for rows in winners for part in split_by_bytes(rows, reader.batch_bytes)
        )
        # Counted as more than the mask, so that the cache keeps only a few such files open.
        return _Merged(keep, [], RowSet(tuple(parts)), reader.memory.step_bytes // 4)
    rows = consolidate(pa.concat_tables([reader.full_schema.empty_table(), *winners]))
    return _Merged(keep, [], RowSet.from_table(rows), rows.get_total_buffer_size())


def _blends(reader: SnapshotReader, blocks: list[LogFileBlock]) -> bool:
    return any(reader.config.merging.fill or block.is_partial for block in blocks)


def _worth_a_piece(
    live: list[tuple[LogFileBlock, Mask]],
) -> Iterator[list[tuple[LogFileBlock, Mask]]]:
    waiting, size = [], 0
    for block, mask in live:
        waiting.append((block, mask))
        size += block.size
        if size >= _PIECE_BYTES:
            yield waiting
            waiting, size = [], 0
    if waiting:
        yield waiting


def _winners(
    reader: SnapshotReader, blocks: list[tuple[LogFileBlock, Mask]], columns: Sequence[str]
) -> Iterator[pa.Table]:
    tables = (filter_rows(reader.read_block_rows(block, columns), live) for block, live in blocks)
    yield consolidate(pa.concat_tables(tables))
