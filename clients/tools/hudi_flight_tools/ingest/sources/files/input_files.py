"""The files of a load."""

import bz2
import codecs
import glob
import gzip
import json
import lzma
import os
import re
import shutil
import sys
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import IO, Any, TypeVar
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.spi import DEFAULT_PARTITION, Array, Mask, parse_type
from hudi_flight_server.core.export.hive import EMPTY_MARK, PARTITION_TYPES, partition_value_texts
from hudi_flight_tools.ingest.errors import LoadError
from hudi_flight_tools.ingest.options import FileFormat, FileOptions

_NO_DATA = re.compile(
    r"_(SUCCESS|(common_)?metadata|(started|committed)_\w+|temporary|_MACOSX)"
    r"|.*(_\$folder\$|\.crc)|\.DS_Store|Thumbs\.db|desktop\.ini|~\$.*"
)
_TABLE_LOG = re.compile(
    r"\.hoodie(_partition_metadata.*)?|_delta_log|.*\.metadata\.json|_spark_metadata"
)
_TYPES: tuple[pa.DataType, ...] = (
    *(pa.bool_(), pa.int64(), pa.float64()),
    *(pa.date32(), pa.timestamp("us")),
)


def is_data(path: str) -> bool:
    """Whether it is no marker, checksum or unfinished output of the program that wrote a folder."""
    return not any(map(_NO_DATA.fullmatch, PurePath(path).parts))


def files_in(folder: str) -> Iterator[str]:
    """Those at any depth that have data and are not hidden."""

    def refuse(error: OSError) -> None:
        raise LoadError(f"{error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if log := next(filter(_TABLE_LOG.fullmatch, folders + files), None):
            raise LoadError(
                f"{parent} belongs to a table, as {log} shows, so its files may hold old versions "
                "of rows; load an export of that table"
            )
        folders[:] = [name for name in folders if is_data(name) and name[0] != "."]
        for path in (os.path.join(parent, name) for name in files if name[0] != "."):
            is_empty = os.path.isfile(path) and not os.path.getsize(path)
            if is_data(os.path.basename(path)) and not is_empty:
                yield path


def partition_of(path: str) -> dict[str, str | None]:
    """The value that the path gives each column."""
    *folders, file = PurePath(os.path.normpath(path)).parts
    values: dict[str, str | None] = {}
    for label, _, text in (name.partition("=") for name in folders if "=" in name[1:]):
        try:
            name, value = (unquote(os.fsencode(each), errors="strict") for each in (label, text))
        except UnicodeError:
            raise LoadError(f"{path}: the name of a folder is not UTF-8") from None
        is_empty = EMPTY_MARK.format(label) in file.split(".")
        values[name] = value if text != DEFAULT_PARTITION else "" if is_empty else None
    return values


def partition_types(partitions: Sequence[dict[str, str | None]]) -> dict[str, pa.DataType]:
    """For each column, the first type that spells all its values just as the folders do."""
    texts = defaultdict(set)
    for partition in partitions:
        for name, value in partition.items():
            texts[name].add(value)
    return {name: _type_of(pa.array(list(some), pa.string())) for name, some in texts.items()}


def recorded_types(schema: pa.Schema) -> dict[str, pa.DataType]:
    """Those of the folders' columns, which an export records in its Parquet and Arrow files."""
    with suppress(ValueError, AttributeError, TypeError, HudiError):
        recorded = json.loads((schema.metadata or {}).get(PARTITION_TYPES, "{}"))
        return {name: parse_type(text) for name, text in recorded.items()}
    return {}


def _type_of(text: "pa.Array[pa.StringScalar]") -> pa.DataType:
    for kind in _TYPES if text.null_count < len(text) else ():
        with suppress(pa.ArrowInvalid):
            if partition_value_texts(text.cast(kind)) == text.to_pylist():
                return kind
    return pa.string()


_READ_FAILURES = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_WORKBOOK = "it is a workbook or another office document; save the sheet as CSV"


@dataclass(eq=False)
class InputFile:
    name: str
    path: Path
    partition: dict[str, str | None] = field(default_factory=dict)
    """The columns that its folders give, and their values."""
    partition_types: dict[str, pa.DataType] = field(default_factory=dict)
    position: int = 0
    """How many of the stored bytes have been read."""
    found: dict[str, str | int] = field(default_factory=dict)
    """What was detected, for the report."""
    notes: dict[str, str] = field(default_factory=dict)
    """What the user should know, once for each topic."""

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def at(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def note(self, topic: str, line: int, text: str) -> None:
        self.notes.setdefault(topic, f"{self.at(line)}: {text}")

    def blocks(self, size: int) -> Iterator[bytes]:
        """The unpacked bytes."""
        try:
            with self.path.open("rb") as stored, ExitStack() as stack:
                stream = self._unpacked(stored, stack)
                while block := stream.read(size):
                    self.position = stored.tell()
                    yield block
        except _READ_FAILURES as error:
            reason = getattr(error, "strerror", None) or f"it is damaged or cut short: {error}"
            raise LoadError(f"{self.name}: {reason}") from None

    def _unpacked(self, stored: IO[bytes], stack: ExitStack) -> Any:
        start = stored.read(10)
        stored.seek(0)
        if start.startswith(_OLD_WORKBOOK):
            raise LoadError(f"{self.name}: {_WORKBOOK}")
        if start.startswith(b"PK\x03\x04"):
            self.found["compression"] = "zip"
            return stack.enter_context(self._only_member(zipfile.ZipFile(stored)))
        for name, (magic, unpack) in _CODECS.items():
            if re.match(magic, start):
                self.found["compression"] = name
                return stack.enter_context(unpack(stored))
        return stored

    def _only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
        if {"[Content_Types].xml", "mimetype"} & set(names):
            raise LoadError(f"{self.name}: {_WORKBOOK}")
        if len(names) != 1:
            raise LoadError(f"{self.name}: the archive has {len(names)} files; unpack it first")
        try:
            return archive.open(names[0])
        except RuntimeError:
            raise LoadError(f"{self.name}: it is encrypted or oddly packed; unpack it") from None


def _by_arrow(codec: Any) -> Callable[[Any], Any]:
    return lambda stored: pa.CompressedInputStream(stored, codec)


_CODECS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh\d(1AY&SY|\x17rE8P\x90)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd", _by_arrow("zstd")),
    "lz4": (rb"\x04\x22\x4d\x18", _by_arrow("lz4")),
}


@contextmanager
def open_input_files(patterns: Sequence[str]) -> Iterator[list[InputFile]]:
    """Each file once, in the order given. What a pipe brings is kept in a temporary file."""
    names = {os.path.abspath(name): name for pattern in patterns for name in _matches(pattern)}
    if not names:
        raise LoadError(f"there is no file with data in {', '.join(patterns)}")
    with TemporaryDirectory(prefix="hudi-flight-") as scratch:
        sources = [
            _input_file(name, Path(scratch, str(n))) for n, name in enumerate(names.values())
        ]
        types = partition_types([source.partition for source in sources])
        for source in sources:
            source.partition_types = types
        yield sources


def _matches(pattern: str) -> list[str]:
    """A shell may have expanded a glob, so markers are passed over even where they are named."""
    if pattern == "-" or os.path.exists(pattern):
        names = [pattern] * is_data(os.path.basename(pattern.rstrip("/")))
    elif found := glob.glob(os.path.expanduser(pattern), recursive=True):
        # Of the folders that a glob matches, only partitions are meant to be entered.
        meant = (one for one in found if "=" in Path(one).name or not os.path.isdir(one))
        names = list(filter(is_data, meant))
    else:
        hint = "; only local files can be loaded, or - for a pipe" if "://" in pattern else ""
        raise LoadError(f"no file matches {pattern}{hint}")
    return sorted(
        file for name in names for file in (files_in(name) if os.path.isdir(name) else [name])
    )


def _input_file(name: str, copy: Path) -> InputFile:
    if name != "-" and os.path.isfile(name):
        return InputFile(name, Path(name), partition_of(name))
    label = "standard input" if name == "-" else name
    try:
        with ExitStack() as stack:
            pipe = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            shutil.copyfileobj(pipe, stack.enter_context(copy.open("wb")), 1 << 20)
    except OSError as error:
        raise LoadError(f"{label} cannot be copied to a temporary file: {error.strerror}") from None
    return InputFile(label, copy)


MOST_RECORD_BYTES = 64 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# What other code pages look like in cp1252: unused bytes, long runs, and signs inside words.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff](?:(?<=[\x81-\x83\x88\x8d\x8f\x90\x98\x9d])|(?<!\xa0)[\x80-\xff]{3}"
    rb"|(?<=[a-z][\x8a\x8c\x8e\x9f\xa5\xb9])"
    rb"|(?<=[A-Za-z][\x80\x84\x86\x87\x89\x9a\x9c\xa1-\xa4\xa7\xaf\xb1\xb3\xb6\xbc-\xbf\xf7])"
    rb"(?<!\x9c)[a-z\xe0-\xff])"
)
_NAME_IT = "pass --encoding, such as cp1252, cp1250, cp1251, mac-roman, shift-jis or gbk"


def count_lines(data: bytes) -> int:
    """How many lines end in it, with LF, CRLF or CR."""
    view = np.frombuffer(data, np.uint8)
    ends = view == ord("\n")
    if b"\r" in data:
        returns = view == ord("\r")
        returns[:-1] &= ~ends[1:]
        ends |= returns
    return int(np.count_nonzero(ends))


def marked_encoding(start: bytes) -> str | None:
    """By its byte order mark or, for UTF-16 with none, by where the zeros are."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0:200:2].count(0), start[1:200:2].count(0)
    if abs(even - odd) > len(start[:200]) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def text_blocks(source: InputFile, reading: FileOptions) -> Iterator[bytes]:
    """None is empty, none parts a character or a CRLF, and the last one ends a line."""
    blocks = source.blocks(reading.block_bytes)
    first = next(blocks, b"")
    decoder = _Decoder(source, marked_encoding(first) or reading.encoding)
    held = decoder.decode(first).removeprefix(codecs.BOM_UTF8)
    for block in chain(blocks, [b""]):
        text = decoder.decode(block)
        if not text or held.endswith(b"\r"):
            held += text
            continue
        if held:
            yield held
        held = text
    if held:
        yield held if held.endswith((b"\n", b"\r")) else held + b"\n"


class _Decoder:
    """With no encoding, it takes UTF-8, or cp1252 if the first bytes beyond ASCII are not that."""

    def __init__(self, source: InputFile, encoding: str | None) -> None:
        self._source = source
        self._is_open = encoding is None
        self._is_guess = False
        self._line = 1
        self._use(encoding or "utf-8")

    def decode(self, data: bytes) -> bytes:
        """No bytes mean the end."""
        is_plain = self._encoding in ("utf-8", "cp1252") and not self._codec.getstate()[0]
        text = data if is_plain and data.isascii() else self._recode(data)
        self._line += count_lines(text)
        return text

    def _use(self, encoding: str) -> None:
        self._encoding = self._source.found["encoding"] = encoding
        self._codec = codecs.getincrementaldecoder(encoding)()

    def _recode(self, data: bytes) -> bytes:
        if self._is_guess:
            self._check_western(data)
        try:
            text = self._codec.decode(data, final=not data)
        except UnicodeDecodeError as error:
            return self._recover(bytes(error.object), error.start)
        except UnicodeError as error:
            raise LoadError(f"{self._source.name}: {error}; {_NAME_IT}") from None
        self._is_open &= text.isascii()
        return text.encode()

    def _recover(self, data: bytes, start: int) -> bytes:
        line = self._line + count_lines(data[:start].decode(self._encoding, "replace").encode())
        problem = f"the byte 0x{data[start]:02X} is not {self._encoding}"
        if not (self._is_open and data[:start].isascii()):
            raise LoadError(
                f"{self._source.at(line)}: {problem}, which the text before it is; "
                f"mend the file, or {_NAME_IT}"
            )
        self._is_open, self._is_guess = False, True
        self._use("cp1252")
        self._source.note(
            "encoding", line, f"{problem}, so the file is read as cp1252; --encoding names another"
        )
        return self._recode(data)

    def _check_western(self, data: bytes) -> None:
        if odd := _NOT_WESTERN.search(data) or _UTF8_LETTER.search(data):
            place = self._source.at(self._line + count_lines(data[: odd.start()]))
            raise LoadError(
                f"{place}: the file is not UTF-8, nor does it look like cp1252; {_NAME_IT}"
            )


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
    source: InputFile
    format: FileFormat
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
