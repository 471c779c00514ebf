"""Which files of a file group make up its rows at one time."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from hudi_flight_engine.timeline.files import AnyFile, BaseFile, FileGroup, LogFile
from hudi_flight_engine.timeline.history import History


@dataclass(frozen=True)
class FileSlice:
    partition: str
    file_id: str
    base: BaseFile | None
    logs: tuple[LogFile, ...]

    @property
    def group(self) -> tuple[str, str]:
        return self.partition, self.file_id

    @property
    def base_instant(self) -> str:
        return self.files[0].name.instant

    @property
    def files(self) -> tuple[AnyFile, ...]:
        return (self.base, *self.logs) if self.base else self.logs

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def slice_of(
    group: FileGroup, sees: Callable[[str], bool], until: str, history: History
) -> FileSlice | None:
    """The newest base file that is seen, and the logs that its rows do not yet hold.

    No instant after `until` is seen.
    """
    if any(map(sees, group.replaced_by)):
        return None
    newest_first = sorted(group.bases.values(), key=lambda base: base.name.order, reverse=True)
    base = next((base for base in newest_first if sees(base.name.instant)), None)
    since = base.name.instant if base else ""
    base_instants = {name.instant for name in group.bases}

    def belongs(log: LogFile) -> bool:
        time = log.name.instant
        if _joins_by_completion(log, base_instants, history):
            # A write may start before a compaction is planned and complete after it.
            return sees(time) and (time >= since or history.completion(time) >= since)
        may_see_archived_writers = time < history.timeline.start and time <= until
        return time >= since and (may_see_archived_writers or any(map(sees, log.writers)))

    logs = sorted(filter(belongs, group.logs.values()), key=lambda log: log.name.order)
    if not base and not logs:
        return None
    return FileSlice(group.partition, group.file_id, base, tuple(logs))


def superseded(group: FileGroup, base: BaseFile, history: History) -> list[AnyFile]:
    """The files that no snapshot needs if it sees this base file."""
    since = base.name.instant
    base_instants = {name.instant for name in group.bases}

    def is_merged(log: LogFile) -> bool:
        time = log.name.instant
        if time >= since or time in history.timeline.pending:
            return False
        by_completion = _joins_by_completion(log, base_instants, history)
        return not by_completion or history.completion(time) < since

    older = [one for one in group.bases.values() if one.name.instant < since]
    return [*older, *filter(is_merged, group.logs.values())]


def lost_its_past(group: FileGroup, sees: Callable[[str], bool]) -> bool:
    """Whether a later commit proves that files which should be seen are no longer known."""
    known = {file.name.instant for file in group.files}
    if group.replaced_by and not known:
        return not any(map(sees, group.replaced_by))
    return any(
        base.previous and base.previous not in known and sees(base.previous)
        for base in group.bases.values()
        if not sees(base.name.instant)
    )


def _joins_by_completion(log: LogFile, base_instants: Set[str], history: History) -> bool:
    """Otherwise it is named after its base file, as in version 6."""
    time = log.name.instant
    named_after_base = time in base_instants or any(one != time for one in log.writers)
    return history.has_completion_times and not named_after_base
