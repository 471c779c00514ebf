"""Checking rows as a write would, from a table's description alone and with no storage.

It serves a client's dry run, such as `hudi-flight load --dry-run`, which cannot open the table.
"""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.binary import factorize_strings
from hudi_flight_engine.config.property_rules import TableDefinition, new_config
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.keygen.generator import check_key_columns, possible_key_formats
from hudi_flight_engine.keygen.generator_types import generator_properties
from hudi_flight_engine.keygen.partition_paths import possible_path_formats
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.evolution import evolve_schema
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.write.plan import repeated_key_warnings
from hudi_flight_engine.write.precombine import shift_row_number

_INPUT_BYTES_PER_BUCKET = 16 << 20
"""The keys of this much input, which may be compressed, are counted in memory at a time."""


class RowChecker:
    """Takes the rows of one write piece by piece, and raises what the write would refuse.

    `table` is the properties of a table that exists, or the definition of one that the write
    would create. `input_bytes` is roughly the size of all the rows.
    """

    def __init__(
        self,
        table: Mapping[str, str] | TableDefinition,
        table_columns: pa.Schema,
        row_columns: pa.Schema,
        *,
        operation: str,
        merge_schema: bool,
        drop_unknown_columns: bool,
        input_bytes: int,
    ) -> None:
        if isinstance(table, TableDefinition):
            config = _new_table_config(table, row_columns)
        else:
            config = TableConfig(table)
        self._schema = evolve_schema(
            TableSchema.from_arrow(table_columns, "table"),
            row_columns,
            merge=merge_schema,
            drop_unknown=drop_unknown_columns,
            protected=[*config.key, *config.partition_by],
            allow_on_read=True,
        ).schema
        self._repeats: _RepeatedKeyCounter | None = None
        if config.key and operation != "append":
            self._repeats = _RepeatedKeyCounter(config, self._schema.arrow, input_bytes)

    def add(self, rows: pa.Table) -> None:
        rows = coerce_rows(rows, self._schema)
        if self._repeats and rows.num_rows:
            self._repeats.add(rows)

    def warnings(self) -> tuple[str, ...]:
        """Return the warnings that the write would give. Call it once, after the last rows."""
        return repeated_key_warnings(self._repeats.count() if self._repeats else 0)


def _new_table_config(definition: TableDefinition, columns: pa.Schema) -> TableConfig:
    """Return the configuration of a new table, or refuse it as creating the table would."""
    defaults = generator_properties(definition.key, definition.partition_by, definition.version)
    config = new_config(definition, defaults, {})
    check_key_columns(config, TableSchema.from_arrow(columns, "table").arrow)
    return config


class _RepeatedKeyCounter:
    """Counts the rows that repeat the key of another. The keys are spilled to disk."""

    def __init__(self, config: TableConfig, schema: pa.Schema, input_bytes: int) -> None:
        # Every format that a table may give its keys and paths tells the same ones apart.
        self._key_format = possible_key_formats(config, schema)[0]
        self._path_format = None if config.global_keys else possible_path_formats(config, schema)[0]
        self._shuffle = Shuffle(input_bytes, _INPUT_BYTES_PER_BUCKET)
        self._num_rows = 0

    def add(self, rows: pa.Table) -> None:
        try:
            keys = self._key_format.format(rows, strict=True)
        except InvalidRequestError as error:
            raise InvalidRequestError(shift_row_number(str(error), self._num_rows)) from None
        if self._path_format:
            paths, codes = self._path_format.format(rows, strict=False)
            folders = pa.array(paths, pa.string()).take(codes)
            keys = pc.call_function("binary_join_element_wise", [folders, keys, "\0"])
        self._shuffle.add(pa.table({"key": keys}), keys)
        self._num_rows += rows.num_rows

    def count(self) -> int:
        num_distinct = sum(factorize_strings(bucket["key"])[1] for bucket in self._shuffle)
        return self._num_rows - num_distinct
