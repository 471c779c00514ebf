"""Every setting, once. Flags, variables and the keys of the file all follow from these fields."""

import ipaddress
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any

from hudi_flight_server.config import values
from hudi_flight_server.config.values import SettingError

_PORT = values.between(0, 65535)
_COUNT = values.between(1)
_SIZE = values.size_from("1KiB")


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
        values.text,
        "WAREHOUSE",
        "A folder, made if it is missing, or an s3://, gs://, az:// or abfs:// URI.",
    )
    host: str = _setting("127.0.0.1", values.text, "HOST", "The address to listen on.")
    port: int = _setting(8815, _PORT, "PORT", "0 picks a free port.")
    tables: Mapping[str, str] = _map(
        "--table", values.locations, "NAME=URI", "Also serve a table from elsewhere."
    )
    storage_options: Mapping[str, str] = _map(
        "--storage-option", values.options, "KEY=VALUE", "An option of s3fs, gcsfs or adlfs."
    )
    export_roots: Mapping[str, str] = _map(
        "--export-root", values.locations, "NAME=URI", "A folder that exports may be written in."
    )
    single_writer: bool = _setting(
        False,
        values.truth,
        "",
        "Promise that nothing else writes, to allow a store with no conditional writes.",
    )
    maintenance: bool = _setting(
        True, values.truth, "", "Compact, clean and archive in the background, or only when asked."
    )
    memory_limit: int | None = _setting(
        None,
        _SIZE,
        "SIZE",
        "The budget for caches and calls, such as 2GiB. Default: half of the memory.",
    )

    token_file: str | None = _setting(
        None, values.text, "FILE", "The users and their rights. Without it, all may do anything."
    )
    allow_anonymous: bool = _setting(
        False, values.truth, "", "Listen beyond loopback even with no token file."
    )
    allow_plaintext: bool = _setting(
        False, values.truth, "", "Take tokens beyond loopback even with no TLS."
    )
    tls_cert: str | None = _setting(None, values.text, "FILE", "The certificate chain, as PEM.")
    tls_key: str | None = _setting(None, values.text, "FILE", "Its private key, as PEM.")
    tls_client_ca: str | None = _setting(
        None, values.text, "FILE", "Admit only clients with a certificate from this authority."
    )

    metrics_port: int | None = _setting(
        None, _PORT, "PORT", "Serve Prometheus metrics and readiness over HTTP."
    )
    health_port: int | None = _setting(None, _PORT, "PORT", "Serve the gRPC health service.")
    log_level: str = _setting(
        "info", values.one_of("debug", "info", "warning", "error"), "LEVEL", "From debug to error."
    )
    log_format: str = _setting("text", values.one_of("text", "json"), "FORMAT", "text or json.")

    idle_timeout: float = _setting(
        120, values.seconds, "SECONDS", "The time after which a stalled call expires."
    )
    sql_timeout: float = _setting(
        600, values.seconds, "SECONDS", "The time that a SQL statement may run for."
    )
    shutdown_timeout: float = _setting(
        25, values.seconds, "SECONDS", "The time that calls get to end after SIGTERM."
    )
    max_calls: int = _setting(1024, _COUNT, "N", "Calls at once, with open streams and followers.")
    max_request_size: int = _setting("16MiB", _SIZE, "SIZE", "Of a ticket, command or action.")
    max_batch_size: int = _setting("2GiB", _SIZE, "SIZE", "Of one uploaded batch, once decoded.")
    max_statement_length: int = _setting(1 << 20, _COUNT, "N", "Characters in a SQL statement.")
    max_filter_terms: int = _setting(
        500_000, _COUNT, "N", "Names and values in a filter or a SQL statement."
    )
    max_filter_depth: int = _setting(
        64, values.between(1, 64), "N", "Brackets within brackets in a filter or a SQL statement."
    )
    max_columns: int = _setting(10_000, _COUNT, "N", "Columns of a table, with nested fields.")
    max_nesting: int = _setting(
        32, values.between(1, 32), "N", "Structs, lists and maps within each other."
    )
    max_new_partitions: int = _setting(10_000, _COUNT, "N", "Partitions that one write may add.")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = parsed(setting, getattr(self, setting.name), setting.name)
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
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"


def flag_of(setting: Field[Any]) -> str:
    return setting.metadata.get("flag") or "--" + setting.name.replace("_", "-")


def is_map(setting: Field[Any]) -> bool:
    return setting.default_factory is dict


def parsed(setting: Field[Any], value: object, source: str) -> object:
    """Empty text turns off a setting that is off by default."""
    if setting.default is None and value in (None, ""):
        return None
    try:
        return setting.metadata["parse"](value)
    except SettingError as error:
        raise SettingError(f"{source}: {error}") from None
