"""Resolving a query's table references, so that DuckDB never sees a name from the catalog.

Each reference, with its time travel clause if it has one, and each call of a `hudi_` table function
becomes a stand-in name such as `"hudi#0#"`. The name stands for a snapshot or a small Arrow table,
which `query` registers with DuckDB. A view's name becomes its query, which is resolved in turn.
Whatever is not resolved here, the sandbox refuses to read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import date
from itertools import count
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine import SliceFiles
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.spi import META_COLUMNS
from hudi_flight_server.core.catalog_file import View
from hudi_flight_server.sql.catalog.expansion import ViewExpander, put_view_query
from hudi_flight_server.sql.catalog.information_schema import (
    InformationTable,
    find_information_table,
)
from hudi_flight_server.sql.catalog.listing import CatalogListing
from hudi_flight_server.sql.labels import replace_labels
from hudi_flight_server.sql.sandbox import Caller
from hudi_flight_server.sql.syntax import SERVER_ADDED, quoted, render
from hudi_flight_server.sql.tables import (
    StatementTables,
    TableRead,
    TableSnapshot,
    to_table_name,
)

Relation = TableSnapshot | pa.Table
"""The rows behind a table reference."""
ExtraTables = Mapping[str, Relation]
"""Names that a query may use as tables, ahead of the catalog's."""
EvaluateArgument = Callable[[exp.Expr], str | None]
"""Gives the value of a time, or of another constant argument, as text."""


_FUNCTION_PREFIX = "hudi_"
_FUNCTIONS = {
    "hudi_incremental": ("start_time", "end_time"),
    "hudi_changes": ("start_time", "end_time"),
    "hudi_read_optimized": ("as_of",),
    "hudi_timeline": (),
    "hudi_partitions": ("as_of",),
    "hudi_file_slices": ("as_of",),
}
"""The table functions, with their arguments after the table's name. Each may be null or omitted."""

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


@dataclass(frozen=True)
class ResolvedQuery:
    """A query whose tables all have stand-in names."""

    sql: str
    tree: exp.Expr
    relations: dict[str, TableUse | InformationUse | pa.Table]
    """The rows behind each stand-in."""
    names: dict[str, str]
    """What the query called each stand-in, for error messages."""
    plain_scan: TableSnapshot | None
    """The table, if the query only picks columns and rows of it, so that it can run in parts."""
    caller: Caller

    @property
    def snapshots(self) -> list[TableSnapshot]:
        return [one.snapshot for one in self.relations.values() if isinstance(one, TableUse)]


@dataclass(frozen=True)
class TableUse:
    """A snapshot as one reference in a query sees it."""

    snapshot: TableSnapshot
    schema: pa.Schema
    """The table's own columns, and then the meta columns that the query names."""


@dataclass(frozen=True)
class InformationUse:
    """A table of `information_schema`, with the listing that its rows will come from."""

    table: InformationTable
    listing: CatalogListing

    @property
    def schema(self) -> pa.Schema:
        return self.table.schema


class QueryResolver:
    """Resolves one query, and the queries of the views that it reads."""

    def __init__(
        self,
        tables: StatementTables,
        listing: CatalogListing,
        evaluate: EvaluateArgument,
        find_schema: Callable[[ResolvedQuery], pa.Schema],
    ) -> None:
        self._tables = tables
        self._listing = listing
        self._evaluate = evaluate
        self._find_schema = find_schema
        self._expander = ViewExpander(tables)
        self._numbers = count()

    def resolve(self, query: exp.Expr, extra: ExtraTables) -> ResolvedQuery:
        """Replace the table references in a copy of the query by stand-in names."""
        query = query.copy()
        identifiers = query.find_all(exp.Identifier)
        mentioned = {one.name.lower() for one in identifiers if SERVER_ADDED not in one.meta}
        relations: dict[str, TableUse | InformationUse | pa.Table] = {}
        names, views, schemas = {}, [], []
        for reference in list(query.find_all(exp.Table)):
            if reference.root() is not query:  # it was part of an argument, which is a value by now
                continue
            if (rows := self._find_relation(reference, extra)) is None:
                continue
            stand_in = f"hudi#{next(self._numbers)}#"
            names[stand_in] = _unqualified_name(reference)
            _rename_reference(reference, stand_in)
            if isinstance(rows, View):
                views.append((reference, rows))
            elif isinstance(rows, TableSnapshot):
                wanted = set(META_COLUMNS) if SERVER_ADDED in reference.meta else mentioned
                relations[stand_in] = _use_table(rows, wanted)
                schemas.append((reference.alias, rows.scan.plan.snapshot.schema))
            else:
                relations[stand_in] = rows
        plain_scan = _find_plain_scan(query, relations)

        # A view's query is resolved and checked alone, so nothing around it can change its meaning.
        for reference, view in views:
            with self._expander.expanding(view) as view_query:
                inner = self.resolve(view_query, {})
                put_view_query(reference, view, inner.tree, self._find_schema(inner).names)
            relations |= inner.relations
            names |= inner.names
        session = self._tables.session
        caller = Caller(session.context.user, session.connection.scope.schema)
        replace_labels(query, schemas)  # after the views, whose columns may have such names
        return ResolvedQuery(render(query), query, relations, names, plain_scan, caller)

    def _find_relation(
        self, reference: exp.Table, extra: ExtraTables
    ) -> Relation | InformationUse | View | None:
        """Find what a reference stands for. None if it is DuckDB's to resolve."""
        tables, as_of = self._tables, evaluate_as_of(reference, self._evaluate)
        if not isinstance(reference.this, exp.Identifier | exp.Dot) and as_of is not None:
            raise InvalidRequestError("AS OF goes with the name of a table, not with a function")
        if _is_table_function(reference):
            return _call_table_function(reference.this, tables, self._evaluate)
        if not names_a_table(reference):
            return None
        if as_of is None and len(reference.parts) == 1 and reference.name in extra:
            return extra[reference.name]
        name = to_table_name(reference)
        information = find_information_table(name)
        found = (
            InformationUse(information, self._listing) if information else tables.find_view(name)
        )
        if found is None:
            return tables.snapshot(TableRead(tables.find(name), as_of=as_of))
        if as_of is not None:
            raise InvalidRequestError(f'"{name}" is a view; put AS OF after the name of a table')
        return found


def names_a_table(reference: exp.Table) -> bool:
    """Whether a reference names a table or a view, and not a function or a query of WITH."""
    is_in_the_past = reference.args.get("version") or reference.args.get("when")
    is_name = isinstance(reference.this, exp.Identifier | exp.Dot)
    return is_name and bool(is_in_the_past or not is_cte_reference(reference))


def is_cte_reference(reference: exp.Table) -> bool:
    """Whether a WITH clause in scope defines the name."""
    if len(reference.parts) != 1:
        return False
    name, path = reference.name.lower(), list[exp.Expr]()
    node: exp.Expr | None = reference
    while node is not None:
        clause = node.args.get("with_")
        for cte in clause.expressions if clause else ():
            is_inside = any(step is cte for step in path)
            if cte.alias.lower() == name and (not is_inside or _is_in_recursive_term(cte, path)):
                return True
            if is_inside:  # the later definitions of this clause are out of scope
                break
        path.append(node)
        node = node.parent
    return False


def _is_in_recursive_term(cte: exp.CTE, path: list[exp.Expr]) -> bool:
    body, clause = cte.this.unnest(), cte.parent
    is_recursive = isinstance(clause, exp.With) and clause.recursive and isinstance(body, exp.Union)
    return is_recursive and any(step is body.expression for step in path)


def _use_table(snapshot: TableSnapshot, mentioned: set[str]) -> TableUse:
    own = [field for field in snapshot.schema if field.name not in META_COLUMNS]
    meta = [snapshot.schema.field(name) for name in META_COLUMNS if name in mentioned]
    return TableUse(snapshot, pa.schema([*own, *meta]))


def _find_plain_scan(query: exp.Expr, relations: Mapping[str, object]) -> TableSnapshot | None:
    """Return the table of a query of the form `SELECT columns FROM table [WHERE condition]`."""
    if not isinstance(query, exp.Select):
        return None
    if _list_clauses(query) - {"where"} != {"expressions", "from_"}:
        return None
    source = query.args["from_"].this
    use = relations.get(source.name) if isinstance(source, exp.Table) else None
    if not isinstance(use, TableUse) or use.snapshot.read.query != "snapshot":
        return None
    selected = [one.unalias() for one in query.expressions]
    is_plain = (
        _list_clauses(source) <= {"this", "alias"}
        and all(isinstance(one, exp.Column | exp.Star) for one in selected)
        and not any(_list_clauses(star) for one in selected for star in one.find_all(exp.Star))
        and len(list(query.find_all(exp.Query, exp.Table))) == 2  # so there is no subquery
    )
    return use.snapshot if is_plain else None


def _list_clauses(node: exp.Expr) -> set[str]:
    return {name for name, value in node.args.items() if value}


# Renaming references


def _unqualified_name(reference: exp.Table) -> str:
    return reference.parts[-1].name if reference.parts else reference.this.name


def _rename_reference(reference: exp.Table, stand_in: str) -> None:
    """Turn the reference into `stand_in AS name`, so that its columns still resolve."""
    if not reference.alias:
        _shorten_qualifiers(reference)
        reference.set("alias", exp.TableAlias(this=quoted(_unqualified_name(reference))))
    reference.set("this", quoted(stand_in))
    for clause in ("db", "catalog", "version", "when"):
        reference.set(clause, None)


def _shorten_qualifiers(reference: exp.Table) -> None:
    """Turn `sales.trips.id` into `trips.id`, since an alias has only one part."""
    name = [part.name.lower() for part in reference.parts]
    if len(name) == 1:
        return
    for column in list((reference.parent_select or reference).find_all(exp.Column)):
        parts = column.parts
        for length in range(2, min(len(name) + 1, len(parts))):
            if [part.name.lower() for part in parts[:length]] == name[-length:]:
                _check_not_shadowed(reference, column)
                remaining = reversed(parts[length - 1 :])
                keys = ("this", "table", "db", "catalog")
                column.replace(exp.Column(**dict(zip(keys, remaining, strict=False))))


def _check_not_shadowed(reference: exp.Table, column: exp.Column) -> None:
    """Refuse to turn `sales.trips.id` into `trips.id` inside a subquery over `eu.trips`."""
    scope = column.parent_select
    while scope is not None and scope is not reference.parent_select:
        for clause in filter(None, [scope.args.get("from_"), *(scope.args.get("joins") or ())]):
            for source in clause.find_all(exp.Table, exp.TableAlias):
                if source != reference and source.alias_or_name.lower() == reference.name.lower():
                    raise InvalidRequestError(
                        f'two tables here are called "{reference.name}"; give them aliases'
                    )
        scope = scope.parent_select


# Time travel


def evaluate_as_of(reference: exp.Table, evaluate: EvaluateArgument) -> str | None:
    """Return the time in a reference's time travel clause, or None if it has none."""
    if version := reference.args.get("version"):
        unit, is_point = version.name, version.text("kind") == "AS OF"
        expression = version.expression
    elif when := reference.args.get("when"):  # DuckDB's own AT (TIMESTAMP => ...)
        unit, is_point, expression = when.text("kind"), when.name == "AT", when.expression
    else:
        return None
    if unit.upper() != "TIMESTAMP":
        raise UnsupportedError(
            "a Hudi table only supports timestamp as snapshot ID; use FOR TIME AS OF"
        )
    if not is_point or expression is None:
        raise UnsupportedError("time travel takes AS OF and one time; use hudi_changes for a range")
    if (time := evaluate(expression)) is None:
        raise InvalidRequestError("the time after AS OF is null")
    return time


def format_time_argument(value: pa.Scalar[Any]) -> str | None:
    """Format a SQL value as the engine takes a time. None stands for null."""
    if pa.types.is_timestamp(value.type):
        value = value.cast(pa.timestamp("us", value.type.tz), safe=False)
    try:
        moment = value.as_py()
    except OverflowError:
        raise InvalidRequestError("the time is out of range") from None
    if moment is None:
        return None
    return moment.isoformat() if isinstance(moment, date) else str(moment)


# Table functions


def find_table_argument(reference: exp.Table) -> exp.Expr | None:
    """Return the argument that names the table, if the reference calls one of these functions."""
    if not _is_table_function(reference):
        return None
    others = _FUNCTIONS.get(reference.this.name.lower(), ())
    return _match_arguments(reference.this, ("table_name", *others)).get("table_name")


def _is_table_function(reference: exp.Table) -> bool:
    source = reference.this
    return isinstance(source, exp.Anonymous) and source.name.lower().startswith(_FUNCTION_PREFIX)


def _call_table_function(
    call: exp.Anonymous, tables: StatementTables, evaluate: EvaluateArgument
) -> Relation:
    function = call.name.lower()
    if function not in _FUNCTIONS:
        advice = did_you_mean(function, _FUNCTIONS) or f"; there are {', '.join(_FUNCTIONS)}"
        raise InvalidRequestError(f'no table function "{function}"{advice}')
    arguments = _match_arguments(call, ("table_name", *_FUNCTIONS[function]))
    name = evaluate(arguments["table_name"]) if "table_name" in arguments else None
    if name is None:
        raise InvalidRequestError(f"{function} takes the name of a table first, as a string")
    start, end, as_of = (
        evaluate(arguments[time]) if time in arguments else None
        for time in ("start_time", "end_time", "as_of")
    )
    table = tables.find(tables.qualify(name))

    match function:
        case "hudi_timeline":
            entries = tables.open(table).timeline(archived=True, pending=True)
            return pa.Table.from_pylist(list(map(asdict, entries)), _TIMELINE)
        case "hudi_file_slices":
            slices = _list_files(tables, table, as_of)
            return pa.Table.from_pylist(list(map(asdict, slices)), _FILE_SLICES)
        case "hudi_partitions":
            paths = sorted({one.partition_path for one in _list_files(tables, table, as_of)})
            return pa.table({"partition_path": pa.array(paths, _TEXT)})
    # The others are named after the engine's queries.
    query = function.removeprefix(_FUNCTION_PREFIX)
    return tables.snapshot(TableRead(table, query, as_of, start, end))


def _match_arguments(call: exp.Anonymous, names: tuple[str, ...]) -> dict[str, exp.Expr]:
    """Give each argument of a call its name, whether it was passed by position or by name."""
    matched = {}
    for position, argument in enumerate(call.expressions):
        if isinstance(argument, exp.Kwarg | exp.PropertyEQ):
            name, value = argument.this.name.lower(), argument.expression
        else:
            name, value = names[position] if position < len(names) else "", argument
        if name not in names or name in matched:
            raise InvalidRequestError(f"the arguments of {call.name} are {', '.join(names)}")
        matched[name] = value
    return matched


def _list_files(tables: StatementTables, table: str, as_of: str | None) -> list[SliceFiles]:
    return tables.snapshot(TableRead(table, as_of=as_of)).scan.plan.list_files()
