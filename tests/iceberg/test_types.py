"""Every type with its extreme values, in base files, in logs and as partition values."""

import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from math import inf, nan
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

KEYS = {"id": pa.int64(), "ts": pa.int64()}
LONG = "a long text that shares its beginning, " * 10

LEAVES = {
    "flag": (pa.bool_(), [False, True, True, False, True]),
    "small": (pa.int32(), [-(2**31), 2**31 - 1, 0, -1, 7]),
    "big": (pa.int64(), [-(2**63), 2**63 - 1, 0, -1, 2**53 + 1]),
    "single": (pa.float32(), [-inf, inf, nan, -0.0, 1.5]),
    "real": (pa.float64(), [-sys.float_info.max, 5e-324, nan, 1.5, inf]),
    "price": (pa.decimal128(7, 2), map(Decimal, ["-99999.99", "99999.99", "0", "-1.28", "1.28"])),
    "total": (pa.decimal128(18, 0), map(Decimal, [1 - 10**18, 10**18 - 1, 0, -129, 128])),
    "huge": (
        pa.decimal128(38, 10),
        map(Decimal, [f"-{'9' * 28}.{'9' * 10}", f"{'9' * 28}.{'9' * 10}", "0", "-1e-10", "2.55"]),
    ),
    "word": (pa.string(), ["", "\U0010ffff", "Ñuñoa 東京", "\uffff", "it's"]),
    "essay": (pa.string(), [LONG + end for end in "azmbn"]),
    "blob": (pa.binary(), [b"", b"\xff\xff", b"\x00", b"\x80a", b"\x7f"]),
    "day": (
        pa.date32(),
        [date.min, date.max, date(1970, 1, 1), date(1582, 10, 10), date(2024, 2, 29)],
    ),
    "local": (
        pa.timestamp("us"),
        moments := [
            datetime.min,
            datetime.max,
            datetime(1969, 12, 31, 23, 59, 59, 999999),
            datetime(1582, 10, 10, 12),
            datetime(2024, 3, 31, 2, 30, 0, 1),
        ],
    ),
    "moment": (pa.timestamp("us", "UTC"), [one.replace(tzinfo=UTC) for one in moments]),
}
LEAVES = {name: (type, [*values, None]) for name, (type, values) in LEAVES.items()}

POINT = pa.struct({"x": pa.int32(), "label": pa.string()})
NESTED = {
    "car": (
        pa.struct({"make": pa.string(), "at": POINT}),
        [
            {"make": "a", "at": {"x": 1, "label": "p"}},
            {"make": None, "at": {"x": None, "label": None}},
            {"make": "c", "at": None},
            None,
        ],
    ),
    "stops": (pa.list_(pa.string()), [["a", ""], [None], [], None]),
    "grid": (pa.list_(pa.list_(pa.int64())), [[[1, None], []], [None], [], None]),
    "legs": (pa.list_(POINT), [[{"x": 1, "label": None}], [{"x": 2, "label": "q"}] * 2, [], None]),
    "tolls": (
        pa.map_(pa.string(), pa.decimal128(5, 2)),
        [[("a", Decimal(1))], [("", None)], [], None],
    ),
    "places": (
        pa.map_(pa.string(), POINT),
        [[("a", {"x": 1, "label": "p"})], [("b", None)], [], None],
    ),
}


def create_with_logs(catalog, columns, **settings):
    """Each value is live once in a base file and once in a log, and is also in replaced rows."""
    types = {name: type for name, (type, _) in columns.items()}
    table = catalog.create(pa.schema(KEYS | types), **settings)
    count = len(next(iter(columns.values()))[1])

    def rows(ids, ts):
        return [
            {"id": n, "ts": ts} | {name: one[n % count] for name, (_, one) in columns.items()}
            for n in ids
        ]

    table.write("upsert", rows(range(2 * count), 1))
    table.write("upsert", rows(range(count, 2 * count), 2))
    return table


@pytest.mark.parametrize(("storage", "type", "version"), [("disk", "mor", 9), ("s3", "cow", 6)])
def test_leaf_types(request, storage, type, version):
    """With no deletes, as in copy-on-write, an engine may take extremes from the bounds."""
    catalog = request.getfixturevalue(storage)
    table = create_with_logs(catalog, LEAVES, type=type, table_version=version)
    table.check()
    ordered = [
        name for name in LEAVES if name not in ("flag", "single", "real", "blob", "word", "essay")
    ]
    table.engines.check_extremes(table.source, table.expected, ordered)
    table.engines.check_extremes(table.source, table.expected, ["word", "essay"])


@pytest.fixture(scope="module")
def one_value_a_file(disk):
    """A wrong bound would lose a row here, since each file's bounds are those of one value."""
    return create_with_logs(disk, LEAVES | {"part": (pa.int32(), range(6))}, partition_by=["part"])


@pytest.mark.parametrize(
    "where",
    [
        ("flag", "=", True),
        ("small", "<", 0),
        ("big", ">", 2**53),
        ("price", "=", Decimal("1.28")),
        ("price", "<", Decimal("-1.27")),
        ("total", ">=", Decimal(128)),
        ("huge", "<", Decimal("0.0000000000")),
        ("word", ">", "\uffff"),
        ("word", "=", ""),
        ("word", "!=", "it's"),
        ("essay", "=", LONG + "m"),
        ("essay", ">", LONG + "m"),
        ("blob", ">", b"\x7f"),
        ("day", "<=", date(1970, 1, 1)),
        ("local", "=", datetime(1969, 12, 31, 23, 59, 59, 999999)),
        ("moment", ">", datetime(2024, 3, 31, 2, 30, tzinfo=UTC)),
        ("small", "is null"),
        ("essay", "is not null"),
    ],
    ids=lambda where: " ".join(map(str, where))[:30],
)
def test_filters(one_value_a_file, where):
    one_value_a_file.check_filters(where)


@pytest.fixture(scope="module")
def with_nan(disk):
    """In each file, NaN lies among numbers that are all the same."""
    values = [1.5, nan, 1.5, None]
    return create_with_logs(
        disk, {"single": (pa.float32(), values), "real": (pa.float64(), values)}
    )


def test_filters_for_and_against_nan(with_nan):
    with_nan.check_filters(("real", "is nan"), ("single", "is nan"), ("real", "<", 2.0))


def test_comparisons_that_nan_satisfies(with_nan):
    """Engines skip row groups by Parquet's bounds, which leave NaN out."""
    with_nan.check_filters(("real", ">", 2.0), ("real", "!=", 1.5))


@pytest.mark.parametrize(("storage", "version"), [("disk", 9), ("s3", 6)])
def test_nested_types(request, storage, version):
    table = create_with_logs(request.getfixturevalue(storage), NESTED, table_version=version)
    table.check_rows()
    table.check_filters(("car.at.x", "=", 1), ("car.make", "is null"))


def test_timestamps_that_are_stored_in_milliseconds(disk):
    """Only another writer declares such a column, and our writes then keep to its unit."""
    schema = pa.schema(KEYS | {"moment": pa.timestamp("us", "UTC"), "local": pa.timestamp("us")})
    table = disk.create(schema, table_version=6)
    folder = Path(table.location.uri)
    for file in filter(Path.is_file, (folder / ".hoodie").iterdir()):
        file.write_bytes(file.read_bytes().replace(b"timestamp-micros", b"timestamp-millis"))
    table.hudi = table.location.open()
    times = [datetime(2024, 3, 1, 6, 30, n, 1000 * n) for n in range(3)]
    rows = [
        {"id": n, "ts": 1, "moment": time.replace(tzinfo=UTC), "local": time}
        for n, time in enumerate(times)
    ]
    table.write("upsert", rows)
    table.write("upsert", [rows[0] | {"id": 2}])

    (base_file,) = folder.glob("*.parquet")
    assert pq.read_schema(base_file).field("moment").type.unit == "ms"
    table.check_rows()
    table.check_filters(("moment", ">", times[0].replace(tzinfo=UTC)))


ODD_TEXTS = [
    "a b",
    "a/b",
    "a%2Fb",
    "50%",
    "a+b",
    "x=y",
    "q?#&",
    "g[1]*",
    "{a,b}",
    "Ñuñoa 東京",
    "it's",
]


def test_odd_partition_values(catalog):
    table = create_with_logs(catalog, {"part": (pa.string(), ODD_TEXTS)}, partition_by=["part"])
    table.check_rows()
    table.check_filters(("part", "=", "a%2Fb"))


@pytest.mark.parametrize("values", [[None, "", "a"], [None, "a"], ["", "a"]], ids=str)
def test_null_and_empty_partition_values_which_share_a_folder(disk, values):
    table = create_with_logs(disk, {"part": (pa.string(), values)}, partition_by=["part"])
    table.check_rows()
    table.check_filters(("part", "is null"), ("part", "=", ""), ("part", "!=", "a"))
    table.engines.check_count(table.source, table.expected, where=("part", "=", ""))


def test_partition_columns_of_several_types(disk):
    columns = {
        "day": (pa.date32(), [date(1969, 12, 31), date(2024, 2, 29), None]),
        "small": (pa.int32(), [-1, None, 2**31 - 1]),
        "big": (pa.int64(), [None, -(2**62), 5]),
        "flag": (pa.bool_(), [True, False, None]),
    }
    table = create_with_logs(disk, columns, partition_by=list(columns))
    table.check_rows()
    table.check_filters(
        ("day", "<", date(1970, 1, 1)), ("big", "=", -(2**62)), ("flag", "=", False)
    )
