"""Replacing a table atomically, for CREATE OR REPLACE TABLE and for an ingest that replaces.

Most often only the rows and the columns are new, and one commit does it. A table with another key,
partitioning or setting is written in a hidden folder, and then swapped with the old one, which goes
to the trash.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from hudi_flight.protocol.requests import PutRequest, TableSettings
from hudi_flight_engine import Scan, Table, WriteResult
from hudi_flight_engine.spi import NewTableNeededError, RowData, TableDefinition
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.warehouse import last_part
from hudi_flight_server.core.write import create_with_first_rows


def replace_table(
    session: Session,
    name: str,
    rows: RowData,
    settings: TableSettings,
    *,
    read: Scan | None = None,
    request_id: str | None = None,
    fingerprint: str | None = None,
    check: Callable[[], None] | None = None,
) -> WriteResult:
    """Make `name` a table with these settings, and with the schema of the rows and only them.

    If the rows come from a `read` of the table, a write since then raises
    `TransactionConflictError`. `check` is that of `Session.writing`.
    """
    session.require(Role.ADMIN, name, " to replace it")
    definition = TableDefinition(
        last_part(name),
        settings.type,
        settings.table_version,
        settings.key,
        settings.partition_by,
        settings.ordering,
        settings.global_keys,
    )

    def fill(table: Table, read: Scan | None = None) -> WriteResult:
        """The commit has the request id in each case, so a repeat finds it in the table."""
        return table.replace(
            rows,
            definition,
            settings.properties,
            read=read,
            request_id=request_id,
            fingerprint=fingerprint,
        )

    if not session.table_exists(name):
        put = PutRequest(table=name, operation="overwrite_table")
        create_with_first_rows(session, put, rows, replace(settings, if_not_exists=True))
    with suppress(NewTableNeededError), session.writing(name, check) as table:
        return fill(table, read)
    return session.swap_table(name, rows.schema, settings, fill, read=read, check=check)
