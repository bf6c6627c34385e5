"""The loop on problems that are no game, with known minima."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

from qrgame.game.limits import Limits
from qrgame.optimise.descent import Descent
from qrgame.optimise.problem import Local, Noise


@dataclass
class Plain:
    function: object
    feasible: Limits
    provable: bool = False
    spread: float = 0.0
    """A sample of effort N tilts the function by noise of this size over root N."""

    @property
    def units(self):
        return np.ones(len(self.feasible.lower))

    def surrogate(self, request, accepted):
        error = self.spread / np.sqrt(request.effort)
        tilt = np.random.default_rng([request.turn, request.check]).normal(
            0, error, len(self.units)
        )

        def tilted(point):
            local = self.function(point)
            return local._replace(value=local.value + tilt @ point, gradient=local.gradient + tilt)

        tilted.exact, tilted.noise = not error, Noise(error**2, np.inf if error else 0.0)
        return tilted

    def solve(self, **settings):
        descent = Descent(**settings)
        return descent.minimise(self, descent.begin(0 * self.units))[1]


def box(size, end):
    return Limits(np.full(size, -end), np.full(size, end))


def bowl(point):
    return Local(np.sum((point - 3) ** 2) / 2, point - 3, 1 + 0 * point)


def test_rosenbrocks_valley_with_no_bounds():
    problem = Plain(lambda x: Local(rosen(x), rosen_der(x), 100 + 0 * x), box(5, np.inf))
    state = problem.solve(tolerance=1e-12, least_loss=1e-12)
    assert state.status == "converged" and state.answer == pytest.approx(1, abs=1e-3)


def test_the_nearest_point_of_a_ball():
    problem = Plain(lambda x: bowl(x)._replace(cap=Local(x @ x - 1, 2 * x, 2 + 0 * x)), box(4, 9.0))
    assert problem.solve().answer == pytest.approx(0.5, abs=1e-3)


def test_exact_steps_know_what_they_gained():
    assert Plain(bowl, box(20, 9.0), True).solve().gain == pytest.approx(90, rel=1e-3)


def test_the_effort_rises_until_noise_is_within_the_tolerance():
    state = Plain(bowl, box(20, 9.0), True, spread=6.0).solve(first_effort=16)
    assert state.status == "converged" and state.request.effort > 4096
    assert bowl(state.answer).value < 2 * 5e-4 * 90
