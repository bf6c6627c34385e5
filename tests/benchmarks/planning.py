"""What an organiser's weekly solve spends outside the optimiser, and how good two tolls are."""

import time

import numpy as np

import qrgame
from qrgame.planning import wishes
from qrgame.planning.forecast import visit_rates
from tests.support.tolls import best_revenue, random_network, revenues

RULES = {
    "whole points": {"whole": True},
    "1, 2, 5 or 10 at 12 sites": {"points": [1, 2, 5, 10], "max_sites": 12},
}


def crowd_game(sites, seed):
    """Three simulated types of visitor, whose sets hold up to ten sites."""
    rng = np.random.default_rng(seed)
    appeal = rng.normal(0, 1.1, sites)
    types = [
        {
            "share": share,
            "reward_weight": weight,
            "utility": appeal + rng.normal(0, 0.4, sites),
            "sizes": np.r_[0, fall ** np.arange(10)],
        }
        for share, weight, fall in ((0.55, 0.02, 0.4), (0.38, 0.14, 0.4), (0.07, 0.39, 0.8))
    ]
    return qrgame.Game(sites=[f"s{k}" for k in range(sites)], followers=types, crowd=8 * sites)


def _stages(game, rules, seed):
    marks = [time.perf_counter()]
    game = wishes.with_limits(wishes.with_closed(game, ["s0"]), upper=15, payout=2.5 * game.crowd)
    game = wishes.with_wanted_rates(game, wishes.spread_evenly(visit_rates(game), game))
    marks.append(time.perf_counter())
    solution = qrgame.solve(game, seed=seed)
    marks.append(time.perf_counter())
    plan = qrgame.make_plan(game, solution, **rules)
    paid = plan.to_dict()["payout"]["expected"] / game.rewards.payout
    lost = plan.rounding_cost / (solution.initial_objective - solution.objective)
    return *np.diff([*marks, time.perf_counter()]), paid, lost


def week(arguments):
    """Seconds for the wishes, the solve, and the rules with the forecast."""
    _stages(crowd_game(12, 0), {"whole": True}, 0)
    for sites in (30, 116, 514):
        for name, rules in RULES.items():
            wish, solve, plan, paid, lost = _stages(
                crowd_game(sites, arguments.seed), rules, arguments.seed
            )
            print(
                f"{sites} sites, {name}: wishes {wish:.2f}, solve {solve:.2f}, plan {plan:.2f};",
                f"outside over inside {(wish + plan) / solve:.2f}; pays {paid:.1%} of the cap,",
                f"and the rules lose {lost:.1%} of the gain",
                flush=True,
            )


def tolls(arguments):
    """Two tolls at set levels on 50 random networks, against every such plan."""
    levels = [1, 2, 3, 5, 8, 12, 20]
    shares = []
    started = time.perf_counter()
    for number in range(50):
        game = random_network(np.random.default_rng([arguments.seed, number]), top=levels[-1])
        solution = qrgame.solve(game, "payoff", sampler="fastest")
        plan = qrgame.make_plan(game, solution, points=levels, max_sites=2)
        shares.append(revenues(game, plan.solution.rewards)[0] / best_revenue(game, levels))
    seconds = (time.perf_counter() - started) / len(shares)
    within = sum(share >= 0.99 for share in shares)
    print(f"{within} of 50 within 1%; the worst earns {min(shares):.1%}; {seconds:.2f} s each")
