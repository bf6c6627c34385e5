"""Payoffs, payout caps, rows on the rewards and mixed crowds, against brute force under SLSQP."""

import json
import pickle
from functools import cache

import numpy as np
import pytest
from scipy.optimize import approx_fprime

import qrgame
from qrgame import Game, InputError, Objective, OwnObjective, PaperSgd
from tests.support.truth import Truth, reference

SIZE = 6


def county(seed=3, **changes):
    """Its target is far above its rates, so that there is much to gain and a cap binds."""
    game = qrgame.generate("county", SIZE, seed)
    target = {"utility": game.types[0].model.linear + np.linspace(1, 2, SIZE)}
    return game.replace(**{"target": target} | changes)


def shop(**changes):
    game, rng = county(), np.random.default_rng(1)
    leader = {"values": rng.uniform(5, 15, SIZE), "pairs": [[*game.sites[:2], 9]], "cost": 0.01}
    return game.replace(**{"leader": leader, "rewards": {"upper": 15}} | changes)


def regions():
    west = np.arange(SIZE) < 3
    rows = [
        {"weights": west, "upper": 4},
        {"weights": ~west * np.linspace(1, 2, SIZE), "lower": 3, "upper": 14},
        {"weights": np.eye(SIZE)[4] - np.eye(SIZE)[5], "lower": 0, "upper": 0},
    ]
    return county(rewards={"constraints": rows})


def two_types(weights=(0.5, 0.05), **changes):
    follower = county().to_dict()["follower"]
    types = [follower | {"share": k + 1, "reward_weight": w} for k, w in enumerate(weights)]
    return county(follower=None, followers=types, **changes)


def given_sizes():
    types = [{"share": 1, "utility": np.linspace(-2, 1, SIZE), "sizes": [1, 0, 2, 1]}] * 2
    types = [each | {"reward_weight": w} for each, w in zip(types, (0.1, 0.4), strict=True)]
    target = {"visit_rates": np.full(SIZE, 1.75 / SIZE)}
    return county(follower=None, followers=types, target=target)


def security():
    rng = np.random.default_rng(4)
    return county(
        follower={"utility": rng.uniform(1, 6, SIZE), "reward_weight": -rng.uniform(3, 10, SIZE)},
        constraints=[{"weights": np.ones(SIZE), "lower": 1, "upper": 1}],
        leader={"values": -rng.uniform(1, 9, SIZE), "pays": -rng.uniform(9, 15, SIZE)},
        rewards={"upper": 1, "total": {"upper": 2}},
    )


CAPPED = {"crowd": 50, "rewards": {"upper": 15, "payout": {"upper": 120}}}
GAMES = {
    "shop": (shop, "payoff"),
    "shop, capped": (lambda: shop(**CAPPED), "payoff"),
    "shop, on pairs": (lambda: shop(rewards={"on": "pairs", "upper": 3}), "payoff"),
    "security": (security, "payoff"),
    "prizes": (lambda: county(**CAPPED), "dm"),
    "regions": (regions, "dm"),
    "types, capped": (lambda: two_types(**CAPPED), "dm"),
    "sizes": (given_sizes, "dm"),
}


@cache
def truth_of(name):
    make, kind = GAMES[name]
    return Truth(make(), kind)


@pytest.mark.parametrize("name", GAMES)
def test_each_sampler_alone_reaches_the_optimum(name):
    truth = truth_of(name)
    # Too few unconstrained draws meet the security game's constraint.
    for sampler in ("exact", "xor") if name == "security" else ("exact", "xor", "perfect"):
        solution = qrgame.solve(truth.game, truth.kind, sampler=sampler, starts=2, polish=False)
        truth.check(solution)
        assert solution.sampler == sampler


@pytest.mark.parametrize("name", GAMES)
def test_by_default_the_run_converges_and_keeps_under_the_cap(name):
    truth = truth_of(name)
    solution = qrgame.solve(truth.game, truth.kind)
    truth.check(solution, closed=0.999)
    assert solution.status == "converged"
    assert truth.payout(solution.rewards) <= truth.game.rewards.payout


@pytest.mark.parametrize("sampler", ["exact", "xor", "perfect"])
@pytest.mark.parametrize("name", ["shop", "shop, on pairs"])
def test_gradients_are_finite_differences(name, sampler):
    truth = truth_of(name)
    game = truth.game
    objective = pickle.loads(pickle.dumps(Objective(game, "payoff", sampler=sampler)))
    point = game.rewards.initial + 0.1
    for function, true in ((objective, truth), (objective.payout, truth.payout)):
        slope = approx_fprime(point, lambda r, f=function: f(r)[0], 1e-6)
        assert function(point)[1] == pytest.approx(slope, abs=1e-5)
        slack = 1e-5 if sampler == "exact" else 0.05
        assert function(point)[1] == pytest.approx(approx_fprime(point, true, 1e-7), abs=slack)


@pytest.mark.parametrize("sampler", ["exact", "xor", "perfect"])
def test_a_callers_own_objective(sampler):
    """Its optimum is known: the rewards that gave the wanted rates."""
    game, best = county(rewards={"upper": 15}), np.linspace(1, 9, SIZE)
    wanted = Truth(game, "dm").mean(best, lambda sets: sets)
    own = OwnObjective(lambda r, rates: (np.sum((rates - wanted) ** 2), 0, 2 * (rates - wanted)))
    solution = qrgame.solve(game, own, sampler=sampler, starts=2)
    assert solution.rewards == pytest.approx(best, abs=0.5) and solution.local
    assert solution.objective < 1e-3 * solution.initial_objective


@pytest.mark.parametrize("answer", [1.0, (np.nan, 0, 0), (0, [1, 2], 0)])
def test_an_own_objective_that_answers_badly_is_named(answer):
    with pytest.raises(InputError, match="objective: the function"):
        qrgame.solve(county(), OwnObjective(lambda rewards, rates: answer))


@pytest.mark.parametrize("weights", [(1, 0.05), (0.3, 0), (0.6, -0.02)])
@pytest.mark.parametrize("sampler", ["exact", "xor", "perfect"])
def test_types_that_differ_meet_the_crowds_wanted_rates(weights, sampler):
    types = [{"share": 1, "utility": -3, "reward_weight": w} for w in weights]
    target = {"visit_rates": [0.3, 0.4]}
    game = Game(sites=["a", "b"], followers=types, target=target, rewards={"upper": 100})
    solution = qrgame.solve(game, sampler=sampler)
    rates = np.mean([1 / (1 + np.exp(3 - w * solution.rewards)) for w in weights], axis=0)
    assert rates == pytest.approx([0.3, 0.4], abs=0.01)
    assert not solution.local


def test_a_cap_needs_no_other_bound():
    game = county(crowd=50, rewards={"payout": {"upper": 120}})
    assert 119 < Truth(county(**CAPPED), "dm").payout(qrgame.solve(game).rewards) <= 120


@pytest.mark.parametrize("sampler", ["auto", "exact"])
def test_a_cap_that_cannot_be_met_is_refused(sampler):
    game = county(crowd=100, rewards={"lower": 5, "upper": 15, "payout": {"upper": 1}})
    with pytest.raises(InputError, match="the cap of 1 cannot be met"):
        qrgame.solve(game, sampler=sampler)


def test_a_cap_of_nothing_posts_nothing():
    game = county(rewards={"upper": 15, "initial": 2, "payout": {"upper": 0}})
    assert qrgame.solve(game).rewards == pytest.approx(0, abs=1e-3)


def test_the_papers_algorithms_take_only_its_games():
    with pytest.raises(InputError, match="for dm and zero-sum"):
        qrgame.solve(shop(), "payoff", optimiser=PaperSgd())


@pytest.mark.parametrize(
    ("weights", "bounds", "rates"),
    [
        ([1, 1, 1], {"lower": 2, "upper": 2}, [0.5, 0.5, 0.5]),
        ([1, 1, 0], {"upper": 1}, [0.7, 0.7, 0.5]),
        ([2, 2, 2], {"upper": 3}, [0.5, 0.5, 0.45]),  # the row holds on average, but of no mix
    ],
)
def test_rates_that_the_constraints_rule_out_are_refused(weights, bounds, rates):
    game = Game(
        sites=list("abc"),
        follower={"reward_weight": 1},
        constraints=[{"weights": weights} | bounds],
        target={"visit_rates": rates},
        rewards={"upper": 5},
    )
    with pytest.raises(InputError, match=r"target\.visit_rates: no "):
        qrgame.solve(game)


def test_rounded_rates_do_not_pay_for_nothing():
    game = Game(
        sites=list("abc"),
        follower={"reward_weight": 1},
        constraints=[{"weights": [1, 1, 1], "lower": 2, "upper": 2}],
        target={"visit_rates": [0.67] * 3},
        rewards={"upper": 5},
    )
    assert qrgame.solve(game).rewards == pytest.approx(0, abs=0.02)


def test_before_is_at_no_reward_whatever_the_bounds():
    for lower in (-15, 2):
        solution = qrgame.solve(game := county(rewards={"lower": lower, "upper": 15}))
        assert solution.rates_before == pytest.approx(Truth(game, "dm").followers[0].visit_rates)


@pytest.mark.parametrize("name", ["security-50", "shop-24", "regions-24", "tolls-180", "roads-80"])
def test_reference_games(name):
    expected = json.loads(reference("applied/expected.json").read_text())[f"{name}.json"]
    kind = next(kind for kind in ("dm", "zero-sum", "payoff") if kind in expected)
    game = qrgame.load_game(reference(f"applied/{name}.json"))
    value = qrgame.solve(game, kind, sampler="fastest").objective * (-1 if kind == "payoff" else 1)
    initial, optimum = expected[kind]["initial"], expected[kind]["optimum"]
    assert -1e-5 < value - optimum < 0.001 * (initial - optimum)
