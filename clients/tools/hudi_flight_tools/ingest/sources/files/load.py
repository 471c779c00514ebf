"""Loads files into a table as one commit."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight import Connection, Description, WriteResult
from hudi_flight.errors import NotFoundError
from hudi_flight.protocol.requests import PutRequest, TableSettings
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.spi import (
    IS_DELETED,
    Shuffle,
    TableConfig,
    TableDefinition,
    TableSchema,
    check_key_columns,
    coerce_rows,
    evolve_schema,
    factorize_strings,
    generator_properties,
    new_config,
    possible_key_formats,
    possible_path_formats,
    repeated_key_warnings,
    shift_row_number,
)
from hudi_flight_tools.ingest.errors import LoadError
from hudi_flight_tools.ingest.options import FileOptions, LoadOperation, LoadOptions
from hudi_flight_tools.ingest.sources.files.input_files import InputFile
from hudi_flight_tools.ingest.sources.files.input_reader import InputReader, TableRules
from hudi_flight_tools.ingest.sources.files.names import match

# TODO fold into a docstring (load):
# Files to a table, as one commit. A client of the server, behind `hudi-flight load`.
#
# `sources` finds the files, the readers cut them into `chunks`, `columns` give those their types,
# `passes` reads the input until those types hold for all of it, and `run` sends it.


_SHARE_BYTES = 16 << 20
"""Of the files, which may be compressed, for each share of the keys that is counted in memory."""


class Repeats:
    """The keys wait on disk. Every form that a table may give them tells the same ones apart."""

    def __init__(self, config: TableConfig, schema: pa.Schema, input_bytes: int) -> None:
        self._keys = possible_key_formats(config, schema)[0]
        self._paths = [] if config.global_keys else possible_path_formats(config, schema)[:1]
        self._shuffle = Shuffle(input_bytes, _SHARE_BYTES)
        self._num_rows = 0

    def add(self, rows: pa.Table) -> None:
        if not rows.num_rows:
            return
        try:
            keys = self._keys.format(rows, strict=True)
        except InvalidRequestError as error:
            raise LoadError(shift_row_number(str(error), self._num_rows)) from None
        for form in self._paths:
            paths, codes = form.format(rows, strict=False)
            folders = pa.array(paths, pa.string()).take(codes)
            keys = pc.call_function("binary_join_element_wise", [folders, keys, "\0"])
        self._shuffle.add(pa.table({"key": keys}), keys)
        self._num_rows += rows.num_rows

    def count(self) -> int:
        return self._num_rows - sum(factorize_strings(share["key"])[1] for share in self._shuffle)


_STRATEGY = "hoodie.schema.evolution.strategy"
_PREVIEW_ROWS = 5


@dataclass(frozen=True)
class LoadResult:
    operation: LoadOperation
    is_new: bool
    num_rows: int
    preview: pa.RecordBatch
    """Has the schema and, after a dry run, the first rows."""
    notes: Sequence[str]
    result: WriteResult | None
    """None for a dry run."""
    warnings: Sequence[str]
    """Those of the write, or those that a dry run foresees."""


def load_files(
    db: Connection | None,
    sources: Sequence[InputFile],
    target: LoadOptions,
    reading: FileOptions,
    *,
    dry_run: bool = False,
    advance: Callable[[int], None] = lambda rows: None,
) -> LoadResult:
    """Nothing is committed unless all the input is sound. `advance` is told the rows so far.

    With no `db`, it is a dry run for a new table.
    """
    table = _describe(db, target) if db else None
    operation = target.operation or ("upsert" if (table or target).key else "append")
    rules = _rules(table, target, operation)
    if operation == "upsert" and not rules.key:
        raise LoadError("an upsert needs a table with a key; --key gives a new table one")

    def consume(
        batches: pa.RecordBatchReader,
    ) -> tuple[pa.RecordBatch, WriteResult | None, Sequence[str]]:
        request = _request(target, operation, batches.schema, rules, is_new=table is None)
        if dry_run or db is None:
            config = _config(table, request, batches.schema)
            keyed = config if config.key and operation != "append" else None
            first, repeats = _rehearse(batches, rules, keyed, sum(one.size for one in sources))
            return first, None, repeated_key_warnings(repeats)
        # The public calls cannot make a table with any operation and message.
        result = WriteResult._from_json(db._transport.write(request, batches))
        return pa.RecordBatch.from_pylist([], batches.schema), result, result.warnings

    rows = InputReader(sources, reading, rules)
    preview, result, warnings = rows.feed(consume, advance)
    return LoadResult(
        operation, table is None, rows.num_rows, preview, rows.notes, result, warnings
    )


def _describe(db: Connection, target: LoadOptions) -> Description | None:
    try:
        table = db.table(target.table).describe()
    except NotFoundError as error:
        if target.create:
            return None
        raise NotFoundError(f"{error} (--create makes the table)") from None
    for flag in ("key", "partition_by", "ordering"):
        given, stored = getattr(target, flag), getattr(table, flag)
        if given and tuple(match(name, stored) for name in given) != stored:
            what = ",".join(stored) or "none"
            raise LoadError(f"the table exists, and its --{flag.replace('_', '-')} is {what}")
    if target.global_keys and table.partition_by and not table.global_keys:
        raise LoadError("the table exists, and was made without --global-keys")
    return table


def _rules(table: Description | None, target: LoadOptions, operation: LoadOperation) -> TableRules:
    if table is None:
        return TableRules({}, target.key, target.ordering, target.partition_by)
    strategy = target.schema_strategy or table.properties.get(_STRATEGY, "enforce").lower()
    return TableRules(
        {field.name: field.type for field in table.schema},
        table.key,
        table.ordering,
        table.partition_by,
        merges=strategy == "merge",
        drops_unknown=target.drop_unknown_columns,
        replaces_by_partition=operation in ("upsert", "overwrite"),
        keeps_partition=operation == "upsert" and table.global_keys,
        keeps_missing=operation == "upsert" and target.missing_columns == "keep",
    )


def _named(labels: Sequence[str], schema: pa.Schema) -> list[str]:
    """As the user may know them from the file's header."""
    names = [match(label, schema.names) or label for label in labels]
    for name in names:
        if name.partition(".")[0] not in schema.names:
            raise LoadError(f'the input has no column "{name}", only {", ".join(schema.names)}')
    return names


def _request(
    target: LoadOptions,
    operation: LoadOperation,
    schema: pa.Schema,
    rules: TableRules,
    *,
    is_new: bool,
) -> PutRequest:
    create = None
    if is_new:
        if not schema.names:
            raise LoadError("the input has no rows, and so no columns to make a table with")
        create = TableSettings(
            type=target.type,
            key=_named(target.key, schema),
            partition_by=_named(target.partition_by, schema),
            ordering=_named(target.ordering, schema),
            global_keys=target.global_keys,
            if_not_exists=False,
        )
    return PutRequest(
        table=target.table,
        operation=operation,
        create=create,
        schema_strategy=target.schema_strategy,
        drop_unknown_columns=target.drop_unknown_columns,
        partial=rules.keeps_missing and not rules.types.keys() <= {*schema.names, IS_DELETED},
        message=target.message,
        request_id=str(uuid.uuid4()),
    )


def _config(table: Description | None, request: PutRequest, schema: pa.Schema) -> TableConfig:
    """That of the table, or of the one that the request would make."""
    if table is not None:
        return TableConfig(table.properties)
    new = request.create or TableSettings()
    version, key, partition_by = new.table_version, new.key, new.partition_by
    layout = TableDefinition(
        "table", new.type, version, key, partition_by, new.ordering, new.global_keys
    )
    config = new_config(layout, generator_properties(key, partition_by, version), {})
    check_key_columns(config, TableSchema.from_arrow(schema, "table").arrow)
    return config


def _rehearse(
    batches: pa.RecordBatchReader, rules: TableRules, keyed: TableConfig | None, input_bytes: int
) -> tuple[pa.RecordBatch, int]:
    """Checks the rows as the server would. Returns the first, and how many repeat a key.

    `keyed` is the table's configuration, if the write keeps one row for each key.
    """
    schema = batches.schema
    first: list[pa.RecordBatch] = []
    try:
        stored = TableSchema.from_arrow(pa.schema(rules.types.items()) or schema, "table")
        fitted = evolve_schema(
            stored,
            schema,
            merge=rules.merges,
            drop_unknown=rules.drops_unknown,
            protected=[*rules.key, *rules.partition_by],
            allow_on_read=True,
        )
        repeats = Repeats(keyed, fitted.schema.arrow, input_bytes) if keyed else None
        for batch in batches:
            rows = coerce_rows(pa.Table.from_batches([batch]), fitted.schema)
            if repeats:
                repeats.add(rows)
            if not first or not first[0].num_rows:
                first = [batch[:_PREVIEW_ROWS]]
    except SchemaMismatchError as error:
        raise LoadError(str(error)) from None
    return first[0], repeats.count() if repeats else 0
