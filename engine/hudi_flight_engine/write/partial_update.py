"""Upserts whose rows depend on the stored ones: partial ones, fill modes, late duplicates."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, take, with_column
from hudi_flight_engine.index.lookup import KeyLocations
from hudi_flight_engine.read.merger import (
    KEY,
    KIND,
    PartialUpdateMerger,
    RecordMerger,
    VersionKind,
    find_missing_values,
)
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.write.batch import KeyedBatch, check_ordering, current_rows
from hudi_flight_engine.write.target import WriteTarget


def keep_unsent_values(
    target: WriteTarget, batch: KeyedBatch, standing: KeyLocations, sent: pa.Schema
) -> KeyedBatch:
    """Complete the rows of a partial upsert from the stored ones."""
    is_row = batch.is_row
    stored = _substituted(batch.rows, *current_rows(target, standing.found, np.ones_like(is_row)))
    rows = batch.rows
    for name in target.schema.arrow.names:
        kind = sent.field(name).type if name in sent.names else None
        if kind is None:
            rows = with_column(rows, name, stored[name])
        elif pa.types.is_struct(kind):
            rows = with_column(rows, name, _overlay(rows[name], stored[name], kind))

    # A new key has nothing to keep, so may still lack what the table requires.
    written = take(rows, np.flatnonzero(is_row))
    check_ordering(target, written, batch.origins[is_row])
    coerce_rows(written, target.schema, stored=written.column_names)
    return _with_rows(target, batch, rows)


def fill_from_loser(target: WriteTarget, batch: KeyedBatch, standing: KeyLocations) -> KeyedBatch:
    """Apply the table's fill mode now, so that counts are exact and both table types agree."""
    if not target.config.merging.fill:
        return batch
    stored, owners = current_rows(target, standing.found, batch.is_row)
    count = len(owners)
    rows = pa.concat_tables([stored, take(batch.rows, owners)])
    versions = target.reader.build_versions(rows, rows[RECORD_KEY], VersionKind.ROW)
    contest = RecordMerger.from_versions(versions, np.tile(np.arange(count), 2), count)
    blend = PartialUpdateMerger(
        contest, find_missing_values(rows, target.config.merging, target.schema)
    )
    merged = blend.merge_log_versions()
    # A late row that has nothing to give stays late.
    changes = np.any([source >= count for source in (merged.winners, *merged.sources.values())], 0)
    amended = _substituted(batch.rows, merged[changes].gather(rows), owners[changes])
    return _with_rows(target, batch, amended)


def collapse_duplicates(
    target: WriteTarget, batch: KeyedBatch, standing: KeyLocations
) -> KeyedBatch:
    """A late upsert still leaves one row for its key: the best of the stored ones."""
    wanted = batch.is_row & standing.row_is_late & (standing.row_live_counts > 1)
    if not wanted.any():
        return batch
    best, owners = current_rows(target, standing.found, wanted)
    return _with_rows(target, batch, _substituted(batch.rows, best, owners))


def _substituted(rows: pa.Table, others: pa.Table, places: Indices) -> pa.Table:
    sources = np.arange(rows.num_rows)
    sources[places] = rows.num_rows + np.arange(len(places))
    return take(pa.concat_tables([rows, others]), sources)


def _with_rows(target: WriteTarget, batch: KeyedBatch, rows: pa.Table) -> KeyedBatch:
    versions = target.reader.build_versions(
        rows, batch.versions[KEY], np.asarray(batch.versions[KIND])
    )
    batch = replace(batch, rows=rows, versions=versions)
    if not batch.table_wide:
        return batch
    paths, codes = target.keys.partition_paths(rows)
    return replace(batch, paths=paths, path_codes=codes.astype(np.int64))


def _overlay(new: Any, old: Any, sent: Any) -> Any:
    """A struct keeps the stored values of the fields that were not sent."""
    if isinstance(new, pa.ChunkedArray):
        aligned = pa.table({"new": new, "old": old}).to_batches()
        return pa.chunked_array(
            [_overlay(part["new"], part["old"], sent) for part in aligned], new.type
        )
    children = []
    for field, ours, theirs in zip(new.type, new.flatten(), old.flatten(), strict=True):
        if sent.get_field_index(field.name) < 0:
            children.append(theirs)
        elif pa.types.is_struct(kind := sent.field(field.name).type):
            children.append(_overlay(ours, theirs, kind))
        else:
            children.append(ours)
    return pa.StructArray.from_arrays(children, fields=list(new.type), mask=new.is_null())
