"""The part of Joda-Time's patterns and Java's zone names that partition paths use."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.runtime.cache import cached_property

_TOKEN = re.compile(r"([A-Za-z])\1*|'[^']*'|.", re.DOTALL)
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
_DAY_MILLIS = 86_400_000
_SUPPORTED = re.compile(r"yyyy|YYYY|MM?|dd?|HH?|hh?|mm?|ss?|S{1,9}|ZZ?|'[^']+'|[^A-Za-z']")


@dataclass(frozen=True)
class Pattern:
    tokens: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "Pattern":
        tokens = tuple(match[0] for match in _TOKEN.finditer(text))
        for token in tokens:
            if not _SUPPORTED.fullmatch(token):
                raise UnsupportedError(f'"{token}" in the partition time format "{text}"')
        return cls(tokens)

    @property
    def step_millis(self) -> int:
        """The longest period within which the text cannot change."""
        return min(_STEP_MILLIS.get(token[0], _DAY_MILLIS) for token in self.tokens)

    def format(self, moment: datetime) -> str:
        return "".join(_format_token(token, moment) for token in self.tokens)

    def parse(self, text: str) -> datetime | None:
        """Naive unless the text has an offset; None if it does not fit the pattern."""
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


def zone_named(name: str) -> tzinfo:
    if name in ("UTC", "GMT"):
        return UTC
    if name.startswith("GMT") and (fixed := _fixed_zone(name.removeprefix("GMT"))):
        return fixed
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UnsupportedError(f'the partition time zone "{name}"') from None


def _fixed_zone(offset: str) -> tzinfo | None:
    match = _OFFSET.fullmatch(offset)
    if match is None:
        return None
    span = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
    return timezone(-span if match[1] == "-" else span)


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
