"""A statement never sees a part of a commit over several tables."""

import pytest

import hudi_flight
from hudi_flight_engine import Runtime
from hudi_flight_server.sql.tables import StatementTables
from tests.engine.transactions.warehouses import Warehouse
from tests.support.server import serving
from tests.support.tables import rows

TOTAL = "SELECT (SELECT sum(ts) FROM a{0}) + (SELECT sum(ts) FROM b{0})"


@pytest.fixture
def db(tmp_path, monkeypatch):
    """A connection whose next statement is overtaken by a transfer after its first snapshot."""
    with Runtime(workers=2) as runtime, serving(tmp_path) as wire:
        warehouse = Warehouse(tmp_path, runtime)
        for name in ("a", "b", "result"):
            warehouse.create(name, rows((1, 10, "first")))
        transfer = warehouse.begin()
        transfer["a"].update({"ts": "ts - 3"})
        transfer["b"].update({"ts": "ts + 3"})
        waiting, add_snapshot = [transfer], StatementTables.add_snapshot

        def add_and_transfer(tables, read, scan):
            add_snapshot(tables, read, scan)
            if waiting and read.table != "result":
                waiting.pop().commit()

        monkeypatch.setattr(StatementTables, "add_snapshot", add_and_transfer)
        with hudi_flight.connect(wire.url) as connection:
            yield connection
        assert not waiting


@pytest.mark.parametrize("clause", ["", " FOR TIME AS OF '2999-01-01'"])
def test_a_query(db, clause):
    assert db.sql(TOTAL.format(clause)).to_arrow()[0].to_pylist() == [20]


def test_a_statement_that_writes(db):
    db.sql(f"UPDATE result SET ts = ({TOTAL.format('')})")
    assert db.table("result").scan().to_arrow()["ts"].to_pylist() == [20]
