"""What calls return. Times are Hudi instants, `yyyyMMddHHmmssSSS`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self, TypeVar

import pyarrow as pa

from hudi_flight import _display
from hudi_flight.protocol.ipc import decode_schema


@dataclass(frozen=True, kw_only=True)
class _Result:
    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> Self:
        """Fields that a newer server added are left out."""
        known = {field.name: reply[field.name] for field in fields(cls) if field.name in reply}
        return cls(**{name: _frozen(value) for name, value in known.items()})

    def _repr_html_(self) -> str:
        return _display.html_fields(type(self).__name__, vars(self))


_Entry = TypeVar("_Entry", bound=_Result)
_MOST_SHOWN = 50


class Listing(list[_Entry]):
    """A list that notebooks show as a table."""

    def _repr_html_(self) -> str | None:
        if not self:
            return None
        shown = list(enumerate(self))[-_MOST_SHOWN:]
        title = f"The last {len(shown)} of {len(self)}" if len(shown) < len(self) else ""
        rows = ([index, *vars(entry).values()] for index, entry in shown)
        return _display.html_table(title, ["", *vars(self[0])], rows)


@dataclass(frozen=True, kw_only=True)
class WriteResult(_Result):
    """One write's commit. The times are None if nothing changed."""

    requested_time: str | None
    completion_time: str | None
    num_inserts: int
    num_updates: int
    num_deletes: int
    dropped_columns: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    duplicate: bool = False
    """The write had been made before, and this is its result of then."""


@dataclass(frozen=True, kw_only=True)
class EraseResult(WriteResult):
    """An erasure's commit. `warnings` say what was out of reach."""

    num_files: int
    """Those that held a version of the rows."""
    earliest_retained: str | None


@dataclass(frozen=True, kw_only=True)
class CompactionResult(_Result):
    """What a compaction merged. The time is None if there was nothing to do."""

    requested_time: str | None
    num_file_groups: int
    num_log_files: int


@dataclass(frozen=True, kw_only=True)
class ClusteringResult(_Result):
    """How many file groups became how many files. The time is None if there was nothing to do."""

    requested_time: str | None
    num_file_groups: int
    num_files_written: int


@dataclass(frozen=True, kw_only=True)
class IndexResult(_Result):
    """The indexes that were built and dropped, and all that the table has now."""

    built: list[str]
    dropped: list[str]
    indexes: list[str]


@dataclass(frozen=True, kw_only=True)
class CleanResult(_Result):
    """`earliest_retained` is the earliest usable time, or None if no history has expired."""

    num_files_deleted: int
    earliest_retained: str | None


@dataclass(frozen=True, kw_only=True)
class ArchiveResult(_Result):
    """`blocked_by` says why more commits than the table asks for are still active."""

    num_instants: int
    blocked_by: str | None


@dataclass(frozen=True, kw_only=True)
class SavepointResult(_Result):
    """The time of the commit that was saved or released, and of all that are saved now."""

    requested_time: str
    savepoints: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Description(_Result):
    """A table's settings and its current schema."""

    table: str
    type: str
    table_version: int
    key: tuple[str, ...]
    partition_by: tuple[str, ...]
    ordering: tuple[str, ...]
    global_keys: bool
    key_scope: str | None = None
    """Where a key is unique: `table` or `partition`. None if there is no key."""
    schema: pa.Schema
    properties: Mapping[str, str]
    checkpoint: str
    earliest_retained: str | None
    savepoints: tuple[str, ...]
    backlog: Mapping[str, int]
    last_error: str | None
    writers: Mapping[str, int]
    """Each writer's last committed sequence."""
    adopted: bool = True
    """Whether servers maintain it by themselves, as they do a table that was made here."""
    warnings: tuple[str, ...] = ()

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> Self:
        return super()._from_json({**reply, "schema": decode_schema(reply["arrow_schema"])})

    def _repr_html_(self) -> str:
        roles = {"key": self.key, "partition": self.partition_by, "ordering": self.ordering}
        columns = [
            (one.name, one.type, tuple(role for role in roles if one.name in roles[role]))
            for one in self.schema
        ]
        title = f"{self.table}: {self.type}, table version {self.table_version}"
        if self.key_scope == "partition":
            title += ", keys unique within each partition"
        return _display.html_table(title, ["column", "type", "role"], columns)


@dataclass(frozen=True, kw_only=True)
class Instant(_Result):
    """One entry of a table's timeline."""

    requested_time: str
    completion_time: str | None
    action: str
    state: str
    operation: str | None
    num_inserts: int | None
    num_updates: int | None
    num_deletes: int | None
    message: str | None
    user: str | None = None


@dataclass(frozen=True, kw_only=True)
class FileSlice(_Result):
    """The files of one file group at one time, relative to the table's folder."""

    partition_path: str
    file_id: str
    base_file: str | None
    log_files: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Finding(_Result):
    """One thing that is wrong with a table. The path is relative to its folder."""

    kind: str
    message: str
    path: str | None
    key: str | None


@dataclass(frozen=True, kw_only=True)
class Verification(_Result):
    """The first findings of each kind, and how many there are of each in all."""

    ok: bool
    findings: tuple[Finding, ...]
    totals: Mapping[str, int]
    num_files: int
    num_rows: int
    warnings: tuple[str, ...] = ()

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> Self:
        findings = [Finding._from_json(finding) for finding in reply["findings"]]
        return super()._from_json({**reply, "findings": findings})


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


@dataclass(frozen=True, kw_only=True)
class ExportResult(_Result):
    """The files are relative to the export's folder. Their rows end at `checkpoint`."""

    files: tuple[str, ...]
    num_rows: int
    num_bytes: int
    checkpoint: str
    num_escaped: int = 0
    """The cells of CSV that got an apostrophe, so that no spreadsheet runs them."""


@dataclass(frozen=True)
class Increment:
    """All the rows of one commit, or of several in a row. There may be none."""

    rows: pa.Table
    checkpoint: str
    """Follow from here to get what comes after these rows."""
