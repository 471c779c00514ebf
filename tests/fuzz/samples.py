"""Random inputs that are nearly right, and so get past the first checks of a parser."""

import dataclasses
import json
import zipfile
from functools import cache
from pathlib import Path

import pyarrow as pa

from hudi_flight.protocol import requests
from hudi_flight.protocol.codec import JsonMessage
from hudi_flight_engine.config.properties_file import parse_properties, render_properties
from hudi_flight_engine.expr.functions import _FUNCTIONS
from hudi_flight_engine.schema.column_types import parse_type
from tests.support.foreign import ARCHIVES, kryo_blocks

MESSAGES = {
    name: kind
    for name, kind in vars(requests).items()
    if isinstance(kind, type) and issubclass(kind, JsonMessage)
}
_COLUMNS = {
    "i": "int",
    "n": "bigint",
    "f": "float",
    "x": "double",
    "m": "decimal(9,2)",
    "w": "decimal(38,10)",
    "s": "string",
    "y": "binary",
    "b": "boolean",
    "d": "date",
    "t": "timestamp",
    "z": "timestamp_ntz",
    "r": "struct<a:int>",
    "l": "array<int>",
    "k": "map<string,int>",
}
SCHEMA = pa.schema({name: parse_type(text) for name, text in _COLUMNS.items()})

_TIMES = [
    *("20260315142530123", "20260315142530", "1773584730", "1773584730123456789", "0", "9" * 19),
    *("2026-03-15", "2026-03-15 14:25:30.123", "2026-03-15T14:25:30+05:30", "9" * 17),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59.999999999-23:59", "٢٠٢٦-٠٣-٢٣"),
]
_NUMBERS = [0, 1, -1, 2, 40, -40, 2**31, -(2**63), 2**63 - 1, 2**64, 10**40, 0.5, -1e-320, 1e308]
_TEXTS = ["", "a", "%_\\", "(", "é😀", "\0", "1", "nan", "true", "month", "12:00:00", "9" * 5000]
_SCALARS = [None, True, float("nan"), float("inf"), *_NUMBERS, *_TEXTS, *_TIMES]
_LITERALS = [
    *map(str, _NUMBERS),
    *(f"'{text}'" for text in _TEXTS + _TIMES),
    *("NULL", "TRUE", "x'ff'", "1e999", "0." + "1" * 50, "r.a", "now()", "current_date"),
    *("DATE '0001-01-01'", "TIMESTAMP '9999-12-31 23:59:59'"),
]
_FORMS = [
    *(f"(? {sign} ?)" for sign in ("=", "<", ">=", "<=>", "+", "-", "*", "/", "%", "DIV", "||")),
    *("(? AND ?)", "(? OR NOT ?)", "(? IS NULL)", "(? IS TRUE)", "-(?)", "(? BETWEEN ? AND ?)"),
    *("(? IN (?, ?))", "(? LIKE ?)", "(? ILIKE ? ESCAPE ?)", "CASE ? WHEN ? THEN ? ELSE ? END"),
    *("(? + INTERVAL 999999999999 MONTHS)", "(? - INTERVAL 3 HOURS)", "EXTRACT(year FROM ?)"),
    *(f"CAST(? AS {text})" for text in _COLUMNS.values()),
]


def time(random):
    return random.choice(_TIMES)


def type_name(random, depth=0):
    form = random.choice([*_COLUMNS.values(), "array<?>", "map<?,?>", "struct<`a b`:?,c ?>", "?[]"])
    return _fill_template(form, lambda: type_name(random, depth + 1) if depth < 4 else "void")


def expression(random, depth=2):
    if depth == 0 or random.random() < 0.15:
        return random.choice(random.choice([SCHEMA.names, _LITERALS]))
    holes = ", ".join("?" * random.choice([1, 1, 2, 2, 3]))
    form = random.choice([random.choice(_FORMS), f"{random.choice(list(_FUNCTIONS))}({holes})"])
    return _fill_template(form, lambda: expression(random, random.randrange(depth)))


def request(random):
    """The name of a message, a space, and its JSON."""
    name = random.choice(list(MESSAGES))
    known = [field.name for field in dataclasses.fields(MESSAGES[name])]
    fields = {key: _value(random) for key in random.sample(known, min(2, len(known)))}
    return f"{name} {json.dumps(fields | ({'table': 't'} if 'table' in known else {}))}"


def read(random, part):
    """`part` is that of a real ticket."""
    pinned = json.loads(part)
    pinned[random.randrange(len(pinned))] = str(random.choice(_SCALARS))
    operator = random.choice(["=", "<", "in", "not in", "like"])
    fields = {
        "query": random.choice(["read_optimized", "incremental", "changes"]),
        **{name: time(random) for name in ("as_of", "start", "end")},
        "columns": random.choices([*SCHEMA.names, "_change", "_hoodie_record_key", ""], k=2),
        "filter": [[random.choice(SCHEMA.names), operator, _value(random)]],
        "limit": random.choice(_NUMBERS),
        "part": json.dumps(pinned),
    }
    return json.dumps(
        {"table": "t"} | dict(random.sample(list(fields.items()), random.randint(1, 3)))
    )


def records(random):
    name = random.choice([*SCHEMA.names, "new"])
    rows = [{name: _value(random)} for _ in range(random.randint(1, 2))]
    return json.dumps({"table": "t", "records": rows})


def properties(random):
    entries = parse_properties(random.choice(_spark_files(".hoodie/hoodie.properties")))
    entries.pop("hoodie.table.checksum", None)
    settable = [*entries, "hoodie.keep.min.commits", "hoodie.parquet.max.file.size"]
    return render_properties(entries | {random.choice(settable): str(random.choice(_SCALARS))})


def log_file(random):
    return random.choice(_spark_files(".log."))


def kryo_deletes(random):
    """The array alone, so that damage is not caught by the length before it."""
    return random.choice(list(kryo_blocks(random.choice(["0.12.2", "0.14.0"])).values()))[8:]


def hfile(random):
    hbase = sorted((Path(__file__).parents[1] / "engine" / "format" / "hbase").glob("*.hfile"))
    return random.choice([random.choice(hbase).read_bytes(), random.choice(_spark_files(".hfile"))])


def _value(random, depth=2):
    shape = random.randrange(5) if depth else None
    if shape == 0:
        return [_value(random, depth - 1) for _ in range(random.randrange(3))]
    if shape == 1:
        return {random.choice(["a", "to", "name", ""]): _value(random, depth - 1)}
    return random.choice(_SCALARS)


def _fill_template(form, part):
    first, *rest = form.split("?")
    return first + "".join(part() + text for text in rest)


@cache
def _spark_files(part_of_name):
    found = []
    for path in sorted(ARCHIVES.glob("*.zip")):
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if part_of_name in name]
            # The logs of the metadata table hold HFiles, which have a target of their own.
            wanted = [name for name in names if "/metadata/" not in name or name.endswith(".hfile")]
            found += [archive.read(name) for name in wanted[:8] if not name.endswith(".crc")]
    return [data for data in found if 0 < len(data) < 1 << 15]
