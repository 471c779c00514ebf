"""A write as it was asked for."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypedDict

import pyarrow as pa

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import ConflictError, InvalidRequestError
from hudi_flight_engine.runtime.spool import RowData, read_whole
from hudi_flight_engine.schema.evolution import ReconciledSchema
from hudi_flight_engine.timeline.history import Sequences
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.transaction import Derived
from hudi_flight_engine.write import upsert
from hudi_flight_engine.write.batch import require_columns
from hudi_flight_engine.write.by_batches import plan_batches
from hudi_flight_engine.write.fingerprint import compute_fingerprint
from hudi_flight_engine.write.overwrite import plan_overwrite
from hudi_flight_engine.write.plan import WritePlan
from hudi_flight_engine.write.target import WriteTarget, reconcile_write_schema


class Author:
    """On whose behalf a write is made. A server subclasses it; this one is anonymous."""

    name: str | None = None
    """Recorded in the commit, and shown by the timeline."""

    def check_may_alter(self) -> None:
        """Raise if this author's rows may not change the schema of a table that enforces it."""

    def check_cancelled(self) -> None:
        """Raise if the author no longer wants the write.

        It is asked only while the write waits in the table's queue, and on any thread.
        """


ANONYMOUS_AUTHOR = Author()


class ServiceChange(ABC):
    """A change that a table service plans by itself, as a restore and an erasure do."""

    @abstractmethod
    def plan(self, target: WriteTarget) -> WritePlan:
        """Decide what to write. It is called once in each attempt."""

    def __call__(self, target: WriteTarget) -> WritePlan:
        return self.plan(target)


Advance = Mapping[str, tuple[int | None, int]]
"""For each writer, the sequence that it must have now, or None for none, and its new one."""

_LONGEST_WRITER_ID = 256
_LARGEST_SEQUENCE = 2**63 - 1
_MOST_WRITERS = 10_000
"""Every commit lists them all, and none is ever forgotten."""


class SequenceMovedError(ConflictError):
    """A writer's sequence is not the one that the call rests on."""


@dataclass(frozen=True)
class SequenceUpdate:
    writer_id: str | None = None
    sequence: int | None = None
    advance: Advance = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (self.writer_id is None) != (self.sequence is None):
            raise InvalidRequestError('give both of "writer_id" and "sequence", or neither')
        if self.writer_id in self.advance:
            raise InvalidRequestError(f'"advance" names the call\'s own writer "{self.writer_id}"')
        for writer, sequence in self.sequences.items():
            check_writer_id(writer)
            check_sequence(sequence)
        for writer, (old, new) in self.advance.items():
            if old is not None and check_sequence(old) > new:
                raise InvalidRequestError(
                    f'the sequence of "{writer}" cannot go back from {old} to {new}'
                )

    @property
    def sequences(self) -> Sequences:
        """What its writers have once the call is committed."""
        moved = {writer: new for writer, (_, new) in self.advance.items()}
        if self.writer_id is not None and self.sequence is not None:
            moved[self.writer_id] = self.sequence
        return moved

    def is_repeat(self, stored: Sequences) -> bool:
        if self.writer_id is None or self.sequence is None:
            return False
        return self.sequence <= stored.get(self.writer_id, -1)

    def check(self, stored: Sequences) -> None:
        for writer, (old, _) in self.advance.items():
            if stored.get(writer) != old:
                raise SequenceMovedError(
                    f'the writer "{writer}" has the sequence {json.dumps(stored.get(writer))}, '
                    f"not {json.dumps(old)}; nothing was written"
                )
        new = sum(writer not in stored for writer in self.sequences)
        if new and len(stored) + new > _MOST_WRITERS:
            raise InvalidRequestError(
                f"a table has at most {_MOST_WRITERS} writers; keep an id from run to run"
            )


def check_writer_id(writer_id: object) -> None:
    if not (isinstance(writer_id, str) and 0 < len(writer_id) <= _LONGEST_WRITER_ID):
        raise InvalidRequestError(f"a writer id has 1 to {_LONGEST_WRITER_ID} characters")


def check_sequence(sequence: object) -> int:
    if type(sequence) is not int or not 0 <= sequence <= _LARGEST_SEQUENCE:
        raise InvalidRequestError(f"a sequence is an integer from 0 to 2^63 - 1, not {sequence!r}")
    return sequence


_LONGEST_REQUEST_ID = 256
_PLANNERS: dict[str, Callable[[WriteTarget, RowData], WritePlan]] = {
    "append": upsert.plan_append,
    "upsert": upsert.plan_upsert,
    "delete": upsert.plan_delete,
    "overwrite": partial(plan_overwrite, whole_table=False),
    "overwrite_table": partial(plan_overwrite, whole_table=True),
}


class RequestOptions(TypedDict, total=False):
    message: str | None
    """Free text, shown by the timeline."""
    request_id: str | None
    """For at least an hour, a repeat changes nothing and returns the first result.

    Any other request with this id is refused.
    """


class CommitOptions(RequestOptions, total=False):
    writer_id: str | None
    sequence: int | None
    """A write at or below its writer's last committed sequence is skipped, however late."""
    advance: Advance | None
    """Moves several writers' sequences with the rows, or is a conflict and writes nothing."""


class SchemaOptions(TypedDict, total=False):
    schema_strategy: str | None
    """`enforce` or `merge`; by default, the table's."""
    drop_unknown_columns: bool


class WriteOptions(CommitOptions, SchemaOptions, total=False):
    fingerprint: str | None
    """Stands for the rows when a repeat is compared, for rows that were converted from text."""


@dataclass(frozen=True)
class WriteRows:
    operation: str
    data: RowData
    partial: bool = False
    schema_strategy: str | None = None
    drop_unknown_columns: bool = False
    batch_sizes: tuple[int, ...] = ()
    """For an upsert whose rows are several batches, which apply in order."""

    def __post_init__(self) -> None:
        if not isinstance(self.data, RowData):
            raise InvalidRequestError(
                f"rows come as a pyarrow Table or reader, not {type(self.data).__name__}"
            )
        if self.operation not in _PLANNERS:
            known = ", ".join(_PLANNERS)
            raise InvalidRequestError(f'no operation "{self.operation}"; use one of {known}')
        if self.partial and self.operation != "upsert":
            raise InvalidRequestError("only an upsert can be partial")

    def fit(self, snapshot: Snapshot) -> ReconciledSchema:
        strategy = "enforce" if self.operation == "delete" else self.schema_strategy
        fit = reconcile_write_schema(
            snapshot, self.data.schema, strategy, self.drop_unknown_columns
        )
        if self.data.num_rows:
            require_columns(self.data.schema, self._partition_columns(snapshot.config), "partition")
        return fit

    def __call__(self, target: WriteTarget) -> WritePlan:
        columns = self.upserted_columns(target)
        if self.batch_sizes:
            return plan_batches(target, read_whole(self.data), self.batch_sizes, columns)
        if columns is not None:
            return upsert.plan_upsert(target, self.data, columns)
        return _PLANNERS[self.operation](target, self.data)

    def upserted_columns(self, target: WriteTarget) -> pa.Schema | None:
        """The columns that an upsert sets, if stored rows keep their values in others."""
        if self.partial:
            return self.data.schema
        arrow = target.schema.arrow
        unsent = set(target.config.partition_by) & set(arrow.names) - set(self.data.schema.names)
        if self.operation == "upsert" and unsent and self.data.num_rows:
            return pa.schema(column for column in arrow if column.name not in unsent)
        return None

    def _partition_columns(self, config: TableConfig) -> Sequence[str]:
        """Those that must be sent, or the write would change the null partition by mistake."""
        if self.operation in ("append", "overwrite_table"):
            return ()
        if self.operation == "overwrite" or not config.global_keys:
            return config.partition_by
        if self.operation == "delete" or self.partial:
            return ()
        # The stored partition is kept, but an upsert replaces a struct as a whole.
        return [name for name in config.partition_by if "." in name]


@dataclass(frozen=True)
class WriteRequest:
    plan: WriteRows | Callable[[WriteTarget], WritePlan]
    message: str | None = None
    request_id: str | None = None
    fingerprint: str = ""
    """Of what it asks for, if it has a request id. The message is no part of that."""
    check: Callable[[], None] | None = None
    """Runs under the table's lock, just before the commit."""
    progress: SequenceUpdate = field(default_factory=SequenceUpdate)
    author: Author = ANONYMOUS_AUTHOR

    @classmethod
    def of(
        cls,
        plan: WriteRows | Callable[[WriteTarget], WritePlan],
        author: Author,
        options: CommitOptions,
        *arguments: object,
    ) -> "WriteRequest":
        """`arguments` are the operation's name and all that the plan was made from."""
        for name in options.keys() - CommitOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        advance = options.get("advance") or {}
        progress = SequenceUpdate(options.get("writer_id"), options.get("sequence"), advance)
        request_id = options.get("request_id")
        sequences = progress.writer_id, progress.sequence, advance
        fingerprint = compute_fingerprint(*arguments, *sequences) if request_id else ""
        return cls(
            plan, options.get("message"), request_id, fingerprint, progress=progress, author=author
        )

    def __post_init__(self) -> None:
        if self.request_id is not None and not 0 < len(self.request_id) <= _LONGEST_REQUEST_ID:
            raise InvalidRequestError(f"a request_id has 1 to {_LONGEST_REQUEST_ID} characters")

    def bytes_to_plan(self, step: int) -> int:
        """Rows are planned a step at a time, and take a few times their size meanwhile."""
        if isinstance(self.plan, Derived):
            return max(4 * step, self.plan.needed_bytes)
        return (
            4 * min(step, self.plan.data.nbytes) if isinstance(self.plan, WriteRows) else 2 * step
        )

    def fit(self, snapshot: Snapshot) -> ReconciledSchema:
        if isinstance(self.plan, WriteRows | Derived):
            return self.plan.fit(snapshot)
        return ReconciledSchema(snapshot.schema)


def rows_call(
    author: Author, operation: str, data: RowData, partial: bool, options: WriteOptions
) -> WriteRequest:
    rest = options.copy()
    strategy, drop = rest.pop("schema_strategy", None), rest.pop("drop_unknown_columns", False)
    rows = WriteRows(operation, data, partial, strategy, drop)
    content = rest.pop("fingerprint", None) or data
    return WriteRequest.of(rows, author, rest, operation, content, partial, strategy, drop)
