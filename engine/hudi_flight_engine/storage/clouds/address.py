"""Parsing the URI of a folder in an object store, and the storage options for reaching it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError

_CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gs", "az": "az", "abfs": "az", "abfss": "az"}
_BUCKET = re.compile(r"[\w.-]+")
_AZURE_HOST = re.compile(r"([\w-]+)@(\w+)\.(?:dfs|blob)\.([\w.-]+)")
_NUMERIC_SUFFIXES = ("timeout", "size", "concurrency", "connections")
"""Numeric options are known by their names, since a secret may be all digits too."""


@dataclass(frozen=True)
class BucketAddress:
    """A bucket, with the options by which it is reached."""

    cloud: str
    bucket: str
    options: frozenset[tuple[str, str]] = field(repr=False)

    def arguments(self) -> dict[str, Any]:
        """Return the options as the fsspec file system takes them: typed, with `a.b` inside `a`."""
        arguments: dict[str, Any] = {}
        for name, text in sorted(self.options):
            *outer, last = name.split(".")
            nested = arguments
            for part in outer:
                nested = nested.setdefault(part, {})
                if not isinstance(nested, dict):
                    raise InvalidRequestError(f'the storage option "{part}" must be a JSON object')
            nested[last] = _parse_option(name, text)
        return arguments


def parse_uri(uri: str, options: Mapping[str, str]) -> tuple[BucketAddress, str]:
    """Return the bucket, and the folder in it. Names are taken as they stand, with no % escapes."""
    scheme, _, rest = uri.partition("://")
    if scheme not in _CLOUDS:
        raise UnsupportedError(
            f"{scheme}:// locations; give a local folder, or s3://, gs://, az:// or abfs://"
        )
    cloud = _CLOUDS[scheme]
    bucket, _, folder = rest.rstrip("/").partition("/")
    chosen = _select_options(cloud, options)
    if cloud == "az" and (host := _AZURE_HOST.fullmatch(bucket)):
        bucket, account, domain = host.groups()
        chosen = {"account_name": account, "account_host": f"{account}.blob.{domain}", **chosen}
    if not _BUCKET.fullmatch(bucket) or (folder and {"", ".", ".."} & set(folder.split("/"))):
        raise InvalidRequestError(f"a location must look like {scheme}://BUCKET/FOLDER")
    return BucketAddress(cloud, bucket, frozenset(chosen.items())), folder


def _select_options(cloud: str, options: Mapping[str, str]) -> dict[str, str]:
    """Keep the options for one cloud. `s3.NAME` is for S3 alone, and wins over a plain `NAME`."""
    shared, own = {}, {}
    for name, text in options.items():
        scheme, _, rest = name.partition(".")
        if not rest or scheme not in _CLOUDS:
            shared[name] = text
        elif _CLOUDS[scheme] == cloud:
            own[rest] = text
    return shared | own


def _parse_option(name: str, text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not text.startswith("{") and not name.endswith(_NUMERIC_SUFFIXES):
        return text
    try:
        return json.loads(text)
    except ValueError:
        kind = "a JSON object" if text.startswith("{") else "a number"
        raise InvalidRequestError(f'the storage option "{name}" must be {kind}') from None
