"""Deciding, at write time, what becomes of each row whose key was looked up."""

import numpy as np

from hudi_flight_engine.arrays import Indices, Mask, group_by
from hudi_flight_engine.index.lookup import KeyLocations
from hudi_flight_engine.memory.rowset import Picker
from hudi_flight_engine.read.merger import NONE
from hudi_flight_engine.write.batch import Batch
from hudi_flight_engine.write.edits import Edit, WritePlan, counts_of
from hudi_flight_engine.write.sizing import new_rows
from hudi_flight_engine.write.target import Target


def place(target: Target, batch: Batch, standing: KeyLocations, operation: str) -> WritePlan:
    """The batch has one row for each key."""
    is_row = batch.is_row
    applies = ~standing.row_is_late
    exists = standing.row_live_counts > 0
    puts = is_row & applies

    is_home = _homes(batch, standing) & puts[standing.rows]
    is_live = standing.live_counts > 0
    is_removed = is_live & applies[standing.rows] & ~is_home
    # Spark's index sees deleted base rows too, so a duplicate must really go.
    needs_rewrite = standing.is_duplicated | (
        is_removed & (standing.row_live_counts[standing.rows] > 1)
    )
    needs_rewrite |= is_home & standing.log_would_lose
    if target.config.merging.fill:
        needs_rewrite |= is_home & ~is_live  # a reader would fill in from the deleted row

    edits = []
    pick, pick_stored = Picker(batch.rows), Picker(standing.found.versions)
    touched = np.flatnonzero(is_home | is_removed)
    for number, members in group_by(standing.places[touched]):
        pairs = touched[members]
        current = standing.found.slices[number]
        edit = Edit(
            *current.group,
            current,
            inserts=pick(standing.rows[pairs[is_home[pairs] & ~is_live[pairs]]]),
            updates=pick(standing.rows[pairs[is_home[pairs] & is_live[pairs]]]),
            removals=pick_stored(standing.live_versions[pairs[is_removed[pairs]]]),
            rewrite=not target.config.merge_on_read or bool(needs_rewrite[pairs].any()),
        )
        edits.append(edit)

    homeless = puts.copy()
    homeless[standing.rows[is_home]] = False
    deletes = standing.row_live_counts * (applies & ~is_row)
    effects = np.column_stack([puts & ~exists, puts & exists, deletes])
    return WritePlan(
        operation,
        edits,
        counts_of(effects),
        reads=batch.partitions_read,
        new_rows=new_rows(target, batch, np.flatnonzero(homeless)),
        effects=effects,
    )


def _homes(batch: Batch, standing: KeyLocations) -> Mask:
    """The one slice for each row: where its key lives, or else the one that it left.

    Spark doubles a key that comes back in another file group.
    """
    codes = {path: code for code, path in enumerate(batch.paths)}
    slice_paths = np.array([codes.get(one.partition, NONE) for one in standing.found.slices], int)
    fitting = np.flatnonzero(slice_paths[standing.places] == batch.path_codes[standing.rows])
    merits: Indices = fitting + len(standing.rows) * (standing.live_counts[fitting] > 0)
    best = np.full(len(batch.path_codes), NONE)
    np.maximum.at(best, standing.rows[fitting], merits)
    is_home = np.zeros(len(standing.rows), np.bool_)
    is_home[fitting] = merits == best[standing.rows[fitting]]
    return is_home
