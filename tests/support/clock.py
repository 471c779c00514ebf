"""A simulated clock, for days of a table's life in seconds.

    with SimulatedClock(ago=timedelta(days=8)) as clock:
        table = Table.create(folder, schema, runtime=clock.runtime(maintenance=True))
        table.upsert(rows)
        clock.advance(hours=12)  # and the table's services run as they come due

It runs at the usual speed between jumps, so work takes as long as it really does.
"""

import os
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

from hudi_flight_engine import Runtime
from hudi_flight_engine.storage.local import LocalStorage


class SimulatedClock:
    """Within its `with` block, `time.monotonic` and the times of tables' local files follow it."""

    def __init__(self, ago=timedelta()):
        """It starts this far in the past. Spark ignores commits from the future."""
        self._start_offset = -ago.total_seconds()
        self._skipped = 0.0
        self._schedulers = []
        self._cleanup = ExitStack()

    def __enter__(self):
        monotonic, patches = time.monotonic, self._cleanup
        patches.enter_context(patch("time.monotonic", lambda: monotonic() + self._skipped))
        for name in ("create", "replace", "touch", "swap"):
            dating = self._dating(getattr(LocalStorage, name))
            patches.enter_context(patch.object(LocalStorage, name, dating))
        dating = self._dating_output(LocalStorage.output)
        patches.enter_context(patch.object(LocalStorage, "output", dating))
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def now(self):
        return datetime.fromtimestamp(self._timestamp(), UTC)

    def runtime(self, **settings):
        """A `Runtime` on this clock. Its background jobs run only within `advance`."""
        runtime = Runtime(clock=self.now, sleep=self._skip, **settings)
        runtime.scheduler = _SimulatedScheduler()
        self._schedulers.append(runtime.scheduler)
        return self._cleanup.enter_context(runtime)

    def advance(self, **duration):
        """Move on by a `timedelta` of these arguments."""
        self.advance_to(self.now() + timedelta(**duration))

    def advance_to(self, moment):
        """Move on to a moment. Each background job runs on this thread, when its time has come."""
        end = time.monotonic() + moment.timestamp() - self._timestamp()
        while waiting := [one for one in self._schedulers if one.next_due <= end]:
            scheduler = min(waiting, key=lambda one: one.next_due)
            self._skip(scheduler.next_due - time.monotonic())
            scheduler.run_next()
        self._skip(end - time.monotonic())

    def _skip(self, seconds):
        self._skipped += max(0.0, seconds)

    def _timestamp(self):
        return time.time() + self._start_offset + self._skipped

    def _dating(self, write):
        def write_and_date(storage, path, *arguments, **options):
            result = write(storage, path, *arguments, **options)
            self._date(storage, path)
            return result

        return write_and_date

    def _dating_output(self, output):
        @contextmanager
        def output_and_date(storage, path, **options):
            with output(storage, path, **options) as file:
                yield file
            self._date(storage, path)

        return output_and_date

    def _date(self, storage, path):
        file, now = f"{storage.uri.removeprefix('file:')}/{path}", self._timestamp()
        for place in (file, f"{file}.d"):  # a file that is swapped is stored as a folder
            with suppress(FileNotFoundError):
                os.utime(place, (now, now))
                return


class _SimulatedScheduler:
    """The engine's `Scheduler` without its threads."""

    def __init__(self):
        self.is_closed = False
        self._due = {}

    @property
    def next_due(self):
        return min(self._due.values(), default=float("inf"))

    def schedule(self, job, seconds=0):
        if not self.is_closed:
            self._due[job] = min(time.monotonic() + seconds, self._due.get(job, float("inf")))

    def cancel(self, job):
        self._due.pop(job, None)

    def close(self, _timeout_seconds=None):
        self.is_closed = True
        self._due.clear()

    def run_next(self):
        job = min(self._due, key=self._due.get)
        del self._due[job]
        job()
