"""Writing the logs and base files of an index.

Entries are tables of a key and a value, sorted by key. A null value removes the key.
"""

import io
import mmap
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import group_positions, single_chunk
from hudi_flight_engine.errors import using_temporary_directory
from hudi_flight_engine.format.delete_blocks import encode_deletes
from hudi_flight_engine.format.file_names import BaseName, LogName
from hudi_flight_engine.format.hfile.writer import HFileWriter
from hudi_flight_engine.format.log_blocks import BlockType, Header, frame_block
from hudi_flight_engine.metadata.contents import BASE_META_BLOCKS, base_info
from hudi_flight_engine.metadata.keys import group_numbers
from hudi_flight_engine.metadata.lookup.groups import Group
from hudi_flight_engine.runtime.sorting import key_column, sort_by_key
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import WriteStat

_IN_MEMORY_BYTES = 16 << 20


@dataclass(frozen=True)
class LogContent:
    """A log that has no name yet, since in version 6 that depends on those before it."""

    load: Callable[[], bytes]
    size: int
    checksum: int
    puts: int
    deletes: int

    @classmethod
    def of(cls, data: bytes, puts: int = 0, deletes: int = 0) -> "LogContent":
        return cls(lambda: data, len(data), zlib.crc32(data), puts, deletes)


Logs = Mapping[int, Sequence[LogContent]]
"""By the number of their file group."""


def entries_of(keys: Any, values: Any) -> pa.Table:
    return pa.table({"key": keys.cast(pa.large_binary()), "value": values})


def dealt(records: Mapping[str, bytes | None], groups: int) -> Iterator[tuple[int, pa.Table]]:
    """The entries of each file group that has any."""
    keys = pa.array(list(records), pa.string())
    entries = entries_of(keys, pa.array(list(records.values()), pa.large_binary()))
    for number, members in group_positions(group_numbers(keys, groups)):
        yield number, sort_by_key(entries.take(members))


def encode_index_log(partition: str, instant: str, entries: pa.Table, schema: str) -> LogContent:
    keys, values = key_column(entries), single_chunk(entries.column(1))
    header = {Header.INSTANT: instant, Header.SCHEMA: schema}
    blocks, deletes = [], values.null_count
    if deletes:
        removal = encode_deletes(keys.filter(values.is_null()), partition, None)
        blocks.append(frame_block(BlockType.DELETE, header, removal))
        keys, values = keys.filter(values.is_valid()), values.filter(values.is_valid())
    if len(keys):
        content = io.BytesIO()
        writer = HFileWriter(content)
        writer.add(keys, values)
        writer.finish({"schema": schema.encode()}, {})
        blocks.append(frame_block(BlockType.HFILE, header, content.getbuffer()))
    return LogContent.of(b"".join(blocks), len(keys), deletes)


def logs_of(
    partition: str, instant: str, records: Mapping[str, bytes | None], groups: int, schema: str
) -> Logs:
    shares = dealt(records, groups)
    return {n: [encode_index_log(partition, instant, entries, schema)] for n, entries in shares}


def write_logs(
    folder: Storage, version: int, partition: str, groups: Sequence[Group], instant: str, logs: Logs
) -> list[WriteStat]:
    """Each appears whole or not at all, and counts only once its instant has completed."""
    stats = [
        stat
        for number, contents in logs.items()
        for stat in log_stats(version, partition, groups[number], instant, contents)
    ]
    pairs = zip(stats, (one for contents in logs.values() for one in contents), strict=True)
    concurrent_map(folder, lambda pair: folder.replace(pair[0].path, pair[1].load()), pairs)
    return stats


def log_stats(
    version: int, partition: str, group: Group, instant: str, contents: Iterable[LogContent]
) -> Iterator[WriteStat]:
    names = [log.name for log in group.logs] if version == 6 else []
    first = LogName(group.file_id, (version == 6 and group.base_instant) or instant, 0)
    for content in contents:
        last = names[-1] if names else first
        # A name that follows from the content keeps caches right when an instant is redone.
        names.append(last._replace(version=last.version + 1, token=f"0-0-{content.checksum >> 1}"))
        yield WriteStat(
            partition=partition,
            file_id=group.file_id,
            name=str(names[-1]),
            size=content.size,
            previous=group.base_instant,
            num_writes=content.puts,
            num_updates=content.puts,
            num_deletes=content.deletes,
            base_file=str(group.base.name) if group.base else "",
            log_files=tuple(map(str, names)),
        )


class _Spooled(tempfile.SpooledTemporaryFile[bytes]):
    def write(self, data: Any) -> int:
        with using_temporary_directory():
            return super().write(data)


def write_base(
    folder: Storage,
    group: tuple[str, str],
    time: str,
    schema: str,
    fill: Callable[[HFileWriter], None],
) -> WriteStat:
    """It appears whole or not at all: once its time is archived, even a stray one counts."""
    name = str(BaseName(group[1], time, extension="hfile"))
    with _Spooled(_IN_MEMORY_BYTES, prefix="hudi-flight-") as file:
        writer = HFileWriter(file)
        fill(writer)
        writer.finish(base_info(schema, writer.first_key, writer.last_key), BASE_META_BLOCKS)
        file.seek(0)
        path = join_path(group[0], name)
        if writer.size <= _IN_MEMORY_BYTES:
            folder.replace(path, file.read())
        elif folder.is_local:
            folder.replace(path, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        else:
            with folder.output(path) as sink:
                while piece := file.read(_IN_MEMORY_BYTES):
                    sink.write(piece)
    return WriteStat(*group, name, writer.size, num_writes=writer.num_entries)


def add_entries(pieces: Iterable[pa.Table], writer: HFileWriter) -> None:
    for entries in pieces:
        writer.add(key_column(entries), single_chunk(entries.column(1)))
