"""The partition folders of the timestamp key generator, which formats a column as a date or time.

Its settings are Joda-Time patterns such as `yyyy/MM/dd`, and Java's names of zones. The end of this
module implements the part of those that partition paths use.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.keygen.generator_types import time_setting
from hudi_flight_engine.keygen.java_text import Codes, distinct_values
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.columns import Chunked

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLI_NANOS = 10**6
_QUARTER_HOUR_MILLIS = 900_000
_DAY_MILLIS = 86_400_000
_UNIT_NANOS = {
    "MILLISECONDS": 10**6,
    "SECONDS": 10**9,
    "MICROSECONDS": 10**3,
    "NANOSECONDS": 1,
    "MINUTES": 60 * 10**9,
    "HOURS": 3600 * 10**9,
    "DAYS": 86_400 * 10**9,
}
_TYPE_UNITS = {
    "UNIX_TIMESTAMP": "SECONDS",
    "EPOCHMILLISECONDS": "MILLISECONDS",
    "EPOCHMICROSECONDS": "MICROSECONDS",
}

# The custom generator records neither format nor zone. Only a path that shows the hour
# can prove the zone, so coarser formats are tried for date columns alone.
_HOURLY_GUESSES = ("yyyy/MM/dd/HH", "yyyy-MM-dd/HH", "yyyy-MM-dd-HH", "yyyy-MM-dd HH", "yyyyMMddHH")
_DAILY_GUESSES = ("yyyy/MM/dd", "yyyy-MM-dd", "yyyyMMdd")

_TOKEN = re.compile(r"([A-Za-z])\1*|'[^']*'|.", re.DOTALL)
_SUPPORTED = re.compile(r"yyyy|YYYY|MM?|dd?|HH?|hh?|mm?|ss?|S{1,9}|ZZ?|'[^']+'|[^A-Za-z']")
_OFFSET = re.compile(r"([+-])([01]?\d|2[0-3])(?::?([0-5]\d))?")
_FIELDS = {
    "y": "year",
    "Y": "year",
    "M": "month",
    "d": "day",
    "H": "hour",
    "h": "hour",
    "m": "minute",
    "s": "second",
}
_STEP_MILLIS = {"H": 3_600_000, "h": 3_600_000, "m": 60_000, "s": 1000, "S": 1}


def possible_time_levels(
    config: TableConfig, name: str, data_type: pa.DataType
) -> list[_EpochLevel] | list[_DateStringLevel]:
    """Return every reading of the column that the table's settings allow, the likeliest first."""
    parser = config.text("hoodie.keygen.datetime.parser.class", "HoodieDateTimeParser")
    if not parser.endswith("HoodieDateTimeParser"):
        raise UnsupportedError(
            f"the time parser {parser} is Java code, which cannot run here; write this table with "
            "Spark"
        )
    declared = time_setting(config, "output.dateformat")
    zone = _zone(config, "output")
    if pa.types.is_string(data_type):
        formats = time_setting(config, "input.dateformat")
        if not (declared and formats):
            return []
        inputs = tuple(
            _JodaPattern.compile(text.strip()) for text in formats.split(",") if text.strip()
        )
        return [
            _DateStringLevel(
                name, _JodaPattern.compile(declared), zone, inputs, _zone(config, "input")
            )
        ]
    guesses = _DAILY_GUESSES if pa.types.is_date32(data_type) else _HOURLY_GUESSES
    return [
        _EpochLevel(name, _JodaPattern.compile(text), zone or UTC, _UNIT_NANOS[unit])
        for text in ([declared] if declared else guesses)
        for unit in _units(config, data_type)
    ]


def _zone(config: TableConfig, side: str) -> tzinfo | None:
    name = time_setting(config, "timezone") or time_setting(config, f"{side}.timezone")
    return _parse_zone(name) if name else None


def _units(config: TableConfig, data_type: pa.DataType) -> list[str]:
    """Return the units that the column's numbers may be in."""
    if pa.types.is_timestamp(data_type):
        return ["MICROSECONDS"]
    if pa.types.is_date32(data_type):
        return ["DAYS"]
    if pa.types.is_boolean(data_type) or pa.types.is_binary(data_type):
        return []
    declared = time_setting(config, "timestamp.type")
    scalar_unit = time_setting(config, "timestamp.scalar.time.unit").upper()
    if declared == "SCALAR":
        scalar_unit = scalar_unit or "SECONDS"
    unit = _TYPE_UNITS.get(declared, scalar_unit)
    # Spark often leaves the unit out of the table's properties.
    return [unit] if unit in _UNIT_NANOS else list(_UNIT_NANOS)


@dataclass(frozen=True)
class _EpochLevel:
    """A level of folders made from a count of units since 1970: a number, date or timestamp."""

    name: str
    output: _JodaPattern
    zone: tzinfo
    unit_nanos: int

    def texts(self, column: Chunked) -> tuple[list[str], Codes]:
        if pa.types.is_date32(column.type):
            column = column.cast(pa.int32())
        # Hudi files a null under the number one.
        one: Any = pa.scalar(1)
        ticks = column.cast(pa.int64(), safe=False).fill_null(one)
        step = self._step_millis()
        try:
            periods, codes = distinct_values(
                pa.chunked_array([self._millis(ticks).to_numpy() // step])
            )
            starts = [
                _EPOCH + timedelta(milliseconds=n * step) for n in periods.to_numpy().tolist()
            ]
            return [self.output.format(start.astimezone(self.zone)) for start in starts], codes
        except (OverflowError, pa.ArrowInvalid):
            raise InvalidRequestError(
                f'the partition column "{self.name}" must lie in the years 1 to 9999'
            ) from None

    def _millis(self, ticks: Chunked) -> Chunked:
        if self.unit_nanos < _MILLI_NANOS:
            return pc.divide(ticks, pa.scalar(_MILLI_NANOS // self.unit_nanos))
        return pc.multiply_checked(ticks, pa.scalar(self.unit_nanos // _MILLI_NANOS))

    def _step_millis(self) -> int:
        """Return a period whose rows all share a folder, so that it is formatted only once."""
        offset = self.zone.utcoffset(None)
        shift = _QUARTER_HOUR_MILLIS if offset is None else offset // timedelta(milliseconds=1)
        return math.gcd(self.output.step_millis, shift)


@dataclass(frozen=True)
class _DateStringLevel:
    """A level of folders made by parsing a string as a time, and formatting it again."""

    name: str
    output: _JodaPattern
    output_zone: tzinfo | None
    inputs: tuple[_JodaPattern, ...]
    input_zone: tzinfo | None

    def texts(self, column: Chunked) -> tuple[list[str], Codes]:
        values, codes = distinct_values(column)
        start = _EPOCH + timedelta(milliseconds=1)
        for_null = self.inputs[0].format(
            start.astimezone(self.input_zone or self.output_zone or UTC)
        )
        texts = [for_null if text is None else text for text in values.to_pylist()]
        return [self._reformat(text) for text in texts], codes

    def _reformat(self, text: str) -> str:
        moment = next(filter(None, (pattern.parse(text) for pattern in self.inputs)), None)
        if moment is None or not 1 < moment.year < 9999:
            raise InvalidRequestError(
                f'the partition column "{self.name}" holds {text!r}, '
                "which does not fit the table's time format"
            )
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=self.input_zone or UTC)
        zone = self.output_zone or self.input_zone or moment.tzinfo
        return self.output.format(moment.astimezone(zone))


# Joda-Time's patterns and Java's zones


@dataclass(frozen=True)
class _JodaPattern:
    """A Joda-Time pattern, which formats and parses times."""

    tokens: tuple[str, ...]

    @classmethod
    def compile(cls, text: str) -> _JodaPattern:
        tokens = tuple(match[0] for match in _TOKEN.finditer(text))
        for token in tokens:
            if not _SUPPORTED.fullmatch(token):
                raise UnsupportedError(
                    f'"{token}" in the partition time format "{text}" is not supported; write this '
                    "table with Spark"
                )
        return cls(tokens)

    @property
    def step_millis(self) -> int:
        """The longest period within which the text cannot change."""
        return min(_STEP_MILLIS.get(token[0], _DAY_MILLIS) for token in self.tokens)

    def format(self, moment: datetime) -> str:
        return "".join(_format_token(token, moment) for token in self.tokens)

    def parse(self, text: str) -> datetime | None:
        """Parse a time, which is naive unless the text has an offset. None if it does not match."""
        match = self._regex.fullmatch(text)
        if match is None:
            return None
        found = dict(zip((token[0] for token in self.tokens), match.groups(), strict=True))
        parts = {"year": 1970, "month": 1, "day": 1}
        parts |= {field: int(found[letter]) for letter, field in _FIELDS.items() if letter in found}
        if "h" in found:
            parts["hour"] %= 12
        parts["microsecond"] = int(found.get("S", "").ljust(3, "0")[:3]) * 1000
        zone = (_fixed_zone(found["Z"]) or UTC) if "Z" in found else None
        try:
            return datetime(**parts, tzinfo=zone)
        except ValueError:
            return None

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile("".join(f"({_token_regex(token)})" for token in self.tokens), re.ASCII)


def _format_token(token: str, moment: datetime) -> str:
    letter, width = token[0], len(token)
    if letter == "h":
        return f"{moment.hour % 12 or 12:0{width}}"
    if letter in _FIELDS:
        return f"{getattr(moment, _FIELDS[letter]):0{width}}"
    if letter == "S":
        return f"{moment.microsecond // 1000:03}".ljust(width, "0")[:width]
    if letter == "Z":
        offset = moment.strftime("%z")
        return offset if width == 1 else f"{offset[:3]}:{offset[3:]}"
    return token.strip("'")


def _token_regex(token: str) -> str:
    letter = token[0]
    if letter in "yY":
        return r"\d{4}"
    if letter in _FIELDS:
        return r"\d\d?"
    if letter == "S":
        return rf"\d{{1,{len(token)}}}"
    if letter == "Z":
        return r"Z|[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?"
    return re.escape(token.strip("'"))


def _parse_zone(name: str) -> tzinfo:
    if name in ("UTC", "GMT"):
        return UTC
    if name.startswith("GMT") and (fixed := _fixed_zone(name.removeprefix("GMT"))):
        return fixed
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UnsupportedError(
            f'the partition time zone "{name}" is not known; give it by a name such as '
            "Europe/Oslo, or as GMT+01:00"
        ) from None


def _fixed_zone(offset: str) -> tzinfo | None:
    match = _OFFSET.fullmatch(offset)
    if match is None:
        return None
    span = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
    return timezone(-span if match[1] == "-" else span)
