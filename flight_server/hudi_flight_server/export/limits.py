"""When an export starts a new file."""

import re

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server import settings
from hudi_flight_server.settings import SettingError

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


def bytes_of(max_size: int | str) -> int:
    try:
        return settings.size_parser("1KB")(max_size)
    except SettingError as error:
        raise InvalidRequestError(f'"max_size": {error}') from None


def seconds_of(timeout: float | str) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *([a-z]*)", str(timeout).strip())
    if match and match[2] in _SECONDS and (seconds := float(match[1]) * _SECONDS[match[2]]) >= 0.01:
        return seconds
    raise InvalidRequestError(
        f'"timeout": expected at least 10ms, such as 30s, 5min or 1h, not {timeout!r}'
    )
