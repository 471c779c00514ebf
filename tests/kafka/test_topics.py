import signal

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import NewPartitions

from hudi_flight_engine import Table
from tests.kafka.ingests import ids, numbered, offsets
from tests.processes.control import wait_until

pytestmark = pytest.mark.kafka


def test_a_bad_message_stops_it_or_becomes_a_dead_letter(broker, ingests, db, name):
    topic = broker.create_topic()
    bad = [b"not json", b'{"id":7,"ID":1}']
    broker.send(topic, [*numbered([0, 1]), bad[0], *numbered([2]), bad[1], *numbered([3])])
    assert f"{topic} partition 0 offset 2: " in ingests.run(topic, name, status=1)
    assert ids(db, name) == [0, 1]
    output = ingests.run(topic, name, "--dead-letters", f"{name}_dead")
    assert "4 messages" in output
    assert "lag 0, dead letters 2" in output
    assert ids(db, name) == [0, 1, 2, 3]
    assert db.table(f"{name}_dead").scan().to_arrow().sort_by("offset")["value"].to_pylist() == bad


def test_offsets_lost_to_retention_are_an_error(broker, ingests, db, name):
    topic = broker.create_topic()
    broker.send(topic, numbered(range(3)))
    ingests.run(topic, name)
    broker.send(topic, numbered(range(3, 8)))
    for deletion in broker.admin.delete_records([TopicPartition(topic, 0, 6)]).values():
        deletion.result()
    assert "partition 0 lost offsets 3 to 5" in ingests.run(topic, name, status=1)
    assert "lost offsets 3 to 5" in ingests.run(topic, name, "--skip-lost")
    assert ids(db, name) == [0, 1, 2, 6, 7]


def test_offsets_that_are_lost_while_it_runs_are_an_error(broker, ingests, db, name):
    topic = broker.create_topic()
    broker.send(topic, numbered([0]))
    ingest = ingests.start(topic, name)
    ingest.wait_until(lambda: ids(db, name))
    ingest.process.send_signal(signal.SIGSTOP)
    for number in range(1, 6):  # a fetch that was waiting may still get the first
        broker.send(topic, numbered([number]))
    for deletion in broker.admin.delete_records([TopicPartition(topic, 0, 5)]).values():
        deletion.result()
    ingest.process.send_signal(signal.SIGCONT)
    output = ingest.ends_with(1)
    assert f"lost offsets {len(ids(db, name))} to 4" in output


def test_a_topic_that_was_made_again_is_not_taken_for_the_old_one(broker, ingests, db, name):
    topic = broker.create_topic()
    broker.send(topic, numbered(range(2)))
    ingest = ingests.start(topic, name)
    ingest.wait_until(lambda: offsets(db, name) == 2)
    ingest.process.send_signal(signal.SIGSTOP)
    broker.admin.delete_topics([topic])[topic].result()
    broker.create_topic(name=topic)
    broker.send(topic, numbered(range(10, 14)))
    ingest.process.send_signal(signal.SIGCONT)
    assert "since deleted" in ingest.ends_with(1)
    assert ids(db, name) == [0, 1]
    ingests.run(topic, name, "--skip-lost")
    assert ids(db, name) == [0, 1, 10, 11, 12, 13]


def test_only_committed_transactions_are_read(broker, ingests, db, name):
    topic = broker.create_topic()
    producer = broker.producer(**{"transactional.id": name})
    producer.init_transactions(60)
    for number, end in enumerate([producer.commit_transaction, producer.abort_transaction] * 2):
        producer.begin_transaction()
        broker.send(topic, numbered([number]), producer)
        end()
    producer.begin_transaction()
    broker.send(topic, numbered([4]), producer)
    ingests.run(topic, name)
    assert (ids(db, name), offsets(db, name)) == ([0, 2], 8)
    producer.commit_transaction()
    ingests.run(topic, name)
    assert ids(db, name) == [0, 2, 4]


def test_the_gaps_of_a_compacted_topic_are_no_loss(broker, ingests, db, name):
    topic = broker.create_topic(cleanup_policy="compact", segment_ms=1, min_cleanable_dirty_ratio=0)
    broker.send(topic, numbered([1, 2]))
    ingests.run(topic, name, "--key", "id")
    broker.send(topic, [*numbered([3, 1, 3]), (b"2", None)])

    def is_compacted():
        broker.send(topic, numbered([4]))  # the newest segment is never compacted
        with Consumer(broker.settings | {"group.id": name}) as consumer:
            consumer.assign([TopicPartition(topic, 0, 2)])
            return consumer.poll(30).offset() > 2

    wait_until(is_compacted)
    ingests.run(topic, name)
    assert ids(db, name) == [1, 3, 4]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_commits_what_was_polled(broker, ingests, db, name, stop):
    topic = broker.create_topic()
    broker.send(topic, numbered(range(5)))
    options = ["--commit-interval", 3600, "--kafka-option", "debug=fetch"]
    # Each fetch that follows shows that it has been polling for a while.
    ingest = ingests.start(topic, name, *options).wait_for(f"{topic} [0] at offset 5", times=3)
    assert ids(db, name) == []
    ingest.process.send_signal(stop)
    ingest.ends_with(0)
    assert ids(db, name) == list(range(5))


def test_new_partitions_are_read_too(broker, ingests, db, name):
    topic = broker.create_topic()
    ingest = ingests.start(topic, name).wait_for("reading")
    broker.admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
    wait_until(lambda: len(broker.admin.list_topics(topic, 30).topics[topic].partitions) == 3)
    broker.send(topic, numbered(range(30)))
    ingest.wait_until(lambda: offsets(db, name) == 30)
    assert ids(db, name) == list(range(30))
    assert len(db.table(name).describe().writers) == 3


def test_it_can_write_to_a_folder_with_no_server(broker, ingests, tmp_path):
    topic = broker.create_topic(2)
    broker.send(topic, numbered(range(9)))
    ingests.run(topic, "rows", "--warehouse", tmp_path / "warehouse")
    rows = Table.open(tmp_path / "warehouse" / "rows").scan().to_arrow()
    assert sorted(rows["id"].to_pylist()) == list(range(9))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["sasl.password=hunter2"], "Unknown topic"),
        (["sasl.password=hunter2", "security.protocol=hunter2"], "security.protocol"),
        (["auto.offset.reset=latest"], "cannot be set"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(ingests, name, options, words):
    flags = [f"--kafka-option={option}" for option in options]
    output = ingests.run("missing", name, *flags, status=1)
    assert words in output
    assert "hunter2" not in output
