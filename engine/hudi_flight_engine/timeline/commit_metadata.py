"""What a completed commit records."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format import timeline_records
from hudi_flight_engine.format.file_names import LogName, parse_file_name
from hudi_flight_engine.format.timeline_records import Record
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.storage.base import join_path

SCHEMA_WITH_IDS = "latest_schema"

# Our own keys in a commit's extra metadata.
MESSAGE = "hudi.flight.message"
USER = "hudi.flight.user"
_COUNTS = "hudi.flight.counts"
_REQUESTS = "hudi.flight.requests"
_FINGERPRINTS = "hudi.flight.fingerprints"
_FIRST = "hudi.flight.first"
BY_ROW = "hudi.flight.by.row"

_NO_PREVIOUS = "null"
_SERVICES = ("COMPACT", "LOG_COMPACT", "CLUSTER", "INDEX")
_BY_KEY = (
    *("INSERT", "BULK_INSERT", "UPSERT", "DELETE", "ALTER_SCHEMA"),
    *("INSERT_OVERWRITE", "INSERT_OVERWRITE_TABLE", "DELETE_PARTITION"),
)


class RowCounts(NamedTuple):
    inserts: int = 0
    updates: int = 0
    deletes: int = 0

    def __str__(self) -> str:
        return f"{self.inserts},{self.updates},{self.deletes}"


class RequestOutcome(NamedTuple):
    """What one call did."""

    counts: RowCounts
    dropped_columns: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class RequestRecord(NamedTuple):
    """A call with a request id, as its commit records it."""

    fingerprint: str
    outcome: RequestOutcome


@dataclass(frozen=True)
class WriteStat:
    """One file that a commit wrote."""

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


@dataclass(frozen=True)
class CommitMetadata:
    operation: str
    stats: Sequence[WriteStat] = ()
    extra: Mapping[str, str] = field(default_factory=dict)
    replaced: Mapping[str, Sequence[str]] | None = None
    """For a replace commit: the file ids that it ends, by partition."""

    @property
    def is_service(self) -> bool:
        """Services move rows and change none."""
        return self.operation in _SERVICES

    @property
    def is_by_key(self) -> bool:
        """Whether, if it replaced or deleted a row, it went to all the rows with that key."""
        return self.operation in _BY_KEY and BY_ROW not in self.extra

    @property
    def is_ours(self) -> bool:
        return _COUNTS in self.extra

    @property
    def groups(self) -> set[tuple[str, str]]:
        """The partition paths and file ids that it wrote to or ended."""
        ended = ((path, one) for path, ids in (self.replaced or {}).items() for one in ids)
        return {*((stat.partition, stat.file_id) for stat in self.stats), *ended}

    @property
    def paths(self) -> set[str]:
        """The data files and change logs that it wrote."""
        return {path for stat in self.stats for path in (stat.path, *stat.change_logs)}

    @property
    def is_first(self) -> bool:
        """Whether it is known that the table has no earlier commit."""
        return _FIRST in self.extra

    @cached_property
    def requests(self) -> dict[str, RequestOutcome]:
        """The calls that it served, for those that had an id."""
        return {
            request_id: RequestOutcome(RowCounts(*counts), tuple(dropped), tuple(warnings))
            for request_id, (counts, dropped, warnings) in json.loads(
                self.extra.get(_REQUESTS, "{}")
            ).items()
        }

    def fingerprint(self, request_id: str) -> str:
        """What one of its calls asked for. It is empty in a commit that does not record that."""
        recorded = self.extra.get(_FINGERPRINTS, "").split(",")
        return dict(zip(self.requests, recorded, strict=False)).get(request_id, "")

    @property
    def counts(self) -> RowCounts:
        """Ours are recorded, since files alone cannot tell a moved row from a deleted one."""
        if exact := re.fullmatch(r"(\d+),(\d+),(\d+)", self.extra.get(_COUNTS, "")):
            return RowCounts(*map(int, exact.groups()))
        stats = () if self.is_service else self.stats
        return RowCounts(
            sum(stat.num_inserts for stat in stats),
            sum(stat.num_updates for stat in stats),
            sum(stat.num_deletes for stat in stats),
        )


def build_extra_metadata(
    counts: RowCounts, message: str | None, requests: Mapping[str, RequestRecord], *, is_first: bool
) -> dict[str, str]:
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
    schema = timeline_records.COMMIT if commit.replaced is None else timeline_records.REPLACE_COMMIT
    return timeline_records.encode_avro(schema, record | {"version": 1})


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
