"""Sequential Monte Carlo (Del Moral, Doucet and Jasra): particles cooled from uniform sets to P.

At position t of the path, from 0 to 1, a set has log-weight t u(x) - penalty(t) violation(x).
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy import sparse
from scipy.special import entr, expit, logsumexp, softmax

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.runtime.numerics import systematic
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.mcmc.allowed import refuse_unseen, solve_for_set
from qrgame.samplers.mcmc.chains import (
    FORBIDDING,
    REPLICATES,
    STUDENT,
    Chains,
    per_chain,
    pooled,
    utilities,
)
from qrgame.samplers.mcmc.gibbs import ROWS_SLOWDOWN, TRAPPED, anneal, moves_cross

_LEAST_PARTICLES = 2048
_DRAWS_A_PARTICLE = 4
_EFFECTIVE_SHARE = 0.8
"""Each step along the path is as long as leaves this share of the effective sample size."""
_MOST_SPREAD = 0.8
"""Replicates whose log Z has a larger standard deviation have not found the same modes."""
_STEP_PRECISION = 0.05
"""A step's length is found to within this share of itself."""
_HALFWAY_PENALTY = 30
"""It rises early, so that the constraints bind while the particles still move freely."""
_SEARCHES, _SEARCH_SWEEPS, _MEAN_FIELD_STEPS = 64, 32, 10
"""For the lower bound on log Z, which costs a small part of the cooling."""
_LEAST_SHORTFALL = 0.01
"""A lower bound that passes log Z by no more than this, beyond its noise, is no cause for doubt."""


@dataclass(frozen=True)
class TemperedSampler:
    """For couplings that no guarantee reaches. Every replicate can miss the same mode."""

    sweeps: int = 4
    """At each temperature. A sweep updates every site once."""

    name = "tempered"

    def __post_init__(self) -> None:
        if self.sweeps < 1:
            raise InputError(f"sweeps: needs to be at least 1, not {self.sweeps}")

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        _refuse(model)
        particles = 10_000 / _DRAWS_A_PARTICLE
        steps = 3 * math.sqrt(model.size)
        sweeps = particles * steps * (self.sweeps + 2)  # weighing and resampling cost about two
        return sweeps * Chains(model).sweep_seconds * (ROWS_SLOWDOWN if model.constraints else 2)

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        """Particles share ancestors, so the draws are not independent."""
        sets, log_partitions = self._cool(model, count, rng)
        shares = np.repeat(softmax(log_partitions), len(sets) // REPLICATES)
        starts = sets[rng.permutation(systematic(shares, count, rng))]
        sets = Chains(model).run(starts, 2 * self.sweeps, rng).sets
        return Draws(guarantee="heuristic", sets=sets, doubts=_doubts(model, log_partitions, rng))

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        """Replicates count in proportion to their Z, and log Z always comes too."""
        starts, log_partitions = self._cool(model, effort, rng)
        draws, keep = per_chain(model, effort, len(starts))
        sets, moments = Chains(model).run(
            starts, draws * self.sweeps, rng, keep=keep, replicates=REPLICATES
        )
        shares = softmax(log_partitions)
        weights = shares.repeat(len(sets) // REPLICATES)
        # Rows whose plain mean is the weighted one. They count each replicate's deviation in full,
        # where the delta method would show none if one replicate took all the weight.
        scale = math.sqrt(REPLICATES * shares @ shares)
        replicates = shares @ moments + scale * (moments - moments.mean(axis=0))
        spread = max(log_partitions.std(ddof=1), REPLICATES * shares.std(ddof=1))
        return replace(
            pooled(model, sets, replicates, draws=len(starts)),
            weights=weights / weights.sum(),
            log_partition=float(_log_mean(log_partitions)),
            log_partition_error=math.hypot(STUDENT * spread / REPLICATES**0.5, 1 / len(starts)),
            doubts=_doubts(model, log_partitions, rng),
        )

    def _cool(self, model: ChoiceModel, draws: int, rng: Generator) -> tuple[Sets, Floats]:
        """Particles that follow P, replicate after replicate, and each replicate's log Z.

        Replicates share their temperatures and nothing else.
        """
        _refuse(model)
        _, each = per_chain(model, max(draws // _DRAWS_A_PARTICLE, _LEAST_PARTICLES), REPLICATES)
        sets = rng.integers(2, size=(REPLICATES * each, model.size), dtype=bool)
        log_partitions = np.full(REPLICATES, model.size * math.log(2))
        violation = Chains(model).violation
        position = 0.0
        while position < 1:
            excess = [violation(own) for own in np.split(sets, REPLICATES)]
            utility = utilities(model, sets).reshape(REPLICATES, each)
            position, logs = _step(position, utility, np.array(excess))
            log_partitions += _log_mean(logs)
            parents = [systematic(own, each, rng) for own in softmax(logs, axis=1)]
            sets = sets[(parents + each * np.arange(REPLICATES)[:, None]).ravel()]
            warm = model.with_parameters(position * model.parameters)
            sets = Chains(warm).run(sets, self.sweeps, rng, penalty=_penalty(position)).sets
        if log_partitions.min() < -(FORBIDDING**0.5):
            solve_for_set(model.constraints)  # contradictory constraints deserve their own message
            raise OutOfReach("tempered found no way to the sets that these constraints allow")
        return sets, log_partitions


def _refuse(model: ChoiceModel) -> None:
    refuse_unseen(model, "tempered")
    if not moves_cross(model.constraints):
        raise OutOfReach(f"tempered {TRAPPED}")


def _penalty(position: float) -> float:
    return _HALFWAY_PENALTY * position / (1 - position) if position < 1 else FORBIDDING


def _step(position: float, utility: Floats, excess: Floats) -> tuple[float, Floats]:
    """The next position, by bisection, and the log-weights that take the particles there."""
    low, high = position, 1.0
    trial = high
    while True:
        logs = (trial - position) * utility - (_penalty(trial) - _penalty(position)) * excess
        effective = 1 / np.square(softmax(logs)).sum() / logs.size
        low, high = (trial, high) if effective >= _EFFECTIVE_SHARE else (low, trial)
        if high - low <= _STEP_PRECISION * (low - position) + 1e-15 * high:
            return trial, logs
        trial = (low + high) / 2


def _log_mean(logs: Floats) -> Floats:
    return logsumexp(logs, axis=-1) - math.log(logs.shape[-1])


def _doubts(model: ChoiceModel, log_partitions: Floats, rng: Generator) -> tuple[str, ...]:
    doubts = []
    spread = log_partitions.std(ddof=1)
    if spread > _MOST_SPREAD:
        doubts.append(
            f"tempered's replicates disagree on log Z by {spread:.1f}, so its figures may be off "
            "by more than their errors. A larger effort may help."
        )
    short = _lower_bound(model, rng) - _log_mean(log_partitions)
    if short > spread + _LEAST_SHORTFALL:
        doubts.append(
            f"tempered has missed likely sets: a search shows that log Z is at least {short:.2g} "
            "above its estimate, so its figures are wrong."
        )
    return tuple(doubts)


def _lower_bound(model: ChoiceModel, rng: Generator) -> float:
    """On log Z, from quenched starts of every size, which fall into narrow modes that cooling
    passes by: the sets found, or the best mean-field bound around one of them.
    """
    if model.constraints:
        found = np.unique(anneal(model, _SEARCHES, _SEARCH_SWEEPS, rng), axis=0)
        return float(np.logaddexp.reduce(model.utility(found)))
    starts, others, pairs = model.graph.neighbours
    matrix = sparse.csr_array((model.couplings[pairs], others, starts), (model.size,) * 2)
    scattered = rng.random((_SEARCHES, model.size)) < np.linspace(0, 1, _SEARCHES)[:, None]
    rates = Chains(model).run(scattered, _SEARCH_SWEEPS, rng).sets.T.astype(float)
    linear = model.linear[:, None]
    for _ in range(_MEAN_FIELD_STEPS):
        check_deadline()
        rates = (rates + expit(linear + matrix @ rates)) / 2
    entropy = entr(rates) + entr(1 - rates)
    utility = rates * (linear + matrix @ rates / 2)
    return model.offset + float((utility + entropy).sum(axis=0).max())
