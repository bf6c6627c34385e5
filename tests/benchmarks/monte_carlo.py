"""The tempered and perfect samplers: their errors against exact truth."""

from functools import partial

import numpy as np

import qrgame
from tests.benchmarks.timing import dense_model, starting_model, timed


def tempered(arguments):
    """log Z against the exact value."""
    for path in sorted(arguments.data.glob("uai/*.uai")):
        model = qrgame.read_uai(path)
        truth = qrgame.evaluate(model, sampler="exact").log_partition
        run = partial(qrgame.evaluate, model, sampler="tempered")
        seeds = range(arguments.seed, arguments.seed + (20 if model.size < 100 else 3))
        seconds, runs = zip(*(timed(partial(run, seed=seed)) for seed in seeds), strict=True)
        held = np.array([abs(e.log_partition - truth) < 2 * e.log_partition_error for e in runs])
        flagged = np.array([bool(each.doubts) for each in runs])
        print(
            f"{path.stem:16} {min(seconds):5.2f} s; of {len(runs)} seeds, {held.sum()} within two "
            f"errors, {flagged.sum()} flagged, {(~held & ~flagged).sum()} neither"
        )


def coverage(arguments):
    """How often the truth lies within two errors, over 100 games of each kind."""
    families = {
        "county 60": partial(starting_model, "county", 60),
        "patrol 40": partial(starting_model, "patrol", 40),
        "dense 16": partial(dense_model, 16, 0.2),
        "dense 12, rare": partial(dense_model, 12, 1, mean=-8),
    }
    for sampler in ("perfect", "tempered"):
        for label, make in families.items():
            rates, logs = [], []
            for seed in range(arguments.seed, arguments.seed + 100):
                truth = qrgame.evaluate(model := make(seed), sampler="exact")
                got = qrgame.evaluate(model, sampler=sampler, seed=seed, effort=4096)
                rates.append(abs(got.visit_rates - truth.visit_rates) < 2 * got.visit_rate_errors)
                logs.append(abs(got.log_partition - truth.log_partition) / got.log_partition_error)
            held = np.mean(rates), np.mean(np.array(logs) < 2)
            print(f"{sampler:9}{label:16} rates {held[0]:.1%}, log Z {held[1]:.0%}", flush=True)
