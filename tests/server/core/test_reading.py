"""Tickets, endpoints and the options of a read."""

import json

import pyarrow as pa
import pytest
from pyarrow import flight

from tests.support.server import command, refused, serving, ticket, trips, tuples

ROWS = [(1, "sf", 1, 10.0), (2, "sf", 1, 20.0), (3, "nyc", 1, 30.0)]


@pytest.fixture(scope="module")
def load(wire):
    return wire.create_trips("sales.trips", *ROWS)


def read_endpoints(wire, info):
    parts = [wire.client.do_get(endpoint.ticket).read_all() for endpoint in info.endpoints]
    return pa.concat_tables([info.schema.empty_table(), *parts])


def test_a_bare_name_reads_the_snapshot(wire, load):
    assert tuples(wire.client.do_get(flight.Ticket("sales.trips")).read_all()) == ROWS


@pytest.mark.parametrize("path", [["sales.trips"], ["sales", "trips"]])
def test_a_path_descriptor_reads_the_snapshot(wire, load, path):
    info = wire.client.get_flight_info(flight.FlightDescriptor.for_path(*path))
    assert tuples(read_endpoints(wire, info)) == ROWS


@pytest.mark.parametrize("filter", ["city = 'sf' AND fare > 10.5", [["fare", "=", 20.0]]])
def test_projection_and_filter(wire, load, filter):
    assert wire.rows("sales.trips", columns=["fare", "id"], filter=filter) == [(20.0, 2)]


def test_every_route_gives_the_same_schema(wire, load):
    request = {"table": "sales.trips", "columns": ["fare", "_hoodie_record_key"]}
    schema = wire.get(**request).schema
    assert schema.names == request["columns"]
    assert schema.metadata[b"hudi.checkpoint"].decode() == load["completion_time"]
    for route in (wire.client.get_schema, wire.client.get_flight_info):
        assert route(command(**request)).schema.equals(schema, check_metadata=True)


def test_meta_fields_come_first(wire, load):
    names = wire.get(table="sales.trips", meta_fields=True).column_names
    assert names[0] == "_hoodie_commit_time"
    assert names[5:] == ["id", "city", "ts", "fare"]


@pytest.mark.parametrize("limit", [0, 2])
def test_a_limit_covers_all_endpoints_together(wire, load, limit):
    info = wire.client.get_flight_info(command(table="sales.trips", limit=limit))
    assert read_endpoints(wire, info).num_rows == limit


def test_batch_size_bounds_the_rows_of_a_batch(wire, load):
    reader = wire.client.do_get(ticket(table="sales.trips", batch_size=1))
    assert [chunk.data.num_rows for chunk in reader] == [1, 1, 1]


def test_time_travel_and_incremental(wire, name):
    first = wire.create_trips(name, *ROWS)
    wire.put(trips((1, "sf", 2, 11.0)), table=name, operation="upsert")
    assert wire.rows(name, as_of=first["requested_time"]) == ROWS
    assert wire.rows(name, query="read_optimized") == ROWS
    since = wire.rows(name, query="incremental", start=first["completion_time"])
    assert since == [(1, "sf", 2, 11.0)]
    assert wire.rows(name, query="incremental", end=first["completion_time"]) == ROWS


def test_endpoints_are_pinned_and_work_on_another_server(wire, warehouse, name):
    wire.create_trips(name, *ROWS)
    info = wire.client.get_flight_info(command(table=name))
    wire.act("delete", table=name, filter="id = 1")
    wire.act("alter_table", table=name, add=[{"name": "tip", "type": "double"}])
    wire.act("compact", table=name)
    assert all(str(warehouse).encode() not in each.ticket.ticket for each in info.endpoints)
    with serving(warehouse) as other:
        assert tuples(read_endpoints(other, info)) == ROWS


def test_a_ticket_expires_with_its_table(wire, name):
    wire.create_trips(name, *ROWS)
    info = wire.client.get_flight_info(command(table=name))
    wire.act("drop_table", table=name)
    with refused("history_expired"):
        read_endpoints(wire, info)
    wire.create_trips(name, (9, "la", 1, 1.0))
    with refused("history_expired"):
        read_endpoints(wire, info)


def test_a_damaged_ticket_is_refused(wire, load):
    info = wire.client.get_flight_info(command(table="sales.trips"))
    request = json.loads(info.endpoints[0].ticket.ticket)
    with refused("invalid_request"):
        wire.get(**request | {"part": request["part"][:5]})


def test_listed_flights_can_be_read(wire, load):
    flights = {info.descriptor.path[0]: info for info in wire.client.list_flights()}
    assert tuples(read_endpoints(wire, flights[b"sales.trips"])) == ROWS
