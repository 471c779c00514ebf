"""Ingest from a real broker, against a consumer that only polls the same topic.

python -m benchmarks.kafka [--messages N] [--runs N]    after `make test-kafka`
"""

import argparse
import gc
import json
import re
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import Consumer, TopicPartition

import hudi_flight
from benchmarks.timing import Timing, print_table
from benchmarks.trips import check_same, make_trips
from hudi_flight_engine.arrow.binary import join_binary
from hudi_flight_engine.format.avro_blocks import encode_values
from hudi_flight_tools.ingest.sources.kafka import raise_gc_threshold
from tests.support.broker import running_broker
from tests.support.events import dumps, field, wrapped
from tests.support.registry import record, running_registry, to_avro
from tests.support.server import COMMAND, serve_process

PARTITIONS = 4
_CONNECT_TYPES = {pa.string(): "string", pa.float64(): "double", pa.int32(): "int32"}
_AVRO_TYPES = {pa.string(): "string", pa.float64(): "double", pa.int32(): "int"}
_SOURCE = '{"connector":"postgresql","db":"shop","table":"trips","snapshot":"false","lsn":24023128}'


def concatenated(*parts):
    return pc.binary_join_element_wise(*parts, "")


def as_json(rows):
    parts = []
    for name in rows.column_names:
        quote = '"' if rows[name].type == pa.string() else ""
        parts += [f'{"," if parts else "{"}"{name}":{quote}', rows[name].cast(pa.string()), quote]
    return concatenated(*parts, "}")


def as_events(rows):
    tail = f',"source":{_SOURCE},"op":"c","ts_ms":1773584730123}}'
    return concatenated('{"before":null,"after":', as_json(rows), tail)


def as_wrapped_events(rows):
    columns = [field(one.name, _CONNECT_TYPES.get(one.type, "int64")) for one in rows.schema]
    images = [field(name, "struct", fields=columns) for name in ("before", "after")]
    before, after = dumps(wrapped("@", images)).decode().split('"@"')
    return concatenated(before, as_events(rows), after)


def describe_in_avro(rows):
    """Every field is optional, as most of a database's are."""
    return record(**{one.name: ["null", _AVRO_TYPES.get(one.type, "long")] for one in rows.schema})


def avro_fields(rows):
    return [part for column in rows.columns for part in (b"\x02", encode_values(column))]


def as_avro(registry, rows):
    return join_binary([registry.frame(describe_in_avro(rows), b""), *avro_fields(rows)])


def as_avro_events(registry, rows):
    source = json.loads(_SOURCE)
    kinds = {name: "long" if name == "lsn" else "string" for name in source}
    tail = record("Tail", source=record("Source", **kinds), op="string", ts_ms="long")
    schema = record("Envelope", before=["null", describe_in_avro(rows)], after=["null", "Row"])
    schema["fields"] += tail["fields"]
    ending = to_avro(tail, {"source": source, "op": "c", "ts_ms": 1773584730123})
    return join_binary([registry.frame(schema, b"\x00\x02"), *avro_fields(rows), ending])


def produce(broker, rows, encode, encode_key):
    topic = broker.create_topic(PARTITIONS)
    producer = broker.producer(
        **{"linger.ms": 100, "compression.type": "lz4", "queue.buffering.max.messages": 0}
    )
    for batch in rows.to_batches(100_000):
        keys, values = encode_key(batch.select(["id"])), encode(batch)
        for key, value in zip(keys.to_pylist(), values.to_pylist(), strict=True):
            producer.produce(topic, value, key)
        producer.flush()
    return topic


def poll_only(broker, topic, count):
    """With the ingest's own fetch settings, and looking at no message."""
    settings = broker.settings | {"group.id": "poll", "fetch.queue.backoff.ms": 10}
    with Consumer(settings | {"enable.auto.commit": False}) as consumer:
        started = time.perf_counter()
        consumer.assign([TopicPartition(topic, number, 0) for number in range(PARTITIONS)])
        while count:
            count -= len(consumer.consume(min(count, 5_000), 0.05))
        return time.perf_counter() - started


def polling_seconds(broker, topic, count, runs):
    """With Python's own settings, and with the garbage collector set as the ingest sets it."""
    poll_only(broker, topic, count)  # warms the broker
    stock = Timing([poll_only(broker, topic, count) for _ in range(runs)])
    thresholds = gc.get_threshold()
    raise_gc_threshold()
    tuned = Timing([poll_only(broker, topic, count) for _ in range(runs)])
    gc.set_threshold(*thresholds)
    return stock.median, tuned.median


def ingest(broker, topic, url, options, rows):
    """The seconds that the command reports, which leave out its start."""
    line = [COMMAND, "ingest", "kafka", topic, "trips", "--brokers", broker.address, "--url", url]
    line += ["--create", "--stop-at-end", *options]
    output = subprocess.run(line, check=True, capture_output=True, text=True).stderr
    with hudi_flight.connect(url) as db:
        check_same(db.table("trips").scan().to_arrow(), rows, "the topic")
        db.drop_table("trips", purge=True)
    return float(re.search(r"done in ([\d.]+) s", output)[1])


def measure(broker, registry, url, rows, runs):
    debezium, avro = ["--format", "debezium"], ["--schema-registry", registry.url]
    avro_row, avro_event = partial(as_avro, registry), partial(as_avro_events, registry)
    for encode, encode_key, cases in (
        (as_json, as_json, {"JSON, append": [], "JSON, upsert": ["--key", "id"]}),
        (as_events, as_json, {"Debezium": debezium}),
        (as_wrapped_events, as_json, {"Debezium with schemas": debezium}),
        (avro_row, avro_row, {"Avro, append": avro}),
        (avro_event, avro_row, {"Debezium in Avro": debezium + avro}),
    ):
        topic = produce(broker, rows, encode, encode_key)
        size = len(encode(rows.slice(0, 1))[0].as_py())
        polling = polling_seconds(broker, topic, len(rows), runs)
        for case, options in cases.items():
            taken = Timing([ingest(broker, topic, url, options, rows) for _ in range(runs)]).median
            against = [f"{len(rows) / each:,.0f} ({each / taken:.2f})" for each in polling]
            yield [case, size, f"{len(rows) / taken:,.0f}", *against]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=1)
    arguments = parser.parse_args()
    rows = make_trips(arguments.messages)
    rows = rows.set_column(7, "began", rows["began"].cast(pa.int64()))
    with (
        tempfile.TemporaryDirectory() as folder,
        running_broker(folder) as broker,
        running_registry() as registry,
        serve_process(Path(folder, "warehouse")) as (_, url),
    ):
        header = [
            "Messages",
            "Bytes each",
            "Ingested a second",
            "Polled (ratio)",
            "Polled, tuned (ratio)",
        ]
        print_table(header, list(measure(broker, registry, url, rows, arguments.runs)))


if __name__ == "__main__":
    main()
