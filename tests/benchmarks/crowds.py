"""Forecasts and intervals on simulated walkers, who follow none of qrgame's models."""

import resource
import time
from collections import Counter
from functools import partial
from itertools import product

import numpy as np

from qrgame import evaluate, learn, solve
from qrgame.planning.wishes import spread_evenly
from tests.benchmarks.timing import report, timed
from tests.support.simulated_records import Walkers, piloted, records_of, season


def walkers(seed, sites, people=200, **habits):
    return Walkers(seed, np.random.default_rng([seed, 1]).normal(0, 1, sites), people, **habits)


def seasons(options):
    """Six planned weeks under a cap, for crowds whose visits points move, or add to."""
    for sites, adds in product((20, 80), (False, True)):
        cap, seeds = 600, range(options.seed, options.seed + min(options.seeds, 6))
        runs = [season(walkers(seed, sites, adds=adds), cap) for seed in seeds]
        paid, expected, low, high = np.array([[row[:4] for row in run] for run in runs]).T
        fits = [row[4].report for run in runs for row in run]
        print(
            f"{sites} sites, adds={adds}: paid over forecast {paid.sum() / expected.sum():.2f} "
            f"(worst season {(paid.sum(axis=0) / expected.sum(axis=0)).max():.2f}, "
            f"first week {paid[0].sum() / expected[0].sum():.2f}), "
            f"in range {np.mean((low <= paid) & (paid <= high)):.0%}, "
            f"width {np.mean((high - low) / expected):.2f}, "
            f"{dict(Counter(fit['model'] + ' ' + fit['status'] for fit in fits))}",
            flush=True,
        )


def spring(options):
    """Points do nothing, and go to the quiet sites just as every site gets half as busy again."""
    for model in ("auto", "independent", "types", "given-size", "coupled"):
        inside = 0
        for seed in range(options.seed, options.seed + options.seeds):
            crowd = walkers(seed, 10, 80, weight=0)
            crowd.weather[4:] *= 1.5
            posted = np.zeros((8, 10))
            posted[4:, np.argsort(crowd.tastes.mean(axis=0))[:4]] = 10
            weeks = [crowd.week(week, sheet) for week, sheet in enumerate(posted)]
            low, high = learn(records_of(weeks, posted), model=model).interval
            inside += low <= 0 <= high
        print(f"{model}: the interval holds zero on {inside} of {options.seeds} seeds", flush=True)


def weekly(options):
    """A week's fit at 30 sites, beside fitting the coupled model alone to the same records."""
    for seed in range(options.seed, options.seed + 3):
        records = records_of(*piloted(walkers(seed, 30), 8, 8))
        ours, coupled = (
            timed(partial(learn, records, model=name))[0] for name in ("auto", "coupled")
        )
        report(f"seed {seed}", ours, coupled)


def county(options):
    """Avicaching's largest size: 514 sites, 2,000 visitors and 30 weeks."""
    records = records_of(*piloted(walkers(options.seed, 514, 2000), 15, 15))
    started = time.perf_counter()
    fit = learn(records)
    learned = time.perf_counter()
    even = spread_evenly(evaluate(fit.game, sampler="fastest").visit_rates)
    solve(
        fit.game.replace(
            target={"visit_rates": even}, rewards={"upper": 15, "payout": {"upper": 5000}}
        )
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"learn {learned - started:.1f} s, solve {time.perf_counter() - learned:.1f} s, "
        f"peak {peak:.0f} MB. {fit.report['model_in_words']}"
    )
