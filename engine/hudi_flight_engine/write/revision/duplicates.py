"""Changing some of the rows that share a key, as appends leave them. No log can say that."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrays import Column, Mask, filtered, group_by, positions_in, take
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.memory.rowset import Picker
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.merger import KEY
from hudi_flight_engine.schema.meta import RECORD_KEY, SEQUENCE_NUMBER
from hudi_flight_engine.timeline.commits import Counts
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.write.edits import Edit, WritePlan
from hudi_flight_engine.write.files import outdated_by_key
from hudi_flight_engine.write.revision.verdicts import Verdicts, row_names
from hudi_flight_engine.write.target import Target


class Duplicates:
    """Rewrites go by key, so this remembers the rows that they must spare."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._spared: defaultdict[tuple[str, str], list[pa.Table]] = defaultdict(list)

    def plan(self, verdicts: Verdicts) -> WritePlan:
        """For updates and deletes. The counts are left to the caller."""
        batch, edits = verdicts.batch, []
        wanted = row_names(
            pa.table({RECORD_KEY: batch.rows[RECORD_KEY], SEQUENCE_NUMBER: verdicts.seqnos})
        )
        times_found = np.zeros(len(wanted), np.int64)
        found = batch.look_up(self._target)
        for place, versions in group_by(found.places):
            current = found.slices[place]
            stored = self._with_keys(current, take(found.versions, versions)[KEY])
            positions = positions_in(row_names(stored), wanted)
            if not len(hits := positions[positions >= 0]):
                continue
            np.add.at(times_found, hits, 1)
            updates = Picker(batch.rows)(hits[batch.is_row[hits]])
            removals = Picker(batch.versions)(hits[~batch.is_row[hits]])
            edits.append(Edit(*current.group, current, updates=updates, removals=removals))
            self._spared[current.group].append(filtered(stored, positions < 0))
        if (times_found != 1).any():
            raise UnsupportedError(
                f'the rows with the record key "{verdicts.key_at(times_found != 1)}" '
                f"cannot be told apart by {SEQUENCE_NUMBER}; upsert that key to leave one"
            )
        return WritePlan("UPSERT", edits, Counts())

    def sparing(self, edit: Edit) -> Edit:
        """The group's whole edit, made to leave the other rows of a key alone."""
        if edit.group not in self._spared:
            return edit
        spared = row_names(pa.concat_tables(self._spared[edit.group]))
        has_key = outdated_by_key(edit)

        def outdated(rows: pa.Table) -> Mask:
            return has_key(rows) & (positions_in(row_names(rows), spared) < 0)

        return replace(edit, outdated=outdated)

    def _with_keys(self, current: FileSlice, keys: Column) -> pa.Table:
        reader, columns = self._target.reader, [RECORD_KEY, SEQUENCE_NUMBER]
        found = [
            filtered(stored, positions_in(stored[RECORD_KEY], keys) >= 0)
            for piece in open_slice(reader, current, columns)
            for stored in piece
        ]
        return pa.concat_tables([reader.full_schema.empty_table().select(columns), *found])
