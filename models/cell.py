"""What a query asks for, as plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell:
    """The allowed x in {0,1}^n with u(x) >= threshold that meet some parities.

    u(x) = linear . x + the coupling of each pair whose sites are both in x.
    """

    linear: NDArray[np.float64]
    pairs: NDArray[np.int64]
    couplings: NDArray[np.float64]
    weights: NDArray[np.float64]
    lower: NDArray[np.float64]
    upper: NDArray[np.float64]
    custom: Callable[[Any], None] | None
    threshold: float
    parities: NDArray[np.bool_]
    """Rows (a, b) for a . bits = b (mod 2), none with a = 0. The bits are x, then any extras."""
    buckets: tuple[float, ...] = ()
    """For PAWS: a set with u(x) below buckets[i] must raise one of the i-th group of extra bits."""

    @property
    def bits(self) -> int:
        return self.parities.shape[1] - 1
