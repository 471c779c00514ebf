"""The `ingest` commands, which copy a stream into a table. The package `ingest` does the work."""

from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from hudi_flight_tools.cli.options import (
    AllowLossy,
    ConnectionOptions,
    client_command,
    option_group,
    parse_key_values,
    split_names,
)
from hudi_flight_tools.cli.streaming import CommitInterval, running_ingest

if TYPE_CHECKING:
    from hudi_flight_tools.ingest.options import SinkOptions

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Copy a stream into a table.")


class _SchemaStrategy(StrEnum):
    """Not a `Literal`: `typing` caches those regardless of order, and `load` has another order."""

    merge = "merge"
    enforce = "enforce"


def _columns_option(purpose: str) -> object:
    return typer.Option(metavar="COLUMNS", help=f"Of a new table: {purpose}, with commas.")


def _parse_sink_options(
    *,
    table: Annotated[
        str,
        typer.Argument(
            help="The table to write, which keeps the offsets. It may have {topic}, {schema} or "
            "{table}. Default: the last two parts of each topic's name.",
            show_default=False,
        ),
    ] = "",
    format: Annotated[
        Literal["json", "avro", "debezium"],
        typer.Option(help="What a message holds: a row, or a change event in JSON or Avro."),
    ] = "json",
    create: Annotated[
        bool, typer.Option("--create", help="Make the table from the messages if it is missing.")
    ] = False,
    key: Annotated[str, _columns_option("its key (for Debezium, by default the messages')")] = "",
    partition_by: Annotated[str, _columns_option("its partition columns")] = "",
    ordering: Annotated[str, _columns_option("the columns whose larger value wins")] = "",
    global_keys: Annotated[
        bool,
        typer.Option(
            "--global-keys",
            help="Of a new table: a key is unique across partitions. Always so for Debezium.",
        ),
    ] = False,
    type: Annotated[
        Literal["mor", "cow"] | None, typer.Option(help="Of a new table. Default: mor.")
    ] = None,
    operation: Annotated[
        Literal["append", "upsert"] | None,
        typer.Option(help="Default: upsert if the table has a key."),
    ] = None,
    schema_strategy: Annotated[
        _SchemaStrategy | None,
        typer.Option(help="merge adds and widens columns. Default: the table's, else merge."),
    ] = None,
    encoding: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN=NAME",
            help="How a column is spelled, such as MicroTimestamp or Decimal(10,2). Repeatable.",
        ),
    ] = None,
    unavailable_value: Annotated[
        str, typer.Option(help="Debezium's placeholder for a value that did not change.")
    ] = "__debezium_unavailable_value",
    allow_lossy: AllowLossy = False,
    dead_letters: Annotated[
        str | None,
        typer.Option(metavar="TABLE", help="Put bad messages in this table, instead of stopping."),
    ] = None,
) -> "SinkOptions":
    """Collect the flags that any source of messages needs: how to decode and to store them."""
    if not unavailable_value:
        raise typer.BadParameter("it cannot be empty", param_hint="--unavailable-value")
    from hudi_flight_tools.ingest.options import SinkOptions

    return SinkOptions(
        table=table,
        format=format,
        encodings=parse_key_values(encoding, "--encoding"),
        unavailable_value=unavailable_value,
        allow_lossy=allow_lossy,
        operation=operation,
        schema_strategy=schema_strategy.value if schema_strategy else None,
        dead_letters=dead_letters,
        create=create,
        key=tuple(split_names(key)),
        partition_by=tuple(split_names(partition_by)),
        ordering=tuple(split_names(ordering)),
        global_keys=global_keys,
        type=type,
    )


@app.command()
@client_command
@option_group("sink_options", _parse_sink_options)
def kafka(
    connection_options: ConnectionOptions,
    topics: Annotated[str, typer.Argument(help="Names or patterns like 'shop.*', with commas.")],
    brokers: Annotated[str, typer.Option(metavar="HOST:PORT", help="One or more, with commas.")],
    sink_options: "SinkOptions",
    schema_registry: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="HUDI_FLIGHT_SCHEMA_REGISTRY",
            help="The registry that has the schemas of Avro messages.",
        ),
    ] = None,
    commit_interval: CommitInterval = 1.0,
    stop_at_end: Annotated[
        bool, typer.Option("--stop-at-end", help="Exit once what the topics hold now is stored.")
    ] = False,
    skip_lost: Annotated[
        bool,
        typer.Option("--skip-lost", help="Go on if messages were deleted before they were read."),
    ] = False,
    group: Annotated[
        str | None, typer.Option(help="Share the partitions with others in this consumer group.")
    ] = None,
    kafka_option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            envvar="HUDI_FLIGHT_KAFKA_OPTIONS",
            help="An option of librdkafka. Repeatable.",
        ),
    ] = None,
) -> None:
    """Copy Kafka topics of rows or Debezium events, in JSON or Avro, into tables exactly once."""
    if not (names := split_names(topics)):
        raise typer.BadParameter("name at least one topic", param_hint="TOPICS")
    if sink_options.format == "avro" and not schema_registry:
        raise typer.BadParameter("avro needs --schema-registry", param_hint="--format")
    options = parse_key_values(kafka_option, "--kafka-option")
    if find_spec("confluent_kafka") is None:
        raise SystemExit("Error: reading Kafka needs an extra: pip install 'hudi-flight[kafka]'")
    from hudi_flight_tools.ingest.options import KafkaOptions
    from hudi_flight_tools.ingest.sources.kafka import ingest_topics, raise_gc_threshold

    kafka_options = KafkaOptions(
        topics=tuple(names),
        brokers=brokers,
        options=options,
        schema_registry=schema_registry,
        group=group,
        skip_lost=skip_lost,
        stop_at_end=stop_at_end,
        commit_seconds=commit_interval,
    )
    connect = partial(
        connection_options.connect, creates=sink_options.create, maintenance=True, retries=0
    )
    raise_gc_threshold()
    with running_ingest() as lifecycle:
        ingest_topics(connect, kafka_options, sink_options, lifecycle)
