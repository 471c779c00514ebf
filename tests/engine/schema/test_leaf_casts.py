"""Numbers are converted as Hudi's Java code converts them."""

from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine.schema.leaf_casts import float_text, float_to_double, text_to_decimal


def test_doubles_print_as_in_java():
    texts = ["0.0", "-0.0", "100.0", "0.001", "9.99E-4", "9999999.0", "1.0E7", "-1.2345678E7"]
    texts += ["1.5E-7", "1.7976931348623157E308", "NaN", "Infinity", "-Infinity"]
    values = pa.array([1.0, None, *map(float, texts)]).slice(1)
    assert float_text(values).to_pylist() == [None, *texts]


def test_floats_print_their_own_shortest_digits():
    values = pa.array([1.1, 0.001, 1e10], pa.float32())
    assert float_text(values).to_pylist() == ["1.1", "0.001", "1.0E10"]


def test_any_double_parses_back_from_its_text():
    values = pa.array(np.frombuffer(np.random.default_rng(1).bytes(80_000), np.float64))
    parsed = [float(text) for text in float_text(values).to_pylist()]
    np.testing.assert_array_equal(parsed, values)


def test_a_widened_float_is_the_double_that_its_text_denotes():
    random = np.random.default_rng(2)
    floats = np.concatenate(
        [
            np.frombuffer(random.bytes(400_000), np.float32),
            (random.integers(-(10**6), 10**6, 20_000) / 100).astype(np.float32),
            (2.0 ** np.arange(-149, 128)).astype(np.float32),
            np.array([0, np.inf, -np.inf], np.float32),
        ]
    )
    values = pa.array(floats, mask=random.random(len(floats)) < 0.1).slice(3)
    widened = float_to_double(values)
    assert widened.is_null() == values.is_null()
    np.testing.assert_array_equal(widened, values.cast(pa.string()).cast(pa.float64()))


def test_decimals_round_halves_away_from_zero():
    texts = ["1.005", "-1.005", "1.00499999", "0.005", "1E2", "4.9E-324", "999.994", "-0.0"]
    rounded = [Decimal(text).quantize(Decimal("0.01"), ROUND_HALF_UP) for text in texts]
    assert text_to_decimal(pa.array([*texts, None]), 5, 2).to_pylist() == [*rounded, None]


@pytest.mark.parametrize("text", ["999.995", "1000", "1E300", "NaN", "one", "", "0." + "1" * 90])
def test_what_a_decimal_cannot_hold_is_an_error(text):
    with pytest.raises(pa.ArrowInvalid):
        text_to_decimal(pa.array([text]), 5, 2)
