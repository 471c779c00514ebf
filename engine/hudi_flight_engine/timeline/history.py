"""A table's whole history, active and archived, and the writers' sequences that it records."""

from __future__ import annotations

import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice, takewhile

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.timeline_records import Record
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.archive import Archive
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, commit_from_record
from hudi_flight_engine.timeline.instants import (
    CLEAN,
    END_OF_TIME,
    ActiveTimeline,
    Instant,
    InstantState,
    MissingInstantError,
    read_instant,
)

WRITERS = "hudi.flight.writers"
"""The key in a commit's extra metadata that holds the sequences."""
_SEQUENCES_IN_USE = ".hoodie/.flight/has_writers"
"""An empty file, made with the first sequence. Without it the archive need not be searched."""

Sequences = Mapping[str, int]
"""The last sequence number that each writer id has committed."""


class TableHistory:
    """The active timeline and the archive as one, with the contents of their instants."""

    def __init__(
        self,
        storage: Storage,
        config: TableConfig,
        timeline: ActiveTimeline,
        earlier: TableHistory | None,
    ) -> None:
        """What an `earlier` history of the same table has read is not read again."""
        self.timeline = timeline
        self.has_completion_times = config.version > 6
        self._storage = storage
        self._config = config
        self.archive: Archive = Archive(storage, config, earlier.archive if earlier else None)
        self._commits: dict[Instant, CommitMetadata] = {}
        if earlier and earlier.timeline.names <= timeline.names:
            self._commits = earlier._commits
            if earlier.timeline.start == timeline.start:
                self.archive = earlier.archive
        elif earlier:
            known = earlier._commits
            self._commits = {one: known[one] for one in timeline.commits.values() if one in known}

    def commit(self, instant: Instant) -> CommitMetadata:
        """Read the metadata of a commit. Those of active commits are cached."""
        if known := self._commits.get(instant):
            return known
        record, path = self.record(instant), self.timeline.path(instant)
        is_active = instant.file_name in self.timeline.names
        if not record and is_active:
            raise CorruptError(f"{path} is empty")
        commit = commit_from_record(record, path)
        if is_active:  # a cache of the archive would grow without bound
            self._commits[instant] = commit
        return commit

    def remember(self, contents: Mapping[Instant, CommitMetadata]) -> None:
        """Cache the metadata of commits that we have just made."""
        self._commits.update(contents)

    def record(self, instant: Instant) -> Record:
        """Read and decode a completed instant's file, also if it was archived just now."""
        if instant.file_name not in self.timeline.names:
            return self.archive.record(instant) or {}
        try:
            return read_instant(self._storage, self.timeline, instant)
        except MissingInstantError:
            if archived := Archive(self._storage, self._config, self.archive).record(instant):
                return archived
            raise

    def request(self, instant: Instant) -> Record:
        """Read and decode an instant's requested file, which holds the plan of a service."""
        return read_instant(self._storage, self.timeline, instant.in_state(InstantState.REQUESTED))

    def find_commit(self, time: str) -> Instant | None:
        """Find the commit, active or archived, that was requested at this time."""
        if not self.timeline.is_archived(time):
            return self.timeline.commits.get(time)
        found = self.archive.find(time)
        return found if found and found.is_commit else None

    def completion(self, time: str) -> str:
        """When the commit of this time took effect; the time itself if the archive has lost it."""
        commit = self.find_commit(time) if self.has_completion_times else None
        return commit.effective if commit else time

    def archived_commits(self, until: str = END_OF_TIME) -> Iterator[Instant]:
        """Iterate over the archived commits that were requested by `until`, newest first."""
        found = self.archive.newest_first(until)
        return (one for one in found if one.is_commit and self.timeline.is_archived(one.requested))

    def newest_first(self, until: str = END_OF_TIME) -> Iterator[Instant]:
        """Iterate over the commits that were requested by `until`, latest completion first.

        The archive is read only as far as the caller gets.
        """
        start = self.timeline.start
        commits = self.timeline.commits_newest_first
        yield from (one for one in commits if start <= one.requested <= until)
        left_behind = [one for one in commits if one.requested < start and one.requested <= until]
        yield from heapq.merge(
            left_behind, self.archived_commits(until), key=_effective_time, reverse=True
        )

    @cached_property
    def earliest_retained(self) -> str:
        """The oldest commit whose files the cleaner promised to keep in place, if it has run."""
        return next(filter(None, map(self.earliest_retained_by, self._cleans())), "")

    @cached_property
    def was_cleaned(self) -> bool:
        return any(self._cleans())

    def cleans_since(self, time: str) -> list[Instant]:
        """List the cleans, pending ones too, that were requested after a time."""
        if all(one.requested <= time for one in islice(self._cleans(), 1)):
            return []
        archived = takewhile(
            lambda one: not one.is_commit or one.effective > time, self.archive.newest_first()
        )
        instants = chain(self.timeline.instants, archived if time < self.timeline.start else ())
        return [one for one in instants if one.action == CLEAN and one.requested > time]

    def files_deleted_by(self, clean: Instant) -> Iterator[str]:
        """Yield the name of each file that a clean deleted, or plans to."""
        if clean.state is InstantState.COMPLETED:
            partitions = (self.record(clean).get("partitionMetadata") or {}).values()
            paths = [path for one in partitions for path in one["deletePathPatterns"]]
        else:
            planned = self.request(clean).get("filePathsToBeDeletedPerPartition") or {}
            paths = [file["filePath"] for files in planned.values() for file in files]
        return (path.rpartition("/")[2] for path in paths)

    def _cleans(self) -> Iterable[Instant]:
        """The cleans, newest first. The archive is asked only if none is active."""
        if active := self.timeline.of_action(CLEAN):
            return reversed(active)
        return (one for one in self.archive.newest_first() if one.action == CLEAN)

    def earliest_retained_by(self, clean: Instant) -> str:
        if clean.state is InstantState.COMPLETED:
            return self.record(clean).get("earliestCommitToRetain") or ""
        return (self.request(clean).get("earliestInstantToRetain") or {}).get("timestamp") or ""


class SequenceFinder:
    """Finds each writer's last committed sequence.

    Every commit of ours holds all of them, so the newest such commit has the answer. Other engines'
    commits hold none, and may have pushed ours into the archive.

    One finder serves all the states of a table. Threads share it; at worst two do the same search.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._archived: dict[Instant, Sequences] = {}
        """The sequences as of the archived commit at which the last search began."""

    def find(
        self, history: TableHistory, includes: Callable[[Instant], bool] = lambda _: True
    ) -> Sequences:
        """Find them as of some commits. A finder must always be given the same test."""
        searched, first_archived = self._archived, None
        found: Sequences = {}
        for instant in filter(includes, history.newest_first()):
            if instant in searched:
                found = searched[instant]
                break
            if not first_archived and instant.requested not in history.timeline.commits:
                if self._storage.modified(_SEQUENCES_IN_USE) is None:
                    break
                first_archived = instant
            if text := history.commit(instant).extra.get(WRITERS):
                found = _decode_sequences(text, instant)
                break
        if first_archived:
            self._archived = {first_archived: found}
        return found


def sequence_metadata(sequences: Sequences) -> dict[str, str]:
    """Build the entry for a commit's extra metadata that holds all sequences."""
    return {WRITERS: json.dumps(sequences, separators=(",", ":"))}


def mark_sequences_in_use(storage: Storage) -> None:
    """Record, with the commit that has the first sequence, that the table has sequences."""
    storage.create(_SEQUENCES_IN_USE, b"")


def would_hide_sequences(history: TableHistory, completion: Instant) -> bool:
    """Whether a commit would be ordered before another of ours, whose sequences would then count.

    Version 6 orders commits by their start, so the last to complete may not be the newest. A commit
    that moves a sequence must then begin again.
    """
    return any(
        other.effective > completion.effective and WRITERS in history.commit(other).extra
        for other in history.timeline.commits.values()
    )


def _effective_time(instant: Instant) -> str:
    return instant.effective


def _decode_sequences(text: str, instant: Instant) -> Sequences:
    with suppress(ValueError):
        found = json.loads(text)
        if isinstance(found, dict) and all(type(value) is int for value in found.values()):
            return found
    raise CorruptError(f"the writer sequences in {instant.file_name} are damaged")
