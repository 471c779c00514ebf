"""Exporting a table's latest commits as the snapshots of an Iceberg table.

1. Find the folder for derived files, and then load the table's state.
2. Convert the file slices of each of the latest commits, and list their files in manifests.
3. Write the table metadata, which names the snapshots.
4. Check that the folder is still in use. If an erasure has struck it meanwhile, begin again.

A load with no new commit takes only the first step. Otherwise the last export's snapshots are
reused where their commits are the same. Any other snapshot is built beside a `similar` one, whose
slices and manifests it shares. Only for what is left is storage asked whether the file is there.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from itertools import islice

from hudi_flight_engine.errors import (
    ConflictError,
    CorruptError,
    HistoryExpiredError,
    SchemaMismatchError,
    UnsupportedError,
)
from hudi_flight_engine.iceberg.content_files import Content
from hudi_flight_engine.iceberg.derived_files import (
    DerivedFolder,
    FolderRegistry,
    digest,
    iceberg_uri,
)
from hudi_flight_engine.iceberg.manifests import Manifest, write_manifest_list, write_manifests
from hudi_flight_engine.iceberg.schema import (
    FIRST_PARTITION_FIELD_ID,
    PARTITIONED,
    UNPARTITIONED,
    IcebergSchema,
    Json,
    NameMapping,
    convert_schema,
    map_names,
)
from hudi_flight_engine.iceberg.slices import SliceContent, SliceConverter
from hudi_flight_engine.read.decoder import MissingFileError
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.schema.avro import compact_json
from hudi_flight_engine.storage.base import AccessDeniedError, TableStorage
from hudi_flight_engine.storage.cached import without_disk_cache
from hudi_flight_engine.storage.locations import Location, open_storage
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice
from hudi_flight_engine.timeline.instants import CLEAN, END_OF_TIME, Instant
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot, recorded_moment
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import epoch_ms, wall_time

MAX_SNAPSHOTS = 10
"""As many commits as Hudi's cleaner leaves in place by default. All servers must agree on it."""

_ATTEMPTS = 5
_NOWHERE = "this-catalog-is-read-only://read-only!"
"""Engines write their files before they commit. Sent here, they fail with nothing left behind.

ClickHouse ignores the scheme and uploads to the bucket, so that must be a name that none can have.
"""
_LOGGED_KEYS = ("snapshot-id", "timestamp-ms")
_UNREADABLE = (CorruptError, HistoryExpiredError, SchemaMismatchError, UnsupportedError)


@dataclass(frozen=True)
class IcebergMetadata:
    """The table metadata with which Iceberg's readers begin."""

    location: str
    """The URI of its file."""
    text: str
    """Its JSON."""
    tag: str
    """A hash of the text."""


class IcebergExporter:
    """Exports one table, and cleans up its derived files. Threads share it."""

    def __init__(
        self, storage: TableStorage, runtime: Runtime, current: Callable[[], TableState]
    ) -> None:
        self._runtime = runtime
        self._current = current
        self._storage = without_disk_cache(storage)
        self._in_table = FolderRegistry(self._storage, runtime)
        self._registry = self._in_table
        """The operator's folder takes its place once the table has refused a write."""
        self._last: _Export | None = None
        init_per_process(self._init_lock)

    def _init_lock(self) -> None:
        self._lock = threading.Lock()

    def export(
        self, fallback: Location | None, options: Mapping[str, str] | None, static: bool
    ) -> IcebergMetadata:
        try:
            return self._export(self._registry, static)
        except AccessDeniedError:
            if fallback is None or self._registry is not self._in_table:
                raise
        registry = self._open_fallback(fallback, options)
        metadata = self._export(registry, static)
        self._registry = registry
        return metadata

    def clean(self, fallback: Location | None, options: Mapping[str, str] | None) -> None:
        with suppress(AccessDeniedError):  # then they are another server's
            self._clean(self._in_table)
        if fallback is not None:
            self._clean(self._open_fallback(fallback, options))

    def delete_after_erasure(self) -> None:
        """Delete the derived files at once, since any of them may hold erased rows."""
        for registry in {self._in_table, self._registry}:
            registry.delete_after_erasure()

    def _open_fallback(self, folder: Location, options: Mapping[str, str] | None) -> FolderRegistry:
        storage = open_storage(folder, options, single_writer=self._runtime.single_writer)
        return FolderRegistry(self._storage, self._runtime, storage)

    def _export(self, registry: FolderRegistry, static: bool) -> IcebergMetadata:
        for _ in range(_ATTEMPTS):
            use = registry.find() or registry.add(_last_change(self._current()))
            # In this order, a folder that is newer than an erasure gets none of the erased rows.
            state = self._current()
            if (export := self._update(registry, use.name, state)) is None:
                continue
            is_recorded = registry.is_fresh(use) and not static
            if is_recorded or registry.renew(use.name, _last_change(state)):
                return export.metadata
        raise ConflictError("cleans or erasures kept overtaking the export to Iceberg; try again")

    def _update(self, registry: FolderRegistry, name: str, state: TableState) -> _Export | None:
        """Export a state, unless that is done. None if a clean or an erasure has overtaken it."""
        if (last := self._last) and last.folder_name == name and last.state is state:
            return last
        folder, memory, export = registry.open(name), self._runtime.memory, None
        try:
            with self._lock, memory.reserve_once(memory.working_bytes):
                last = self._last if self._last and self._last.folder_name == name else None
                if last is None or last.state is not state:  # or another thread was quicker
                    self._last = last = _Export(state, folder, self._runtime, last)
                export = last
        except MissingFileError as missing:
            error = Snapshot(self._current()).explain_missing(missing.path)
            if not isinstance(error, HistoryExpiredError):
                raise error from None
        except FileNotFoundError:  # the folder is being deleted
            pass
        finally:
            if (use := registry.find()) is None or use.name != name:
                folder.delete()  # what was written after the erasure had deleted it
                export = None
        return export

    def _clean(self, registry: FolderRegistry) -> None:
        registry.delete_idle(lambda: _last_change(self._current()))
        if (use := registry.find()) is None:
            return
        # Files are listed before the state is loaded, so none of them is for a later commit.
        folder, last = registry.open(use.name), self._last
        listed = set(folder.list_files())
        if last and not last.file_names() <= listed:
            self._last = None  # so that the missing ones are made again
        if export := self._update(registry, use.name, self._current()):
            folder.delete_unused(listed - export.file_names(), self._runtime.clock().timestamp())


@dataclass(frozen=True)
class _ExportedSnapshot:
    """The table as of one commit, with all that Iceberg's snapshot of it names."""

    id: int
    commit: Instant
    schema: IcebergSchema
    slices: Mapping[FileGroupId, SliceContent]
    manifests: Mapping[str, Manifest]
    manifest_list: str
    summary: Mapping[str, str]


class _Export:
    """One state of a table as an Iceberg table. Making it writes the files that are missing."""

    def __init__(
        self, state: TableState, folder: DerivedFolder, runtime: Runtime, last: _Export | None
    ) -> None:
        self.state = state
        self.folder_name = folder.name
        self._folder = folder
        self._runtime = runtime
        self._latest = Snapshot(state)
        self._schema = convert_schema(self._latest.schema, state.config.partition_by)
        self._mapping: NameMapping = map_names(self._latest.schema)
        self._snapshots: list[_ExportedSnapshot] = []
        """Newest first."""
        self._export_snapshots(last if last and self._continues(last) else None)

        text = compact_json(self._build_metadata())
        tag = digest(text)
        # Readers expect a version and a UUID in the name.
        self._metadata_name = f"00001-{uuid.UUID(tag)}.metadata.json"
        folder.ensure(self._metadata_name, text.encode)
        self.metadata = IcebergMetadata(folder.uri(self._metadata_name), text, tag)

    def file_names(self) -> set[str]:
        """List the derived files that a reader may need."""
        manifests = {name: one for s in self._snapshots for name, one in s.manifests.items()}
        uris = (file.uri for manifest in manifests.values() for file in manifest.files)
        derived = {uri.rpartition("/")[2] for uri in uris if uri.startswith(self._folder.uri(""))}
        lists = (snapshot.manifest_list for snapshot in self._snapshots)
        return {self._metadata_name, *lists, *manifests, *derived}

    def _continues(self, last: _Export) -> bool:
        """Whether the same Hudi files still give the same content files."""
        old, new = last.state, self.state
        is_same_table = old.incarnation is new.incarnation and old.config == new.config
        return is_same_table and last._mapping == self._mapping

    def _export_snapshots(self, last: _Export | None) -> None:
        """Export the latest commit, and go back for as long as the files are in place.

        There must be no gap, or a reader that asks for a time in it would get an older snapshot.
        """
        reusable = self._find_reusable(last) if last else {}
        similar = last._snapshots[0] if last and last._snapshots else None
        for commit in islice(self.state.history.newest_first(), MAX_SNAPSHOTS):
            exported = reusable.get(commit)
            if not self._snapshots:
                exported = exported or self._export_snapshot(self._latest, commit, similar)
            exported = exported or self._export_past(commit)
            if exported is None or not self._schema.can_follow(exported.schema):
                return
            self._snapshots.append(exported)

    def _find_reusable(self, last: _Export) -> dict[Instant, _ExportedSnapshot]:
        """Find the snapshots from before any commit that has come, or has been rolled back."""
        old, new = last.state.timeline, self.state.timeline
        if old.of_action(CLEAN)[-1:] != new.of_action(CLEAN)[-1:]:
            return {}
        changed = set(old.commits.values()) ^ set(new.commits.values())
        times = [one.effective for one in changed if not new.is_archived(one.requested)]
        if not self.state.history.has_completion_times:  # a commit takes effect at its start
            times += old.pending.keys() - new.pending.keys()
        first_change = min(times, default=END_OF_TIME)
        return {one.commit: one for one in last._snapshots if one.commit.effective < first_change}

    def _export_past(self, commit: Instant) -> _ExportedSnapshot | None:
        """Export an earlier commit. None if it can no longer be read from files in their places."""
        snapshot = Snapshot(self.state, InstantRange(completed=commit.effective))
        with suppress(*_UNREADABLE):
            if snapshot.is_in_place and not snapshot.locate_moved_files(self._superseded(snapshot)):
                return self._export_snapshot(snapshot, commit, self._snapshots[-1])
        return None

    def _superseded(self, past: Snapshot) -> list[FileSlice]:
        live = {one.files[0].path for one in self._latest.all_slices()}
        return [one for one in past.all_slices() if one.files[0].path not in live]

    def _export_snapshot(
        self, snapshot: Snapshot, commit: Instant, similar: _ExportedSnapshot | None
    ) -> _ExportedSnapshot:
        """Convert a snapshot's slices, except those that a `similar` one has, and list them."""
        schema = convert_schema(snapshot.schema, snapshot.config.partition_by)
        if similar and similar.schema.id != schema.id:
            similar = None
        reader = SnapshotReader(snapshot, self._runtime.memory, cache_columns=True)
        converter = SliceConverter(reader, schema, self._mapping, self._folder)
        known, slices = similar.slices if similar else {}, snapshot.all_slices()

        def convert(one: FileSlice) -> SliceContent:
            return converter.convert(one, known.get(one.group))

        contents = {
            one.group: content
            for one in slices
            if (content := known.get(one.group)) and content.signature == converter.sign(one)
        }
        changed = [one for one in slices if one.group not in contents]
        converted = self._runtime.map(convert, changed, snapshot.storage, lambda one: one.size)
        contents.update(zip((one.group for one in changed), converted, strict=True))
        contents = dict(sorted(contents.items()))

        manifests = write_manifests(
            self._folder, schema, contents, similar.manifests if similar else {}
        )
        # The same on every server, and another if a late commit changes the rows.
        id = int(digest(commit.requested, [one.signature for one in contents.values()]), 16) >> 65
        manifest_list = write_manifest_list(self._folder, id, manifests)
        summary = _summarize(commit, manifests.values())
        return _ExportedSnapshot(id, commit, schema, contents, manifests, manifest_list, summary)

    def _build_metadata(self) -> Json:
        schema, location = self._schema, iceberg_uri(self.state.storage)
        schemas = {one.id: one for one in (*(s.schema for s in self._snapshots[::-1]), schema)}
        specs = [UNPARTITIONED, PARTITIONED] if schema.partition_columns else [UNPARTITIONED]
        # No snapshot has a parent. With one, Spark's incremental read would give no rows, where
        # now it fails.
        snapshots: list[Json] = [
            {
                "snapshot-id": snapshot.id,
                "sequence-number": time,
                "timestamp-ms": time,
                "manifest-list": self._folder.uri(snapshot.manifest_list),
                "summary": snapshot.summary,
                "schema-id": snapshot.schema.id,
            }
            for snapshot, time in zip(self._snapshots, self._date_snapshots(), strict=True)
        ][::-1]
        last_time = snapshots[-1]["timestamp-ms"] if snapshots else 0
        comment = self._latest.schema.comment
        metadata = {
            "format-version": 2,
            "table-uuid": str(uuid.UUID(digest(location))),
            "location": location,
            "last-sequence-number": last_time,
            "last-updated-ms": last_time,
            "last-column-id": max(c.id or 0 for s in schemas.values() for c in s.columns.values()),
            "schemas": [one.json for one in schemas.values()],
            "current-schema-id": schema.id,
            "partition-specs": [{"spec-id": id, "fields": schema.spec_fields(id)} for id in specs],
            # Readers prune by each manifest's own spec. Daft would leave a filter on the default
            # spec's columns out of a count, and out of the rows of a file that has no partition.
            "default-spec-id": UNPARTITIONED,
            "last-partition-id": FIRST_PARTITION_FIELD_ID + len(schema.partition_columns) - 1,
            "sort-orders": [{"order-id": 0, "fields": []}],
            "default-sort-order-id": 0,
            "properties": {
                "schema.name-mapping.default": self._mapping.text,
                # Or Spark's `remove_orphan_files` would delete the base files that were copied.
                "gc.enabled": "false",
                "write.data.path": _NOWHERE,
                "write.metadata.path": _NOWHERE,
                **({"comment": comment} if comment else {}),
            },
            "snapshots": snapshots,
            "snapshot-log": [{key: one[key] for key in _LOGGED_KEYS} for one in snapshots],
            "metadata-log": [],
        }
        if snapshots:
            id = self._snapshots[0].id
            main = {"snapshot-id": id, "type": "branch"}
            metadata |= {"current-snapshot-id": id, "refs": {"main": main}}
        return metadata

    def _date_snapshots(self) -> Iterator[int]:
        """Yield when each commit took effect, but never a time in the future or out of order."""
        state, later = self.state, epoch_ms(self._runtime.clock()) + 1
        for commit in (snapshot.commit for snapshot in self._snapshots):
            dated = wall_time(commit.effective).replace(tzinfo=state.zone.likely).astimezone(UTC)
            later = min(epoch_ms(recorded_moment(state, commit) or dated), later - 1)
            yield later


def _summarize(commit: Instant, manifests: Iterable[Manifest]) -> dict[str, str]:
    """Some readers answer `count(*)` from these totals alone."""
    files = [file for manifest in manifests for file in manifest.files]
    data = [file for file in files if file.content is Content.DATA]
    deletes = [file for file in files if file.content is Content.DELETES]
    totals = {
        "total-data-files": len(data),
        "total-delete-files": len(deletes),
        "total-records": sum(file.num_rows for file in data),
        "total-position-deletes": sum(file.num_rows for file in deletes),
        "total-equality-deletes": 0,
        "total-files-size": sum(file.size for file in files),
    }
    named = {"operation": "overwrite", "hudi.instant": commit.requested}
    return named | {name: str(total) for name, total in totals.items()}


def _last_change(state: TableState) -> str:
    """Hash the last commit and the last clean, either of which changes what is exported."""
    timeline = state.timeline
    return digest(timeline.commits_newest_first[:1], timeline.of_action(CLEAN)[-1:])
