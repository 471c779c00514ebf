"""Copying instants into the archive. Of archivers that race, only one can add the next file."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from hudi_flight_engine.format.timeline_records import decode_record
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline import archive_files as files
from hudi_flight_engine.timeline.active import MissingInstantError, Timeline
from hudi_flight_engine.timeline.archive import Archive
from hudi_flight_engine.timeline.archive_files import Entry
from hudi_flight_engine.timeline.instants import Instant, State, parse_instant

_FILES_TO_MERGE = 10
_TOP_LEVEL = 2
"""Files are read whole, so they stop growing at about a hundred batches."""
_MANIFESTS_KEPT = 3
_LOG_TOKEN = "1-0-1"


class ArchiveMovedError(MissingInstantError):
    def __init__(self) -> None:
        super().__init__("another writer archived the timeline meanwhile")


def copy_to_archive(archive: Archive, timeline: Timeline, instants: Sequence[Instant]) -> None:
    """When it returns, they are all there. `archive` must be fresh, and is stale afterwards."""
    number, sizes = archive.catalog
    new = [_entry(archive, timeline, one) for one in _not_yet_archived(archive, instants)]
    if archive.catalog.number != number:
        raise ArchiveMovedError
    if archive.in_logs:
        contents = {one.instant: decode_record(one.content, one.instant.file_name) for one in new}
        if contents:
            _add_next(archive, f"{files.LOG}{number + 1}_{_LOG_TOKEN}", files.encode_log(contents))
        return
    if new:
        number += 1
        sizes = _merged(archive, sizes) | _write_history(archive, new, level=0)
        _add_next(archive, f"{files.MANIFEST}{number}", files.encode_manifest(sizes))
    _make_current(archive, number, sizes)


def unfinished_files(timeline: Timeline, instants: Sequence[Instant]) -> list[Instant]:
    """The requested and inflight files that these instants went through."""
    times = {instant.requested for instant in instants}
    parsed = filter(None, map(parse_instant, sorted(timeline.names)))
    return [one for one in parsed if one.requested in times and one.state is not State.COMPLETED]


def _not_yet_archived(archive: Archive, instants: Sequence[Instant]) -> list[Instant]:
    missing = set(instants)
    oldest = min(instant.effective for instant in instants)
    for archived in archive.newest_first():
        if archived.is_commit and archived.effective < oldest:
            break
        missing.discard(archived)
    return [instant for instant in instants if instant in missing]


def _entry(archive: Archive, timeline: Timeline, instant: Instant) -> Entry:
    storage, plan = archive.storage, b""
    try:
        for one in unfinished_files(timeline, [instant]):
            if one.state is State.REQUESTED:
                plan = storage.read(timeline.path(one))
        return Entry(instant, storage.read(timeline.path(instant)), plan)
    except FileNotFoundError:
        raise ArchiveMovedError from None


def _write_history(archive: Archive, entries: Sequence[Entry], level: int) -> dict[str, int]:
    name = files.history_name([entry.instant for entry in entries], level)
    data = files.encode_history(entries)
    try:
        archive.storage.create(join_path(archive.folder, name), data)
    except FileExistsError:
        # Another attempt's, which may be in use. It has the same ends, but perhaps fewer cleans.
        data = archive.read(name, bytes)
        there = {entry.instant for entry in archive.read(name, files.history_entries)}
        if rest := [entry for entry in entries if entry.instant not in there]:
            return {name: len(data)} | _write_history(archive, rest, level)
    return {name: len(data)}


def _merged(archive: Archive, sizes: dict[str, int]) -> dict[str, int]:
    """One level at a time, since only a file that some manifest has listed is ever deleted."""
    for level in reversed(range(_TOP_LEVEL)):
        names = [name for name in sizes if files.history_level(name) == level]
        if len(names) >= _FILES_TO_MERGE:
            found = (entry for name in names for entry in archive.read(name, files.history_entries))
            entries = list({entry.instant: entry for entry in found}.values())
            others = {name: size for name, size in sizes.items() if name not in names}
            return others | _write_history(archive, entries, level + 1)
    return sizes


def _add_next(archive: Archive, name: str, data: bytes) -> None:
    try:
        archive.storage.create(join_path(archive.folder, name), data)
    except FileExistsError:
        raise ArchiveMovedError from None


def _make_current(archive: Archive, number: int, sizes: Mapping[str, int]) -> None:
    """Point Spark to the manifest, and delete what only much older ones list."""
    storage, folder = archive.storage, archive.folder
    numbers = files.numbers_after(files.MANIFEST, storage.names(folder))
    if max(numbers.values(), default=0) != number:
        raise ArchiveMovedError  # ours came so late that its number was free again
    storage.replace(join_path(folder, files.VERSION_FILE), str(number).encode())

    listed: dict[str, set[str]] = {}
    for manifest in numbers:
        with suppress(MissingInstantError):
            listed[manifest] = set(archive.read(manifest, files.decode_manifest))
    old = sorted(name for name in listed if numbers[name] <= number - _MANIFESTS_KEPT)
    kept = set(sizes).union(*(names for name, names in listed.items() if name not in old))
    unused = {name for manifest in old for name in listed[manifest]} - kept
    storage.delete(join_path(folder, name) for name in sorted(unused))
    storage.delete(join_path(folder, name) for name in old)
