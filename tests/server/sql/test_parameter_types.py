"""Parameters in the Arrow types that no driver of ours sends, from a stock Flight client."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import flight

from hudi_flight_server.flight.sql_messages import pack, unpack
from tests.support.server import refused, serving

MEMBERS = {int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}


def union(*values):
    kinds = [list(MEMBERS).index(type(0 if value is None else value)) for value in values]
    offsets = [kinds[:row].count(kind) for row, kind in enumerate(kinds)]
    members = [
        pa.array([value for value, own in zip(values, kinds, strict=True) if own == kind], type)
        for kind, type in enumerate(MEMBERS.values())
    ]
    return pa.UnionArray.from_dense(pa.array(kinds, "int8"), pa.array(offsets, "int32"), members)


def bind(client, text, *columns, kind="Query"):
    """Return the descriptor with the first handle, as a client does that knows of no second."""
    request = pack("ActionCreatePreparedStatementRequest", query=text)
    (result,) = client.do_action(flight.Action("CreatePreparedStatement", request))
    handle = unpack(result.body.to_pybytes())[1].handle
    command = pack(f"CommandPreparedStatement{kind}", handle=handle)
    descriptor = flight.FlightDescriptor.for_command(command)
    parameters = pa.record_batch(list(columns), [f"${n}" for n in range(len(columns))])
    writer, replies = client.do_put(descriptor, parameters.schema)
    with writer:
        writer.write(parameters)
        writer.done_writing()
        replies.read()
    return descriptor


def fetch(client, descriptor):
    (endpoint,) = client.get_flight_info(descriptor).endpoints
    return [column[0].as_py() for column in client.do_get(endpoint.ticket).read_all().columns]


def test_encoded_values_are_bound(wire):
    columns = [
        *map(union, (7, 1.5, "it's", b"\0", None)),
        pa.UnionArray.from_sparse(pa.array([1], "int8"), [pa.array([1]), pa.array([True])]),
        pc.run_end_encode(pa.array([3])),
        pa.array(["{}"], pa.json_()),
        pa.array([[1, 2]], pa.list_view(pa.int64())),
    ]
    descriptor = bind(wire.client, f"SELECT {', '.join('?' * len(columns))}", *columns)
    assert fetch(wire.client, descriptor) == [7, 1.5, "it's", b"\0", None, True, 3, "{}", [1, 2]]


def test_parameters_wait_for_their_own_statement_and_serve_once(wire):
    one, two = (bind(wire.client, "SELECT ?", union(value)) for value in (1, 2))
    assert [fetch(wire.client, one), fetch(wire.client, two)] == [[1], [2]]
    with refused("invalid_request", "0 were bound"):
        fetch(wire.client, one)


def test_the_rows_of_a_union_get_a_type_that_holds_them(wire, name):
    wire.create_trips(name)
    text = f"INSERT INTO {name} VALUES (?, 'sf', 1, ?)"
    bind(wire.client, text, union(1, 2, 3), union(1, None, 2.5), kind="Update")
    assert [row[3] for row in wire.rows(name)] == [1, None, 2.5]
    for values in (union(1, "a"), union(2**53 + 1, 0.5)):
        with refused("invalid_request", "parameter $2"):
            bind(wire.client, text, union(4, 5), values, kind="Update")


@pytest.mark.parametrize(
    "values",
    [
        pa.StructArray.from_arrays([union(1)], ["a"]),
        pa.array([(1, 1, 1)], pa.month_day_nano_interval()),
    ],
)
def test_a_type_that_sql_lacks_is_refused(wire, values):
    with refused("unsupported", "send the value as text"):
        fetch(wire.client, bind(wire.client, "SELECT ?", values))


def test_a_union_counts_a_value_as_often_as_it_is_used(tmp_path):
    zeros = [0] * 2000
    text = pa.array(["x" * 1000])
    values = pa.UnionArray.from_dense(pa.array(zeros, "int8"), pa.array(zeros, "int32"), [text])
    with serving(tmp_path, max_batch_size=1 << 20) as wire, refused("too_large", "decoded batch"):
        bind(wire.client, "SELECT ?", values)
