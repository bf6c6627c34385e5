"""Independent answers by brute force, and seeded models to ask them of."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, minimize
from scipy.special import logsumexp

from qrgame.game.choice import ChoiceModel, Constraints


def reference(relative):
    """A file of the optional reference data beside the checkout; the test skips without it."""
    path = Path(__file__).resolve().parents[3] / "shared" / relative
    if not path.exists():
        pytest.skip("the optional reference data is absent")
    return path


def every_set(size):
    return np.array(list(itertools.product([False, True], repeat=size)))


class BruteForce:
    """Every allowed set of a small model with its probability, using none of qrgame's sums."""

    def __init__(self, model, allowed=None):
        sets = every_set(model.size)
        used = sets.astype(float) @ model.constraints.weights.T
        low, high = model.constraints.lower - 1e-9, model.constraints.upper + 1e-9
        sets = sets[((used >= low) & (used <= high)).all(axis=1)]
        self.sets = sets if allowed is None else sets[[allowed(x) for x in sets]]
        first, second = model.graph.pairs.T
        statistics = np.c_[self.sets, self.sets[:, first] & self.sets[:, second]].astype(float)
        self.utilities = statistics @ model.parameters + model.offset
        self.log_partition = logsumexp(self.utilities) if len(self.sets) else -np.inf
        self.probabilities = np.exp(self.utilities - self.log_partition)
        self.moments = self.probabilities @ statistics
        self.visit_rates = self.moments[: model.size]

    def counts(self, draws):
        """How often each allowed set was drawn. A set that is not allowed raises KeyError."""
        place = {x.tobytes(): k for k, x in enumerate(self.sets)}
        return np.bincount([place[x.tobytes()] for x in draws], minlength=len(self.sets))


def random_model(seed, size, density=0.5, strength=1.0, mean=0.0, constrained=False):
    """Couplings of both signs. A constrained model always allows some set."""
    rng = np.random.default_rng(seed)
    pairs = np.argwhere(np.triu(rng.random((size, size)) < density, 1))
    constraints = None
    if constrained:
        weights = np.array([np.ones(size), rng.uniform(-1, 3, size).round(1)])
        used = weights @ (rng.random(size) < 0.4)
        lower = [used[0] - rng.integers(2), -np.inf]
        constraints = Constraints(weights, np.array(lower), used + rng.integers(2, size=2))
    couplings = rng.normal(0, strength, len(pairs))
    return ChoiceModel.from_terms(rng.normal(mean, 1, size), pairs, couplings, constraints)


class Truth:
    """What the leader minimises, and its optimum by SLSQP, from a list of every set."""

    def __init__(self, game, kind, allowed=None, starts=1):
        self.game, self.kind, self.base = game, kind, 0.0
        self.followers = [BruteForce(each.model, allowed) for each in game.followers]
        self.shares = np.array([each.share for each in game.followers])
        self.weights = np.array([each.reward_weight for each in game.followers])
        self.rates = isinstance(game.target, np.ndarray)
        self.target = BruteForce(game.target, allowed) if kind == "dm" and not self.rates else None
        if kind == "dm" and (self.rates or np.ptp(self.weights, axis=0).any()):
            self.base = self(game.rewards.present)
        limits, cap = game.rewards.limits, game.rewards.payout
        rows, least, most = limits.all_rows
        rules = [LinearConstraint(*each) for each in zip(rows, least, most, strict=True)]
        rules += [{"type": "ineq", "fun": lambda r: 1 - self.payout(r) / cap}] * (cap < np.inf)
        box, rng = np.c_[limits.lower, limits.upper], np.random.default_rng(0)
        points = [game.rewards.initial, *(rng.uniform(*box.T) for _ in range(starts - 1))]
        ends = [minimize(self, r, bounds=box, constraints=rules, tol=1e-12) for r in points]
        self.optimum = min(end.fun for end in ends if self.payout(end.x) <= cap * (1 + 1e-6))
        self.gap = self(game.rewards.initial) - self.optimum

    def earned(self, sets):
        first, second = self.game.rewards.graph.pairs.T
        return np.c_[sets, sets[:, first] & sets[:, second]] @ self.game.rewards.theta.toarray().T

    def responses(self, rewards):
        """Each type's sets, their utilities and their probabilities."""
        for weight, truth in zip(self.weights, self.followers, strict=True):
            utilities = truth.utilities + self.earned(truth.sets) @ (weight * np.ravel(rewards))
            yield truth.sets, utilities, np.exp(utilities - logsumexp(utilities))

    def mean(self, rewards, function):
        return self.shares @ [p @ function(sets) for sets, _, p in self.responses(rewards)]

    def payout(self, rewards):
        return self.game.crowd * self.mean(rewards, self.earned) @ np.ravel(rewards)

    def __call__(self, rewards):
        rewards, leader = np.ravel(rewards), self.game.leader
        if self.kind == "payoff":
            values = ChoiceModel(self.game.graph, leader.values, None)
            paid = self.mean(rewards, self.earned) @ (leader.pays * rewards) + leader.cost @ rewards
            return paid - self.mean(rewards, values.utility)
        total, typical = 0.0, self.shares @ self.weights[:, 0]
        for k, (_, utilities, _) in enumerate(self.responses(rewards)):
            value, weight = logsumexp(utilities), self.weights[k]
            if self.kind == "zero-sum":
                total += self.shares[k] * (value + np.euler_gamma)
                continue
            if self.rates:
                value -= weight * rewards @ self.game.target
            else:
                log_q = self.target.utilities - self.target.log_partition
                value += self.target.probabilities @ (log_q - utilities)
            total += self.shares[k] * value * (typical / weight[0] if typical else 1)
        return total - self.base

    def check(self, solution, closed=0.995):
        loss = self(solution.rewards) - self.optimum
        assert self.game.rewards.limits.allow(solution.rewards.ravel())
        assert loss <= (1 - closed) * self.gap
        assert self.payout(solution.rewards) <= 1.01 * self.game.rewards.payout
        assert solution.local == (self.kind == "payoff" or self.game.rewards.payout < np.inf)
        if solution.local:
            assert solution.gap_bound is None and solution.stationarity >= 0
        else:
            assert loss <= solution.gap_bound + 1e-7 and solution.gap_bound < self.gap / 5
        objective = -solution.objective if self.kind == "payoff" else solution.objective
        assert abs(objective - self(solution.rewards)) <= 4 * solution.objective_error + 1e-8
