"""The `record_index` partition: the file group of each record key."""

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

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Indices,
    group_positions,
    single_chunk,
)
from hudi_flight_engine.arrow.binary import binary_from_lengths
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.format.avro_fields import Fields, get_field
from hudi_flight_engine.metadata.coverage import IndexCoverage, LoggedCommit, find_coverage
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
from hudi_flight_engine.timeline.history import TableHistory

PARTITION, FILE_ID = "partition", "file_id"

_RECORD = "recordIndexMetadata"
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_DASHES = [8, 12, 16, 20]
_AS_UUID = 0


def decode_locations(fields: Fields, count: int) -> pa.Table:
    def field(name: str, kind: pa.DataType) -> Any:
        return get_field(fields, f"{_RECORD}.{name}", kind, count)

    high, low, index = (
        field(name, pa.int64()).fill_null(-1)
        for name in ("fileIdHighBits", "fileIdLowBits", "fileIndex")
    )
    suffixes = pc.if_else(pc.less(index, pa.scalar(0)), None, index.cast(pa.string()))
    parts: Any = _uuids(high, low), suffixes, "-"
    spelled = pc.binary_join_element_wise(*parts, null_handling="skip")
    is_uuid = pc.equal(field("fileIdEncoding", pa.int64()), pa.scalar(_AS_UUID))
    file_ids = pc.if_else(is_uuid, spelled, field("fileId", pa.string()))
    partitions = field("partitionName", pa.string())
    if file_ids.null_count or partitions.null_count:
        raise ValueError("a record that names no file group")
    return pa.table({PARTITION: partitions, FILE_ID: file_ids})


def _uuids(high: Any, low: Any) -> Any:
    data = np.column_stack([high, low]).astype(">i8").view(np.uint8)
    digits = _HEX[np.stack([data >> 4, data & 15], axis=2).reshape(-1, 32)]
    text = np.insert(digits, _DASHES, ord("-"), axis=1)
    return binary_from_lengths(text.ravel(), np.full(len(text), text.shape[1])).cast(pa.string())


_LOCATION_TYPE = 5

_USUAL_FILE_ID = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?:-(0|[1-9]\d{0,8}))?")


def encode_location(schema: str, partition: str, file_id: str, time: str, *, utc: bool) -> bytes:
    """What the record index says of every key that came to this file group at this time."""
    high, low, number, text = -1, -1, -1, file_id
    if usual := _USUAL_FILE_ID.fullmatch(file_id):
        bits = uuid.UUID(usual[1]).bytes
        high, low = (int.from_bytes(half, signed=True) for half in (bits[:8], bits[8:]))
        number, text = int(usual[2] or -1), ""
    location = {
        "partitionName": partition,
        "fileIdHighBits": high,
        "fileIdLowBits": low,
        "fileIndex": number,
        "fileId": text,
        "instantTime": _epoch_ms(time, utc),
        "fileIdEncoding": 0 if usual else 1,
    }
    return encode_payload({"type": _LOCATION_TYPE, "recordIndexMetadata": location}, schema)


def _epoch_ms(time: str, utc: bool) -> int:
    moment = datetime.strptime(time[:17], "%Y%m%d%H%M%S%f")
    return round(moment.replace(tzinfo=UTC if utc else None).timestamp() * 1000)


# TODO fold into a docstring (metadata.lookup.proof):
# When `record_index` names every file group that holds a key.
#
# It has one place for a key, but an insert that did not look may have put a key in two. While that
# insert is in the index's logs, the older place shows too. A compaction forgets it, so ours say
# whether they can vouch that there was none.


TRUSTED = "hoodie.flight.record.index.trusted"

KEYS_DISTINCT = "hudi.flight.keys.distinct"
_SPELLED = "hudi.flight.keys.spelled"
_COMPACTIONS = ("COMPACT", "LOG_COMPACT")


def unindexed_file_groups(
    config: TableConfig, coverage: IndexCoverage
) -> set[tuple[str, str]] | None:
    """The file groups that may hold keys which the index does not show. None is any of them."""
    if not (_is_vouched_for(coverage) or config.flag(TRUSTED)):
        return None
    lacking = [one.commit for one in coverage.logged if one.records < _new_rows(one.commit)]
    # Spark may take a deleted key that returns for an update. Until a compaction, the logs tell.
    foreign = [one.commit for one in coverage.logged if not _is_safe_merge(config, one.commit)]
    compacted = [one.commit for one in coverage.logged if one.commit.operation in _COMPACTIONS]
    return _groups(lacking) | (_groups(foreign) & _groups(compacted))


def keys_match_columns(config: TableConfig, coverage: IndexCoverage, history: TableHistory) -> bool:
    """Whether every record key is what its row's key columns spell, which Spark does not keep."""
    return config.flag(TRUSTED) or _only_we_wrote(coverage, history)


def record_index_completeness(
    view: MetadataView, config: TableConfig, history: TableHistory
) -> dict[str, str]:
    """For the commit of a compaction that is about to begin. Needs the table's lock."""
    if RECORD_INDEX not in config.metadata_partitions:
        return {}
    try:
        index = IndexReader(view, history.timeline, RECORD_INDEX)
        coverage = find_coverage(index, history, history.timeline)
    except (CorruptError, UnsupportedError):
        return {}
    if coverage is None or not _is_vouched_for(coverage):
        return {}
    claims = {
        KEYS_DISTINCT: all(_keeps_keys_distinct(config, one) for one in coverage.logged),
        _SPELLED: _only_we_wrote(coverage, history),
    }
    return {name: "true" for name, holds in claims.items() if holds}


def _is_vouched_for(coverage: IndexCoverage) -> bool:
    """Spark's build fails on a key that is there twice, and ours then says so."""
    claim = coverage.basis.extra.get(KEYS_DISTINCT) if coverage.basis else None
    return claim == "true" or (claim is None and not coverage.is_compacted)


def _only_we_wrote(coverage: IndexCoverage, history: TableHistory) -> bool:
    if coverage.basis and _SPELLED in coverage.basis.extra:
        return all(one.commit.is_ours or one.commit.is_service for one in coverage.logged)
    commits = list(map(history.commit, history.timeline.commits.values()))
    start = history.timeline.commits.get(history.timeline.start)
    is_whole = start is not None and history.commit(start).is_first
    return is_whole and all(one.is_ours or one.is_service for one in commits)


def _keeps_keys_distinct(config: TableConfig, logged: LoggedCommit) -> bool:
    """Our writes refuse to put a key in a second place."""
    commit = logged.commit
    is_table_wide = config.global_keys or not config.partition_by
    looked = commit.is_ours or commit.is_service or (is_table_wide and commit.operation == "UPSERT")
    is_listed = logged.records >= _new_rows(commit) and _is_safe_merge(config, commit)
    return is_listed and (looked or not _new_rows(commit))


def _is_safe_merge(config: TableConfig, commit: CommitMetadata) -> bool:
    """What Spark's logs do to a key may be settled only when they are read."""
    return commit.is_ours or commit.is_service or not config.merge_on_read


def _new_rows(commit: CommitMetadata) -> int:
    """Those that came into a file group. A compaction counts the rows of logs among them."""
    if commit.operation in _COMPACTIONS:
        return 0
    return sum(stat.num_inserts for stat in commit.stats)


def _groups(commits: list[CommitMetadata]) -> set[tuple[str, str]]:
    return {group for commit in commits for group in commit.groups}


_PLACE_BITS = 28


class KeyEvent(IntEnum):
    """Bits, of which the highest says where a key is in the end."""

    LEFT = 1
    STAYED = 2
    CAME = 4


class ResolvedKeys(NamedTuple):
    """What the events of some keys amount to."""

    entries: pa.Table
    new: Any
    """The keys that came without having left any place, so that the index should lack them."""
    doubled: Any
    """Those that came twice, or to where they stayed."""


class KeyEvents:
    """Several threads may add at once. `share` may be called once they have all finished."""

    def __init__(self, count_groups: Callable[[], int], step_bytes: int) -> None:
        """`count_groups` gives the index's number of file groups, when there is a first key."""
        self.num_groups = 0
        self.nbytes = 0
        self.places: dict[tuple[str, str], int] = {}
        self._count_groups = count_groups
        self._held_bytes, self._run_bytes = step_bytes // 2, max(1, step_bytes // 4)
        self._shares: dict[int, list[RowChunk]] = {}
        self._file: SpillFile | None = None
        self._lock = threading.Lock()

    @property
    def numbers(self) -> list[int]:
        """Those of the index's file groups that have events."""
        return sorted(self._shares)

    def add(self, keys: AnyArray, event: KeyEvent, group: tuple[str, str]) -> None:
        if len(keys) == 0:
            return
        with self._lock:
            self.num_groups = self.num_groups or self._count_groups()
            code = event << _PLACE_BITS | self.places.setdefault(group, len(self.places))
        stored: Any = keys.cast(pa.large_binary())
        stored = single_chunk(stored) if isinstance(stored, pa.ChunkedArray) else stored
        for number, members in group_positions(file_group_numbers(keys, self.num_groups)):
            codes = np.full(len(members), code, np.int32)
            own = stored.take(members)
            (part,) = self.set_aside(pa.table({"key": own, "code": codes})).parts
            with self._lock:
                self._shares.setdefault(number, []).append(part)

    def set_aside(self, rows: pa.Table) -> RowSet:
        """In memory while there is room."""
        held = RowSet.from_table(rows)
        with self._lock:
            self.nbytes += held.nbytes
            if self.nbytes > self._held_bytes:
                self._file = self._file or SpillFile()
        return self._file.spill(held) if self._file else held

    def share(self, number: int) -> Iterator[pa.Table]:
        """Keys and codes, sorted. A piece has all the events of its keys."""
        parts = RowSet(tuple(self._shares.get(number, ())))
        return external_sort_by_key(parts, self._run_bytes)


def resolve_key_events(events: pa.Table, locations: Any) -> ResolvedKeys:
    """`locations` has the index's value for each place."""
    keys, codes, is_last = (
        key_column(events),
        np.asarray(events.column(1)),
        mark_last_of_each_key(events),
    )
    seen = codes >> _PLACE_BITS
    doubled = keys[:0]
    if not is_last.all():
        starts = np.flatnonzero(np.append(True, is_last[:-1]))
        arrivals = np.add.reduceat(seen == KeyEvent.CAME, starts, dtype=np.int64)
        keys, codes = keys.filter(is_last), np.maximum.reduceat(codes, starts)
        seen = np.bitwise_or.reduceat(seen, starts)
        doubled = keys.filter(arrivals + ((seen & KeyEvent.STAYED) > 0) > 1)

    places: Any = pa.array(location_numbers(codes), mask=seen == KeyEvent.LEFT)
    values = pa.DictionaryArray.from_arrays(places, locations, safe=False)
    is_new = seen == KeyEvent.CAME
    if is_new.all():
        return ResolvedKeys(make_entries(keys, values), keys, doubled)
    entries = make_entries(keys, values).filter(seen != KeyEvent.STAYED)
    return ResolvedKeys(entries, keys.filter(is_new), doubled)


def location_numbers(codes: Any) -> Indices:
    places: Indices = np.asarray(codes) & (1 << _PLACE_BITS) - 1
    return places
