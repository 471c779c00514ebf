"""Which files only an expired past needs, and which a savepoint keeps."""

from collections.abc import Callable, Iterator, Mapping

from hudi_flight_engine.format.file_names import parse_change_log_name
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.files import AnyFile, FileGroup, FileIndex, Listed
from hudi_flight_engine.timeline.history import History
from hudi_flight_engine.timeline.instants import SAVEPOINT, Instant, State
from hudi_flight_engine.timeline.slices import superseded
from hudi_flight_engine.timeline.snapshot import Horizon, Snapshot
from hudi_flight_engine.timeline.state import TableState


def obsolete_files(state: TableState, listed: Listed, earliest: Instant) -> dict[str, list[str]]:
    """The listed names that no savepoint needs, nor any snapshot that sees `earliest`.

    A file that no known commit supersedes is never among them.
    """
    history, index = state.history, state.files_in(listed)
    horizon = Horizon(earliest.requested, earliest.effective)
    saved = saved_paths(state, index)

    def is_settled(time: str) -> bool:
        commit = history.find_commit(time) if time <= earliest.requested else None
        return commit is not None and horizon.admits(commit)

    found = {}
    for partition, sizes in listed.items():
        names = {
            str(file.name)
            for group in index.partitions.get(partition, {}).values()
            for file in _obsolete(group, sizes, is_settled, history)
        }
        for name in sizes:
            changes = parse_change_log_name(name)
            if changes and changes.instant < earliest.requested and is_settled(changes.instant):
                names.add(name)
        if free := [
            n for n in sorted(names & sizes.keys()) if join_path(partition, n) not in saved
        ]:
            found[partition] = free
    return found


def saved_paths(state: TableState, index: FileIndex) -> set[str]:
    """What the savepoints name, and what our reads of them need: Spark may leave logs out."""
    paths: set[str] = set()
    for savepoint in state.timeline.of_action(SAVEPOINT):
        paths.update(paths_seen(index, Snapshot(state, Horizon(requested=savepoint.requested))))
        record = state.history.record(savepoint) if savepoint.state is State.COMPLETED else {}
        for partition, saved in (record.get("partitionMetadata") or {}).items():
            paths.update(join_path(partition, name) for name in saved["savepointDataFile"])
    return paths


def paths_seen(index: FileIndex, snapshot: Snapshot) -> Iterator[str]:
    for groups in index.partitions.values():
        for group in groups.values():
            if one := snapshot.slice_of(group):
                yield from (file.path for file in one.files)
                # Once its commit is archived, only a version 6 log itself tells that it is later.
                logs = group.logs.values()
                yield from (log.path for log in logs if log.name.instant == one.base_instant)


def _obsolete(
    group: FileGroup, sizes: Mapping[str, int], is_settled: Callable[[str], bool], history: History
) -> list[AnyFile]:
    if any(map(is_settled, group.replaced_by)):
        return group.files
    if len(group.files) > 1:
        for base in sorted(group.bases.values(), key=lambda one: one.name.order, reverse=True):
            # If a base file is lost or cut short, what it superseded is all that is left.
            if sizes.get(str(base.name), 0) >= max(1, base.size) and is_settled(base.name.instant):
                return superseded(group, base, history)
    return []
