"""Creating a table, on its own or for a first write.

A table is never removed because its first write failed: by then another server may have written
to it, and the write itself may yet take effect. Its rows are checked beforehand instead.
"""

import hashlib
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from hudi_flight.protocol.requests import Change, CreateTable, Put, TableSettings
from hudi_flight_engine import Runtime
from hudi_flight_engine.calls.call import Rows
from hudi_flight_engine.calls.fingerprint import fingerprint_of
from hudi_flight_engine.calls.rehearsal import rehearse
from hudi_flight_engine.errors import AlreadyExistsError, InvalidRequestError, StorageError
from hudi_flight_engine.memory.spool import Data
from hudi_flight_server.access import Role
from hudi_flight_server.catalog import Catalog
from hudi_flight_server.catalog.new_table import new_table

_CREATING_REQUEST = "hoodie.flight.creating.request"
_CREATING_FINGERPRINT = "hoodie.flight.creating.fingerprint"
"""By these properties a request that comes again knows the table for its own."""


def is_missing(catalog: Catalog, request: Change, settings: TableSettings) -> bool:
    """Refuses a table that is there, if it must not be; and a user who may not make it."""
    if not catalog.exists(request.table):
        catalog.require(Role.ADMIN, request.table, " to create it")
        return True
    if settings.if_not_exists or _was_made_by(catalog, request, settings):
        return False
    raise AlreadyExistsError(f'there is a table "{request.table}" already')


def create_table(
    catalog: Catalog, request: Change, schema: pa.Schema, settings: TableSettings
) -> bool:
    """Returns whether this same request had made the table before."""
    properties = dict(settings.properties)
    if request.request_id:
        properties[_CREATING_REQUEST] = _digest(request.request_id)
        properties[_CREATING_FINGERPRINT] = _fingerprint(request, settings)
    try:
        catalog.create(request.table, schema, replace(settings, properties=properties))
        return False
    except AlreadyExistsError:
        if is_missing(catalog, request, settings):
            raise  # something else is in the way
        return _was_made_by(catalog, request, settings)


def was_made_under(catalog: Catalog, name: str, request_id: str | None) -> bool:
    """Whether a request with this id made the table."""
    if request_id is None:
        return False
    return catalog.table(name).describe().properties.get(_CREATING_REQUEST) == _digest(request_id)


def check_first_rows(request: Put, data: Data, settings: TableSettings, runtime: Runtime) -> None:
    """Plans the write on an empty table with the same settings, in a scratch folder."""
    rows = Rows(
        request.operation,
        data,
        request.partial,
        request.schema_strategy,
        request.drop_unknown_columns,
    )
    with _scratch_folder() as scratch:
        folder = Path(scratch, "table")
        new_table(folder, data.schema, settings, runtime)
        rehearse(folder, rows, runtime)


def _scratch_folder() -> TemporaryDirectory[str]:
    try:
        return TemporaryDirectory(prefix="hudi-flight-")
    except OSError as error:
        raise StorageError("cannot make a folder in the server's temporary directory") from error


def _was_made_by(catalog: Catalog, request: Change, settings: TableSettings) -> bool:
    if not was_made_under(catalog, request.table, request.request_id):
        return False
    properties = catalog.table(request.table).describe().properties
    if properties.get(_CREATING_FINGERPRINT) not in (None, _fingerprint(request, settings)):
        raise InvalidRequestError(
            f'a different request with the same request id made the table "{request.table}", '
            "with other columns or settings; nothing was changed now"
        )
    return True


def _fingerprint(request: Change, settings: TableSettings) -> str:
    """A first write's columns are left out, since that write compares its own rows."""
    asked = {one.name: getattr(settings, one.name) for one in fields(TableSettings)}
    del asked["if_not_exists"]
    return fingerprint_of(asked, request.schema if isinstance(request, CreateTable) else None)


def _digest(request_id: str) -> str:
    return hashlib.sha256(request_id.encode()).hexdigest()[:32]
