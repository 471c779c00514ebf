"""Copies Kafka topics into tables, exactly once.

The tables hold the offsets, and Kafka is told none. So the consumer seeks to the tables' offsets
when it starts, and again whenever they may differ from its own. One consumer reads all the topics,
and each topic has a `sink.ChangeSink`, which does the rest.
"""

from __future__ import annotations

import gc
import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import compress
from operator import not_
from typing import Any

import numpy as np
import pyarrow as pa
from confluent_kafka import (
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from hudi_flight_engine.spi import group_positions
from hudi_flight_tools.ingest.connection import Connect, IngestLifecycle, ReconnectingClient
from hudi_flight_tools.ingest.decoding.schema_registry import SchemaRegistry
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
from hudi_flight_tools.ingest.sources.kafka_topics import (
    OffsetRange,
    Topic,
    TopicAdmin,
    describe_error,
    name_tables,
    open_client,
)

TopicOffsets = Mapping[str, Offsets]
"""By topic and partition, the offset to read next."""
_DecodedWindows = Mapping[str, DecodedEarly | None]

_WINDOW_BYTES = 32 << 20
"""Larger windows overlap less, and each takes its memory fresh from the system."""
_POLL_MESSAGES = 5_000
_POLL_SECONDS = 0.05
_SEEK_ATTEMPTS = 200
_PROGRESS_SECONDS = 10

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


def ingest_topics(
    connect: Connect, kafka: KafkaOptions, target: SinkOptions, lifecycle: IngestLifecycle
) -> None:
    """Copy messages until `lifecycle` is stopped or, with `stop_at_end`, the topics are read.

    `target.table` is a template, from which `name_tables` gives each topic its table.
    """
    registry = None
    if kafka.schema_registry:
        registry = SchemaRegistry(kafka.schema_registry, lifecycle.retry_delays)
        registry.check_reachable()
    admin = TopicAdmin(kafka, lifecycle)
    with (
        closing(ReconnectingClient(connect, lifecycle)) as client,
        closing(_TopicConsumer(kafka)) as consumer,
        ThreadPoolExecutor(2, "sink") as executor,
    ):
        try:
            sinks = _TopicSinks(client, target, registry)
            _ConsumerLoop(kafka, admin, consumer, sinks, executor, lifecycle).run()
        except KafkaException as error:
            raise IngestError(f"Kafka failed: {describe_error(error.args[0], kafka)}") from None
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
        admin: TopicAdmin,
        consumer: _TopicConsumer,
        sinks: _TopicSinks,
        executor: ThreadPoolExecutor,
        lifecycle: IngestLifecycle,
    ) -> None:
        self._options, self._admin, self._consumer = options, admin, consumer
        self._sinks, self._executor, self._lifecycle = sinks, executor, lifecycle
        self._topics: Mapping[str, Topic] = {}
        self._progress = _ProgressLog(sinks, consumer)
        self._pending_commit: Future[TopicOffsets] | None = None
        self._committed: TopicOffsets = {}
        self._stop_offsets: dict[StreamId, Offsets] = {}
        """For `stop_at_end`, where each partition ended when this consumer first came to it."""

    def run(self) -> None:
        self._seek_to_table_offsets()
        self._lifecycle.has_started = True
        while True:
            try:
                windows = self._poll_windows()
                decoding = self._executor.submit(self._sinks.decode_early, windows)
                is_last = self._is_finished()
                self._wait_for_commit()
                # Asked after polling: a topic that was recreated meanwhile has other messages.
                are_same_topics = self._admin.describe() == self._topics
                must_seek = self._consumer.must_seek or not are_same_topics
                if are_same_topics:
                    self._pending_commit = self._executor.submit(self._commit, windows, decoding)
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
        self._topics = topics = self._admin.describe()
        if not topics:
            self._report_no_topics()
        writers = self._sinks.resume(topics)
        assigned = self._consumer.choose_partitions(topics)
        ranges = self._admin.list_offsets(assigned)  # second, so that no stored offset is newer
        committed = {}
        for name, partitions in ranges.items():
            stream = topics[name].stream
            committed[name], losses = find_start_offsets(
                stream, partitions, writers[name], skip_lost=self._options.skip_lost
            )
            for loss in losses:
                _log.warning("%s", loss)
            ends = {partition: offsets.end for partition, offsets in partitions.items()}
            self._stop_offsets[stream] = {**ends, **self._stop_offsets.get(stream, {})}
        self._committed = committed
        self._consumer.seek(committed)
        for name, offsets in committed.items():
            starts = ", ".join(f"{partition} at {at}" for partition, at in offsets.items())
            _log.info("reading %s partition %s, into %s", name, starts, self._sinks.tables[name])

    def _report_no_topics(self) -> None:
        problem = f"no topic at {self._options.brokers} matches {','.join(self._options.topics)}"
        if self._options.stop_at_end:
            raise IngestError(problem)
        _log.warning("%s; waiting for one", problem)

    def _poll_windows(self) -> dict[str, MessageWindow]:
        """Poll until the windows are full, or a commit is due and the previous one is done."""
        due = time.monotonic() + self._options.commit_seconds
        empty = pa.RecordBatch.from_pylist([], MESSAGE_SCHEMA)
        batches, size = {name: [empty] for name in self._consumer.positions}, 0
        while size < _WINDOW_BYTES and not self._consumer.must_seek:
            for name, batch in self._consumer.poll().items():
                batches[name].append(batch)
                size += batch.nbytes
            if self._pending_commit and self._pending_commit.done():
                self._wait_for_commit()
            self._progress.log_if_due(self._committed)
            if self._is_finished() or (time.monotonic() >= due and not self._pending_commit):
                break
        concat = pa.concat_batches  # type: ignore[attr-defined]  # old stubs
        return {
            name: MessageWindow(concat(batches[name]), dict(offsets))
            for name, offsets in self._consumer.positions.items()
        }

    def _is_finished(self) -> bool:
        consumer = self._consumer
        if self._lifecycle.is_stopping:
            return True
        if not self._options.stop_at_end or (self._options.group and consumer.assigned is None):
            return False
        return not consumer.must_seek and all(
            (name, partition) in consumer.reached_end
            or offset >= self._stop_offsets[self._topics[name].stream][partition]
            for name, offsets in consumer.positions.items()
            for partition, offset in offsets.items()
        )

    def _commit(
        self, windows: Mapping[str, MessageWindow], decoding: Future[_DecodedWindows]
    ) -> TopicOffsets:
        self._sinks.store(windows, decoding.result())
        return {name: window.end_offsets for name, window in windows.items()}

    def _wait_for_commit(self) -> None:
        pending, self._pending_commit = self._pending_commit, None
        if pending:
            self._committed = pending.result()


class _TopicSinks:
    """The sink of each topic. They share a connection, and so commit one after another."""

    def __init__(
        self, client: ReconnectingClient, target: SinkOptions, registry: SchemaRegistry | None
    ) -> None:
        self._client, self._target, self._registry = client, target, registry
        self.tables: dict[str, str] = {}
        self.sinks: dict[str, ChangeSink] = {}
        """Those of deleted topics stay, for their counts, and so that their tables stay theirs."""

    def resume(self, topics: Mapping[str, Topic]) -> dict[str, Mapping[str, int]]:
        """Open the sinks of new topics, and return the writers of each topic's table."""
        self.tables = name_tables({*self.sinks, *topics}, self._target.table)
        num_partitions: Counter[str] = Counter()
        for name, topic in topics.items():
            num_partitions[self.tables[name]] += len(topic.partitions)
            if name not in self.sinks:
                target = replace(self._target, table=self.tables[name])
                self.sinks[name] = ChangeSink(self._client, target, self._registry)
        return {
            name: self.sinks[name].resume(topic.stream, num_partitions[self.tables[name]])
            for name, topic in topics.items()
        }

    def decode_early(self, windows: Mapping[str, MessageWindow]) -> _DecodedWindows:
        return {name: self.sinks[name].decode_early(window) for name, window in windows.items()}

    def store(self, windows: Mapping[str, MessageWindow], early: _DecodedWindows) -> None:
        for name, window in windows.items():
            self.sinks[name].store(window, early[name])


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
    """Reads topics as Arrow batches, from the offsets that it is told to seek to."""

    def __init__(self, options: KafkaOptions) -> None:
        self._options = options
        self._consumer = open_client(
            Consumer, options, {"group.id": options.group or "hudi-flight"}
        )
        self._subscribed: set[str] = set()
        self.assigned: list[TopicPartition] | None = None
        """In a consumer group, the partitions that the group has given it, once it has."""
        self.must_seek = False
        """Its partitions have changed, or its position in one of them is gone."""
        self.positions: dict[str, dict[int, int]] = {}
        self.reached_end: set[tuple[str, int]] = set()
        """The partitions in which it has, at some time, seen all that it may read."""

    def close(self) -> None:
        self._consumer.close()

    def choose_partitions(self, topics: Mapping[str, Topic]) -> list[TopicPartition]:
        """Return the partitions to read: all, or in a group those that it has been given so far."""
        if not self._options.group:
            return [TopicPartition(name, one) for name in topics for one in topics[name].partitions]
        if topics and topics.keys() != self._subscribed:
            self._subscribed = set(topics)
            self._consumer.subscribe(list(topics), self._on_assign, self._on_revoke)
        return [one for one in self.assigned or () if one.topic in topics]

    def seek(self, offsets: TopicOffsets) -> None:
        """Go to these offsets. In a group, they must be those of the assigned partitions."""
        targets = [TopicPartition(name, *one) for name in offsets for one in offsets[name].items()]
        self.positions = {name: dict(partitions) for name, partitions in offsets.items()}
        self.reached_end, self.must_seek = set(), False
        if self._options.group:
            for target in targets:
                self._seek_partition(target)
        else:
            self._consumer.unassign()
            self._consumer.assign(targets)

    def poll(self) -> dict[str, pa.RecordBatch]:
        """Wait briefly for messages, and move `positions` past them. Return them by topic."""
        polled: list[Any] = self._consumer.consume(_POLL_MESSAGES, _POLL_SECONDS)
        if self.must_seek or not polled:  # after a rebalance, they may be from either side of it
            return {}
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
        batches = self._split_by_topic(messages, map(Message.topic, polled))
        for name, batch in batches.items():
            self.positions[name] |= offsets_after(batch)
        for event in events:
            self._handle_event(event)
        return batches

    def count_lag(self, offsets: TopicOffsets) -> int:
        """Count the messages between these offsets and the ends that the last fetches reported."""
        lag = 0
        for name, partitions in offsets.items():
            for partition, offset in partitions.items():
                target = TopicPartition(name, partition)
                _, end = self._consumer.get_watermark_offsets(target, cached=True)
                lag += max(end - offset, 0)
        return lag

    def _split_by_topic(
        self, messages: pa.RecordBatch, topics: Iterable[str | None]
    ) -> dict[str, pa.RecordBatch]:
        """Leave out what a group still delivers of a deleted topic."""
        if self._options.has_one_topic:
            return dict.fromkeys(self.positions, messages)
        names: Any = pa.array(list(topics), pa.string()).dictionary_encode()
        return {
            name: messages.take(rows)
            for code, rows in group_positions(np.asarray(names.indices))
            if (name := names.dictionary[code].as_py()) in self.positions
        }

    def _handle_event(self, event: Any) -> None:
        """Handle an error or the end of a partition, which librdkafka delivers as messages."""
        error, topic, partition = event.error(), event.topic(), event.partition()
        if error.code() == KafkaError._PARTITION_EOF:
            if partition in (positions := self.positions.get(topic, {})):
                positions[partition] = max(positions[partition], event.offset())
                self.reached_end.add((topic, partition))
        elif error.code() in _POSITION_LOST_ERRORS:
            self.must_seek = True
        elif error.code() in _TRANSIENT_ERRORS or error.retriable():
            _log.warning("%s", describe_error(error, self._options))
        else:
            # librdkafka may go on past a batch that it cannot read.
            cause = describe_error(error, self._options)
            topic = topic or ",".join(self._options.topics)
            raise IngestError(f'cannot read "{topic}": {cause}')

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
        cause = describe_error(error, self._options)
        raise IngestError(f"cannot seek in {target.topic} partition {target.partition}: {cause}")

    def _on_assign(self, consumer: Consumer, targets: list[TopicPartition]) -> None:
        self.assigned = [TopicPartition(one.topic, one.partition) for one in targets]
        self.must_seek = True
        consumer.assign([TopicPartition(one.topic, one.partition, OFFSET_END) for one in targets])

    def _on_revoke(self, consumer: Consumer, _: list[TopicPartition]) -> None:
        self.assigned, self.must_seek = None, True
        consumer.unassign()


class _ProgressLog:
    """Logs the rate and the lag every ten seconds, and the totals at the end."""

    def __init__(self, sinks: _TopicSinks, consumer: _TopicConsumer) -> None:
        self._sinks, self._consumer = sinks.sinks.values(), consumer
        self._started = self._logged_at = time.monotonic()
        self._logged_count = 0

    def log_if_due(self, committed: TopicOffsets) -> None:
        now, count = time.monotonic(), self._count()
        if now - self._logged_at >= _PROGRESS_SECONDS:
            rate = (count - self._logged_count) / (now - self._logged_at)
            _log.info("%s", self._format(rate, committed))
            self._logged_at, self._logged_count = now, count

    def log_total(self, committed: TopicOffsets) -> None:
        seconds = time.monotonic() - self._started
        rate = self._count() / seconds
        _log.info("done in %.2f s: %s", seconds, self._format(rate, committed))

    def _count(self) -> int:
        return sum(sink.num_messages for sink in self._sinks)

    def _format(self, rate: float, committed: TopicOffsets) -> str:
        count, dead = self._count(), sum(sink.num_dead_letters for sink in self._sinks)
        line = (
            f"{count:,} messages, {rate:,.0f} a second, lag {self._consumer.count_lag(committed):,}"
        )
        return f"{line}, dead letters {dead:,}" if dead else line
