"""The table of messages that could not be stored.

They are written before the offsets move past them, and keyed by their place in the topic. So
after a crash in between, the second copy replaces the first.
"""

from collections.abc import Mapping

import pyarrow as pa

from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.link import Link
from hudi_flight_tools.ingest.positions import Topic

_KEY = ("target", "topic_id", "partition", "offset")
_COLUMNS: dict[str, pa.DataType] = {
    "target": pa.string(),
    "topic": pa.string(),
    "topic_id": pa.string(),
    "partition": pa.int32(),
    "offset": pa.int64(),
    "key": pa.binary(),
    "value": pa.binary(),
    "error": pa.string(),
}
_SCHEMA = pa.schema(_COLUMNS)


class DeadLetters:
    def __init__(self, link: Link, name: str, target: str) -> None:
        if name == target:
            raise IngestError("dead letters need a table of their own")
        self._link, self._name, self._target = link, name, target
        table = link.call(
            lambda db: db.create_table(name, _SCHEMA, key=_KEY, if_not_exists=True).describe()
        )
        if table.key != _KEY or not set(_SCHEMA.names) <= set(table.schema.names):
            raise IngestError(f'"{name}" is not a table of dead letters; name a new one')

    def add(self, topic: Topic, messages: pa.RecordBatch, reasons: Mapping[int, str]) -> None:
        bad = messages.take(list(reasons))
        constants = {"target": self._target, "topic": topic.name, "topic_id": topic.id}
        columns = {name: pa.repeat(value, len(bad)) for name, value in constants.items()}
        errors = [reason.encode(errors="replace").decode() for reason in reasons.values()]
        rows = pa.table({**columns, **dict(zip(bad.schema.names, bad.columns, strict=True))})
        rows = rows.append_column("error", pa.array(errors))
        self._link.call(lambda db: db.table(self._name).upsert(rows))
