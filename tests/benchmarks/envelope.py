"""The envelope on large, dense, strongly coupled models, all simulated."""

import time
from dataclasses import replace

import numpy as np

import qrgame
from tests.benchmarks.timing import dense_model, starting_model

EFFORT = 1600
"""It puts log Z within 0.05, 95 times in 100."""


def from_spins(fields, couplings):
    """The model with these fields at the point where every site is visited half the time."""
    couplings = np.triu(couplings, 1)
    linear = fields - (couplings + couplings.T).sum(axis=1) / 2
    pairs = np.argwhere(couplings)
    return qrgame.ChoiceModel.from_terms(linear, pairs, couplings[tuple(pairs.T)])


def exactly(visits, model):
    rows = qrgame.Constraints(np.ones((1, model.size)), np.array([visits]), np.array([visits]))
    return replace(model, constraints=rows)


def glass(sites, seed):
    return from_spins(0, np.random.default_rng(seed).normal(0, 0.5, (sites, sites)))


def clusters(sites, seed):
    """Tens of sites that go together, and weak couplings between all."""
    rng = np.random.default_rng(seed)
    together = np.kron(np.eye(sites // 10), np.ones((10, 10)))
    couplings = rng.normal(0.9 * together, 0.5 * together + 3.5 / sites)
    return from_spins(rng.normal(-0.1, 0.3, sites), couplings)


def _time_each(models, seed):
    qrgame.evaluate(dense_model(20, 0.5, seed), sampler="envelope")  # it compiles
    for label, model in models.items():
        started = time.perf_counter()
        found = qrgame.evaluate(model, sampler="envelope", effort=EFFORT, seed=seed)
        print(
            f"{label:24} {time.perf_counter() - started:7.3f} s  "
            f"log Z {found.log_partition:.3f} +- {2 * found.log_partition_error:.3f}",
            flush=True,
        )


def dense_games(arguments):
    """log Z and all the rates, on one core."""
    seed = arguments.seed
    models = {
        "benchmark 120": starting_model("benchmark", 120, seed),
        "clusters 300": clusters(300, seed),
        "dense 150": dense_model(150, 0.5, seed),
        "glass 120": glass(120, seed),
        "rival-tours 150": starting_model("rival-tours", 150, seed),
        "dense 150, exactly 20": exactly(20, dense_model(150, 0.5, seed)),
        "dense 200": dense_model(200, 0.5, seed),
        "glass 150": glass(150, seed),
    }
    _time_each(models, seed)


def dense_coverage(arguments):
    """How often the errors and gap_bound hold, over 60 games of each kind that exact can check."""
    families = {
        "dense 22": lambda seed: dense_model(22, 0.7, seed),
        "glass 22": lambda seed: glass(22, seed),
        "dense 18, exactly 5": lambda seed: exactly(5, dense_model(18, 1, seed)),
        "patrol 70": lambda seed: starting_model("patrol", 70, seed),
        "benchmark 20": lambda seed: starting_model("benchmark", 20, seed),
    }
    for label, make in families.items():
        held = [_holds(make(seed), seed) for seed in range(arguments.seed, arguments.seed + 60)]
        log_z, rates, bound = np.mean(held, axis=0)
        print(f"{label:24} log Z {log_z:.1%}, rates {rates:.1%}, gap_bound {bound:.1%}", flush=True)


def _holds(model, seed):
    truth = qrgame.evaluate(model, sampler="exact")
    found = qrgame.evaluate(model, sampler="envelope", effort=EFFORT, seed=seed)
    log_z = abs(found.log_partition - truth.log_partition) <= 2 * found.log_partition_error
    rates = np.mean(abs(found.visit_rates - truth.visit_rates) <= 2 * found.visit_rate_errors)

    rows = model.constraints
    interaction = np.triu(model.coupling_matrix())
    game = qrgame.Game(
        sites=range(model.size),
        follower={"utility": model.linear, "interaction": interaction, "reward_weight": -1},
        rewards={"upper": 2, "total": {"upper": model.size / 4}},
        constraints=[
            {"weights": weights, "lower": lower, "upper": upper}
            for weights, lower, upper in zip(rows.weights, rows.lower, rows.upper, strict=True)
        ],
    )
    # Left to itself, a solve would have exact inference check these answers.
    selector = qrgame.resolve("envelope")
    alone = replace(selector, samplers=dict.fromkeys(selector.samplers, selector.named))
    answer = qrgame.solve(game, "zero-sum", sampler=alone, seed=seed)
    assert answer.gap_sampler == "envelope"
    best = qrgame.solve(game, "zero-sum", sampler="exact")
    reached = qrgame.evaluate(game, answer.rewards, "zero-sum", sampler="exact").objective
    return log_z, rates, reached - (best.objective - best.gap_bound) <= answer.gap_bound
