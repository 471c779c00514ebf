"""The file groups of an index, and the files that make up each now."""

from collections import defaultdict
from dataclasses import dataclass

from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.format.file_names import BaseName, LogName, parse_listed_name
from hudi_flight_engine.metadata.folder import full_path
from hudi_flight_engine.metadata.view import View
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile, DataFile, LogFile


@dataclass(frozen=True)
class Group:
    file_id: str
    base: BaseFile | None
    logs: tuple[LogFile, ...]
    """In order. Not all of them need count."""

    @property
    def base_instant(self) -> str:
        return self.base.name.instant if self.base else ""

    @property
    def files(self) -> tuple[AnyFile, ...]:
        return (self.base, *self.logs) if self.base else self.logs


def file_groups(view: View, partition: str) -> list[Group]:
    """In the order by which a key's hash picks one."""
    bases: dict[str, list[BaseFile]] = defaultdict(list)
    logs: dict[str, list[LogFile]] = defaultdict(list)
    for text, size in view.sizes(partition).items():
        name = parse_listed_name(full_path(partition), text)
        if isinstance(name, LogName):
            logs[name.file_id].append(DataFile(partition, name, size))
        elif isinstance(name, BaseName) and view.timeline.is_committed(name.instant):
            bases[name.file_id].append(DataFile(partition, name, size))

    file_ids = sorted(bases.keys() | logs.keys())
    _check_numbered(partition, file_ids)
    return [_latest(view, file_id, bases[file_id], logs[file_id]) for file_id in file_ids]


def _latest(view: View, file_id: str, bases: list[BaseFile], logs: list[LogFile]) -> Group:
    base = max(bases, key=lambda file: (file.name.instant, file.name.token), default=None)
    start = base.name.instant if base else ""
    later = [log for log in logs if view.joins_at(log.name.instant) >= start]
    return Group(file_id, base, tuple(sorted(later, key=lambda log: log.name.order)))


def _check_numbered(partition: str, file_ids: list[str]) -> None:
    parts = [file_id.split("-") for file_id in file_ids]
    if any(len(one) > 4 for one in parts):
        raise UnsupportedError(f"a {partition} with file groups for each partition of the table")
    if not parts or any(one[2:3] != [f"{number:04}"] for number, one in enumerate(parts)):
        raise CorruptError(f"{full_path(partition)} lacks a file group")
