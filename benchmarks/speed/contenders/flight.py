"""The limit for a read: Flight and Parquet with no Hudi, from another process."""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import pyarrow as pa
from pyarrow import flight

from benchmarks.speed.contenders.base import RunCounts, Worker
from benchmarks.speed.digest import compute_digest
from benchmarks.speed.workers.calls import time_call


class BareFlight(Worker):
    runs = RunCounts(long=1, usual=5, short=5)
    version = f"pyarrow {pa.__version__}"
    ways = tuple((reader, streams) for reader in ("batches", "scanner") for streams in (2, 4, 8))

    def start(self):
        self.spawn([sys.executable, "-m", "benchmarks.speed.workers.flight"])
        self._client = self.enter_context(flight.connect(self.call("url")))

    def read(self, table, schema, way):
        return time_call(self._fetch, table, way)

    def digest(self, table, schema, way):
        return compute_digest(self._fetch(table, way), schema)

    def _fetch(self, table, way):
        reader, streams = way
        files = (self.folder / table).iterdir()
        with ThreadPoolExecutor(streams) as pool:
            return pa.concat_tables(pool.map(self._download, repeat(reader), files))

    def _download(self, reader, file):
        return self._client.do_get(flight.Ticket(f"{reader} {file}")).read_all()
