"""The six engines that read Iceberg, each in a long-lived process, and the checks of their answers.

    engines.check_rows(source, rows)
    engines.check_rows(source, rows, where=("fare", ">", 5.0))
    engines.expecting(daft=NO_FIELD_IDS).check_count(source, rows)

Every engine must give the right answer, unless the test names its error. `worker.py` describes a
`source` and a `where`.
"""

import math
import os
import pickle
import re
import select
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa

from tests.iceberg.worker import ENGINES, OPERATORS, REGION
from tests.spark.process import worker_environment

ROOT = Path(__file__).parents[2]
NAMES = list(ENGINES)
CALL_TIMEOUT_SECONDS = 300

NAN_IS_GREATEST = {"duckdb", "polars", "daft", "spark"}
"""In the other engines, as in IEEE 754, NaN is neither greater nor less than a number."""

NO_FIELD_IDS = "carries no parquet field IDs"
"""Daft knows no name mapping, so it refuses such a base file unless that is copied."""


class EngineError(Exception):
    """An engine refused or failed."""


class Engine:
    def __init__(self, name, root, s3):
        self.name = name
        (folder := root / name).mkdir()
        python = ROOT / (".venv-spark" if name == "spark" else ".venv-iceberg") / "bin/python"
        assert python.exists(), f"{name} is not installed; run make test-iceberg"
        self._log = folder / "log"
        read_end, write_end = os.pipe()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-P", Path(__file__).with_name("worker.py"), name, str(write_end)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=root if name == "clickhouse" else folder,  # it reads no file elsewhere
                env=_environment(python, folder, s3),
                pass_fds=[write_end],
                start_new_session=True,
            )
        os.close(write_end)
        self._replies = os.fdopen(read_end, "rb")
        self._send(s3)

    def call(self, call, *arguments, **options):
        assert not self._replies.closed, f"{self.name} has stopped"
        try:
            self._send((call, arguments, options))
            ready, _, _ = select.select([self._replies], [], [], CALL_TIMEOUT_SECONDS)
            assert ready and self._replies.peek(1), (  # noqa: PT018
                f"{self.name} {'exited' if ready else 'hung'}:\n"
                f"{self._log.read_text(errors='replace')[-4000:]}"
            )
            answer, error = pickle.load(self._replies)
        except BaseException:
            self.stop()  # a late reply would be taken for the answer to the next call
            raise
        if error:
            lines = [line for line in error.splitlines() if not line.startswith("\t")]  # Java's
            raise EngineError("\n".join(dict.fromkeys(lines))[:3000])
        return pa.ipc.open_stream(answer).read_all() if isinstance(answer, bytes) else answer

    def _send(self, request):
        with suppress(BrokenPipeError):
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()

    def stop(self):
        if self._replies.closed:
            return
        # The worker leads its own process group, which holds Spark's JVM too.
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._replies.close()


def _environment(python, folder, s3):
    """Whatever an engine falls back on leads to MinIO, and never to a cloud's metadata service."""
    inherited = worker_environment(python, folder)
    jars = ":".join(map(str, (ROOT / ".venv-spark/jars").glob("iceberg-*.jar")))
    return {name: text for name, text in inherited.items() if "proxy" not in name.lower()} | {
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "ICEBERG_JARS": jars,
        "AWS_ENDPOINT_URL": s3["endpoint"],
        "https_proxy": s3["endpoint"],  # so a request that is meant for a cloud ends on loopback
        "AWS_ACCESS_KEY_ID": s3["key"],  # without a key, Polars ignores AWS_EC2_METADATA_DISABLED
        "AWS_SECRET_ACCESS_KEY": s3["secret"],
        "AWS_METADATA_ENDPOINT": s3["endpoint"],
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": s3["endpoint"],
        "AWS_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "DO_NOT_TRACK": "1",
        "SCARF_NO_ANALYTICS": "true",
        "DAFT_ANALYTICS_ENABLED": "0",
        "DAFT_PROGRESS_BAR": "0",
    }


@contextmanager
def running_engines(root, s3):
    """Each gets a folder in `root`, under which all local tables must lie too."""
    with ExitStack() as stack:
        engines = []
        for name in NAMES:
            engines.append(Engine(name, root, s3))
            stack.callback(engines[-1].stop)
        yield Engines(engines)


class Engines:
    """Asks all its engines at once, and reports every one that is wrong."""

    def __init__(self, engines, errors=None):
        self._errors = errors or {}
        self._engines = {engine.name: engine for engine in engines}

    def __getitem__(self, name):
        return self._engines[name]

    def __iter__(self):
        return iter(self._engines.values())

    def only(self, *names):
        return Engines(self[name] for name in names)

    def without(self, *names):
        return Engines(engine for engine in self if engine.name not in names)

    def expecting(self, **errors):
        """The named engines must fail instead, each with an error that matches its pattern."""
        return Engines(self, errors)

    def ask(self, call, *arguments, **options):
        """Each engine's answer or `EngineError`, by its name."""

        def answer(engine):
            try:
                return engine.call(call, *arguments, **options)
            except EngineError as error:
                return error

        with ThreadPoolExecutor(len(self._engines)) as pool:
            return dict(zip(self._engines, pool.map(answer, self), strict=True))

    def check(self, find_fault, call, *arguments, **options):
        """`find_fault` gets an engine's name and answer, and says what is wrong, if anything."""
        faults = []
        for name, answer in self.ask(call, *arguments, **options).items():
            failed = isinstance(answer, EngineError)
            if pattern := self._errors.get(name):
                is_right = failed and re.search(pattern, str(answer))
                fault = not is_right and f"expected an error with {pattern!r}, and got {answer}"
            else:
                fault = answer if failed else find_fault(name, answer)
            if fault:
                faults.append(f"{name}: {fault}")
        assert not faults, "\n".join([f"{call} of {arguments} with {options}", *faults])

    def check_rows(self, source, expected, **query):
        """`expected` is the whole table, also if the query has a `where`."""

        def find_fault(name, found):
            return describe_difference(name, found, matching(name, expected, query.get("where")))

        self.check(find_fault, "rows", source, **query)

    def check_count(self, source, expected, **query):
        def find_fault(name, found):
            count = len(matching(name, expected, query.get("where")))
            return found != count and f"counted {found} rows for {count}"

        self.check(find_fault, "count", source, **query)

    def check_extremes(self, source, expected, columns):
        """The least and greatest value of each column. None may hold NaN."""
        ends = {}
        for name in columns:
            values = expected[name].drop_null().to_pylist()
            ends[f"min_{name}"] = pa.array([min(values)], expected[name].type)
            ends[f"max_{name}"] = pa.array([max(values)], expected[name].type)

        def find_fault(name, found):
            return describe_difference(name, found, pa.table(ends))

        self.check(find_fault, "extremes", source, columns)

    def check_refused(self, pattern, call, *arguments, **options):
        self.expecting(**dict.fromkeys(self._engines, pattern)).check(
            None, call, *arguments, **options
        )


def matching(engine, rows, where):
    if not where:
        return rows
    column, test, *operand = where

    def matches(value):
        for name in column.split("."):
            value = value and value[name]
        if value is None or "null" in test:
            return test == ("is null" if value is None else "is not null")
        if test == "is nan":
            return math.isnan(value)
        if value != value and engine in NAN_IS_GREATEST:
            return test in (">", ">=", "!=")
        return OPERATORS[test](value, *operand)

    return rows.filter(pa.array(map(matches, rows.to_pylist()), pa.bool_()))


def own_columns(rows):
    return rows.select([name for name in rows.column_names if not name.startswith("_hoodie_")])


def describe_difference(engine, found, expected):
    """The order of rows and of a map's entries means nothing. Duplicates count."""
    found, expected = own_columns(found), own_columns(expected)
    if found.column_names != expected.column_names:
        return f"the columns are {found.column_names}, and not {expected.column_names}"
    row_type = pa.struct(expected.schema)
    have = Counter(comparable(row, row_type) for row in found.to_pylist())
    known = (with_known_faults(engine, row, row_type) for row in expected.to_pylist())
    need = Counter(comparable(row, row_type) for row in known)
    if have == need:
        return None
    extra, missing = (sorted(one.elements(), key=repr)[:4] for one in (have - need, need - have))
    return f"{len(found)} rows for {len(expected)}\n  extra: {extra}\n  missing: {missing}"


def comparable(value, type):
    """One hashable form for the ways in which the engines hand over a value of this type."""
    if value is None:
        return None
    if pa.types.is_struct(type):
        return tuple((name, comparable(value[name], type[name].type)) for name in value)
    if pa.types.is_map(type):
        pairs = (one.values() if isinstance(one, dict) else one for one in value)
        key_type, item_type = type.key_type, type.item_type
        return frozenset((comparable(k, key_type), comparable(v, item_type)) for k, v in pairs)
    if pa.types.is_list(type):
        return tuple(comparable(one, type.value_type) for one in value)
    if pa.types.is_string(type) and isinstance(value, bytes):
        return value.decode()
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC).replace(tzinfo=None)
    return (float, repr(value)) if isinstance(value, float) else value


def with_known_faults(engine, value, type):
    """The value as this engine reads it from any Iceberg table. The manual lists these faults."""
    if value is None:
        if engine == "pyiceberg" and _holds_structs(type):
            return []
        if engine != "clickhouse" or not pa.types.is_nested(type):
            return None
        value = dict.fromkeys(type.names) if pa.types.is_struct(type) else []
    if pa.types.is_struct(type):
        return {one.name: with_known_faults(engine, value[one.name], one.type) for one in type}
    if pa.types.is_map(type):
        return [(key, with_known_faults(engine, item, type.item_type)) for key, item in value]
    if pa.types.is_list(type):
        return [with_known_faults(engine, one, type.value_type) for one in value]
    return value


def _holds_structs(type):
    if pa.types.is_map(type):
        return pa.types.is_struct(type.item_type)
    return pa.types.is_list(type) and pa.types.is_struct(type.value_type)
