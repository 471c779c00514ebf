"""What UPDATE, DELETE and MERGE have in common: rows, and clauses that say what becomes of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.write.revision.verdicts import Action
from hudi_flight_server.sql.change.destination import Destination, Path, spelling, table_name
from hudi_flight_server.sql.change.trees import is_default
from hudi_flight_server.sql.execution import Execution, ExtraTables
from hudi_flight_server.sql.resolver import SERVER_ADDED, is_cte_reference


@dataclass(frozen=True)
class Assignment:
    path: Path
    value: exp.Expr
    may_widen: bool = False


@dataclass(frozen=True)
class Clause:
    action: Action | None
    """None for rows of the source that are passed over."""
    assignments: Sequence[Assignment] = ()
    condition: exp.Expr | None = None

    def __post_init__(self) -> None:
        paths = sorted(one.path for one in self.assignments)
        for path, following in pairwise(paths):
            if following[: len(path)] == path:
                raise InvalidRequestError(f'the column "{".".join(path)}" is set twice')


@dataclass(frozen=True)
class Branch:
    """Each of the rows takes the first clause whose condition holds, if any does."""

    rows: exp.Select
    """With nothing selected yet."""
    clauses: Sequence[Clause]


@dataclass(frozen=True)
class Change:
    alias: str
    """What the branches call the changed table."""
    branches: Sequence[Branch]
    common: exp.With | None = None
    given: ExtraTables = field(default_factory=dict[str, pa.Table])
    numbers: Mapping[str, exp.Expr] = field(default_factory=dict)
    """More columns for the verdicts."""


def changed_table(execution: Execution, reference: exp.Expr) -> str:
    """Its name. The reference is marked as one whose meta columns are needed."""
    reference.meta[SERVER_ADDED] = True
    if isinstance(reference, exp.Table) and is_cte_reference(reference):
        raise InvalidRequestError(f'"{reference.name}" is a query of WITH, and cannot be changed')
    return table_name(execution, reference)


def alias_of(reference: exp.Table) -> str:
    return reference.alias or reference.parts[-1].name


def assignments(
    destination: Destination, alias: str, items: Sequence[exp.Expr], *, may_add: bool
) -> list[Assignment]:
    """Those of a SET."""
    return [
        assignment(destination, alias, name, value, may_add=may_add)
        for item in items
        for name, value in _pairs(item)
    ]


def assignment(
    destination: Destination, alias: str, name: exp.Expr, value: exp.Expr, *, may_add: bool
) -> Assignment:
    if not isinstance(name, exp.Column | exp.Dot) or name.is_star:
        raise InvalidRequestError("only a column, or a field of a struct, can be set")
    parts = [part.name for part in name.parts]
    if len(parts) > 1 and parts[0].lower() == alias.lower():
        is_column = spelling(parts[0], destination.schema.names) is not None
        if not is_column or spelling(parts[1], destination.schema.names) is not None:
            parts = parts[1:]
    path = destination.path_of(parts, may_be_new=may_add)
    return Assignment(path, exp.null() if is_default(value) else value)


def _pairs(item: exp.Expr) -> Iterator[tuple[exp.Expr, exp.Expr]]:
    if not isinstance(item, exp.EQ):
        raise InvalidRequestError("syntax error: SET takes column = value")
    names, values = item.this, item.expression
    if not isinstance(names, exp.Tuple):
        yield names.unnest(), values
    elif not isinstance(values, exp.Tuple):
        raise UnsupportedError("SET of several columns from one value; set each by itself")
    elif len(names.expressions) != len(values.expressions):
        raise InvalidRequestError("SET needs as many values as columns")
    else:
        yield from zip(names.expressions, values.expressions, strict=True)
