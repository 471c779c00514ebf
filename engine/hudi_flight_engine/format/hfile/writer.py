"""Writing an HFile that both HBase's reader and Hudi's own accept."""

import io
import struct
from collections.abc import Mapping
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.binary import binary_from_lengths, join_binary, value_offsets
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.hfile import layout
from hudi_flight_engine.format.hfile.layout import (
    IndexEntry,
    Trailer,
    encode_block,
    encode_info,
    encode_root,
    encode_trailer,
)

MOVABLE_BLOCKS = "hudi.flight.movable.blocks"
"""In the file info of a file whose data blocks `HFileWriter.copy` can take."""

# Hudi 1.x takes the length of a block's checksums off its payload when it looks a key up.
# Up to this size that is less than the smallest entry, so no key is missed.
_BLOCK_BYTES = 64 << 10
_STEP_ROWS = 1 << 15
_MAX_KEY_BYTES = 0x7FFF
_MAX_VALUE_BYTES = layout.MAX_PAYLOAD_BYTES - 2 * _BLOCK_BYTES
# The rest of an HBase cell's key: no column family, the latest timestamp, and the type Put.
_KEY_TAIL = struct.pack(">BqB", 0, 2**63 - 1, 4)
_CELL_HEAD = np.dtype([("stored_key", ">u4"), ("value", ">u4"), ("key", ">u2")])
_CELL_VERSION = b"\0"
_NO_OFFSET = 2**64 - 1


class HFileWriter:
    """Writes an HFile with one level of index, from entries in the order of their keys."""

    def __init__(self, sink: IO[bytes]) -> None:
        self.num_entries = 0
        """`add` counts its entries here. The caller adds those of the blocks that it copies."""
        self.size = 0
        self.first_key = self.last_key = b""
        """These come from `add`, so the first and last blocks of a file must not be copied."""
        self._sink = sink
        self._index: list[IndexEntry] = []

    def add(self, keys: "pa.Array[Any]", values: "pa.Array[Any]") -> None:
        """Append entries, as large binary arrays. The values may be dictionary-encoded."""
        for start in range(0, len(keys), _STEP_ROWS):
            step = values.slice(start, _STEP_ROWS).cast(pa.large_binary())
            self._add(keys.slice(start, _STEP_ROWS), step)

    def copy(self, stored_first_key: bytes, block: bytes) -> None:
        """Append a data block as it is, from a file that has `MOVABLE_BLOCKS`."""
        self._index.append(self._write(block, stored_first_key))

    def finish(self, info: Mapping[str, bytes], meta_blocks: Mapping[str, bytes]) -> None:
        """Write the index and the trailer. `info` is added to the format's own file info."""
        meta_index = [
            self._write(encode_block(layout.META, payload), name.encode())
            for name, payload in sorted(meta_blocks.items())
        ]
        root = encode_root(self._index)
        root_block = self._write(encode_block(layout.ROOT_INDEX, root))
        self._write(encode_block(layout.ROOT_INDEX, encode_root(meta_index)))
        all_info = encode_info({**info, **self._own_info()})
        trailer = Trailer(
            info_offset=self._write(encode_block(layout.FILE_INFO, all_info)).offset,
            root_index_offset=root_block.offset,
            index_bytes=len(root),
            total_bytes=len(self._index) * _BLOCK_BYTES,  # only ever reported
            root_entries=len(self._index),
            meta_entries=len(meta_index),
            entries=self.num_entries,
            index_levels=1,
            first_data_offset=0 if self._index else _NO_OFFSET,
            last_data_offset=self._index[-1].offset if self._index else _NO_OFFSET,
        )
        self._write(encode_trailer(trailer))

    def _add(self, keys: Any, values: Any) -> None:
        cells: Any = _encode_cells(keys, values)
        offsets, data = value_offsets(cells), memoryview(cells.buffers()[2])
        # Even blocks, so that rewriting one with an entry more leaves no tiny one behind.
        count = -(-int(offsets[-1]) // _BLOCK_BYTES)
        edges = np.unique(np.searchsorted(offsets, np.arange(count + 1) * offsets[-1] // count))
        for first, end in pairwise(edges.tolist()):
            block = encode_block(layout.DATA, data[offsets[first] : offsets[end]])
            self.copy(_stored_key(keys[first].as_py()), block)
        self.first_key = self.first_key or keys[0].as_py()
        self.last_key = keys[-1].as_py()
        self.num_entries += len(keys)

    def _write(self, data: bytes, key: bytes = b"") -> IndexEntry:
        self._sink.write(data)
        self.size += len(data)
        return IndexEntry(self.size - len(data), len(data), key)

    def _own_info(self) -> dict[str, bytes]:
        info = {
            "KEY_VALUE_VERSION": (1).to_bytes(4),
            "MAX_MEMSTORE_TS_KEY": bytes(8),
            "hfile.AVG_KEY_LEN": bytes(4),
            "hfile.AVG_VALUE_LEN": bytes(4),
            "hfile.CREATE_TIME_TS": bytes(8),
            MOVABLE_BLOCKS: b"true",
        }
        if self._index:
            info["hfile.LASTKEY"] = _stored_key(self.last_key)
        return info


def write_hfile(
    entries: Mapping[bytes, bytes],
    info: Mapping[str, bytes],
    meta_blocks: Mapping[str, bytes] | None = None,
) -> bytes:
    """Encode a whole file from Python objects. This is for files with few entries."""
    keys = sorted(entries)
    values = [entries[key] for key in keys]
    output = io.BytesIO()
    writer = HFileWriter(output)
    writer.add(pa.array(keys, pa.large_binary()), pa.array(values, pa.large_binary()))
    writer.finish(info, meta_blocks or {})
    return output.getvalue()


def _encode_cells(keys: pa.LargeBinaryArray, values: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    key_sizes, value_sizes = np.diff(value_offsets(keys)), np.diff(value_offsets(values))
    if key_sizes.max() > _MAX_KEY_BYTES or value_sizes.max() > _MAX_VALUE_BYTES:
        raise UnsupportedError(
            f"an HFile entry with a key of {key_sizes.max()} bytes "
            f"and a value of {value_sizes.max()}"
        )
    heads = np.empty(len(keys), _CELL_HEAD)
    heads["stored_key"] = key_sizes + len(_stored_key(b""))
    heads["value"], heads["key"] = value_sizes, key_sizes
    framed = binary_from_lengths(heads.view(np.uint8), np.full(len(keys), _CELL_HEAD.itemsize))
    return join_binary([framed, keys, _KEY_TAIL, values, _CELL_VERSION])


def _stored_key(key: bytes) -> bytes:
    return len(key).to_bytes(2) + key + _KEY_TAIL
