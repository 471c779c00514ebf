"""CALL: the actions that maintain a table, with their result as one row.

A procedure's arguments are the JSON fields of its action, and are checked as those are.
"""

import json
from typing import Any, get_type_hints

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine import (
    ArchiveResult,
    CleanResult,
    ClusteringResult,
    CompactionResult,
    EraseResult,
    IndexResult,
    SavepointResult,
    Verification,
    WriteResult,
)
from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_server.core.actions import decode_action, run_action
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.grammar import CallProcedure
from hudi_flight_server.sql.parameters import bind_parameters
from hudi_flight_server.sql.resolver import format_time_argument
from hudi_flight_server.sql.tables import join_table_name

_RESULTS: dict[str, type] = {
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
_TYPES: dict[object, pa.DataType] = {
    int: pa.int64(),
    bool: pa.bool_(),
    tuple[str, ...]: pa.list_(pa.string()),
}
"""Any other result is text, or JSON as text."""


def run_call(execution: Execution, tree: CallProcedure, parameters: pa.Table) -> pa.Table:
    """Run a procedure."""
    schema = call_schema(execution, tree)
    arguments = _evaluate_arguments(execution, bind_parameters(tree, parameters))
    if tree.name not in ("restore", "erase"):
        execution.request.refuse_id(f"CALL {tree.name}")
    elif request_id := execution.request.id:
        if arguments.get("request_id", request_id) != request_id:
            raise InvalidRequestError("the request id is given twice")
        arguments["request_id"] = request_id
    request = decode_action(tree.name, json.dumps(arguments).encode())
    execution.cancellation.check()
    result = run_action(execution.tables.session, tree.name, request)
    row = {field.name: _to_cell(result[field.name], field.type) for field in schema}
    return pa.Table.from_pylist([row], schema)


def call_schema(execution: Execution, tree: CallProcedure) -> pa.Schema:
    """Return the schema of a procedure's result, without running it."""
    if tree.name not in _RESULTS:
        advice = did_you_mean(tree.name, _RESULTS) or f"; there are {', '.join(_RESULTS)}"
        raise InvalidRequestError(f'unknown procedure "{tree.name}"{advice}')
    hints = get_type_hints(_RESULTS[tree.name])
    return pa.schema([(name, _TYPES.get(hint, pa.string())) for name, hint in hints.items()])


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
        name = join_table_name(table.split("."))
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
