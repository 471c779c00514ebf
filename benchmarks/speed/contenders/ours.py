"""hudi-flight: a server with its default settings, and its Python client in this process."""

from contextlib import ExitStack
from importlib.metadata import version

import hudi_flight
from benchmarks.speed.contenders.base import Contender, RunCounts, read_peak_bytes
from benchmarks.speed.digest import compute_digest
from benchmarks.speed.workers.calls import time_call
from benchmarks.trips import LAYOUT
from tests.support.server import serve_process

_WARM_UP_ROWS = 100  # enough to reach every partition


class Ours(Contender):
    runs = RunCounts(long=3, usual=5, short=21)
    version = f"hudi-flight {version('hudi-flight')}"

    def start(self):
        self.warehouse = [self.folder]
        self.properties = {}
        self.server = None
        self._earlier_peak = 0
        self._serving = self.enter_context(ExitStack())
        self.restart(maintenance=True)

    def restart(self, *, maintenance):
        if self.server:
            self._earlier_peak = self.peak_bytes()
        self._serving.close()
        flags = [] if maintenance else ["--no-maintenance"]
        log = self._serving.enter_context((self.folder / ".log").open("a"))
        serving = serve_process(*self.warehouse, *flags, stderr=log)
        self.server, self.url = self._serving.enter_context(serving)
        self._connection = self._serving.enter_context(hudi_flight.connect(self.url))
        self._tables = {}

    def table(self, name):
        if name not in self._tables:
            self._tables[name] = self._connection.table(name)
        return self._tables[name]

    def load(self, table, source, type):
        def work(rows):
            settings = {"type": type, "properties": self.properties, **LAYOUT}
            self._connection.create_table(table, rows.schema, **settings).append(rows)

        return time_call(work, source.in_memory())

    def upsert(self, table, source):
        return time_call(lambda rows: self.table(table).upsert(rows), source.in_memory())

    def compact(self, table):
        return time_call(self.table(table).compact)

    def read(self, table, schema, way):
        return time_call(self.fetch, table)

    def digest(self, table, schema, way):
        return compute_digest(self.fetch(table), schema)

    def fetch(self, table, **options):
        return self.table(table).scan(**options).to_arrow()

    def peak_bytes(self):
        return max(self._earlier_peak, read_peak_bytes(self.server.pid))

    def drop(self, table):
        self._connection.drop_table(table, purge=True)

    def warm_up(self, table, data):
        self.table(table).upsert(data.base.rows()[:_WARM_UP_ROWS])
