"""Where a command finds its tables: on a server, or in a warehouse."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hudi_flight import Connection, Table


@dataclass(frozen=True, kw_only=True)
class Place:
    url: str
    warehouse: str | None
    """If there is one, the server's address and login do not count."""
    storage_options: Mapping[str, str] = field(repr=False)
    token: str | None = field(repr=False)
    tls_ca: Path | None
    tls_cert: Path | None
    tls_key: Path | None

    def connect(
        self,
        *,
        creates: bool = False,
        maintenance: bool = False,
        retries: int = 3,
        timeout: float | None = None,
        progress: bool | None = False,
    ) -> "Connection":
        """Only a command that `creates` tables may make a warehouse's missing folder."""
        import hudi_flight

        if self.warehouse is None:
            return hudi_flight.connect(
                self.url,
                token=self.token,
                tls_ca=self.tls_ca,
                tls_cert=self.tls_cert,
                tls_key=self.tls_key,
                retries=retries,
                timeout=timeout,
                progress=progress,
            )
        if not creates and _is_missing(self.warehouse):
            raise hudi_flight.NotFoundError(f"there is no folder {self.warehouse}")
        return hudi_flight.connect(
            self.warehouse,
            storage_options=self.storage_options,
            maintenance=maintenance,
            retries=retries,
            timeout=timeout,
            progress=progress,
        )

    @contextmanager
    def table(self, name: str) -> Iterator["Table"]:
        with self.connect() as connection:
            yield connection.table(name)


def _is_missing(warehouse: str) -> bool:
    from hudi_flight_server.core.warehouse import is_object_store, local_folder

    return not is_object_store(warehouse) and not local_folder(warehouse).is_dir()
