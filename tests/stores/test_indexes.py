"""What a new server asks of a store when the table has indexes."""

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.metadata import reader
from tests.support.indexes import ALL_INDEXES
from tests.support.server import serving
from tests.support.sql import connected

pytestmark = pytest.mark.stores

FILES, ROWS = 40, 40_000


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    """Keys are spread over all files, and each file has its own `ts`."""
    folder, ids = tmp_path_factory.mktemp("indexed"), np.arange(ROWS)
    rows = pa.table({"id": ids, "ts": ids % FILES, "p": ids % FILES})
    settings = {"key": "id", "ordering": "ts", "partition_by": "p", "global_keys": True}
    Table.create(folder / "t", rows.schema, properties=ALL_INDEXES, **settings).upsert(rows)
    return folder


@pytest.fixture
def cold(warehouse, proxied_s3):
    proxy, location = proxied_s3
    location.fill_from(warehouse)
    with serving(location.uri, storage_options=location.options) as wire:
        yield proxy, wire


def data_files(requests):
    return {request.target for request in requests if request.reads_data}


def test_a_filter_fetches_one_file(cold):
    proxy, wire = cold
    found = []
    requests = proxy.during(lambda: found.append(wire.get(table="t", filter="ts = 7").num_rows))
    assert found == [ROWS // FILES]
    assert len(data_files(requests)) == 1
    assert len(requests) <= 20, list(map(str, requests))


def test_a_query_fetches_that_file_and_a_sample(cold):
    proxy, wire = cold
    found = []
    with connected(wire.url) as sql:
        requests = proxy.during(
            lambda: found.extend(sql.rows("SELECT min(id) FROM t WHERE ts = 7"))
        )
    assert found == [(7,)]
    assert len(data_files(requests)) <= 5


def test_an_upsert_fetches_parts_of_the_index_and_the_file_of_its_key(cold, warehouse, monkeypatch):
    monkeypatch.setattr(reader, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(reader, "_TAIL_BYTES", 12 << 10)
    monkeypatch.setattr("hudi_flight_engine.storage.base._GAP_BYTES", 0)
    proxy, wire = cold
    results, row = [], pa.table({"id": [20_007], "ts": [99], "p": [7]})
    requests = proxy.during(lambda: results.append(wire.put(row, table="t", operation="upsert")))
    assert results[0]["num_updates"] == 1
    assert len(data_files(requests)) <= 2  # with the sample that shows how keys are spelled
    assert len(requests) <= 85, list(map(str, requests))
    logs = (warehouse / "t/.hoodie/metadata/record_index").glob("*.log.*")
    fetched = sum(one.received for one in requests if "/.record-index-" in one.target)
    assert 0 < fetched < min(log.stat().st_size for log in logs) / 2
