"""XOR-sampling: choose a core, plan its pools, list them, and fill in the other sites."""

import math
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.oracle.queries import Oracle, Solver, Tally
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.runtime.workers import run_all
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.xor.bounds import BOUND_RISK, delta_of, least_mu
from qrgame.samplers.xor.core import Core, choose_core
from qrgame.samplers.xor.estimation import estimate_from
from qrgame.samplers.xor.listing import Allowed, allowed_sets
from qrgame.samplers.xor.plan import PoolPlan, plan_pools, rough_plan
from qrgame.samplers.xor.pool import LN2, Pool, list_pool

MOST_SITES = 2000
"""Summing out is a dense factorisation."""
_MOST_HASHED_SITES = 80
"""Past this, the top sets never leave a cell that is small enough to list."""
_MOST_CONSTRAINED_SITES = 128
"""Constraints prune the solver's tree, so it may get further."""
_LONGEST_SECONDS = 300.0
"""The most that an estimate may be predicted to take; and the cost of what cannot be predicted."""
_TRIED_SITES = 300
_TRIED_CORE = 48
"""On a larger model or core, a trial would take too long for a prediction."""
_COST_EFFORT = 10_000
_SETUP_SECONDS = 0.02
_CUBE_SECONDS = 1e-8
"""Choosing a core takes this long for each n^3."""
_FILL_SECONDS = 6e-8
"""For each site of a proposal."""
_ESTIMATE_PATIENCE = 1.0
_DRAWS_PATIENCE = 0.02
"""The predicted seconds that a call may take the solver before it is scanned. A solve asks for a
few estimates, and the paper's algorithms for draws at each of a hundred steps."""
_SHARED_POOLS = 8
"""Draws are spread over at least so many pools, whose sizes grow with their number."""
_LARGEST_MU = 4096
_MOST_JOBS = 16
_MOST_FAILURES = 64
_MOST_PROPOSALS = 10_000
"""For one draw. A core is taken only if it was seen to need far fewer."""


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
    """Send every hashed cell to the solver, even where a scan would be far quicker."""
    pool_per_draw: bool = False
    """Make draws independent, as the paper's theorems assume."""
    _allowed: WeakKeyDictionary[Constraints, Allowed] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False, compare=False
    )
    """Kept between calls to save queries. It changes no result."""
    name = "xor"

    def __post_init__(self) -> None:
        if not 1.0001 <= self.delta < math.inf:
            raise InputError(f"delta: must be at least 1.0001, not {self.delta}")
        if not 0.0001 <= self.gamma < 1:
            raise InputError(f"gamma: must be from 0.0001 to below 1, not {self.gamma}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the settings, but neither the cache nor the executor."""
        settings = {key.name: getattr(self, key.name) for key in fields(self) if key.init}
        del settings["executor"]
        return partial(type(self), **settings), ()

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        constraints = model.constraints
        _check_size(model)
        if constraints.route is not None and model.size > _MOST_CONSTRAINED_SITES:
            raise OutOfReach(f"it takes routes of at most {_MOST_CONSTRAINED_SITES} links")
        if constraints.custom or constraints.route or model.size > _TRIED_SITES:
            return _LONGEST_SECONDS
        core = self._core(Oracle(self.solver, model), rng, most=_TRIED_CORE)
        if not len(core.top):
            raise OutOfReach("no search finds the best sets, so each would cost a query")
        plan = rough_plan(core, self._mu(core, _COST_EFFORT))
        plan = plan.scanned_past(self._patience(_ESTIMATE_PATIENCE))
        seconds = _SETUP_SECONDS + _CUBE_SECONDS * model.size**3 + plan.seconds
        if core.rejecting:
            seconds += _FILL_SECONDS * model.size * _COST_EFFORT / core.acceptance
        if seconds > _LONGEST_SECONDS:
            raise OutOfReach(f"its queries on {core.model.size} sites would take too long")
        return seconds

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        oracle = Oracle(self.solver, model)
        core = self._core(oracle, rng)
        mu = self._mu(core, effort)
        patience = self._patience(_ESTIMATE_PATIENCE)
        plan = plan_pools(core, mu, worth=effort, pools=1, patience=patience, rng=rng)
        (pool,) = self._pools(core, plan, 1, rng)
        estimate = estimate_from(model, oracle.touched, core, plan, pool, effort, rng)
        return replace(estimate, **_provenance(core, plan))

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        core = self._core(Oracle(self.solver, model), rng)
        mu = self._mu(core, 1)
        share = 1 if self.pool_per_draw else min(count / _SHARED_POOLS, _LARGEST_MU)
        mu = max(mu, share) if core.top.complete else mu
        pools = count if self.pool_per_draw else math.ceil(count / max(mu, share))
        patience = self._patience(_DRAWS_PATIENCE)
        plan = plan_pools(core, mu, worth=share, pools=pools, patience=patience, rng=rng)
        each = 1 if self.pool_per_draw else math.ceil(max(plan.mu, share))
        sets = np.zeros((0, model.size), dtype=bool)
        # A draw that is rejected tries again in a fresh pool, as the proof of delta needs.
        for _ in range(_MOST_PROPOSALS):
            wanted = count - len(sets)
            pools_now = self._pools(core, plan, math.ceil(wanted / each), rng)
            some = math.ceil(wanted / len(pools_now))
            cores = np.concatenate([pool.draw(plan.hashing.top, some, rng) for pool in pools_now])
            proposed, chances = core.propose(cores[:wanted], rng)
            sets = np.r_[sets, proposed[rng.random(wanted) < chances]]
            if len(sets) == count:
                return Draws(sets=sets[rng.permutation(count)], **_provenance(core, plan))
        raise OutOfReach("nearly every proposal was rejected")

    def _patience(self, seconds: float) -> float:
        return math.inf if self.every_cell else seconds

    def _core(self, oracle: Oracle, rng: Generator, most: int | None = None) -> Core:
        _check_size(oracle.model)
        constraints = oracle.model.constraints
        if constraints not in self._allowed:
            self._allowed[constraints] = allowed_sets(oracle.on_touched_sites())
        if most is None:
            most = _MOST_CONSTRAINED_SITES if constraints else _MOST_HASHED_SITES
            most = MOST_SITES if constraints.custom else most  # no other sampler could take over
        return choose_core(oracle, self._allowed[constraints], most, rng)

    def _mu(self, core: Core, effort: int) -> float:
        """With 1 / mu of the weight hashed, a pool is worth mu^2 draws: four times the effort."""
        least = least_mu(self.delta, self.gamma, rejecting=core.rejecting)
        return max(least, 2 * math.sqrt(effort))

    def _pools(self, core: Core, plan: PoolPlan, count: int, rng: Generator) -> list[Pool]:
        # Seeds are dealt before the work is, so the number of workers changes nothing.
        batches = np.array_split(rng.integers(1 << 63, size=count), min(count, _MOST_JOBS))
        jobs = [(core.oracle, plan, seeds.tolist()) for seeds in batches]
        done = run_all(self.executor, _list_pools, jobs, seconds=count * plan.seconds)
        for _, tally in done:
            core.oracle.tally.add(tally)
        return [pool for pools, _ in done for pool in pools]


def _list_pools(oracle: Oracle, plan: PoolPlan, seeds: list[int]) -> tuple[list[Pool], Tally]:
    """A worker's job: for each seed, the first pool that does not fail."""
    oracle = oracle.with_fresh_tally()

    def first_success(rng: Generator) -> Pool:
        for _ in range(_MOST_FAILURES):
            check_deadline()
            pool = list_pool(oracle, plan.hashing, rng)
            if pool.log_total(plan.hashing.top) >= plan.log_lower - LN2:
                return pool
        raise OutOfReach("every pool failed, so the lower bound misjudged Z; try another seed")

    return [first_success(np.random.default_rng(seed)) for seed in seeds], oracle.tally


def _provenance(core: Core, plan: PoolPlan) -> dict[str, Any]:
    hashed = not plan.hashing.top.complete
    delta = delta_of(plan.mu, rejecting=core.rejecting, may_fail=plan.by_pilot)
    return {
        "guarantee": "bounded",
        "delta": delta if hashed else 1.0,
        "risk": BOUND_RISK if plan.by_pilot else 0.0,
        "hashed_sites": core.model.size if hashed else 0,
        **asdict(core.oracle.tally),
    }


def _check_size(model: ChoiceModel) -> None:
    if model.size > MOST_SITES:
        raise OutOfReach(f"it takes at most {MOST_SITES:,} sites")
