"""Reading Parquet files with gzip pages, which Spark writes by default, through ISA-L.

Arrow inflates pages with zlib, which takes most of the time of a read, and has no way to plug in
another codec. So Arrow is shown an uncompressed file that is made up as it reads: its footer gives
each column chunk a range of addresses of its own, and a read there inflates the chunk's next pages.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip_lib, isal_zlib

from hudi_flight_engine.format.thrift import Struct, decode_struct, encode_struct

HEADER_BYTES = 16 << 10
"""Enough for nearly any page header. It is what Arrow reads ahead, so its best buffer size."""

_MAGIC = b"PAR1"
_MIN_CHUNK_BYTES = 64 << 10
"""For smaller column chunks, the Python for each page costs more than ISA-L saves."""
_CHUNK_ADDRESSES = 1 << 40

# Field ids, from Parquet's definitions of the file, a row group, a column chunk and its metadata,
_ROW_GROUPS, _COLUMNS, _METADATA = 4, 1, 3
_CODEC, _STORED_BYTES, _DATA_OFFSET, _DICTIONARY_OFFSET = 4, 7, 9, 11
# and of a page header, and its part for data pages of version 2.
_PAGE_BYTES, _STORED_PAGE_BYTES, _CHECKSUM, _VERSION_2 = 2, 3, 4, 8
_LEVEL_BYTES, _IS_COMPRESSED = (5, 6), 7


def has_large_gzip_chunks(metadata: pq.FileMetaData) -> bool:
    """Whether a file is worth reading through an `InflatedLayout`."""
    size = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.compression != "GZIP":
                return False
            size += chunk.total_compressed_size
    return size > _MIN_CHUNK_BYTES * metadata.num_row_groups * metadata.num_columns


class InflatedLayout:
    """The footer of the made-up file, and where its column chunks are really stored."""

    def __init__(self, stored: pq.FileMetaData) -> None:
        sink = pa.BufferOutputStream()
        stored.write_metadata_file(sink)
        footer, _ = decode_struct(sink.getvalue().to_pybytes().removeprefix(_MAGIC))
        self._chunks: list[range] = []
        for group in footer[_ROW_GROUPS].value.value:
            for column in group[_COLUMNS].value.value:
                self._move_chunk(column[_METADATA].value)
        data = encode_struct(footer)
        trailer = len(data).to_bytes(4, "little") + _MAGIC
        self.metadata = pq.read_metadata(pa.BufferReader(_MAGIC + data + trailer))

    def open(self, stored: pa.NativeFile) -> pa.NativeFile:
        """Return the made-up file, for a buffered reading with `metadata`."""
        return pa.PythonFile(_InflatedFile(stored, self._chunks), "r")

    def _move_chunk(self, chunk: Struct) -> None:
        pages, dictionary = chunk[_DATA_OFFSET].value, chunk.pop(_DICTIONARY_OFFSET, None)
        start = min(dictionary.value or pages, pages) if dictionary else pages
        address = len(self._chunks) * _CHUNK_ADDRESSES
        self._chunks.append(range(start, start + chunk[_STORED_BYTES].value))
        _set_values(chunk, {_CODEC: 0, _DATA_OFFSET: address, _STORED_BYTES: _CHUNK_ADDRESSES})


class _InflatedFile(io.RawIOBase):
    """The made-up file. Arrow reads each column chunk in order, but any order gives its bytes."""

    def __init__(self, stored: pa.NativeFile, chunks: list[range]) -> None:
        self._stored = stored
        self._chunks = chunks
        self._readers: dict[int, _ChunkReader] = {}
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        end = len(self._chunks) * _CHUNK_ADDRESSES
        self._position = offset + (0, self._position, end)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        number, offset = divmod(self._position, _CHUNK_ADDRESSES)
        reader = self._readers.get(number)
        if reader is None or reader.offset > offset:
            pages = _inflate_pages(self._stored, self._chunks[number])
            reader = self._readers[number] = _ChunkReader(pages)
        while reader.offset < offset and reader.read(min(offset - reader.offset, HEADER_BYTES)):
            pass
        data = reader.read(size)
        self._position += len(data)
        return data


class _ChunkReader:
    """Gives out the bytes of a chunk's pages in the sizes that Arrow asks for."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._unread = memoryview(b"")
        self.offset = 0

    def read(self, size: int) -> bytes | memoryview:
        parts = []
        while size > len(self._unread) and (piece := next(self._pieces, None)) is not None:
            parts.append(self._unread)
            size, self._unread = size - len(self._unread), memoryview(piece)
        last, self._unread = self._unread[:size], self._unread[size:]
        data = b"".join([*parts, last]) if parts else last
        self.offset += len(data)
        return data


def _inflate_pages(stored: Any, chunk: range) -> Iterator[bytes]:
    """Yield the header and the content of each page, as an uncompressed file would have them."""
    at = chunk.start
    while at < chunk.stop:
        header, at = _read_header(stored, at, chunk.stop)
        try:
            size, stored_size = header[_PAGE_BYTES].value, header[_STORED_PAGE_BYTES].value
            if size < 0 or not 0 <= stored_size <= chunk.stop - at:
                raise ValueError("a page has an impossible size")
            data, at = stored.read_at(stored_size, at), at + stored_size
            checksum = header.pop(_CHECKSUM, None)
            if checksum and isal_zlib.crc32(data) != checksum.value & 0xFFFFFFFF:
                raise ValueError("a page does not match its checksum")
            content = _inflate_content(header, data, size)
        except KeyError:
            raise ValueError("a page header is incomplete") from None
        _set_values(header, {_STORED_PAGE_BYTES: len(content)})
        yield encode_struct(header)
        yield content


def _read_header(stored: Any, start: int, stop: int) -> tuple[Struct, int]:
    """Return a page's header, and where it ends. Only statistics can make it long."""
    for most in (HEADER_BYTES >> 6, HEADER_BYTES, HEADER_BYTES << 10):
        with suppress(EOFError):
            header, size = decode_struct(stored.read_at(min(most, stop - start), start))
            return header, start + size
    raise ValueError("a page header has no end")


def _inflate_content(header: Struct, data: bytes, size: int) -> bytes:
    if _VERSION_2 not in header:
        return _inflate(data, size)
    details = header[_VERSION_2].value
    if _IS_COMPRESSED in details and not details[_IS_COMPRESSED].value:
        return data
    levels = sum(details[number].value for number in _LEVEL_BYTES)  # which are never compressed
    return data[:levels] + _inflate(data[levels:], size - levels)


def _inflate(data: bytes, size: int) -> bytes:
    if size <= 0:
        return b""
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
    with suppress(igzip_lib.IsalError):  # type: ignore[arg-type]  # its stub has an instance
        content = inflater.decompress(data, size + 1)
        if inflater.eof and len(content) == size:
            return content
    # Arrow knows the rare forms, such as several streams in a row, and else reports the damage.
    content = pa.CompressedInputStream(pa.BufferReader(data), "gzip").read(size + 1)
    if len(content) != size:
        raise ValueError("a page does not have the size that its header states")
    return content


def _set_values(struct: Struct, values: dict[int, int]) -> None:
    for number, value in values.items():
        struct[number] = struct[number]._replace(value=value)
