"""Objects of other libraries give the game that plain lists give, whatever their order."""

import json
import subprocess
import sys
import tracemalloc
from itertools import pairwise
from typing import get_type_hints

import dimod
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import logsumexp

import qrgame
from qrgame import Game, InputError
from qrgame.game import keys, schema
from tests.support.truth import every_set

SITES = ["a", "b", "c", "d"]
BASE = {"sites": SITES, "follower": {"utility": [0, 1, -1, 0.5], "reward_weight": 0.5}}


def reopened(game, tmp_path):
    qrgame.save_game(game.replace(description="again"), tmp_path / "game.json")
    return qrgame.load_game(tmp_path / "game.json")


def utilities(game):
    return game.followers[0].model.utility(every_set(len(game.sites)))


def every_key(vector, matrix, features, weights):
    """A game with each kind of key. The arguments dress plain values up."""
    v = np.arange(1, 5)
    return Game(
        sites=SITES,
        site_details={"label": vector(list("ABCD")), "rewardable": vector(v > 1)},
        follower={
            "utility": vector(v / 3),
            "interaction": matrix(np.arange(16).reshape(4, 4) / 20),
            "features": features(np.array([v, v**2])),
            "feature_names": ["shade", "water"],
            "feature_weights": weights([0.1, -0.2]),
            "reward_weight": vector(v / 5),
        },
        target={"visit_rates": vector(v / 10)},
        constraints=[{"weights": vector(v), "upper": 8}],
        rewards={
            "lower": vector(-v),
            "upper": vector(v * 4),
            "initial": vector(v / 2),
            "constraints": [{"weights": vector(v + 1), "upper": 30}],
        },
        leader={"values": vector(v - 2), "pays": vector(v / 7), "cost": vector(v / 9)},
    )


@pytest.mark.parametrize("seed", range(8))
def test_every_key_is_matched_by_label(seed, tmp_path):
    def mixed(table):
        return table.sample(frac=1, random_state=rng)

    rng, names = np.random.default_rng(seed), ["shade", "water"]
    form = [lambda x: x, dict, pd.Series.to_frame, lambda x: x.to_frame().T][seed % 4]
    turned = [np.transpose, lambda x: x, lambda x: [x[name] for name in names], dict][seed // 2]
    game = every_key(
        lambda v: form(mixed(pd.Series(v, SITES))),
        lambda m: mixed(mixed(pd.DataFrame(m, SITES, SITES)).T).T,
        lambda f: turned(mixed(mixed(pd.DataFrame(f, names, SITES)).T)),
        lambda w: pd.Series(w, names)[::-1],
    )
    plain = every_key(*[lambda x: x] * 4).to_dict()
    assert game.to_dict() == plain
    assert reopened(game, tmp_path).to_dict() == plain | {"description": "again"}


def test_the_patrol_goes_to_the_site_that_is_named():
    utility = pd.Series({"d": 3.0, "c": -4, "b": -4, "a": -4})
    game = Game(
        sites=SITES,
        follower={"utility": utility, "reward_weight": -1},
        rewards={"total": {"upper": 2}},
    )
    solution = qrgame.solve(game, "zero-sum", sampler="exact")
    assert solution.rewards == pytest.approx([0, 0, 0, 2], abs=1e-3)


def test_numbers_as_names_and_pandas_own_numbering():
    table = pd.DataFrame({"site": SITES, "utility": [1.0, 2, 3, 4]})
    game = Game(sites=table.site, follower={"utility": table.utility})
    assert game.followers[0].model.linear.tolist() == [1, 2, 3, 4]
    game = Game(sites=np.array([3, 2, 1, 0]), follower={"utility": table.utility})
    assert game.followers[0].model.linear.tolist() == [4, 3, 2, 1]
    with pytest.raises(InputError, match="unknown site '0'"):
        Game(sites=range(1, 5), follower={"utility": table.utility})


@pytest.mark.parametrize("dtype", ["float64", "Float64"])
def test_details_and_sizes_from_pandas(dtype):
    details = pd.DataFrame({"latitude": [4, np.nan, 2, 1]}, index=SITES[::-1], dtype=dtype)
    sizes = pd.Series([2, 2, 2, 1]).value_counts()
    game = Game(sites=SITES, site_details=details, follower={"sizes": sizes})
    assert game.details.latitude == [1, 2, None, 4]
    assert qrgame.evaluate(game).visit_rates.sum() == pytest.approx(1.75)


MATRIX = np.array([[0, 2, 0, 0], [0, 0, 0, -1], [0.5, 0, 0, 0], [0, 0, 0, 0]])
ROWS = [("a", "b", 2), ("b", "d", -1), ("c", "a", 0.5)]


@pytest.mark.parametrize("key", ["interaction", "pairs"])
@pytest.mark.parametrize(
    "couplings",
    [
        sparse.csr_array(MATRIX),
        sparse.coo_matrix(MATRIX),
        sparse.dok_array(MATRIX),
        {row[:2]: row[2] for row in ROWS},
        pd.DataFrame(ROWS).set_index([0, 1])[2],
        nx.Graph([(i, j, {"weight": w}) for i, j, w in ROWS]),
        nx.MultiDiGraph([("a", "b", {}), *((i, j, {"weight": w - (w == 2)}) for i, j, w in ROWS)]),
    ],
    ids=lambda given: type(given).__name__,
)
def test_couplings_in_sparse_forms(key, couplings, tmp_path):
    game, x = Game(sites=SITES, follower={key: couplings}), every_set(4)
    assert utilities(reopened(game, tmp_path)) == pytest.approx(((x @ MATRIX) * x).sum(axis=1))


def test_sparse_parts_add_to_the_rest():
    dense = {"interaction": MATRIX + np.diag([1, 0, 2, 0]), "features": np.eye(2, 4)}
    rest = {"utility": {"d": 1, "c": 2, "b": 3, "a": 4}, "feature_weights": [3, -1]}
    rest["pairs"] = pd.DataFrame(ROWS)
    thin = {key: sparse.csr_array(value) for key, value in dense.items()}
    one, other = (Game(sites=SITES, follower=each | rest) for each in (dense, thin))
    assert utilities(one) == pytest.approx(utilities(other))


def test_a_large_sparse_matrix_stays_sparse():
    size = 10_000
    follower = {"interaction": sparse.eye_array(size, k=1), "features": sparse.eye_array(size)}
    tracemalloc.start()
    game = Game(sites=range(size), follower=follower | {"feature_weights": np.ones(size)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and len(game.graph.pairs) == size - 1


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
def test_a_dimod_model_gives_its_boltzmann_distribution(vartype, tmp_path):
    bqm = dimod.generators.gnp_random_bqm(SITES[::-1], 0.8, vartype, random_state=1)
    states = dimod.ExactSolver().sample(bqm)
    log_z = logsumexp(-states.record.energy)
    chances = np.exp(-states.record.energy - log_z)
    rates = dict(zip(states.variables, chances @ (states.record.sample == 1), strict=True))
    assert qrgame.evaluate(bqm).log_partition == pytest.approx(log_z)
    games = [Game(sites=SITES, follower=each) for each in (bqm, {"interaction": bqm})]
    for game in bqm, *(reopened(each, tmp_path) for each in games):
        assert dict(qrgame.evaluate(game).to_frame().visit_rates) == pytest.approx(rates)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiDiGraph])
def test_a_network_as_a_route(kind, tmp_path):
    network, ends = kind(nx.grid_2d_graph(2, 3)), ((0, 0), (1, 2))
    route = {"links": network, "from": ends[0], "to": ends[1]}
    utility = {edge: -0.1 * k for k, edge in enumerate(network.to_directed().edges)}
    game = reopened(Game(route=route, follower={"utility": utility}), tmp_path)
    paths = nx.all_simple_edge_paths(network, *ends)
    expected = sorted(sum(utility[edge] for edge in path) for path in paths)
    allowed = game.constraints.allow(every_set(len(utility)))
    assert sorted(utilities(game)[allowed]) == pytest.approx(expected)


def test_links_are_matched_to_sites_by_name():
    network = nx.DiGraph([(1, 2, {"site": "b"}), (0, 1, {"site": "a"})])
    table = pd.DataFrame({"tail": [1, 0], "head": [2, 1]}, index=["b", "a"])
    for links in network, table, {"b": (1, 2), "a": (0, 1)}, np.array([[0, 1], [1, 2]]):
        game = Game(sites=["a", "b"], follower={}, route={"links": links, "from": 0, "to": 2})
        assert game.to_dict()["route"]["links"] == [("0", "1"), ("1", "2")]


def test_a_node_is_the_same_as_a_float():
    roads = nx.DiGraph([(0, 1), (1, 2), (0.0, 2.0)])
    for links in roads, [(0, 1), (1, 2), (0.0, np.float32(2))]:
        sites = {} if links is roads else {"sites": list("abc")}
        game = Game(**sites, follower={}, route={"links": links, "from": 0.0, "to": 2})
        assert game.constraints.allow(every_set(3)).sum() == 2


def test_undirected_edges_are_not_read_as_one_way():
    edges = nx.cycle_graph(3).edges
    with pytest.raises(InputError, match=r"route\.links: an undirected graph's edges"):
        Game(sites=edges, follower={}, route={"links": edges, "from": 0, "to": 2})


def trips_of(trips, nodes=(1, 2, 3, 10)):
    links = list(pairwise(nodes))
    keys = {"sites": range(len(links)), "route": {"links": links, "trips": trips}}
    return schema.check_spec(keys).route.trips


def test_trips_in_every_form():
    rows, nodes = [("1", "10", 5.0), ("2", "3", 2.5)], [1, 2, 3, 10]
    matrix = np.zeros((4, 4))
    matrix[[0, 1], [3, 2]] = 5, 2.5
    table = pd.DataFrame(rows, columns=["from", "to", "demand"])
    for form in (
        np.array(rows, dtype=float),
        table.iloc[:, ::-1],
        table.set_axis(["origin", "destination", "cars"], axis=1),
        table.set_index(["from", "to"]).demand,
        table.pivot(index="from", columns="to", values="demand"),
        matrix,
        sparse.csr_array(matrix),
        pd.DataFrame(matrix, nodes, nodes).iloc[:, ::-1],
    ):
        assert trips_of(form) == rows
    with pytest.raises(InputError, match=r"route\.trips: give a list"):  # rows, or a matrix?
        trips_of(np.ones((3, 3)), nodes=(0, 1, 2))


def test_no_name_carries_terminal_codes():
    red = "\x1b[31mred\x1b[0m\x07\x9b"
    game = Game(
        sites=[red, "b"],
        description=red,
        site_details={"label": [red, ""]},
        follower={"name": red, "utility": {red: 1, "b": 2}, "pairs": [(red, "b", 1)]},
        rewards={"on": "terms", "terms": [{"name": red, "sites": [red]}], "upper": {red: 1}},
    )
    assert game.sites == ("red", "b") and "\\u" not in json.dumps(game.to_dict())


def test_infinite_bounds_survive_a_file(tmp_path):
    free = {"lower": -np.inf, "upper": np.inf}
    game = Game(
        **BASE,
        constraints=[{"weights": {"a": 1}} | free, {"weights": {"b": 1}} | free | {"upper": 0}],
        rewards=free | {"total": free, "payout": {"upper": np.inf}},
    )
    game = reopened(game, tmp_path)
    assert game.constraints.weights.tolist() == [[0, 1, 0, 0]] and game.rewards.payout == np.inf
    assert (game.rewards.limits.lower == -np.inf).all()
    assert (game.rewards.limits.upper == np.inf).all()
    with pytest.raises(InputError, match="rewards"):
        qrgame.solve(game, "zero-sum", sampler="exact")


def test_rewards_in_every_form():
    game = Game(**BASE, target={"utility": 0}, rewards={"upper": 9})
    forms = {"b": 2}, pd.Series([0, 0, 2, 0], SITES[::-1]), sparse.csr_array([[0, 2, 0, 0]])
    assert all(game.rewards.flat(form).tolist() == [0, 2, 0, 0] for form in forms)
    solution = qrgame.solve(game, sampler="exact")
    assert (game.rewards.flat(solution) == solution.rewards).all()
    assert (game.replace(rewards={"initial": solution}).rewards.present == solution.rewards).all()

    pairs = game.replace(rewards={"on": "pairs", "upper": pd.DataFrame(MATRIX**2, SITES, SITES)})
    frame = pd.DataFrame(MATRIX, SITES, SITES).iloc[::-1, [2, 0, 3, 1]]
    for form in frame, frame.stack(), sparse.csr_array(MATRIX), {r[:2]: r[2] for r in ROWS}:
        assert (pairs.rewards.flat(form) == MATRIX.ravel()).all()

    terms = [{"name": "x", "sites": pd.Index(["a"])}, {"name": "y", "sites": pd.Series({"b": 2})}]
    game = game.replace(rewards={"on": "terms", "terms": terms, "upper": {"y": 1, "x": 5}})
    assert game.rewards.limits.upper.tolist() == [5, 1]
    assert game.rewards.flat({"y": 3}).tolist() == [0, 3]


@pytest.mark.parametrize(
    ("follower", "message"),
    [
        ({"utility": {"a": 1, "b": 2, "c": 3}}, "follower.utility: has no value for 'd'"),
        ({"utility": pd.Series(1, [*SITES, "dd"])}, "utility: unknown site 'dd'; did you mean 'd'"),
        ({"utility": pd.Series(1, [*SITES, "a"])}, "utility: the site 'a' is given twice"),
        ({"utility": pd.Series([1, 2, 3, None], SITES)}, "follower.utility: holds nan"),
        ({"utility": pd.DataFrame(0, SITES, ["x", "y"])}, "utility: pick one column of 'x', 'y'"),
        ({"reward_weight": {"a": 1}}, "follower.reward_weight: has no value for 'b', 'c'"),
        ({"interaction": pd.DataFrame(0, SITES, SITES[1:])}, "follower.interaction: has no value"),
        ({"interaction": sparse.eye_array(3)}, "follower.interaction: needs 4 rows and columns"),
        ({"interaction": nx.path_graph("az")}, "follower.interaction: unknown site 'z'"),
        ({"interaction": {"a": 1}}, "follower.interaction: each key must be a pair"),
        ({"features": [[1, 2, 3, 4]], "feature_weights": {"x": 1}}, "the features need names"),
        ({"utility": pd.Series([1, 2])}, "follower.utility: needs 4 values, not 2"),
        ({"interaction": [pd.Series(1, SITES)] * 4}, "interaction: a list's rows have no labels"),
        ({"pairs": pd.DataFrame(0, SITES, SITES)}, "follower.pairs: a matrix .* `interaction`"),
        ({"sizes": {9: 1}}, "follower.sizes: unknown size '9'"),
    ],
)
def test_a_bad_label_is_named(follower, message):
    with pytest.raises(InputError, match=message):
        Game(sites=SITES, follower=follower)


def test_nonsense_under_any_key_is_an_input_error():
    nonsense = [None, "x", 3, -np.inf, [], [[]], [3], {}, {"a": "x"}, {"a": [1]}, {1, 2}, object()]
    nonsense += [pd.NA, pd.Series([1, 2, 3, None], SITES, "Int64"), np.eye(4)]
    nonsense += [pd.Series(), pd.DataFrame(), nx.Graph(), sparse.eye_array(2), np.zeros((4, 0))]
    whole = every_key(*[lambda x: x] * 4).to_dict()
    whole["route"] = {"links": [[0, 1], [1, 2], [0, 2], [2, 0]], "from": 0, "to": 2}
    sections = {"follower": keys.FollowerKeys, "rewards": keys.RewardsKeys}
    sections |= {"leader": keys.LeaderKeys, "route": keys.RouteKeys, "target": keys.TargetKeys}
    refused = 0
    for value in nonsense:
        changes = [{key: value} for key in get_type_hints(keys.GameKeys)]
        for name, section in sections.items():
            changes += [{name: whole[name] | {key: value}} for key in get_type_hints(section)]
        for change in changes:
            try:
                json.dumps(Game(**whole | change).to_dict(), allow_nan=False)
            except InputError:
                refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    "name", ["Game", "Follower", "Target", "Term", "Rewards", "Leader", "Route"]
)
def test_an_editor_sees_the_real_keys(name):
    fields = getattr(schema, f"{name}Spec").model_fields
    typed = set(get_type_hints(getattr(keys, f"{name}Keys"))) - {"custom_constraints"}
    assert typed == {field.alias or key for key, field in fields.items()}


def test_other_libraries_are_imported_only_by_their_users(unshifted):
    program = """
import sys, qrgame
assert "numpy" not in sys.modules
game = qrgame.Game(sites=["a"], follower={"utility": {"a": 1}, "reward_weight": 1})
qrgame.evaluate(game, {"a": 1})._repr_html_()
assert not {"pandas", "networkx", "dimod", "pyomo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
