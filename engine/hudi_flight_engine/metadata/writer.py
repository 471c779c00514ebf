"""Writing the metadata table: its deltacommits, the files of its indexes, and a new table.

Nothing here takes the table's lock or makes several files appear at once. Callers that need that
pass a view whose folder buffers what is written, and commit the buffer.
"""

from __future__ import annotations

import io
import mmap
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import group_positions, single_chunk
from hudi_flight_engine.config.properties_file import render_properties
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import using_temporary_directory
from hudi_flight_engine.format.delete_blocks import encode_deletes
from hudi_flight_engine.format.file_names import (
    PARTITION_MARKER,
    BaseName,
    LogName,
    parse_file_name,
)
from hudi_flight_engine.format.hfile import HFileWriter
from hudi_flight_engine.format.log_blocks import BlockType, Header, frame_block, scan_blocks
from hudi_flight_engine.metadata.files_partition import (
    FilesLogBlock,
    ListingChanges,
    encode_files_base,
    encode_files_log,
    encode_rollback_block,
    listing_changes,
)
from hudi_flight_engine.metadata.partitions import FILES, file_group_numbers
from hudi_flight_engine.metadata.payload import (
    BASE_META_BLOCKS,
    base_file_info,
    make_entries,
    new_payload_schema,
    without_meta_fields,
)
from hudi_flight_engine.metadata.view import (
    BUILD_SUFFIX,
    FILES_FILE_ID,
    MetadataFileGroup,
    MetadataView,
    list_file_groups,
    path_in_files,
)
from hudi_flight_engine.runtime.sorting import key_column, sort_by_key
from hudi_flight_engine.runtime.spill import RowChunk
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import RangedFile, Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, WriteStat, encode_commit
from hudi_flight_engine.timeline.file_system_view import DataFile, LogFile
from hudi_flight_engine.timeline.instants import (
    DELTA_COMMIT,
    ActiveTimeline,
    Instant,
    InstantState,
    completed_instant,
    instant_path,
    parse_instant,
    write_instant,
)
from hudi_flight_engine.timeline.table_properties import store_config
from hudi_flight_engine.timeline.times import BEGINNING, Clock, next_time

_IN_MEMORY_BYTES = 16 << 20


# Deltacommits


def write_delta_commit(
    view: MetadataView,
    instant: str,
    changes: ListingChanges,
    completion_time: str,
    index_stats: Sequence[WriteStat],
) -> None:
    """Mirror an instant of the data table: log its changes to `files`, and commit.

    `index_stats` are the logs that the instant has already written to the indexes.
    """
    content = encode_files_log(instant, changes, view.schema)
    stat = _add_log(
        view, FILES, _files_group(view), instant, EncodedLog.from_bytes(content, len(changes))
    )
    commit_delta(view, instant, completion_time, [stat, *index_stats])


def commit_delta(
    view: MetadataView,
    time: str,
    completion_time: str,
    stats: Sequence[WriteStat],
    operation: str = "UPSERT_PREPPED",
    extra: Mapping[str, str] | None = None,
) -> None:
    """Put a deltacommit on the metadata table's timeline, for files that are written already."""
    pending = _begin_delta_commit(view.folder, view.config, time)
    commit = CommitMetadata(operation, stats, extra or {})
    complete_instant(view.folder, view.config, pending, completion_time, commit, view.schema)


def _begin_delta_commit(folder: Storage, config: TableConfig, time: str) -> Instant:
    """Mark a deltacommit as requested and inflight.

    These files need not be durable: a log whose instant is unknown does not count either.
    """
    requested = Instant(time, DELTA_COMMIT, InstantState.REQUESTED)
    inflight = requested.in_state(InstantState.INFLIGHT)
    folder.touch(instant_path(config, requested))
    folder.touch(instant_path(config, inflight))
    return inflight


def complete_instant(
    folder: Storage,
    config: TableConfig,
    pending: Instant,
    completion_time: str,
    commit: CommitMetadata,
    schema: str,
) -> None:
    """Write the completed file of an instant of the metadata table."""
    commit = replace(commit, extra={**commit.extra, "schema": without_meta_fields(schema)})
    completed = completed_instant(pending, completion_time, config)
    write_instant(folder, config, completed, encode_commit(commit, config.version))


def next_completion_time(time: str, view: MetadataView, now: Clock) -> str:
    """Choose the completion time for the instant `time`. Version 6 has none."""
    if view.config.version == 6:
        return ""
    return next_time(max(time, view.timeline.greatest_time), now)


def remove_delta_commit(view: MetadataView, instant: str, indexes: Iterable[str] = ()) -> bool:
    """Remove every trace of a deltacommit, and return whether there was any.

    The completed file goes first and the requested one last, so that it is safe to stop anywhere.
    """
    files = [parse_instant(name) for name in view.timeline.names if name.startswith(instant)]
    states = [file for file in files if file and file.requested == instant]
    view.folder.delete(
        view.timeline.path(one) for one in states if one.state is InstantState.COMPLETED
    )
    had_logs = [_remove_instant_logs(view, partition, instant) for partition in (FILES, *indexes)]
    unfinished = [one for one in states if one.state is not InstantState.COMPLETED]
    view.folder.delete(map(view.timeline.path, sorted(unfinished, key=lambda one: -one.state)))
    return bool(states) or any(had_logs)


def _remove_instant_logs(view: MetadataView, partition: str, instant: str) -> bool:
    if view.config.version > 6:
        is_files = partition == FILES
        names = view.names if is_files else map(parse_file_name, view.folder.names(partition))
        own = [name for name in names if isinstance(name, LogName) and name.instant == instant]
        view.folder.delete(join_path(partition, str(name)) for name in own)
        return bool(own)
    groups = [_files_group(view)] if partition == FILES else list_file_groups(view, partition)
    removed = [_remove_instant_blocks(view, partition, group, instant) for group in groups]
    return any(removed)


def _remove_instant_blocks(
    view: MetadataView, partition: str, group: MetadataFileGroup, instant: str
) -> bool:
    """Remove an instant's blocks from a version 6 file group, and return whether it had any.

    A log that has only this instant's blocks is deleted. If Spark appended them to another
    instant's log, a rollback block cancels them.
    """
    own: list[LogFile] = []
    is_shared = False
    for log in group.logs:
        blocks = (
            view.read_log(log.name) if partition == FILES else list(_read_block_headers(view, log))
        )
        is_shared &= not any(block.rolls_back == instant for block in blocks)
        is_own = [block.instant == instant and not block.rolls_back for block in blocks]
        if is_own and all(is_own):
            own.append(log)
        else:
            is_shared |= any(is_own)
    if is_shared:
        _add_log(
            view, partition, group, instant, EncodedLog.from_bytes(encode_rollback_block(instant))
        )
    view.folder.delete(log.path for log in own)
    return is_shared or bool(own)


def _read_block_headers(view: MetadataView, log: LogFile) -> Iterator[FilesLogBlock]:
    for block in scan_blocks(RangedFile(view.folder, log.path, log.size)):
        target = block.header.get(Header.TARGET_INSTANT, "")
        yield FilesLogBlock(
            block.instant, rolls_back=target if block.type == BlockType.COMMAND else ""
        )


def _files_group(view: MetadataView) -> MetadataFileGroup:
    base, logs = view.latest
    return MetadataFileGroup(
        view.file_id,
        DataFile(FILES, base, 0) if base else None,
        tuple(DataFile(FILES, log, 0) for log in logs),
    )


def _add_log(
    view: MetadataView, partition: str, group: MetadataFileGroup, instant: str, log: EncodedLog
) -> WriteStat:
    (stat,) = _name_logs(view.config.version, partition, group, instant, [log])
    view.folder.replace(stat.path, log.read())
    return stat


# The files of an index


@dataclass(frozen=True)
class EncodedLog:
    """The bytes of a log. It has no name yet, since in version 6 that depends on earlier logs."""

    content: bytes | RowChunk
    """A large log may wait on disk, as the one value of a chunk."""
    size: int
    checksum: int
    puts: int
    deletes: int

    @classmethod
    def from_bytes(cls, data: bytes, puts: int = 0, deletes: int = 0) -> EncodedLog:
        return cls(data, len(data), zlib.crc32(data), puts, deletes)

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        data: bytes = self.content.load()[0][0].as_py()
        return data


IndexLogs = Mapping[int, Sequence[EncodedLog]]
"""The new logs of an index, by the number of their file group."""


def encode_index_logs(
    partition: str, instant: str, records: Mapping[str, bytes | None], groups: int, schema: str
) -> IndexLogs:
    """Encode a log for each of an index's file groups that gets any of these records."""
    by_group = split_by_file_group(records, groups)
    return {n: [encode_index_log(partition, instant, entries, schema)] for n, entries in by_group}


def split_by_file_group(
    records: Mapping[str, bytes | None], groups: int
) -> Iterator[tuple[int, pa.Table]]:
    """Yield the number and the sorted entries of each file group that gets any records."""
    keys = pa.array(list(records), pa.string())
    entries = make_entries(keys, pa.array(list(records.values()), pa.large_binary()))
    for number, members in group_positions(file_group_numbers(keys, groups)):
        yield number, sort_by_key(entries.take(members))


def encode_index_log(partition: str, instant: str, entries: pa.Table, schema: str) -> EncodedLog:
    """Encode sorted entries as a log: a delete block for the null values, and an HFile block."""
    keys, values = key_column(entries), single_chunk(entries.column(1))
    header = {Header.INSTANT: instant, Header.SCHEMA: schema}
    blocks, deletes = [], values.null_count
    if deletes:
        delete_block = encode_deletes(keys.filter(values.is_null()), partition, None)
        blocks.append(frame_block(BlockType.DELETE, header, delete_block))
        keys, values = keys.filter(values.is_valid()), values.filter(values.is_valid())
    if len(keys):
        content = io.BytesIO()
        writer = HFileWriter(content)
        writer.add(keys, values)
        writer.finish({"schema": schema.encode()}, {})
        blocks.append(frame_block(BlockType.HFILE, header, content.getbuffer()))
    return EncodedLog.from_bytes(b"".join(blocks), len(keys), deletes)


def write_index_logs(
    folder: Storage,
    version: int,
    partition: str,
    groups: Sequence[MetadataFileGroup],
    instant: str,
    logs: IndexLogs,
) -> list[WriteStat]:
    """Store logs. Each appears whole or not at all, and counts once its instant has completed."""
    stats = [
        stat
        for number, contents in logs.items()
        for stat in _name_logs(version, partition, groups[number], instant, contents)
    ]
    pairs = zip(stats, (one for contents in logs.values() for one in contents), strict=True)
    concurrent_map(folder, lambda pair: folder.replace(pair[0].path, pair[1].read()), pairs)
    return stats


def _name_logs(
    version: int,
    partition: str,
    group: MetadataFileGroup,
    instant: str,
    contents: Iterable[EncodedLog],
) -> Iterator[WriteStat]:
    """Name a file group's new logs, and yield the write stat of each."""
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


def write_index_base(
    folder: Storage,
    partition: str,
    file_id: str,
    time: str,
    schema: str,
    fill: Callable[[HFileWriter], None],
) -> WriteStat:
    """Write a base file of an index, whose entries `fill` adds to the writer that it is given.

    The file appears whole or not at all, because once its time is archived even an orphan counts.
    """
    name = str(BaseName(file_id, time, extension="hfile"))
    path = join_path(partition, name)
    with _SpooledFile(_IN_MEMORY_BYTES, prefix="hudi-flight-") as file:
        writer = HFileWriter(file)
        fill(writer)
        writer.finish(base_file_info(schema, writer.first_key, writer.last_key), BASE_META_BLOCKS)
        file.seek(0)
        if writer.size <= _IN_MEMORY_BYTES:
            folder.replace(path, file.read())
        elif folder.is_local:
            folder.replace(path, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        else:
            with folder.output(path) as sink:
                while piece := file.read(_IN_MEMORY_BYTES):
                    sink.write(piece)
    return WriteStat(partition, file_id, name, writer.size, num_writes=writer.num_entries)


def add_entries(pieces: Iterable[pa.Table], writer: HFileWriter) -> None:
    """Add sorted pieces of entries to an HFile."""
    for entries in pieces:
        writer.add(key_column(entries), single_chunk(entries.column(1)))


class _SpooledFile(tempfile.SpooledTemporaryFile[bytes]):
    """A file that stays in memory while it is small, and reports a full disk as our own error."""

    def write(self, data: Any) -> int:
        with using_temporary_directory():
            return super().write(data)


# A new metadata table


def create_metadata_table(
    folder: Storage,
    data_config: TableConfig,
    data_timeline: ActiveTimeline,
    files: Mapping[str, Mapping[str, int]],
    completion_time: str,
) -> None:
    """Write a new metadata table that lists `files`, in place of whatever its folder holds.

    Nobody reads it until the data table's properties name it.
    """
    schema = new_payload_schema(data_config.version)
    records = listing_changes(files, {})
    content = encode_files_base(records, schema)
    name = BaseName(FILES_FILE_ID, _initial_instant(data_config, data_timeline), extension="hfile")

    folder.delete_folder("")
    config = store_config(folder, _new_table_properties(data_config))
    pending = _begin_delta_commit(folder, config, name.instant)
    write_partition_marker(folder, FILES, name.instant)
    folder.replace(path_in_files(name), content)
    count = len(records)
    stat = WriteStat(
        FILES, FILES_FILE_ID, str(name), len(content), num_writes=count, num_inserts=count
    )
    complete_instant(
        folder, config, pending, completion_time, CommitMetadata("BULK_INSERT", [stat]), schema
    )


def write_partition_marker(folder: Storage, partition: str, time: str) -> None:
    """Write the file by which Hudi recognises a folder as a partition."""
    marker = {"commitTime": time, "partitionDepth": "1"}
    folder.replace(join_path(partition, PARTITION_MARKER), render_properties(marker))


def _initial_instant(config: TableConfig, data_timeline: ActiveTimeline) -> str:
    if config.version > 6:
        return BEGINNING
    completed = (
        one.requested for one in data_timeline.instants if one.state is InstantState.COMPLETED
    )
    return max(completed, default="0" * 14) + BUILD_SUFFIX


def _new_table_properties(data_config: TableConfig) -> dict[str, str]:
    version = str(data_config.version)
    properties = {
        "hoodie.table.name": f"{data_config.name}_metadata",
        "hoodie.table.type": "MERGE_ON_READ",
        "hoodie.table.version": version,
        "hoodie.table.base.file.format": "HFILE",
        "hoodie.table.recordkey.fields": "key",
        "hoodie.table.timeline.timezone": "UTC" if data_config.utc_timeline else "LOCAL",
        "hoodie.populate.meta.fields": "false",
        "hoodie.datasource.write.drop.partition.columns": "false",
        "hoodie.compaction.payload.class": "org.apache.hudi.metadata.HoodieMetadataPayload",
    }
    if data_config.version == 6:
        properties |= {
            "hoodie.timeline.layout.version": "1",
            "hoodie.archivelog.folder": "archived",
            "hoodie.table.keygenerator.class": (
                "org.apache.hudi.metadata.HoodieTableMetadataKeyGenerator"
            ),
        }
    else:
        properties |= {
            "hoodie.table.initial.version": version,
            "hoodie.timeline.layout.version": "2",
            "hoodie.timeline.path": "timeline",
            "hoodie.timeline.history.path": "history",
            "hoodie.archivelog.folder": "history",
            "hoodie.table.keygenerator.type": "HOODIE_TABLE_METADATA",
            "hoodie.record.merge.mode": "CUSTOM",
            "hoodie.record.merge.strategy.id": "00000000-0000-0000-0000-000000000000",
        }
    return properties | {"hoodie.table.checksum": TableConfig(properties).checksum}
