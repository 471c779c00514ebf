"""Copies a Kafka topic into a table, exactly once.

The table holds the offsets, and Kafka is told none. So the consumer seeks to the table's offsets
when it starts, and again whenever they may differ from its own. `sink.ChangeSink` does the rest.
"""

from __future__ import annotations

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
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from hudi_flight_tools.ingest.connection import Connect, IngestLifecycle, ReconnectingClient
from hudi_flight_tools.ingest.errors import IngestError, OffsetsMovedError
from hudi_flight_tools.ingest.options import KafkaOptions, SinkOptions
from hudi_flight_tools.ingest.sink import (
    MESSAGE_SCHEMA,
    ChangeSink,
    DecodedEarly,
    MessageWindow,
    Offsets,
    StreamId,
    offsets_after,
)

_Result = TypeVar("_Result")

_WINDOW_BYTES = 32 << 20
"""Larger windows overlap less, and each takes its memory fresh from the system."""
_POLL_MESSAGES = 5_000
_POLL_SECONDS = 0.05
_SEEK_ATTEMPTS = 200
_REQUEST_SECONDS = 5
_PROGRESS_SECONDS = 10

_DEFAULT_CONFIG = {
    "client.id": "hudi-flight",
    "isolation.level": "read_committed",
    "enable.metrics.push": "false",
    "fetch.queue.backoff.ms": "10",  # by default, a full queue stops fetching for a second
}
_FIXED_CONFIG = {
    "enable.auto.commit": "false",
    "enable.auto.offset.store": "false",
    "auto.offset.reset": "error",
    "enable.partition.eof": "true",
    "group.protocol": "classic",
    "partition.assignment.strategy": "range",
}
_SECRET_OPTION = re.compile(r"password|secret|passphrase|token|jaas|\.pem$|oauthbearer\.config")

_FATAL_ADMIN_ERRORS = (
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
)
_TRANSIENT_ERRORS = (KafkaError._MAX_POLL_EXCEEDED, KafkaError._TRANSPORT, KafkaError._TIMED_OUT)
_POSITION_LOST_ERRORS = (
    KafkaError._AUTO_OFFSET_RESET,
    KafkaError._LOG_TRUNCATION,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.UNKNOWN_TOPIC_ID,
)
_log = logging.getLogger(__name__)


def ingest_topic(
    connect: Connect, kafka: KafkaOptions, target: SinkOptions, lifecycle: IngestLifecycle
) -> None:
    """Copy messages until `lifecycle` is stopped or, with `stop_at_end`, the topic is read."""
    admin = _TopicAdmin(kafka, lifecycle)
    with (
        closing(ReconnectingClient(connect, lifecycle)) as client,
        closing(_TopicConsumer(kafka)) as consumer,
        ThreadPoolExecutor(2, "sink") as executor,
    ):
        try:
            sink = ChangeSink(client, target)
            _ConsumerLoop(kafka, admin, consumer, sink, executor, lifecycle).run()
        except KafkaException as error:
            raise IngestError(f"Kafka failed: {_describe_error(error.args[0], kafka)}") from None
        finally:
            lifecycle.stop()  # or an error would wait for a commit that waits for the server


def raise_gc_threshold() -> None:
    """Make the whole process collect garbage less often. Each poll would set off several runs."""
    gc.set_threshold(10 * _POLL_MESSAGES)


class _ConsumerLoop:
    """Polls one window of messages while other threads decode and commit the windows before it."""

    def __init__(
        self,
        options: KafkaOptions,
        admin: _TopicAdmin,
        consumer: _TopicConsumer,
        sink: ChangeSink,
        executor: ThreadPoolExecutor,
        lifecycle: IngestLifecycle,
    ) -> None:
        self._options, self._admin, self._consumer = options, admin, consumer
        self._sink, self._executor, self._lifecycle = sink, executor, lifecycle
        self._topic, self._partitions = admin.describe()
        self._progress = _ProgressLog(sink, consumer)
        self._pending_commit: Future[Offsets] | None = None
        self._committed: Offsets = {}
        self._stop_offsets: dict[int, int] = {}
        """For `stop_at_end`, where each partition ended when this consumer first came to it."""

    def run(self) -> None:
        self._seek_to_table_offsets()
        self._lifecycle.has_started = True
        while True:
            try:
                window = self._poll_window()
                decoding = self._executor.submit(self._sink.decode_early, window)
                is_last = self._is_finished()
                self._wait_for_commit()
                # Asked after polling: a topic that was recreated meanwhile has other messages.
                is_same_topic = self._admin.describe() == (self._topic, self._partitions)
                must_seek = self._consumer.must_seek or not is_same_topic
                if is_same_topic:
                    self._pending_commit = self._executor.submit(self._commit, window, decoding)
                if is_last or must_seek:
                    self._wait_for_commit()
                if must_seek and not self._lifecycle.is_stopping:
                    self._seek_to_table_offsets()
                elif is_last:
                    break
            except OffsetsMovedError as error:
                _log.warning("%s; going on from the table's offsets", error)
                self._seek_to_table_offsets()
        self._progress.log_total(self._committed)

    def _seek_to_table_offsets(self) -> None:
        topic, self._partitions = self._admin.describe()
        if topic != self._topic:
            self._topic, self._stop_offsets = topic, {}
        assigned = (self._consumer.assigned or []) if self._options.group else self._partitions
        writers = self._sink.resume(topic, len(self._partitions))
        ranges = self._admin.list_offsets(assigned)  # second, so that no stored offset is newer
        self._committed, losses = find_start_offsets(
            topic, ranges, writers, skip_lost=self._options.skip_lost
        )
        for loss in losses:
            _log.warning("%s", loss)
        ends = {partition: offsets.end for partition, offsets in ranges.items()}
        self._stop_offsets = ends | self._stop_offsets
        self._consumer.seek(self._committed)
        if self._committed:
            starts = ", ".join(f"{partition} at {at}" for partition, at in self._committed.items())
            _log.info("reading %s partition %s", topic.name, starts)

    def _poll_window(self) -> MessageWindow:
        """Poll until the window is full, or a commit is due and the previous one is done."""
        due = time.monotonic() + self._options.commit_seconds
        batches, size = [pa.RecordBatch.from_pylist([], MESSAGE_SCHEMA)], 0
        while size < _WINDOW_BYTES and not self._consumer.must_seek:
            if (batch := self._consumer.poll()) is not None:
                batches.append(batch)
                size += batch.nbytes
            if self._pending_commit and self._pending_commit.done():
                self._wait_for_commit()
            self._progress.log_if_due(self._committed)
            if self._is_finished() or (time.monotonic() >= due and not self._pending_commit):
                break
        messages = pa.concat_batches(batches)  # type: ignore[attr-defined]  # old stubs
        return MessageWindow(messages, dict(self._consumer.positions))

    def _is_finished(self) -> bool:
        consumer = self._consumer
        if self._lifecycle.is_stopping:
            return True
        if not self._options.stop_at_end or (self._options.group and consumer.assigned is None):
            return False
        return not consumer.must_seek and all(
            partition in consumer.reached_end or offset >= self._stop_offsets[partition]
            for partition, offset in consumer.positions.items()
        )

    def _commit(self, window: MessageWindow, decoding: Future[DecodedEarly | None]) -> Offsets:
        self._sink.store(window, decoding.result())
        return window.end_offsets

    def _wait_for_commit(self) -> None:
        pending, self._pending_commit = self._pending_commit, None
        if pending:
            self._committed = pending.result()


class OffsetRange(NamedTuple):
    """The offsets that a partition holds now, from `start` up to but not including `end`."""

    start: int
    end: int


def find_start_offsets(
    topic: StreamId,
    ranges: Mapping[int, OffsetRange],
    writers: Mapping[str, int],
    *,
    skip_lost: bool,
) -> tuple[dict[int, int], list[str]]:
    """Return where to read each partition from, and a line for each loss of unread messages.

    A loss is an error unless `skip_lost` is set.
    """
    stored, losses = topic.offsets_in(writers), []
    if topic.was_recreated(writers):
        losses.append(f'the table was fed by another topic "{topic.name}", since deleted')
    for partition, (start, end) in ranges.items():
        offset, place = stored.get(partition, start), f"{topic.name} partition {partition}"
        if offset > end:
            raise IngestError(
                f"the table has {place} up to offset {offset}, but it ends at {end}: "
                "the brokers have lost messages that the table holds"
            )
        if offset < start:
            losses.append(f"{place} lost offsets {offset} to {start - 1} before they were read")
    if losses and not skip_lost:
        advice = "--skip-lost goes on from the earliest message that is left"
        raise IngestError("; ".join([*losses, advice]))
    starts = {partition: max(stored.get(partition, 0), r.start) for partition, r in ranges.items()}
    return starts, losses


class _TopicConsumer:
    """Reads a topic as Arrow batches, from the offsets that it is told to seek to."""

    def __init__(self, options: KafkaOptions) -> None:
        self._options = options
        self._consumer = _open_client(
            Consumer, options, {"group.id": options.group or "hudi-flight"}
        )
        self.assigned: list[int] | None = None
        """In a consumer group, the partitions that the group has given it, once it has."""
        self.must_seek = False
        """Its partitions have changed, or its position in one of them is gone."""
        self.positions: dict[int, int] = {}
        self.reached_end: set[int] = set()
        """The partitions in which it has, at some time, seen all that it may read."""
        if options.group:
            self._consumer.subscribe([options.topic], self._on_assign, self._on_revoke)

    def close(self) -> None:
        self._consumer.close()

    def seek(self, offsets: Offsets) -> None:
        """Go to these offsets. In a group, they must be those of the assigned partitions."""
        targets = [TopicPartition(self._options.topic, *each) for each in offsets.items()]
        self.positions, self.reached_end, self.must_seek = dict(offsets), set(), False
        if self._options.group:
            for target in targets:
                self._seek_partition(target)
        else:
            self._consumer.unassign()
            self._consumer.assign(targets)

    def poll(self) -> pa.RecordBatch | None:
        """Wait briefly for messages, and move `positions` past them."""
        polled: list[Any] = self._consumer.consume(_POLL_MESSAGES, _POLL_SECONDS)
        if self.must_seek or not polled:  # after a rebalance, they may be from either side of it
            return None
        # `map` over the methods keeps the interpreter out of the loops.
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
            self._handle_event(event)
        return messages

    def count_lag(self, offsets: Offsets) -> int:
        """Count the messages between these offsets and the ends that the last fetches reported."""
        lag = 0
        for partition, offset in offsets.items():
            target = TopicPartition(self._options.topic, partition)
            _, end = self._consumer.get_watermark_offsets(target, cached=True)
            lag += max(end - offset, 0)
        return lag

    def _handle_event(self, event: Any) -> None:
        """Handle an error or the end of a partition, which librdkafka delivers as messages."""
        error, partition = event.error(), event.partition()
        if error.code() == KafkaError._PARTITION_EOF:
            if partition in self.positions:
                self.positions[partition] = max(self.positions[partition], event.offset())
                self.reached_end.add(partition)
        elif error.code() in _POSITION_LOST_ERRORS:
            self.must_seek = True
        elif error.code() in _TRANSIENT_ERRORS or error.retriable():
            _log.warning("%s", _describe_error(error, self._options))
        else:
            # librdkafka may go on past a batch that it cannot read.
            cause = _describe_error(error, self._options)
            raise IngestError(f'cannot read "{self._options.topic}": {cause}')

    def _seek_partition(self, target: TopicPartition) -> None:
        """Seek, and wait if need be: a partition that was only just assigned cannot seek yet."""
        for _ in range(_SEEK_ATTEMPTS):
            try:
                self._consumer.seek(target)
                return
            except KafkaException as failure:
                error = failure.args[0]
                if error.code() != KafkaError._STATE:
                    break
            time.sleep(_POLL_SECONDS)
        cause = _describe_error(error, self._options)
        raise IngestError(f"cannot seek in {target.topic} partition {target.partition}: {cause}")

    def _on_assign(self, consumer: Consumer, targets: list[TopicPartition]) -> None:
        self.assigned, self.must_seek = [target.partition for target in targets], True
        consumer.assign([TopicPartition(one.topic, one.partition, OFFSET_END) for one in targets])

    def _on_revoke(self, consumer: Consumer, _: list[TopicPartition]) -> None:
        self.assigned, self.must_seek = None, True
        consumer.unassign()


class _TopicAdmin:
    """Asks the brokers about the topic, and retries while they are away."""

    def __init__(self, options: KafkaOptions, lifecycle: IngestLifecycle) -> None:
        self._options, self._lifecycle = options, lifecycle
        # Its warnings would only repeat the consumer's, and say that it is not a consumer.
        self._admin = _open_client(AdminClient, options, {"log_level": 2})

    def describe(self) -> tuple[StreamId, list[int]]:
        """Return the topic's identity and its partitions, as they are now."""
        name = self._options.topic

        def request() -> Any:
            topics = TopicCollection([name])
            answers = self._admin.describe_topics(topics, request_timeout=_REQUEST_SECONDS)
            return answers[name].result()

        topic = self._retry(request)
        partitions = sorted(partition.id for partition in topic.partitions)
        return StreamId("kafka", name, str(topic.topic_id)), partitions

    def list_offsets(self, partitions: Iterable[int]) -> dict[int, OffsetRange]:
        targets = [TopicPartition(self._options.topic, partition) for partition in partitions]

        def request(which: OffsetSpec) -> dict[int, int]:
            answers = self._admin.list_offsets(
                dict.fromkeys(targets, which),
                isolation_level=IsolationLevel.READ_UNCOMMITTED,
                request_timeout=_REQUEST_SECONDS,
            )
            return {one.partition: answer.result().offset for one, answer in answers.items()}

        if not targets:
            return {}
        spec: Any = OffsetSpec  # it has no types
        starts = self._retry(lambda: request(spec.earliest()))
        ends = self._retry(lambda: request(spec.latest()))
        return {partition: OffsetRange(at, ends[partition]) for partition, at in starts.items()}

    def _retry(self, request: Callable[[], _Result]) -> _Result:
        options, delays = self._options, self._lifecycle.retry_delays()
        while True:
            try:
                return request()
            except KafkaException as failure:
                error = failure.args[0]
            cause = _describe_error(error, options)
            problem = f'topic "{options.topic}" at {options.brokers}: {cause}'
            if error.code() in _FATAL_ADMIN_ERRORS or (delay := next(delays, None)) is None:
                raise IngestError(problem)
            _log.warning("%s; trying again", problem)
            time.sleep(delay)


def _open_client(
    client_class: Callable[[dict[str, Any]], _Result], options: KafkaOptions, extra: dict[str, Any]
) -> _Result:
    for name in options.options:
        if name.removeprefix("topic.") in _FIXED_CONFIG:
            raise IngestError(f"the option {name} cannot be set: the offsets depend on it")
    config = {"bootstrap.servers": options.brokers} | _DEFAULT_CONFIG | _FIXED_CONFIG | extra
    try:
        return client_class(config | dict(options.options))
    except (KafkaException, TypeError, ValueError) as error:
        raise IngestError(f"bad Kafka option: {_describe_error(error.args[0], options)}") from None


def _describe_error(error: object, options: KafkaOptions) -> str:
    """Return the text of an error from librdkafka, with the user's secrets hidden."""
    text = error.str() if isinstance(error, KafkaError) else str(error)
    for name, value in options.options.items():
        if value and _SECRET_OPTION.search(name):
            text = text.replace(value, "***")
    return text


class _ProgressLog:
    """Logs the rate and the lag every ten seconds, and the totals at the end."""

    def __init__(self, sink: ChangeSink, consumer: _TopicConsumer) -> None:
        self._sink, self._consumer = sink, consumer
        self._started = self._logged_at = time.monotonic()
        self._logged_count = 0

    def log_if_due(self, committed: Offsets) -> None:
        now, count = time.monotonic(), self._sink.num_messages
        if now - self._logged_at >= _PROGRESS_SECONDS:
            rate = (count - self._logged_count) / (now - self._logged_at)
            _log.info("%s", self._format(rate, committed))
            self._logged_at, self._logged_count = now, count

    def log_total(self, committed: Offsets) -> None:
        seconds = time.monotonic() - self._started
        rate = self._sink.num_messages / seconds
        _log.info("done in %.2f s: %s", seconds, self._format(rate, committed))

    def _format(self, rate: float, committed: Offsets) -> str:
        count, dead = self._sink.num_messages, self._sink.num_dead_letters
        line = (
            f"{count:,} messages, {rate:,.0f} a second, lag {self._consumer.count_lag(committed):,}"
        )
        return f"{line}, dead letters {dead:,}" if dead else line
