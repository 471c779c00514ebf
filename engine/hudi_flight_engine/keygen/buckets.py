"""Hudi's simple bucket index, in which a hash of the key picks a row's file group.

Each partition has a fixed number of buckets, each bucket is one file group, and the bucket's number
starts its file id.
"""

import re
from dataclasses import dataclass
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.keygen.generator import EMPTY_PLACEHOLDER, NULL_PLACEHOLDER
from hudi_flight_engine.keygen.java_text import (
    Codes,
    JavaHashes,
    raw_bytes,
    replace_where,
    string_hashes,
)
from hudi_flight_engine.schema.columns import Array, Chunked

_COUNT = "hoodie.bucket.index.num.buckets"
_FIELDS = "hoodie.bucket.index.hash.field"
_MAX_BUCKETS = 10_000
_BUCKET_FILE_ID = re.compile(r"0000(\d{4})-")
_SLICE_ROWS = 8192

# Hudi takes whatever looks like `,name:` for the start of a field, even inside a value.
_NEXT_FIELD = ",([^,:]*):"


@dataclass(frozen=True)
class Buckets:
    """The bucket index of one table."""

    count: int
    key: tuple[str, ...]
    hashed: tuple[str, ...]
    """The key columns that choose the bucket."""

    @classmethod
    def for_table(cls, config: TableConfig) -> "Buckets | None":
        """Return the table's bucket index, or None if it has none."""
        if not config.text(_COUNT):
            return None
        count = config.number(_COUNT, 0)
        if not 0 < count <= _MAX_BUCKETS:
            raise InvalidRequestError(f"{_COUNT} must be from 1 to {_MAX_BUCKETS}")
        hashed = config.names(_FIELDS) or config.key
        if not hashed or not set(hashed) <= set(config.key):
            raise InvalidRequestError(f"buckets need a key, and {_FIELDS} must be part of it")
        return cls(count, config.key, hashed)

    def assign(self, record_keys: Chunked) -> Codes:
        """Return each row's bucket. Hudi hashes the values that it parses back out of the key."""
        hashes = [
            self._hashes(chunk.slice(start, _SLICE_ROWS))
            for chunk in record_keys.chunks
            for start in range(0, len(chunk), _SLICE_ROWS)
        ]
        joined = np.concatenate([np.empty(0, np.uint32), *hashes])
        buckets: Codes = ((joined & 0x7FFFFFFF) % self.count).astype(np.int32)
        return buckets

    def _hashes(self, keys: Array) -> JavaHashes:
        """Return Java's `List.hashCode` of each key's hashed values."""
        hashes = np.ones(len(keys), np.uint32)
        for values in self._hashed_values(keys):
            hashes = hashes * np.uint32(31) + string_hashes(values)
        for row in self._irregular_rows(keys):
            list_hash = 1
            for value in string_hashes(self._parse(keys[row].as_py())).tolist():
                list_hash = (list_hash * 31 + value) % 2**32
            hashes[row] = list_hash
        return hashes

    def _hashed_values(self, keys: Array) -> list[Array]:
        if len(self.key) == 1:
            return [keys]
        values: list[Array] = []
        rest: Array = pc.utf8_slice_codeunits(keys, len(self.key[0]) + 1)
        for name in self.key[1:]:
            halves = pc.split_pattern(rest, f",{name}:", max_splits=1)
            values.append(pc.list_element(halves, 0))
            rest = pc.list_element(halves, 1)
        pairs = zip(self.key, [*values, rest], strict=True)
        return [_without_placeholders(text) for name, text in pairs if name in self.hashed]

    def _irregular_rows(self, keys: Array) -> list[int]:
        """Find the rare rows with both separators in their values, which Hudi may cut elsewhere."""
        data = np.frombuffer(raw_bytes(keys)[0], np.uint8)
        commas = len(self.key) - 1
        if np.count_nonzero(data == ord(",")) == commas * len(keys):
            return []
        extra = pc.greater(pc.count_substring(cast(pa.StringArray, keys), ","), pa.scalar(commas))
        rows = pc.indices_nonzero(pc.and_(extra, pc.match_substring(keys, ":")))
        return list(rows.to_numpy().tolist())

    def _parse(self, key: str) -> Array:
        """Split one key as Hudi does, and return its hashed values."""
        first, _, rest = key.partition(":")
        parts = [first, *re.split(_NEXT_FIELD, rest)]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        values = [value for name, value in pairs if name in self.hashed]
        return _without_placeholders(pa.array(values)) if values else pa.array([key])


def bucket_of_file(file_id: str) -> int | None:
    """Return the bucket that a file id names, or None if it names none."""
    match = _BUCKET_FILE_ID.match(file_id)
    return int(match[1]) if match else None


def bucket_file_id(bucket: int, random_id: str) -> str:
    """Make a file id for a bucket, whose number replaces the first eight characters of a UUID."""
    return f"{bucket:08}{random_id[8:]}"


def _without_placeholders(values: Array) -> Array:
    """Replace the placeholders for null and the empty string, both of which hash to zero."""
    if not pc.any(pc.starts_with(values, "__")).as_py():
        return values
    return replace_where(
        values, pc.is_in(values, pa.array([NULL_PLACEHOLDER, EMPTY_PLACEHOLDER])), ""
    )
