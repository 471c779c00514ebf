"""The adapter, whose `available` methods macros call as `adapter.name(...)`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import agate
from dbt.adapters.__about__ import version as base_version
from dbt.adapters.base import AdapterConfig, BaseRelation, ConstraintSupport, available
from dbt.adapters.base.relation import AdapterTrackingRelationInfo
from dbt.adapters.hudi_flight import seeds
from dbt.adapters.hudi_flight.__version__ import version
from dbt.adapters.hudi_flight.column import HudiFlightColumn
from dbt.adapters.hudi_flight.connections import HudiFlightConnectionManager
from dbt.adapters.hudi_flight.cursor import split_statements
from dbt.adapters.sql import SQLAdapter
from dbt_common.contracts.constraints import ConstraintType
from dbt_common.exceptions import DbtConfigError, DbtDatabaseError

from hudi_flight import NotFoundError


@dataclass
class HudiFlightConfig(AdapterConfig):
    """The settings of a model's table."""

    primary_key: str | list[str] | None = None
    partition_by: str | list[str] | None = None
    ordering: str | list[str] | None = None
    table_type: str | None = None
    tblproperties: dict[str, Any] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class HudiFlightRelation(BaseRelation):
    """A table or a view."""

    require_alias: bool = False
    """dbt's alias for a filtered `ref`, as under `--empty`, would clash with the model's own."""


class HudiFlightAdapter(SQLAdapter):
    """What dbt needs of a warehouse beyond the macros."""

    ConnectionManager = HudiFlightConnectionManager
    Relation = HudiFlightRelation
    Column = HudiFlightColumn
    AdapterSpecificConfigs = HudiFlightConfig
    CONSTRAINT_SUPPORT = dict.fromkeys(ConstraintType, ConstraintSupport.NOT_SUPPORTED)

    connections: HudiFlightConnectionManager

    @classmethod
    def date_function(cls) -> str:
        return "now()"

    def valid_incremental_strategies(self) -> list[str]:
        return ["append", "merge", "insert_overwrite", "delete+insert", "microbatch"]

    def pre_model_hook(self, config: Mapping[str, Any]) -> None:
        if config.get("grants"):
            raise DbtConfigError("`grants` is not supported; give roles in the server's token file")

    @classmethod
    def get_adapter_run_info(cls, config: object) -> AdapterTrackingRelationInfo:
        """dbt would guess the module from the class's name, and miss the underscore."""
        return AdapterTrackingRelationInfo(cls.type(), base_version, version, {})

    def _make_match(
        self, relations_list: list[BaseRelation], database: str, schema: str, identifier: str
    ) -> list[BaseRelation]:
        """Ignore case in unquoted names. dbt expects them to be stored in lower case."""
        quoting = {part: self.config.quoting[part] for part in ("database", "schema", "identifier")}
        return [
            one
            for one in relations_list
            if one.quote(**quoting).replace(dbt_created=True).matches(database, schema, identifier)
        ]

    # Transactions

    @available.parse_none
    def begin_on_server(self) -> None:
        """Make the model's writes from here to its commit all or nothing."""
        self.connections.begin_on_server()

    @available.parse_none
    def execute_after_commit(self, sql: str) -> None:
        """Run a statement that cannot be rolled back, but only once the model has succeeded."""
        self.connections.execute_after_commit(sql)

    # Columns

    def get_columns_in_relation(self, relation: BaseRelation) -> list[HudiFlightColumn]:
        """Return the columns of a table or a view, or none if it does not exist."""
        try:
            return self._describe(relation.render())
        except DbtDatabaseError as error:
            if isinstance(error.__cause__, NotFoundError):
                return []
            raise

    def get_column_schema_from_query(self, sql: str) -> list[HudiFlightColumn]:
        *header, query = split_statements(sql)
        for statement in header:
            self.execute(statement)
        return self._describe(query)

    def expand_column_types(self, goal: BaseRelation, current: BaseRelation) -> None:
        """Do nothing, since strings have no length to expand."""

    def _describe(self, subject: str) -> list[HudiFlightColumn]:
        _, rows = self.execute(f"describe {subject}", fetch=True)
        return [
            HudiFlightColumn.from_describe(row["name"], row["type"], row["is_partition"])
            for row in rows
        ]

    # Seeds

    @available.parse_none
    def insert_seed(self, relation: BaseRelation, seed: agate.Table) -> None:
        """Send a seed's rows to a table, as Arrow."""
        if seed.rows:
            places = ", ".join("?" * len(seed.columns))
            statement = f"insert into {relation.render()} values ({places})"
            self.add_query(statement, bindings=seeds.to_arrow(seed))

    @classmethod
    def convert_agate_type(cls, agate_table: agate.Table, col_idx: int) -> str:
        return seeds.choose_type(agate_table.columns[col_idx])[0]
