"""The driver for Google Cloud Storage."""

from __future__ import annotations

import asyncio
import io
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import aiohttp
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, NonRetryableError
from google.auth.exceptions import GoogleAuthError
from google.auth.transport import mtls
from yarl import URL

from hudi_flight_engine.storage.base import ByteRange, TaggedBytes
from hudi_flight_engine.storage.clouds import driver
from hudi_flight_engine.storage.clouds.driver import (
    FailureKind,
    ListingPage,
    MultipartUpload,
    ObjectInfo,
    RequestError,
    WriteCondition,
)

_BYTES = "application/octet-stream"
_REWRITE_RETRY_SECONDS = 0.15
"""A swap is refused for a second after the last one. A pause that grows would wait for two."""
_STATUS_LINE = re.compile(rb"^HTTP/[\d.]+ (\d{3})", re.MULTILINE)


class GcsDriver:
    """Makes requests to the JSON API, with the endpoint and credentials that gcsfs finds.

    See `Driver`.
    """

    max_deletes = 100
    needs_parts_in_order = True

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        driver.check_options(options, GCSFileSystem)
        self._system = GCSFileSystem(**options, asynchronous=True, skip_instance_cache=True)
        self._timeout = aiohttp.ClientTimeout(
            sock_connect=driver.CONNECT_TIMEOUT_SECONDS,
            sock_read=options.get("requests_timeout", driver.READ_TIMEOUT_SECONDS),
        )
        self._host = self._system.base.removesuffix("/storage/v1/")
        options = self._system.storage_options  # with those of fsspec's own configuration
        self._session_arguments = options.get("session_kwargs") or {}
        # Some credentials are accepted only with the client certificate that they are bound to.
        self._tls = mtls.get_default_ssl_context() if self._host.startswith("https:") else None
        payer = options.get("requester_pays")  # true, or the name of a project
        self._paying_project = self._system.project if payer is True else payer or None
        self._bucket = quote(bucket, safe="")
        self._objects = f"/storage/v1/b/{self._bucket}/o"

    async def open(self) -> None:
        arguments = dict(self._session_arguments)
        if self._tls and "connector" not in arguments:
            arguments["connector"] = aiohttp.TCPConnector(ssl=self._tls)
        self._session = aiohttp.ClientSession(**arguments)

    async def close(self) -> None:
        await self._session.close()

    def translate_error(self, error: Exception) -> RequestError | None:
        if isinstance(error, GoogleAuthError | HttpError | NonRetryableError):
            return driver.no_credentials_error()
        return driver.unreachable_error() if isinstance(error, aiohttp.ClientError) else None

    async def get(self, key: str, byte_range: ByteRange | None) -> TaggedBytes:
        headers = {"Range": f"bytes={byte_range.start}-{byte_range.end - 1}"} if byte_range else {}
        url = self._url(f"/download{self._object_path(key)}", alt="media")
        reply = await self._send("GET", url, headers)
        return TaggedBytes(reply.body, reply.headers["x-goog-generation"])

    async def head(self, key: str) -> ObjectInfo:
        found = (await self._send("GET", self._url(self._object_path(key)))).json()
        write_id = found.get("metadata", {}).get(driver.WRITE_ID_KEY)
        return ObjectInfo(datetime.fromisoformat(found["updated"]), found["generation"], write_id)

    async def list_page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        url = self._url(
            self._objects,
            prefix=prefix,
            delimiter=None if deep else "/",
            pageToken=token,
            fields="items(name,size),prefixes,nextPageToken",
        )
        found = (await self._send("GET", url, missing=driver.no_bucket_error())).json()
        sizes = {item["name"]: int(item.get("size", 0)) for item in found.get("items", ())}
        return ListingPage(sizes, found.get("prefixes", []), found.get("nextPageToken"))

    async def put(self, key: str, data: bytes, condition: WriteCondition | None) -> str:
        resource: dict[str, Any] = {"name": key}
        generation = None
        if condition:
            resource["metadata"] = {driver.WRITE_ID_KEY: condition.write_id}
            generation = condition.tag or "0"
        url = self._upload_url(uploadType="multipart", ifGenerationMatch=generation)
        parts = [("application/json", json.dumps(resource).encode()), (_BYTES, data)]
        reply = await self._send(
            "POST", url, *_encode_multipart("related", parts), driver.no_bucket_error()
        )
        return str(reply.json()["generation"])

    async def copy(self, source: str, target: str) -> None:
        path = f"{self._object_path(source)}/rewriteTo/b/{self._bucket}/o/{quote(target, safe='')}"
        progress: dict[str, Any] = {}
        while not progress.get("done"):
            url = self._url(path, rewriteToken=progress.get("rewriteToken"))
            reply = await self._send("POST", url, {"Content-Type": "application/json"}, b"{}")
            progress = reply.json()

    async def delete(self, keys: Sequence[str]) -> None:
        paths = (self._url(self._object_path(key)).removeprefix(self._host) for key in keys)
        calls = [("application/http", f"DELETE {path} HTTP/1.1\r\n\r\n".encode()) for path in paths]
        url = self._url("/batch/storage/v1")
        reply = await self._send(
            "POST", url, *_encode_multipart("mixed", calls), driver.status_error(400)
        )
        statuses = list(map(int, _STATUS_LINE.findall(reply.body)))
        if len(statuses) != len(keys):
            raise RequestError(FailureKind.BUSY, "the store answered only part of a batch")
        for status in set(statuses) - {200, 204, 404}:
            raise driver.status_error(status)

    async def delete_directory(self, key: str) -> None:
        """GCS has no directories: a folder is listed only while it holds something."""

    async def begin_upload(self, key: str) -> str:
        url, resource = self._upload_url(uploadType="resumable"), json.dumps({"name": key}).encode()
        headers = {"Content-Type": "application/json"}
        reply = await self._send("POST", url, headers, resource, driver.no_bucket_error())
        return reply.headers["Location"]

    async def put_part(self, upload: MultipartUpload, number: int, byte_range: ByteRange) -> str:
        content_range = f"bytes {byte_range.start}-{byte_range.end - 1}/{len(upload.data)}"
        headers = {"Content-Range": content_range, "Content-Type": _BYTES}
        reply = await self._send("PUT", upload.id, headers, upload.part(byte_range))
        is_whole = b'"generation"' in reply.body
        if not is_whole and reply.headers.get("Range") != f"bytes=0-{byte_range.end - 1}":
            # It ignores the bytes that it has already, so the part can be sent again.
            raise RequestError(FailureKind.BUSY, "the store kept only some of an upload")
        return ""

    async def finish_upload(self, upload: MultipartUpload, receipts: list[str]) -> None:
        """Nothing is left to do: the last part finishes the upload."""

    async def abort_upload(self, upload: MultipartUpload) -> None:
        """An unfinished upload costs nothing, and expires."""

    def _object_path(self, key: str) -> str:
        return f"{self._objects}/{quote(key, safe='')}"

    def _upload_url(self, **query: str | None) -> str:
        return self._url(f"/upload{self._objects}", **query)

    def _url(self, path: str, **query: str | None) -> str:
        query["userProject"] = self._paying_project
        given = {name: value for name, value in query.items() if value is not None}
        text = urlencode(given, quote_via=quote)
        return f"{self._host}{path}?{text}".removesuffix("?")

    async def _send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        missing: RequestError | None = None,
    ) -> _Reply:
        """Sign and send a request. `missing` is what 404 means, if it cannot be about an object."""
        signed = dict(headers or {})
        await asyncio.to_thread(self._system.credentials.apply, signed)  # it may fetch a token
        async with self._session.request(
            method,
            URL(url, encoded=True),
            headers=signed,
            data=io.BytesIO(body) if body else None,
            timeout=self._timeout,
            allow_redirects=False,
        ) as response:
            reply = _Reply(response.headers, await response.read())
        if response.status == 404 and missing:
            raise missing
        if response.status >= 300 and response.status != 308:  # 308: send the next part
            error = driver.status_error(response.status)
            if response.status == 429 and "ifGenerationMatch" in url:
                error.retry_seconds = _REWRITE_RETRY_SECONDS
            raise error
        return reply


class _Reply(NamedTuple):
    headers: Mapping[str, str]
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def _encode_multipart(kind: str, parts: list[tuple[str, bytes]]) -> tuple[dict[str, str], bytes]:
    """Return the headers and body of a request with several parts, each a type and content."""
    boundary = uuid.uuid4().hex
    pieces = []
    for number, (content_type, content) in enumerate(parts):
        head = f"--{boundary}\r\nContent-Type: {content_type}\r\nContent-ID: <{number}>\r\n\r\n"
        pieces += [head.encode(), content, b"\r\n"]
    headers = {"Content-Type": f"multipart/{kind}; boundary={boundary}"}
    return headers, b"".join([*pieces, f"--{boundary}--\r\n".encode()])
