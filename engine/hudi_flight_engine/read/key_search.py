"""Locating keys in a file slice that has no `SliceIndex`: by the key index, or by the key columns.

The key index holds record keys. Before it can answer for the values of key columns, each file must
be checked and indexed, which costs several times as much as reading those columns once. So the
first look-up in a slice just reads them, and a process that makes only one builds nothing. Later
look-ups read them only where `KeyFilter.choose_keys` finds that the key index cannot help.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

import numpy as np

from hudi_flight_engine.arrow.arrays import Indices
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.key_filter import KeyFilter
from hudi_flight_engine.read.merge_mask import MergeMask, build_mask, build_mask_for_keys
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.timeline.file_system_view import BaseFile, FileSlice

Located = Iterator[tuple[BaseFile | LogFileBlock, Indices]]
"""The base file and then the blocks that have live rows of some keys, with their positions."""

_NO_POSITIONS: Indices = np.empty(0, np.int64)


def search_slice(reader: SnapshotReader, file_slice: FileSlice, keys: KeyFilter) -> Located:
    """Locate the live rows of the keys. The slice must not be one that is merged by column."""
    base, blocks = file_slice.base, reader.log_blocks(file_slice)
    is_first = bool(keys.forms) and not _count_search(reader, file_slice)
    if is_first or (sought := keys.choose_keys(reader, file_slice)) is None:
        found = _search_key_columns(reader, base, blocks, keys)
    elif mask := build_mask_for_keys(reader, base, blocks, sought):
        found = list(map(np.flatnonzero, _list_masks(mask)))
    else:
        return
    for source, positions in zip([base, *blocks], found, strict=True):
        if source and len(positions):
            yield source, positions


def _count_search(reader: SnapshotReader, file_slice: FileSlice) -> int:
    """Count a search of the slice, and return how many came before it."""
    key = "searches", file_slice.group
    return next(reader.cache.get(key, lambda: CachedValue(count()), file_slice.files[0]).value)


def _search_key_columns(
    reader: SnapshotReader, base: BaseFile | None, blocks: list[LogFileBlock], keys: KeyFilter
) -> list[Indices]:
    """Return the positions of the keys' live rows: in the base file, and then in each block."""
    found = [_search_base_file(reader, base, keys) if base else _NO_POSITIONS]
    found += [
        _NO_POSITIONS if one.holds_deletes else keys.find(reader.read_block_rows(one, keys.columns))
        for one in blocks
    ]
    if not blocks or not any(map(len, found)):  # most slices lack the keys, and need no merge
        return found
    masks = _list_masks(build_mask(reader, base, blocks))
    return [positions[live[positions]] for positions, live in zip(found, masks, strict=True)]


def _search_base_file(reader: SnapshotReader, base: BaseFile, keys: KeyFilter) -> Indices:
    found = [_NO_POSITIONS]
    for chunk in reader.chunks(base, keys.predicate):
        first = reader.decoder.footer(base).rows_of(chunk).start
        for rows in reader.read_base_rows(base, chunk, keys.columns):
            found.append(first + keys.find(rows))
            first += rows.num_rows
    return np.concatenate(found)


def _list_masks(mask: MergeMask) -> list[np.ndarray]:
    return [mask.base_live, *mask.logs_live]
