"""Leaders with payoffs and caps of their own, and how often the gap bound holds."""

from collections import Counter
from functools import partial

import numpy as np
from scipy.optimize import minimize

import qrgame
from tests.benchmarks.timing import report, timed
from tests.support.blocks import Blocks
from tests.support.payoffs import ListedPayoff, mixed_crowd, random_payoff


def games(seed):
    rng = np.random.default_rng(seed)
    yield (
        "security 50",
        "payoff",
        qrgame.Game(
            sites=[str(k) for k in range(50)],
            follower={"utility": rng.uniform(1, 7, 50), "reward_weight": -rng.uniform(3, 12, 50)},
            constraints=[{"weights": np.ones(50), "lower": 1, "upper": 1}],
            leader={"values": -rng.uniform(1, 10, 50), "pays": -rng.uniform(10, 15, 50)},
            rewards={"upper": 1, "total": {"upper": 10}},
        ),
    )
    for sites in (24, 100):
        county = qrgame.generate("county", sites, seed)
        shop = {"leader": {"values": rng.uniform(4, 14, sites)}, "rewards": {"upper": 15}}
        yield f"shop {sites}", "payoff", county.replace(**shop)
        capped = {"crowd": 200, "rewards": {"upper": 15, "payout": {"upper": 800}}}
        yield f"prizes {sites}", "dm", county.replace(**capped)
        rows = [{"weights": np.arange(sites) % 3 == k, "upper": sites / 2} for k in range(3)]
        yield f"regions {sites}", "dm", county.replace(rewards={"upper": 15, "constraints": rows})


def by_slsqp(game, kind, starts):
    objective, limits = qrgame.Objective(game, kind, sampler="exact"), game.rewards.limits
    (rows, _, most), cap, rng = limits.all_rows, game.rewards.payout, np.random.default_rng(0)
    rules = [(lambda r: most - rows @ r, lambda r: -rows)] * bool(len(rows))
    if cap < np.inf:
        rules.append(
            (lambda r: 1 - objective.payout(r)[0] / cap, lambda r: -objective.payout(r)[1] / cap)
        )
    options = {"jac": True, "method": "SLSQP", "bounds": np.c_[limits.lower, limits.upper]}
    options["constraints"] = [{"type": "ineq", "fun": fun, "jac": jac} for fun, jac in rules]
    others = (limits.project(rng.uniform(limits.lower, limits.upper)) for _ in range(starts - 1))
    best = min(minimize(objective, r, **options).fun for r in (game.rewards.initial, *others))
    return objective, best


def slsqp(arguments):
    """`solve` with `fastest`, against SciPy's SLSQP from as many starts on our exact gradients."""
    for name, kind, game in games(arguments.seed):
        ours, solution = timed(partial(qrgame.solve, game, kind, sampler="fastest"), 0.5)
        starts = solution.starts or 1
        theirs, (objective, best) = timed(partial(by_slsqp, game, kind, starts), 0.5)
        start, end = (objective(r)[0] for r in (game.rewards.initial, solution.rewards))
        report(
            name, ours, theirs, f"{solution.sampler}, closed {(start - end) / (start - best):.2%}"
        )


def optima(arguments):
    """1,000 small random payoffs, against 200 starts on a list of every set."""
    losses = []
    for seed in range(arguments.seed, arguments.seed + 1000):
        payoff = ListedPayoff(game := random_payoff(seed))
        earned = payoff(qrgame.solve(game, "payoff", sampler="fastest").rewards.ravel())[0]
        best = payoff.best()
        losses.append(
            (best - earned) / (max(best, earned) - payoff(game.rewards.initial)[0] + 1e-4)
        )
        if losses[-1] > 0.01:
            print(f"seed {seed} loses {losses[-1]:.1%}", flush=True)
    print(f"{np.sum(np.array(losses) > 0.01)} of 1,000 lose over 1% of the gain")


def reachable(arguments):
    """Rates that some rewards give, wanted of 200 crowds whose weights are out of proportion."""
    met = 0
    for seed in range(arguments.seed, arguments.seed + 200):
        solution = qrgame.solve(game := mixed_crowd(seed), sampler="fastest")
        met += np.abs(qrgame.evaluate(game, solution).visit_rates - game.target).max() < 0.005
    print(f"{met} of 200 are met to within 0.005")


def bounds(arguments):
    """gap_bound against the true loss on 200 dense games of 40 to 80 sites, past `exact`."""
    runs, covered, shares = Counter(), Counter(), []
    for seed in range(arguments.seed, arguments.seed + 200):
        blocks = Blocks(seed, strong=seed % 5 == 0)
        try:
            solution = qrgame.solve(blocks.game, blocks.kind, sampler="fastest", seed=seed)
        except qrgame.OutOfReach:
            runs["none", f"refused seed {seed}"] += 1
            continue
        loss, key = blocks.loss(solution.rewards), (solution.gap_sampler, solution.status)
        runs[key] += 1
        if (
            solution.gap_bound is None
            or loss > solution.gap_bound
            or solution.trace[-1].seconds > 20
        ):
            print(seed, key, loss, solution.gap_bound, solution.trace[-1].seconds, flush=True)
        covered[key] += solution.gap_bound is not None and loss <= solution.gap_bound
        gap = blocks.loss(blocks.game.rewards.initial)
        shares.append(np.array([loss, solution.gap_bound or np.nan]) / max(gap, 1e-12))
    for key, count in runs.items():
        print(f"{key[0]}, {key[1]}: covered {covered[key]} of {count}")
    print("loss and bound over the starting gap, median:", np.nanmedian(shares, axis=0))
