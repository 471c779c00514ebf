"""The parts of a scan, which can be pickled and read in other processes."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from hudi_flight._data import ArrowStream
from hudi_flight._download import download_all, stream_batches
from hudi_flight._frames import FrameSource
from hudi_flight._transport import Address, ServerAddress, Transport
from hudi_flight.errors import InvalidRequestError, UnauthenticatedError
from hudi_flight.protocol.requests import ReadRequest
from hudi_flight.retries import RetryPolicy

_TOKEN_VARIABLE = "HUDI_FLIGHT_TOKEN"


@dataclass(frozen=True, eq=False, repr=False)
class ScanPart(FrameSource):
    """Some of the rows of a scan, which `Scan.split` returns.

    It names a snapshot and holds no rows. Each read opens a connection of its own, so it works in
    any process, any number of times, and after the scan's connection has closed.
    """

    schema: pa.Schema
    """The Arrow schema of the rows, which all the parts share."""
    _ticket: bytes
    _address: Address
    _retries: RetryPolicy
    _pickles_credentials: bool
    _lacks_token: bool = False
    """Whether a token was left out when the part was pickled."""

    def __repr__(self) -> str:
        return f"ScanPart({ReadRequest.decode(self._ticket).table!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Keep secrets out of the pickle, which a scheduler may log, store or send in the clear."""
        address = self._address
        if self._pickles_credentials:
            return vars(self)
        if secret := address.find_secret_besides_token():
            raise InvalidRequestError(
                f"a pickle of this part would hold {secret}; "
                "to allow that, use split(with_credentials=True)"
            )
        if isinstance(address, ServerAddress) and address.token:
            return vars(self) | {"_address": replace(address, token=None), "_lacks_token": True}
        return vars(self)

    def to_arrow(self) -> pa.Table:
        """Read all the rows into a `pyarrow.Table`."""
        with closing(self._connect()) as transport:
            return pa.Table.from_batches(download_all(transport, [self._ticket], ""), self.schema)

    def to_batches(self) -> Generator[pa.RecordBatch, None, None]:
        """Yield record batches as they arrive. Closing the generator cancels the read."""
        with closing(self._connect()) as transport:
            yield from stream_batches(transport, [self._ticket])

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Give the batches to another library, through Arrow's stream interface."""
        reader: ArrowStream = pa.RecordBatchReader.from_batches(self.schema, self.to_batches())
        return reader.__arrow_c_stream__(requested_schema)

    def _connect(self) -> Transport:
        address = self._address
        if self._lacks_token and isinstance(address, ServerAddress):
            if not (token := os.environ.get(_TOKEN_VARIABLE)):
                raise UnauthenticatedError(
                    f"the part was pickled without its token; set {_TOKEN_VARIABLE} where it is "
                    "read, or use split(with_credentials=True)"
                )
            address = replace(address, token=token)
        return Transport(address.open_channel(), self._retries, show_progress=False)
