"""Keeping the metadata table's own timeline and folder small."""

from collections.abc import Iterable, Iterator

from hudi_flight_engine.format.file_names import BaseName, LogName, parse_file_name
from hudi_flight_engine.metadata.view import FILES, View
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.instants import DELTA_COMMIT, ActiveTimeline, Instant


def last_compaction(view: View) -> str:
    """Hudi 0.15 loses the files of data instants that are archived before one covers them."""
    commits = view.timeline.commits
    return max((time for time in commits if commits[time].action != DELTA_COMMIT), default="")


def commits_to_archive(view: View, data: ActiveTimeline) -> list[Instant]:
    """Those that the data table has archived too, and that a compaction covers."""
    timeline = view.timeline
    limit = min(data.start, last_compaction(view), *data.pending)
    limit = min([limit, *(time for time in timeline.pending if time > timeline.start)])
    commits = list(timeline.commits.values())
    count = next((n for n, one in enumerate(commits) if view.joins_at(one.requested) >= limit), 0)
    return commits[: max(0, count - 1)]


def delete_old_slices(view: View, indexes: Iterable[str]) -> None:
    """The slice before the latest stays, for the reads that are under way."""
    for partition in (FILES, *indexes):
        groups: dict[str, list[BaseName | LogName]] = {}
        for name in filter(None, map(parse_file_name, view.folder.names(partition))):
            groups.setdefault(name.file_id, []).append(name)
        old = (name for names in groups.values() for name in _old_files(view, names))
        view.folder.delete(join_path(partition, str(name)) for name in old)


def _old_files(view: View, names: list[BaseName | LogName]) -> Iterator[BaseName | LogName]:
    bases = (name.instant for name in names if isinstance(name, BaseName))
    complete = sorted(set(filter(view.timeline.is_committed, bases)))
    for name in names if len(complete) > 1 else ():
        # A write that began long ago may have completed since the view was listed.
        if view.timeline.is_committed(name.instant) and view.joins_at(name.instant) < complete[-2]:
            yield name
