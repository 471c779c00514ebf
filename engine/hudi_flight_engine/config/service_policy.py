"""The properties that steer the table services: compaction, clustering, cleaning and archival.

They have Hudi's names. Where Hudi has renamed one, the old name works too.
"""

from contextlib import suppress
from dataclasses import dataclass

from hudi_flight_engine.config.table_config import ADOPTED, TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError

INLINE_COMPACTION = "hoodie.compact.inline"

_BY_COMMITS = "KEEP_LATEST_COMMITS"
_BY_HOURS = "KEEP_LATEST_BY_HOURS"
_DELTA_COMMITS = "hoodie.compact.inline.max.delta.commits"


@dataclass(frozen=True)
class Retention:
    """How much history the cleaner keeps: so many commits or hours, whichever is more."""

    commits: int
    hours: float

    def __post_init__(self) -> None:
        if self.commits < 1:
            raise InvalidRequestError("at least one commit must be retained")
        if not 0 <= self.hours <= 1e6:
            raise InvalidRequestError("the hours to retain must be between 0 and a million")

    @classmethod
    def from_config(cls, config: TableConfig) -> "Retention":
        policy = config.text(_cleaner_property(config, "policy"), _BY_COMMITS).upper()
        if policy not in (_BY_COMMITS, _BY_HOURS):
            raise UnsupportedError(f"cleaning with {_cleaner_property(config, 'policy')}={policy}")
        # By commits alone, a fast stream would erase the past under running reads.
        commits, hours = (1, 24) if policy == _BY_HOURS else (10, 1)
        return cls(
            config.number(_cleaner_property(config, "commits.retained"), commits),
            config.number(_cleaner_property(config, "hours.retained"), hours),
        )

    @property
    def policy(self) -> str:
        """The name of the cleaning policy, as a clean records it."""
        return _BY_HOURS if self.commits == 1 and self.hours else _BY_COMMITS


@dataclass(frozen=True)
class ServicePolicy:
    """Which services background maintenance runs for a table, and when."""

    compacts: bool
    delta_commits: int
    """The least number of deltacommits between compactions."""
    compacts_all: bool
    """Whether the table asks for compaction by count of commits, however little it saves."""
    clusters: bool
    cleans: bool
    archives: bool
    min_commits: int
    """How many commits archival leaves on the active timeline."""
    max_commits: int
    """With more active commits than this, archival is due."""
    archives_beyond_savepoint: bool

    @classmethod
    def from_config(cls, config: TableConfig) -> "ServicePolicy":
        inline = config.flag(INLINE_COMPACTION)
        in_background = config.flag("hoodie.datasource.compaction.async.enable", default=True)
        min_commits = max(2, config.number("hoodie.keep.min.commits", 20))
        return cls(
            compacts=config.merge_on_read and (inline or in_background),
            delta_commits=max(1, config.number(_DELTA_COMMITS, 5)),
            compacts_all=inline or bool(config.text(_DELTA_COMMITS)),
            clusters=config.flag("hoodie.clustering.async.enabled", default=True),
            cleans=config.flag("hoodie.clean.automatic", default=True),
            archives=config.flag("hoodie.archive.automatic", default=True),
            min_commits=min_commits,
            max_commits=max(
                min_commits, config.number("hoodie.keep.max.commits", min_commits + 10)
            ),
            archives_beyond_savepoint=config.flag("hoodie.archive.beyond.savepoint"),
        )


def check_service_properties(config: TableConfig) -> None:
    """Refuse a senseless value when it is set, rather than when a service first needs it."""
    ServicePolicy.from_config(config)
    if config.text(ADOPTED, "true").lower() not in ("true", "false"):
        raise InvalidRequestError(f'{ADOPTED} must be "true" or "false"')
    with suppress(UnsupportedError):  # Spark may be the one that cleans
        Retention.from_config(config)


def _cleaner_property(config: TableConfig, name: str) -> str:
    new, old = f"hoodie.clean.{name}", f"hoodie.cleaner.{name}"
    return old if config.text(old) and not config.text(new) else new
