import pyarrow as pa
import pytest

import hudi_flight
from tests.support.server import trips, tuples


def test_create_from_a_schema(db, name):
    table = db.create_table(
        name, trips().schema, key=["id", "ts"], partition_by="city", type="cow", table_version=6
    )
    found = db.table(name).describe()
    assert (found.table, found.type, found.table_version) == (name, "cow", 6)
    assert (found.key, found.partition_by, found.ordering) == (("id", "ts"), ("city",), ())
    assert table.schema.types == trips().schema.types
    assert table.scan().to_arrow().num_rows == 0


def test_create_from_data_keeps_one_row_for_each_key_and_says_so(db, name):
    with pytest.warns(UserWarning, match="1 row repeats the key"):
        table = db.create_table(name, [{"id": 1}, {"id": 1}], key="id")
    assert table.scan().to_arrow().num_rows == 1


def test_create_from_data_keeps_every_row_without_a_key(db, name):
    assert db.create_table(name, [{"id": 1}, {"id": 1}]).scan().to_arrow().num_rows == 2


@pytest.mark.parametrize("data", [trips((9, "la", 1, 1.0)), trips().schema], ids=["rows", "schema"])
def test_an_existing_table_is_left_alone(db, table, data):
    with pytest.raises(hudi_flight.AlreadyExistsError):
        db.create_table(table.name, data)
    assert db.create_table(table.name, data, if_not_exists=True).scan().to_arrow().num_rows == 3


def test_list_and_drop(db, table):
    assert table.name in db.table_names()
    db.drop_table(table.name, purge=True)
    assert table.name not in db.table_names()
    with pytest.raises(hudi_flight.NotFoundError):
        db.table(table.name)


def test_writes_report_their_counts(table):
    upsert = table.upsert(trips((1, "sf", 2, 11.0), (4, "sf", 1, 40.0)))
    assert (upsert.num_inserts, upsert.num_updates) == (1, 1)
    assert table.append(trips((5, "la", 1, 50.0))).num_inserts == 1
    assert table.update({"fare": "fare + 1"}, "id = 1").num_updates == 1
    assert table.delete("fare = 20").num_deletes == 1
    assert table.delete_rows([{"id": 3, "city": "nyc"}]).num_deletes == 1
    assert table.delete_keys([("4", "city=sf")]).num_deletes == 1
    assert tuples(table.scan().to_arrow()) == [(1, "sf", 2, 12.0), (5, "la", 1, 50.0)]


def test_overwrites(table):
    table.overwrite(trips((7, "sf", 1, 1.0)))
    assert tuples(table.scan(columns="id").to_arrow()) == [(3,), (7,)]
    table.overwrite_table(trips((8, "la", 1, 1.0)))
    assert tuples(table.scan(columns="id").to_arrow()) == [(8,)]


def test_schema_options(table):
    row = {"id": 1, "city": "sf", "ts": 2, "tip": 1.5}
    assert table.upsert([row], partial=True, drop_unknown_columns=True).dropped_columns == ("tip",)
    table.upsert([row], partial=True, schema_strategy="merge")
    assert tuples(table.scan(filter="id = 1").to_arrow()) == [(1, "sf", 2, 10.0, 1.5)]


def test_alter(table):
    altered = table.alter(add={"tags": "array<string>"}, drop="fare")
    assert altered.schema.names == ["id", "city", "ts", "tags"]
    assert altered.schema.field("tags").type == pa.list_(pa.string())
    assert altered.warnings


def test_history_files_and_compaction(table):
    upsert = table.upsert(trips((1, "sf", 2, 11.0)), message="fix a fare")
    last = table.history()[-1]
    assert (last.requested_time, last.message) == (upsert.requested_time, "fix a fare")
    assert table.partitions() == ["city=nyc", "city=sf"]
    assert [len(each.log_files) for each in table.file_slices(filter="city = 'sf'")] == [1]
    assert table.compact().num_log_files == 1
    assert all(each.log_files == () for each in table.file_slices())
