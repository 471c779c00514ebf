"""The times in time travel clauses and in the arguments of table functions."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import date
from functools import partial
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine import SliceFiles
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.spi import META_COLUMNS
from hudi_flight_server.sql.syntax import quoted, render
from hudi_flight_server.sql.tables import (
    StatementTables,
    TableRead,
    TableSnapshot,
    join_table_name,
    to_table_name,
)

Evaluate = Callable[[exp.Expr], str | None]
"""Gives the value of a time, or of another argument, as text."""


def travel_time(reference: exp.Table, evaluate: Evaluate) -> str | None:
    """None if the reference has no such clause."""
    if version := reference.args.get("version"):
        unit, is_point = version.name, version.text("kind") == "AS OF"
        expression = version.expression
    elif when := reference.args.get("when"):  # DuckDB's own AT (TIMESTAMP => ...)
        unit, is_point, expression = when.text("kind"), when.name == "AT", when.expression
    else:
        return None
    if unit.upper() != "TIMESTAMP":
        raise UnsupportedError("Hudi table only supports timestamp as snapshot ID")
    if not is_point or expression is None:
        raise UnsupportedError("time travel takes AS OF and one time; see hudi_changes for a range")
    if (time := evaluate(expression)) is None:
        raise InvalidRequestError("the time after AS OF is null")
    return time


def format_time_argument(value: "pa.Scalar[Any]") -> str | None:
    """As the engine takes it."""
    if pa.types.is_timestamp(value.type):
        value = value.cast(pa.timestamp("us", value.type.tz), safe=False)
    try:
        moment = value.as_py()
    except OverflowError:
        raise InvalidRequestError("the time is out of range") from None
    if moment is None:
        return None
    return moment.isoformat() if isinstance(moment, date) else str(moment)


_PREFIX = "hudi_"
_TEXT: pa.DataType = pa.string()
_COUNT: pa.DataType = pa.int64()
_TIMELINE = pa.schema(
    [
        *((name, _TEXT) for name in ("requested_time", "completion_time", "action", "state")),
        ("operation", _TEXT),
        *((name, _COUNT) for name in ("num_inserts", "num_updates", "num_deletes")),
        ("message", _TEXT),
        ("user", _TEXT),
    ]
)
_FILE_SLICES = pa.schema(
    {"partition_path": _TEXT, "file_id": _TEXT, "base_file": _TEXT, "log_files": pa.list_(_TEXT)}
)


def _window(
    query: str, tables: StatementTables, table: str, start: str | None, end: str | None
) -> TableSnapshot:
    return tables.snapshot(TableRead(table, query, start=start, end=end))


def _read_optimized(tables: StatementTables, table: str, as_of: str | None) -> TableSnapshot:
    return tables.snapshot(TableRead(table, "read_optimized", as_of))


def _timeline(tables: StatementTables, table: str) -> pa.Table:
    entries = tables.open(table).timeline(archived=True, pending=True)
    return pa.Table.from_pylist(list(map(asdict, entries)), _TIMELINE)


def _file_slices(tables: StatementTables, table: str, as_of: str | None) -> pa.Table:
    return pa.Table.from_pylist(list(map(asdict, _files(tables, table, as_of))), _FILE_SLICES)


def _partitions(tables: StatementTables, table: str, as_of: str | None) -> pa.Table:
    paths = sorted({one.partition_path for one in _files(tables, table, as_of)})
    return pa.table({"partition_path": pa.array(paths, _TEXT)})


def _files(tables: StatementTables, table: str, as_of: str | None) -> list[SliceFiles]:
    return tables.snapshot(TableRead(table, as_of=as_of)).whole.plan.list_files()


@dataclass(frozen=True)
class _Function:
    call: Callable[..., TableSnapshot | pa.Table]
    times: tuple[str, ...]
    """The arguments after the table's name. Each may be null or left out."""


_FUNCTIONS = {
    "hudi_incremental": _Function(partial(_window, "incremental"), ("start_time", "end_time")),
    "hudi_changes": _Function(partial(_window, "changes"), ("start_time", "end_time")),
    "hudi_read_optimized": _Function(_read_optimized, ("as_of",)),
    "hudi_timeline": _Function(_timeline, ()),
    "hudi_partitions": _Function(_partitions, ("as_of",)),
    "hudi_file_slices": _Function(_file_slices, ("as_of",)),
}


def is_ours(call: exp.Expr | None) -> bool:
    return isinstance(call, exp.Anonymous) and call.name.lower().startswith(_PREFIX)


def call_function(
    call: exp.Expr, tables: StatementTables, evaluate: Evaluate
) -> TableSnapshot | pa.Table:
    name = call.name.lower()
    if name not in _FUNCTIONS:
        advice = did_you_mean(name, _FUNCTIONS) or f"; there are {', '.join(_FUNCTIONS)}"
        raise InvalidRequestError(f'no table function "{name}"{advice}')
    function = _FUNCTIONS[name]
    arguments = _arguments(call, ("table_name", *function.times))
    table = evaluate(arguments["table_name"]) if "table_name" in arguments else None
    if table is None:
        raise InvalidRequestError(f"{name} takes the name of a table first, as a string")
    times = [evaluate(arguments[t]) if t in arguments else None for t in function.times]
    return function.call(tables, tables.find(join_table_name(table.split("."))), *times)


def _arguments(call: exp.Expr, names: tuple[str, ...]) -> dict[str, exp.Expr]:
    found = {}
    for position, argument in enumerate(call.expressions):
        if isinstance(argument, exp.Kwarg | exp.PropertyEQ):
            name, value = argument.this.name.lower(), argument.expression
        else:
            name, value = names[position] if position < len(names) else "", argument
        if name not in names or name in found:
            raise InvalidRequestError(f"the arguments of {call.name} are {', '.join(names)}")
        found[name] = value
    return found


Relation = TableSnapshot | pa.Table
SERVER_ADDED = "own use"
"""Marks a meta column that the server names, and its table. Other tables' `*` then lacks it."""


@dataclass(frozen=True)
class TableUse:
    pinned: TableSnapshot
    schema: pa.Schema
    """The table's own columns, and then the meta columns that the query names."""


@dataclass(frozen=True)
class Resolved:
    sql: str
    tree: exp.Expr
    relations: dict[str, TableUse | pa.Table]
    names: dict[str, str]
    """What the query called each relation."""
    plain_scan: TableSnapshot | None
    """The table, if the query only picks columns and rows of it, so that it can run in parts."""

    @property
    def uses(self) -> list[TableUse]:
        return [rows for rows in self.relations.values() if isinstance(rows, TableUse)]


def resolve(
    query: exp.Expr, tables: StatementTables, given: Mapping[str, Relation], evaluate: Evaluate
) -> Resolved:
    query = query.copy()
    identifiers = query.find_all(exp.Identifier)
    mentioned = {one.name.lower() for one in identifiers if SERVER_ADDED not in one.meta}
    relations: dict[str, TableUse | pa.Table] = {}
    names = {}
    for reference in list(query.find_all(exp.Table)):
        if reference.root() is not query:  # it was part of an argument, which is a value by now
            continue
        if (rows := _relation(reference, tables, given, evaluate)) is None:
            continue
        stand_in = f"hudi#{len(relations)}#"
        wanted = set(META_COLUMNS) if SERVER_ADDED in reference.meta else mentioned
        relations[stand_in] = _use(rows, wanted) if isinstance(rows, TableSnapshot) else rows
        names[stand_in] = _own_name(reference)
        _rename(reference, stand_in)
    plain_scan = _plain_scan(query, relations)
    return Resolved(render(query), query, relations, names, plain_scan)


def is_cte_reference(reference: exp.Table) -> bool:
    """Whether a WITH clause in scope defines the name."""
    if len(reference.parts) != 1:
        return False
    name, path = reference.name.lower(), list[exp.Expr]()
    node: exp.Expr | None = reference
    while node is not None:
        clause = node.args.get("with_")
        for common in clause.expressions if clause else ():
            is_inside = any(step is common for step in path)
            if common.alias.lower() == name and (not is_inside or _recurs(common, path)):
                return True
            if is_inside:
                break
        path.append(node)
        node = node.parent
    return False


def _recurs(common: exp.CTE, path: list[exp.Expr]) -> bool:
    body = common.this.unnest()
    clause = common.parent
    is_recursive = isinstance(clause, exp.With) and clause.recursive and isinstance(body, exp.Union)
    return is_recursive and any(step is body.expression for step in path)


def _relation(
    reference: exp.Table, tables: StatementTables, given: Mapping[str, Relation], evaluate: Evaluate
) -> Relation | None:
    """None for what is DuckDB's to resolve."""
    as_of = travel_time(reference, evaluate)
    if not isinstance(reference.this, exp.Identifier | exp.Dot):
        if as_of is not None:
            raise InvalidRequestError("AS OF goes with the name of a table, not with a function")
        return call_function(reference.this, tables, evaluate) if is_ours(reference.this) else None
    if as_of is None:
        if is_cte_reference(reference):
            return None
        if len(reference.parts) == 1 and reference.name in given:
            return given[reference.name]
    return tables.snapshot(TableRead(tables.find(to_table_name(reference)), as_of=as_of))


def _plain_scan(query: exp.Expr, relations: dict[str, TableUse | pa.Table]) -> TableSnapshot | None:
    if not isinstance(query, exp.Select) or _clauses(query) - {"where"} != {"expressions", "from_"}:
        return None
    source = query.args["from_"].this
    use = relations.get(source.name) if isinstance(source, exp.Table) else None
    if not isinstance(use, TableUse) or use.pinned.reading.query != "snapshot":
        return None
    picked = [one.unalias() for one in query.expressions]
    is_plain = (
        _clauses(source) <= {"this", "alias"}
        and all(isinstance(one, exp.Column | exp.Star) for one in picked)
        and not any(_clauses(star) for one in picked for star in one.find_all(exp.Star))
        and len(list(query.find_all(exp.Query, exp.Table))) == 2
    )
    return use.pinned if is_plain else None


def _clauses(node: exp.Expr) -> set[str]:
    return {name for name, value in node.args.items() if value}


def _use(pinned: TableSnapshot, mentioned: set[str]) -> TableUse:
    own = [field for field in pinned.schema if field.name not in META_COLUMNS]
    meta = [pinned.schema.field(name) for name in META_COLUMNS if name in mentioned]
    return TableUse(pinned, pa.schema([*own, *meta]))


def _own_name(reference: exp.Table) -> str:
    return reference.parts[-1].name if reference.parts else reference.this.name


def _rename(reference: exp.Table, stand_in: str) -> None:
    if not reference.alias:
        _shorten_qualifiers(reference)
        reference.set("alias", exp.TableAlias(this=quoted(_own_name(reference))))
    reference.set("this", quoted(stand_in))
    for clause in ("db", "catalog", "version", "when"):
        reference.set(clause, None)


def _shorten_qualifiers(reference: exp.Table) -> None:
    """`sales.trips.id` becomes `trips.id`, since an alias has one part."""
    name = [part.name.lower() for part in reference.parts]
    if len(name) == 1:
        return
    for column in list((reference.parent_select or reference).find_all(exp.Column)):
        parts = column.parts
        for length in range(2, min(len(name) + 1, len(parts))):
            if [part.name.lower() for part in parts[:length]] == name[-length:]:
                _check_not_hidden(reference, column)
                kept = reversed(parts[length - 1 :])
                keys = ("this", "table", "db", "catalog")
                column.replace(exp.Column(**dict(zip(keys, kept, strict=False))))


def _check_not_hidden(reference: exp.Table, column: exp.Column) -> None:
    """In a subquery over `eu.trips`, `sales.trips.id` must not become that table's `trips.id`."""
    scope = column.parent_select
    while scope is not None and scope is not reference.parent_select:
        for clause in filter(None, [scope.args.get("from_"), *(scope.args.get("joins") or ())]):
            for source in clause.find_all(exp.Table, exp.TableAlias):
                if source != reference and source.alias_or_name.lower() == reference.name.lower():
                    raise InvalidRequestError(
                        f'two tables here are called "{reference.name}"; give them aliases'
                    )
        scope = scope.parent_select
