"""Avro messages, from their bytes to rows. fastavro is the judge of what the bytes mean."""

import base64
import io
import random
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import count

import fastavro
import pyarrow as pa
import pytest

from hudi_flight_tools.ingest.decoding import avro_reader
from hudi_flight_tools.ingest.decoding.avro_reader import read_avro
from hudi_flight_tools.ingest.decoding.avro_schema import parse_avro_schema
from hudi_flight_tools.ingest.decoding.changes import TargetLayout
from hudi_flight_tools.ingest.decoding.messages import MessageDecoder
from hudi_flight_tools.ingest.decoding.schema_registry import SchemaRegistry
from hudi_flight_tools.ingest.errors import BadMessageError, IngestError
from hudi_flight_tools.ingest.options import SinkOptions
from tests.support.events import UNCHANGED, big_integer, decimal_field, event, field, tombstone
from tests.support.registry import record, running_registry, to_avro
from tests.tools.ingest.decoding import batch, decode

ROW = record(id="long")
HEADER = bytes(5)


@pytest.fixture
def registry():
    with running_registry() as running:
        yield running


def connect(url, retries=0):
    return SchemaRegistry(url, lambda: iter([0.0] * retries))


def rows_of(registry, messages, schema=(), **options):
    rows, errors = decode(messages, schema, registry=connect(registry.url), **options)
    assert errors == {}
    return rows


def error_of(registry, message, **options):
    good = registry.encode(ROW, {"id": 1})
    rows, errors = decode([good, message, good], registry=connect(registry.url), **options)
    assert rows["id"].to_pylist() == [1, 1]
    return errors[1]


# The bytes


def random_type(chance, names, depth=0):
    """A schema, and a function that makes a random value of it."""
    leaves = {
        "boolean": lambda: chance.random() < 0.5,
        "int": lambda: chance.randrange(-(2**31), 2**31) >> chance.randrange(32),
        "long": lambda: chance.randrange(-(2**63), 2**63) >> chance.randrange(64),
        "float": lambda: chance.randrange(-999, 999) / 8,
        "double": chance.random,
        "string": lambda: "aé名"[: chance.randrange(4)] * chance.choice([1, 70]),
        "bytes": lambda: chance.randbytes(chance.randrange(4)),
    }
    nested = ["record", "array", "map", "union"] * 3 if depth < 3 else []
    kind, name = chance.choice([*leaves, "enum", "fixed", *nested]), f"T{next(names)}"
    if kind in leaves:
        return kind, leaves[kind]
    if kind == "enum":
        return {"type": kind, "name": name, "symbols": ["A", "B"]}, lambda: chance.choice("AB")
    if kind == "fixed":
        return {"type": kind, "name": name, "size": 3}, lambda: chance.randbytes(3)
    if kind == "record":
        return random_record(chance, names, depth + 1)
    inner, make = random_type(chance, names, depth + 1)
    if kind == "array":
        return {"type": kind, "items": inner}, lambda: [make() for _ in range(chance.randrange(4))]
    if kind == "map":
        return {"type": kind, "values": inner}, lambda: {
            key: make() for key in "abc"[: chance.randrange(4)]
        }
    if isinstance(inner, list):
        return inner, make
    return chance.sample(["null", inner], 2), lambda: make() if chance.random() < 0.7 else None


def random_record(chance, names, depth=0):
    fields = {name: random_type(chance, names, depth) for name in "abc"}
    schema = record(f"T{next(names)}", **{name: kind for name, (kind, _) in fields.items()})
    return schema, lambda: {name: make() for name, (_, make) in fields.items()}


def read(schema, bodies, projection=None):
    messages = pa.array([b"", *(HEADER + body for body in bodies)], pa.large_binary())[1:]
    values = read_avro(messages, parse_avro_schema(schema), projection)
    values.validate(full=True)
    return values.to_pylist(maps_as_pydicts="lossy")


@pytest.mark.parametrize("seed", range(40))
def test_random_values_of_a_random_schema_come_back(seed, monkeypatch):
    monkeypatch.setattr(avro_reader, "_STEP_MESSAGES", 7)
    schema, make = random_record(random.Random(seed), count())
    values = [make() for _ in range(10)]
    bodies = [to_avro(schema, value) for value in values]
    assert read(schema, bodies) == values
    assert read(schema, bodies, {"c": None}) == [{"c": value["c"]} for value in values]


@pytest.mark.filterwarnings("ignore:Encountered key")  # damage may repeat a map's key
@pytest.mark.parametrize("seed", range(15))
def test_a_damaged_message_is_refused_or_read_alone(seed):
    chance = random.Random(seed)
    schema, make = random_record(chance, count())
    value = make()
    good = to_avro(schema, value)
    for body in (good[:-1], good + b"\0"):
        with pytest.raises(BadMessageError, match="does not follow its Avro schema"):
            read(schema, [good, body, good])
    for _ in range(8):
        damaged = bytearray(good)
        damaged[chance.randrange(len(good))] = chance.choice([0, 1, 2, 6, 0x7F, 0xFF])
        try:
            rows = read(schema, [good, bytes(damaged), good])
        except BadMessageError:
            continue
        judged = fastavro.schemaless_reader(io.BytesIO(damaged), schema)
        assert repr(rows) == repr([value, judged, value])


def test_items_may_come_in_several_blocks_and_with_their_size():
    schema = record(a={"type": "array", "items": "int"})
    assert read(schema, [b"\x03\x04\x02\x04\x02\x06\x00", b"\x00"]) == [{"a": [1, 2, 3]}, {"a": []}]


@pytest.mark.parametrize("items", ["null", "double", "string"])
@pytest.mark.parametrize("size", [2**62, -(2**63), 3])
def test_a_count_past_the_end_is_refused_at_once(items, size):
    with pytest.raises(BadMessageError):
        read(record(a={"type": "array", "items": items}), [to_avro("long", size) + bytes(3)])


# Types


@pytest.mark.parametrize(
    ("kind", "logical", "sent", "expected"),
    [
        ("int", "date", date(2026, 3, 15), None),
        ("int", "time-millis", time(14, 25), "14:25:00.000000"),
        ("long", "time-micros", time(14, 25, 0, 1), "14:25:00.000001"),
        ("long", "timestamp-millis", datetime(2026, 3, 15, 1, 2, 3, 4000, UTC), None),
        ("long", "timestamp-micros", datetime(1969, 3, 15, 1, 2, 3, 4, UTC), None),
        ("long", "timestamp-nanos", 1000, datetime(1970, 1, 1, 0, 0, 0, 1, UTC)),
        ("long", "local-timestamp-micros", 1, datetime(1970, 1, 1, 0, 0, 0, 1)),
        ("long", "unheard-of", 7, None),
        ("bytes", "decimal", Decimal("-1234.50"), None),
        ("fixed", "decimal", Decimal("-1234.50"), None),
        ("string", "uuid", uuid.UUID(int=1), str(uuid.UUID(int=1))),
        ("fixed", "uuid", uuid.UUID(int=1).bytes, str(uuid.UUID(int=1))),
    ],
)
def test_logical_types(registry, kind, logical, sent, expected):
    sizes = {"name": "F", "size": 16, "precision": 9, "scale": 2}
    schema = record(a={"type": kind, "logicalType": logical, **sizes})
    written = schema if (kind, logical) != ("fixed", "uuid") else record(a=sizes | {"type": kind})
    message = registry.frame(schema, to_avro(written, {"a": sent}))
    assert rows_of(registry, [message])["a"].to_pylist() == [expected or sent]


def test_a_union_of_several_types_is_a_struct(registry):
    schema = record(a=["int", "null", "string", record("x.Point", x="int")])
    messages = [registry.encode(schema, {"a": one}) for one in ("a", None, 1, {"x": 2})]
    empty = dict.fromkeys(("int", "string", "Point"))
    expected = [empty | {"string": "a"}, None, empty | {"int": 1}, empty | {"Point": {"x": 2}}]
    assert rows_of(registry, messages)["a"].to_pylist() == expected


def test_versions_of_a_schema_and_json_mix_in_order(registry):
    old = record(id="int", gone="string", by={"type": "map", "values": record("In", a="int")})
    new = record(by={"type": "map", "values": record("In", b="int")}, id="long", new="float")
    messages = [
        registry.encode(old, {"id": 0, "gone": "x", "by": {"k": {"a": 1}}}),
        registry.encode(new, {"id": 2**40, "new": 0.5, "by": {"k": {"b": 2}}}),
        b'{"id":2}',
        registry.encode(old, {"id": 3, "gone": "y", "by": {}}),
    ]
    assert rows_of(registry, messages).to_pydict() == {
        "id": [0, 2**40, 2, 3],
        "gone": ["x", None, None, "y"],
        "by": [[("k", {"a": 1, "b": None})], [("k", {"a": None, "b": 2})], None, []],
        "new": [None, 0.5, None, None],
    }


def test_a_schema_may_refer_to_others(registry):
    city = {"type": "enum", "name": "City", "namespace": "geo", "symbols": ["Oslo"]}
    registry.register(city, "city")
    place = record("geo.Place", city="City")
    registry.register(place, "place", references=[{"subject": "city", "version": 1}])
    references = [{"subject": name, "version": 1} for name in ("place", "city")]
    message = registry.frame(record(to="geo.Place", via="geo.City"), b"\0\0", references=references)
    assert rows_of(registry, [message]).to_pylist() == [{"to": {"city": "Oslo"}, "via": "Oslo"}]


@pytest.mark.parametrize(
    ("schema", "more", "words"),
    [
        (record(next=["null", "Row"]), {}, '"Row" contains itself'),
        (record(a="Other"), {}, 'unknown type "Other"'),
        ({"type": "record"}, {}, "malformed"),
        ("long", {}, "not an Avro record"),
        ("x", {"schemaType": "PROTOBUF"}, "is PROTOBUF, and only AVRO is read"),
    ],
)
def test_a_schema_that_gives_no_rows_makes_its_messages_bad(registry, schema, more, words):
    assert words in error_of(registry, registry.frame(schema, b"\0", **more))


def test_avro_without_a_registry_names_the_flag():
    assert "--schema-registry" in decode([HEADER + b"\2"])[1][0]


def test_a_row_whose_schema_lacks_the_partition_column_is_bad(registry):
    columns = pa.schema({"id": pa.int64(), "city": pa.string()})
    layout = TargetLayout(columns, ("id",), (), True, ("city",))
    decoder = MessageDecoder(SinkOptions(table="t"), connect(registry.url))
    null = registry.encode(record(id="long", city=["null", "string"]), {"id": 1, "city": None})
    assert decoder.decode(batch([null]), layout).columns["city"].to_pylist() == [None]
    with pytest.raises(BadMessageError, match='lacks the partition column "city"'):
        decoder.decode(batch([registry.encode(ROW, {"id": 1})]), layout)


# Keys and Debezium


def test_a_key_is_a_record_or_the_only_key_column(registry):
    keys = [registry.encode(ROW, {"id": 1}), registry.encode("long", 2), b"3", b'{"id":4}']
    rows = rows_of(registry, [(key, None) for key in keys], {"id": pa.int64()}, key=("id",))
    assert rows["id"].to_pylist() == [1, 2, 3, 4]
    _, errors = decode([(keys[1], None)], key=("a", "b"), registry=connect(registry.url))
    assert "the table's key has several columns" in errors[0]


def test_events_give_the_same_changes_as_in_json(registry):
    variable = [field("scale", "int32"), field("value", "bytes")]
    fields = [
        field("id", "bytes"),
        decimal_field("price", 65, 30),
        field("ratio", "struct", "io.debezium.data.VariableScaleDecimal", fields=variable),
        field("at", "int64", "org.apache.kafka.connect.data.Timestamp"),
        field("span", "int64", "io.debezium.time.MicroTime"),
        field("photo", "bytes"),
        field("pages", "array", items=field("", "bytes")),
        field("tags", "map", keys={"type": "string"}, values=field("", "string")),
    ]
    row = {"id": "AP8=", "price": big_integer(-15 * 10**29), "at": 1000, "span": -1}
    row |= {"ratio": {"scale": 1, "value": big_integer(5)}, "photo": "AQ==", "pages": ["", None]}
    row |= {"tags": {"a b": None}}
    left_out = base64.b64encode(UNCHANGED.encode()).decode()
    update = row | {"photo": left_out, "pages": [left_out], "tags": {UNCHANGED: UNCHANGED}}
    messages = [event(op, one, fields) for op, one in (("c", row), ("u", update), ("d", row))]
    messages.append(tombstone(row, fields))
    in_json, in_avro = batch(messages), batch(list(map(registry.convert, messages)))

    decoder = MessageDecoder(SinkOptions(table="t", format="debezium"), connect(registry.url))
    assert decoder.infer_key_columns(in_avro) == ("id",)
    layout = TargetLayout(pa.schema([]), ("id",), (), upserts=True)
    expected, found = decoder.decode(in_json, layout), decoder.decode(in_avro, layout)
    assert found.columns == expected.columns
    assert found.columns["price"][0].as_py() == Decimal("-1.5")
    assert found.columns["id"].to_pylist() == ["00ff"] * 4
    assert found.is_delete.tolist() == [False, False, True, True]
    unchanged = {name: mask.tolist() for name, mask in found.unchanged.items()}
    assert unchanged == {name: [False, True, False, False] for name in ("photo", "pages", "tags")}


# The registry


def test_each_id_is_asked_for_once_though_a_batch_is_bisected(registry):
    assert "no schema with its id 7" in error_of(registry, b"\0\0\0\0\7\2")
    assert registry.requests == ["/schemas/ids/1", "/schemas/ids/7"]


def test_a_registry_that_is_away_is_waited_for_and_blames_no_message(registry):
    message = registry.encode(ROW, {"id": 1})
    registry.failures = [503, 429]
    assert decode([message], registry=connect(registry.url, retries=2))[0]["id"].to_pylist() == [1]
    for status in (500, 403, 404):
        registry.failures = [status]
        with pytest.raises(IngestError, match=f"HTTP {status}"):
            decode([message], registry=connect(registry.url))


def test_a_password_is_sent_and_never_shown(registry, caplog):
    registry.register(ROW)
    registry.authorization = "Basic " + base64.b64encode(b"me:hunter/2").decode()
    assert connect(registry.url.replace("//", "//me:hunter%2F2@")).get_schema(1).kind == "record"
    for user, words in (("me:hunter3", "check the user"), ("me:hunter/2", "percent-encoded")):
        registry.failures = [503]
        with pytest.raises(IngestError, match=words) as caught:
            connect(registry.url.replace("//", f"//{user}@"), retries=1).check_reachable()
        assert "hunter" not in f"{caught.value} {caplog.text}"
    assert "trying again" in caplog.text


def test_branches_with_one_name_get_their_namespaces(registry):
    schema = record(v=[record("a.X", n="int"), record("b.X", s="string")])
    messages = [registry.encode(schema, {"v": one}) for one in ({"n": 1}, {"s": "x"})]
    expected = [{"a_X": {"n": 1}, "b_X": None}, {"a_X": None, "b_X": {"s": "x"}}]
    assert rows_of(registry, messages)["v"].to_pylist() == expected


def test_the_path_of_a_registry_is_percent_encoded(registry):
    with pytest.raises(IngestError, match="/%C3%A9%20a%2F: /schemas/ids/1 gave HTTP 404"):
        connect(f"{registry.url}/é a%2F").get_schema(1)
