"""The files of staged transactions, inside the table's folder.

Each transaction has a folder. It is open while that holds a deadline which has not passed. Each of
its parts is an Arrow IPC file, with the options of the write in the metadata of its schema.

The workspace of a transaction with several statements is such a folder too, with data files in it.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain

import pyarrow as pa
import xxhash

from hudi_flight_engine.arrow.arrays import split_by_bytes
from hudi_flight_engine.errors import InvalidRequestError, NotFoundError, as_corrupt
from hudi_flight_engine.runtime.spill import CHUNK_BYTES
from hudi_flight_engine.runtime.spool import Spool
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.write.request import WriteRows

_FOLDER = ".hoodie/.flight/staged"
_DEADLINE = "deadline"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_WORKSPACE_PREFIX = "workspace."
_OPTIONS = b"hudi.flight.options"
_DAMAGE_ERRORS = (KeyError, OSError, TypeError, ValueError)


class StagedFiles:
    """Reads and writes the staged files of one table."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def open(self, transaction: str, deadline: datetime) -> None:
        with suppress(FileExistsError):
            self._storage.create(_path(transaction, _DEADLINE), deadline.isoformat().encode())

    def is_open(self, transaction: str, now: datetime) -> bool:
        with suppress(FileNotFoundError, ValueError):
            deadline = self._storage.read(_path(transaction, _DEADLINE)).decode()
            return now < datetime.fromisoformat(deadline)
        return False

    def check_open(self, transaction: str, now: datetime) -> None:
        if not self.is_open(transaction, now):
            raise not_open_error(transaction)

    def close(self, transaction: str) -> None:
        self._storage.delete([_path(transaction, _DEADLINE)])

    def remove(self, transaction: str) -> None:
        self._storage.delete_folder(_path(transaction))

    def remove_workspaces(self) -> None:
        for name in self._storage.names(_FOLDER):
            if name.startswith(_WORKSPACE_PREFIX):
                self.close(name)
                self.remove(name)

    def remove_expired(self, now: datetime) -> None:
        for transaction in filter(_NAME.fullmatch, self._storage.names(_FOLDER)):
            path = _path(transaction, _DEADLINE)
            is_being_opened = not self._storage.modified(path) and all(
                name.startswith(".") for name in self._storage.names(_path(transaction))
            )
            if not is_being_opened and not self.is_open(transaction, now):
                self.remove(transaction)

    def write_part(
        self, transaction: str, part: str, rows: WriteRows, tables: Iterator[pa.Table]
    ) -> None:
        """Store one or more tables as a part, with the options that `rows` has."""
        options = [rows.operation, rows.partial, rows.schema_strategy, rows.drop_unknown_columns]
        first = next(tables)
        schema = first.schema.with_metadata({_OPTIONS: json.dumps(options).encode()})
        compressed = pa.ipc.IpcWriteOptions(compression="lz4")
        with (
            self._storage.output(_path(transaction, f"{part}.arrow")) as file,
            pa.ipc.new_file(file, schema, options=compressed) as writer,
        ):
            for table in chain([first], tables):
                for piece in split_by_bytes(table, CHUNK_BYTES):
                    writer.write_table(piece)

    def read_part(
        self, transaction: str, part: str, new_spool: Callable[[pa.Schema], Spool]
    ) -> WriteRows:
        """Load a part into a spool that `new_spool` makes."""
        with self._open_part(transaction, part) as reader:
            operation, *options = json.loads(reader.schema.metadata[_OPTIONS])
            spool = new_spool(reader.schema.remove_metadata())
            for rows in _read_tables(reader):
                spool.add(rows)
        return WriteRows(operation, spool, *options)

    def tables(self, transaction: str, part: str) -> Iterator[pa.Table]:
        """Yield the rows of a part."""
        with self._open_part(transaction, part) as reader:
            yield from _read_tables(reader)

    def all_parts(self) -> list[tuple[str, str]]:
        """List the parts of every transaction, open or not, as pairs of transaction and part."""
        return [
            (transaction, name.removesuffix(".arrow"))
            for transaction in sorted(filter(_NAME.fullmatch, self._storage.names(_FOLDER)))
            for name in sorted(filter(_NAME.fullmatch, self._list_part_files(transaction)))
        ]

    def remove_part(self, transaction: str, part: str) -> None:
        self._storage.delete([_path(transaction, f"{part}.arrow")])

    @contextmanager
    def _open_part(self, transaction: str, part: str) -> Iterator[pa.ipc.RecordBatchFileReader]:
        path = _path(transaction, f"{_check_name(part, 'part')}.arrow")
        try:
            with (
                as_corrupt(f"{path} is damaged or cut short", *_DAMAGE_ERRORS),
                self._storage.open(path) as file,
            ):
                yield pa.ipc.open_file(file)
        except FileNotFoundError:
            raise NotFoundError(f'the transaction "{transaction}" has no part "{part}"') from None

    def _list_part_files(self, transaction: str) -> list[str]:
        return [name for name in self._storage.names(_path(transaction)) if name.endswith(".arrow")]


def workspace_name(nonce: str) -> str:
    return _WORKSPACE_PREFIX + nonce


def workspace_file_path(workspace: str, partition: str, name: str) -> str:
    """Return where a workspace keeps a data file. File ids repeat from partition to partition."""
    return _path(workspace, f"{xxhash.xxh3_64_hexdigest(partition.encode())}-{name}")


def not_open_error(transaction: str) -> NotFoundError:
    return NotFoundError(
        f'no open transaction "{transaction}": it has expired or ended, or never began'
    )


def _read_tables(reader: pa.ipc.RecordBatchFileReader) -> Iterator[pa.Table]:
    for number in range(reader.num_record_batches):
        yield pa.Table.from_batches([reader.get_batch(number)], reader.schema.remove_metadata())


def _path(transaction: str, *names: str) -> str:
    return "/".join([_FOLDER, _check_name(transaction, "transaction"), *names])


def _check_name(name: str, kind: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f'"{name}" cannot name a {kind}: use up to 128 letters, digits, "_", "." and "-"'
        )
    return name
