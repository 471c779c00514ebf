"""Tells Flight SQL from our JSON requests, and loads its service at the first such call."""

from threading import Lock
from typing import TYPE_CHECKING

from hudi_flight_engine import Runtime
from hudi_flight_server.core.watchdog import Watchdog

if TYPE_CHECKING:
    from hudi_flight_server.flight.sql_service import FlightSqlService

ACTIONS = {
    "CreatePreparedStatement": "Flight SQL: prepare a statement.",
    "ClosePreparedStatement": "Flight SQL: close a prepared statement.",
    "CancelFlightInfo": "Flight SQL: cancel a query.",
    "CancelQuery": "Flight SQL: cancel a query, as older clients ask.",
    "SetSessionOptions": "Flight SQL: confirm the catalog and the schema.",
    "GetSessionOptions": "Flight SQL: show the catalog and the schema.",
    "CloseSession": "Flight SQL: end a session.",
}
_TYPE_URL = b"type.googleapis.com/arrow.flight.protocol.sql."


def is_flight_sql(raw: bytes | None) -> bool:
    return bool(raw and raw.startswith(_TYPE_URL, 2))  # an `Any`: a tag, a length and the URL


class SqlDoor:
    def __init__(self, runtime: Runtime, watchdog: Watchdog) -> None:
        self._arguments = runtime, watchdog
        self._service: FlightSqlService | None = None
        self._lock = Lock()

    @property
    def service(self) -> "FlightSqlService":
        with self._lock:
            if self._service is None:
                from hudi_flight_server.flight.sql_service import FlightSqlService

                self._service = FlightSqlService(*self._arguments)
            return self._service

    def close(self) -> None:
        if self._service:
            self._service.close()
