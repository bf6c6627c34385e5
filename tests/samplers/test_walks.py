"""Paths by rejection from walks, against lists of every path and against the diagram."""

import re
from dataclasses import replace

import numpy as np
import pytest

import qrgame
from qrgame.runtime.errors import NoAllowedSet, OutOfReach
from qrgame.samplers.exact import ExactSampler
from qrgame.samplers.mcmc import chains
from qrgame.samplers.mcmc.perfect import PerfectSampler
from tests.support.frequencies import FALSE_ALARM, assert_moments, frequency_p_value
from tests.support.networks import ListedTrips, on_route, random_trips, street_grid

PERFECT = PerfectSampler()
rng = np.random.default_rng


def model_of(keys):
    return qrgame.Game(**keys).types[0].model


def loopy_trips(seed):
    """Many walks loop, but their sum converges: a link costs more than the log of its exits."""
    keys = random_trips(seed)
    exits = np.bincount([tail for tail, _ in keys["route"]["links"]])
    heads = [head for _, head in keys["route"]["links"]]
    keys["follower"]["utility"] = -np.log(exits[heads]) - rng(seed).uniform(0.2, 0.6, len(heads))
    return keys


def assert_near(found, truth, draws):
    assert_moments(truth, found.moments, draws / 2)
    assert abs(found.log_partition - truth.log_partition) < 7 * found.log_partition_error + 1e-9


def test_draws_and_estimates_match_the_listed_paths():
    for seed in range(25):
        keys = loopy_trips(seed)
        model, truth = model_of(keys), ListedTrips(keys)
        assert frequency_p_value(truth, PERFECT.draw(model, 4000, rng(seed)).sets) > FALSE_ALARM
        assert_near(PERFECT.estimate(model, 8192, rng(seed)), truth, 8192)


def test_log_z_is_unbiased_with_fewer_draws_than_trips():
    """The log of a share that was counted in so few draws would be far off."""
    route = street_grid(4, two_way=True)
    keys = {
        "sites": range(48),
        "route": {"links": np.c_[route.tails, route.heads], "trips": 1 - np.eye(16)},
        "follower": {"utility": -0.9},
    }
    model = model_of(keys)
    truth = ExactSampler().estimate(model, 1, rng(0)).log_partition
    found = [PERFECT.estimate(model, 32, rng(seed)) for seed in range(200)]
    misses = np.array([each.log_partition - truth for each in found])
    assert abs(misses.mean()) < 4.5 * misses.std() / np.sqrt(len(misses)) < 0.05
    assert np.mean(abs(misses) < [2 * each.log_partition_error for each in found]) > 0.87


@pytest.mark.parametrize("scale", [300, 30_000])
def test_costs_too_large_for_plain_weights(scale):
    for seed in range(8):
        keys = loopy_trips(seed)
        keys["follower"]["utility"] = -scale * rng(seed).integers(1, 3, len(keys["sites"]))
        assert_near(PERFECT.estimate(model_of(keys), 2048, rng(seed)), ListedTrips(keys), 2048)


def test_rows_and_closed_links_are_met_in_several_batches(monkeypatch):
    monkeypatch.setattr(chains, "_KEPT_BYTES", 100_000)
    model = on_route(street_grid(4, two_way=True), spread=0)
    model = replace(model, parameters=np.full(48, -1.2), offset=2.0)
    weights = np.array([np.ones(48), np.arange(48) == 0])
    rows = replace(
        model.constraints, weights=weights, lower=np.array([8, 0]), upper=np.array([12, 0])
    )
    model = replace(model, constraints=rows)
    found = PERFECT.estimate(model, 8192, rng(0))
    assert len(found.sets) < 2000 and rows.allow(found.sets).all()
    assert_near(found, ExactSampler().estimate(model, 1, rng(0)), 8192)


@pytest.mark.parametrize(
    ("utility", "cause"), [(-0.3, "diverges"), (0, "diverges"), (800, "diverges")]
)
def test_a_refusal_says_why_and_its_advice_works(utility, cause):
    model = on_route(street_grid(14, two_way=True), spread=0)
    with pytest.raises(OutOfReach, match=cause) as refusal:
        PERFECT.estimate(model.with_parameters(model.parameters + utility), 256, rng(0))
    factor, cost = re.search(r"([\d.]+) times as large|lower by (\d+)", str(refusal.value)).groups()
    advised = utility * float(factor) if factor else utility - int(cost)
    found = PERFECT.estimate(model.with_parameters(model.parameters + advised), 256, rng(1))
    assert model.constraints.allow(found.sets).all()


def test_rows_that_no_walk_meets_are_refused_and_a_cut_trip_is_named():
    links = ["ab", "bc", "cd"]
    keys = {
        "sites": links,
        "route": {"links": [list(link) for link in links], "trips": [["a", "b", 9], ["a", "d", 1]]},
        "follower": {"utility": -1},
    }
    short = model_of(keys | {"constraints": [{"weights": [1, 1, 1], "upper": 2}]})
    with pytest.raises(OutOfReach, match=r"from 'a' to 'd' avoid loops and meet the constraints$"):
        PERFECT.estimate(short, 128, rng(0))
    cut = model_of(keys | {"constraints": [{"weights": [0, 1, 0], "upper": 0}]})
    with pytest.raises(NoAllowedSet, match="route: no path leads from 'a' to 'd' and meets"):
        PERFECT.estimate(cut, 4096, rng(0))


def test_coupled_links_are_refused():
    keys = loopy_trips(0)
    keys["follower"]["pairs"] = [["link 0", "link 1", 0.5]]
    with pytest.raises(OutOfReach, match="no links are coupled"):
        PERFECT.cost(model_of(keys), rng(0))
