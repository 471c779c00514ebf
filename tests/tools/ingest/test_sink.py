"""From windows of messages to a table on a real server, with no broker."""

import base64
import hashlib
import random
import struct
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import hudi_flight
from hudi_flight_server.server import Server
from hudi_flight_tools.ingest.connection import IngestLifecycle, ReconnectingClient
from hudi_flight_tools.ingest.errors import IngestError, OffsetsMovedError
from hudi_flight_tools.ingest.options import SinkOptions
from hudi_flight_tools.ingest.sink import ChangeSink, MessageWindow, StreamId
from hudi_flight_tools.ingest.sources.kafka import find_start_offsets
from hudi_flight_tools.ingest.sources.kafka_topics import OffsetRange
from tests.support.events import (
    HISTORY_FIELDS,
    UNCHANGED,
    big_integer,
    decimal_field,
    dumps,
    event,
    field,
    random_history,
    tombstone,
)
from tests.support.server import name  # noqa: F401
from tests.tools.ingest.decoding import batch

pytestmark = pytest.mark.kafka

TOPIC = StreamId("kafka", "orders", "id1")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("warehouse"), maintenance=False) as server:
        yield server.url


@pytest.fixture
def db(url):
    with hudi_flight.connect(url) as connection:
        yield connection


@pytest.fixture
def feed(url, db, name):  # noqa: F811
    with closing(
        ReconnectingClient(lambda: hudi_flight.connect(url, retries=0), IngestLifecycle())
    ) as client:
        yield lambda partitions=1, **options: Feed(
            client, db, SinkOptions(**{"table": name, "create": True} | options), partitions
        )


class Feed:
    def __init__(self, client, db, target, partitions):
        self.sink, self._db, self._name = ChangeSink(client, target), db, target.table
        self.start = TOPIC.offsets_in(self.sink.resume(TOPIC, partitions)).get(0, 0)

    def send(self, *messages):
        end = self.start + len(messages)
        self.sink.store(MessageWindow(batch(messages, self.start), {0: end}))
        self.start = end
        return self

    @property
    def table(self):
        return self._db.table(self._name)

    @property
    def offset(self):
        return self.table.describe().writers[TOPIC.writer(0)]

    def rows(self):
        return self.table.scan().to_arrow().sort_by("id").to_pylist()


@pytest.mark.parametrize("is_altered", [False, True])
def test_a_window_is_decoded_again_only_if_the_table_has_changed(feed, monkeypatch, is_altered):
    fed = feed().send((None, b'{"id": 1}'))
    window = MessageWindow(batch([(None, b'{"id": 2, "price": 0.1}')], 1), {0: 2})
    early, decodes, decode = fed.sink.decode_early(window), [], fed.sink._decode
    monkeypatch.setattr(fed.sink, "_decode", lambda *given: decodes.append(1) or decode(*given))
    if is_altered:
        fed.table.alter(add={"price": "decimal(3, 1)"})
    fed.sink.store(window, early)
    assert fed.rows()[1] == {"id": 2, "price": Decimal("0.1") if is_altered else 0.1}
    assert (len(decodes), fed.offset) == (is_altered, 2)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (HISTORY_FIELDS, {"partition_by": ("city",)}),
        (None, {"type": "cow"}),
        (None, {"ordering": ("version",), "partition_by": ("city",)}),
    ],
)
def test_the_table_follows_a_random_history(feed, fields, options):
    messages, rows = random_history(random.Random(len(options)), 90, 12, fields)
    fed = feed(format="debezium", **options)
    for start in range(0, len(messages), 25):
        fed.send(*messages[start : start + 25])
    assert fed.rows() == [rows[key] for key in sorted(rows)]
    assert fed.offset == len(messages)


def test_a_window_is_one_commit(feed):
    fed = feed(format="debezium").send(event("r", {"id": 1, "a": "x"}))
    before = len(fed.table.history())
    row = {"id": 1, "a": "y"}
    fed.send(event("d", row), tombstone(row), event("c", row), event("u", row | {"a": UNCHANGED}))
    assert (fed.rows(), len(fed.table.history())) == ([row], before + 1)


def test_a_delete_and_a_return_apply_whatever_their_ordering_values(feed):
    fed = feed(key=("id",), ordering=("ts",)).send(b'{"id":1,"ts":9}', b'{"id":2,"ts":9}')
    fed.send((b"1", None), b'{"id":1,"ts":2}', b'{"id":1,"ts":1}', (b"2", None))
    assert fed.rows() == [{"id": 1, "ts": 2}]


def test_a_delete_applies_where_the_ordering_column_is_nested(feed):
    one, two, three = (dumps({"id": id, "m": {"ts": 9, "by": "x"}}) for id in (1, 2, 3))
    fed = feed(key=("id",), ordering=("m.ts",)).send(one, two).send((b"1", None))
    assert fed.send(three, (b"2", None)).rows() == [{"id": 3, "m": {"ts": 9, "by": "x"}}]


def test_a_row_after_a_delete_marker_stands_though_they_share_a_window(feed):
    fed = feed(key=("id",), ordering=("ts",)).send(b'{"id":1,"ts":5}', b'{"id":2,"ts":5}')
    markers = [
        dumps({"id": id, "ts": ts, "_hoodie_is_deleted": True}) for id, ts in ((1, 9), (2, 4))
    ]
    fed.send(*markers, b'{"id":1,"ts":7}', b'{"id":2,"ts":3}')
    assert fed.rows() == [{"id": 1, "ts": 7}, {"id": 2, "ts": 5}]


@pytest.mark.parametrize("keys", [("a", "b"), ("1", "2"), (1, 2)])
def test_tombstones_may_come_before_the_table_is_made(feed, keys):
    gone, kept = ((str(key).encode(), dumps({"id": key})) for key in keys)
    fed = feed(key=("id",)).send((kept[0], None), gone, kept, (gone[0], None))
    assert (fed.rows(), fed.offset) == ([{"id": keys[1]}], 4)


def test_unchanged_values_of_every_kind_are_kept(feed):
    key = ("id", "day")
    fields = [
        field("id", "string"),
        field("day", "int32", "io.debezium.time.Date"),
        field("photo", "bytes"),
        field("tags", "array", items={"type": "string"}),
        field("counts", "array", items={"type": "int32"}),
        field("extra", "map", keys={"type": "string"}, values={"type": "string"}),
    ]
    row = {"id": "a", "day": 1, "photo": "AQI=", "tags": ["x"], "counts": [1], "extra": {"k": "v"}}
    update = row | {
        "photo": base64.b64encode(UNCHANGED.encode()).decode(),
        "tags": [UNCHANGED],
        "counts": list(UNCHANGED.encode()),
        "extra": {UNCHANGED: UNCHANGED},
    }
    other = row | {"day": 2, "tags": []}
    fed = feed(format="debezium").send(event("c", row, fields, key), event("c", other, fields, key))
    before = fed.rows()
    fed.send(event("u", update, fields, key), event("u", update | {"day": 2}, fields, key))
    assert sorted(fed.rows(), key=str) == sorted(before, key=str)
    assert {(one["day"], one["photo"]) for one in before} == {
        (date(1970, 1, day), b"\x01\x02") for day in (2, 3)
    }


@pytest.mark.parametrize("earlier", [[], [event("c", {"id": 2, "a": "y"}), event("d", {"id": 2})]])
def test_an_unchanged_value_that_is_not_known_is_refused(feed, earlier):
    fed = feed(format="debezium").send(event("c", {"id": 1, "a": "x"}))
    with pytest.raises(IngestError, match=f'offset {1 + len(earlier)}: .* "a" unchanged'):
        fed.send(*earlier, event("u", {"id": 2, "a": UNCHANGED}))
    assert (fed.rows(), fed.offset) == ([{"id": 1, "a": "x"}], 1 + len(earlier))


ID = field("id", "int32")
DOUBLES = field("v", "array", items={"type": "double"})


def send(fed, messages, together):
    for some in [messages] if together else zip(messages):
        fed.send(*some)
    return fed


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    ("declared", "value"),
    [
        (DOUBLES, [1.5]),
        (field("v", "array", items=decimal_field("", 10, 2)), [big_integer(150)]),
        (field("v", "array", items=field("", "int64", "io.debezium.time.MicroTimestamp")), [1]),
        (field("v", "array", items={"type": "int16"}), [1]),
        (
            field(
                "v",
                "array",
                items={"type": "string"},
                parameters={"__debezium.source.column.type": "_INET"},
            ),
            ["::1"],
        ),
        (
            field(
                "v", "struct", "io.debezium.data.geometry.Geometry", fields=[field("wkb", "bytes")]
            ),
            {"wkb": "AQ=="},
        ),
        (None, [1.5]),
    ],
)
def test_a_null_that_may_stand_for_an_unchanged_value_keeps_it(
    feed, caplog, declared, value, together
):
    fields = declared and [ID, field("n", "int32"), declared]
    messages = [
        *(event("c", {"id": id, "n": 1, "v": value}, fields) for id in (1, 2)),
        *(event("u", {"id": id, "n": None, "v": None}, fields) for id in (1, 1, 3)),
    ]
    kept, untouched, new = send(feed(format="debezium"), messages, together).rows()
    assert untouched["v"]
    assert caplog.text.count('a null for "v"') == 1
    assert (kept, new) == (untouched | {"id": 1, "n": None}, {"id": 3, "n": None, "v": None})


@pytest.mark.parametrize(
    ("declared", "value", "op", "more"),
    [
        (DOUBLES, [1.5], "u", {"before": {"id": 1, "v": [1.5]}}),
        (DOUBLES, [1.5], "u", {"connector": "mysql"}),
        (DOUBLES, [1.5], "r", {}),
        (DOUBLES, [1.5], "c", {"txId": 7}),
        (field("v", "array", items={"type": "string"}), ["a"], "u", {}),
        (field("v", "array", items={"type": "int64"}), [1], "u", {}),
        (field("v", "string"), "a", "u", {}),
    ],
)
def test_a_null_that_the_event_proves_is_stored(feed, declared, value, op, more):
    fed = feed(format="debezium").send(event("c", {"id": 1, "v": value}, [ID, declared]))
    fed.send(event(op, {"id": 1, "v": None}, [ID, declared], **more))
    assert fed.rows() == [{"id": 1, "v": None}]


def test_the_placeholder_of_a_geometry_keeps_it(feed):
    point = struct.pack("<BIIdd", 1, 0x20000001, 4326, -99999999, -99999999)
    stored, placeholder = {"wkb": "AQ=="}, {"wkb": base64.b64encode(point).decode()}
    fed = feed(format="debezium").send(event("c", {"id": 1, "v": stored}))
    assert fed.send(event("u", {"id": 1, "v": placeholder})).rows() == [{"id": 1, "v": stored}]


@pytest.mark.parametrize("together", [True, False])
def test_unchanged_values_follow_a_row_to_its_new_key(feed, together):
    fields = [ID, DOUBLES, field("t", "string")]
    row, left_out = {"v": [1.5], "t": "long"}, {"v": None, "t": UNCHANGED}
    first, moves = event("c", {"id": 1} | row, fields), []
    for old, new in [(1, 2), (2, 3)]:
        moves += [
            event("d", {"id": old}, fields, lsn=old, txId=7),
            tombstone({"id": old}, fields),
            event("c", {"id": new} | left_out, fields, lsn=old, txId=7),
            event("u", {"id": new} | left_out, fields),
        ]
    fed = feed(format="debezium")
    fed = fed.send(first, *moves) if together else fed.send(first).send(*moves)
    assert fed.rows() == [{"id": 3} | row]


def test_a_delete_applies_to_a_row_whose_ordering_value_is_infinity(feed):
    fields = [ID, field("at", "string", "io.debezium.time.ZonedTimestamp")]
    rows = [{"id": id, "at": "infinity"} for id in (1, 2)]
    fed = feed(format="debezium", ordering=("at",)).send(*(event("c", one, fields) for one in rows))
    fed.send(event("d", rows[0], fields))
    assert fed.rows() == [{"id": 2, "at": datetime.max.replace(tzinfo=UTC)}]


@pytest.mark.parametrize("lacking", [{}, {"home": {"city": None}}, {"_hoodie_is_deleted": True}])
def test_an_upsert_that_lacks_the_partition_column_is_bad(feed, lacking):
    fed = feed(key=("id",), partition_by=("city",))
    fed.send(b'{"id":1,"city":"sf"}', b'{"id":2,"city" : null}')
    with pytest.raises(IngestError, match='offset 3: it lacks the partition column "city"'):
        fed.send(b'{"id":2,"city":null}', dumps({"id": 1} | lacking))
    assert fed.rows() == [{"id": 1, "city": "sf"}, {"id": 2, "city": None}]


@pytest.mark.parametrize("format", ["json", "debezium"])
def test_with_global_keys_such_a_row_stays_in_its_partition(feed, db, name, format):  # noqa: F811
    rows = [{"id": id, "city": "sf", "v": "old"} for id in (1, 2, 3)]
    db.create_table(name, rows, key="id", partition_by="city", global_keys=True)
    long = "x" * 1_500_000
    sent = [{"id": 1, "v": long}, {"id": 2, "city": None}, {"id": 3, "city": "la"}, {"id": 3}]
    fed = feed(format=format).send(
        *(dumps(one) if format == "json" else event("u", one) for one in sent)
    )
    assert [tuple(row.values()) for row in fed.rows()] == [
        (1, "sf", long),
        (2, None, None),
        (3, "la", None),
    ]


def test_a_partition_column_may_be_nested(feed):
    fed = feed(key=("id",), partition_by=("home.city",), global_keys=True)
    fed.send(b'{"id":1,"home":{"city":"sf"}}', b'{"id":2,"home":null}').send((b"2", None))
    with pytest.raises(IngestError, match=r'lacks the partition column "home\.city"'):
        fed.send(b'{"id":1,"home":{}}')
    assert fed.rows() == [{"id": 1, "home": {"city": "sf"}}]


def test_a_new_table_may_have_global_keys(feed):
    fed = feed(key=("id",), partition_by=("city",), global_keys=True)
    fed.send(b'{"id":1,"city":"sf"}').send(b'{"id":1,"city":"oslo"}')
    assert fed.rows() == [{"id": 1, "city": "oslo"}]


def test_keys_are_neither_trimmed_nor_told_apart_by_a_point(feed, db, name):  # noqa: F811
    fed = feed(key=("id",)).send(*(dumps({"id": id}) for id in ("A", "A ", " A")))
    assert fed.send((b"A ", None)).rows() == [{"id": " A"}, {"id": "A"}]
    for number, spellings in enumerate([(b"1.0", b"1"), (b"1", b"1.0", b"1e0")]):
        fed = feed(table=f"{name}_{number}", key=("id",))
        assert send(fed, [b'{"id":%s}' % one for one in spellings], False).rows() == [{"id": 1}]
        assert fed.send((spellings[-1], None)).rows() == []


def test_a_replay_that_is_cut_differently_loses_and_doubles_nothing(feed):
    messages = [dumps({"id": id}) for id in range(6)]
    stale = feed().send(*messages[:2])
    feed().send(*messages[2:3])
    with pytest.raises(OffsetsMovedError):
        stale.send(*messages[2:5])
    assert feed().send(*messages[3:]).rows() == [{"id": id} for id in range(6)]


def test_the_schema_grows_with_the_source(feed):
    old = [field("id", "int32"), field("n", "int32"), decimal_field("price", 5, 2)]
    new = [old[0], field("n", "int64"), decimal_field("price", 12, 3), field("note", "string")]
    fed = feed(format="debezium").send(
        event("c", {"id": 1, "n": 1, "price": big_integer(150)}, old),
        event("c", {"id": 2, "n": 2**40, "price": big_integer(1001), "note": "x"}, new),
    )
    assert fed.rows() == [
        {"id": 1, "n": 1, "price": Decimal("1.5"), "note": None},
        {"id": 2, "n": 2**40, "price": Decimal("1.001"), "note": "x"},
    ]


@pytest.mark.parametrize("key", ["Sample Number", "sample_number"])
def test_labels_get_columns_and_find_them_again(feed, key):
    first = {"Sample Number": 1, "Price ($)": 1.5, "Site": {"zip code": "a"}}
    feed(key=(key,)).send((None, dumps(first)), (None, dumps(first | {"Sample Number": 2})))
    fed = feed(key=(key,))
    later = {"Sample Number": 3, "Price (€)": "x", "Site": {"zip code": "b", "2nd line": 1}}
    fed.send((None, dumps(later)), (dumps({"Sample Number": 2}), None))
    fed.send((None, dumps(later | {"Sample Number": 4, "Price ($)": 2})))
    rows = fed.table.scan().to_arrow().sort_by("sample_number")
    assert rows.to_pydict() == {
        "sample_number": [1, 3, 4],
        "price": [1.5, None, 2.0],
        "Site": [{"zip_code": "a", "_2nd_line": None}, *[{"zip_code": "b", "_2nd_line": 1}] * 2],
        "price_" + hashlib.sha256("Price (€)".encode()).hexdigest()[:6]: [None, "x", "x"],
    }


def test_a_label_is_read_as_the_type_of_its_column(feed, db, name):  # noqa: F811
    columns = {"id": pa.int64(), "net_price": pa.decimal128(30, 20), "home_town": pa.string()}
    columns["by_day"] = pa.map_(pa.string(), pa.int64())
    db.create_table(name, pa.schema(columns), key="id", partition_by="home_town")
    row = b'{"id":1,"net price":0.12345678901234567891,"by day":{"a b":1},"home town":null}'
    fed = feed().send((None, row))
    price = Decimal("0.12345678901234567891")
    assert fed.rows() == [{"id": 1, "net_price": price, "home_town": None, "by_day": [("a b", 1)]}]
    with pytest.raises(IngestError, match='lacks the partition column "home_town"'):
        fed.send((None, b'{"id":2}'))


@pytest.mark.parametrize("size", [1, 4])
def test_events_may_have_labels_and_a_key_of_bytes(feed, size):
    fields = [field("row id", "bytes"), field("first name", "string"), field("n", "int32")]
    changes = [("c", "AP8=", "a"), ("c", "AQ==", "b"), ("u", "AP8=", UNCHANGED), ("d", "AQ==", "b")]
    messages = [
        event(op, {"row id": key, "first name": text, "n": number}, fields, key=("row id",))
        for number, (op, key, text) in enumerate(changes)
    ]
    fed = feed(format="debezium")
    for start in range(0, len(messages), size):
        fed.send(*messages[start : start + size])
    assert fed.table.scan().to_arrow().to_pylist() == [
        {"row_id": "00ff", "first_name": "a", "n": 2}
    ]


def test_a_loss_is_logged_once(feed, caplog):
    fed = feed(encodings={"at": "NanoTimestamp"}, allow_lossy=True)
    fed.send((None, b'{"id":1,"at":1900}')).send((None, b'{"id":2,"at":1901}'))
    assert [row["at"] for row in fed.rows()] == [datetime(1970, 1, 1, 0, 0, 0, 1)] * 2
    assert caplog.text.count('in orders, a value of "at" is finer than the microseconds') == 1


def test_a_column_appears_with_its_first_value(feed):
    fed = feed().send(b'{"id":1,"a":null,"b":null}')
    assert fed.table.schema.names == ["id"]
    fed.send(b'{"id":2,"b":[]}', b'{"id":3,"b":[1]}')
    assert [row["b"] for row in fed.rows()] == [None, [], [1]]


def test_an_empty_value_of_unknown_type_waits_for_its_column(feed):
    messages = [b'{"id":1}', b'{"id":2,"tags":[]}']
    fed = feed()
    with pytest.raises(IngestError, match='offset 1: the new column "tags" is empty'):
        fed.send(*messages)
    fed.table.alter(add={"tags": "array<string>"})
    assert feed().send(messages[1]).rows() == [{"id": 1, "tags": None}, {"id": 2, "tags": []}]


def test_empty_values_of_unknown_type_are_found_at_any_depth(feed, db, name):  # noqa: F811
    good = b'{"id":1,"l":[{"x":1},{"x":2,"y":null}]}'
    bad = [b'{"a":{}}', b'{"b":{"c":null}}', b'{"d":[null]}', b'{"l":[{"x":1},{"y":[]}]}']
    fed = feed(dead_letters=f"{name}_dead").send(good, *bad, good)
    assert fed.rows() == [{"id": 1, "l": [{"x": 1}, {"x": 2}]}] * 2
    dead = db.table(f"{name}_dead").scan().to_arrow().sort_by("offset")
    assert dead["value"].to_pylist() == bad


TRUNCATE = (None, dumps({"op": "t", "source": {}}))


@pytest.mark.parametrize("keeps_dead", [False, True])
def test_a_truncate_applies_once_and_in_its_place(feed, name, keeps_dead):  # noqa: F811
    options = {"format": "debezium", "dead_letters": f"{name}_dead" if keeps_dead else None}
    one, two, three = (event("c", {"id": number}) for number in (1, 2, 3))
    fed = feed(**options).send(TRUNCATE, one)
    stale = feed(**options)
    fed.send(two, TRUNCATE, TRUNCATE, three)
    with pytest.raises(OffsetsMovedError):
        stale.send(TRUNCATE)
    assert (fed.rows(), fed.offset, fed.sink.num_dead_letters) == ([{"id": 3}], 6, 0)


@pytest.mark.parametrize(
    ("options", "writer"), [({"partitions": 2}, None), ({"operation": "append"}, None), ({}, "w")]
)
def test_a_truncate_that_could_take_other_rows_is_refused(feed, options, writer):
    fed = feed(format="debezium", **options).send(event("c", {"id": 1}))
    if writer:
        fed.table.upsert([{"id": 1}], writer_id=writer, sequence=1)
    with pytest.raises(IngestError, match=r"offset 1: it is a truncate.*new topic"):
        fed.send(TRUNCATE)
    assert (fed.rows(), fed.offset) == ([{"id": 1}], 1)


BAD = [b"{", b'{"id":null}', b'{"id":9,"a":"text"}', b'{"id":9,"ID":1}']


@pytest.mark.parametrize("bad", BAD)
def test_a_bad_message_stops_it_after_those_before(feed, bad):
    good = [dumps({"id": number, "a": 1}) for number in range(5)]
    for _ in range(2):
        fed = feed(key=("id",))
        with pytest.raises(IngestError, match="orders partition 0 offset 3: "):
            fed.send(*[*good[:3], bad, *good[3:]][fed.start :])
        assert ([row["id"] for row in fed.rows()], fed.offset) == ([0, 1, 2], 3)


def test_dead_letters_are_kept_once_however_often_they_are_read(feed, db, name):  # noqa: F811
    messages = [
        one for number, bad in enumerate(BAD) for one in (dumps({"id": number, "a": 1}), bad)
    ]
    for _ in range(2):
        fed = feed(key=("id",), dead_letters=f"{name}_dead").send(*messages)
        assert ([row["id"] for row in fed.rows()], fed.offset) == ([0, 1, 2, 3], 8)
        db.drop_table(name)
    dead = db.table(f"{name}_dead").scan().to_arrow().sort_by("offset")
    assert (dead["offset"].to_pylist(), dead["value"].to_pylist()) == ([1, 3, 5, 7], BAD)
    assert '"ID"' in dead["error"][3].as_py()


def test_enforce_refuses_a_new_column(feed):
    fed = feed(schema_strategy="enforce").send(b'{"id":1}')
    with pytest.raises(IngestError, match=r'offset 2: .*no column "a"'):
        fed.send(b'{"id":2,"a":null}', b'{"id":3,"a":1}')


def test_a_stale_consumer_writes_neither_rows_nor_dead_letters(feed, db, name):  # noqa: F811
    options = {"format": "debezium", "dead_letters": f"{name}_dead"}
    row = {"id": 1, "a": "x"}
    current = feed(**options).send(event("c", row))
    stale = feed(**options)
    update = event("u", row | {"a": UNCHANGED})
    current.send(update, event("d", row))
    for message in (update, event("u", row)):
        with pytest.raises(OffsetsMovedError):
            stale.send(message)
    assert (current.rows(), current.offset) == ([], 3)
    assert db.table(f"{name}_dead").scan().to_arrow().num_rows == 0


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        (None, {"create": False}, "--create"),
        ({"key": "id"}, {"key": ("city",)}, "--key differs"),
        ({}, {"operation": "upsert"}, "need a key"),
        ({"key": "id", "partition_by": "city"}, {"format": "debezium"}, "global_keys"),
    ],
)
def test_a_table_that_does_not_suit_is_refused_at_once(feed, db, name, settings, options, words):  # noqa: F811
    if settings is not None:
        db.create_table(name, pa.schema({"id": "int64", "city": "string"}), **settings)
    with pytest.raises(IngestError, match=words):
        feed(**options)


def test_where_reading_starts():
    writers = {TOPIC.writer(0): 5, "kafka:other:id2:1": 9}
    ranges = {0: OffsetRange(5, 5), 1: OffsetRange(3, 8)}
    assert find_start_offsets(TOPIC, ranges, writers, skip_lost=False) == ({0: 5, 1: 3}, [])
    with pytest.raises(IngestError, match="lost offsets 5 to 6"):
        find_start_offsets(TOPIC, {0: OffsetRange(7, 9)}, writers, skip_lost=False)
    with pytest.raises(IngestError, match="ends at 4"):
        find_start_offsets(TOPIC, {0: OffsetRange(0, 4)}, writers, skip_lost=True)
    with pytest.raises(IngestError, match="another topic"):
        find_start_offsets(StreamId("kafka", "orders", "id3"), ranges, writers, skip_lost=False)
