"""Servers over one store, with everything that is not in the seed taken out."""

import random
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from types import SimpleNamespace
from unittest.mock import patch

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.commit.lock import LOCK_FILE
from hudi_flight_engine.format.avro_blocks import decode_data_block
from hudi_flight_engine.runtime.threads import log_failures
from tests.simulation.scheduler import Scheduler, submit_inline
from tests.simulation.store import Connection, Fault, Store

_REQUEST_SECONDS = 0.0001
_PAUSE_SECONDS = {Fault.PAUSE: 45, Fault.LONG_PAUSE: 500}

_decode_once = lru_cache(1000)(decode_data_block)
"""Every server of every run meets the same few blocks, and the decoder is slow to start."""


@dataclass
class _PeriodicTask:
    seconds: float
    tick: object
    due: float


def _get_without_lock(cached, instance, _owner=None):
    """Python 3.11 shares one lock among all instances, which servers in turns would wait on."""
    if instance is None:
        return cached
    return vars(instance).setdefault(cached.attrname, cached.func(instance))


class World:
    def __init__(self, seed=0, files=(), *, elapsed=0.0, is_local=False, rewrite_seconds=0):
        self.random = random.Random(seed)
        self.scheduler = Scheduler(elapsed)
        self.store = Store(self.scheduler.now, files)
        self.is_local = is_local
        self.rewrite_seconds = rewrite_seconds
        self.trace = []
        self._own = threading.local()

    def copy(self):
        """A world that goes on from this moment, with none of the servers that were started."""
        kind = {"is_local": self.is_local, "rewrite_seconds": self.rewrite_seconds}
        world = World(files=self.store.files, elapsed=self.scheduler.elapsed, **kind)
        world.random.setstate(self.random.getstate())
        world.store.created, world.trace = list(self.store.created), list(self.trace)
        return world

    @contextmanager
    def running(self, *, small_writes_hold_lock=True, lists_files=False):
        """Patch the engine.

        Small writes can be made to release the lock as large ones do, and a new server to list the
        folders as it does for another engine's table.
        """
        replacements = {
            "runtime.threads.BoundedExecutor.submit": submit_inline,
            "commit.lock.run_periodically": self._run_periodically,
            "commit.inflight.run_periodically": self._run_periodically,
            "commit.lock.run_later": self._run_later,
            "runtime.threads.run_later": self._run_later,
            "read.decoder.decode_data_block": lambda data, avro: _decode_once(bytes(data), avro),
        }
        if not small_writes_hold_lock:
            replacements["write.committer._SMALL_WRITE_BYTES"] = 0
        if lists_files:
            replacements["timeline.state.replay_files"] = lambda *_: None
        with ExitStack() as patches:
            patches.enter_context(patch("functools.cached_property.__get__", _get_without_lock))
            for name, value in replacements.items():
                patches.enter_context(patch(f"hudi_flight_engine.{name}", value))
            yield self

    def server(self, name="server", faults=lambda verb, path: None, skew=0.0):
        """Start a server. `faults(verb, path)` returns the fault of each request, or None."""

        def before(verb, path):
            fault = faults(verb, path)
            self.scheduler.sleep(_PAUSE_SECONDS.get(fault, _REQUEST_SECONDS))
            if path != LOCK_FILE and fault is None:
                self._run_due_tasks()
            self.trace.append(f"{self.scheduler.elapsed:10.4f} {name} {verb} {path} {fault or ''}")
            return fault

        runtime = Runtime(
            workers=1,
            clock=lambda: self.scheduler.now() + timedelta(seconds=skew),
            sleep=self.scheduler.sleep,
            randomness=random.Random(self.random.getrandbits(64)),
        )
        kind = {"is_local": self.is_local, "rewrite_seconds": self.rewrite_seconds}
        return Table(Connection(self.store, before, **kind), runtime)

    def _run_later(self, seconds, work, purpose):
        """Run the work at once. If it has a delay, then as often the server never gets to it."""
        if not seconds or self.random.random() < 0.5:
            with log_failures(purpose):
                work()
        return SimpleNamespace(cancel=lambda: None)

    @contextmanager
    def _run_periodically(self, seconds, tick, _purpose):
        tasks = vars(self._own).setdefault("tasks", [])
        tasks.append(task := _PeriodicTask(seconds, tick, self.scheduler.elapsed + seconds))
        try:
            yield
        finally:
            tasks.remove(task)

    def _run_due_tasks(self):
        """A paused server renews nothing. Overdue renewals and heartbeats run between requests."""
        for task in getattr(self._own, "tasks", ()):
            if task.due <= self.scheduler.elapsed:
                task.due = float("inf")
                with log_failures("a periodic task"):
                    task.tick()
                task.due = self.scheduler.elapsed + task.seconds
