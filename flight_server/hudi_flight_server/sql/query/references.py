"""Replaces each table reference in a query by a name that stands for pinned rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.schema.meta import META_COLUMNS
from hudi_flight_server.sql.literals import quoted
from hudi_flight_server.sql.query.functions import call_function, is_ours
from hudi_flight_server.sql.query.times import Evaluate, travel_time
from hudi_flight_server.sql.syntax import render
from hudi_flight_server.sql.tables import Pinned, Reading, Tables, name_of

Relation = Pinned | pa.Table
OWN_USE = "own use"
"""Marks a meta column that the server names, and its table. Other tables' `*` then lacks it."""


@dataclass(frozen=True)
class TableUse:
    pinned: Pinned
    schema: pa.Schema
    """The table's own columns, and then the meta columns that the query names."""


@dataclass(frozen=True)
class Resolved:
    sql: str
    tree: exp.Expr
    relations: dict[str, TableUse | pa.Table]
    names: dict[str, str]
    """What the query called each relation."""
    plain_scan: Pinned | None
    """The table, if the query only picks columns and rows of it, so that it can run in parts."""

    @property
    def uses(self) -> list[TableUse]:
        return [rows for rows in self.relations.values() if isinstance(rows, TableUse)]


def resolve(
    query: exp.Expr, tables: Tables, given: Mapping[str, Relation], evaluate: Evaluate
) -> Resolved:
    query = query.copy()
    identifiers = query.find_all(exp.Identifier)
    mentioned = {one.name.lower() for one in identifiers if OWN_USE not in one.meta}
    relations: dict[str, TableUse | pa.Table] = {}
    names = {}
    for reference in list(query.find_all(exp.Table)):
        if reference.root() is not query:  # it was part of an argument, which is a value by now
            continue
        if (rows := _relation(reference, tables, given, evaluate)) is None:
            continue
        stand_in = f"hudi#{len(relations)}#"
        wanted = set(META_COLUMNS) if OWN_USE in reference.meta else mentioned
        relations[stand_in] = _use(rows, wanted) if isinstance(rows, Pinned) else rows
        names[stand_in] = _own_name(reference)
        _rename(reference, stand_in)
    plain_scan = _plain_scan(query, relations)
    return Resolved(render(query), query, relations, names, plain_scan)


def is_common_table(reference: exp.Table) -> bool:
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
    reference: exp.Table, tables: Tables, given: Mapping[str, Relation], evaluate: Evaluate
) -> Relation | None:
    """None for what is DuckDB's to resolve."""
    as_of = travel_time(reference, evaluate)
    if not isinstance(reference.this, exp.Identifier | exp.Dot):
        if as_of is not None:
            raise InvalidRequestError("AS OF goes with the name of a table, not with a function")
        return call_function(reference.this, tables, evaluate) if is_ours(reference.this) else None
    if as_of is None:
        if is_common_table(reference):
            return None
        if len(reference.parts) == 1 and reference.name in given:
            return given[reference.name]
    return tables.pin(Reading(tables.find(name_of(reference)), as_of=as_of))


def _plain_scan(query: exp.Expr, relations: dict[str, TableUse | pa.Table]) -> Pinned | None:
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


def _use(pinned: Pinned, mentioned: set[str]) -> TableUse:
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
