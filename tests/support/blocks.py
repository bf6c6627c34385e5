"""Dense games past exact inference whose truth is known: couplings depend only on two groups."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp

import qrgame


def _by_count(fields):
    """The log of the total weight of the subsets of each size."""
    totals = np.full((*fields.shape[:-1], fields.shape[-1] + 1), -np.inf)
    totals[..., 0] = 0
    for field in fields.T:
        totals[..., 1:] = np.logaddexp(totals[..., 1:], totals[..., :-1] + field[..., None])
    return totals


class Blocks:
    """Half of the sites are in each group. `strong` couplings make a group go all or nothing."""

    def __init__(self, seed, strong):
        rng = np.random.default_rng(seed)
        self.half = half = int(rng.integers(20, 23 if strong else 40))
        self.kind = "dm" if seed % 3 else "zero-sum"
        self.weight = 0.5 if self.kind == "dm" else -0.5
        if strong:
            self.within, self.across = rng.uniform(0.7, 1.2), rng.uniform(-0.05, 0.02)
            level = -self.within * (half - 1) / 2
            # The target takes a group once in 1 to 100,000 trips, and the follower less often.
            lifts = rng.uniform(-12, 0, 2).repeat(half) / half
            self.wanted = level + lifts + rng.normal(0, 0.03, 2 * half)
            self.utility = self.wanted + (rng.uniform(-1, 0) if self.kind == "dm" else 0.6)
        else:
            self.within, self.across = rng.uniform(-0.04, 0.03, 2)
            self.utility, self.wanted = rng.normal(rng.uniform(-6, -1), 1.5, (2, 2 * half))
        groups = np.arange(2 * half) // half
        couplings = np.triu(np.where(groups[:, None] == groups, self.within, self.across), 1)
        self.upper = rng.choice([1.0, 4.0, 12.0])
        self.budget = self.upper * half * rng.choice([0.2, 2])
        self.game = qrgame.Game(
            sites=[str(k) for k in range(2 * half)],
            follower={
                "utility": self.utility,
                "interaction": couplings,
                "reward_weight": self.weight,
            },
            target={"utility": self.wanted, "interaction": couplings},
            rewards={"upper": self.upper, "total": {"upper": self.budget}},
        )
        self.rates = self.infer(self.wanted)[1] * (self.kind == "dm")

    def infer(self, fields):
        """log Z and the visit rates."""
        counts, groups = np.arange(self.half + 1), fields.reshape(2, -1)
        inside = self.within * counts * (counts - 1) / 2
        table = inside[:, None] + inside + self.across * np.outer(counts, counts)
        totals, rates = _by_count(groups), []
        log_z = logsumexp(table + totals[0][:, None] + totals[1])
        for group, other in zip(groups, totals[::-1], strict=True):
            rest = logsumexp(table + other, axis=1)[1:]
            without = _by_count(np.where(np.eye(self.half), -np.inf, group))[:, :-1]
            rates.append(np.exp(group + logsumexp(without + rest, axis=1) - log_z))
        return log_z, np.concatenate(rates)

    def objective(self, rewards):
        log_z, rates = self.infer(self.utility + self.weight * rewards)
        return log_z - self.weight * rewards @ self.rates, self.weight * (rates - self.rates)

    def loss(self, rewards):
        """Against SLSQP's best from these rewards: the objective is convex."""
        start, slope = self.objective(rewards)
        unit = np.abs(slope).max() + 1e-12

        def scaled(point):
            value, gradient = self.objective(point)
            return (value - start) / unit, gradient / unit

        row = {"type": "ineq", "fun": lambda r: self.budget - r.sum(), "jac": lambda r: -1 + 0 * r}
        box = [(0, self.upper)] * len(rewards)
        return (
            -unit * minimize(scaled, rewards, jac=True, bounds=box, constraints=row, tol=1e-5).fun
        )
