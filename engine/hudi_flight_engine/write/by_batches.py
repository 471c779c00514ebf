"""Planning several upserts as one write, with the outcome of applying them in order.

For most keys that is the winner of all their rows. But a delete leaves no tombstone, so what
follows one that applied starts afresh.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, Mask, group_positions
from hudi_flight_engine.index.lookup import KeyLocations, StoredVersions
from hudi_flight_engine.read.merger import LOWEST_RANK, NONE, RecordMerger, rank_versions
from hudi_flight_engine.write.batch import KeyedBatch
from hudi_flight_engine.write.plan import WritePlan
from hudi_flight_engine.write.target import WriteTarget
from hudi_flight_engine.write.upsert import plan_merge, plan_upsert_of, rows_to_upsert


class DependentBatchesError(Exception):
    """Some batches take values from the rows that earlier ones leave, so need commits between."""

    def __init__(self, starts: list[int]) -> None:
        self.starts = starts
        """The batches, after the first, that must begin a commit."""


def plan_batches(
    target: WriteTarget, sent: pa.Table, sizes: Sequence[int], columns: pa.Schema | None
) -> WritePlan:
    """`sizes` are the numbers of rows in the batches, and `columns` as for `plan_upsert`."""
    batch = rows_to_upsert(target, sent, columns)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    codes, count = batch.identities()
    if count < len(codes):
        is_repeated = np.bincount(codes)[codes] > 1
        meets_delete = is_repeated & np.isin(codes, codes[~batch.is_row])
        if target.config.merging.fill or (columns is not None and _has_struct(columns)):
            _check_apart(codes[is_repeated], owners[is_repeated])
        elif columns is not None:
            _check_apart(codes[meets_delete], owners[meets_delete])
        elif meets_delete.any():
            return _plan_in_turn(target, batch, codes, owners)
        batch = batch.reduced(target, (codes, count))
    return plan_upsert_of(target, batch, columns)


def _plan_in_turn(
    target: WriteTarget, batch: KeyedBatch, codes: Indices, owners: Indices
) -> WritePlan:
    distinct, pairs = np.unique(owners * len(codes) + codes, return_inverse=True)
    winners = np.sort(RecordMerger.from_versions(batch.versions, pairs, len(distinct)).winners)
    batch, codes, owners = batch.select(winners), codes[winners], owners[winners]
    is_row = batch.is_row

    _, chosen = np.unique(codes, return_index=True)
    one_per_key = batch.select(chosen)
    found = one_per_key.look_up(target)
    ranks, to_beat = _ranks(found, one_per_key, batch)
    chosen[codes[is_row]] = np.flatnonzero(is_row)  # even a late row folds duplicates into one
    was_deleted: Mask = np.zeros(len(chosen), np.bool_)
    for _, members in group_positions(owners):
        applied = members[ranks[members] >= to_beat[codes[members]]]
        keys = codes[applied]
        chosen[keys] = applied
        to_beat[keys] = np.where(is_row[applied], ranks[applied], LOWEST_RANK)
        was_deleted[keys] |= ~is_row[applied]
    return plan_merge(target, batch.select(chosen), "UPSERT", found, never_late=was_deleted)


def _ranks(
    found: StoredVersions, one_per_key: KeyedBatch, batch: KeyedBatch
) -> tuple[Indices, Indices]:
    """Those of the batch's rows, and for each key that of its best stored row."""
    ranks = rank_versions(pa.concat_tables([found.versions, batch.versions]))
    stored, sent = np.split(ranks, [found.versions.num_rows])
    is_live = KeyLocations(found, one_per_key.versions).version_is_live
    best = np.full(len(one_per_key.origins), LOWEST_RANK)
    np.maximum.at(best, found.rows[is_live], stored[is_live])
    return sent, best


def _check_apart(codes: Indices, owners: Indices) -> None:
    """Raises if one of these keys is in two batches."""
    order = np.argsort(codes, kind="stable")
    codes, owners = codes[order], owners[order]
    follows = np.flatnonzero((codes[1:] == codes[:-1]) & (owners[1:] != owners[:-1]))
    rests_on = np.full(owners.max(initial=0) + 1, NONE)
    np.maximum.at(rests_on, owners[follows + 1], owners[follows])
    starts = [0]
    for number, earlier in enumerate(rests_on.tolist()):
        if earlier >= starts[-1]:
            starts.append(number)
    if len(starts) > 1:
        raise DependentBatchesError(starts[1:])


def _has_struct(schema: pa.Schema) -> bool:
    """A null struct drops the stored fields that a partial upsert does not send."""
    return any(map(pa.types.is_struct, schema.types))
