"""Table commands."""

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
    repeatable,
    split_names,
)
from hudi_flight_tools.cli.terminal import confirm, print_result


def _columns(purpose: str) -> object:
    return typer.Option(metavar="COLUMNS", help=f"{purpose}, with commas.")


_Properties = Annotated[list[str] | None, repeatable("--property", "KEY=VALUE", "Set a property.")]


@client_command
def create(
    place: ConnectionOptions,
    table: Annotated[str, typer.Argument(metavar="TABLE", help="Such as trips or sales.trips.")],
    schema: Annotated[
        str, typer.Option(metavar="COLUMNS", help='Such as "id bigint, fare decimal(9,2)".')
    ],
    key: Annotated[str | None, _columns("What identifies a row")] = None,
    partition_by: Annotated[str | None, _columns("The partition columns")] = None,
    ordering: Annotated[str | None, _columns("Those whose larger value wins")] = None,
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
    from hudi_flight_engine.schema.column_types import parse_columns

    columns, settings = parse_columns(schema), parse_key_values(properties, "--property")
    with place.connect(creates=True) as connection:
        made = connection.create_table(
            table,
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
        print_description(made.describe(), as_json)


@client_command
def alter(
    place: ConnectionOptions,
    table: TableName,
    add: Annotated[list[str] | None, repeatable("--add", "NAME=TYPE", "Add a column.")] = None,
    drop: Annotated[list[str] | None, repeatable("--drop", "NAME", "Drop a column.")] = None,
    rename: Annotated[list[str] | None, repeatable("--rename", "OLD=NEW", "Rename one.")] = None,
    retype: Annotated[list[str] | None, repeatable("--retype", "NAME=TYPE", "Widen one.")] = None,
    move: Annotated[
        list[str] | None,
        repeatable("--move", "NAME=OTHER", "Put one after OTHER, or with none, first."),
    ] = None,
    properties: _Properties = None,
    unset: Annotated[list[str] | None, repeatable("--unset", "KEY", "Remove a property.")] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Change columns or properties, rewriting no data."""
    if not any((add, drop, rename, retype, move, properties, unset)):
        raise typer.BadParameter("say what to change, such as --add tip=double")
    with place.table(table) as found:
        dropped = [name for one in drop or () for name in split_names(one)]
        confirm(yes or not dropped, lambda: f'Drop {", ".join(dropped)} from "{table}"?')
        description = found.alter(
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
    place: ConnectionOptions,
    table: TableName,
    purge: Annotated[
        bool, typer.Option("--purge", help="Delete its files, and do not move them to the trash.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Remove a table."""
    fate = "delete its files for good" if purge else "move its files to the warehouse's trash"
    with place.connect() as connection:
        confirm(yes, lambda: f'Drop "{table}" and {fate}?')
        connection.drop_table(table, purge=purge)
    print_result({"table": table}, as_json, f'Dropped "{table}".')


@client_command
def ddl(
    place: ConnectionOptions,
    table: TableName,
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
    from hudi_flight_tools.cli import ddl as statements

    if location == "" or (location is None and place.warehouse is None):
        hint = "a server does not tell its paths, so give the table's folder, or --warehouse"
        raise typer.BadParameter(hint, param_hint="--location")
    with place.connect() as connection:
        found = connection.table(table)
        description = found.describe()
        paths = found.partitions() if dialect != "spark" and description.partition_by else []
    location = location or statements.location_in(place.warehouse or "", table, dialect)
    script = statements.build_script(dialect, name or table, location, description, paths)
    print(*(f"{statement};" for statement in script.statements), sep="\n\n")
    for warning in script.warnings:
        typer.echo(f"Warning: {warning}", err=True)
