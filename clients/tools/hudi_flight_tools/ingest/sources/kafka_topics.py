"""Finds the Kafka topics that an ingest reads, and names their tables.

The settings that the consumer and the admin client share are here too.
"""

import logging
import re
import time
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import (
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from hudi_flight_tools.ingest.connection import IngestLifecycle
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.options import KafkaOptions, is_pattern
from hudi_flight_tools.ingest.sink import StreamId

_Result = TypeVar("_Result")

_REQUEST_SECONDS = 5
_LISTING_SECONDS = 3
"""How often patterns are matched again. A listing has every partition of the cluster."""
_PLACEHOLDER = re.compile(r"\{(\w*)\}")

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
_log = logging.getLogger(__name__)


class Topic(NamedTuple):
    """A topic's identity and its partitions."""

    stream: StreamId
    partitions: list[int]


class OffsetRange(NamedTuple):
    """The offsets that a partition holds now, from `start` up to but not including `end`."""

    start: int
    end: int


def match_topics(names: Iterable[str], patterns: Sequence[str]) -> set[str]:
    """Pick topics by pattern. Internal ones, which start with `_`, need a pattern that does too."""
    return {
        name
        for name in names
        for pattern in patterns
        if fnmatchcase(name, pattern) and (pattern.startswith("_") or not name.startswith("_"))
    }


def name_tables(topics: Iterable[str], template: str) -> dict[str, str]:
    """Return each topic's table. Only a template with no placeholder lets topics share one.

    An empty template stands for the last two parts of a topic's name, which for Debezium are the
    source's schema and table.
    """
    tables = {topic: _name_table(topic, template) for topic in sorted(topics)}
    firsts: dict[str, str] = {}
    for topic, table in tables.items() if not template or "{" in template else ():
        if (first := firsts.setdefault(table, topic)) != topic:
            raise IngestError(
                f'the topics "{first}" and "{topic}" would both go to the table "{table}"; '
                "give TABLE as {topic} to keep them apart, or as a plain name to join them"
            )
    return tables


def _name_table(topic: str, template: str) -> str:
    *outer, last = topic.split(".")
    parts = {"topic": topic, "table": last} | ({"schema": outer[-1]} if outer else {})

    def fill(placeholder: re.Match[str]) -> str:
        if placeholder[1] not in parts:
            known = ", ".join(f"{{{name}}}" for name in parts)
            raise IngestError(f'the topic "{topic}" has no {placeholder[0]}, only {known}')
        return parts[placeholder[1]]

    return _PLACEHOLDER.sub(fill, template) or ".".join([*outer[-1:], last])


class TopicAdmin:
    """Asks the brokers about the topics, and retries while they are away."""

    def __init__(self, options: KafkaOptions, lifecycle: IngestLifecycle) -> None:
        self._options, self._lifecycle = options, lifecycle
        # Its warnings would only repeat the consumer's, and say that it is not a consumer.
        self._admin = open_client(AdminClient, options, {"log_level": 2})
        self._patterns = [one for one in options.topics if is_pattern(one)]
        self._named = set(options.topics) - set(self._patterns)
        self._matched: set[str] = set()
        self._next_listing = time.monotonic()

    def describe(self) -> dict[str, Topic]:
        """Return the topics as they are now. One that a pattern matched may have been deleted."""
        if self._patterns and time.monotonic() >= self._next_listing:
            listing = self._retry(lambda: self._admin.list_topics(timeout=_REQUEST_SECONDS))
            self._matched = match_topics(listing.topics, self._patterns)
            self._next_listing = time.monotonic() + _LISTING_SECONDS
        names = sorted(self._named | self._matched)
        return self._retry(lambda: self._describe_topics(names)) if names else {}

    def list_offsets(self, targets: list[TopicPartition]) -> dict[str, dict[int, OffsetRange]]:
        """Return the offsets that some partitions hold, by topic."""

        def request(which: OffsetSpec) -> dict[tuple[str, int], int]:
            answers = self._admin.list_offsets(
                dict.fromkeys(targets, which),
                isolation_level=IsolationLevel.READ_UNCOMMITTED,
                request_timeout=_REQUEST_SECONDS,
            )
            return {(at.topic, at.partition): one.result().offset for at, one in answers.items()}

        if not targets:
            return {}
        spec: Any = OffsetSpec  # it has no types
        starts = self._retry(lambda: request(spec.earliest()))
        ends = self._retry(lambda: request(spec.latest()))
        ranges: dict[str, dict[int, OffsetRange]] = {}
        for (name, partition), start in sorted(starts.items()):
            ranges.setdefault(name, {})[partition] = OffsetRange(start, ends[name, partition])
        return ranges

    def _describe_topics(self, names: list[str]) -> dict[str, Topic]:
        collection = TopicCollection(names)
        answers = self._admin.describe_topics(collection, request_timeout=_REQUEST_SECONDS)
        topics = {}
        for name in names:
            try:
                topic = answers[name].result()
            except KafkaException as failure:
                error = failure.args[0]
                if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART and name not in self._named:
                    continue
                if error.code() in _FATAL_ADMIN_ERRORS:
                    raise IngestError(self._describe_problem(error, name)) from None
                raise
            partitions = sorted(partition.id for partition in topic.partitions)
            topics[name] = Topic(StreamId("kafka", name, str(topic.topic_id)), partitions)
        return topics

    def _retry(self, request: Callable[[], _Result]) -> _Result:
        delays = self._lifecycle.retry_delays()
        while True:
            try:
                return request()
            except KafkaException as failure:
                error = failure.args[0]
            problem = self._describe_problem(error, ",".join(self._options.topics))
            if error.code() in _FATAL_ADMIN_ERRORS or (delay := next(delays, None)) is None:
                raise IngestError(problem)
            _log.warning("%s; trying again", problem)
            time.sleep(delay)

    def _describe_problem(self, error: KafkaError, topic: str) -> str:
        options = self._options
        return f'topic "{topic}" at {options.brokers}: {describe_error(error, options)}'


def open_client(
    client_class: Callable[[dict[str, Any]], _Result], options: KafkaOptions, extra: dict[str, Any]
) -> _Result:
    """Open a consumer or an admin client, with our settings, the `extra` ones and the user's."""
    for name in options.options:
        if name.removeprefix("topic.") in _FIXED_CONFIG:
            raise IngestError(f"the option {name} cannot be set: the offsets depend on it")
    config = {"bootstrap.servers": options.brokers} | _DEFAULT_CONFIG | _FIXED_CONFIG | extra
    try:
        return client_class(config | dict(options.options))
    except (KafkaException, TypeError, ValueError) as error:
        raise IngestError(f"bad Kafka option: {describe_error(error.args[0], options)}") from None


def describe_error(error: object, options: KafkaOptions) -> str:
    """Return the text of an error from librdkafka, with the user's secrets hidden."""
    text = error.str() if isinstance(error, KafkaError) else str(error)
    for name, value in options.options.items():
        if value and _SECRET_OPTION.search(name):
            text = text.replace(value, "***")
    return text
