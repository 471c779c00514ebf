"""The rows that a restore must take away and bring back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Mask, group_positions, take
from hudi_flight_engine.cdc.matching import (
    IDENTITY,
    ROW_BYTES,
    RowMatcher,
    SnapshotSlices,
    join_identities,
    partition_by_key,
)
from hudi_flight_engine.commit.pending import Group
from hudi_flight_engine.read.file_group_reader import count_live_rows, open_slice
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.spill import RowSet, SpillFile
from hudi_flight_engine.timeline.commits import Counts
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.write.target import WriteTarget

_PLACE = "place"

Source = tuple[SnapshotReader, FileSlice]


class Difference:
    def __init__(self, target: WriteTarget) -> None:
        self.lost: dict[Group, RowSet] = defaultdict(RowSet)
        """The identities of the past's rows that are gone, by the file group that they had."""
        self.added: dict[Group, RowSet] = defaultdict(RowSet)
        self.counts = Counts()
        """Of the way back to the past."""
        self._step = target.runtime.memory.step_bytes
        # With a fill mode, a late row changes values and leaves the sequence number alone.
        self._trusts_numbers = not target.config.merging.fill
        self._file = SpillFile()

    def compare(self, then: SnapshotSlices, now: SnapshotSlices, groups: Sequence[Group]) -> None:
        """Take in some file groups, among which a key means one row."""
        past = [(then.reader, one) for one in then.select(groups)]
        sources = [*past, *((now.reader, one) for one in now.select(groups))]

        def total_bytes() -> int:
            return ROW_BYTES * sum(count_live_rows(*one) for one in sources)

        for rows in partition_by_key(_identities(sources), total_bytes, self._step):
            places = np.asarray(rows[_PLACE])
            differing = np.flatnonzero(self._differs(rows, places < len(past)))
            for place, members in group_positions(places[differing]):
                side = self.lost if place < len(past) else self.added
                identities = take(rows.select(IDENTITY.names), differing[members])
                side[sources[place][1].group] += self._file.spill(RowSet.from_table(identities))

    def _differs(self, rows: pa.Table, is_past: Mask) -> Mask:
        """Also counts them."""
        unknown = pa.chunked_array([pa.nulls(len(rows), pa.string())])
        matching = RowMatcher(
            rows, is_past, join_identities(rows) if self._trusts_numbers else unknown
        )
        differs = matching.differs
        lost, added = (
            matching.count_per_key(differs & is_past),
            matching.count_per_key(differs & ~is_past),
        )
        both = np.minimum(lost, added)
        more = (lost - both).sum(), both.sum(), (added - both).sum()
        self.counts = Counts(*(old + int(new) for old, new in zip(self.counts, more, strict=True)))
        return differs


def _identities(sources: list[Source]) -> Iterator[pa.Table]:
    for place, (reader, one) in enumerate(sources):
        for piece in open_slice(reader, one, IDENTITY.names):
            for rows in piece:
                yield rows.append_column(_PLACE, pa.array(np.full(len(rows), place, np.int32)))
