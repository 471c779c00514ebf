"""The array operations beneath merging and the key index, against plain Python."""

from random import Random

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine.arrow import arrays, binary
from hudi_flight_engine.arrow.arrays import dictionary_encode, group_positions, take
from hudi_flight_engine.read.merger import KEY


def random_keys(random):
    """In chunks, some of them empty, that are slices of one array."""
    keys = [random.choice(["", "k", "long key é"]) + "\0x" * random.randrange(6) for _ in range(30)]
    array, cuts = pa.array(keys), sorted(random.choices(range(31), k=4))
    chunks = [array[start:end] for start, end in zip([0, *cuts], [*cuts, 30], strict=True)]
    return keys, pa.table({KEY: pa.chunked_array(chunks)})


def test_take_encode_and_group():
    for random in map(Random, range(100)):
        keys, table = random_keys(random)
        wanted = random.choice([sorted, list])(random.choices(range(30), k=random.randrange(40)))
        assert take(table, np.array(wanted, np.int64))[KEY].to_pylist() == [keys[n] for n in wanted]

        codes, distinct = dictionary_encode(table[KEY])
        groups = {
            distinct[code].as_py(): places.tolist() for code, places in group_positions(codes)
        }
        assert groups == {key: [n for n in range(30) if keys[n] == key] for key in keys}


def test_groups_are_the_same_however_far_apart_the_codes_are():
    for span in (1, 16, 17, 1 << 16, 1 << 40):
        codes = np.random.default_rng(span).integers(-1, span - 1, 300)
        groups = [(code, places.tolist()) for code, places in group_positions(codes)]
        assert groups == [(one, np.flatnonzero(codes == one).tolist()) for one in np.unique(codes)]


def test_taking_only_the_large_rows_still_gives_bounded_chunks(monkeypatch):
    monkeypatch.setattr(arrays, "_SAFE_BYTES", 10_000)
    large = [f"{n:01000}" for n in range(100)]
    table = pa.table({"v": pa.chunked_array([large[:50], large[50:], [""] * 5000])})
    taken = take(table, np.arange(100)[::-1])["v"]
    assert taken.to_pylist() == large[::-1]
    assert max(chunk.nbytes for chunk in taken.chunks) <= 20_000


@pytest.mark.parametrize("colliding", [False, True])
def test_only_equal_strings_share_a_number(monkeypatch, colliding):
    if colliding:
        monkeypatch.setattr(binary, "hash_strings", lambda keys: np.zeros(len(keys), np.uint64))
    for random in map(Random, range(50)):
        values, table = random_keys(random)
        count = random.randrange(31)
        codes, distinct = binary.factorize_strings(table[:count].column(0))
        pairs = set(zip(values[:count], codes.tolist(), strict=True))
        assert len(pairs) == len(set(values[:count])) == distinct
        assert set(codes.tolist()) == set(range(distinct))


@pytest.mark.parametrize("copies", [1, 10])
def test_counted_bytes_are_those_of_the_slice(copies):
    numbers = pa.array(range(1000))
    kinds = ["int16", "float64", "string", pa.timestamp("us"), "bool", pa.decimal128(22, 2)]
    columns = [numbers.cast(kind) for kind in kinds] * copies
    rows = pa.table(columns, names=list(map(str, range(len(columns))))).slice(100, 800)
    assert arrays.count_bytes(rows) == pytest.approx(rows.nbytes, rel=0.03)


@pytest.mark.parametrize("first", [0, 7, 9_999, 10_000, 99_990, 2**32 - 5])
@pytest.mark.parametrize("count", [0, 1, 40, 20_001])
def test_numbered_strings(first, count):
    expected = [f"é_{number}" for number in range(first, first + count)]
    assert binary.numbered_strings("é_", first, count).to_pylist() == expected
