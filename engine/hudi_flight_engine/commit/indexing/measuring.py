"""The ranges of columns in data files, from rows on their way to a file or read back from one."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import column_at, top_level_columns
from hudi_flight_engine.metadata.statistics.columns import Columns
from hudi_flight_engine.metadata.statistics.ranges import Range, Ranges, joined, measure
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.timeline.file_system_view import FileSlice

File = tuple[str, str]
"""A partition and a name."""


def measure_rows(rows: pa.Table, columns: Iterable[str], constants: Mapping[str, str]) -> Ranges:
    count = rows.num_rows
    return {
        name: Range(constants[name], constants[name], count)
        if name in constants and count
        else measure(column_at(rows, name))
        for name in (columns if count else ())
    }


def measure_slice(
    reader: SnapshotReader,
    one: FileSlice,
    columns: Collection[str],
    known: Collection[File] = (),
    *,
    as_stored: bool = False,
) -> dict[File, Ranges]:
    """The ranges of each file, replaced rows included. `known` files may be left out.

    Unless `as_stored`, a log of partial updates gets those of the whole slice.
    """
    blocks = [block for block in reader.log_blocks(one) if not block.holds_deletes]
    is_blended = not as_stored and any(block.is_partial for block in blocks)
    needed = top_level_columns(*columns)

    def tables(path: str) -> Iterator[pa.Table]:
        if one.base and one.base.path == path:
            for chunk in reader.chunks(one.base):
                yield from reader.read_base_rows(one.base, chunk, needed)
        yield from (
            reader.read_block_rows(block, needed) for block in blocks if block.file.path == path
        )

    found: dict[File, Ranges] = {}
    for file in one.files:
        if is_blended or (file.partition, str(file.name)) not in known:
            pieces = (measure_rows(rows, columns, {}) for rows in tables(file.path))
            found[file.partition, str(file.name)] = joined(pieces)
    if is_blended:  # a filter may match a row that is made of several files, and none of them
        total = joined(found.values())
        found |= {(log.partition, str(log.name)): total for log in one.logs}
    return found


def made_safe(exact: Mapping[File, Ranges], columns: Columns) -> dict[File, Ranges]:
    return {
        file: {name: form.safe(ranges.get(name, Range())) for name, form in columns.items()}
        for file, ranges in exact.items()
    }
