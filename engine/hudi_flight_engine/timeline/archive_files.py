"""The files of an archive: Parquet under a manifest from table version 8 on, and logs before."""

import io
import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq

from hudi_flight_engine.format import timeline_records
from hudi_flight_engine.format.log_blocks import BlockType, Header, frame_block, scan_blocks
from hudi_flight_engine.format.timeline_records import Record
from hudi_flight_engine.timeline.instants import CLEAN, REPLACE_COMMIT, Instant, State

VERSION_FILE = "_version_"
MANIFEST = "manifest_"
LOG = ".commits_.archive."

_RECORD_FIELDS = ("hoodieReplaceCommitMetadata", "hoodieCommitMetadata", "hoodieCleanMetadata")
_FIELD_OF = {REPLACE_COMMIT: "hoodieReplaceCommitMetadata", CLEAN: "hoodieCleanMetadata"}
_INSTANT_COLUMNS = ["instantTime", "completionTime", "action"]
_HISTORY_TYPES: dict[str, pa.DataType] = {
    **dict.fromkeys(_INSTANT_COLUMNS, pa.string()),
    "metadata": pa.binary(),
    "plan": pa.binary(),
}
_HISTORY = pa.schema(_HISTORY_TYPES).append(pa.field("version", pa.int32(), nullable=False))
_BLOCK_VERSION = 3


class Entry(NamedTuple):
    """A completed instant, with the contents of its completed and requested files."""

    instant: Instant
    content: bytes
    plan: bytes


def numbers_after(prefix: str, names: Iterable[str]) -> dict[str, int]:
    pattern = re.compile(rf"{re.escape(prefix)}(\d+)(_\d+-\d+-\d+)?")
    return {name: int(match[1]) for name in names if (match := pattern.fullmatch(name))}


def decode_manifest(data: bytes) -> dict[str, int]:
    """Names and sizes, oldest first."""
    sizes = {file["fileName"]: file.get("fileLen", 0) for file in json.loads(data)["files"]}
    return dict(sorted(sizes.items(), key=lambda item: item[0].split("_")[1::-1]))


def encode_manifest(sizes: Mapping[str, int]) -> bytes:
    files = [{"fileName": name, "fileLen": size} for name, size in sizes.items()]
    return json.dumps({"files": files}).encode()


def history_name(instants: Sequence[Instant], level: int) -> str:
    times = [instant.requested for instant in instants]
    return f"{min(times)}_{max(times)}_{level}.parquet"


def history_level(name: str) -> int:
    return int(name.removesuffix(".parquet").rpartition("_")[2])


def history_instants(data: bytes) -> list[Instant]:
    columns = _history_columns(data, _INSTANT_COLUMNS)
    return [
        Instant(requested, action, State.COMPLETED, completed or "")
        for requested, completed, action in zip(*columns, strict=True)
    ]


def history_entries(data: bytes) -> list[Entry]:
    columns = _history_columns(data, ["metadata", "plan"])
    return [
        Entry(instant, content or b"", plan or b"")
        for instant, content, plan in zip(history_instants(data), *columns, strict=True)
    ]


def encode_history(entries: Iterable[Entry]) -> bytes:
    rows = [
        (instant.requested, instant.completed, instant.action, content, plan or None, 1)
        for instant, content, plan in entries
    ]
    columns = dict(zip(_HISTORY.names, map(list, zip(*rows, strict=True)), strict=True))
    output = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, _HISTORY), output, compression="gzip", store_schema=False)
    return output.getvalue().to_pybytes()


def log_records(data: bytes) -> dict[Instant, Record]:
    return {
        Instant(entry["commitTime"], entry["actionType"], State.COMPLETED): next(
            filter(None, map(entry.get, _RECORD_FIELDS)), {}
        )
        for entry in _log_entries(data)
        if entry.get("actionState") in (None, "COMPLETED")
    }


def encode_log(contents: Mapping[Instant, Record]) -> bytes:
    schema = fastavro.parse_schema(timeline_records.ARCHIVED_ENTRY)
    parts = [struct.pack(">ii", _BLOCK_VERSION, len(contents))]
    for instant, record in contents.items():
        entry = {
            _FIELD_OF.get(instant.action, "hoodieCommitMetadata"): record,
            "commitTime": instant.requested,
            "actionType": instant.action,
            "actionState": "COMPLETED",
            "stateTransitionTime": instant.requested,
            "version": 1,
        }
        datum = io.BytesIO()
        fastavro.schemaless_writer(datum, schema, entry)
        parts += [struct.pack(">i", datum.tell()), datum.getvalue()]
    header = {Header.SCHEMA: json.dumps(timeline_records.ARCHIVED_ENTRY)}
    return frame_block(BlockType.AVRO, header, b"".join(parts))


def _history_columns(data: bytes, names: list[str]) -> list[list[Any]]:
    table = pq.ParquetFile(pa.BufferReader(data)).read(names, use_threads=False)
    if "plan" not in table.column_names:  # which no reader needs
        table = table.append_column("plan", pa.nulls(table.num_rows))
    return [table[name].to_pylist() for name in names]


def _log_entries(data: bytes) -> Iterator[Record]:
    # An archiver that died mid-block left its instants on the active timeline.
    for block in scan_blocks(data):
        if block.type != BlockType.AVRO:
            continue
        schema = fastavro.parse_schema(json.loads(block.header[Header.SCHEMA]))
        content = io.BytesIO(data[block.start : block.end])
        _, count = struct.unpack(">ii", content.read(8))
        for _ in range(count):
            content.read(4)  # the entry's length
            yield cast(Record, fastavro.schemaless_reader(content, schema))
