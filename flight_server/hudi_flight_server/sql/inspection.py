"""The statements that only report: SHOW TABLES, SHOW CREATE TABLE, DESCRIBE and EXPLAIN."""

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.spi import META_COLUMNS, top_level_columns, type_name
from hudi_flight_server.sql.ddl import create_statement
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.grammar import ShowCreate
from hudi_flight_server.sql.parameters import bind_parameters
from hudi_flight_server.sql.pushdown import TableSource
from hudi_flight_server.sql.resolver import evaluate_as_of
from hudi_flight_server.sql.syntax import Explain, is_query
from hudi_flight_server.sql.tables import TableRead, split_table_name, to_table_name

_TEXT: pa.DataType = pa.string()
_FLAG: pa.DataType = pa.bool_()

RESULT_SCHEMAS: dict[type[exp.Expr], pa.Schema] = {
    exp.Show: pa.schema({"name": _TEXT}),
    ShowCreate: pa.schema({"statement": _TEXT}),
    exp.Describe: pa.schema(
        {
            "name": _TEXT,
            "type": _TEXT,
            "nullable": _FLAG,
            "is_key": _FLAG,
            "is_partition": _FLAG,
            "is_ordering": _FLAG,
            "key_scope": _TEXT,
        }
    ),
    Explain: pa.schema({"plan": _TEXT}),
}


def run_show_tables(execution: Execution, tree: exp.Show, parameters: pa.Table) -> pa.Table:
    if tree.name not in ("TABLES", "ALL TABLES"):
        raise UnsupportedError(f"this server does not support SHOW {tree.name}")
    names = execution.tables.session.table_names()
    if source := tree.args.get("from_"):
        schema = ".".join(part.name for part in source.parts).lower()
        names = [name for name in names if split_table_name(name)[0].lower() == schema]
    return pa.table([names], schema=RESULT_SCHEMAS[exp.Show])


def run_show_create(execution: Execution, tree: ShowCreate, parameters: pa.Table) -> pa.Table:
    name = execution.tables.find(to_table_name(tree.this))
    statement = create_statement(name, execution.tables.open(name).describe())
    return pa.table([[statement]], schema=RESULT_SCHEMAS[ShowCreate])


def run_describe(execution: Execution, tree: exp.Describe, parameters: pa.Table) -> pa.Table:
    """List the columns of a query, or those of a table with their roles in it."""
    target, tables = bind_parameters(tree, parameters).this, execution.tables
    roles: list[tuple[str, ...]] = [(), (), ()]
    key_scopes: dict[str, str | None] = {}
    if isinstance(target, exp.Table):
        name = tables.find(to_table_name(target))
        as_of = evaluate_as_of(target, execution.evaluate_argument)
        snapshot = tables.snapshot(TableRead(name, as_of=as_of))
        fields = [field for field in snapshot.schema if field.name not in META_COLUMNS]
        config = snapshot.scan.plan.snapshot.config
        roles = [config.key, config.partition_by, config.ordering]
        key_scopes = dict.fromkeys(top_level_columns(*config.key), config.key_scope)
    else:
        fields = list(execution.result_schema(_require_query(target, "DESCRIBE")))
    columns = [
        [field.name for field in fields],
        [type_name(field.type) for field in fields],
        [field.nullable for field in fields],
        *([field.name in role for field in fields] for role in roles),
        [key_scopes.get(field.name) for field in fields],
    ]
    return pa.table(columns, schema=RESULT_SCHEMAS[exp.Describe])


def run_explain(execution: Execution, tree: Explain, parameters: pa.Table) -> pa.Table:
    """Show how far each table's scan is pruned, and then DuckDB's plan, line by line."""
    plan = execution.explain(_require_query(bind_parameters(tree, parameters).this, "EXPLAIN"))
    lines = [line for source in plan.sources for line in _describe_pruning(source)]
    return pa.table([[*lines, *plan.text.rstrip().splitlines()]], schema=RESULT_SCHEMAS[Explain])


def _describe_pruning(source: TableSource) -> list[str]:
    read, scan = source.snapshot.read, source.snapshot.scan
    whole, pruned = scan.plan.measure(), source.open_filtered_scan().plan.measure()
    return [
        f"Scan {read.table}: {read.query} at {scan.checkpoint}",
        f"  filter: {source.describe_filter() or 'none'}",
        f"  partitions: {pruned.partitions} of {whole.partitions}",
        f"  file slices: {pruned.file_slices} of {whole.file_slices}",
        f"  row groups: {pruned.row_groups} of {whole.row_groups}",
    ]


def _require_query(tree: exp.Expr | None, statement: str) -> exp.Expr:
    if tree is None or not is_query(tree):
        raise UnsupportedError(f"{statement} takes a query, with no options")
    return tree
