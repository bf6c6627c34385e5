"""Crowd models and forecasts, on walkers who follow none of the models."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qrgame import Game, Records, forecast, learn, read_records, sample
from qrgame.formats.game_file import game_text
from qrgame.learning import fitter
from qrgame.runtime.errors import InputError, OutOfReach, OutOfTime
from qrgame.samplers.exact import ExactSampler
from tests.support.simulated_records import Walkers, piloted, records_of, season
from tests.support.truth import BruteForce, reference

MODELS = ("independent", "types", "given-size", "coupled")


def walkers(seed, sites=8, people=150, **habits):
    return Walkers(seed, np.linspace(1, -1.5, sites), people, **habits)


def test_seasons_keep_to_their_cap_and_their_ranges():
    seasons = 8
    rows = [row for seed in range(seasons) for row in season(walkers(seed, 12), 500, weeks=2)]
    paid, expected, low, high = np.array([row[:4] for row in rows]).T
    assert expected == pytest.approx(500, rel=0.01)
    # Three standard errors by the forecasts' own 90% ranges. A season's weeks share their errors.
    deviation = np.mean(high - low) / (2 * 1.645)
    assert paid.mean() == pytest.approx(500, abs=3 * deviation / np.sqrt(seasons))
    assert np.mean((low <= paid) & (paid <= high)) >= 0.75
    assert np.mean((high - low) / expected) < 0.75
    assert all(row[4].check.passed for row in rows)


def keen_crowd(towns):
    """15% chase points. Each walker lives in one of three towns, and likes its sites this much."""
    crowd = walkers(0, people=300, weather=0.02)
    crowd.tastes += towns * (np.arange(300)[:, None] % 3 == np.arange(8) % 3)
    crowd.weights = np.where(np.arange(300) < 45, 0.35, 0.02)
    crowd.news[10] = 0
    return crowd


def test_keen_visitors_become_a_type():
    fit = learn(records_of(*piloted(keen_crowd(towns=0))))
    keen = sum(each.share for each in fit.game.types if each.reward_weight.mean() > 0.2)
    assert keen == pytest.approx(0.15, abs=0.06)


@pytest.mark.parametrize("towns", [0, 2.5])
def test_the_payout_to_keen_visitors_is_forecast(towns):
    crowd = keen_crowd(towns)
    game = learn(records_of(*piloted(crowd)), model="given-size").game
    points = np.r_[np.zeros(6), 15, 15]
    told = forecast(game, points)
    assert told.payout.expected == pytest.approx(
        crowd.chances(10, points).sum(axis=0) @ points, rel=0.25
    )
    assert told.change().expected == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("adds", [False, True])
def test_periods_tell_whether_points_add_visits(adds):
    crowd = walkers(1, people=400, adds=adds, weather=0.01)
    posted = [8 * (crowd.rng.random(8) < 0.6) * (week % 2) for week in range(12)]
    fit = learn(records_of([crowd.week(*each) for each in enumerate(posted)], posted))
    only_moves = fit.report["model"] == "given-size"
    in_doubt = any("barely tell" in note for note in fit.notes)
    # These walkers add half the visits that independent sites would, which may leave a doubt.
    assert (in_doubt or not only_moves) if adds else (only_moves and not in_doubt)


@pytest.mark.parametrize("model", MODELS)
def test_a_busy_spring_is_no_effect_of_points(model):
    inside, posted = 0, np.outer(np.arange(8) >= 4, 10.0 * (np.arange(6) >= 3))
    for seed in range(8):
        crowd = walkers(seed, 6, 80, weight=0)
        crowd.weather[4:] *= 1.6
        weeks = [crowd.week(*each) for each in enumerate(posted)]
        low, high = learn(records_of(weeks, posted), model=model, effort=2000).interval
        inside += low <= 0 <= high
    assert inside >= 6


def test_points_everywhere_at_once_cannot_be_told_from_a_busy_week():
    crowd, posted = walkers(0), np.outer([0, 0, 5, 9], np.ones(8))
    fit = learn(records_of([crowd.week(*each) for each in enumerate(posted)], posted))
    assert fit.reward_weight is None


@pytest.mark.parametrize("model", MODELS)
def test_a_site_that_reopens_with_points_is_no_effect_of_them(model):
    rng, closed = np.random.default_rng(0), np.outer(np.arange(8) < 4, np.arange(5) == 0)
    posted = 10.0 * (rng.random((8, 5)) < 0.3)
    posted[:, 0] = 10 * ~closed[:, 0]
    chances = ~closed / (1 + np.exp(1 - 0.05 * posted))
    weeks = rng.random((8, 200, 5)) < chances[:, None]
    fit = learn(records_of(weeks, posted, closed), model=model)
    # Twice the 95% margin. Taking the closure for a lack of interest would give about 0.1.
    assert abs(fit.reward_weight - 0.05) < np.ptp(fit.interval) < 0.06
    told = forecast(fit.game, 0)
    assert told.site_visits[0].expected / told.visits.expected == pytest.approx(1 / 5, rel=0.3)


@pytest.mark.parametrize("model", ["types", "given-size"])
def test_the_test_score_is_that_of_the_game_as_written(model):
    crowd = keen_crowd(towns=0)
    weeks, posted = piloted(crowd)
    test = records_of([crowd.week(10, posted[-1])[:60]], posted[-1:])
    fit, chances = learn(records_of(weeks, posted), model=model, test=test), 0
    for follower in fit.game.followers:
        truth = BruteForce(fit.game.response(follower, posted[-1]))
        chances += (
            follower.share * (test.sets[:, None] == truth.sets).all(axis=2) @ truth.probabilities
        )
    assert fit.report["types"] > 1
    assert fit.test.fitted == pytest.approx(np.log(chances).mean(), abs=0.005)


def baskets():
    """A third of the shoppers buy nothing, and the rest keep to one of two aisles."""
    rng = np.random.default_rng(0)
    rates = np.array([np.zeros(12), np.arange(12) < 6, np.arange(12) >= 6]) * 0.5
    return Records(rng.random((1500, 12)) < rates[rng.integers(3, size=1500)])


def test_tastes_become_types_and_the_check_fails_without_them():
    fit = learn(baskets())
    assert fit.check.passed
    assert np.mean(~sample(fit.game, 4000, sampler="exact").sets.any(axis=1)) == pytest.approx(
        1 / 3, abs=0.04
    )
    missed = {
        c.what for c in learn(baskets(), model="independent").check.comparisons if not c.passed
    }
    assert "share who visit no site" in missed


def test_the_check_fails_a_period_whose_points_nobody_saw():
    crowd = walkers(0, people=1500, weather=0)
    crowd.weights[:] = 0.25
    posted = np.outer(np.arange(10) >= 4, 10.0 * (np.arange(8) == 7))
    weeks = [crowd.week(week, sheet * (week != 6)) for week, sheet in enumerate(posted)]
    fit = learn(records_of(weeks, posted), model="given-size")
    assert [c.what for c in fit.check.comparisons if not c.passed] == [
        "payout to a visitor in period-7"
    ]


def test_a_replay_sees_only_the_periods_before_it():
    weeks, posted = piloted(walkers(3))
    replayed = learn(records_of(weeks, posted), model="independent").report["replay"]
    earlier = learn(records_of(weeks[:-1], posted[:-1]), model="independent").game
    assert [row["period"] for row in replayed] == ["period-8", "period-9", "period-10"]
    assert replayed[-1]["paid"] == weeks[-1].sum(axis=0) @ posted[-1]
    told = forecast(earlier, posted[-1]).payout
    # A replay keeps the model that all the periods chose, so the two differ a little.
    margin = (told.high - told.low) / 10
    assert list(replayed[-1]["payout"].values()) == pytest.approx(list(told), abs=margin)


def test_no_type_shows_where_a_few_people_go():
    rng = np.random.default_rng(0)
    rates = np.r_[[np.arange(12) >= 9] * 2, [np.arange(12) < 5] * 20, [np.arange(12) % 2] * 20]
    weeks = rng.random((30, 42, 12)) < 0.02 + 0.8 * rates
    game = learn(records_of(weeks, None), model="types").game
    utilities = np.array([each["utility"] for each in json.loads(game_text(game))["followers"]])
    assert (utilities[:, 9:].min(axis=1) < utilities[:, :9].max(axis=1)).all()


def test_a_solver_that_stops_short_is_reported(monkeypatch):
    records = records_of(*piloted(walkers(0)))
    assert learn(records).report["converged"]
    monkeypatch.setattr(fitter, "_ROUNDS", 1)
    monkeypatch.setattr("scipy.sparse.linalg.cg", lambda _, wanted, **more: (wanted, 1))
    fit = learn(records)
    assert not fit.report["converged"]
    assert any("fit did not converge" in note for note in fit.notes)


@settings(max_examples=25)
@given(st.integers(0, 9999), st.sampled_from(("auto", *MODELS)), st.sampled_from([1, 3, 30, 200]))
@pytest.mark.filterwarnings("error")
def test_any_records_give_a_game_that_saves_and_forecasts(seed, model, count):
    rng = np.random.default_rng(seed)
    size, length = rng.integers(1, 7), rng.integers(1, 9)
    periods, closed = (
        rng.integers(length, size=count),
        rng.random((length, size)) < rng.choice([0, 0.4]),
    )
    closed[periods[0], 0] = False
    sets = (rng.random((count, size)) < rng.choice([0, 0.3, 0.6, 1], size)) & ~closed[periods]
    sets[0, 0] = True
    rewards = rng.integers(3, size=(length, size)) * rng.choice([1, -100])
    visitors = rng.integers(rng.choice([2, 40]), size=count)
    records = Records(sets, visitors=visitors, periods=periods, rewards=rewards, closed=closed)
    fit = learn(records, model=model, effort=2000, test=records)
    game = Game(**json.loads(game_text(fit.game)))
    told = forecast(game, rewards[0] * (fit.reward_weight is not None))
    for each in (told.payout, told.visits, told.change(), *told.site_visits):
        assert each.low - 1e-9 <= each.expected <= each.high + 1e-9
    assert np.isfinite(fit.test.fitted)


def test_refusals_come_at_once():
    records, slow = baskets(), type("Slow", (ExactSampler,), {"cost": lambda *_: 60.0})()
    with pytest.raises(OutOfReach, match=r"4\.2 hours"):
        learn(records, paper=True, sampler=slow)
    with pytest.raises(OutOfTime):
        learn(records, time_limit=1e-9)
    with pytest.raises(InputError, match="given-size"):
        learn(records, model="sized")


def test_a_game_that_was_not_learned_has_counts_but_no_ranges():
    terms = [{"name": "both", "pairs": [("a", "b", 1)]}]
    follower = {"utility": [0, -1], "reward_weight": 0.5}
    game = Game(
        sites=["a", "b"], follower=follower, crowd=40, rewards={"on": "terms", "terms": terms}
    )
    both = 1 / (3 + np.exp(-1))
    told = forecast(game, [2])
    assert told.payout == (pytest.approx(80 * both), None, None)
    assert told.change([0]).expected == pytest.approx(40 * (2 * both - 0.5))


@pytest.mark.parametrize(("name", "weight"), [("spring", 0), ("closure", 0.05), ("daily", 0.15)])
def test_the_recorded_faults_give_their_weights(name, weight):
    folder = reference("faults")
    more = {"closed": folder / "closure-closed.csv"} if name == "closure" else {}
    records = read_records(
        folder / f"{name}-visits.csv", rewards=folder / f"{name}-rewards.csv", **more
    )
    low, high = learn(records).interval
    assert low < weight < high
    assert (low + high) / 2 == pytest.approx(weight, abs=0.04 if name == "spring" else 0.02)


def test_a_fit_and_a_forecast_are_tables():
    pytest.importorskip("pandas")
    fit = learn(records_of(*piloted(walkers(0))))
    assert fit.to_frame().observed.tolist() == [each.observed for each in fit.check.comparisons]
    replayed = fit.report["replay"][-1]
    assert fit.to_frame("replay").payout_high[replayed["period"]] == replayed["payout"]["high"]
    assert fit.report["status"] in fit._repr_html_()
    game = Game(sites=["<b>", "c"], crowd=10, follower={"utility": [0, 0], "reward_weight": 1})
    told = forecast(game, [np.log(3), 0])
    assert dict(told.to_frame().change) == pytest.approx({"<b>": 2.5, "c": 0})
    assert told.to_frame("rewards").earned["<b>"] == pytest.approx(7.5)
    assert told.to_frame().visits_low.isna().all()
    assert "&lt;b&gt;" in told._repr_html_() and "<b>" not in told._repr_html_()
