"""Runs the statements of the `sql` command, from a script or an interactive prompt."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import typer
from sqlglot import TokenType
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import TokenError

from hudi_flight import Connection, HudiFlightError
from hudi_flight.protocol.connections import parse_transaction_statement
from hudi_flight.protocol.requests import IS_COUNT, IS_DUPLICATE, WARNINGS
from hudi_flight_tools.cli.options import ConnectionOptions
from hudi_flight_tools.cli.row_output import print_rows
from hudi_flight_tools.cli.terminal import ending_on_interrupt, pluralize, print_error, print_note

_HISTORY_FILE = "~/.hudi_flight_history"
_HISTORY_LINES = 1000


def run_sql_session(
    connection_options: ConnectionOptions,
    script: str | None,
    format: str,
    escape_formulas: bool,
    request_id: str | None,
) -> None:
    """Run a script or, if there is none, the statements that are typed at a prompt."""
    if script is None and request_id is not None:
        raise typer.BadParameter("--request-id needs a statement or a script, not the prompt")
    with connection_options.connect(creates=script is None or _creates_table(script)) as connection:
        shell = _Shell(connection, format, escape_formulas)
        try:
            if script is None:
                shell.run_prompt()
            else:
                shell.run_script(script, request_id)
        finally:
            if connection.in_transaction:  # closing the connection rolls it back
                print_note("Warning: the open transaction is rolled back, as no COMMIT ended it.")


@dataclass(frozen=True)
class _Shell:
    """Runs statements on one connection, and prints their results."""

    connection: Connection
    format: str
    escape_formulas: bool

    def run_script(self, script: str, request_id: str | None) -> None:
        """Run each statement, and stop at the first error. Later ones get the id `ID/2` and on."""
        statements, last = _split_statements(script)
        with ending_on_interrupt():
            for number, statement in enumerate(filter(None, [*statements, last]), 1):
                own_id = f"{request_id}/{number}" if request_id and number > 1 else request_id
                self._execute(statement, own_id)

    def run_prompt(self) -> None:
        """Read and run statements until the user leaves. An error is printed, and it goes on."""
        print("End each statement with a semicolon. Ctrl-D leaves.", file=sys.stderr)
        unfinished = ""
        with _keeping_history(), suppress(EOFError):
            while True:
                try:
                    prompt = "hudi*> " if self.connection.in_transaction else "hudi> "
                    line = input("  ... " if unfinished else prompt)
                    if not unfinished and line.strip(" ;").lower() in ("exit", "quit", "\\q"):
                        return
                    statements, unfinished = _split_statements(f"{unfinished}{line}\n")
                    for statement in statements:
                        self._execute(statement)
                except KeyboardInterrupt:
                    unfinished = ""
                    print()
                except HudiFlightError as error:
                    print_error(str(error), error.code)
        print()

    def _execute(self, statement: str, request_id: str | None = None) -> None:
        with self.connection.sql(statement, request_id=request_id) as result:
            metadata = result.schema.metadata or {}
            if IS_COUNT not in metadata:
                print_rows(result.schema, result, self.format, self.escape_formulas)
                return
            changed = f"{pluralize(result.read_all()[0][0].as_py(), 'row')} changed"
            changed = parse_transaction_statement(statement) or changed
            if IS_DUPLICATE in metadata:
                changed += " when this request id was first used, and none now"
            print(changed, file=sys.stdout if self.format == "table" else sys.stderr, flush=True)
            for warning in json.loads(metadata.get(WARNINGS, b"[]")):
                print_note(f"Warning: {warning}")


@contextmanager
def _keeping_history() -> Iterator[None]:
    """Load the prompt's history from its file, and save it at the end."""
    try:
        import readline
    except ImportError:  # Python may be built without it
        yield
        return
    path = Path(_HISTORY_FILE).expanduser()
    with suppress(OSError):
        readline.read_history_file(path)
    readline.set_history_length(_HISTORY_LINES)
    try:
        yield
    finally:
        with suppress(OSError):
            readline.write_history_file(path)


class _Tokenizer(DuckDB.Tokenizer):
    """Reads names in backticks, and never takes a statement's rest as one token."""

    IDENTIFIERS: ClassVar = ['"', "`"]
    COMMANDS: ClassVar[set[TokenType]] = set()


def _split_statements(text: str) -> tuple[list[str], str]:
    """Return the statements that a semicolon ends, and the unfinished text after them.

    A semicolon in a string or a comment ends nothing.
    """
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


def _creates_table(text: str) -> bool:
    """Whether the script has a CREATE, and so may need a new warehouse folder."""
    try:
        return any(
            one.token_type == TokenType.CREATE for one in _Tokenizer("duckdb").tokenize(text)
        )
    except TokenError:
        return False
