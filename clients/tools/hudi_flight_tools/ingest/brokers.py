"""librdkafka's settings, and what the brokers say about a topic."""

import logging
import re
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection
from confluent_kafka import TopicPartition as Partition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.patience import Patience
from hudi_flight_tools.ingest.positions import Span, Topic
from hudi_flight_tools.ingest.settings import Source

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
    def __init__(self, source: Source, patience: Patience) -> None:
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

    def describe(self) -> tuple[Topic, list[int]]:
        """The topic as it is now, and its partitions."""
        name = self._source.topic

        def ask() -> Any:
            topics = TopicCollection([name])
            answers = self._admin.describe_topics(topics, request_timeout=_REQUEST_SECONDS)
            return answers[name].result()

        found = self._ask(ask)
        return Topic(name, str(found.topic_id)), sorted(one.id for one in found.partitions)

    def spans(self, partitions: Iterable[int]) -> dict[int, Span]:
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
        return {number: Span(start, ends[number]) for number, start in starts.items()}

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
