"""Printing, prompts and exit codes."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any, NoReturn


def escape_unprintable(text: str) -> str:
    """Stored text must not drive the terminal, so what cannot be printed is escaped."""
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def json_line(value: Any) -> str:
    return json.dumps(value, default=dataclasses.asdict).replace("\x7f", "\\u007f")


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_note(text: str) -> None:
    """For people, so it stays out of a pipe."""
    print(escape_unprintable(text), file=sys.stderr, flush=True)


def print_escape_note(count: int) -> None:
    if count:
        print_note(
            f"Note: an apostrophe keeps {pluralize(count, 'cell')} as text in a spreadsheet. "
            "load removes it, and --no-escape-formulas writes none."
        )


def print_result(result: Any, as_json: bool, *lines: str | None) -> None:
    """Prints the result as JSON, or else the lines. Its warnings show either way."""
    for line in [json_line(result)] if as_json else filter(None, lines):
        print(escape_unprintable(line), flush=True)
    for warning in getattr(result, "warnings", ()):
        print_note(f"Warning: {warning}")


def print_records(records: Sequence[Mapping[str, Any]]) -> None:
    """A grid, without the columns that are empty all the way down."""
    import pyarrow as pa

    from hudi_flight_tools.cli.row_output import print_grid

    rows = pa.Table.from_pylist(list(map(dict, records)))
    rows = rows.select([name for name in rows.column_names if rows[name].null_count < len(rows)])
    print_grid(rows.schema, rows.to_batches(), null="")


def print_pairs(pairs: Iterable[tuple[str, object]]) -> None:
    """Those with no value are left out."""
    shown = [
        (escape_unprintable(label), escape_unprintable(str(value)))
        for label, value in pairs
        if value
    ]
    width = max((len(label) for label, _ in shown), default=0)
    for label, value in shown:
        print(f"{label:<{width}}  {value}")


class ExitCode(IntEnum):
    FAILED = 1
    USAGE = 2
    NO_ANSWER = 3
    NOT_FOUND = 4
    NOT_ALLOWED = 5
    TRY_AGAIN = 6
    DAMAGED = 7
    INTERRUPTED = 130
    PIPE_CLOSED = 141


_EXITS = {
    "transport": ExitCode.NO_ANSWER,
    "not_found": ExitCode.NOT_FOUND,
    "history_expired": ExitCode.NOT_FOUND,
    "unauthenticated": ExitCode.NOT_ALLOWED,
    "denied": ExitCode.NOT_ALLOWED,
    "conflict": ExitCode.TRY_AGAIN,
    "busy": ExitCode.TRY_AGAIN,
    "storage": ExitCode.TRY_AGAIN,
    "corrupt": ExitCode.DAMAGED,
}


def print_error(message: str, code: str | None = None) -> None:
    lines = map(escape_unprintable, (f"[{code}] {message}" if code else message).split("\n"))
    print("Error:", "\n".join(lines), file=sys.stderr)


def exit_with_error(message: str, code: str | None = None) -> NoReturn:
    """`code` is one of the protocol's."""
    print_error(message, code)
    sys.exit(_EXITS.get(code or "", ExitCode.FAILED).value)


def discard_stdout() -> None:
    """After a pipe has closed, Python would flush again as it exits, and complain."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        discard_stdout()
        sys.exit(ExitCode.PIPE_CLOSED.value)
    except KeyboardInterrupt:
        sys.exit(ExitCode.INTERRUPTED.value)
    except OSError as error:
        exit_with_error(str(error))
    except MemoryError:
        exit_with_error("the machine ran out of memory", "busy")
    except Exception as error:
        code = getattr(error, "code", None)  # the client's or the engine's, which is slow to load
        if not isinstance(code, str):
            raise
        exit_with_error(str(error), code)


def confirm(yes: bool, question: Callable[[], str]) -> None:
    """The question is worked out only if it is asked, since it may take a read of the table."""
    if yes:
        return
    if not _is_attended():
        print_error(
            "this command asks first, and there is no terminal to ask on; give --yes to go on"
        )
        sys.exit(ExitCode.USAGE.value)
    print(f"{escape_unprintable(question())} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        exit_with_error("not confirmed, so nothing was changed")


def _is_attended() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()
