"""What a completed commit's file holds: the files that it wrote, and its extra metadata."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format import timeline_records
from hudi_flight_engine.format.file_names import LogName, parse_file_name
from hudi_flight_engine.format.timeline_records import Record
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.storage.base import join_path

SCHEMA_WITH_IDS = "latest_schema"
"""Hudi's key in a commit's extra metadata for a schema that has column ids."""

# Our own keys in a commit's extra metadata.
MESSAGE = "hudi.flight.message"
USER = "hudi.flight.user"
_COUNTS = "hudi.flight.counts"
_REQUESTS = "hudi.flight.requests"
_FINGERPRINTS = "hudi.flight.fingerprints"
_FIRST = "hudi.flight.first"
BY_ROW = "hudi.flight.by.row"
"""Set by a commit that may have changed one row of a duplicated key and left another."""
_LINKS = "hudi.flight.linked.commits"

_NO_PREVIOUS = "null"
_SERVICE_OPERATIONS = ("COMPACT", "LOG_COMPACT", "CLUSTER", "INDEX")
_KEYED_OPERATIONS = (
    *("INSERT", "BULK_INSERT", "UPSERT", "DELETE", "ALTER_SCHEMA"),
    *("INSERT_OVERWRITE", "INSERT_OVERWRITE_TABLE", "DELETE_PARTITION"),
)


@dataclass(frozen=True)
class CommitMetadata:
    """The contents of a completed commit, as in Hudi's `HoodieCommitMetadata`."""

    operation: str
    stats: Sequence[WriteStat] = ()
    extra: Mapping[str, str] = field(default_factory=dict)
    replaced: Mapping[str, Sequence[str]] | None = None
    """For a replace commit: the ids of the file groups that it replaces, by partition."""

    @property
    def is_service(self) -> bool:
        """Whether a table service made it, which moves rows and changes none."""
        return self.operation in _SERVICE_OPERATIONS

    @property
    def is_by_key(self) -> bool:
        """Whether, where it replaced or deleted a row, it did so to every row with that key."""
        return self.operation in _KEYED_OPERATIONS and BY_ROW not in self.extra

    @property
    def is_ours(self) -> bool:
        """Whether it is a write by this engine. Services do not record that."""
        return _COUNTS in self.extra

    @property
    def groups(self) -> set[tuple[str, str]]:
        """The partition paths and ids of the file groups that it wrote to or replaced."""
        ended = ((path, one) for path, ids in (self.replaced or {}).items() for one in ids)
        return {*((stat.partition, stat.file_id) for stat in self.stats), *ended}

    @property
    def paths(self) -> set[str]:
        """The data files and change logs that it wrote."""
        return {path for stat in self.stats for path in (stat.path, *stat.change_logs)}

    @property
    def message(self) -> str | None:
        return self.extra.get(MESSAGE)

    @property
    def is_first(self) -> bool:
        """Whether it is known that the table has no earlier commit."""
        return _FIRST in self.extra

    @cached_property
    def linked_commits(self) -> dict[str, str]:
        """For a commit over several tables: its requested time in each of them, by name."""
        return dict(json.loads(self.extra.get(_LINKS, "{}")))

    def with_linked_commits(self, times: Mapping[str, str]) -> CommitMetadata:
        return replace(self, extra={**self.extra, _LINKS: json.dumps(times)})

    @cached_property
    def requests(self) -> dict[str, RequestOutcome]:
        """The outcomes of the requests that it served, by id, for those that had one."""
        return {
            request_id: RequestOutcome(RowCounts(*counts), tuple(dropped), tuple(warnings))
            for request_id, (counts, dropped, warnings) in json.loads(
                self.extra.get(_REQUESTS, "{}")
            ).items()
        }

    def fingerprint(self, request_id: str) -> str:
        """The hash of what one of its requests asked for; empty if that is not recorded."""
        return self._fingerprints.get(request_id, "")

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        recorded = self.extra.get(_FINGERPRINTS, "").split(",")
        return dict(zip(self.requests, recorded, strict=False))

    @property
    def counts(self) -> RowCounts:
        """The rows that it changed.

        Our commits record them, since write statistics cannot tell a moved row from a deleted one.
        """
        if exact := re.fullmatch(r"(\d+),(\d+),(\d+)", self.extra.get(_COUNTS, "")):
            return RowCounts(*map(int, exact.groups()))
        stats = () if self.is_service else self.stats
        return RowCounts(
            sum(stat.num_inserts for stat in stats),
            sum(stat.num_updates for stat in stats),
            sum(stat.num_deletes for stat in stats),
        )


@dataclass(frozen=True)
class WriteStat:
    """One data file that a commit wrote, as in Hudi's `HoodieWriteStat`."""

    partition: str
    file_id: str
    name: str
    size: int
    previous: str = ""
    """The base instant of the slice that the file follows or joins."""
    num_writes: int = 0
    num_inserts: int = 0
    num_updates: int = 0
    num_deletes: int = 0
    base_file: str = ""
    log_files: tuple[str, ...] = ()
    """For a log: the logs of its slice, itself included."""
    change_logs: Mapping[str, int] = field(default_factory=dict)
    """Paths and sizes of the files for Hudi's change data capture."""

    @property
    def path(self) -> str:
        return join_path(self.partition, self.name)


class RowCounts(NamedTuple):
    """How many rows a write inserted, updated and deleted."""

    inserts: int = 0
    updates: int = 0
    deletes: int = 0

    def __str__(self) -> str:
        return f"{self.inserts},{self.updates},{self.deletes}"


class RequestOutcome(NamedTuple):
    """What one write request did. Several requests may share a commit."""

    counts: RowCounts
    dropped_columns: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class RequestRecord(NamedTuple):
    """A request that has an id, as its commit records it so that a retry can be answered."""

    fingerprint: str
    outcome: RequestOutcome


def build_extra_metadata(
    counts: RowCounts, message: str | None, requests: Mapping[str, RequestRecord], *, is_first: bool
) -> dict[str, str]:
    """Build the entries that a write of ours adds to its commit's extra metadata."""
    outcomes = {request_id: request.outcome for request_id, request in requests.items()}
    entries = {
        _COUNTS: str(counts),
        MESSAGE: message,
        _REQUESTS: json.dumps(outcomes) if outcomes else None,
        _FINGERPRINTS: ",".join(request.fingerprint for request in requests.values()),
        _FIRST: "true" if is_first else None,
    }
    return {key: value for key, value in entries.items() if value}


def commit_from_record(record: Record, path: str) -> CommitMetadata:
    """Interpret the decoded file of a commit. `path` is for the error if it is damaged."""
    try:
        return CommitMetadata(
            operation=record.get("operationType") or "UNKNOWN",
            stats=tuple(
                _stat_from_record(partition, stat)
                for partition, stats in (record.get("partitionToWriteStats") or {}).items()
                for stat in stats
                if stat.get("path")
            ),
            extra=dict(record.get("extraMetadata") or {}),
            replaced=record.get("partitionToReplaceFileIds"),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CorruptError(f"{path} is not a commit's metadata") from error


def encode_commit(commit: CommitMetadata, table_version: int) -> bytes:
    """Encode the file of a commit: JSON in table version 6, and Avro in later ones."""
    stats: dict[str, list[Record]] = {}
    for stat in commit.stats:
        stats.setdefault(stat.partition, []).append(_stat_to_record(stat))
    record = {
        "partitionToWriteStats": stats,
        "compacted": commit.operation == "COMPACT",
        "extraMetadata": dict(commit.extra),
        "operationType": commit.operation,
    }
    if commit.replaced is not None:
        record["partitionToReplaceFileIds"] = dict(commit.replaced)
    if table_version == 6:
        return timeline_records.encode_json(record)
    if commit.replaced is None:
        return timeline_records.encode_commit_avro(record | {"version": 1})
    return timeline_records.encode_avro(timeline_records.REPLACE_COMMIT, record | {"version": 1})


def _stat_from_record(partition: str, stat: Record) -> WriteStat:
    previous = stat.get("prevCommit") or _NO_PREVIOUS
    return WriteStat(
        partition=partition.strip("/"),
        file_id=stat["fileId"],
        name=stat["path"].rpartition("/")[2],
        size=int(stat.get("fileSizeInBytes") or 0),
        previous="" if previous == _NO_PREVIOUS else previous,
        num_writes=int(stat.get("numWrites") or 0),
        num_inserts=int(stat.get("numInserts") or 0),
        num_updates=int(stat.get("numUpdateWrites") or 0),
        num_deletes=int(stat.get("numDeletes") or 0),
        base_file=stat.get("baseFile") or "",
        log_files=tuple(stat.get("logFiles") or ()),
        change_logs=stat.get("cdcStats") or {},
    )


def _stat_to_record(stat: WriteStat) -> Record:
    record: Record = {
        "fileId": stat.file_id,
        "path": stat.path,
        "prevCommit": stat.previous or _NO_PREVIOUS,
        "numWrites": stat.num_writes,
        "numDeletes": stat.num_deletes,
        "numUpdateWrites": stat.num_updates,
        "numInserts": stat.num_inserts,
        "totalWriteBytes": stat.size,
        "totalWriteErrors": 0,
        "partitionPath": stat.partition,
        "fileSizeInBytes": stat.size,
    }
    name = parse_file_name(stat.name)
    if isinstance(name, LogName):
        record["logVersion"] = name.version
        record["logOffset"] = 0
        record["baseFile"] = stat.base_file
        record["logFiles"] = list(stat.log_files or [stat.name])
    elif stat.base_file:
        record["prevBaseFile"] = stat.base_file
    if stat.change_logs:
        record["cdcStats"] = dict(stat.change_logs)
    return record
