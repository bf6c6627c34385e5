"""Whole points, short lists, few sites and little change, against brute force."""

import itertools

import numpy as np
import pytest
from scipy.special import expit, logsumexp, softmax

import qrgame
from qrgame.oracle.queries import installed_solvers
from qrgame.planning.rules import Rules
from tests.support.tolls import best_revenue, random_network, revenues
from tests.support.truth import BruteForce

SITES = list("abcde")


def random_game(rng, kind, top):
    sizes = {"sizes": [1, 3, 1]} if rng.random() < 0.4 else {}
    pairs = [pair for pair in itertools.combinations(SITES, 2) if rng.random() < 0.4]
    types = [
        {
            "share": 1,
            "utility": rng.normal(-1.7, 1, 5),
            "reward_weight": rng.uniform(0.05, 0.5),
            "pairs": [[*pair, rng.normal(0, 0.8)] for pair in pairs],
            **sizes,
        }
        for _ in range(rng.integers(1, 3))
    ]
    limits = {
        "total": {"upper": rng.uniform(6, 18)},
        "payout": {"upper": rng.uniform(150, 400)},
        "constraints": [{"weights": [1, 2, 1.5, 0, 0], "upper": rng.uniform(5, 12)}],
    }
    rewards = {"upper": top} | {key: value for key, value in limits.items() if rng.random() < 0.6}
    aim = {"target": {"visit_rates": np.full(5, 0.2) if sizes else rng.uniform(0.2, 0.5, 5)}}
    aim = aim if kind == "dm" else {"leader": {"values": rng.uniform(2, 25, 5)}}
    return qrgame.Game(sites=SITES, followers=types, rewards=rewards, crowd=100, **aim)


def scores(game, kind, sheets):
    """What is minimised, up to a factor and a constant, and the crowd's payout, for each row."""
    loss, payout = 0, 0
    for follower in game.followers:
        truth, weight = BruteForce(follower.model), game.reward_weight(follower)[0]
        earned = sheets @ truth.sets.T
        utilities = truth.utilities + weight * earned
        chances = softmax(utilities, axis=1)
        paid = (chances * earned).sum(axis=1)
        if kind == "dm":
            own = logsumexp(utilities, axis=1) / weight - sheets @ game.target
        else:
            own = paid - chances @ truth.sets @ game.leader.values[:5]
        loss, payout = loss + follower.share * own, payout + follower.share * paid
    return loss, game.crowd * payout


def keeps(game, rules, sheets, payouts):
    rows, _, most = game.rewards.limits.all_rows
    change = np.abs(sheets - rules.get("last", 0))
    return (
        (sheets @ rows.T <= most + 1e-7).all(axis=1)
        & (payouts <= game.rewards.payout)
        & ((sheets != 0).sum(axis=1) <= rules.get("max_sites", 5))
        & (change.max(axis=1) <= rules.get("max_change", np.inf) + 1e-7)
        & (change.sum(axis=1) <= rules.get("max_total_change", np.inf) + 1e-7)
    )


RULES = {
    "whole": {"whole": True},
    "list": {"points": [1, 2, 5]},
    "few": {"whole": True, "max_sites": 2},
    "steady": {"whole": True, "last": np.array([1, 0, 1, 0, 2]), "max_change": 1},
    "all": {"points": [1, 2, 5], "max_sites": 3, "last": np.eye(5)[0], "max_total_change": 7},
    "few fractions": {"max_sites": 2},
    "steady fractions": {"last": np.array([1, 0, 1, 0, 2]), "max_total_change": 4},
}


@pytest.mark.parametrize("kind", ["dm", "payoff"])
@pytest.mark.parametrize("name", RULES)
def test_plans_keep_every_limit_and_come_close_to_the_best(name, kind):
    rules, losses = RULES[name], []
    levels = [0, *rules.get("points", range(1, 6))]
    sheets = np.array(list(itertools.product(levels, repeat=5)), dtype=float)
    for seed in range(2):
        game = random_game(np.random.default_rng([seed, len(name)]), kind, 5)
        free = qrgame.solve(game, kind, sampler="exact")
        plan = qrgame.make_plan(game, free, kind, **rules)
        posted = plan.solution.rewards[None]
        [loss], [payout] = scores(game, kind, posted)
        assert keeps(game, rules, posted, payout).all()
        assert "fractions" in name or set(posted[0]) <= set(levels)
        assert plan.forecast.payout.expected == pytest.approx(payout)
        every, payouts = scores(game, kind, sheets)
        gain = every[0] - scores(game, kind, free.rewards[None])[0][0]
        losses.append((loss - every[keeps(game, rules, sheets, payouts)].min()) / max(gain, 1e-3))
    assert max(losses) < 0.02


@pytest.mark.parametrize(
    ("rules", "levels"),
    [
        ({"points": [2, 5, 10, 20]}, [2, 5, 10, 20]),
        ({"whole": True}, range(1, 31)),
        ({}, np.linspace(1, 30, 40)),
    ],
)
def test_two_tolls_earn_what_the_best_two_do(rules, levels):
    game = Rules(**rules).narrow(random_network(np.random.default_rng(len(levels))))
    free = qrgame.solve(game, "payoff", sampler="exact", starts=1)
    tolls = qrgame.make_plan(game, free, max_sites=2, **rules).solution.rewards
    assert np.count_nonzero(tolls) <= 2
    assert revenues(game, tolls)[0] >= 0.99 * best_revenue(game, levels)


def test_one_toll_is_set_for_itself_and_not_as_if_every_road_had_one():
    game = random_network(np.random.default_rng(0), rows=2, columns=2)
    free = qrgame.solve(game, "payoff", sampler="exact")
    tolls = qrgame.make_plan(game, free, max_sites=1).solution.rewards
    best = best_revenue(game, np.linspace(0, 30, 601), count=1)
    assert revenues(game, tolls)[0] == pytest.approx(best, rel=2e-3)


def test_nothing_is_posted_if_every_listed_level_does_harm():
    follower = {"utility": [-1, -2, -3], "reward_weight": 1}
    game = qrgame.Game(sites=list("abc"), follower=follower, leader={"values": 4})
    game = game.replace(rewards={"upper": 5})
    plan = qrgame.make_plan(game, qrgame.solve(game, "payoff", sampler="exact"), points=[5])
    assert not plan.solution.rewards.any()


@pytest.mark.parametrize("name", ["highs", "gurobi", "cplex", "scip", "cbc", "glpk", "missing"])
def test_the_rules_go_to_the_users_solver(name):
    if not installed_solvers().get(name, True):
        pytest.skip(f"{name} is not installed")
    game = qrgame.Game(
        sites=[f"s{k}" for k in range(30)],
        follower={"utility": np.linspace(-4, -1, 30), "reward_weight": 0.3},
        target={"visit_rates": [0.3] * 30},
        rewards={"upper": 9, "total": {"upper": 70}},
    )
    free = qrgame.solve(game, sampler="exact")
    sampler = qrgame.XorSampler(solver=qrgame.Solver(name))
    if name == "missing":
        with pytest.raises(qrgame.SolverError, match="whole points: solver 'missing'"):
            qrgame.make_plan(game, free, whole=True, sampler=sampler)
        return
    # With independent sites, the best whole points take the 70 steps that gain most.
    odds = np.linspace(-4, -1, 30)[:, None] + 0.3 * np.arange(10)
    steps = np.diff(np.logaddexp(0, odds)) - 0.3 * 0.3
    plan = qrgame.make_plan(game, free, whole=True, sampler=sampler)
    assert plan.solution.objective == pytest.approx(np.sort(steps.ravel())[:70].sum(), rel=1e-3)


def test_a_sampled_plan_keeps_the_true_payout_within_its_cap(monkeypatch):
    game = qrgame.generate("county", 24, 0)
    game = game.replace(crowd=200, rewards={"upper": 15, "payout": {"upper": 150}})
    free = qrgame.solve(game, sampler="exact")
    with monkeypatch.context() as patch:  # as if the game were too wide for exact inference
        patch.setattr(qrgame.ExactSampler, "cost", lambda *_: np.inf)
        plan = qrgame.make_plan(game, free, whole=True, sampler="perfect")
    points = plan.solution.rewards
    true = qrgame.evaluate(game, points, "dm", sampler="exact")
    assert plan.solution.gap_sampler == "perfect" and 200 * points @ true.visit_rates <= 1.01 * 150
    best = qrgame.make_plan(game, free, whole=True, sampler="exact").solution
    assert true.objective - best.objective < 0.2 * (best.initial_objective - best.objective)


def test_equal_rewards_stay_equal():
    game = qrgame.Game(
        sites=SITES,
        follower={"utility": [-3, -1, -2, -2, -1], "reward_weight": 0.3},
        target={"visit_rates": [0.4] * 5},
        rewards={
            "upper": 900,
            "constraints": [{"weights": [1, -1, 0, 0, 0], "lower": 0, "upper": 0}],
        },
    )
    free = qrgame.solve(game, sampler="exact")
    a, b, *_ = qrgame.make_plan(game, free, whole=True).solution.rewards
    assert a == b == round(free.rewards[0]) > 0


def test_a_cap_is_kept_with_no_upper_bound_and_an_objective_of_ones_own():
    game = qrgame.Game(
        sites=["a", "b"],
        follower={"utility": [-3, -2], "reward_weight": 0.01},
        rewards={"payout": {"upper": 100}},
    )
    own = qrgame.OwnObjective(lambda rewards, rates: (-rates.sum(), 0 * rewards, -np.ones(2)))
    plan = qrgame.make_plan(game, qrgame.solve(game, own, sampler="exact"), own, whole=True)
    sheets = np.array(list(itertools.product(range(400), repeat=2)))
    rates = expit(0.01 * sheets + [-3, -2])
    best = rates.sum(axis=1)[(rates * sheets).sum(axis=1) <= 100].max()
    assert plan.payout <= 100 and plan.solution.rates_after.sum() == pytest.approx(best, abs=3e-4)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"points": [7]}, "the listed points: no such number is within the limits for 'a'"),
        ({"max_sites": 0}, "the limit on sites: found no such"),
        ({"max_change": 1}, "go together"),
        ({"whole": True, "points": [1.5]}, "fractions"),
        ({"points": [4]}, "payout is at most 2"),
    ],
)
def test_rules_that_cannot_be_kept_are_refused(rules, cause):
    game = qrgame.Game(
        sites=["a", "b"],
        follower={"reward_weight": 0.3},
        target={"visit_rates": [0.9, 0.9]},
        rewards={"lower": [1, 0], "upper": 5, "payout": {"upper": 2}},
    )
    with pytest.raises(qrgame.InputError, match=cause):
        qrgame.make_plan(game, qrgame.solve(game, sampler="exact"), **rules)


@pytest.mark.parametrize("stop", [qrgame.OutOfTime, KeyboardInterrupt])
def test_a_search_that_is_stopped_gives_its_best_plan_so_far(stop, monkeypatch):
    def stopped(*_):
        raise stop

    game = random_network(np.random.default_rng(0), rows=2, columns=2)
    free = qrgame.solve(game, "payoff", sampler="exact", starts=1)
    monkeypatch.setattr("qrgame.planning.plan.rescore", stopped)
    try:
        found = qrgame.make_plan(game, free, points=[1, 2], max_sites=1).solution
    except qrgame.Interrupted as interruption:
        found = interruption.solution
    assert (found.status, found.objective) == ("unfinished", None)
    assert revenues(game, found.rewards)[0] == pytest.approx(best_revenue(game, [1, 2], count=1))


@pytest.mark.parametrize("seed", range(12))
def test_plans_and_pilots_keep_equations(seed):
    rng = np.random.default_rng(seed)
    points = rng.integers(0, 5, 5)
    weights = rng.integers(-2, 3, 5) * 10 ** rng.integers(0, 4, 5)
    row = {"weights": weights, "lower": weights @ points, "upper": weights @ points}
    limits = {"upper": 6, "total": dict.fromkeys(("lower", "upper"), points.sum())}
    game = random_game(rng, "dm", 6).replace(rewards=limits | {"constraints": [row]})
    rules = {"whole": True, "max_sites": np.count_nonzero(points)}
    stopped = qrgame.solve(game, sampler="exact", callback=lambda step: True)
    sheets = [
        qrgame.make_plan(game, free, **rules).solution.rewards
        for free in (stopped, qrgame.solve(game, sampler="exact"))
    ]
    assert all(np.count_nonzero(sheet) <= rules["max_sites"] for sheet in sheets)
    try:
        sheets.extend(qrgame.pilot(game, whole=True))
    except qrgame.InputError as refusal:  # the equations may leave only one plan
        assert "no room" in str(refusal)
    for sheet in sheets:
        assert (sheet.sum(), weights @ sheet) == (points.sum(), weights @ points)
        assert set(sheet) <= set(range(7))
