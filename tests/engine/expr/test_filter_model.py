"""Random filters against a model in plain Python, in which None is null."""

import math
import operator
import random
import re
from decimal import Decimal

import pyarrow as pa
import pytest

from hudi_flight_engine.expr.clauses import parse_filter
from hudi_flight_engine.expr.tree import ColumnRange

DOMAINS = {
    "i": (pa.int32(), [-(2**31), -1, 0, 1, 2, 2**31 - 1]),
    "l": (pa.int64(), [-(2**63), 0, 1, 2**53, 2**53 + 1, 2**63 - 1]),
    "d": (pa.decimal128(4, 2), [Decimal(v) for v in ("-99.99", "0", "1", "1.5", "99.99")]),
    "f": (pa.float64(), [-math.inf, -0.0, 0.0, 1.5, 2.0, math.inf, math.nan]),
    "g": (pa.float32(), [-1.0, -0.0, 1.5, math.nan, -math.nan]),
    "s": (pa.string(), ["", "a", "ab", "a\nb", "b", "é", "\ud7ffa", "\U0010ffff", "a\U0010ffffb"]),
}
SCHEMA = pa.schema({name: type for name, (type, _) in DOMAINS.items()})
NUMBERS = [
    *map(Decimal, ("0", "1", "2", "-1", "1.5", "1.499", "-0.001", "99.99", "99.991", "-100")),
    *map(Decimal, (2**31, -(2**31), -(2**31) - 1, 2**53 + 1, 2**63, -(2**63), -(10**30))),
]
COMPARISONS = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def compare(symbol, left, right):
    if left is None or right is None:
        return None
    return COMPARISONS[symbol](*((1, 0) if v != v else (0, v) for v in (left, right)))


def combine(decisive, values):
    """OR if True is decisive, AND if False is."""
    if decisive in values:
        return decisive
    return None if None in values else not decisive


def constant(rng, column):
    if rng.random() < 0.05:
        return "NULL", None
    if column == "s":
        value = rng.choice(DOMAINS["s"][1])
        return f"'{value}'", value
    value = rng.choice(NUMBERS)
    return str(value), value


def like(rng):
    pattern = "".join(rng.choices("ab%%_\ud7ff\U0010ffff", k=rng.randrange(4)))
    regex = re.compile(pattern.replace("%", ".*").replace("_", "."), re.DOTALL)
    return (
        f"s LIKE '{pattern}'",
        lambda row: None if row["s"] is None else bool(regex.fullmatch(row["s"])),
    )


def simple_condition(rng):
    column, symbol = rng.choice(list(DOMAINS)), rng.choice(list(COMPARISONS))
    (text, value), (text_2, value_2) = constant(rng, column), constant(rng, column)
    a, b = rng.choice(["il", "ld", "di", "fg", "ff", "if"])
    return rng.choice(
        [
            (f"{column} {symbol} {text}", lambda row: compare(symbol, row[column], value)),
            (f"{text} {symbol} {column}", lambda row: compare(symbol, value, row[column])),
            (f"{a} {symbol} {b}", lambda row: compare(symbol, row[a], row[b])),
            (f"{column} IS NULL", lambda row: row[column] is None),
            (
                f"{column} IN ({text}, {text_2})",
                lambda row: combine(True, [compare("=", row[column], v) for v in (value, value_2)]),
            ),
            like(rng),
        ]
    )


def condition(rng, depth):
    if depth == 0:
        return simple_condition(rng)
    (a, first), (b, second) = condition(rng, depth - 1), condition(rng, rng.randrange(depth))
    return rng.choice(
        [
            (f"({a}) AND ({b})", lambda row: combine(False, [first(row), second(row)])),
            (f"({a}) OR ({b})", lambda row: combine(True, [first(row), second(row)])),
            (f"NOT ({a})", lambda row: None if first(row) is None else not first(row)),
            (f"({a}) IS NOT FALSE", lambda row: first(row) is not False),
        ]
    )


def statistics(rng, rows):
    ranges = {}
    for name, (type, _) in DOMAINS.items():
        values = [row[name] for row in rows if row[name] is not None]
        ordered = [value for value in values if value == value]
        low, high = (
            pa.scalar(pick(ordered), type) if ordered and rng.random() < 0.9 else None
            for pick in (min, max)
        )
        ranges[(name,)] = ColumnRange(low, high, len(values) < len(rows), bool(values))
    return ranges


@pytest.mark.parametrize("seed", range(3))
def test_evaluation_and_pruning_agree_with_the_model(seed):
    rng = random.Random(seed)
    rows = [
        {name: rng.choice([*values, None]) for name, (_, values) in DOMAINS.items()}
        for _ in range(48)
    ]
    table = pa.Table.from_pylist(rows, SCHEMA)
    files = [rng.sample(rows, rng.randint(1, 3)) for _ in range(24)]
    ranges = [statistics(rng, file) for file in files]
    num_pruned = 0
    for _ in range(150):
        sql, model = condition(rng, rng.randrange(4))
        predicate = parse_filter(sql, SCHEMA)
        assert predicate.evaluate(table).to_pylist() == [model(row) is True for row in rows], sql
        for file, known in zip(files, ranges, strict=True):
            if not predicate.may_match(known):
                assert not any(map(model, file)), (sql, file)
                num_pruned += 1
    assert num_pruned > 500
