"""Lets a query call a column by the label that it was made for, as in `SELECT "Order Date"`.

Tools that create a table go on to use the names that they gave, and do not look up the stored ones.
"""

from collections import defaultdict
from collections.abc import Sequence

from sqlglot import exp

from hudi_flight_engine.spi import TableSchema
from hudi_flight_server.sql.syntax import aliased, quoted, replace_node

_Names = dict[str, set[str]]
"""The names of the columns that have each label, by the label in lower case."""


def replace_labels(query: exp.Expr, tables: Sequence[tuple[str, TableSchema]]) -> None:
    """Replace labels by names, given the alias and the schema of each table in the query.

    A label stays if it could mean two names, or an alias. The result's columns keep their labels.
    """
    anywhere: _Names = defaultdict(set)
    by_table: dict[str, _Names] = defaultdict(lambda: defaultdict(set))
    for alias, schema in tables:
        for label, name in schema.labels:
            anywhere[label.lower()].add(name)
            by_table[alias.lower()][label.lower()].add(name)
    if not anywhere:
        return

    for alias in _list_derived_tables(query):  # a qualifier like that may mean either
        by_table.pop(alias, None)
    aliases = _list_aliases(query)
    for identifier in list(query.find_all(exp.Identifier)):
        use, label = identifier.parent, identifier.name.lower()
        if label not in anywhere or use is None or not _names_a_column(identifier):
            continue
        if isinstance(use, exp.Column) and use.table.lower() in by_table:
            names = by_table[use.table.lower()][label]
        else:
            own = identifier.find_ancestor(exp.Alias)  # as in `sum("A B") AS "A B"`
            names = anywhere[label] if all(one is own for one in aliases[label]) else set()
        if len(names) == 1:
            replace_node(identifier, quoted(*names))
            if (
                use.parent is query
                and isinstance(query, exp.Select)
                and use.arg_key == "expressions"
            ):
                replace_node(use, aliased(use.copy(), identifier.name))


def _names_a_column(identifier: exp.Identifier) -> bool:
    """Whether it is a column, a field or a name in USING, and not a table or an alias."""
    if isinstance(identifier.parent, exp.Column):
        return identifier.arg_key == "this"
    return isinstance(identifier.parent, exp.Dot | exp.Join)


def _list_derived_tables(query: exp.Expr) -> set[str]:
    """Return the aliases, in lower case, of the relations that name their own columns."""
    derived = {
        alias.name.lower()
        for alias in query.find_all(exp.TableAlias)
        if alias.columns or not isinstance(alias.parent, exp.Table)
    }
    readers = (table for table in query.find_all(exp.Table) if table.name.lower() in derived)
    return derived | {table.alias.lower() for table in readers}


def _list_aliases(query: exp.Expr) -> dict[str, list[exp.Expr]]:
    """Return the nodes that give a column each name, by the name in lower case."""
    aliases: dict[str, list[exp.Expr]] = defaultdict(list)
    for alias in query.find_all(exp.Alias):
        aliases[alias.alias.lower()].append(alias)
    for table in query.find_all(exp.TableAlias):
        for column in table.columns:
            aliases[column.name.lower()].append(table)
    return aliases
