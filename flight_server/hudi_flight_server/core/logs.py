"""The server's log: an event a line, as text or JSON, on standard error."""

import json
import logging
import re
import sys
import threading
import time
from contextvars import ContextVar
from datetime import UTC, datetime
from queue import SimpleQueue

from hudi_flight_server.flight.middleware import Call
from hudi_flight_server.settings import Settings

_OUR_LOGGERS = ("hudi_flight_server", "hudi_flight_engine", "hudi_flight_tools")
_MOST_WAITING = 10_000
_SECRET_OPTION = re.compile("key|secret|token|password|credential|connection_string")
_SHORTEST_SECRET = 8
"""Hiding shorter values, such as `anon`, would garble the log."""
_BARE = re.compile(r"[\w.,:+-]+", re.ASCII)
_LEVELS = {
    "internal": logging.ERROR,
    "corrupt": logging.ERROR,
    **dict.fromkeys(["storage", "busy", "conflict", "unauthenticated", "denied"], logging.WARNING),
}
"""Other codes are a client's own mistakes."""

_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_log = logging.getLogger(__name__)


class RequestLog:
    """Logs each call as it ends, and gives its id to what is logged on its thread meanwhile."""

    def began(self, call: Call) -> None:
        _request_id.set(call.id)
        _log.debug("began")

    def ended(self, call: Call) -> None:
        _request_id.set(None)
        if not _log.isEnabledFor(level := _LEVELS.get(call.code, logging.INFO)):
            return
        fields = {
            "request_id": call.id,
            "kind": call.kind,
            "user": call.user,
            "tables": ",".join(call.tables) or None,
            "code": call.code,
            "seconds": round(time.monotonic() - call.started, 4),
            **{name: count for name, count in call.traffic.items() if count},
            "error": call.error,
        }
        _log.log(level, "call", extra={"fields": fields})


def start_logging(settings: Settings) -> "LogWriter":
    """For the whole process."""
    secrets = [
        value
        for name, value in settings.storage_options.items()
        if _SECRET_OPTION.search(name) and len(value) >= _SHORTEST_SECRET
    ]
    writer = LogWriter()
    writer.setFormatter(LogFormatter(settings.log_format, secrets))
    # Libraries stay at `warning`, since the cloud ones log signed requests below that.
    logging.basicConfig(handlers=[writer], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for name in _OUR_LOGGERS:
        logging.getLogger(name).setLevel(settings.log_level.upper())
    return writer


class LogFormatter(logging.Formatter):
    """Nothing that a client sent can start a line, add a field or steer a terminal."""

    def __init__(self, format: str, secrets: list[str]) -> None:
        self._is_json = format == "json"
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        given = {
            "time": moment.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": _request_id.get(),
            **getattr(record, "fields", {}),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        event = {name: self._hidden(value) for name, value in given.items() if value is not None}
        if self._is_json:
            return json.dumps(event)
        traceback = str(event.pop("traceback", "")).splitlines()
        line = " ".join(f"{name}={_quoted(str(value))}" for name, value in event.items())
        return "\n    ".join([line, *(ascii(one)[1:-1] for one in traceback)])

    def _hidden(self, value: object) -> object:
        for secret in self._secrets:
            if isinstance(value, str):
                value = value.replace(secret, "***")
        return value


class LogWriter(logging.Handler):
    """Writes on a thread of its own, and drops lines rather than let a full pipe stall calls."""

    def __init__(self) -> None:
        super().__init__()
        self.num_dropped = 0
        self._waiting: SimpleQueue[str | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="hudi-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._waiting.qsize() >= _MOST_WAITING:
            self.num_dropped += 1
            return
        try:
            self._waiting.put(self.format(record))
        except Exception:
            self.handleError(record)

    def finish(self, seconds: float) -> bool:
        """Whether all was written in time."""
        self._waiting.put(None)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _write(self) -> None:
        while (line := self._waiting.get()) is not None:
            try:
                sys.stderr.write(f"{line}\n")
                sys.stderr.flush()
            except Exception:  # there is nowhere to report it, and the next line may work
                self.num_dropped += 1


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text)
