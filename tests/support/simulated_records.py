"""Simulated crowds that follow none of qrgame's models.

`python -m tests.support.simulated_records data` writes the bundled example records.
"""

import sys
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from scipy.special import expit, ndtr, ndtri

from qrgame import Records, evaluate, forecast, learn, solve
from qrgame.planning.wishes import spread_evenly

LABELS = (
    "Town Park, Mill Pond, Harbour Wall, Reed Marsh, Old Quarry, Birch Wood, River Bend, "
    "Long Meadow, North Ridge, Cedar Swamp, Gravel Pits, Upland Pasture, Far Heath, Beaver Dam"
)


class Walkers:
    """Each walker has their own tastes, their own taste for points and some free days a week.

    A free day goes to one site, so points move visits. With `adds`, a walker may also stay at home,
    and points bring them out. The weather makes whole weeks busier, and sites have good weeks.
    """

    def __init__(self, seed, appeal, people=120, weight=0.1, adds=False, weeks=30, weather=0.08):
        rng = self.rng = np.random.default_rng(seed)
        self.tastes = appeal + rng.normal(0, 0.6, (people, len(appeal)))
        self.weights = weight * rng.gamma(0.9, 1 / 0.9, people).clip(max=4)
        self.keenness = rng.beta(1.5, 4, people)
        self.weather = np.exp(rng.normal(0, weather, weeks).cumsum() / 2)
        self.weather *= rng.lognormal(0, weather / 2, weeks)
        self.news = rng.normal(0, 0.1, (weeks, len(appeal)))
        self.adds = adds

    def chances(self, week, points, closed=False):
        """Of each walker visiting each site at least once in the week."""
        plain = np.exp(self.tastes + self.news[week])
        pull = plain * np.exp(np.outer(self.weights, points)) * np.logical_not(closed)
        total = pull.sum(axis=1, keepdims=True)
        going = (self.keenness * self.weather[week]).clip(max=0.95)[:, None]
        if self.adds:
            odds = going / (1 - going) * total / plain.sum(axis=1, keepdims=True)
            going = odds / (1 + odds)
        return 1 - (1 - going * pull / total) ** 7

    def week(self, week, points, closed=False):
        return self.rng.random(self.tastes.shape) < self.chances(week, points, closed)


class Shop:
    """Customers answer to a share off the price, by a probit, and more for some products."""

    def __init__(self, seed, products=8, appeal=-2.6):
        self.rng = np.random.default_rng(seed)
        self.prices = np.geomspace(1.5, 25, products).round(2)
        self.margins = 0.45 * self.prices
        self.deepest = 0.3 * self.prices
        self.appeal = ndtri(expit(self.rng.normal(appeal, 0.3, products)))
        self.response = self.rng.uniform(1.2, 3.2, products)

    def rates(self, discounts):
        return ndtr(self.appeal + self.response * discounts / self.prices)

    def gains(self, discounts):
        """In the profit on each product, from one customer."""
        return (self.margins - discounts) * self.rates(discounts) - self.margins * self.rates(0)

    def history(self, weeks=20, customers=800):
        """Each week's baskets, and its discounts in money."""
        posted = self.prices * self.rng.choice([0, 0, 0.1, 0.2, 0.3], (weeks, len(self.prices)))
        chances = self.rates(posted)[:, None]
        return self.rng.random((weeks, customers, len(self.prices))) < chances, posted


def records_of(weeks, posted, closed=None):
    """From each week's sets, a row for each walker."""
    periods, visitors = np.indices(np.shape(weeks)[:2]).reshape(2, -1)
    sets = np.concatenate(weeks)
    return Records(sets, visitors=visitors, periods=periods, rewards=posted, closed=closed)


def piloted(crowd, plain=6, pilot=4, points=10):
    """The sets and the rewards of some plain weeks, then of a pilot in which sites take turns."""
    size = crowd.tastes.shape[1]
    posted = np.zeros((plain + pilot, size))
    posted[plain + crowd.rng.permutation(size) % pilot, np.arange(size)] = points
    return [crowd.week(week, sheet) for week, sheet in enumerate(posted)], list(posted)


def season(crowd, cap, weeks=6):
    """Learn and solve each week under a cap. Rows of: paid, the forecast's three figures, fit."""
    (seen, posted), rows = piloted(crowd), []
    for _ in range(weeks):
        fit = learn(records_of(seen, posted))
        even = spread_evenly(evaluate(fit.game, sampler="fastest").visit_rates)
        limits = {"upper": 15, "payout": {"upper": cap}}
        game = fit.game.replace(target={"visit_rates": even}, rewards=limits)
        posted.append(solve(game, sampler="fastest").rewards)
        seen.append(crowd.week(len(seen), posted[-1]))
        paid = seen[-1].sum(axis=0) @ posted[-1]
        rows.append((paid, *forecast(game, posted[-1]).payout, fit))
    return rows


def write(folder):
    """Six weeks with no points, then a four-week pilot. The last two sites start unvisited."""
    rng, labels = np.random.default_rng(1), LABELS.split(", ")
    size = len(labels)
    sites = [f"S{number:02}" for number in range(1, size + 1)]
    distance = np.linspace(1, 19, size).round(1)
    bearing = np.arange(size) * 2.4
    north, east = distance * np.cos(bearing), distance * np.sin(bearing)
    water = np.array([0, 1, 1, 1, 0, 0, 1, 0, 0, 1, 1, 0, 0, 1])
    crowd = Walkers(1, -0.19 * distance + 0.5 * water + rng.normal(0, 0.2, size), 150, 0.13)
    rewardable = np.array(labels) != "Harbour Wall"
    points = np.zeros((10, size))
    points[6 + np.arange(size - 1) % 4, rng.permutation(np.flatnonzero(rewardable))] = 10
    tables = {
        "visits": ["visitor,period,site"],
        "pilot-visits": ["visitor,period,site"],
        "pilot-rewards": ["period,site,reward"],
        "sites": ["site,name,latitude,longitude,rewardable"],
        "features": ["site,km from town,water"],
    }
    for number, posted in enumerate(points):
        week, unknown = date(2026, 3, 2) + timedelta(weeks=number), np.arange(size) >= size - 2
        tables["pilot-visits" if posted.any() else "visits"] += [
            f"simulated-{visitor + 1},{week},{site}"
            for visitor, went in enumerate(crowd.week(number, posted, unknown & ~posted.any()))
            for site in np.array(sites)[went].tolist() or [""]
        ]
        tables["pilot-rewards"] += [f"{week},{sites[k]},{posted[k]:g}" for k in posted.nonzero()[0]]
    for k, site in enumerate(sites):
        place = f"{45 + north[k] / 111:.4f},{-40 + east[k] / 78.6:.4f}"  # at sea: no real place
        tables["sites"].append(f"{site},{labels[k]},{place},{'yes' if rewardable[k] else 'no'}")
        tables["features"].append(f"{site},{distance[k]},{water[k]}")
    for name, lines in tables.items():
        (Path(folder) / f"simulated-{name}.csv").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write(sys.argv[1])
