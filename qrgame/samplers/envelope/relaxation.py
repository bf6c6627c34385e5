"""A Lagrangian relaxation: u plus quadratic terms that are never negative on an allowed set.

The relaxed utility's envelope still bounds every allowed set, and can be far lower than u's. There
is a term (y - lower)(upper - y) for each linear row, whose sum is y. One more adds up the negative
couplings with their signs turned, as x_i x_j >= 0 is a fact that squares alone cannot see.

The bound is convex in the terms' multipliers, and its slope is each term's mean under the
envelope's pseudo-moments. Projected gradient steps (Barzilai and Borwein's) find them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.game.rows import WholeRows
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.envelope.bound import Envelope, Spins, first_diagonal, fit, spins_and_one

MAX_SITES = 600
"""Newton's method takes time cubic in the sites, and should answer within a second."""
MAX_UTILITY = 1e8
"""For the sizes of all the parameters together. Rounding moves a bound by about 1e-13 of that."""
_EQUALITY = 10
"""An equality's penalty, in typical diagonal entries. Any large one will do: the fit adapts."""
_MOST_STEPS = 40
_STEP_GROWTH = 4
_LEAST_GAIN = 1e-3
"""The search ends when a step promises fewer nats than this."""
_MEMORY = 5
"""A step may raise the bound, but not above its last so many values."""


@dataclass(frozen=True, eq=False)
class Relaxation:
    rows: WholeRows
    spins: Spins
    """The relaxed utility."""
    added: Floats | None
    """It is u + z' added z / 2, where z is the spins and a final 1. None if it is just u."""
    diagonal: Floats
    """Fitted to it."""

    def allowed(self, sets: Sets, logs: Floats) -> tuple[Sets, Floats]:
        """The sets that meet the rows; and their `logs`, less what the relaxation added."""
        if len(self.rows.lower):
            met = self.rows.met(sets).all(axis=1)
            sets, logs = sets[met], logs[met]
        if self.added is None:
            return sets, logs
        spins = spins_and_one(sets)
        return sets, logs - np.vecdot(spins @ self.added, spins) / 2


def relax(model: ChoiceModel) -> Relaxation:
    if model.size > MAX_SITES:
        raise OutOfReach(f"envelope takes at most {MAX_SITES} sites")
    if not np.abs(model.parameters).sum() <= MAX_UTILITY:
        raise OutOfReach(f"envelope takes utilities that add up to {MAX_UTILITY:.0e} in size")
    plain, rows = Spins.of(model), model.constraints.whole
    terms = _Terms.of(plain, rows)
    diagonal = first_diagonal(plain)

    def envelope_at(multipliers: Floats, diagonal: Floats) -> Envelope:
        spins = plain.plus(terms.form(multipliers)) if multipliers.any() else plain
        return fit(spins, diagonal)[0]

    multipliers = terms.first_multipliers * diagonal.mean()
    envelope = envelope_at(multipliers, diagonal)
    slopes = terms.means(envelope)
    bounds, length = [envelope.log_bound], 1.0
    best = multipliers, envelope
    for _ in range(_MOST_STEPS):
        move = np.maximum(-length * slopes, -multipliers)
        if -move @ slopes < _LEAST_GAIN:
            break
        trial = envelope_at(multipliers + move, envelope.diagonal)
        if trial.log_bound > max(bounds[-_MEMORY:]):
            length /= _STEP_GROWTH
            continue
        multipliers, envelope = multipliers + move, trial
        change = terms.means(envelope) - slopes
        slopes += change
        length = 1 / max(move @ change / (move @ move), 1 / (_STEP_GROWTH * length))
        best = (multipliers, envelope) if envelope.log_bound < min(bounds) else best
        bounds.append(envelope.log_bound)
    multipliers, envelope = best
    added = terms.form(multipliers) if multipliers.any() else None
    return Relaxation(rows, envelope.spins, added, envelope.diagonal)


class _Terms(NamedTuple):
    """As forms in z, of unit size. Row r's is (above[r] @ z) (below[r] @ z)."""

    above: Floats
    below: Floats
    repulsion: Floats
    first_multipliers: Floats

    @classmethod
    def of(cls, spins: Spins, rows: WholeRows) -> "_Terms":
        size = len(spins.fields)
        least = rows.weights.clip(max=0).sum(axis=1)
        most = rows.weights.clip(min=0).sum(axis=1)
        lower, upper = np.maximum(rows.lower, least), np.minimum(rows.upper, most)
        # A row like "at least one" forbids one corner. A tree drops that at no cost, where a
        # multiplier would inflate all the sets that are allowed.
        unit = np.abs(rows.weights).max(axis=1)
        forbidden = (most - least) - (upper - lower)
        used = (forbidden > unit) | (forbidden > 0) & (upper - lower <= unit)
        used &= (unit > 0) & (lower <= upper)
        halves, middle = rows.weights[used] / 2, (least + most)[used] / 2
        above = np.column_stack([halves, middle - lower[used]])
        below = np.column_stack([-halves, upper[used] - middle])
        above_sizes, below_sizes = np.linalg.norm(above, axis=1), np.linalg.norm(below, axis=1)
        penalties = _EQUALITY / 2 * (lower == upper)[used] * above_sizes**2 / unit[used] ** 2

        repulsion = np.zeros((size + 1, size + 1))
        repulsion[:size, :size] = np.maximum(-spins.couplings, 0)
        repulsion[size] = repulsion.sum(axis=0)  # 2x = s + 1
        repulsion[:, size] = repulsion.sum(axis=1)
        return cls(
            above=above / above_sizes[:, None],
            below=below / below_sizes[:, None],
            repulsion=repulsion / (np.linalg.norm(repulsion) or 1),
            first_multipliers=np.append(penalties, 0),
        )

    def form(self, multipliers: Floats) -> Floats:
        """F such that the terms add up to z'Fz / 2."""
        half = (self.above.T * multipliers[:-1]) @ self.below + multipliers[-1] * self.repulsion
        return np.asarray(half + half.T)

    def means(self, envelope: Envelope) -> Floats:
        moments = envelope.pseudo_moments()
        of_rows = np.vecdot(self.above @ moments, self.below)
        return np.append(of_rows, np.vdot(self.repulsion, moments))
