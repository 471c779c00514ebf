"""The `record_index` partition, which maps each record key to the file group that holds it.

With it, an upsert or a look-up by key opens only the files that hold its keys. An entry's key is
the record key itself, and its value is a *location*: a partition and a file id. The index holds no
ordering values and no deleted keys, so an upsert still reads those from the files.

The module has three parts: the encoding of locations; whether the index is complete; and the
sorting of a write's keys into entries.
"""

from __future__ import annotations

import re
import threading
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, Indices, group_positions, single_chunk
from hudi_flight_engine.arrow.binary import binary_from_lengths
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.format.avro_fields import Fields, get_field
from hudi_flight_engine.metadata.indexes import IndexCoverage, LoggedCommit, find_coverage
from hudi_flight_engine.metadata.partitions import RECORD_INDEX, file_group_numbers
from hudi_flight_engine.metadata.payload import encode_payload, make_entries
from hudi_flight_engine.metadata.reader import IndexReader
from hudi_flight_engine.metadata.view import MetadataView
from hudi_flight_engine.runtime.sorting import (
    external_sort_by_key,
    key_column,
    mark_last_of_each_key,
)
from hudi_flight_engine.runtime.spill import RowChunk, RowSet, SpillFile
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import FileGroupId
from hudi_flight_engine.timeline.history import TableHistory

PARTITION, FILE_ID = "partition", "file_id"
"""The columns of decoded locations."""

TRUSTED = "hoodie.flight.record.index.trusted"
"""The property that makes us take the index at its word, as Spark does. If a key does have a second
row, that row is then neither found nor replaced.
"""
KEYS_DISTINCT = "hudi.flight.keys.distinct"
"""In the commit of a build or compaction: whether each key in its base files has one location."""
_KEYS_MATCH_COLUMNS = "hudi.flight.keys.spelled"
"""In the commit of a compaction: every record key so far follows from its row's key columns."""

_LOCATION_FIELD = "recordIndexMetadata"
_LOCATION_TYPE = 5
_AS_UUID = 0
_UUID_FILE_ID = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?:-(0|[1-9]\d{0,8}))?")
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_DASHES = [8, 12, 16, 20]
_COMPACTIONS = ("COMPACT", "LOG_COMPACT")
_LOCATION_BITS = 28
"""The low bits of an event's code number its location, and the bits above hold the `KeyEvent`."""


# Locations


def encode_location(schema: str, partition: str, file_id: str, time: str, *, utc: bool) -> bytes:
    """Encode the value for the keys that came to this file group at this time."""
    high, low, number, text = -1, -1, -1, file_id
    if match := _UUID_FILE_ID.fullmatch(file_id):
        bits = uuid.UUID(match[1]).bytes
        high, low = (int.from_bytes(half, signed=True) for half in (bits[:8], bits[8:]))
        number, text = int(match[2] or -1), ""
    location = {
        "partitionName": partition,
        "fileIdHighBits": high,
        "fileIdLowBits": low,
        "fileIndex": number,
        "fileId": text,
        "instantTime": _epoch_ms(time, utc),
        "fileIdEncoding": 0 if match else 1,
    }
    return encode_payload({"type": _LOCATION_TYPE, _LOCATION_FIELD: location}, schema)


def _epoch_ms(time: str, utc: bool) -> int:
    moment = datetime.strptime(time[:17], "%Y%m%d%H%M%S%f")
    return round(moment.replace(tzinfo=UTC if utc else None).timestamp() * 1000)


def decode_locations(fields: Fields, count: int) -> pa.Table:
    """Decode `count` records into the columns `PARTITION` and `FILE_ID`."""

    def field(name: str, data_type: pa.DataType) -> Any:
        return get_field(fields, f"{_LOCATION_FIELD}.{name}", data_type, count)

    high, low, index = (
        field(name, pa.int64()).fill_null(-1)
        for name in ("fileIdHighBits", "fileIdLowBits", "fileIndex")
    )
    suffixes = pc.if_else(pc.less(index, pa.scalar(0)), None, index.cast(pa.string()))
    parts: Any = _format_uuids(high, low), suffixes, "-"
    uuid_ids = pc.binary_join_element_wise(*parts, null_handling="skip")
    is_uuid = pc.equal(field("fileIdEncoding", pa.int64()), pa.scalar(_AS_UUID))
    file_ids = pc.if_else(is_uuid, uuid_ids, field("fileId", pa.string()))
    partitions = field("partitionName", pa.string())
    if file_ids.null_count or partitions.null_count:
        raise ValueError("a record that names no file group")
    return pa.table({PARTITION: partitions, FILE_ID: file_ids})


def _format_uuids(high: Any, low: Any) -> Any:
    data = np.column_stack([high, low]).astype(">i8").view(np.uint8)
    digits = _HEX[np.stack([data >> 4, data & 15], axis=2).reshape(-1, 32)]
    text = np.insert(digits, _DASHES, ord("-"), axis=1)
    return binary_from_lengths(text.ravel(), np.full(len(text), text.shape[1])).cast(pa.string())


# Whether the index is complete


def unindexed_file_groups(config: TableConfig, coverage: IndexCoverage) -> set[FileGroupId] | None:
    """Return the file groups that may hold keys which the index does not show. None means any.

    The index has room for one location of a key, but an insert that did not check may have put the
    key in two. While that insert is in the index's logs, the older location shows too. A compaction
    forgets it, so its base files are trusted only if it recorded that there was no such insert.
    """
    if not (_base_has_distinct_keys(coverage) or config.flag(TRUSTED)):
        return None
    incomplete = [one.commit for one in coverage.logged if one.records < _count_inserts(one.commit)]
    # Spark may take a deleted key that returns for an update. Until a compaction, the logs tell.
    foreign = [one.commit for one in coverage.logged if not _has_exact_counts(config, one.commit)]
    compacted = [one.commit for one in coverage.logged if one.commit.operation in _COMPACTIONS]
    return _file_groups(incomplete) | (_file_groups(foreign) & _file_groups(compacted))


def keys_match_columns(config: TableConfig, coverage: IndexCoverage, history: TableHistory) -> bool:
    """Whether every record key follows from its row's key columns. Spark does not ensure that."""
    return config.flag(TRUSTED) or _has_only_our_writes(coverage, history)


def record_index_completeness(
    view: MetadataView, config: TableConfig, history: TableHistory
) -> dict[str, str]:
    """Return the extra metadata in which a compaction records what is known about the keys.

    Call it under the table's lock, before the compaction begins.
    """
    if RECORD_INDEX not in config.metadata_partitions:
        return {}
    try:
        index = IndexReader(view, history.timeline, RECORD_INDEX)
        coverage = find_coverage(index, history, history.timeline)
    except (CorruptError, UnsupportedError):
        return {}
    if coverage is None or not _base_has_distinct_keys(coverage):
        return {}
    claims = {
        KEYS_DISTINCT: all(_keeps_keys_distinct(config, one) for one in coverage.logged),
        _KEYS_MATCH_COLUMNS: _has_only_our_writes(coverage, history),
    }
    return {name: "true" for name, holds in claims.items() if holds}


def _base_has_distinct_keys(coverage: IndexCoverage) -> bool:
    """Whether no key of the base files had a second location.

    A build that records nothing is Spark's, which fails on a duplicate key. A compaction that
    records nothing proves nothing.
    """
    claim = coverage.base_commit.extra.get(KEYS_DISTINCT) if coverage.base_commit else None
    return claim == "true" or (claim is None and not coverage.is_compacted)


def _has_only_our_writes(coverage: IndexCoverage, history: TableHistory) -> bool:
    if coverage.base_commit and _KEYS_MATCH_COLUMNS in coverage.base_commit.extra:
        return all(one.commit.is_ours or one.commit.is_service for one in coverage.logged)
    commits = list(map(history.commit, history.timeline.commits.values()))
    start = history.timeline.commits.get(history.timeline.start)
    has_whole_history = start is not None and history.commit(start).is_first
    return has_whole_history and all(one.is_ours or one.is_service for one in commits)


def _keeps_keys_distinct(config: TableConfig, logged: LoggedCommit) -> bool:
    """Whether a commit cannot have put a key in a second file group. Ours refuse to."""
    commit = logged.commit
    is_table_wide = config.global_keys or not config.partition_by
    checked_keys = (
        commit.is_ours or commit.is_service or (is_table_wide and commit.operation == "UPSERT")
    )
    is_indexed = logged.records >= _count_inserts(commit) and _has_exact_counts(config, commit)
    return is_indexed and (checked_keys or not _count_inserts(commit))


def _has_exact_counts(config: TableConfig, commit: CommitMetadata) -> bool:
    """Whether a commit knew which keys were new. Spark's logs may settle that only when read."""
    return commit.is_ours or commit.is_service or not config.merge_on_read


def _count_inserts(commit: CommitMetadata) -> int:
    """Count the rows that came into a file group. A compaction reports rows of logs as such."""
    if commit.operation in _COMPACTIONS:
        return 0
    return sum(stat.num_inserts for stat in commit.stats)


def _file_groups(commits: list[CommitMetadata]) -> set[FileGroupId]:
    return {group for commit in commits for group in commit.groups}


# The keys of a write


class KeyEvent(IntEnum):
    """What a write did with a key in one file group.

    The values are bits. Of a key's events, the highest says where it ends up.
    """

    REMOVED = 1
    KEPT = 2
    ADDED = 4


class KeyEvents:
    """Collects the keys that come to and leave the data's file groups, and sorts them.

    Keys are split by the index's file groups, and spill to disk past a memory limit. Several
    threads may `add` at once. Call `sorted_events` once they have all finished.
    """

    def __init__(self, count_groups: Callable[[], int], step_bytes: int) -> None:
        """`count_groups` is asked for the index's number of file groups once there is a key."""
        self.num_groups = 0
        self.nbytes = 0
        self.locations: dict[FileGroupId, int] = {}
        """The data's file groups that have events, each with the number that codes give it."""
        self._count_groups = count_groups
        self._max_held_bytes, self._run_bytes = step_bytes // 2, max(1, step_bytes // 4)
        self._chunks_by_group: dict[int, list[RowChunk]] = {}
        self._file: SpillFile | None = None
        self._lock = threading.Lock()

    @property
    def numbers(self) -> list[int]:
        """The numbers of the index's file groups that have events."""
        return sorted(self._chunks_by_group)

    def add(self, keys: AnyArray, event: KeyEvent, group: FileGroupId) -> None:
        if len(keys) == 0:
            return
        with self._lock:
            self.num_groups = self.num_groups or self._count_groups()
            code = event << _LOCATION_BITS | self.locations.setdefault(group, len(self.locations))
        stored: Any = keys.cast(pa.large_binary())
        stored = single_chunk(stored) if isinstance(stored, pa.ChunkedArray) else stored
        for number, members in group_positions(file_group_numbers(keys, self.num_groups)):
            codes = np.full(len(members), code, np.int32)
            own = stored.take(members)
            (part,) = self.hold(pa.table({"key": own, "code": codes})).parts
            with self._lock:
                self._chunks_by_group.setdefault(number, []).append(part)

    def hold(self, rows: pa.Table) -> RowSet:
        """Hold rows in memory while there is room, and on disk after that."""
        held = RowSet.from_table(rows)
        with self._lock:
            self.nbytes += held.nbytes
            if self.nbytes > self._max_held_bytes:
                self._file = self._file or SpillFile()
        return self._file.spill(held) if self._file else held

    def sorted_events(self, number: int) -> Iterator[pa.Table]:
        """Return the keys and codes for one file group of the index, sorted by key.

        All the events of a key are in the same piece.
        """
        events = RowSet(tuple(self._chunks_by_group.get(number, ())))
        return external_sort_by_key(events, self._run_bytes)


class ResolvedKeys(NamedTuple):
    """What the events of some keys amount to."""

    entries: pa.Table
    """The entries to write: a location for a key that came or moved, and null for one that left."""
    new: Any
    """The keys that were added and not removed anywhere, so that the index should lack them."""
    duplicates: Any
    """The keys that were added twice, or added although they also stayed."""


def resolve_key_events(events: pa.Table, locations: Any) -> ResolvedKeys:
    """Turn sorted events into entries. `locations` has the encoded value of each location."""
    keys, codes = key_column(events), np.asarray(events.column(1))
    is_last = mark_last_of_each_key(events)
    seen = codes >> _LOCATION_BITS
    duplicates = keys[:0]
    if not is_last.all():  # reduce the events of each key to one
        starts = np.flatnonzero(np.append(True, is_last[:-1]))
        arrivals = np.add.reduceat(seen == KeyEvent.ADDED, starts, dtype=np.int64)
        keys, codes = keys.filter(is_last), np.maximum.reduceat(codes, starts)
        seen = np.bitwise_or.reduceat(seen, starts)
        duplicates = keys.filter(arrivals + ((seen & KeyEvent.KEPT) > 0) > 1)

    numbers: Any = pa.array(location_numbers(codes), mask=seen == KeyEvent.REMOVED)
    values = pa.DictionaryArray.from_arrays(numbers, locations, safe=False)
    is_new = seen == KeyEvent.ADDED
    if is_new.all():
        return ResolvedKeys(make_entries(keys, values), keys, duplicates)
    entries = make_entries(keys, values).filter(seen != KeyEvent.KEPT)
    return ResolvedKeys(entries, keys.filter(is_new), duplicates)


def location_numbers(codes: Any) -> Indices:
    """Return the number that `KeyEvents.locations` gives each event's file group."""
    numbers: Indices = np.asarray(codes) & (1 << _LOCATION_BITS) - 1
    return numbers
