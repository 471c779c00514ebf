"""The ingest's loop: one window is polled while the one before it is stored."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from confluent_kafka import KafkaException

from hudi_flight_tools.ingest.brokers import Brokers
from hudi_flight_tools.ingest.errors import IngestError, OvertakenError
from hudi_flight_tools.ingest.link import Connect, Link
from hudi_flight_tools.ingest.patience import Patience
from hudi_flight_tools.ingest.positions import starts
from hudi_flight_tools.ingest.progress import Progress
from hudi_flight_tools.ingest.reader import Reader
from hudi_flight_tools.ingest.settings import Source, Target
from hudi_flight_tools.ingest.sink import Sink
from hudi_flight_tools.ingest.window import Offsets, Window

_log = logging.getLogger(__name__)


def ingest(connect: Connect, source: Source, target: Target, patience: Patience) -> None:
    """Returns once `patience` is told to stop, or at the topic's end if that was asked for."""
    brokers = Brokers(source, patience)
    with (
        closing(Link(connect, patience)) as link,
        closing(Reader(brokers, source)) as reader,
        ThreadPoolExecutor(1, "store") as storing,
    ):
        try:
            _Pump(source, brokers, reader, Sink(link, target), storing, patience).run()
        except KafkaException as error:
            raise IngestError(f"Kafka failed: {brokers.explain(error.args[0])}") from None
        finally:
            patience.stop()  # or an error would wait on a commit that waits on the server


class _Pump:
    def __init__(
        self,
        source: Source,
        brokers: Brokers,
        reader: Reader,
        sink: Sink,
        storing: ThreadPoolExecutor,
        patience: Patience,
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
            except OvertakenError as error:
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

    def _store(self, window: Window) -> Offsets:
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
        self._committed, losses = starts(topic, spans, writers, skip_lost=self._source.skip_lost)
        for loss in losses:
            _log.warning("%s", loss)
        self._ends = {number: span.end for number, span in spans.items()} | self._ends
        self._reader.seek(self._committed)
        if self._committed:
            places = ", ".join(f"{number} at {at}" for number, at in self._committed.items())
            _log.info("reading %s partition %s", topic.name, places)
