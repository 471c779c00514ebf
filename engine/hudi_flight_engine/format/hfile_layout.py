"""The parts of an HFile, and how each is encoded.

A file consists of its data blocks, any meta blocks, the root of the data index, the meta index, the
file info and a trailer. A reader starts at the trailer, which says where the rest is.

The data index is a tree whose leaves give the place and first key of every data block. Every part
but the trailer is framed as a block: a header, the payload (often gzip) and checksums.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import google_crc32c
from isal import isal_zlib

from hudi_flight_engine.format.log_blocks import Sliceable

# The first bytes of each kind of block.
DATA = b"DATABLK*"
META = b"METABLKc"
ROOT_INDEX = b"IDXROOT2"
_INNER_INDEX = b"IDXINTE2"
_LEAF_INDEX = b"IDXLEAF2"
FILE_INFO = b"FILEINF2"

# The frame of a block.
MAX_PAYLOAD_BYTES = 512 << 20
_HEADER = struct.Struct(">8sIIqBII")
_HEADER_BYTES = _HEADER.size
_GZIP_WBITS = 16 + isal_zlib.MAX_WBITS
_BYTES_PER_CHECKSUM = 16 << 10
_MIN_BYTES_PER_CHECKSUM = _HEADER_BYTES
_NO_CHECKSUM, _CRC32, _CRC32C = range(3)
_CHECKSUMS: dict[int, Callable[[bytes], int]] = {
    _CRC32: isal_zlib.crc32,
    _CRC32C: google_crc32c.value,
}

# The trailer and the file info.
TRAILER_BYTES = 4096
_TRAILER_MAGIC = b'TRABLK"$'
_INFO_MAGIC = b"PBUF"
_MAJOR_VERSION = 3
_COMPARATOR_FIELD, _CODEC_FIELD, _ENCRYPTION_FIELD = 11, 12, 13
_COMPARATOR = b"org.apache.hudi.io.storage.HoodieHBaseKVComparator"
_GZIP_CODEC, _NO_CODEC = 1, 2

# The data index.
_MAX_LEVELS = 16
_PLACE = struct.Struct(">QI")
_SHORT_HEAD = struct.Struct(">QIB")
_MAX_NUMBER_BYTES = 8


class MalformedError(Exception):
    """Bytes that break the format. The reader adds the file's name and reports it."""


class Trailer(NamedTuple):
    """The end of a file. Its numbers are the protobuf fields 1 to 10, in this order."""

    info_offset: int
    root_index_offset: int
    index_bytes: int
    total_bytes: int
    root_entries: int
    meta_entries: int
    entries: int
    index_levels: int
    first_data_offset: int
    last_data_offset: int
    gzip: bool = True


def encode_trailer(trailer: Trailer) -> bytes:
    message = _encode_message(
        [
            *enumerate(trailer[:-1], start=1),
            (_COMPARATOR_FIELD, _COMPARATOR),
            (_CODEC_FIELD, _GZIP_CODEC if trailer.gzip else _NO_CODEC),
        ]
    )
    body = _TRAILER_MAGIC + _encode_delimited(message)
    return body.ljust(TRAILER_BYTES - 4, b"\0") + _MAJOR_VERSION.to_bytes(4)


def decode_trailer(data: bytes) -> Trailer:
    """Decode the trailer at the end of these bytes."""
    # The byte before the major version is the minor one, which changes nothing we read.
    if len(data) < TRAILER_BYTES or int.from_bytes(data[-3:]) != _MAJOR_VERSION:
        raise MalformedError("it does not end as a version 3 HFile does")
    cursor = BlockCursor(data[-TRAILER_BYTES:])
    cursor.expect(_TRAILER_MAGIC, "the trailer")
    fields = dict(_decode_message(cursor.delimited()))
    numbers = {field: value for field, value in fields.items() if isinstance(value, int)}
    codec = numbers.get(_CODEC_FIELD, _NO_CODEC)
    if codec not in (_GZIP_CODEC, _NO_CODEC) or _ENCRYPTION_FIELD in fields:
        raise MalformedError("its trailer asks for a codec or cipher that Hudi does not use")
    counts = [numbers.get(field, 0) for field in range(1, _COMPARATOR_FIELD)]
    return Trailer._make([*counts, codec == _GZIP_CODEC])


def encode_info(info: Mapping[str, bytes]) -> bytes:
    """Encode the file info, a map of names to bytes, as the payload of a block."""
    pairs = (_encode_message([(1, name.encode()), (2, info[name])]) for name in sorted(info))
    return _INFO_MAGIC + _encode_delimited(_encode_message((1, pair) for pair in pairs))


def decode_info(payload: bytes) -> dict[str, bytes]:
    cursor = BlockCursor(payload)
    cursor.expect(_INFO_MAGIC, "the file info")
    info = {}
    for _, pair in _decode_message(cursor.delimited()):
        fields = dict(_decode_message(pair)) if isinstance(pair, bytes) else {}
        name, value = fields.get(1), fields.get(2)
        if not (isinstance(name, bytes) and isinstance(value, bytes)):
            raise MalformedError("the file info holds something other than names and values")
        info[name.decode("utf-8", "replace")] = value
    return info


class IndexEntry(NamedTuple):
    """The place and first key of one block."""

    offset: int
    size: int
    first_key: bytes
    """In its stored form. HBase may shorten it to any key after the previous block's last."""


def encode_root(entries: Iterable[IndexEntry]) -> bytes:
    """Encode the payload of the root block of an index."""
    return b"".join(
        _PLACE.pack(offset, size) + _encode_hadoop_int(len(key)) + key
        for offset, size, key in entries
    )


def read_data_index(data: Sliceable, trailer: Trailer) -> list[IndexEntry]:
    """Return the entry of every data block of a file, in key order."""
    if trailer.index_levels > _MAX_LEVELS:
        raise MalformedError(f"its index claims {trailer.index_levels} levels")
    root = decode_block(data, trailer.root_index_offset, ROOT_INDEX, gzip=trailer.gzip)
    entries = _check_file_order(_decode_root(root.payload, trailer.root_entries))
    for levels_below in reversed(range(trailer.index_levels - 1)):
        magic = _INNER_INDEX if levels_below else _LEAF_INDEX
        payloads = (read_payload(data, entry, magic, trailer) for entry in entries)
        entries = _check_file_order(
            child for payload in payloads for child in _decode_children(payload)
        )
    return entries


def read_payload(data: Sliceable, entry: IndexEntry, magic: bytes, trailer: Trailer) -> bytes:
    """Return the payload of the block that an index entry names."""
    block = decode_block(data, entry.offset, magic, gzip=trailer.gzip)
    if block.end != entry.offset + entry.size:
        raise MalformedError(f"the index and the block at offset {entry.offset} differ in size")
    return block.payload


def _decode_root(payload: bytes, count: int) -> Iterator[IndexEntry]:
    """Decode the root. It may have thousands of entries, so short ones skip the `BlockCursor`."""
    end, head_size = 0, _SHORT_HEAD.size
    for _ in range(count):
        start = end + head_size
        if start > len(payload):
            raise MalformedError("its index is cut short")
        offset, size, length = _SHORT_HEAD.unpack_from(payload, end)
        if length >= 0x80:
            number = payload[start - 1 : start + _MAX_NUMBER_BYTES]
            cursor = BlockCursor(number)
            length = cursor.hadoop_int()
            start += len(number) - cursor.remaining - 1
        end = start + length
        if end > len(payload):
            raise MalformedError("a length runs past the end of its block")
        yield IndexEntry(offset, size, payload[start:end])


def _decode_children(payload: bytes) -> Iterator[IndexEntry]:
    """Decode a block below the root, where a table of starts stands in for the lengths of keys."""
    cursor = BlockCursor(payload)
    starts = BlockCursor(cursor.take(4 * (cursor.unsigned(4) + 1)))
    start = starts.unsigned(4)
    while starts.remaining:
        end = starts.unsigned(4)
        offset, size = _PLACE.unpack(cursor.take(_PLACE.size))
        yield IndexEntry(offset, size, cursor.take(end - start - _PLACE.size))
        start = end


def _check_file_order(entries: Iterable[IndexEntry]) -> list[IndexEntry]:
    """Refuse blocks that overlap, so that the file's size bounds the work of reading them."""
    checked = []
    end = 0
    for entry in entries:
        if entry.offset < end or not entry.size:
            raise MalformedError("the index names blocks that overlap")
        end = entry.offset + entry.size
        checked.append(entry)
    return checked


class HFileBlock(NamedTuple):
    """A decoded block."""

    payload: bytes
    end: int
    """The offset in the file just past the block."""


class _BlockHeader(NamedTuple):
    """The fields that start every block, in the order of `_HEADER`."""

    magic: bytes
    size_after_header: int
    payload_size: int
    previous_offset: int
    checksum_type: int
    bytes_per_checksum: int
    size_before_checksums: int


def encode_block(magic: bytes, payload: bytes | memoryview) -> bytes:
    """Frame a payload as a gzip block. It names no previous block, so it can lie anywhere."""
    stored = isal_zlib.compress(payload, level=1, wbits=_GZIP_WBITS)
    checked_size = _HEADER_BYTES + len(stored)
    header = _BlockHeader(
        magic=magic,
        size_after_header=len(stored) + _checksums_size(checked_size, _BYTES_PER_CHECKSUM),
        payload_size=len(payload),
        previous_offset=-1,
        checksum_type=_CRC32,
        bytes_per_checksum=_BYTES_PER_CHECKSUM,
        size_before_checksums=checked_size,
    )
    checked = _HEADER.pack(*header) + stored
    return checked + _compute_checksums(checked, header)


def decode_block(data: Sliceable, offset: int, magic: bytes, *, gzip: bool) -> HFileBlock:
    """Read, verify and decompress the block at this offset, which must be of the kind `magic`."""
    if offset + _HEADER_BYTES > len(data):
        raise MalformedError("a block lies outside the file")
    header = _BlockHeader(*_HEADER.unpack(data[offset : offset + _HEADER_BYTES]))
    if header.magic != magic:
        raise MalformedError(f"there is no {magic.decode()} block at offset {offset}")
    checksums_at = offset + header.size_before_checksums
    end = offset + _HEADER_BYTES + header.size_after_header
    if not offset + _HEADER_BYTES <= checksums_at <= end <= len(data):
        raise MalformedError(f"the block at offset {offset} has impossible sizes")

    checked = data[offset:checksums_at]
    if not _checksums_match(checked, data[checksums_at:end], header):
        raise MalformedError(f"the block at offset {offset} fails its checksum")
    stored = checked[_HEADER_BYTES:]
    payload = _inflate(stored, header.payload_size) if gzip else stored
    if len(payload) != header.payload_size:
        raise MalformedError(f"the block at offset {offset} is not of the size it states")
    return HFileBlock(payload, end)


def _inflate(stored: bytes, size: int) -> bytes:
    if size > MAX_PAYLOAD_BYTES:
        raise MalformedError(f"a block claims {size} bytes")
    stream = isal_zlib.decompressobj(_GZIP_WBITS)
    try:
        payload = stream.decompress(stored, size + 1)
    except isal_zlib.error as error:  # type: ignore[misc]  # its stubs say it is no class
        raise MalformedError("a block is not valid gzip") from error
    # gzip's own checksum, the only one in the files of Hudi 1.x, is tested at the stream's end.
    if not stream.eof:
        raise MalformedError("a block's gzip stream does not end where it should")
    return payload


def _checksums_match(checked: bytes, found: bytes, header: _BlockHeader) -> bool:
    if header.checksum_type == _NO_CHECKSUM:
        return True
    return (
        header.checksum_type in _CHECKSUMS
        and header.bytes_per_checksum >= _MIN_BYTES_PER_CHECKSUM
        and found == _compute_checksums(checked, header)
    )


def _compute_checksums(checked: bytes, header: _BlockHeader) -> bytes:
    checksum, step = _CHECKSUMS[header.checksum_type], header.bytes_per_checksum
    chunks = (checked[at : at + step] for at in range(0, len(checked), step))
    return b"".join(checksum(chunk).to_bytes(4) for chunk in chunks)


def _checksums_size(checked_size: int, bytes_per_checksum: int) -> int:
    return 4 * -(-checked_size // bytes_per_checksum)


class BlockCursor:
    """Reads forward through bytes, and never past their end."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    @property
    def remaining(self) -> int:
        return len(self._data) - self._at

    def take(self, size: int) -> bytes:
        if not 0 <= size <= self.remaining:
            raise MalformedError("a length runs past the end of its block")
        self._at += size
        return self._data[self._at - size : self._at]

    def expect(self, magic: bytes, what: str) -> None:
        if self.take(len(magic)) != magic:
            raise MalformedError(f"{what} is not where it should be")

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def hadoop_int(self) -> int:
        """Read an integer in Hadoop's variable-length form."""
        first = self.unsigned(1)
        if first < 0x80:
            return first
        if not 0x88 <= first <= 0x8F:
            raise MalformedError("a size is negative")
        return self.unsigned(0x90 - first)

    def varint(self) -> int:
        """Read an integer in protobuf's variable-length form."""
        value = 0
        for shift in range(0, 70, 7):
            byte = self.unsigned(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise MalformedError("a number never ends")

    def delimited(self) -> bytes:
        """Read bytes that follow their length."""
        return self.take(self.varint())


def _encode_hadoop_int(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    size = (value.bit_length() + 7) // 8
    return bytes([0x90 - size]) + value.to_bytes(size)


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _encode_delimited(data: bytes) -> bytes:
    return _encode_varint(len(data)) + data


def _encode_message(fields: Iterable[tuple[int, int | bytes]]) -> bytes:
    return b"".join(
        _encode_varint(number << 3) + _encode_varint(value)
        if isinstance(value, int)
        else _encode_varint(number << 3 | 2) + _encode_delimited(value)
        for number, value in fields
    )


def _decode_message(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yield the numbers and values of a protobuf message's fields: integers or byte strings."""
    cursor = BlockCursor(data)
    while cursor.remaining:
        number, wire_type = divmod(cursor.varint(), 8)
        if wire_type not in (0, 2):
            raise MalformedError("a protobuf field has an unknown type")
        yield number, cursor.delimited() if wire_type else cursor.varint()
