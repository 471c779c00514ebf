"""The logs of the record index, which has room for only one place for each key."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.commit.indexing.keys import KeyEvents, settle
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.format.avro_fields import decode_fields
from hudi_flight_engine.metadata.index_files import LogContent, Logs, encode_index_log
from hudi_flight_engine.metadata.keys import RECORD_INDEX
from hudi_flight_engine.metadata.lookup.locations import FILE_ID, PARTITION, locations
from hudi_flight_engine.metadata.standing import Parts, newest_records
from hudi_flight_engine.metadata.values import encode_location
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.timeline.file_system_view import FileGroupId

_SMALL_BYTES = 256 << 10
_FEW_LOOK_UPS_BYTES = 4 << 10
"""Each new key costs a block of the stored index."""


@dataclass
class LocationWriter:
    runtime: Runtime
    reader: SnapshotReader
    """Of the table that the stored index speaks for."""
    events: KeyEvents
    time: str
    schema: str
    doubled: str | None = None
    """A key that turned out to be there twice."""
    has_new_keys: bool = False
    met_stale_entries: bool = False

    def values(self, times: Mapping[FileGroupId, str] | None = None) -> Any:
        """For each place of the events."""
        utc = self.reader.config.utc_timeline
        encoded = [
            encode_location(self.schema, *group, times[group] if times else self.time, utc=utc)
            for group in self.events.places
        ]
        return pa.array(encoded, pa.large_binary())

    def entries(
        self, number: int, values: Any, stored: Callable[[int], Parts] | None = None
    ) -> Iterator[pa.Table]:
        """New keys are looked up in the `stored` parts of their file group."""
        for events in self.events.share(number):
            entries, new, doubled = settle(events, values)
            self.has_new_keys |= len(new) > 0
            if len(doubled):
                self.doubled = doubled[0].as_py().decode()
            if stored and len(new) and self.doubled is None:
                self._look_up(stored(number), new)
            if entries.num_rows:
                yield entries

    def logs(self, stored: Callable[[int], Parts] | None) -> Logs:
        values, events = self.values(), self.events

        def encode(number: int) -> list[LogContent]:
            pieces = self.entries(number, values, stored)
            logs = (encode_index_log(RECORD_INDEX, self.time, one, self.schema) for one in pieces)
            return [self._set_aside(log) for log in logs]

        storage = self.reader.snapshot.state.storage
        is_small = events.nbytes < _SMALL_BYTES
        if stored:
            is_small = storage.is_local and events.nbytes < _FEW_LOOK_UPS_BYTES
        shares = self.runtime.map(encode, events.numbers, storage, self._size, inline=is_small)
        return dict(zip(events.numbers, shares, strict=True))

    def _size(self, _: int) -> int:
        return self.events.nbytes // len(self.events.numbers)

    def _set_aside(self, log: LogContent) -> LogContent:
        if log.size < _SMALL_BYTES:
            return log
        (part,) = self.events.set_aside(pa.table({"log": [log.load()]})).parts
        return replace(log, load=lambda: part.load()[0][0].as_py())

    def _look_up(self, parts: Parts, keys: Any) -> None:
        """Spark's index may have stale entries, so the data has the last word."""
        for schema, cells in newest_records(parts, keys):
            places = locations(decode_fields(cells.values, schema), len(cells.keys))
            found = cells.keys.cast(pa.string())
            for place in places.group_by([PARTITION, FILE_ID]).aggregate([]).to_pylist():
                if (
                    key := self._first_among(found, (place[PARTITION], place[FILE_ID]))
                ) is not None:
                    self.doubled = key
                    return
                self.met_stale_entries = True

    def _first_among(self, keys: Any, group: FileGroupId) -> str | None:
        for one in (one for one in self.reader.snapshot.slices(group[0]) if one.group == group):
            for rows in chain.from_iterable(open_slice(self.reader, one, [RECORD_KEY])):
                if len(live := rows[RECORD_KEY].filter(pc.is_in(rows[RECORD_KEY], keys))):
                    return str(live[0])
        return None


def doubled_key_error(key: str) -> InvalidRequestError:
    return InvalidRequestError(
        f'the key "{key}" would be in the table twice, which its record index cannot say; '
        "upsert it instead, with hoodie.index.type=RECORD_INDEX if keys are to move between "
        "partitions, or drop the index"
    )
