"""Parameters that wait for a client which ignores the handle that it is given for them.

Binding parameters returns a new handle that holds them, so that any server can run the query.
Clients from before Flight SQL had that, such as `flightsql-dbapi`, send the old handle again.
"""

import threading
from dataclasses import replace

import pyarrow as pa

from hudi_flight_server.sql.runner import StatementHandle

_MAX_STATEMENTS = 256
_MAX_BYTES = 64 << 10


class RecentBindings:
    """The parameters that were last bound to recent prepared statements, by their random ids."""

    def __init__(self) -> None:
        self._rows: dict[str, pa.Table] = {}
        self._lock = threading.Lock()

    def remember(self, bound: StatementHandle) -> None:
        with self._lock:
            self._rows.pop(bound.run, None)
            if bound.run and bound.rows.get_total_buffer_size() <= _MAX_BYTES:
                self._rows[bound.run] = bound.rows
            if len(self._rows) > _MAX_STATEMENTS:
                del self._rows[next(iter(self._rows))]

    def apply(self, handle: StatementHandle) -> StatementHandle:
        """Give a handle its parameters, if it lacks them.

        They serve once, or they could stand in for newer ones that went to another server.
        """
        with self._lock:
            rows = self._rows.pop(handle.run, None)
        return handle if rows is None or handle.rows.num_columns else replace(handle, rows=rows)
