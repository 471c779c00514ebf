"""Record positions: for each entry of a log block, the row of the base file that has its key.

Hudi keeps them in two headers of the block: a bitmap of the rows, to which the entries belong in
ascending order, and the instant of the base file. With them, a merge needs no keys. Hudi merges a
block by position only if it has both headers.

A header has no checksum, and Hudi's writers promise nothing about ordering values or duplicate
keys. So we put a checksum behind the bitmap, where Hudi does not look, and merge by position only
where it matches. We write it only if each key is in the base file once, and if `RecordMerger` lets
each entry win against every earlier version. The checksum also covers all that this finding rests
on: the base file, the earlier logs and the rules of merging. Any other block is merged by key.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from operator import attrgetter

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, take, type_at
from hudi_flight_engine.config.table_config import MergeRules
from hudi_flight_engine.format.log_blocks import (
    BlockType,
    Header,
    decode_positions,
    encode_positions,
    has_positions_checksum,
)
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.merger import NONE, marker_columns
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.file_system_view import BaseFile, FileSlice

POSITION = "the position"
"""A column that rows carry on their way to a log. No table has a name with a space in it."""
_WRITES_POSITIONS = "hoodie.write.record.positions"


# Writing


def with_positions(rows: pa.Table, positions: Indices) -> pa.Table:
    """Attach the row of the base file that each row replaces, which may be `NONE`."""
    return rows.append_column(POSITION, pa.array(positions))


def positions_of(rows: pa.Table) -> Indices:
    """Return what `with_positions` has attached, or else `NONE` for each row."""
    if rows.schema.get_field_index(POSITION) < 0:
        return np.full(rows.num_rows, NONE)
    return np.asarray(rows[POSITION])


def sort_by_position(rows: pa.Table) -> tuple[pa.Table, Indices | None]:
    """Put the entries of a block in the order of their positions, and detach those.

    The positions are None unless each entry has one of its own.
    """
    positions, rows = positions_of(rows), rows.drop_columns(POSITION)
    if positions[0] != NONE and _is_ascending(positions):
        return rows, positions
    if positions.min() == NONE:
        return rows, None
    order = positions.argsort()
    rows, positions = take(rows.combine_chunks(), order), positions[order]
    return rows, positions if _is_ascending(positions) else None


def positions_header(
    reader: SnapshotReader, current: FileSlice, kind: BlockType, instant: str, positions: Indices
) -> dict[Header, str]:
    """Return the headers for a block that the commit at `instant` adds to this slice."""
    base, config = current.base, reader.config
    # Hudi 0.15 and 1.0.0 would fail on the second header. Neither can open table version 9.
    is_wanted = config.version > 6 and config.flag(_WRITES_POSITIONS, default=config.version >= 9)
    if base is None or not is_wanted:
        return {}
    earlier = "".join(log.name.instant for log in current.logs)
    seed = _extend_seed(_start_seed(reader, base), f"{earlier}{instant}{kind:d}")
    header = {Header.RECORD_POSITIONS: encode_positions(positions, seed)}
    # Hudi 1.2 drops the rows of a Parquet block that a filter on the key rules out, and then gives
    # the others the wrong positions. Without the instant it merges by key, as it must.
    if kind == BlockType.DELETE or len(positions) == 1:
        header[Header.POSITIONS_BASE_INSTANT] = base.name.instant
    return header


def _is_ascending(positions: Indices) -> bool:
    return len(positions) == 1 or bool((positions[1:] > positions[:-1]).all())


# Reading


def get_positions(
    reader: SnapshotReader, base: BaseFile, blocks: Sequence[LogFileBlock]
) -> list[Indices]:
    """Return the positions of a slice's last blocks, back to one whose checksum does not match."""
    found = []
    for block, seed in reversed(list(_list_seeds(reader, base, blocks))):
        if Header.RECORD_POSITIONS not in block.frame.header:
            break
        key, load = ("positions", block.identity, seed), partial(_load, reader, base, block, seed)
        if (positions := reader.cache.get(key, load, block.file).value) is None:
            break
        found.append(positions)
    return found[::-1]


def read_stated_positions(
    reader: SnapshotReader, base: BaseFile, block: LogFileBlock
) -> Indices | None:
    """Return the positions that Hudi would merge the block by, whoever wrote them.

    None means that it would merge by key. Raises `ValueError` for damage.
    """
    header = block.frame.header
    text = header.get(Header.RECORD_POSITIONS)
    if text is None or header.get(Header.POSITIONS_BASE_INSTANT) != base.name.instant:
        return None
    positions = decode_positions(text, reader.decoder.footer(base).num_rows)
    return positions if len(positions) else None


def _load(
    reader: SnapshotReader, base: BaseFile, block: LogFileBlock, seed: int
) -> CachedValue[Indices | None]:
    text = block.frame.header[Header.RECORD_POSITIONS]
    if not has_positions_checksum(text, seed):
        return CachedValue(None)
    try:
        positions = decode_positions(text, reader.decoder.footer(base).num_rows)
    except ValueError:  # the base file is not the one that was written
        return CachedValue(None)
    return CachedValue(positions, positions.nbytes)


# The seed of a block's checksum is a checksum too, of what its positions are valid for.


def _list_seeds(
    reader: SnapshotReader, base: BaseFile, blocks: Sequence[LogFileBlock]
) -> Iterator[tuple[LogFileBlock, int]]:
    seed = _start_seed(reader, base)
    for instant, same_log in groupby(blocks, attrgetter("file.name.instant")):
        for block in same_log:
            yield block, _extend_seed(seed, f"{block.frame.instant}{block.frame.type:d}")
        seed = _extend_seed(seed, instant)


def _start_seed(reader: SnapshotReader, base: BaseFile) -> int:
    rules = _describe_rules(reader.config.merge_rules, reader.schema, reader.ordering)
    return _extend_seed(0, f"{base.name} {rules}")


@lru_cache(maxsize=64)
def _describe_rules(rules: MergeRules, schema: TableSchema, ordering: tuple[str, ...]) -> str:
    types = [f"{name}:{type_at(schema.arrow, name)}" for name in ordering]
    return " ".join(
        [*types, *marker_columns(rules, schema.arrow), *(rules.delete_marker or ()), ""]
    )


def _extend_seed(seed: int, text: str) -> int:
    return zlib.crc32(text.encode(), seed)
