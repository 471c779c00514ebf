"""Each kind of write and service: how to ask for it, and what it does to a model of the rows.

The model maps a partition and an id to a row, without its nulls.
"""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import with_column
from hudi_flight_engine.write.coordinator import TransactionConflictError
from hudi_flight_engine.write.request import ACTION, ROW_IDENTITY, MergeInto, RowAction
from hudi_flight_engine.write.transaction import TransactionRetries

SCHEMA = pa.schema(
    {"id": pa.int64(), "p": pa.string(), "ts": pa.int64(), "v": pa.int64(), "note": pa.string()}
)
PARTITIONS = ("a", "b")
SHARED_IDS = range(4)
SEQUENCE = 7

SEQUENCED = ("numbered", "stream")
"""Those that only their writer's sequence makes safe to repeat. The writer has their name."""
WRITES = (
    *("append", "upsert", "delete", "update", "overwrite", "widen", "staged", "restore"),
    *SEQUENCED,
)
RECORDED = (*WRITES, "erase", "transaction")
"""Those whose commits carry their names."""
ALTERATIONS = ("add", "rename", "enable_metadata")
HISTORY_SERVICES = ("clean", "archive", "savepoint", "thin")
"""The last is a clean by the table's policy, which moves files and thins the extended history."""
KINDS = (*WRITES, *ALTERATIONS, "compact", "cluster", *HISTORY_SERVICES, "erase", "transaction")
BEGINNING = "2030-01-01T00:00:30Z"
"""After the first rows were written, and before any run."""


@dataclass
class Operation:
    kind: str
    name: str
    """Its message, its request id, and the name of any column that it adds."""
    rows: list
    has_id: bool = True
    parts: list = field(default_factory=list)

    @classmethod
    def random(cls, kind, number, rng, *, has_id=True):
        name = f"{kind}_{number}"
        keys = rng.sample([(p, key) for p in PARTITIONS for key in SHARED_IDS], 3)
        if kind == "append":
            keys = [(p, 100 + 10 * number + n) for n, (p, _) in enumerate(keys)]
        if kind in ("overwrite", "update", "transaction") or rng.random() < 0.5:
            keys = [key for key in keys if key[0] == keys[0][0]]
        extra = {name: number} if kind == "widen" else {}
        rows = [
            {"id": key, "p": p, "ts": number + rng.randrange(4), "v": 1000 * number, **extra}
            for p, key in keys
        ]
        return cls(kind, name, rows, has_id or kind in ("staged", *SEQUENCED))

    @property
    def may_be_repeated(self):
        return self.has_id if self.kind in RECORDED else self.kind not in ("add", "rename")

    def send(self, table):
        data = pa.Table.from_pylist(self.rows)
        options = {"message": self.name, "request_id": self.name if self.has_id else None}
        requests = {
            "append": lambda: table.append(data, **options),
            "upsert": lambda: table.upsert(data, **options),
            "widen": lambda: table.upsert(data, schema_strategy="merge", **options),
            "delete": lambda: table.delete(data.select(["id", "p"]), **options),
            "update": lambda: table.update({"v": "v + 1"}, f"p = '{self._partition}'", **options),
            "overwrite": lambda: table.overwrite(data, **options),
            "staged": lambda: self._stage_and_commit(table, data),
            "transaction": lambda: self._increment_in_transaction(table, options),
            "numbered": lambda: table.update(
                {"v": "v + 1"},
                f"p = '{self._partition}'",
                message=self.name,
                writer_id=self.name,
                sequence=SEQUENCE,
            ),
            "stream": lambda: self._stream(table, data),
            "restore": lambda: table.restore(BEGINNING, **options),
            "erase": lambda: table.erase("id = 0 AND note = 'first'", **options),
            "add": lambda: table.alter(add={self.name: pa.int64()}),
            "rename": lambda: table.alter(rename={"note": "remark"}),
            "enable_metadata": lambda: table.alter(properties={"hoodie.metadata.enable": "true"}),
            "index": lambda: table.index(["column_stats", "record_index"]),
            "compact": table.compact,
            "cluster": lambda: table.cluster(sort_by="v"),
            "clean": lambda: table.clean(retain_commits=1 + self.rows[0]["id"] % 2),
            "thin": table.clean,
            "archive": table.archive,
            "savepoint": table.savepoint,
        }
        return requests[self.kind]()

    def applied_to(self, model, first_rows):
        """The rows afterwards, and how many were inserted, updated and deleted."""
        sent = {(row["p"], row["id"]): row for row in self.rows}
        own = {key: row for key, row in model.items() if key[0] == self._partition}
        if self.kind == "restore":
            return _restored(model, first_rows)
        if self.kind == "erase":
            kept = {key: row for key, row in model.items() if not is_erased(row)}
            return kept, (0, 0, len(model) - len(kept))
        if self.kind == "delete":
            kept = {key: row for key, row in model.items() if key not in sent}
            return kept, (0, 0, len(model) - len(kept))
        if self.kind == "stream":  # its deletes beat every row, so that none of its rows is late
            updates = len(sent.keys() & model.keys())
            return model | sent, (len(sent) - updates, updates, 0)
        if self.kind in ("update", "numbered", "transaction"):
            changed = {key: row | {"v": row["v"] + 1} for key, row in own.items()}
            return model | changed, (0, len(own), 0)
        if self.kind == "overwrite":
            kept = {key: row for key, row in model.items() if key not in own}
            return kept | sent, (len(sent), 0, len(own))
        newer = {key: row for key, row in sent.items() if row["ts"] >= model.get(key, row)["ts"]}
        updates = len(newer.keys() & model.keys())
        return model | newer, (len(newer) - updates, updates, 0)

    @property
    def _partition(self):
        return self.rows[0]["p"]

    def _increment_in_transaction(self, table, options):
        """What "update" does, but as SQL does it: by row actions that a snapshot gave."""
        retries = TransactionRetries()
        while True:
            try:
                with table.transaction(exclusive=retries.needs_exclusive, **options) as transaction:
                    if earlier := transaction.earlier_result():
                        return earlier
                    rows = transaction.scan().to_arrow().filter(pc.field("p") == self._partition)
                    rows = rows.select([*transaction.snapshot.schema.arrow.names, *ROW_IDENTITY])
                    rows = with_column(rows, "v", pc.add(rows["v"], 1))
                    actions = pa.repeat(int(RowAction.UPDATE), len(rows))
                    transaction.add(MergeInto(rows.append_column(ACTION, actions)))
                    return transaction.commit()
            except TransactionConflictError as conflict:
                retries.note_conflict(conflict)

    def _stream(self, table, data):
        deletes = [row | {"ts": 10**6, "_hoodie_is_deleted": True} for row in self.rows]
        data = pa.Table.from_pylist([*deletes, *data.to_pylist()])
        batches = [(len(deletes), SEQUENCE - 1), (len(deletes), SEQUENCE)]
        (result,) = table.write_batches(
            "upsert", data, batches, writer_id=self.name, message=self.name
        )
        return result

    def _stage_and_commit(self, table, data):
        if not self.parts:
            table.begin(self.name)
            self.parts = [table.stage(self.name, "upsert", part) for part in (data[:1], data[1:])]
        return table.commit(self.name, self.parts, message=self.name)


def is_erased(row):
    return row["id"] == 0 and row.get("note") == "first"


def _restored(model, first_rows):
    """A row that is written anew is a new object, as it is a new version."""
    back = {key: dict(row) for key, row in first_rows.items() if model.get(key) is not row}
    updates = len(back.keys() & model.keys())
    return first_rows | back, (len(back) - updates, updates, len(model.keys() - first_rows.keys()))
