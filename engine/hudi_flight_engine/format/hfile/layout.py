"""The layout of an HFile."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from isal import isal_zlib

from hudi_flight_engine.format.hfile.crc32c import crc32c
from hudi_flight_engine.format.log_blocks import Sliceable


class MalformedError(Exception):
    """Bytes that break the format. The reader adds the file's name and reports it."""


class Cursor:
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
        first = self.unsigned(1)
        if first < 0x80:
            return first
        if not 0x88 <= first <= 0x8F:
            raise MalformedError("a size is negative")
        return self.unsigned(0x90 - first)

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.unsigned(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise MalformedError("a number never ends")

    def delimited(self) -> bytes:
        return self.take(self.varint())


def hadoop_int(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    size = (value.bit_length() + 7) // 8
    return bytes([0x90 - size]) + value.to_bytes(size)


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def delimited(data: bytes) -> bytes:
    return varint(len(data)) + data


def encode_message(fields: Iterable[tuple[int, int | bytes]]) -> bytes:
    return b"".join(
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + delimited(value)
        for number, value in fields
    )


def decode_message(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Field numbers and values. HFile's messages hold only integers and byte strings."""
    cursor = Cursor(data)
    while cursor.remaining:
        number, wire_type = divmod(cursor.varint(), 8)
        if wire_type not in (0, 2):
            raise MalformedError("a protobuf field has an unknown type")
        yield number, cursor.delimited() if wire_type else cursor.varint()


DATA = b"DATABLK*"
META = b"METABLKc"
ROOT_INDEX = b"IDXROOT2"
INNER_INDEX = b"IDXINTE2"
LEAF_INDEX = b"IDXLEAF2"
FILE_INFO = b"FILEINF2"

MAX_PAYLOAD_BYTES = 512 << 20

_HEADER = struct.Struct(">8sIIqBII")
HEADER_BYTES = _HEADER.size
_GZIP_WBITS = 16 + isal_zlib.MAX_WBITS
_BYTES_PER_CHECKSUM = 16 << 10
_MIN_BYTES_PER_CHECKSUM = HEADER_BYTES
_NO_CHECKSUM, _CRC32, _CRC32C = range(3)
_CHECKSUMS: dict[int, Callable[[bytes], int]] = {_CRC32: isal_zlib.crc32, _CRC32C: crc32c}


class HFileBlock(NamedTuple):
    payload: bytes
    end: int
    """The offset in the file just past the block."""


class _Header(NamedTuple):
    magic: bytes
    size_after_header: int
    payload_size: int
    previous_offset: int
    checksum_type: int
    bytes_per_checksum: int
    size_before_checksums: int


def encode_block(magic: bytes, payload: bytes | memoryview) -> bytes:
    """A gzip block that names no block before it, and so can lie anywhere in any file."""
    stored = isal_zlib.compress(payload, level=1, wbits=_GZIP_WBITS)
    checked_size = HEADER_BYTES + len(stored)
    header = _Header(
        magic=magic,
        size_after_header=len(stored) + _checksums_size(checked_size, _BYTES_PER_CHECKSUM),
        payload_size=len(payload),
        previous_offset=-1,
        checksum_type=_CRC32,
        bytes_per_checksum=_BYTES_PER_CHECKSUM,
        size_before_checksums=checked_size,
    )
    checked = _HEADER.pack(*header) + stored
    return checked + _checksums(checked, header)


def decode_block(data: Sliceable, offset: int, magic: bytes, *, gzip: bool) -> HFileBlock:
    if offset + HEADER_BYTES > len(data):
        raise MalformedError("a block lies outside the file")
    header = _Header(*_HEADER.unpack(data[offset : offset + HEADER_BYTES]))
    if header.magic != magic:
        raise MalformedError(f"there is no {magic.decode()} block at offset {offset}")
    checksums_at = offset + header.size_before_checksums
    end = offset + HEADER_BYTES + header.size_after_header
    if not offset + HEADER_BYTES <= checksums_at <= end <= len(data):
        raise MalformedError(f"the block at offset {offset} has impossible sizes")

    checked = data[offset:checksums_at]
    if not _checksums_match(checked, data[checksums_at:end], header):
        raise MalformedError(f"the block at offset {offset} fails its checksum")
    stored = checked[HEADER_BYTES:]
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


def _checksums_match(checked: bytes, found: bytes, header: _Header) -> bool:
    if header.checksum_type == _NO_CHECKSUM:
        return True
    return (
        header.checksum_type in _CHECKSUMS
        and header.bytes_per_checksum >= _MIN_BYTES_PER_CHECKSUM
        and found == _checksums(checked, header)
    )


def _checksums(checked: bytes, header: _Header) -> bytes:
    checksum, step = _CHECKSUMS[header.checksum_type], header.bytes_per_checksum
    chunks = (checked[at : at + step] for at in range(0, len(checked), step))
    return b"".join(checksum(chunk).to_bytes(4) for chunk in chunks)


def _checksums_size(checked_size: int, bytes_per_checksum: int) -> int:
    return 4 * -(-checked_size // bytes_per_checksum)


TRAILER_BYTES = 4096

_TRAILER_MAGIC = b'TRABLK"$'
_INFO_MAGIC = b"PBUF"
_MAJOR_VERSION = 3
_COMPARATOR_FIELD, _CODEC_FIELD, _ENCRYPTION_FIELD = 11, 12, 13
_COMPARATOR = b"org.apache.hudi.io.storage.HoodieHBaseKVComparator"
_GZIP, _UNCOMPRESSED = 1, 2


class Trailer(NamedTuple):
    """The numbers are protobuf fields 1 to 10, in this order."""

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
    message = encode_message(
        [
            *enumerate(trailer[:-1], start=1),
            (_COMPARATOR_FIELD, _COMPARATOR),
            (_CODEC_FIELD, _GZIP if trailer.gzip else _UNCOMPRESSED),
        ]
    )
    body = _TRAILER_MAGIC + delimited(message)
    return body.ljust(TRAILER_BYTES - 4, b"\0") + _MAJOR_VERSION.to_bytes(4)


def decode_trailer(data: bytes) -> Trailer:
    """The trailer of a whole file."""
    # The byte before the major version is the minor one, which changes nothing we read.
    if len(data) < TRAILER_BYTES or int.from_bytes(data[-3:]) != _MAJOR_VERSION:
        raise MalformedError("it does not end as a version 3 HFile does")
    cursor = Cursor(data[-TRAILER_BYTES:])
    cursor.expect(_TRAILER_MAGIC, "the trailer")
    fields = dict(decode_message(cursor.delimited()))
    numbers = {field: value for field, value in fields.items() if isinstance(value, int)}
    codec = numbers.get(_CODEC_FIELD, _UNCOMPRESSED)
    if codec not in (_GZIP, _UNCOMPRESSED) or _ENCRYPTION_FIELD in fields:
        raise MalformedError("its trailer asks for a codec or cipher that Hudi does not use")
    counts = [numbers.get(field, 0) for field in range(1, _COMPARATOR_FIELD)]
    return Trailer._make([*counts, codec == _GZIP])


def encode_info(info: Mapping[str, bytes]) -> bytes:
    pairs = (encode_message([(1, name.encode()), (2, info[name])]) for name in sorted(info))
    return _INFO_MAGIC + delimited(encode_message((1, pair) for pair in pairs))


def decode_info(payload: bytes) -> dict[str, bytes]:
    cursor = Cursor(payload)
    cursor.expect(_INFO_MAGIC, "the file info")
    info = {}
    for _, pair in decode_message(cursor.delimited()):
        fields = dict(decode_message(pair)) if isinstance(pair, bytes) else {}
        name, value = fields.get(1), fields.get(2)
        if not (isinstance(name, bytes) and isinstance(value, bytes)):
            raise MalformedError("the file info holds something other than names and values")
        info[name.decode("utf-8", "replace")] = value
    return info


_MAX_LEVELS = 16
_PLACE = struct.Struct(">QI")
_SHORT_HEAD = struct.Struct(">QIB")
_LONGEST_NUMBER = 8


class IndexEntry(NamedTuple):
    offset: int
    size: int
    first_key: bytes
    """In its stored form. HBase may shorten it to any key after the previous block's last."""


def encode_root(entries: Iterable[IndexEntry]) -> bytes:
    return b"".join(
        _PLACE.pack(offset, size) + hadoop_int(len(key)) + key for offset, size, key in entries
    )


def data_blocks(data: Sliceable, trailer: Trailer) -> list[IndexEntry]:
    """Every data block of a file, in key order."""
    if trailer.index_levels > _MAX_LEVELS:
        raise MalformedError(f"its index claims {trailer.index_levels} levels")
    root = decode_block(data, trailer.root_index_offset, ROOT_INDEX, gzip=trailer.gzip)
    entries = _in_file_order(_root_entries(root.payload, trailer.root_entries))
    for levels_below in reversed(range(trailer.index_levels - 1)):
        magic = INNER_INDEX if levels_below else LEAF_INDEX
        payloads = (payload_of(data, entry, magic, trailer) for entry in entries)
        entries = _in_file_order(child for payload in payloads for child in _children(payload))
    return entries


def payload_of(data: Sliceable, entry: IndexEntry, magic: bytes, trailer: Trailer) -> bytes:
    block = decode_block(data, entry.offset, magic, gzip=trailer.gzip)
    if block.end != entry.offset + entry.size:
        raise MalformedError(f"the index and the block at offset {entry.offset} differ in size")
    return block.payload


def _root_entries(payload: bytes, count: int) -> Iterator[IndexEntry]:
    """A large file has thousands, so a length of one byte is read without a `Cursor`."""
    end, head_size = 0, _SHORT_HEAD.size
    for _ in range(count):
        start = end + head_size
        if start > len(payload):
            raise MalformedError("its index is cut short")
        offset, size, length = _SHORT_HEAD.unpack_from(payload, end)
        if length >= 0x80:
            number = payload[start - 1 : start + _LONGEST_NUMBER]
            cursor = Cursor(number)
            length = cursor.hadoop_int()
            start += len(number) - cursor.remaining - 1
        end = start + length
        if end > len(payload):
            raise MalformedError("a length runs past the end of its block")
        yield IndexEntry(offset, size, payload[start:end])


def _children(payload: bytes) -> Iterator[IndexEntry]:
    """Below the root, a table of where each entry starts stands in for key lengths."""
    cursor = Cursor(payload)
    starts = Cursor(cursor.take(4 * (cursor.unsigned(4) + 1)))
    start = starts.unsigned(4)
    while starts.remaining:
        end = starts.unsigned(4)
        offset, size = _PLACE.unpack(cursor.take(_PLACE.size))
        yield IndexEntry(offset, size, cursor.take(end - start - _PLACE.size))
        start = end


def _in_file_order(entries: Iterable[IndexEntry]) -> list[IndexEntry]:
    """Blocks that never overlap bound the work that an index can ask for by the file's size."""
    checked = []
    end = 0
    for entry in entries:
        if entry.offset < end or not entry.size:
            raise MalformedError("the index names blocks that overlap")
        end = entry.offset + entry.size
        checked.append(entry)
    return checked
