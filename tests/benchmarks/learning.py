"""Speed and accuracy of `qrgame.learn`.

--data holds recreation/ (2012 Canadian Nature Survey, with Patrick Lloyd-Smith's travel costs, from
the R package rmdcev), retail/ (Daqing Chen's Online Retail data) and groceries/ (The Complete
Journey, by 84.51). The other studies simulate.
"""

import resource
import time
from itertools import pairwise

import numpy as np

import qrgame
from qrgame import Game, PerfectSampler, Records, learn, read_records
from qrgame.formats.records import read_held_out
from qrgame.planning.wishes import with_closed
from tests.support.simulated_records import Shop, records_of

WEIGHT = 0.15


def timed(records, **options):
    clock, processor = time.perf_counter(), time.process_time()
    fit = learn(records, **options)
    print(
        f"{time.perf_counter() - clock:.1f} s ({time.process_time() - processor:.1f} s of CPU):",
        {
            key: fit.report[key]
            for key in ("status", "model", "types", "pairs", "ridge", "limited_by_reach")
        },
        fit.held_out,
    )
    return fit


def simulated(seed, sites=116, sets=1112, visitors=50, linked=False):
    """A known game and its records. Only the least popular 43% of the sites carry points.

    Couplings are dense and weak, or with `linked` sparse and strong. Empty weeks are dropped.
    """
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(32, sites))
    appeal = rng.normal(0, 0.16, 32) @ features + rng.normal(0, 0.5, sites)
    remote = appeal <= np.sort(appeal)[sites * 50 // 116 - 1]
    names = [f"s{site}" for site in range(sites)]
    follower = {"utility": appeal - 3.9 - np.log(sites / 116), "reward_weight": WEIGHT}
    if linked:
        ends = rng.permutation(sites)
        follower["pairs"] = [(names[i], names[j], rng.uniform(0.5, 2)) for i, j in pairwise(ends)]
    else:
        upper = np.triu(rng.uniform(-0.03, 0.04, (sites, sites)), 1)
        follower["interaction"] = (upper + upper.T) * (116 / sites)
    some = [{"weights": np.ones(sites), "lower": 1}]
    game = Game(sites=names, follower=follower, constraints=some)
    schemes = rng.integers(1, 16, (16, sites)) * remote
    periods = np.sort(rng.integers(16, size=sets))
    drawn = [
        PerfectSampler().draw(game.response(game.followers[0], rewards), count, rng).sets
        for rewards, count in zip(schemes, np.bincount(periods), strict=True)
    ]
    records = Records(
        np.concatenate(drawn),
        sites=names,
        visitors=rng.integers(visitors, size=sets),
        periods=periods,
        rewards=schemes,
        features=features,
    )
    return game, records, remote


def recreation(options):
    folder = options.data / "recreation"
    records = read_records(folder / "visits.csv", rewards=folder / "rewards.csv")
    test = read_held_out(folder / "visits-test.csv", records, folder / "rewards.csv")
    for seed in range(options.seeds):
        fit = timed(records, test=test, seed=seed)
        print(f"  {fit.test}, weight {fit.reward_weight:.3f} in {np.round(fit.interval, 3)}")


def retail(options):
    """Every fifth customer, in order of name, is kept for the test."""
    table = np.loadtxt(options.data / "retail" / "visits.csv", str, delimiter=",", skiprows=1)
    baskets, basket = np.unique(table[:, :2], axis=0, return_inverse=True)
    products, product = np.unique(table[:, 2], return_inverse=True)
    sets = np.zeros((len(baskets), len(products)), dtype=bool)
    sets[basket.ravel(), product] = True
    customers, weeks = (np.unique(column, return_inverse=True)[1] for column in baskets.T)
    records, test = (
        Records(sets[rows][:, products != ""], visitors=customers[rows], periods=weeks[rows])
        for rows in (customers % 5 > 0, customers % 5 == 0)
    )
    for seed in range(options.seeds):
        fit = timed(records, test=test, seed=seed)
        sizes = qrgame.sample(fit.game, 20_000, sampler="fastest", seed=seed).sets.sum(axis=1)
        empty = np.mean(~records.sets.any(axis=1))
        print(f"  {fit.test}; empty sets {np.mean(sizes == 0):.3f}, in the records {empty:.3f}")


def groceries(options):
    """Each product's buyers in eight later weeks, forecast from the 43 before."""
    folder = options.data / "groceries"
    files = {"rewards": folder / "rewards.csv", "closed": folder / "closed.csv"}
    records = read_records(folder / "visits.csv.gz", **files)
    later = read_held_out(folder / "later-visits.csv.gz", records, **files)
    game = timed(records).game
    rows = []
    for week, (rewards, closed) in enumerate(zip(later.rewards, later.closed, strict=True)):
        told = qrgame.forecast(with_closed(game, np.array(game.sites)[closed]), rewards * ~closed)
        buyers = later.sets[later.periods == week].sum(axis=0)
        rows.append(np.c_[told.site_visits, buyers][~closed])
    expected, low, high, buyers = np.concatenate(rows).T
    print(
        f"  absolute misses over buyers {np.abs(expected - buyers).sum() / buyers.sum():.3f};",
        f"{np.mean((low <= buyers) & (buyers <= high)):.0%} inside the 90% ranges",
    )


def shops(options):
    """What discounts truly earn, in simulated shops whose customers follow a probit."""
    rows = []
    for seed in range(options.seed, options.seed + options.seeds):
        shop = Shop(seed)
        game = learn(records_of(*shop.history())).game
        game = game.replace(leader={"values": shop.margins}, rewards={"upper": shop.deepest})
        plan = qrgame.solve(game, "payoff", sampler="fastest")
        best = shop.gains(np.linspace(0, 1, 101)[:, None] * shop.deepest).max(axis=0).sum()
        gain = shop.gains(plan.rewards).sum()
        rows.append((gain / best, (plan.objective - plan.initial_objective) / gain))
    print("{:.1%} of the best gain; claimed over true gain {:.2f}".format(*np.mean(rows, axis=0)))


def interval(options):
    """How often the interval holds the true reward weight, at the paper's size."""
    for linked in (False, True):
        inside = 0
        for seed in range(options.seeds):
            fit = timed(simulated(seed, linked=linked)[1], seed=seed)
            inside += fit.interval[0] <= WEIGHT <= fit.interval[1]
            print(f"  weight {fit.reward_weight:.4f} in {np.round(fit.interval, 4)}")
        print(f"linked={linked}: inside on {inside} of {options.seeds} seeds")


def xor_cd(options):
    """The paper's settings, at its size."""
    timed(simulated(options.seed)[1], paper=True, sampler="xor")


def planning(options):
    """The share of the true game's gap that rewards solved from the fitted game close."""
    for seed in range(options.seeds):
        truth, records, remote = simulated(seed)
        wanted = np.where(remote, -3.0, -3.5)
        wishes = {
            "target": {"visit_rates": 1 / (1 + np.exp(-wanted))},
            "rewards": {"upper": 15.0 * remote, "initial": 2.0 * remote, "total": {"upper": 500}},
        }
        truth, fitted = truth.replace(**wishes), timed(records, seed=seed).game.replace(**wishes)
        plans = [qrgame.solve(game, sampler="fastest").rewards for game in (fitted, truth)]
        ours, best = (qrgame.evaluate(truth, r, "dm", sampler="fastest").objective for r in plans)
        print(f"  closed {ours / best:.2%} of {-best:.3f}")


def hidden(options):
    """Squared error in the rates of 20 sites whose visits and rewards the fit never saw."""
    for seed in range(options.seeds):
        truth, full, _ = simulated(seed)
        shown = np.random.default_rng(seed).permutation(len(full.sites)) >= 20
        rows = (full.sets & shown).any(axis=1)
        records = Records(
            (full.sets & shown)[rows],
            visitors=full.visitors[rows],
            periods=full.periods[rows],
            rewards=full.rewards * shown,
            features=full.features,
        )
        true, predicted = (
            qrgame.evaluate(game, sampler="fastest", seed=seed).visit_rates
            for game in (truth, timed(records, seed=seed).game)
        )
        ours, mean = (((true - x)[~shown] ** 2).mean() for x in (predicted, true[shown].mean()))
        print(f"  squared error is {ours / mean:.2f} of the overall mean's")


def many_schemes(options):
    """Every set has its own rewards, on too many sites to list the sets."""
    for seed in range(options.seeds):
        truth, _, remote = simulated(seed, linked=True)
        rng, follower = np.random.default_rng(seed), truth.followers[0]
        rewards = rng.integers(1, 16, (1600, len(remote))) * remote
        sets = [PerfectSampler().draw(truth.response(follower, r), 1, rng).sets[0] for r in rewards]
        fit = timed(Records(sets, rewards=rewards), seed=seed)
        print(f"  weight {fit.reward_weight:.4f} in {np.round(fit.interval, 4)}")


def large(options):
    """1,200 sites and 100,000 sets."""
    fit = timed(simulated(0, 1200, 100_000, 5000, linked=True)[1])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"  weight {fit.reward_weight:.4f} in {np.round(fit.interval, 4)}, peak {peak:.0f} MB")
