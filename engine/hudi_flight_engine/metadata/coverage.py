"""Whether an index that changes with the table speaks for a given state of it.

Its base files stand for the commits up to some point, and its logs for the later ones. Logs that
are newer than the state do no harm, since readers heed every version of a record.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.metadata.reader import IndexReader
from hudi_flight_engine.metadata.view import lags_behind, metadata_path
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, commit_from_record
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.instants import DELTA_COMMIT, ActiveTimeline, Instant, read_instant


@dataclass(frozen=True)
class LoggedCommit:
    """A commit of the data table that the base files do not hold."""

    instant: str
    commit: CommitMetadata
    records: int
    """How many it put into the index."""


@dataclass(frozen=True)
class IndexCoverage:
    basis: CommitMetadata | None
    """The metadata table's commit that the base files follow from, if there are any."""
    is_compacted: bool
    """Whether that is a compaction, and not the index's build."""
    logged: list[LoggedCommit]


def find_coverage(
    index: IndexReader,
    history: TableHistory,
    now: ActiveTimeline,
    read: Callable[[Instant], CommitMetadata] | None = None,
) -> IndexCoverage | None:
    """None if it lags behind `history`, or its base files are ahead of it.

    `now` is the data table's timeline, listed after the metadata table's.
    """
    view, known = index.view, history.timeline
    if lags_behind(view, known) or not all(map(now.is_committed, known.commits)):
        return None
    floor = _floor(index)
    is_logged = _logged_test(index, floor)
    unknown = [commit for time, commit in now.commits.items() if not known.is_committed(time)]
    if not all(map(is_logged, unknown)) or not now.commits.keys() & known.commits.keys():
        return None

    deltas = [one for time, one in view.timeline.commits.items() if index.counts(time)]
    wanted = [one for one in deltas if one == floor or is_logged(one)]
    contents = concurrent_map(
        view.folder, read or (lambda one: read_metadata_commit(index, one)), wanted
    )
    own = {one.requested: commit for one, commit in zip(wanted, contents, strict=True)}
    for time, commit in own.items():
        _check_present(index, time, commit)
    if floor and floor.requested not in own:
        return None

    written = {time: _records(index, commit) for time, commit in own.items()}
    return IndexCoverage(
        own[floor.requested] if floor else None,
        floor is not None and floor.action != DELTA_COMMIT,
        list(_logged(history, written, is_logged, floor)),
    )


def read_metadata_commit(index: IndexReader, instant: Instant) -> CommitMetadata:
    """One of the metadata table's own."""
    timeline = index.view.timeline
    record = read_instant(index.view.folder, timeline, instant)
    if not record:
        raise CorruptError(f"{metadata_path(timeline.path(instant))} is empty")
    return commit_from_record(record, metadata_path(timeline.path(instant)))


def _floor(index: IndexReader) -> Instant | None:
    """The commit that the base files follow from: their build, or the newest compaction."""
    commits = index.view.timeline.commits
    newest = max(group.base_instant for group in index.groups)
    built = commits.get(newest)
    compactions = [one for one in commits.values() if one.action != DELTA_COMMIT]
    later = [one for one in compactions if not built or one.effective >= built.effective]
    if newest and not (built or later):
        raise CorruptError(f"no commit accounts for the files of {metadata_path(index.name)}")
    return later[-1] if later else built


def _logged_test(index: IndexReader, floor: Instant | None) -> Callable[[Instant], bool]:
    view = index.view

    def is_logged(commit: Instant) -> bool:
        if floor is None:
            return True
        own = view.timeline.commits.get(commit.requested)
        if floor.action == DELTA_COMMIT:
            return (own or commit).effective > floor.effective
        if own is None:  # archived from the metadata table, or yet to come
            return commit.effective > floor.requested
        return own != floor and view.joins_at(own.requested) >= floor.requested

    return is_logged


def _logged(
    history: TableHistory,
    written: dict[str, int],
    is_logged: Callable[[Instant], bool],
    floor: Instant | None,
) -> Iterator[LoggedCommit]:
    timeline = history.timeline
    archived = [
        history.find_commit(time)
        for time, records in written.items()
        if records and timeline.is_archived(time) and not (floor and time == floor.requested)
    ]
    for instant in (*filter(None, archived), *filter(is_logged, timeline.commits.values())):
        yield LoggedCommit(
            instant.requested, history.commit(instant), written.get(instant.requested, 0)
        )


def _records(index: IndexReader, commit: CommitMetadata) -> int:
    return sum(stat.num_writes for stat in commit.stats if stat.partition == index.name)


def _check_present(index: IndexReader, time: str, commit: CommitMetadata) -> None:
    """A lost file would otherwise hide its keys."""
    sizes = {file.path: file.size for group in index.groups for file in group.files}
    for stat in commit.stats:
        if stat.partition == index.name and sizes.get(stat.path, -1) < stat.size:
            raise CorruptError(
                f"{metadata_path(stat.path)}, which {time} wrote, is missing or cut short"
            )
