"""What a verification reports."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from hudi_flight_engine.errors import CorruptError

FindingKind = Literal[
    "missing_file",
    "wrong_size",
    "unreadable",
    "stray_file",
    "missing_partition_marker",
    "metadata_table",
    "duplicate_key",
    "future_commit",
]

MOST_OF_A_KIND = 100


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    message: str
    path: str | None = None
    """A file or a partition, relative to the table."""
    key: str | None = None


@dataclass(frozen=True)
class Verification:
    ok: bool
    findings: tuple[Finding, ...]
    """The first hundred of each kind."""
    totals: Mapping[str, int]
    """How many there are of each kind that was found."""
    num_files: int = 0
    num_rows: int = 0
    """Those of the latest snapshot that were read."""
    warnings: tuple[str, ...] = ()
    """What could not be checked."""

    @classmethod
    def of_unreadable_table(cls, error: CorruptError) -> "Verification":
        return cls(False, (Finding("unreadable", str(error)),), {"unreadable": 1})


class ReportBuilder:
    """A verification under way."""

    def __init__(self) -> None:
        self.num_files = 0
        self.num_rows = 0
        self._findings: list[Finding] = []
        self._totals = Counter[str]()
        self._warnings: dict[str, None] = {}

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._totals[finding.kind] += 1
            if self._totals[finding.kind] <= MOST_OF_A_KIND:
                self._findings.append(finding)

    def count_unlisted(self, kind: FindingKind, count: int) -> None:
        self._totals += {kind: count}

    def warn(self, message: str) -> None:
        if len(self._warnings) < MOST_OF_A_KIND:
            self._warnings[message] = None

    def result(self) -> Verification:
        return Verification(
            ok=not self._findings,
            findings=tuple(self._findings),
            totals=dict(self._totals),
            num_files=self.num_files,
            num_rows=self.num_rows,
            warnings=tuple(self._warnings),
        )
