"""Algorithms 1 and 2 of the paper as written, with the projection, and what its theorems say."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.leader.solution import Solution, Theorem
from qrgame.leader.solve import solve
from qrgame.leader.surrogate import LeaderProblem, SampledObjective
from qrgame.optimise.descent import Keep, State
from qrgame.optimise.problem import Request
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.samplers.base import Draws, Estimate, Sampler
from qrgame.samplers.exact import ExactSampler
from qrgame.samplers.xor import XorSampler


@dataclass(frozen=True, eq=False, kw_only=True)
class PaperState(State):
    sigma_squared: float = 0.0
    G: float = 0.0
    last_move: Floats | float = 0.0
    half_gain: float = 0.0


@dataclass(frozen=True, kw_only=True)
class PaperSgd:
    """T steps of size eta, each on K draws; S draws of the target; the mean of the iterates.

    With the `exact` sampler it is plain gradient descent: the paper's BRQR.
    """

    T: int = 100
    K: int = 100
    S: int = 100
    eta: float = 0.1
    share_pools: bool = False
    """Let a step's XOR draws share pools. It is far quicker, but outside the theorems."""
    check_theorem: bool = True
    """Report the theorem's bound. It takes a second solve, to find the optimum."""

    def __post_init__(self) -> None:
        if min(self.T, self.K, self.S) < 1 or not 0 < self.eta < math.inf:
            raise InputError("T, K and S must be 1 or more, and eta above 0")

    def adapt(self, problem: LeaderProblem) -> LeaderProblem:
        """The problem as the paper samples it."""
        if not problem.provable:
            raise InputError("the paper's algorithms are for dm and zero-sum, with no payout cap")

        def plain(sampler: Sampler) -> Sampler:
            if isinstance(sampler, XorSampler):
                sampler = replace(sampler, pool_per_draw=not self.share_pools)
            return sampler if isinstance(sampler, ExactSampler) else _MeanOfDraws(sampler)

        crowd = problem.crowd.using(problem.crowd.selector.for_paper().each(plain))
        return replace(problem, crowd=crowd, branch=1, polish=False)

    def begin(self, point: Floats, gain: float = 0.0) -> State:
        return PaperState(request=Request(point, self.K), answer=point, gain=gain)

    def advance(
        self, problem: LeaderProblem, state: State, keep: Keep | None = None
    ) -> tuple[SampledObjective, State]:
        """r <- project(r - eta * gradient), and the running mean of the iterates."""
        assert isinstance(state, PaperState)
        request = state.request
        now = problem.surrogate(request, None, target_effort=self.S)
        gradient = now.centre.gradient
        rewards = problem.feasible.project(request.point - self.eta * gradient)
        sigma_squared, G = _constants(problem, now)
        # The trapezium rule: half of the last step's gain is by its first slope, half by this one.
        gain = state.gain + state.half_gain - float(np.sum(gradient * state.last_move)) / 2
        turn = request.turn + 1
        return now, replace(
            state,
            request=Request(rewards, self.K, turn),
            answer=state.answer + (rewards - state.answer) / turn,
            gain=gain,
            status="completed" if turn == self.T else "unfinished",
            sigma_squared=max(state.sigma_squared, sigma_squared),
            G=max(state.G, G),
            last_move=rewards - request.point,
            half_gain=float(gradient @ (request.point - rewards)) / 2,
        )

    def theorem(self, problem: LeaderProblem, state: State, solution: Solution) -> Theorem | None:
        """It needs the optimum, for which the default optimiser's answer stands in."""
        assert isinstance(state, PaperState)
        if not self.check_theorem:
            return None
        crowd = problem.crowd
        try:
            best = solve(
                problem.game, problem.kind, sampler=crowd.selector.fastest(), seed=crowd.seed
            )
        except OutOfReach:
            return None
        if best.status in ("unfinished", "out of reach"):
            return None
        iterates = np.array([*(step.rewards for step in solution.trace), solution.last_rewards])
        distances = np.linalg.norm((iterates - best.rewards).reshape(len(iterates), -1), axis=1)
        R = float(distances.max())
        zero_sum = solution.rates_wanted is None
        delta = solution.delta
        largest_step = bound = loss = None
        if delta is not None and delta < math.sqrt(2):
            largest_step = (2 - delta**2) / (max(state.sigma_squared, 1e-12) * delta)
            bound = delta * float(distances[0]) ** 2 / (2 * self.eta * self.T)
            bound += self._sampling_loss(state, R, delta, zero_sum)
        if solution.objective is not None and best.objective is not None:
            loss = solution.objective - best.objective
        theta = problem.game.rewards.theta
        one_sign = bool(np.allclose(abs(theta).sum(axis=1), abs(theta.sum(axis=1))))
        return Theorem(
            name="3.1" if zero_sum else "3.3",
            sigma_squared=state.sigma_squared,
            G=state.G,
            R=R,
            largest_step=largest_step,
            step_condition=largest_step is not None and self.eta <= largest_step,
            sign_condition=zero_sum or one_sign,
            bound=bound,
            measured_loss=loss,
        )

    def _sampling_loss(self, state: PaperState, R: float, delta: float, zero_sum: bool) -> float:
        """The terms of Theorem 3.1 or 3.3 that more steps do not shrink."""
        eta = self.eta
        G = state.G
        bias = delta**2 - 1
        if zero_sum:
            noise = eta / self.K * (state.sigma_squared + 2 * G**2)
            return noise + 2 * bias * G * (eta * delta * G + R)
        noise = (state.sigma_squared + G**2) / min(self.K, self.S)
        biased = math.sqrt(2) * G * R + 2 * eta * (noise + delta * G**2)
        return bias * biased + 2 * eta * (delta**2 + 1) * noise


def _constants(problem: LeaderProblem, now: SampledObjective) -> tuple[float, float]:
    """The theorems' sigma^2 and G here: the largest variance and mean of one draw's gradient."""
    rates = np.array([*now.response.moments, now.target.moments]).clip(0, 1)
    rates = rates[:, : len(problem.game.rewarded)]
    theta = abs(problem.game.rewards.theta)
    weights = np.abs(problem.crowd.incentives.weights).max(axis=0)[:, None]
    variances = np.square(weights * (theta @ np.sqrt(rates * (1 - rates)).T)).sum(axis=0)
    means = np.linalg.norm(weights * (theta @ rates.T), axis=0)
    return float(variances.max()), float(means.max())


@dataclass(frozen=True)
class _MeanOfDraws:
    """A sampler whose estimate is the plain mean of `effort` draws."""

    inner: Sampler

    @property
    def name(self) -> str:
        return self.inner.name

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        return self.inner.cost(model, rng)

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        return self.draw(model, effort, rng).as_estimate(model)

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        return self.inner.draw(model, count, rng)
