"""The commands that define tables: `create`, `alter`, `drop` and `ddl`."""

from typing import Annotated, Literal

import typer

from hudi_flight_tools.cli.inspection import print_description
from hudi_flight_tools.cli.options import (
    AsJson,
    ConnectionOptions,
    TableName,
    Yes,
    client_command,
    parse_key_values,
    repeatable_option,
    split_names,
)
from hudi_flight_tools.cli.terminal import confirm, print_result


def _columns_option(purpose: str) -> object:
    return typer.Option(metavar="COLUMNS", help=f"{purpose}, with commas.")


_Properties = Annotated[
    list[str] | None, repeatable_option("--property", "KEY=VALUE", "Set a property.")
]


@client_command
def create(
    connection_options: ConnectionOptions,
    table_name: Annotated[
        str, typer.Argument(metavar="TABLE", help="Such as trips or sales.trips.")
    ],
    schema: Annotated[
        str, typer.Option(metavar="COLUMNS", help='Such as "id bigint, fare decimal(9,2)".')
    ],
    key: Annotated[str | None, _columns_option("What identifies a row")] = None,
    partition_by: Annotated[str | None, _columns_option("The partition columns")] = None,
    ordering: Annotated[str | None, _columns_option("Those whose larger value wins")] = None,
    type: Annotated[
        Literal["mor", "cow"], typer.Option(help="Merge-on-read or copy-on-write.")
    ] = "mor",
    global_keys: Annotated[
        bool, typer.Option("--global-keys", help="Keys are unique across partitions.")
    ] = False,
    table_version: Annotated[int, typer.Option(metavar="N", help="6, 8 or 9.")] = 9,
    properties: _Properties = None,
    if_not_exists: Annotated[
        bool, typer.Option("--if-not-exists", help="Leave a table that is there as it is.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make an empty table. To make one from files, see load."""
    from hudi_flight_engine.spi import parse_columns

    columns, settings = parse_columns(schema), parse_key_values(properties, "--property")
    with connection_options.connect(creates=True) as connection:
        table = connection.create_table(
            table_name,
            columns,
            key=split_names(key),
            partition_by=split_names(partition_by),
            ordering=split_names(ordering),
            type=type,
            global_keys=global_keys,
            table_version=table_version,
            properties=settings,
            if_not_exists=if_not_exists,
        )
        print_description(table.describe(), as_json)


@client_command
def alter(
    connection_options: ConnectionOptions,
    table_name: TableName,
    add: Annotated[
        list[str] | None, repeatable_option("--add", "NAME=TYPE", "Add a column.")
    ] = None,
    drop: Annotated[list[str] | None, repeatable_option("--drop", "NAME", "Drop a column.")] = None,
    rename: Annotated[
        list[str] | None, repeatable_option("--rename", "OLD=NEW", "Rename one.")
    ] = None,
    retype: Annotated[
        list[str] | None, repeatable_option("--retype", "NAME=TYPE", "Widen one.")
    ] = None,
    move: Annotated[
        list[str] | None,
        repeatable_option("--move", "NAME=OTHER", "Put one after OTHER, or with none, first."),
    ] = None,
    properties: _Properties = None,
    unset: Annotated[
        list[str] | None, repeatable_option("--unset", "KEY", "Remove a property.")
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Change columns or properties, rewriting no data."""
    if not any((add, drop, rename, retype, move, properties, unset)):
        raise typer.BadParameter("say what to change, such as --add tip=double")
    with connection_options.open_table(table_name) as table:
        dropped = [name for one in drop or () for name in split_names(one)]
        confirm(yes or not dropped, lambda: f'Drop {", ".join(dropped)} from "{table_name}"?')
        description = table.alter(
            add=parse_key_values(add, "--add"),
            drop=dropped,
            rename=parse_key_values(rename, "--rename"),
            retype=parse_key_values(retype, "--retype"),
            move={name: other or None for name, other in parse_key_values(move, "--move").items()},
            properties={**dict.fromkeys(unset or ()), **parse_key_values(properties, "--property")},
        )
    print_description(description, as_json)


@client_command
def drop(
    connection_options: ConnectionOptions,
    table_name: TableName,
    purge: Annotated[
        bool, typer.Option("--purge", help="Delete its files, and do not move them to the trash.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Remove a table."""
    fate = "delete its files for good" if purge else "move its files to the warehouse's trash"
    with connection_options.connect() as connection:
        confirm(yes, lambda: f'Drop "{table_name}" and {fate}?')
        connection.drop_table(table_name, purge=purge)
    print_result({"table": table_name}, as_json, f'Dropped "{table_name}".')


@client_command
def ddl(
    connection_options: ConnectionOptions,
    table_name: TableName,
    dialect: Annotated[
        Literal["spark", "hive", "athena"], typer.Option(help="The engine that will run it.")
    ] = "spark",
    location: Annotated[
        str | None,
        typer.Option(
            metavar="URI",
            help="The table's folder, as that engine reaches it. Default: from --warehouse.",
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option(metavar="[DATABASE.]TABLE", help="Its name there. Default: TABLE.")
    ] = None,
) -> None:
    """Print the SQL that registers a table in Spark, Hive or Athena."""
    from hudi_flight_tools.cli.ddl import build_script, find_table_location

    if location == "" or (location is None and connection_options.warehouse is None):
        hint = "a server does not tell its paths, so give the table's folder, or --warehouse"
        raise typer.BadParameter(hint, param_hint="--location")
    with connection_options.connect() as connection:
        table = connection.table(table_name)
        description = table.describe()
        paths = table.partitions() if dialect != "spark" and description.partition_by else []
    location = location or find_table_location(
        connection_options.warehouse or "", table_name, dialect
    )
    script = build_script(dialect, name or table_name, location, description, paths)
    print(*(f"{statement};" for statement in script.statements), sep="\n\n")
    for warning in script.warnings:
        typer.echo(f"Warning: {warning}", err=True)
