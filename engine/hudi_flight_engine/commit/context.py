"""What an open table holds between requests."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from hudi_flight_engine.cdc.feed import TableWatcher
from hudi_flight_engine.commit.decision import Decision
from hudi_flight_engine.commit.draft import Draft
from hudi_flight_engine.commit.lock import TableLock
from hudi_flight_engine.metadata import MetadataTable
from hudi_flight_engine.read.table_cache import forget_outdated
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.state import StateLoader, TableState


class TableContext:
    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self.storage = storage
        self.runtime = runtime
        forget = partial(forget_outdated, runtime.memory)
        self.loader = StateLoader(storage, MetadataTable(storage).list_files, forget)
        self.watcher = TableWatcher(self.current, storage.is_local)
        init_per_process(self._start)

    def _start(self) -> None:
        """A forked child is another writer, with a lock owner of its own."""
        storage = self.storage
        self.lock = TableLock(storage, self.runtime, lambda: self.current().timeline)
        self._draft = Draft(storage)
        self.metadata = MetadataTable(self._draft, storage)
        """For use within `deciding`."""
        self.compacting = threading.Lock()
        self.clustering = threading.Lock()
        self.abandoned: set[str] = set()
        """Instants of ours that failed and could not be tidied up at the time."""

    def current(self) -> TableState:
        return self.loader.current()

    @contextmanager
    def deciding(self, state: TableState, reserve: str = "") -> Iterator[Storage]:
        """What the block writes is one decision. Needs the lock, and a state read under it.

        No other writer will be given the instant time `reserve`, or an earlier one.
        """
        try:
            try:
                with self.lock.doubting_damage():
                    yield self._draft
                steps = self._draft.steps()
            finally:
                self._draft.clear()
            if steps or reserve:
                self.lock.decide(Decision.on(state.timeline, steps) if steps else None, reserve)
        except BaseException:
            # It may have read the draft's files, whose names another writer gives other contents.
            self.metadata.forget()
            raise
