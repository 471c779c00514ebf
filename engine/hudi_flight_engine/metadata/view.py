"""The metadata table as one listing showed it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple

from hudi_flight_engine.config.properties import parse_properties
from hudi_flight_engine.config.table import PROPERTIES_FILE, VERSIONS, TableConfig
from hudi_flight_engine.errors import CorruptError, NotFoundError, UnsupportedError
from hudi_flight_engine.format.file_names import BaseName, LogName, parse_listed_name
from hudi_flight_engine.metadata.contents import Base, Delta, decode_base, decode_log
from hudi_flight_engine.metadata.folder import full_path
from hudi_flight_engine.metadata.schema import new_schema
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.instants import (
    COMPACTION,
    DELTA_COMMIT,
    ActiveTimeline,
    Instant,
    InstantState,
    list_timeline,
    load_config_and_timeline,
)
from hudi_flight_engine.timeline.table_properties import read_properties

FILES = "files"
"""The one partition of the metadata table that we read and maintain."""
FILE_ID = "files-0000-0"
DIGITS = 17
BUILD_SUFFIX = "010"
"""After the digits of a time, version 6 says what kind of instant it is."""

_UNFINISHED = InstantState.REQUESTED, InstantState.INFLIGHT
_parse_name = lru_cache(maxsize=1 << 14)(parse_listed_name)


class Slice(NamedTuple):
    """A base file and the logs that apply to it, in order."""

    base: BaseName | None
    logs: list[LogName]

    @property
    def base_instant(self) -> str:
        return self.base.instant if self.base else ""


@dataclass
class Decoded:
    """Files that were read before. Threads share it; at worst two decode the same file."""

    bases: dict[BaseName, Base] = field(default_factory=dict)
    logs: dict[LogName, list[Delta]] = field(default_factory=dict)
    elsewhere: set[str] = field(default_factory=set)
    """Instants that are known to have written only to other partitions."""


@dataclass(frozen=True)
class View:
    folder: Storage
    config: TableConfig
    """The metadata table's own, as is the timeline."""
    timeline: ActiveTimeline
    decoded: Decoded
    late_plans: tuple[Instant, ...] = ()
    """Left out of the timeline."""
    listed: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The files of the partitions that were listed ahead."""

    def listed_ahead(self, partitions: Sequence[str]) -> "View":
        """For a step that will list each of these once, and would wait for them in turn."""
        if self.folder.is_local:
            return self
        found = concurrent_map(self.folder, self.sizes, partitions)
        return replace(self, listed=dict(zip(partitions, found, strict=True)))

    def sizes(self, partition: str) -> Mapping[str, int]:
        return self.listed.get(partition) or self.folder.listing(partition).files

    @cached_property
    def names(self) -> list[BaseName | LogName]:
        texts = self.listed.get(FILES) or self.folder.names(FILES)
        names = list(filter(None, (_parse_name(full_path(FILES), text) for text in texts)))
        if len({name.file_id for name in names}) > 1:
            raise UnsupportedError("a metadata table with several file groups of files")
        return names

    @property
    def file_id(self) -> str:
        return self.names[0].file_id if self.names else FILE_ID

    @cached_property
    def latest(self) -> Slice:
        """The newest complete slice, with the logs of any compaction that is pending on it."""
        bases = [
            name
            for name in self.names
            if isinstance(name, BaseName) and self.timeline.is_committed(name.instant)
        ]
        base = max(bases, key=lambda name: (name.instant, name.token), default=None)
        start = base.instant if base else ""
        logs = [
            name
            for name in self.names
            if isinstance(name, LogName) and self.joins_at(name.instant) >= start
        ]
        return Slice(base, sorted(logs, key=lambda name: name.order))

    @property
    def schema(self) -> str:
        base = self.latest.base
        return self.base(base).schema if base else new_schema(self.config.version)

    def joins_at(self, instant: str) -> str:
        """What an instant wrote belongs to the newest slice that starts at or before this time."""
        commit = self.timeline.commits.get(instant)
        # A compaction starts a slice, and may complete after the time that the next one takes.
        if commit is None or commit.action != DELTA_COMMIT or instant <= self._version_6_until:
            return instant
        return commit.effective

    def writer_of(self, log: LogName) -> str:
        """The instant that wrote a log; empty if it is named after its base file instead."""
        is_version_6 = self.config.version == 6 or log.instant == self.latest.base_instant
        return "" if is_version_6 else log.instant

    def base(self, name: BaseName) -> Base:
        base = self.decoded.bases.get(name)
        if base is None:
            base = decode_base(self._read(name), full_path(path_of(name)))
            # A new base file ends the use of everything before it.
            self.decoded.bases, self.decoded.logs = {name: base}, {}
        return base

    def deltas(self, name: LogName) -> list[Delta]:
        deltas = self.decoded.logs.get(name)
        if deltas is None:
            writer = self.writer_of(name)
            deltas = list(decode_log(self._read(name), full_path(path_of(name)), writer))
            if deltas and all(map(self._is_final, deltas)):
                self.decoded.logs[name] = deltas
        return deltas

    def delete(self, names: Iterable[BaseName | LogName]) -> None:
        self.folder.delete(map(path_of, names))

    def relisted(self) -> "View":
        try:
            timeline = list_timeline(self.folder, self.config, self.timeline)
        except NotFoundError:  # which would say that the table itself is gone
            raise CorruptError("the metadata table has been removed") from None
        return _view(self.folder, self.config, timeline, self)

    @cached_property
    def _version_6_until(self) -> str:
        """The last instant with a suffix, as only version 6 has them.

        An upgrade gives such instants and those before them completion times that mean nothing.
        """
        return max((time for time in self.timeline.commits if len(time) > DIGITS), default="")

    def _is_final(self, delta: Delta) -> bool:
        """A file may be half written until its instant completes."""
        return not delta.damage and self.timeline.is_committed(delta.instant)

    def _read(self, name: BaseName | LogName) -> bytes:
        try:
            return self.folder.read(path_of(name))
        except FileNotFoundError:
            raise CorruptError(f"{full_path(path_of(name))} is missing") from None


def open_view(folder: Storage, previous: View | None) -> View | None:
    """None if the table is gone or was never finished; Spark then lists folders too."""
    expected, known = (previous.config, previous.timeline) if previous else (None, None)
    try:
        found = load_config_and_timeline(folder, partial(_read_config, folder), expected, known)
    except NotFoundError:
        return None
    view = _view(folder, *found, previous)
    return view if view.timeline.commits else None


def path_of(name: BaseName | LogName) -> str:
    return join_path(FILES, str(name))


def _view(
    folder: Storage, config: TableConfig, timeline: ActiveTimeline, previous: View | None
) -> View:
    if late := _late_plans(timeline):
        names = {one.in_state(state).file_name for one in late for state in _UNFINISHED}
        timeline = ActiveTimeline(timeline.folder, timeline.names - names)
    # Once an instant has been taken back, a file's name may be used again for other contents.
    if previous and previous.timeline.names <= timeline.names:
        return View(folder, config, timeline, previous.decoded, late)
    return View(folder, config, timeline, Decoded(), late)


def _late_plans(timeline: ActiveTimeline) -> tuple[Instant, ...]:
    """A paused server may publish a compaction's plan after others finished and archived it.

    Its base files must go on counting. Archival never passes one that is really pending.
    """
    done = (time for time, one in timeline.commits.items() if one.action != DELTA_COMMIT)
    limit = min(timeline.start, max(done, default=""))
    pending = timeline.pending.values()
    return tuple(one for one in pending if one.action == COMPACTION and one.requested < limit)


def _read_config(folder: Storage) -> TableConfig:
    properties = read_properties(folder)
    if properties is None:
        raise NotFoundError(f"{full_path(PROPERTIES_FILE)} is missing")
    return _config(properties)


@lru_cache(maxsize=256)
def _config(properties: bytes) -> TableConfig:
    config = TableConfig(parse_properties(properties))
    version = config.text("hoodie.table.version")
    if not version:
        raise CorruptError(f"{full_path(PROPERTIES_FILE)} lacks hoodie.table.version")
    if version not in map(str, VERSIONS):
        raise UnsupportedError(f"a metadata table of version {version}")
    return config
