"""Planning a revision of any size. All the verdicts on a key are planned together."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrays import Indices, Mask, encode, filtered, to_mask
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.index.lookup import KeyLocations
from hudi_flight_engine.memory.shuffle import Shuffle
from hudi_flight_engine.memory.spool import Data, in_steps
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.timeline.commits import Counts
from hudi_flight_engine.write.by_rows import plan_insert, plan_merge
from hudi_flight_engine.write.edits import WritePlan, combined
from hudi_flight_engine.write.placement import place
from hudi_flight_engine.write.revision.duplicates import Duplicates
from hudi_flight_engine.write.revision.verdicts import (
    Action,
    NamedTwiceError,
    Verdicts,
    spelled_out,
)
from hudi_flight_engine.write.stored import refuse_collisions
from hudi_flight_engine.write.target import Target


def plan_revision(target: Target, data: Data) -> WritePlan:
    """`data` has the table's columns, the `IDENTITY` of a row of the snapshot, and an `ACTION`."""
    if not data.num_rows:
        return WritePlan("UPSERT", (), Counts())
    check_mergeable(target.reader)
    duplicates = Duplicates(target)
    plans = (
        plan
        for share in _shares(target, data)
        if share.num_rows
        for plan in _plan_share(target, Verdicts.of(target, share), duplicates)
    )
    plan = combined("UPSERT", plans, target.runtime)
    return replace(
        plan,
        operation="UPSERT" if plan.counts.inserts or plan.counts.updates else "DELETE",
        edits=list(map(duplicates.sparing, plan.edits)),
        by_row=True,
    )


def _shares(target: Target, data: Data) -> Iterator[pa.Table]:
    """New rows of a table with no key come apart from the others."""
    step = target.runtime.memory.step
    shuffle = Shuffle(data.nbytes, step * 3 // 4) if data.nbytes > step else None
    for sent in in_steps(data, step):
        rows = spelled_out(target, sent)
        has_key = to_mask(rows[RECORD_KEY].is_valid())
        yield filtered(rows, ~has_key)
        rows = filtered(rows, has_key)
        if shuffle:
            shuffle.add(rows, rows[RECORD_KEY])
        else:
            yield rows
    yield from shuffle or ()


def _plan_share(target: Target, verdicts: Verdicts, duplicates: Duplicates) -> Iterator[WritePlan]:
    if verdicts.batch.rows[RECORD_KEY].null_count:
        if (verdicts.actions < Action.MOVE).any():
            raise UnsupportedError(f"changing a stored row whose {RECORD_KEY} is null")
        plan = plan_insert(target, verdicts.batch)
        yield replace(plan, counts=_counts(verdicts.actions))
        return
    _refuse_repeats(verdicts)
    verdicts = verdicts.select_if(verdicts.actions != Action.KEEP)
    batch, actions = verdicts.batch, verdicts.actions
    if (actions >= Action.MOVE).any():
        refuse_collisions(target, batch.select_if(actions >= Action.MOVE))
    codes, count = batch.identities()
    is_revised = np.bincount(codes[actions != Action.INSERT], minlength=count)[codes] > 0
    if not is_revised.all():
        inserts = batch.select_if(~is_revised)
        winners = inserts.reduced(target)
        repeats = len(inserts.origins) - len(winners.origins)
        yield replace(plan_merge(target, winners, "UPSERT"), num_repeats=repeats)
    if is_revised.any():
        yield from _plan_revised(target, verdicts.select_if(is_revised), duplicates)


def _plan_revised(
    target: Target, verdicts: Verdicts, duplicates: Duplicates
) -> Iterator[WritePlan]:
    batch, actions = verdicts.batch, verdicts.actions
    codes, count = batch.identities()

    def tally(*wanted: Action) -> Indices:
        return np.bincount(codes[np.isin(actions, wanted)], minlength=count)

    # A key's outcome is the row that it is given, or else its delete.
    outcomes = np.empty(count, np.int64)
    outcomes[codes] = np.arange(len(codes))
    outcomes[codes[batch.is_row]] = np.flatnonzero(batch.is_row)
    chosen = batch.select(outcomes)
    standing = KeyLocations(chosen.look_up(target), chosen.versions, np.ones(count, np.bool_))

    if (lost := standing.row_live_counts < tally(Action.DELETE, Action.UPDATE)).any():
        raise UnsupportedError(
            f'changing the row with the record key "{verdicts.key_at(lost[codes])}", '
            "which is not where its meta columns say"
        )
    remaining = standing.row_live_counts - tally(Action.DELETE)
    arriving = tally(Action.MOVE, Action.INSERT)
    if (clashes := (arriving > 0) & (arriving + remaining > 1)).any():
        key = verdicts.key_at(clashes[codes])
        raise InvalidRequestError(f'two rows would have the record key "{key}"')

    is_duplicated: Mask = (standing.row_live_counts > 1) & (remaining > 0)
    if is_duplicated.any():
        yield duplicates.plan(verdicts.select_if(is_duplicated[codes]))
        chosen = chosen.select_if(~is_duplicated)
        standing = KeyLocations(chosen.look_up(target), chosen.versions, np.ones(1, np.bool_))
    plan = place(target, chosen, standing, "UPSERT")
    if target.config.merging.fill:  # a reader would put old values in place of the nulls set here
        edits = [replace(edit, rewrite=True) if edit.updates else edit for edit in plan.edits]
        plan = replace(plan, edits=edits)
    yield replace(plan, counts=_counts(actions))


def _refuse_repeats(verdicts: Verdicts) -> None:
    codes, count = verdicts.batch.identities()
    if count == len(codes):
        return
    seqnos, distinct = encode(verdicts.seqnos)
    _, rows, times = np.unique(
        codes * len(distinct) + seqnos, return_inverse=True, return_counts=True
    )
    if (repeats := (times[rows] > 1) & (verdicts.actions < Action.MOVE)).any():
        raise NamedTwiceError(verdicts.key_at(repeats))


def _counts(actions: Indices) -> Counts:
    """A move is one update. That makes up for its delete, which may be in another share."""
    _, deletes, updates, moves, inserts = np.bincount(actions, minlength=len(Action)).tolist()
    return Counts(inserts, updates + moves, deletes - moves)
