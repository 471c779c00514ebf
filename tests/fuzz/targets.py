"""The parsers that we wrote. Whatever the bytes, each gives a result or a coded error."""

import re
import struct
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from hudi_flight.errors import HudiFlightError
from hudi_flight.protocol.requests import ReadRequest, RecordsRequest
from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.config.properties_file import parse_properties, render_properties
from hudi_flight_engine.config.table_config import TableConfig, check_service_properties
from hudi_flight_engine.errors import HudiError, as_corrupt
from hudi_flight_engine.expr.clauses import parse_assignments, parse_filter
from hudi_flight_engine.format.delete_blocks import decode_deletes
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.format.hfile import read_hfile
from hudi_flight_engine.format.log_blocks import BlockType
from hudi_flight_engine.read.decoder import FileDecoder
from hudi_flight_engine.read.table_cache import TableCache
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.schema.column_types import parse_type, type_name
from hudi_flight_engine.schema.json_records import records_to_table
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_engine.timeline.file_system_view import DataFile
from hudi_flight_engine.timeline.times import parse_time
from hudi_flight_server.core.read import scan_table
from hudi_flight_server.flight.wire import decode_ticket
from tests.fuzz import samples
from tests.support.mutation import mutate

_PLAIN = [1, 1, 1.5, 1.5, Decimal("1.5"), Decimal("1.5"), "a", b"a", True, date(2026, 3, 15)]
_PLAIN += [datetime(2026, 3, 15, tzinfo=UTC), datetime(2026, 3, 15), {"a": 1}, [1], []]
_EXTREME = [-(2**31), 2**63 - 1, float("nan"), float("-inf"), Decimal("-9999999.99")]
_EXTREME += [Decimal("9" * 28), "é😀", b"\xff", False, date.min, datetime.max, datetime.min]
ROWS = pa.Table.from_pylist(
    [dict(zip(samples.SCHEMA.names, row, strict=False)) for row in (_PLAIN, _EXTREME, [0])],
    samples.SCHEMA,
)


class FuzzTarget(NamedTuple):
    parse: Callable
    sample: Callable

    def check(self, data):
        """Whether the input was accepted."""
        with suppress(HudiError, HudiFlightError):
            self.parse(data)
            return True
        return False

    def input(self, random):
        """Half of the inputs have damaged bytes too."""
        sample = self.sample(random)
        data = sample.encode() if isinstance(sample, str) else sample
        return mutate(data, random) if random.random() < 0.5 else data


def _request(data):
    name, _, body = data.partition(b" ")
    samples.MESSAGES.get(_text(name), ReadRequest).decode(body)


def _read(data):
    scan_table(_table(), decode_ticket(data)).to_arrow().validate(full=True)


def _records(data):
    records_to_table(RecordsRequest.decode(data).records, samples.SCHEMA).validate(full=True)


def _type(data):
    parsed = parse_type(_text(data))
    assert parse_type(type_name(parsed)) == parsed


def _time(data):
    assert re.fullmatch("[0-9]{17}", parse_time(_text(data), UTC, datetime.now(UTC)))
    assert re.fullmatch("[0-9]{17}", parse_time(_text(data), None, datetime.now(UTC)))


def _expression(data):
    sql = _text(data)
    with suppress(HudiError):
        predicate = parse_filter(sql, ROWS.schema)
        matches = predicate.evaluate(ROWS)
        assert (len(matches), matches.null_count) == (len(ROWS), 0)
        assert predicate.may_match({}) or not any(matches.to_pylist())
    parse_assignments({"s": sql}, ROWS.schema).apply(ROWS).validate(full=True)


def _properties(data):
    entries = parse_properties(data)
    assert parse_properties(render_properties(entries)) == entries
    config = TableConfig(entries)
    config.check_readable()
    assert config.merge_rules
    config.check_writable()
    check_service_properties(config)


def _log_file(data):
    log = DataFile("", LogName("f", "1"), len(data))
    Path(_folder().name, log.path).write_bytes(data)
    sources = FileDecoder(LocalStorage(_folder().name), TableCache(MemoryBudget(64 << 20), None))
    for block in sources.contents(log).blocks:
        if block.holds_deletes:
            deletes = sources.block_deletes(block)
            for types in ([pa.int64()], [pa.string()], [pa.date32()], [pa.float64(), pa.int32()]):
                deletes.ordering(types)
        elif block.frame.type in (BlockType.AVRO, BlockType.PARQUET):
            sources.block_schema(block)


def _kryo_deletes(data):
    version = 1 if b"HoodieKey" in data[:64] else 2
    with as_corrupt("the block is damaged", ValueError):
        deletes = decode_deletes(struct.pack(">ii", version, len(data)) + data, "a.log")
    deletes.keys.validate(full=True)
    assert len(deletes.keys) < len(data)
    for kind in (pa.int64(), pa.string(), pa.float64()):
        assert len(deletes.ordering([kind])[1]) == len(deletes.keys)


def _hfile(data):
    read_hfile(data, "a.hfile")


def _text(data):
    return data.decode(errors="replace")


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="fuzz-")


@cache
def _table():
    runtime = Runtime(clock=lambda: datetime(2026, 3, 1, tzinfo=UTC), sleep=lambda _: None)
    table = Table.create(Path(_folder().name, "t"), ROWS.schema, key="i", runtime=runtime)
    table.append(ROWS)
    table.upsert(ROWS[:1])
    return table


@cache
def _part():
    return _table().scan().split()[0]


TARGETS = {
    "requests": FuzzTarget(_request, samples.request),
    "reads": FuzzTarget(_read, lambda random: samples.read(random, _part())),
    "records": FuzzTarget(_records, samples.records),
    "types": FuzzTarget(_type, samples.type_name),
    "times": FuzzTarget(_time, samples.time),
    "expressions": FuzzTarget(_expression, samples.expression),
    "properties": FuzzTarget(_properties, samples.properties),
    "logs": FuzzTarget(_log_file, samples.log_file),
    "kryo": FuzzTarget(_kryo_deletes, samples.kryo_deletes),
    "hfiles": FuzzTarget(_hfile, samples.hfile),
}
