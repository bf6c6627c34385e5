"""Small numerical pieces that several samplers share."""

import math

import numba
import numpy as np
from numpy.random import Generator

from qrgame.runtime.arrays import Floats, Ints, Sets

UNSEEN = 3.0
"""The rule of three: an event that n draws did not show has a chance below 3 / n, at 95%."""
SATURATED = 40.0
"""More utility than this changes no probability."""
UNDERFLOW = -600.0
"""Log weights are raised to this before exp, since arithmetic on denormal numbers is slow."""
_LOG_2 = math.log(2)
# Taylor coefficients in pairs, the highest first: of exp(t), and of 2 atanh(t) / t in t squared.
_EXP = tuple((1 / math.factorial(k), 1 / math.factorial(k + 1)) for k in range(12, -1, -2))
_TWICE_ATANH = tuple((2 / k, 2 / (k + 2)) for k in range(29, 0, -4))


def unpack(codes: Ints, size: int) -> Sets:
    """The sets in which site i is bit i of the code."""
    octets = codes.astype("<i8").view(np.uint8).reshape(-1, 8)
    return np.unpackbits(octets, axis=1, count=size, bitorder="little").view(bool)


def every_set(size: int) -> Sets:
    return unpack(np.arange(1 << size), size)


def pick_in_rows(weights: Floats, rng: Generator) -> Ints:
    """A column of each row, in proportion to its weight."""
    running = weights.cumsum(axis=1)
    return (running > rng.random((len(running), 1)) * running[:, -1:]).argmax(axis=1)


def systematic(weights: Floats, count: int, rng: Generator) -> Ints:
    """Systematic sampling: each index comes up its share of `count` times, rounded at random."""
    ends = weights.cumsum()
    marks = (np.arange(count) + rng.random()) / count * ends[-1]
    return np.searchsorted(ends[:-1], marks, side="right")


@numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True)
def logistic(odds: float) -> tuple[float, float]:
    """1 / (1 + exp(-odds)) and log(1 + exp(odds)), to within rounding, for use in kernels.

    Numba's exp and log take one number at a time, where these series take a vector of them.
    Their odd and even terms are summed apart, which halves the wait.
    """
    gap = min(abs(odds), -UNDERFLOW)
    # exp(-gap) = 2^-halvings exp(rest), and the power of two is built from its bits.
    halvings = np.floor(gap * (1 / _LOG_2) + 0.5)
    rest = halvings * _LOG_2 - gap
    even = odd = 0.0
    for first, second in _EXP:
        even = even * (rest * rest) + first
        odd = odd * (rest * rest) + second
    power = np.int64((1023 - np.int64(halvings)) << 52).view(np.float64)
    ratio = (even + odd * rest) * power if abs(odds) <= -UNDERFLOW else 0.0
    # log(1 + ratio) = 2 atanh(tangent)
    tangent = ratio / (2 + ratio)
    square = tangent * tangent
    even = odd = 0.0
    for first, second in _TWICE_ATANH:
        even = even * (square * square) + first
        odd = odd * (square * square) + second
    gain = max(odds, 0.0) + tangent * (even + odd * square)
    return (1.0 if odds > 0 else ratio) / (1 + ratio), gain
