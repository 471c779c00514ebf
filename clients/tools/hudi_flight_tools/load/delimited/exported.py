"""Recognises the CSV that this product writes, which is read back with no guessing.

Its header shows that formulas are escaped; see `CsvWriter`. Other files keep their apostrophes.
"""

import csv
import io
import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.schema.nested import Array
from hudi_flight_server.core.export.text import CsvWriter, looks_escaped, unescape_formulas
from hudi_flight_tools.load.chunks import Chunk
from hudi_flight_tools.load.delimited.fields import Splitter
from hudi_flight_tools.load.delimited.layout import SAMPLE_BYTES
from hudi_flight_tools.load.delimited.syntax import Block, Dialect
from hudi_flight_tools.load.errors import LoadError, first_true, shown
from hudi_flight_tools.load.settings import Reading
from hudi_flight_tools.load.sources import Source

_DIALECT = Dialect(",", '"', "", trims=False)
_FIELD = rb'(?>(?:"[^"]*")+|-?\d[-+.\deE]*|true|false|NaN|-?Infinity|)'
_ROW = re.compile(rb"%b(?:,%b)*\r?\n" % (_FIELD, _FIELD))
_FILE_NAME = re.compile(r"[\da-f]{8}-[\da-f]{4}-7[\da-f]{3}-[\da-f]{4}-[\da-f]{12}\.csv(\.\w+)?$")


@dataclass(frozen=True)
class Origin:
    """What a file's start says about who wrote it."""

    header: bytes = b""
    is_export: bool = False
    may_be_export: bool = False
    """It has too few plain headings to tell, or rows that an export would spell otherwise."""

    @classmethod
    def of(cls, start: bytes, source: Source, reading: Reading) -> Self:
        header, *rows = _DIALECT.records(start[:SAMPLE_BYTES]) or [b""]
        text = io.StringIO(header.decode(), newline="")
        labels = unescape_formulas(pa.array(next(csv.reader(text), []), pa.string())).to_pylist()
        if not labels or bytes(CsvWriter().header(labels)).rstrip() != header.rstrip():
            return cls()
        is_named = _FILE_NAME.search(source.name) is not None
        is_marked = sum(map(str.isidentifier, labels)) > 1 or is_named
        is_alike = all(row == header or _ROW.fullmatch(row) for row in rows)
        is_export = is_alike and (is_marked or bool(reading.unescape_formulas))
        return cls(header, is_export, is_marked or is_alike)

    def settings(self, reading: Reading) -> Reading:
        """An export has no titles, units or totals, whatever its rows look like."""
        if not self.is_export or reading.names or reading.header_line:
            return reading
        return replace(
            reading,
            delimiter=reading.delimiter or ",",
            header_line=1,
            data_line=reading.data_line or 2,
            skip_footer=reading.skip_footer or 0,
        )

    def less_headers(self, block: Block) -> Block:
        """Of exports that were joined. A row with the same text is quoted otherwise, and stays."""
        if not (self.is_export and self.header in block.data):
            return block
        records = _DIALECT.records(block.data)
        return block._replace(data=b"".join(b"\n" if r == self.header else r for r in records))

    def unescaped(self, chunk: Chunk, reading: Reading) -> Chunk:
        wish = reading.unescape_formulas
        is_alone = len(chunk.columns) == 1 and self.may_be_export
        if wish or (wish is None and self.is_export):
            columns = [
                replace(
                    cells,
                    label=unescape_formulas(pa.array([cells.label]))[0].as_py(),
                    values=unescape_formulas(cells.values, is_alone=is_alone),
                )
                for cells in chunk.columns
            ]
            return replace(chunk, columns=columns)
        for cells in chunk.columns if wish is None else ():
            self._question(chunk, cells.values, is_alone)
        return chunk

    def _question(self, chunk: Chunk, text: Array, is_alone: bool) -> None:
        notes = chunk.source.notes
        if "apostrophe" in notes:
            return
        if (row := first_true(looks_escaped(text, is_alone=is_alone))) is None:
            return
        doubt = f"{chunk.place(row)}: {shown(text[row].as_py())} may have been escaped by an export"
        if self.may_be_export:
            raise LoadError(
                f"{doubt}; pass --unescape-formulas to drop the first apostrophe, "
                "or --no-unescape-formulas to keep it"
            )
        notes["apostrophe"] = f"{doubt}, and is kept as it is; see --unescape-formulas"


def quoted_columns(block: Block, splitter: Splitter) -> list[bool]:
    """Which columns have values in quotes. In an export, those are no numbers."""
    view = np.frombuffer(block.data, np.uint8)
    is_inside = np.logical_xor.accumulate(view == ord('"'))
    outline = Block(view[~is_inside].tobytes(), block.line, block.is_regular)
    rows, _ = replace(splitter, dialect=replace(splitter.dialect, quote="")).split(outline)
    return [bool(pc.any(pc.starts_with(column, '"')).as_py()) for column in rows.columns]
