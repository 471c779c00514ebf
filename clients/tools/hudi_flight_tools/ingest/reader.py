"""Polls a topic from the offsets that it is given, a window at a time."""

import gc
import logging
import time
from collections.abc import Callable
from itertools import compress
from operator import not_
from typing import Any

import numpy as np
import pyarrow as pa
from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, Message
from confluent_kafka import TopicPartition as Partition

from hudi_flight_tools.ingest.brokers import Brokers
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.settings import Source
from hudi_flight_tools.ingest.window import MESSAGES, Offsets, Window, offsets_after

_WINDOW_BYTES = 64 << 20
_POLL_MESSAGES = 5_000
_POLL_SECONDS = 0.05
_SEEK_ATTEMPTS = 200
_PASSING = (KafkaError._MAX_POLL_EXCEEDED, KafkaError._TRANSPORT, KafkaError._TIMED_OUT)
_MOVED = (
    KafkaError._AUTO_OFFSET_RESET,
    KafkaError._LOG_TRUNCATION,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.UNKNOWN_TOPIC_ID,
)
_log = logging.getLogger(__name__)


def calm_garbage_collector() -> None:
    """For the whole process. By default, each poll's messages set off several collections."""
    gc.set_threshold(10 * _POLL_MESSAGES)


class Reader:
    def __init__(self, brokers: Brokers, source: Source) -> None:
        self._brokers, self._source = brokers, source
        self._consumer = brokers.client(Consumer, {"group.id": source.group or "hudi-flight"})
        self.share: list[int] | None = None
        """The partitions that the group has given it, once it has."""
        self.must_seek = False
        """Its partitions have changed, or its position in one is gone."""
        self.positions: dict[int, int] = {}
        self.exhausted: set[int] = set()
        """The partitions in which it has seen all that it may read, at some time."""
        if source.group:
            self._consumer.subscribe([source.topic], self._on_assign, self._on_revoke)

    def close(self) -> None:
        self._consumer.close()

    def seek(self, offsets: Offsets) -> None:
        """In a group, they must be those of its share."""
        places = [Partition(self._source.topic, *place) for place in offsets.items()]
        self.positions, self.exhausted, self.must_seek = dict(offsets), set(), False
        if self._source.group:
            for place in places:
                self._seek(place)
        else:
            self._consumer.unassign()
            self._consumer.assign(places)

    def poll(self, is_enough: Callable[[], bool]) -> Window:
        batches, size = [], 0
        while size < _WINDOW_BYTES and not self.must_seek:
            polled = self._consumer.consume(_POLL_MESSAGES, _POLL_SECONDS)
            if self.must_seek:
                break  # these may be from either side of the rebalance
            if polled:
                batches.append(self._take(polled))
                size += batches[-1].nbytes
            if is_enough():
                break
        nothing = pa.RecordBatch.from_pylist([], MESSAGES)
        joined = pa.concat_batches([nothing, *batches])  # type: ignore[attr-defined]  # old stubs
        return Window(joined, dict(self.positions))

    def lag(self, offsets: Offsets) -> int:
        """How far these are from the ends that the last fetches told of."""
        lag = 0
        for number, offset in offsets.items():
            place = Partition(self._source.topic, number)
            _, end = self._consumer.get_watermark_offsets(place, cached=True)
            lag += max(end - offset, 0)
        return lag

    def _take(self, polled: list[Any]) -> pa.RecordBatch:
        """`map` over the methods keeps the interpreter out of the loop."""
        errors = list(map(Message.error, polled))
        events = list(compress(polled, errors))
        if events:
            polled = list(compress(polled, map(not_, errors)))
        columns: list[Any] = [
            pa.array(np.fromiter(map(Message.partition, polled), np.int32, len(polled))),
            pa.array(np.fromiter(map(Message.offset, polled), np.int64, len(polled))),
            pa.array(list(map(Message.key, polled)), pa.large_binary()),
            pa.array(list(map(Message.value, polled)), pa.large_binary()),
        ]
        messages = pa.RecordBatch.from_arrays(columns, schema=MESSAGES)
        self.positions |= offsets_after(messages)
        for event in events:
            self._notice(event)
        return messages

    def _notice(self, event: Any) -> None:
        error, partition = event.error(), event.partition()
        if error.code() == KafkaError._PARTITION_EOF:
            if partition in self.positions:
                self.positions[partition] = max(self.positions[partition], event.offset())
                self.exhausted.add(partition)
        elif error.code() in _MOVED:
            self.must_seek = True
        elif error.code() in _PASSING or error.retriable():
            _log.warning("%s", self._brokers.explain(error))
        else:
            # librdkafka may go on past a batch that it cannot read.
            raise IngestError(f'cannot read "{self._source.topic}": {self._brokers.explain(error)}')

    def _seek(self, place: Partition) -> None:
        """A partition that was only just assigned cannot seek yet."""
        for _ in range(_SEEK_ATTEMPTS):
            try:
                self._consumer.seek(place)
                return
            except KafkaException as failure:
                error = failure.args[0]
                if error.code() != KafkaError._STATE:
                    break
            time.sleep(_POLL_SECONDS)
        reason = self._brokers.explain(error)
        raise IngestError(f"cannot seek in {place.topic} partition {place.partition}: {reason}")

    def _on_assign(self, consumer: Consumer, places: list[Partition]) -> None:
        self.share, self.must_seek = [place.partition for place in places], True
        consumer.assign([Partition(one.topic, one.partition, OFFSET_END) for one in places])

    def _on_revoke(self, consumer: Consumer, _: list[Partition]) -> None:
        self.share, self.must_seek = None, True
        consumer.unassign()
