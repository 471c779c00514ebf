"""Each limit admits what is at it, and refuses what is past it, on every route."""

import struct

import pyarrow as pa
import pytest
from pyarrow import flight

from hudi_flight.protocol.ipc import encode_schema
from hudi_flight_server.core.upload import expanded_bytes
from tests.processes.control import wait_until
from tests.support.access import ingest, query, sql_command, sql_put
from tests.support.server import command, refused, serving, ticket, trips

ROW = (1, "sf", 1, 10.0)
LIMITS = {
    "max_request_size": 4096,
    "max_batch_size": 100_000,
    "max_statement_length": 1000,
    "max_filter_terms": 50,
    "max_filter_depth": 4,
    "max_columns": 8,
    "max_nesting": 2,
    "max_new_partitions": 3,
}


@pytest.fixture(scope="module")
def wire(warehouse):
    with serving(warehouse, **LIMITS) as wire:
        wire.create_trips("trips", ROW)
        yield wire


def writers(wire, table):
    """The routes that take Arrow rows."""
    append = {"table": table, "operation": "append", "create": {}}
    return [
        lambda rows: wire.put(rows, **append),
        lambda rows: wire.send(command(**append, stream={}), rows),
        lambda rows: ingest(wire, table, rows),
    ]


def test_request_size(wire):
    long = {"table": "trips", "filter": "id = 1" + " " * 4096}
    for call in (
        lambda: wire.get(**long),
        lambda: wire.client.get_flight_info(command(**long)),
        lambda: wire.client.get_schema(flight.FlightDescriptor.for_path("a" * 5000)),
        lambda: wire.act("delete", **long),
        lambda: wire.put(trips(ROW), table="trips", operation="append", message="a" * 5000),
        lambda: wire.send(command(table="trips", operation="append"), trips(ROW), b" " * 5000),
        lambda: query(wire, "SELECT 1" + " " * 5000),
    ):
        with refused("too_large", "--max-request-size"):
            call()


@pytest.mark.parametrize(
    ("filter", "code", "flag"),
    [
        ("(" * 5 + "id = 1" + ")" * 5, "invalid_request", "--max-filter-depth"),
        (f"id IN ({'1,' * 48}1)", "too_large", "--max-filter-terms"),
        (" OR ".join(["id = 1"] * 18), "too_large", "--max-filter-terms"),
        ("id = " + "- " * 250 + "1", "too_large", "--max-filter-terms"),
        ("city IN (" + '"a",' * 60 + '"a")', "too_large", "--max-filter-terms"),
        (f"id IN ({'é,?,' * 24}1)", "too_large", "--max-filter-terms"),
    ],
    ids=["depth", "list", "chain", "operators", "quoted", "accents and parameters"],
)
def test_filters(wire, filter, code, flag):
    for call in (
        lambda: wire.get(table="trips", filter=filter),
        lambda: wire.get(table="trips", filter=filter, query="changes", follow=True),
        lambda: wire.client.get_flight_info(command(table="trips", filter=filter)),
        *(
            lambda action=action: wire.act(action, table="trips", filter=filter)
            for action in ("delete", "erase", "partitions", "file_slices")
        ),
        lambda: wire.act("update", table="trips", set={"fare": filter}),
        lambda: query(wire, f"DELETE FROM trips WHERE {filter}"),
        lambda: query(wire, f"CALL erase('trips', filter => '{filter}')"),
    ):
        with refused(code, flag):
            call()
    assert wire.rows("trips") == [ROW]


def test_filters_at_their_limits(wire):
    quoted = f"city <> '{'(a ' * 99}' /* {'(a ' * 99} */"
    for filter in ("((((id = 1))))", f"id IN ({'1,' * 47}1)", quoted, [["id", "in", [1] * 48]]):
        assert wire.rows("trips", filter=filter) == [ROW]
    with refused("too_large", "--max-filter-terms"):
        wire.get(table="trips", filter=[["id", "in", [1] * 49]])


def test_statement_length(wire):
    assert query(wire, "FROM trips".ljust(1000)).num_rows == 1
    with refused("too_large", "--max-statement-length"):
        query(wire, "FROM trips".ljust(1001))


def wide(count):
    return pa.table({f"c{number}": [1] for number in range(count)})


@pytest.mark.parametrize(
    ("fits", "past", "flag"),
    [
        (wide(8), wide(9), "--max-columns"),
        (*(pa.table({"a": wide(n).to_struct_array()}) for n in (7, 8)), "--max-columns"),
        (pa.table({"a": [[{"b": 1}]]}), pa.table({"a": [[{"b": [1]}]]}), "--max-nesting"),
    ],
    ids=["columns", "fields", "nesting"],
)
def test_the_shape_of_a_new_table(wire, warehouse, name, fits, past, flag):
    for write in writers(wire, name):
        with refused("too_large", flag):
            write(past)
    with refused("too_large", flag):
        wire.act("create_table", table=name, schema=encode_schema(past.schema))
    assert not (warehouse / name).exists()
    assert wire.put(fits, table=name, operation="append", create={})["num_inserts"] == 1


def test_a_table_cannot_grow_past_them(wire, name):
    wire.put(wide(8), table=name, operation="append", create={})
    merge = {"table": name, "schema_strategy": "merge"}
    for call in (
        lambda: wire.act("alter_table", table=name, add=[{"name": "x", "type": "int"}]),
        lambda: wire.put(pa.table({"x": [1]}), operation="append", **merge),
        lambda: wire.act("append", records=[{"x": 1}], **merge),
        lambda: query(wire, f"ALTER TABLE {name} ADD COLUMN x int"),
        lambda: query(wire, f"CREATE TABLE {name}_2 AS SELECT *, 1 AS x FROM {name}"),
    ):
        with refused("too_large", "--max-columns"):
            call()
    assert wire.get(table=name).equals(wide(8))


def test_new_partitions(wire, name):
    def in_cities(cities):
        return trips(*((id, city, 1, 1.0) for id, city in enumerate(cities)))

    wire.create_trips(name, global_keys=True)
    for write in writers(wire, name):
        with refused("too_large", "--max-new-partitions"):
            write(in_cities("abcd"))
    assert wire.rows(name) == []
    wire.put(in_cities("abc"), table=name, operation="upsert")
    wire.put(in_cities("abcdef"), table=name, operation="upsert")
    with refused("too_large", "--max-new-partitions"):
        query(wire, f"UPDATE {name} SET city = city || 'x'")
    assert wire.act("delete", table=name, filter="true")["num_deletes"] == 6


REPEATED = pa.DictionaryArray.from_arrays([0] * 101, ["x" * 1000])
VIEWS = pa.array(["x" * 1000], pa.string_view()).buffers()


@pytest.mark.parametrize(
    "column",
    [
        pa.array(range(12_501)),
        pa.nulls(100_001),
        REPEATED,
        pa.ListArray.from_arrays([0, 101], pa.StructArray.from_arrays([REPEATED], ["a"])),
        pa.Array.from_buffers(
            pa.string_view(), 101, [None, pa.py_buffer(VIEWS[1].to_pybytes() * 101), VIEWS[2]]
        ),
    ],
    ids=["plain", "nulls", "dictionary", "nested dictionary", "views"],
)
def test_batch_size(wire, name, column):
    for write in writers(wire, name):
        with refused("too_large", "--max-batch-size"):
            write(pa.table({"a": column}))


def test_repeated_values_are_counted_exactly():
    texts = pa.array(["skipped", "a", None, "x" * 20, "a"])
    assert expanded_bytes(texts.cast(pa.string_view())[1:]) == 22
    assert expanded_bytes(texts.dictionary_encode()[1:]) == 22
    assert expanded_bytes(texts.cast(pa.string_view())[:0]) == 0
    assert expanded_bytes(pa.array([5, 5, 5]).dictionary_encode()) == 24
    assert expanded_bytes(pa.MapArray.from_arrays([0, 101], ["k"] * 101, REPEATED)) == 101_000


def falling_offsets(kind, buffers, children=None):
    offsets = pa.py_buffer(struct.pack("<3i", 0, 1 << 20, 2))
    return pa.Array.from_buffers(kind, 2, [None, offsets, *buffers], children=children)


NOT_UTF8 = pa.array([b"\xff", b"a"]).view(pa.string())
MALFORMED = {
    "text offsets": lambda: falling_offsets(pa.string(), [pa.py_buffer(b"ab")]),
    "list offsets": lambda: falling_offsets(pa.list_(pa.int64()), [], [pa.array([1, 2])]),
    "nested text": lambda: pa.StructArray.from_arrays([NOT_UTF8], ["b"]),
    "dictionary text": lambda: pa.DictionaryArray.from_arrays([0, 1], NOT_UTF8),
    "negative index": lambda: pa.DictionaryArray.from_arrays([0, -1], ["a"], safe=False),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_rows_are_refused_on_every_route(wire, warehouse, name, fault):
    parameters = sql_command("CommandStatementUpdate", query="SELECT ?")
    for write in (*writers(wire, name), lambda rows: sql_put(wire, parameters, rows)):
        with refused("invalid_request", "not valid Arrow"):
            write(pa.record_batch({"a": MALFORMED[fault]()}))
    assert not (warehouse / name).exists()


def test_calls_at_once(tmp_path):
    def try_to_follow():
        try:
            followers.append(wire.client.do_get(ticket(table="t", query="changes", follow=True)))
        except flight.FlightUnavailableError:
            return False
        return True

    followers = []
    with serving(tmp_path, max_calls=2) as wire:
        wire.create_trips("t", ROW)
        assert [try_to_follow() for _ in range(3)] == [True, True, False]
        with refused("busy", "--max-calls"):
            query(wire, "SELECT 1")
        followers[0].cancel()
        wait_until(try_to_follow)
