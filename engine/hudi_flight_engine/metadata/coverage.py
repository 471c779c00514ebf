"""Whether an index is up to date for a given state of the data table.

The record index and the partition statistics change with every write, so a reader must check that
they cover its snapshot. An index's base files stand for the commits up to some point, and its logs
for the later ones. Logs that are newer than the snapshot do no harm, since readers take every
version of a record into account. Base files that are newer do, since they hold only the last
version.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.metadata.reader import IndexReader
from hudi_flight_engine.metadata.view import MetadataView, lags_behind, metadata_path
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, commit_from_record
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.instants import DELTA_COMMIT, ActiveTimeline, Instant, read_instant


@dataclass(frozen=True)
class LoggedCommit:
    """A commit of the data table that the index's base files do not hold."""

    instant: str
    commit: CommitMetadata
    records: int
    """How many records it put into the index."""


@dataclass(frozen=True)
class IndexCoverage:
    """Which commits an index holds in its base files, and which in its logs."""

    base_commit: CommitMetadata | None
    """The metadata table's commit that wrote the base files, if there are any."""
    is_compacted: bool
    """Whether that is a compaction, and not the index's build."""
    logged: list[LoggedCommit]


def find_coverage(
    index: IndexReader,
    history: TableHistory,
    now: ActiveTimeline,
    read: Callable[[Instant], CommitMetadata] | None = None,
) -> IndexCoverage | None:
    """Return the coverage, or None if the index lags behind `history` or its base files are ahead.

    `now` is the data table's timeline, listed after the metadata table's. `read` replaces
    `read_metadata_commit`, so that the caller can cache it.
    """
    view, known = index.view, history.timeline
    if lags_behind(view, known) or not all(map(now.is_committed, known.commits)):
        return None
    base_instant = _find_base_instant(index)
    is_logged = partial(_is_logged, view, base_instant)
    unknown = [commit for time, commit in now.commits.items() if not known.is_committed(time)]
    if not all(map(is_logged, unknown)) or not now.commits.keys() & known.commits.keys():
        return None

    deltas = [one for time, one in view.timeline.commits.items() if index.counts(time)]
    wanted = [one for one in deltas if one == base_instant or is_logged(one)]
    contents = concurrent_map(
        view.folder, read or (lambda one: read_metadata_commit(index, one)), wanted
    )
    mirrors = {one.requested: commit for one, commit in zip(wanted, contents, strict=True)}
    for time, commit in mirrors.items():
        _check_files_present(index, time, commit)
    if base_instant and base_instant.requested not in mirrors:
        return None

    record_counts = {time: _count_records(index, commit) for time, commit in mirrors.items()}
    return IndexCoverage(
        mirrors[base_instant.requested] if base_instant else None,
        base_instant is not None and base_instant.action != DELTA_COMMIT,
        list(_logged_commits(history, record_counts, is_logged, base_instant)),
    )


def read_metadata_commit(index: IndexReader, instant: Instant) -> CommitMetadata:
    """Read a commit from the metadata table's own timeline."""
    timeline = index.view.timeline
    record = read_instant(index.view.folder, timeline, instant)
    if not record:
        raise CorruptError(f"{metadata_path(timeline.path(instant))} is empty")
    return commit_from_record(record, metadata_path(timeline.path(instant)))


def _find_base_instant(index: IndexReader) -> Instant | None:
    """Find the instant that the base files date from: their build, or the newest compaction."""
    commits = index.view.timeline.commits
    newest = max(group.base_instant for group in index.groups)
    built = commits.get(newest)
    compactions = [one for one in commits.values() if one.action != DELTA_COMMIT]
    later = [one for one in compactions if not built or one.effective >= built.effective]
    if newest and not (built or later):
        raise CorruptError(f"no commit accounts for the files of {metadata_path(index.name)}")
    return later[-1] if later else built


def _is_logged(view: MetadataView, base_instant: Instant | None, commit: Instant) -> bool:
    """Whether a commit belongs in the index's logs, rather than in its base files."""
    if base_instant is None:
        return True
    mirror = view.timeline.commits.get(commit.requested)
    if base_instant.action == DELTA_COMMIT:
        return (mirror or commit).effective > base_instant.effective
    if mirror is None:  # archived from the metadata table, or yet to come
        return commit.effective > base_instant.requested
    return mirror != base_instant and view.slice_time(mirror.requested) >= base_instant.requested


def _logged_commits(
    history: TableHistory,
    record_counts: dict[str, int],
    is_logged: Callable[[Instant], bool],
    base_instant: Instant | None,
) -> Iterator[LoggedCommit]:
    timeline = history.timeline
    archived = [
        history.find_commit(time)
        for time, records in record_counts.items()
        if records
        and timeline.is_archived(time)
        and not (base_instant and time == base_instant.requested)
    ]
    for instant in (*filter(None, archived), *filter(is_logged, timeline.commits.values())):
        yield LoggedCommit(
            instant.requested, history.commit(instant), record_counts.get(instant.requested, 0)
        )


def _count_records(index: IndexReader, commit: CommitMetadata) -> int:
    return sum(stat.num_writes for stat in commit.stats if stat.partition == index.name)


def _check_files_present(index: IndexReader, time: str, commit: CommitMetadata) -> None:
    """Check that the index has every file that a commit wrote. A lost one would hide keys."""
    sizes = {file.path: file.size for group in index.groups for file in group.files}
    for stat in commit.stats:
        if stat.partition == index.name and sizes.get(stat.path, -1) < stat.size:
            raise CorruptError(
                f"{metadata_path(stat.path)}, which {time} wrote, is missing or cut short"
            )
