"""Our strings against the meta columns of tables that Spark wrote."""

import pytest

from hudi_flight_engine.config.properties_file import parse_properties
from hudi_flight_engine.config.table_config import PROPERTIES_FILE, TableConfig
from hudi_flight_engine.keygen.buckets import Buckets, bucket_of_file
from hudi_flight_engine.keygen.generator import KeyGenerator
from hudi_flight_engine.keygen.partition_paths import partition_values
from tests.support.foreign import NAMES, unpack

NEVER_WRITTEN = ("virtual_keys_v9", "null_partition_v3")
"""One stores no keys, and the other has its nulls in a folder that later versions gave up."""


def opened(name, folder, properties=None):
    table = unpack(name, folder)
    stored = parse_properties((table.path / PROPERTIES_FILE).read_bytes())
    return TableConfig(stored | (properties or {})), table.snapshot


@pytest.mark.parametrize("name", [name for name in NAMES if name not in NEVER_WRITTEN])
def test_one_stored_row_is_enough_to_generate_the_rest(name, tmp_path):
    config, rows = opened(name, tmp_path)
    generator = KeyGenerator.for_table(config, rows.schema, lambda: rows.slice(0, 1))
    paths, codes = generator.partition_paths(rows)
    assert generator.record_keys(rows).to_pylist() == rows["_hoodie_record_key"].to_pylist()
    assert [paths[code] for code in codes] == rows["_hoodie_partition_path"].to_pylist()


def test_rows_hash_to_the_buckets_that_hold_them(tmp_path):
    config, rows = opened("bucketed_v9", tmp_path, {"hoodie.bucket.index.num.buckets": "4"})
    expected = [bucket_of_file(name) for name in rows["_hoodie_file_name"].to_pylist()]
    assert Buckets.for_table(config).assign(rows["_hoodie_record_key"]).tolist() == expected


def test_dropped_columns_come_back_from_the_path(tmp_path):
    config, rows = opened("dropped_partition_columns_v9", tmp_path)
    paths = rows["_hoodie_partition_path"].to_pylist()
    cities = [partition_values(config, rows.schema, path)["city"].as_py() for path in paths]
    assert cities == rows["city"].to_pylist()
