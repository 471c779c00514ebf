"""Gzip pages that ISA-L inflates give the rows that Arrow's own reading does."""

import gzip
from contextlib import suppress
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine.format import gzip_pages
from hudi_flight_engine.format.base_files import ParquetFooter
from hudi_flight_engine.format.thrift import decode_struct, encode_struct
from tests.support.foreign import NAMES, unpack
from tests.support.mutation import mutate


@pytest.fixture
def inflated(monkeypatch):
    """Takes small files too. Has the size of each page that was inflated."""
    sizes, inflate = [], gzip_pages._inflate

    def count(data, size):
        sizes.append(size)
        return inflate(data, size)

    monkeypatch.setattr(gzip_pages, "_MIN_CHUNK_BYTES", 0)
    monkeypatch.setattr(gzip_pages, "_inflate", count)
    return sizes


def random_rows(random, count):
    def column(make):
        share = random.choice([0, 0.3, 1])
        return [None if random.random() < share else make() for _ in range(count)]

    columns = {
        "number": pa.array(column(lambda: random.getrandbits(60)), pa.int64()),
        "text": pa.array(column(lambda: "é" * random.choice([0, 3, 900])), pa.string()),
        "flag": pa.array(column(lambda: random.random() < 0.5), pa.bool_()),
        "items": pa.array(column(lambda: [1.5] * random.randrange(4)), pa.list_(pa.float64())),
        "pair": pa.array(column(lambda: {"a": random.random()}), pa.struct({"a": pa.float64()})),
    }
    return pa.table(columns)


def write(rows, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink, **{"compression": "gzip", "store_schema": False} | options)
    return sink.getvalue().to_pybytes()


def read(data, groups=None, columns=None, batch_bytes=1 << 20, footer=None):
    footer = footer or ParquetFooter(pa.BufferReader(data))
    groups, columns = groups or range(len(footer.group_rows)), columns or footer.schema.names
    tables = footer.read(pa.BufferReader(data), groups, columns, batch_bytes)
    return pa.concat_tables([footer.schema.empty_table().select(columns), *tables])


def test_any_layout_of_pages_gives_the_rows(inflated):
    for seed in range(40):
        random = Random(seed)
        rows = random_rows(random, 600)
        data = write(
            rows,
            row_group_size=200,
            data_page_version=random.choice(["1.0", "2.0"]),
            data_page_size=random.choice([100, 1 << 20]),
            write_batch_size=50,
            use_dictionary=random.random() < 0.5,
            dictionary_pagesize_limit=random.choice([100, 1 << 20]),
            write_page_checksum=random.random() < 0.5,
            write_page_index=random.random() < 0.5,
        )
        first, columns = random.randrange(3), random.sample(rows.column_names, 3)
        found = read(data, range(first, 3), columns, random.choice([1 << 12, 1 << 20]))
        assert found.to_pylist() == rows.slice(200 * first).select(columns).to_pylist(), seed
    assert len(inflated) > 400


def test_sparks_files_give_the_rows(tmp_path, inflated):
    for name in NAMES:
        for file in sorted(unpack(name, tmp_path).path.glob("[!.]*/*.parquet"))[:2]:
            expected = pq.ParquetFile(file, coerce_int96_timestamp_unit="us").read()
            assert str(read(file.read_bytes()).to_pylist()) == str(expected.to_pylist()), name
    assert inflated


@pytest.mark.parametrize("codec", ["gzip", "snappy", {"a": "gzip", "b": "zstd"}])
@pytest.mark.parametrize("count", [10, 30_000])
def test_only_large_files_that_are_all_gzip_are_taken(codec, count):
    values = np.random.default_rng(0).random(count)
    data = write(rows := pa.table({"a": values, "b": values}), compression=codec)
    is_taken = gzip_pages.has_large_gzip_chunks(pq.read_metadata(pa.BufferReader(data)))
    assert is_taken == (codec == "gzip" and count > 10)
    assert read(data).equals(rows)


def test_the_made_up_file_can_be_read_in_any_order():
    stored = pa.BufferReader(write(random_rows(Random(2), 300), data_page_size=100))
    layout, random = gzip_pages.InflatedLayout(pq.read_metadata(stored)), Random(0)
    starts = [number * gzip_pages._CHUNK_ADDRESSES for number in range(3)]
    chunks = {start: layout.open(stored).read_at(1 << 20, start) for start in starts}
    file = layout.open(stored)
    for start in random.choices(starts, k=60):
        offset, size = random.randrange(len(chunks[start]) + 50), random.randrange(1, 500)
        assert file.read_at(size, start + offset) == chunks[start][offset : offset + size]


def test_a_page_may_be_several_gzip_streams():
    assert gzip_pages._inflate(gzip.compress(b"ab") + gzip.compress(b"c"), 3) == b"abc"


@pytest.mark.parametrize("size", [2, 4])
def test_a_page_of_another_size_than_stated_is_damage(size):
    with pytest.raises(ValueError, match="size"):
        gzip_pages._inflate(gzip.compress(b"abc"), size)


@pytest.mark.parametrize("checksums", [True, False])
def test_damaged_pages_give_an_error_or_what_arrow_gives(inflated, checksums):
    data = write(random_rows(Random(1), 50), write_page_checksum=checksums, write_statistics=False)
    footer, refused = ParquetFooter(pa.BufferReader(data)), 0
    right = read(data, footer=footer)
    for seed in range(300):
        random, damaged = Random(seed), bytearray(data)
        at = random.randrange(len(data) - 8 - int.from_bytes(data[-8:-4], "little"))
        damaged[at] ^= 1 << random.randrange(8)
        try:
            found = read(bytes(damaged), footer=footer)
        except (ValueError, TypeError, OSError, pa.ArrowNotImplementedError):
            refused += 1
            continue
        # A page's header has no checksum. It is the caller who notices missing rows.
        if found.num_rows == right.num_rows and not found.equals(right):
            assert found.equals(pq.ParquetFile(pa.BufferReader(bytes(damaged))).read()), seed
    assert refused > 150


def test_thrift_round_trips_and_damage_is_an_error():
    data = write(random_rows(Random(0), 40), row_group_size=2)
    footer = data[-8 - int.from_bytes(data[-8:-4], "little") : -8]
    fields, size = decode_struct(footer + b"more")
    assert size == len(footer)
    assert encode_struct(fields) == footer
    for seed in range(100):
        with suppress(ValueError, EOFError):
            fields, _ = decode_struct(mutate(footer[:400], Random(seed)))
            assert decode_struct(encode_struct(fields))[0] == fields
