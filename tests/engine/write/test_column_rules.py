"""Comments, NOT NULL and defaults, through each of the engine's ways of writing."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from hudi_flight_engine import ColumnAttributes, Table
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, TooLargeError
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.write import committer, definition
from hudi_flight_engine.write.precombine import RowChecker

NAME = ColumnAttributes(comment='it\'s "who"', not_null=True)
LEVEL = ColumnAttributes(default="7")
SCHEMA = pa.schema(
    [
        pa.field("id", pa.int64()),
        pa.field("name", pa.string(), metadata=NAME.to_metadata()),
        pa.field("level", pa.int32(), metadata=LEVEL.to_metadata()),
    ],
    ColumnAttributes(comment="people").to_metadata(),
)


def rows(table, **options):
    return [
        tuple(one.values()) for one in table.scan(**options).to_arrow().sort_by("id").to_pylist()
    ]


def stream(table, data):
    return list(table.write_batches("upsert", data, [(1, None), (len(data) - 1, None)]))


def staged(table, data):
    transaction = table.begin()
    table.commit(transaction, [table.stage(transaction, "upsert", data)])


def spooled(table, data):
    with table.append_spool(data.schema) as spool:
        spool.add(data)
        spool.finish()
        table.append(spool)


WRITES = [
    Table.append,
    Table.upsert,
    Table.overwrite_table,
    lambda table, data: table.upsert(data, partial=True),
    stream,
    staged,
    spooled,
]


@pytest.fixture
def table(tmp_path):
    return Table.create(tmp_path / "t", SCHEMA, key="id")


@pytest.mark.parametrize("write", WRITES)
def test_a_write_gets_defaults_and_refuses_nulls(table, write):
    for bad in ({"id": [1, 2], "name": ["a", None]}, {"id": [1, 2]}):
        with pytest.raises(SchemaMismatchError, match='"name" is NOT NULL'):
            write(table, pa.table(bad))
    write(table, pa.table({"id": [1, 2], "name": ["a", "b"]}))
    assert rows(table) == [(1, "a", 7), (2, "b", 7)]
    write(table, pa.table({"id": [3, 4], "name": ["c", "d"], "level": [None, 1]}))
    assert rows(table)[-2:] == [(3, "c", None), (4, "d", 1)]


def test_stored_rows_keep_their_values_and_can_be_deleted(table):
    table.upsert(pa.table({"id": [1, 2], "name": ["a", "b"], "level": [None, 2]}))
    table.upsert(pa.table({"id": [1, 2, 3], "name": ["x", "y", "z"]}), partial=True)
    assert rows(table) == [(1, "x", None), (2, "y", 2), (3, "z", 7)]
    with pytest.raises(SchemaMismatchError, match="NOT NULL"):
        table.update({"name": "nullif(name, 'y')"})
    table.upsert(pa.table({"id": [1], "_hoodie_is_deleted": [True]}))
    table.delete(pa.table({"id": [2]}))
    assert rows(table) == [(3, "z", 7)]


def test_a_dry_run_knows_the_rules(table):
    sent, found = pa.table({"id": [1]}), table.describe()
    options = {"merge_schema": False, "drop_unknown_columns": False, "input_bytes": 1}
    checker = RowChecker(found.properties, found.schema, sent.schema, operation="append", **options)
    with pytest.raises(SchemaMismatchError, match="NOT NULL"):
        checker.add(sent)


def test_not_null_is_set_only_where_it_holds(table):
    before = table.upsert(pa.table({"id": [1], "name": ["a"], "level": [None]})).requested_time
    with pytest.raises(SchemaMismatchError, match="stored rows"):
        table.alter(not_null={"level": True})
    with pytest.raises(SchemaMismatchError, match="give it a default"):
        table.alter(add={"more": pa.int32()}, not_null={"more": True})
    table.update({"level": "1"})
    table.alter(not_null={"level": True, "name": False})
    table.upsert(pa.table({"id": [2]}))
    with pytest.raises(SchemaMismatchError, match='"level" is NOT NULL'):
        table.restore(before)
    assert rows(table) == [(1, "a", 1), (2, None, 7)]


def test_a_null_that_races_set_not_null_is_found(table, tmp_path, monkeypatch):
    def write_first(*arguments):
        monkeypatch.undo()
        Table.open(tmp_path / "t").upsert(pa.table({"id": [1], "name": ["a"], "level": [None]}))
        return definition.commit_plan(*arguments)

    monkeypatch.setattr(definition, "commit_plan", write_first)
    with pytest.raises(SchemaMismatchError, match="stored rows"):
        table.alter(not_null={"level": True})


@pytest.mark.parametrize("kind", ["mor", "cow"])
def test_stored_rows_get_the_default_of_a_new_column(tmp_path, kind):
    table = Table.create(tmp_path / "t", SCHEMA, key="id", type=kind)
    before = table.upsert(pa.table({"id": [1], "name": ["a"]})).requested_time
    commits = len(table.timeline())
    table.alter(
        rename={"level": "rank"},
        add={"tag": pa.string()},
        defaults={"tag": "'new'"},
        not_null={"tag": True},
    )
    assert len(table.timeline()) == commits + 1
    table.alter(defaults={"tag": "'newer'", "rank": None})
    table.upsert(pa.table({"id": [2], "name": ["b"]}))
    assert rows(table) == [(1, "a", 7, "new"), (2, "b", None, "newer")]
    assert rows(table, as_of=before) == [(1, "a", 7)]


@pytest.mark.parametrize(
    ("kind", "sql", "value"),
    [
        (pa.float32(), "-0.5", -0.5),
        (pa.int64(), "'3'", 3),
        (pa.decimal128(5, 2), "1.5", Decimal("1.50")),
        (pa.bool_(), "TRUE", True),
        (pa.string(), "'a;--'", "a;--"),
        (pa.date32(), "DATE '2024-01-31' + 1", date(2024, 2, 1)),
        (pa.timestamp("us"), "'2024-01-31 01:00'", datetime(2024, 1, 31, 1)),
    ],
)
def test_constant_defaults(table, kind, sql, value):
    table.alter(add={"c": kind}, defaults={"c": sql})
    table.upsert(pa.table({"id": [1], "name": ["a"]}))
    assert rows(table) == [(1, "a", 7, value)]


def test_a_write_reads_the_clock_once(table):
    kinds = {"at": pa.timestamp("us", "UTC"), "wall": pa.timestamp("us"), "day": pa.date32()}
    table.alter(
        add=kinds, defaults={"at": "now()", "wall": "current_timestamp", "day": "current_date"}
    )
    start = datetime.now(UTC)
    table.upsert(pa.table({"id": [1, 2], "name": ["a", "b"]}))
    ((at, wall, day),) = {row[3:] for row in rows(table)}
    assert start <= at <= datetime.now(UTC)
    assert (wall, day) == (at.replace(tzinfo=None), at.date())


@pytest.mark.parametrize("sql", ["1.5", "'x'", "id", "now()", "1 -- x", "1;", "uuid()", "1e30"])
def test_a_bad_default_is_refused(table, sql):
    with pytest.raises(InvalidRequestError, match='default for the column "level"'):
        table.alter(defaults={"level": sql})


def test_attributes_follow_their_columns(table, tmp_path):
    table.upsert(
        pa.table({"id": [1], "name": ["a"], "level": [2**40], "x": [1]}), schema_strategy="merge"
    )
    table.alter(
        rename={"name": "level", "level": "name"}, add={"s": pa.list_(pa.struct({"f": "int32"}))}
    )
    table.alter(comments={"x": "gone", "s.f": "inner"})
    table.alter(drop=["x"], add={"x": pa.int32()})
    with pytest.raises(TooLargeError):
        table.alter(comment="x" * 20_000)
    table.clone(tmp_path / "copy")
    plain = ColumnAttributes()
    for found in (table.describe(), Table.open(tmp_path / "copy").describe()):
        assert found.comment == "people"
        assert found.column_attributes == {
            "id": plain,
            "level": NAME,
            "name": LEVEL,
            "s": plain,
            "x": plain,
        }
    table.alter(
        comment="", comments={"level": None}, not_null={"level": False}, defaults={"name": None}
    )
    found = table.describe()
    assert (found.comment, set(found.column_attributes.values())) == (None, {plain})
    assert "hoodie.flight.column.attributes" not in found.properties


def test_attributes_outlast_a_commit_that_lacks_them(table, tmp_path, monkeypatch):
    declared = table.describe().column_attributes
    bare = TableSchema.from_arrow(table.describe().schema, "t")
    with monkeypatch.context() as another_engine:
        another_engine.setattr(committer, "build_extra_metadata", lambda *_, **__: {})
        another_engine.setattr(TableSchema, "commit_metadata", lambda _: {"schema": bare.avro})
        table.upsert(pa.table({"id": [1], "name": ["a"]}))
    for key in (2, 3):  # the second follows a commit of ours
        reopened = Table.open(tmp_path / "t")
        found = reopened.describe()
        assert (found.comment, found.column_attributes) == ("people", declared)
        reopened.upsert(pa.table({"id": [key], "name": ["b"]}))
