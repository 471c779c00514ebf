"""The key index of the small logs at the end of a file slice, which frequent commits leave.

A `KeyRun` for each would cost more to build and to search than its few keys do. So they share one
cache entry, to which a look-up adds only the logs that are new. Its hashes are left unsorted, and
are each looked for among the keys sought.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.binary import Hashes
from hudi_flight_engine.read.key_index import get_block_versions, hash_keys
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.written_keys import SMALL_LOG_BYTES, take_written_log
from hudi_flight_engine.timeline.file_system_view import FileSlice, LogFile


@dataclass(frozen=True)
class SmallLogs:
    """The versions in the last logs of a slice, in written order."""

    logs: tuple[LogFile, ...]
    """All the slice's logs."""
    counts: tuple[int, ...]
    """How many versions each of the small ones has."""
    versions: pa.Table
    hashes: Hashes

    @property
    def start(self) -> int:
        """The position of the first small log. Those before it are indexed in runs."""
        return len(self.logs) - len(self.counts)

    @property
    def nbytes(self) -> int:
        return self.versions.get_total_buffer_size() + self.hashes.nbytes

    def first(self, num_logs: int) -> SmallLogs:
        """Return the index as it was when the slice had this many logs."""
        if num_logs == len(self.logs):
            return self
        counts = self.counts[: num_logs - self.start]
        end = sum(counts)
        return SmallLogs(self.logs[:num_logs], counts, self.versions[:end], self.hashes[:end])


def index_small_logs(reader: SnapshotReader, file_slice: FileSlice) -> SmallLogs | None:
    """Return the index of the slice's last logs, or None if the very last is not small."""
    logs, snapshot = file_slice.logs, reader.snapshot
    if not (logs and _is_small(logs[-1])):
        return None
    # In version 6, a slice of the past may have the logs of later commits.
    if not (snapshot.is_latest or all(snapshot.sees(time) for one in logs for time in one.writers)):
        return None
    key = "small logs", logs[0].path, reader.versions_cache_key
    known: SmallLogs | None = reader.cache.find(key)
    if known and known.start < len(logs) and known.logs[: len(logs)] == logs:
        return known.first(len(logs))
    if known and known.logs != logs[: len(known.logs)]:
        known = None
    new = logs[len(known.logs) if known else 0 :]
    if not (added := _read_last_small_logs(reader, new)):
        return None
    index = _extend(known if len(added) == len(new) else None, logs, added)
    reader.cache.put(key, index, logs[0])
    return index


def _is_small(log: LogFile) -> bool:
    return log.size <= SMALL_LOG_BYTES and len(log.writers) == 1


def _read_last_small_logs(reader: SnapshotReader, logs: Sequence[LogFile]) -> list[pa.Table]:
    """Return the versions in each of the last logs, back to one that is large or not plain."""
    written = {log: take_written_log(reader, log) for log in takewhile(_is_small, reversed(logs))}
    others = reader.decoder.fetch_contents([log for log, kept in written.items() if kept is None])
    contents, found = iter(others), []
    for versions in written.values():
        if versions is None:
            if not (stored := next(contents)).is_plain:
                break
            versions = pa.concat_tables(get_block_versions(reader, one) for one in stored.blocks)
        found.append(versions)
    return found[::-1]


def _extend(known: SmallLogs | None, logs: tuple[LogFile, ...], added: list[pa.Table]) -> SmallLogs:
    """Add the versions of the last `logs` to an index of those before them, or start a new one."""
    versions = added[0] if len(added) == 1 else pa.concat_tables(added)
    hashes, counts = hash_keys(versions), tuple(map(len, added))
    if known:
        versions = pa.concat_tables([known.versions, versions])
        hashes, counts = np.concatenate([known.hashes, hashes]), known.counts + counts
    return SmallLogs(logs, counts, versions.combine_chunks(), hashes)
