"""DELETE and TRUNCATE."""

from contextlib import ExitStack

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.memory.spool import Spool
from hudi_flight_engine.write.revision.verdicts import Action
from hudi_flight_server.sql.change.clauses import Branch, Change, Clause, alias_of, changed_table
from hudi_flight_server.sql.change.destination import Destination, table_name
from hudi_flight_server.sql.change.revising import Evaluation, revise
from hudi_flight_server.sql.change.runs import Runs, with_parameters
from hudi_flight_server.sql.change.trees import allow_only, select
from hudi_flight_server.sql.execution import Execution, RowsChanged


def delete(execution: Execution, tree: exp.Delete, parameters: pa.Table) -> RowsChanged:
    allow_only(tree, "DELETE", "this", "using", "where", "with_")
    tree, runs = with_parameters(tree, parameters)
    name = changed_table(execution, tree.this)
    where = tree.args.get("where")
    if tree.args.get("using"):
        _check_names(execution, tree, runs)
    if sources := [*([runs.table] if runs else []), *(tree.args.get("using") or [])]:
        joins = [exp.Join(this=source) for source in sources[1:]]
        matches = select([exp.Literal.number(1)], sources[0], *joins)
        matches.set("where", where)
        where = exp.Where(this=exp.Exists(this=matches))
    rows = select([], tree.this)
    rows.set("where", where)
    branch = Branch(rows, [Clause(Action.DELETE)])
    change = Change(alias_of(tree.this), [branch], tree.args.get("with_"), runs.given)

    def evaluate(destination: Destination, resources: ExitStack) -> Spool:
        return Evaluation(destination, change).spool(resources)

    return revise(execution, name, evaluate)


def _check_names(execution: Execution, tree: exp.Delete, runs: Runs) -> None:
    """As a join, which refuses `id = s.id`. In EXISTS both would be the source's, and match all."""
    tree = tree.copy()
    sources = [*([runs.table] if runs else []), *tree.args["using"]]
    joined = select([exp.Literal.number(1)], tree.this, *(exp.Join(this=one) for one in sources))
    joined.set("where", tree.args.get("where"))
    joined.set("with_", tree.args.get("with_"))
    execution.schema_of(joined, runs.given)


def truncate(execution: Execution, tree: exp.TruncateTable, parameters: pa.Table) -> RowsChanged:
    allow_only(tree, "TRUNCATE", "expressions")
    if len(tree.expressions) != 1:
        raise UnsupportedError("TRUNCATE of several tables; each statement is one commit")
    with execution.tables.changing(table_name(execution, tree.expressions[0])) as table:
        nothing, request = table.describe().schema.empty_table(), execution.request
        return RowsChanged.by(
            table.overwrite_table(nothing, request_id=request.id, fingerprint=request.fingerprint)
        )
