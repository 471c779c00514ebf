"""Which partitions the metadata table has, and what each of them covers.

The data table declares them in two places. Its properties list the partitions that are complete and
those that are being built, and `IndexDefinitions` holds the columns and the format version of each
index.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import AnyArray, Indices
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.keygen.java_text import string_hashes
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.instants import INDEXING, ActiveTimeline
from hudi_flight_engine.timeline.table_properties import store_config

FILES = "files"
"""The partition that lists the data files. Every metadata table has it."""
COLUMN_STATS = "column_stats"
PARTITION_STATS = "partition_stats"
RECORD_INDEX = "record_index"
INDEXES = COLUMN_STATS, PARTITION_STATS, RECORD_INDEX
"""The other partitions that we can read, maintain and build."""

ROOT_PARTITION = "."
"""How keys and records name the one partition of an unpartitioned table, whose path is empty."""

DROP_INDEXES = "hoodie.flight.metadata.drop.indexes"
"""The property that lets a write drop an index which we cannot maintain."""
DEFINITIONS_PATH = "hoodie.table.index.defs.path"

_COMPLETE = "hoodie.table.metadata.partitions"
_BEING_BUILT = f"{_COMPLETE}.inflight"
_DEFAULT_DEFINITIONS_PATH = ".hoodie/.index_defs/index.json"
_DEFINITIONS_KEY = "indexDefinitions"
_REBUILT_BY_SPARK = COLUMN_STATS, PARTITION_STATS, "bloom_filters"
_INDEX_KINDS = {
    RECORD_INDEX: "partitioned or unfinished record",
    "secondary_index": "secondary",
    "expr_index": "expression",
}
_HASH_BATCH_ROWS = 8192


def supported_indexes(config: TableConfig) -> list[str]:
    """Return the table's indexes that are complete, and of a kind that we can maintain."""
    listed = set(config.names(_COMPLETE)) - set(config.names(_BEING_BUILT))
    return [name for name in INDEXES if name in listed and FILES in listed]


def declared_indexes(config: TableConfig, excluding: Iterable[str] = ()) -> list[str]:
    """Return every partition but `files` that the properties name, even an unfinished one."""
    return sorted({*config.names(_COMPLETE), *config.names(_BEING_BUILT)} - {FILES, *excluding})


def store_partition_list(
    storage: Storage, config: TableConfig, names: Iterable[str]
) -> TableConfig:
    """Store the data table's properties with exactly these partitions listed as complete."""
    listed = ",".join(sorted(set(names)))
    return store_config(storage, {**config.properties, _COMPLETE: listed, _BEING_BUILT: ""})


def check_droppable(
    config: TableConfig, data_timeline: ActiveTimeline, maintained: Iterable[str] = ()
) -> None:
    """Refuse a write unless every index that it does not maintain may be dropped.

    Statistics always may, since Spark rebuilds them unasked. Any other index was somebody's choice,
    and costs far more to rebuild.
    """
    for instant in data_timeline.pending.values():
        if instant.action == INDEXING:
            raise UnsupportedError(
                "the table cannot be written while an index is being built (the indexing instant "
                f"{instant.requested}); wait until Spark has finished it, or drop that index"
            )
    indexes = [
        name for name in declared_indexes(config, maintained) if name not in _REBUILT_BY_SPARK
    ]
    if indexes and not config.flag(DROP_INDEXES):
        raise UnsupportedError(
            f"writing would leave {', '.join(map(_describe_index, indexes))} stale; set the table "
            f"property {DROP_INDEXES}=true to drop such indexes, which Spark must then rebuild"
        )


def _describe_index(partition: str) -> str:
    kinds = (kind for prefix, kind in _INDEX_KINDS.items() if partition.startswith(prefix))
    return f'the {next(kinds, "metadata")} index "{partition}"'


def unknown_folders(present: Iterable[str]) -> list[str]:
    """Return the folders that an interrupted drop left in the metadata table.

    The folder of one of our own `INDEXES` is never among them, since it may belong to a build that
    is under way.
    """
    return [name for name in present if name[0] != "." and name not in (FILES, *INDEXES)]


def file_group_numbers(keys: AnyArray, groups: int) -> Indices:
    """Return the number of the file group that holds each key of an index.

    Keys are strings or bytes. Hudi numbers an index's file groups in the order of their file ids.
    """
    chunks: Any = keys.chunks if isinstance(keys, pa.ChunkedArray) else [keys]
    hashes = [
        string_hashes(chunk.slice(start, _HASH_BATCH_ROWS).cast(pa.binary()))
        for chunk in chunks
        for start in range(0, len(chunk), _HASH_BATCH_ROWS)
    ]
    signed = np.concatenate([np.empty(0, np.uint32), *hashes]).view(np.int32)
    numbers: Indices = np.abs(signed.astype(np.int64)) % groups
    return numbers


@dataclass(frozen=True)
class IndexDefinitions:
    """The contents of `index.json`, in which Hudi says what each index covers."""

    path: str
    entries: Mapping[str, Any]
    """The JSON object of each index, by name. Keys that we do not know are preserved."""
    table_version: int

    @classmethod
    def load(cls, storage: Storage, config: TableConfig) -> IndexDefinitions:
        """Read the file. If the properties name none, or it is missing, there are no entries."""
        path = config.text(DEFINITIONS_PATH)
        if not path:
            return cls(_DEFAULT_DEFINITIONS_PATH, {}, config.version)
        try:
            stored = json.loads(storage.read(path))[_DEFINITIONS_KEY]
            entries = {name: dict(entry) for name, entry in stored.items()}
        except FileNotFoundError:
            entries = {}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CorruptError(f"{path} does not hold the definitions of indexes") from error
        return cls(path, entries, config.version)

    @property
    def columns(self) -> Sequence[str] | None:
        """The columns that have statistics, or None if Hudi has not recorded them."""
        return self.entries.get(COLUMN_STATS, {}).get("sourceFields") or None

    def format_version(self, index: str) -> str:
        """Return the format version of an index: "V1" or "V2"."""
        default = "V2" if self.table_version > 8 and index != RECORD_INDEX else "V1"
        if index == PARTITION_STATS and index not in self.entries:
            return self.format_version(COLUMN_STATS)
        return str(self.entries[index].get("version") or "V1") if index in self.entries else default

    @property
    def records_are_partitioned(self) -> bool:
        """Whether the record index has file groups of its own for each partition of the data."""
        options = self.entries.get(RECORD_INDEX, {}).get("indexOptions") or {}
        return str(options.get("isPartitioned")).lower() == "true"

    def with_columns(self, columns: Sequence[str]) -> IndexDefinitions:
        entry = self._entry(COLUMN_STATS, COLUMN_STATS, {}) | {"sourceFields": list(columns)}
        return self._with_entries({**self.entries, COLUMN_STATS: entry})

    def with_record_index(self) -> IndexDefinitions:
        entry = self._entry(RECORD_INDEX, "", {"isPartitioned": "false"})
        return self._with_entries({**self.entries, RECORD_INDEX: entry})

    def without(self, *indexes: str) -> IndexDefinitions:
        return self._with_entries(
            {name: one for name, one in self.entries.items() if name not in indexes}
        )

    def store(self, storage: Storage) -> None:
        storage.replace(self.path, json.dumps({_DEFINITIONS_KEY: self.entries}, indent=2).encode())

    def _entry(self, index: str, function: str, options: dict[str, str]) -> dict[str, Any]:
        """Return a copy of the index's definition, or a new one if it has none."""
        new = {
            "indexName": index,
            "indexType": index,
            "indexFunction": function,
            "sourceFields": [],
            "indexOptions": options,
        }
        version = {"version": self.format_version(index)} if self.table_version > 8 else {}
        return dict(self.entries.get(index) or new | version)

    def _with_entries(self, entries: Mapping[str, Any]) -> IndexDefinitions:
        return IndexDefinitions(self.path, entries, self.table_version)
