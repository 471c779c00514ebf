"""The commit after which no live file holds the rows, and the removal of the other files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Mask
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.metadata.indexes import Indexes
from hudi_flight_engine.metadata.partitions import other_partitions
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.services.clean import clean
from hudi_flight_engine.services.erase.blockers import check_at_rest, check_not_saved
from hudi_flight_engine.services.erase.keys import KeySet
from hudi_flight_engine.services.erase.search import Findings, Search
from hudi_flight_engine.services.erase.stored import StoredFile, stored_files
from hudi_flight_engine.timeline.commits import Counts
from hudi_flight_engine.timeline.files import list_folders
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan
from hudi_flight_engine.write.target import WriteTarget


@dataclass(frozen=True)
class Erasure:
    target: WriteTarget
    findings: Findings
    committed: list[StoredFile]
    """The data files that hold the rows, and that only a clean may delete."""
    loose: list[StoredFile]
    """Change logs, and what failed writes left."""

    @classmethod
    def prepare(cls, target: WriteTarget, search: Search, *, dry_run: bool = False) -> "Erasure":
        state = target.snapshot.state
        listed = list_folders(state.storage)
        check_at_rest(target.context, state, dry_run=dry_run)
        findings = search.run(target, stored_files(listed))

        index = state.files_in(listed)
        known = {file.path for partition in index.partitions for file in index.of(partition)}
        check_not_saved(state, index, {file.path for file in findings.holders})
        committed = [file for file in findings.holders if file.path in known]
        loose = [file for file in findings.holders if file.path not in known]
        return cls(target, findings, committed, loose)

    def plan(self) -> WritePlan:
        target, doomed = self.target, self.findings.doomed
        slices = {one.group: one for one in target.snapshot.all_slices()}
        groups = {
            file.group
            for file in self.findings.holders
            if file.group in slices and _is_part_of(file, slices[file.group])
        }
        rewritten = [slices[group] for group in sorted(groups)]
        edits = [
            FileGroupEdit(
                *one.group, one, outdated=partial(_has, doomed, one.partition), logs_changes=False
            )
            for one in rewritten
        ]
        deletes = sum(target.runtime.map(partial(_count, target, doomed), rewritten))
        # Indexes cannot be searched. A commit drops those that will not be built anew.
        config, schema = target.config, target.schema
        kept = Indexes.of(target.context.storage, config, schema, schema).names
        is_needed = bool(self.committed or other_partitions(config, kept))
        return WritePlan("DELETE", edits, Counts(deletes=deletes), even_if_empty=is_needed)

    def remove_files(self, context: TableContext, commit: str | None) -> None:
        """`commit` carried the plan out: just now, or before a failure cut the erasure short."""
        live = {file.path for one in Snapshot(context.current()).all_slices() for file in one.files}
        context.storage.delete(file.path for file in self.loose)
        old = [one for one in self.committed if one.name.instant < (commit or "")]
        old = [one for one in old if one.path not in live]
        # Even with nothing found, a clean that was cut short may have left other versions.
        if up_to := commit if old else context.current().history.earliest_retained:
            clean(context, retain_commits=1, up_to=up_to)
        _check_gone(context, old)


def _is_part_of(file: StoredFile, current: FileSlice) -> bool:
    """Spark's listings also give a slice its change logs, and the logs of failed writes."""
    if isinstance(file.name, LogName) and file.name.instant >= current.base_instant:
        return True
    return any(file.path == one.path for one in current.files)


def _has(doomed: KeySet, partition: str, rows: pa.Table) -> Mask:
    return doomed.has(partition, rows[RECORD_KEY])


def _count(target: WriteTarget, doomed: KeySet, one: FileSlice) -> int:
    pieces = open_slice(target.reader, one, [RECORD_KEY])
    return sum(int(_has(doomed, one.partition, rows).sum()) for piece in pieces for rows in piece)


def _check_gone(context: TableContext, files: Sequence[StoredFile]) -> None:
    present = {one.path for one in stored_files(list_folders(context.storage))} if files else ()
    for file in files:
        if file.path in present:
            raise ConflictError(
                f"the rows are deleted, but a write or savepoint that began meanwhile keeps "
                f"{file.path}; erase them again"
            )
