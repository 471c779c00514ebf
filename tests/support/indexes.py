"""Tables with indexes, and a reader of them that shares nothing with the engine's merging."""

import io
import json

import fastavro

from hudi_flight_engine.format.delete_blocks import decode_deletes
from hudi_flight_engine.format.hfile import read_hfile
from hudi_flight_engine.format.log_blocks import BlockType, read_blocks

STATISTICS = {"hoodie.metadata.index.column.stats.enable": "true"}
RECORD_INDEX = {
    "hoodie.metadata.record.index.enable": "true",
    "hoodie.metadata.record.index.min.filegroup.count": "2",
}
ALL_INDEXES = STATISTICS | RECORD_INDEX


def list_metadata_partitions(table):
    return table.describe().properties.get("hoodie.table.metadata.partitions", "").split(",")


def assert_verifies(table):
    found = table.verify()
    assert not found.findings, found.findings
    assert not found.warnings, found.warnings


def read_index_records(path, index):
    """Every key and record in the files of an index, current or not. A removal has no record."""
    for file in sorted((path / ".hoodie/metadata" / index).iterdir()):
        data = file.read_bytes()
        if file.suffix == ".hfile":
            yield from _records(data)
        elif ".log." in file.name and file.suffix != ".crc":
            for block in read_blocks(data, file.name):
                content = data[block.start : block.end]
                if block.type == BlockType.HFILE:
                    yield from _records(content)
                elif block.type == BlockType.DELETE:
                    yield from ((key, None) for key in decode_deletes(content, "").keys.to_pylist())


def _records(data):
    entries, info = read_hfile(data, "")
    schema = fastavro.parse_schema(json.loads(info["schema"]))
    for key, value in entries:
        record = fastavro.schemaless_reader(io.BytesIO(value), schema, return_record_name=True)
        yield key.decode(), (record["ColumnStatsMetadata"] or record["recordIndexMetadata"])[1]
