"""A Lagrangian relaxation: u plus quadratic terms that are never negative on an allowed set.

The relaxed utility's envelope still bounds every allowed set, and can be far lower than u's. There
is a term (y - lower)(upper - y) for each linear row, whose sum is y. One more adds up the negative
couplings with their signs turned, as x_i x_j >= 0 is a fact that squares alone cannot see.

The bound is convex in the terms' multipliers, and its slope is each term's mean under the
envelope's pseudo-moments. With strong couplings only the slopes' signs can be trusted, so they are
found by Rprop (Riedmiller and Braun).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.game.rows import WholeRows
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.envelope.bound import Envelope, Spins, first_diagonal, fit, spins_and_one

MAX_UTILITY = 1e8
"""For the sizes of all the parameters together. Rounding moves a bound by about 1e-13 of that."""
_EQUALITY = 5
"""An equality's penalty, in typical diagonal entries. Any large one will do: the fit adapts."""
_MOST_STEPS = 30
_MOST_SECONDS = 2.0
"""By operation counts. Only hundreds of strongly coupled sites take so long."""
_FIRST_LENGTH, _MOST_LENGTH = 0.25, 4.0
"""Of a multiplier's step, in typical diagonal entries."""
_LONGER, _SHORTER = 1.4, 0.4
"""A step grows while its slope keeps its sign, and shrinks when it has gone too far."""
_LEAST_GAIN = 0.2
"""The search ends when a step promises fewer nats than this."""
_LEAST_REPULSION_SLOPE = 0.5
"""Rival groups of sites give 0.8 to 2."""
_SMALL = 48
"""On so few sites, the search for the repulsion's multiplier takes longer than it saves."""


@dataclass(frozen=True, eq=False)
class Relaxation:
    rows: WholeRows
    spins: Spins
    """The relaxed utility."""
    added: Floats | None
    """It is u + z' added z / 2, where z is the spins and a final 1. None if it is just u."""
    diagonal: Floats
    """Fitted to it."""

    def scaled(self, factor: float) -> "Relaxation":
        """That of `factor` times the utility."""
        spins = Spins._make(factor * part for part in self.spins)
        added = None if self.added is None else factor * self.added
        return Relaxation(self.rows, spins, added, factor * self.diagonal)

    def allowed(self, sets: Sets, logs: Floats) -> tuple[Sets, Floats]:
        """The sets that meet the rows; and their `logs`, less what the relaxation added."""
        if len(self.rows.lower):
            met = self.rows.met(sets).all(axis=1)
            sets = sets[met]
            logs = logs[met]
        if self.added is None:
            return sets, logs
        spins = spins_and_one(sets)
        return sets, logs - np.vecdot(spins @ self.added, spins) / 2


def relax(model: ChoiceModel) -> Relaxation:
    if not np.abs(model.parameters).sum() <= MAX_UTILITY:
        raise OutOfReach(f"envelope takes utilities that add up to {MAX_UTILITY:.0e} in size")
    plain = Spins.of(model)
    rows = model.constraints.whole
    terms = _Terms.of(plain, rows)
    diagonal = first_diagonal(plain)
    multipliers = _EQUALITY * diagonal.mean() * terms.penalties
    envelope, _ = fit(terms.added_to(plain, multipliers), diagonal)
    multipliers, envelope = _descend(plain, terms, multipliers, envelope)
    added = terms.form(multipliers) if multipliers.any() else None
    return Relaxation(rows, envelope.spins, added, envelope.diagonal)


def _descend(
    plain: Spins, terms: "_Terms", multipliers: Floats, envelope: Envelope
) -> tuple[Floats, Envelope]:
    """The multipliers that gave the lowest bound, and their envelope."""
    slopes = terms.means(envelope)
    # Repulsion inflates every set that has a repelling pair. So it must promise much, and the set
    # nearest to the centre must have none.
    central = np.flatnonzero(envelope.centre > 0)
    repelled = terms.repulsion[np.ix_(central, central)].any()
    movable = terms.penalties == 0
    promising = slopes[-1] < -_LEAST_REPULSION_SLOPE and len(plain.fields) > _SMALL
    movable[-1] = promising and not repelled
    unit = np.median(envelope.diagonal).clip(min=1)  # multipliers scale with the utilities
    lengths = unit * _FIRST_LENGTH * movable
    best = multipliers, envelope
    spent = 0.0
    for _ in range(_MOST_STEPS):
        move = np.maximum(-lengths * np.sign(slopes), -multipliers)
        if -move @ slopes < _LEAST_GAIN or spent > _MOST_SECONDS:
            break
        multipliers = multipliers + move
        envelope, seconds = fit(terms.added_to(plain, multipliers), envelope.diagonal)
        spent += seconds
        if envelope.log_bound < best[1].log_bound:
            best = multipliers, envelope
        slopes = terms.means(envelope)
        lengths[move * slopes < 0] *= _LONGER
        lengths[move * slopes > 0] *= _SHORTER
        lengths = lengths.clip(max=unit * _MOST_LENGTH)
    return best


class _Terms(NamedTuple):
    """As forms in z, scaled to vary by about 1. Row r's is (above[r] @ z) (below[r] @ z)."""

    above: Floats
    below: Floats
    repulsion: Floats
    """The last term."""
    penalties: Floats
    """For an equality, the multiplier at which missing it by its largest weight costs 1; else 0."""

    @classmethod
    def of(cls, spins: Spins, rows: WholeRows) -> "_Terms":
        least = rows.weights.clip(max=0).sum(axis=1)
        most = rows.weights.clip(min=0).sum(axis=1)
        lower = np.maximum(rows.lower, least)
        upper = np.minimum(rows.upper, most)
        room = upper - lower
        forbidden = most - least - room
        largest = np.abs(rows.weights).max(axis=1)
        # A row like "at least one" forbids one corner of a wide range. A tree drops that at no
        # cost, where a multiplier would inflate all the sets that are allowed.
        corner = (forbidden <= largest) & (room > largest)
        used = (forbidden > 0) & (room >= 0) & ~corner
        halves = rows.weights[used] / 2
        middle = (least + most)[used] / 2
        spread = np.linalg.norm(halves, axis=1)
        span = np.maximum(spread, room[used])
        return cls(
            above=np.column_stack([halves, middle - lower[used]]) / spread[:, None],
            below=np.column_stack([-halves, upper[used] - middle]) / span[:, None],
            repulsion=_repulsion(spins),
            penalties=np.append((room[used] == 0) * (spread / largest[used]) ** 2, 0),
        )

    def form(self, multipliers: Floats) -> Floats:
        """F such that the terms add up to z'Fz / 2."""
        half = (self.above.T * multipliers[:-1]) @ self.below + multipliers[-1] * self.repulsion
        return np.asarray(half + half.T)

    def added_to(self, spins: Spins, multipliers: Floats) -> Spins:
        return spins.plus(self.form(multipliers)) if multipliers.any() else spins

    def means(self, envelope: Envelope) -> Floats:
        moments = envelope.pseudo_moments()
        of_rows = np.vecdot(self.above @ moments, self.below)
        return np.append(of_rows, np.vdot(self.repulsion, moments))


def _repulsion(spins: Spins) -> Floats:
    """The sum over negative couplings of |A_ij| (s_i + 1) (s_j + 1), as a form in z."""
    form = np.zeros((len(spins.fields) + 1,) * 2)
    form[:-1, :-1] = np.maximum(-spins.couplings, 0)
    form[-1] = form.sum(axis=0)
    size = np.linalg.norm(form) or 1
    form[:, -1] = form.sum(axis=1)
    return form / size
