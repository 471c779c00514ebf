"""The deltacommit that mirrors an instant of the data table."""

from collections.abc import Iterable, Iterator, Sequence

from hudi_flight_engine.format.file_names import LogName, parse_file_name
from hudi_flight_engine.format.log_blocks import BlockType, Header, scan_blocks
from hudi_flight_engine.metadata.contents import Delta, encode_log, encode_rollback
from hudi_flight_engine.metadata.index_files import LogContent, log_stats
from hudi_flight_engine.metadata.instants import commit_delta
from hudi_flight_engine.metadata.listings import Changes
from hudi_flight_engine.metadata.lookup.groups import Group, file_groups
from hudi_flight_engine.metadata.view import FILES, View
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.storage.ranges import RangedFile
from hudi_flight_engine.timeline.commit_metadata import WriteStat
from hudi_flight_engine.timeline.file_system_view import DataFile, LogFile
from hudi_flight_engine.timeline.instants import InstantState, parse_instant


def write_delta(
    view: View, instant: str, changes: Changes, completion_time: str, indexed: Sequence[WriteStat]
) -> None:
    """`indexed` are the logs that it has in the indexes."""
    content = encode_log(instant, changes, view.schema)
    stat = _add_log(view, FILES, files_group(view), instant, LogContent.of(content, len(changes)))
    commit_delta(view, instant, completion_time, [stat, *indexed])


def remove_delta(view: View, instant: str, indexes: Iterable[str] = ()) -> bool:
    """Remove every trace of a deltacommit, in an order that may stop anywhere. Was there any?"""
    files = [parse_instant(name) for name in view.timeline.names if name.startswith(instant)]
    states = [file for file in files if file and file.requested == instant]
    view.folder.delete(
        view.timeline.path(one) for one in states if one.state is InstantState.COMPLETED
    )
    had_logs = [_remove_logs(view, partition, instant) for partition in (FILES, *indexes)]
    unfinished = [one for one in states if one.state is not InstantState.COMPLETED]
    view.folder.delete(map(view.timeline.path, sorted(unfinished, key=lambda one: -one.state)))
    return bool(states) or any(had_logs)


def files_group(view: View) -> Group:
    base, logs = view.latest
    return Group(
        view.file_id,
        DataFile(FILES, base, 0) if base else None,
        tuple(DataFile(FILES, log, 0) for log in logs),
    )


def _add_log(view: View, partition: str, group: Group, instant: str, log: LogContent) -> WriteStat:
    (stat,) = log_stats(view.config.version, partition, group, instant, [log])
    view.folder.replace(stat.path, log.load())
    return stat


def _remove_logs(view: View, partition: str, instant: str) -> bool:
    if view.config.version > 6:
        is_files = partition == FILES
        names = view.names if is_files else map(parse_file_name, view.folder.names(partition))
        own = [name for name in names if isinstance(name, LogName) and name.instant == instant]
        view.folder.delete(join_path(partition, str(name)) for name in own)
        return bool(own)
    groups = [files_group(view)] if partition == FILES else file_groups(view, partition)
    removed = [_remove_blocks(view, partition, group, instant) for group in groups]
    return any(removed)


def _remove_blocks(view: View, partition: str, group: Group, instant: str) -> bool:
    """A version 6 log has only this instant's blocks, unless Spark appended them to another's."""
    own: list[LogFile] = []
    is_shared = False
    for log in group.logs:
        deltas = view.deltas(log.name) if partition == FILES else list(_headers(view, log))
        is_shared &= not any(delta.rolls_back == instant for delta in deltas)
        mine = [delta.instant == instant and not delta.rolls_back for delta in deltas]
        if mine and all(mine):
            own.append(log)
        else:
            is_shared |= any(mine)
    if is_shared:
        _add_log(view, partition, group, instant, LogContent.of(encode_rollback(instant)))
    view.folder.delete(log.path for log in own)
    return is_shared or bool(own)


def _headers(view: View, log: LogFile) -> Iterator[Delta]:
    for block in scan_blocks(RangedFile(view.folder, log.path, log.size)):
        target = block.header.get(Header.TARGET_INSTANT, "")
        yield Delta(block.instant, rolls_back=target if block.type == BlockType.COMMAND else "")
