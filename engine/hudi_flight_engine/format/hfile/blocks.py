"""The frame around every block: a header, the payload (often gzip) and checksums."""

import struct
from collections.abc import Callable
from typing import NamedTuple

from isal import isal_zlib

from hudi_flight_engine.format.hfile.crc32c import crc32c
from hudi_flight_engine.format.hfile.wire import MalformedError
from hudi_flight_engine.format.log_blocks import Sliceable

DATA = b"DATABLK*"
META = b"METABLKc"
ROOT_INDEX = b"IDXROOT2"
INNER_INDEX = b"IDXINTE2"
LEAF_INDEX = b"IDXLEAF2"
FILE_INFO = b"FILEINF2"

MAX_PAYLOAD_BYTES = 512 << 20

_HEADER = struct.Struct(">8sIIqBII")
HEADER_BYTES = _HEADER.size
_GZIP = 16 + isal_zlib.MAX_WBITS
_BYTES_PER_CHECKSUM = 16 << 10
_MIN_BYTES_PER_CHECKSUM = HEADER_BYTES
_NO_CHECKSUM, _CRC32, _CRC32C = range(3)
_CHECKSUMS: dict[int, Callable[[bytes], int]] = {_CRC32: isal_zlib.crc32, _CRC32C: crc32c}


class Block(NamedTuple):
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
    stored = isal_zlib.compress(payload, level=1, wbits=_GZIP)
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


def decode_block(data: Sliceable, offset: int, magic: bytes, *, gzip: bool) -> Block:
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
    return Block(payload, end)


def _inflate(stored: bytes, size: int) -> bytes:
    if size > MAX_PAYLOAD_BYTES:
        raise MalformedError(f"a block claims {size} bytes")
    stream = isal_zlib.decompressobj(_GZIP)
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
