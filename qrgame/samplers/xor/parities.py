"""Random parity constraints a . x = b (mod 2), and their linear algebra over GF(2).

The points that meet the first j parities are an affine subspace, the j-th *cell*. Each cell is half
of the one before it, or all of it, or empty. Inside, a row is an integer whose bit i is column i.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.runtime.arrays import Ints, Sets

_SPARE_ROWS = 128
"""Some point outlasts this many rows more than there are bits with probability 2^-128."""


class Subspace(NamedTuple):
    """The points `origin` xor any of the `basis`, whose vectors come deepest first."""

    origin: Sets
    basis: Sets
    depths: Ints
    """A point meets as many parities as the least depth among its basis vectors."""


class Parities:
    """Rows (a, b) of fair coins, up to the first that leaves no point."""

    def __init__(self, bits: int, rng: Generator) -> None:
        rows = rng.integers(2, size=(bits + _SPARE_ROWS, bits + 1), dtype=bool)
        self.bits = bits
        self._origin = 1 << bits  # the extra bit picks up each row's right-hand side
        self._basis: list[tuple[int, int]] = []
        free = [1 << column for column in range(bits)]
        for depth, row in enumerate(_pack(rows)):
            vector = next((each for each in free if _odd(each & row)), 0)
            if _odd(self._origin & row):
                if not vector:
                    break
                self._origin ^= vector
            if vector:
                free.remove(vector)
                free = [each ^ vector if _odd(each & row) else each for each in free]
                self._basis.append((depth, vector))
        self._basis += [(depth, vector) for vector in free]
        self.rows: Sets = rows[:depth]
        """Some point meets them all, and no point meets the one that came next."""

    def __len__(self) -> int:
        return len(self.rows)

    def met(self, points: Sets) -> Ints:
        """How many parities each point meets before it first breaks one."""
        sums = points.astype(np.float32) @ self.rows[:, :-1].T.astype(np.float32)
        holds = (sums.astype(np.int32) & 1) == self.rows[:, -1]
        return np.logical_and.accumulate(holds, axis=1).sum(axis=1)

    def cell(self, count: int) -> Subspace:
        """The points that meet the first `count` parities."""
        basis = [each for each in reversed(self._basis) if each[0] >= count]
        points = _unpack([self._origin, *(vector for _, vector in basis)], self.bits + 1)[:, :-1]
        depths = np.array([depth for depth, _ in basis], dtype=np.int64)
        return Subspace(origin=points[0], basis=points[1:], depths=depths)

    def reduced(self, count: int, columns: Ints) -> tuple[Sets, Sets]:
        """The first `count` rows in reduced echelon form; and the later rows without their pivots.

        Pivots are taken in the order of `columns`. No cell changes, and solvers need far fewer
        nodes, since a pivot is fixed as soon as the free columns are.
        """
        waiting = _pack(self.rows[:count])
        later = _pack(self.rows[count:])
        done: list[int] = []
        for column in columns.tolist():
            bit = 1 << column
            if pivot := next((row for row in waiting if row & bit), 0):
                waiting.remove(pivot)
                for rows in (waiting, later, done):
                    rows[:] = [row ^ pivot if row & bit else row for row in rows]
                done.append(pivot)
        return _unpack(done, self.bits + 1), _unpack(later, self.bits + 1)


def _odd(bits: int) -> int:
    return bits.bit_count() & 1


def _pack(rows: Sets) -> list[int]:
    packed = np.packbits(rows, axis=1, bitorder="little")
    data = packed.tobytes()
    width = packed.shape[1]
    return [int.from_bytes(data[k : k + width], "little") for k in range(0, len(data), width)]


def _unpack(rows: list[int], columns: int) -> Sets:
    width = -(-columns // 8)
    packed = np.frombuffer(b"".join(row.to_bytes(width, "little") for row in rows), np.uint8)
    return np.unpackbits(packed.reshape(-1, width), axis=1, count=columns, bitorder="little") > 0
