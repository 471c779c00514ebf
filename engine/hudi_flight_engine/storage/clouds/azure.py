"""The driver for Azure Blob Storage."""

import asyncio
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
from adlfs import AzureBlobFileSystem
from azure.core import MatchConditions, exceptions
from azure.core.credentials_async import AsyncTokenCredential
from azure.storage.blob import BlobBlock, BlobProperties
from azure.storage.blob.aio import BlobClient, ContainerClient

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

_COPY_POLL_SECONDS = 0.5
_REFUSES_DIRECTORIES = "OperationNotSupportedOnDirectory"
_NO_REPLY = (
    exceptions.ServiceRequestError,
    exceptions.ServiceResponseError,
    exceptions.IncompleteReadError,
    aiohttp.ClientError,
)


class AzureDriver:
    """Makes requests with the client of Azure's SDK that adlfs sets up. See `Driver`."""

    max_deletes = 256
    needs_parts_in_order = False

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        driver.check_options(options, AzureBlobFileSystem)
        self._system = AzureBlobFileSystem(**options, skip_instance_cache=True)
        _detach_finalizers(self._system)
        self._container: ContainerClient = self._system.service_client.get_container_client(bucket)
        self._request_options: dict[str, Any] = {
            "retry_total": 0,
            "connection_timeout": options.get("connection_timeout", driver.CONNECT_TIMEOUT_SECONDS),
            "read_timeout": options.get("read_timeout", driver.READ_TIMEOUT_SECONDS),
        }

    async def open(self) -> None:
        await self._system.service_client.__aenter__()

    async def close(self) -> None:
        await self._system.service_client.close()
        if isinstance(self._system.credential, AsyncTokenCredential):
            await self._system.credential.close()

    def translate_error(self, error: Exception) -> RequestError | None:
        if isinstance(error, _NO_REPLY):
            return driver.unreachable_error()
        if not isinstance(error, exceptions.HttpResponseError):
            return None
        if error.status_code is None:
            is_login = isinstance(error, exceptions.ClientAuthenticationError)
            return driver.no_credentials_error() if is_login else driver.unreachable_error()
        code = _error_code(error)
        if code == "ContainerNotFound":
            return driver.no_bucket_error()
        kind = FailureKind.CONDITION if code == "BlobAlreadyExists" else None
        return driver.status_error(error.status_code, code, kind)

    async def get(self, key: str, byte_range: ByteRange | None) -> TaggedBytes:
        offset, length = (
            (byte_range.start, byte_range.end - byte_range.start) if byte_range else (None, None)
        )
        download = await self._blob(key).download_blob(offset, length, **self._request_options)
        return TaggedBytes(await download.readall(), download.properties.etag)

    async def head(self, key: str) -> ObjectInfo:
        found = await self._blob(key).get_blob_properties(**self._request_options)
        return ObjectInfo(found.last_modified, found.etag, found.metadata.get(driver.WRITE_ID_KEY))

    async def list_page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        lister = self._container.list_blobs if deep else self._container.walk_blobs
        include = ["metadata"] if deep else None
        pages: Any = lister(
            name_starts_with=prefix, include=include, **self._request_options
        ).by_page(token)
        entries = [entry async for entry in await anext(pages)]
        blobs = [one for one in entries if isinstance(one, BlobProperties)]
        return ListingPage(
            {one.name: one.size for one in blobs if not _is_directory(one)},
            [one.name for one in entries if not isinstance(one, BlobProperties)],
            pages.continuation_token,
            [one.name for one in blobs if _is_directory(one)],
        )

    async def put(self, key: str, data: bytes, condition: WriteCondition | None) -> str:
        more: dict[str, Any] = {"overwrite": condition is None or condition.tag is not None}
        if condition:
            more["metadata"] = {driver.WRITE_ID_KEY: condition.write_id}
        if condition and condition.tag:
            more |= {"etag": condition.tag, "match_condition": MatchConditions.IfNotModified}
        return str(
            (await self._blob(key).upload_blob(data, **more, **self._request_options))["etag"]
        )

    async def copy(self, source: str, target: str) -> None:
        blob = self._blob(target)
        started = await blob.start_copy_from_url(self._blob(source).url, **self._request_options)
        status: object = started["copy_status"]
        while status == "pending":
            await asyncio.sleep(_COPY_POLL_SECONDS)
            status = (await blob.get_blob_properties(**self._request_options)).copy.status
        if status != "success":
            raise RequestError(FailureKind.BUSY, "the store gave up a copy")

    async def delete(self, keys: Sequence[str]) -> None:
        # An emulator has the account in the path, which the SDK allows for only on "localhost".
        account = self._container.primary_hostname.partition("/")[2]
        replies = await self._container.delete_blobs(
            *keys,
            raise_on_any_failure=False,
            url_prepend=account,
            raw_request_hook=_simplify_boundary,
            **self._request_options,
        )
        for status in {reply.status_code async for reply in replies} - {202, 404}:
            raise driver.status_error(status)

    async def delete_directory(self, key: str) -> None:
        """Delete Blob takes only an empty directory, and answers 409 for any other.

        Microsoft documents that, but some accounts refuse every directory with a 400. An empty one
        that stays holds no rows. The key must not end in a slash, which gives another 400.
        """
        try:
            await self._blob(key).delete_blob(**self._request_options)
        except exceptions.HttpResponseError as error:
            is_kept = error.status_code == 409 or _error_code(error) == _REFUSES_DIRECTORIES
            if not (is_kept or error.status_code == 404):
                raise

    async def begin_upload(self, key: str) -> str:
        return uuid.uuid4().hex

    async def put_part(self, upload: MultipartUpload, number: int, byte_range: ByteRange) -> str:
        block = f"{upload.id}{number:06}"
        await self._blob(upload.key).stage_block(
            block, upload.part(byte_range), **self._request_options
        )
        return block

    async def finish_upload(self, upload: MultipartUpload, receipts: list[str]) -> None:
        await self._blob(upload.key).commit_block_list(
            list(map(BlobBlock, receipts)), **self._request_options
        )

    async def abort_upload(self, upload: MultipartUpload) -> None:
        """Blocks that were never committed expire."""

    def _blob(self, key: str) -> BlobClient:
        return self._container.get_blob_client(key)


def _detach_finalizers(system: AzureBlobFileSystem) -> None:
    """Cancel the clean-up of adlfs, which would hang at the exit of a forked child.

    The driver closes the sessions itself.
    """
    for reference in weakref.getweakrefs(system):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.detach()


def _error_code(error: exceptions.HttpResponseError) -> str:
    """Return the store's name for an error, which the SDK gives as an enum if it knows it."""
    found = getattr(error, "error_code", None) or ""
    return str(getattr(found, "value", found))


def _is_directory(blob: BlobProperties) -> bool:
    """Whether an empty blob stands for a directory, as with a hierarchical namespace."""
    return (blob.metadata or {}).get("hdi_isfolder") == "true"


def _simplify_boundary(sending: Any) -> None:
    """Take the unquoted `=` out of the SDK's multipart boundary, which Azurite cannot parse."""
    request = sending.http_request
    kind, _, boundary = request.headers["Content-Type"].partition("boundary=")
    plain = boundary.replace("=", "b")
    request.headers["Content-Type"] = f"{kind}boundary={plain}"
    request.data = request.data.replace(boundary.encode(), plain.encode())
