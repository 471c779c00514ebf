"""The records of the `files` partition, and how they merge.

There is a record for each partition of the data table, which maps file names to sizes, and one
more of the same shape whose names are the partitions.
"""

import io
import json
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

import fastavro
from fastavro.types import Schema

from hudi_flight_engine.errors import UnsupportedError, as_corrupt
from hudi_flight_engine.format.file_names import PARTITION_MARKER

Files = dict[str, dict[str, int]]
"""Sizes by partition and file name."""

Changes = Mapping[str, Mapping[str, int | None] | None]
"""By record key, the sizes of new names. None removes a name, or a whole record."""

_ALL_PARTITIONS = "__all_partitions__"
_ROOT_PARTITION = "."
_PARTITION_LIST_TYPE, _FILE_LIST_TYPE = 1, 2


def changes_of(
    added: Mapping[str, Mapping[str, int]], removed: Mapping[str, Collection[str]]
) -> Changes:
    changes: dict[str, dict[str, int | None]] = {}
    for partition, sizes in added.items():
        # Spark refuses a record that lists an empty file, and such a file holds no rows.
        changes[_key(partition)] = {
            name: size for name, size in sizes.items() if size and name != PARTITION_MARKER
        }
    partitions: dict[str, int | None] = dict.fromkeys(changes, 0)
    for partition, names in removed.items():
        changes.setdefault(_key(partition), {}).update(dict.fromkeys(names))
    return changes | {_ALL_PARTITIONS: partitions}


def merge(history: Iterable[Changes]) -> dict[str, dict[str, int]]:
    """The records that are left after the changes, oldest first."""
    records: dict[str, dict[str, int]] = {}
    for changes in history:
        for key, sizes in changes.items():
            if sizes is None:
                records.pop(key, None)
            else:
                _merge_record(records.setdefault(key, {}), sizes)
    return records


def files_of(records: Mapping[str, dict[str, int]]) -> Files:
    return {
        "" if key == _ROOT_PARTITION else key: records.get(key, {})
        for key in records.get(_ALL_PARTITIONS, ())
    }


def encode_records(records: Changes, schema: str) -> dict[bytes, bytes]:
    """The entries of an HFile."""
    return {key.encode(): _encode(key, sizes or {}, schema) for key, sizes in records.items()}


def decode_records(entries: Iterable[tuple[bytes, bytes]], schema: str, path: str) -> Changes:
    # fastavro has no error type of its own for damage.
    with as_corrupt(f"{path} holds a record that is not a list of files", Exception):
        return {key.decode(): _decode(value, schema) for key, value in entries}


def _key(partition: str) -> str:
    if partition in (_ALL_PARTITIONS, _ROOT_PARTITION):
        raise UnsupportedError(f'the metadata table cannot list a partition named "{partition}"')
    return partition or _ROOT_PARTITION


def _merge_record(record: dict[str, int], sizes: Mapping[str, int | None]) -> None:
    for name, size in sizes.items():
        if size is None:
            record.pop(name, None)
        elif size >= record.get(name, 0):  # files only grow, whatever the order of the news
            record[name] = size


def _encode(key: str, sizes: Mapping[str, int | None], schema: str) -> bytes:
    record = {
        "key": "",  # the HFile holds it
        "type": _PARTITION_LIST_TYPE if key == _ALL_PARTITIONS else _FILE_LIST_TYPE,
        "filesystemMetadata": {
            name: {"size": size or 0, "isDeleted": size is None} for name, size in sizes.items()
        },
    }
    output = io.BytesIO()
    fastavro.schemaless_writer(output, _parsed(schema), record)
    return output.getvalue()


def _decode(value: bytes, schema: str) -> dict[str, int | None]:
    record = fastavro.schemaless_reader(io.BytesIO(value), _parsed(schema))
    if not isinstance(record, dict) or record["type"] > _FILE_LIST_TYPE:
        raise ValueError("a record of another partition")
    files = record["filesystemMetadata"] or {}
    return {name: None if file["isDeleted"] else file["size"] for name, file in files.items()}


@lru_cache(maxsize=8)
def _parsed(schema: str) -> Schema:
    return fastavro.parse_schema(json.loads(schema))
