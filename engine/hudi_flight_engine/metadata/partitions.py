"""Which partitions the metadata table has."""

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

# TODO fold into a docstring (metadata.keys):
# The keys of the metadata table's indexes, and the file group that holds each.
#
# A key of `record_index` is the record key itself.


COLUMN_STATS = "column_stats"
PARTITION_STATS = "partition_stats"
RECORD_INDEX = "record_index"

_STEP_ROWS = 8192


def file_group_numbers(keys: AnyArray, groups: int) -> Indices:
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


FILES = "files"
"""The one partition of the metadata table that we read and maintain."""


DROP_INDEXES = "hoodie.flight.metadata.drop.indexes"

INDEXES = COLUMN_STATS, PARTITION_STATS, RECORD_INDEX

_LISTED = "hoodie.table.metadata.partitions"
_BEING_BUILT = f"{_LISTED}.inflight"
_STATISTICS = COLUMN_STATS, PARTITION_STATS, "bloom_filters"
_INDEX_KINDS = {
    RECORD_INDEX: "partitioned or unfinished record",
    "secondary_index": "secondary",
    "expr_index": "expression",
}


def supported_indexes(config: TableConfig) -> list[str]:
    """Those that are complete, and of a kind that we can keep up."""
    listed = set(config.names(_LISTED)) - set(config.names(_BEING_BUILT))
    return [name for name in INDEXES if name in listed and FILES in listed]


def declared_indexes(config: TableConfig, kept: Iterable[str] = ()) -> list[str]:
    return sorted({*config.names(_LISTED), *config.names(_BEING_BUILT)} - {FILES, *kept})


def check_droppable(config: TableConfig, data: ActiveTimeline, kept: Iterable[str] = ()) -> None:
    """Spark rebuilds statistics unasked. An index was somebody's choice, and costs far more."""
    for instant in data.pending.values():
        if instant.action == INDEXING:
            raise UnsupportedError(
                f"writing while an index is being built (the indexing instant {instant.requested})"
            )
    indexes = [name for name in declared_indexes(config, kept) if name not in _STATISTICS]
    if indexes and not config.flag(DROP_INDEXES):
        raise UnsupportedError(
            f"writing would leave {', '.join(map(_describe, indexes))} stale; set the table "
            f"property {DROP_INDEXES}=true to drop such indexes, which Spark must then rebuild"
        )


def store_partition_list(
    storage: Storage, config: TableConfig, names: Iterable[str]
) -> TableConfig:
    listed = ",".join(sorted(set(names)))
    return store_config(storage, {**config.properties, _LISTED: listed, _BEING_BUILT: ""})


def unknown_folders(present: Iterable[str]) -> list[str]:
    """Left by a drop that was cut short. That of one of our kinds may be a build under way."""
    return [name for name in present if name[0] != "." and name not in (FILES, *INDEXES)]


def _describe(partition: str) -> str:
    kinds = (kind for prefix, kind in _INDEX_KINDS.items() if partition.startswith(prefix))
    return f'the {next(kinds, "metadata")} index "{partition}"'


DEFINITIONS_PATH = "hoodie.table.index.defs.path"
_USUAL_PATH = ".hoodie/.index_defs/index.json"
_ALL = "indexDefinitions"


@dataclass(frozen=True)
class IndexDefinitions:
    path: str
    entries: Mapping[str, Any]
    table_version: int

    @classmethod
    def load(cls, storage: Storage, config: TableConfig) -> "IndexDefinitions":
        path = config.text(DEFINITIONS_PATH, _USUAL_PATH)
        try:
            stored = json.loads(storage.read(path))[_ALL] if config.text(DEFINITIONS_PATH) else {}
            entries = {name: dict(entry) for name, entry in stored.items()}
        except FileNotFoundError:
            entries = {}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CorruptError(f"{path} does not hold the definitions of indexes") from error
        return cls(path, entries, config.version)

    @property
    def columns(self) -> Sequence[str] | None:
        """Those that have statistics, if Hudi has noted them."""
        return self.entries.get(COLUMN_STATS, {}).get("sourceFields") or None

    def version_of(self, index: str) -> str:
        usual = "V2" if self.table_version > 8 and index != RECORD_INDEX else "V1"
        if index == PARTITION_STATS and index not in self.entries:
            return self.version_of(COLUMN_STATS)
        return str(self.entries[index].get("version") or "V1") if index in self.entries else usual

    @property
    def records_are_partitioned(self) -> bool:
        """Whether the record index has file groups of its own for each partition of the data."""
        options = self.entries.get(RECORD_INDEX, {}).get("indexOptions") or {}
        return str(options.get("isPartitioned")).lower() == "true"

    def with_columns(self, columns: Sequence[str]) -> "IndexDefinitions":
        entry = self._entry(COLUMN_STATS, COLUMN_STATS, {}) | {"sourceFields": list(columns)}
        return self._with({**self.entries, COLUMN_STATS: entry})

    def with_record_index(self) -> "IndexDefinitions":
        entry = self._entry(RECORD_INDEX, "", {"isPartitioned": "false"})
        return self._with({**self.entries, RECORD_INDEX: entry})

    def without(self, *indexes: str) -> "IndexDefinitions":
        return self._with({name: one for name, one in self.entries.items() if name not in indexes})

    def store(self, storage: Storage) -> None:
        storage.replace(self.path, json.dumps({_ALL: self.entries}, indent=2).encode())

    def _entry(self, index: str, function: str, options: dict[str, str]) -> dict[str, Any]:
        new = {
            "indexName": index,
            "indexType": index,
            "indexFunction": function,
            "sourceFields": [],
            "indexOptions": options,
        }
        version = {"version": self.version_of(index)} if self.table_version > 8 else {}
        return dict(self.entries.get(index) or new | version)

    def _with(self, entries: Mapping[str, Any]) -> "IndexDefinitions":
        return IndexDefinitions(self.path, entries, self.table_version)
