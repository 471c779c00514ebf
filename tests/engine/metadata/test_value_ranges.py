"""Bounds are never narrower than the values, in Spark's order or in Java's."""

import math
from datetime import UTC, date, datetime
from decimal import Decimal
from random import Random

import pyarrow as pa
import pytest

from hudi_flight_engine.metadata.column_stats import decode_range, encode_range, merge_stats_records
from hudi_flight_engine.metadata.payload import decode_payload, encode_payload, new_payload_schema
from hudi_flight_engine.metadata.value_ranges import (
    ValueRange,
    bound_encoding,
    measure_range,
    widen_range,
)
from hudi_flight_engine.runtime.sorting import merge_sorted, sort_by_key

LETTERS = ["a", "b", "\x00", "é", "\ud7ff", "\ue000", "\uffee", "😀", "\U0010ffff", "x" * 63]


def in_java(text):
    return text.encode("utf-16-be")


def test_text_bounds_hold_after_java_has_merged_them():
    random = Random(1)
    for _ in range(500):
        files = [
            ["".join(random.choices(LETTERS, k=random.randrange(4))) for _ in range(2)]
            for _ in range(2)
        ]
        ranges = [widen_range(measure_range(pa.array(values))) for values in files]
        low = min((one.low for one in ranges), key=in_java)
        high = max((one.high for one in ranges), key=in_java)
        assert all(low <= value <= high for values in files for value in values)
        assert max(len(low), len(high)) <= 64


def test_nan_is_the_greatest_number_and_nulls_are_counted():
    low, high, count, nulls = measure_range(pa.array([math.nan, None, 0.0, 2.0]))
    assert (low, math.isnan(high), count, nulls) == (0.0, True, 4, 1)
    assert math.isnan(measure_range(pa.array([math.nan])).low)
    assert measure_range(pa.nulls(2, pa.int64())) == ValueRange(None, None, 2, 2)
    assert not ValueRange(0.0, 1e300, 1).covers(measure_range(pa.array([math.nan])))
    low, high, *_ = widen_range(measure_range(pa.array([math.nan], pa.float32())))
    assert pa.scalar(low, pa.float32()).as_py() == low < high == math.inf


@pytest.mark.parametrize(
    ("kind", "value", "version", "wrapper", "held"),
    [
        (pa.decimal128(38, 2), Decimal("-1.28"), "V2", "Bytes", b"\xff\x80"),
        (pa.decimal128(5, 2), Decimal("1.50"), "V1", "Decimal", (15 * 10**14).to_bytes(7)),
        (pa.date32(), date(1970, 1, 3), "V1", "Date", 2),
        (pa.date32(), date(1970, 1, 3), "V2", "Int", 2),
        (pa.timestamp("us", "UTC"), datetime.fromtimestamp(1, UTC), "V1", "Long", 10**6),
        (pa.timestamp("ms", "UTC"), datetime.fromtimestamp(1, UTC), "V2", "Long", 1000),
        (pa.bool_(), False, "V2", "Boolean", False),
    ],
)
def test_each_type_is_stored_as_hudi_stores_it(kind, value, version, wrapper, held):
    read_as = pa.timestamp("us", "UTC") if pa.types.is_timestamp(kind) else kind
    schema, encoding, found = (
        new_payload_schema(9),
        bound_encoding(kind, version),
        measure_range(pa.array([value], read_as)),
    )
    encoded = encode_range(schema, 3, "file", "c", encoding, found)
    name, bound = decode_payload(encoded, schema)["ColumnStatsMetadata"]["minValue"]
    assert (name.rpartition(".")[2], bound["value"]) == (f"{wrapper}Wrapper", held)
    assert decode_range(encoded, schema, encoding, is_merged=False) == found


def test_records_that_are_not_tight_add_up():
    schema, encoding = new_payload_schema(9), bound_encoding(pa.decimal128(9, 0), "V2")
    older, newer = (
        encode_range(schema, 3, "f", "c", encoding, ValueRange(n, n, 1)) for n in (-300, 5)
    )
    assert merge_stats_records(older, newer, schema) == newer
    record = decode_payload(newer, schema)
    record["ColumnStatsMetadata"]["isTightBound"] = False
    summed = merge_stats_records(older, encode_payload(record, schema), schema)
    assert decode_range(summed, schema, encoding, is_merged=True) == ValueRange(-300, 5, 2)


def test_runs_merge_by_their_bytes_and_keep_the_order_of_ties():
    random = Random(2)
    for start in (b"", b"same start, "):
        keys = [
            start + bytes(random.choices(b"\0a\xff", k=random.randrange(12))) for _ in range(600)
        ]
        entries = pa.table({"key": pa.array(keys, pa.large_binary()), "n": range(600)})
        runs = [sort_by_key(entries.slice(at, 200)) for at in (0, 200, 400)]
        pieces = list(merge_sorted([run.slice(at, 9) for at in range(0, 200, 9)] for run in runs))
        assert pa.concat_tables(pieces)["n"].to_pylist() == sorted(range(600), key=keys.__getitem__)
        assert sum(len(set(piece["key"].to_pylist())) for piece in pieces) == len(set(keys))
