"""The stored rows that have a batch's keys, for the writes that need more than the index."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrays import (
    Indices,
    Mask,
    column_at,
    group_by,
    positions_in,
    take,
    to_mask,
)
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.index.lookup import StoredVersions
from hudi_flight_engine.read.file_group_reader import read_slice
from hudi_flight_engine.read.key_index import KeyRun
from hudi_flight_engine.read.merger import KEY, RecordMerger, VersionKind
from hudi_flight_engine.schema.meta import COMMIT_TIME, RECORD_KEY
from hudi_flight_engine.write.batch import Batch
from hudi_flight_engine.write.target import Target


def stored_rows(target: Target, found: StoredVersions, wanted: Mask) -> tuple[pa.Table, Indices]:
    """The live rows with the keys of the wanted batch rows, and for each its batch row."""

    def read(task: tuple[int, Indices]) -> list[tuple[pa.Table, Indices]]:
        place, members = task
        versions = chosen[members]
        keys = take(found.versions, versions)[KEY]
        parts = []
        for rows in read_slice(target.reader, found.slices[place], keys=KeyRun.of(keys.unique())):
            matches = positions_in(rows[RECORD_KEY], keys)
            hits = np.flatnonzero(matches >= 0)
            parts.append((take(rows, hits), found.rows[versions[matches[hits]]]))
        return parts

    chosen = np.flatnonzero(wanted[found.rows])
    parts = [(target.reader.full_schema.empty_table(), np.empty(0, np.int64))]
    tasks, storage = group_by(found.places[chosen]), target.context.storage
    for more in target.runtime.map(read, tasks, storage, lambda task: found.slices[task[0]].size):
        parts += more
    return pa.concat_tables(rows for rows, _ in parts), np.concatenate([own for _, own in parts])


def current_rows(target: Target, found: StoredVersions, wanted: Mask) -> tuple[pa.Table, Indices]:
    """As `stored_rows`, in the batch's order, and with only the best of any duplicates."""
    rows, owners = stored_rows(target, found, wanted)
    by_age = np.asarray(pc.sort_indices(rows[COMMIT_TIME])).astype(np.int64)
    versions = take(target.reader.versions(rows, rows[RECORD_KEY], VersionKind.ROW), by_age)
    present, codes = np.unique(owners[by_age], return_inverse=True)
    best = by_age[RecordMerger.of(versions, codes, len(present)).winners]
    return take(rows.select([*target.schema.arrow.names, RECORD_KEY]), best), present


def refuse_collisions(target: Target, batch: Batch, *, with_stored: bool = True) -> None:
    """Hudi does not escape composite keys, so two different ones can spell the same string."""
    ambiguous = batch.ambiguous(target)
    if not ambiguous.any():
        return
    # A delete by record key names the string itself, and has no key columns to compare.
    has_columns = to_mask(column_at(batch.rows, target.config.key[0]).is_valid())
    doubtful = batch.select(np.flatnonzero(ambiguous & has_columns))
    codes, _ = doubtful.identities()
    _, firsts = np.unique(codes, return_index=True)
    _compare(target, doubtful, take(doubtful.rows, firsts[codes]), "another row of the call")
    if with_stored:
        distinct = doubtful.select(firsts)
        everything = np.ones(len(firsts), np.bool_)
        rows, owners = stored_rows(target, distinct.look_up(target), everything)
        _compare(target, distinct.select(owners), rows, "a stored row")


def _compare(target: Target, batch: Batch, others: pa.Table, where: str) -> None:
    for name in target.config.key:
        same = to_mask(pc.equal(column_at(batch.rows, name), column_at(others, name)))
        if not same.all():
            row = int(np.argmin(same))
            raise InvalidRequestError(
                f'row {batch.origins[row]} differs from {where} in the key column "{name}", '
                f'but both spell the record key "{batch.rows[RECORD_KEY][row]}"'
            )
