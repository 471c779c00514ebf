"""The main path of a PostgreSQL ingest: prepare the tables, follow the log, and start over.

All that matters is stored in the tables. So the one answer to a lost connection, a conflict or an
altered table is to drop what was received, and to begin again from their positions.
"""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing

import numpy as np

from hudi_flight import Connection
from hudi_flight_tools.ingest.connection import Connect, IngestLifecycle, ReconnectingClient
from hudi_flight_tools.ingest.decoding.storable import LossPolicy
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.sources.postgres.catalog import is_equivalent
from hudi_flight_tools.ingest.sources.postgres.changes import (
    ChangeDecoder,
    CopyNeededError,
    TableChanges,
)
from hudi_flight_tools.ingest.sources.postgres.mirror import Mirror, read_mirror_id, remove_state
from hudi_flight_tools.ingest.sources.postgres.preparation import (
    CopyStoppedError,
    IngestContext,
    ShowCopy,
    prepare,
    read_tables,
)
from hudi_flight_tools.ingest.sources.postgres.snapshot import DefinitionChangedError
from hudi_flight_tools.ingest.sources.postgres.source import (
    PostgresOptions,
    Source,
    SourceUnavailableError,
    format_lsn,
    translating_errors,
)
from hudi_flight_tools.ingest.sources.postgres.stream import LogStream, Window

_ADVANCE_SECONDS = 5
"""How often the slot advances, whether or not the tables get changes. Each time takes a commit."""
_PROGRESS_SECONDS = 10
_WAIT_SECONDS = 0.05
_log = logging.getLogger(__name__)


def ingest_database(
    connect: Connect, options: PostgresOptions, lifecycle: IngestLifecycle, show_copy: ShowCopy
) -> None:
    """Mirror tables until `lifecycle` is stopped or, with `stop_at_end`, they are up to date."""
    context = IngestContext(options, lifecycle, show_copy, LossPolicy(options.allow_lossy))
    try:
        _mirror_until_stopped(connect, context)
    except Exception:
        if context.has_slot:
            _log.warning(
                "PostgreSQL keeps its log for this ingest until you run it again, "
                "or run `hudi-flight ingest postgres-remove`"
            )
        raise


def _mirror_until_stopped(connect: Connect, context: IngestContext) -> None:
    lifecycle = context.lifecycle
    progress, delays = _ProgressLog(context.policy), lifecycle.retry_delays()
    with closing(ReconnectingClient(connect, lifecycle)) as client:
        while not lifecycle.is_stopping:
            try:
                client.call(lambda db: _mirror_once(context, progress, db))
                break
            except CopyNeededError as error:
                context.to_copy[error.table] = str(error)
            except (DefinitionChangedError, CopyStoppedError):
                time.sleep(_WAIT_SECONDS)
            except SourceUnavailableError as error:
                if (delay := next(delays, None)) is None:
                    raise
                _log.warning("%s; trying again", error)
                time.sleep(delay)
    progress.log_total()


def remove_ingest(connect: Connect, uri: str, slot: str | None) -> Iterator[str]:
    """Drop an ingest's slot, publication and state, and name each once it is gone."""
    with translating_errors(), closing(Source(uri, slot)) as source:
        source.lock()
        name, owner = source.name, source.read_owner()
        # The source comes first, so that it is freed even if the warehouse is gone.
        if owner:
            yield from _remove_slot(source)
            source.drop_publication()
            yield f'the publication "{name}"'
        with connect() as db:
            mirror_id = read_mirror_id(db, name)
            if not (owner or mirror_id):
                raise IngestError(f'there is no ingest with the slot "{name}"')
            if mirror_id and owner in (None, mirror_id):
                yield from _remove_slot(source)
                remove_state(db, name)
                yield "the ingest's state in the warehouse"


def _remove_slot(source: Source) -> Iterator[str]:
    if source.read_slot():
        source.drop_slot()
        yield f'the slot "{source.name}"'


def _mirror_once(context: IngestContext, progress: "_ProgressLog", db: Connection) -> None:
    """Prepare the tables and follow the log, over one set of connections."""
    options = context.options
    with translating_errors(), closing(Source(options.uri, options.slot)) as source:
        mirror = prepare(context, source, db)
        if (slot := source.read_slot()) is None:
            raise DefinitionChangedError
        with (
            closing(source.connect_for_log()) as connection,
            closing(LogStream(connection, source.name, slot.confirmed)) as stream,
            ThreadPoolExecutor(1, "commit") as executor,
        ):
            _log.info("following the log from %s", format_lsn(slot.confirmed))
            _Follower(context, progress, source, mirror, stream).run(executor)


class _Follower:
    """Receives one window of the log while another thread commits the one before it."""

    def __init__(
        self,
        context: IngestContext,
        progress: "_ProgressLog",
        source: Source,
        mirror: Mirror,
        stream: LogStream,
    ) -> None:
        self._context, self._progress = context, progress
        self._source, self._mirror, self._stream = source, mirror, stream
        self._decoder = ChangeDecoder(checks_text=source.has_unchecked_text)
        self._store_due = 0.0
        self._committed = stream.position
        """How far the slot may be confirmed."""

        now, tables = source.mark_log(), mirror.tables.values()
        # New definitions and replaced rows are as of now, so the other tables must get here too.
        must_wait = any(table.awaits_catch_up for table in tables)
        self._first_commit = now if must_wait else 0
        if context.options.stop_at_end and (
            context.stop_position is None or must_wait or mirror.has_staged_tables
        ):
            context.stop_position = now

    def run(self, executor: ThreadPoolExecutor) -> None:
        stream, interval = self._stream, self._context.options.commit_seconds
        pending: Future[None] | None = None
        due = time.monotonic() + interval
        self._progress.start()
        while True:
            if pending and pending.done():
                pending.result()
                pending = None
                stream.confirm(self._committed)
            self._progress.log_if_due(self._source)
            if pending and stream.is_window_full:
                stream.keep_alive()
                wait([pending], _WAIT_SECONDS)
                continue
            if self._is_finished():
                break
            is_due = not pending and (stream.is_window_full or time.monotonic() >= due)
            if window := stream.receive(self._first_commit if is_due else None):
                pending = executor.submit(self._commit, window, is_last=False)
                due = time.monotonic() + interval
        if pending:
            pending.result()
        # The rest of an open transaction may take long, and it will be sent again.
        if window := stream.cut(self._first_commit):
            self._commit(window, is_last=True)
        stream.confirm(self._committed)
        stream.finish()

    def _is_finished(self) -> bool:
        end = self._context.stop_position
        has_reached_end = end is not None and self._stream.position >= end
        return self._context.lifecycle.is_stopping or has_reached_end

    def _commit(self, window: Window, *, is_last: bool) -> None:
        mirror = self._mirror
        with closing(window):
            self._wait_until_visible(window)
            self._check_definitions()
            count = mirror.commit(self._decode(window), window.end)
        for name in mirror.publish_staged_tables(window.end):
            _log.info('the table "%s" is ready', name)
        if is_last or time.monotonic() >= self._store_due:
            self._store_due = time.monotonic() + _ADVANCE_SECONDS
            mirror.store_position(window.end)
        self._committed = min(window.end, mirror.position)
        self._progress.record(count, window)

    def _decode(self, window: Window) -> Iterator[list[TableChanges]]:
        subscriptions = [table.subscription for table in self._mirror.tables.values()]
        return (self._decoder.decode(messages, subscriptions) for messages in window.read())

    def _wait_until_visible(self, window: Window) -> None:
        """A commit is sent just before others can see it, and so before the catalog shows it."""
        ids = np.concatenate([np.empty(0, np.int64), *window.transaction_ids])
        while len(ids := self._source.find_invisible(ids)):
            if self._context.lifecycle.is_stopping and time.monotonic() > window.cut_time + 1:
                raise DefinitionChangedError
            time.sleep(_WAIT_SECONDS / 10)

    def _check_definitions(self) -> None:
        """Start over if the source's tables have changed in a way that matters to their copies."""
        tables = self._mirror.tables
        catalog = read_tables(self._context, self._source, self._mirror)
        if catalog.problems or catalog.tables.keys() != tables.keys():
            raise DefinitionChangedError
        for name, latest in catalog.tables.items():
            if not is_equivalent(tables[name].latest, latest):
                raise DefinitionChangedError
            tables[name].latest = latest


class _ProgressLog:
    """Logs the rate, the lag and the retained log every ten seconds, and each loss once."""

    def __init__(self, policy: LossPolicy) -> None:
        self._policy = policy
        self._num_notes = 0
        self._count = self._logged_count = 0
        self._position = 0
        self._lag_seconds = 0.0
        self._started: float | None = None
        self._logged = time.monotonic()

    def start(self) -> None:
        self._logged = time.monotonic()
        self._started = self._started or self._logged

    def record(self, count: int, window: Window) -> None:
        """Count the changes of a window that has just been committed."""
        self._count += count
        self._position = window.end
        committed = window.first_commit_time
        self._lag_seconds = max(time.time() - committed, 0) if committed else 0.0
        notes = list(self._policy.notes)
        for note in notes[self._num_notes :]:
            _log.warning("%s", note)
        self._num_notes = len(notes)

    def log_if_due(self, source: Source) -> None:
        if (seconds := time.monotonic() - self._logged) < _PROGRESS_SECONDS:
            return
        count = self._count
        if slot := source.read_slot():
            _log.info(
                "%s changes a second; lag %.1f s and %.1f MB of log; the slot retains %.1f MB",
                f"{(count - self._logged_count) / seconds:,.0f}",
                self._lag_seconds,
                (slot.log_end - max(self._position, slot.confirmed)) / 1e6,
                slot.retained_bytes / 1e6,
            )
        self._logged, self._logged_count = time.monotonic(), count

    def log_total(self) -> None:
        if self._started:
            seconds = time.monotonic() - self._started
            _log.info("done in %.2f s: %s changes", seconds, f"{self._count:,}")
