"""The net changes of a window, as a scan."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrays import Indices
from hudi_flight_engine.cdc.comparing import Change, Comparer, Selection
from hudi_flight_engine.cdc.plan import CHANGE, ChangesPlan, plan_changes
from hudi_flight_engine.cdc.sources import DECODED_GROWTH, Source, Task, read_all
from hudi_flight_engine.memory.rowset import RowSet
from hudi_flight_engine.read.pins import pin_whole
from hudi_flight_engine.read.plan import ReadPlan, ReadRequest, plan_scan
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.runtime import Runtime
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.timeline.state import TableState

_NAMES = pa.array([change.name.lower() for change in Change])


def open_scan(
    state: TableState, request: ReadRequest, runtime: Runtime, refresh: Callable[[], TableState]
) -> Scan:
    """For any query."""

    def settled(plan: ReadPlan) -> ReadPlan:
        """Where a limit cuts a window short, going on from its end would miss the other rows."""
        if plan.window is None or plan.limit is None or request.part is not None:
            return plan
        whole = replace(request, columns=[], limit=None)
        with closing(open_scan(state, whole, runtime, refresh).batches()) as batches:
            is_cut = any(count > plan.limit for count in accumulate(map(len, batches)))
        return replace(plan, checkpoint=plan.window.start) if is_cut else plan

    if request.query == "changes":
        changes = plan_changes(state, request, runtime)
        return _ChangeScan(replace(changes, read=settled(changes.read)), runtime, refresh)
    return Scan(settled(plan_scan(state, request, runtime)), runtime, refresh)


class _ChangeScan(Scan):
    """All the deletes come first, so that the rows can be applied in their order."""

    def __init__(
        self, plan: ChangesPlan, runtime: Runtime, refresh: Callable[[], TableState]
    ) -> None:
        super().__init__(plan.read, runtime, refresh)
        self._changes = plan
        self._columns = plan.read.columns or [RECORD_KEY]
        self.schema = self.schema.append(pa.field(CHANGE, pa.string()))

    def split(self) -> list[str]:
        """One part, since several would lose the order."""
        plan = self._plan
        return [str(pin_whole(plan.reader.snapshot, plan.checkpoint, plan.now))]

    def _tables(self) -> Generator[pa.Table, None, None]:
        plan, memory = self._changes, self._runtime.memory
        if not plan.groups:
            return
        size = sum(one.size for side in (plan.then, plan.now) for one in side.among(plan.groups))
        with self._running(min(memory.working + memory.step, DECODED_GROWTH * size)):
            selections = list(Comparer(plan, self._runtime).selections())
            for is_past in (True, False):
                chosen = (one for one in selections if one.is_past == is_past)
                tasks = (task for one in chosen for task in self._tasks(one))
                yield from read_all(self._runtime, plan.now.reader, tasks)

    def _tasks(self, selection: Selection) -> list[Task]:
        source = selection.source
        if selection.wanted is None:
            return [(source, partial(self._inserts, source))]
        shares = selection.wanted.split(self._runtime.memory.step // 2 + 1)
        return [(source, partial(self._picked, source, share)) for share in shares]

    def _inserts(self, source: Source) -> list[Iterator[pa.Table]]:
        return [
            (self._marked(rows, np.full(len(rows), Change.INSERT)) for rows in piece)
            for piece in source.pieces(self._columns)
        ]

    def _picked(self, source: Source, wanted: RowSet) -> list[Iterator[pa.Table]]:
        identities = pa.concat_tables(wanted)
        changes = np.asarray(identities[CHANGE])
        return [
            (self._marked(rows, changes[positions]) for rows, positions in piece)
            for piece in source.pick(identities, self._columns)
        ]

    def _marked(self, rows: pa.Table, changes: Indices) -> pa.Table:
        columns = [rows[name] for name in self._plan.columns]
        return pa.table([*columns, _NAMES.take(changes)], schema=self.schema.remove_metadata())
