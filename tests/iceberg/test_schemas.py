"""Schema changes over old base files and logs, whether or not the base files have field ids."""

from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.iceberg.engines import NO_FIELD_IDS

KEYS = {"id": pa.int64(), "ts": pa.int64()}
TEXT = pa.string()

with_and_without_ids = pytest.mark.parametrize("has_ids", [True, False], ids=["ids", "no ids"])


def create(catalog, columns, make_row, has_ids=True, **settings):
    """Ids 0 and 1 are live in the base file, and 2 and 3 in a log."""
    table = catalog.create(pa.schema(KEYS | columns), **settings)
    table.write("upsert", [{"id": n, "ts": 1} | make_row(n) for n in range(3)])
    if not has_ids:
        remove_field_ids(table)
    table.write("upsert", [{"id": n, "ts": 2} | make_row(n + 10) for n in (2, 3)])
    return table


def remove_field_ids(table):
    """Make the base file like one of Spark's. Padding keeps the size that its commit records."""
    (file,) = Path(table.location.uri).glob("*.parquet")
    rows = pq.read_table(file)
    meta = [pa.field(name, TEXT) for name in rows.column_names if name.startswith("_hoodie_")]
    rows = pa.Table.from_pylist(rows.to_pylist(), pa.schema([*meta, *table.schema]))
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink, store_schema=False, data_page_version="1.0", use_dictionary=False)
    data = sink.getvalue().to_pybytes()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    file.write_bytes(data[:footer] + bytes(file.stat().st_size - len(data)) + data[footer:])
    assert not any(field.metadata for field in pq.read_schema(file))
    table.hudi = table.location.open()


def change(table, columns, convert, **changes):
    """`convert` gives the new values of these columns for a stored row."""
    schema = pa.schema(KEYS | columns)
    table.alter(schema, lambda row: {"id": row["id"], "ts": row["ts"]} | convert(row), **changes)


def letters(n):
    return {"a": f"a{n}", "b": f"b{n}", "c": f"c{n}"}


def pick(row, **sources):
    return {name: row[source] if source else None for name, source in sources.items()}


# The new columns with the old column of each, and the alterations that lead there.
CHANGES = {
    "add": (
        {"b": "b", "a": "a", "c": "c", "d": None},
        lambda at: [{"add": {at + "d": TEXT}, "move": {at + "a": "b"}}],
    ),
    "drop": ({"a": "a", "c": "c"}, lambda at: [{"drop": [at + "b"]}]),
    "rename": ({"z": "a", "b": "b", "c": "c"}, lambda at: [{"rename": {at + "a": "z"}}]),
    "swap": (
        {"b": "a", "a": "b", "c": "c"},
        lambda at: [{"rename": {at + "a": "b", at + "b": "a"}}],
    ),
    "drop and add again": (
        {"b": "b", "c": "c", "a": None},
        lambda at: [{"drop": [at + "a"]}, {"add": {at + "a": TEXT}}],
    ),
}


def expect_daft_to_refuse(table, kind, has_ids):
    """After the other changes, a file with no ids is copied, and the copy has them."""
    if kind in ("add", "drop") and not has_ids:
        table.engines = table.engines.expecting(daft=NO_FIELD_IDS)


@with_and_without_ids
@pytest.mark.parametrize("kind", CHANGES)
def test_columns(disk, kind, has_ids):
    sources, steps = CHANGES[kind]
    table = create(disk, dict.fromkeys("abc", TEXT), letters, has_ids)
    expect_daft_to_refuse(table, kind, has_ids)
    *first, last = steps("")
    for step in first:
        table.hudi.alter(**step)
    change(table, dict.fromkeys(sources, TEXT), lambda row: pick(row, **sources), **last)
    table.check_rows()

    table.write("upsert", [{"id": 1, "ts": 3} | {name: f"new {name}" for name in sources}])
    # The bounds of another column, which once had this name, would rule the base file out.
    name = {"add": "d", "rename": "z"}.get(kind, "a")
    table.check_filters((name, "=", f"{sources[name]}0") if sources[name] else (name, "is null"))


@with_and_without_ids
def test_time_travel_to_before_a_rename(disk, has_ids):
    table = create(disk, dict.fromkeys("abc", TEXT), letters, has_ids)
    *_, (_, snapshot) = table.snapshots()
    table.hudi.alter(rename={"a": "z"})
    disk.engines.check_rows(table.source, table.expected, snapshot=snapshot, where=("b", "=", "b0"))

    # These three look up a filter's names in the present schema.
    readers = disk.engines.expecting(**dict.fromkeys(["pyiceberg", "daft", "spark"], "find field"))
    readers.check_rows(table.source, table.expected, snapshot=snapshot, where=("a", "=", "a0"))


@pytest.mark.parametrize("kind", ["swap", "drop and add again"])
def test_no_time_travel_to_when_a_name_was_another_columns(disk, kind):
    """Three engines would skip files by the bounds of the column that has the name now."""
    table = create(disk, dict.fromkeys("abc", TEXT), letters)
    *_, (_, snapshot) = table.snapshots()
    for step in CHANGES[kind][1](""):
        table.hudi.alter(**step)
    query = {"snapshot": snapshot, "where": ("a", "=", "a0")}
    disk.engines.check_refused("(?i)snapshot", "rows", table.source, **query)


@with_and_without_ids
@pytest.mark.parametrize("kind", CHANGES)
def test_fields_of_structs_also_in_lists_and_maps(disk, kind, has_ids):
    def nest(names):
        struct = pa.struct(dict.fromkeys(names, TEXT))
        return {"one": struct, "many": pa.list_(struct), "named": pa.map_(TEXT, struct)}

    def make_row(n):
        return {"one": letters(n), "many": [letters(n + 1)] * 2, "named": [("k", letters(n + 2))]}

    def convert(row):
        return {
            "one": pick(row["one"], **sources),
            "many": [pick(one, **sources) for one in row["many"]],
            "named": [(key, pick(one, **sources)) for key, one in row["named"]],
        }

    sources, steps = CHANGES[kind]
    table = create(disk, nest("abc"), make_row, has_ids)
    expect_daft_to_refuse(table, kind, has_ids)
    *first, last = (*steps("one."), *steps("many.element."), *steps("named.value."))
    for step in first:
        table.hudi.alter(**step)
    change(table, nest(sources), convert, **last)
    table.check_rows()


# The old type, the stored value, the new type, and the value that it then has.
WIDENINGS = {
    "int_long": (pa.int32(), -7, pa.int64(), -7),
    "more_digits": (pa.decimal128(7, 2), Decimal("-1.50"), pa.decimal128(30, 2), Decimal("-1.50")),
    "more_scale": (pa.decimal128(7, 2), Decimal("1.50"), pa.decimal128(12, 3), Decimal("1.500")),
    "float_double": (pa.float32(), 2.1, pa.float64(), 2.1),
    "int_double": (pa.int32(), 7, pa.float64(), 7.0),
    "int_string": (pa.int32(), 7, TEXT, "7"),
    "string_binary": (TEXT, "ñ", pa.binary(), "ñ".encode()),
    "int_float": (pa.int32(), 7, pa.float32(), 7.0),
    "long_float": (pa.int64(), 7, pa.float32(), 7.0),
    "long_double": (pa.int64(), 2**40, pa.float64(), 2.0**40),
    "double_string": (pa.float64(), 1e7, TEXT, "1.0E7"),
    "binary_string": (pa.binary(), b"abc", TEXT, "abc"),
    "long_decimal": (pa.int64(), 7, pa.decimal128(22, 2), Decimal("7.00")),
    "string_decimal": (TEXT, "1.5", pa.decimal128(9, 2), Decimal("1.50")),
    "decimal_string": (pa.decimal128(7, 2), Decimal("1.50"), TEXT, "1.50"),
    "date_string": (pa.date32(), date(2024, 1, 2), TEXT, "2024-01-02"),
    "string_date": (TEXT, "2024-01-02", pa.date32(), date(2024, 1, 2)),
}
# One column that needs a copy has the whole file copied, so the likeliest mistakes stand alone.
ALONE = list(WIDENINGS)[:7]


@pytest.mark.parametrize("names", [*([one] for one in ALONE), list(WIDENINGS)], ids=[*ALONE, "all"])
def test_widening(disk, names):
    old, stored, new, widened = ({name: WIDENINGS[name][n] for name in names} for n in range(4))
    table = create(disk, old, lambda n: stored)
    change(table, new, lambda row: widened, retype=new)
    table.check_filters((names[0], "=", widened[names[0]]))


def test_widening_inside_structs_lists_and_maps(s3):
    def nest(leaf):
        return {"one": pa.struct({"x": leaf}), "many": pa.list_(leaf), "named": pa.map_(TEXT, leaf)}

    def make_row(n):
        return {"one": {"x": n}, "many": [n, -n], "named": [("k", n)]}

    table = create(s3, nest(pa.int32()), make_row, table_version=6)
    retype = dict.fromkeys(["one.x", "many.element", "named.value"], pa.int64())
    change(table, nest(pa.int64()), dict, retype=retype)
    table.write("upsert", [{"id": 3, "ts": 3} | make_row(2**40)])
    table.check_rows()


def test_a_session_that_has_read_the_table_follows_its_schema(catalog):
    table = create(catalog, dict.fromkeys("abc", TEXT), letters, type="cow")
    table.check_rows()
    sources = {"b": "a", "a": "b", "d": None}
    changes = {"rename": {"a": "b", "b": "a"}, "drop": ["c"], "add": {"d": TEXT}}
    change(table, dict.fromkeys(sources, TEXT), lambda row: pick(row, **sources), **changes)
    table.check_rows()
    table.write("upsert", [{"id": 0, "ts": 3, "b": "x", "a": "y", "d": "z"}])
    table.check_rows()
