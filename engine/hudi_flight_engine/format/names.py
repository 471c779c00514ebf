"""The names of data files."""

import re
from typing import NamedTuple

PARTITION_MARKER = ".hoodie_partition_metadata"
MARKER_FOLDER = ".hoodie/.temp"

_BASE = re.compile(r"([^_.][^_]*)_(\d+-\d+-\d+)_(\d+)\.(parquet|orc|hfile|lance)")
_LOG = re.compile(r"\.([^_]+)_(\d+)\.log\.(\d+)(?:_(\d+-\d+-\d+))?")
_OUR_TOKEN = re.compile(r"(\d{8})-0-(\d{1,9})")


class BaseName(NamedTuple):
    file_id: str
    instant: str
    token: str = "0-0-0"
    extension: str = "parquet"

    @property
    def written_at(self) -> str:
        return self.instant

    def __str__(self) -> str:
        return f"{self.file_id}_{self.token}_{self.instant}.{self.extension}"


class LogName(NamedTuple):
    file_id: str
    instant: str
    """The writing commit from table version 8 on; before that, the slice's base instant."""
    version: int = 1
    token: str = "0-0-0"

    def __str__(self) -> str:
        token = f"_{self.token}" if self.token else ""
        return f".{self.file_id}_{self.instant}.log.{self.version}{token}"

    @property
    def written_at(self) -> str:
        """The instant that made the log, where its name tells. Otherwise, an earlier one."""
        match = _OUR_TOKEN.fullmatch(self.token)
        return match[1] + match[2].zfill(9) if match else self.instant

    @property
    def order(self) -> tuple[str, int, str]:
        """Logs apply in this order."""
        return self.instant, self.version, self.token


def log_token(instant: str) -> str:
    """For a version 6 log, whose name does not otherwise tell which instant wrote it.

    Hudi wants three 32-bit numbers. Its own first one, a task's index, is never as high as a date.
    """
    return f"{instant[:8]}-0-{int(instant[8:])}"


def parse_file_name(name: str) -> BaseName | LogName | None:
    """None for anything that holds no rows of the table, such as a change log."""
    if match := _BASE.fullmatch(name):
        return BaseName(match[1], match[3], match[2], match[4])
    if match := _LOG.fullmatch(name):
        return LogName(match[1], match[2], int(match[3]), match[4] or "")
    return None


def parse_change_log_name(name: str) -> LogName | None:
    """A file for Hudi's change data capture."""
    parsed = parse_file_name(name.removesuffix(".cdc")) if name.endswith(".cdc") else None
    return parsed if isinstance(parsed, LogName) else None
