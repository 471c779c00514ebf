import pyarrow as pa
import pytest
from pyarrow import parquet

from hudi_flight_engine import Table
from hudi_flight_engine.storage.locations import open_storage
from tests.support.command import run_for_json
from tests.support.server import refused, serving, trips

pytestmark = pytest.mark.stores


def test_the_command_and_the_action_export_to_a_store(location, tmp_path_factory):
    settings = {"export_roots": {"out": location.uri}, "storage_options": location.options}
    flags = [f"--to-option={key}={value}" for key, value in location.options.items()]
    with serving(tmp_path_factory.mktemp("warehouse"), **settings) as wire:
        wire.create_trips("trips", (1, "são/paulo", 1, 1.0))
        results = [
            wire.act("export", table="trips", to="out/a", partition_by=["city"]),
            run_for_json(
                "export trips --partition-by city --url", wire.url, f"{location.uri}/a", *flags
            ),
        ]
    storage = open_storage(f"{location.uri}/a", location.options)
    paths = [f"city=são%2Fpaulo/{name}" for name in sorted(storage.names("city=são%2Fpaulo"))]
    assert paths == [path for result in results for path in result["files"]]
    for path in paths:
        rows = parquet.read_table(pa.BufferReader(storage.read(path)))
        assert rows.to_pylist() == [{"id": 1, "ts": 1, "fare": 1.0}]


def test_nothing_is_written_among_the_files_of_a_table_in_a_store(location):
    Table.create(f"{location.uri}/foreign", trips().schema, storage_options=location.options)
    respelled = location.uri.replace("s3://", "s3a://").replace("az://", "abfs://")
    roots = {"top": respelled, "aside": f"{location.uri}/lake/sales"}
    with serving(
        f"{location.uri}/lake", export_roots=roots, storage_options=location.options
    ) as wire:
        for table in ("mine", "sales.theirs"):
            wire.create_trips(table, (1, "sf", 1, 1.0))
        for to in ("top/lake/unborn", "top/lake/.trash", "top/foreign/a", "aside/theirs"):
            with refused("invalid_request", "lies in a table or a warehouse"):
                wire.act("export", table="mine", to=to)
        assert wire.act("export", table="mine", to="top/lake2")["num_rows"] == 1
