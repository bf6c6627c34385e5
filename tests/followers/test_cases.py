"""Demand tables and given sizes, through the public calls, against lists of every set."""

import json

import numpy as np
import pytest

import qrgame
from qrgame.runtime.errors import InputError, NoAllowedSet, OutOfReach
from qrgame.samplers.exact import ExactSampler
from qrgame.samplers.mcmc.perfect import PerfectSampler
from qrgame.samplers.reweighting import Reweighted, covariance_product
from qrgame.samplers.selection import resolve
from tests.support.frequencies import FALSE_ALARM, frequency_p_value
from tests.support.networks import ListedTrips, random_trips, street_grid
from tests.support.truth import BruteForce, random_model, reference

rng = np.random.default_rng
LINE = {
    "sites": ["ab", "bc", "ac"],
    "follower": {"utility": -1, "reward_weight": -1},
}
LINKS = [["a", "b"], ["b", "c"], ["a", "c"]]


def town(side=4, **keys):
    """Made-up demand between every two crossings of a two-way grid."""
    route = street_grid(side, two_way=True)
    demand = rng(0).lognormal(size=(side**2,) * 2) * (1 - np.eye(side**2))
    return qrgame.Game(
        sites=range(len(route.tails)),
        route={"links": np.c_[route.tails, route.heads], "trips": demand},
        follower={"utility": -rng(1).uniform(1.2, 2, len(route.tails)), "reward_weight": -3},
        **{"rewards": {"upper": 1, "total": {"upper": 6}}} | keys,
    )


def test_demand_tables_match_their_listed_paths():
    for seed in range(60):
        keys = random_trips(seed, spread=[1, 1, 30, 1000][seed % 4])
        game, truth = qrgame.Game(**keys), ListedTrips(keys)
        found = qrgame.evaluate(game, sampler="exact")
        assert found.log_partition == pytest.approx(truth.log_partition, rel=1e-12, abs=1e-12)
        assert found.visit_rates == pytest.approx(truth.moments, abs=1e-11)
        assert game.constraints.allow(truth.sets).all()
        if seed < 20:
            sets = qrgame.sample(game, 2000, sampler="exact", seed=seed).sets
            assert frequency_p_value(truth, sets) > FALSE_ALARM


def test_sizes_with_rows_and_couplings_match_brute_force():
    for seed in range(60):
        model = random_model(seed, 3 + seed % 7, density=seed % 3 / 2, strength=1 + 50 * (seed % 2))
        random = rng(seed)
        weights, sizes = random.integers(0, 3, model.size), random.random(model.size) < 0.6
        sizes[random.integers(model.size)] = True
        pairs = [
            [*map(str, ends), j] for ends, j in zip(model.graph.pairs, model.couplings, strict=True)
        ]
        game = qrgame.Game(
            sites=range(model.size),
            follower={"utility": model.linear, "pairs": pairs, "sizes": 1.0 * sizes},
            constraints=[
                {"weights": weights, "upper": max(weights.sum() - 2, 2)},
                {"weights": {"0": 1}, "upper": seed % 2},
            ],
        )
        truths = [BruteForce(each.model) for each in game.followers]
        if not all(len(each.sets) for each in truths):
            with pytest.raises(NoAllowedSet, match="sizes: no set of size"):
                qrgame.evaluate(game, sampler="exact")
            continue
        shares = np.array([each.share for each in game.followers])
        found = resolve("exact").estimate(game.types[0].model, 1, rng(0))
        assert found.log_partition == pytest.approx(shares @ [t.log_partition for t in truths])
        assert found.moments == pytest.approx(shares @ [t.moments for t in truths], abs=1e-11)


@pytest.mark.parametrize("sampler", ["exact", "perfect", "xor"])
def test_types_trips_and_sizes_together(sampler):
    links = [*LINKS, ["c", "d"], ["b", "d"]]
    game = qrgame.Game(
        sites=["ab", "bc", "ac", "cd", "bd"],
        route={"links": links, "trips": [["a", "c", 3], ["b", "d", 1]]},
        followers=[{"share": 1, "sizes": [0, 1, 3]}, {"share": 1, "utility": -np.log(3)}],
    )
    long = (3 / 4 + 1 / 4) / 2  # the chance of two links, on either trip
    rates = [3 / 4 * long, long, 3 / 4 * (1 - long), long / 4, (1 - long) / 4]
    found = qrgame.evaluate(game, sampler=sampler)
    assert (abs(found.visit_rates - rates) <= 6 * found.visit_rate_errors + 1e-9).all()


def test_questions_about_whole_sets_keep_the_trips_apart():
    keys = random_trips(3)
    game, truth = qrgame.Game(**keys), ListedTrips(keys)
    found = qrgame.log_probability(game, truth.sets)
    assert np.exp(found.log_probability) == pytest.approx(truth.probabilities)
    best = qrgame.likeliest(game, 1).log_probability
    assert np.exp(best) == pytest.approx([truth.probabilities.max()])
    together = truth.sets.T * truth.probabilities @ truth.sets
    assert qrgame.pair_rates(game).pair_rates == pytest.approx(together, abs=1e-9)


def test_a_sample_of_many_trips_is_reweighted_within_each():
    model = town(3).types[0].model
    columns, direction = np.arange(model.size), rng(2).normal(size=model.size)

    def exact(step):
        moved = model.with_parameters(model.parameters + step * direction)
        return ExactSampler().estimate(moved, 1, rng(0))

    found = PerfectSampler().estimate(model, 65536, rng(3))
    near = Reweighted(found, columns)(0.3 * direction)
    assert near.moments == pytest.approx(exact(0.3).moments, abs=0.008)
    change = exact(0.3).log_partition - exact(0).log_partition
    assert near.log_partition_change == pytest.approx(change, abs=0.008)
    # With two or three draws a trip, an uncorrected covariance would be a third too small.
    truth = (exact(1e-6).moments - exact(0).moments) / 1e-6
    small = [PerfectSampler().estimate(model, 128, rng(seed)) for seed in range(150)]
    products = np.array([covariance_product(each, columns, direction)[0] for each in small])
    along = products @ direction
    assert abs(along.mean() - truth @ direction) < 5 * along.std() / np.sqrt(len(along))


def by_walks(game, kind, monkeypatch):
    """As on a city's network, where `exact` can neither search nor score."""

    def refuse(*_):
        raise OutOfReach("too wide")

    with monkeypatch.context() as patch:
        patch.setattr(ExactSampler, "cost", refuse)
        found = qrgame.solve(game, kind, sampler="perfect")
    assert found.gap_sampler == "perfect"
    return found


def test_patrols_by_walks_come_within_their_gap_bound_of_the_best(monkeypatch):
    game = town()
    best = qrgame.solve(game, "zero-sum", sampler="exact")
    found = by_walks(game, "zero-sum", monkeypatch)
    loss = qrgame.evaluate(game, found, "zero-sum", sampler="exact").objective - best.objective
    gain = best.initial_objective - best.objective
    assert loss <= found.gap_bound < 0.3 * gain and loss < 0.01 * gain


def test_tolls_by_walks_earn_nearly_the_most(monkeypatch):
    game = town(3, rewards={"upper": 0.6 * (np.arange(24) < 4)}, leader={"pays": -1})
    best = qrgame.solve(game, "payoff", sampler="exact")
    found = by_walks(game, "payoff", monkeypatch)
    assert qrgame.evaluate(game, found, "payoff", sampler="exact").objective > 0.99 * best.objective


def test_a_target_model_makes_the_same_trips():
    keys = random_trips(5)
    wanted = rng(5).uniform(0, 1, len(keys["sites"]))
    utility = keys["follower"]["utility"] - wanted
    game = qrgame.Game(**keys, target={"utility": utility}, rewards={"upper": 1})
    solution = qrgame.solve(game, "dm")
    assert solution.rates_wanted == pytest.approx(ListedTrips(keys, utility).moments)
    assert solution.objective == pytest.approx(0, abs=1e-4)


def test_the_crowd_is_the_total_demand_unless_it_is_given(tmp_path):
    trips = [["a", "c", 5], ["b", "c", 2], ["a", "c", 1], ["c", "c", 0]]
    qrgame.save_game(
        qrgame.Game(**LINE, route={"links": LINKS, "trips": trips}), tmp_path / "g.json"
    )
    game = qrgame.load_game(tmp_path / "g.json")
    assert game.crowd == 8 and [each.share for each in game.followers] == [0.75, 0.25]
    assert game.replace(route={"links": LINKS, "trips": trips[:2]}).crowd == 7
    assert game.replace(crowd=3).crowd == 3


@pytest.mark.parametrize("sampler", ["fastest", "xor"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trips": [["a", "c", 1], ["c", "a", 1]]}, "^route: no path leads from 'c' to 'a'$"),
        ({"trips": [["a", "c", 1], ["a", "z", 1]]}, r"trips\[1\]: no link touches the node 'z'"),
        ({"trips": [["a", "a", 1]]}, r"route.trips\[0\]: must differ"),
        ({"trips": [["a", "c", 0]]}, "route.trips: no trip has any demand"),
        (
            {
                "trips": [["a", "c", 1], ["a", "b", 1]],
                "constraints": [{"weights": [1, 1, 1], "lower": 2}],
            },
            "^route: no path leads from 'a' to 'b' and meets the constraints$",
        ),
        (
            {
                "follower": {"sizes": [0, 1, 1, 1]},
                "constraints": [{"weights": [1, 1, 1], "upper": 2}],
            },
            "^sizes: no set of size 3 meets the constraints$",
        ),
    ],
)
def test_a_case_with_no_set_is_named(keys, message, sampler):
    keys = LINE | keys
    if "trips" in keys:
        keys["route"] = {"links": LINKS, "trips": keys.pop("trips")}
    with pytest.raises(InputError, match=message):
        qrgame.evaluate(qrgame.Game(**keys), sampler=sampler)


def test_a_sampler_that_knows_no_cases_never_gets_them():
    model = qrgame.Game(**LINE | {"follower": {"sizes": [0, 1, 1]}}).types[0].model
    with pytest.raises(OutOfReach, match="gibbs takes one trip or size at a time"):
        qrgame.evaluate(model, sampler="gibbs")


def test_anaheim_has_its_reference_rates():
    expected = json.loads(reference("networks/expected.json").read_text())["anaheim.json"]
    found = qrgame.evaluate(qrgame.load_game(reference("networks/anaheim.json")), sampler="perfect")
    assert (
        abs(found.visit_rates - expected["visit_rates"]) < 6 * found.visit_rate_errors + 1e-3
    ).all()
    assert found.log_partition == pytest.approx(expected["log_partition"], abs=0.02)
