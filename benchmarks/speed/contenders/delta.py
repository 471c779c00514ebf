"""delta-rs, in process. It is no Hudi writer, but the usual choice for a Python user."""

import sys
from importlib.metadata import version
from importlib.util import find_spec

from benchmarks.speed.contenders.base import RunCounts, SkippedError, Worker


class Delta(Worker):
    runs = RunCounts(long=3, usual=3, short=3)
    ways = ("pyarrow", "datafusion")
    compacts = False  # a merge rewrites files, so there are no logs

    def start(self):
        if not find_spec("deltalake"):
            raise SkippedError("deltalake is not installed")
        self.version = f"delta-rs {version('deltalake')}"
        self.spawn([sys.executable, "-m", "benchmarks.speed.workers.delta"])
