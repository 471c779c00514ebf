"""`hudi-flight export`: this process reads the rows from the server, and writes the files."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from queue import Empty, Queue

from hudi_flight import Increment, Table
from hudi_flight.protocol.requests import ExportRequest
from hudi_flight_server.core.export.destination import ExportDestination
from hudi_flight_server.core.export.job import ExportJob, ExportReport
from hudi_flight_tools.cli.options import Selection

_POLL_SECONDS = 0.05
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

Tell = Callable[[ExportReport], None]


def run_export(
    table: Table,
    request: ExportRequest,
    selection: Selection,
    options: Mapping[str, str],
    warehouse: str | None,
    tell: Tell,
) -> None:
    """A follower's first window is a scan too, since the client holds an increment in memory."""
    destination = ExportDestination(request.to, "", options, [warehouse] if warehouse else [])
    with _stopping_once(), ExportJob(request, destination) as job:
        scan = table.scan(**selection)
        job.expect(scan.schema)
        with closing(scan.to_batches()) as batches:
            for batch in batches:
                job.add(batch)
        if request.follow:
            rest: Selection = {**selection, "start": scan.checkpoint}
            with closing(table.follow(**rest)) as feed:
                _follow(job, feed, scan.checkpoint, tell)
        else:
            tell(job.commit(scan.checkpoint))


def _follow(job: ExportJob, feed: Iterator[Increment], checkpoint: str, tell: Tell) -> None:
    """Files are written on a thread, so that a signal never comes in the middle of a commit."""
    waiting: Queue[Increment] = Queue(1)
    is_over = threading.Event()
    with ThreadPoolExecutor(1, "export") as pool:
        writing = pool.submit(_write, job, waiting, is_over, checkpoint, tell)
        try:
            with suppress(KeyboardInterrupt):
                writing.add_done_callback(lambda _: _interrupt(unless=is_over))
                for increment in feed:
                    waiting.put(increment)
        finally:
            is_over.set()
    writing.result()


def _write(
    job: ExportJob, waiting: Queue[Increment], is_over: threading.Event, checkpoint: str, tell: Tell
) -> None:
    while not (is_over.is_set() and waiting.empty()):
        if report := job.follow(checkpoint):
            tell(report)
        with suppress(Empty):
            increment = waiting.get(timeout=_POLL_SECONDS)
            for batch in increment.rows.to_batches():
                job.add(batch)
            checkpoint = increment.checkpoint
    tell(job.commit(checkpoint))


def _interrupt(*, unless: threading.Event) -> None:
    """A failure to write must not wait for the next commit to be noticed."""
    if not unless.is_set():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


@contextmanager
def _stopping_once() -> Iterator[None]:
    """SIGTERM counts as Ctrl-C. A second signal ends the process at once."""

    def stop(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, stop) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
