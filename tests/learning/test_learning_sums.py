"""Sums over many reward schemes, and the likelihood built on them, against brute force."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from qrgame.game.choice import Graph
from qrgame.game.records import Records
from qrgame.learning.data import Frame
from qrgame.learning.likelihood import Form, Likelihood
from qrgame.learning.outlook import drift
from qrgame.learning.priors import SitePrior, all_pairs, pairs_with_evidence
from qrgame.learning.sums import (
    Family,
    GivenSize,
    Independent,
    Listed,
    Parameters,
    Sampled,
    similar,
)
from qrgame.samplers.exact import ExactSampler
from qrgame.samplers.mcmc.perfect import PerfectSampler
from tests.support.truth import BruteForce, random_model

quick = settings(max_examples=15)


def family_of(seed, size, members, nonempty, density=0.6, strength=1.0, scale=1):
    rng, model = np.random.default_rng(seed), random_model(seed, size, density, strength)
    fields = model.linear + rng.normal(0, 0.4, (members, size))
    return Family(model.graph, nonempty), Parameters(scale * fields, scale * model.couplings)


def by_brute_force(family, at):
    truths = [BruteForce(family.model(row, at.couplings)) for row in at.fields]
    return np.array([[t.log_partition] for t in truths]), np.array([t.moments for t in truths])


@quick
@given(st.integers(0, 999), st.integers(1, 7), st.booleans(), st.sampled_from([1, 20]))
def test_exact_sums_match_brute_force(seed, size, nonempty, scale):
    counts = np.array([[1.0], [2], [5]])
    for density in (0.6, 0):
        family, at = family_of(seed, size, 3, nonempty, density, scale=scale)
        logs, moments = by_brute_force(family, at)
        found = (Listed(family) if density else Independent(nonempty))(at)
        visits, pairs = found.expected(counts)
        assert found.log_partitions == pytest.approx(logs, abs=1e-9)
        assert visits == pytest.approx(counts * moments[:, :size], abs=1e-9)
        assert pairs == pytest.approx(counts[:, 0] @ moments[:, size:], abs=1e-9)


@quick
@given(st.integers(0, 999), st.integers(1, 7), st.sampled_from([1, 10]))
def test_sums_for_each_size_match_brute_force(seed, size, scale):
    family, at = family_of(seed, size, 2, False, 0, scale=scale)
    counts, found = np.random.default_rng(seed).random((2, size + 1)), GivenSize(size)(at)
    for member, row in enumerate(at.fields):
        sets = BruteForce(family.model(row, at.couplings)).sets
        weights = np.exp(sets @ row) * (sets.sum(axis=1) == np.c_[: size + 1])
        totals = weights.sum(axis=1)
        assert found.log_partitions[member] == pytest.approx(np.log(totals), abs=1e-9)
        assert found.expected(counts)[0][member] == pytest.approx(
            counts[member] / totals @ weights @ sets
        )


@pytest.mark.parametrize("route", ["independent", "sized", "listed"])
def test_draws_follow_the_model(route):
    family, at = family_of(3, 4, 2, True, 0.9 * (route == "listed"))
    sums = {"independent": Independent(True), "sized": GivenSize(3), "listed": Listed(family)}
    count, truth = 20_000, BruteForce(family.model(at.fields[1], at.couplings))
    sets = sums[route].draw(at, np.full(count, 1), np.full(count, 2), np.random.default_rng(0))
    chances = truth.probabilities * (truth.sets.sum(axis=1) == 2 if route == "sized" else 1)
    assert truth.counts(sets) / count == pytest.approx(chances / chances.sum(), abs=2 / count**0.5)


@pytest.mark.parametrize("sampler", [ExactSampler(), PerfectSampler()])
@pytest.mark.parametrize("members", [3, 100])
def test_a_sample_serves_nearby_points_and_similar_members(sampler, members):
    family, at = family_of(1, 5, members, True, strength=0.4)
    rng, effort, shares = np.random.default_rng(0), 20_000, np.full(members, 1 / members)
    sample = Sampled(
        family,
        at,
        similar(at.fields, np.full(5, 0.5)),
        shares=shares,
        sampler=sampler,
        effort=effort,
        rng=rng,
    )
    sample.match(at, by_brute_force(family, at)[0])
    moved = Parameters(*(part + rng.normal(0, 0.1, part.shape[-1]) for part in at))
    (logs, moments), found = by_brute_force(family, moved), sample(moved)
    visits, pairs = found.expected(shares[:, None])
    assert np.r_[visits.sum(axis=0), pairs] == pytest.approx(shares @ moments, abs=6 / effort**0.5)
    assert shares @ found.log_partitions == pytest.approx(shares @ logs, abs=4 / effort**0.5)


def test_small_samples_keep_the_response_of_far_members():
    size, members, rng = 60, 320, np.random.default_rng(0)
    family, shares = Family(Graph.joining(size, []), False), np.full(members, 1 / members)
    shifts = rng.normal(0, 0.4, (members, size))
    at, rates = Parameters(shifts - 2, np.zeros(0)), np.full(size, 0.12)
    groups = similar(at.fields, rates)
    sample = Sampled(
        family, at, groups, shares=shares, sampler=PerfectSampler(), effort=5000, rng=rng, far=True
    )
    visits, truth = sample(at).expected(shares[:, None])[0], 1 / (1 + np.exp(-at.fields))
    assert len(groups) <= members / 16
    assert np.sum(visits * shifts) == pytest.approx(np.sum(truth * shifts) / members, rel=0.05)


def test_only_similar_members_share_a_sample():
    shifts = np.random.default_rng(0).normal(0, 0.01, (64, 4)) + 3 * (np.arange(64) % 2)[:, None]
    groups = similar(shifts, np.full(4, 0.2))
    assert sorted(sorted(group) for group in groups) == [[*range(0, 64, 2)], [*range(1, 64, 2)]]


@quick
@given(st.integers(0, 999), st.sampled_from(["coupled", "types", "sized"]), st.booleans())
def test_the_gradient_matches_finite_differences(seed, name, responses):
    rng = np.random.default_rng(seed)
    periods, closed = rng.integers(3, size=60), np.eye(3, 4, dtype=bool) & (seed % 2 == 0)
    sets, visitors = (rng.random((60, 4)) < 0.5) & ~closed[periods], rng.integers(9, size=60)
    records = Records(
        sets, visitors=visitors, periods=periods, rewards=1 + rng.random((3, 4)), closed=closed
    )
    data = replace(Frame.of(records).view(records), multipliers=0.5 + rng.random(4))
    prior = SitePrior(data.frame, np.ones((4, 1)), rng.normal(size=(4, 2)))
    family = Family(
        all_pairs(4) if name == "coupled" else Graph.joining(4, []), data.frame.nonempty
    )
    form = Form(
        family,
        given_size=name == "sized",
        types=1 if name == "coupled" else 3,
        tastes=seed % 3 > 0,
        responses=responses,
        lasting=seed % 5 > 1,
        ridge=2.0,
    )
    sums = GivenSize(data.frame.largest) if name == "sized" else Listed(family)
    likelihood = Likelihood(data, prior, form)
    free = likelihood.scales(np.ones((likelihood.groups.labels.max() + 1, form.types))) > 0
    at, way = rng.normal(0, 0.5, (2, len(free))) * free
    up, down = (likelihood.loss(at + step * way, sums)[0] for step in (1e-5, -1e-5))
    assert likelihood.loss(at, sums)[1] @ way == pytest.approx((up - down) / 2e-5, abs=1e-4)


def test_drift_holds_the_next_value_and_follows_a_trend():
    rng, chance = np.random.default_rng(0), np.full(15, 1e-4)
    walks = rng.normal(0, 0.1, (600, 16)).cumsum(axis=1)
    told = np.array([drift(walk[:-1], chance)[:2] for walk in walks])
    assert 0.84 < np.mean(np.abs(walks[:, -1] - told[:, 0]) < 1.645 * told[:, 1]) < 0.97
    assert drift(0.05 * np.arange(15), chance).mean == pytest.approx(0.75, abs=0.03)


def test_the_site_prior_finds_the_feature_that_matters():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 3))
    utilities = -1 + features[:, 1] + rng.normal(0, 0.3, 400)
    frame = Frame.of(Records(rng.random((1000, 400)) < 1 / (1 + np.exp(-utilities))))
    prior = SitePrior(frame, np.ones((400, 1)), features)
    assert prior.feature_weights(utilities) == pytest.approx([0, 1, 0], abs=5 * 0.3 / 20)


def test_evidence_finds_partners_and_rivals_among_many_sites():
    rng = np.random.default_rng(0)
    sets = rng.random((3000, 300)) < 0.02
    sets[:, 7] |= sets[:, 250] & (rng.random(3000) < 0.5)
    sets[:, 20], sets[:, 30] = rng.integers(5, size=3000) == np.c_[[0, 1]]
    pairs = pairs_with_evidence(sparse.csr_array(sets).astype(float)).pairs.tolist()
    assert [7, 250] in pairs
    assert [20, 30] in pairs
    assert len(pairs) < 100
