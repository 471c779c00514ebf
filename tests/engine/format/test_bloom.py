"""Bloom filters against those that Spark wrote."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine.format import bloom
from hudi_flight_engine.format.bloom import BloomBuilder, BloomFilter, KeyHashes
from tests.support.foreign import unpack


def parsed(footer):
    return BloomFilter.in_footer({name.encode(): text.encode() for name, text in footer.items()})


def murmur(data, seed):
    """One key at a time, in Java's arithmetic."""
    m, mask = 0x5BD1E995, 2**32 - 1
    h, whole = seed ^ len(data), len(data) // 4 * 4
    for at in range(0, whole, 4):
        k = int.from_bytes(data[at : at + 4], "little") * m & mask
        h = h * m & mask ^ (k ^ k >> 24) * m & mask
    for back, byte in enumerate(reversed(data[whole:])):
        h ^= (byte - 256 * (byte > 127)) << 8 * back & mask
    h = h * m & mask if data[whole:] else h
    h = (h ^ h >> 13) * m & mask
    return h ^ h >> 15


@pytest.mark.parametrize("name", ["complex_key_v9", "all_types_v6"])
def test_the_bits_are_sparks(name, tmp_path):
    files = [pq.ParquetFile(path) for path in unpack(name, tmp_path).path.glob("[!.]*/*.parquet")]
    files = [one for one in files if bloom.FILTER_KEY.encode() in one.metadata.metadata]
    assert files
    for file in files[:2]:
        keys, footer = file.read(["_hoodie_record_key"]).column(0), file.metadata.metadata
        builder = BloomBuilder()
        builder.add(keys)
        for entry, text in builder.footer().items():
            assert footer[entry.encode()] == text.encode()
        found = BloomFilter.in_footer(footer)
        assert found.may_hold(KeyHashes(keys)).all()
        assert not found.may_hold(KeyHashes(pa.array(["absent", "é"]))).any()


def test_hashes_of_any_text():
    chance = random.Random(1)
    keys = ["".join(chance.choices("aZ9é漢😀", k=chance.randrange(1, 9))) for _ in range(60)]
    found = KeyHashes(pa.array(["", *keys]).slice(1)).bit_numbers(3, 1009)
    for key, numbers in zip(keys, found.T, strict=True):
        seed = 0
        for number in numbers:
            seed = murmur(key.encode(), seed)
            assert number == abs(seed - (seed >> 31 << 32)) % 1009


@pytest.mark.parametrize("type_code", [bloom.SIMPLE, bloom.DYNAMIC])
@pytest.mark.parametrize("count", [1, 100, 101, 450])
def test_a_filter_that_grows_or_overflows_keeps_every_key(type_code, count):
    keys = pa.array([f"key{n}" for n in range(count)])
    builder = BloomBuilder(type_code, 100, 1e-6, 250)
    builder.add(keys[:70])
    builder.add(keys[70:])
    found = parsed(builder.footer())
    assert found.may_hold(KeyHashes(keys)).all()
    assert found.may_hold(KeyHashes(pa.array([f"other{n}" for n in range(100)]))).sum() < 50


def test_filters_that_say_nothing_are_not_used():
    builder = BloomBuilder(entries=10)
    assert parsed(builder.footer()) is None
    builder.add(pa.array(["a"]))
    good = builder.footer()
    for text in ("", "/////wAAAAEBAAAACP8=", "not base64", good[bloom.FILTER_KEY][:-8]):
        assert parsed(good | {bloom.FILTER_KEY: text}) is None
    assert parsed({bloom.FILTER_KEY: "/////wAAAAEBAAAACP8="}) is None
