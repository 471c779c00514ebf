"""The options that say which rows a command reads."""

from typing import Annotated, Any, Literal

import typer

from hudi_flight_tools.cli.options import AsOf, Filter, bundled, names

Selection = dict[str, Any]
"""Arguments of `Table.scan`, and fields of a read request."""


def _selection(
    *,
    columns: Annotated[
        str | None, typer.Option(metavar="NAMES", help="With commas. Default: all.")
    ] = None,
    filter: Filter = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="The most rows.")] = None,
    as_of: AsOf = None,
    query: Annotated[
        Literal["snapshot", "read_optimized", "incremental", "changes"] | None,
        typer.Option(help="Default: snapshot, or incremental with --start or --end."),
    ] = None,
    start: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only commits after this time or checkpoint.")
    ] = None,
    end: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only commits up to this time.")
    ] = None,
    meta_fields: Annotated[
        bool, typer.Option("--meta-fields", help="Add the _hoodie_* columns.")
    ] = False,
) -> Selection:
    """Holds only what was given."""
    given = {
        "columns": None if columns is None else names(columns),
        "filter": filter,
        "limit": limit,
        "as_of": as_of,
        "query": query,
        "start": start,
        "end": end,
        "meta_fields": meta_fields,
    }
    return {name: value for name, value in given.items() if value is not None}


def default_query(selection: Selection) -> str:
    return "incremental" if selection.keys() & {"start", "end"} else "snapshot"


with_selection = bundled("selection", _selection)
