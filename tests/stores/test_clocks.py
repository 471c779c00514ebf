"""A store's own clock is held against the server's."""

from datetime import UTC, datetime, timedelta

import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.errors import StorageError
from tests.support.tables import SCHEMA, read, rows

pytestmark = pytest.mark.stores


@pytest.mark.parametrize("days", [365, -1])
def test_a_server_with_a_wrong_clock_reads_and_does_not_write(emulator, days):
    location = emulator.location()
    uri, options = f"{location.uri}/t", location.options
    with Runtime(clock=lambda: datetime.now(UTC) + timedelta(days=days)) as wrong:
        with pytest.raises(StorageError, match="until they agree"):
            Table.create(uri, SCHEMA, storage_options=options, runtime=wrong)
        table = Table.create(uri, SCHEMA, key="id", storage_options=options)
        table.upsert(rows((1, 1, "a")))

        other = Table.open(uri, storage_options=options, runtime=wrong)
        with pytest.raises(StorageError, match="until they agree"):
            other.upsert(rows((2, 1, "b")))
        table.upsert(rows((3, 1, "c")))
        assert read(other) == [(1, 1, "a"), (3, 1, "c")]
    assert table.verify().ok
