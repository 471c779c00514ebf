"""The entry point for Spark, which parses the options and picks a reader or a writer.

Spark's options are all text. One that would have no effect is refused.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import pyspark
from pyspark.sql.datasource import DataSource, DataSourceStreamReader, DataSourceStreamWriter
from pyspark.sql.types import StructType

from hudi_flight._transport import ServerAddress
from hudi_flight.errors import InvalidRequestError, UnsupportedError
from hudi_flight.protocol.requests import PutRequest, ReadRequest, TableSettings
from hudi_flight.spark._batch import (
    SparkBatchReader,
    SparkBatchWriter,
    SparkTransaction,
    SparkWriteOptions,
)
from hudi_flight.spark._servers import ServerPool
from hudi_flight.spark._types import to_spark_schema

_FIRST_WITH_STREAMING = (4, 3)
"""Older releases hand a streaming sink its rows one by one, and lack the source's interfaces."""


class HudiFlightDataSource(DataSource):
    """The Spark format `hudi_flight`. Register it with `spark.dataSource.register`.

    The option `url` lists the servers, with commas. Name the table in `load`, `save` or `start`. A
    read also takes options like the arguments of `Table.scan`, and a write like those of
    `Connection.create_table` and `Table.upsert`. Spark calls the methods of this class itself.
    """

    @classmethod
    def name(cls) -> str:
        """Return the name to give to `format`."""
        return "hudi_flight"

    def schema(self) -> StructType:
        """Return the schema of the rows that a read would give."""
        servers, request = _parse_read_options(_without_reload(self.options))
        # A stream that restarts is long past its `start`, whose history may be cleaned by now.
        return to_spark_schema(servers.plan(replace(request, start=None)).schema)

    def reader(self, schema: StructType) -> SparkBatchReader:
        """Return the reader for `spark.read`."""
        return SparkBatchReader(*_parse_read_options(self.options), schema)

    def writer(self, schema: StructType, overwrite: bool) -> SparkBatchWriter:
        """Return the writer for `DataFrame.write`, with its transaction open."""
        servers, write_options = _parse_write_options(self.options, overwrite=overwrite)
        return SparkBatchWriter(SparkTransaction.begin(servers, write_options, schema))

    def streamReader(self, schema: StructType) -> DataSourceStreamReader:
        """Return the source for `spark.readStream`."""
        _require_streaming_support()
        from hudi_flight.spark._streaming import SparkStreamReader

        servers, request, reload = _parse_stream_read_options(self.options)
        return SparkStreamReader(servers, request, schema, reload=reload)

    def streamWriter(self, schema: StructType, overwrite: bool) -> DataSourceStreamWriter:
        """Return the sink for `DataFrame.writeStream`, with its transaction open."""
        _require_streaming_support()
        from hudi_flight.spark._streaming import SparkStreamWriter

        servers, write_options = _parse_stream_write_options(self.options, overwrite=overwrite)
        return SparkStreamWriter(SparkTransaction.begin(servers, write_options, schema))


def _require_streaming_support() -> None:
    if tuple(map(int, pyspark.__version__.split(".")[:2])) < _FIRST_WITH_STREAMING:
        raise UnsupportedError(
            f"streaming needs PySpark 4.3 or newer, not {pyspark.__version__}; upgrade it, or use "
            "batch reads and writes"
        )


# The options, each with the function that parses its text


_Parsers = Mapping[str, Callable[[str], object]]


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")] if text.strip() else []


def _parse_flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


def _parse_count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def _parse_seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


_EXPECTED: dict[object, str] = {
    _parse_flag: "true or false",
    _parse_count: "a whole number from 0 up",
    _parse_seconds: "a positive number of seconds",
    json.loads: "a JSON object",
}
_CREDENTIALS: _Parsers = {"token": str, "tls_ca": str, "tls_cert": str, "tls_key": str}
_RETRIES: _Parsers = {"timeout": _parse_seconds, "retries": _parse_count}
_COMMON: _Parsers = {"url": _parse_names, "table": str, "path": str, **_CREDENTIALS, **_RETRIES}
_STREAM_READ: _Parsers = {
    "query": str,
    "start": str,
    "columns": _parse_names,
    "filter": str,
    "meta_fields": _parse_flag,
    "batch_size": _parse_count,
    "compression": str,
}
_READ: _Parsers = {**_STREAM_READ, "as_of": str, "end": str, "limit": _parse_count}
_SETTINGS: _Parsers = {
    "key": _parse_names,
    "partition_by": _parse_names,
    "ordering": _parse_names,
    "type": str,
    "global_keys": _parse_flag,
    "table_version": _parse_count,
    "properties": json.loads,
}
_PUT: _Parsers = {
    "operation": str,
    "partial": _parse_flag,
    "schema_strategy": str,
    "drop_unknown_columns": _parse_flag,
}
_STREAM_COMMIT: _Parsers = {"message": str, "writer_id": str}
_COMMIT: _Parsers = {**_STREAM_COMMIT, "sequence": _parse_count}
_SET_BY_SPARK: _Parsers = {"checkpointlocation": str, "queryname": str}


def _parse_read_options(options: Mapping[str, str]) -> tuple[ServerPool, ReadRequest]:
    given = _parse_options(options, _READ, "a read")
    if "start" in given or "end" in given:  # as in a stream, whose schema is asked for the same way
        given.setdefault("query", "incremental")
    return _build_server_pool(given), ReadRequest.decode(
        _to_json(_pick(given, _READ), table=_get_table_name(given))
    )


def _parse_stream_read_options(options: Mapping[str, str]) -> tuple[ServerPool, ReadRequest, bool]:
    """Return the servers, the read, and whether it may reload."""
    given = _parse_options(options, {**_STREAM_READ, "reload": _parse_flag}, "a streaming read")
    servers, request = _parse_read_options({"query": "incremental", **_without_reload(options)})
    if request.query not in ("incremental", "changes"):
        raise InvalidRequestError('the "query" of a streaming read is "incremental" or "changes"')
    return servers, request, given.get("reload", False)


def _without_reload(options: Mapping[str, str]) -> dict[str, str]:
    """Leave out the one option of a streaming read that is no field of the read itself."""
    return {name: text for name, text in options.items() if name != "reload"}


def _parse_write_options(
    options: Mapping[str, str], *, overwrite: bool
) -> tuple[ServerPool, SparkWriteOptions]:
    given = _parse_options(options, {**_SETTINGS, **_PUT, **_COMMIT}, "a write")
    if ("writer_id" in given) != ("sequence" in given):
        raise InvalidRequestError('give both of the options "writer_id" and "sequence", or neither')
    return _build_server_pool(given), _build_write_options(given, overwrite, 'mode("overwrite")')


def _parse_stream_write_options(
    options: Mapping[str, str], *, overwrite: bool
) -> tuple[ServerPool, SparkWriteOptions]:
    known = {**_SETTINGS, **_PUT, **_STREAM_COMMIT, **_SET_BY_SPARK}
    given = _parse_options(options, known, "a streaming write")
    return _build_server_pool(given), _build_write_options(
        given, overwrite, 'outputMode("complete")'
    )


def _build_write_options(
    given: dict[str, Any], overwrite: bool, overwriting_mode: str
) -> SparkWriteOptions:
    table, put, settings = _get_table_name(given), _pick(given, _PUT), _pick(given, _SETTINGS)
    if overwrite:
        put.setdefault("operation", "overwrite_table")
    # Decoding checks the values now, and not after the job has run.
    TableSettings.decode(_to_json(settings))
    operation = PutRequest.decode(_to_json({"operation": "append", **put}, table=table)).operation
    if operation.startswith("overwrite") != overwrite:
        relation = "does not go with" if overwrite else "needs"
        raise InvalidRequestError(f'the operation "{operation}" {relation} {overwriting_mode}')
    return SparkWriteOptions(table, settings, put, _pick(given, _COMMIT))


def _parse_options(options: Mapping[str, str], own: _Parsers, use: str) -> dict[str, Any]:
    """Parse each option. An error echoes only a value that failed to parse, as no secret can."""
    known, given = {**_COMMON, **own}, {}
    for name, text in options.items():
        if name not in known:
            nearest = get_close_matches(name, list(known), n=1)
            advice = f'did you mean "{nearest[0]}"?' if nearest else f"it has {', '.join(known)}"
            raise InvalidRequestError(f'{use} has no option "{name}"; {advice}')
        try:
            given[name] = known[name](text)
        except ValueError:
            expected = _EXPECTED[known[name]]
            raise InvalidRequestError(f'the option "{name}" is {expected}, not "{text}"') from None
    return given


def _build_server_pool(given: Mapping[str, Any]) -> ServerPool:
    urls = given.get("url")
    if not urls or not all(url.startswith(("grpc://", "grpc+")) for url in urls):
        raise InvalidRequestError(
            'the option "url" must list servers, as in grpc://HOST:PORT,grpc://OTHER:PORT'
        )
    if "-----BEGIN" in given.get("tls_key", ""):  # Spark would not know to hide it in its logs
        raise InvalidRequestError('the option "tls_key" is the path of a file, not the key itself')
    addresses = tuple(ServerAddress(url, **_pick(given, _CREDENTIALS)) for url in urls)
    return ServerPool(addresses, **_pick(given, _RETRIES))


def _get_table_name(given: Mapping[str, str]) -> str:
    if ("table" in given) == ("path" in given):
        raise InvalidRequestError(
            'name the table once: in load(), save() or start(), or as the option "table"'
        )
    return given["table" if "table" in given else "path"]


def _pick(given: Mapping[str, Any], names: _Parsers) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def _to_json(fields: Mapping[str, Any], **more: str) -> bytes:
    return json.dumps({**fields, **more}).encode()
