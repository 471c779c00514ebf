"""Partition folders that the timestamp key generator derives from a column."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.keygen.columns import Codes, Column, distinct
from hudi_flight_engine.keygen.joda import Pattern, zone_named
from hudi_flight_engine.keygen.kinds import time_setting

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLI_NANOS = 10**6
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
_QUARTER_HOUR_MILLIS = 900_000

# The custom generator records neither format nor zone. Only a path that shows the hour
# can prove the zone, so coarser formats are tried for date columns alone.
_HOURLY_GUESSES = ("yyyy/MM/dd/HH", "yyyy-MM-dd/HH", "yyyy-MM-dd-HH", "yyyy-MM-dd HH", "yyyyMMddHH")
_DAILY_GUESSES = ("yyyy/MM/dd", "yyyy-MM-dd", "yyyyMMdd")


@dataclass(frozen=True)
class EpochLevel:
    """From a count of units since 1970: a number, date or timestamp."""

    name: str
    output: Pattern
    zone: tzinfo
    unit_nanos: int

    def texts(self, column: Column) -> tuple[list[str], Codes]:
        if pa.types.is_date32(column.type):
            column = column.cast(pa.int32())
        # Hudi files a null under the number one.
        one: Any = pa.scalar(1)
        ticks = column.cast(pa.int64(), safe=False).fill_null(one)
        step = self._step_millis()
        try:
            periods, codes = distinct(pa.chunked_array([self._millis(ticks).to_numpy() // step]))
            starts = [
                _EPOCH + timedelta(milliseconds=n * step) for n in periods.to_numpy().tolist()
            ]
            return [self.output.format(start.astimezone(self.zone)) for start in starts], codes
        except (OverflowError, pa.ArrowInvalid):
            raise InvalidRequestError(
                f'the partition column "{self.name}" must lie in the years 1 to 9999'
            ) from None

    def _millis(self, ticks: Column) -> Column:
        if self.unit_nanos < _MILLI_NANOS:
            return pc.divide(ticks, pa.scalar(_MILLI_NANOS // self.unit_nanos))
        return pc.multiply_checked(ticks, pa.scalar(self.unit_nanos // _MILLI_NANOS))

    def _step_millis(self) -> int:
        """Rows within one such period share a folder, so it is formatted once for them all."""
        offset = self.zone.utcoffset(None)
        shift = _QUARTER_HOUR_MILLIS if offset is None else offset // timedelta(milliseconds=1)
        return math.gcd(self.output.step_millis, shift)


@dataclass(frozen=True)
class DateStringLevel:
    name: str
    output: Pattern
    output_zone: tzinfo | None
    inputs: tuple[Pattern, ...]
    input_zone: tzinfo | None

    def texts(self, column: Column) -> tuple[list[str], Codes]:
        values, codes = distinct(column)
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


def time_levels(
    config: TableConfig, name: str, kind: pa.DataType
) -> list[EpochLevel] | list[DateStringLevel]:
    """Every reading of the column that the table's settings allow, the likeliest first."""
    parser = config.text("hoodie.keygen.datetime.parser.class", "HoodieDateTimeParser")
    if not parser.endswith("HoodieDateTimeParser"):
        raise UnsupportedError(f"the time parser {parser}, which is Java code")
    declared = time_setting(config, "output.dateformat")
    zone = _zone(config, "output")
    if pa.types.is_string(kind):
        formats = time_setting(config, "input.dateformat")
        if not (declared and formats):
            return []
        inputs = tuple(Pattern.of(text.strip()) for text in formats.split(",") if text.strip())
        return [DateStringLevel(name, Pattern.of(declared), zone, inputs, _zone(config, "input"))]
    guesses = _DAILY_GUESSES if pa.types.is_date32(kind) else _HOURLY_GUESSES
    return [
        EpochLevel(name, Pattern.of(text), zone or UTC, _UNIT_NANOS[unit])
        for text in ([declared] if declared else guesses)
        for unit in _units(config, kind)
    ]


def _zone(config: TableConfig, side: str) -> tzinfo | None:
    name = time_setting(config, "timezone") or time_setting(config, f"{side}.timezone")
    return zone_named(name) if name else None


def _units(config: TableConfig, kind: pa.DataType) -> list[str]:
    if pa.types.is_timestamp(kind):
        return ["MICROSECONDS"]
    if pa.types.is_date32(kind):
        return ["DAYS"]
    if pa.types.is_boolean(kind) or pa.types.is_binary(kind):
        return []
    declared = time_setting(config, "timestamp.type")
    scalar_unit = time_setting(config, "timestamp.scalar.time.unit").upper()
    if declared == "SCALAR":
        scalar_unit = scalar_unit or "SECONDS"
    unit = _TYPE_UNITS.get(declared, scalar_unit)
    # Spark often leaves the unit out of the table's properties.
    return [unit] if unit in _UNIT_NANOS else list(_UNIT_NANOS)
