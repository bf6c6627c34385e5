"""Testing given sets against a custom block in microseconds, where a query takes milliseconds.

Bounds are propagated through the rows and rounded outwards, and integers are branched on. A set is
*forbidden* if every branch ends in a contradiction. It is *allowed* once values are in hand that
meet each row to the rounding of its terms. A guess at a real variable that comes to nothing proves
nothing, so such a set is left to the solver, whose values are then tested in the same way.

No tolerance is absolute, and sums of whole numbers get none, so a chain of big Ms has nothing to
multiply.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qrgame.game.limits import Limits
from qrgame.game.rows import ACCURACY, LARGEST_TOTAL, ROUNDING, without_dust
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline

if TYPE_CHECKING:
    from qrgame.models.block import Block

FORBIDDEN, ALLOWED, UNDECIDED = 0, 1, 2
_MOST_ROW_VISITS = 100_000
"""For one set. About as long as a query takes."""
_DEEPEST = 128
_SETS_AT_ONCE = 128
"""So many take at most a fraction of a second, between two looks at the time limit."""
_LEAST_STEP = 1e-9
"""Bounds that feed each other could creep for ever. Each must move by this share of its size."""
_SMALLEST, _LARGEST = 1e-100, 1e100
"""Nor is a bound followed beyond these sizes."""
_SOLVER_NOISE = 1e-9
"""A solver's value this near to zero is tried as zero."""
_MAGNIFIED = 1e9
_NONE = -1


class _Sides(NamedTuple):
    """Inequalities weights . variables <= limit, as a sparse matrix both by row and by column."""

    starts: Ints
    columns: Ints
    weights: Floats
    limits: Floats
    column_starts: Ints
    rows: Ints
    integer: Sets


class Presolver:
    def __init__(self, block: "Block") -> None:
        self._block = block
        self._names: list[str] = []
        columns = [np.zeros(0, np.int64)]
        weights = [np.zeros(0)]
        limits = []
        binary = block.integer & (block.lower >= 0) & (block.upper <= 1)
        for row in block.rows:
            for side, limit in row.sides():
                # Other variables have units of their own, beside which no weight is small.
                counted = binary[row.columns]
                largest = np.abs(side[counted]).max(initial=0)
                kept = ~counted | (without_dust(side, largest) != 0)
                columns.append(row.columns[kept])
                weights.append(side[kept])
                limits.append(without_dust(np.array(limit), largest))
                self._names.append(row.name)
        starts = np.cumsum([len(each) for each in columns])
        flat = np.concatenate(columns)
        by_column = np.argsort(flat, kind="stable")
        self._bounds = np.array([block.lower, block.upper])
        self._sides = _Sides(
            starts=starts,
            columns=flat,
            weights=np.concatenate(weights),
            limits=np.array(limits, dtype=float),
            column_starts=np.searchsorted(flat[by_column], np.arange(len(block.lower) + 1)),
            rows=np.searchsorted(starts, by_column, side="right") - 1,
            integer=block.integer,
        )

    def decide(self, sets: Sets) -> Ints:
        """FORBIDDEN, ALLOWED or UNDECIDED for each set."""
        size = sets.shape[1]
        lower, upper = self._bounds[:, :size]
        verdicts = np.full(len(sets), FORBIDDEN)
        if (self._bounds[0] > self._bounds[1]).any():
            return verdicts
        possible = np.flatnonzero(((sets >= lower) & (sets <= upper)).all(axis=1))
        guesses = np.zeros(len(self._sides.integer))
        for first in range(0, len(possible), _SETS_AT_ONCE):
            check_deadline()
            some = possible[first : first + _SETS_AT_ONCE]
            verdicts[some] = _decide(self._sides, self._bounds, sets[some], guesses)[:, 0]
        return verdicts

    def broken_row(self, values: Floats) -> str | None:
        """None if the rows can be met with a solver's integers, and reals near to its own."""
        integer = self._sides.integer
        bounds = np.where(integer, values.round(), self._bounds)
        no_sites = np.zeros((1, 0), bool)
        guesses = np.where(np.abs(values) < _SOLVER_NOISE, 0, values)
        verdict, row = _decide(self._sides, bounds, no_sites, guesses)[0]
        if verdict == UNDECIDED:
            guesses = self._polished(bounds, guesses)
            verdict, row = _decide(self._sides, bounds, no_sites, guesses)[0]
        return None if verdict == ALLOWED else self._names[row]

    def _polished(self, bounds: Floats, values: Floats) -> Floats:
        """The nearest values that meet the rows. A solver's meet them only to its tolerance."""
        rows = self._block.rows
        weights = np.zeros((len(rows), len(values)))
        for own, row in zip(weights, rows, strict=True):
            own[row.columns] = row.weights
        # The correction is magnified, so that the projection's own tolerance is lost in it.
        rounding = ROUNDING * np.abs(weights) @ np.abs(values)
        least, most = np.array([(row.lower, row.upper) for row in rows]).T - weights @ values
        lower, upper = (_MAGNIFIED * (bounds - values)).clip(-_MAGNIFIED, _MAGNIFIED)
        corrections = Limits(
            lower,
            upper,
            rows=weights,
            row_lower=_MAGNIFIED * (least - rounding),
            row_upper=_MAGNIFIED * (most + rounding),
        )
        return values + corrections.project(np.zeros(len(values))) / _MAGNIFIED


@kernel
def _decide(sides: _Sides, bounds: Floats, sets: Sets, guesses: Floats) -> Ints:
    """For each set, its verdict and the last row that was found broken. It is depth-first search.

    A real variable is tried at the value nearest to its guess that its bounds leave.
    """
    outcomes = np.empty((len(sets), 2), np.int64)
    stack = np.empty((_DEEPEST, *bounds.shape))
    changed = np.empty(_DEEPEST, np.int64)  # the column that each waiting branch has narrowed
    queue = np.empty(len(sides.limits) + 1, np.int64)
    queued = np.zeros(len(sides.limits), np.bool_)
    for case in range(len(sets)):
        for column in range(bounds.shape[1]):
            for end in range(2):
                given = column < sets.shape[1]
                stack[0, end, column] = sets[case, column] if given else bounds[end, column]
        verdict = FORBIDDEN
        broken = _NONE
        depth = 0
        changed[0] = _NONE
        # With plain literals here, Numba would compile each callee twice.
        spare: Any = np.int64(_MOST_ROW_VISITS)
        guessed: Any = np.bool_(False)
        while depth >= 0:
            here = stack[depth]
            broken, spare = _propagate(sides, here, changed[depth], guessed, spare, queue, queued)
            if broken != _NONE:
                verdict = UNDECIDED if guessed else verdict
                guessed = np.bool_(False)
                depth -= 1
                continue
            column, branch = _next_column(sides.integer, here, guessed)
            if column == _NONE:
                verdict = ALLOWED
                break
            low, high = here[0, column], here[1, column]
            changed[depth] = column
            if not branch:
                here[0, column] = here[1, column] = min(max(guesses[column], low), high)
                guessed = np.bool_(True)
            elif spare <= 0 or depth + 1 == _DEEPEST:
                verdict = UNDECIDED
                break
            else:
                depth += 1
                for other in range(bounds.shape[1]):
                    for end in range(2):
                        stack[depth, end, other] = here[end, other]
                here[1, column] = (low + high) // 2
                stack[depth, 0, column] = here[1, column] + 1
                changed[depth] = column
        outcomes[case, 0] = verdict
        outcomes[case, 1] = broken
    return outcomes


@kernel
def _next_column(integer: Sets, bounds: Floats, guessed: bool) -> tuple[int, bool]:
    """The first open integer, to branch on. Failing that, the first open variable, to guess."""
    first_open = _NONE
    for column in range(len(integer)):
        width = bounds[1, column] - bounds[0, column]
        if integer[column] and 0 < width < LARGEST_TOTAL and not guessed:
            return column, True
        if width > 0 and first_open == _NONE:
            first_open = column
    return first_open, False


@kernel
def _propagate(
    sides: _Sides,
    bounds: Floats,
    changed: int,
    guessed: bool,
    spare: int,
    queue: Ints,
    queued: Sets,
) -> tuple[int, int]:
    """Tighten `bounds` by the rows of the `changed` column, or by all, and then by their rows.

    It gives a row that cannot be met, if any, and how many of the `spare` row visits are left.
    Once they are spent, rows are only tested.
    """
    starts, columns, weights, limits, column_starts, rows, integer = sides

    def wake(column: int, tail: int) -> int:
        for entry in range(column_starts[column], column_starts[column + 1]):
            if not queued[rows[entry]]:
                queued[rows[entry]] = True
                queue[tail % len(queue)] = rows[entry]
                tail += 1
        return tail

    def room(row: int, left_out: int) -> tuple[float, float, float, int]:
        """The limit less the least terms, its rounding, the size of the real variables' terms,
        and the entry of the largest term.
        """
        whole = given = given_size = real = real_size = top = 0.0
        largest = _NONE
        for entry in range(starts[row] - 1, starts[row + 1]):
            if entry < starts[row]:
                is_given = True
                term = -limits[row]
            elif entry == left_out:
                continue
            else:
                is_given = integer[columns[entry]]
                term = weights[entry] * bounds[int(weights[entry] < 0), columns[entry]]
                if abs(term) > top:
                    largest = entry
                    top = abs(term)
            if term == np.floor(term) and abs(term) < LARGEST_TOTAL:
                whole += term
            elif is_given:
                given += term
                given_size += abs(term)
            else:
                real += term
                real_size += abs(term)
        if whole + given == 0 and given_size < LARGEST_TOTAL:  # as in 0.3 (1 - x)
            given_size = 0.0
        return -(whole + given) - real, ROUNDING * (given_size + real_size), real_size, largest

    head = tail = 0
    if changed == _NONE:
        for tail in range(1, len(limits) + 1):
            queue[tail - 1] = tail - 1
            queued[tail - 1] = True
    else:
        tail = wake(changed, tail)
    broken = _NONE
    while head < tail:
        row = queue[head % len(queue)]
        queued[row] = False
        head += 1
        if broken != _NONE:  # the queue must still be emptied
            continue
        spare -= 1
        slack, rounding, real_size, largest = room(row, _NONE)
        if slack < -2 * rounding - guessed * ACCURACY * real_size:
            broken = row
            continue
        for entry in range(starts[row], starts[row + 1] if spare > 0 else 0):
            column = columns[entry]
            weight = weights[entry]
            # With its sign, the variable has a lower bound that the row reads, and an upper one.
            sign = np.sign(weight)
            low = sign * bounds[int(weight < 0), column]
            high = sign * bounds[int(weight > 0), column]
            if low == high:
                continue
            if entry == largest:  # taking it out of the sum would cost the others their digits
                others, their_rounding, _, _ = room(row, entry)
                base = 0.0
                step = (others + their_rounding) / abs(weight)
            else:
                base = low
                step = (slack + rounding) / abs(weight)
            if step != np.floor(step):
                step += ROUNDING * abs(step)
            end = max(np.floor(base + step) if integer[column] else base + step, low)
            least_step = 0 if integer[column] else max(_LEAST_STEP * abs(end), _SMALLEST)
            if abs(end) < _LARGEST and high - end > least_step:
                bounds[int(weight > 0), column] = sign * end
                tail = wake(column, tail)
    return broken, spare
