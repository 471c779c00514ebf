"""Where a server is, and how to be let in."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import flight

from hudi_flight._forks import check_not_inherited, grpc_users
from hudi_flight.errors import InvalidRequestError

Pem = str | os.PathLike[str] | bytes
"""The path of a PEM file, or its contents."""

_TLS = "grpc+tls://"
_HEADER_VALUE = re.compile(r"[ -~]+")


@dataclass(frozen=True)
class Address:
    url: str
    token: str | None = field(default=None, repr=False)
    tls_ca: Pem | None = field(default=None, repr=False)
    tls_cert: Pem | None = field(default=None, repr=False)
    tls_key: Pem | None = field(default=None, repr=False)
    warehouse: str | None = None
    """That of an embedded server, to be named in place of its URL."""

    def __post_init__(self) -> None:
        if re.search("[@?]", self.url):  # not echoed, since it may hold a secret
            raise InvalidRequestError("a server's URL is grpc://HOST:PORT; pass a token as `token`")
        if self.token is not None and not _HEADER_VALUE.fullmatch(self.token):
            raise InvalidRequestError("a token is printable ASCII: not empty, with no line break")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidRequestError("give both `tls_cert` and `tls_key`, or neither")
        if (self.tls_ca, self.tls_cert) != (None, None) and not self.url.startswith(_TLS):
            raise InvalidRequestError(f"certificates need a {_TLS} URL, not {self.url}")

    def open(self) -> flight.FlightClient:
        check_not_inherited()
        options: dict[str, Any] = {
            "tls_root_certs": _read("tls_ca", self.tls_ca),
            "cert_chain": _read("tls_cert", self.tls_cert),
            "private_key": _read("tls_key", self.tls_key),
            "generic_options": [("grpc.enable_http_proxy", 0)] if self.warehouse else [],
        }
        try:
            client = flight.connect(self.url, **options)
        except pa.ArrowException:
            raise InvalidRequestError(f"{self.url!r} is not a URL like grpc://HOST:PORT") from None
        grpc_users.add(client)
        return client

    def call_options(self, timeout: float | None = None) -> flight.FlightCallOptions:
        headers: Any = self.token and [(b"authorization", f"Bearer {self.token}".encode())]
        # Small messages can land at odd addresses, which Arrow's joins and filters warn about.
        ipc: Any = pa.ipc  # the stubs lack this option
        aligned = ipc.IpcReadOptions(ensure_alignment=ipc.Alignment.DataTypeSpecific)
        return flight.FlightCallOptions(timeout=timeout, headers=headers, read_options=aligned)


def _read(name: str, pem: Pem | None) -> bytes | None:
    """Errors do not echo the argument, which may be a private key."""
    if pem is None:
        return None
    if isinstance(pem, str) and "-----BEGIN" in pem:
        pem = pem.encode()
    try:
        contents = pem if isinstance(pem, bytes) else Path(pem).expanduser().read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"cannot read the file of `{name}`: {error.strerror}") from None
    if b"-----BEGIN" not in contents:
        raise InvalidRequestError(f"`{name}` is not in PEM format")
    return contents
