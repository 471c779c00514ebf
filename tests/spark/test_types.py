"""Spark reads every Arrow type that we accept, from base files and from logs."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.spark.sharing import NO_METADATA, Shared

MOMENTS = [datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC), datetime(1900, 1, 1, tzinfo=UTC)]
PRECISE = [datetime(9999, 12, 31, 23, 59, 59, 999_999, UTC), MOMENTS[1].replace(microsecond=1)]
DAYS = [date(9999, 12, 31), date(1582, 10, 15)]
POINT = pa.struct({"x": pa.int32(), "price": pa.decimal128(9, 2), "at": pa.timestamp("us", "UTC")})
POINTS = [{"x": 1, "price": Decimal("-1.25"), "at": MOMENTS[0]}, dict.fromkeys(POINT.names)]
TEXTS, BYTES, LISTS = ["é😀", ""], [b"\xff\x00", b""], [[1, 2], []]

# The type that is sent, and two values; a null follows them.
COLUMNS = {
    "flag": (pa.bool_(), [True, False]),
    **{f"int{n}": (f"int{n}", [2 ** (n - 1) - 1, -(2 ** (n - 1))]) for n in (8, 16, 32, 64)},
    **{f"uint{n}": (f"uint{n}", [min(2**n, 2**63) - 1, 0]) for n in (8, 16, 32, 64)},
    **{f"float{n}": (f"float{n}", [-1.5, float("inf")]) for n in (16, 32, 64)},
    "decimal32": (pa.decimal32(5, 2), [Decimal("-999.99"), Decimal("0.01")]),
    "decimal64": (pa.decimal64(18, 0), [Decimal(1 - 10**18), Decimal(0)]),
    "decimal128": (pa.decimal128(20, 2), [Decimal("-0.01"), Decimal("123456789012345678.90")]),
    "decimal256": (pa.decimal256(38, 0), [Decimal(1 - 10**38), Decimal(10**38 - 1)]),
    "string": (pa.string(), TEXTS),
    "large_string": (pa.large_string(), TEXTS),
    "string_view": (pa.string_view(), TEXTS),
    "dictionary": (pa.dictionary(pa.int8(), pa.string()), TEXTS),
    "run_ends": (pa.run_end_encoded(pa.int32(), pa.string()), TEXTS),
    "binary": (pa.binary(), BYTES),
    "large_binary": (pa.large_binary(), BYTES),
    "binary_view": (pa.binary_view(), BYTES),
    "fixed_binary": (pa.binary(2), [b"ab", b"\x00\x00"]),
    "json": (pa.json_(), ["{}", "[1]"]),
    "date32": (pa.date32(), DAYS),
    "date64": (pa.date64(), DAYS),
    **{f"at_{unit}": (pa.timestamp(unit, "Asia/Tokyo"), MOMENTS) for unit in ("s", "ms", "ns")},
    "at_us": (pa.timestamp("us", "UTC"), PRECISE),
    "list": (pa.list_(pa.int32()), LISTS),
    "large_list": (pa.large_list(pa.int32()), LISTS),
    "list_view": (pa.list_view(pa.int32()), LISTS),
    "fixed_list": (pa.list_(pa.int32(), 2), [[1, 2], [3, 4]]),
    "map": (pa.map_(pa.string(), pa.int64()), [{"a": 1, "b": None}, {}]),
    "struct": (POINT, POINTS),
    "list_of_lists": (pa.list_(pa.list_(pa.string())), [[["a"], []], []]),
    "list_of_structs": (pa.list_(POINT), [POINTS, []]),
    "list_of_singles": (pa.list_(pa.struct({"x": pa.int32()})), [[{"x": 1}, {"x": None}], []]),
    "map_of_structs": (pa.map_(pa.string(), POINT), [{"a": POINTS[0], "b": None}, {}]),
}
WITHOUT_ZONE = {
    f"local_{unit}": (pa.timestamp(unit), [moment.replace(tzinfo=None) for moment in MOMENTS])
    for unit in ("s", "ms", "us", "ns")
}
NULL_ITEMS = {"null_items": (pa.list_(pa.string()), [["x", None], [None]])}
ANCIENT = {
    "day": (pa.date32(), [date(1500, 2, 3), date(1, 1, 1)]),
    "at": (pa.timestamp("us", "UTC"), [datetime(year, 1, 2, tzinfo=UTC) for year in (1, 1899)]),
}


class Expected:
    """Python values, which compare alike whichever Arrow type holds them."""

    def __init__(self, columns, first_id, ts):
        self.values = {name: [*values, None] for name, (_, values) in columns.items()}
        self.values |= {"id": [first_id + n for n in range(3)], "ts": [ts] * 3}
        kinds = {name: kind for name, (kind, _) in columns.items()}
        self.sent = pa.table(
            {name: pa.array(values, kinds.get(name)) for name, values in self.values.items()}
        )

    def to_pylist(self, **_):
        rows = zip(*self.values.values(), strict=True)
        return [dict(zip(self.values, row, strict=True)) for row in rows]


def in_base_file_and_log(spark, path, columns):
    kept, outdated, updated = (Expected(columns, *row) for row in ((0, 1), (3, 1), (3, 2)))
    shared = Shared(spark, path, NO_METADATA).create(kept.sent.schema, partition_by=())
    shared.ours.append(pa.concat_tables([kept.sent, outdated.sent]))
    shared.check(kept, outdated)
    shared.ours.upsert(updated.sent)
    assert all(one.log_files for one in shared.ours.file_slices())
    shared.check(kept, updated)
    return shared, kept, updated


def test_every_type_is_read_and_compacted(each_spark, tmp_path):
    shared, kept, updated = in_base_file_and_log(each_spark, tmp_path / "t", COLUMNS)
    shared.spark_write(each_spark.read(shared.path, where="id = 3"))
    shared.check(kept, updated)
    each_spark.compact(shared.path, NO_METADATA)
    shared.check(kept, updated)


def test_every_type_is_rewritten_by_each_engine_in_turn(each_spark, tmp_path):
    """Spark's rewrites go through Avro, and give lists two levels in place of three."""
    first, second = Expected(COLUMNS, 0, 1), Expected(COLUMNS, 3, 1)
    shared = Shared(each_spark, tmp_path / "t", NO_METADATA)
    shared.create(first.sent.schema, type="cow", partition_by=()).ours.append(first.sent)
    shared.spark_write(each_spark.read(shared.path, where="id = 2"))
    shared.ours.upsert(second.sent)
    shared.check(first, second)


def test_values_that_spark_would_not_write_are_still_read(each_spark, tmp_path):
    in_base_file_and_log(each_spark, tmp_path / "t", NULL_ITEMS | ANCIENT)


def test_infinities_are_read_and_sorted(spark, tmp_path):
    ends = [datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)]
    columns = {"day": (pa.date32(), [date.min, date.max]), "at": (pa.timestamp("us", "UTC"), ends)}
    shared, _, _ = in_base_file_and_log(spark, tmp_path / "t", columns)
    ids = shared.spark_sql("SELECT id FROM t WHERE at > '2024-01-01' AND day > '2024-01-01'")["id"]
    assert sorted(ids.to_pylist()) == [1, 4]


def test_timestamps_without_a_zone_are_read_and_compacted(spark, tmp_path):
    """The older releases have no such type: 0.15.0 fails, and 1.0.2 gives whole seconds."""
    shared, kept, updated = in_base_file_and_log(spark, tmp_path / "t", WITHOUT_ZONE)
    spark.compact(shared.path, NO_METADATA)
    shared.check(kept, updated)


ORDERINGS = {
    "int": pa.array([-5, 0, 7], pa.int32()),
    "double": pa.array([-0.5, 0.0, 1e300]),
    "string": pa.array(["2024-01", "2024-02", "é"]),
    "decimal": pa.array(map(Decimal, ["-1.5", "2.25", "10"]), pa.decimal128(20, 2)),
    "date": pa.array([-1, 0, 20_000], pa.date32()),
    "timestamp": pa.array([-1, 0, 2**50], pa.timestamp("us", "UTC")),
}


@pytest.mark.parametrize("values", ORDERINGS.values(), ids=ORDERINGS)
def test_our_deletes_hold_with_every_type_of_ordering(spark, tmp_path, values):
    def rows(ids, ranks):
        return pa.table({"id": ids, "ts": values.take(ranks)})

    first = rows([1, 2, 3, 4, 5], [1, 1, 1, 0, 0])
    shared = Shared(spark, tmp_path / "t", NO_METADATA).create(first.schema, partition_by=())
    shared.ours.append(first)
    shared.ours.upsert(rows([4], [2]))
    shared.ours.delete(rows([1, 2, 3, 4, 5], [0, 1, 2, 2, 2]))
    shared.ours.upsert(rows([2], [2]))
    shared.check(rows([1, 2], [1, 2]))
    shared.ours.upsert(rows([3, 5], [0, 0]))
    shared.check(rows([1, 2, 3, 5], [1, 2, 0, 0]))
