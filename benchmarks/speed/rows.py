"""The rows of the report: which figures stand side by side, and the targets."""

from dataclasses import dataclass, field

from benchmarks.speed.inputs import CLIENTS, GROWTH, WIDE_COLUMNS, data_set_specs
from benchmarks.speed.workload import SECTIONS

OURS, HUDI_RS, FLIGHT = "hudi-flight", "hudi-rs", "Flight + Parquet"
SIDES = {
    OURS: ("ours",),
    HUDI_RS: ("hudi-rs", "hudi-rs-bare"),
    "Spark": ("spark",),
    "delta-rs": ("delta",),
    FLIGHT: ("flight",),
}
_DEFAULT_HUDI_RS = "hudi-rs at its defaults"
_CONTENDERS = SIDES | {_DEFAULT_HUDI_RS: ("hudi-rs",)}
_TIMES_HUDI_RS = {
    "first read logs": 3,
    "read logs": 4,
    "load": 5,
    "upsert large": 8,
    "upsert mixed": 10,
    "upsert small": 15,
    "compact": 2.5,
    "peak bytes": 3,
}
_SPARK = {"Spark": "main"}  # its own logs are the Avro ones
_DELTA = {"delta-rs": "main"}  # its merges always copy on write
_CONTENDERS_BY_SECTION = {section.__name__: contenders for section, contenders in SECTIONS.items()}


@dataclass(frozen=True)
class ReportRow:
    label: str
    section: str
    measure: str
    elsewhere: dict[str, str] = field(default_factory=dict)
    """The sides whose figure comes from another section."""

    def figure(self, results, side=OURS):
        """The values of the runs, or else a word for why there are none."""
        section = self.elsewhere.get(side, self.section)
        contenders = [name for name in _CONTENDERS[side] if name in _CONTENDERS_BY_SECTION[section]]
        # Only a server has a first call that differs from the later ones.
        measure = self.measure if side == OURS else self.measure.removeprefix("first ")
        return results.best(section, contenders, measure) if contenders else ""


@dataclass(frozen=True)
class SpeedTarget:
    """Our figure divided by the other may be `most`, or the other by ours must be `least`."""

    row: ReportRow
    against: ReportRow
    side: str = OURS
    least: float | None = None
    most: float | None = None
    scale: int = 1
    """How many times the other's work our figure stands for."""


class ReportRows:
    def __init__(self, rows):
        sets = data_set_specs(rows)
        changes = sets["trips"].changes
        self._medium = f"{changes['medium'].updates:,}"
        self._large_rows = f"{sets['large'].rows:,} rows"
        self._wide = f"{WIDE_COLUMNS} columns, {sets['wide'].rows:,} rows"
        self._partitions = f"{sets['partitions'].partitions:,} partitions"
        self._labels = {
            "read": "Read, no logs",
            "first read logs": "Read, 10% in logs, new server",
            "read logs": "Read, 10% in logs, warm",
            "load": "Load",
            "upsert large": f"Upsert {changes['large'].updates:,}",
            "upsert mixed": f"Upsert {self._medium} and insert {changes['mixed'].inserts:,}",
            "upsert small": "Upsert 10",
            "compact": "Compact",
            "peak bytes": "Peak memory",
            "upsert medium": f"Upsert {self._medium}",
        }
        self._avro = ReportRow(
            "Read, Spark's Avro logs, new server", "avro", "first read logs", _SPARK
        )

    def compared(self):
        reads = self._rows("main", "read", "first read logs", "read logs")
        writes = self._rows("main", "load", "upsert large", "upsert mixed", "upsert small")
        return [*reads, self._avro, *writes, *self._rows("main", "compact", "peak bytes")]

    def also_compared(self):
        return [
            ReportRow("Read, Spark's Avro logs, warm", "avro", "read logs", _SPARK),
            *self._rows("cow", "upsert mixed", "upsert small", of="Copy-on-write", others=_DELTA),
            *self._rows("wide", "load", "read", "upsert medium", of=self._wide),
        ]

    def targets(self):
        read, *others = self.compared()
        full_read = ReportRow("A full read", "lookups", "read")
        incremental = ReportRow(
            f"Incremental read of {self._medium}", "lookups", "read incremental"
        )
        writers = ReportRow(f"{CLIENTS} clients upsert 10, a call", "clients", f"writers {CLIENTS}")
        readers = ReportRow("Two clients read, a read", "clients", "readers 2")
        *by_row, upsert = self._rows("large", "load", "read", "upsert small", of=self._large_rows)
        writes = "load", "upsert large", "upsert mixed", "upsert small"
        indexed = self._rows(
            "indexed", *writes, of="All indexes", others={_DEFAULT_HUDI_RS: "main"}
        )
        return [
            SpeedTarget(read, read, FLIGHT, most=1.25),
            *(SpeedTarget(row, row, HUDI_RS, least=_TIMES_HUDI_RS[row.measure]) for row in others),
            SpeedTarget(
                ReportRow("Read one row by key", "lookups", "read key"), full_read, most=0.01
            ),
            SpeedTarget(incremental, full_read, most=0.05),
            SpeedTarget(writers, ReportRow("One client", "clients", "writers 1"), least=5),
            SpeedTarget(readers, ReportRow("One client", "clients", "readers 1"), least=1),
            *(
                SpeedTarget(
                    row,
                    ReportRow("The main table, by row", "main", row.measure),
                    most=1.5,
                    scale=GROWTH,
                )
                for row in by_row
            ),
            SpeedTarget(upsert, ReportRow("The main table", "main", upsert.measure), most=1.5),
            *(SpeedTarget(row, row, _DEFAULT_HUDI_RS, least=2) for row in indexed),
        ]

    def ours_alone(self):
        upserts = ("upsert mixed", "upsert small")
        on_minio = [row.measure for row in self.compared()[:-1] if row.section == "main"]
        partitions = {
            "load": "load",
            "first plan": "plan a full read, new server",
            "plan": "plan a full read, warm",
            "first read pruned": "read one, new server",
            "read pruned": "read one, warm",
        }
        return [
            ReportRow(f"Upsert {self._medium}, new server", "main", "first upsert"),
            *self._rows("metadata", *upserts, of="With a metadata table"),
            *(
                ReportRow(f"{self._partitions}: {to}", "partitions", at)
                for at, to in partitions.items()
            ),
            *self._rows("minio", *on_minio, of="MinIO"),
            *self._rows("large", "peak bytes", of=self._large_rows),
        ]

    def gil(self):
        return self._rows("gil", "load", "read", "read logs", "upsert large", "upsert small")

    def _rows(self, section, *measures, of=None, others=None):
        def label(measure):
            text = self._labels[measure]
            return f"{of}: {text[0].lower()}{text[1:]}" if of else text

        return [ReportRow(label(measure), section, measure, others or {}) for measure in measures]
