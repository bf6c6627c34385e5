"""Wishes, whole points, pilots, sheets and reports, against brute force."""

import csv
import itertools
import json
import re
from contextlib import ExitStack
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.optimize import nnls
from scipy.special import expit

import qrgame
from qrgame.cli.main import main
from qrgame.formats.sheet import read_sheet
from qrgame.planning import wishes, wording
from qrgame.planning.forecast import visit_rates
from qrgame.planning.rules import AllowedPlans, Rules
from qrgame.runtime.deadline import time_limit
from tests.support.truth import BruteForce

SITES = ["=1+1", "<b>", "Café, north", "pond"]
WEIGHT = 0.6


def small_game(**keys):
    follower = {
        "utility": [-2.0, -1.2, -2.6, 0.5],
        "pairs": [["=1+1", "<b>", 0.8], ["<b>", "pond", -0.7]],
        "reward_weight": WEIGHT,
    }
    return qrgame.Game(**{"sites": SITES, "follower": follower} | keys)


def truth(game, rewards):
    return BruteForce(game.response(game.followers[0], np.array(rewards, dtype=float).ravel()))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qrgame.save_game(small_game(), "game.json")

    def run(command, *more, fails=False):
        result = CliRunner().invoke(main, [*command.split(), *more], catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return json.loads(result.stdout) if "--json" in command else result.output

    return run


SOLVE = "solve game.json --sampler exact --workers 1"


def test_a_tight_cap_goes_to_the_quietest_sites_first():
    follower = {"utility": [-4.0, -3.5, -2.2, 1.0], "reward_weight": WEIGHT}
    game = small_game(follower=follower, crowd=100)
    even = wishes.with_wanted_rates(game, wishes.spread_evenly(visit_rates(game)))
    ample, tight = (wishes.with_limits(even, payout=cap) for cap in (1000, 40))
    assert wishes.quietest_first(ample) is ample
    plain, floored = (
        qrgame.solve(each, sampler="exact").rewards
        for each in (tight, wishes.quietest_first(tight))
    )
    before, after = (truth(game, each).visit_rates for each in (plain, floored))
    assert after.min() > 1.05 * before.min()
    assert 100 * after @ floored == pytest.approx(40, rel=0.01)


def test_whole_points_at_the_cap_starve_no_site_that_has_a_floor():
    follower = {"utility": np.linspace(-4.5, -2.5, 12), "reward_weight": 0.2}
    target = {"visit_rates": np.full(12, 0.1), "at_least": True}
    game = qrgame.Game(sites=list("abcdefghijkl"), follower=follower, crowd=100, target=target)
    game = wishes.with_limits(game, upper=15)
    game = wishes.with_limits(
        game, payout=0.95 * 10 * qrgame.solve(game, sampler="exact").rewards.sum()
    )
    free = qrgame.solve(game, sampler="exact")
    assert (
        np.abs(qrgame.make_plan(game, free, whole=True).solution.rewards - free.rewards).max() < 1
    )


def test_spreading_and_promoting_keep_the_mean_number_of_visits():
    game = small_game()
    present = truth(game, [0] * 4).visit_rates
    assert wishes.spread_evenly(present) == pytest.approx([present.sum() / 4] * 4)
    wanted = wishes.promoted(game, ["CAFÉ, north"], present, factor=5)
    lift = wanted / (1 - wanted) * (1 - present) / present
    assert wanted.sum() == pytest.approx(present.sum())
    assert lift / lift[0] == pytest.approx([1, 1, 5, 1])


def test_points_to_double_double_the_odds():
    game = wishes.with_points_to_double(small_game(), 10)
    before, after = (truth(game, [0, points, 0, 0]).visit_rates[1] for points in (0, 10))
    assert after / (1 - after) == pytest.approx(2 * before / (1 - before))


def test_rewards_on_top_of_usual_costs(run, tmp_path):
    (tmp_path / "costs.csv").write_text("period,site,reward\n1,pond,-3\n2,pond,-1\n2,<b>,-2\n")
    plan = run(f"{SOLVE} --json --on-top-of costs.csv --promote pond --budget 1")
    usual = np.array([0, -1, 0, -2])
    assert plan["rates_before"] == pytest.approx(truth(small_game(), usual).visit_rates)
    assert plan["rates_after"] == pytest.approx(
        truth(small_game(), usual + plan["rewards"]).visit_rates
    )


def test_limits_from_a_table_and_options(tmp_path):
    (tmp_path / "limits.csv").write_text("site,min,max\npond,1,\n<b>,,2\n")
    game = small_game(rewards={"upper": 9, "initial": [8, 0, 0, 0]})
    rewards = wishes.with_limits(game, upper=5, budget=7, table=tmp_path / "limits.csv").rewards
    assert rewards.limits.lower.tolist() == [0, 0, 0, 1]
    assert rewards.limits.upper.tolist() == [5, 2, 5, 5]
    assert (rewards.limits.most, rewards.initial.tolist()) == (7, [5, 0, 0, 1])
    assert rewards.present.tolist() == [8, 0, 0, 0]


@settings(max_examples=25)
@given(st.lists(st.floats(-1, 4), min_size=3, max_size=3), st.integers(-3, 9), st.integers(0, 3))
def test_rounding_finds_the_nearest_allowed_points(rewards, least, width):
    assume(least + width >= -1 and least <= 8)
    box = {
        "lower": [-1, 0, 0],
        "upper": [2, 3, 3],
        "total": {"lower": least, "upper": least + width},
    }
    game = qrgame.Game(sites=list("abc"), follower={}, rewards=box)
    limits = game.rewards.limits
    allowed = [p for p in itertools.product(range(-1, 4), repeat=3) if limits.allow(np.array(p))]
    rewards = limits.project(np.array(rewards))
    points = AllowedPlans(Rules(whole=True), game, qrgame.Solver()).nearest(rewards)
    assert tuple(points) in allowed
    nearest = np.square(np.array(allowed) - rewards).sum(axis=1).min()
    assert np.square(points - rewards).sum() == pytest.approx(nearest, abs=0.005)


@pytest.mark.parametrize("budget", [2.5, 5, 12])
def test_whole_points_are_reported_with_their_own_figures(budget):
    wanted = np.array([0.4, 0.35, 0.3, 0.5])
    game = small_game(
        target={"visit_rates": wanted}, rewards={"upper": 3.5, "total": {"upper": budget}}
    )

    def loss(points):
        change = truth(game, points).log_partition - truth(game, [0] * 4).log_partition
        return change - WEIGHT * wanted @ np.array(points)

    unrounded = qrgame.solve(game, sampler="exact")
    plan = qrgame.make_plan(game, unrounded, whole=True)
    points = plan.solution.rewards
    allowed = [each for each in itertools.product(range(4), repeat=4) if sum(each) <= budget]
    assert tuple(points) == min(allowed, key=loss)
    assert plan.solution.objective == pytest.approx(loss(points))
    assert plan.solution.rates_after == pytest.approx(truth(game, points).visit_rates)
    assert plan.rounding_cost == pytest.approx(loss(points) - loss(unrounded.rewards))
    assert plan.solution.gap_bound >= plan.rounding_cost - 1e-12
    assert plan.payout == pytest.approx(points @ truth(game, points).visit_rates)


def test_a_stopped_solve_still_gives_whole_points_and_claims_nothing():
    game = small_game(target={"visit_rates": [0.4] * 4}, rewards={"lower": 0.5, "upper": 3})
    stopped = qrgame.solve(game, sampler="exact", callback=lambda step: True)
    solution = qrgame.make_plan(game, stopped, whole=True).solution
    assert solution.rewards.tolist() == [1] * 4
    assert (solution.status, solution.objective, solution.gap_bound) == ("unfinished", None, None)


def test_each_miss_names_its_limit(run, tmp_path):
    qrgame.save_game(
        small_game(site_details={"rewardable": [True, False, True, True]}), "game.json"
    )
    (tmp_path / "wanted.csv").write_text('site,rate\n=1+1,90%\n<b>,0.6\n"Café, north",.5\npond,0.1')
    (tmp_path / "limits.csv").write_text("site,upper\n=1+1,1\n")
    result = run(f"{SOLVE} --json --wanted wanted.csv --limits limits.csv --budget 3")
    assert {miss["site"]: miss["cause"] for miss in result["out_of_reach"]} == {
        "=1+1": "already at the most points",
        "<b>": "may not carry points",
        "Café, north": "the budget is spent",
    }
    qrgame.save_game(small_game(), "game.json")
    [busy] = run(f"{SOLVE} --json --spread-evenly --max-points 9")["out_of_reach"]
    assert (busy["site"], busy["cause"]) == ("pond", "already at the fewest points")
    assert not run(f"{SOLVE} --json --spread-evenly --min-points -9 --max-points 9")["out_of_reach"]


@pytest.mark.parametrize(
    "history",
    ["period,site,reward\n2026-01-05,pond,2", "Period;Site;Reward\r\n5 Jan 2026;pond;2\r\n"],
)
def test_a_sheet_stays_text_and_appends_to_the_history(run, tmp_path, history):
    plan = run(f"{SOLVE} --json --spread-evenly --budget 3 --sheet sheet.csv --period 12.01.2026")
    sheet = (tmp_path / "sheet.csv").read_bytes()
    rows = list(csv.DictReader(sheet.decode("utf-8-sig").splitlines()))
    assert [row["site"] for row in rows] == ["'=1+1", *SITES[1:]]
    payouts = [float(row["expected_payout"]) for row in rows]
    assert payouts == pytest.approx(
        plan["rewards"] * truth(small_game(), plan["rewards"]).visit_rates, rel=1e-3
    )

    (tmp_path / "rewards.csv").write_bytes(history.encode() + sheet)
    visits = "".join(f'v,2026-01-{day},"{site}"\n' for day in ("05", "12") for site in SITES)
    (tmp_path / "visits.csv").write_text("visitor,period,site\n" + visits, encoding="utf-8")
    records = qrgame.read_records("visits.csv", rewards="rewards.csv")
    order = [records.sites.index(site) for site in SITES]
    assert records.rewards[:, order] == pytest.approx(np.array([[0, 0, 0, 2], plan["rewards"]]))

    what_if = "evaluate game.json --sampler exact --workers 1 --rewards rewards.csv"
    result = run(f"{what_if} --json --period 2026-01-12")
    assert result["visit_rates"] == pytest.approx(plan["rates_after"])
    assert result["expected_payout"] == pytest.approx(plan["expected_payout"])
    assert "name one of those" in run(what_if, fails=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--budget 3", "--spread-evenly, --promote or --wanted"),
        ("--spread-evenly", "--max-points or --budget"),
        ("--spread-evenly --promote pond", "give one of"),
        ("--promote ponds --budget 3", "did you mean 'pond'"),
        ("--spread-evenly --budget 3 --sheet s.csv", "needs --period"),
        ("--spread-evenly --budget 3 --sheet s.csv --period 1/2/2026", "2026-02-01 or 2026-01-02"),
        ("--spread-evenly --budget 3 --report game.json", "already uses"),
        ("--spread-evenly --budget 3 --sheet history.csv --period 2", "would be lost"),
        ("--spread-evenly --budget 3 --report history.csv", "would be lost"),
        ("--spread-evenly --budget 3 --trace history.csv", "would be lost"),
        ("--spread-evenly --budget 3 --checkpoint history.csv", "would be lost"),
        ("--spread-evenly --budget 3 --sheet s.csv --period 2 --trace no/t.csv", "does not exist"),
        ("--spread-evenly --safe-payout 9", "only a game that `learn` wrote"),
        ("--spread-evenly --safe-payout 9 --checkpoint run.json", "takes no --checkpoint"),
        ("--budget 3 --values history.csv", "goes with --game payoff"),
        ("--spread-evenly --min-points 0.2 --max-points 0.8 --whole-points", "no whole number"),
    ],
)
def test_faulty_wishes_are_refused_with_nothing_written(run, tmp_path, options, cause):
    (tmp_path / "history.csv").write_text("period,site,reward\n1,pond,2\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in run(f"{SOLVE} {options}", fails=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.attributes = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.attributes += attributes

    def handle_data(self, data):
        self.text.append(data.strip())


def test_the_report_shows_names_as_text_and_needs_no_network(run, tmp_path):
    details = {
        "latitude": [45.0, 45.1, None, 45.2],
        "longitude": [179.9, -179.9, None, 179.8],
        "unvisited": [False, True, False, False],
    }
    qrgame.save_game(small_game(site_details=details, description="<script>"), "game.json")
    plan = run(f"{SOLVE} --json --spread-evenly --budget 3 --report report.html")
    page = Page(tmp_path / "report.html")
    assert {*SITES, "<script>", "never visited", "Map", "5 km", "Technical details"} <= set(
        page.text
    )
    assert {f"{rate:.1%}" for rate in plan["rates_after"]} <= set(page.text)
    assert not {"src", "href"} & set(dict(page.attributes))
    assert not re.search(r"\b(nan|inf|None)\b", str(page.attributes))


@pytest.mark.parametrize("kind", ["dm", "zero-sum"])
@pytest.mark.parametrize("on", ["pairs", "terms"])
def test_payouts_on_pairs_and_terms(tmp_path, on, kind):
    terms = [{"name": "both", "pairs": [["pond", "<b>", 1]]}, {"name": "any", "sites": SITES[:2]}]
    rewards = {"on": on, "upper": 2, "total": {"lower": 3, "upper": 3}}
    game = small_game(rewards=rewards | ({"terms": terms} if on == "terms" else {}), target={})
    plan = qrgame.make_plan(game, qrgame.solve(game, kind, sampler="exact"), kind, whole=True)
    points = plan.solution.rewards
    posted = truth(game, points)
    x = posted.sets.astype(float)
    if on == "pairs":
        paid = np.einsum("si,ij,sj->s", x, points, x)
    else:
        paid = points[0] * x[:, 3] * x[:, 1] + points[1] * (x[:, 0] + x[:, 1])
    assert points.sum() == 3
    assert plan.payout == pytest.approx(posted.probabilities @ paid)
    plan.write_sheet(tmp_path / "sheet.csv", "1")
    assert read_sheet(tmp_path / "sheet.csv", game).tolist() == points.ravel().tolist()
    qrgame.write_report(tmp_path / "report.html", plan)
    assert game.rewards.names[points.argmax()] in Page(tmp_path / "report.html").text


@settings(max_examples=25)
@given(st.integers(3, 12), st.integers(1, 40), st.booleans(), st.integers(0, 99))
def test_a_pilot_keeps_the_limits_and_varies_every_allowed_site(size, spare, spend_all, seed):
    assume(not spend_all or spare < 9 * (size - 1) / 2)
    budget = size - 1 + spare
    game = qrgame.Game(
        sites=[str(k) for k in range(size)],
        follower={},
        site_details={"rewardable": [False] + [True] * (size - 1)},
        rewards={
            "lower": 1,
            "upper": 10.5,
            "total": {"upper": budget, "lower": budget * spend_all},
        },
    )
    sheets = qrgame.pilot(game, size, whole=True, seed=seed)
    assert all(game.rewards.limits.allow(sheet) for sheet in sheets)
    assert (sheets == sheets.round()).all()
    assert (np.ptp(sheets, axis=0) > 0).tolist() == game.details.rewardable


def test_before_is_at_no_reward_whatever_the_lower_bound(run):
    plan = run(f"{SOLVE} --json --promote <b> --min-points -15 --max-points 15")
    assert plan["rates_before"] == pytest.approx(truth(small_game(), [0] * 4).visit_rates)
    assert plan["rates_after"] == pytest.approx(plan["rates_wanted"], abs=0.005)


def test_wanted_means_at_least_and_posts_nothing_elsewhere(run, tmp_path):
    (tmp_path / "wanted.csv").write_text("site,visits,rate\n<b>,80,\npond,,10%\n")
    command = f"{SOLVE} --json --wanted wanted.csv --min-points -9 --max-points 9 --tolerance 1e-6"
    assert "`crowd`" in run(command.replace("--json", ""), fails=True)
    for sizes in (None, [1, 2, 1]):
        follower = small_game().to_dict()["follower"] | {"sizes": sizes}
        qrgame.save_game(small_game(follower=follower, crowd=200), "game.json")
        plan = run(command)
        assert np.flatnonzero(plan["rewards"]).tolist() == [1]
        assert plan["site_visits"][1]["expected"] == pytest.approx(80, abs=0.5)
        assert plan["out_of_reach"] == []
        for rules, least in (("--whole-points", np.ceil(plan["rewards"][1])), ("--points 1,8", 8)):
            assert run(f"{command} {rules}")["rewards"] == [0, least, 0, 0]


@pytest.mark.parametrize("wish", ["--spread-evenly", "--promote a --promote b --promote-by 50"])
@pytest.mark.parametrize(
    "keys",
    [
        {"constraints": [{"weights": [6, 6, 6, 1, 1, 1], "upper": 10}]},
        {"constraints": [{"weights": [1, 1, 1, 1, 0, 0], "lower": 1, "upper": 1}]},
        {"follower": {"utility": [0, -1, 0, 1, 1, 1], "reward_weight": 1, "sizes": [3, 1, 0, 3]}},
    ],
)
def test_wishes_are_a_mix_of_allowed_sets(run, keys, wish):
    follower = {"utility": [0, -1, 0, 2, 2, 2], "reward_weight": 1}
    game = qrgame.Game(**{"sites": list("abcdef"), "follower": follower} | keys)
    qrgame.save_game(game, "game.json")
    plan = run(f"{SOLVE} --json {wish} --max-points 9")
    wanted, before = np.array(plan["rates_wanted"]), np.array(plan["rates_before"])
    sets = [BruteForce(each.model).sets for each in game.followers]
    mixes = np.vstack([np.vstack(sets).T, block_diag(*(np.ones(len(each)) for each in sets))])
    assert nnls(mixes, np.r_[wanted, [each.share for each in game.followers]])[1] < 1e-6
    assert wanted.sum() == pytest.approx(before.sum(), abs=1e-3)
    if wish == "--spread-evenly":
        capped = game.constraints.weights[:, 0] == game.constraints.weights[:, 1:].T
        group = np.r_[True, capped.all(axis=1)]  # the sites that share a single visit, or all
        level = before.mean() if group.all() else 1 / group.sum()
        assert wanted[group] == pytest.approx(level, abs=2e-3)
    else:
        assert wanted[:2].sum() > before[:2].sum() + 0.1


def test_spreading_over_long_paths_is_as_even_as_flows_allow():
    side = 16
    cells = list(itertools.product(range(side), repeat=2))
    links = [
        [f"{i} {j}", f"{i + a} {j + b}"]
        for i, j in cells
        for a, b in ((0, 1), (1, 0))
        if max(i + a, j + b) < side
    ]
    route = {"links": links, "from": "0 0", "to": f"{side - 1} {side - 1}"}
    utility = np.random.default_rng(0).normal(size=len(links))
    game = qrgame.Game(sites=list(map(str, links)), route=route, follower={"utility": utility})
    wanted = wishes.spread_evenly(visit_rates(game), game)
    ends = np.array(links)
    nodes = np.unique(ends)[:, None]
    net = (nodes == ends[:, 0]) * 1.0 - (nodes == ends[:, 1])
    supply = (nodes == route["from"]) * 1.0 - (nodes == route["to"])
    evenest = np.linalg.lstsq(net, supply.ravel(), rcond=None)[0]  # the least sum of squares
    assert wanted == pytest.approx(evenest, abs=0.01)


def test_closed_sites_get_no_visits_no_points_and_no_wish(run, tmp_path):
    game = small_game(rewards={"lower": 0.5, "upper": 4})
    qrgame.save_game(game, "game.json")
    (tmp_path / "closed.csv").write_text("site\npond\n")
    plan = run(f"{SOLVE} --json --spread-evenly --closed closed.csv")
    before = BruteForce(game.followers[0].model, lambda x: not x[3]).visit_rates
    assert plan["rates_before"] == pytest.approx(before)
    assert plan["rates_wanted"] == pytest.approx([before.sum() / 3] * 3 + [0])
    assert plan["rewards"][3] == plan["rates_after"][3] == 0
    assert run("evaluate game.json --json --closed closed.csv")["visit_rates"] == pytest.approx(
        before
    )
    assert "pond" not in run("sample game.json -n 50 --closed closed.csv")
    (tmp_path / "closed.csv").write_text("site\n")
    assert run("evaluate game.json --json --closed closed.csv")["visit_rates"][3] > 0.5


def test_one_file_of_closures_serves_past_and_planned_periods(run, tmp_path):
    (tmp_path / "closed.csv").write_text("period,site\n2026-05-04,pond\n11 May 2026,<b>\n")
    command = "evaluate game.json --closed closed.csv --period"
    for period, shut in (("2026-05-11", [1]), ("2026-05-18", [])):
        rates = np.array(run(f"{command} {period} --json")["visit_rates"])
        assert np.flatnonzero(rates == 0).tolist() == shut
    assert "name one of those" in run(f"{command} 2026-05-10", fails=True)
    pilot = "pilot game.json --json -o p.csv --max-points 5 --closed closed.csv --period 2026-05-11"
    sheets = [each["rewards"] for each in run(f"{pilot} --period 2026-05-18")["periods"]]
    assert np.sum(sheets, axis=0).tolist() == [5, 0, 5, 5]


def test_a_wish_for_a_closed_site_is_never_dropped_in_silence(run, tmp_path):
    (tmp_path / "closed.csv").write_text("site\npond\n")
    (tmp_path / "wanted.csv").write_text("site,rate\npond,0.7\n")
    command = f"{SOLVE} --max-points 5 --closed closed.csv"
    [miss] = run(f"{command} --wanted wanted.csv --json")["out_of_reach"]
    assert miss == {"site": "pond", "wanted": 0.7, "expected": 0, "cause": "closed"}
    assert "nobody can visit 'pond'" in run(f"{command} --promote pond", fails=True)


@pytest.mark.parametrize("failing", ["s.csv", "trace.csv"])
def test_a_file_that_cannot_be_written_costs_neither_the_answer_nor_another(
    run, tmp_path, monkeypatch, failing
):
    def write(path, content):
        if str(path) == failing:
            raise qrgame.InputError("no space left")
        (tmp_path / path).touch()

    monkeypatch.setattr("qrgame.runtime.files.write_whole", write)
    monkeypatch.setattr("qrgame.formats.sheet.write_whole", write)
    outputs = "--sheet s.csv --period 1 --trace trace.csv"
    text = run(f"{SOLVE} --spread-evenly --budget 3 {outputs}", fails=True)
    assert "no space left" in text and "They add up to 3." in text
    assert {path.name for path in tmp_path.glob("*.csv")} == {"s.csv", "trace.csv"} - {failing}


def test_a_cap_that_the_rules_leave_unspent_is_not_blamed(run):
    limits, game = "--max-points 1 --max-payout 0.4", small_game()
    assert "The cap cannot buy even visits" in run(f"{SOLVE} --spread-evenly {limits}")
    even = wishes.spread_evenly(visit_rates(game))
    qrgame.save_game(wishes.with_wanted_rates(game, even), "game.json")
    command = f"{SOLVE} --json {limits}"
    assert "the payout is at its cap" in str(run(command)["out_of_reach"])
    plan = run(f"{command} --max-sites 1")
    assert plan["expected_payout"] < 0.38
    assert "cap" not in str(plan["out_of_reach"]) and "the limit on sites" in str(
        plan["out_of_reach"]
    )


def test_a_hint_names_only_the_commands_own_options(run):
    assert "--wanted" not in run("evaluate game.json --game dm", fails=True)


def test_patrols_are_not_worded_as_prizes(run, tmp_path):
    text = run("solve --game payoff --sampler exact --report report.html")
    page = " ".join(Page(tmp_path / "report.html").text)
    assert "Where visits fall most" in page and "Incurred" in text
    assert "Incurred" in (less := run("solve --game payoff --sampler exact --budget 2"))
    assert "break the limits" in " ".join(less.split()) and "break the" not in text
    assert not re.search("Payout|[Ee]xpected cost|rewarded site", text + page)


def test_a_sheet_on_top_of_costs_joins_their_history(run, tmp_path):
    history = "period,site,reward\n1,pond,-3\n1,<b>,-2\n"
    (tmp_path / "costs.csv").write_text(history)
    wish = f"{SOLVE} --json --on-top-of costs.csv --promote pond --budget 1"
    plan = run(f"{wish} --sheet sheet.csv --period 2")
    assert read_sheet("sheet.csv", small_game()) == pytest.approx(plan["rewards"])
    (tmp_path / "costs.csv").write_bytes(history.encode() + (tmp_path / "sheet.csv").read_bytes())
    visits = "".join(f'v,{period},"{site}"\n' for period in "12" for site in SITES)
    (tmp_path / "visits.csv").write_text("visitor,period,site\n" + visits, encoding="utf-8")
    records = qrgame.read_records("visits.csv", rewards="costs.csv")
    order = [records.sites.index(site) for site in SITES]
    assert records.rewards[1, order] == pytest.approx(np.add([0, -2, 0, -3], plan["rewards"]))
    assert run(wish)["rates_before"] == pytest.approx(plan["rates_before"])


def test_wishes_match_labels():
    pandas = pytest.importorskip("pandas")
    game, values = small_game(rewards={"upper": 9}), np.array([0.1, 0.2, 0.3, 0.4])
    backwards = pandas.Series(values, SITES)[::-1]
    for wish in (wishes.on_top_of, wishes.with_wanted_rates, wishes.with_least_rates):
        assert wish(game, backwards).to_dict() == wish(game, values).to_dict()
    assert wishes.with_limits(game, upper=backwards).rewards.limits.upper == pytest.approx(values)
    assert wishes.promoted(game, ["pond"], backwards) == pytest.approx(
        wishes.promoted(game, ["pond"], values)
    )
    assert wishes.with_least_rates(game, backwards[:1]).rewards.limits.upper.tolist() == [
        0,
        0,
        0,
        9,
    ]


def test_change_is_counted_from_the_latest_period(run, tmp_path):
    (tmp_path / "past.csv").write_text("period,site,reward\n2026-02-02,pond,5\n2026-01-26,<b>,9\n")
    plan = run(
        f"{SOLVE} --json --spread-evenly --points 1,3,5 --last-sheet past.csv --max-change 2"
    )
    assert plan["rewards"][3] == 3 and set(plan["rewards"][:3]) <= {0, 1}


def test_an_unfinished_run_replaces_nothing(run, tmp_path):
    qrgame.save_game(small_game(target={"visit_rates": [0.4] * 4}), "game.json")
    command = f"{SOLVE} --budget 3 --whole-points --period 1"
    run(f"{command} --sheet sheet.csv --report report.html")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "UNFINISHED" in run(f"{command} --time-limit 1e-9")
    for output in ("--sheet sheet.csv", "--report report.html"):
        run(f"{command} --time-limit 1e-9 {output}", fails=True)
    for other in ("evaluate game.json", "sample game.json"):
        assert "time limit" in run(f"{other} --time-limit 1e-9", fails=True)
    game = wishes.with_limits(qrgame.load_game("game.json"), budget=3)
    stopped = replace(qrgame.solve(game, sampler="exact"), status="out of reach")
    with pytest.raises(qrgame.InputError, match="not written"):
        qrgame.make_plan(game, stopped).write_sheet("sheet.csv", "1")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_one_forecast_reaches_every_output(run, tmp_path):
    count = {"expected": 100, "low": 80, "high": 120}
    fit = {
        "visitors": 321,
        "periods": 12,
        "uncertainty": {"crowd": 0.1, "sites": 0.1, "response": 0.2},
        "replay": [{"period": "<i>", "payout": count, "paid": 137, "visits": count, "visited": 99}],
    }
    qrgame.save_game(small_game(crowd=300, fit=fit), "game.json")
    command = f"{SOLVE} --spread-evenly --max-points 9 --max-payout 120"
    plan = run(f"{command} --json --sheet sheet.csv --period 1 --report report.html")
    payout, rates = plan["payout"], truth(small_game(), plan["rewards"]).visit_rates
    assert payout["expected"] == pytest.approx(300 * rates @ plan["rewards"])
    assert payout["low"] < 119 < payout["expected"] <= 120 < payout["high"]
    ends, terminal = f"{payout['low']:.0f} to {payout['high']:.0f}", " ".join(run(command).split())
    assert terminal.index(ends) < terminal.index("321 visitors") < terminal.index("KL")
    rows = list(csv.DictReader((tmp_path / "sheet.csv").read_text("utf-8-sig").splitlines()))
    assert [float(row["visits"]) for row in rows] == pytest.approx(300 * rates, rel=1e-3)
    assert all(float(row["payout_low"]) <= float(row["payout_high"]) for row in rows)
    page = Page(tmp_path / "report.html").text
    assert {f"90% range: {ends}", "321 visitors", "<i>", "137", "outside"} <= set(page)
    half = run(command.replace("120", "60 --json"))
    row = page[page.index("Half") : page.index("This plan")]
    assert f"({half['payout']['low']:.0f} to {half['payout']['high']:.0f})" in row
    moved = 300 * (truth(small_game(), half["rewards"]).visit_rates - plan["rates_before"])
    assert wording.tally(moved[np.array(plan["rewards"]) > 0].sum(), "+") in row
    again = run("evaluate game.json --json --rewards sheet.csv")["payout"]
    assert again == pytest.approx(payout)


@pytest.mark.parametrize("known", [True, False])
def test_a_pilot_keeps_to_the_cap_and_the_rows_and_says_its_cost(run, known):
    utility = np.linspace(-3, -1, 12)
    game = qrgame.Game(
        sites=list("abcdefghijkl"),
        follower={"utility": utility} | ({"reward_weight": 0.2} if known else {}),
        crowd=100,
        rewards={"constraints": [{"weights": [1] * 6 + [0] * 6, "upper": 9}]},
    )
    qrgame.save_game(game, "game.json")
    command = "pilot game.json -o pilot.csv --period 1 --period 2 --max-points 10 --whole-points"
    result = run(f"{command} --max-payout 250 --json")
    for period in result["periods"]:
        points = read_sheet("pilot.csv", game, period["period"])
        weight = 0.2 if known else np.log(3) / points.max()
        cost = 100 * points @ expit(utility + weight * points)
        assert 250 / 2 < cost <= 250 and period["payout"]["expected"] == pytest.approx(cost)
        assert points[:6].sum() <= 9 and (points == points.round()).all()
    text = run(f"{command} --max-payout 250")
    assert f"{result['total_payout']:.0f} points" in text and ("assumes" in text) != known


def test_a_payoff_is_worded_as_a_local_optimum(run, tmp_path):
    qrgame.save_game(small_game(leader={"values": [5, 9, 9, 0]}), "game.json")
    text = " ".join(run(f"{SOLVE} --game payoff --max-points 6 --report report.html").split())
    for words in (text, " ".join(Page(tmp_path / "report.html").text)):
        assert "local optimum" in words and "higher is better" in words
        assert "lower is better" not in words


def test_unknown_errors_and_doubts_are_shown():
    assert wording.with_error(1.5, None) == "1.5000 (error unknown)"
    result = replace(qrgame.evaluate(small_game()), doubts=("The replicates disagree.",))
    assert "The replicates disagree." in wording.provenance_facts(result).values()


def test_the_example_never_replaces_other_records(run, tmp_path):
    run("example survey")
    (tmp_path / "survey" / "visits.csv").write_text("mine")
    assert "would be lost" in run("example survey", fails=True)
    assert (tmp_path / "survey" / "visits.csv").read_text() == "mine"


def test_the_users_solver_does_the_side_work_that_only_the_oracle_can(tmp_path):
    def apart(block):
        import pyomo.environ as pyo

        block.apart = pyo.Constraint(expr=block.x[0] + block.x[1] <= 1)

    def sampler(name):
        (tmp_path / name).mkdir()
        return qrgame.XorSampler(solver=qrgame.Solver("highs", {}, tmp_path / name))

    follower = {"utility": [0, 0, 3, 3], "reward_weight": WEIGHT}
    game = small_game(custom_constraints=apart, follower=follower, rewards={"upper": 3})
    present = visit_rates(game, sampler=sampler("present"))
    wanted = wishes.spread_evenly(present, game, sampler("wish"))
    assert wanted[:2] == pytest.approx([0.5, 0.5], abs=0.02) and present.mean() > 0.6
    game = wishes.with_wanted_rates(game, wanted)
    qrgame.make_plan(game, qrgame.solve(game), whole=True, sampler=sampler("plan"))
    assert all(any(folder.iterdir()) for folder in tmp_path.iterdir())


def learned(**fit):
    fit = {"status": "passed", "uncertainty": {"crowd": 0.1, "sites": 0.1, "response": 0.2}} | fit
    return small_game(crowd=300, fit=fit)


def test_a_solution_lends_only_its_rewards_to_another_game_or_kind():
    game = small_game(
        leader={"values": [5, 9, 9, 0]}, target={"visit_rates": [0.3] * 4}, rewards={"upper": 6}
    )
    payoff, matched = (qrgame.solve(game, kind, sampler="exact") for kind in ("payoff", "dm"))
    assert qrgame.make_plan(game, payoff, whole=True).kind == "payoff"
    as_dm = qrgame.make_plan(game, payoff, "dm").solution
    assert as_dm.objective == pytest.approx(matched.objective, abs=1e-3)
    poorer = qrgame.make_plan(wishes.with_limits(game, budget=1), payoff).solution
    rates = truth(game, poorer.rewards).visit_rates
    assert poorer.rewards.sum() == pytest.approx(1)
    assert poorer.objective == pytest.approx((game.leader.values[:4] - poorer.rewards) @ rates)


@pytest.mark.parametrize("keys", [{"seed": -1}, {"periods": 0}, {"periods": 1.5}])
def test_a_pilot_names_a_bad_argument(keys):
    with pytest.raises(qrgame.InputError, match=next(iter(keys))):
        qrgame.pilot(small_game(rewards={"upper": 3}), **keys)


def test_a_time_limit_while_the_wish_is_set_leaves_a_run_that_resumes(run, monkeypatch):
    command = f"{SOLVE} --spread-evenly --max-points 1 --max-payout 0.4 --checkpoint run.json"
    with monkeypatch.context() as patch, ExitStack() as stack:

        def too_slow(*arguments, **keys):
            stack.enter_context(time_limit(0))
            return qrgame.solve(*arguments, **keys)

        patch.setattr(wishes, "solve", too_slow)
        assert "UNFINISHED" in run(command)
    assert run(f"{command} --json")["status"] == "converged"


@pytest.mark.parametrize("ceiling", ["30%", "60"])
def test_at_most_draws_visits_away_and_goes_no_further(run, tmp_path, ceiling):
    follower = small_game().to_dict()["follower"] | {"sizes": [0, 1]}
    game = small_game(follower=follower, crowd=200)
    qrgame.save_game(game, "game.json")
    (tmp_path / "wanted.csv").write_text(f"site,visits,at_most\npond,,{ceiling}\n<b>,50,\n")
    command = f"{SOLVE} --wanted wanted.csv --max-points 9"
    plan = run(f"{command} --json")
    rates = truth(game, plan["rewards"]).visit_rates
    assert 0.28 < rates[3] < 0.301 and rates[1] > 0.247 and plan["out_of_reach"] == []
    rates = truth(game, run(f"{command} --json --whole-points")["rewards"]).visit_rates
    assert 0.2 < rates[3] < 0.303 and rates[1] > 0.247
    text = " ".join(run(f"{command} --budget 2 --report report.html").split())
    assert "at the site to be relieved" in text and "At most" in text
    assert "Still busier than wanted (the budget is spent): pond" in text
    assert "Where visits fall most" in Page(tmp_path / "report.html").text


@pytest.mark.parametrize(
    ("row", "cause"),
    [(",,", "give `visits`"), (",,0.3", "with %"), (",9,8", "below the least"), (",,120%", "100%")],
)
def test_a_faulty_ceiling_is_refused_with_its_line(tmp_path, row, cause):
    (tmp_path / "wanted.csv").write_text(f"site,rate,visits,at_most\n<b>,,5,\npond,{row}\n")
    with pytest.raises(qrgame.InputError, match=f"line 3.*{cause}"):
        wishes.read_wishes(tmp_path / "wanted.csv", small_game(crowd=200))


def test_a_safe_payout_holds_the_top_of_the_range(run):
    qrgame.save_game(learned(), "game.json")
    command = f"{SOLVE} --json --promote <b> --promote-by 20 --max-points 9"
    assert 118 < run(f"{command} --safe-payout 120")["payout"]["high"] <= 120
    assert 100 < run(f"{command} --safe-payout 300 --whole-points")["payout"]["high"] <= 300
    assert run(f"{command} --safe-payout 120 --max-payout 50")["payout"]["expected"] <= 50
    assert run(f"{command} --safe-payout 1e5")["rewards"] == pytest.approx(
        run(command)["rewards"], abs=0.05
    )


def test_values_from_a_table_give_the_whole_crowds_payoff(run, tmp_path):
    qrgame.save_game(learned(), "game.json")
    rows = 'site,value\npond,0\n<b>,9\n"Café, north",8\n'
    command = f"{SOLVE} --game payoff --max-points 6 --values values.csv"
    (tmp_path / "values.csv").write_text(rows, encoding="utf-8")
    assert "no value for '=1+1'" in run(command, fails=True)
    (tmp_path / "values.csv").write_text(rows + "=1+1,5\n", encoding="utf-8")
    plan = run(f"{command} --json --report report.html")
    before, after = (
        300 * ([5, 9, 8, 0] - points) @ truth(small_game(), points).visit_rates
        for points in (np.zeros(4), np.array(plan["rewards"]))
    )
    change = plan["payoff_change"]
    assert (plan["payoff"]["expected"], change["expected"]) == pytest.approx(
        (after, after - before)
    )
    ends = f"90% range: {change['low']:+,.0f} to {change['high']:+,.0f}"
    assert ends in " ".join(run(command).split()) and ends in Page(tmp_path / "report.html").text


def test_with_no_other_limit_a_reward_stops_at_the_value_of_a_visit(tmp_path):
    (tmp_path / "values.csv").write_text("site,value\na,3\nb,-1\nc,2\n")
    rewards = {"upper": [None, None, 7]}
    game = qrgame.Game(sites=list("abc"), follower={"reward_weight": 1}, rewards=rewards)
    valued = wishes.with_values(game, tmp_path / "values.csv")
    assert valued.rewards.limits.upper.tolist() == [3, 0, 7]


def test_a_plan_does_not_rest_on_what_the_records_never_showed(run):
    command = f"{SOLVE} --promote <b> --max-points 9"
    qrgame.save_game(learned(reward_weight_interval=[-0.1, 1.3]), "game.json")
    assert re.search("from zero.*pilot.*--points-to-double", run(command, fails=True))
    plan = run(f"{command} --points-to-double 1 --json")
    before = truth(small_game(), [0] * 4).visit_rates
    assert plan["rewards"][1] > 0.5 and plan["rates_before"] == pytest.approx(before, abs=0.02)
    assert sum(plan["rates_after"]) == pytest.approx(sum(plan["rates_before"]))
    for most, untried in ((0.5, True), (9, False)):
        game = learned(reward_weight_interval=[0.5, 0.7], most_rewards=[9, most, 9, 9])
        qrgame.save_game(game, "game.json")
        assert ("never seen so many points at <b>" in " ".join(run(command).split())) == untried


def test_the_terminal_says_what_was_hashed_and_what_the_solver_did():
    counts = {"hashed_sites": 3, "milp_solves": 9, "hashed_queries": 7, "scanned_cells": 0}
    facts = wording.provenance_facts(replace(qrgame.evaluate(small_game()), **counts))
    assert facts["Hashing"] == "XOR-sampling on 3 sites, exact rejection on 1"
    assert facts["MILP solves"] == "9, of which 7 held a parity"
