"""The utility statements, each of which gives a small result: SHOW, DESCRIBE and CALL."""

import json
from typing import Any, get_type_hints

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine import (
    ArchiveResult,
    CleanResult,
    ClusteringResult,
    ColumnAttributes,
    CompactionResult,
    EraseResult,
    IndexResult,
    SavepointResult,
    Verification,
    WriteResult,
)
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.spi import META_COLUMNS, describe_columns, top_level_columns, type_name
from hudi_flight_server.core.actions import find_request_type, run_action
from hudi_flight_server.sql.catalog.information_schema import find_information_table
from hudi_flight_server.sql.ddl.show_create import create_statement
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.explain import EXPLAIN_SCHEMA
from hudi_flight_server.sql.grammar import CallProcedure, ShowCreate
from hudi_flight_server.sql.parameters import bind_parameters
from hudi_flight_server.sql.resolver import evaluate_as_of, format_time_argument
from hudi_flight_server.sql.syntax import Explain, is_query, select
from hudi_flight_server.sql.tables import (
    TableRead,
    to_table_name,
)

_TEXT: pa.DataType = pa.string()
_FLAG: pa.DataType = pa.bool_()

RESULT_SCHEMAS: dict[type[exp.Expr], pa.Schema] = {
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
            "default": _TEXT,
            "comment": _TEXT,
        }
    ),
    Explain: EXPLAIN_SCHEMA,
}


_PROCEDURE_RESULTS: dict[str, type] = {
    "compact": CompactionResult,
    "clean": CleanResult,
    "archive": ArchiveResult,
    "cluster": ClusteringResult,
    "index": IndexResult,
    "savepoint": SavepointResult,
    "verify": Verification,
    "restore": WriteResult,
    "erase": EraseResult,
}
_RESULT_COLUMN_TYPES: dict[object, pa.DataType] = {
    int: pa.int64(),
    bool: pa.bool_(),
    tuple[str, ...]: pa.list_(pa.string()),
}
"""The type of a column, by that of the result's field. Any other is text, or JSON as text."""


def run_show_create(execution: Execution, tree: ShowCreate, parameters: pa.Table) -> pa.Table:
    name = execution.tables.find(to_table_name(tree.this))
    statement = create_statement(name, execution.tables.open(name).describe())
    return pa.table([[statement]], schema=RESULT_SCHEMAS[ShowCreate])


def run_describe(execution: Execution, tree: exp.Describe, parameters: pa.Table) -> pa.Table:
    """List the columns of a query, or those of a table with their roles in it."""
    target, tables = bind_parameters(tree, parameters).this, execution.tables
    roles: list[tuple[str, ...]] = [(), (), ()]
    key_scopes: dict[str, str | None] = {}
    declared: dict[str, ColumnAttributes] = {}
    if isinstance(target, exp.Table) and _is_view(execution, target):
        view = tables.chosen.views.get(to_table_name(target))
        comments = view.column_comments if view else {}
        declared = {name: ColumnAttributes(comment=text) for name, text in comments.items()}
        target = select([exp.Star()], target)
    if isinstance(target, exp.Table):
        name = tables.find(to_table_name(target))
        as_of = evaluate_as_of(target, execution.evaluate_argument)
        snapshot = tables.snapshot(TableRead(name, as_of=as_of))
        fields = [field for field in snapshot.schema if field.name not in META_COLUMNS]
        config = snapshot.scan.plan.snapshot.config
        declared = describe_columns(snapshot.scan.plan.snapshot.schema)
        roles = [config.key, config.partition_by, config.ordering]
        key_scopes = dict.fromkeys(top_level_columns(*config.key), config.key_scope)
    else:
        fields = list(execution.result_schema(_require_query(target)))
    attributes = [declared.get(field.name, ColumnAttributes()) for field in fields]
    columns = [
        [field.name for field in fields],
        [type_name(field.type) for field in fields],
        [not one.not_null for one in attributes],
        *([field.name in role for field in fields] for role in roles),
        [key_scopes.get(field.name) for field in fields],
        [one.default for one in attributes],
        [one.comment for one in attributes],
    ]
    return pa.table(columns, schema=RESULT_SCHEMAS[exp.Describe])


def _is_view(execution: Execution, reference: exp.Table) -> bool:
    name = to_table_name(reference)
    return bool(find_information_table(name) or execution.tables.find_view(name))


def _require_query(tree: exp.Expr | None) -> exp.Expr:
    if tree is None or not is_query(tree):
        raise UnsupportedError(
            "DESCRIBE takes only a table or a query; give it one, with no options"
        )
    return tree


# CALL runs an action that maintains a table, and gives its result as one row. The arguments are the
# JSON fields of the action, and are checked as those are.


def run_call(execution: Execution, tree: CallProcedure, parameters: pa.Table) -> pa.Table:
    schema = call_schema(tree)
    arguments = _evaluate_arguments(execution, bind_parameters(tree, parameters))
    if tree.name not in ("restore", "erase"):
        execution.request.refuse_id(f"CALL {tree.name}")
    elif request_id := execution.request.id:
        if arguments.get("request_id", request_id) != request_id:
            raise InvalidRequestError("the request id is given twice")
        arguments["request_id"] = request_id
    request = find_request_type(tree.name).from_fields(arguments)
    execution.cancellation.check()
    result = run_action(execution.tables.session, tree.name, request)
    row = {field.name: _to_cell(result[field.name], field.type) for field in schema}
    return pa.Table.from_pylist([row], schema)


def call_schema(tree: CallProcedure) -> pa.Schema:
    """Return the schema of a procedure's result, without running it."""
    if tree.name not in _PROCEDURE_RESULTS:
        advice = (
            did_you_mean(tree.name, _PROCEDURE_RESULTS)
            or f"; there are {', '.join(_PROCEDURE_RESULTS)}"
        )
        raise InvalidRequestError(f'unknown procedure "{tree.name}"{advice}')
    hints = get_type_hints(_PROCEDURE_RESULTS[tree.name])
    return pa.schema(
        [(name, _RESULT_COLUMN_TYPES.get(hint, pa.string())) for name, hint in hints.items()]
    )


def _evaluate_arguments(execution: Execution, tree: exp.Expr) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for number, argument in enumerate(tree.expressions):
        is_named = isinstance(argument, exp.Kwarg)
        if number and not is_named:
            raise InvalidRequestError("after the table, write each argument as name => value")
        name, value = (argument.this.name, argument.expression) if is_named else ("table", argument)
        if name in arguments:
            raise InvalidRequestError(f'the argument "{name}" is given twice')
        arguments[name] = _to_json_value(name, execution.constant(value))
    if isinstance(table := arguments.get("table"), str):
        name = execution.tables.qualify(table)
        # An exact name needs no opening, so `verify` can be given a damaged table.
        is_exact = execution.tables.session.table_exists(name)
        arguments["table"] = name if is_exact else execution.tables.find(name)
    return arguments


def _to_json_value(name: str, scalar: "pa.Scalar[Any]") -> Any:
    if pa.types.is_timestamp(scalar.type) or pa.types.is_date(scalar.type):
        return format_time_argument(scalar)
    try:
        value = scalar.as_py()
        value = float(value) if pa.types.is_decimal(scalar.type) and scalar.is_valid else value
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, OverflowError):
        raise InvalidRequestError(f'the argument "{name}" cannot be this {scalar.type}') from None
    return value


def _to_cell(value: Any, type: pa.DataType) -> Any:
    is_json = type == pa.string() and not isinstance(value, str | None)
    return json.dumps(value) if is_json else value
