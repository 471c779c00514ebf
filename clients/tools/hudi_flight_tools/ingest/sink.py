"""Commits the messages of a stream to a table."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import IS_DELETED, group_positions, to_mask
from hudi_flight_tools.ingest.connection import ReconnectingClient
from hudi_flight_tools.ingest.decoding.changes import Changes, untyped, widened, without_blanks
from hudi_flight_tools.ingest.decoding.messages import (
    TRUNCATE,
    MessageDecoder,
    Run,
    TargetLayout,
    decode_prefix,
)
from hudi_flight_tools.ingest.errors import BadMessageError, IngestError, OffsetsMovedError
from hudi_flight_tools.ingest.options import SinkOptions
from hudi_flight_tools.ingest.ordering import fill_unchanged, returns, with_winning_deletes
from hudi_flight_tools.ingest.target_table import Destination

_MESSAGE_COLUMNS: dict[str, pa.DataType] = {
    "partition": pa.int32(),
    "offset": pa.int64(),
    "key": pa.large_binary(),
    "value": pa.large_binary(),
}
MESSAGE_SCHEMA = pa.schema(_MESSAGE_COLUMNS)

Offsets = Mapping[int, int]
"""By partition, the offset to read next."""


@dataclass(frozen=True)
class MessageWindow:
    messages: pa.RecordBatch
    """Those of one partition are in order."""
    ends: Offsets
    """May lie past the last message: transaction markers and compaction leave gaps."""


def offsets_after(messages: pa.RecordBatch) -> dict[int, int]:
    offsets = np.asarray(messages["offset"])
    groups = group_positions(np.asarray(messages["partition"]))
    return {partition: int(offsets[rows[-1]]) + 1 for partition, rows in groups}


@dataclass(frozen=True)
class StreamId:
    name: str
    id: str
    """Tells it from an earlier topic of the same name, whose offsets mean nothing here."""

    def writer(self, partition: int) -> str:
        return f"{self._prefix}{partition}"

    def offsets_in(self, writers: Mapping[str, int]) -> dict[int, int]:
        return {
            int(writer.removeprefix(self._prefix)): offset
            for writer, offset in writers.items()
            if writer.startswith(self._prefix)
        }

    def replaces_one_in(self, writers: Mapping[str, int]) -> bool:
        has_name = any(writer.startswith(f"kafka:{self.name}:") for writer in writers)
        return has_name and not self.offsets_in(writers)

    @property
    def _prefix(self) -> str:
        return f"kafka:{self.name}:{self.id}:"


# TODO fold into a docstring (ingest.dead_letters):
# The table of messages that could not be stored.
#
# They are written before the offsets move past them, and keyed by their place in the topic. So
# after a crash in between, the second copy replaces the first.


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
    def __init__(self, link: ReconnectingClient, name: str, target: str) -> None:
        if name == target:
            raise IngestError("dead letters need a table of their own")
        self._link, self._name, self._target = link, name, target
        table = link.call(
            lambda db: db.create_table(name, _SCHEMA, key=_KEY, if_not_exists=True).describe()
        )
        if table.key != _KEY or not set(_SCHEMA.names) <= set(table.schema.names):
            raise IngestError(f'"{name}" is not a table of dead letters; name a new one')

    def add(self, topic: StreamId, messages: pa.RecordBatch, reasons: Mapping[int, str]) -> None:
        bad = messages.take(list(reasons))
        constants = {"target": self._target, "topic": topic.name, "topic_id": topic.id}
        columns = {name: pa.repeat(value, len(bad)) for name, value in constants.items()}
        errors = [reason.encode(errors="replace").decode() for reason in reasons.values()]
        rows = pa.table({**columns, **dict(zip(bad.schema.names, bad.columns, strict=True))})
        rows = rows.append_column("error", pa.array(errors))
        self._link.call(lambda db: db.table(self._name).upsert(rows))


_log = logging.getLogger(__name__)


class ChangeSink:
    """One thread at a time may use it."""

    def __init__(self, link: ReconnectingClient, target: SinkOptions) -> None:
        self._decoder = MessageDecoder(target)
        self._table = Destination(link, target)
        self._table.refresh()
        self._dead_letters = (
            DeadLetters(link, target.dead_letters, target.table) if target.dead_letters else None
        )
        self._topic = StreamId("", "")
        self._num_partitions = 0
        self._stored: dict[int, int] = {}
        self._done = 0
        """How many messages of the window are dealt with."""
        self._reported: set[str] = set()
        self.num_messages = 0
        self.num_dead_letters = 0

    def resume(self, topic: StreamId, num_partitions: int) -> Mapping[str, int]:
        """The table's writers. The next window must start at their offsets."""
        writers = self._table.refresh()
        self._topic, self._stored = topic, topic.offsets_in(writers)
        self._num_partitions = num_partitions
        return writers

    def store(self, window: MessageWindow) -> None:
        """Raises `OvertakenError`, after which it must `resume`."""
        messages, self._done = window.messages, 0
        size = len(messages)
        while self._done < len(messages):
            some, before = messages.slice(self._done, size), self._done
            try:
                self._store_some(some, window)
                size *= 2
            except BadMessageError as error:
                # The server names no message. Those that it accepts are committed on the way.
                size = (len(some) - (self._done - before)) // 2
                if size == 0:
                    bad = messages.slice(self._done, 1)
                    self._commit(bad, _refusal(str(error)), self._table.layout(bad), window)
                    size = len(messages)
        self._write(None, self._table.layout(messages), window.ends)

    def _store_some(self, messages: pa.RecordBatch, window: MessageWindow) -> None:
        """Commits at least the first, or raises."""
        writers = self._table.refresh()
        layout = self._table.layout(messages)
        run = decode_prefix(self._decoder, messages, layout, past_bad=bool(self._dead_letters))
        truncate = min((at for at, why in run.reasons.items() if why == TRUNCATE), default=None)
        if truncate is not None and layout.upserts and self._is_only_source(writers):
            if truncate == 0:
                self._write(None, layout, offsets_after(messages.slice(0, 1)), truncate=True)
                self._count(1)
                return
            run = run.part(0, truncate)
        changes, lost = fill_unchanged(run.changes, layout, self._table.stored)
        self._report_kept(run.changes, changes, layout)
        run = Run(run.count, changes, run.reasons).refusing(untyped(changes) | lost)
        if run.reasons and not self._dead_letters:
            run = run.part(0, min(run.reasons) or 1)
        if not self._table.exists and not run.changes.is_delete.all():
            self._table.create(_rows(run.changes), layout)
            made = self._table.layout(messages)
            if (made.key, made.ordering) != (layout.key, layout.ordering):
                raise OffsetsMovedError("another consumer made the table")
            layout = made
        for start, end in pairwise([0, *returns(run.changes, layout), run.count]):
            self._commit(messages.slice(start, end - start), run.part(start, end), layout, window)

    def _report_kept(self, sent: Changes, filled: Changes, layout: TargetLayout) -> None:
        """Once for each column, since only the source's owner can remove the doubt."""
        for name in sent.unsent.keys() - self._reported - set(layout.partition_by):
            if (sent.unsent[name] & to_mask(filled.columns[name].is_valid())).any():
                self._reported.add(name)
                _log.warning(
                    'an update has a null for "%s", as Debezium sends for an unchanged value, so '
                    "the value is kept; with REPLICA IDENTITY FULL, a real null can be told apart",
                    name,
                )

    def _is_only_source(self, writers: Mapping[str, int]) -> bool:
        """Partitions and writers have no order among them, so a truncate has no place there."""
        return self._num_partitions == 1 and writers.keys() <= {self._topic.writer(0)}

    def _commit(
        self, messages: pa.RecordBatch, run: Run, layout: TargetLayout, window: MessageWindow
    ) -> None:
        if run.changes.is_delete.any():
            self._table.check_deletes_by_key()
        if run.reasons:
            self._set_aside(messages, run.reasons)
        is_last = self._done + len(messages) == len(window.messages)
        rows = _rows(with_winning_deletes(run.changes, layout)) if len(run.changes) else None
        self._write(rows, layout, window.ends if is_last else offsets_after(messages))
        self._count(len(messages))
        self.num_dead_letters += len(run.reasons)

    def _count(self, num_messages: int) -> None:
        self._done += num_messages
        self.num_messages += num_messages

    def _set_aside(self, messages: pa.RecordBatch, reasons: Mapping[int, str]) -> None:
        stored = self._topic.offsets_in(self._table.refresh())
        if any(stored.get(one) != self._stored.get(one) for one in offsets_after(messages)):
            # The table that it was judged by had moved on, and may well hold it.
            raise OffsetsMovedError("another consumer has stored these messages")
        if self._dead_letters:
            self._dead_letters.add(self._topic, messages, reasons)
            return
        partition, offset = messages["partition"][0], messages["offset"][0]
        raise IngestError(
            f"cannot store {self._topic.name} partition {partition} offset {offset}: {reasons[0]}"
        )

    def _write(
        self, rows: pa.Table | None, layout: TargetLayout, ends: Offsets, *, truncate: bool = False
    ) -> None:
        """Until a message gives the table its columns, there is nothing to delete or to mark."""
        moved = {number: end for number, end in ends.items() if end != self._stored.get(number)}
        if moved and self._table.exists:
            advance = {
                self._topic.writer(number): (self._stored.get(number), end)
                for number, end in moved.items()
            }
            if truncate:
                self._table.truncate(advance)
            else:
                self._table.write(rows, layout, advance)
            self._stored |= moved


def _refusal(reason: str) -> Run:
    return Run(1, Changes({}, np.empty(0, np.int64), np.empty(0, bool)), {0: reason})


def _rows(changes: Changes) -> pa.Table:
    columns = {
        name: widened(column, kind)
        for name, column in changes.columns.items()
        if (kind := without_blanks(column.type)) is not None
    }
    if not columns:
        raise BadMessageError("it has no values to make a table from")
    if changes.is_delete.any():
        marks = pa.array(changes.is_delete)
        sent = columns.get(IS_DELETED, marks)
        columns[IS_DELETED] = pc.or_kleene(marks, sent) if sent.type == marks.type else sent
    return pa.table(columns)
