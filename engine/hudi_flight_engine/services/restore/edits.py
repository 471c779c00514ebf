"""Rewriting one file group for a restore: some of its rows go, and old ones arrive."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import Mask, dictionary_encode, filter_rows, take, to_mask
from hudi_flight_engine.cdc.matching import IDENTITY, index_identities
from hudi_flight_engine.read.file_group_reader import read_slice
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.spill import RowSet
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.write.plan import FileGroupEdit

Arrival = tuple[FileSlice, RowSet]
"""A slice of the past, and the identities of those of its rows that come back."""


def restoring_edits(
    blank: FileGroupEdit, leaving: RowSet, arrivals: Sequence[Arrival], past: SnapshotReader
) -> Iterator[FileGroupEdit]:
    """The pieces of one edit, each with a batch of rows at most."""
    yield replace(blank, outdated=_test_for(leaving, past))
    is_update = _test_for(_updates(leaving, arrivals), past)
    columns = [*past.schema.arrow.names, RECORD_KEY]
    for one, identities in arrivals:
        is_wanted = _test_for(identities, past)
        for stored in read_slice(past, one):
            rows = filter_rows(stored, is_wanted(stored))
            updates, own = is_update(rows), rows.select(columns)
            inserted, updated = filter_rows(own, ~updates), filter_rows(own, updates)
            yield replace(
                blank, inserts=RowSet.from_table(inserted), updates=RowSet.from_table(updated)
            )


def _updates(leaving: RowSet, arrivals: Sequence[Arrival]) -> RowSet:
    """For each key that both goes and comes, one of the rows that come."""
    arriving = RowSet.concat(identities for _, identities in arrivals).to_table(IDENTITY)
    gone = leaving.to_table(IDENTITY)[RECORD_KEY]
    replacing = filter_rows(arriving, to_mask(pc.is_in(arriving[RECORD_KEY], value_set=gone)))
    _, firsts = np.unique(dictionary_encode(replacing[RECORD_KEY])[0], return_index=True)
    return RowSet.from_table(take(replacing, firsts))


def _test_for(identities: RowSet, reader: SnapshotReader) -> Callable[[pa.Table], Mask]:
    """Tests are kept until the commit, so only the cache holds what makes them fast."""
    name = object()

    def test(rows: pa.Table) -> Mask:
        found = np.zeros(rows.num_rows, np.bool_)
        if identities and rows.num_rows:
            wanted = reader.cache.get(name, lambda: index_identities(identities.to_table(IDENTITY)))
            found[index_identities(rows).matches(wanted)[0]] = True
        return found

    return test
