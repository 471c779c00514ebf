"""`hudi-flight export`: its options."""

from typing import Annotated, Any, Literal

import typer

from hudi_flight_tools.cli.options import (
    AsJson,
    ConnectionOptions,
    EscapeFormulas,
    Selection,
    TableName,
    client_command,
    default_query,
    parse_key_values,
    repeatable,
    split_names,
    with_selection,
)
from hudi_flight_tools.cli.terminal import pluralize, print_escape_note, print_result


@client_command
@with_selection
def export(
    place: ConnectionOptions,
    table: TableName,
    to: Annotated[
        str,
        typer.Argument(metavar="TO", help="A folder, or an s3://, gs://, az:// or abfs:// URI."),
    ],
    selection: Selection,
    format: Annotated[
        Literal["parquet", "json", "csv", "feather"], typer.Option(help="json is JSON Lines.")
    ] = "parquet",
    partition_by: Annotated[
        str | None, typer.Option(metavar="COLUMNS", help="A folder for each value. With commas.")
    ] = None,
    compression: Annotated[
        str | None,
        typer.Option(metavar="CODEC", help="Such as zstd. Default: snappy for Parquet, else none."),
    ] = None,
    max_size: Annotated[str, typer.Option(metavar="SIZE", help="Start a new file here.")] = "100M",
    follow: Annotated[
        bool, typer.Option("--follow", help="ExportRequest changes as they come, until stopped.")
    ] = False,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="With --follow: how long rows wait for a file.")
    ] = "5min",
    escape_formulas: EscapeFormulas = True,
    to_option: Annotated[
        list[str] | None,
        repeatable("--to-option", "KEY=VALUE", "For TO's store, in place of --storage-option."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write any read as Parquet, JSON, CSV or Feather files."""
    from hudi_flight.protocol.requests import ExportRequest
    from hudi_flight_tools.cli.exporting import run_export

    if not to:
        raise typer.BadParameter("it is empty", param_hint="TO")
    selection = {"query": "changes" if follow else default_query(selection)} | selection
    if follow and selection["query"] not in ("incremental", "changes"):
        raise typer.BadParameter("it needs the query incremental or changes", param_hint="--follow")
    request = ExportRequest(
        table=table,
        to=to,
        format=format,
        partition_by=split_names(partition_by),
        compression=compression,
        max_size=max_size,
        follow=follow,
        timeout=timeout,
        escape_formulas=escape_formulas,
        **selection,
    )

    def tell(report: Any) -> None:
        files = f"{pluralize(len(report.files), 'file')} ({_size(report.num_bytes)})"
        rows = pluralize(report.num_rows, "row")
        print_result(
            report, as_json, f"Exported {rows} to {files}, up to checkpoint {report.checkpoint}."
        )
        print_escape_note(report.num_escaped)

    options = parse_key_values(to_option, "--to-option") or place.storage_options
    with place.table(table) as found:
        run_export(found, request, selection, options, place.warehouse, tell)


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 1000 or unit == "GB":
            break
        count /= 1000
    return f"{count:.{0 if unit == 'bytes' else 1}f} {unit}"
