"""Destructive commands ask first."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from hudi_flight_tools.cli.exits import Exit, fail, report
from hudi_flight_tools.cli.printing import harmless

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what it would do, and do nothing.")]


def confirm(yes: bool, question: Callable[[], str]) -> None:
    """The question is worked out only if it is asked, since it may take a read of the table."""
    if yes:
        return
    if not _is_attended():
        report("this command asks first, and there is no terminal to ask on; give --yes to go on")
        sys.exit(Exit.USAGE.value)
    print(f"{harmless(question())} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        fail("not confirmed, so nothing was changed")


def _is_attended() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()
