"""Java's hash of strings, by which Hudi picks buckets and file groups."""

from functools import cache

import numpy as np
import numpy.typing as npt

from hudi_flight_engine.keygen.columns import Codes, Values, bytes_of

Hashes = npt.NDArray[np.uint32]

_INVERSE_OF_31 = pow(31, -1, 2**32)
_TABLED_UNITS = 1 << 19


def string_hashes(values: Values) -> Hashes:
    """Java's `String.hashCode`, the sum of each unit times 31 to its distance from the end.

    31 has an inverse modulo 2**32, so one running sum over the whole buffer serves every
    string: weigh unit i by 31**-(i + 1), and scale each string's share by 31**end.
    """
    units, offsets = _utf16(values)
    weights, scales = _tabled() if len(units) < _TABLED_UNITS else _powers(len(units) + 1)
    sums = np.zeros(len(units) + 1, np.uint32)
    np.cumsum(weights[1 : len(units) + 1] * units, dtype=np.uint32, out=sums[1:])
    hashes: Hashes = np.diff(sums[offsets]) * scales[offsets[1:]]
    return hashes


@cache
def _tabled() -> tuple[Hashes, Hashes]:
    return _powers(_TABLED_UNITS)


def _powers(count: int) -> tuple[Hashes, Hashes]:
    """Of the inverse of 31 and of 31, from the 0th on."""
    factors = np.full((2, count), [[_INVERSE_OF_31], [31]], np.uint32)
    factors[:, 0] = 1
    inverses, powers = factors.cumprod(axis=1, dtype=np.uint32)
    return inverses, powers


def _utf16(values: Values) -> tuple[npt.NDArray[np.uint8 | np.uint16], Codes]:
    data, offsets = bytes_of(values)
    raw = np.frombuffer(data, np.uint8)
    if raw.max(initial=0) < 0x80:
        return raw, offsets
    # A character's first byte stands for one unit, or two if it starts a four-byte sequence.
    units_per_byte = ((raw & 0xC0) != 0x80).astype(np.int32) + (raw >= 0xF0)
    unit_offsets = np.concatenate([[0], units_per_byte.cumsum()])[offsets].astype(np.int32)
    return np.frombuffer(str(data, "utf-8").encode("utf-16-le"), "<u2"), unit_offsets
