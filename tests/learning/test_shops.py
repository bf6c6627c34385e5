"""Site weights, recent levels and the leader's payoff, on shops whose true profit is known."""

import numpy as np
import pytest
from scipy.special import expit

from qrgame import Game, forecast, learn, solve
from qrgame.game.fit_report import fit_report
from qrgame.learning import fitter, selection
from qrgame.learning.site_effects import SiteEffects
from qrgame.runtime.errors import InputError, OutOfTime
from tests.support.simulated_records import Shop, records_of
from tests.support.truth import BruteForce


def planned(shop, records, unit=1):
    """The best discounts in money, and the gain that is claimed. A point is `unit` in money."""
    leader = {"values": shop.margins, "pays": unit}
    game = learn(records).game.replace(leader=leader, rewards={"upper": shop.deepest / unit})
    plan = solve(game, "payoff", sampler="fastest")
    return plan.rewards * unit, plan.objective - plan.initial_objective


def test_shops_get_most_of_the_best_gain_in_money_or_in_percent():
    best = earned = claimed = 0
    for shop in map(Shop, range(3)):
        weeks, posted = shop.history()
        best += shop.gains(np.linspace(0, 1, 101)[:, None] * shop.deepest).max(axis=0).sum()
        (discounts, claim), (by_percent, _) = (
            planned(shop, records_of(weeks, posted / unit), unit) for unit in (1, shop.prices / 100)
        )
        earned += shop.gains(discounts).sum()
        claimed += claim
        assert np.mean(np.abs(discounts - by_percent) / shop.prices) < 0.03
    assert earned > 0.93 * best
    assert claimed == pytest.approx(earned, rel=0.3)


def test_short_noisy_records_with_one_true_weight_lose_nothing(monkeypatch):
    def miss(seed):
        rng = np.random.default_rng(seed)
        utilities = rng.normal(-2.5, 0.5, 15)
        posted = rng.choice([0, 0, 1, 2], (12, 15))
        chances = expit(utilities + 0.4 * posted + rng.normal(0, 0.4, posted.shape))
        weeks = rng.random((12, 150, 15)) < chances[:, None]
        game = learn(records_of(weeks, posted), model="independent", effort=1).game
        return np.mean((game.types[0].reward_weight - 0.4) ** 2)

    shrunk = np.median([miss(seed) for seed in range(8)])
    monkeypatch.setattr(fitter, "site_effects", lambda fitted, _: SiteEffects.none(fitted.data))
    assert np.sqrt(shrunk) < np.sqrt(np.median([miss(seed) for seed in range(8)])) + 0.03


def test_the_check_fails_one_weight_for_unlike_products(monkeypatch):
    effects = fitter.site_effects

    def one_weight(fitted, features):
        return effects(fitted, features)._replace(multipliers=np.ones(fitted.data.frame.size))

    monkeypatch.setattr(fitter, "site_effects", one_weight)
    fit = learn(records_of(*Shop(0, appeal=-4.5).history(customers=4000)), model="independent")
    assert any(
        each.what.startswith("visit rate") for each in fit.check.comparisons if not each.passed
    )


def test_a_site_is_forecast_at_its_recent_level():
    rng = np.random.default_rng(0)
    posted = rng.choice([0, 0, 1], (24, 8))
    utilities = np.full((24, 8), -2.0)
    utilities[:, 0] = np.linspace(-3, -1, 24)
    weeks = rng.random((24, 1000, 8)) < expit(utilities + 0.5 * posted)[:, None]
    told = forecast(learn(records_of(weeks, posted), model="independent").game, 0).site_visits[0]
    assert told.low < 1000 * expit(-1) < told.high
    assert told.expected > 1000 * expit(-1.4)


def test_the_fit_says_what_the_records_cannot_support():
    rng = np.random.default_rng(0)
    posted = np.outer(np.arange(8) % 2, [2, 0, 0, 5])
    report = fit_report(learn(records_of(rng.random((8, 60, 4)) < 0.3, posted)).game)
    assert report.beyond_records(np.array([2, 1, 0, 5.5])).tolist() == [False, True, False, True]
    for interval, unclear in (((-0.1, 0.2), True), ((0.1, 0.2), False), (None, False)):
        assert (
            report.model_copy(update={"reward_weight_interval": interval}).effect_unclear == unclear
        )
    with pytest.raises(InputError, match=r"fit\.uncertainty: not as"):
        fit_report(Game(sites=["a"], follower={}, fit={"uncertainty": 3}))


def test_a_time_limit_keeps_the_best_model_that_passed_and_otherwise_changes_nothing(monkeypatch):
    records = records_of(*Shop(0).history(weeks=8, customers=100))
    assert learn(records, time_limit=1e6).game.to_dict() == learn(records).game.to_dict()

    def late(*_):
        raise OutOfTime("the time limit has passed")

    monkeypatch.setattr(selection.Search, "_by_taste", late)
    fit = learn(records, time_limit=1e6)
    assert fit.check.passed
    assert "time limit" in fit.notes[-1] == fit.report["notes"][-1]


def test_the_search_ends_when_its_counted_work_is_spent(monkeypatch):
    monkeypatch.setattr(selection, "_WORK", -np.inf)
    fit = learn(records_of(*Shop(0).history(weeks=5, customers=100)))
    assert fit.report["types"] == 1
    assert any("were not tried" in note for note in fit.notes)


def test_the_payoff_of_the_crowd_matches_brute_force():
    leader = {"values": [3, 1, 2], "pairs": [("a", "c", 4)], "pays": [1, 0.5, 1], "cost": 0.1}
    game = Game(
        sites=list("abc"),
        follower={"utility": [-1, 0, -2], "pairs": [("a", "b", 1)], "reward_weight": 0.7},
        leader=leader,
        rewards={"initial": [0, 0, 1], "upper": 3},
        crowd=200,
        fit={"uncertainty": {"crowd": 0.1, "sites": 0.1, "response": 0.2}},
    )

    def payoff(rewards):
        truth = BruteForce(game.response(game.followers[0], rewards))
        sets = truth.sets.astype(float)
        each = sets @ (leader["values"] - leader["pays"] * rewards) + 4 * sets[:, 0] * sets[:, 2]
        return 200 * (truth.probabilities @ each - 0.1 * rewards.sum())

    rewards = np.array([1.0, 2, 0])
    told = forecast(game, rewards)
    assert told.payoff.expected == pytest.approx(payoff(rewards))
    assert told.payoff_change.expected == pytest.approx(payoff(rewards) - payoff(np.eye(3)[2]))
    for count in (told.payoff, told.payoff_change):
        assert count.low < count.expected < count.high
