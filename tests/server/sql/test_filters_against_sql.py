"""An expression has the same value in `filter=` and in SQL, except as the docs list.

Values are compared, since two that differ in a row would let some condition select it in only one.
"""

import datetime as dt
import math
import random
import re
from decimal import Decimal

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr import functions
from hudi_flight_engine.expr.clauses import ExpressionBinder
from tests.support.docs import PAGES

pytestmark = pytest.mark.sql

ERROR = "an error"
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 15, 25, 2**31 - 1, -(2**31)]
DOUBLES = [0.0, -0.0, 0.1, 0.5, 1.0, 1.005, 1.5, 2.5, -2.5, 7.0, 1e-7, 1e20, math.nan, math.inf]
TEXTS = [
    *("", " ", "a", "ab", "abc", " ab ", "\tab", "ABC", "a%", "a_c", "a\\b", "a\nb", "abab"),
    *("é", "e\u0301", "ß", "İ", "日本語", "\u00a0a", "12", "-7", "1.5", "1e2", "true", "yes"),
    *("2024-02-29", "2024-2-3", "2024-02-29 23:30:00-02:00"),
]
DAYS = ["2024-01-31", "2024-02-29", "2023-01-01", "2024-12-30", "1969-12-31", "2026-03-14"]
CLOCKS = ["00:00", "12:30:15", "23:59:59.999999", "06:00:00.5"]
MOMENTS = [dt.datetime.fromisoformat(f"{day} {clock}") for day in DAYS for clock in CLOCKS]
COLUMNS = {
    "i": (pa.int32(), INTEGERS),
    "n": (pa.int32(), range(-5, 6)),
    "k": (pa.int32(), range(-5, 6)),
    "big": (pa.int64(), [*INTEGERS, 2**53 + 1, 2**63 - 1]),
    "x": (pa.float64(), [*DOUBLES, 2.0**53]),
    "y": (pa.float64(), DOUBLES),
    "f": (pa.float32(), DOUBLES),
    "m": (pa.decimal128(9, 2), [*map(Decimal, ["0", "0.1", "0.5", "1", "2.5", "-2.55", "3"])]),
    "s": (pa.string(), TEXTS),
    "u": (pa.string(), TEXTS[:6]),
    "b": (pa.binary(), [b"", b"a", b"ab", b"\xff"]),
    "p": (pa.bool_(), [True, False]),
    "q": (pa.bool_(), [True, False]),
    "d": (pa.date32(), [*map(dt.date.fromisoformat, DAYS)]),
    "t": (pa.timestamp("us", "UTC"), MOMENTS),
    "w": (pa.timestamp("us"), MOMENTS),
}


def make_rows(seed, count=300):
    pick = random.Random(seed).choice
    columns = {
        name: pa.array([pick([*values, None]) for _ in range(count)], type)
        for name, (type, values) in COLUMNS.items()
    }
    return pa.table({"id": range(count)} | columns)


ROWS = make_rows(seed=1)
RECORDS = ROWS.to_pylist()
PAIRS = [
    *(("i", other) for other in ("n", "big", "x", "f", "m", "1.5", "'7'", "NULL")),
    *(("x", other) for other in ("y", "f", "m", "big", "0.1", "0", "'nan'")),
    *(("f", "0.1"), ("f", "0.1e0"), ("m", "0.1"), ("m", "0.105"), ("big", "9007199254740992e0")),
    *(("s", "u"), ("s", "'é'"), ("s", "n"), ("b", "'a'"), ("p", "q"), ("p", "n"), ("n", "'1.5'")),
    *(("d", other) for other in ("t", "w", "'2024-02-29'", "'2024-02-29 12:00:00'")),
    *(("t", "w"), ("t", "TIMESTAMP '2024-02-29 14:30:15+02:00'"), ("t", "DATE '2024-02-29'")),
    *(("t", "'2024-02-29 14:30:15+02:00'"), ("w", "'2024-02-29 14:30:15+02:00'")),
]
OPERANDS = [("i", "n"), ("big", "i"), ("x", "y"), ("f", "n"), ("m", "n"), ("m", "m"), ("m", "x")]
PATTERNS = ["a%", "_b%", "%", "", "a\\%", "a\\_c", "a\\\\b", "a\\b", "a_b", "é", "ß", "i%"]
CASTS = {
    "INT": "i big x m s p",
    "BIGINT": "x s",
    "DOUBLE": "big f m s p",
    "FLOAT": "i x m",
    "DECIMAL(9, 1)": "i x m s",
    "DECIMAL": "m",
    "STRING": "i x f m p b d t w",
    "BOOLEAN": "n x s",
    "BINARY": "s",
    "DATE": "s t w",
    "TIMESTAMP": "s d t w",
    "TIMESTAMPTZ": "s d w",
}
DATE_FIELDS = "year quarter month week day dayofweek dayofyear hour minute second"
UNITS = "year quarter month week day hour minute second millisecond microsecond"
LISTED = """
    p AND q; p OR q; NOT p; p IS NULL; p IS NOT NULL; p IS TRUE; p IS NOT TRUE; p IS FALSE
    p IS NOT FALSE; n IS DISTINCT FROM k; x IS NOT DISTINCT FROM y; n <=> k; x <=> y; s <=> NULL
    NOT n <=> k + 1 AND p; n != k; n <> 1; n == k; x <= y; x >= y; s > u; X'61' = b
    n IN (1, 2); n NOT IN (1, NULL); n IN (k, 2.5); x IN (0, 0.1); s IN ('a', u); f IN (0.1, 1)
    d IN ('2024-02-29', DATE '2023-01-01'); n BETWEEN k AND 3; x NOT BETWEEN 0 AND y
    s NOT LIKE 'a%'; s LIKE 'a!%' ESCAPE '!'; s LIKE u; s RLIKE '^a.'; -i; -x; -m; i DIV n
    1 + 2 * n; s || u; s || n; CASE WHEN p THEN n WHEN q THEN x END; CASE n WHEN k THEN s ELSE u END
    if(p, n, k); coalesce(n, m, 1); coalesce(d, t); nvl(s, u); ifnull(n, k); nullif(n, k)
    nullif(x, y); greatest(n, k, 0); greatest(x, y); least(x, y); least(s, u); least(d, t)
    abs(i); abs(x); abs(m); sign(n); sign(x); sign(m); round(x); round(x, 2); round(f, 2)
    round(m, 1); round(i, -1); floor(x); floor(m); floor(big); ceil(x); ceil(m)
    ceiling(n); mod(i, n); power(x, y); trim(s, 'a')
    pow(n, k); sqrt(x); exp(x); ln(x); log10(x); log2(n); isnan(x); isnan(n)
    upper(s); lower(s); upper(n); reverse(s); length(s); length(b); char_length(s); concat(s, u)
    concat(n, 'a'); concat_ws(u, s, u); substring(s, n); substring(s, n, k); substr(s, 2, 1)
    substring(s FROM 2 FOR 1); left(s, n); right(s, n); trim(s); ltrim(s); rtrim(s)
    trim(BOTH 'ab' FROM s); trim(LEADING 'a' FROM s); trim(TRAILING 'b' FROM s); trim('a', s)
    lpad(s, 3, '*'); rpad(s, 3, '*'); lpad(s, 3); lpad(s, -1, '*'); replace(s, 'ab', '-')
    replace(s, '', '-'); replace(s, 'a'); instr(s, 'b'); instr(s, ''); position('本' IN s)
    contains(s, 'b'); startswith(s, 'a'); endswith(s, 'b'); regexp_like(s, 'a.b')
    regexp_replace(s, '^a', '-'); regexp_replace(s, 'a', '-'); regexp_replace(s, '^(a)', '$1$1')
    dayofmonth(d); weekofyear(d); year(s); to_date(t); date(t); to_timestamp(d); d + n; d - n; d - d
    date_add(d, n); date_add(t, n); date_sub(d, n); datediff(d, t); add_months(d, n)
    d + INTERVAL 1 MONTH; d - INTERVAL 2 HOURS; w - INTERVAL 1 YEAR; date_trunc('month', d)
    d < current_date; t < current_timestamp; t < now()
"""
EXPRESSIONS = [
    *(one.strip() for one in re.split(r"[;\n]", LISTED) if one.strip()),
    *(f"{left} {operator} {right}" for left, right in PAIRS for operator in "=<"),
    *(f"{left} {operator} {right}" for left, right in OPERANDS for operator in "+-*/%"),
    *(f"s {like} '{pattern}'" for like in ("LIKE", "ILIKE") for pattern in PATTERNS),
    *(f"CAST({name} AS {type})" for type, names in CASTS.items() for name in names.split()),
    *(f"{field}({name})" for field in DATE_FIELDS.split() for name in "dt"),
    *(f"EXTRACT({field} FROM w)" for field in DATE_FIELDS.split()),
    *(f"t + INTERVAL 1 {unit}" for unit in UNITS.split()),
    *(f"date_trunc('{unit}', t)" for unit in UNITS.split()),
]

ALWAYS = "true"
OFFSET = "s LIKE '%-02:00'"
DIFFERENCES = {
    "dayofweek(DATE '2023-01-01')": {
        "dayofweek(d); dayofweek(t); EXTRACT(dayofweek FROM w)": ALWAYS
    },
    r"'a%' LIKE 'a\%'": {
        f"s {like} '{pattern}'": ALWAYS
        for like in ("LIKE", "ILIKE")
        for pattern in PATTERNS
        if "\\" in pattern
    },
    "concat('a', NULL)": {"concat(s, u)": "s IS NULL OR u IS NULL", "concat(n, 'a')": "n IS NULL"},
    "hour(TIMESTAMP '2024-02-29 14:30:00+02:00')": {
        "CAST(s AS DATE); CAST(s AS TIMESTAMP)": OFFSET,
        "t = TIMESTAMP '2024-02-29 14:30:15+02:00'": "t::DATE = '2024-02-29'",
        "t < TIMESTAMP '2024-02-29 14:30:15+02:00'": "t::DATE = '2024-02-29'",
    },
    "CAST(1.5 AS INT)": {
        "CAST(x AS INT); CAST(x AS BIGINT)": "abs(x % 1) >= 0.5",
        "CAST(m AS INT)": "abs(m % 1) >= 0.5",
    },
    "CAST(2.5 AS DECIMAL)": {"CAST(m AS DECIMAL)": "m % 1 != 0"},
    "CAST(1e-7 AS STRING)": {
        "CAST(x AS STRING)": "abs(x) NOT BETWEEN 1e-4 AND 1e10",
        "CAST(f AS STRING)": "abs(f) NOT BETWEEN 1e-4 AND 1e10",
    },
    "CAST(TIMESTAMPTZ '2024-02-29' AS STRING)": {"CAST(t AS STRING)": ALWAYS},
    "round(1.005e0, 2)": {"round(x, 2)": "x = 1.005", "round(f, 2)": "f = 1.005"},
    "1.0 / 3": {"m / n": "abs(n) = 3"},
    "CAST(16777216 AS FLOAT) + 1": {"f + n; f - n; f * n; f / n": ALWAYS},
    "9007199254740993 = 9007199254740992e0": {
        "big = 9007199254740992e0; floor(big)": "big > 9007199254740992"
    },
    "ln(0)": {"ln(x); log10(x)": "x <= 0", "log2(n)": "n <= 0"},
    "isnan(NULL)": {"isnan(x)": "x IS NULL", "isnan(n)": "n IS NULL"},
    "sign(CAST('nan' AS DOUBLE))": {"sign(x)": "isnan(x)"},
    "substring('abc', 0, 2)": {"substring(s, n, k)": "n = 0 OR k < 0 OR -n > length(s)"},
    "left('abc', -1)": {"left(s, n); right(s, n)": "n < 0"},
    "regexp_replace('abab', 'a', '-')": {"regexp_replace(s, 'a', '-')": "s LIKE '%a%a%'"},
    "regexp_replace('a', '(a)', '$1$1')": {"regexp_replace(s, '^(a)', '$1$1')": "s LIKE 'a%'"},
    "'İ' ILIKE 'i'": {"s ILIKE 'i%'": "s = 'İ'"},
    "trim(s)": {"trim(s); ltrim(s)": "contains(s, chr(160))"},
    "reverse(s)": {"reverse(s)": "contains(s, chr(769))"},
    "1 / 0": {
        **{f"{left} / {right}": f"{right} = 0" for left, right in OPERANDS},
        **{f"{left} % {right}": f"{right} = 0" for left, right in ("xy", "fn", "mx")},
    },
    "floor(1e20)": {"floor(x); ceil(x)": "x > 1e19", "i % n; mod(i, n)": "n = -1 AND i < -2e9"},
    "CAST('1.5' AS INT)": {
        "CAST(s AS INT); CAST(s AS BIGINT)": "s IN ('1.5', '1e2')",
        "CAST(s AS BOOLEAN)": "s = 'yes'",
        "CAST(s AS DATE); CAST(s AS TIMESTAMP); CAST(s AS TIMESTAMPTZ)": "s = '2024-2-3'",
    },
    "true = 1": {
        "p = n; p < n; s = n; d - d; trim('a', s); s LIKE u; EXTRACT(second FROM w)": ALWAYS
    },
    "CAST(-2147483648 AS INT) DIV -1": {"i DIV n": "n = -1 AND i < -2e9"},
    "1 = '1.5'": {"n = '1.5'; n < '1.5'": ALWAYS},
    "CAST('é' AS BINARY)": {
        "CAST(s AS BINARY)": "strlen(s) > length(s) OR contains(s, chr(92))",
        "CAST(b AS STRING)": "b = unhex('ff')",
    },
    "upper(1)": {"upper(n); year(s); length(b)": ALWAYS},
    "nvl(1, 2)": {
        "nvl(s, u); startswith(s, 'a'); endswith(s, 'b'); regexp_like(s, 'a.b')": ALWAYS,
        "X'61' = b; lpad(s, 3); replace(s, 'a')": ALWAYS,
    },
    "to_date(now())": {
        "to_date(t); to_timestamp(d); date_add(t, n); date_sub(d, n); datediff(d, t)": ALWAYS,
        "add_months(d, n)": ALWAYS,
    },
}
"""By the first example of each row in the docs: expressions, and the rows where they may differ."""
ALLOWED = [
    (expression, condition)
    for listed in DIFFERENCES.values()
    for expressions, condition in listed.items()
    for expression in expressions.split("; ")
]


@pytest.fixture(scope="module", autouse=True)
def _table(wire):
    wire.put(ROWS, table="many", operation="append", create={})


def in_filter(expression):
    """Return its value in each row. Rows that it cannot tell apart are evaluated once."""
    try:
        bound = ExpressionBinder(ROWS.schema, None).bind_sql(expression)
    except InvalidRequestError:
        return [ERROR] * len(ROWS)

    def evaluate(batch):
        try:
            return bound.evaluate(batch).to_pylist()
        except InvalidRequestError:
            half = len(batch) // 2
            return evaluate(batch[:half]) + evaluate(batch[half:]) if half else [ERROR]

    inputs = [repr([row[name] for (name,) in bound.reads]) for row in RECORDS]
    examples = {text: number for number, text in enumerate(inputs)}
    (batch,) = ROWS.take(list(examples.values())).to_batches()
    values = dict(zip(examples, evaluate(batch), strict=True))
    return [values[text] for text in inputs]


def in_sql(sql, expressions):
    """Return the values of each. TRY makes null of an error, which `[...]` tells from a null."""
    selected = ", ".join(f"try([{expression}])" for expression in expressions)
    try:
        columns = sql.table(f"SELECT {selected} FROM many ORDER BY id").columns
    except Exception as error:
        if not re.search(r"\[(invalid_request|unsupported)\]", str(error)):
            raise
        if len(expressions) == 1:
            return [[ERROR] * len(ROWS)]
        return [values for one in expressions for values in in_sql(sql, [one])]
    return [[value[0] if value else ERROR for value in one.to_pylist()] for one in columns]


def comparable(value):
    """What a comparison sees of a value, whatever its type."""
    if isinstance(value, dt.date) and not isinstance(value, dt.datetime):
        return dt.datetime.combine(value, dt.time())
    if isinstance(value, dt.datetime):
        return value.astimezone(dt.UTC).replace(tzinfo=None) if value.tzinfo else value
    if isinstance(value, float):
        return "not a number" if math.isnan(value) else Decimal(repr(value))
    return value


def find_differences(sql, expressions):
    """Map each expression to the rows in which it has two values."""
    found = {}
    for expression, values in zip(expressions, in_sql(sql, expressions), strict=True):
        pairs = enumerate(zip(in_filter(expression), values, strict=True))
        found[expression] = {n: two for n, two in pairs if comparable(two[0]) != comparable(two[1])}
    return found


def read_docs():
    """Yield the examples of each row of the tables, and what they give in a filter and in SQL."""
    page = PAGES["expressions.md"].read_text()
    section = page.partition("## Where filters and SQL differ")[2].partition("\n## ")[0]
    for examples, *results in re.findall(r"^\| (`.*?) \| (.*?) \| (.*?) \|", section, re.MULTILINE):
        yield re.findall("`(.*?)`", examples), results


def test_every_function_of_filters_is_compared():
    called = set(re.findall(r"(\w+)\(", " ".join(EXPRESSIONS)))
    assert called >= {*functions._FUNCTIONS, *functions._ALIASES}


def test_there_is_no_difference_but_those_listed(sql):
    alike = [expression for expression in EXPRESSIONS if expression not in dict(ALLOWED)]
    assert {one: rows for one, rows in find_differences(sql, alike).items() if rows} == {}

    found = find_differences(sql, list(dict(ALLOWED)))
    unlisted = {expression: dict(rows) for expression, rows in found.items()}
    conditions = in_sql(sql, [condition for _, condition in ALLOWED])
    for (expression, condition), holds in zip(ALLOWED, conditions, strict=True):
        listed = [row for row in found[expression] if holds[row] is True]
        assert listed, f"{expression} is the same in both where {condition}"
        for row in listed:
            unlisted[expression].pop(row, None)
    assert {expression: rows for expression, rows in unlisted.items() if rows} == {}


def test_the_docs_have_each_difference_with_its_values(sql):
    assert [examples[0] for examples, _ in read_docs()] == list(DIFFERENCES)
    wrong = []
    for examples, results in read_docs():
        for example, (in_statement, *_) in zip(examples, in_sql(sql, examples), strict=True):
            for value, result in zip([in_filter(example)[0], in_statement], results, strict=True):
                if result.startswith("`"):
                    ((stated,),) = sql.rows(f"SELECT {result.strip('`')}")
                    is_right = comparable(value) == comparable(stated)
                else:
                    is_right = (value is ERROR) == (result == "An error")
                wrong += [] if is_right else [(example, value, result)]
    assert wrong == []
