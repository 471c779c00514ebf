"""The keys of the metadata table's indexes, and the file group that holds each.

A key of `record_index` is the record key itself.
"""

import hashlib
from base64 import b64encode
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from hudi_flight_engine.arrow.arrays import AnyArray, Indices
from hudi_flight_engine.keygen.java_hash import string_hashes

COLUMN_STATS = "column_stats"
PARTITION_STATS = "partition_stats"
RECORD_INDEX = "record_index"

_SEED = 0xFFFFFFFFDABADABA
_ROOT_PARTITION = "."
_STEP_ROWS = 8192


def column_prefix(column: str) -> str:
    """What the keys of all statistics of a column begin with. Dots reach into structs."""
    return _short_hash(column)


def partition_stats_key(column: str, partition: str) -> str:
    """Also what the keys of that column and partition begin with in `column_stats`."""
    return _short_hash(column) + _short_hash(partition or _ROOT_PARTITION)


def column_stats_keys(column: str, files: Iterable[tuple[str, str]]) -> pa.StringArray:
    """For files given as partition and name."""
    keys = [partition_stats_key(column, partition) + _long_hash(name) for partition, name in files]
    return pa.array(keys, pa.string())


def group_numbers(keys: AnyArray, groups: int) -> Indices:
    """For each key, string or binary, its place among a partition's sorted file ids."""
    chunks: Any = keys.chunks if isinstance(keys, pa.ChunkedArray) else [keys]
    hashes = [
        string_hashes(chunk.slice(start, _STEP_ROWS).cast(pa.binary()))
        for chunk in chunks
        for start in range(0, len(chunk), _STEP_ROWS)
    ]
    signed = np.concatenate([np.empty(0, np.uint32), *hashes]).view(np.int32)
    numbers: Indices = np.abs(signed.astype(np.int64)) % groups
    return numbers


@lru_cache(maxsize=1 << 14)
def _short_hash(text: str) -> str:
    return b64encode(xxhash.xxh64_digest(text.encode(), _SEED)).decode()


@lru_cache(maxsize=1 << 14)
def _long_hash(text: str) -> str:
    return b64encode(hashlib.md5(text.encode(), usedforsecurity=False).digest()).decode()
