"""What it takes to add a kind of statement."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hudi_flight_engine import WriteResult
from hudi_flight_server.sql.execution import Execution


@dataclass(frozen=True)
class Changed:
    """The result of a statement that changes a table."""

    count: int = 0
    warnings: tuple[str, ...] = ()
    duplicate: bool = False
    """Whether it had run before under its request id, and this is the result of then."""

    @classmethod
    def by(cls, result: WriteResult, count: int | None = None) -> "Changed":
        total = result.num_inserts + result.num_updates + result.num_deletes
        return cls(total if count is None else count, result.warnings, result.duplicate)


@dataclass(frozen=True)
class Kind:
    """A statement other than a query. It runs once, in the call that asks for it."""

    run: Callable[[Execution, Any, pa.Table], Changed | pa.Table]
    """Takes the tree and the rows of parameters. A result with rows must be small."""
    schema: Callable[[Execution, Any], pa.Schema | None] = lambda execution, tree: None
    """That of the result, without running anything; None for a count."""
