"""Operators, casts and functions, seen through the text of their results."""

import math
import random
import re
from decimal import Decimal
from fractions import Fraction

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr.clauses import parse_assignments


def texts(sql, **columns):
    rows = pa.table(columns or {"unused": [0]})
    rows = rows.append_column("out", pa.nulls(rows.num_rows, pa.string()))
    return parse_assignments({"out": sql}, rows.schema).apply(rows)["out"].to_pylist()


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("1 + 2 * -3", "-5"),
        ("7 / 2", "3.5"),
        ("-7 DIV 2", "-3"),
        ("-7 % 2", "-1"),
        ("mod(-7.5, 2)", "-1.5"),
        ("7.5e0 % 2", "1.5"),
        ("0.1 + 0.2", "0.3"),
        ("2.00 / 3", "0.666667"),
        ("1 + NULL", None),
        ("abs(-1.50)", "1.50"),
        ("round(2.5)", "3"),
        ("round(-9.995, 2)", "-10.00"),
        ("round(1.005e0, 2)", "1.01"),
        ("round(1e300, 2)", "1e+300"),
        ("round(125, -1)", "130"),
        ("floor(-1.5) || ceil(9.5) || ceiling(1.2e0) || floor(3)", "-21023"),
        ("pow(2, 3) + sqrt(4) + sign(-3) + exp(0) + log10(100)", "12.0"),
        ("ln(0)", None),
        ("isnan(sqrt(-1))", "true"),
        ("greatest(1, NULL, 2.5)", "2.5"),
        ("greatest(1, CAST('nan' AS double))", "NaN"),
        ("least(NULL, 'b', 'a')", "a"),
        ("coalesce(NULL, 1, 1 / 0)", "1.0"),
        ("ifnull(nullif(1, 1), 2)", "2"),
        ("if(1 > NULL, 'a', 'b')", "b"),
        ("CASE 2 WHEN 1 THEN 'a' WHEN 2 THEN 'b' END", "b"),
        ("CASE WHEN FALSE THEN 1 / 0 END", None),
        ("CASE WHEN TRUE THEN NULL END", None),
        ("CAST(-1.9 AS int)", "-1"),
        ("CAST(-1.9e0 AS long)", "-1"),
        ("CAST(' +12 ' AS int)", "12"),
        ("CAST('1.255' AS decimal(5, 2))", "1.26"),
        ("CAST(1e-300 AS decimal(20, 10))", "0.0000000000"),
        ("CAST(CAST(0.3 AS decimal(38, 18)) AS double)", "0.3"),
        ("-0.00000001", "-0.00000001"),
        ("CAST(TRUE AS int) || CAST(0.0 AS boolean) || CAST('TRUE' AS boolean)", "1falsetrue"),
        ("CAST(TIMESTAMP '1969-12-31 23:00:00' AS date)", "1969-12-31"),
        ("TIMESTAMP '2024-01-01 10:00:00.120+01:00'", "2024-01-01 09:00:00.12"),
        ("upper('é') || lower('É') || reverse('aé') || length('東京')", "Éééa2"),
        ("concat('a', NULL)", None),
        ("concat_ws('-', NULL, 'a', NULL, 1)", "a-1"),
        ("concat_ws('-', NULL)", ""),
        ("substr('héllo', 2) || substring('héllo' FROM -4 FOR 2)", "élloél"),
        ("left('héllo', 2) || right('héllo', 9) || right('a', 0) || right('ab', -1)", "héhéllo"),
        ("trim(' a ') || ltrim(' b ') || rtrim(' c ')", "ab  c"),
        ("trim(LEADING 'x' FROM 'xax')", "ax"),
        ("lpad(7, 3, '0') || rpad('abc', 2)", "007ab"),
        ("replace('aba', 'a', 'c') || replace('ab', 'a') || replace('a', '', 'x')", "cbcba"),
        ("instr('é@b', '@') || instr('a', 'b') || position('' IN 'a')", "201"),
        ("startswith('ab', 'a') AND endswith('ab', 'b') AND NOT contains('ab', 'c')", "true"),
        (r"regexp_replace('a12', '(\d)', '\$$1')", "a$1$2"),
        ("year('2024-03-10') || quarter('2024-03-10') || dayofweek('2024-03-10')", "202411"),
        ("extract(hour FROM TIMESTAMP '2024-03-10 23:30:00-01:00')", "0"),
        ("DATE '2024-02-28' + 2", "2024-03-01"),
        ("date_sub('2024-03-01', 1)", "2024-02-29"),
        ("datediff('2024-03-01', '2024-02-01 23:00:00')", "29"),
        ("add_months('2024-01-31', 1)", "2024-02-29"),
        ("add_months('2024-01-31', NULL)", None),
        ("DATE '2024-02-29' - INTERVAL 1 YEAR", "2023-02-28"),
        ("DATE '2024-02-29' + INTERVAL '90 minutes'", "2024-02-29 01:30:00"),
        ("TIMESTAMP '2024-03-31 10:00:00' + INTERVAL -1 MONTH", "2024-02-29 10:00:00"),
        ("date_trunc('WEEK', '2024-03-10 10:00:00')", "2024-03-04 00:00:00"),
    ],
)
def test_value(sql, expected):
    assert texts(sql) == [expected]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("2147483647 + 1", "overflow"),
        ("abs(-9223372036854775808)", "overflow"),
        ("9" * 38 + " + 1", "precision"),
        ("1 / 0", "by zero"),
        ("1.5 / 0", "by zero"),
        ("1.5 % 0", "by zero"),
        ("1e0 % 0", "by zero"),
        ("round(2147483647, -1)", "out of bounds"),
        ("CAST(9223372036854775808e0 AS bigint)", "out of bounds"),
        ("CAST(sqrt(-1) AS int)", "cast to int"),
        ("CAST(1e300 AS float)", "out of range"),
        ("CAST(1e300 AS decimal(38, 0))", "out of range"),
        ("CAST(99.95 AS decimal(3, 1))", "precision"),
        ("CAST('1.5' AS int)", "1.5"),
        ("CAST(DATE '2024-01-01' AS int)", "cannot cast date to int"),
        ("TRY_CAST('a' AS int)", "TRY_CAST is not supported"),
        ("'a' + 1", "expected a number, not string"),
        ("1.5 DIV 1", "DIV takes integers"),
        ("coalesce(1, 'a')", "cannot mix int and string"),
        ("lpad('a', 1000000000)", "at most 65536"),
        ("now() + INTERVAL 1.5 DAYS", "a whole number and one unit"),
        ("date_trunc('mnth', now())", 'did you mean "month"?'),
    ],
)
def test_refusal(sql, cause):
    with pytest.raises(InvalidRequestError, match=re.escape(cause)):
        texts(sql)


def test_substring_cuts_each_row_at_its_own_place():
    def model(text, start, count):
        if None in (text, start, count):
            return None
        first = len(text) + start if start < 0 else max(start - 1, 0)
        return text[max(first, 0) : max(first + count, 0)]

    rng = random.Random(0)
    words = rng.choices(["", "a", "héllo", "東京🙂x", None], k=500)
    starts, counts = (rng.choices([*range(-7, 8), None], k=500) for _ in range(2))
    sliced = pa.array(["skipped", *words])[1:]
    actual = texts("substring(s, a, b)", s=sliced, a=starts, b=counts)
    assert actual == list(map(model, words, starts, counts))


@pytest.mark.parametrize("operator", "+-*/")
@pytest.mark.parametrize(("precision", "scale"), [(10, 0), (12, 2), (38, 2), (38, 18)])
def test_decimal_arithmetic_is_exact_to_the_last_digit_kept(operator, precision, scale):
    rng = random.Random(scale)
    a, b = (
        [
            Decimal(f"{rng.randint(-(10 ** (scale + 6)), 10 ** (scale + 6))}e-{scale}")
            for _ in range(50)
        ]
        for _ in range(2)
    )
    type = pa.decimal128(precision, scale)
    results = texts(f"a {operator} b", a=pa.array(a, type), b=pa.array(b, type))
    for x, y, result in zip(map(Fraction, a), map(Fraction, b), results, strict=True):
        exact = {"+": x + y, "-": x - y, "*": x * y, "/": x / y}[operator]
        steps = 10 ** len(result.partition(".")[2])
        rounded = Fraction(math.floor(abs(exact) * steps + Fraction(1, 2)), steps)
        assert Fraction(result) == (rounded if exact > 0 else -rounded)
        assert steps >= 10 ** min(scale, 6)
