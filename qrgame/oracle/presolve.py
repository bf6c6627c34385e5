"""Testing given sets against a custom block in microseconds, where a query takes milliseconds.

Bounds are propagated through the rows, and integers branched on. A set is allowed once values
are found that meet every row, and forbidden if every branch ends in a contradiction. The rest
is left to the solver.
"""

from typing import TYPE_CHECKING

import numpy as np

from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline

if TYPE_CHECKING:
    from qrgame.models.block import Block

FORBIDDEN, ALLOWED, UNDECIDED = 0, 1, 2
_MOST_ROW_VISITS, _DEEPEST = 100_000, 128
_SETS_AT_ONCE = 128
_LARGEST_BOUND = 1e15
"""Bounds that feed each other would overflow."""
_LARGEST_GUESS = 1e6
"""The rounding of larger values could hide a broken row."""


class Presolver:
    def __init__(self, block: "Block") -> None:
        """It holds the rows as inequalities, indexed both by row and by column."""
        sides = [(row.columns, *side, row.tolerance) for row in block.rows for side in row.sides()]
        columns = np.concatenate([np.zeros(0, dtype=np.int64), *(side[0] for side in sides)])
        weights = np.concatenate([[], *(side[1] for side in sides)])
        starts = np.cumsum([0, *(len(side[0]) for side in sides)])
        order = np.argsort(columns, kind="stable")
        self._arrays = (
            *(np.array([block.lower, block.upper]), block.integer),
            *(starts, columns, weights, np.array([side[2] for side in sides], dtype=float)),
            np.array([side[3] for side in sides], dtype=float),
            np.searchsorted(columns[order], np.arange(len(block.lower) + 1)),
            np.searchsorted(starts, order, side="right") - 1,
        )

    def decide(self, sets: Sets) -> Ints:
        sets, verdicts = np.ascontiguousarray(sets), np.empty(len(sets), dtype=np.int64)
        stack = np.empty((_DEEPEST, *self._arrays[0].shape))
        for first in range(0, len(sets), _SETS_AT_ONCE):
            check_deadline()
            span = slice(first, first + _SETS_AT_ONCE)
            _decide(sets[span], *self._arrays, stack, verdicts[span])
        return verdicts


@kernel
def _decide(
    sets: Sets,
    bounds: Floats,
    integer: Sets,
    starts: Ints,
    columns: Ints,
    weights: Floats,
    limits: Floats,
    tolerances: Floats,
    column_starts: Ints,
    rows: Ints,
    stack: Floats,
    verdicts: Ints,
) -> None:
    size, count = sets.shape[1], len(integer)
    ring = len(limits) + 1
    queue, queued = np.empty(ring, np.int64), np.zeros(ring, np.bool_)
    split = np.empty(len(stack), np.int64)  # the column on which each waiting branch differs

    def wake(column: int, tail: int) -> int:
        for entry in range(column_starts[column], column_starts[column + 1]):
            if not queued[rows[entry]]:
                queue[tail % ring], queued[rows[entry]] = rows[entry], True
                tail += 1
        return tail

    for case in range(len(sets)):
        depth, head, tail, guessed, verdicts[case] = 0, 0, len(limits), False, FORBIDDEN
        for row in range(len(limits)):
            queue[row], queued[row] = row, True
        for column in range(count):
            stack[0, 0, column], stack[0, 1, column] = bounds[0, column], bounds[1, column]
            if column < size:
                stack[0, 0, column] = stack[0, 1, column] = sets[case, column]
            if stack[0, 0, column] < bounds[0, column] or stack[0, 1, column] > bounds[1, column]:
                depth = -1
            if bounds[0, column] > bounds[1, column]:
                depth = -1
        while depth >= 0:
            if head > _MOST_ROW_VISITS or depth == len(stack) - 1:
                verdicts[case] = UNDECIDED
                break
            if head < tail:
                row, head = queue[head % ring], head + 1
                queued[row] = False
                slack, endless, tolerance = limits[row], 0, tolerances[row]
                for entry in range(starts[row], starts[row + 1]):
                    term = weights[entry] * stack[depth, int(weights[entry] < 0), columns[entry]]
                    endless += term == -np.inf
                    slack -= 0.0 if term == -np.inf else term - 1e-14 * abs(term)
                if endless == 0 and slack < -tolerance:
                    verdicts[case] = UNDECIDED if guessed else verdicts[case]
                    for waiting in range(head, tail):
                        queued[queue[waiting % ring]] = False
                    depth, guessed = depth - 1, False
                    tail = wake(split[depth], head) if depth >= 0 else head
                    continue
                for entry in range(starts[row], starts[row + 1] if endless < 2 else 0):
                    column, weight = columns[entry], weights[entry]
                    near, sign = int(weight < 0), 1.0 if weight > 0 else -1.0
                    base = sign * stack[depth, near, column]
                    if endless == (base == -np.inf):
                        end = slack / abs(weight) if endless else base + max(slack, 0) / abs(weight)
                        end = np.floor(end + tolerance / abs(weight)) if integer[column] else end
                        if -_LARGEST_BOUND < end < sign * stack[depth, 1 - near, column] - 1e-9:
                            stack[depth, 1 - near, column] = sign * end
                            tail = wake(column, tail)
                continue
            # Branch on the first open integer. With none left, guess a value for the first real.
            chosen, branch = -1, False
            for column in range(size, count):
                width = stack[depth, 1, column] - stack[depth, 0, column]
                branch = integer[column] and 0 < width < np.inf and not guessed
                chosen = column if branch or (chosen < 0 and width > 0) else chosen
                if branch:
                    break
            if chosen < 0:
                verdicts[case] = ALLOWED
                break
            low, high = stack[depth, 0, chosen], stack[depth, 1, chosen]
            if branch:
                for side in range(2):
                    for column in range(count):
                        stack[depth + 1, side, column] = stack[depth, side, column]
                split[depth], stack[depth, 1, chosen] = chosen, (low + high) // 2
                depth += 1
                stack[depth, 0, chosen] = (low + high) // 2 + 1
            else:
                guess, guessed = low if low > -_LARGEST_GUESS else max(low, min(high, 0.0)), True
                stack[depth, 0, chosen] = stack[depth, 1, chosen] = guess
            tail = wake(chosen, tail)
