"""The file slices of two snapshots, side by side."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.read.files.rows import RowReader
from hudi_flight_engine.timeline.slices import FileSlice

Group = tuple[str, str]
"""A partition path and a file id."""


@dataclass(frozen=True)
class Side:
    reader: RowReader
    slices: dict[Group, FileSlice]

    @classmethod
    def of(cls, reader: RowReader, slices: Iterable[FileSlice]) -> "Side":
        return cls(reader, {one.group: one for one in slices})

    def among(self, groups: Iterable[Group]) -> list[FileSlice]:
        return [self.slices[group] for group in groups if group in self.slices]


def has_changed(then: Side, now: Side, group: Group) -> bool:
    old, new = then.slices.get(group), now.slices.get(group)
    if not (old and new and [one.path for one in old.files] == [one.path for one in new.files]):
        return True
    # On HDFS, a log grows under the same name.
    return len(then.reader.blocks(old)) != len(now.reader.blocks(new))


def by_scope(config: TableConfig, groups: Iterable[Group]) -> dict[str, list[Group]]:
    """Sets of file groups, within each of which equal keys mean the same row."""
    scopes = defaultdict(list)
    for group in groups:
        scopes["" if config.global_keys else group[0]].append(group)
    return scopes
