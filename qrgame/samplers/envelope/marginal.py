"""Summing out all but a core of sites under the envelope, and filling them in again by rejection.

Given the core, the other sites' fields are linear in it, so the envelope's bound on their log Z is
a quadratic in the core: an ordinary choice model. Draw a core from that model, draw the other sites
one by one, and accept with the product of each step's weight over its ceiling. What is accepted
follows the whole model.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.linalg import solve_triangular

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.envelope.bound import Envelope, Spins, first_diagonal, fit, spins_and_one


@dataclass(frozen=True, eq=False)
class Marginal:
    model: ChoiceModel
    """On the core, with no constraints. exp(u) is at least the weight of a core's completions."""
    core: Ints
    rest: Ints
    """The other sites, in the order in which they were summed out."""
    envelope: Envelope | None
    """Of the rest; None if the core is every site."""
    solved: Floats
    """The envelope's y for a core is this matrix times its spins and a final 1."""

    def fill(self, cores: Sets, rng: Generator) -> tuple[Sets, Floats]:
        """A whole set for each core, and the log of the chance with which to accept it."""
        sets = np.empty((len(cores), len(self.core) + len(self.rest)), dtype=bool)
        sets[:, self.core] = cores
        if self.envelope is None:
            return sets, np.zeros(len(cores))
        factor = self.envelope.factor
        precisions = self.envelope.precisions
        solved = self.solved @ spins_and_one(cores).T
        spins = np.empty_like(solved)
        logs = np.full(len(cores), -self.envelope.ceilings.sum())
        for k in reversed(range(len(self.rest))):
            check_deadline()
            mean = (solved[k] - factor[k + 1 :, k] @ spins[k + 1 :]) / factor[k, k]
            far_odds = np.exp(-2 * precisions[k] * np.abs(mean))
            logs += np.log1p(far_odds) - precisions[k] * (1 - np.abs(mean)) ** 2 / 2
            # The spin takes the sign of its mean, but for the odds of the far side.
            spins[k] = np.copysign(1.0, mean * (rng.random(len(cores)) * (1 + far_odds) - far_odds))
        sets[:, self.rest] = spins.T > 0
        return sets, logs


def sum_out(model: ChoiceModel, core: Ints, typical: Sets) -> Marginal:
    """The bound is made tightest on average over the `typical` cores, and holds for every core."""
    whole = Spins.of(model)
    rest = np.setdiff1d(np.arange(model.size), core)
    # From here on, u of a core is z' form z / 2, where z is its spins and a final 1.
    form = np.block(
        [
            [whole.couplings[np.ix_(core, core)], whole.fields[core, None]],
            [whole.fields[None, core], 2 * whole.constant],
        ]
    )
    if not len(rest):
        return Marginal(_as_model(form), core, rest, None, np.zeros((0, len(form))))
    links = np.column_stack([whole.couplings[:, core], whole.fields])
    spread = np.linalg.qr(spins_and_one(typical) / np.sqrt(len(typical))).R.T

    def spins_of(sites: Ints) -> Spins:
        return Spins(whole.couplings[np.ix_(sites, sites)], links[sites] @ spread, 0.0)

    diagonal = first_diagonal(spins_of(rest))
    for _ in range(2):  # the second time, the order comes from a fitted diagonal
        order = np.argsort(diagonal, kind="stable")
        rest = rest[order]
        envelope, _ = fit(spins_of(rest), diagonal[order])
        diagonal = envelope.diagonal
    solved = solve_triangular(envelope.factor, links[rest], lower=True)
    form += solved.T @ solved
    form[-1, -1] += diagonal.sum() + 2 * envelope.ceilings.sum()
    return Marginal(_as_model(form), core, rest, envelope, solved)


def _as_model(form: Floats) -> ChoiceModel:
    size = len(form) - 1
    change = np.diag(np.r_[np.full(size, 2.0), 1.0])  # from x and a final 1, to z
    change[:size, size] = -1
    form = change.T @ form @ change
    pairs = np.triu_indices(size, 1)
    linear = form[:size, size] + form.diagonal()[:size] / 2
    plain = ChoiceModel.from_terms(linear, np.column_stack(pairs), form[pairs])
    return ChoiceModel(plain.graph, plain.parameters, plain.constraints, form[size, size] / 2)
