"""The forms in which rows can be handed to the client."""

from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import hudi_flight
from tests.support.server import trips, tuples

ROW = (4, "la", 1, 40.0)
ARROW = trips(ROW)
FORMS = {
    "table": lambda: ARROW,
    "batch": lambda: ARROW.to_batches()[0],
    "reader": ARROW.to_reader,
    "rows": ARROW.to_pylist,
    "columns": ARROW.to_pydict,
    "pandas": ARROW.to_pandas,
    "named index": lambda: ARROW.to_pandas().set_index("id"),
    "unnamed index": lambda: ARROW.to_pandas().set_axis(pd.Index([17])),
    "categorical": lambda: ARROW.to_pandas().astype({"city": "category"}),
    "categorical numbers": lambda: ARROW.to_pandas().astype("category"),
    "integers as floats": lambda: ARROW.to_pandas().astype({"id": float, "ts": "Float32"}),
    "nullable types": lambda: ARROW.to_pandas().convert_dtypes(),
    "two index levels": lambda: ARROW.to_pandas().set_index(["city", "id"]),
    "index and column": lambda: ARROW.to_pandas().set_index("id", drop=False),
    "named range": lambda: (
        ARROW.to_pandas().drop(columns="id").set_axis(pd.RangeIndex(4, 5, name="id"))
    ),
    "series": lambda: dict(ARROW.to_pandas().items()),
    "polars": lambda: pl.from_arrow(ARROW),
    "polars categorical": lambda: pl.from_arrow(ARROW).cast({"city": pl.Categorical}),
    "polars lazy": lambda: pl.from_arrow(ARROW).lazy(),
    "list of batches": ARROW.to_batches,
    "generator of batches": lambda: iter(ARROW.to_batches()),
    "generator of rows": lambda: iter(ARROW.to_pylist()),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_writes_the_same_row(table, form):
    table.upsert(FORMS[form]())
    assert tuples(table.scan(filter="id = 4").to_arrow()) == [ROW]


GAPS = pd.DataFrame(
    {
        "id": [1, 2],
        "whole": [7.0, np.nan],
        "nullable": pd.array([7, pd.NA], "Int64"),
        "text": ["a", np.nan],
        "kind": pd.Categorical(["a", None]),
        "at": pd.to_datetime(["2026-03-15 01:00:00.000001+01:00", None]).as_unit("ns"),
        "empty": [np.nan, np.nan],
    }
)
GAPS_SCHEMA = pa.schema(
    {"id": "int64", "whole": "int32", "nullable": "int64", "text": "string", "kind": "string"}
    | {"at": pa.timestamp("us", "UTC"), "empty": "string"}
)
MOMENT = datetime(2026, 3, 15, 0, 0, 0, 1, UTC)


def test_what_pandas_holds_as_missing_is_null_and_survives_a_round_trip(db, name):
    table = db.create_table(name, GAPS_SCHEMA, key="id")
    expected = [(1, 7, 7, "a", "a", MOMENT, None), (2, *[None] * 6)]
    table.upsert(GAPS)
    assert tuples(table.scan().to_arrow()) == expected
    assert table.upsert(table.scan().to_pandas()).num_updates == 2
    assert tuples(table.scan().to_arrow()) == expected


@pytest.mark.parametrize("form", ["to_pandas", "to_polars"])
def test_nested_columns_survive_a_round_trip(db, name, form):
    counts = pa.array([None, [], [("a", 1), ("b", None)]], pa.map_(pa.string(), pa.int64()))
    rows = pa.table(
        {"id": [1, 2, 3], "counts": counts, "tags": [["x", None], [], None]}
        | {"point": [None, {"x": 1}, {"x": None}]}
    )
    table = db.create_table(name, rows, key="id")
    assert table.upsert(getattr(table.scan(), form)()).num_updates == 3
    assert tuples(table.scan().to_arrow()) == tuples(rows)


def test_dicts_may_hold_the_missing_values_of_pandas(db, name):
    rows = [
        {"id": 1, "n": 7, "text": "a", "at": pd.Timestamp(MOMENT), "x": 1.0},
        {"id": 2, "n": pd.NA, "text": np.nan, "at": pd.NaT, "x": np.nan},
    ]
    first, (*second, x) = tuples(db.create_table(name, rows).scan().to_arrow())
    assert (first, second) == ((1, 7, "a", MOMENT, 1.0), [2, None, None, None])
    assert np.isnan(x)


@pytest.mark.parametrize("form", [pd.DataFrame, list])
@pytest.mark.parametrize("lossy", [{"whole": 1.5}, {"at": pd.Timestamp(1, tz="UTC")}])
def test_a_value_that_would_change_is_refused(db, name, form, lossy):
    table = db.create_table(name, GAPS_SCHEMA, key="id")
    with pytest.raises(hudi_flight.SchemaMismatchError, match=next(iter(lossy))):
        table.upsert(form([{"id": 1} | lossy]))


@pytest.mark.parametrize("form", [list, lambda rows: pd.DataFrame(rows, dtype=object)])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([date(2026, 1, 1), None, datetime(2026, 1, 2, 12, 30)], "dates and datetimes"),
        ([datetime(2026, 1, 1), datetime(2026, 1, 2, tzinfo=UTC)], "with and without a time zone"),
        ([date(2026, 1, 1), 20260102], "times and numbers"),
    ],
)
def test_times_of_mixed_kinds_are_refused(db, name, form, values, cause):
    with pytest.raises(hudi_flight.InvalidRequestError, match=f"'at' has .*{cause}"):
        db.create_table(name, form([{"at": value} for value in values]))


def test_a_frame_with_those_habits_makes_a_table(db, name):
    table = db.create_table(name, GAPS.set_index("id"), key="id", partition_by="kind")
    assert table.schema.field("kind").type == pa.string()
    rows = table.scan(columns=["id", "kind", "at"]).to_arrow()
    assert tuples(rows) == [(1, "a", MOMENT), (2, None, None)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"city": "sf"}, "list of one dict"),
        ({"id": 1}, "list of one dict"),
        ([{"id": 1}, (2,)], "some are not"),
        ([{"id": 1, "fare": object()}], "column 'fare'"),
        (pd.Series([1]), "Arrow"),
        ([*ARROW.to_batches(), pa.record_batch({"id": [1]})], "one schema"),
    ],
)
def test_misshapen_data_is_refused(table, data, cause):
    with pytest.raises(hudi_flight.InvalidRequestError, match=cause):
        table.append(data)


def test_a_scan_can_be_written(db, table):
    copy = db.create_table(f"{table.name}_copy", table.scan(), key="id")
    assert tuples(copy.scan().to_arrow()) == tuples(table.scan().to_arrow())


def test_a_column_that_the_first_row_lacks_is_kept(db, name):
    table = db.create_table(name, [{"id": 1}, {"id": 2, "note": "late"}])
    assert tuples(table.scan().to_arrow()) == [(1, None), (2, "late")]


def test_no_rows_make_no_commit(table):
    assert table.upsert([]).requested_time is None


def test_partial_rows_must_agree_on_their_columns(table):
    rows = [{"id": 1, "city": "sf", "ts": 2}, {"id": 2, "city": "sf", "ts": 2, "fare": 1.0}]
    with pytest.raises(hudi_flight.InvalidRequestError, match="same columns"):
        table.upsert(rows, partial=True)


def test_what_is_not_data_is_explained(table):
    with pytest.raises(TypeError, match="not str"):
        table.append("trips.csv")
    with pytest.raises(hudi_flight.InvalidRequestError, match="Arrow"):
        table.append([{"id": 1}, {"id": "two"}])


def test_a_failing_source_commits_nothing_and_keeps_its_error(table):
    def batches():
        yield from ARROW.to_batches()
        raise FileNotFoundError("the next file is gone")

    before = table.history()
    with pytest.raises(FileNotFoundError, match="the next file"):
        table.append(pa.RecordBatchReader.from_batches(ARROW.schema, batches()))
    assert table.history(pending=True) == before


LARGE = 2**53 + 1


@pytest.mark.parametrize(
    ("values", "pick"),
    [
        (pa.array([-LARGE, None]), lambda value: -value),
        (pa.array([[LARGE, None], None]), lambda value: value[0]),
        (pa.array([{"all": [LARGE, None]}, None]), lambda value: value["all"][0]),
        (
            pa.array([[("a", LARGE), ("b", None)], None], pa.map_(pa.string(), pa.int64())),
            lambda value: value[0][1],
        ),
    ],
)
def test_pandas_gets_large_integers_exactly(db, name, values, pick):
    table = db.create_table(name, pa.table({"id": [0, 1], "v": values}))
    assert int(pick(table.scan().to_pandas().set_index("id")["v"][0])) == LARGE


def test_pandas_gets_small_integers_with_nulls_as_floats(db, name):
    table = db.create_table(name, {"v": [2**53, None]})
    assert table.scan().to_pandas()["v"].dtype == np.float64


DAY, NOON = date(2024, 1, 2), datetime(2024, 1, 2, 12)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([DAY, NOON], "dates and datetimes"),
        ([NOON, NOON.replace(tzinfo=UTC)], "with and without a time zone"),
        ([1.5, True], "numbers and booleans"),
        ([2, np.True_], "numbers and booleans"),
        (["a", b"b"], "text and bytes"),
        ([Decimal(1), Decimal("NaN")], "not a number"),
        ([NOON, pd.Timestamp("2024-01-02 00:00:00.000000001")], "microsecond"),
    ],
)
@pytest.mark.parametrize("nest", [lambda one: [None, one], lambda one: {"x": {"y": one}}])
def test_python_objects_are_not_coerced_to_one_type_at_any_depth(table, values, words, nest):
    nested = [None, *map(nest, values)]
    series = pd.Series(nested, dtype=object)
    for data in ([{"v": one} for one in nested], {"v": series}, pd.DataFrame({"v": series})):
        with pytest.raises(hudi_flight.InvalidRequestError, match=words):
            table.append(data)


def test_a_dict_that_lacks_the_partition_column_is_not_given_a_null(table):
    before = tuples(table.scan().to_arrow())
    ragged = [{"id": 9, "city": "la", "ts": 2}, {"id": 1, "ts": 2}]
    with table.stream("writer") as stream, table.begin() as transaction:
        stage = partial(transaction.stage, "upsert")
        for write in (table.upsert, table.overwrite, table.delete_rows, stream.write, stage):
            with pytest.raises(hudi_flight.InvalidRequestError, match='partition column "city"'):
                write(ragged)
    assert tuples(table.scan().to_arrow()) == before
    assert table.upsert([ragged[0] | {"fare": 1.0}, ragged[1] | {"city": "sf"}]).num_updates == 1


def test_infinities_make_the_round_trip_through_each_library(db, name):
    kinds = {"day": pa.date32(), "local": pa.timestamp("us"), "at": pa.timestamp("us", "UTC")}
    largest = {name: 2 ** (kind.bit_width - 1) - 1 for name, kind in kinds.items()}
    coded = {name: pa.array([-largest[name], largest[name]], kind) for name, kind in kinds.items()}
    table = db.create_table(name, pa.table({"id": [0, 1], **coded}), key="id")
    expected = [
        {"id": id, "day": end.date(), "local": end, "at": end.replace(tzinfo=UTC)}
        for id, end in enumerate([datetime.min, datetime.max])
    ]
    assert table.scan().to_polars().to_dicts() == expected
    assert table.scan().to_pandas().to_dict("records") == expected
    for data in (table.scan().to_pandas(), table.scan().to_polars(), expected):
        table.upsert(data)
        assert table.scan().to_arrow().sort_by("id").to_pylist() == expected
    for end in ("infinity", expected[1]["at"]):
        assert table.scan(filter=[("at", "=", end)]).to_arrow().to_pylist() == expected[1:]
