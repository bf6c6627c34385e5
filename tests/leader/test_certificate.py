"""Bounds that cover the loss, statuses that are true, and the paper's theorems."""

import math

import numpy as np
import pytest

import qrgame
from qrgame import Descent, Game, Objective, PaperSgd
from qrgame.samplers import selection
from tests.support.blocks import Blocks
from tests.support.truth import BruteForce, Truth


@pytest.fixture
def no_scorer(monkeypatch):
    """As for a game that neither `exact` nor `perfect` reaches."""
    monkeypatch.setattr(selection, "_SUREST", ())


def test_the_truth_of_block_games_is_brute_force():
    blocks = Blocks(1, strong=False)
    blocks.half, fields, groups = 3, blocks.utility[:6] + 3, np.arange(6) // 3
    pairs = np.transpose(np.triu_indices(6, 1))
    couplings = np.where(np.equal(*groups[pairs].T), blocks.within, blocks.across)
    truth = BruteForce(qrgame.ChoiceModel.from_terms(fields, pairs, couplings))
    assert np.hstack(blocks.infer(fields)) == pytest.approx(
        [truth.log_partition, *truth.visit_rates]
    )


def test_bounds_from_perfect_draws_cover_the_loss():
    for seed in range(4):
        blocks = Blocks(seed, strong=False)
        solution = qrgame.solve(blocks.game, blocks.kind, sampler="perfect", seed=seed)
        assert solution.gap_sampler == "perfect" and solution.objective_error > 0
        assert blocks.loss(solution.rewards) <= solution.gap_bound


@pytest.mark.parametrize(("family", "sites"), [("county", 10), ("benchmark", 6)])
def test_bounds_from_pools_alone_cover_the_loss(family, sites, no_scorer):
    truth = Truth(game := qrgame.generate(family, sites, seed=2), "dm")
    runs = [qrgame.solve(game, sampler="xor", seed=seed) for seed in range(4)]
    assert {run.gap_sampler for run in runs} == {"xor"}
    assert all(truth(run.rewards) - truth.optimum <= run.gap_bound <= truth.gap for run in runs)


def rare_mode():
    """Once in 10,000 trips the target takes all ten sites. The follower never does."""
    together = np.triu(np.full((10, 10), 4.0), 1)
    return Game(
        sites=[*map(str, range(10)), "free"],
        follower={"utility": [-23.92] * 10 + [0], "interaction": np.pad(together, (0, 1))}
        | {"reward_weight": 1},
        target={"utility": [-18.92] * 10 + [0], "interaction": np.pad(together, (0, 1))},
        rewards={"upper": 5},
    )


def test_a_rare_mode_of_the_target_is_found():
    solution = qrgame.solve(game := rare_mode())
    truth = Truth(game, "dm")
    assert truth(solution.rewards) <= 0.02 * truth(game.rewards.initial)


@pytest.mark.parametrize("seed", range(2))
def test_the_bound_covers_a_mode_that_no_sample_has_seen(seed, no_scorer):
    solution = qrgame.solve(game := rare_mode(), sampler="xor", seed=seed)
    assert Truth(game, "dm")(solution.rewards) <= solution.gap_bound


def test_a_heuristic_with_no_referee_claims_no_bound(no_scorer):
    game = qrgame.generate("benchmark", 12)
    solution = qrgame.solve(game, "zero-sum", sampler="gibbs", optimiser=Descent(rounds=2))
    assert (solution.guarantee, solution.gap_bound, solution.delta) == ("heuristic", None, None)


@pytest.mark.parametrize("sampler", ["auto", "perfect", "gibbs"])
def test_a_rare_target_is_met_before_the_run_is_called_converged(sampler):
    follower = {"utility": [0, -1, -30], "reward_weight": 1}
    target = {"utility": [0, -1, -9.5]}
    game = Game(sites=list("abc"), follower=follower, target=target, rewards={"upper": 40})
    solution = qrgame.solve(game, sampler=sampler)
    assert solution.rewards == pytest.approx([0, 0, 20.5], abs=0.15)
    assert ("exact" in solution.sampler) == (sampler == "gibbs" and "exact took" in solution.reason)
    assert solution.status == "converged" and solution.gap_bound < 1e-3 * solution.initial_objective


def test_the_bound_stays_sharp_when_the_box_dwarfs_the_gap():
    game = qrgame.generate("county", 10, seed=2)
    follower = game.to_dict()["follower"]
    target = {"utility": np.add(follower["utility"], 0.1), "pairs": follower["pairs"]}
    game = game.replace(target=target, rewards={"lower": -500, "upper": 500})
    Truth(game, "dm").check(qrgame.solve(game))


def test_a_sample_too_small_for_the_tolerance_ends_at_the_noise_limit(no_scorer):
    game, descent = qrgame.generate("patrol", 10), Descent(first_effort=32, most_effort=64)
    solution = qrgame.solve(game, "zero-sum", sampler="perfect", optimiser=descent)
    assert solution.status == "noise limit" and solution.trace[-1].effort == 64
    truth = Truth(game, "zero-sum")
    assert truth(solution.rewards) - truth.optimum <= solution.gap_bound


def test_too_few_rounds_end_out_of_rounds_with_a_true_bound():
    game, descent = qrgame.generate("patrol", 10), Descent(rounds=2, exact_steps=1)
    solution = qrgame.solve(game, "zero-sum", sampler="exact", optimiser=descent)
    assert (solution.status, len(solution.trace)) == ("out of rounds", 2)
    truth = Truth(game, "zero-sum")
    assert 1e-3 < truth(solution.rewards) - truth.optimum <= solution.gap_bound


@pytest.mark.parametrize("sampler", ["xor", "perfect"])
def test_the_objective_samples_again_past_its_radius(sampler):
    game = qrgame.generate("county", 10, seed=2).replace(
        follower={"utility": -9, "reward_weight": 1}
    )
    objective, far = Objective(game, "zero-sum", sampler=sampler), np.full(10, 11.0)
    value, gradient = objective(far)
    assert gradient == pytest.approx(1 / (1 + math.exp(-2)), abs=0.02)
    assert value == pytest.approx(10 * math.log1p(math.exp(2)) + np.euler_gamma, abs=0.1)


@pytest.mark.parametrize("kind", ["zero-sum", "dm"])
def test_the_theorems_bounds_are_those_worked_by_hand(kind):
    """One site at even odds, and one exact step: sigma^2 = 1/4, G = 1/2, R = 1, delta = 1."""
    game = Game(
        sites=["a"],
        follower={"utility": -1, "reward_weight": 1},
        target={"utility": -30},
        rewards={"upper": 1, "initial": 1},
    )
    sgd = PaperSgd(T=1, K=10, S=5, eta=0.5)
    theorem = qrgame.solve(game, kind, sampler="exact", optimiser=sgd).theorem
    assert (theorem.sigma_squared, theorem.G, theorem.R) == pytest.approx((0.25, 0.5, 1))
    assert theorem.largest_step == pytest.approx(4)
    # 3.1: 1 / (2 eta T) + (eta / K) (sigma^2 + 2 G^2). 3.3: the first + 4 eta (sigma^2 + G^2) / S.
    assert theorem.bound == pytest.approx(1.0375 if kind == "zero-sum" else 1.2)
    assert theorem.measured_loss == pytest.approx(
        math.log1p(math.exp(-0.25)) - math.log1p(1 / math.e)
    )
