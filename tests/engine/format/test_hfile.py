import random
from pathlib import Path

import pytest

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format import hfile_layout
from hudi_flight_engine.format.hfile import read_hfile, write_hfile
from hudi_flight_engine.format.hfile_layout import decode_trailer, read_data_index

HBASE = Path(__file__).with_name("hbase")


@pytest.mark.parametrize("seed", range(20))
def test_entries_come_back_in_the_order_of_unsigned_bytes(seed):
    rng = random.Random(seed)
    key_sizes, value_sizes = (0, 1, 20, 115, 116, 243, 244, 5000), (0, 1, 50, 50, 50, 70_000)
    entries = {
        rng.randbytes(rng.choice(key_sizes)): rng.randbytes(rng.choice(value_sizes))
        for _ in range(rng.randrange(30))
    }

    found = read_hfile(write_hfile(entries, {"schema": b"{}"}, {"filter": b"bits"}), "f")

    assert found.entries == sorted(entries.items())
    assert found.info["schema"] == b"{}"


def test_a_file_may_be_empty():
    assert read_hfile(write_hfile({}, {}), "f").entries == []


def test_blocks_are_cut_at_64_kib():
    data = write_hfile({b"%04d" % number: bytes(999) for number in range(256)}, {})
    assert len(read_data_index(data, decode_trailer(data))) == 4


def test_a_key_too_long_for_the_format_is_refused():
    with pytest.raises(UnsupportedError, match="key of 32768 bytes"):
        write_hfile({bytes(32768): b""}, {})


@pytest.mark.parametrize(
    ("name", "count"), [("deep_index", 120), ("uncompressed", 40), ("crc32_tags", 40), ("empty", 0)]
)
def test_files_written_by_hbase_are_read(name, count):
    found = read_hfile((HBASE / f"{name}.hfile").read_bytes(), name)
    assert found.entries == [(b"key-%04d" % n, b"value-%d" % n) for n in range(count)]
    assert found.info["origin"] == b"hbase"


def test_the_deep_index_has_inner_blocks():
    assert decode_trailer((HBASE / "deep_index.hfile").read_bytes()).index_levels >= 3


crc32c = hfile_layout._CHECKSUMS[hfile_layout._CRC32C]


def test_crc32c_has_the_standard_check_value():
    assert crc32c(b"123456789") == 0xE3069283


@pytest.mark.parametrize("size", [0, 1, 255, 256, 257, 512, 3000])
def test_crc32c_agrees_with_its_definition(size):
    data = random.Random(size).randbytes(size)
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    assert crc32c(data) == crc ^ 0xFFFFFFFF
