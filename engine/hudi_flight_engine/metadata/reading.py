"""Merging a slice of the `files` partition: which blocks count, and whether all are there."""

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.timeline_records import decode_record
from hudi_flight_engine.metadata.contents import Delta
from hudi_flight_engine.metadata.folder import full_path
from hudi_flight_engine.metadata.listings import merge
from hudi_flight_engine.metadata.view import BUILD_SUFFIX, DIGITS, FILES, Slice, View
from hudi_flight_engine.timeline.instants import ActiveTimeline, Instant


def read_slice(
    view: View, data: ActiveTimeline, files: Slice, before: str | None = None
) -> dict[str, dict[str, int]]:
    """The merged records of a slice that should hold every commit (completed `before` a time)."""
    base = view.base(files.base).records if files.base else {}
    deltas = _counted_deltas(view, data, files)
    for delta in deltas:
        if delta.damage:
            raise CorruptError(delta.damage)

    found = {files.base_instant, *(delta.instant for delta in deltas)}
    for time, commit in view.timeline.commits.items():
        joins_at = view.joins_at(time)
        expected = files.base_instant <= joins_at and (before is None or joins_at < before)
        if expected and time not in found and _counts(view, data, time):
            _check_wrote_elsewhere(view, commit)
    return merge([base, *(delta.changes for delta in deltas)])


def is_behind(view: View, data: ActiveTimeline) -> bool:
    """Whether some writer committed to the data table and ignored the metadata table."""
    ours = view.timeline.commits
    # Earlier commits were listed when it was built, or have been archived from it.
    since = min(commit.effective for commit in ours.values())
    lacking = max((time for time in data.commits if time > since and time not in ours), default="")
    # In version 6, a write that was pending when it was built has the earlier time.
    later = (commit for time, commit in ours.items() if time > lacking)
    return bool(lacking) and not any(_is_build(view, commit) for commit in later)


def _is_build(view: View, commit: Instant) -> bool:
    """Hudi gives the same suffix to the build of an index."""
    return commit.requested[DIGITS:] == BUILD_SUFFIX and _wrote_files(view, commit)


def _counts(view: View, data: ActiveTimeline, instant: str) -> bool:
    """The metadata table commits first, so an instant counts once the data table has followed."""
    return bool(instant) and instant not in data.pending and view.timeline.is_committed(instant)


def _counted_deltas(view: View, data: ActiveTimeline, files: Slice) -> list[Delta]:
    deltas: list[Delta] = []
    for log in files.logs:
        writer = view.writer_of(log)
        if writer and not _counts(view, data, writer):
            continue
        for delta in view.deltas(log):
            if delta.rolls_back:
                deltas = [earlier for earlier in deltas if earlier.instant != delta.rolls_back]
            elif _counts(view, data, delta.instant):
                deltas.append(delta)
    return deltas


def _check_wrote_elsewhere(view: View, commit: Instant) -> None:
    """A lost file would otherwise drop a commit's rows without a word."""
    if commit.requested in view.decoded.elsewhere:
        return
    if _wrote_files(view, commit):
        raise CorruptError(f"{full_path(FILES)} lacks what the commit {commit.requested} wrote")
    view.decoded.elsewhere.add(commit.requested)


def _wrote_files(view: View, commit: Instant) -> bool:
    path = view.timeline.path(commit)
    try:
        record = decode_record(view.folder.read(path), full_path(path))
    except FileNotFoundError:
        raise CorruptError(f"{full_path(path)} is missing") from None
    return bool((record.get("partitionToWriteStats") or {}).get(FILES))
