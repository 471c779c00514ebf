import random
from decimal import Decimal
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from hudi_flight_engine.write.request import compute_fingerprint

STRUCT = pa.struct([("a", pa.string()), ("b", pa.list_(pa.int8()))])
CHOICES = {
    pa.int64(): [0, 1, -1, 2**40],
    pa.float64(): [0.0, -0.0, 1.5],
    pa.bool_(): [True, False],
    pa.string(): ["", "a", "aa", "é"],
    pa.binary(): [b"", b"\0", b"\0\0"],
    pa.binary(2): [b"ab", b"ba"],
    pa.decimal128(20, 2): [Decimal("0"), Decimal("1.5")],
    pa.timestamp("us", "UTC"): [0, 1],
    pa.list_(pa.string()): [[], [None], [""], ["a", ""], ["", "a"]],
    pa.list_(pa.int32(), 2): [[1, None], [None, 1]],
    STRUCT: [{"a": None, "b": None}, {"a": "", "b": []}, {"a": None, "b": [None]}],
    pa.map_(pa.string(), pa.int64()): [[], [("a", None)], [("a", 1)], [("a", 1), ("b", 1)]],
}


def cut_anywhere(values, kind, rng):
    """The values as slices of longer arrays."""
    edges = [0, *sorted(rng.choices(range(len(values) + 1), k=3)), len(values)]
    padded = pa.array([CHOICES[kind][-1], None, *values, None], kind)
    return pa.chunked_array([padded[2 + a : 2 + b] for a, b in pairwise(edges)])


@pytest.mark.parametrize("combines", [True, False])
@pytest.mark.parametrize("kind", CHOICES, ids=str)
def test_rows_have_one_fingerprint_only_if_they_are_equal(kind, combines, monkeypatch):
    if not combines:
        monkeypatch.setattr("hudi_flight_engine.write.request.consolidate", lambda rows: rows)
    rng, seen = random.Random(str(kind)), {}
    for _ in range(100):
        values = rng.choices([None, *CHOICES[kind]], k=rng.randint(1, 4))
        fingerprint = compute_fingerprint(pa.table({"v": pa.array(values, kind)}))
        assert compute_fingerprint(pa.table({"v": cut_anywhere(values, kind, rng)})) == fingerprint
        assert seen.setdefault(fingerprint, repr(values)) == repr(values)


def test_the_encoding_and_the_order_of_columns_are_no_part_of_it():
    text, ids = pa.array(["a", None, "a", "a long value of text"]), pa.array([1, 2, 3, 4])
    forms = [text.cast(pa.large_string()), text.cast(pa.string_view()), pc.run_end_encode(text)]
    forms += [text.dictionary_encode(), text.dictionary_encode(null_encoding="encode")]
    found = {compute_fingerprint(pa.table({"v": form, "id": ids})) for form in forms}
    assert found == {compute_fingerprint(pa.table({"id": ids, "v": text}))}


def test_names_and_types_are_part_of_it():
    one = pa.array([1])
    tables = [{"a": one}, {"b": one}, {"a": one.cast(pa.timestamp("s"))}, {"a": one, "b": [None]}]
    assert len({compute_fingerprint(pa.table(table)) for table in tables}) == len(tables)


def test_it_is_the_same_in_every_process_and_release():
    rows = pa.table({"id": [1, None], "tags": [["a"], []]})
    assert (
        compute_fingerprint("upsert", rows, [("id", "in", {"x", "y", "z"})]) == "5284de275018331e"
    )
