"""A warehouse on a disk, with the tables and transactions that one server has of it."""

from contextlib import nullcontext
from datetime import timedelta

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_engine.transactions.manager import TransactionManager
from tests.support.tables import SCHEMA

TIMEOUT = timedelta(hours=1)


class Warehouse:
    def __init__(self, folder, runtime=None):
        self.folder, self.runtime = folder, runtime or Runtime(workers=2)
        self._tables = {}
        self.manager = TransactionManager(LocalStorage(folder), self.runtime, self.find, TIMEOUT)

    def create(self, name, first_rows=None, schema=SCHEMA, **settings):
        settings = {"key": "id", "ordering": "ts"} | settings
        table = Table.create(
            (self.folder / name).resolve(), schema, runtime=self.runtime, **settings
        )
        self._tables[name] = table
        if first_rows is not None:
            table.append(first_rows)
        return table

    def find(self, name):
        if not Table.exists(self.folder / name):
            return None
        if name not in self._tables:
            self._tables[name] = Table.open(self.folder / name, runtime=self.runtime)
        return self._tables[name]

    def begin(self):
        return Client(self, self.manager.begin())

    def leftovers(self):
        """The files that transactions have in the warehouse."""
        patterns = ".transactions/logs/*", ".transactions/decisions/*", "*/.hoodie/.flight/staged/*"
        return [path for pattern in patterns for path in self.folder.glob(pattern)]


class Client:
    """A transaction that is joined anew for each use, as it is in each request."""

    def __init__(self, warehouse, id, user=None):
        self.warehouse, self.id, self._user = warehouse, id, user

    def join(self):
        return self.warehouse.manager.join(self.id, self._user)

    def __getitem__(self, name):
        return self.join().table(name, self.warehouse.find(name))

    def commit(self):
        self.join().commit(lambda name: nullcontext(self.warehouse.find(name)))

    def roll_back(self):
        self.join().roll_back()
