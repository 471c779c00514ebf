"""A server's settings, and how they are read from flags, variables and a TOML file.

Each setting is one field of `Settings`. Its flag, its variable, its key in the file and its line
of help all follow from that field. This module imports nothing heavy, since `--help` is made
from it.
"""

import ipaddress
import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from types import MappingProxyType
from typing import Any

_VARIABLE_PREFIX = "HUDI_FLIGHT_"
_TYPO_SIMILARITY = 0.85
"""An unknown variable that is this similar to a setting's is taken for a typo."""
_MIN_MEMORY_LIMIT = 16 << 20
_MAX_INTEGER = 2**63 - 1
_MAX_SECONDS = 10**9
_MAX_DAYS = 100_000
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])(I?))?B?")


class SettingError(ValueError):
    """The configuration cannot be used."""


# Parsers of values. Each takes text, or a value as TOML or Python gives it. No message repeats a
# mapping, since it may hold secrets.


def _parse_text(value: object) -> str:
    if isinstance(value, str | os.PathLike) and value != "":
        return str(value)
    raise SettingError("expected some text")


def _parse_cache_dir(value: object) -> str:
    return "off" if value == "" else _parse_text(value)


def _parse_bool(value: object) -> bool:
    if (parsed := _BOOLEANS.get(str(value).lower())) is None:
        raise SettingError(f"expected true or false, not {value!r}")
    return parsed


def _parse_seconds(value: object) -> float:
    with suppress(ValueError):
        if (number := float(str(value))) >= 0.01:
            return min(number, _MAX_SECONDS)  # threads cannot wait for ever
    raise SettingError(f"expected a number of seconds of at least 0.01, not {value!r}")


def _parse_days(value: object) -> float:
    with suppress(ValueError):
        if (number := math.inf if str(value).lower() == "forever" else float(str(value))) > 0:
            return number if number <= _MAX_DAYS else math.inf
    raise SettingError(f'expected a number of days above 0, or "forever", not {value!r}')


def _choice_parser(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).lower()) not in choices:
            raise SettingError(f"expected one of {', '.join(choices)}, not {value!r}")
        return word

    return parse


def _integer_parser(low: int, high: int = _MAX_INTEGER) -> Callable[[object], int]:
    def parse(value: object) -> int:
        with suppress(ValueError):
            if low <= (number := int(str(value))) <= high:
                return number
        bounds = f"from {low} to {high}" if high < _MAX_INTEGER else f"of at least {low}"
        raise SettingError(f"expected a whole number {bounds}, not {value!r}")

    return parse


def size_parser(minimum: str) -> Callable[[object], int]:
    """Make a parser of sizes such as `512MiB` or `2GB`, which returns a number of bytes."""

    def parse(value: object) -> int:
        if (size := _size_in_bytes(value)) < _size_in_bytes(minimum):
            raise SettingError(
                f"expected a size of at least {minimum}, such as 512MiB or 2GB, not {value!r}"
            )
        return size

    return parse


def _size_in_bytes(value: object) -> int:
    """Return -1 for what is not a size."""
    if not (match := _SIZE.fullmatch(str(value).strip().upper())):
        return -1
    number, prefix, is_binary = match.groups()
    power = "KMGT".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def _parse_options(value: object) -> Mapping[str, str]:
    """Parse storage options. A value that is not text becomes JSON, as the engine takes it."""
    entries = _parse_mapping(value).items()
    return MappingProxyType(
        {key: one if isinstance(one, str) else json.dumps(one, default=str) for key, one in entries}
    )


def _parse_locations(value: object) -> Mapping[str, str]:
    entries = _parse_mapping(value).items()
    if not all(name and isinstance(uri, str | os.PathLike) and uri for name, uri in entries):
        raise SettingError("expected a folder or a URI for each name")
    return MappingProxyType({name: str(uri) for name, uri in entries})


def _parse_mapping(value: object) -> Mapping[str, object]:
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value or "{}")
    if not isinstance(value, Mapping):
        raise SettingError('expected names with values: a TOML table, or JSON like {"name": "…"}')
    return value


_parse_port = _integer_parser(0, 65535)
_parse_count = _integer_parser(1)
_parse_size = size_parser("1KiB")


# The settings


def _setting(default: object, parse: Callable[[object], object], metavar: str, help: str) -> Any:
    """Declare a setting. Its default is written as a user would write it."""
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help})


def _mapping_setting(flag: str, parse: Callable[[object], object], metavar: str, help: str) -> Any:
    """Declare a setting that has named entries, and whose flag is given once for each."""
    metadata = {"parse": parse, "metavar": metavar, "help": help, "flag": flag}
    return field(default_factory=dict, repr=False, metadata=metadata)  # it may hold secrets


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every setting of a server. Making it parses text, and refuses what is wrong or unsafe."""

    warehouse: str = _setting(
        MISSING,
        _parse_text,
        "WAREHOUSE",
        "A folder, made if it is missing, or an s3://, gs://, az:// or abfs:// URI.",
    )
    host: str = _setting("127.0.0.1", _parse_text, "HOST", "The address to listen on.")
    port: int = _setting(8815, _parse_port, "PORT", "0 picks a free port.")
    http_port: int | None = _setting(
        None, _parse_port, "PORT", "Serve the tables as an Iceberg REST catalog, at /iceberg."
    )
    iceberg_dir: str | None = _setting(
        None,
        _parse_text,
        "FOLDER",
        "A folder or a URI for the Iceberg files of tables that the server may not write to.",
    )
    tables: Mapping[str, str] = _mapping_setting(
        "--table", _parse_locations, "NAME=URI", "Also serve a table from elsewhere."
    )
    storage_options: Mapping[str, str] = _mapping_setting(
        "--storage-option", _parse_options, "KEY=VALUE", "An option of s3fs, gcsfs or adlfs."
    )
    export_roots: Mapping[str, str] = _mapping_setting(
        "--export-root", _parse_locations, "NAME=URI", "A folder that exports may be written in."
    )
    single_writer: bool = _setting(
        False,
        _parse_bool,
        "",
        "Promise that nothing else writes, to allow a store with no conditional writes.",
    )
    maintenance: bool = _setting(
        True, _parse_bool, "", "Compact, clean and archive in the background, or only when asked."
    )
    trash_days: float = _setting(
        7, _parse_days, "DAYS", "How long the trash keeps a dropped table, or forever."
    )
    memory_limit: int | None = _setting(
        None,
        _parse_size,
        "SIZE",
        "The budget for caches and calls, such as 2GiB. Default: half of the memory.",
    )
    cache_dir: str = _setting(
        "auto",
        _parse_cache_dir,
        "FOLDER",
        "Where to cache files from object stores, or off. auto is ~/.cache/hudi-flight.",
    )
    cache_size: int = _setting("10GiB", size_parser("0"), "SIZE", "The most that it may hold.")

    token_file: str | None = _setting(
        None, _parse_text, "FILE", "The users and their rights. Without it, all may do anything."
    )
    allow_anonymous: bool = _setting(
        False, _parse_bool, "", "Listen beyond loopback even with no token file."
    )
    allow_plaintext: bool = _setting(
        False, _parse_bool, "", "Take tokens beyond loopback even with no TLS."
    )
    tls_cert: str | None = _setting(None, _parse_text, "FILE", "The certificate chain, as PEM.")
    tls_key: str | None = _setting(None, _parse_text, "FILE", "Its private key, as PEM.")
    tls_client_ca: str | None = _setting(
        None, _parse_text, "FILE", "Admit only clients with a certificate from this authority."
    )

    metrics_port: int | None = _setting(
        None, _parse_port, "PORT", "Serve Prometheus metrics and readiness over HTTP."
    )
    health_port: int | None = _setting(None, _parse_port, "PORT", "Serve the gRPC health service.")
    log_level: str = _setting(
        "info", _choice_parser("debug", "info", "warning", "error"), "LEVEL", "From debug to error."
    )
    log_format: str = _setting("text", _choice_parser("text", "json"), "FORMAT", "text or json.")

    keepalive: float | None = _setting(
        None, _parse_seconds, "SECONDS", "Ping clients this often, for a proxy with an idle limit."
    )
    idle_timeout: float = _setting(
        120, _parse_seconds, "SECONDS", "The time after which a stalled call expires."
    )
    sql_timeout: float = _setting(
        600, _parse_seconds, "SECONDS", "The time that a SQL statement may run for."
    )
    transaction_timeout: float = _setting(
        3600, _parse_seconds, "SECONDS", "The time after which an idle transaction expires."
    )
    shutdown_timeout: float = _setting(
        25, _parse_seconds, "SECONDS", "The time that calls get to end after SIGTERM."
    )
    max_calls: int = _setting(
        1024, _parse_count, "N", "Calls at once, with open streams and followers."
    )
    max_request_size: int = _setting(
        "16MiB", _parse_size, "SIZE", "Of a ticket, command or action."
    )
    max_batch_size: int = _setting(
        "2GiB", _parse_size, "SIZE", "Of one uploaded batch, once decoded."
    )
    max_statement_length: int = _setting(
        1 << 20, _parse_count, "N", "Characters in a SQL statement."
    )
    max_filter_terms: int = _setting(
        500_000, _parse_count, "N", "Names and values in a filter or a SQL statement."
    )
    max_filter_depth: int = _setting(
        64, _integer_parser(1, 64), "N", "Brackets within brackets in a filter or a SQL statement."
    )
    max_columns: int = _setting(
        10_000, _parse_count, "N", "Columns of a table, with nested fields."
    )
    max_nesting: int = _setting(
        32, _integer_parser(1, 32), "N", "Structs, lists and maps within each other."
    )
    max_new_partitions: int = _setting(
        10_000, _parse_count, "N", "Partitions that one write may add."
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = _parse_setting(setting, getattr(self, setting.name), setting.name)
            object.__setattr__(self, setting.name, value)
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SettingError("--tls-cert and --tls-key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise SettingError("--tls-client-ca needs --tls-cert and --tls-key")
        if self.allow_anonymous and self.token_file:
            raise SettingError("give --token-file or --allow-anonymous, not both")
        if not (self.is_loopback or self.token_file or self.allow_anonymous):
            raise SettingError(
                f"whoever reaches {self.host} could read and change every table; "
                "give --token-file, or --allow-anonymous if that is intended"
            )
        if self.token_file and not (self.is_loopback or self.tls_cert or self.allow_plaintext):
            raise SettingError(
                f"tokens would reach {self.host} unencrypted; give --tls-cert and --tls-key, "
                "or --allow-plaintext if a proxy or the network protects them"
            )

    @property
    def url_host(self) -> str:
        """The host as a URL writes it, with brackets around an IPv6 address."""
        return f"[{self.host}]" if ":" in self.host and not self.host.startswith("[") else self.host

    @property
    def is_loopback(self) -> bool:
        return is_loopback_host(self.host)


_SETTINGS_BY_NAME = {setting.name: setting for setting in fields(Settings)}
_NAMES_BY_VARIABLE = {_VARIABLE_PREFIX + name.upper(): name for name in _SETTINGS_BY_NAME}


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def flag_name(setting: Field[Any]) -> str:
    return setting.metadata.get("flag") or "--" + setting.name.replace("_", "-")


def is_mapping(setting: Field[Any]) -> bool:
    return setting.default_factory is dict


def _parse_setting(setting: Field[Any], value: object, source: str) -> object:
    """Parse one value. `source` says where the user wrote it, for the error's message."""
    if setting.default is None and value in (None, ""):  # empty text turns such a setting off
        return None
    try:
        return setting.metadata["parse"](value)
    except SettingError as error:
        raise SettingError(f"{source}: {error}") from None


# Where settings come from

_GivenValue = tuple[str, object, str]
"""The name of a setting, its value, and where the user wrote it."""


def load_settings(
    flags: Mapping[str, object], environment: Mapping[str, str], file: str | None = None
) -> Settings:
    """Combine the three sources. A flag beats a variable, which beats the file.

    `flags` has the names of settings, with None for those not given. Mappings merge by entry.
    """
    file = environment.get(f"{_VARIABLE_PREFIX}CONFIG") if file is None else file
    given = (*_values_in_file(file), *_values_in_variables(environment), *_values_in_flags(flags))
    values: dict[str, Any] = {}
    for name, raw, source in given:
        setting = _SETTINGS_BY_NAME[name]
        value: Any = _parse_setting(setting, raw, source)
        values[name] = {**values.get(name, {}), **value} if is_mapping(setting) else value
    if "warehouse" not in values:
        raise SettingError(
            f"give a warehouse: as an argument, {_VARIABLE_PREFIX}WAREHOUSE or in --config"
        )
    settings = Settings(**values)
    if settings.memory_limit and settings.memory_limit < _MIN_MEMORY_LIMIT:  # a forgotten unit
        raise SettingError("--memory-limit: expected a size of at least 16MiB, such as 2GiB")
    return settings


def _values_in_file(path: str | None) -> Iterator[_GivenValue]:
    if not path:
        return
    for key, value in parse_toml(read_file(path, "--config"), path).items():
        name = key.replace("-", "_")
        if name not in _SETTINGS_BY_NAME:
            nearest = get_close_matches(name.lower(), _SETTINGS_BY_NAME, n=1)
            advice = f'did you mean "{nearest[0]}"?' if nearest else "serve --help lists them"
            raise SettingError(f'{path}: unknown setting "{key}"; {advice}')
        yield name, value, f'{path}: "{key}"'


def _values_in_variables(environment: Mapping[str, str]) -> Iterator[_GivenValue]:
    for variable, value in environment.items():
        # Kubernetes sets HUDI_FLIGHT_PORT=tcp://… for a service called hudi-flight.
        if not variable.startswith(_VARIABLE_PREFIX) or value.startswith("tcp://"):
            continue
        if variable in _NAMES_BY_VARIABLE:
            yield _NAMES_BY_VARIABLE[variable], value, variable
            continue
        # Clients have variables with this prefix too, so only a near miss is refused.
        name = variable.removeprefix(_VARIABLE_PREFIX).lower()
        for nearest in get_close_matches(name, _SETTINGS_BY_NAME, n=1, cutoff=_TYPO_SIMILARITY):
            meant = _VARIABLE_PREFIX + nearest.upper()
            raise SettingError(f"unknown variable {variable}; did you mean {meant}?")


def _values_in_flags(flags: Mapping[str, object]) -> Iterator[_GivenValue]:
    for name, value in flags.items():
        if value is not None:
            yield name, value, flag_name(_SETTINGS_BY_NAME[name])


def read_file(path: str, flag: str) -> bytes:
    """Read a file that a setting names. `flag` names that setting in the error."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise SettingError(f"{flag}: cannot read {path}: {error.strerror}") from None


def parse_toml(content: bytes, path: str) -> dict[str, Any]:
    """Parse a file that may hold secrets, so an error says only where the fault is."""
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        position = str(error).rpartition("(")[2].rstrip(")")
        raise SettingError(f"{path} is not valid TOML {position}") from None
