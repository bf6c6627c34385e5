"""Small random games that are not convex, and a payoff's best value from a list of every set."""

import numpy as np
from scipy.optimize import LinearConstraint, minimize
from scipy.special import softmax

from qrgame import Game, evaluate
from tests.support.truth import every_set

FAMILIES = "types", "routes", "pairs", "rows", "security"


def random_payoff(seed):
    """Each family in turn. Utilities move by up to about ten, or a hundred in `security`."""
    rng = np.random.default_rng([seed, 19])
    family = FAMILIES[seed % len(FAMILIES)]
    size = int(rng.integers(*{"pairs": (3, 5), "security": (6, 13)}.get(family, (5, 9))))
    sites = [f"s{k}" for k in range(size)]
    if family == "security":
        return _security(rng, sites)

    def pairs(count, spread):
        return [
            [*map(str, rng.choice(sites, 2, False)), rng.normal(0, spread)] for _ in range(count)
        ]

    sign = rng.choice([-1, 1])
    followers = [
        {
            "share": rng.uniform(0.5, 1.5),
            "utility": rng.normal(-1, 1.2, size),
            "pairs": pairs(rng.integers(size), 1.5),
            "reward_weight": sign * rng.uniform(0.1, 1),
        }
        for _ in range(rng.integers(1, 4))
    ]
    shape = (size, size) if family == "pairs" else size
    rewards = {
        "on": "pairs" if family == "pairs" else "sites",
        "upper": rng.uniform(1, 12, shape),
        "lower": -rng.uniform(1, 6, shape) * rng.integers(2),
    }
    keys = {}
    if family in ("rows", "pairs"):
        inside = rng.uniform(rewards["lower"], rewards["upper"] / 2)
        weights = rng.integers(-1, 3, shape)
        used = float(np.sum(weights * inside))
        rewards["constraints"] = [{"weights": weights, "lower": used - 1, "upper": used + 2}]
        rewards["total"] = {"upper": inside.sum() + 3}
    if family == "routes":
        links = [[0, 1], [1, 2], [2, 3], *(rng.choice(4, 2, False).tolist() for _ in sites[3:])]
        keys["route"] = {"links": links, "from": 0, "to": 3}
    leader = {"values": rng.normal(0, 5, size), "pairs": pairs(rng.integers(2), 8)}
    return Game(sites=sites, followers=followers, rewards=rewards, leader=leader, **keys)


def _security(rng, sites):
    size = len(sites)
    attackers = []
    for _ in range(3):
        rationality = rng.choice([1, 3, 10])
        prizes = rationality * rng.uniform(1, 10, size)
        weights = -prizes - rationality * rng.uniform(1, 10, size)
        attackers.append({"share": 1, "utility": prizes, "reward_weight": weights})
    losses = rng.uniform(1, 10, size)
    return Game(
        sites=sites,
        followers=attackers,
        constraints=[{"weights": np.ones(size), "lower": 1, "upper": 1}],
        leader={"values": -losses, "pays": -losses - rng.uniform(1, 10, size)},
        rewards={"upper": 1, "total": {"upper": size / 5}},
    )


def mixed_crowd(seed):
    """Weights out of proportion, of both signs for odd seeds; and rates that some rewards give."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 7))
    followers = [
        {
            "share": rng.uniform(0.5, 1.5),
            "utility": rng.normal(-1, 1, size),
            "pairs": [["0", "1", rng.normal()]],
            "reward_weight": rng.uniform(0.1, 0.7, size) * (-1 if seed % 2 and k else 1),
        }
        for k in range(rng.integers(2, 4))
    ]
    game = Game(sites=list(map(str, range(size))), followers=followers, rewards={"upper": 10})
    rates = evaluate(game, rng.uniform(0, 10, size), sampler="exact").visit_rates
    return game.replace(target={"visit_rates": rates})


class ListedPayoff:
    """The payoff and its gradient, for a row of rewards at a time or many."""

    def __init__(self, game):
        self.game = game
        sets = every_set(len(game.sites))
        sets = sets[game.constraints.allow(sets)]
        first, second = game.graph.pairs.T
        statistics = np.c_[sets, sets[:, first] & sets[:, second]].astype(float)
        self.earned = statistics[:, game.rewarded] @ game.rewards.theta.toarray().T
        self.values = statistics @ game.leader.values
        self.utilities = [statistics @ each.model.parameters for each in game.followers]

    def __call__(self, rewards):
        leader = self.game.leader
        net = self.values - (leader.pays * rewards) @ self.earned.T
        value = -rewards @ leader.cost
        gradient = -leader.cost
        for each, utilities in zip(self.game.followers, self.utilities, strict=True):
            chances = softmax(utilities + (each.reward_weight * rewards) @ self.earned.T, axis=-1)
            mean = (chances * net).sum(axis=-1)
            moved = each.reward_weight * ((chances * (net - mean[..., None])) @ self.earned)
            value = value + each.share * mean
            gradient = gradient + each.share * (moved - leader.pays * (chances @ self.earned))
        return value, gradient

    def best(self, starts=200, steps=150, polished=6):
        """All the starts climb together by Adam, and SLSQP finishes the most promising."""
        limits = self.game.rewards.limits
        rows, least, most = limits.all_rows
        widths = limits.upper - limits.lower
        rng = np.random.default_rng(0)
        points = limits.lower + widths * rng.beta(0.5, 0.5, (starts, len(widths)))
        momentum = 0.0
        for step in range(steps):
            gradient = self(points)[1] * widths
            momentum = 0.7 * momentum + gradient / (np.abs(gradient).max(axis=1)[:, None] + 1e-300)
            points = points + 0.1 * 0.97**step * widths * momentum
            for _ in range(8 if len(rows) else 1):
                for row, low, high in zip(rows, least, most, strict=True):
                    used = points @ row
                    free = widths**2 * row * ((points > limits.lower) | (used < low)[:, None])
                    free = np.where(np.abs(free @ row)[:, None] > 0, free, widths**2 * row)
                    points += (
                        free * ((used.clip(low, high) - used) / (free @ row + 1e-300))[:, None]
                    )
                points = points.clip(limits.lower, limits.upper)
        values = self(points)[0]
        _, distinct = np.unique(-values.round(2), return_index=True)
        rules = [LinearConstraint(*each) for each in zip(rows, least, most, strict=True)]
        ends = [
            minimize(
                lambda r: tuple(-each for each in self(r)),
                points[k],
                jac=True,
                bounds=np.c_[limits.lower, limits.upper],
                constraints=rules,
                method="SLSQP",
                tol=1e-10,
            ).x
            for k in distinct[:polished]
        ]
        return max(float(self(limits.project(end))[0]) for end in ends)
