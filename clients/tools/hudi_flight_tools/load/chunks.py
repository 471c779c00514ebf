"""What every reader gives: some rows as the file has them, and where each one is."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from hudi_flight_engine.arrow.arrays import Mask
from hudi_flight_engine.schema.nested import Array
from hudi_flight_tools.load.settings import Format
from hudi_flight_tools.load.sources import Source

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Cells:
    """One column of a chunk."""

    label: str
    values: Array
    literals: Callable[[], Array] | None = None
    """Of JSON: the text of each value, with the digits as written."""
    is_bare: bool = False
    """Text that stands for JSON numbers, which had no quotes."""
    is_quoted: bool = False
    """Of an export, which puts no number in quotes."""
    is_folder: bool = False
    """One text from the file's path, which holds for all the rows."""
    first_absent: Callable[[Mask], int | None] | None = None
    """Of JSON: the first of some rows that lacks the member, as opposed to having a null."""


@dataclass(frozen=True)
class Chunk:
    source: Source
    format: Format
    columns: Sequence[Cells]
    num_rows: int
    place: Callable[[int], str]
    """The file and line of a row. It may be slow."""
    delimiter: str = ""
    is_total: bool = False
    """A file's last row, which calls itself a total."""


Chunks = Generator[Chunk, None, None]


def ahead(items: Generator[_Item, None, None]) -> Generator[_Item, None, None]:
    """Makes the next item on another thread while the caller has this one."""
    with closing(items), ThreadPoolExecutor(1, "load") as worker:
        coming = worker.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = worker.submit(next, items, None)
            yield item
