"""How a load applies the rules of `storable`."""

import io
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import hudi_flight
from hudi_flight_tools.cli import app
from hudi_flight_tools.ingest.errors import LoadError

ID = uuid.UUID(int=255)
LOCAL, INSTANT, MONEY = pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.decimal128(5, 2)
MICRO = datetime(1970, 1, 1, 0, 0, 0, 1)
NANOS = pa.array([1900], pa.timestamp("ns"))
BY_NUMBER = pa.array([[(1, "a")]], pa.map_(pa.int32(), pa.string()))
WIDE = pa.array([Decimal("123456789.5")], pa.decimal256(65, 30))


def parquet(*, is_int96=False, **columns):
    output = io.BytesIO()
    pq.write_table(
        pa.table(columns), output, store_schema=False, use_deprecated_int96_timestamps=is_int96
    )
    return output.getvalue()


@pytest.mark.parametrize(
    ("values", "expected", "text"),
    [
        (pa.array([time(14, 25)]), "14:25:00.000000", "14:25:00.000000"),
        (pa.array([ID.bytes], pa.uuid()), str(ID), str(ID)),
        (pa.array([1000], pa.timestamp("ns")), MICRO, "1970-01-01T00:00:00.000001000"),
        (
            pa.StructArray.from_arrays([pa.array([ID.bytes], pa.uuid())], ["a b"]),
            {"a_b": str(ID)},
            f'{{"a b":"{ID}"}}',
        ),
        (pa.array([2**64 - 1], pa.uint64()), Decimal(2**64 - 1), str(2**64 - 1)),
        (BY_NUMBER, [("1", "a")], '{"1":"a"}'),
        (WIDE, Decimal("123456789.5"), f"123456789.5{'0' * 29}"),
        (
            pa.array([[{"a b": time(1)}]]),
            [{"a_b": "01:00:00.000000"}],
            '[{"a b":"01:00:00.000000"}]',
        ),
    ],
)
def test_parquet_values_are_taken_as_they_are_or_as_text(read, values, expected, text):
    rows = read(parquet(v=values))
    assert rows["v"].to_pylist() == [expected]
    for merges in (False, True):
        assert read(parquet(v=values), table={"v": rows["v"].type}, merges=merges) == rows
    assert read(parquet(v=values), types={"v": pa.string()})["v"].to_pylist() == [text]


def test_an_unsigned_column_becomes_a_decimal_only_when_it_must(read):
    small, large = (parquet(v=pa.array([one], pa.uint64())) for one in (1, 2**63))
    assert read(small)["v"].type == pa.int64()
    assert read(small, large, small)["v"].to_pylist() == [Decimal(1), Decimal(2**63), Decimal(1)]


@pytest.mark.parametrize("merges", [False, True])
def test_the_type_that_a_table_already_has_holds(read, merges):
    table = {"id": pa.binary(), "v": pa.decimal128(38, 10)}
    rows = read(parquet(id=pa.array([ID.bytes], pa.uuid()), v=WIDE), table=table, merges=merges)
    assert rows.schema == pa.schema(table)
    assert rows.to_pylist() == [{"id": ID.bytes, "v": Decimal("123456789.5")}]


@pytest.mark.parametrize(
    ("content", "stored", "nearest"),
    [
        (parquet(v=NANOS), None, MICRO),
        (parquet(v=pa.StructArray.from_arrays([NANOS], ["at"])), None, {"at": MICRO}),
        (parquet(v=pa.array([3_000_000], pa.date32())), None, date.max),
        (parquet(v=NANOS, is_int96=True), None, MICRO),
        (parquet(v=pa.ListArray.from_arrays([0, 1], NANOS), is_int96=True), None, [MICRO]),
        (parquet(v=[Decimal("1.005")]), MONEY, Decimal("1.01")),
        (parquet(v=[1 / 3]), MONEY, Decimal("0.33")),
        ("v\n1970-01-01 00:00:00.0000019\n", LOCAL, MICRO),
        ("v\n10000-01-01 07:59:59+00\n", INSTANT, datetime.max.replace(tzinfo=UTC)),
        ("v\n9999-12-31 23:59:59-08\n", INSTANT, datetime.max.replace(tzinfo=UTC)),
        (f"v\n0.{'6' * 90}\n", MONEY, Decimal("0.67")),
        ("v\n1.5e-3\n", MONEY, 0),
        ("v\n1000\n", MONEY, None),
        ("v\n0.1234567890123456789012\n", pa.float64(), 0.1234567890123456789012),
        ('{"v":1.005}', MONEY, Decimal("1.01")),
        ('{"v":["1970-01-01T00:00:00.0000019"]}', pa.list_(LOCAL), [MICRO]),
    ],
    ids=range(16),
)
def test_a_loss_needs_the_flag_and_gets_a_note(read, content, stored, nearest):
    table = stored and {"v": stored}
    with pytest.raises(LoadError, match=r'(row|line) \d: in column "v", .*; --allow-lossy'):
        read(content, table=table)
    assert read(content, table=table, allow_lossy=True)["v"].to_pylist() == [nearest]
    assert "so --allow-lossy" in read.notes


def test_old_timestamps_may_have_both_nanoseconds_and_far_years(read):
    far = pa.array([datetime.max])
    assert read(parquet(v=far, is_int96=True))["v"].to_pylist() == [datetime.max]
    content = parquet(v=pa.StructArray.from_arrays([NANOS, far], ["a", "b"]), is_int96=True)
    with pytest.raises(LoadError, match=r'"v" is finer than .*; --allow-lossy'):
        read(content)
    assert read(content, allow_lossy=True)["v"].to_pylist() == [{"a": MICRO, "b": datetime.max}]
    assert "so --allow-lossy" in read.notes


def test_the_flag_changes_no_key_and_no_number_that_a_wider_type_holds(read):
    with pytest.raises(LoadError, match="a key must be exact"):
        read(parquet(v=NANOS), key=["v"], allow_lossy=True)
    content = "at,v\n1970-01-01 00:00:00.0000019,0.123456789012345678\n"
    assert read(content)["at"].type == read(content, key=["at"], allow_lossy=True)["at"].type
    expected = [{"at": MICRO, "v": Decimal("0.123456789012345678")}]
    assert read(content, allow_lossy=True).to_pylist() == expected
    widened = read("v\n0.123456789\n", table={"v": pa.float32()}, merges=True, allow_lossy=True)
    assert widened["v"].to_pylist() == [0.123456789]


@pytest.mark.parametrize(
    ("kind", "text"), [(pa.uuid(), str(ID)), (pa.binary(16), ID.hex)], ids=["uuid", "bytes"]
)
def test_a_key_of_bytes_is_text_in_sql(tmp_path, kind, text):
    file, warehouse = tmp_path / "in.parquet", tmp_path / "warehouse"
    file.write_bytes(parquet(id=pa.array([ID.bytes], kind), at=NANOS))
    line = ["load", "t", str(file), "--create", "--key=id", f"--warehouse={warehouse}"]
    assert "1 inserted" in CliRunner().invoke(app, [*line, "--allow-lossy"]).output
    assert "1 updated" in CliRunner().invoke(app, [*line, "--allow-lossy"]).output
    with hudi_flight.connect(warehouse) as db:
        assert db.sql(f"SELECT \"at\" FROM t WHERE id = '{text}'").read_all()[0][0].as_py() == MICRO
