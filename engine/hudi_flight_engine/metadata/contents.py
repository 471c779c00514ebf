"""What the base and log files of the `files` partition hold."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.delete_blocks import decode_deletes
from hudi_flight_engine.format.hfile import read_hfile, write_hfile
from hudi_flight_engine.format.log_blocks import (
    BlockType,
    Header,
    LogBlock,
    frame_block,
    scan_blocks,
)
from hudi_flight_engine.metadata.listings import Changes, decode_records, encode_records

_ROLLBACK_COMMAND = "0"
# Spark may be set to consult a base file's Bloom filter. This one says "maybe" to every key.
BASE_META_BLOCKS = {"bloomFilter": b"/////wAAAAEBAAAACP8="}


class Base(NamedTuple):
    records: Changes
    schema: str


@dataclass(frozen=True)
class Delta:
    """One log block."""

    instant: str
    changes: Changes = field(default_factory=dict)
    rolls_back: str = ""
    """The instant whose earlier blocks this one cancels."""
    damage: str = ""
    """Why the block cannot be read. That matters only if its instant counts."""


def encode_base(records: Changes, schema: str) -> bytes:
    entries = encode_records(records, schema)
    info = base_info(schema, min(entries, default=b""), max(entries, default=b""))
    return write_hfile(entries, info, BASE_META_BLOCKS)


def base_info(schema: str, first_key: bytes, last_key: bytes) -> dict[str, bytes]:
    return {
        "schema": schema.encode(),
        "minRecordKey": first_key,
        "maxRecordKey": last_key,
        "bloomFilterTypeCode": b"SIMPLE",
    }


def decode_base(data: bytes, path: str) -> Base:
    entries, info = read_hfile(data, path)
    schema = info.get("schema", b"").decode("utf-8", "replace")
    return Base(decode_records(entries, schema, path), schema)


def encode_log(instant: str, changes: Changes, schema: str) -> bytes:
    content = write_hfile(encode_records(changes, schema), {"schema": schema.encode()})
    return frame_block(BlockType.HFILE, {Header.INSTANT: instant, Header.SCHEMA: schema}, content)


def encode_rollback(instant: str) -> bytes:
    header = {
        Header.INSTANT: instant,
        Header.TARGET_INSTANT: instant,
        Header.COMMAND: _ROLLBACK_COMMAND,
    }
    return frame_block(BlockType.COMMAND, header, b"")


def decode_log(data: bytes, path: str, writer: str) -> Iterator[Delta]:
    """`writer` is the instant that wrote the file, if its name tells."""
    instant = writer
    for block in scan_blocks(data):
        # Damage that takes the header with it is laid to whoever wrote the block before.
        instant = writer or block.instant or instant
        try:
            yield _delta(instant, block, data[block.start : block.end], path)
        except CorruptError as error:
            yield Delta(instant, damage=str(error))


def _delta(instant: str, block: LogBlock, content: bytes, path: str) -> Delta:
    if block.type == BlockType.COMMAND and Header.TARGET_INSTANT in block.header:
        return Delta(instant, rolls_back=block.header[Header.TARGET_INSTANT])
    if block.type not in (BlockType.HFILE, BlockType.DELETE):
        raise CorruptError(f"{path} is damaged or cut short at byte {block.start}")
    if Header.COMPACTED_INSTANTS in block.header:
        # A log compaction only sums up blocks that stay in the slice beside it.
        return Delta(instant)
    if block.type == BlockType.DELETE:
        return Delta(instant, dict.fromkeys(_deleted_keys(content, path)))
    # The HFile's copy of the schema is under a checksum, and the header's is not.
    entries, info = read_hfile(content, path)
    schema = info.get("schema", b"").decode("utf-8", "replace") or block.header.get(Header.SCHEMA)
    return Delta(instant, decode_records(entries, schema or "", path))


def _deleted_keys(content: bytes, path: str) -> list[str]:
    try:
        return [key for key in decode_deletes(content, path).keys.to_pylist() if key is not None]
    except (ValueError, struct.error) as error:
        raise CorruptError(f"{path} has a damaged delete block") from error
