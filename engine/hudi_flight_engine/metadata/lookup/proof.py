"""When `record_index` names every file group that holds a key.

It has one place for a key, but an insert that did not look may have put a key in two. While that
insert is in the index's logs, the older place shows too. A compaction forgets it, so ours say
whether they can vouch that there was none.
"""

from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.metadata.keys import RECORD_INDEX
from hudi_flight_engine.metadata.lookup.coverage import Coverage, Logged, coverage_of
from hudi_flight_engine.metadata.lookup.partition import IndexPartition
from hudi_flight_engine.metadata.view import View
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.history import TableHistory

TRUSTED = "hoodie.flight.record.index.trusted"

DISTINCT = "hudi.flight.keys.distinct"
_SPELLED = "hudi.flight.keys.spelled"
_COMPACTIONS = ("COMPACT", "LOG_COMPACT")


def unlisted_groups(config: TableConfig, coverage: Coverage) -> set[tuple[str, str]] | None:
    """The file groups that may hold keys which the index does not show. None is any of them."""
    if not (_is_vouched_for(coverage) or config.flag(TRUSTED)):
        return None
    lacking = [one.commit for one in coverage.logged if one.records < _new_rows(one.commit)]
    # Spark may take a deleted key that returns for an update. Until a compaction, the logs tell.
    foreign = [one.commit for one in coverage.logged if not _is_safe_merge(config, one.commit)]
    compacted = [one.commit for one in coverage.logged if one.commit.operation in _COMPACTIONS]
    return _groups(lacking) | (_groups(foreign) & _groups(compacted))


def keys_follow_columns(config: TableConfig, coverage: Coverage, history: TableHistory) -> bool:
    """Whether every record key is what its row's key columns spell, which Spark does not keep."""
    return config.flag(TRUSTED) or _only_we_wrote(coverage, history)


def compaction_extra(view: View, config: TableConfig, history: TableHistory) -> dict[str, str]:
    """For the commit of a compaction that is about to begin. Needs the table's lock."""
    if RECORD_INDEX not in config.metadata_partitions:
        return {}
    try:
        index = IndexPartition(view, history.timeline, RECORD_INDEX)
        coverage = coverage_of(index, history, history.timeline)
    except (CorruptError, UnsupportedError):
        return {}
    if coverage is None or not _is_vouched_for(coverage):
        return {}
    claims = {
        DISTINCT: all(_keeps_distinct(config, one) for one in coverage.logged),
        _SPELLED: _only_we_wrote(coverage, history),
    }
    return {name: "true" for name, holds in claims.items() if holds}


def _is_vouched_for(coverage: Coverage) -> bool:
    """Spark's build fails on a key that is there twice, and ours then says so."""
    claim = coverage.basis.extra.get(DISTINCT) if coverage.basis else None
    return claim == "true" or (claim is None and not coverage.is_compacted)


def _only_we_wrote(coverage: Coverage, history: TableHistory) -> bool:
    if coverage.basis and _SPELLED in coverage.basis.extra:
        return all(one.commit.is_ours or one.commit.is_service for one in coverage.logged)
    commits = list(map(history.commit, history.timeline.commits.values()))
    start = history.timeline.commits.get(history.timeline.start)
    is_whole = start is not None and history.commit(start).is_first
    return is_whole and all(one.is_ours or one.is_service for one in commits)


def _keeps_distinct(config: TableConfig, logged: Logged) -> bool:
    """Our writes refuse to put a key in a second place."""
    commit = logged.commit
    is_table_wide = config.global_keys or not config.partition_by
    looked = commit.is_ours or commit.is_service or (is_table_wide and commit.operation == "UPSERT")
    is_listed = logged.records >= _new_rows(commit) and _is_safe_merge(config, commit)
    return is_listed and (looked or not _new_rows(commit))


def _is_safe_merge(config: TableConfig, commit: CommitMetadata) -> bool:
    """What Spark's logs do to a key may be settled only when they are read."""
    return commit.is_ours or commit.is_service or not config.merge_on_read


def _new_rows(commit: CommitMetadata) -> int:
    """Those that came into a file group. A compaction counts the rows of logs among them."""
    if commit.operation in _COMPACTIONS:
        return 0
    return sum(stat.num_inserts for stat in commit.stats)


def _groups(commits: list[CommitMetadata]) -> set[tuple[str, str]]:
    return {group for commit in commits for group in commit.groups}
