"""SQL sessions."""

import json
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import ClassVar

import pyarrow as pa
import typer
from sqlglot import TokenType
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import TokenError

from hudi_flight import HudiFlightError
from hudi_flight.protocol.flight_sql import IS_COUNT, IS_DUPLICATE, WARNINGS
from hudi_flight_tools.cli.options import ConnectionOptions
from hudi_flight_tools.cli.row_output import print_rows
from hudi_flight_tools.cli.terminal import pluralize, print_error, print_note

Run = Callable[[str], pa.RecordBatchReader]

_HISTORY, _HISTORY_LINES = "~/.hudi_flight_history", 1000


def run_session(
    place: ConnectionOptions,
    script: str | None,
    format: str,
    escape_formulas: bool,
    request_id: str | None,
) -> None:
    """With no script, statements come from a prompt."""
    if script is None and request_id is not None:
        raise typer.BadParameter("--request-id needs a statement or a script, not the prompt")
    with place.connect(creates=script is None or creates_table(script)) as connection:
        if script is None:
            return _converse(partial(_execute, connection.sql, format, escape_formulas))
        statements, last = split(script)
        # Arrow's waits are deaf to Ctrl-C. The server stops a statement whose client is gone.
        before = signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            for number, statement in enumerate(filter(None, [*statements, last]), 1):
                own_id = f"{request_id}/{number}" if request_id and number > 1 else request_id
                _execute(
                    partial(connection.sql, request_id=own_id), format, escape_formulas, statement
                )
        finally:
            signal.signal(signal.SIGINT, before)
    return None


def _execute(run: Run, format: str, escape_formulas: bool, statement: str) -> None:
    with run(statement) as result:
        if IS_COUNT in (notes := result.schema.metadata or {}):
            changed = f"{pluralize(result.read_all()[0][0].as_py(), 'row')} changed"
            if IS_DUPLICATE in notes:
                changed += " when this request id was first used, and none now"
            print(changed, file=sys.stdout if format == "table" else sys.stderr, flush=True)
            for warning in json.loads(notes.get(WARNINGS, b"[]")):
                print_note(f"Warning: {warning}")
        else:
            print_rows(result.schema, result, format, escape_formulas)


def _converse(execute: Callable[[str], None]) -> None:
    print("End each statement with a semicolon. Ctrl-D leaves.", file=sys.stderr)
    begun = ""
    with _history(), suppress(EOFError):
        while True:
            try:
                line = input("  ... " if begun else "hudi> ")
                if not begun and line.strip(" ;").lower() in ("exit", "quit", "\\q"):
                    return
                statements, begun = split(f"{begun}{line}\n")
                for statement in statements:
                    execute(statement)
            except KeyboardInterrupt:
                begun = ""
                print()
            except HudiFlightError as error:
                print_error(str(error), error.code)
    print()


@contextmanager
def _history() -> Iterator[None]:
    try:
        import readline
    except ImportError:  # Python may be built without it
        yield
        return
    path = Path(_HISTORY).expanduser()
    with suppress(OSError):
        readline.read_history_file(path)
    readline.set_history_length(_HISTORY_LINES)
    try:
        yield
    finally:
        with suppress(OSError):
            readline.write_history_file(path)


class _Tokenizer(DuckDB.Tokenizer):
    IDENTIFIERS: ClassVar = ['"', "`"]
    COMMANDS: ClassVar[set[TokenType]] = set()


def split(text: str) -> tuple[list[str], str]:
    """The statements that a semicolon ends, and the one that has begun, if any."""
    try:
        tokens = _Tokenizer("duckdb").tokenize(text)
    except TokenError:
        return [], text
    statements, start, has_begun = [], 0, False
    for token in tokens:
        if token.token_type != TokenType.SEMICOLON:
            has_begun = True
            continue
        if has_begun:
            statements.append(text[start : token.start].strip())
        start, has_begun = token.end + 1, False
    return statements, text[start:].lstrip() if has_begun else ""


def creates_table(text: str) -> bool:
    try:
        return any(
            one.token_type == TokenType.CREATE for one in _Tokenizer("duckdb").tokenize(text)
        )
    except TokenError:
        return False
