"""Values and partition paths come back as they were sent, or the write is refused."""

import re
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import product

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from tests.support.tables import (
    PARTITIONED,
    SCHEMA,
    both_types,
    create,
    read,
    records,
    rows,
    stages,
)

pytestmark = both_types

COLUMNS = {
    "amount": (pa.decimal128(20, 2), [Decimal("-123456789012345678.90"), Decimal("0.00"), None]),
    "words": (pa.list_(pa.string()), [["x", None], [], None]),
    "tolls": (pa.map_(pa.string(), pa.int32()), [[("a", 1), ("b", None)], [], None]),
    "car": (pa.struct({"make": pa.string()}), [{"make": "é"}, {"make": None}, None]),
    "legs": (pa.list_(pa.struct({"km": pa.list_(pa.int32())})), [[{"km": []}, None], [], None]),
    "day": (pa.date32(), [date(1, 1, 1), date(9999, 12, 31), None]),
    "data": (pa.binary(), [b"\x00\xff", b"", None]),
    "ratio": (pa.float32(), [float("inf"), -0.5, None]),
    "big": (pa.int64(), [-(2**63), 2**63 - 1, None]),
    "flag": (pa.bool_(), [True, False, None]),
}


def of_all_types(ts):
    columns = {name: pa.array(values, kind) for name, (kind, values) in COLUMNS.items()}
    return pa.table({"id": [(n + ts) % 3 for n in range(3)], "ts": [ts] * 3, **columns})


def test_every_type_survives_base_files_logs_and_compaction(tmp_path, type):
    table = create(tmp_path, of_all_types(0).schema, type=type)
    table.append(of_all_types(0))
    assert records(table.scan()) == records(of_all_types(0))
    table.upsert(of_all_types(1))
    for stage in stages(table, tmp_path):
        assert records(stage.scan()) == records(of_all_types(1))


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_timestamps_of_any_unit_keep_their_moment(tmp_path, type, zone):
    moments = [datetime(year, 1, 2, 3, 4, 5, tzinfo=zone and UTC) for year in (1900, 2024)]
    table = create(tmp_path, SCHEMA.set(2, pa.field("v", pa.timestamp("s", zone))), type=type)
    for ts, unit in enumerate(["s", "ms", "us", "ns"]):
        values = pa.array(moments, pa.timestamp(unit, zone))
        table.append(pa.table({"id": [2 * ts, 2 * ts + 1], "ts": [ts, ts], "v": values}))
    table.upsert(pa.table({"id": [8], "ts": [0]}))
    too_fine = pa.array([1_000_000_001], pa.timestamp("ns", zone))
    with pytest.raises(SchemaMismatchError, match='"v"'):
        table.append(pa.table({"id": [9], "ts": [0], "v": too_fine}))
    for stage in stages(table, tmp_path):
        assert [v for _, _, v in read(stage)] == [*moments * 4, None]


@pytest.mark.parametrize("name", ["360p", "unit price", "a-b", "1Min"])
def test_a_name_that_spark_cannot_open_is_never_stored(tmp_path, type, name):
    column = {"bars": [{name: 1}]} if name == "1Min" else {name: [1]}
    data = pa.table({"id": [1], "ts": [1], **column})
    made, grown = create(tmp_path / "made", data.schema, type=type), create(tmp_path, type=type)
    for table in (made, grown):
        table.upsert(data, schema_strategy="merge")
        stored = table.scan().to_arrow().flatten()
        assert re.fullmatch(r"(bars\.)?[a-z_][a-z0-9_]*", stored.column_names[-1])
        assert stored.columns[-1].to_pylist() == [1]


PARTITIONS = ["a", "a/", "a/b", "a=b", "50%", "a%2Fb", "x y", "<u>", "..", "", None]


@pytest.mark.parametrize(("hive", "encoded"), list(product(["true", "false"], repeat=2)))
def test_a_partition_value_round_trips_or_is_refused(tmp_path, type, hive, encoded):
    properties = {
        "hoodie.datasource.write.hive_style_partitioning": hive,
        "hoodie.datasource.write.partitionpath.urlencode": encoded,
    }
    table = create(tmp_path, PARTITIONED, type=type, partition_by="p", properties=properties)
    refused = []
    for id, value in enumerate(PARTITIONS):
        try:
            table.upsert(rows((id, 1, "old", value), schema=PARTITIONED))
        except InvalidRequestError:
            refused.append(value)
    slashed = [] if encoded == "true" else ["a/", "a/b"]
    assert refused == slashed + ([] if hive == "true" else [".."])

    expected = [
        (id, 2, "new", value) for id, value in enumerate(PARTITIONS) if value not in refused
    ]
    table.upsert(rows(*expected, schema=PARTITIONED))
    assert read(table) == sorted(expected, key=repr)
    for row in expected:
        condition = "p IS NULL" if row[3] is None else [["p", "=", row[3]]]
        assert read(table, filter=condition) == [row]
    assert [path.name for path in tmp_path.iterdir()] == ["t"]
