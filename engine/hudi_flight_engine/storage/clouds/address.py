"""Where in which store a URI points, and the options for reaching it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError

_CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gs", "az": "az", "abfs": "az", "abfss": "az"}
_BUCKET = re.compile(r"[\w.-]+")
_AZURE_HOST = re.compile(r"([\w-]+)@(\w+)\.(?:dfs|blob)\.([\w.-]+)")
_NUMERIC = ("timeout", "size", "concurrency", "connections")
"""How the names of numeric options end. A secret may be all digits too."""


@dataclass(frozen=True)
class BucketAddress:
    """One bucket, reached one way."""

    cloud: str
    bucket: str
    options: frozenset[tuple[str, str]] = field(repr=False)

    def arguments(self) -> dict[str, Any]:
        """The options as the file system takes them: typed, and with `a.b` inside `a`."""
        arguments: dict[str, Any] = {}
        for name, text in sorted(self.options):
            *outer, last = name.split(".")
            place = arguments
            for part in outer:
                place = place.setdefault(part, {})
                if not isinstance(place, dict):
                    raise InvalidRequestError(f'the storage option "{part}" must be a JSON object')
            place[last] = _typed(name, text)
        return arguments


def parse_uri(uri: str, options: Mapping[str, str]) -> tuple[BucketAddress, str]:
    """The store, and the folder in it. Names are taken as they stand, with no % escapes."""
    scheme, _, rest = uri.partition("://")
    if scheme not in _CLOUDS:
        raise UnsupportedError(
            f"{scheme}:// locations; give a local folder, or s3://, gs://, az:// or abfs://"
        )
    cloud = _CLOUDS[scheme]
    bucket, _, folder = rest.rstrip("/").partition("/")
    chosen = _options_for(cloud, options)
    if cloud == "az" and (host := _AZURE_HOST.fullmatch(bucket)):
        bucket, account, domain = host.groups()
        chosen = {"account_name": account, "account_host": f"{account}.blob.{domain}", **chosen}
    if not _BUCKET.fullmatch(bucket) or (folder and {"", ".", ".."} & set(folder.split("/"))):
        raise InvalidRequestError(f"a location must look like {scheme}://BUCKET/FOLDER")
    return BucketAddress(cloud, bucket, frozenset(chosen.items())), folder


def _options_for(cloud: str, options: Mapping[str, str]) -> dict[str, str]:
    """`s3.NAME` is for that cloud alone, and wins over a plain `NAME`."""
    shared, own = {}, {}
    for name, text in options.items():
        scheme, _, rest = name.partition(".")
        if not rest or scheme not in _CLOUDS:
            shared[name] = text
        elif _CLOUDS[scheme] == cloud:
            own[rest] = text
    return shared | own


def _typed(name: str, text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not text.startswith("{") and not name.endswith(_NUMERIC):
        return text
    try:
        return json.loads(text)
    except ValueError:
        kind = "a JSON object" if text.startswith("{") else "a number"
        raise InvalidRequestError(f'the storage option "{name}" must be {kind}') from None
