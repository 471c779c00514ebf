"""No implicit cast changes a value: over pairs of types, each is kept or refused."""

import json
import random
from contextlib import suppress
from datetime import date
from decimal import Decimal
from fractions import Fraction

import pandas as pd
import pyarrow as pa
import pytest

from hudi_flight.protocol.codec import JsonNumber
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.expr.clauses import parse_assignments, parse_filter
from hudi_flight_engine.schema.coercion import cast_losslessly
from hudi_flight_engine.schema.json_records import records_to_table
from tests.support.numbers import (
    SENT_TYPES,
    STORED_TYPES,
    exact_values,
    make_array,
    matches_text,
    number_text,
    numbers,
)
from tests.support.tables import both_types, create, read

each_stored_type = pytest.mark.parametrize("to", STORED_TYPES, ids=str)

# How to put an array into a container, and how to get its only value back.
PLACES = [
    (lambda values: values, lambda value: value),
    (lambda values: pa.ListArray.from_arrays([0, 1], values), lambda value: value[0]),
    (lambda values: pa.StructArray.from_arrays([values], ["x"]), lambda value: value["x"]),
    (lambda values: pa.MapArray.from_arrays([0, 1], ["k"], values), lambda value: value[0][1]),
]


def updated(rows, **set):
    return parse_assignments(set, rows.schema).apply(rows)


@each_stored_type
def test_a_number_that_is_sent_is_kept_or_refused(to):
    chance = random.Random(str(to))
    for kind in SENT_TYPES:
        kept = 0
        for value in numbers(chance, kind, 40):
            wrap, unwrap = chance.choice(PLACES)
            sent = make_array([value], kind)
            if chance.random() < 0.2:
                sent = pa.DictionaryArray.from_arrays([0], sent)
            with suppress(SchemaMismatchError):
                (stored,) = cast_losslessly(wrap(sent), wrap(pa.nulls(1, to)).type, "v").to_pylist()
                assert exact_values(unwrap(stored), to) & exact_values(value, kind), (
                    kind,
                    value,
                    stored,
                )
                kept += 1
        assert kept, kind


@each_stored_type
def test_an_exact_number_is_refused_only_if_it_does_not_fit(to):
    chance = random.Random(str(to))
    for value in numbers(chance, to, 30) if not pa.types.is_floating(to) else [0, 2**24]:
        for kind in (pa.decimal256(76, 38), pa.decimal128(38, 0)):
            with suppress(pa.ArrowInvalid):
                sent = pa.array([Decimal(value)], kind)
                assert cast_losslessly(sent, to, "v").to_pylist() == [value]


@each_stored_type
def test_a_number_that_an_update_computes_is_kept_or_refused(to):
    chance = random.Random(str(to))
    for kind in STORED_TYPES:
        kept = 0
        for value in numbers(chance, kind, 20):
            rows = pa.table({"v": pa.nulls(1, to), "w": pa.array([value], kind)})
            sql = chance.choice(["w", "coalesce(v, w)", "if(w IS NULL, 1e0, w)"])
            with suppress(InvalidRequestError):
                stored = updated(rows, v=sql)["v"][0].as_py()
                # By way of a double, the value may take on that double's other meaning.
                allowed = exact_values(value, kind)
                allowed |= exact_values(value, pa.float64()) if float(value) == value else set()
                assert exact_values(stored, to) & allowed, (kind, sql, value, stored)
                kept += 1
        assert kept, kind


@each_stored_type
def test_a_literal_is_kept_or_refused(to):
    chance, rows, kept = random.Random(str(to)), pa.table({"v": pa.nulls(1, to)}), 0
    for text in (number_text(chance) for _ in range(200)):
        with suppress(InvalidRequestError):
            stored = updated(rows, v=chance.choice([text, f"'{text}'"]))["v"][0].as_py()
            assert matches_text(text, stored, to), (text, stored)
            kept += 1
    assert kept


@each_stored_type
def test_a_number_in_a_json_record_is_kept_or_refused(to):
    chance, kept = random.Random(str(to)), 0
    for text in (number_text(chance) for _ in range(300)):
        records = [json.loads(f'{{"v": [{text}]}}', parse_float=JsonNumber)]
        with suppress(SchemaMismatchError):
            sent = records_to_table(records, pa.schema({"v": pa.list_(to)}))["v"]
            ((stored,),) = cast_losslessly(sent, pa.list_(to), "v").to_pylist()
            if pa.types.is_floating(to) and not text.lstrip("-").isdigit():  # JSON's own double
                assert exact_values(stored, to) & exact_values(float(text), pa.float64()), (
                    text,
                    stored,
                )
                assert stored, text
            else:
                assert Fraction(text) in exact_values(stored, to), (text, stored)
            kept += 1
    assert kept


@pytest.mark.parametrize(
    ("kind", "stored", "condition", "expected"),
    [
        (pa.float64(), 2.0**53, "v = 9007199254740993", False),
        (pa.float64(), 2.0**53, "v IN ('9007199254740993')", False),
        (pa.float64(), 2.0**53, "v < 9007199254740993", True),
        (pa.float64(), 2.0**53, "v = 9007199254740992", True),
        (pa.float64(), 1e23, "v = 100000000000000000000000", True),
        (pa.float64(), float("inf"), "v = 1e999", False),
        (pa.float32(), 2.0**24, "v >= 16777217", False),
        (pa.float32(), 0.1, "v = '0.1'", True),
        (pa.float32(), 1e-10, "v = '1e-10'", True),
        (pa.float64(), 2.0**53, "v = id", False),
        (pa.float64(), 2.0**53, "id > v", True),
        (pa.float64(), 2.0**53, "id - 1 = v", True),
        (pa.float64(), float("nan"), "id < v", True),
    ],
)
def test_a_filter_does_not_round_a_whole_number(kind, stored, condition, expected):
    rows = pa.table({"id": [2**53 + 1], "v": pa.array([stored], kind)})
    assert parse_filter(condition, rows.schema).evaluate(rows).to_pylist() == [expected]


def test_a_filter_does_not_drop_nanoseconds():
    terms = [["at", "=", pd.Timestamp("2024-01-02 00:00:00.000000001")]]
    with pytest.raises(InvalidRequestError, match="below a microsecond"):
        parse_filter(terms, pa.schema({"at": pa.timestamp("us")}))


def test_a_choice_does_not_drop_a_time_of_day():
    rows = pa.table({"day": pa.nulls(1, pa.date32()), "at": pa.nulls(1, pa.timestamp("us"))})
    assert updated(rows, day="coalesce(day, 'infinity')")["day"].to_pylist() == [date.max]
    with pytest.raises(InvalidRequestError, match="10:00:00 does not fit date"):
        updated(rows, at="coalesce(day, '2024-04-01 10:00:00')")


@both_types
@pytest.mark.parametrize("role", ["id", "ts", "p"])
def test_keys_partitions_and_ordering_values_are_cast_like_any_other(tmp_path, type, role):
    row = {"id": [6], "ts": [6], "p": [6], "v": ["first"]}
    table = create(tmp_path, pa.table(row).schema, partition_by="p", type=type)
    table.upsert(pa.table(row))
    for near in (5.7, Decimal("6.01"), "6", True):
        with pytest.raises(SchemaMismatchError, match=f'column "{role}"'):
            table.upsert(pa.table(row | {role: [near]}))
    for same in (6.0, Decimal("6.00")):
        table.upsert(pa.table(row | {role: [same], "v": [str(same)]}))
        assert read(table) == [(6, 6, 6, str(same))]


@both_types
@pytest.mark.parametrize(
    ("kind", "to", "kept", "rounded"),
    [
        (pa.int64(), pa.float64(), 2**53, 2**53 + 1),
        (pa.int32(), pa.float32(), 2**24, 2**24 + 1),
        (pa.float64(), pa.decimal128(10, 2), 1.25, 1.005),
        (pa.string(), pa.decimal128(10, 2), "1.250", "1.005"),
        (pa.string(), pa.decimal128(10, 2), "125e-2", "1e-90"),
    ],
)
def test_a_new_type_that_would_round_a_stored_value_is_refused(
    tmp_path, type, kind, to, kept, rounded
):
    def row(value):
        return pa.table(
            {"id": [1], "v": pa.array([[{"x": value}]], pa.list_(pa.struct({"x": kind})))}
        )

    table = create(tmp_path, row(kept).schema, ordering=(), type=type)
    table.upsert(row(kept))
    table.upsert(row(rounded))
    with pytest.raises(SchemaMismatchError, match=r'"v\..*x" has a value that would change'):
        table.alter(retype={"v.x": to}, rename={"v": "w"})
    assert read(table) == [(1, [{"x": rounded}])]
    table.upsert(row(kept))
    table.alter(retype={"v.x": to})
    assert read(table) == [(1, [{"x": Decimal(kept)}])]
