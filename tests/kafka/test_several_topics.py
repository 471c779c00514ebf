"""Patterns and lists of topics, and Avro, on a real broker."""

import random
import signal

import pytest

from tests.kafka.ingests import ids, numbered, offsets
from tests.support.events import HISTORY_FIELDS, dumps, event, field, random_history
from tests.support.registry import record, running_registry

pytestmark = pytest.mark.kafka


@pytest.fixture
def registry():
    with running_registry() as running:
        yield running


def rows(db, table):
    return db.table(table).scan().to_arrow().sort_by("id").to_pylist()


def test_a_database_in_avro_is_followed_through_a_kill_and_new_columns_and_tables(
    broker, ingests, db, name, registry
):
    histories, expected = {}, {}
    for seed, table in enumerate((f"{name}.orders", f"{name}.users")):
        messages, final = random_history(random.Random(seed), 200, 30, HISTORY_FIELDS)
        histories[table] = list(map(registry.convert, messages))
        expected[table] = [final[key] for key in sorted(final)]
        broker.send(broker.create_topic(2, f"shop.{table}"), histories[table][:100])
    line = [f"shop.{name}.*", None, "--format=debezium", f"--schema-registry={registry.url}"]
    ingest = ingests.start(*line)
    ingest.wait_until(lambda: offsets(db, f"{name}.orders"))
    ingest.process.kill()
    ingest.ends_with(-signal.SIGKILL)
    for table, messages in histories.items():
        broker.send(f"shop.{table}", messages[100:])
    ingest = ingests.start(*line)
    ingest.wait_until(lambda: all(offsets(db, one) == len(histories[one]) for one in histories))
    assert {table: rows(db, table) for table in histories} == expected

    registry.failures = [503, 503]
    wider = [field("id", "int32"), field("city", "string"), field("paid", "boolean")]
    added = registry.convert(event("c", {"id": 99, "city": "x", "paid": True}, wider))
    broker.send(f"shop.{name}.orders", [added])
    broker.admin.delete_topics([f"shop.{name}.users"])[f"shop.{name}.users"].result()
    broker.send(broker.create_topic(1, f"shop.{name}.items"), [added])
    ingest.wait_until(lambda: ids(db, f"{name}.items") and 99 in ids(db, f"{name}.orders"))
    ingest.process.terminate()
    assert "HTTP 503" in ingest.ends_with(0)
    assert rows(db, f"{name}.items") == [{"id": 99, "city": "x", "paid": True}]
    *old, new = rows(db, f"{name}.orders")
    assert old == [row | {"paid": None} for row in expected[f"{name}.orders"]]
    assert new == {"id": 99, "city": "x", "version": None, "note": None, "paid": True}


def test_topics_may_share_a_table_and_its_dead_letters(broker, ingests, db, name, registry):
    one, other = broker.create_topic(2), broker.create_topic()
    sent = [registry.encode(record(id="long"), {"id": number}) for number in range(10)]
    broker.send(one, [*sent, sent[0][:-1]])
    broker.send(other, [*numbered(range(10, 15)), b"\0\0\0\0\7\2"])
    options = ["--format=avro", f"--schema-registry={registry.url}", f"--dead-letters={name}_dead"]
    assert "17 messages" in ingests.run(f"{one},{other}", name, *options)
    assert ": 0 messages" in ingests.run(f"{one},{other}", name, *options)
    assert ids(db, name) == list(range(15))
    dead = db.table(f"{name}_dead").scan().to_arrow()
    assert sorted(dead["topic"].to_pylist()) == sorted([one, other])


def test_a_truncate_is_refused_where_topics_share_a_table(broker, ingests, db, name):
    first, _ = broker.create_topic(name=f"{name}.a"), broker.create_topic(name=f"{name}.b")
    broker.send(first, [event("c", {"id": 1}), dumps({"op": "t"})])
    assert "it is a truncate" in ingests.run(f"{name}.*", name, "--format=debezium", status=1)
    assert ids(db, name) == [1]


def test_a_group_waits_for_topics_and_takes_up_new_ones(broker, ingests, db, name):
    assert "no topic at" in ingests.run(f"{name}.*", None, status=1)
    ingest = ingests.start(f"{name}.*", f"{name}_{{table}}", "--group", name).wait_for("waiting")
    for table in "ab":
        broker.send(broker.create_topic(2, f"{name}.{table}"), numbered(range(9)))
        ingest.wait_until(lambda table=table: offsets(db, f"{name}_{table}") == 9)
    ingest.process.terminate()
    ingest.ends_with(0)
    assert ids(db, f"{name}_a") == ids(db, f"{name}_b") == list(range(9))
