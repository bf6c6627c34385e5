"""The XOR sampler: how many pools of what size, and what is made of them."""

import math
from collections import deque
from concurrent.futures import Executor
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.oracle.queries import Oracle, Solver
from qrgame.runtime.arrays import Sets
from qrgame.runtime.errors import InputError, NoAllowedSet, OutOfReach
from qrgame.runtime.workers import run_all
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.mcmc.allowed import moves_cross
from qrgame.samplers.mcmc.chains import advance
from qrgame.samplers.xor.bounds import BOUND_RISK, delta_of, hashed_bound, least_mu
from qrgame.samplers.xor.estimation import BURN_IN, KEPT, estimate_from
from qrgame.samplers.xor.parities import Parities
from qrgame.samplers.xor.plan import Plan
from qrgame.samplers.xor.pool import Pool, PoolBuilder, list_pools
from qrgame.samplers.xor.search import Known, best_first, feasible_sets
from qrgame.samplers.xor.survey import (
    OFF_TIES,
    SMALL_CELL_BITS,
    Survey,
    deepen,
    guess_survey,
    prove_survey,
)

_EVERY_CELL_WIDTH = 1 << 21
_MOST_COUNTED = 1 << 16
_BOUND_POOLS = 12
"""What hashing for a lower bound on Z costs, with its wider search, counted in pools."""
_SCANNED_SITES = 28
"""Up to here a scan lists a pool of any size in a fraction of a second."""
REACH_SITES = 128
REACH_SECONDS = 300.0
"""The most that an estimate may be predicted to take, unless XOR is asked for by name."""


class Recipe(NamedTuple):
    mu: float
    pools: int
    chains: int = 0
    """Gibbs chains started from the pools. Sweeps preserve P, so they keep delta."""


@dataclass(frozen=True, kw_only=True)
class XorSampler:
    """XOR-sampling on a MILP solver. It takes any constraints, and bounds its own bias."""

    delta: float = 1.15
    """Each draw's probability is within this factor of the truth."""
    gamma: float = 0.1
    """A pool fails, and is drawn again, with at most this probability."""
    solver: Solver = field(default_factory=Solver)
    executor: Executor | None = None
    every_cell: bool = False
    """Send small cells to the solver too. The pools are the same."""
    pool_per_draw: bool = False
    """Make draws independent, as the paper's theorems assume."""
    _feasible: WeakKeyDictionary[Constraints, tuple[Sets, bool]] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False, compare=False
    )
    _proofs: deque[Survey] = field(
        default_factory=partial(deque, maxlen=4), init=False, repr=False, compare=False
    )
    """These two are kept between calls to save queries. They change no result."""
    name = "xor"

    def __post_init__(self) -> None:
        if not 1.0001 <= self.delta < math.inf:
            raise InputError(f"delta: must be at least 1.0001, not {self.delta}")
        if not 0.0001 <= self.gamma < 1:
            raise InputError(f"gamma: must be from 0.0001 to below 1, not {self.gamma}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the settings, but neither the caches nor the executor."""
        settings = {key.name: getattr(self, key.name) for key in fields(self) if key.init}
        del settings["executor"]
        return partial(type(self), **settings), ()

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        if model.constraints.custom is not None:
            return REACH_SECONDS  # no other sampler can see them
        if model.size <= SMALL_CELL_BITS:
            return 0.05
        if model.size > REACH_SITES:
            raise OutOfReach(f"its queries are too hard past {REACH_SITES} sites")
        if model.constraints.route is not None:
            return REACH_SECONDS  # no search finds paths, so each costs a query
        survey = deepen(guess_survey(Oracle(self.solver, model), rng, quick=True), 2)
        if not len(survey.known):
            return REACH_SECONDS  # only the solver can find an allowed set, or prove there is none
        recipe = self._recipe(survey, 10_000)
        plan = Plan(survey, survey.log_lower - math.log(recipe.mu))
        pools = recipe.pools + _BOUND_POOLS * survey.loose
        seconds = 0.05 + plan.query_seconds + pools * plan.seconds()
        if seconds > REACH_SECONDS:
            raise OutOfReach(f"its queries on these {model.size} sites would take too long")
        return seconds

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        oracle, survey, risk = self._survey(model, rng)
        mu, count, chains = self._recipe(survey, effort, normalise)
        plan, attempts = self._list(oracle, survey, mu, count, rng)
        # The mean is unbiased if failed pools count, and the success that ends the retries is out.
        pools = [pool for each in attempts for pool in each]
        estimate = estimate_from(plan, pools[:-1] if len(pools) > count else pools, chains, rng)
        return replace(estimate, delta=delta_of(mu), risk=risk, milp_solves=oracle.solves)

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        oracle, survey, risk = self._survey(model, rng, count if self.pool_per_draw else 2)
        mu, pools, chains = self._recipe(survey, count)
        if self.pool_per_draw:
            mu, pools, chains = least_mu(self.delta, self.gamma), count, 0
        else:  # draws from one pool are worth about mu independent ones
            hidden = model.constraints.custom or model.constraints.route
            mu = mu if hidden else max(mu, min(count / 8, 4096))
            pools = math.ceil(count / mu)
        _, attempts = self._list(oracle, survey, mu, pools, rng)
        each = math.ceil(count / pools)
        drawn = [rng.choice(pool.sets, each, p=pool.shares) for *_, pool in attempts]
        sets = rng.permutation(np.concatenate(drawn))[:count]
        return Draws(
            sets=advance(model, sets, BURN_IN, rng) if chains else sets,
            guarantee="bounded",
            delta=delta_of(mu),
            risk=risk,
            milp_solves=oracle.solves,
        )

    def _recipe(self, survey: Survey, effort: int, normalise: bool = False) -> Recipe:
        model, least = survey.model, least_mu(self.delta, self.gamma)
        if survey.complete:
            return Recipe(max(least, 8 * effort), 2)
        small = survey.scannable and model.size <= _SCANNED_SITES
        if model.constraints.custom or model.constraints.route:
            # Sweeps are out, and unless the model is small each member may cost a query.
            return (
                Recipe(max(least, effort), 2) if small else Recipe(least, 2 + 2 * (effort > 8191))
            )
        # Up to this mu, the top sets include every set that is kept for certain.
        free = math.exp(min(survey.log_lower - survey.top_floor, 20))
        beyond_top = 1 - math.exp(min(survey.top.log_weight - survey.log_lower, 0))
        mu = max(least, min(free, max(effort, 1024)))
        if beyond_top <= min(mu / effort, 0.5):  # peaked: the bare pool is all but exact
            spare = 8 if model.size <= 40 else 1 / 4  # past that, scans grow dear with mu
            return Recipe(max(mu, effort / 4, min(free, spare * effort)), 2)
        pools = 2 * min(max(effort // 4096, 1), 4)
        # Sweeps sharpen rates, but log Z and the weights of far-apart modes rest on mu alone.
        thinning = 4 if normalise or (small and not moves_cross(model.constraints)) else 32
        thinning = 1 if model.size <= SMALL_CELL_BITS else thinning
        cheap = min(mu / 4, free / 2.0 ** min(model.size - _SCANNED_SITES + 2, 100))
        return Recipe(max(least, cheap, effort / pools / thinning), pools, math.ceil(effort / KEPT))

    def _survey(
        self, model: ChoiceModel, rng: Generator, pools: int = 2
    ) -> tuple[Oracle, Survey, float]:
        oracle, rules = Oracle(self.solver, model), model.constraints
        if rules.custom and rules not in self._feasible:
            self._feasible[rules] = feasible_sets(oracle)
        feasible, complete = self._feasible.get(rules, (np.zeros((0, model.size), bool), False))
        if complete:
            if not len(known := Known.among(model, feasible)):
                raise NoAllowedSet
            counted = known.sets[:_MOST_COUNTED]
            return oracle, Survey(model, known, -math.inf, counted, known.log_weight), 0.0
        survey = guess_survey(oracle, rng)
        if len(feasible):
            survey = replace(survey, known=Known.among(model, survey.known.sets, feasible))
        survey = prove_survey(oracle, survey, self._proofs, pools)
        if self.every_cell:  # with no scans, each set that the search misses costs a query
            wider = best_first(model, survey.known.sets, _EVERY_CELL_WIDTH // max(model.size, 32))
            survey = replace(survey, known=Known.among(model, survey.known.sets, wider.sets))
        if not survey.loose:
            return oracle, survey, 0.0

        def list_pool(tau: float, most: int) -> Pool:
            plan = Plan(survey, tau, self.every_cell)
            return PoolBuilder(oracle, plan, Parities(model.size, rng), most).run()

        bound = hashed_bound(list_pool, survey.log_lower)
        risk = BOUND_RISK if bound > survey.log_lower else 0.0
        return oracle, replace(survey, log_lower=max(bound, survey.log_lower)), risk

    def _list(
        self, oracle: Oracle, survey: Survey, mu: float, count: int, rng: Generator
    ) -> tuple[Plan, list[list[Pool]]]:
        plan = Plan(survey, survey.log_lower - math.log(mu) - OFF_TIES, self.every_cell)
        # Seeds are dealt before the work is, so the number of workers changes nothing.
        seeds, seconds = rng.integers(1 << 63, size=count), count * plan.seconds()
        batches = np.array_split(seeds, min(count, 64, 8 + int(seconds)))
        jobs = [(self.solver, plan, batch.tolist()) for batch in batches]
        done = run_all(self.executor, list_pools, jobs, seconds)
        oracle.solves += sum(solves for _, solves in done)
        return plan, [pools for attempts, _ in done for pools in attempts]
