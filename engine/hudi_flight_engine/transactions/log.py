"""The logs of open transactions, in the warehouse.

A transaction that has been used has a folder, with a head that names its user, and numbered
entries. Creating the next entry is what makes a statement part of the transaction, so two servers
cannot both add it. Deleting the head ends the transaction. One that failed keeps its log until it
is rolled back, so that a late commit cannot pass for that of an empty transaction. One that has
ended leaves an empty file for a day, so that a late statement does not begin it anew.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Literal

from hudi_flight_engine.commit.decision import TRANSACTIONS_FOLDER
from hudi_flight_engine.errors import (
    ConflictError,
    HudiError,
    InvalidRequestError,
    NotFoundError,
    StorageError,
    TooLargeError,
    UnsupportedError,
    as_corrupt,
)
from hudi_flight_engine.read.plan import ScanSplit
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.threads import concurrent_map, concurrent_pair
from hudi_flight_engine.storage.base import AccessDeniedError, Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import (
    CommitMetadata,
    commit_from_record,
    encode_commit,
)
from hudi_flight_engine.transactions.snapshots import ChosenSnapshot

MAX_DURATION = timedelta(days=1)
RETENTION = timedelta(days=8)
"""How long after its begin the log of a transaction that nobody ended is deleted."""
_MAX_UNUSED = timedelta(days=6)
"""A transaction that is older and has no log may be one whose log has been deleted."""
_MAX_ENTRIES = 10_000
_MAX_BYTES = 32 << 20
_MEMORY_EXPANSION = 4

_FOLDER = join_path(TRANSACTIONS_FOLDER, "logs")
_HEAD = "head"
_ENDED_FOLDER = join_path(TRANSACTIONS_FOLDER, "ended")
_DISCARDED_SUFFIX = ".discarded"
_ID = re.compile(r"(\d{8}T\d{6})-[0-9a-f-]{36}")
_JSON_COMMITS = 6
"""The table version whose commit files are JSON."""
_DAMAGED = "the transaction's log is damaged; roll it back"

Entry = dict[str, Any]


class TransactionAbortedError(ConflictError):
    """The transaction cannot go on or commit. Nothing of it was written."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}; roll the transaction back, and run it again")
        self.reason = reason


@dataclass(frozen=True)
class TableRecord:
    """What a transaction has done with one table."""

    snapshot: ChosenSnapshot
    settings: str
    """A fingerprint of the table's properties at that snapshot."""
    commits: Mapping[str, CommitMetadata] = field(default_factory=dict)
    """The commits of its workspace by their times, oldest first."""


@dataclass(frozen=True)
class TransactionRecord:
    """A transaction as its log describes it."""

    nonce: str
    """What names its entries and its workspaces. An id that is used again gets a new one."""
    user: str | None
    began: datetime
    last_used: datetime
    status: Literal["open", "committing", "aborted"] = "open"
    reason: str = ""
    """Why it was aborted."""
    tables: Mapping[str, TableRecord] = field(default_factory=dict)
    num_entries: int = 0
    log_bytes: int = 0
    storage_error: str = ""
    """Why its log is only in this server's memory, if so. It can then only read."""

    @property
    def nbytes(self) -> int:
        return _MEMORY_EXPANSION * self.log_bytes

    @property
    def changed_tables(self) -> list[str]:
        return sorted(name for name, table in self.tables.items() if table.commits)

    def followed_by(self, data: bytes) -> TransactionRecord:
        """Apply the next entry of the log."""
        entry, tables = json.loads(data), dict(self.tables)
        record = replace(
            self,
            last_used=datetime.fromisoformat(entry["at"]),
            tables=tables,
            num_entries=self.num_entries + 1,
            log_bytes=self.log_bytes + len(data),
        )
        match entry:
            case {"read": name, "split": split, "links": links, "settings": settings}:
                tables[name] = TableRecord(ChosenSnapshot(ScanSplit.parse(split), links), settings)
            case {"write": name, "time": time, "commit": commit}:
                commits = {**tables[name].commits, time: commit_from_record(commit, "the log")}
                tables[name] = replace(tables[name], commits=commits)
            case {"forget": name}:
                tables.pop(name, None)
            case {"status": status}:
                return replace(record, status=status, reason=entry.get("reason", ""))
        return record


def read_entry(name: str, table: TableRecord) -> Entry:
    split, links = str(table.snapshot.split), table.snapshot.links
    return {"read": name, "split": split, "links": links, "settings": table.settings}


def write_entry(name: str, time: str, commit: CommitMetadata) -> Entry:
    return {"write": name, "time": time, "commit": json.loads(encode_commit(commit, _JSON_COMMITS))}


class TransactionLogs:
    """Reads and writes the logs of a warehouse. Threads share it."""

    def __init__(self, warehouse: Storage, runtime: Runtime) -> None:
        self._storage = warehouse
        self._runtime = runtime
        self._cache = runtime.memory.cache
        self._unstored: dict[str, TransactionRecord] = {}
        """The transactions that the warehouse refused to store, as a read-only one does."""

    def new_id(self) -> str:
        return f"{self._runtime.clock().astimezone(UTC):%Y%m%dT%H%M%S}-{self._runtime.new_uuid()}"

    def check_id(self, id: str) -> None:
        if (begun := _find_begin(id)) is None or begun > self._runtime.clock() + MAX_DURATION:
            raise NotFoundError("no transaction has that id")

    def load(self, id: str) -> TransactionRecord | None:
        """Read a transaction's log. It has none before it is used, and once it has ended."""
        folder = join_path(_FOLDER, id)
        head, names = concurrent_pair(
            self._storage,
            partial(self._read, join_path(folder, _HEAD)),
            partial(self._storage.names, folder),
        )
        if head is None:
            return self._unstored.get(id)
        with as_corrupt(_DAMAGED, KeyError, TypeError, ValueError):
            nonce, user, began = json.loads(head)
            moment = datetime.fromisoformat(began)
            record: TransactionRecord = self._cache.find((self, nonce)) or TransactionRecord(
                nonce, user, moment, moment
            )
            # A listing that races an entry may show the next one alone.
            ours = (name.removeprefix(f"{nonce}.") for name in names if name.startswith(nonce))
            numbers = range(record.num_entries, 1 + max(map(int, ours), default=-1))
            paths = [_entry_path(id, nonce, number) for number in numbers]
            for data in concurrent_map(self._storage, self._read, paths):
                if data is None:  # the transaction has ended just now, or else a file was lost
                    if self._read(join_path(folder, _HEAD)) == head:
                        raise ValueError
                    return None
                record = record.followed_by(data)
        return self._remember(record)

    def is_too_old_to_begin(self, id: str) -> bool:
        now = self._runtime.clock()
        return now - (_find_begin(id) or now) > _MAX_UNUSED

    def create(self, id: str, user: str | None) -> TransactionRecord | None:
        """Begin a transaction's log. Returns None if another call did so first."""
        if self._storage.modified(join_path(_ENDED_FOLDER, id)):
            raise InvalidRequestError("the transaction has ended; begin another")
        now = self._runtime.clock()
        record = TransactionRecord(self._runtime.new_uuid(), user, now, now)
        head = json.dumps([record.nonce, user, now.isoformat()]).encode()
        try:
            self._storage.check_safe_to_write()
            self._storage.create(join_path(_FOLDER, f"{id}/{_HEAD}"), head)
        except FileExistsError:
            return None
        except (AccessDeniedError, UnsupportedError) as error:
            return self._unstored.setdefault(id, replace(record, storage_error=str(error)))
        return record

    def append(self, id: str, record: TransactionRecord, entry: Entry) -> TransactionRecord | None:
        """Add an entry after those of a record. Returns None if another call added one first."""
        data = json.dumps({"at": self._runtime.clock().isoformat(), **entry}).encode()
        if "write" in entry and (
            record.num_entries >= _MAX_ENTRIES or record.log_bytes + len(data) > _MAX_BYTES
        ):
            raise TooLargeError(
                f"a transaction takes at most {_MAX_ENTRIES:,} statements that write, and fewer "
                "if they write many files; commit it, or send more rows in each"
            )
        if record.storage_error:
            if self._unstored.get(id) is not record:
                return None
            self._unstored[id] = record = record.followed_by(data)
            return record
        path = _entry_path(id, record.nonce, record.num_entries)
        try:
            self._storage.create(path, data)
        except FileExistsError:
            if self._read(path) != data:  # or the request was sent twice
                return None
        except StorageError as error:
            self._confirm(path, data, error)
        return self._remember(record.followed_by(data))

    def end(self, id: str, *, discards_writes: bool = False) -> None:
        """Note that a transaction has ended, and delete its log."""
        with suppress(AccessDeniedError):
            for name in (id, id + _DISCARDED_SUFFIX) if discards_writes else (id,):
                self._storage.touch(join_path(_ENDED_FOLDER, name))
        self._delete(id)

    def were_writes_discarded(self, id: str) -> bool:
        return bool(self._storage.modified(join_path(_ENDED_FOLDER, id + _DISCARDED_SUFFIX)))

    def delete_old(self) -> None:
        """Delete the logs of transactions that nobody ended, and what the ended ones left."""
        now = self._runtime.clock()
        for id in [*self._unstored, *self._storage.names(_FOLDER)]:
            if now - (_find_begin(id) or now) > RETENTION:
                self._delete(id)
        self._storage.delete(
            join_path(_ENDED_FOLDER, name)
            for name in self._storage.names(_ENDED_FOLDER)
            if now - (_find_begin(name.removesuffix(_DISCARDED_SUFFIX)) or now) > MAX_DURATION
        )

    def _delete(self, id: str) -> None:
        if self._unstored.pop(id, None) and self._read(join_path(_FOLDER, f"{id}/{_HEAD}")) is None:
            return
        self._storage.delete([join_path(_FOLDER, f"{id}/{_HEAD}")])
        with suppress(StorageError):  # the rest means nothing now, and `delete_old` finds it
            self._storage.delete_folder(join_path(_FOLDER, id))

    def _confirm(self, path: str, data: bytes, error: StorageError) -> None:
        """Return if an entry is stored although writing it failed, and raise otherwise."""
        with suppress(HudiError):
            if self._read(path) == data:
                return
        raise StorageError(
            f"{error}; the statement may yet become part of the transaction, so roll that back"
        ) from error

    def _read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._storage.read(path)
        return None

    def _remember(self, record: TransactionRecord) -> TransactionRecord:
        self._cache.put((self, record.nonce), record, None)
        return record


def _entry_path(id: str, nonce: str, number: int) -> str:
    return join_path(_FOLDER, f"{id}/{nonce}.{number}")


def _find_begin(id: str) -> datetime | None:
    with suppress(ValueError):
        if match := _ID.fullmatch(id):
            return datetime.fromisoformat(f"{match[1]}Z")
    return None
