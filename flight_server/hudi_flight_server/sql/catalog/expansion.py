"""Expanding a view: putting its query in the place of its name, within limits.

DuckDB then sees one query over tables. So a filter on a view prunes those tables, and each of them
is opened with the roles of whoever reads the view.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, NotFoundError, TooLargeError
from hudi_flight_server.core.auth import DeniedError
from hudi_flight_server.core.catalog_file import View
from hudi_flight_server.core.limits import CancelledError, check_statement
from hudi_flight_server.sql.syntax import (
    column,
    is_query,
    parse_statement,
    quoted,
    select,
    table_alias,
)
from hudi_flight_server.sql.tables import StatementTables

MAX_DEPTH = 16
_MAX_EXPANSIONS = 256
"""Each view may name another several times, so a few small ones can stand for a huge query."""
_STAND_IN = re.compile(r'"hudi#\d+#" AS ')


class ViewExpander:
    """Hands out the queries of the views that one query reads, and refuses too many or too deep."""

    def __init__(self, tables: StatementTables) -> None:
        self._settings = tables.session.settings
        self._path = tables.view_path
        self._num_views = 0
        self._num_characters = 0

    @contextmanager
    def expanding(self, view: View) -> Iterator[exp.Expr]:
        """Give a view's query, for the block to resolve. Errors there name the view."""
        self._check_limits(view)
        self._path.append(view.name)
        try:
            check_statement(view.sql, self._settings)
            if not is_query(query := parse_statement(view.sql)):  # a ticket may hold anything
                raise InvalidRequestError("expected a query")
            yield query
        except CancelledError:
            raise
        except (DeniedError, NotFoundError, InvalidRequestError) as error:
            kinds = (DeniedError, NotFoundError, InvalidRequestError)
            kind = next(one for one in kinds if isinstance(error, one))
            raise kind(f'in the view "{view.name}": {error}') from None
        finally:
            self._path.pop()

    def _check_limits(self, view: View) -> None:
        self._num_views += 1
        self._num_characters += len(view.sql)
        if view.name in self._path:
            raise InvalidRequestError(f'the view "{view.name}" would read itself')
        if len(self._path) == MAX_DEPTH:
            raise TooLargeError(
                f'"{self._path[0]}" nests views over {MAX_DEPTH} deep; make one of them a table'
            )
        max_characters = self._settings.max_statement_length
        if self._num_views > _MAX_EXPANSIONS or self._num_characters > max_characters:
            raise TooLargeError(
                f"the query names views over {_MAX_EXPANSIONS} times, or their queries have over "
                f"{max_characters:,} characters in all; make one of them a table"
            )


def stable_column_names(names: Sequence[str]) -> list[str]:
    """Take the stand-ins of tables out of the names that DuckDB gives to subqueries."""
    return [_STAND_IN.sub("", name) for name in names]


def put_view_query(reference: exp.Table, view: View, query: exp.Expr, names: Sequence[str]) -> None:
    """Make a reference, which has an alias, stand for a view's resolved query.

    `names` are those of the query's columns now.
    """
    positions = _find_positions(view, names)
    if positions != list(range(len(names))):
        numbered = table_alias("hudi#view", map(str, range(len(names))))
        values = [column(str(position)) for position in positions]
        query = select(values, exp.Subquery(this=query, alias=numbered))
    alias = reference.args["alias"]
    alias.set("columns", [*alias.columns, *map(quoted, view.columns[len(alias.columns) :])])
    reference.set("this", exp.Subquery(this=query))


def _find_positions(view: View, names: Sequence[str]) -> list[int]:
    """Find a view's columns by name, since a `*` gives others once a table is altered."""
    unused = defaultdict(list)
    for position, name in enumerate(stable_column_names(names)):
        unused[name.lower()].append(position)
    positions = []
    for wanted in view.query_columns:
        if not unused[wanted.lower()]:
            raise InvalidRequestError(
                f'the query no longer has the column "{wanted}"; use CREATE OR REPLACE VIEW'
            )
        positions.append(unused[wanted.lower()].pop(0))
    return positions
