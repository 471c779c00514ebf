"""Random changes and writes, against a model that applies each change to every row at once."""

import random
from itertools import count

import pyarrow as pa
import pytest

from hudi_flight_engine.schema.coercion import coerce_rows
from tests.engine.schema.builders import altered, read, table_schema

NAMES = "abcde"
PARENTS = ("", "s.", "l.", "m.")
NEXT_TYPE = {"int": ("bigint", int), "bigint": ("string", str)}


class Model:
    """For each parent, its fields' types, and one dict of values per row."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = count(1)
        self.types = {parent: {"a": "int", "b": "int"} for parent in PARENTS}
        self.values = {parent: [] for parent in PARENTS}

    def write(self):
        for parent, types in self.types.items():
            numbers = {name: next(self.numbers) for name in types}
            self.values[parent].append(
                {name: str(n) if types[name] == "string" else n for name, n in numbers.items()}
            )
        return self.rows()[-1]

    def rows(self):
        return [
            {**top, "s": s, "l": [item, None], "m": [("k", value)]}
            for top, s, item, value in zip(*self.values.values(), strict=True)
        ]

    def change(self):
        parent = self.random.choice(PARENTS)
        types, rows = self.types[parent], self.values[parent]
        name, other = self.random.sample(NAMES, 2)
        if name not in types:
            types[name] = "int"
            for row in rows:
                row[name] = None
            return {"add": {parent + name: "int"}}
        kind = self.random.choice(["drop", "retype", "move", "rename"])
        if kind == "drop" and len(types) > 1:
            for holder in (types, *rows):
                del holder[name]
            return {"drop": [parent + name]}
        if kind == "retype" and types[name] in NEXT_TYPE:
            types[name], convert = NEXT_TYPE[types[name]]
            for row in rows:
                row[name] = row[name] and convert(row[name])
            return {"retype": {parent + name: types[name]}}
        if kind == "move":
            return {"move": {parent + name: None}}
        renames = {name: other, other: name} if other in types else {name: other}
        for holder in (types, *rows):
            holder.update({new: holder.pop(old) for old, new in renames.items()})
        return {"rename": {parent + old: new for old, new in renames.items()}}


@pytest.mark.parametrize("seed", range(12))
def test_every_file_reads_right_after_every_change(seed):
    model = Model(seed)
    pair = "struct<a int, b int>"
    schema = table_schema(f"a int, b int, s {pair}, l array<{pair}>, m map<string,{pair}>")
    files, commits = [], []
    # Odd seeds turn on schema-on-read with no knowledge of the earlier schemas.
    past = tuple if seed % 2 else commits.copy
    for step in range(10, 22):
        instant = f"{step}0"
        files.append(
            (instant, coerce_rows(pa.Table.from_pylist([model.write()], schema.arrow), schema))
        )
        commits.append((instant, schema))
        schema = altered(schema, f"{step}5", past=past, **model.change())
        commits.append((f"{step}5", schema))
        rows = pa.concat_tables(read(schema, file, written_at) for written_at, file in files)
        assert rows.to_pylist() == model.rows()
        if model.random.random() < 0.1:
            files = [(f"{step}7", rows)]
