"""Many rows of parameters as a table to join, so that one query serves them all."""

from dataclasses import dataclass
from typing import TypeVar, cast

import numpy as np
import pyarrow as pa
from sqlglot import exp

from hudi_flight_server.sql.change.trees import column, relation
from hudi_flight_server.sql.parameters import bind_parameters, parameter_index
from hudi_flight_server.sql.syntax import PARAMETER_COLUMN

Tree = TypeVar("Tree", bound=exp.Expr)

RUN = "hudi#run"
"""The column that numbers the rows of parameters."""
_TABLE = "hudi#parameters"


@dataclass(frozen=True)
class Runs:
    rows: pa.Table | None = None
    """None if the statement runs once."""

    def __bool__(self) -> bool:
        return self.rows is not None

    @property
    def given(self) -> dict[str, pa.Table]:
        return {} if self.rows is None else {_TABLE: self.rows}

    @property
    def table(self) -> exp.Table:
        return relation(_TABLE)


def with_parameters(tree: Tree, parameters: pa.Table) -> tuple[Tree, Runs]:
    """A copy in which each parameter is its value or, if it has several, a column of the runs."""
    if not parameters.num_columns or parameters.num_rows == 1:
        return cast(Tree, bind_parameters(tree, parameters)), Runs()
    names = [f"{PARAMETER_COLUMN}{number + 1}" for number in range(parameters.num_columns)]
    tree = tree.copy()
    for parameter in list(tree.find_all(exp.Placeholder)):
        parameter.replace(column(names[parameter_index(parameter)]))
    numbers = pa.array(np.arange(parameters.num_rows))
    return tree, Runs(parameters.rename_columns(names).append_column(RUN, numbers))
