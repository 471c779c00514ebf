"""Reading an HFile: whole, or only the blocks that may hold some keys."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.hfile.blocks import DATA, FILE_INFO, decode_block
from hudi_flight_engine.format.hfile.cells import CellForm, Cells, decode_cells
from hudi_flight_engine.format.hfile.index import data_blocks, payload_of
from hudi_flight_engine.format.hfile.trailer import TRAILER_BYTES, decode_info, decode_trailer
from hudi_flight_engine.format.hfile.wire import MalformedError
from hudi_flight_engine.format.log_blocks import Sliceable

_INDEX_ENTRY_BYTES = 320
_ABOVE_TEXT = b"\xff"


class HFile(NamedTuple):
    entries: list[tuple[bytes, bytes]]
    """Keys and values, in the file's order."""
    info: dict[str, bytes]


class HFileIndex:
    """What the end of a file says of it. `name` is for the `CorruptError` that damage raises."""

    def __init__(self, data: Sliceable, name: str) -> None:
        self._name = name
        with self._reporting():
            self._trailer = trailer = decode_trailer(data[max(0, len(data) - TRAILER_BYTES) :])
            self.blocks = data_blocks(data, trailer)
            info = decode_block(data, trailer.info_offset, FILE_INFO, gzip=trailer.gzip)
            self.info = decode_info(info.payload)
            # No checksum covers the trailer, and too low a count would hide the last blocks.
            if trailer.entries and not self.blocks:
                raise MalformedError(f"it holds 0 keys but states {trailer.entries}")
            if self.blocks and self.blocks[-1].offset < trailer.last_data_offset:
                raise MalformedError("its index lacks its last block")
        self.num_entries = trailer.entries
        self.nbytes = len(info.payload) + _INDEX_ENTRY_BYTES * len(self.blocks)
        self.first_keys = [_bare(block.first_key) for block in self.blocks]

    def blocks_with(self, keys: Iterable[bytes]) -> list[int]:
        """The numbers of the blocks that may hold these keys."""
        return sorted(self.keys_by_block(keys))

    def keys_by_block(self, keys: Iterable[bytes]) -> dict[int, list[bytes]]:
        """Each key under the one block that may hold it."""
        found: dict[int, list[bytes]] = {}
        for key in keys:
            if following := bisect_right(self.first_keys, key):
                found.setdefault(following - 1, []).append(key)
        return found

    def blocks_under(self, prefixes: Iterable[bytes]) -> list[int]:
        """Likewise for all text keys that begin with one of these."""
        numbers: set[int] = set()
        for prefix in prefixes:
            first = max(0, bisect_right(self.first_keys, prefix) - 1)
            numbers.update(range(first, bisect_left(self.first_keys, prefix + _ABOVE_TEXT)))
        return sorted(numbers)

    def cells(self, data: Sliceable, numbers: Sequence[int]) -> Cells:
        """The entries of some blocks. `data` need only have their bytes."""
        with self._reporting():
            payloads = [payload_of(data, self.blocks[n], DATA, self._trailer) for n in numbers]
            cells = decode_cells(b"".join(payloads), CellForm.of(self.info))
            if len(numbers) == len(self.blocks) and len(cells.keys) != self.num_entries:
                raise MalformedError(
                    f"it holds {len(cells.keys)} keys but states {self.num_entries}"
                )
        return cells

    def cells_near(self, data: Sliceable, sought: Mapping[int, Sequence[bytes]]) -> Cells:
        """Likewise, less the blocks whose bytes show that they lack all of their `sought` keys."""
        with self._reporting():
            payloads = []
            for number, keys in sought.items():
                payload = payload_of(data, self.blocks[number], DATA, self._trailer)
                if any(key in payload for key in keys):
                    payloads.append(payload)
            return decode_cells(b"".join(payloads), CellForm.of(self.info))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except MalformedError as error:
            raise CorruptError(f"{self._name} is not a valid HFile: {error}") from error


def read_hfile(data: bytes, name: str) -> HFile:
    """For files with few entries."""
    index = HFileIndex(data, name)
    keys, values = index.cells(data, range(len(index.blocks)))
    entries: list[Any] = list(zip(keys.to_pylist(), values.to_pylist(), strict=True))
    return HFile(entries, index.info)


def _bare(stored_key: bytes) -> bytes:
    return stored_key[2 : 2 + int.from_bytes(stored_key[:2])]
