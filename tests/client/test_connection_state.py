"""USE and temporary tables, through the Python client."""

import pytest

from hudi_flight import NotFoundError


def values(db, text):
    return db.sql(text).read_all().column(0).to_pylist()


def test_a_connection_keeps_its_schema_and_temporary_tables(connect, db, warehouse, name):
    db.create_table(f"sales.{name}", [{"n": 1}])
    with connect() as own:
        own.sql("USE sales")
        assert values(own, f"FROM {name}") == [1]
        own.sql(f"CREATE TEMP TABLE {name} AS SELECT n + 1 AS n FROM {name}")
        assert values(own, f"FROM {name}") == [2]
        assert own.sql(f"FROM {name} WHERE n = ?", [2]).read_all().num_rows == 1
        assert own.table_names() == db.table_names()
        assert values(db, "SELECT current_schema()") == ["default"]
        with pytest.raises(NotFoundError):
            db.sql(f"FROM {name}")
        assert len(list(warehouse.glob(".connections/*"))) == 2
    assert not list(warehouse.glob(".connections/*"))
