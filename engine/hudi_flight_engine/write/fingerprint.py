"""The fingerprint of a request: a hash that tells a repeat from another use of its request id.

Fingerprints are stored with the table and compared by other servers. So they depend only on what
was asked for, and not on the process, on how rows were cut into batches, or on their encoding.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hudi_flight_engine.arrow.arrays import consolidate
from hudi_flight_engine.runtime.spill import CHUNK_BYTES
from hudi_flight_engine.runtime.spool import RowData, read_in_steps
from hudi_flight_engine.schema.columns import LIST_TYPES

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def compute_fingerprint(*arguments: object) -> str:
    """Hash rows and plain values, such as a filter or a list of keys."""
    text = json.dumps(arguments, sort_keys=True, default=_as_json)
    return xxhash.xxh3_64_hexdigest(text.encode())


def _as_json(value: object) -> object:
    if isinstance(value, RowData):
        return _summary_of_rows(value)
    if isinstance(value, Mapping):
        return dict(value)
    # The order of a set differs from process to process.
    return sorted(map(repr, value)) if isinstance(value, Set) else repr(value)


def _summary_of_rows(data: RowData) -> object:
    """Hash rows. Their order counts, since the last of a key wins. That of columns does not."""
    if not data.num_rows:
        return []
    hashes = _ColumnHashes()
    for rows in read_in_steps(data, CHUNK_BYTES):
        for batch in consolidate(rows).to_batches():
            for name, values in zip(batch.schema.names, batch.columns, strict=True):
                hashes.add((name,), values)
    return data.num_rows, sorted(data.schema.names), hashes.digests()


class _ColumnHashes:
    """Running hashes of each column's values, lengths and nulls, at every depth of nesting."""

    def __init__(self) -> None:
        self._hashes: dict[tuple[str, ...], xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        self._num_values: dict[tuple[str, ...], int] = defaultdict(int)

    def digests(self) -> list[tuple[tuple[str, ...], str]]:
        return sorted((path, running.hexdigest()) for path, running in self._hashes.items())

    def add(self, path: tuple[str, ...], values: Any) -> None:
        values = _decoded(values)
        start = self._num_values[path]
        self._num_values[path] += len(values)
        if values.null_count:  # the bytes under a null may be anything
            nulls = np.flatnonzero(values.is_null().to_numpy(zero_copy_only=False))
            self._hashes[*path, "nulls"].update((nulls + start).data)
            values = values.drop_null()
        if len(values):
            self._add_present(path, values)

    def _add_present(self, path: tuple[str, ...], values: Any) -> None:
        kind = values.type
        if kind in _TEXT or kind in _BYTES:
            self._add_strings((*path, "text" if kind in _TEXT else "bytes"), values)
        elif isinstance(kind, LIST_TYPES):
            lengths = values.value_lengths().to_numpy().astype(np.int32, copy=False)
            self._hashes[*path, "lengths"].update(lengths.data)
            self.add((*path, "items"), values.flatten())
        elif isinstance(kind, pa.StructType):
            for field, column in zip(kind, values.flatten(), strict=True):
                self.add((*path, "field", field.name), column)
        elif isinstance(kind, pa.UnionType):
            return  # no table can store one, so the column is refused or dropped
        elif kind == pa.bool_():
            self._hashes[*path, "bool"].update(values.to_numpy(zero_copy_only=False).data)
        else:
            width = kind.byte_width
            own = values.buffers()[1].slice(values.offset * width, len(values) * width)
            self._hashes[*path, str(kind)].update(own)

    def _add_strings(self, path: tuple[str, ...], values: Any) -> None:
        is_small = values.type in (pa.string(), pa.binary())
        values = values if is_small else values.cast(pa.large_binary())
        _, offset_buffer, text = values.buffers()
        width = 4 if is_small else 8
        offsets = np.frombuffer(offset_buffer, f"i{width}", len(values) + 1, width * values.offset)
        self._hashes[*path, "lengths"].update(np.diff(offsets).astype(np.int32, copy=False).data)
        self._hashes[path].update(memoryview(text or b"")[offsets[0] : offsets[-1]])


def _decoded(values: Any) -> Any:
    """Return the same values in a plain layout, with a map as the list of its entries."""
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded(values.storage)
    if isinstance(kind, pa.DictionaryType):
        return _decoded(values.dictionary).take(values.indices)
    if isinstance(kind, pa.RunEndEncodedType):
        return _decoded(pc.call_function("run_end_decode", [values]))
    if isinstance(kind, pa.MapType):
        return values.view(pa.list_(kind.field(0)))
    if kind in (pa.string_view(), pa.binary_view()):
        return values.cast(pa.large_string() if kind in _TEXT else pa.large_binary())
    return values
