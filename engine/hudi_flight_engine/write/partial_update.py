"""Upserted rows that take some of their values from the stored rows.

That happens in a partial upsert, in a table with a partial update mode, and to a late row whose
key is stored twice. The values are merged at write time, so that whole rows are written.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import Indices, Mask, take, with_column
from hudi_flight_engine.index.lookup import KeyLocations, StoredVersions
from hudi_flight_engine.read.merger import (
    KEY,
    KIND,
    PartialUpdateMerger,
    RecordMerger,
    VersionKind,
    find_missing_values,
)
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.columns import COMMIT_TIME, RECORD_KEY
from hudi_flight_engine.write.batch import (
    KeyedBatch,
    TaggedBatch,
    check_ordering,
    read_stored_rows,
    tag_batch,
)
from hudi_flight_engine.write.target import WriteTarget


def merge_stored_values(
    target: WriteTarget, tagged: TaggedBatch, partial_columns: pa.Schema | None
) -> TaggedBatch:
    """Complete the rows that need stored values. In most upserts there are none.

    Given `partial_columns`, a stored row keeps its values in all other columns.
    """
    if partial_columns is not None:
        rows = _keep_unsent_values(target, tagged.batch, tagged.locations, partial_columns)
        tagged = _with_rows(target, tagged, rows)
    if target.config.merge_rules.partial_update_mode:
        rows = _fill_from_loser(target, tagged.batch, tagged.locations)
        tagged = _with_rows(target, tagged, rows)

    # An upsert leaves one row for its key even if it is late: the best of the stored duplicates.
    batch, locations = tagged.batch, tagged.locations
    collapses = batch.is_row & locations.row_is_late & (locations.row_live_counts > 1)
    if collapses.any():
        best, owners = _read_current_rows(target, locations.found, collapses)
        tagged = _with_rows(target, tagged, _replace_rows(batch.rows, best, owners))
    return tagged


def _keep_unsent_values(
    target: WriteTarget, batch: KeyedBatch, locations: KeyLocations, sent: pa.Schema
) -> pa.Table:
    """Complete the rows of a partial upsert from the stored ones."""
    is_row = batch.is_row
    current, owners = _read_current_rows(target, locations.found, np.ones_like(is_row))
    stored = _replace_rows(batch.rows, current, owners)
    rows = batch.rows
    for name in target.schema.arrow.names:
        kind = sent.field(name).type if name in sent.names else None
        if kind is None:
            rows = with_column(rows, name, stored[name])
        elif pa.types.is_struct(kind):
            rows = with_column(rows, name, _overlay_struct(rows[name], stored[name], kind))

    # A new key has nothing to keep, so may still lack what the table requires.
    written = take(rows, np.flatnonzero(is_row))
    check_ordering(target, written, batch.row_numbers[is_row])
    coerce_rows(written, target.schema, stored=written.column_names)
    return rows


def _fill_from_loser(target: WriteTarget, batch: KeyedBatch, locations: KeyLocations) -> pa.Table:
    """Fill the gaps of each key's winner from the loser, which may be the new or the stored row.

    A reader would do the same. Doing it now keeps the counts exact and both table types alike.
    """
    stored, owners = _read_current_rows(target, locations.found, batch.is_row)
    count = len(owners)
    rows = pa.concat_tables([stored, take(batch.rows, owners)])
    versions = target.reader.build_versions(rows, rows[RECORD_KEY], VersionKind.ROW)
    merger = RecordMerger.from_versions(versions, np.tile(np.arange(count), 2), count)
    missing = find_missing_values(rows, target.config.merge_rules, target.schema)
    merged = PartialUpdateMerger(merger, missing).merge_log_versions()
    # A late row that has nothing to give stays late.
    changes = np.any([source >= count for source in (merged.winners, *merged.sources.values())], 0)
    return _replace_rows(batch.rows, merged[changes].gather(rows), owners[changes])


def _read_current_rows(
    target: WriteTarget, found: StoredVersions, wanted: Mask
) -> tuple[pa.Table, Indices]:
    """Like `read_stored_rows`, in the batch's order, and with only the best of any duplicates."""
    rows, owners = read_stored_rows(target, found, wanted)
    by_age = np.asarray(pc.sort_indices(rows[COMMIT_TIME])).astype(np.int64)
    versions = take(target.reader.build_versions(rows, rows[RECORD_KEY], VersionKind.ROW), by_age)
    present, codes = np.unique(owners[by_age], return_inverse=True)
    best = by_age[RecordMerger.from_versions(versions, codes, len(present)).winners]
    return take(rows.select([*target.schema.arrow.names, RECORD_KEY]), best), present


def _replace_rows(rows: pa.Table, others: pa.Table, positions: Indices) -> pa.Table:
    sources = np.arange(rows.num_rows)
    sources[positions] = rows.num_rows + np.arange(len(positions))
    return take(pa.concat_tables([rows, others]), sources)


def _with_rows(target: WriteTarget, tagged: TaggedBatch, rows: pa.Table) -> TaggedBatch:
    """Put in rows with the same keys, whose ordering values and partitions may have changed."""
    batch = tagged.batch
    kinds = np.asarray(batch.versions[KIND])
    versions = target.reader.build_versions(rows, batch.versions[KEY], kinds)
    batch = replace(batch, rows=rows, versions=versions, stored=tagged.locations.found)
    if batch.has_global_keys:
        paths, codes = target.keys.partition_paths(rows)
        batch = replace(batch, paths=paths, path_codes=codes.astype(np.int64))
    return tag_batch(target, batch)


def _overlay_struct(new: Any, old: Any, sent: Any) -> Any:
    """Give a struct the stored values of the fields that were not sent."""
    if isinstance(new, pa.ChunkedArray):
        aligned = pa.table({"new": new, "old": old}).to_batches()
        return pa.chunked_array(
            [_overlay_struct(part["new"], part["old"], sent) for part in aligned], new.type
        )
    children = []
    for field, ours, theirs in zip(new.type, new.flatten(), old.flatten(), strict=True):
        if sent.get_field_index(field.name) < 0:
            children.append(theirs)
        elif pa.types.is_struct(kind := sent.field(field.name).type):
            children.append(_overlay_struct(ours, theirs, kind))
        else:
            children.append(ours)
    return pa.StructArray.from_arrays(children, fields=list(new.type), mask=new.is_null())
