"""The files of a load: found, unpacked, and readable more than once."""

import bz2
import glob
import gzip
import lzma
import os
import re
import shutil
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import pyarrow as pa

from hudi_flight_tools.load.errors import LoadError
from hudi_flight_tools.load.folders import files_in, is_data, partition_of, partition_types

_READ_FAILURES = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_WORKBOOK = "it is a workbook or another office document; save the sheet as CSV"


@dataclass(eq=False)
class Source:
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
def open_sources(patterns: Sequence[str]) -> Iterator[list[Source]]:
    """Each file once, in the order given. What a pipe brings is kept in a temporary file."""
    names = {os.path.abspath(name): name for pattern in patterns for name in _matches(pattern)}
    if not names:
        raise LoadError(f"there is no file with data in {', '.join(patterns)}")
    with TemporaryDirectory(prefix="hudi-flight-") as scratch:
        sources = [_source(name, Path(scratch, str(n))) for n, name in enumerate(names.values())]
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


def _source(name: str, copy: Path) -> Source:
    if name != "-" and os.path.isfile(name):
        return Source(name, Path(name), partition_of(name))
    label = "standard input" if name == "-" else name
    try:
        with ExitStack() as stack:
            pipe = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            shutil.copyfileobj(pipe, stack.enter_context(copy.open("wb")), 1 << 20)
    except OSError as error:
        raise LoadError(f"{label} cannot be copied to a temporary file: {error.strerror}") from None
    return Source(label, copy)
