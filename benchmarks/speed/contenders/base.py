"""What the workload asks of a contender, and how it reaches one in another process."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.digest import compute_digest
from benchmarks.speed.inputs import read_arrow

ROOT = Path(__file__).parents[3]


class SkippedError(Exception):
    """Something that this part needs is not there."""


@dataclass(frozen=True)
class RunCounts:
    long: int
    """Loads and compactions."""
    usual: int
    short: int
    """Calls that take us milliseconds."""


class Contender(ExitStack):
    """Keeps its tables in `folder`. Each piece of work returns the seconds that it took."""

    runs: RunCounts
    version: str
    ways = ("read",)
    """Its ways to read a table. The fastest counts."""
    compacts = True

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def start(self):
        """Start its process, or raise `SkippedError`."""
        raise NotImplementedError

    def load(self, table, source, type):
        """Create a table that holds the rows of an input, with no look-up of keys."""
        raise NotImplementedError

    def upsert(self, table, source):
        raise NotImplementedError

    def compact(self, table):
        raise NotImplementedError

    def read(self, table, schema, way):
        raise NotImplementedError

    def digest(self, table, schema, way):
        """Of the rows that `read` gives."""
        raise NotImplementedError

    def peak_bytes(self):
        raise NotImplementedError

    def drop(self, table):
        shutil.rmtree(self.folder / table)

    def restart(self, *, maintenance):
        """Only a server has caches to lose and background work to turn off."""

    def warm_up(self, table, data):
        """Fill the caches that an upsert uses, and leave the rows as they are."""


class Worker(Contender):
    """A program that takes a call as a line of JSON, times it, and replies in the same way."""

    def spawn(self, line, environment=os.environ):
        self._log = self.folder / "worker.log"
        self._process = subprocess.Popen(
            line,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.enter_context(self._log.open("w")),
            text=True,
            cwd=self.folder,
            env={**environment, "PYTHONPATH": str(ROOT)},
            process_group=0,
        )
        self.enter_context(self._process)
        self.callback(os.killpg, self._process.pid, signal.SIGKILL)  # Spark's JVM too

    def call(self, call, table=None, **arguments):
        if table:
            arguments["path"] = self.folder / table
        request = json.dumps({"call": call, **arguments}, default=str)
        print(request, file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        raise RuntimeError(f"{call} failed:\n{self._log.read_text(errors='replace')[-6000:]}")

    def load(self, table, source, type):
        return self.call("load", table, source=source.path, type=type)

    def upsert(self, table, source):
        return self.call("upsert", table, source=source.path)

    def compact(self, table):
        return self.call("compact", table)

    def read(self, table, schema, way):
        return self.call("read", table, columns=schema.names, way=way)

    def digest(self, table, schema, way):
        target = self.folder / "export.arrow"
        self.call("export", table, columns=schema.names, way=way, target=target)
        found = compute_digest(read_arrow(target), schema)
        target.unlink()
        return found

    def peak_bytes(self):
        return read_peak_bytes(self._process.pid)


def read_peak_bytes(pid):
    """The most that a process has had resident. Needs Linux."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
