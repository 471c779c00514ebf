"""Commits the messages of a stream to a table, exactly once. Nothing here is particular to Kafka.

A stream has numbered partitions, in which each message has an offset. The table stores the next
offset of each partition as the sequence of a writer, which moves in the same commit as the rows.
So a commit from a consumer that has fallen behind is refused, and a restart loses nothing.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import IS_DELETED, find_label, group_positions, to_mask
from hudi_flight_tools.ingest.connection import ReconnectingClient
from hudi_flight_tools.ingest.decoding.changes import (
    ChangeRows,
    DecodedMessages,
    TargetLayout,
    find_untyped_messages,
)
from hudi_flight_tools.ingest.decoding.debezium import TRUNCATE_ERROR
from hudi_flight_tools.ingest.decoding.json_types import drop_untyped, widen_json
from hudi_flight_tools.ingest.decoding.messages import MessageDecoder, decode_prefix
from hudi_flight_tools.ingest.decoding.schema_registry import SchemaRegistry
from hudi_flight_tools.ingest.errors import BadMessageError, IngestError, OffsetsMovedError
from hudi_flight_tools.ingest.options import SinkOptions
from hudi_flight_tools.ingest.ordering import (
    fill_unchanged,
    find_commit_boundaries,
    make_deletes_win,
)
from hudi_flight_tools.ingest.sink_table import SinkTable

Offsets = Mapping[int, int]
"""By partition, the offset to read next."""

_MESSAGE_COLUMNS: dict[str, pa.DataType] = {
    "partition": pa.int32(),
    "offset": pa.int64(),
    "key": pa.large_binary(),
    "value": pa.large_binary(),
}
MESSAGE_SCHEMA = pa.schema(_MESSAGE_COLUMNS)

_DEAD_LETTER_KEY = ("target", "topic_id", "partition", "offset")
_DEAD_LETTER_COLUMNS: dict[str, pa.DataType] = {
    "target": pa.string(),
    "topic": pa.string(),
    "topic_id": pa.string(),
    "partition": pa.int32(),
    "offset": pa.int64(),
    "key": pa.binary(),
    "value": pa.binary(),
    "error": pa.string(),
}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StreamId:
    """Identifies a stream, and names the writers that hold its offsets in a table."""

    source: str
    """The kind of source, such as `kafka`."""
    name: str
    id: str
    """Tells it from an earlier stream of the same name, whose offsets mean nothing here."""

    def writer(self, partition: int) -> str:
        return f"{self._writer_prefix}{partition}"

    def offsets_in(self, writers: Mapping[str, int]) -> dict[int, int]:
        """Pick this stream's offsets, by partition, from the sequences of a table's writers."""
        return {
            int(writer.removeprefix(self._writer_prefix)): offset
            for writer, offset in writers.items()
            if writer.startswith(self._writer_prefix)
        }

    def was_recreated(self, writers: Mapping[str, int]) -> bool:
        """Tell whether a table was fed only by an earlier stream of the same name."""
        has_name = any(writer.startswith(f"{self.source}:{self.name}:") for writer in writers)
        return has_name and not self.offsets_in(writers)

    @property
    def _writer_prefix(self) -> str:
        return f"{self.source}:{self.name}:{self.id}:"


@dataclass(frozen=True)
class MessageWindow:
    """The messages that a source has fetched for one commit."""

    messages: pa.RecordBatch
    """They have `MESSAGE_SCHEMA`, and those of one partition are in order."""
    end_offsets: Offsets
    """They may lie past the last message, since transaction markers and compaction leave gaps."""


class DecodedEarly(NamedTuple):
    """A window's messages, decoded for the `layout` that the table had before their turn came."""

    layout: TargetLayout
    decoded: DecodedMessages


def offsets_after(messages: pa.RecordBatch) -> dict[int, int]:
    """Return the offset that follows the last of these messages in each of their partitions."""
    offsets = np.asarray(messages["offset"])
    groups = group_positions(np.asarray(messages["partition"]))
    return {partition: int(offsets[rows[-1]]) + 1 for partition, rows in groups}


class ChangeSink:
    """Applies windows of messages to a table.

    Call `resume` first. Only `decode_early` may run while another thread is in a method.
    """

    def __init__(
        self,
        client: ReconnectingClient,
        options: SinkOptions,
        registry: SchemaRegistry | None = None,
    ) -> None:
        self.num_messages = 0
        self.num_dead_letters = 0
        self._decoder = MessageDecoder(options, registry)
        self._table = SinkTable(client, options, self._decoder)
        self._table.refresh()
        self._dead_letters = None
        if options.dead_letters:
            self._dead_letters = _DeadLetterTable(client, options.dead_letters, options.table)
        self._stream = StreamId("", "", "")
        self._num_partitions = 0
        self._stored_offsets: dict[int, int] = {}
        self._num_done = 0
        """How many messages of the current window are committed."""
        self._warned_columns: set[str] = set()
        self._num_losses_logged = 0

    def resume(self, stream: StreamId, num_partitions: int) -> Mapping[str, int]:
        """Return the sequences of the table's writers. The next window must start at them.

        `num_partitions` counts those of all the streams that this ingest writes to the table.
        """
        writers = self._table.refresh()
        self._stream, self._stored_offsets = stream, stream.offsets_in(writers)
        self._num_partitions = num_partitions
        return writers

    def decode_early(self, window: MessageWindow) -> DecodedEarly | None:
        """Decode a window for `store`. Another thread may be storing the one before it."""
        if not (self._table.exists and len(window.messages)):
            return None
        layout = self._table.layout(window.messages)
        return DecodedEarly(layout, self._decode(window.messages, layout))

    def store(self, window: MessageWindow, early: DecodedEarly | None = None) -> None:
        """Commit a window, which mostly takes one commit.

        After an `OffsetsMovedError`, the caller must `resume` and read from the table's offsets.
        """
        messages, self._num_done = window.messages, 0
        size = len(messages)
        while self._num_done < len(messages):
            batch, done_before = messages.slice(self._num_done, size), self._num_done
            try:
                self._store_prefix(batch, window, early if len(batch) == len(messages) else None)
                size *= 2
            except BadMessageError as error:
                # The server names no message, so bisect. Good messages are committed on the way.
                size = (len(batch) - (self._num_done - done_before)) // 2
                if size == 0:
                    bad = messages.slice(self._num_done, 1)
                    decoded = DecodedMessages.from_error(str(error))
                    self._commit(bad, decoded, self._table.layout(bad), window)
                    size = len(messages)
        if self._table.exists:
            self._write(None, self._table.layout(messages), window.end_offsets)
        for note in list(self._decoder.policy.notes)[self._num_losses_logged :]:
            self._num_losses_logged += 1
            _log.warning("in %s, %s", self._stream.name, note)

    def _store_prefix(
        self, messages: pa.RecordBatch, window: MessageWindow, early: DecodedEarly | None
    ) -> None:
        """Decode and commit some leading messages, or at least create their table, or raise."""
        writers = self._table.refresh()
        layout = self._table.layout(messages)
        decoded = (
            early.decoded if early and early.layout == layout else self._decode(messages, layout)
        )

        truncates = [at for at, error in decoded.errors.items() if error == TRUNCATE_ERROR]
        if truncates and layout.upserts and self._is_only_writer(writers):
            if min(truncates) == 0:
                self._write(None, layout, offsets_after(messages.slice(0, 1)), truncate=True)
                self._count_done(1)
                return
            decoded = decoded.slice(0, min(truncates))

        changes, errors = fill_unchanged(decoded.changes, layout, self._table)
        self._warn_of_kept_values(decoded.changes, changes, layout)
        decoded = DecodedMessages(decoded.count, changes, decoded.errors)
        decoded = decoded.reject(find_untyped_messages(changes) | errors)
        if decoded.errors and not self._dead_letters:
            decoded = decoded.slice(0, min(decoded.errors) or 1)

        if not self._table.exists and not decoded.changes.is_delete.all():
            rows = _to_table(decoded.changes)
            self._table.create(rows, layout)
            if find_label(rows.schema) is not None:
                return  # the messages are decoded again, now that their labels have columns
            layout = self._check_created_table(messages, layout)
        boundaries = find_commit_boundaries(decoded.changes, layout)
        for start, end in pairwise([0, *boundaries, decoded.count]):
            self._commit(messages[start:end], decoded.slice(start, end), layout, window)

    def _decode(self, messages: pa.RecordBatch, layout: TargetLayout) -> DecodedMessages:
        return decode_prefix(self._decoder, messages, layout, skip_bad=bool(self._dead_letters))

    def _is_only_writer(self, writers: Mapping[str, int]) -> bool:
        """Partitions and writers have no order among them, so a truncate needs just one."""
        return self._num_partitions == 1 and writers.keys() <= {self._stream.writer(0)}

    def _warn_of_kept_values(
        self, sent: ChangeRows, filled: ChangeRows, layout: TargetLayout
    ) -> None:
        """Say, once for each column, that a null was taken for an unchanged value."""
        for name in sent.maybe_unchanged.keys() - self._warned_columns - set(layout.partition_by):
            if (sent.maybe_unchanged[name] & to_mask(filled.columns[name].is_valid())).any():
                self._warned_columns.add(name)
                _log.warning(
                    'an update has a null for "%s", as Debezium sends for an unchanged value, so '
                    "the value is kept; with REPLICA IDENTITY FULL, a real null can be told apart",
                    name,
                )

    def _check_created_table(self, messages: pa.RecordBatch, layout: TargetLayout) -> TargetLayout:
        created = self._table.layout(messages)
        if (created.key, created.ordering) != (layout.key, layout.ordering):
            raise OffsetsMovedError("another consumer made the table")
        return created

    def _commit(
        self,
        messages: pa.RecordBatch,
        decoded: DecodedMessages,
        layout: TargetLayout,
        window: MessageWindow,
    ) -> None:
        """Make one commit of the next messages of the window."""
        changes = decoded.changes
        if changes.is_delete.any():
            self._table.check_can_delete_by_key()
        if decoded.errors:
            self._handle_bad_messages(messages, decoded.errors)
        is_last = self._num_done + len(messages) == len(window.messages)
        rows = _to_table(make_deletes_win(changes, layout)) if len(changes) else None
        self._write(rows, layout, window.end_offsets if is_last else offsets_after(messages))
        self._count_done(len(messages))
        self.num_dead_letters += len(decoded.errors)

    def _handle_bad_messages(self, messages: pa.RecordBatch, errors: Mapping[int, str]) -> None:
        """Put them in the table of dead letters or, if there is none, stop the ingest."""
        offsets = self._stream.offsets_in(self._table.refresh())
        if any(
            offsets.get(one) != self._stored_offsets.get(one) for one in offsets_after(messages)
        ):
            # They were checked against a table that had moved on, and that may well hold them.
            raise OffsetsMovedError("another consumer has stored these messages")
        if self._dead_letters:
            self._dead_letters.add(self._stream, messages, errors)
            return
        partition, offset = messages["partition"][0], messages["offset"][0]
        raise IngestError(
            f"cannot store {self._stream.name} partition {partition} offset {offset}: {errors[0]}"
        )

    def _write(
        self, rows: pa.Table | None, layout: TargetLayout, ends: Offsets, *, truncate: bool = False
    ) -> None:
        """Write rows and move the offsets. With no table yet, there is nothing to do."""
        stored = self._stored_offsets
        moved = {partition: end for partition, end in ends.items() if end != stored.get(partition)}
        if moved and self._table.exists:
            moves = {
                self._stream.writer(partition): (stored.get(partition), end)
                for partition, end in moved.items()
            }
            if truncate:
                self._table.truncate(moves)
            else:
                self._table.write(rows, layout, moves)
            self._stored_offsets |= moved

    def _count_done(self, num_messages: int) -> None:
        self._num_done += num_messages
        self.num_messages += num_messages


def _to_table(changes: ChangeRows) -> pa.Table:
    """Build the rows of a write, in which `_hoodie_is_deleted` marks the deletes."""
    columns = {
        name: widen_json(column, kind)
        for name, column in changes.columns.items()
        if (kind := drop_untyped(column.type)) is not None
    }
    if not columns:
        raise BadMessageError("it has no values to make a table from")
    if changes.is_delete.any():
        marks = pa.array(changes.is_delete)
        sent = columns.get(IS_DELETED, marks)
        columns[IS_DELETED] = pc.or_kleene(marks, sent) if sent.type == marks.type else sent
    return pa.table(columns)


class _DeadLetterTable:
    """The table of messages that could not be stored.

    They are written before the offsets move past them, and are keyed by their place in the stream.
    So after a crash in between, the second copy replaces the first.
    """

    def __init__(self, client: ReconnectingClient, name: str, target: str) -> None:
        if name == target:
            raise IngestError("dead letters need a table of their own")
        self._client, self._name, self._target = client, name, target
        schema, key = pa.schema(_DEAD_LETTER_COLUMNS), _DEAD_LETTER_KEY
        table = client.call(
            lambda db: db.create_table(name, schema, key=key, if_not_exists=True).describe()
        )
        if table.key != key or not set(schema.names) <= set(table.schema.names):
            raise IngestError(f'"{name}" is not a table of dead letters; name a new one')

    def add(self, stream: StreamId, messages: pa.RecordBatch, errors: Mapping[int, str]) -> None:
        bad = messages.take(list(errors))
        constants = {"target": self._target, "topic": stream.name, "topic_id": stream.id}
        columns = {name: pa.repeat(value, len(bad)) for name, value in constants.items()}
        rows = pa.table({**columns, **dict(zip(bad.schema.names, bad.columns, strict=True))})
        texts = [error.encode(errors="replace").decode() for error in errors.values()]
        rows = rows.append_column("error", pa.array(texts))
        self._client.call(lambda db: db.table(self._name).upsert(rows))
