"""Given rewards, scored: once, many times, or as a function for a caller's own optimiser."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qrgame.followers.crowd import EFFORT, Crowd, Response, within
from qrgame.game.game import Game
from qrgame.game.keys import Model, RewardsLike
from qrgame.game.labels import is_a
from qrgame.leader.certificate import reported_objective
from qrgame.leader.objectives import Kind
from qrgame.leader.surrogate import LeaderProblem, SampledObjective
from qrgame.optimise.problem import Request
from qrgame.results import Result, ResultTable
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError
from qrgame.samplers.base import Guarantee, Sampler

_LEAST_EFFECTIVE = 0.25
"""An Objective samples again where less than this share of its sample counts."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluation(Result):
    """What `evaluate` returns. With several types of follower, figures are means by share."""

    log_partition: float | None
    """log Z."""
    log_partition_error: float | None
    """One standard error, as are the other errors. None where the sampler cannot tell."""
    visit_rates: Floats
    """The probability that each site is in a follower's set."""
    visit_rate_errors: Floats | None
    objective: float | None = None
    """The leader's objective, if a `kind` was given."""
    objective_error: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluations(Result):
    """What `evaluate_many` returns: an Evaluation's figures, with a row for each reward vector.

    NaN stands for None. Its tables are "visit_rates" and "figures".
    """

    log_partition: Floats
    log_partition_error: Floats
    visit_rates: Floats
    visit_rate_errors: Floats
    objective: Floats
    objective_error: Floats
    rows: Sequence[Any] = field(default=(), repr=False)
    """The index of the DataFrame that held the rewards, if one did."""

    def _tables(self) -> dict[str, ResultTable]:
        rates = ResultTable.of(self.visit_rates, self.sites, self.rows)
        figures = {k: v for k, v in self._figures().items() if getattr(v, "ndim", 0) == 1}
        return {"visit_rates": rates, "figures": ResultTable(rates.rows, figures)}


def evaluate(
    game: Game | Model,
    rewards: RewardsLike | None = None,
    kind: Kind | None = None,
    *,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    effort: int = EFFORT,
    time_limit: float | None = None,
) -> Evaluation:
    """log Z and visit rates, at the present rewards by default; with `kind`, the objective too.

    A sampled answer is about as good as `effort` independent draws. After `time_limit` seconds it
    raises OutOfTime.
    """
    crowd = Crowd(game, rewards, sampler, seed, effort)
    with within(time_limit):
        figures = _figures(crowd, kind)
    known: Any = {
        k: None if np.isnan(v).all() else v if v.ndim else float(v) for k, v in figures.items()
    }
    return Evaluation(**crowd.summary(), **known)


def evaluate_many(
    game: Game,
    rewards: Iterable[RewardsLike],
    kind: Kind | None = None,
    *,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    effort: int = EFFORT,
    time_limit: float | None = None,
) -> Evaluations:
    """`evaluate` at each of several reward vectors: a list, or an array's or DataFrame's rows.

    They share the samplers' plans and the random numbers, and all are checked before any work.
    """
    if not isinstance(game, Game):
        raise InputError("game: only a Game takes rewards")
    given: Any = rewards
    labelled = is_a(given, "pandas", "DataFrame")
    vectors = [row for _, row in given.iterrows()] if labelled else given
    vectors = list(vectors) if isinstance(vectors, Iterable) else []
    if not vectors or any(map(np.isscalar, vectors)):
        raise InputError("rewards: needs a list of reward vectors; `evaluate` takes one")
    vectors = [game.rewards.flat(each, f"rewards[{k}]") for k, each in enumerate(vectors)]
    crowd = Crowd(game, None, sampler, seed, effort)
    found = []
    with within(time_limit):
        for vector in vectors:
            own = crowd.under(vector, crowd.effort, crowd.purpose)
            found.append(_figures(own, kind))
            crowd.provenance.merge(own.provenance)
    stacked: Any = {key: np.array([each[key] for each in found]) for key in found[0]}
    return Evaluations(**crowd.summary(), **stacked, rows=list(given.index) if labelled else ())


def _figures(crowd: Crowd, kind: Kind | None) -> dict[str, Floats]:
    """An Evaluation's own fields as arrays, with NaN for what is unknown."""
    unknown = dict.fromkeys(("objective", "objective_error"), np.array(np.nan))
    if kind is None:
        return crowd.measure().figures() | unknown
    if not isinstance(crowd.game, Game):
        raise InputError("game: a bare model has no leader, and so no objective")
    problem = LeaderProblem(crowd, kind, provenance=crowd.provenance, normalise=True)
    after = problem.measure(Request(crowd.rewards, crowd.effort))
    before = None
    if problem.objective.relative:
        before = problem.measure(Request(problem.game.rewards.present, crowd.effort))
    objective, error = reported_objective(before, after)
    known = {"objective": np.array(objective), "objective_error": np.array(error)}
    return after.followers.figures() | (unknown if objective is None else known)


class Objective:
    """objective(rewards) -> (value, gradient), as `scipy.optimize.minimize(jac=True)` wants.

    The value is to be minimised, so for "payoff" it is minus the payoff. With exact inference it
    holds everywhere. Otherwise it reweights one frozen sample, which makes it smooth within
    `radius`, and it samples again when it is called further away. Where a heuristic sampler gives
    no log Z, the value is counted from the present rewards.
    """

    def __init__(
        self,
        game: Game,
        kind: Kind = "dm",
        *,
        sampler: str | Sampler = "fastest",
        seed: int = 0,
        effort: int = EFFORT,
    ) -> None:
        crowd = Crowd(game, None, sampler, seed, effort)
        self._problem = LeaderProblem(crowd, kind, normalise=True)
        self._request = Request(crowd.rewards, crowd.effort)
        self._at = self._measure()
        self._offset = 0.0
        if self._problem.objective.relative or math.isinf(self._at.noise.value):
            self._offset = -self._at.centre.value

    def refresh(self, rewards: RewardsLike) -> None:
        """Sample afresh at these rewards."""
        centre = self._problem.game.rewards.flat(rewards).copy()
        earlier = self._at
        self._request = self._request._replace(point=centre, turn=self._request.turn + 1)
        self._at = self._measure()
        if math.isinf(self._at.noise.value):  # with no log Z, join the two samples halfway
            middle = (centre + earlier.rewards) / 2
            self._offset += earlier(middle).value - self._at(middle).value

    def __call__(self, rewards: RewardsLike) -> tuple[float, Floats]:
        local = self._problem.objective(*self._respond(rewards), self._at.target)
        return local.value + self._offset, local.gradient

    def value(self, rewards: RewardsLike) -> float:
        """The value alone, which for a payoff is half the work."""
        point = self._respond(rewards)[0]
        return self._at.value(point) + self._offset

    def payout(self, rewards: RewardsLike) -> tuple[float, Floats]:
        """What the whole crowd is expected to earn in a period, and its gradient."""
        local = self._problem.payout(*self._respond(rewards), self._at.target)
        return local.value, local.gradient

    @property
    def convex(self) -> bool:
        """Whether the value is convex in the rewards. The payout need not be."""
        return self._problem.objective.convex

    @property
    def guarantee(self) -> Guarantee:
        """The weakest of its samples'."""
        return self._problem.provenance.guarantee

    @property
    def radius(self) -> float:
        """How far every reward may move at once before a call samples again."""
        return self._reach / self._problem.units.sum()

    @property
    def bounds(self) -> Floats:
        """Rows (lower, upper): the game's box, cut to the radius. No other limit is in it."""
        limits = self._problem.game.rewards.limits
        centre = self._at.rewards.clip(limits.lower, limits.upper)
        box = limits.around(centre, np.full(len(centre), self.radius))
        return np.column_stack([box.lower, box.upper])

    @property
    def _reach(self) -> float:
        """Within it, no set's odds change by the sample's size, so no unseen set can take over."""
        resolution = self._at.followers.resolutions.max()
        return -math.log(resolution) if resolution else math.inf

    def _measure(self) -> SampledObjective:
        return replace(self._problem.surrogate(self._request, None), stretched=False)

    def _respond(self, rewards: RewardsLike) -> tuple[Floats, Response]:
        point = self._problem.game.rewards.flat(rewards)
        distance = np.abs(point - self._at.rewards) @ self._problem.units
        in_reach = distance <= self._reach * (1 + 1e-9)  # the corners of `bounds`, rounded
        if not in_reach or self._at.respond(point).effective < _LEAST_EFFECTIVE:
            self.refresh(point)
        return point, self._at.respond(point)
