"""What the reader of every format gives: some rows of a file, as the file has them."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

from hudi_flight_engine.spi import Array, Mask
from hudi_flight_tools.ingest.options import FileFormat
from hudi_flight_tools.ingest.sources.files.input_files import InputFile


@dataclass(frozen=True)
class RawColumn:
    """One column of a chunk, before it has its name and type in the table."""

    label: str
    """What the file calls it."""
    values: Array
    is_number_text: bool = False
    """Its values are text that stands for JSON numbers, which had no quotes."""
    is_quoted: bool = False
    """It has values in quotes, in an export, which puts no number in quotes."""
    is_from_folder: bool = False
    """It has a single text from the file's path, which holds for all the rows."""


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Some consecutive rows of a file. Each format has a subclass that knows where they are."""

    file: InputFile
    format: FileFormat
    columns: Sequence[RawColumn]
    num_rows: int
    delimiter: str = ""
    """The delimiter of a CSV file, which hints at its decimal mark."""
    is_total: bool = False
    """It is the last row of a CSV file, and calls itself a total."""

    def locate(self, row: int) -> str:
        """Name the place of a row, for a message. It may be slow."""
        return self.file.name

    def read_literals(self, column: RawColumn) -> "Array | None":
        """Return a JSON column's values as they were written, if parsing may have changed that."""
        return None

    def find_first_lacking(
        self, column: RawColumn, among: Mask, fields: Sequence[str] = ()
    ) -> int | None:
        """Find the first of some rows that leaves out a column, or a nested field of it.

        Only JSON can do so, as opposed to having a null there.
        """
        return None


Chunks = Generator[Chunk, None, None]
