"""Tables in a store are plain Hudi, both ways."""

import pyarrow as pa
import pytest
from hudi import HudiTableBuilder

from tests.support import foreign
from tests.support.stores import KEY, SECRET
from tests.support.tables import PARTITIONED, records, rows

pytestmark = pytest.mark.stores


@pytest.mark.parametrize("type", ["cow", "mor"])
def test_hudi_rs_reads_our_table_from_minio(minio, type):
    location = minio.location()
    table = location.create(PARTITIONED, type=type, key="id", partition_by="p", ordering="ts")
    table.upsert(rows((1, 1, "a", "x"), (2, 1, "a", "y"), schema=PARTITIONED))
    table.upsert(rows((1, 2, "b", "x"), schema=PARTITIONED))
    options = {
        "aws_endpoint": minio.endpoint,
        "aws_allow_http": "true",
        "aws_access_key_id": KEY,
        "aws_secret_access_key": SECRET,
        "aws_region": "us-east-1",
    }
    batches = HudiTableBuilder.from_base_uri(location.uri).with_options(options).build().read()
    found = pa.Table.from_batches(batches).select(PARTITIONED.names)
    assert records(found) == records(rows((1, 2, "b", "x"), (2, 1, "a", "y"), schema=PARTITIONED))


@pytest.mark.parametrize("name", ["orc_v9", "schema_on_read_v9", "day_partitions_v9"])
def test_we_read_sparks_table_from_minio(minio, tmp_path, name):
    table, location = foreign.unpack(name, tmp_path), minio.location()
    location.fill_from(table.path)
    assert records(location.open().scan(meta_fields=True)) == records(table.snapshot)
