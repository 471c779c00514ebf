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
    "unsupported",
    "stray_file",
    "missing_partition_marker",
    "metadata_table",
    "wrong_positions",
    "duplicate_key",
    "future_commit",
]

MAX_FINDINGS_PER_KIND = 100


@dataclass(frozen=True)
class Finding:
    """One fault that a verification found."""

    kind: FindingKind
    message: str
    path: str | None = None
    """A file or a partition, relative to the table."""
    key: str | None = None


@dataclass(frozen=True)
class Verification:
    """The result of verifying a table. It is `ok` if nothing was found."""

    ok: bool
    findings: tuple[Finding, ...]
    """The first hundred findings of each kind."""
    totals: Mapping[str, int]
    """How many there are of each kind that was found."""
    num_files: int = 0
    num_rows: int = 0
    """How many rows of the latest snapshot were read."""
    warnings: tuple[str, ...] = ()
    """What could not be checked."""

    @classmethod
    def of_unreadable_table(cls, error: CorruptError) -> "Verification":
        return cls(False, (Finding("unreadable", str(error)),), {"unreadable": 1})


class ReportBuilder:
    """Collects the findings of a verification that is under way."""

    def __init__(self) -> None:
        self.num_files = 0
        self.num_rows = 0
        self._findings: list[Finding] = []
        self._totals = Counter[str]()
        self._warnings: dict[str, None] = {}

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._totals[finding.kind] += 1
            if self._totals[finding.kind] <= MAX_FINDINGS_PER_KIND:
                self._findings.append(finding)

    def count_unlisted(self, kind: FindingKind, count: int) -> None:
        """Add findings to the totals without listing them."""
        self._totals += {kind: count}

    def warn(self, message: str) -> None:
        if len(self._warnings) < MAX_FINDINGS_PER_KIND:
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
