"""What each exact method offers the sampler, and the logistic function for compiled loops."""

import math
from typing import Protocol

import numba
import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Sets

UNDERFLOW = -600.0
"""Log weights are raised to this before exp, since arithmetic on denormal numbers is slow."""
_LOG_2 = math.log(2)
# Taylor coefficients in pairs, the highest first: of exp(t), and of 2 atanh(t) / t in t squared.
_EXP = tuple((1 / math.factorial(k), 1 / math.factorial(k + 1)) for k in range(12, -1, -2))
_TWICE_ATANH = tuple((2 / k, 2 / (k + 2)) for k in range(29, 0, -4))


class Method(Protocol):
    @property
    def nbytes(self) -> int:
        """What the plan holds between calls."""
        ...

    def seconds(self, model: ChoiceModel) -> float:
        """The predicted time of `totals`."""
        ...

    def totals(self, model: ChoiceModel) -> tuple[float, Floats]:
        """log Z, without the model's offset, and the moments."""
        ...

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Sets: ...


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
