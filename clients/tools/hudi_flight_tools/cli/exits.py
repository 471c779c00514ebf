"""How a command ends: its exit code, and what it says about an error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import NoReturn

from hudi_flight_tools.cli.printing import harmless


class Exit(IntEnum):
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
    "transport": Exit.NO_ANSWER,
    "not_found": Exit.NOT_FOUND,
    "history_expired": Exit.NOT_FOUND,
    "unauthenticated": Exit.NOT_ALLOWED,
    "denied": Exit.NOT_ALLOWED,
    "conflict": Exit.TRY_AGAIN,
    "busy": Exit.TRY_AGAIN,
    "storage": Exit.TRY_AGAIN,
    "corrupt": Exit.DAMAGED,
}


def report(message: str, code: str | None = None) -> None:
    lines = map(harmless, (f"[{code}] {message}" if code else message).split("\n"))
    print("Error:", "\n".join(lines), file=sys.stderr)


def fail(message: str, code: str | None = None) -> NoReturn:
    """`code` is one of the protocol's."""
    report(message, code)
    sys.exit(_EXITS.get(code or "", Exit.FAILED).value)


def forget_output() -> None:
    """After a pipe has closed, Python would flush again as it exits, and complain."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        forget_output()
        sys.exit(Exit.PIPE_CLOSED.value)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED.value)
    except OSError as error:
        fail(str(error))
    except MemoryError:
        fail("the machine ran out of memory", "busy")
    except Exception as error:
        code = getattr(error, "code", None)  # the client's or the engine's, which is slow to load
        if not isinstance(code, str):
            raise
        fail(str(error), code)
