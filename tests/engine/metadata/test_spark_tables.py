"""Metadata tables that Spark wrote."""

import json
from datetime import UTC, datetime

import pytest

from hudi_flight_engine.format.file_names import PARTITION_MARKER
from hudi_flight_engine.metadata.metadata_table import MetadataTable
from hudi_flight_engine.metadata.payload import new_payload_schema
from hudi_flight_engine.metadata.view import MetadataFolder, open_view
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_engine.timeline.instants import list_timeline
from hudi_flight_engine.timeline.table_properties import load_config, store_config
from tests.engine.metadata.fake_data_table import COMPACT_AFTER
from tests.support.foreign import unpack


def open_table(name, folder):
    path = unpack(name, folder).path
    storage = LocalStorage(path)
    config = load_config(storage)
    return path, storage, config, list_timeline(storage, config)


def files_in_folders(path):
    folders = (marker.parent.relative_to(path) for marker in path.rglob(PARTITION_MARKER))
    return {
        "/".join(folder.parts): {
            file.name: file.stat().st_size
            for file in (path / folder).iterdir()
            if not file.name.startswith(".hoodie") and file.suffix != ".crc"
        }
        for folder in folders
        if ".hoodie" not in folder.parts
    }


def without_docs(schema):
    return json.loads(schema, object_hook=lambda one: {k: v for k, v in one.items() if k != "doc"})


@pytest.mark.parametrize("version", [6, 8, 9])
def test_the_listing_equals_the_folders_before_and_after_we_compact(tmp_path, version):
    path, storage, config, timeline = open_table(f"all_types_v{version}", tmp_path)
    metadata = MetadataTable(storage)
    assert metadata.list_files(config, timeline) == files_in_folders(path)

    config = store_config(storage, config.properties | {COMPACT_AFTER: "1"})
    config = metadata.prepare(config, timeline)
    metadata.maintain(config, timeline, lambda: datetime(2100, 1, 1, tzinfo=UTC))

    assert open_view(MetadataFolder(storage), None).latest.logs == []
    assert metadata.list_files(config, timeline) == files_in_folders(path)


@pytest.mark.parametrize("version", [6, 8, 9])
def test_a_new_table_gets_the_schema_that_spark_gives_it(tmp_path, version):
    _, storage, _, _ = open_table(f"all_types_v{version}", tmp_path)
    sparks = open_view(MetadataFolder(storage), None).schema
    assert json.loads(new_payload_schema(version)) == without_docs(sparks)
