"""A transaction: a snapshot, buffered changes, and validation at commit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from hudi_flight_engine.read.plan import ScanSplit
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.spool import RowData
from hudi_flight_engine.schema.evolution import ReconciledSchema
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.merge_into import ACTION, plan_merge_into
from hudi_flight_engine.write.plan import WritePlan
from hudi_flight_engine.write.target import WriteTarget, reconcile_write_schema


class Write(Protocol):
    def fit(self, snapshot: Snapshot) -> ReconciledSchema: ...

    def __call__(self, target: WriteTarget) -> WritePlan: ...


Derive = Callable[[str], Write]
"""Takes the `part` by which to scan the attempt's snapshot. It must not write."""


@dataclass(frozen=True)
class MergeInto:
    """Verdicts on stored rows, as `plan_revision` takes them."""

    data: RowData

    def fit(self, snapshot: Snapshot) -> ReconciledSchema:
        if not self.data.num_rows:
            return ReconciledSchema(snapshot.schema)
        columns = self.data.schema.remove(self.data.schema.get_field_index(ACTION))
        return reconcile_write_schema(snapshot, columns, None, False)

    def __call__(self, target: WriteTarget) -> WritePlan:
        return plan_merge_into(target, self.data)


class Derived:
    """`needed_bytes` are reserved with the write, since waiting again inside it could deadlock."""

    _write: Write

    def __init__(self, derive: Derive, needed_bytes: int, runtime: Runtime) -> None:
        self.needed_bytes = needed_bytes
        self._derive = derive
        self._runtime = runtime

    def fit(self, snapshot: Snapshot) -> ReconciledSchema:
        """The first step of an attempt."""
        part = ScanSplit.whole(snapshot, self._runtime.clock())
        with self._runtime.memory.under_reservation():
            self._write = self._derive(str(part))
        return self._write.fit(snapshot)

    def __call__(self, target: WriteTarget) -> WritePlan:
        return replace(self._write(target), reads=None)
