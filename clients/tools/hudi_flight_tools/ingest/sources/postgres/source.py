"""The source database: connections to it, and the slot and the publication that an ingest keeps."""

import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import namedtuple_row
from psycopg.sql import SQL, Identifier, Literal

from hudi_flight_engine.spi import Indices
from hudi_flight_tools.ingest.errors import IngestError

SourceConnection = psycopg.Connection[Any]

SESSION_SETTINGS = {
    # The text of a value must not depend on the database's or the user's settings.
    "DateStyle": "ISO",
    "TimeZone": "UTC",
    "IntervalStyle": "iso_8601",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "search_path": "pg_catalog",
    "row_security": "off",  # an error, where a policy would hide rows
    "default_transaction_isolation": "read committed",
    "synchronous_commit": "local",
    "jit": "off",  # compiling the query of the catalog would take longer than running it
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    # If our machine dies, the server lets go of the slot within a minute.
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "3",
}
ENCODING_ERRORS = (psycopg.errors.CharacterNotInRepertoire, psycopg.errors.UntranslatableCharacter)
_CONNECTION_DEFAULTS = {
    "fallback_application_name": "hudi-flight",
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
_OLDEST_VERSION = 13
_COMMENT_PREFIX = "hudi-flight ingest "
_PUBLISH_ALL = "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"
_MISPLACED_AT_SIGN = re.compile(r"\w+://([^/@]*@[^/?]*@|[^/@]*:[^/@]*/[^?]*@)")
_MISPLACED_PASSWORD = re.compile(r"(password|passwd|pwd)\s*[=:]|:.*@", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class PostgresOptions:
    """Which tables of which database to mirror, and when to commit and to stop."""

    uri: str = field(repr=False)
    tables: tuple[str, ...] = ("public.*",)
    slot: str | None = None
    copy_again: tuple[str, ...] = ()
    as_text: tuple[str, ...] = ()
    allow_lossy: bool = False
    stop_at_end: bool = False
    commit_seconds: float = 1.0


class SourceUnavailableError(IngestError):
    """The source cannot be used just now, as while it restarts. A later attempt may succeed."""


class Slot(NamedTuple):
    """The state of a replication slot. Positions in the log (LSNs) are numbers of bytes."""

    confirmed: int
    is_lost: bool
    """PostgreSQL has removed log that the slot still needed."""
    retained_bytes: int
    log_end: int


def format_lsn(position: int) -> str:
    return f"{position >> 32:X}/{position & 0xFFFFFFFF:X}"


def parse_lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


def parse_uri(uri: str) -> dict[str, Any]:
    """Return libpq's parameters. No error repeats the URI, since that may hold a password."""
    refusal = IngestError(
        "the URI is not like postgresql://USER:PASSWORD@HOST:PORT/DATABASE; "
        "in a password, write @ as %40, / as %2F and % as %25"
    )
    if _MISPLACED_AT_SIGN.match(uri):  # libpq would take a part of the password for the host
        raise refusal
    try:
        parameters = conninfo_to_dict(uri)
    except (psycopg.Error, UnicodeError):
        raise refusal from None
    if not re.fullmatch(r"[\d,]*", str(parameters.get("port", ""))):  # or for the port
        raise refusal
    for name, value in parameters.items():  # errors repeat any of them but a password
        if not name.endswith("password") and _MISPLACED_PASSWORD.search(str(value)):
            raise IngestError(
                f"the URI's {name} seems to hold a password; in a URI, put ? before the first "
                "parameter and & between them, or else use PGPASSWORD"
            )
    return _CONNECTION_DEFAULTS | parameters | {"client_encoding": "UTF8"}


@contextmanager
def translating_errors() -> Iterator[None]:
    """Turn the driver's errors into those of an ingest."""
    try:
        yield
    except psycopg.Error as error:
        text = " ".join(str(error).split())
        if isinstance(error, psycopg.errors.ConfigurationLimitExceeded):
            raise IngestError(f"PostgreSQL refuses: {text}") from None
        if isinstance(error, ENCODING_ERRORS):
            raise IngestError(
                f"PostgreSQL cannot send some text as UTF-8: {text}. Correct that text in the "
                "source. If it is in the log, also run `hudi-flight ingest postgres-remove`, "
                "and start anew with --copy-again '*'"
            ) from None
        if isinstance(error, psycopg.OperationalError):
            raise SourceUnavailableError(f"PostgreSQL is not available: {text}") from None
        raise IngestError(f"PostgreSQL refuses: {text}") from None


class Source:
    """A connection to the source for queries, which threads may share."""

    def __init__(self, uri: str, slot: str | None) -> None:
        self._parameters = parse_uri(uri)
        self._settings = dict(SESSION_SETTINGS)
        self.connection = self._connect()
        self.database = self.connection.info.dbname
        default = re.sub(r"[^a-z0-9_]", "_", f"hudi_flight_{self.database}".lower())[:63]
        self.name = slot or default
        """The name of both the slot and the publication."""

    def close(self) -> None:
        self.connection.close()

    def connect_for_replication(self) -> SourceConnection:
        return self._connect(replication="database")

    @property
    def has_unchecked_text(self) -> bool:
        """Whether the database takes any bytes for text."""
        return self.connection.info.parameter_status("server_encoding") == "SQL_ASCII"

    def connect_for_log(self) -> SourceConnection:
        """Connect for the stream, which has any unchecked text as it is.

        If PostgreSQL checked that, it would name no table, and could never get past a bad row.
        """
        encoding = "SQL_ASCII" if self.has_unchecked_text else "UTF8"
        return self._connect(replication="database", client_encoding=encoding)

    def query(self, text: Any, *parameters: object) -> list[Any]:
        """Run a statement, and return its rows as named tuples."""
        cursor = self.connection.execute(text, parameters or None)
        return cursor.fetchall() if cursor.description else []

    def lock(self) -> None:
        """Keep other ingests of this slot out, for as long as the connection lasts."""
        key = zlib.crc32(b"hudi-flight") << 31 ^ zlib.crc32(self.name.encode())
        if not self.query("SELECT pg_try_advisory_lock(%s) AS got", key)[0].got:
            raise SourceUnavailableError(f'another ingest is using the slot "{self.name}"')

    def find_problems(self) -> list[str]:
        """List what keeps this server and this user from replicating, each with its remedy."""
        if self.connection.info.server_version < _OLDEST_VERSION * 10_000:
            return [f"the server is older than PostgreSQL {_OLDEST_VERSION}"]
        (facts,) = self.query(
            """
            SELECT current_setting('wal_level') AS wal_level, pg_is_in_recovery() AS is_standby,
                current_setting('synchronous_standby_names') AS standbys,
                quote_ident(current_user) AS role, quote_ident(current_database()) AS database,
                has_database_privilege(current_database(), 'CREATE')
                    OR EXISTS (SELECT FROM pg_publication WHERE pubname = %s) AS may_publish,
                EXISTS (
                    SELECT FROM pg_roles
                    WHERE rolname = current_user AND (rolsuper OR rolreplication)
                        OR rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')
                ) AS may_replicate
            """,
            self.name,
        )
        checks = {
            f"wal_level is {facts.wal_level}; run ALTER SYSTEM SET wal_level = logical; "
            "and restart PostgreSQL": facts.wal_level == "logical",
            "the server is a standby; connect to its primary": not facts.is_standby,
            "synchronous_standby_names has *, so commits could wait for this ingest; "
            "list the standbys by name": "*" not in facts.standbys,
            f"the user may not replicate; run ALTER ROLE {facts.role} REPLICATION;": (
                facts.may_replicate
            ),
            "the user may not create a publication; "
            f"run GRANT CREATE ON DATABASE {facts.database} TO {facts.role};": facts.may_publish,
        }
        return [problem for problem, holds in checks.items() if not holds]

    def mark_log(self) -> int:
        """Return a position after every commit so far, which the stream is sure to reach.

        The end of the log may not be flushed for long, so this commits an empty message there.
        """
        (row,) = self.query("SELECT pg_logical_emit_message(true, 'hudi-flight', '')::text AS lsn")
        return parse_lsn(row.lsn)

    def find_invisible(self, transaction_ids: Indices) -> Indices:
        """Return those of some recent 32-bit ids whose transactions a query would not see yet."""
        if not len(transaction_ids):
            return transaction_ids
        (row,) = self.query("SELECT pg_current_snapshot()::text AS snapshot")
        _, next_id, running = row.snapshot.split(":")
        is_newer = (transaction_ids - int(next_id)) % 2**32 < 2**31
        running_ids = [int(one) % 2**32 for one in running.split(",") if one]
        invisible: Indices = transaction_ids[is_newer | np.isin(transaction_ids, running_ids)]
        return invisible

    # The slot

    def read_slot(self) -> Slot | None:
        rows = self.query(
            """
            SELECT database, plugin, wal_status, confirmed_flush_lsn - '0/0' AS confirmed,
                pg_current_wal_lsn() - restart_lsn AS retained,
                pg_current_wal_lsn() - '0/0' AS log_end
            FROM pg_replication_slots WHERE slot_name = %s
            """,
            self.name,
        )
        if not rows:
            return None
        (row,) = rows
        if (row.database, row.plugin) != (self.database, "pgoutput"):
            raise IngestError(f'the slot "{self.name}" has another use; name a new one with --slot')
        is_lost = row.wal_status == "lost"
        return Slot(int(row.confirmed or 0), is_lost, int(row.retained or 0), int(row.log_end))

    def create_slot(self) -> int:
        """Create the slot and return its position. It waits for the transactions that run."""
        create = "SELECT lsn::text FROM pg_create_logical_replication_slot(%s, 'pgoutput')"
        return parse_lsn(self.query(create, self.name)[0].lsn)

    def drop_slot(self) -> None:
        self.query("SELECT pg_drop_replication_slot(%s)", self.name)

    # The publication

    def read_owner(self) -> str | None:
        """Return the id of the mirror that the publication is for, or None if there is none."""
        rows = self.query(
            "SELECT obj_description(oid, 'pg_publication') AS comment FROM pg_publication "
            "WHERE pubname = %s",
            self.name,
        )
        if not rows:
            return None
        comment: str = rows[0].comment or ""
        if not comment.startswith(_COMMENT_PREFIX):
            raise IngestError(
                f'the publication "{self.name}" has another use; name a new one with --slot'
            )
        return comment.removeprefix(_COMMENT_PREFIX)

    def create_publication(self, owner: str) -> None:
        name, comment = Identifier(self.name), Literal(_COMMENT_PREFIX + owner)
        with self.connection.transaction():
            self.query(SQL("CREATE PUBLICATION {} WITH ({})").format(name, SQL(_PUBLISH_ALL)))
            self.query(SQL("COMMENT ON PUBLICATION {} IS {}").format(name, comment))

    def drop_publication(self) -> None:
        self.query(SQL("DROP PUBLICATION IF EXISTS {}").format(Identifier(self.name)))

    def publish(self, tables: Mapping[int, str]) -> None:
        """Make the publication hold all the changes of just these tables, given by their OIDs."""
        (options,) = self.query(
            "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot "
            "AS are_right FROM pg_publication WHERE pubname = %s",
            self.name,
        )
        if not options.are_right:
            self._alter_publication(f"SET ({_PUBLISH_ALL})")
        published = self.unpublish_others(tables)
        for oid, name in tables.items():
            if oid not in published:
                self._alter_publication(f"ADD TABLE ONLY {name}")

    def unpublish_others(self, oids: Collection[int]) -> set[int]:
        """Take out every other table, and any that is filtered. Return the tables that stay."""
        rows = self.query(
            """
            SELECT prrelid::bigint AS oid, prrelid::regclass::text AS name,
                coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NULL AS is_whole
            FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE pubname = %s
            """,
            self.name,
        )
        kept = {row.oid for row in rows if row.oid in oids and row.is_whole}
        for row in rows:
            if row.oid not in kept:
                self._alter_publication(f"DROP TABLE ONLY {row.name}")
        return kept

    def _alter_publication(self, change: str) -> None:
        # Others would queue behind a long wait for the table's lock, so give up and try later.
        with self.connection.transaction():
            self.query("SET LOCAL lock_timeout = '3s'")
            self.query(f'ALTER PUBLICATION "{self.name}" {change}')

    def _connect(self, **parameters: Any) -> SourceConnection:
        connection = psycopg.connect(
            autocommit=True, row_factory=namedtuple_row, **self._parameters | parameters
        )
        if parameters:  # a replication connection takes only the simple protocol
            connection.prepare_threshold = None
        try:
            # This one says where the point of a `money` is, so it stays as we first find it.
            if "lc_monetary" not in self._settings:
                self._settings["lc_monetary"] = connection.execute("SHOW lc_monetary").fetchall()[
                    0
                ][0]
            settings = (
                SQL("SET {} = {}").format(Identifier(name), Literal(value))
                for name, value in self._settings.items()
            )
            connection.execute(SQL("; ").join(settings))
        except BaseException:
            connection.close()
            raise
        return connection
