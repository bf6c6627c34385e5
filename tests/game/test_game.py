"""The game, its file and the limits on rewards."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import qrgame
from qrgame import Game, InputError
from qrgame.game.limits import Limits
from tests.support.truth import every_set

BASE = {
    "sites": ["a", "b", "c"],
    "follower": {"utility": [0, 1, -1], "reward_weight": 0.5},
    "target": {"utility": 0},
    "rewards": {"upper": 4},
}

ROUTE = {"links": [[0, 1], [1, 2], [0, 2]], "from": 0, "to": 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"folower": {}}, "unknown key 'folower'; did you mean 'follower'"),
        ({"follower": {"Utilty": 1}}, "follower: unknown key 'Utilty'; did you mean 'utility'"),
        ({"follower": {"utility": [1, 2]}}, "follower.utility: needs 3 numbers, not 2"),
        ({"follower": {"utility": [1, 2, np.nan]}}, "follower.utility: holds nan"),
        ({"follower": {"utility": [1, "2", 3]}}, "follower.utility: must hold numbers"),
        ({"follower": {"utility": 1e7}}, "follower: a site or pair gets a utility beyond"),
        ({"follower": {"interaction": [[1], [1, 2]]}}, "follower.interaction: its rows differ"),
        ({"follower": {"features": [[1, 2, 3]]}}, "follower.features and .feature_weights"),
        ({"follower": {"pairs": [["a", "d", 1]]}}, "follower.pairs: unknown site 'd'"),
        ({"follower": {"pairs": [["a", "a", 1]]}}, "follower.pairs: site 'a' is paired with"),
        ({"follower": {"utility": 1}}, "follower.reward_weight: missing"),
        ({"follower": None, "followers": [{}, {}]}, r"followers\[0\].share"),
        ({"sites": ["a", "b", "a"]}, "sites: 'a' is repeated"),
        ({"sites": [str(k) for k in range(20_001)]}, "sites: .* at most 20000"),
        ({"format": 2}, "format"),
        ({"rewards": {"lower": 2, "upper": [3, 1, 3]}}, "rewards.lower: 2 is above .* for 'b'"),
        ({"rewards": {"lower": 2, "total": {"upper": 5}}}, "rewards.total: the budget of 5"),
        ({"rewards": {"upper": 1, "total": {"lower": 5}}}, "rewards.total: 5 must be spent"),
        ({"rewards": {}}, "rewards.upper: solving needs a finite upper bound"),
        ({"rewards": {"on": "terms"}}, "rewards.terms: needed"),
        ({"constraints": [{"weights": [1, 1], "upper": 1}]}, r"constraints\[0\].weights"),
        ({"constraints": [{"weights": [1, 1, 1], "lower": 2, "upper": 1}]}, r"\[0\]: lower \(2\)"),
        ({"constraints": [{"weights": [1, 1, 1], "lower": 4}]}, "constraints: no set"),
        ({"target": None}, "target: missing"),
        ({"target": {"visit_rates": [0, 0.5, 2]}}, "target.visit_rates: each must be between"),
        ({"target": {"visit_rates": [0, 0, 0], "at_least": "x"}}, "target.at_least"),
        ({"target": {"visit_rates": [0, 0, 0], "at_most": [1, 1, 1]}}, "set at_least"),
        ({"target": {"visit_rates": [1, 1, 1], "at_least": True, "at_most": [1, 0, 1]}}, "below"),
        ({"target": {"utility": 1, "at_least": True}}, "target.at_least: needs visit_rates"),
        ({"sites": {"a", "b", "c"}}, "sites: a set has no order"),
        ({"crowd": 0}, "crowd: .* greater than 0"),
        ({"follower": {"reward_weight": [1, 2]}}, "follower.reward_weight: needs 3 numbers"),
        ({"follower": {"sizes": [0, 0]}}, "follower.sizes: needs the shares"),
        ({"follower": {"sizes": [2, -1]}}, "follower.sizes: needs the shares"),
        ({"follower": {"sizes": 2}}, "follower.sizes: needs the shares"),
        ({"leader": {"values": [1, 2]}}, "leader.values: needs 3 numbers"),
        ({"leader": {"pays": [1, 2]}}, "leader.pays: needs 3 numbers"),
        ({"leader": {"pairs": [["a", "z", 1]]}}, "leader.pairs: unknown site 'z'"),
        ({"rewards": {"payout": 5}}, "rewards.payout: must be an object"),
        ({"rewards": {"payout": {"lower": 5}}}, "rewards.payout: unknown key 'lower'"),
        ({"rewards": {"upper": -np.inf}}, "rewards.upper: holds -inf"),
        ({"rewards": {"constraints": [{"weights": [1, 1, 1]}]}}, "row 0 needs a lower or"),
        ({"rewards": {"constraints": [{"weights": [1], "upper": 1}]}}, r"s\[0\].weights: needs 3"),
        ({"rewards": {"constraints": [{"weights": [1, 1, 0], "upper": -1}]}}, "no rewards within"),
        ({"route": ROUTE | {"links": [[0, 1]]}}, "route.links: needs 3"),
        ({"route": ROUTE | {"links": [[0, 1, 2]] * 3}}, r"route.links\[0\]"),
        ({"route": ROUTE | {"to": "away"}}, "route.to: no link touches the node 'away'"),
        ({"route": ROUTE | {"to": 0}}, "route.to: must differ"),
        ({"route": ROUTE | {"from": 2, "to": 0}}, "no set|no path"),
        ({"route": {"links": ROUTE["links"], "to": 2}}, "route: give either `from` and `to`"),
    ],
)
def test_a_fault_names_its_field(change, message):
    with pytest.raises(InputError, match=message):
        qrgame.solve(Game(**BASE | change), sampler="exact")


def test_the_leaders_keys_and_a_route_survive_a_file(tmp_path):
    rows = [{"weights": [1, -1, 0], "lower": 1}]
    game = Game(**BASE).replace(
        route=ROUTE,
        crowd=40,
        leader={"values": [1, 2, 3], "pairs": [["c", "a", 5]], "cost": 0.5},
        rewards={"upper": 4, "payout": {"upper": 7}, "constraints": rows},
    )
    qrgame.save_game(game, tmp_path / "game.json")
    game = qrgame.load_game(tmp_path / "game.json")
    assert (game.crowd, game.rewards.payout) == (40, 7)
    assert game.graph.pairs.tolist() == [[0, 2]] and game.leader.values.tolist() == [1, 2, 3, 5]
    assert game.leader.pays.tolist() == [1] * 3 and game.leader.cost.tolist() == [0.5] * 3
    assert game.rewards.initial == pytest.approx([1, 0, 0]) and not game.rewards.present.any()
    long = 1 / (1 + np.exp(-2))
    assert qrgame.evaluate(game).visit_rates == pytest.approx([long, long, 1 - long])


def test_sites_cannot_be_reordered_under_their_values():
    with pytest.raises(InputError, match="sites: a new order"):
        Game(**BASE).replace(sites=["c", "b", "a"])
    assert Game(**BASE).replace(sites=["x", "y", "z"]).sites == ("x", "y", "z")


def test_every_part_of_the_utility_adds_up():
    rng = np.random.default_rng(0)
    utility, features, weights, matrix = map(rng.standard_normal, (3, (2, 3), 2, (3, 3)))
    terms = [
        {"name": "north", "sites": ["a", "b"]},
        {"name": "mixed", "sites": {"c": -1}, "pairs": [["c", "a", 2]]},
    ]
    follower = {
        "utility": utility,
        "features": features,
        "feature_weights": weights,
        "interaction": matrix,
        "pairs": [["c", "b", 1.5], ["b", "c", 0.25]],
        "reward_weight": -0.5,
    }
    game = Game(sites=["a", "b", "c"], follower=follower, rewards={"on": "terms", "terms": terms})
    sets = every_set(3)
    x = sets.astype(float)
    a, b, c = x.T
    expected = x @ (utility + weights @ features) + ((x @ matrix) * x).sum(axis=1) + 1.75 * b * c
    expected -= 0.5 * (3 * (a + b) + 7 * (2 * a * c - c))
    model = game.response(game.followers[0], np.array([3.0, 7.0]))
    assert model.utility(sets) == pytest.approx(expected)


@pytest.mark.parametrize(
    "family", ["benchmark", "avicaching", "county", "patrol", "trips", "rival-tours"]
)
def test_a_saved_game_opens_unchanged(tmp_path, family):
    game = qrgame.generate(family, 9, seed=3)
    qrgame.save_game(game, tmp_path / "game.json")
    opened = qrgame.load_game(tmp_path / "game.json")
    assert opened.to_dict() == game.to_dict() == qrgame.generate(family, 9, seed=3).to_dict()
    assert (opened.followers[0].model.parameters == game.followers[0].model.parameters).all()
    assert game.to_dict()["follower"] != qrgame.generate(family, 9, seed=4).to_dict()["follower"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    text = json.dumps(BASE | {"sites": ["é", "b", 7]}, ensure_ascii=False, indent=1)
    (tmp_path / "game.json").write_text(text, encoding=encoding, newline="\r\n")
    assert qrgame.load_game(tmp_path / "game.json").sites == ("é", "b", "7")


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not valid JSON"), ("[]", "must be an object"), ('{"a":1,"a":2}', "'a' is repeated")],
)
def test_a_broken_file_is_explained(tmp_path, text, message):
    (tmp_path / "game.json").write_text(text)
    with pytest.raises(InputError, match=message):
        qrgame.load_game(tmp_path / "game.json")


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(1, 8))
def test_projection_and_gain_agree_with_linear_programming(seed, size):
    rng = np.random.default_rng(seed)
    lower = rng.normal(size=size)
    upper = lower + rng.integers(3, size=size)
    least, most = np.sort(rng.uniform(lower.sum(), upper.sum() + 1e-12, 2))
    limits = Limits(lower, upper, least, most)
    point, scale = rng.normal(0, 3, size), np.exp(rng.normal(0, 3, size))

    def lowest(costs):
        rows = [np.ones(size), -np.ones(size)]
        return linprog(costs, rows, [most, -least], bounds=np.c_[lower, upper]).fun

    nearest = limits.project(point, scale)
    slope = (nearest - point) / scale
    assert limits.allow(nearest)
    assert slope @ nearest == pytest.approx(lowest(slope), rel=1e-6, abs=1e-6)
    assert limits.gap(nearest, point) == pytest.approx(point @ nearest - lowest(point), abs=1e-7)
