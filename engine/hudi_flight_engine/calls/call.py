"""One write, as it was asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypedDict

import pyarrow as pa

from hudi_flight_engine.calls.derived import Derived
from hudi_flight_engine.calls.fingerprint import fingerprint_of
from hudi_flight_engine.calls.progress import Advance, Progress
from hudi_flight_engine.commit.author import Author, current_author
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.memory.spool import Data, whole
from hudi_flight_engine.schema.evolution import Fit
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write import by_rows
from hudi_flight_engine.write.batch import require_columns
from hudi_flight_engine.write.by_batches import plan_batches
from hudi_flight_engine.write.edits import WritePlan
from hudi_flight_engine.write.evolve import fit_rows
from hudi_flight_engine.write.overwrite import plan_overwrite
from hudi_flight_engine.write.target import Target

_LONGEST_REQUEST_ID = 256
_PLANNERS: dict[str, Callable[[Target, Data], WritePlan]] = {
    "append": by_rows.plan_append,
    "upsert": by_rows.plan_upsert,
    "delete": by_rows.plan_delete,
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
class Rows:
    operation: str
    data: Data
    partial: bool = False
    schema_strategy: str | None = None
    drop_unknown_columns: bool = False
    batch_sizes: tuple[int, ...] = ()
    """For an upsert whose rows are several batches, which apply in order."""

    def __post_init__(self) -> None:
        if not isinstance(self.data, Data):
            raise InvalidRequestError(
                f"rows come as a pyarrow Table or reader, not {type(self.data).__name__}"
            )
        if self.operation not in _PLANNERS:
            known = ", ".join(_PLANNERS)
            raise InvalidRequestError(f'no operation "{self.operation}"; use one of {known}')
        if self.partial and self.operation != "upsert":
            raise InvalidRequestError("only an upsert can be partial")

    def fit(self, snapshot: Snapshot) -> Fit:
        strategy = "enforce" if self.operation == "delete" else self.schema_strategy
        fit = fit_rows(snapshot, self.data.schema, strategy, self.drop_unknown_columns)
        if self.data.num_rows:
            require_columns(self.data.schema, self._partition_columns(snapshot.config), "partition")
        return fit

    def __call__(self, target: Target) -> WritePlan:
        columns = self.upserted_columns(target)
        if self.batch_sizes:
            return plan_batches(target, whole(self.data), self.batch_sizes, columns)
        if columns is not None:
            return by_rows.plan_upsert(target, self.data, columns)
        return _PLANNERS[self.operation](target, self.data)

    def upserted_columns(self, target: Target) -> pa.Schema | None:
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
class Call:
    plan: Rows | Callable[[Target], WritePlan]
    message: str | None = None
    request_id: str | None = None
    fingerprint: str = ""
    """Of what it asks for, if it has a request id. The message is no part of that."""
    check: Callable[[], None] | None = None
    """Runs under the table's lock, just before the commit."""
    progress: Progress = field(default_factory=Progress)
    author: Author = field(default_factory=current_author)
    """Taken on the caller's thread, since another may commit the call."""

    @classmethod
    def of(
        cls, plan: Rows | Callable[[Target], WritePlan], options: CommitOptions, *arguments: object
    ) -> "Call":
        """`arguments` are the operation's name and all that the plan was made from."""
        for name in options.keys() - CommitOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        advance = options.get("advance") or {}
        progress = Progress(options.get("writer_id"), options.get("sequence"), advance)
        request_id = options.get("request_id")
        sequences = progress.writer_id, progress.sequence, advance
        fingerprint = fingerprint_of(*arguments, *sequences) if request_id else ""
        return cls(plan, options.get("message"), request_id, fingerprint, progress=progress)

    def __post_init__(self) -> None:
        if self.request_id is not None and not 0 < len(self.request_id) <= _LONGEST_REQUEST_ID:
            raise InvalidRequestError(f"a request_id has 1 to {_LONGEST_REQUEST_ID} characters")

    def bytes_to_plan(self, step: int) -> int:
        """Rows are planned a step at a time, and take a few times their size meanwhile."""
        if isinstance(self.plan, Derived):
            return max(4 * step, self.plan.needed_bytes)
        return 4 * min(step, self.plan.data.nbytes) if isinstance(self.plan, Rows) else 2 * step

    def fit(self, snapshot: Snapshot) -> Fit:
        if isinstance(self.plan, Rows | Derived):
            return self.plan.fit(snapshot)
        return Fit(snapshot.schema)


def rows_call(operation: str, data: Data, partial: bool, options: WriteOptions) -> Call:
    rest = options.copy()
    strategy, drop = rest.pop("schema_strategy", None), rest.pop("drop_unknown_columns", False)
    rows = Rows(operation, data, partial, strategy, drop)
    content = rest.pop("fingerprint", None) or data
    return Call.of(rows, rest, operation, content, partial, strategy, drop)
