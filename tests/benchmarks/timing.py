import time

import numpy as np

import qrgame


def timed(work, seconds=0.0):
    """The least wall time and the result, repeating the work for about `seconds`."""
    times = []
    while not times or sum(times) < seconds:
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return min(times), result


def report(label, ours, theirs, remark=""):
    print(
        f"{label:28} ours {ours:9.3g}  peer {theirs:9.3g}  ratio {theirs / ours:9.3g}  {remark}",
        flush=True,
    )


def starting_model(family, sites, seed):
    game = qrgame.generate(family, sites, seed)
    return game.response(game.followers[0], game.rewards.initial)


def dense_model(sites, spread, seed, mean=0.0):
    rng, pairs = np.random.default_rng(seed), np.column_stack(np.triu_indices(sites, 1))
    couplings = rng.normal(0, spread, len(pairs))
    return qrgame.ChoiceModel.from_terms(rng.normal(mean, 1, sites), pairs, couplings)
