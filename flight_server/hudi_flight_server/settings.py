"""The server's settings."""

import ipaddress
import json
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

# TODO fold into a docstring (config.values):
# The kinds of value that a setting takes, as text or as TOML and Python give them.
#
# No message repeats a map, since it may hold secrets.


_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_LONGEST_SECONDS = 10**9


class SettingError(ValueError):
    """The configuration cannot be used."""


def parse_text(value: object) -> str:
    if isinstance(value, str | os.PathLike) and value != "":
        return str(value)
    raise SettingError("expected some text")


def parse_bool(value: object) -> bool:
    if (found := _TRUTHS.get(str(value).lower())) is None:
        raise SettingError(f"expected true or false, not {value!r}")
    return found


def choice_parser(*choices: str) -> Callable[[object], str]:
    def choice(value: object) -> str:
        if (word := str(value).lower()) not in choices:
            raise SettingError(f"expected one of {', '.join(choices)}, not {value!r}")
        return word

    return choice


def integer_parser(least: int, most: int = 2**63 - 1) -> Callable[[object], int]:
    def whole_number(value: object) -> int:
        with suppress(ValueError):
            if least <= (number := int(str(value))) <= most:
                return number
        wanted = f"from {least} to {most}" if most < 2**63 - 1 else f"of at least {least}"
        raise SettingError(f"expected a whole number {wanted}, not {value!r}")

    return whole_number


def parse_seconds(value: object) -> float:
    with suppress(ValueError):
        if (number := float(str(value))) >= 0.01:
            return min(number, _LONGEST_SECONDS)  # threads cannot wait for ever
    raise SettingError(f"expected a number of seconds of at least 0.01, not {value!r}")


def size_parser(least: str) -> Callable[[object], int]:
    def size(value: object) -> int:
        if (count := _bytes(value)) < _bytes(least):
            raise SettingError(
                f"expected a size of at least {least}, such as 512MiB or 2GB, not {value!r}"
            )
        return count

    return size


def _bytes(value: object) -> int:
    pattern = r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])(I?))?B?"
    if not (match := re.fullmatch(pattern, str(value).strip().upper())):
        return -1
    power = "KMGT".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_options(value: object) -> Mapping[str, str]:
    """A value that is not text becomes JSON, as the engine takes storage options."""
    entries = _entries(value).items()
    return MappingProxyType(
        {key: one if isinstance(one, str) else json.dumps(one, default=str) for key, one in entries}
    )


def parse_locations(value: object) -> Mapping[str, str]:
    entries = _entries(value)
    if not all(
        name and isinstance(one, str | os.PathLike) and one for name, one in entries.items()
    ):
        raise SettingError("expected a folder or a URI for each name")
    return MappingProxyType({name: str(one) for name, one in entries.items()})


def _entries(value: object) -> Mapping[str, object]:
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value or "{}")
    if not isinstance(value, Mapping):
        raise SettingError('expected names with values: a TOML table, or JSON like {"name": "…"}')
    return value


_PORT = integer_parser(0, 65535)
_COUNT = integer_parser(1)
_SIZE = size_parser("1KiB")


def _setting(default: object, parse: Callable[[object], object], metavar: str, help: str) -> Any:
    """The default is written as a user would write it."""
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help})


def _map(flag: str, parse: Callable[[object], object], metavar: str, help: str) -> Any:
    about = {"parse": parse, "metavar": metavar, "help": help, "flag": flag}
    return field(default_factory=dict, repr=False, metadata=about)  # it may hold secrets


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Values are checked, and text is parsed, when it is made."""

    warehouse: str = _setting(
        MISSING,
        parse_text,
        "WAREHOUSE",
        "A folder, made if it is missing, or an s3://, gs://, az:// or abfs:// URI.",
    )
    host: str = _setting("127.0.0.1", parse_text, "HOST", "The address to listen on.")
    port: int = _setting(8815, _PORT, "PORT", "0 picks a free port.")
    tables: Mapping[str, str] = _map(
        "--table", parse_locations, "NAME=URI", "Also serve a table from elsewhere."
    )
    storage_options: Mapping[str, str] = _map(
        "--storage-option", parse_options, "KEY=VALUE", "An option of s3fs, gcsfs or adlfs."
    )
    export_roots: Mapping[str, str] = _map(
        "--export-root", parse_locations, "NAME=URI", "A folder that exports may be written in."
    )
    single_writer: bool = _setting(
        False,
        parse_bool,
        "",
        "Promise that nothing else writes, to allow a store with no conditional writes.",
    )
    maintenance: bool = _setting(
        True, parse_bool, "", "Compact, clean and archive in the background, or only when asked."
    )
    memory_limit: int | None = _setting(
        None,
        _SIZE,
        "SIZE",
        "The budget for caches and calls, such as 2GiB. Default: half of the memory.",
    )

    token_file: str | None = _setting(
        None, parse_text, "FILE", "The users and their rights. Without it, all may do anything."
    )
    allow_anonymous: bool = _setting(
        False, parse_bool, "", "Listen beyond loopback even with no token file."
    )
    allow_plaintext: bool = _setting(
        False, parse_bool, "", "Take tokens beyond loopback even with no TLS."
    )
    tls_cert: str | None = _setting(None, parse_text, "FILE", "The certificate chain, as PEM.")
    tls_key: str | None = _setting(None, parse_text, "FILE", "Its private key, as PEM.")
    tls_client_ca: str | None = _setting(
        None, parse_text, "FILE", "Admit only clients with a certificate from this authority."
    )

    metrics_port: int | None = _setting(
        None, _PORT, "PORT", "Serve Prometheus metrics and readiness over HTTP."
    )
    health_port: int | None = _setting(None, _PORT, "PORT", "Serve the gRPC health service.")
    log_level: str = _setting(
        "info", choice_parser("debug", "info", "warning", "error"), "LEVEL", "From debug to error."
    )
    log_format: str = _setting("text", choice_parser("text", "json"), "FORMAT", "text or json.")

    idle_timeout: float = _setting(
        120, parse_seconds, "SECONDS", "The time after which a stalled call expires."
    )
    sql_timeout: float = _setting(
        600, parse_seconds, "SECONDS", "The time that a SQL statement may run for."
    )
    shutdown_timeout: float = _setting(
        25, parse_seconds, "SECONDS", "The time that calls get to end after SIGTERM."
    )
    max_calls: int = _setting(1024, _COUNT, "N", "Calls at once, with open streams and followers.")
    max_request_size: int = _setting("16MiB", _SIZE, "SIZE", "Of a ticket, command or action.")
    max_batch_size: int = _setting("2GiB", _SIZE, "SIZE", "Of one uploaded batch, once decoded.")
    max_statement_length: int = _setting(1 << 20, _COUNT, "N", "Characters in a SQL statement.")
    max_filter_terms: int = _setting(
        500_000, _COUNT, "N", "Names and values in a filter or a SQL statement."
    )
    max_filter_depth: int = _setting(
        64, integer_parser(1, 64), "N", "Brackets within brackets in a filter or a SQL statement."
    )
    max_columns: int = _setting(10_000, _COUNT, "N", "Columns of a table, with nested fields.")
    max_nesting: int = _setting(
        32, integer_parser(1, 32), "N", "Structs, lists and maps within each other."
    )
    max_new_partitions: int = _setting(10_000, _COUNT, "N", "Partitions that one write may add.")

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
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"


def flag_name(setting: Field[Any]) -> str:
    return setting.metadata.get("flag") or "--" + setting.name.replace("_", "-")


def is_mapping(setting: Field[Any]) -> bool:
    return setting.default_factory is dict


def _parse_setting(setting: Field[Any], value: object, source: str) -> object:
    """Empty text turns off a setting that is off by default."""
    if setting.default is None and value in (None, ""):
        return None
    try:
        return setting.metadata["parse"](value)
    except SettingError as error:
        raise SettingError(f"{source}: {error}") from None


_PREFIX = "HUDI_FLIGHT_"
_SETTINGS = {setting.name: setting for setting in fields(Settings)}
_VARIABLES = {_PREFIX + name.upper(): name for name in _SETTINGS}
_SURELY_A_TYPO = 0.85
_LEAST_MEMORY = 16 << 20

_Given = Iterator[tuple[str, object, str]]
"""The name of each setting, its value, and where the user wrote it."""


def load_settings(
    flags: Mapping[str, object], environment: Mapping[str, str], file: str | None = None
) -> Settings:
    """`flags` has the names of settings, and None for those not given. Maps merge by entry."""
    file = environment.get(f"{_PREFIX}CONFIG") if file is None else file
    chosen: dict[str, Any] = {}
    for name, given, source in (*_in_file(file), *_in_environment(environment), *_in_flags(flags)):
        value: Any = _parse_setting(_SETTINGS[name], given, source)
        chosen[name] = {**chosen.get(name, {}), **value} if is_mapping(_SETTINGS[name]) else value
    if "warehouse" not in chosen:
        raise SettingError(f"give a warehouse: as an argument, {_PREFIX}WAREHOUSE or in --config")
    settings = Settings(**chosen)
    if (settings.memory_limit or _LEAST_MEMORY) < _LEAST_MEMORY:  # surely a forgotten unit
        raise SettingError("--memory-limit: expected a size of at least 16MiB, such as 2GiB")
    return settings


def read_file(path: str, flag: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise SettingError(f"{flag}: cannot read {path}: {error.strerror}") from None


def parse_toml(content: bytes, path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        # Only the place, since the rest of the message may quote a secret.
        place = str(error).rpartition("(")[2].rstrip(")")
        raise SettingError(f"{path} is not valid TOML {place}") from None


def _in_file(path: str | None) -> _Given:
    if not path:
        return
    for key, value in parse_toml(read_file(path, "--config"), path).items():
        name = key.replace("-", "_")
        if name not in _SETTINGS:
            nearest = get_close_matches(name.lower(), _SETTINGS, n=1)
            advice = f'did you mean "{nearest[0]}"?' if nearest else "serve --help lists them"
            raise SettingError(f'{path}: unknown setting "{key}"; {advice}')
        yield name, value, f'{path}: "{key}"'


def _in_environment(environment: Mapping[str, str]) -> _Given:
    """Clients have variables with this prefix too, so only a near miss is refused."""
    for variable, value in environment.items():
        # Kubernetes sets HUDI_FLIGHT_PORT=tcp://… for a service called hudi-flight.
        if not variable.startswith(_PREFIX) or value.startswith("tcp://"):
            continue
        if variable in _VARIABLES:
            yield _VARIABLES[variable], value, variable
            continue
        name = variable.removeprefix(_PREFIX).lower()
        for nearest in get_close_matches(name, _SETTINGS, n=1, cutoff=_SURELY_A_TYPO):
            meant = _PREFIX + nearest.upper()
            raise SettingError(f"unknown variable {variable}; did you mean {meant}?")


def _in_flags(flags: Mapping[str, object]) -> _Given:
    for name, value in flags.items():
        if value is not None:
            yield name, value, flag_name(_SETTINGS[name])
