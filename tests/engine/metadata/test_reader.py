"""Reading the indexes that Spark wrote."""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.format.avro_fields import decode_fields
from hudi_flight_engine.format.hfile import HFileIndex, write_hfile
from hudi_flight_engine.metadata import partitions
from hudi_flight_engine.metadata.column_stats import (
    column_prefix,
    column_stats_keys,
    decode_file_bounds,
    decode_partition_bounds,
    partition_stats_key,
)
from hudi_flight_engine.metadata.reader import IndexReader, live_entries
from hudi_flight_engine.metadata.record_index import decode_locations
from hudi_flight_engine.metadata.view import MetadataFolder, open_view
from tests.support.foreign import unpack


def index_of(path, name):
    state = Table.open(path)._context.current()
    return IndexReader(open_view(MetadataFolder(state.storage), None), state.timeline, name)


def test_groups_follow_javas_hash():
    # The first hashes to the least integer, whose absolute value Java cannot hold.
    found = partitions.file_group_numbers(pa.array(["polygenelubricants", "a", "😀", ""]), 10)
    assert found.tolist() == [2**31 % 10, 97 % 10, (0xD83D * 31 + 0xDE00) % 10, 0]
    assert column_prefix("ts") == "oyTjviKHuhI="


def test_the_record_index_places_every_row(tmp_path):
    table = unpack("record_index_v9", tmp_path)
    expected = {
        row["_hoodie_record_key"].encode(): (
            row["_hoodie_partition_path"],
            row["_hoodie_file_name"].partition("_")[0],
        )
        for row in table.snapshot.to_pylist()
    }

    def places(records):
        return {one["key"]: (one["partition"], one["file_id"]) for one in records.to_pylist()}

    index = index_of(table.path, partitions.RECORD_INDEX)
    (parts,) = index.parts(index.groups)
    entries = pa.concat_tables(live_entries(index.name, parts, index.view.schema))
    fields = decode_fields(entries["value"].combine_chunks(), index.view.schema)
    live = decode_locations(fields, len(entries)).append_column("key", entries["key"])
    assert places(live) == expected
    assert places(index.with_keys(pa.array(["3", "x"]), decode_locations)) == {b"3": expected[b"3"]}


@pytest.mark.parametrize("name", ["all_types_v8", "all_types_v9"])
def test_statistics_bound_their_files(name, tmp_path):
    table = unpack(name, tmp_path)
    index = index_of(table.path, partitions.COLUMN_STATS)
    bounded = set()
    for field in Table.open(table.path).scan().schema:
        if pa.types.is_nested(field.type):
            continue
        records = index.with_prefixes(
            [column_prefix(field.name)], partial(decode_file_bounds, field.type)
        )
        for path in table.path.glob("[!.]*/*.parquet"):
            (key,) = column_stats_keys(field.name, [(path.parent.name, path.name)])
            found = records.filter(pc.equal(records["key"], key.cast(pa.large_binary())))
            if found.num_rows and found["low"][0].is_valid:
                values = pq.ParquetFile(path).read([field.name]).column(0).cast(field.type)
                assert (found["low"][0], found["high"][0]) == (pc.min(values), pc.max(values))
                assert found["has_null"][0].as_py() == bool(values.null_count)
                bounded.add(str(field.type))
    assert bounded >= {"int64", "double"}
    if name == "all_types_v9":  # the other has statistics of few columns
        assert bounded >= {"int32", "float", "string", "bool", "date32[day]"}
        assert bounded >= {"timestamp[us, tz=UTC]", "decimal128(7, 2)", "decimal128(30, 8)"}


def test_partition_statistics_are_found_by_key(tmp_path):
    table = unpack("record_index_v9", tmp_path)
    wanted = pa.array([partition_stats_key("id", "oslo")])
    kind = table.snapshot["id"].type
    index = index_of(table.path, partitions.PARTITION_STATS)
    found = index.with_keys(wanted, partial(decode_partition_bounds, kind))
    assert (pc.min(found["low"]).as_py(), pc.max(found["high"]).as_py()) == (1, 7)


def test_only_the_blocks_of_a_key_or_prefix_are_wanted():
    # The values look like the start of a cell.
    decoy = bytes([0, 0, 0, 13, 0, 0, 0, 0, 0, 1]) * 10
    entries = {b"%05d" % n: decoy + b"%d" % n for n in range(3000)}
    data = write_hfile(entries, {})
    index = HFileIndex(data, "f")
    assert len(index.blocks) > 3
    for key in (b"00000", b"01500", b"02999", *index.first_keys):
        (block,) = index.blocks_with([key, b"/"])
        found = index.cells(data, [block])
        assert found.values[found.keys.to_pylist().index(key)].as_py() == entries[key]
    blocks = index.blocks_under([b"01"])
    assert len(blocks) < len(index.blocks)
    assert sum(key.startswith(b"01") for key in index.cells(data, blocks).keys.to_pylist()) == 1000


def test_a_block_is_decoded_only_if_it_may_have_a_sought_key():
    entries = {b"key%05d" % n: b"value %d" % n * 9 for n in range(0, 6000, 2)}
    data = write_hfile(entries, {})
    index = HFileIndex(data, "f")
    assert len(index.blocks) > 3

    def near(keys):
        cells = index.cells_near(data, index.keys_by_block(keys))
        return dict(zip(cells.keys.to_pylist(), cells.values.to_pylist(), strict=True))

    absent = [b"a", *(b"key%05d" % n for n in range(1, 6000, 2)), b"z"]
    assert near(absent) == {}
    assert near(entries) == entries
    for key in (*index.first_keys, b"key03000", b"key05998"):
        found = near(sorted([*absent, key]))
        assert found[key] == entries[key]
        assert len(index.blocks_with(found)) == 1
