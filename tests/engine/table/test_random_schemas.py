"""Random schema changes, writes and compactions against a model. `SEEDS=200` tries more."""

import os
from dataclasses import dataclass
from decimal import Decimal
from random import Random

import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from tests.support.model import Model
from tests.support.tables import all_versions, both_types, counts, create, records

SEEDS = range(int(os.environ.get("SEEDS", "2")))
STEPS = 14

INT, LONG, FLOAT, DOUBLE, TEXT = pa.int32(), pa.int64(), pa.float32(), pa.float64(), pa.string()
SHORT_DECIMAL, LONG_DECIMAL = pa.decimal128(7, 2), pa.decimal128(20, 2)
# Each turns a whole number, or a value of a type that leads to it, into a value of its type.
VALUES = {INT: int, LONG: int, FLOAT: float, DOUBLE: float, TEXT: str}
VALUES |= dict.fromkeys([SHORT_DECIMAL, LONG_DECIMAL], lambda n: Decimal(f"{n:.2f}"))
WIDER = {INT: [LONG, DOUBLE], FLOAT: [DOUBLE], SHORT_DECIMAL: [LONG_DECIMAL]}
# Only changes whose result is the same whether or not a file was rewritten between two of them.
RETYPES = WIDER | {INT: [LONG, DOUBLE, TEXT], LONG: [TEXT], LONG_DECIMAL: [TEXT]}
FIXED = {"id": LONG, "ts": LONG, "p": TEXT}
NAMES = "abcdef"


@dataclass
class Scene:
    """Besides the fixed ones, there are plain columns, fields of a struct and of list items."""

    random: Random
    table: Table
    model: Model
    levels: dict
    """The names and types at the top, in the struct `s` and in the list `l`, in order."""

    def schema(self, levels=None):
        levels = levels or self.levels
        nested = {"s": pa.struct(levels["s"]), "l": pa.list_(pa.struct(levels["l"]))}
        return pa.schema({name: kind or nested[name] for name, kind in levels[""].items()})

    def add(self, level, old, new):
        kind = self.random.choice(list(VALUES))
        self.table.alter(add={dotted(level, new): kind})
        self._change(level, self.levels[level] | {new: kind})

    def drop(self, level, old, new):
        self.table.alter(drop=[dotted(level, old)])
        self._change(
            level, {name: kind for name, kind in self.levels[level].items() if name != old}
        )

    def rename(self, level, old, new):
        other = self.random.choice([new, new, *self._free(level)])
        names = {old: other} | ({other: old} if other in self.levels[level] else {})
        self.table.alter(rename={dotted(level, before): after for before, after in names.items()})
        fields = {names.get(name, name): kind for name, kind in self.levels[level].items()}
        self._change(level, fields, {after: before for before, after in names.items()})

    def retype(self, level, old, new):
        kind = self.random.choice(RETYPES.get(self.levels[level][old], [self.levels[level][old]]))
        self.table.alter(retype={dotted(level, old): kind})
        self._change(level, self.levels[level] | {old: kind})

    def move(self, level, old, new):
        self.table.alter(move={dotted(level, old): None})
        self._change(level, {old: None} | self.levels[level])

    def merge(self, level, old, new):
        kind = self.levels[level][old]
        wider = self.random.choice(WIDER.get(kind, [kind]))
        self._change(
            level, self.levels[level] | {old: wider, new: self.random.choice(list(VALUES))}
        )
        self.write(everything=True)

    def write(self, *_, everything=False):
        random, sent = self.random, {}
        for level, fields in self.levels.items():
            optional = self._free(level)
            left_out = (
                [] if everything else random.sample(optional, random.randrange(len(optional)))
            )
            names = random.sample(list(fields), len(fields))
            sent[level] = {name: fields[name] for name in names if name not in left_out}
        rows = [self._row(sent) for _ in range(random.randint(1, 5))]
        partial = random.random() < 0.3
        data = pa.Table.from_pylist(rows, self.schema(sent))
        result = self.table.upsert(data, partial=partial, schema_strategy="merge")
        assert counts(result) == self.model.upsert(rows, partial)
        self._change("s", self.levels["s"])
        self._change("l", self.levels["l"])

    def delete(self, *_):
        id = self.random.randrange(6)
        expected = self.model.delete_where(lambda row: row["id"] == id)
        assert counts(self.table.delete_where(f"id = {id}")) == expected

    def compact(self, *_):
        self.table.compact()

    def step(self):
        level = self.random.choice(["", "", "s", "l"])
        free = self._free(level)
        unused = [name for name in NAMES if name not in free]
        steps = [self.write] * 5 + [self.delete, self.compact, self.retype, self.retype, self.move]
        steps += [self.add, self.add, self.rename, self.rename, self.merge] * bool(unused)
        steps += [self.drop, self.drop] * (len(free) > 1)
        step, old = self.random.choice(steps), self.random.choice(free)
        print(step.__name__, repr(level), old, unused[:1])
        step(level, old, unused[0] if unused else None)

    def filtered(self):
        """A condition on a column or struct field, and the rows that meet it."""
        level = self.random.choice(["", "s"])
        name, rows = self.random.choice(self._free(level)), self.model.rows()
        values = [(row["s"] or {} if level else row).get(name) for row in rows]
        wanted = self.random.choice([None, *values])
        literal = f"'{wanted}'" if isinstance(wanted, str) else wanted
        test = "IS NULL" if wanted is None else f"= {literal}"
        matching = [row for row, value in zip(rows, values, strict=True) if value == wanted]
        return f"{dotted(level, name)} {test}", matching

    def _free(self, level):
        return [name for name in self.levels[level] if name in NAMES]

    def _row(self, sent):
        random = self.random

        def fields(level):
            return {
                name: None if random.random() < 0.2 else VALUES[kind](random.randint(-20, 120))
                for name, kind in sent[level].items()
                if name in NAMES
            }

        id = random.randrange(6)
        fixed = {"id": id, "ts": random.randint(1, 3), "p": "xy"[id % 2]}
        items = random.choice([None, [], [fields("l"), fields("l")]])
        return (
            fields("") | fixed | {"s": random.choice([None, fields("s"), fields("s")]), "l": items}
        )

    def _change(self, level, fields, sources=None):
        self.levels[level] = fields

        def convert(old):
            if old is None:
                return None
            values = {name: old.get((sources or {}).get(name, name)) for name in fields}
            return {
                name: value if value is None or not fields[name] else VALUES[fields[name]](value)
                for name, value in values.items()
            }

        changes = {
            "": convert,
            "s": lambda row: row | {"s": convert(row["s"])},
            "l": lambda row: row | {"l": row["l"] and list(map(convert, row["l"]))},
        }
        self.model.convert(self.levels[""], changes[level])


def dotted(level, name):
    return f"{level}.{name}" if level else name


@pytest.mark.parametrize("seed", SEEDS)
@all_versions
@both_types
def test_a_changing_table_matches_its_model(tmp_path, type, version, seed):
    random = Random(f"{type} {version} {seed}")
    levels = {
        level: {name: random.choice(list(VALUES)) for name in "ab"} for level in ("", "s", "l")
    }
    levels[""] |= FIXED | {"s": None, "l": None}
    scene = Scene(random, None, Model(list(levels[""]), ("id",), ("p",), ("ts",)), levels)
    warm = create(tmp_path, scene.schema(), type=type, table_version=version, partition_by="p")
    past = []
    for _ in range(STEPS):
        scene.table = random.choice([warm, warm, Table.open(tmp_path / "t")])
        scene.step()
        scan, expected = warm.scan(), records(scene.model.rows())
        assert (scan.schema, records(scan)) == (scene.schema(), expected)
        condition, matching = scene.filtered()
        assert records(scene.table.scan(filter=condition)) == records(matching), condition
        time = warm.timeline()[-1].requested_time
        past.append((time, scan.split(), scan.schema, expected))

    for time, (part,), schema, expected in random.sample(past, 4):
        table = random.choice([warm, Table.open(tmp_path / "t")])
        for scan in (table.scan(as_of=time), table.scan(part=part)):
            assert (scan.schema, records(scan)) == (schema, expected)
