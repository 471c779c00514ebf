"""A client of a schema registry with Confluent's REST interface. It only reads.

A message is bad only if the registry itself says so. If the registry is away, the ingest waits,
and if it refuses us, the ingest stops, so that good messages never become dead letters.
"""

import base64
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from hudi_flight_tools.ingest.decoding.avro_schema import AvroType, parse_avro_schema
from hudi_flight_tools.ingest.errors import BadMessageError, IngestError

_REQUEST_SECONDS = 5
_UNKNOWN_ID_SECONDS = 5
"""An unknown id is asked for again after so long. Bisecting meets it many times before that."""
_MAX_CACHED_SCHEMAS = 10_000
_SCHEMA_NOT_FOUND = 40403
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_log = logging.getLogger(__name__)


class SchemaRegistry:
    """Finds schemas by id, and keeps them, since they never change. Threads may share it.

    The URL may have a user and a password, which no message shows.
    """

    def __init__(self, url: str, retry_delays: Callable[[], Iterator[float]]) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            user, _, host = parts.netloc.rpartition("@")
            # A request must be ASCII.
            host, path = host.encode("idna").decode(), quote(parts.path, "/%:;=,+")
            self._credentials = user and base64.b64encode(unquote(user).encode()).decode()
        except ValueError:
            is_valid = False
        # A password with a bare `/`, `?` or `#` would pass for the host and the path.
        if not is_valid or "@" in parts.path or parts.query or parts.fragment:
            raise IngestError(
                "--schema-registry needs a URL like https://USER:PASSWORD@HOST:PORT, "
                "with any other signs in the password percent-encoded"
            )
        self._url = f"{parts.scheme}://{host}{path.rstrip('/')}"
        self._retry_delays = retry_delays
        self._schemas: dict[int, AvroType] = {}
        self._refusals: dict[int, tuple[str, float]] = {}
        """By id, why its messages are bad, and until when that holds."""
        self._lock = threading.Lock()

    def check_reachable(self) -> None:
        """Fail now for a wrong address or password, which a running ingest would wait out."""
        status, _ = self._request("/schemas/types")
        if status == HTTPStatus.UNAUTHORIZED:
            raise self._describe_failure("/schemas/types", status)

    def get_schema(self, schema_id: int) -> AvroType:
        """Return the schema with this id, or raise `BadMessageError` if there is no usable one."""
        with self._lock:
            if schema_id in self._schemas:
                return self._schemas[schema_id]
            reason, until = self._refusals.get(schema_id, ("", 0))
            if reason and time.monotonic() < until:
                raise BadMessageError(reason)
            if len(self._schemas) + len(self._refusals) >= _MAX_CACHED_SCHEMAS:
                self._schemas, self._refusals = {}, {}
            try:
                self._schemas[schema_id] = self._fetch_schema(schema_id)
            except BadMessageError as error:
                self._refusals[schema_id] = str(error), time.monotonic() + _UNKNOWN_ID_SECONDS
                raise
            return self._schemas[schema_id]

    def _fetch_schema(self, schema_id: int) -> AvroType:
        path = f"/schemas/ids/{schema_id}"
        status, entry = self._request(path)
        is_unknown = status == HTTPStatus.NOT_FOUND and entry.get("error_code") == _SCHEMA_NOT_FOUND
        if is_unknown or schema_id >= 2**31:
            raise BadMessageError(f"the registry has no schema with its id {schema_id}")
        if status != HTTPStatus.OK or "schema" not in entry:
            raise self._describe_failure(path, status)
        if (kind := entry.get("schemaType") or "AVRO") != "AVRO":
            raise BadMessageError(f"its schema {schema_id} is {kind}, and only AVRO is read")
        try:
            *references, schema = map(json.loads, self._list_with_references(entry, set()))
            return parse_avro_schema(schema, references)
        except (ValueError, LookupError, TypeError) as error:
            raise BadMessageError(f"its Avro schema {schema_id} cannot be used: {error}") from None

    def _list_with_references(self, entry: dict[str, Any], seen: set[str]) -> Iterator[str]:
        """Yield the text of a schema, after those of the schemas that it refers to."""
        for reference in entry.get("references") or ():
            subject, version = (quote(str(reference[one]), "") for one in ("subject", "version"))
            path = f"/subjects/{subject}/versions/{version}?deleted=true"
            if path not in seen:
                seen.add(path)
                status, referred = self._request(path)
                if status != HTTPStatus.OK or "schema" not in referred:
                    raise self._describe_failure(path, status)
                yield from self._list_with_references(referred, seen)
        yield entry["schema"]

    def _request(self, path: str) -> tuple[int, dict[str, Any]]:
        """Return the status and the JSON object of an answer. Wait while there is none."""
        delays = self._retry_delays()
        while True:
            try:
                status, body = self._send(path)
                if status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _BUSY:
                    return status, _parse_object(body)
                problem = str(self._describe_failure(path, status))
            except (OSError, HTTPException) as error:
                problem = f"schema registry at {self._url}: {getattr(error, 'reason', error)}"
            if (delay := next(delays, None)) is None:
                raise IngestError(problem)
            _log.warning("%s; trying again", problem)
            time.sleep(delay)

    def _send(self, path: str) -> tuple[int, bytes]:
        request = Request(self._url + path, headers={"Accept": "application/json"})
        if self._credentials:  # a redirect must not take them to another host
            request.add_unredirected_header("Authorization", f"Basic {self._credentials}")
        try:
            with urlopen(request, timeout=_REQUEST_SECONDS) as answer:
                return answer.status, answer.read()
        except HTTPError as answer:
            with answer:
                return answer.code, answer.read()

    def _describe_failure(self, path: str, status: int) -> IngestError:
        is_refused = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        advice = "; check the user and the password in its URL" if is_refused else ""
        return IngestError(
            f"schema registry at {self._url}: {path} gave HTTP {status} and no schema{advice}"
        )


def _parse_object(body: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(body)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
