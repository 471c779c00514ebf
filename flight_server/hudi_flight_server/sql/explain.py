"""EXPLAIN and EXPLAIN ANALYZE: how much of each table a query reads, and DuckDB's steps."""

import json
import re
import time
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_server.core.connections import TEMPORARY_SCHEMA
from hudi_flight_server.core.warehouse import TEMPORARY_SCHEMA_NAME
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.parameters import bind_parameters
from hudi_flight_server.sql.pushdown import FilteredScan
from hudi_flight_server.sql.syntax import TOO_DEEP, Explain, is_query

EXPLAIN_SCHEMA = pa.schema({"plan": pa.string()})

_Step = dict[str, Any]
"""An operator in DuckDB's plan."""

_WRAPPING_STEPS = ("RESULT_COLLECTOR", "EXPLAIN_ANALYZE")
_STEP_NAMES = {"PYTHON_ARROW_SCAN": "Table scan", "CTE": "With", "CTE_SCAN": "Scan of WITH"}
_ESTIMATE = "Estimated Cardinality"
_INTERNAL_DETAIL = re.compile(rf"Function|.*(Index|Indexes|Mode|Consumers)|{_ESTIMATE}")
_INTERNAL_NAME = re.compile(r"#\[?\d|hudi#|__internal")
"""Finds a column that DuckDB knows only by its number, or a name that the server made up."""
_MAX_DETAIL_LENGTH = 500


def run_explain(execution: Execution, tree: Explain, parameters: pa.Table) -> pa.Table:
    """Describe a query line by line. With ANALYZE it is run, and its rows are thrown away."""
    query = bind_parameters(tree, parameters).this
    if query is None or not is_query(query):
        raise UnsupportedError(
            "EXPLAIN takes only a query, and no option but ANALYZE; write the SELECT that finds "
            "the rows"
        )
    describe = _describe_run if tree.args.get("analyze") else _describe_plan
    return pa.table([list(describe(execution, query))], schema=EXPLAIN_SCHEMA)


def _describe_plan(execution: Execution, query: exp.Expr) -> Iterator[str]:
    plan = execution.explain(query)
    for source in plan.sources:
        yield from _describe_pruning(source.planned)
    yield from _describe_steps(_parse(plan.steps))


def _describe_run(execution: Execution, query: exp.Expr) -> Iterator[str]:
    start = time.perf_counter()
    plan = execution.analyze(query)
    seconds = time.perf_counter() - start
    for source in plan.sources:
        if not source.started:
            yield f"{_describe_table(source.planned)}, not read"
        for scan in source.started:
            yield from _describe_pruning(scan)
            ending = "" if scan.is_finished else ", and the query needed no more"
            yield f"  rows: {scan.num_rows:,}{ending}"
            yield f"  time: {_format_time(scan.seconds)}"
    steps = _parse(plan.steps).get("operator", [])
    while len(steps) == 1 and steps[0]["name"] in _WRAPPING_STEPS:
        steps = steps[0].get("children", [])
    yield from _describe_steps(steps)
    yield f"Total time: {_format_time(seconds)}"


def _describe_table(scan: FilteredScan) -> str:
    read = scan.snapshot.read
    name = TEMPORARY_SCHEMA_NAME.sub(TEMPORARY_SCHEMA, read.table)
    return f"Scan {name}: {read.query} at {scan.snapshot.scan.checkpoint}"


def _describe_pruning(scan: FilteredScan) -> list[str]:
    whole, pruned = scan.snapshot.scan.plan.measure(), scan.open().plan.measure()
    return [
        _describe_table(scan),
        f"  filter: {scan.describe_filter() or 'none'}",
        f"  partitions: {pruned.partitions} of {whole.partitions}",
        f"  file slices: {pruned.file_slices} of {whole.file_slices}",
        f"  row groups: {pruned.row_groups} of {whole.row_groups}",
    ]


def _describe_steps(steps: list[_Step]) -> Iterator[str]:
    """Write each step on a line, above the steps that it reads from, which are indented."""
    waiting = [(step, 0) for step in reversed(steps)]
    while waiting:
        step, depth = waiting.pop()
        details = "; ".join(_list_details(step))
        if details or step["name"] != "PROJECTION" or not depth:
            name = _STEP_NAMES.get(step["name"]) or step["name"].replace("_", " ").capitalize()
            yield f"{'  ' * depth}{name}{_describe_size(step)}{details and f': {details}'}"
            depth += 1
        waiting += [(child, depth) for child in reversed(step.get("children", ()))]


def _describe_size(step: _Step) -> str:
    if "timing" in step:
        return f" ({_format_rows(step['intermediate_rows'])}, {_format_time(step['timing'])})"
    estimate = str(step.get("extra_info", {}).get(_ESTIMATE, ""))
    return f" (~{_format_rows(int(estimate))})" if estimate.isdecimal() else ""


def _list_details(step: _Step) -> Iterator[str]:
    for label, value in step.get("extra_info", {}).items():
        items = map(str, value if isinstance(value, list) else [value])
        text = ", ".join(item for item in items if not _INTERNAL_NAME.search(item))
        if text and not _INTERNAL_DETAIL.fullmatch(label):
            yield f"{label.lower()} {text[:_MAX_DETAIL_LENGTH]}"


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InvalidRequestError(TOO_DEEP) from None


def _format_rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def _format_time(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"
