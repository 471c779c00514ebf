import random
import tracemalloc
from pathlib import Path

import pytest

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format import hfile_layout
from hudi_flight_engine.format.hfile import read_hfile, write_hfile
from hudi_flight_engine.format.hfile_layout import (
    TRAILER_BYTES,
    decode_trailer,
    encode_root,
    encode_trailer,
    read_data_index,
)

HBASE = Path(__file__).with_name("hbase")
OURS = write_hfile({b"key-%d" % number: b"value" * number for number in range(20)}, {"a": b"b"})
PAYLOAD_SIZE_AT, CHECKSUM_TYPE_AT = 12, 24


def patched(data, at, replacement):
    return data[:at] + replacement + data[at + len(replacement) :]


def without_first_checksum(data):
    """As Hudi 1.x writes its blocks."""
    return patched(data, CHECKSUM_TYPE_AT, b"\0")


def with_trailer(data, **changes):
    return data[:-TRAILER_BYTES] + encode_trailer(decode_trailer(data)._replace(**changes))


def mutated(data, rng):
    # The rest of the trailer is padding.
    at = rng.randrange(len(data) - TRAILER_BYTES + 100)
    return rng.choice(
        [
            patched(data, at, bytes([data[at] ^ 1 << rng.randrange(8)])),
            patched(data, at, rng.randbytes(8)),
            patched(data, at, b"\x7f\xff\xff\xff"),
            patched(data, at, bytes(16)),
            data[:at] + data[at + rng.randrange(1, 50) :],
            data[:at],
        ]
    )


SAMPLES = {
    "ours": OURS,
    "unchecked": without_first_checksum(OURS),
    **{path.stem: path.read_bytes() for path in HBASE.glob("*.hfile")},
}


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_damage_is_reported_or_changes_nothing(name):
    rng = random.Random(name)
    intact = read_hfile(SAMPLES[name], name)
    reported = 0
    for _ in range(300):
        try:
            assert read_hfile(mutated(SAMPLES[name], rng), name) == intact
        except CorruptError:
            reported += 1
    assert reported > 150


@pytest.mark.parametrize("name", ["uncompressed", "crc32_tags"])
def test_checksums_guard_uncompressed_values(name):
    with pytest.raises(CorruptError, match=r"files/x is not a valid HFile.*fails its checksum"):
        read_hfile(SAMPLES[name].replace(b"value-17", b"value-71"), "files/x")


@pytest.mark.parametrize("claimed", [100, hfile_layout.MAX_PAYLOAD_BYTES + 1])
def test_a_block_is_not_inflated_on_a_false_size(claimed):
    data = without_first_checksum(write_hfile({b"key": bytes(20 << 20)}, {}))
    data = patched(data, PAYLOAD_SIZE_AT, claimed.to_bytes(4))
    tracemalloc.start()
    try:
        with pytest.raises(CorruptError):
            read_hfile(data, "f")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20


@pytest.mark.parametrize("field", ["root_entries", "entries", "index_levels", "info_offset"])
def test_huge_numbers_in_the_trailer_are_reported(field):
    with pytest.raises(CorruptError):
        read_hfile(with_trailer(OURS, **{field: 2**63}), "f")


def test_an_index_that_leaves_blocks_out_is_reported():
    with pytest.raises(CorruptError, match="holds 0 keys but states 20"):
        read_hfile(with_trailer(OURS, root_entries=0), "f")


def test_an_index_cannot_name_a_block_twice():
    (block,) = read_data_index(OURS, decode_trailer(OURS))
    root = hfile_layout.encode_block(hfile_layout.ROOT_INDEX, encode_root([block] * 2))
    body = OURS[:-TRAILER_BYTES]
    data = body + root + OURS[-TRAILER_BYTES:]
    with pytest.raises(CorruptError, match="overlap"):
        read_hfile(with_trailer(data, root_index_offset=len(body), root_entries=2, entries=40), "f")
