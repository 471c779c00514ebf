"""`hudi-flight ddl`: its flags."""

from typing import Annotated, Literal

import typer

from hudi_flight_tools.cli.options import TableName, client_command
from hudi_flight_tools.cli.place import Place


@client_command
def ddl(
    place: Place,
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
    from hudi_flight_tools.cli import ddl_statements as statements

    if location == "" or (location is None and place.warehouse is None):
        hint = "a server does not tell its paths, so give the table's folder, or --warehouse"
        raise typer.BadParameter(hint, param_hint="--location")
    with place.connect() as connection:
        found = connection.table(table)
        description = found.describe()
        paths = found.partitions() if dialect != "spark" and description.partition_by else []
    location = location or statements.location_in(place.warehouse or "", table, dialect)
    script = statements.script(dialect, name or table, location, description, paths)
    print(*(f"{statement};" for statement in script.statements), sep="\n\n")
    for warning in script.warnings:
        typer.echo(f"Warning: {warning}", err=True)
