"""Loads files into a table as one commit, or checks them in a dry run."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from hudi_flight import Connection, Description, WriteResult
from hudi_flight.errors import NotFoundError
from hudi_flight.protocol.requests import PutRequest, TableSettings
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.spi import (
    IS_DELETED,
    RowChecker,
    TableDefinition,
)
from hudi_flight_tools.ingest.errors import LoadError
from hudi_flight_tools.ingest.options import (
    SCHEMA_STRATEGY_PROPERTY,
    FileOptions,
    LoadOperation,
    LoadOptions,
)
from hudi_flight_tools.ingest.sources.files.column_names import match_label
from hudi_flight_tools.ingest.sources.files.input_files import InputFile
from hudi_flight_tools.ingest.sources.files.input_reader import (
    InputReader,
    OnProgress,
    TableRules,
    WrongGuessError,
)

_PREVIEW_ROWS = 5


@dataclass(frozen=True)
class LoadResult:
    """What a load did, or what a dry run found that it would do."""

    operation: LoadOperation
    is_new: bool
    """The table did not exist before."""
    num_rows: int
    preview: pa.RecordBatch
    """It has the schema of the input and, after a dry run, the first rows."""
    notes: Sequence[str]
    result: WriteResult | None
    """It is None after a dry run."""
    warnings: Sequence[str]
    """Those of the write, or those that a dry run foresees."""


def load_files(
    db: Connection | None,
    files: Sequence[InputFile],
    options: LoadOptions,
    file_options: FileOptions,
    *,
    dry_run: bool = False,
    on_progress: OnProgress | None = None,
) -> LoadResult:
    """Stream the files to the server as one write. If any row is refused, nothing is committed.

    With no `db`, this is a dry run for a new table.
    """
    table = _describe_table(db, options) if db else None
    operation = options.operation or ("upsert" if (table or options).key else "append")
    rules = _build_rules(table, options, operation)
    if operation == "upsert" and not rules.key:
        raise LoadError("an upsert needs a table with a key; --key gives a new table one")

    reader = InputReader(files, file_options, rules)
    warnings: Sequence[str]
    while True:
        # A wrong guess of the types aborts the upload. The next pass knows the right ones.
        with suppress(WrongGuessError), reader.open_pass(on_progress) as batches:
            request = _build_request(options, operation, batches.schema, rules, is_new=not table)
            if dry_run or db is None:
                input_bytes = sum(file.size for file in files)
                result = None
                preview, warnings = _dry_run(batches, request, table, rules, input_bytes)
            else:
                # The public calls cannot create a table with any operation and message.
                result = WriteResult._from_json(db._transport.write(request, batches))
                preview, warnings = pa.RecordBatch.from_pylist([], batches.schema), result.warnings
            break
    return LoadResult(
        operation, not table, reader.num_rows, preview, reader.notes, result, warnings
    )


def _describe_table(db: Connection, options: LoadOptions) -> Description | None:
    """Return the table, if it agrees with the flags, or None if it is to be created."""
    try:
        table = db.table(options.table).describe()
    except NotFoundError as error:
        if options.create:
            return None
        raise NotFoundError(f"{error} (--create makes the table)") from None
    for flag in ("key", "partition_by", "ordering"):
        given, stored = getattr(options, flag), getattr(table, flag)
        if given and tuple(match_label(name, stored) for name in given) != stored:
            columns = ",".join(stored) or "none"
            raise LoadError(f"the table exists, and its --{flag.replace('_', '-')} is {columns}")
    if options.global_keys and table.partition_by and not table.global_keys:
        raise LoadError("the table exists, and was made without --global-keys")
    return table


def _build_rules(
    table: Description | None, options: LoadOptions, operation: LoadOperation
) -> TableRules:
    if table is None:
        return TableRules({}, options.key, options.ordering, options.partition_by)
    table_strategy = table.properties.get(SCHEMA_STRATEGY_PROPERTY, "enforce").lower()
    return TableRules(
        {field.name: field.type for field in table.schema},
        table.key,
        table.ordering,
        table.partition_by,
        merges_schema=(options.schema_strategy or table_strategy) == "merge",
        drops_unknown=options.drop_unknown_columns,
        replaces_by_partition=operation in ("upsert", "overwrite"),
        keeps_partition=operation == "upsert" and table.global_keys,
        keeps_missing=operation == "upsert" and options.missing_columns == "keep",
    )


def _build_request(
    options: LoadOptions,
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
            type=options.type,
            key=_resolve_columns(options.key, schema),
            partition_by=_resolve_columns(options.partition_by, schema),
            ordering=_resolve_columns(options.ordering, schema),
            global_keys=options.global_keys,
            if_not_exists=False,
        )
    return PutRequest(
        table=options.table,
        operation=operation,
        create=create,
        schema_strategy=options.schema_strategy,
        drop_unknown_columns=options.drop_unknown_columns,
        partial=rules.keeps_missing and not rules.types.keys() <= {*schema.names, IS_DELETED},
        message=options.message,
        request_id=str(uuid.uuid4()),
    )


def _resolve_columns(labels: Sequence[str], schema: pa.Schema) -> list[str]:
    """Find the columns that a flag names, which it may spell as the file's header does."""
    names = [match_label(label, schema.names) or label for label in labels]
    for name in names:
        if name.partition(".")[0] not in schema.names:
            raise LoadError(f'the input has no column "{name}", only {", ".join(schema.names)}')
    return names


def _dry_run(
    batches: pa.RecordBatchReader,
    request: PutRequest,
    table: Description | None,
    rules: TableRules,
    input_bytes: int,
) -> tuple[pa.RecordBatch, Sequence[str]]:
    """Check the rows as the server would. Return the first few, and the write's warnings."""
    schema = batches.schema
    preview = pa.RecordBatch.from_pylist([], schema)
    try:
        checker = RowChecker(
            table.properties if table else _define_new_table(request.create or TableSettings()),
            pa.schema(rules.types.items()) or schema,
            schema,
            operation=request.operation,
            merge_schema=rules.merges_schema,
            drop_unknown_columns=rules.drops_unknown,
            input_bytes=input_bytes,
        )
        for batch in batches:
            checker.add(pa.Table.from_batches([batch]))
            if not preview.num_rows:
                preview = batch[:_PREVIEW_ROWS]
    except (InvalidRequestError, SchemaMismatchError) as error:
        raise LoadError(str(error)) from None
    return preview, checker.warnings()


def _define_new_table(new: TableSettings) -> TableDefinition:
    return TableDefinition(
        "table",
        new.type,
        new.table_version,
        new.key,
        new.partition_by,
        new.ordering,
        new.global_keys,
    )
