"""ALTER TABLE … DROP PARTITION, which is an overwrite of the partitions with no rows."""

from contextlib import ExitStack

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, NotFoundError, UnsupportedError
from hudi_flight_engine.spi import StaticOverwrite
from hudi_flight_server.sql.dml.target import TargetTable, cast_for_column, resolve_target
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.grammar import DropPartition
from hudi_flight_server.sql.parameters import bind_parameters
from hudi_flight_server.sql.syntax import aliased, column, render, select, to_literal


class DropPartitionStatement:
    """A DROP PARTITION with its parameters bound."""

    def __init__(self, execution: Execution, tree: DropPartition, parameters: pa.Table) -> None:
        self._tree = bind_parameters(tree, parameters)
        self.table = resolve_target(execution, self._tree.this)

    def evaluate(self, target: TargetTable, spools: ExitStack) -> StaticOverwrite:
        """Work out which partitions to empty, on the target's snapshot."""
        partitions = []
        for clause in self._tree.expressions:
            partitions.append(values := _evaluate_partition(target, clause))
            if values.column_names != partitions[0].column_names:
                raise UnsupportedError(
                    "the partitions of one DROP must name the same columns; "
                    "give the others a statement of their own"
                )
            if not (self._tree.args.get("exists") or self._has_rows(target, values)):
                raise NotFoundError(f'"{self.table}" has no {render(clause)}')
        return StaticOverwrite(target.schema.empty_table(), pa.concat_tables(partitions))

    def _has_rows(self, target: TargetTable, values: pa.Table) -> bool:
        conditions = [
            column(name).eq(to_literal(value)) if value.is_valid else column(name).is_(exp.null())
            for name, (value,) in zip(values.column_names, values.columns, strict=True)
        ]
        query = select([exp.true()], self._tree.this.copy()).where(*conditions).limit(1)
        return sum(map(len, target.execution.batches(query))) > 0


def _evaluate_partition(target: TargetTable, clause: exp.Partition) -> pa.Table:
    """Return the values of PARTITION (name = value, ...) as one row, in the columns' types."""
    values = {}
    for item in clause.expressions:
        if not (isinstance(item, exp.EQ) and isinstance(item.this, exp.Column)):
            raise InvalidRequestError(
                "DROP PARTITION takes column = value; for a range, use DELETE"
            )
        if (name := target.resolve_partition_column(item.this.name)) in values:
            raise InvalidRequestError(f'the column "{name}" is given twice')
        value = item.expression.copy()
        type = pa.string() if value.is_string else None
        values[name] = cast_for_column(value, type, target.schema, (name,))
    query = exp.Select(expressions=[aliased(values[name], name) for name in sorted(values)])
    found = pa.Table.from_batches(list(target.execution.batches(query)))
    if found.num_rows != 1:
        raise InvalidRequestError("PARTITION takes one value for each column")
    return found
