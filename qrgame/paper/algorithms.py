"""Algorithms 1 and 2 of the paper as written, with the projection, and what its theorems say."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.leader.measurement import Measurement
from qrgame.leader.problem import Problem
from qrgame.optimise.problem import Request
from qrgame.optimise.trust_region import State
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError
from qrgame.samplers.base import Draws, Estimate, Sampler


@dataclass(frozen=True)
class Theorem:
    """Theorem 3.1 or 3.3 for one run. Its constants are the largest that the run met."""

    name: str
    sigma_squared: float
    G: float
    R: float
    largest_step: float | None
    step_condition: bool
    sign_condition: bool
    bound: float | None
    """On the expected loss. It holds only if both conditions do; None without a delta."""
    measured_loss: float | None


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

    def adapt(self, problem: Problem) -> Problem:
        """The problem as the paper samples it."""
        if not problem.provable:
            raise InputError("the paper's algorithms are for dm and zero-sum, with no payout cap")
        changes: dict[str, Callable[[Any], Sampler]] = {
            "exact": lambda sampler: sampler,
            "xor": lambda xor: _MeanOfDraws(replace(xor, pool_per_draw=not self.share_pools)),
        }
        selector = problem.selector.for_paper().each(lambda s: changes.get(s.name, _MeanOfDraws)(s))
        return replace(problem, selector=selector, branch=1, polish=False)

    def begin(self, rewards: Floats, gain: float) -> State:
        return PaperState(request=Request(rewards, self.K), answer=rewards, gain=gain)

    def advance(self, problem: Problem, state: State) -> tuple[Measurement, State]:
        assert isinstance(state, PaperState)
        request, incentives, turn = state.request, problem.incentives, state.request.turn + 1
        problem.followers(request)  # the first sampler in the ledger is taken to be theirs
        now = problem.measure(request, problem.target(self.S))
        problem.forget([])
        gradient = now.centre.gradient
        rewards = problem.feasible.project(request.point - self.eta * gradient)
        moments = [each.moments[incentives.columns] for each in now.estimates]
        rates = np.array([*moments, now.target.moments.mean(axis=0)]).clip(0, 1)
        theta, rates = abs(problem.game.rewards.theta), rates[:, : len(problem.game.rewarded)]
        weights = np.abs(incentives.weights).max(axis=0)[:, None]
        variance = np.square(weights * (theta @ np.sqrt(rates * (1 - rates)).T)).sum(axis=0).max()
        mean = np.linalg.norm(weights * (theta @ rates.T), axis=0).max()
        # The trapezium rule: half of the last step's gain is by its first slope, half by this one.
        gain = state.gain + state.half_gain - float(np.sum(gradient * state.last_move)) / 2
        return now, replace(
            state,
            request=Request(rewards, self.K, turn),
            answer=state.answer + (rewards - state.answer) / turn,
            gain=gain,
            status="completed" if turn == self.T else "unfinished",
            sigma_squared=max(state.sigma_squared, float(variance)),
            G=max(state.G, float(mean)),
            last_move=rewards - request.point,
            half_gain=float(gradient @ (request.point - rewards)) / 2,
        )

    def theorem(
        self, problem: Problem, state: State, iterates: Floats, optimum: Floats, loss: float | None
    ) -> Theorem:
        assert isinstance(state, PaperState)
        distances = np.linalg.norm(iterates - optimum, axis=1)
        variance, G, R = state.sigma_squared, state.G, float(distances.max())
        zero_sum, delta, eta = problem.kind == "zero-sum", problem.ledger.delta, self.eta
        theta = problem.game.rewards.theta
        one_sign = bool(np.allclose(abs(theta).sum(axis=1), abs(theta.sum(axis=1))))
        largest = bound = None
        if delta is not None and delta < math.sqrt(2):
            largest = (2 - delta**2) / (max(variance, 1e-12) * delta)
            bound, bias = delta * float(distances[0]) ** 2 / (2 * eta * self.T), delta**2 - 1
            if zero_sum:
                bound += eta / self.K * (variance + 2 * G**2) + 2 * bias * G * (eta * delta * G + R)
            else:
                noise = (variance + G**2) / min(self.K, self.S)
                bound += bias * (math.sqrt(2) * G * R + 2 * eta * (noise + delta * G**2))
                bound += 2 * eta * (delta**2 + 1) * noise
        name, small_step = "3.1" if zero_sum else "3.3", largest is not None and eta <= largest
        return Theorem(name, variance, G, R, largest, small_step, zero_sum or one_sign, bound, loss)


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
