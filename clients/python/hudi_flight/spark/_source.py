"""The data source."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import pyspark
from pyspark.sql.datasource import DataSource, DataSourceStreamReader, DataSourceStreamWriter
from pyspark.sql.types import StructType

from hudi_flight._address import Address
from hudi_flight.errors import InvalidRequestError, UnsupportedError
from hudi_flight.protocol.requests import PutRequest, ReadRequest, TableSettings
from hudi_flight.spark._batch import BatchReader, BatchWriter, StagedWrite
from hudi_flight.spark._servers import ServerPool, WriteTarget
from hudi_flight.spark._types import to_spark

_FIRST_WITH_STREAMING = (4, 3)
"""Older releases hand a streaming sink its rows one by one, and lack the source's interfaces."""


class HudiFlightDataSource(DataSource):
    """The format `hudi_flight`. Register it with `spark.dataSource.register`."""

    @classmethod
    def name(cls) -> str:
        return "hudi_flight"

    def schema(self) -> StructType:
        servers, request = for_reading(self.options)
        # A stream that restarts is long past its `start`, whose history may be cleaned by now.
        return to_spark(servers.plan(replace(request, start=None)).schema)

    def reader(self, schema: StructType) -> BatchReader:
        return BatchReader(*for_reading(self.options), schema)

    def writer(self, schema: StructType, overwrite: bool) -> BatchWriter:
        servers, target = for_writing(self.options, overwrite=overwrite)
        return BatchWriter(StagedWrite.begin(servers, target, schema))

    def streamReader(self, schema: StructType) -> DataSourceStreamReader:
        _check_streaming()
        from hudi_flight.spark._streaming import StreamReader

        return StreamReader(*for_stream_reading(self.options), schema)

    def streamWriter(self, schema: StructType, overwrite: bool) -> DataSourceStreamWriter:
        _check_streaming()
        from hudi_flight.spark._streaming import StreamWriter

        servers, target = for_stream_writing(self.options, overwrite=overwrite)
        return StreamWriter(StagedWrite.begin(servers, target, schema))


def _check_streaming() -> None:
    if tuple(map(int, pyspark.__version__.split(".")[:2])) < _FIRST_WITH_STREAMING:
        raise UnsupportedError(f"streaming needs PySpark 4.3 or newer, not {pyspark.__version__}")


_Parsers = Mapping[str, Callable[[str], object]]


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")] if text.strip() else []


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


def _count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


_EXPECTED: dict[object, str] = {
    _flag: "true or false",
    _count: "a whole number from 0 up",
    _seconds: "a positive number of seconds",
    json.loads: "a JSON object",
}
_CREDENTIALS: _Parsers = {"token": str, "tls_ca": str, "tls_cert": str, "tls_key": str}
_PATIENCE: _Parsers = {"timeout": _seconds, "retries": _count}
_COMMON: _Parsers = {"url": _names, "table": str, "path": str, **_CREDENTIALS, **_PATIENCE}
_STREAM_READ: _Parsers = {
    "query": str,
    "start": str,
    "columns": _names,
    "filter": str,
    "meta_fields": _flag,
    "batch_size": _count,
    "compression": str,
}
_READ: _Parsers = {**_STREAM_READ, "as_of": str, "end": str, "limit": _count}
_SETTINGS: _Parsers = {
    "key": _names,
    "partition_by": _names,
    "ordering": _names,
    "type": str,
    "global_keys": _flag,
    "table_version": _count,
    "properties": json.loads,
}
_PUT: _Parsers = {
    "operation": str,
    "partial": _flag,
    "schema_strategy": str,
    "drop_unknown_columns": _flag,
}
_STREAM_COMMIT: _Parsers = {"message": str, "writer_id": str}
_COMMIT: _Parsers = {**_STREAM_COMMIT, "sequence": _count}
_SPARKS_OWN: _Parsers = {"checkpointlocation": str, "queryname": str}


def for_reading(options: Mapping[str, str]) -> tuple[ServerPool, ReadRequest]:
    given = _parse(options, _READ, "a read")
    if "start" in given or "end" in given:  # as in a stream, whose schema is asked for the same way
        given.setdefault("query", "incremental")
    return _servers(given), ReadRequest.decode(_json(_pick(given, _READ), table=_table(given)))


def for_stream_reading(options: Mapping[str, str]) -> tuple[ServerPool, ReadRequest]:
    _parse(options, _STREAM_READ, "a streaming read")
    servers, request = for_reading({"query": "incremental", **options})
    if request.query not in ("incremental", "changes"):
        raise InvalidRequestError('the "query" of a streaming read is "incremental" or "changes"')
    return servers, request


def for_writing(options: Mapping[str, str], *, overwrite: bool) -> tuple[ServerPool, WriteTarget]:
    given = _parse(options, {**_SETTINGS, **_PUT, **_COMMIT}, "a write")
    if ("writer_id" in given) != ("sequence" in given):
        raise InvalidRequestError('give both of the options "writer_id" and "sequence", or neither')
    return _servers(given), _target(given, overwrite, 'mode("overwrite")')


def for_stream_writing(
    options: Mapping[str, str], *, overwrite: bool
) -> tuple[ServerPool, WriteTarget]:
    known = {**_SETTINGS, **_PUT, **_STREAM_COMMIT, **_SPARKS_OWN}
    given = _parse(options, known, "a streaming write")
    return _servers(given), _target(given, overwrite, 'outputMode("complete")')


def _target(given: dict[str, Any], overwrite: bool, overwriting_mode: str) -> WriteTarget:
    table, put, settings = _table(given), _pick(given, _PUT), _pick(given, _SETTINGS)
    if overwrite:
        put.setdefault("operation", "overwrite_table")
    # Decoding checks the values now, and not after the job has run.
    TableSettings.decode(_json(settings))
    operation = PutRequest.decode(_json({"operation": "append", **put}, table=table)).operation
    if operation.startswith("overwrite") != overwrite:
        relation = "does not go with" if overwrite else "needs"
        raise InvalidRequestError(f'the operation "{operation}" {relation} {overwriting_mode}')
    return WriteTarget(table, settings, put, _pick(given, _COMMIT))


def _parse(options: Mapping[str, str], own: _Parsers, use: str) -> dict[str, Any]:
    """Only values of the wrong type are echoed, and no secret has a type."""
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


def _servers(given: Mapping[str, Any]) -> ServerPool:
    urls = given.get("url")
    if not urls or not all(url.startswith(("grpc://", "grpc+")) for url in urls):
        raise InvalidRequestError(
            'the option "url" must list servers, as in grpc://HOST:PORT,grpc://OTHER:PORT'
        )
    if "-----BEGIN" in given.get("tls_key", ""):  # Spark would not know to hide it in its logs
        raise InvalidRequestError('the option "tls_key" is the path of a file, not the key itself')
    addresses = tuple(Address(url, **_pick(given, _CREDENTIALS)) for url in urls)
    return ServerPool(addresses, **_pick(given, _PATIENCE))


def _table(given: Mapping[str, str]) -> str:
    if ("table" in given) == ("path" in given):
        raise InvalidRequestError(
            'name the table once: in load(), save() or start(), or as the option "table"'
        )
    return given["table" if "table" in given else "path"]


def _pick(given: Mapping[str, Any], names: _Parsers) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def _json(fields: Mapping[str, Any], **more: str) -> bytes:
    return json.dumps({**fields, **more}).encode()
