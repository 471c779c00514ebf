"""A view's definition: making it from a CREATE VIEW, and writing it out as one again.

The query is kept as the user wrote it, except that every table and view gets its full name. So it
means the same for every reader, whatever their current schema and temporary tables.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.core.catalog_file import View
from hudi_flight_server.core.warehouse import is_temporary
from hudi_flight_server.sql.catalog.expansion import ViewExpander, stable_column_names
from hudi_flight_server.sql.catalog.grammar import CreateView
from hudi_flight_server.sql.catalog.information_schema import find_information_table
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.resolver import find_table_argument, names_a_table
from hudi_flight_server.sql.syntax import parse_statement, quoted
from hudi_flight_server.sql.tables import (
    CATALOG,
    StatementTables,
    split_table_name,
    to_table_name,
)


def define_view(execution: Execution, name: str, tree: CreateView) -> View:
    """Check the query of a CREATE VIEW, as its author, and return the view to store."""
    sql, reads = _write_full_names(execution.tables, tree.args["sql"])
    draft = View(name=name, sql=sql, columns=(), query_columns=(), reads=reads)
    with ViewExpander(execution.tables).expanding(draft) as query:
        query_columns = stable_column_names(execution.result_schema(query).names)
    listed: Sequence[tuple[str, str | None]] = tree.args.get("columns") or ()
    columns = [column for column, _ in listed] or query_columns
    _check_columns(columns, query_columns)
    return replace(
        draft,
        columns=columns,
        query_columns=query_columns,
        comment=tree.args.get("comment") or None,
        column_comments={column: comment for column, comment in listed if comment},
    )


def create_view_statement(view: View) -> str:
    """Return the CREATE VIEW that makes this view."""

    def comment_clause(comment: str | None) -> str:
        return f" COMMENT {_string_literal(comment)}" if comment else ""

    columns = [_quote(one) + comment_clause(view.column_comments.get(one)) for one in view.columns]
    is_plain = list(view.columns) == list(view.query_columns) and not view.column_comments
    clauses = ("" if is_plain else f" ({', '.join(columns)})") + comment_clause(view.comment)
    return f"CREATE VIEW {_full_name(view.name)}{clauses} AS\n{view.sql}"


def _check_columns(columns: Sequence[str], query_columns: Sequence[str]) -> None:
    if len(columns) != len(query_columns):
        raise InvalidRequestError(
            f"the view lists {len(columns)} columns, but its query has {len(query_columns)}"
        )
    seen = set()
    for column in columns:
        if not column or column.lower() in seen:
            raise InvalidRequestError(
                f'each column of a view needs a name of its own, and "{column}" is none; give '
                "it an alias"
            )
        seen.add(column.lower())


def _write_full_names(tables: StatementTables, sql: str) -> tuple[str, list[str]]:
    """Return a query's text with the full names of what it reads, and a list of those."""
    pieces, reads, position = [], set(), 0
    for start, end, text, is_string in sorted(set(_find_names(parse_statement(sql)))):
        if is_temporary(written := tables.qualify(text)):
            raise InvalidRequestError(
                f'a view cannot read the temporary table "{written}", which it would outlast'
            )
        view = tables.find_view(written)
        name = view.name if view else tables.find(written)
        as_string = _string_literal(".".join([CATALOG, *split_table_name(name)]))
        pieces += [sql[position:start], as_string if is_string else _full_name(name)]
        reads.add(name)
        position = end + 1
    return "".join([*pieces, sql[position:]]), sorted(reads)


def _find_names(query: exp.Expr) -> Iterator[tuple[int, int, str, bool]]:
    """Yield where each table's name starts and ends, the name, and whether it is in a string."""
    for reference in query.find_all(exp.Table):
        if argument := find_table_argument(reference):
            if not argument.is_string or "start" not in argument.meta:
                raise InvalidRequestError("in a view, give a function its table as a plain string")
            yield argument.meta["start"], argument.meta["end"], argument.name, True
        elif names_a_table(reference) and not find_information_table(to_table_name(reference)):
            first, last = reference.parts[0], reference.parts[-1]
            text = ".".join(part.name for part in reference.parts)
            yield first.meta["start"], last.meta["end"], text, False


def _full_name(name: str) -> str:
    schema, table = split_table_name(name)
    return ".".join([CATALOG, *map(_quote, [*schema.split("."), table])])


def _quote(name: str) -> str:
    return quoted(name).sql("duckdb")


def _string_literal(text: str) -> str:
    return exp.Literal.string(text).sql("duckdb")
