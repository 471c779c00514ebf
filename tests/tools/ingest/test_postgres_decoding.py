"""The parts of the PostgreSQL ingest that need no server, against simple models."""

import random
import struct

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_tools.ingest.decoding.storable import LossPolicy
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.sources.postgres.catalog import (
    Column,
    Partition,
    SourceTable,
    matches,
)
from hudi_flight_tools.ingest.sources.postgres.changes import (
    ChangeDecoder,
    Subscription,
    net_by_key,
)
from hudi_flight_tools.ingest.sources.postgres.pgoutput import Messages
from hudi_flight_tools.ingest.sources.postgres.source import parse_uri
from hudi_flight_tools.ingest.sources.postgres.values import ColumnType
from tests.support.command import run

UNCHANGED = object()
NAMES = ("id", "a", "b")
TABLE = SourceTable(
    oid=7,
    name="public.t",
    sql_name="public.t",
    target="public.t",
    is_partitioned=False,
    columns=tuple(
        Column(n, name, name, ColumnType(), False, "", None, []) for n, name in enumerate(NAMES)
    ),
    key=("id",),
    last_column=3,
    generated=(),
    partitions=(Partition(7, 7, "", True),),
    membership=None,
)


def message(kind, *fields):
    return b"w" + bytes(24) + kind + b"".join(fields)


def encode_row(kind, row):
    values = (
        b"n"
        if one is None
        else b"u"
        if one is UNCHANGED
        else b"t" + struct.pack(">i", len(one)) + one.encode()
        for one in row
    )
    return kind + struct.pack(">h", len(row)) + b"".join(values)


def random_transaction(rng, position, rows):
    """Change the model's rows, and return the messages that PostgreSQL would send."""
    oid = struct.pack(">I", TABLE.oid)
    columns = (bytes([name == "id"]) + name.encode() + bytes(9) for name in NAMES)
    sent = [
        message(b"B", struct.pack(">qqI", position, 0, 1)),
        message(b"R", oid, b"public\0t\0d\0\3", *columns),
    ]
    for _ in range(rng.randrange(12)):
        key, other = rng.choices("abcde", k=2)
        values = rng.choices(
            [None, "", str(rng.random()), UNCHANGED], [1, 1, 2, 4 * (key in rows)], k=2
        )
        old_key = encode_row(b"K", [key, None, None])
        if key not in rows:
            rows[key] = values
            sent.append(message(b"I", oid, encode_row(b"N", [key, *values])))
        elif rng.random() < 0.2:
            del rows[key]
            sent.append(message(b"D", oid, old_key))
        else:
            new = key if other in rows else other
            pairs = zip(rows.pop(key), values, strict=True)
            rows[new] = [old if value is UNCHANGED else value for old, value in pairs]
            sent.append(
                message(b"U", oid, old_key * (new != key), encode_row(b"N", [new, *values]))
            )
    return [
        *sent,
        b"k" + bytes(17),
        message(b"C", struct.pack(">bqqq", 0, position, position + 1, 0)),
    ]


@pytest.mark.parametrize("seed", range(40))
def test_the_net_changes_give_the_rows_wherever_the_stream_is_cut(seed):
    rng, rows = random.Random(seed), {}
    sent = [one for position in range(3) for one in random_transaction(rng, position, rows)]
    copy = dict(rows)  # a copy from position 3, so the first three transactions must be skipped
    sent += [one for position in range(3, 12) for one in random_transaction(rng, position, rows)]

    def read_stored(keys, column):
        values = [copy[key][NAMES.index(column) - 1] for key in keys["id"].to_pylist()]
        return pa.chunked_array([values], pa.string())

    decoder, whole = ChangeDecoder(), pa.array(sent, pa.large_binary())
    for piece in np.split(np.arange(len(sent)), sorted(rng.sample(range(1, len(sent)), 4))):
        messages = Messages(whole.slice(piece[0], len(piece)))
        for changes in decoder.decode(messages, [Subscription(TABLE, 3, TABLE)]):
            net = net_by_key(changes, LossPolicy(), read_stored).to_pylist()
            assert len({row["id"] for row in net}) == len(net)
            for row in net:
                copy[row["id"]] = [row["a"], row["b"]]
                if row.get("_hoodie_is_deleted"):
                    del copy[row["id"]]
    assert copy == rows


def format_element(text):
    """As PostgreSQL's `array_out` does."""
    if text is None:
        return "NULL"
    if text and text != "NULL" and not set(text) & set('"\\{}, '):
        return text
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"'))


@pytest.mark.parametrize("seed", range(20))
def test_arrays_of_any_text_are_parsed(seed):
    rng = random.Random(seed)

    def element():
        parts = rng.choices(['"', "\\", "{", "}", ",", " ", "é", "NULL"], k=rng.randrange(4))
        return None if rng.random() < 0.1 else "".join(parts)

    lists = [
        None if rng.random() < 0.1 else [element() for _ in range(rng.randrange(4))]
        for _ in range(50)
    ]
    text = [
        None if one is None else "{" + ",".join(map(format_element, one)) + "}" for one in lists
    ]
    parsed = ColumnType(is_array=True).parse(pa.array(text)[seed:], LossPolicy())
    parsed.validate(full=True)
    assert parsed.to_pylist() == lists[seed:]


def test_a_definition_survives_being_stored():
    assert SourceTable.from_json(TABLE.to_json()) == TABLE


def test_patterns_default_to_the_public_schema():
    names = ["public.a", "public.a[1]", "sales.a"]
    chosen = {p: [n for n in names if matches(n, [p])] for p in ("a", "a[1]", "*.a", "*")}
    assert chosen == {"a": names[:1], "a[1]": names[1:2], "*.a": names[::2], "*": names}


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://me:hun@ter2@127.0.0.1/db",
        "postgresql://me:hun/ter2@127.0.0.1/db",
        "postgresql://me:hun%ter2@127.0.0.1/db",
        "postgresql://me:hunter2/?application_name=x@127.0.0.1/db",
        "postgresq://me:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=hun ter2",
    ],
)
def test_a_bad_uri_is_refused_and_not_repeated(uri):
    with pytest.raises(IngestError, match="write @ as %40") as refusal:
        parse_uri(uri)
    assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize("option", ["--slot Bad-Name", "--tables ,"])
def test_bad_options_are_refused(option):
    result = run(f"ingest postgres postgresql://127.0.0.1/db {option}")
    assert (result.exit_code, option.split()[0] in result.output) == (2, True)


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://127.0.0.1/db&password=hunter2",
        "postgresql://127.0.0.1/db;Pwd=hunter2",
        "host=127.0.0.1,password=hunter2",
        "dbname=postgresql://me:hunter2@127.0.0.1/db",
    ],
)
def test_a_password_in_another_parameter_is_refused_and_not_repeated(uri):
    with pytest.raises(IngestError, match="seems to hold a password") as refusal:
        parse_uri(uri)
    assert "hunter2" not in str(refusal.value)


def test_a_password_may_have_any_text():
    assert parse_uri("host=127.0.0.1 password=pwd=a:b@c")["password"] == "pwd=a:b@c"


@pytest.mark.parametrize("command", ["postgres", "postgres-remove"])
def test_a_connection_string_with_no_quotes_is_not_repeated(command):
    result = run(f"ingest {command} host=127.0.0.1 password=hunter2")
    assert (result.exit_code, "Put quotes" in result.output) == (2, True)
    assert "hunter2" not in result.output
