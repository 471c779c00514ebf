import pyarrow as pa

from hudi_flight_tools.ingest.decoding.messages import MessageDecoder, TargetLayout, decode_prefix
from hudi_flight_tools.ingest.options import SinkOptions
from hudi_flight_tools.ingest.sink import MESSAGE_SCHEMA


def batch(messages, start=0):
    """Each message is a value, or a key and a value."""
    pairs = [one if isinstance(one, tuple) else (None, one) for one in messages]
    rows = [
        {"partition": 0, "offset": offset, "key": key, "value": value}
        for offset, (key, value) in enumerate(pairs, start)
    ]
    return pa.RecordBatch.from_pylist(rows, MESSAGE_SCHEMA)


def decode(messages, schema=(), key=(), registry=None, **options):
    """The rows of the good messages, and the error of each bad one."""
    decoder = MessageDecoder(SinkOptions(table="t", **options), registry)
    layout = TargetLayout(pa.schema(schema), key, (), upserts=bool(key))
    decoded = decode_prefix(decoder, batch(messages), layout, skip_bad=True)
    assert decoded.count == len(messages) == len(decoded.changes) + len(decoded.errors)
    rows = pa.table(dict(decoded.changes.columns))
    rows.validate(full=True)
    return rows, decoded.errors
