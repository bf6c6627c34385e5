"""What a game answers about its crowd, against brute force."""

import json
import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import qrgame
from qrgame import Game, InputError
from tests.support.truth import every_set

SITES = ["a", "<b>", "c", "d", "e", "f"]
SETS = every_set(6)


def crowd(seed, sizes=True, rows=True):
    """A game of two types, some rewards, and each set's probability worked out from the keys."""
    rng = np.random.default_rng(seed)
    rewards, chances, followers = rng.uniform(0, 3, 6), 0, []
    weights = np.array([1, 2, 0, 1, 1, 9 * (seed % 2)]) * rows
    for share in 0.3, 0.7:
        matrix, weight = rng.normal(0, 0.3, (6, 6)), rng.normal(0, 0.5, 6)
        follower = {"share": 10 * share, "interaction": matrix, "reward_weight": weight}
        odds = np.exp(((SETS @ matrix) * SETS).sum(axis=1) + SETS @ (weight * rewards))
        odds *= SETS @ weights <= 4
        if sizes and share < 0.5:
            follower["sizes"] = [1, 0, 2, 1]
            for size, part in enumerate(follower["sizes"]):
                own = odds * (SETS.sum(axis=1) == size)
                chances = chances + share * part / 4 * own / own.sum()
        else:
            chances = chances + share * odds / odds.sum()
        followers.append(follower)
    constraints = [{"weights": weights, "upper": 4}] if rows else None
    return Game(sites=SITES, followers=followers, constraints=constraints), rewards, chances


@pytest.mark.parametrize("seed", range(6))
def test_exact_answers_for_a_mixed_crowd(seed):
    game, rewards, chances = crowd(seed, sizes=seed < 4, rows=seed > 0)
    assert qrgame.evaluate(game, rewards).visit_rates == pytest.approx(chances @ SETS)
    pairs = qrgame.pair_rates(game, rewards)
    assert pairs.guarantee == "exact" and not pairs.pair_rate_errors.any()
    assert pairs.pair_rates == pytest.approx((SETS.T * chances) @ SETS, abs=1e-12)
    assert pairs.covariance == pytest.approx(np.cov(SETS.T, aweights=chances, ddof=0), abs=1e-12)
    found = qrgame.log_probability(game, SETS, rewards)
    assert np.exp(found.log_probability) == pytest.approx(chances)
    assert not found.log_probability_errors.any()


@pytest.mark.parametrize(("seed", "k"), [(0, 1), (1, 5), (2, 100), (4, 1), (5, 7), (6, 3)])
def test_the_likeliest_sets_of_a_mixed_crowd(seed, k):
    game, rewards, chances = crowd(seed, sizes=seed < 4, rows=seed > 0)
    found = qrgame.likeliest(game, k, rewards)
    best = np.argsort(-chances)[: min(k, sum(chances > 0))]
    assert (found.sets == SETS[best]).all()
    assert np.exp(found.log_probability) == pytest.approx(chances[best])


def test_the_solver_ranks_what_the_envelope_cannot():
    """Every set of a flat model ties. A dense model of 64 sites needs no solver."""
    flat = qrgame.likeliest(Game(sites=range(30), follower={}), 3)
    assert flat.milp_solves > 0 and len(set(flat.names)) == 3
    dense = qrgame.likeliest(qrgame.generate("benchmark", 64), 50, effort=1000)
    assert dense.milp_solves == 0 and (np.diff(dense.log_probability) <= 0).all()
    assert 0.5 < np.exp(dense.log_probability).sum() < 1.01


def test_the_crowds_favourite_may_be_no_types():
    followers = [{"share": 1, "utility": u, "sizes": [0, 1]} for u in ([1, 0.9, -9], [-9, 0.9, 1])]
    assert qrgame.likeliest(Game(sites=list("abc"), followers=followers), 1).names == [("b",)]


@pytest.mark.parametrize("sampler", ["perfect", "envelope", "xor"])
def test_sampled_answers_lie_within_their_errors(sampler):
    game, rewards, chances = crowd(2, sizes=False, rows=False)
    how = {"sampler": sampler, "effort": 4096}
    rates = qrgame.evaluate(game, rewards, **how)
    assert (abs(rates.visit_rates - chances @ SETS) < 4 * rates.visit_rate_errors).all()
    pairs = qrgame.pair_rates(game, rewards, **how)
    assert (abs(pairs.pair_rates - (SETS.T * chances) @ SETS) < 4 * pairs.pair_rate_errors).all()
    found = qrgame.log_probability(game, SETS, rewards, **how)
    assert (abs(found.log_probability - np.log(chances)) < 4 * found.log_probability_errors).all()
    assert rates.guarantee == pairs.guarantee == found.guarantee == "bounded"


def test_pair_rates_stay_exact_on_a_long_chain():
    """Independent halves of a chain: no complete graph on 80 sites could be eliminated."""
    pairs = [(k, k + 1, 1.0) for k in range(0, 80, 2)]
    found = qrgame.pair_rates(Game(sites=range(80), follower={"pairs": pairs}))
    both, one = np.e / (3 + np.e), (1 + np.e) / (3 + np.e)
    block = np.array([[one, both], [both, one]]) - one**2
    assert found.guarantee == "exact"
    assert found.covariance == pytest.approx(np.kron(np.eye(40), block), abs=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_exact_pair_rates_at_the_extremes(seed):
    """Among them are ties, a closed site, a coupled pair and utilities far apart."""
    rng = np.random.default_rng(seed)
    utility = rng.normal(0, 2 if seed % 2 else 15, 6).round() + rng.choice([0, 1e-9, 2e-4], 6)
    rows = [{"weights": np.ones(6), "upper": 3}, {"weights": np.eye(6)[5], "upper": 0}][: seed % 3]
    follower = {"utility": utility, "pairs": [["a", "c", seed // 4]]}
    odds = np.exp(SETS @ utility + seed // 4 * SETS[:, 0] * SETS[:, 2])
    for row in rows:
        odds *= SETS @ row["weights"] <= row["upper"]
    found = qrgame.pair_rates(Game(sites=SITES, follower=follower, constraints=rows))
    assert found.pair_rates == pytest.approx((SETS.T * odds) @ SETS / odds.sum(), abs=1e-9)


def test_sets_in_every_form():
    game = crowd(0)[0]
    rows = np.array([[1, 0, 1, 0, 0, 0], [0] * 6])
    frame = pd.DataFrame(rows, columns=SITES).iloc[:, ::-1]
    for sets in (
        rows,
        rows.tolist(),
        frame,
        [["c", "a"], []],
        [{"a", "c"}, ()],
        [{"c": 1, "a": 1}, {}],
    ):
        assert qrgame.log_probability(game, sets).names == [("a", "c"), ()]
    drawn = qrgame.sample(game, 5)
    assert (qrgame.log_probability(game, drawn.to_frame()).sets == drawn.sets).all()
    for sets in ["a", "c"], [["z"]], rows * 2, rows[:, 1:], rows[0], 3, frame.iloc[:, 1:]:
        with pytest.raises(InputError, match="sets: "):
            qrgame.log_probability(game, sets)


def in_twos(block):
    block.couples = pyo.Var(domain=pyo.NonNegativeIntegers, bounds=(0, 1))
    block.rule = pyo.Constraint(expr=sum(block.x.values()) == 2 * block.couples)


def test_a_set_that_custom_constraints_forbid_has_no_chance():
    game = Game(sites=["a", "b", "c"], follower={}, custom_constraints=in_twos)
    found = qrgame.log_probability(game, [["a"], ["a", "c"], ["a"], []])
    assert np.exp(found.log_probability) == pytest.approx([0, 0.25, 0, 0.25], abs=0.01)
    assert len(qrgame.likeliest(game, 9).sets) == 4
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["log_probability"][0] is None


def test_many_rewards_at_once():
    game = qrgame.example_game("county")
    plans = np.random.default_rng(0).uniform(0, 5, (3, len(game.sites)))
    frame = pd.DataFrame(plans, ["x", "y", "z"], game.sites).iloc[:, ::-1]
    many = qrgame.evaluate_many(game, frame, "dm")
    for name, plan in zip("xyz", plans, strict=True):
        one = qrgame.evaluate(game, plan, "dm")
        assert many.to_frame().loc[name].tolist() == pytest.approx(one.visit_rates)
        assert many.to_frame("figures").objective[name] == pytest.approx(one.objective)
    with pytest.raises(InputError, match=r"rewards\[1\]: needs"):
        qrgame.evaluate_many(game, [plans[0], plans[1, 1:]])


def test_results_as_tables():
    game, rewards, _ = crowd(0, sizes=False, rows=False)
    results = [qrgame.evaluate(game), qrgame.sample(game, 100), qrgame.pair_rates(game)]
    results += [qrgame.log_probability(game, SETS), qrgame.evaluate_many(game, [rewards])]
    results += [qrgame.evaluate(game, sampler="bp"), qrgame.evaluate(game, sampler="gibbs")]
    for result in results:
        assert result.sites == tuple(SITES) and len(result.to_frame())
        assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()
        json.dumps(pickle.loads(pickle.dumps(result)).to_dict(), allow_nan=False)
    assert results[0].to_frame().visit_rates["c"] == results[0].visit_rates[2]
    assert results[2].to_frame("covariance").loc["a", "c"] == results[2].covariance[0, 2]


@pytest.mark.parametrize("ask", [qrgame.evaluate, qrgame.pair_rates])
def test_limits_on_a_question(ask):
    game = crowd(0)[0]
    with pytest.raises(qrgame.OutOfTime):
        ask(game, time_limit=1e-9)
    for bad in {"effort": 1}, {"effort": 2.5}, {"time_limit": -1}, {"time_limit": "1"}:
        with pytest.raises(InputError, match=next(iter(bad))):
            ask(game, **bad)
    with pytest.raises(InputError, match="load_game"):
        ask("game.json")
