"""SHOW TABLES, SHOW CREATE TABLE, DESCRIBE and EXPLAIN."""

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.spi import META_COLUMNS, top_level_columns, type_name
from hudi_flight_server.sql.ddl import create_statement
from hudi_flight_server.sql.execution import Execution, StatementHandler
from hudi_flight_server.sql.grammar import ShowCreate
from hudi_flight_server.sql.parameters import bind_parameters
from hudi_flight_server.sql.query import PlannedScan
from hudi_flight_server.sql.resolver import travel_time
from hudi_flight_server.sql.syntax import Explain, is_query
from hudi_flight_server.sql.tables import TableRead, split_table_name, to_table_name

_TEXT: pa.DataType = pa.string()
_FLAG: pa.DataType = pa.bool_()
_TABLES = pa.schema({"name": _TEXT})
_COLUMNS = pa.schema(
    {
        "name": _TEXT,
        "type": _TEXT,
        "nullable": _FLAG,
        "is_key": _FLAG,
        "is_partition": _FLAG,
        "is_ordering": _FLAG,
        "key_scope": _TEXT,
    }
)
_STATEMENT = pa.schema({"statement": _TEXT})
_PLAN = pa.schema({"plan": _TEXT})


def _show(execution: Execution, tree: exp.Show, parameters: pa.Table) -> pa.Table:
    if tree.name not in ("TABLES", "ALL TABLES"):
        raise UnsupportedError(f"this server does not support SHOW {tree.name}")
    names = execution.tables.names()
    if source := tree.args.get("from_"):
        schema = ".".join(part.name for part in source.parts).lower()
        names = [name for name in names if split_table_name(name)[0].lower() == schema]
    return pa.table([names], schema=_TABLES)


def _show_create(execution: Execution, tree: ShowCreate, parameters: pa.Table) -> pa.Table:
    name = execution.tables.find(to_table_name(tree.this))
    statement = create_statement(name, execution.tables.open(name).describe())
    return pa.table([[statement]], schema=_STATEMENT)


def _describe(execution: Execution, tree: exp.Describe, parameters: pa.Table) -> pa.Table:
    target, tables = bind_parameters(tree, parameters).this, execution.tables
    roles: list[tuple[str, ...]] = [(), (), ()]
    key_scopes: dict[str, str | None] = {}
    if isinstance(target, exp.Table):
        name = tables.find(to_table_name(target))
        pinned = tables.snapshot(TableRead(name, as_of=travel_time(target, execution.argument)))
        fields = [field for field in pinned.schema if field.name not in META_COLUMNS]
        found = pinned.table.describe()
        roles = [found.key, found.partition_by, found.ordering]
        key_scopes = dict.fromkeys(top_level_columns(*found.key), found.key_scope)
    else:
        fields = list(execution.result_schema(_query(target, "DESCRIBE")))
    columns = [
        [field.name for field in fields],
        [type_name(field.type) for field in fields],
        [field.nullable for field in fields],
        *([field.name in role for field in fields] for role in roles),
        [key_scopes.get(field.name) for field in fields],
    ]
    return pa.table(columns, schema=_COLUMNS)


def _explain(execution: Execution, tree: Explain, parameters: pa.Table) -> pa.Table:
    plan = execution.plan(_query(bind_parameters(tree, parameters).this, "EXPLAIN"))
    lines = [line for scan in plan.scans for line in _pruning(scan)]
    return pa.table([[*lines, *plan.text.rstrip().splitlines()]], schema=_PLAN)


def _pruning(scan: PlannedScan) -> list[str]:
    reading, whole, kept = (
        scan.pinned.reading,
        scan.pinned.whole.plan.measure(),
        scan.pruned().plan.measure(),
    )
    return [
        f"Scan {reading.table}: {reading.query} at {scan.pinned.whole.checkpoint}",
        f"  filter: {scan.filter or 'none'}",
        f"  partitions: {kept.partitions} of {whole.partitions}",
        f"  file slices: {kept.file_slices} of {whole.file_slices}",
        f"  row groups: {kept.row_groups} of {whole.row_groups}",
    ]


def _query(tree: exp.Expr | None, statement: str) -> exp.Expr:
    if tree is None or not is_query(tree):
        raise UnsupportedError(f"{statement} takes a query, with no options")
    return tree


KINDS: dict[type[exp.Expr], StatementHandler] = {
    exp.Show: StatementHandler(_show, lambda *_: _TABLES),
    ShowCreate: StatementHandler(_show_create, lambda *_: _STATEMENT),
    exp.Describe: StatementHandler(_describe, lambda *_: _COLUMNS),
    Explain: StatementHandler(_explain, lambda *_: _PLAN),
}
