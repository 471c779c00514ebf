"""The `files` partition, which lists the files of the data table.

It has a record for each partition of the data table, which maps file names to sizes, and one more
of the same shape whose names are the partitions. We call such a record a *listing*.

The partition is small, so its files are read whole and merged as dictionaries.
`view.read_files_slice` decides which of them count.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import fastavro

from hudi_flight_engine.errors import CorruptError, UnsupportedError, as_corrupt
from hudi_flight_engine.format.delete_blocks import decode_deletes
from hudi_flight_engine.format.file_names import PARTITION_MARKER
from hudi_flight_engine.format.hfile import read_hfile, write_hfile
from hudi_flight_engine.format.log_blocks import (
    BlockType,
    Header,
    LogBlock,
    frame_block,
    scan_blocks,
)
from hudi_flight_engine.metadata.partitions import ROOT_PARTITION
from hudi_flight_engine.metadata.payload import (
    BASE_META_BLOCKS,
    base_file_info,
    parse_payload_schema,
)

FileSizes = dict[str, dict[str, int]]
"""The size of each data file, by partition and name."""

ListingChanges = Mapping[str, Mapping[str, int | None] | None]
"""Changes to listings, by key: the sizes of new names. None removes a name, or a whole listing."""

_ALL_PARTITIONS = "__all_partitions__"
_PARTITION_LIST_TYPE, _FILE_LIST_TYPE = 1, 2
_ROLLBACK_COMMAND = "0"


def listing_changes(
    added: Mapping[str, Mapping[str, int]], removed: Mapping[str, Collection[str]]
) -> ListingChanges:
    """Return the changes that add and remove these files, which are given by partition."""
    changes: dict[str, dict[str, int | None]] = {}
    for partition, sizes in added.items():
        # Spark refuses a record that lists an empty file, and such a file holds no rows.
        changes[_listing_key(partition)] = {
            name: size for name, size in sizes.items() if size and name != PARTITION_MARKER
        }
    partitions: dict[str, int | None] = dict.fromkeys(changes, 0)
    for partition, names in removed.items():
        changes.setdefault(_listing_key(partition), {}).update(dict.fromkeys(names))
    return changes | {_ALL_PARTITIONS: partitions}


def _listing_key(partition: str) -> str:
    if partition in (_ALL_PARTITIONS, ROOT_PARTITION):
        raise UnsupportedError(
            f'the metadata table cannot list a partition named "{partition}"; use another '
            "partition value"
        )
    return partition or ROOT_PARTITION


def merge_listings(history: Iterable[ListingChanges]) -> dict[str, dict[str, int]]:
    """Apply changes, oldest first, and return the listings that are left."""
    records: dict[str, dict[str, int]] = {}
    for changes in history:
        for key, sizes in changes.items():
            if sizes is None:
                records.pop(key, None)
            else:
                _merge_listing(records.setdefault(key, {}), sizes)
    return records


def _merge_listing(record: dict[str, int], sizes: Mapping[str, int | None]) -> None:
    for name, size in sizes.items():
        if size is None:
            record.pop(name, None)
        elif size >= record.get(name, 0):  # files only grow, so the larger size is newer
            record[name] = size


def files_by_partition(records: Mapping[str, dict[str, int]]) -> FileSizes:
    """Return the files of each partition that the list of partitions names."""
    return {
        "" if key == ROOT_PARTITION else key: records.get(key, {})
        for key in records.get(_ALL_PARTITIONS, ())
    }


class FilesBase(NamedTuple):
    """A decoded base file of the `files` partition."""

    records: ListingChanges
    schema: str


@dataclass(frozen=True)
class FilesLogBlock:
    """A decoded log block of the `files` partition."""

    instant: str
    changes: ListingChanges = field(default_factory=dict)
    rolls_back: str = ""
    """For a rollback block, the instant whose earlier blocks it cancels."""
    damage: str = ""
    """Why the block cannot be read. That matters only if its instant counts."""


def encode_files_base(records: ListingChanges, schema: str) -> bytes:
    entries = encode_listings(records, schema)
    info = base_file_info(schema, min(entries, default=b""), max(entries, default=b""))
    return write_hfile(entries, info, BASE_META_BLOCKS)


def decode_files_base(data: bytes, path: str) -> FilesBase:
    entries, info = read_hfile(data, path)
    schema = info.get("schema", b"").decode("utf-8", "replace")
    return FilesBase(_decode_listings(entries, schema, path), schema)


def encode_files_log(instant: str, changes: ListingChanges, schema: str) -> bytes:
    content = write_hfile(encode_listings(changes, schema), {"schema": schema.encode()})
    return frame_block(BlockType.HFILE, {Header.INSTANT: instant, Header.SCHEMA: schema}, content)


def encode_rollback_block(instant: str) -> bytes:
    """Encode a log block that cancels the earlier blocks of an instant, in any partition."""
    header = {
        Header.INSTANT: instant,
        Header.TARGET_INSTANT: instant,
        Header.COMMAND: _ROLLBACK_COMMAND,
    }
    return frame_block(BlockType.COMMAND, header, b"")


def decode_files_log(data: bytes, path: str, writer: str) -> Iterator[FilesLogBlock]:
    """Decode a log. `writer` is the instant that wrote it, or empty if its name does not say.

    A damaged block is reported in its `damage` and raises nothing, since a failed write may leave
    one.
    """
    instant = writer
    for block in scan_blocks(data):
        # Damage that takes the header with it is blamed on the instant of the block before.
        instant = writer or block.instant or instant
        try:
            yield _decode_block(instant, block, data[block.start : block.end], path)
        except CorruptError as error:
            yield FilesLogBlock(instant, damage=str(error))


def _decode_block(instant: str, block: LogBlock, content: bytes, path: str) -> FilesLogBlock:
    if block.type == BlockType.COMMAND and Header.TARGET_INSTANT in block.header:
        return FilesLogBlock(instant, rolls_back=block.header[Header.TARGET_INSTANT])
    if block.type not in (BlockType.HFILE, BlockType.DELETE):
        raise CorruptError(f"{path} is damaged or cut short at byte {block.start}")
    if Header.COMPACTED_INSTANTS in block.header:
        # A log compaction only repeats blocks that stay in the slice beside it.
        return FilesLogBlock(instant)
    if block.type == BlockType.DELETE:
        return FilesLogBlock(instant, dict.fromkeys(_deleted_keys(content, path)))
    # The HFile's copy of the schema is under a checksum, and the header's is not.
    entries, info = read_hfile(content, path)
    schema = info.get("schema", b"").decode("utf-8", "replace") or block.header.get(Header.SCHEMA)
    return FilesLogBlock(instant, _decode_listings(entries, schema or "", path))


def _deleted_keys(content: bytes, path: str) -> list[str]:
    try:
        return [key for key in decode_deletes(content, path).keys.to_pylist() if key is not None]
    except (ValueError, struct.error) as error:
        raise CorruptError(f"{path} has a damaged delete block") from error


def encode_listings(records: ListingChanges, schema: str) -> dict[bytes, bytes]:
    """Encode listings as the entries of an HFile."""
    return {
        key.encode(): _encode_listing(key, sizes or {}, schema) for key, sizes in records.items()
    }


def _encode_listing(key: str, sizes: Mapping[str, int | None], schema: str) -> bytes:
    record = {
        "key": "",  # the HFile holds it
        "type": _PARTITION_LIST_TYPE if key == _ALL_PARTITIONS else _FILE_LIST_TYPE,
        "filesystemMetadata": {
            name: {"size": size or 0, "isDeleted": size is None} for name, size in sizes.items()
        },
    }
    output = io.BytesIO()
    fastavro.schemaless_writer(output, parse_payload_schema(schema), record)
    return output.getvalue()


def _decode_listings(
    entries: Iterable[tuple[bytes, bytes]], schema: str, path: str
) -> ListingChanges:
    # fastavro has no error type of its own for damage.
    with as_corrupt(f"{path} holds a record that is not a list of files", Exception):
        return {key.decode(): _decode_listing(value, schema) for key, value in entries}


def _decode_listing(value: bytes, schema: str) -> dict[str, int | None]:
    record = fastavro.schemaless_reader(io.BytesIO(value), parse_payload_schema(schema))
    if not isinstance(record, dict) or record["type"] > _FILE_LIST_TYPE:
        raise ValueError("a record of another partition")
    files = record["filesystemMetadata"] or {}
    return {name: None if file["isDeleted"] else file["size"] for name, file in files.items()}
