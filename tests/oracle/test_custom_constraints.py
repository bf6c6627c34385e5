"""The caller's own Pyomo constraints, against routes found by depth-first search."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.optimize import milp

import qrgame
from qrgame import ChoiceModel, Constraints, Game, NoAllowedSet, Solver, XorSampler
from qrgame.oracle.presolve import ALLOWED, FORBIDDEN, UNDECIDED
from qrgame.oracle.queries import Oracle, fingerprint
from tests.leader.test_solve import Truth
from tests.support.frequencies import FALSE_ALARM, frequency_p_value
from tests.support.pools import as_keys, check_pool, listed
from tests.support.truth import BruteForce, every_set

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/routes.py"))


def can_be_driven(roads):
    trips = set()

    def drive(place, visited, hours):
        trips.add(visited)
        for (start, end), length in roads.items():
            if start == place and end not in visited and hours + length <= EXAMPLE["HOURS"] + 1e-9:
                drive(end, visited | {end}, hours + length)

    drive(EXAMPLE["HOME"], frozenset(), 0)
    return lambda x: x.any() and frozenset(np.flatnonzero(x).tolist()) in trips


def test_the_route_example_matches_brute_force():
    game, roads = EXAMPLE["route_game"](8)
    sampler, allowed = XorSampler(), can_be_driven(roads)
    solution = qrgame.solve(game, sampler=qrgame.resolve("fastest", sampler))
    Truth(game, "dm", allowed).check(solution)
    assert (solution.sampler, solution.gap_sampler) == ("xor", "xor")
    # Most sets have several routes, and none may count twice.
    truth = BruteForce(game.followers[0].model, allowed)
    assert frequency_p_value(truth, qrgame.sample(game, 3000, sampler=sampler).sets) > FALSE_ALARM


@pytest.mark.parametrize("seed", range(3))
def test_hashed_queries_list_the_pool_that_brute_force_does(seed):
    game, roads = EXAMPLE["route_game"](7, seed)
    model, allowed = game.followers[0].model, can_be_driven(roads)
    check_pool(model, seed, Solver(), allowed=allowed)


def even_count(block):
    block.half = pyo.Var(domain=pyo.NonNegativeIntegers)
    block.spare = pyo.Var(domain=pyo.Binary)
    block.even = pyo.Constraint(expr=sum(block.x.values()) == 2 * block.half)
    block.idle = pyo.Constraint(expr=block.spare <= block.x[0])


def test_a_family_too_large_to_list(monkeypatch):
    monkeypatch.setattr("qrgame.samplers.xor.listing.MOST_PROVED", 5)
    monkeypatch.setattr("qrgame.samplers.xor.listing._MOST_REACHED", 5)
    monkeypatch.setattr("qrgame.samplers.xor.listing.SITES_TESTED_IN_FULL", 0)
    follower = {"utility": np.linspace(-1, 1, 7)}
    game = Game(sites=list("abcdefg"), follower=follower, custom_constraints=even_count)
    truth = BruteForce(game.followers[0].model, lambda x: x.sum() % 2 == 0)
    result = qrgame.evaluate(game, effort=100)
    assert abs(result.log_partition - truth.log_partition) < 4 * result.log_partition_error
    assert result.visit_rates == pytest.approx(truth.visit_rates, abs=4 * 0.5 / np.sqrt(126))


def test_custom_constraints_that_allow_nothing():
    def impossible(block):
        block.rule = pyo.Constraint(expr=sum(block.x.values()) >= 3)

    with pytest.raises(NoAllowedSet):
        qrgame.sample(Game(sites=["a", "b"], follower={}, custom_constraints=impossible), 1)


def random_block(seed):
    """Rows over 5 sites, two integers and two reals, and the sets they allow by SciPy's MILP."""
    rng = np.random.default_rng(seed)
    weights = rng.integers(-3, 4, (4, 9)) * (rng.random((4, 9)) < 0.5)
    weights[:, 5 + seed % 4] = rng.choice([-2, 1], 4)
    centre = weights @ rng.integers(2, size=9)
    lower, upper = centre - rng.choice([0, 1, np.inf], 4), centre + rng.choice([0, 0.5, 2], 4)
    bounds = np.array([[0, 1], [-2, rng.choice([3, np.inf])], [0, 1.5], [-np.inf, np.inf]])

    def custom(block):
        block.v = pyo.Var(range(4), bounds=lambda _, k: tuple(bounds[k]))
        block.v[0].domain = block.v[1].domain = pyo.Integers
        block.rules = pyo.ConstraintList()
        for row, low, high in zip(weights.tolist(), lower, upper, strict=True):
            terms = zip(row, [*block.x.values(), *block.v.values()], strict=True)
            block.rules.add((low, sum(weight * each for weight, each in terms), high))

    def allowed(x):
        box = np.r_[x, bounds[:, 0]], np.r_[x, bounds[:, 1]]
        rows, options = (weights, lower, upper), {"presolve": False}
        whole = np.arange(9) < 7
        return milp(
            [0] * 9, integrality=whole, bounds=box, constraints=rows, options=options
        ).success

    return custom, allowed


def oracle_for(custom, size):
    rules = replace(Constraints.none(size), custom=custom)
    return Oracle(Solver(), ChoiceModel.from_terms(np.zeros(size), constraints=rules))


def test_membership_matches_an_independent_milp():
    sets, verdicts = every_set(5), []
    for seed in range(40):
        custom, allowed = random_block(seed)
        oracle = oracle_for(custom, 5)
        assert list(oracle.allow(sets)) == [allowed(x) for x in sets]
        verdicts += list(oracle.presolve(sets))
    assert set(verdicts) == {FORBIDDEN, ALLOWED, UNDECIDED}


def test_thousands_of_allowed_sets_are_solved_to_convergence():
    rng = np.random.default_rng(0)
    game = Game(
        sites=list("abcdefghijklm"),
        follower={"utility": rng.normal(0, 1, 13), "reward_weight": 0.2},
        target={"utility": 0},
        rewards={"upper": 15, "total": {"upper": 30}},
        custom_constraints=even_count,
    )
    solution = qrgame.solve(game)
    assert solution.status == "converged"
    Truth(game, "dm", lambda x: x.sum() % 2 == 0).check(solution)


def test_a_dense_family_past_listing_is_left_to_rejection():
    utility = np.linspace(-2, 1, 22)
    follower, names = {"utility": utility}, list(map(str, range(22)))
    result = qrgame.evaluate(Game(sites=names, follower=follower, custom_constraints=even_count))
    truth = np.log((np.prod(1 + np.exp(utility)) + np.prod(1 - np.exp(utility))) / 2)
    assert abs(result.log_partition - truth) < 4 * result.log_partition_error < 0.1


def test_the_fingerprint_follows_what_is_built():
    def capped(most):
        def custom(block):
            block.rule = pyo.Constraint(expr=sum(block.x.values()) <= most)

        return fingerprint(replace(Constraints.none(3), custom=custom))

    assert capped(2) == capped(2.0) != capped(1)


@pytest.mark.parametrize("fault", ["square", "goal", "gapped"])
def test_what_no_solver_can_be_trusted_with_is_named(fault):
    def custom(block):
        block.a, block.b = pyo.Var(bounds=(0, 1)), pyo.Var(bounds=(0, 1))
        if fault == "square":
            block.square = pyo.Constraint(expr=block.a * block.b <= block.x[0])
        elif fault == "goal":
            block.goal = pyo.Objective(expr=block.a)
        else:
            block.gapped = pyo.Var(within=pyo.RangeSet(0, 10, 5))
            block.rule = pyo.Constraint(expr=block.gapped == block.x[0])

    with pytest.raises(qrgame.InputError, match=f"custom.{fault}"):
        qrgame.sample(Game(sites=["a", "b"], follower={}, custom_constraints=custom), 1)


def fixed_parts(block):
    block.v = pyo.Var(bounds=(0, 5))
    block.v.fix(1)
    block.x[3].fix(1)
    block.x[2].setub(0)
    block.rule = pyo.Constraint(expr=block.v * block.x[0] + block.x[1] + block.x[3] <= 2)


def named_parts(block):
    block.most = pyo.Param(initialize=2, mutable=True)
    block.count = pyo.Expression(expr=sum(block.x.values()))
    block.inner = pyo.Block([0, 1])
    block.inner[0].rule = pyo.Constraint(expr=(block.most - 1, block.count, block.most))
    block.inner[1].rule = pyo.Constraint(expr=block.count == 0)
    block.inner[1].deactivate()
    block.action = pyo.BuildAction(rule=lambda _: None)
    block.goals = pyo.Objective([0], rule=lambda *_: block.count)
    block.goals[0].deactivate()


def idle_rows(block):
    block.zero, block.unused = pyo.Param(initialize=0, mutable=True), pyo.Var()
    block.off = pyo.Constraint(expr=block.x[0] == 1)
    block.off.deactivate()
    block.true = pyo.Constraint(rule=lambda _: pyo.Constraint.Feasible)
    block.empty = pyo.Constraint(expr=block.zero * block.unused + block.x[0] - block.x[0] <= 1)
    block.free = pyo.Constraint(expr=(None, block.x[1], np.inf))


def piecewise(block):
    block.count, block.cost = pyo.Var(bounds=(0, 4)), pyo.Var(bounds=(None, 1))
    block.rule = pyo.Constraint(expr=block.count == sum(block.x.values()))
    shape = {"pw_pts": [0, 2, 4], "f_rule": [0, 2, 0], "pw_constr_type": "EQ", "pw_repn": "CC"}
    block.curve = pyo.Piecewise(block.cost, block.count, **shape)


def rounded_bound(block):
    block.count = pyo.Var(domain=pyo.Integers, bounds=(0, 0.3 / 0.1))
    block.rule = pyo.Constraint(expr=block.count == sum(block.x.values()))


def rounded_weight(block):
    block.v = pyo.Var(bounds=(0, 1))
    block.rule = pyo.Constraint(expr=np.cos(np.pi / 2) * block.x[0] + block.v + block.x[1] <= 0)


def fading_weights(block):
    block.noise = pyo.Var(bounds=(None, 0.5))
    heard = sum(np.exp(-3.0 * k**2) * site for k, site in block.x.items())
    block.rule = pyo.Constraint(expr=block.noise == heard)


def runaway_bounds(block):
    block.a, block.b = pyo.Var(bounds=(0, None)), pyo.Var(bounds=(0, None))
    block.one = pyo.Constraint(expr=block.a >= 2 * block.b + block.x[0])
    block.other = pyo.Constraint(expr=block.b >= 2 * block.a)


def vast_bounds(block):
    block.a, block.b = pyo.Var(bounds=(-1e18, 1e18)), pyo.Var(bounds=(-1e18, 1e18))
    block.one = pyo.Constraint(expr=block.a >= block.b + block.x[0])
    block.other = pyo.Constraint(expr=block.b >= block.a)


def big_m_on(domain):
    def big_m(block):
        block.load, block.open = pyo.Var(), pyo.Var(domain=domain)
        block.needs = pyo.Constraint(expr=block.load >= block.x[0])
        block.opens = pyo.Constraint(expr=block.load <= 1e9 * block.open)
        block.staffed = pyo.Constraint(expr=block.open <= block.x[1])

    return big_m


def big_m_on_a_copy(block):
    big_m_on(pyo.Reals)(block)
    block.copy = pyo.Constraint(expr=block.open == block.x[1])


def big_m_that_shuts(block):
    block.load = pyo.Var()
    block.needs = pyo.Constraint(expr=block.load >= 1e-3 * block.x[0])
    block.shuts = pyo.Constraint(expr=block.load <= 1e9 * (1 - block.x[1]))


def vast_sum(block):
    block.total = pyo.Var(bounds=(None, 1e12))
    block.rule = pyo.Constraint(expr=block.total == 1e12 * block.x[0] + block.x[1])


def large_sums(block):
    block.rule = pyo.Constraint(expr=50_000_001 * block.x[0] + 5e7 * block.x[1] <= 1e8)


def wide_reals(block):
    block.a, block.b = pyo.Var(bounds=(0, 1)), pyo.Var(bounds=(0.5, 1))
    block.wide = pyo.Constraint(expr=1e9 * block.a + block.b <= block.x[0])


BLOCKS = [
    (fixed_parts, lambda x: x[3] and not x[2] and not (x[0] and x[1])),
    (named_parts, lambda x: 1 <= x.sum() <= 2),
    (idle_rows, lambda x: True),
    (piecewise, lambda x: x.sum() != 2),
    (rounded_bound, lambda x: x.sum() <= 3),
    (rounded_weight, lambda x: not x[1]),
    (fading_weights, lambda x: not x[0]),
    (runaway_bounds, lambda x: not x[0]),
    (vast_bounds, lambda x: not x[0]),
    (big_m_on(pyo.UnitInterval), lambda x: x[0] <= x[1]),
    (big_m_on(pyo.NonNegativeIntegers), lambda x: x[0] <= x[1]),
    (big_m_on_a_copy, lambda x: x[0] <= x[1]),
    (big_m_that_shuts, lambda x: not (x[0] and x[1])),
    (vast_sum, lambda x: not (x[0] and x[1])),
    (large_sums, lambda x: not (x[0] and x[1])),
    (wide_reals, lambda x: x[0]),
]


@pytest.mark.parametrize(("custom", "allowed"), BLOCKS)
def test_any_variables_and_linear_rows_will_do(custom, allowed):
    oracle, sets = oracle_for(custom, 4), every_set(4)
    expected = [bool(allowed(x)) for x in sets]
    assert list(oracle.allow(sets)) == expected
    assert as_keys(listed(oracle)) == as_keys(sets[expected])


@pytest.mark.parametrize("big", [1e7, 1e9, 1e12])
def test_a_big_m_on_a_real_does_not_magnify_the_tolerance(big):
    def custom(block):
        block.load, block.open = pyo.Var(), pyo.Var(bounds=(0, 1))
        block.needs = pyo.Constraint(expr=block.load == 1.25 * block.x[0] + block.x[1])
        block.opens = pyo.Constraint(expr=block.load <= 1 + big * block.open)
        block.staffed = pyo.Constraint(expr=block.open <= block.x[2])

    oracle, sets = oracle_for(custom, 3), every_set(3)
    expected = list(sets[:, 0] <= sets[:, 2])
    assert list(oracle.allow(sets)) == [oracle._completes(x) for x in sets] == expected
