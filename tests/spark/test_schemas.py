"""Each engine reads and writes a table whose schema the other has changed."""

from datetime import date
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pytest

from tests.spark.harness import WRITE, layout
from tests.spark.sharing import NO_METADATA, Shared

ON_READ = {"hoodie.schema.on.read.enable": True}
# Spark's vectorised reader cannot convert a type inside a struct.
NESTED = {"spark.sql.parquet.enableNestedColumnVectorizedReader": False}
KINDS = ["mor", "cow"]


def rows(ids, ts, **columns):
    """Each column is a type and the value of every row. Even and odd ids are kept apart."""
    keys = {"id": ids, "ts": [ts] * len(ids), "city": [f"c{n % 2}" for n in ids]}
    values = {name: pa.array([value] * len(ids), kind) for name, (kind, value) in columns.items()}
    return pa.table(keys | values)


def car(seats, **more):
    return pa.struct({"seats": seats, **more})


def narrow(ids, ts):
    return rows(ids, ts, n=("int32", ts), x=("float32", 1.5), car=(car(pa.int32()), {"seats": 4}))


def wide(ids, ts, n=None, make=None, tip=None):
    kind = car(pa.int64(), make=pa.string())
    columns = {"n": ("int64", n or ts), "x": ("float64", 1.5)}
    return rows(ids, ts, **columns, car=(kind, {"seats": 4, "make": make}), tip=("float64", tip))


@pytest.mark.parametrize("kind", KINDS)
def test_spark_follows_a_table_that_grew_to_fit_our_rows(each_spark, tmp_path, kind):
    shared = Shared(each_spark, tmp_path / "t", NO_METADATA | NESTED)
    table = shared.create(narrow([0], 0).schema, type=kind).ours
    table.append(narrow(range(6), 1))
    table.upsert(narrow([0, 1], 2))
    grown = wide([2], 3, 2**40, "vw", 0.5)
    table.upsert(grown.select(grown.column_names[::-1]), schema_strategy="merge")
    shared.check(wide([0, 1], 2), grown, wide([3, 4, 5], 1))

    shared.spark_write(wide([3], 4, 2**41, "kia", 1.5))
    if kind == "mor":
        each_spark.compact(shared.path, NO_METADATA)
    shared.check(wide([0, 1], 2), grown, wide([3], 4, 2**41, "kia", 1.5), wide([4, 5], 1))


def test_we_follow_a_table_that_grew_to_fit_sparks_rows(spark, tmp_path):
    shared = Shared(spark, tmp_path / "t", NO_METADATA | NESTED)
    options = layout("id", "city", "ts", merge_on_read=True)
    shared.spark_write(narrow(range(6), 1), options=options).spark_write(narrow([0, 1], 2))
    grown = wide([2], 3, 2**40, "vw", 0.5)
    shared.spark_write(grown)

    shared.ours.upsert(narrow([3], 4))
    expected = wide([0, 1], 2), grown, wide([3], 4), wide([4, 5], 1)
    shared.check(*expected)
    shared.ours.compact()
    shared.check(*expected)


def test_spark_follows_alterations_that_need_no_column_ids(spark, tmp_path):
    def after(ids, ts, tip=None):
        columns = {"x": ("float64", 1.1), "n": ("string", str(ts)), "tip": ("int32", tip)}
        return rows(ids, ts, **columns, fare=(pa.decimal128(11, 2), Decimal("1.50")))

    def before(ids, ts):
        fare = pa.decimal128(10, 2), Decimal("1.50")
        return rows(ids, ts, n=("int32", ts), x=("float32", 1.1), fare=fare)

    shared = Shared(spark, tmp_path / "t", NO_METADATA).create(before([0], 0).schema)
    shared.ours.append(before(range(4), 1))
    shared.ours.upsert(before([0], 2))
    retype = {"n": pa.string(), "x": pa.float64(), "fare": pa.decimal128(11, 2)}
    assert not shared.ours.alter(add={"tip": pa.int32()}, retype=retype, move={"x": "id"})
    shared.check(after([0], 2), after([1, 2, 3], 1))

    shared.spark_write(after([1], 3, tip=7))
    spark.compact(shared.path, NO_METADATA)
    shared.check(after([0], 2), after([1], 3, tip=7), after([2, 3], 1))


def original(ids, ts):
    columns = {"rider": ("string", f"r{ts}"), "fare": ("float64", 9.5), "n": ("int32", ts)}
    return rows(ids, ts, **columns, day=("string", "2024-01-02"), car=(car("int32"), {"seats": 4}))


def altered(ids, ts, fare=None, seats="places"):
    """`rider` and `car.seats` are renamed, `n` and `day` retyped, and `fare` is a new column."""
    return rows(
        ids,
        ts,
        guest=("string", f"r{ts}"),
        n=(pa.decimal128(12, 2), Decimal(ts)),
        day=("date32", date(2024, 1, 2)),
        car=(pa.struct({seats: pa.int32()}), {seats: 4}),
        fare=("float64", fare),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_spark_follows_our_column_ids(each_spark, tmp_path, kind):
    # Hudi 1.0.2 reads a renamed nested field as null from any log, even one of its own.
    nested = {} if (each_spark.version, kind) == (8, "mor") else {"car.seats": "places"}
    after = partial(altered, seats=nested.get("car.seats", "seats"))

    shared = Shared(each_spark, tmp_path / "t", NO_METADATA | ON_READ | NESTED)
    table = shared.create(original([0], 0).schema, type=kind).ours
    table.append(original(range(6), 1))
    table.upsert(original([0, 1], 2))
    assert table.alter(
        drop=["fare"],
        rename={"rider": "guest", **nested},
        retype={"n": pa.decimal128(12, 2), "day": pa.date32()},
    )
    table.alter(add={"fare": pa.float64()})
    table.upsert(after([2], 3, 1.5))
    shared.check(after([0, 1], 2), after([2], 3, 1.5), after([3, 4, 5], 1))

    shared.spark_write(after([3], 4, 2.5))
    table.compact()
    table.upsert(after([4], 5, 3.5))
    written = after([2], 3, 1.5), after([3], 4, 2.5), after([4], 5, 3.5)
    shared.check(after([0, 1], 2), after([5], 1), *written)


def test_we_follow_sparks_column_ids(spark, tmp_path):
    shared = Shared(spark, tmp_path / "t", NO_METADATA | ON_READ | NESTED)
    options = layout("id", "city", "ts", merge_on_read=True)
    shared.spark_write(original(range(6), 1), options=options)
    shared.ours.upsert(original([0, 1], 2))
    for change in (
        "RENAME COLUMN rider TO guest",
        "RENAME COLUMN car.seats TO places",
        "ALTER COLUMN n TYPE decimal(12, 2)",
        "ALTER COLUMN day TYPE date",
        "DROP COLUMN fare",
        "ADD COLUMNS (fare double)",
    ):
        dropping = {WRITE + "schema.allow.auto.evolution.column.drop": True}
        shared.spark_sql(f"ALTER TABLE t {change}", dropping)

    shared.ours.upsert(altered([2], 3, 1.5))
    expected = altered([0, 1], 2), altered([2], 3, 1.5), altered([3, 4, 5], 1)
    shared.check(*expected)
    shared.ours.compact()
    shared.check(*expected)


def test_a_default_spark_write_keeps_our_column_ids(each_spark, tmp_path):
    """Spark's writer finds the setting in the table's properties. Its reader does not."""
    shared = Shared(each_spark, tmp_path / "t", NO_METADATA | ON_READ)
    table = shared.create(rows([0], 0, old=("int32", 0)).schema, type="cow").ours
    table.append(rows([0, 1, 2], 1, old=("int32", 7)))
    table.alter(rename={"old": "new"})
    each_spark.write(shared.path, rows([0], 2, new=("int32", 8)), options=NO_METADATA)
    shared.check(rows([0], 2, new=("int32", 8)), rows([1, 2], 1, new=("int32", 7)))


def test_spark_shares_a_table_with_labels_and_untyped_columns(spark, tmp_path):
    def frame(ids, ts, score, name="Mass (g)", note=None):
        columns = {name: ("float64", 1.5), "score": score, "note": note or (pa.null(), None)}
        return rows(ids, ts, **columns)

    def stored(ids, ts, score):
        return frame(ids, ts, ("int64", score), "mass_g", ("string", None))

    first = frame(range(4), 1, (pa.null(), None))
    shared = Shared(spark, tmp_path / "t").create(first.schema)
    shared.ours.upsert(first)
    shared.ours.upsert(frame([0], 2, (pa.null(), None)))
    shared.ours.upsert(frame([1], 3, ("int64", 7)))
    shared.spark_write(stored([2], 4, 8))
    shared.ours.upsert(frame([3], 5, ("int64", 9)))
    shared.check(stored([0], 2, None), stored([1], 3, 7), stored([2], 4, 8), stored([3], 5, 9))
