"""Random tables, and random writes that go to a table and to its model alike."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa

from hudi_flight_engine import Table
from tests.support.model import DELETED, Model

# Each keeps the order of small whole numbers. Zero matters: Hudi takes the int 0 for no value.
ORDERINGS = {
    pa.int32(): int,
    pa.int64(): int,
    pa.float64(): lambda n: n / 2,
    pa.string(): lambda n: f"t{n + 10:02}",
    pa.decimal128(9, 2): lambda n: (Decimal(n) / 4).quantize(Decimal("0.01")),
    pa.date32(): lambda n: date(1970, 1, 1) + timedelta(days=n),
    pa.timestamp("us", "UTC"): lambda n: datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=n),
    pa.bool_(): lambda n: n > 1,
}
CONDITIONS = {
    "id < 3": lambda row: row["id"] < 3,
    "id IN (2, 5, 7)": lambda row: row["id"] in (2, 5, 7),
    "n % 3 = 0": lambda row: row["n"] % 3 == 0,
    "n > 30 AND p <> 'a'": lambda row: row["n"] > 30 and row["p"] not in ("a", None),
    "p = 'b/c'": lambda row: row["p"] == "b/c",
    "p IS NULL OR id = 1": lambda row: row["p"] is None or row["id"] == 1,
    "v IS NULL": lambda row: row["v"] is None,
}


@dataclass(frozen=True)
class TableShape:
    type: str
    version: int
    key: tuple
    partition_by: tuple
    ordering: tuple
    ordering_type: pa.DataType
    global_keys: bool
    properties: dict

    @classmethod
    def random(cls, random, type, version):
        key = random.choice([(), ("id",), ("id",), ("id",), ("id", "tag"), ("id", "tag")])
        orderings = [(), ("ts",), ("ts",), *[("ts", "seq")] * (version == 9)]
        properties = {
            "hoodie.metadata.enable": random.choice(["true", "false", "false"]),
            "hoodie.parquet.small.file.limit": random.choice(["0", "1000000"]),
            "hoodie.parquet.max.file.size": random.choice(["200", "1000000", "1000000"]),
        }
        return cls(
            type,
            version,
            key,
            random.choice([(), ("p",), ("p",), ("p", "tag")]),
            random.choice(orderings),
            random.choice(list(ORDERINGS)),
            bool(key) and random.random() < 0.35,
            properties,
        )

    @property
    def schema(self):
        numbers, texts = pa.int64(), pa.string()
        ordering = {"ts": self.ordering_type, "seq": pa.int32()}
        return pa.schema(
            {"id": numbers, "tag": texts, "p": texts, **ordering, "n": numbers, "v": texts}
        )


class RandomWriter:
    """Each write returns the table's result and the model's counts."""

    def __init__(self, random, shape, path):
        self.random, self.shape = random, shape
        layout = {
            "key": shape.key,
            "partition_by": shape.partition_by,
            "ordering": shape.ordering,
            "global_keys": shape.global_keys,
        }
        self.model = Model(shape.schema.names, **layout)
        self.table = Table.create(
            path,
            shape.schema,
            type=shape.type,
            table_version=shape.version,
            properties=shape.properties,
            **layout,
        )
        self._serial = 0

    def choose(self):
        weights = {self.append: 3, self.update: 2, self.delete_where: 1, self.delete_keys: 1}
        weights |= {self.overwrite: 0.7, self.overwrite_table: 0.3}
        if self.shape.key:
            weights |= {self.upsert: 7, self.partial_upsert: 2, self.delete: 2}
        return self.random.choices(list(weights), list(weights.values()))[0]

    def append(self):
        rows = self._rows()
        return self.table.append(self._arrow(rows)), self.model.append(rows)

    def upsert(self):
        rows = self._unambiguous(self._marked(self._rows()))
        return self.table.upsert(self._arrow(rows)), self.model.upsert(rows)

    def partial_upsert(self):
        sent = [*self._identifying(), "n", *self.random.choice([(), ("v",)]), DELETED]
        rows = self._unambiguous(self._marked(self._rows()))
        if self.random.random() < 0.5:
            sent += self.shape.ordering
        else:  # a new key would have no ordering value
            rows = [row for row in rows if self.model.versions(row)]
        rows = _only(rows, sent)
        result = self.table.upsert(self._arrow(rows, sent), partial=True)
        return result, self.model.upsert(rows, partial=True)

    def delete(self):
        sent = [*self._identifying(), *self.random.choice([(), self.shape.ordering])]
        rows = _only(self._rows(), sent)
        return self.table.delete(self._arrow(rows, sent)), self.model.delete(rows)

    def delete_keys(self):
        meta = ["_hoodie_record_key", "_hoodie_partition_path"]
        stored = self.table.scan(columns=[*meta, *self.model.columns]).to_arrow().to_pylist()
        chosen = [row for row in stored if row["n"] % 4 == self._serial % 4]
        result = self.table.delete_keys([(row[meta[0]], row[meta[1]]) for row in chosen])
        if self.shape.key:
            return result, self.model.delete(_only(chosen, self._identifying()))
        return result, self.model.delete_where(lambda row: row["n"] % 4 == self._serial % 4)

    def delete_where(self):
        condition, matches = self.random.choice(list(CONDITIONS.items()))
        return self.table.delete_where(condition), self.model.delete_where(matches)

    def update(self):
        condition, matches = self.random.choice(list(CONDITIONS.items()))
        ts = self._ts()
        values, change = self.random.choice(
            [
                ({"n": "n + 1"}, lambda row: {"n": row["n"] + 1}),
                ({"v": "tag", "seq": "0"}, lambda row: {"v": row["tag"], "seq": 0}),
                ({"ts": _literal(ts)}, lambda row: {"ts": ts}),
            ]
        )
        return self.table.update(values, condition), self.model.update(change, matches)

    def overwrite(self):
        rows = self._rows()
        return self.table.overwrite(self._arrow(rows)), self.model.overwrite(rows)

    def overwrite_table(self):
        rows = self._rows()
        result = self.table.overwrite_table(self._arrow(rows))
        return result, self.model.overwrite(rows, whole_table=True)

    def _rows(self):
        return [self._row() for _ in range(self.random.choice([0, 1, 3, 6, 6, 12, 12]))]

    def _row(self):
        choice = self.random.choice
        self._serial += 1
        return {
            "id": self.random.randrange(8),
            "tag": choice("xxxy"),
            "p": choice(["a", "a", "b/c", None]),
            "ts": self._ts(),
            "seq": choice([0, 1]),
            "n": self._serial,
            "v": choice([None, "", f"v{self._serial}"]),
        }

    def _ts(self):
        return ORDERINGS[self.shape.ordering_type](self.random.randint(-1, 4))

    def _marked(self, rows):
        return [row | {DELETED: self.random.choice([True, False, False, None])} for row in rows]

    def _unambiguous(self, rows):
        """Of duplicates that one commit wrote with one ordering value, any may count as best."""

        def has_one_best(row):
            precedences = [self.model.precedence(one) for one in self.model.versions(row)]
            return not precedences or precedences.count(max(precedences)) == 1

        return list(filter(has_one_best, rows))

    def _identifying(self):
        shape = self.shape
        return [*shape.key, *(() if shape.global_keys else shape.partition_by)]

    def _arrow(self, rows, names=None):
        fields = [*self.shape.schema, pa.field(DELETED, pa.bool_())]
        schema = pa.schema([one for one in fields if names is None or one.name in names])
        data = pa.Table.from_pylist(rows, schema)
        return pa.Table.from_batches(data.to_batches(self.random.choice([2, 100])), schema)


def _only(rows, names):
    return [{name: row[name] for name in names} for row in rows]


def _literal(value):
    if isinstance(value, date):
        return f"{'TIMESTAMP' if isinstance(value, datetime) else 'DATE'} '{value}'"
    return repr(value) if isinstance(value, str) else str(value)
