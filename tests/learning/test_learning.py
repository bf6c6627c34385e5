"""`learn`, on records simulated by brute force from known games."""

import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from qrgame.cli.main import main
from qrgame.formats.game_file import load_game
from qrgame.game.choice import ChoiceModel
from qrgame.game.records import Records
from qrgame.learning.data import MAX_SITES
from qrgame.learning.fit import learn
from qrgame.learning.priors import all_pairs
from qrgame.paper import xor_cd
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.samplers.exact import ExactSampler
from tests.support.truth import BruteForce

WEIGHT = 0.2
TRUTH = ChoiceModel.from_terms([-1, -1.5, -0.5, -2, -2.5], [(0, 1), (2, 3)], [1.5, -1])
SCHEMES = np.array([[0, 0, 0, 5, 9], [0, 0, 0, 9, 1], [0, 4, 0, 1, 5], [0, 0, 0, 3, 3.0]])


def response(rewards):
    return BruteForce(TRUTH.with_parameters(np.r_[TRUTH.linear + WEIGHT * rewards, 1.5, -1]))


def simulate(seed, count, nonempty=False, repeats=1, **keys):
    """Each visitor's set stands `repeats` times, as if they never changed their habits."""
    rng, each = np.random.default_rng(seed), count // len(SCHEMES)
    truths = map(response, SCHEMES)
    sets = np.concatenate([rng.choice(t.sets, each, p=t.probabilities) for t in truths])
    rows = np.flatnonzero(sets.any(axis=1) | (not nonempty)).repeat(repeats)
    return Records(sets[rows], visitors=rows, periods=rows // each, **{"rewards": SCHEMES} | keys)


def fitted(fit, rewards):
    return BruteForce(fit.game.response(fit.game.followers[0], rewards))


def said(fit, words):
    return any(words in note for note in fit.notes)


@pytest.mark.parametrize(
    ("sampler", "nonempty"),
    [("fastest", False), ("exact", True), ("perfect", False), ("envelope", True)],
)
def test_the_true_game_is_recovered(sampler, nonempty):
    records, test = simulate(0, 8000, nonempty), simulate(1, 400, nonempty)
    fit = learn(records, model="coupled", sampler=sampler, test=test, effort=8000)
    rewards = np.array([3.0, 0, 2, 6, 0])
    truth = response(rewards).probabilities[int(nonempty) :]
    error = 4 / np.sqrt(len(records.sets))
    assert fitted(fit, rewards).probabilities == pytest.approx(truth / truth.sum(), abs=error)
    assert fit.check.passed
    assert bool(fit.game.constraints) == nonempty
    assert fit.held_out.fitted > fit.held_out.independent
    total = 0.0
    for period, posted in enumerate(SCHEMES):
        model = fitted(fit, posted)
        total += model.counts(test.sets[test.periods == period]) @ np.log(model.probabilities)
    assert fit.test.fitted == pytest.approx(total / len(test.sets), abs=error)


def test_xor_gradients_reach_the_exact_fit():
    records = simulate(0, 4000)  # enough for the held-out fifth to show the couplings
    exact, xor = learn(records, model="coupled"), learn(records, sampler="xor", effort=2000)
    assert xor.report["sampler"] == "xor"
    assert xor.report["pairs"] == 10
    assert exact.interval[0] < xor.reward_weight < exact.interval[1]
    rates = (fitted(fit, SCHEMES[0]).moments for fit in (exact, xor))
    assert next(rates) == pytest.approx(next(rates), abs=2 / np.sqrt(2000))


def test_the_interval_holds_the_weight_though_visitors_repeat_themselves():
    fits = [learn(simulate(seed, 200, repeats=6), effort=200) for seed in range(30)]
    assert sum(fit.interval[0] < WEIGHT < fit.interval[1] for fit in fits) >= 25
    spread = np.std([fit.reward_weight for fit in fits])
    assert np.mean([np.ptp(fit.interval) for fit in fits]) < 1.6 * 3.92 * spread


def test_units_of_rewards_and_features_do_not_matter():
    features = np.random.default_rng(0).normal(size=(2, 5))
    # A mixture has many optima, and rounding alone can change which one a fit reaches.
    plain = learn(simulate(0, 400, features=features), model="coupled")
    records = simulate(0, 400, features=features * 1e6 + 1e8, rewards=SCHEMES * 1000)
    scaled = learn(records, model="coupled")
    assert np.multiply(scaled.interval, 1000) == pytest.approx(plain.interval, rel=1e-3)
    models = plain.game.followers[0].model, scaled.game.followers[0].model
    assert models[0].parameters == pytest.approx(models[1].parameters, abs=1e-3)


@pytest.mark.parametrize("rewards", [None, 0 * SCHEMES, SCHEMES[[0, 0, 0, 0]]])
def test_rewards_that_never_change_give_no_weight(rewards):
    fit = learn(simulate(0, 200, rewards=rewards))
    assert fit.reward_weight is None
    assert fit.interval is None
    assert all(each.reward_weight is None for each in fit.game.types)
    assert said(fit, "cannot be learned")


@settings(max_examples=15)
@given(st.integers(0, 9999), st.sampled_from([1, 2, 25, 300]), st.integers(1, 6), st.booleans())
def test_sites_visited_never_once_or_always_give_a_finite_fit(seed, count, size, rewarded):
    rng = np.random.default_rng(seed)
    sets = rng.random((count, size)) < rng.choice([0, 0, 0.3, 1], size)
    sets[0, 0] = True
    rewards = rng.integers(3, size=(2, size)) if rewarded else None
    periods, visitors = rng.integers(2, size=count), rng.integers(rng.integers(1, 9), size=count)
    fit = learn(Records(sets, periods=periods, visitors=visitors, rewards=rewards), effort=2000)
    assert fit.check.passed
    assert np.abs(fit.game.followers[0].model.parameters).max() < 40
    assert np.isfinite(fit.interval or 0).all()
    assert fit.game.details.unvisited == (~sets.any(axis=0)).tolist()


def test_a_site_that_drew_nobody_is_quiet_and_one_never_open_follows_its_features():
    rng = np.random.default_rng(0)
    height = np.r_[rng.normal(size=30), -1, 1, 1]
    sets = rng.random((2000, 33)) < 1 / (1 + np.exp(3 - height))
    sets[:, 30:] = False
    closed = [np.isin(np.arange(33), [30, 31])]
    details = {"label": [f"Wood {k}" for k in range(33)]}
    fit = learn(
        Records(sets, features=[height], closed=closed, details=details), model="independent"
    )
    utility = fit.game.followers[0].model.linear
    assert utility[30:32] == pytest.approx([-4, -2], abs=0.3)
    assert len(sets) * np.exp(utility[32]) < 2
    assert fit.game.details.unvisited == [False] * 30 + [True] * 3
    assert said(fit, "almost no visits at 'Wood 32'")
    assert said(fit, "'Wood 30', 'Wood 31' never opened")


def test_collinear_features_are_named():
    wood, water = np.random.default_rng(0).random((2, 5))
    features, names = [wood, water, 1 - wood, np.ones(5)], ["wood", "water", "field", "flat"]
    fit = learn(simulate(0, 100, features=features, feature_names=names), model="coupled")
    assert said(fit, "'field' is collinear with 'wood':")
    assert said(fit, "'flat' is the same")
    assert fit.game.spec.follower.feature_names == names


class Timid(ExactSampler):
    def cost(self, model, rng):
        if np.abs(model.couplings).max(initial=0) > self.strongest:
            raise OutOfReach("too strong")
        return super().cost(model, rng)


def test_the_fit_stays_within_reach_and_says_so():
    sampler = type("Weak", (Timid,), {"strongest": 1.0})()
    fit = learn(simulate(0, 2000), model="coupled", sampler=sampler, effort=2000)
    assert 0.4 < fit.game.followers[0].model.couplings.max() <= 1
    assert fit.report["limited_by_reach"]
    assert said(fit, "reach")


def test_a_fit_that_misses_the_pairs_fails():
    sets = np.random.default_rng(0).random((2000, 3)) < 0.5
    sampler = type("Weakest", (Timid,), {"strongest": 0.0})()
    fit = learn(Records(sets[:, [0, 0, 1, 2]]), model="coupled", sampler=sampler, effort=2000)
    missed = [each.what for each in fit.check.comparisons if not each.passed]
    assert "rate of site-1 with site-2" in missed
    assert fit.report["status"] == "failed"


def test_a_step_of_the_papers_sgd_follows_its_equations(monkeypatch):
    records = simulate(0, 200)
    features = np.random.default_rng(0).random((2, 5))
    batch = xor_cd.Batch(records.sets[records.periods == 2], SCHEMES[2], np.zeros(5))
    blank = ChoiceModel.from_terms(np.zeros(5), all_pairs(5).pairs, np.zeros(10))
    ends = []
    for iterations in (0, 1):
        monkeypatch.setattr(xor_cd, "ITERATIONS", iterations)
        rng = np.random.default_rng(0)
        ends.append(xor_cd.contrastive_divergence(blank, [batch], features, ExactSampler(), rng))
    before, after = ends
    linear = before.model.linear + before.reward_weight * SCHEMES[2]
    truth = BruteForce(blank.with_parameters(np.r_[linear, before.model.couplings]))
    sets = batch.sets.astype(float)
    step = 0.01 * (sets.T @ sets / len(sets) - truth.sets.T * truth.probabilities @ truth.sets)
    moved = after.model.couplings - before.model.couplings
    assert moved == pytest.approx(2 * step[np.triu_indices(5, 1)])
    moved = after.feature_weights - before.feature_weights
    assert moved == pytest.approx(features @ step.diagonal())
    assert after.reward_weight - before.reward_weight == pytest.approx(SCHEMES[2] @ step.diagonal())


def test_the_seed_decides_the_fit():
    records = simulate(0, 400)
    games = [learn(records, sampler="perfect", effort=1000, seed=s).game for s in (1, 1, 2)]
    assert games[0].to_dict() == games[1].to_dict() != games[2].to_dict()


@pytest.mark.parametrize(
    ("records", "options", "words"),
    [
        (Records(np.zeros((3, 2))), {}, "nobody visited"),
        (Records(np.ones((1, MAX_SITES + 1))), {}, "at most 5,000 sites"),
        (Records(np.ones((20_001, 2)), rewards=np.arange(40_002).reshape(-1, 2)), {}, "schemes"),
        (Records(np.eye(2)), {"test": Records(np.eye(3))}, "same sites"),
        (Records(np.eye(2)), {"test": Records(np.zeros((1, 2)))}, "none of its sets"),
        (Records(np.eye(2)), {"seed": -1}, "seed: must be"),
    ],
)
def test_bad_input_is_refused(records, options, words):
    with pytest.raises(InputError, match=words):
        learn(records, **options)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = simulate(0, 600, nonempty=True)
    visits = [f"person{k},w{records.periods[k]},s{i}" for k, i in np.argwhere(records.sets)]
    rewards = [f"w{period},s{site},{value}" for (period, site), value in np.ndenumerate(SCHEMES)]
    (tmp_path / "visits.csv").write_text("\n".join(["visitor,period,site", *visits]))
    (tmp_path / "rewards.csv").write_text("\n".join(["period,site,reward", *rewards]))
    command = ["learn", "visits.csv", "--rewards", "rewards.csv", "-o", "game.json"]
    return lambda *more: CliRunner().invoke(main, [*command, *more])


def test_the_command_writes_a_game_a_summary_and_a_figure(run, tmp_path):
    pytest.importorskip("matplotlib")
    result = run("--figure", "fit.svg", "--test", "visits.csv", "--model", "coupled")
    assert result.exit_code == 0, result.output
    assert "points double the odds" in result.stdout
    assert "total reward 14" in (tmp_path / "fit.svg").read_text()
    assert "person" not in (tmp_path / "game.json").read_text() + result.output
    answer, game = json.loads(run("--json", "--model", "coupled").stdout), load_game("game.json")
    assert answer["reward_weight"] == game.spec.follower.reward_weight
    assert answer["status"] == game.spec.fit["status"] == "passed"


def test_the_command_joins_several_files(run, tmp_path):
    whole = json.loads(run("--json", "--model", "independent").stdout)
    for name, more in (("visits.csv", "later.csv"), ("rewards.csv", "more.csv")):
        header, *rows = (tmp_path / name).read_text().splitlines()
        (tmp_path / name).write_text("\n".join([header, *(r for r in rows if "w3" not in r)]))
        (tmp_path / more).write_text("\n".join([header, *(r for r in rows if "w3" in r)]))
    parts = run("later.csv", "--rewards", "more.csv", "--json", "--model", "independent")
    assert json.loads(parts.stdout)["reward_weight"] == pytest.approx(whole["reward_weight"])


def test_a_failed_fit_is_written_only_on_request(run, tmp_path, monkeypatch):
    monkeypatch.setattr(xor_cd, "ITERATIONS", 2)
    failing = ("--paper", "--sampler", "exact")
    result = run(*failing)
    assert result.exit_code == 1
    assert "does not reproduce the records" in result.stderr
    assert not (tmp_path / "game.json").exists()
    assert run(*failing, "--keep-failed").exit_code == 1
    assert load_game("game.json").spec.fit["status"] == "failed"


def test_the_command_refuses_bad_outputs_before_it_fits(run, tmp_path, monkeypatch):
    assert "already uses" in run("-o", "visits.csv").stderr
    assert "must end in" in run("--figure", "fit.txt").stderr
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "`plot` extra" in run("--figure", "fit.png").stderr
    assert not (tmp_path / "game.json").exists()
