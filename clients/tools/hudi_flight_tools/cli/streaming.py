"""What the `ingest` commands share: they log as they go, and run until a signal stops them."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from hudi_flight_tools.cli.terminal import exit_with_error

if TYPE_CHECKING:
    from hudi_flight_tools.ingest.connection import IngestLifecycle

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

CommitInterval = Annotated[
    float, typer.Option(min=0.01, metavar="SECONDS", help="A backlog commits sooner.")
]


@contextmanager
def running_ingest() -> Iterator["IngestLifecycle"]:
    """Give the lifecycle that SIGINT and SIGTERM stop, and exit with the ingest's error."""
    from hudi_flight_tools.ingest.connection import IngestLifecycle
    from hudi_flight_tools.ingest.errors import IngestError

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("hudi_flight_tools.ingest").setLevel(logging.INFO)
    lifecycle = IngestLifecycle()

    def stop(*_: object) -> None:
        lifecycle.stop()
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    try:
        yield lifecycle
    except IngestError as error:
        exit_with_error(str(error))
