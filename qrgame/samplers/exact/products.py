"""Three matrix products, which sum over every set of some densely coupled sites.

Cut the sites into thirds. Table k has a row for each subset of third k and a column for each subset
of the next, and holds exp(the row's own utility + the couplings between the two). Z is the trace
of the three tables' product.
"""

import math
from functools import cache, cached_property

import numpy as np
from numpy.random import Generator

from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.numerics import every_set, pick_in_rows

# Log entries are shifted to end at HIGHEST and raised to LOWEST, so that a product of three neither
# overflows nor is denormal. That adds at most 2^sites exp(ceiling + LOWEST - HIGHEST) to Z.
HIGHEST, LOWEST = 225.0, -235.0
SAFE_RANGE = 390.0
"""With log Z at most this far below the ceiling, the raised entries are lost in rounding."""
_ENTRIES_AT_ONCE = 2**16
"""Draws are finished in batches whose weights fit the processor's cache."""


def product_seconds(size: int) -> float:
    return 8e-5 + 3e-9 * _entries(size) + 1e-10 * 2.0**size


def product_bytes(size: int) -> int:
    """The three tables, and as much again for their products and for drawing."""
    return 16 * _entries(size)


def _entries(size: int) -> int:
    return sum(2 ** (size - (size + k) // 3) for k in range(3))


@cache
def subsets(size: int) -> Floats:
    return every_set(size).astype(float)


class Product:
    """The sets of a few sites, with u = linear.x + x'Jx / 2."""

    def __init__(self, linear: Floats, couplings: Floats) -> None:
        self.size = size = len(linear)
        self.thirds = [slice(size * k // 3, size * (k + 1) // 3) for k in range(3)]
        self.subsets = [subsets(third.stop - third.start) for third in self.thirds]
        self._logs = []
        for k, (third, rows) in enumerate(zip(self.thirds, self.subsets, strict=True)):
            fields = rows @ couplings[third]
            own = np.vecdot(rows, linear[third] + 0.5 * fields[:, third])
            table = fields[:, self.thirds[k - 2]] @ self.subsets[k - 2].T
            table += own[:, None]
            self._logs.append(table)
        self._tops = [float(table.max()) for table in self._logs]
        self.ceiling = sum(self._tops)
        """No set has a higher utility."""

    @cached_property
    def _tables(self) -> list[Floats]:
        for table, top in zip(self._logs, self._tops, strict=True):
            table += HIGHEST - top
            np.exp(np.maximum(table, LOWEST, out=table), out=table)
        return self._logs

    def _joint(self, k: int) -> Floats:
        """Table k with the remaining third summed out."""
        joint = self._tables[k - 1].T @ self._tables[k - 2].T
        joint *= self._tables[k]
        return joint

    @cached_property
    def _first_joint(self) -> Floats:
        return self._joint(0)

    @cached_property
    def log_partition(self) -> float:
        return math.log(self._first_joint.sum()) - 3 * HIGHEST + self.ceiling

    def rates(self) -> Floats:
        """E[xx'], whose diagonal is the visit rates."""
        rates = np.empty((self.size, self.size))
        for k, (third, rows) in enumerate(zip(self.thirds, self.subsets, strict=True)):
            joint = self._joint(k) if k else self._first_joint
            following = self.thirds[k - 2]
            rates[third, third] = (rows.T * joint.sum(axis=1)) @ rows
            rates[third, following] = rows.T @ joint @ self.subsets[k - 2]
            rates[following, third] = rates[third, following].T
        return rates / self._first_joint.sum()

    def draw(self, count: int, rng: Generator) -> Ints:
        """Codes of independent draws: two thirds from their joint table, then the last."""
        joint = self._first_joint
        cells = rng.choice(joint.size, count, p=joint.ravel() / joint.sum())
        first, second = np.divmod(cells, joint.shape[1])
        by_first = np.ascontiguousarray(self._tables[2].T)
        by_second = self._tables[1]
        # The last third is drawn in two halves, because running totals of long rows are slow.
        low = 2 ** (self.subsets[2].shape[1] // 2)
        last = np.empty(count, np.int64)
        batch = max(1, _ENTRIES_AT_ONCE // by_first.shape[1])
        for begin in range(0, count, batch):
            check_deadline()
            some = slice(begin, begin + batch)
            weights = by_first[first[some]] * by_second[second[some]]
            weights = weights.reshape(len(weights), -1, low)
            high = pick_in_rows(weights @ np.ones(low), rng)
            last[some] = high * low + pick_in_rows(weights[np.arange(len(high)), high], rng)
        return first | second << self.thirds[1].start | last << self.thirds[2].start
