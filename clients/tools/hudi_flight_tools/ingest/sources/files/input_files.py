"""The files of a load: finding them, reading their bytes, and the chunks that they are read in.

A file is decompressed as it is read, and can be read as often as needed. A folder such as `shop=a`
in its path, as Hive, Spark and `export` write them, gives its rows a column and its value.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
import sys
import zipfile
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import IO
from urllib.parse import unquote

import filetype
import pyarrow as pa

from hudi_flight_engine.spi import DEFAULT_PARTITION, Array, Mask
from hudi_flight_server.core.export.writer import EMPTY_MARK, partition_value_texts
from hudi_flight_tools.ingest.errors import LoadError
from hudi_flight_tools.ingest.options import FileFormat

_MARKER_FILE = re.compile(
    r"_(SUCCESS|(common_)?metadata|(started|committed)_\w+|temporary|_MACOSX)"
    r"|.*(_\$folder\$|\.crc)|\.DS_Store|Thumbs\.db|desktop\.ini|~\$.*"
)
"""The markers, checksums and unfinished output that programs leave beside their data."""
_TABLE_LOG = re.compile(
    r"\.hoodie(_partition_metadata.*)?|_delta_log|.*\.metadata\.json|_spark_metadata"
)
_PARTITION_TYPES: tuple[pa.DataType, ...] = (
    *(pa.bool_(), pa.int64(), pa.float64()),
    *(pa.date32(), pa.timestamp("us")),
)
_COMPRESSIONS = {
    "gz": "gzip",
    "bz2": "bzip2",
    "xz": "xz",
    "zst": "zstd",
    "lz4": "lz4",
    "zip": "zip",
}
"""The names that users see, by the extension that `filetype` reports."""
_SIGNATURE_BYTES = 8192
_OFFICE_DOCUMENT = "it is a workbook or another office document; save the sheet as CSV"


@dataclass(eq=False)
class InputFile:
    """One file of a load, and what reading has found out about it."""

    name: str
    path: Path
    partition: dict[str, str | None] = field(default_factory=dict)
    """The columns that its folders give, and their values."""
    partition_types: dict[str, pa.DataType] = field(default_factory=dict)
    position: int = 0
    """How many of the stored bytes have been read, for the progress bar."""
    detected: dict[str, str | int] = field(default_factory=dict)
    """Its format, encoding, delimiter and the like, for the report."""
    notes: dict[str, str] = field(default_factory=dict)
    """What the user should know, once for each topic."""

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def at_line(self, line: int) -> str:
        """Name one of its lines, for a message."""
        return f"{self.name}, line {line}"

    def add_note(self, topic: str, line: int, text: str) -> None:
        self.notes.setdefault(topic, f"{self.at_line(line)}: {text}")

    def read_blocks(self, size: int) -> Iterator[bytes]:
        """Yield the decompressed bytes from the start, in blocks of this size."""
        try:
            with self.path.open("rb") as stored, self._decompress(stored) as stream:
                while block := stream.read(size):
                    self.position = stored.tell()
                    yield block
        except (LoadError, MemoryError):
            raise
        except Exception as error:  # the decompressors share no narrower class
            reason = getattr(error, "strerror", None) or f"it is damaged or cut short: {error}"
            raise LoadError(f"{self.name}: {reason}") from None

    def _decompress(self, stored: IO[bytes]) -> IO[bytes]:
        """Go by the content, since a pipe has no name."""
        start = stored.read(_SIGNATURE_BYTES)
        stored.seek(0)
        if filetype.is_document(start):
            raise LoadError(f"{self.name}: {_OFFICE_DOCUMENT}")
        kind = filetype.archive_match(start)
        if kind is None or kind.extension not in _COMPRESSIONS:
            return stored
        self.detected["compression"] = _COMPRESSIONS[kind.extension]
        if kind.extension == "zip":
            return self._open_only_member(zipfile.ZipFile(stored))
        from fsspec.compression import compr  # slow to import
        from fsspec.utils import compressions

        stream: IO[bytes] = compr[compressions[kind.extension]](stored, mode="rb")
        return stream

    def _open_only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
        if {"[Content_Types].xml", "mimetype"} & set(names):
            raise LoadError(f"{self.name}: {_OFFICE_DOCUMENT}")
        if len(names) != 1:
            raise LoadError(f"{self.name}: the archive has {len(names)} files; unpack it first")
        try:
            return archive.open(names[0])
        except RuntimeError:
            raise LoadError(f"{self.name}: it is encrypted or oddly packed; unpack it") from None


@contextmanager
def open_input_files(patterns: Sequence[str]) -> Iterator[list[InputFile]]:
    """Find the files that paths, folders and globs stand for, each once and in the order given.

    What comes from a pipe, such as `-`, is kept in a temporary file until the block ends.
    """
    names = {os.path.abspath(name): name for pattern in patterns for name in _expand(pattern)}
    if not names:
        raise LoadError(f"there is no file with data in {', '.join(patterns)}")
    with TemporaryDirectory(prefix="hudi-flight-") as scratch:
        files = [
            InputFile(name, Path(name), _parse_partition(name))
            if name != "-" and os.path.isfile(name)
            else _copy_pipe(name, Path(scratch, str(number)))
            for number, name in enumerate(names.values())
        ]
        types = _infer_partition_types(files)
        for file in files:
            file.partition_types = types
        yield files


def _expand(pattern: str) -> list[str]:
    """List a pattern's files. A shell may have expanded it, so even named markers are skipped."""
    if pattern == "-" or os.path.exists(pattern):
        names = [pattern] if _is_data(os.path.basename(pattern.rstrip("/"))) else []
    elif found := glob.glob(os.path.expanduser(pattern), recursive=True):
        # Of the folders that a glob matches, only partitions are meant to be entered.
        meant = (one for one in found if "=" in Path(one).name or not os.path.isdir(one))
        names = list(filter(_is_data, meant))
    else:
        hint = "; only local files can be loaded, or - for a pipe" if "://" in pattern else ""
        raise LoadError(f"no file matches {pattern}{hint}")
    return sorted(
        file for name in names for file in (_walk(name) if os.path.isdir(name) else [name])
    )


def _walk(folder: str) -> Iterator[str]:
    """Yield the files at any depth that have data and are not hidden."""

    def fail(error: OSError) -> None:
        raise LoadError(f"{error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if log := next(filter(_TABLE_LOG.fullmatch, folders + files), None):
            raise LoadError(
                f"{parent} belongs to a table, as {log} shows, so its files may hold old versions "
                "of rows; load an export of that table"
            )
        folders[:] = [name for name in folders if _is_data(name) and name[0] != "."]
        for path in (os.path.join(parent, name) for name in files if name[0] != "."):
            is_empty = os.path.isfile(path) and not os.path.getsize(path)
            if _is_data(os.path.basename(path)) and not is_empty:
                yield path


def _is_data(path: str) -> bool:
    return not any(map(_MARKER_FILE.fullmatch, PurePath(path).parts))


def _copy_pipe(name: str, copy: Path) -> InputFile:
    label = "standard input" if name == "-" else name
    try:
        with ExitStack() as stack:
            pipe = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            shutil.copyfileobj(pipe, stack.enter_context(copy.open("wb")), 1 << 20)
    except OSError as error:
        raise LoadError(f"{label} cannot be copied to a temporary file: {error.strerror}") from None
    return InputFile(label, copy)


def _parse_partition(path: str) -> dict[str, str | None]:
    """Return the value that the folders of a path give each column."""
    *folders, file = PurePath(os.path.normpath(path)).parts
    values: dict[str, str | None] = {}
    for label, _, text in (name.partition("=") for name in folders if "=" in name[1:]):
        try:
            name, value = (unquote(os.fsencode(each), errors="strict") for each in (label, text))
        except UnicodeError:
            raise LoadError(f"{path}: the name of a folder is not UTF-8") from None
        # Hive puts "" and null in the same folder. An export marks the former in the file's name.
        is_empty = EMPTY_MARK.format(label) in file.split(".")
        values[name] = value if text != DEFAULT_PARTITION else "" if is_empty else None
    return values


def _infer_partition_types(files: Sequence[InputFile]) -> dict[str, pa.DataType]:
    texts = defaultdict(set)
    for file in files:
        for name, value in file.partition.items():
            texts[name].add(value)
    return {name: _infer_type(pa.array(list(some), pa.string())) for name, some in texts.items()}


def _infer_type(text: pa.Array[pa.StringScalar]) -> pa.DataType:
    """Return the first type that spells every value just as its folder does, so `007` is text."""
    for kind in _PARTITION_TYPES if text.null_count < len(text) else ():
        with suppress(pa.ArrowInvalid):
            if partition_value_texts(text.cast(kind)) == text.to_pylist():
                return kind
    return pa.string()


# What the reader of every format gives: some rows of a file, as the file has them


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

    def read_literals(self, column: RawColumn) -> Array | None:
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
