"""Which ranges of a file are fetched together."""

from hudi_flight_engine.storage.base import ByteRange, coalesce_ranges

MIB = 1 << 20


def test_near_ranges_are_joined():
    ranges = [
        ByteRange(5 * MIB, 6 * MIB),
        ByteRange(100, 200),
        ByteRange(0, 50),
        ByteRange(120, 130),
        ByteRange(MIB, MIB),
    ]
    assert coalesce_ranges(ranges) == [ByteRange(0, 200), ByteRange(5 * MIB, 6 * MIB)]
