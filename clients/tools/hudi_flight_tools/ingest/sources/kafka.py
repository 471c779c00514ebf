"""Copies a Kafka topic into a table."""

import gc
import logging
import re
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import compress
from operator import not_
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from confluent_kafka import (
    OFFSET_END,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
)
from confluent_kafka import TopicPartition as Partition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from hudi_flight_tools.ingest.connection import Connect, IngestLifecycle, ReconnectingClient
from hudi_flight_tools.ingest.errors import IngestError, OffsetsMovedError
from hudi_flight_tools.ingest.options import KafkaOptions, SinkOptions
from hudi_flight_tools.ingest.sink import (
    MESSAGE_SCHEMA,
    ChangeSink,
    MessageWindow,
    Offsets,
    StreamId,
    offsets_after,
)

_SKIP = "--skip-lost goes on from the earliest message that is left"


class OffsetRange(NamedTuple):
    """The offsets that a partition has now, less `end`."""

    start: int
    end: int


def find_start_offsets(
    topic: StreamId,
    spans: Mapping[int, OffsetRange],
    writers: Mapping[str, int],
    *,
    skip_lost: bool,
) -> tuple[dict[int, int], list[str]]:
    """Where to read each partition from, and what is lost by that."""
    stored, losses = topic.offsets_in(writers), []
    if topic.replaces_one_in(writers):
        losses.append(f'the table was fed by another topic "{topic.name}", since deleted')
    for partition, (start, end) in spans.items():
        offset, place = stored.get(partition, start), f"{topic.name} partition {partition}"
        if offset > end:
            raise IngestError(
                f"the table has {place} up to offset {offset}, but it ends at {end}: "
                "the brokers have lost messages that the table holds"
            )
        if offset < start:
            losses.append(f"{place} lost offsets {offset} to {start - 1} before they were read")
    if losses and not skip_lost:
        raise IngestError("; ".join([*losses, _SKIP]))
    return {
        number: max(stored.get(number, 0), span.start) for number, span in spans.items()
    }, losses


Result = TypeVar("Result")

_DEFAULTS = {
    "client.id": "hudi-flight",
    "isolation.level": "read_committed",
    "enable.metrics.push": "false",
    "fetch.queue.backoff.ms": "10",  # by default, a full queue stops fetching for a second
}
_FIXED = {
    "enable.auto.commit": "false",
    "enable.auto.offset.store": "false",
    "auto.offset.reset": "error",
    "enable.partition.eof": "true",
    "group.protocol": "classic",
    "partition.assignment.strategy": "range",
}
_SECRET = re.compile(r"password|secret|passphrase|token|jaas|\.pem$|oauthbearer\.config")
_FINAL = (
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
)
_REQUEST_SECONDS = 5
_log = logging.getLogger(__name__)


class Brokers:
    def __init__(self, source: KafkaOptions, patience: IngestLifecycle) -> None:
        for name in source.options:
            if name.removeprefix("topic.") in _FIXED:
                raise IngestError(f"the option {name} cannot be set: the offsets depend on it")
        self._source, self._patience = source, patience
        # Its warnings would be the consumer's again, and that it is not a consumer.
        self._admin = self.client(AdminClient, {"log_level": 2})

    def client(self, make: Callable[[dict[str, Any]], Result], given: dict[str, Any]) -> Result:
        servers = {"bootstrap.servers": self._source.brokers}
        try:
            return make(servers | _DEFAULTS | _FIXED | given | dict(self._source.options))
        except (KafkaException, TypeError, ValueError) as error:
            raise IngestError(f"bad Kafka option: {self.explain(error.args[0])}") from None

    def explain(self, error: object) -> str:
        text = error.str() if isinstance(error, KafkaError) else str(error)
        for name, value in self._source.options.items():
            if value and _SECRET.search(name):
                text = text.replace(value, "***")
        return text

    def describe(self) -> tuple[StreamId, list[int]]:
        """The topic as it is now, and its partitions."""
        name = self._source.topic

        def ask() -> Any:
            topics = TopicCollection([name])
            answers = self._admin.describe_topics(topics, request_timeout=_REQUEST_SECONDS)
            return answers[name].result()

        found = self._ask(ask)
        return StreamId(name, str(found.topic_id)), sorted(one.id for one in found.partitions)

    def spans(self, partitions: Iterable[int]) -> dict[int, OffsetRange]:
        wanted = [Partition(self._source.topic, number) for number in partitions]

        def ask(which: OffsetSpec) -> dict[int, int]:
            answers = self._admin.list_offsets(
                dict.fromkeys(wanted, which),
                isolation_level=IsolationLevel.READ_UNCOMMITTED,
                request_timeout=_REQUEST_SECONDS,
            )
            return {one.partition: answer.result().offset for one, answer in answers.items()}

        if not wanted:
            return {}
        spec: Any = OffsetSpec  # it has no types
        starts = self._ask(lambda: ask(spec.earliest()))
        ends = self._ask(lambda: ask(spec.latest()))
        return {number: OffsetRange(start, ends[number]) for number, start in starts.items()}

    def _ask(self, question: Callable[[], Result]) -> Result:
        pauses = self._patience.pauses()
        while True:
            try:
                return question()
            except KafkaException as failure:
                error = failure.args[0]
            problem = (
                f'topic "{self._source.topic}" at {self._source.brokers}: {self.explain(error)}'
            )
            pause = None if error.code() in _FINAL else next(pauses, None)
            if pause is None:
                raise IngestError(problem)
            _log.warning("%s; trying again", problem)
            time.sleep(pause)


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


def raise_gc_threshold() -> None:
    """For the whole process. By default, each poll's messages set off several collections."""
    gc.set_threshold(10 * _POLL_MESSAGES)


class Reader:
    def __init__(self, brokers: Brokers, source: KafkaOptions) -> None:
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

    def poll(self, is_enough: Callable[[], bool]) -> MessageWindow:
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
        nothing = pa.RecordBatch.from_pylist([], MESSAGE_SCHEMA)
        joined = pa.concat_batches([nothing, *batches])  # type: ignore[attr-defined]  # old stubs
        return MessageWindow(joined, dict(self.positions))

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
        messages = pa.RecordBatch.from_arrays(columns, schema=MESSAGE_SCHEMA)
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


_EVERY_SECONDS = 10


class Progress:
    def __init__(self, sink: ChangeSink) -> None:
        self._sink = sink
        self._started = self._shown_at = time.monotonic()
        self._shown_count = 0

    def show(self, lag: Callable[[], int]) -> None:
        """If it is time. The rate is that since the last line."""
        now, count = time.monotonic(), self._sink.num_messages
        if now - self._shown_at >= _EVERY_SECONDS:
            _log.info("%s", self._line((count - self._shown_count) / (now - self._shown_at), lag()))
            self._shown_at, self._shown_count = now, count

    def finish(self, lag: int) -> None:
        seconds = time.monotonic() - self._started
        _log.info("done in %.2f s: %s", seconds, self._line(self._sink.num_messages / seconds, lag))

    def _line(self, rate: float, lag: int) -> str:
        count, dead = self._sink.num_messages, self._sink.num_dead_letters
        line = f"{count:,} messages, {rate:,.0f} a second, lag {lag:,}"
        return f"{line}, dead letters {dead:,}" if dead else line


def ingest_topic(
    connect: Connect, source: KafkaOptions, target: SinkOptions, patience: IngestLifecycle
) -> None:
    """Returns once `patience` is told to stop, or at the topic's end if that was asked for."""
    brokers = Brokers(source, patience)
    with (
        closing(ReconnectingClient(connect, patience)) as link,
        closing(Reader(brokers, source)) as reader,
        ThreadPoolExecutor(1, "store") as storing,
    ):
        try:
            _Pump(source, brokers, reader, ChangeSink(link, target), storing, patience).run()
        except KafkaException as error:
            raise IngestError(f"Kafka failed: {brokers.explain(error.args[0])}") from None
        finally:
            patience.stop()  # or an error would wait on a commit that waits on the server


class _Pump:
    def __init__(
        self,
        source: KafkaOptions,
        brokers: Brokers,
        reader: Reader,
        sink: ChangeSink,
        storing: ThreadPoolExecutor,
        patience: IngestLifecycle,
    ) -> None:
        self._source, self._brokers, self._reader = source, brokers, reader
        self._sink, self._storing, self._patience = sink, storing, patience
        self._topic, self._partitions = brokers.describe()
        self._progress = Progress(sink)
        self._pending: Future[Offsets] | None = None
        self._committed: Offsets = {}
        self._ends: dict[int, int] = {}
        """Of the partitions, when it first came to them."""

    def run(self) -> None:
        self._seek()
        self._patience.has_started = True
        while True:
            try:
                if self._step():
                    break
            except OffsetsMovedError as error:
                _log.warning("%s; going on from the table's offsets", error)
                self._seek()
        self._progress.finish(self._reader.lag(self._committed))

    def _step(self) -> bool:
        """Returns whether all is done."""
        due = time.monotonic() + self._source.commit_seconds
        window = self._reader.poll(lambda: self._is_enough(due))
        is_last = self._is_last()
        self._settle()
        # Asked after polling: a topic that was made again meanwhile has other messages there.
        is_same = self._brokers.describe() == (self._topic, self._partitions)
        must_seek = self._reader.must_seek or not is_same
        if is_same:
            self._pending = self._storing.submit(self._store, window)
        if is_last or must_seek:
            self._settle()
        if must_seek and not self._patience.is_stopping:
            self._seek()
            return False
        return is_last

    def _is_enough(self, due: float) -> bool:
        if self._pending and self._pending.done():
            self._settle()
        self._progress.show(lambda: self._reader.lag(self._committed))
        return self._is_last() or (time.monotonic() >= due and not self._pending)

    def _is_last(self) -> bool:
        reader = self._reader
        if self._patience.is_stopping:
            return True
        if not self._source.stop_at_end or (self._source.group and reader.share is None):
            return False
        return not reader.must_seek and all(
            number in reader.exhausted or offset >= self._ends[number]
            for number, offset in reader.positions.items()
        )

    def _store(self, window: MessageWindow) -> Offsets:
        self._sink.store(window)
        return window.ends

    def _settle(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self._committed = pending.result()

    def _seek(self) -> None:
        topic, self._partitions = self._brokers.describe()
        if topic != self._topic:
            self._topic, self._ends = topic, {}
        share = (self._reader.share or []) if self._source.group else self._partitions
        writers = self._sink.resume(topic, len(self._partitions))
        spans = self._brokers.spans(share)  # second, so that no stored offset is newer
        self._committed, losses = find_start_offsets(
            topic, spans, writers, skip_lost=self._source.skip_lost
        )
        for loss in losses:
            _log.warning("%s", loss)
        self._ends = {number: span.end for number, span in spans.items()} | self._ends
        self._reader.seek(self._committed)
        if self._committed:
            places = ", ".join(f"{number} at {at}" for number, at in self._committed.items())
            _log.info("reading %s partition %s", topic.name, places)
