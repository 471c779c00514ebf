"""Copying one snapshot of a table into a new table.

The copy begins a history of its own, with one commit that inserts every row. Each file slice is
merged into one base file, in the same partition and file group, so keys and buckets stay as they
are. Rows keep their sequence numbers, and get that commit's time.

Files are not copied byte for byte, because their rows carry the times of commits that the copy does
not have. Spark's incremental reads would leave those rows out. Decoding also checks each file, so a
damaged table is never taken for a good backup.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC
from itertools import chain, dropwhile, takewhile

import pyarrow as pa

from hudi_flight_engine.commit.clock_check import check_clock_for_new_table
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.metadata_maintenance import ensure_metadata_table
from hudi_flight_engine.config.property_rules import multi_writer_properties, with_attributes_copy
from hudi_flight_engine.config.table_config import (
    ADOPTED,
    CREATED_HERE,
    TableConfig,
    bloom_settings,
)
from hudi_flight_engine.errors import (
    HistoryExpiredError,
    InvalidRequestError,
    UnsupportedError,
)
from hudi_flight_engine.format.bloom import BloomBuilder
from hudi_flight_engine.format.file_names import PARTITION_MARKER, BaseName
from hudi_flight_engine.format.parquet_writer import ParquetOptions, write_parquet
from hudi_flight_engine.keygen.generator import KeyGenerator
from hudi_flight_engine.keygen.partition_paths import is_old_default_partition
from hudi_flight_engine.metadata.indexes import MaintainedIndexes
from hudi_flight_engine.metadata.partitions import (
    DEFINITIONS_PATH,
    PARTITION_STATS,
    declared_indexes,
)
from hudi_flight_engine.read.decoder import MissingFileError
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.schema.attributes_copy import copy_attributes
from hudi_flight_engine.schema.coercion import to_storage_types
from hudi_flight_engine.schema.columns import COMMIT_TIME, RECORD_KEY
from hudi_flight_engine.schema.internal_schema import InternalSchemaHistory
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.services.clone.claim import FolderClaim
from hudi_flight_engine.services.index import update_indexes
from hudi_flight_engine.storage.base import Storage, TableStorage, join_path
from hudi_flight_engine.timeline.commit_metadata import (
    USER,
    CommitMetadata,
    RowCounts,
    WriteStat,
    build_extra_metadata,
    encode_commit,
)
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.history import (
    WRITERS,
    Sequences,
    mark_sequences_in_use,
    sequence_metadata,
)
from hudi_flight_engine.timeline.instants import (
    COMMIT,
    DELTA_COMMIT,
    Instant,
    InstantState,
    completed_instant,
    write_instant,
)
from hudi_flight_engine.timeline.snapshot import (
    CREATE_SCHEMA,
    Snapshot,
    TimeTravel,
    save_schema_history,
)
from hudi_flight_engine.timeline.table_properties import store_config
from hudi_flight_engine.timeline.times import TimeLike, TimelineZone, next_time
from hudi_flight_engine.write.committer import partition_marker
from hudi_flight_engine.write.handles import location_columns
from hudi_flight_engine.write.partitioner import BUCKET_INDEX_FOLDER
from hudi_flight_engine.write.plan import WriteTarget
from hudi_flight_engine.write.request import Author

_MAX_ATTEMPTS = 3
_LEFT_BEHIND = (
    # The indexes, until they are built again
    "hoodie.table.metadata.partitions",
    DEFINITIONS_PATH,
    # The request that made the source
    "hoodie.flight.creating.",
    # With these, Spark's next write would point the source's entry in a metastore at the copy.
    "hoodie.datasource.hive_sync.",
    "hoodie.datasource.meta.sync.",
    "hoodie.meta.sync.",
)
"""The prefixes of the properties that a copy does not get."""
_LOCKING = ("hoodie.write.concurrency.", "hoodie.write.lock.")
_BASE_FORMAT = "hoodie.table.base.file.format"


@dataclass(frozen=True)
class CloneResult:
    """What a clone copied."""

    as_of: str | None
    """The source's last commit that the copy holds; as `as_of` there, it gives the same rows."""
    num_rows: int
    num_files: int
    """The data files of the copy."""
    num_bytes: int
    warnings: tuple[str, ...] = ()
    """One for each index of the source that the copy lacks."""


def clone(
    source: TableContext, target: TableStorage, name: str, as_of: TimeLike | None, author: Author
) -> CloneResult:
    """Copy a table to a vacant folder, where it is called `name`. The source is only read."""
    _check_outside(source.storage, target)
    attempts_left = _MAX_ATTEMPTS
    while True:
        snapshot = _choose_snapshot(source, as_of)
        try:
            return _clone_snapshot(source, snapshot, target, name, author)
        except MissingFileError as missing:
            error = Snapshot(source.current()).explain_missing(missing.path)
        # The cleaner has overtaken the copy. If no time was given, a later snapshot does as well.
        attempts_left -= 1
        if not (attempts_left and as_of is None and isinstance(error, HistoryExpiredError)):
            raise error


def _clone_snapshot(
    source: TableContext, snapshot: Snapshot, target: TableStorage, name: str, author: Author
) -> CloneResult:
    slices = snapshot.all_slices()
    snapshot.check_retained(slices)
    if any(is_old_default_partition(snapshot.config, one.partition) for one in slices):
        raise UnsupportedError(
            'an old table with a partition "default" cannot be cloned, since later versions keep '
            "nulls in another folder; copy its rows with CREATE TABLE AS"
        )
    claim = FolderClaim(target, source.runtime)
    with claim.held():
        check_clock_for_new_table(target, source.runtime.clock)
        copy = _TableCopy(source, snapshot, claim, name, author)
        stats = copy.write_base_files(slices)
        copy.commit(stats)
        warnings = _build_indexes(snapshot, TableContext(claim.draft, source.runtime))
        author.check_cancelled()
        claim.publish()
    rows, size = sum(stat.num_writes for stat in stats), sum(stat.size for stat in stats)
    return CloneResult(_name_time(snapshot), rows, len(stats), size, warnings)


def _check_outside(source: Storage, target: Storage) -> None:
    if _place(target).startswith(f"{_place(source)}/"):
        raise InvalidRequestError("the copy cannot lie inside the table that it is made from")


def _place(storage: Storage) -> str:
    """A folder's URI in one spelling: without links, or without the scheme and the account."""
    if storage.uri.startswith("file:"):
        return os.path.realpath(storage.uri.removeprefix("file:"))
    return re.sub(r"^\w+://([^/@]*)[^/]*", r"\1", storage.uri)


def _choose_snapshot(source: TableContext, as_of: TimeLike | None) -> Snapshot:
    state = source.current()
    if state.storage.names(BUCKET_INDEX_FOLDER):
        raise UnsupportedError(
            "a table with consistent hashing or per-partition bucket counts cannot be cloned; copy "
            "its rows with CREATE TABLE AS"
        )
    if as_of is None:
        return Snapshot(state)
    snapshot = Snapshot(state, TimeTravel(state, source.runtime.clock()).instant_range(as_of))
    if snapshot.last_commit is None:
        snapshot.check_retained(snapshot.all_slices())
        raise InvalidRequestError(
            f'cannot clone as of "{as_of}", which is before the table\'s first commit'
        )
    return snapshot


def _name_time(snapshot: Snapshot) -> str | None:
    """Return the time of a commit that, as `as_of`, chooses the same commits as the snapshot."""
    last = snapshot.last_commit
    if last is None:
        return None
    if snapshot.instant_range.completed <= snapshot.instant_range.requested:
        return last.effective
    commits = snapshot.state.history.newest_first(snapshot.instant_range.until)
    since = takewhile(lambda commit: commit.effective >= last.requested, commits)
    return max(one.requested for one in since if snapshot.instant_range.includes(one))


class _TableCopy:
    """Writes the data files, the properties and the one commit of a copy into its draft."""

    def __init__(
        self,
        source: TableContext,
        snapshot: Snapshot,
        claim: FolderClaim,
        name: str,
        author: Author,
    ) -> None:
        self._runtime = source.runtime
        self._author = author
        self._claim = claim
        self._draft = claim.draft
        self._snapshot = snapshot
        self._reader = SnapshotReader(snapshot, source.runtime.memory)
        self._config = _build_config(snapshot, name, claim.draft)
        zone = self._config.timeline_zone or UTC
        self._clock = TimelineZone(zone, [zone]).safe_clock(source.runtime.clock)
        self._time = next_time("", self._clock)
        self._schema = _without_past_versions(snapshot.schema, self._time)
        self._keys = _find_key_generator(source, snapshot)
        self._keys_follow_columns = self._keys is not None
        """Whether each record key so far is the one that a write of ours would give its row."""

    def write_base_files(self, slices: list[FileSlice]) -> list[WriteStat]:
        runtime, source = self._runtime, self._snapshot.storage
        slower = self._draft if source.is_local else source
        with runtime.memory.reserve_once(runtime.memory.working_bytes):
            return list(runtime.map(self._write_base_file, slices, slower, lambda one: one.size))

    def commit(self, stats: list[WriteStat]) -> None:
        """Write all that makes the base files a table."""
        draft, config, time = self._draft, self._config, self._time
        store_config(draft, config.properties)
        for partition in sorted({stat.partition for stat in stats}):
            draft.create(join_path(partition, PARTITION_MARKER), partition_marker(partition, time))

        action = DELTA_COMMIT if config.merge_on_read else COMMIT
        requested = Instant(time, action, InstantState.REQUESTED)
        completed = completed_instant(requested, next_time(time, self._clock), config)
        schema = self._schema
        if schema.history_json:
            save_schema_history(draft, completed, schema.history_json)
        if sequences := _find_sequences(self._snapshot):
            mark_sequences_in_use(draft)
        extra = self._describe_commit(stats)
        extra |= schema.commit_metadata() | sequence_metadata(sequences)
        metadata = CommitMetadata("BULK_INSERT", stats, extra)
        write_instant(draft, config, requested)
        write_instant(draft, config, requested.in_state(InstantState.INFLIGHT))
        write_instant(draft, config, completed, encode_commit(metadata, config.version))

    def _write_base_file(self, one: FileSlice) -> WriteStat:
        self._claim.check_lease()
        config, file_schema = self._config, self._schema.file_schema
        name = str(BaseName(one.file_id, self._time))
        constants, bloom = {}, None
        if config.has_meta_fields:
            constants = location_columns(one.partition, name) | {COMMIT_TIME: self._time}
            bloom = bloom_settings(config)
        options = ParquetOptions(file_schema, config.codec, constants, self._draft.is_local)
        rows = self._read_rows(one, [name for name in file_schema.names if name not in constants])
        with self._draft.output(join_path(one.partition, name)) as file:
            count = write_parquet(file, options, rows, bloom and BloomBuilder(*bloom))
            size = file.tell()
        return WriteStat(*one.group, name, size, num_writes=count, num_inserts=count)

    def _read_rows(self, one: FileSlice, columns: list[str]) -> Iterator[pa.Table]:
        for rows in chain.from_iterable(open_slice(self._reader, one, columns)):
            self._author.check_cancelled()
            if self._keys and self._config.key and self._keys_follow_columns:
                expected = self._keys.record_keys(rows, strict=False)
                if not expected.equals(rows[RECORD_KEY]):
                    self._keys_follow_columns = False
            yield to_storage_types(rows, self._snapshot.schema)

    def _describe_commit(self, stats: list[WriteStat]) -> dict[str, str]:
        counts = RowCounts(inserts=sum(stat.num_inserts for stat in stats))
        message = f"clone of {self._snapshot.config.name}"
        if time := _name_time(self._snapshot):
            message += f" as of {time}"
        extra = build_extra_metadata(counts, message, {}, is_first=True)
        if not self._keys_follow_columns:
            # Counts mark a commit as ours, whose rows a record index may find by their columns.
            extra = {key: value for key, value in extra.items() if value != str(counts)}
        return extra | ({USER: self._author.name} if self._author.name else {})


def _find_key_generator(source: TableContext, snapshot: Snapshot) -> KeyGenerator | None:
    """The generator that a write of ours would use. None if such a write would be refused."""
    try:
        return WriteTarget(source, snapshot).keys if snapshot.config.has_meta_fields else None
    except UnsupportedError:
        return None


def _build_config(snapshot: Snapshot, name: str, target: Storage) -> TableConfig:
    """Return the source's properties, changed only where they are about its folder or its past."""
    source = snapshot.config
    kept = {
        key: value for key, value in source.properties.items() if not key.startswith(_LEFT_BEHIND)
    }
    if not target.is_local:  # where Spark refuses the lock that it takes on a disk
        defaults = multi_writer_properties({}).items()
        kept = dict(kept.items() - {item for item in defaults if item[0].startswith(_LOCKING)})
    elif not snapshot.storage.is_local:
        kept = multi_writer_properties(kept) | kept
    # Keys that another engine wrote need not have our usual format, so the copy is not "created".
    inherited = {CREATED_HERE: "false", ADOPTED: "true"} if not source.flag(CREATED_HERE) else {}
    properties = {
        **inherited,
        **kept,
        "hoodie.table.name": name,
        CREATE_SCHEMA: snapshot.schema.avro,
    }
    properties = with_attributes_copy(properties, copy_attributes(snapshot.schema))
    if not source.timeline_zone:  # the source's zone could only be guessed, from its own files
        properties["hoodie.table.timeline.timezone"] = "UTC"
    if source.is_old:  # which we cannot write, and whose properties mean the same in version 6
        properties["hoodie.table.version"] = "6"
    if source.text(_BASE_FORMAT):
        properties[_BASE_FORMAT] = "PARQUET"
    properties["hoodie.table.checksum"] = TableConfig(properties).checksum
    return TableConfig(dict(sorted(properties.items())))


def _without_past_versions(schema: TableSchema, time: str) -> TableSchema:
    """Keep the columns' ids, in one version of this time. Every file of the copy has that one."""
    if schema.history is None:
        return schema
    version = schema.history.stamped(int(time)).current
    return replace(schema, history=InternalSchemaHistory((version,), version))


def _find_sequences(snapshot: Snapshot) -> Sequences:
    """Find the sequence that each writer has reached in the commits of the snapshot.

    A commit records every writer's, even from commits that began after it and that the snapshot
    lacks. So where commits overlap, each counts only for the sequences that it moved.
    """
    state, last = snapshot.state, snapshot.last_commit
    if last is None or snapshot.is_latest or not state.sequences:
        return state.sequences
    recorded: list[tuple[bool, Sequences]] = []
    commits = state.history.newest_first(last.effective)
    for commit in dropwhile(lambda one: one != last, commits):
        if text := state.history.commit(commit).extra.get(WRITERS):
            recorded.append((snapshot.instant_range.includes(commit), json.loads(text)))
            if commit.effective <= snapshot.instant_range.until:
                break
    found: dict[str, int] = {}
    before: Sequences = {}
    for is_included, sequences in reversed(recorded):
        if is_included:
            found |= sequences.items() - before.items()
        before = sequences
    return dict(sorted(found.items()))


def _build_indexes(snapshot: Snapshot, copy: TableContext) -> tuple[str, ...]:
    """Give the copy the source's metadata table and indexes. Returns why any are missing."""
    config = snapshot.config
    if not config.metadata_partitions:
        return ()
    with copy.lock.held():
        state = copy.current()
        with copy.buffering():
            ensure_metadata_table(copy, state)
            copy.commit_buffered(state)

    buildable = MaintainedIndexes.load(snapshot.state.storage, config, snapshot.latest_schema).names
    warnings = []
    for index in declared_indexes(config):
        if index not in buildable:
            warnings.append(f'the copy lacks the index "{index}", which only Spark can build')
        elif index != PARTITION_STATS:  # which is built with the statistics of files
            try:
                update_indexes(copy, [index], [])
            except (InvalidRequestError, UnsupportedError) as error:
                warnings.append(f'the copy lacks the index "{index}": {error}')
    return tuple(warnings)
