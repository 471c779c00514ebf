from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import product

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from tests.engine.keygen.tables import OURS, config, generator, keys_of

AT = pa.array(
    [datetime(2024, 1, 2, 3, 4, 5, micros, UTC) for micros in (123456, 0, 120000, 100000)],
    pa.timestamp("us", "UTC"),
)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([1, -12345678901]), ["1", "-12345678901"]),
        (pa.array([True, False]), ["true", "false"]),
        (pa.array([date(2024, 1, 2), date(5, 6, 7)]), ["2024-01-02", "0005-06-07"]),
        (pa.array([Decimal("1.5")], pa.decimal128(10, 2)), ["1.50"]),
        (pa.array([0, Decimal("12e-8")], pa.decimal128(20, 10)), ["0E-10", "1.200E-7"]),
        (pa.array([Decimal("1e-7"), Decimal("1e-6")], pa.decimal128(9, 7)), ["1E-7", "0.0000010"]),
        (pa.array([1.1, 0.001], pa.float32()), ["1.1", "0.001"]),
        (pa.array([100.0, 1e7, -1.5e-4, -0.0]), ["100.0", "1.0E7", "-1.5E-4", "-0.0"]),
        (pa.array([float("nan"), float("-inf")]), ["NaN", "-Infinity"]),
        (pa.array([b"skipped", b"ab", b"\xff"])[1:], ["6162", "ff"]),
        (AT[:1], ["1704164645123456"]),
    ],
)
def test_values_print_as_in_java(values, expected):
    assert keys_of(config("k", "", OURS), pa.table({"k": values})) == expected


@pytest.mark.parametrize("values", [[2e23], [0.1 + 0.2], pa.array([3_000_000], pa.date32())])
def test_values_with_no_sure_text_are_refused(values):
    with pytest.raises(InvalidRequestError, match='"k"'):
        keys_of(config("k", "", OURS), pa.table({"k": values}))


def test_a_string_key_is_not_copied():
    rows = pa.table({"k": ["a", "b"]})
    keys = generator(config("k"), rows).record_keys(rows)
    assert keys.chunk(0).buffers()[2].address == rows["k"].chunk(0).buffers()[2].address


def test_composite_keys_name_their_fields():
    rows = pa.table({"n": [{"a": 7}, {"a": 8}], "s": pa.chunked_array([["x,y"], [], [""]])})
    assert keys_of(config("n.a,s"), rows) == ["n.a:7,s:x,y", "n.a:8,s:__empty__"]
    assert keys_of(config("n.a,s"), rows.slice(0, 0)) == []


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("id,n.a", '"n.a" is null in row 1'),
        ("s", r'\("s"\) is empty in row 1'),
        ("s,t", r'\("s", "t"\) is empty in row 1'),
    ],
)
def test_null_and_empty_keys_are_refused(key, message):
    rows = pa.table({"id": [1, 2], "n": [{"a": 1}, None], "s": ["a", ""], "t": ["", ""]})
    with pytest.raises(InvalidRequestError, match=message):
        keys_of(config(key), rows)


def test_virtual_keys_get_placeholders_for_nulls_and_need_no_stored_rows():
    rows = pa.table({"id": [1], "s": pa.array([None], pa.string()), "at": AT[:1]})
    virtual = generator(config("id,s", "at", {"hoodie.populate.meta.fields": "false"}), rows)
    assert virtual.record_keys(rows, strict=False).to_pylist() == ["id:1,s:__null__"]
    with pytest.raises(UnsupportedError, match="populate"):
        virtual.partition_paths(rows)


def test_every_row_whose_key_collides_is_flagged():
    values = ["x", "", "__empty__", "x,b:x", "x,c:x", "x,b:x,c:x", "x,y", "b:x"]
    triples = [triple for triple in product(values, repeat=3) if any(triple)]
    rows = pa.table(list(zip(*triples, strict=True)), names=["a", "b", "c"])
    keys = keys_of(config("a,b,c"), rows)
    flags = generator(config("a,b,c"), rows).mark_ambiguous(rows).to_pylist()
    uses = Counter(keys)
    colliding = [flag for key, flag in zip(keys, flags, strict=True) if uses[key] > 1]
    assert colliding
    assert all(colliding)


def test_separators_alone_are_not_ambiguous():
    rows = pa.table({"a": ["x,y", "12:30", "__x"], "b": ["b:", ",a:", "z"]})
    assert generator(config("a,b"), rows).mark_ambiguous(rows) is None


@pytest.mark.parametrize("version", [6, 8, 9])
@pytest.mark.parametrize("keys", [["1", "2"], ["id:1", "id:2"]])
def test_a_one_field_complex_key_follows_the_stored_rows(version, keys):
    complex_key = config("id", kind="COMPLEX", version=version)
    assert keys_of(complex_key, pa.table({"id": [1, 2]}), keys=keys[:1]) == keys


def test_a_one_field_complex_key_in_an_empty_table():
    rows = pa.table({"id": [1]})
    assert keys_of(config("id", kind="COMPLEX"), rows) == ["id:1"]
    assert keys_of(config("id", "", OURS, kind="COMPLEX", version=8), rows) == ["1"]
    with pytest.raises(UnsupportedError, match="no stored row"):
        generator(config("id", kind="COMPLEX", version=8), rows)


@pytest.mark.parametrize("keys", [["1", "id:2"], ["one", "two"]])
def test_mixed_or_unknown_formats_are_refused(keys):
    with pytest.raises(UnsupportedError, match=r"record keys of the COMPLEX .* \(id\)"):
        generator(config("id", "", OURS, kind="COMPLEX"), pa.table({"id": [1, 2]}), keys=keys)


def test_bulk_inserted_timestamps_keep_their_format_and_may_collide():
    rows = pa.table({"at": AT})
    learned = generator(config("at"), rows, keys=["2024-01-02 03:04:05.123"])
    fractions = [key.partition(".")[2] for key in learned.record_keys(rows).to_pylist()]
    assert fractions == ["123", "0", "12", "1"]
    assert learned.mark_ambiguous(rows).to_pylist() == [True] * 4


@pytest.mark.parametrize("values", [AT, [b"ab"], [1.5]])
def test_types_with_unstable_text_need_a_stored_value(values):
    with pytest.raises(UnsupportedError, match="no stored row"):
        generator(config("k"), pa.table({"k": values}))


def test_a_stored_null_confirms_no_format():
    rows = pa.table({"id": [1, 2], "blob": [None, b"ab"]})
    with pytest.raises(UnsupportedError, match="no stored row"):
        generator(config("id,blob"), rows, keys=["id:1,blob:__null__"])


def test_a_generator_in_java_is_refused_by_name():
    custom = config("id", "", {"hoodie.table.keygenerator.class": "com.example.Keys"})
    with pytest.raises(UnsupportedError, match=r"com\.example\.Keys"):
        generator(custom, pa.table({"id": [1]}))
