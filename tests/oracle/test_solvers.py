"""The oracle's conformance tests, on every solver that is installed."""

import subprocess
import sys
import threading
from dataclasses import replace

import highspy
import numpy as np
import pyomo.environ as pyo
import pytest

import qrgame
from qrgame import ChoiceModel, Constraints, Solver, SolverError, XorSampler
from qrgame.models import solvers as boundary
from qrgame.oracle.queries import Oracle, installed_solvers
from qrgame.runtime.deadline import time_limit
from qrgame.samplers.xor.parities import Parities
from tests.support.pools import as_keys, check_pool, listed
from tests.support.truth import BruteForce, every_set, random_model


@pytest.fixture(params=list(boundary.DIALECTS))
def name(request):
    if not installed_solvers()[request.param]:
        pytest.skip(f"{request.param} is not installed")
    return request.param


def hard_query(solver):
    """Feasible by construction, but far too hard to solve in a moment."""
    rng = np.random.default_rng(0)
    rows, _ = Parities(300, rng).reduced(150, np.arange(300))
    point = rng.permutation(300) < 30
    rows[:, -1] = (rows[:, :-1] & point).sum(axis=1) % 2
    return Oracle(solver, ChoiceModel.from_terms(-np.ones(300))).open(-30.5, rows)


def test_pools_match_brute_force(name):
    for seed in range(6):
        model = random_model(seed, 3 + seed, constrained=seed % 2)
        check_pool(model, seed, Solver(name))


def test_a_model_with_no_terms(name):
    check_pool(ChoiceModel.from_terms(np.zeros(3)), 0, Solver(name))


def test_every_solver_gives_the_same_rewards(name):
    game = qrgame.generate("county", 26, seed=1)
    ours, theirs = (
        qrgame.solve(game, sampler=XorSampler(solver=Solver(each), every_cell=True))
        for each in ("highs", name)
    )
    assert (ours.rewards == theirs.rewards).all()
    assert theirs.milp_solves > 0


def test_the_query_that_presolve_gets_wrong(name):
    linear = [-0.09, 0.26, 1.55, -0.89, 0.66, 0.92, -1.37, -0.26]
    pairs, couplings = [(1, 0), (5, 0), (6, 4), (7, 1), (4, 0)], [0.2, -0.62, 0.42, 0.22, -0.31]
    model, parity = ChoiceModel.from_terms(linear, pairs, couplings), [1, 0, 1, 1, 0, 0, 0, 1, 1]
    cell = Oracle(Solver(name), model).open(2.65, np.array([parity], dtype=bool))
    found = set()
    while len(points := cell.ask()):
        found |= {x.tobytes() for x in points}
    truth = BruteForce(model)
    expected = truth.sets[(truth.utilities >= 2.65) & (truth.sets @ parity[:-1] % 2 == 1)]
    assert found == {x.tobytes() for x in expected} != set()

    # The same query in the very layout that HiGHS's presolve calls infeasible.
    raw = pyo.ConcreteModel()
    raw.x, raw.y = pyo.Var(range(8), domain=pyo.Binary), pyo.Var(pairs, bounds=(0, 1))
    raw.s, raw.rows = pyo.Var(domain=pyo.Integers, bounds=(0, 4)), pyo.ConstraintList()
    for i, j in pairs:
        for row in (raw.y[i, j] <= raw.x[i], raw.y[i, j] <= raw.x[j]):
            raw.rows.add(row)
        raw.rows.add(raw.y[i, j] >= raw.x[i] + raw.x[j] - 1)
    raw.rows.add(sum(raw.x[i] for i in (0, 2, 3, 7)) - 2 * raw.s == 1)
    terms = zip([*linear, *couplings], [*raw.x.values(), *raw.y.values()], strict=True)
    raw.rows.add(sum(weight * variable for weight, variable in terms) >= 2.65)
    raw.objective = pyo.Objective(expr=0)
    assert boundary.Session(name, {}).ask(raw, list(raw.x.values()), 60)


def test_a_time_out_is_never_an_empty_cell(name):
    limit = {boundary.DIALECTS[name].time_limit: 1 if name == "glpk" else 0.05}
    with pytest.raises(SolverError, match="undecided"):
        hard_query(Solver(name, limit)).ask()


def test_an_undecided_query_stops_the_run_and_is_not_redrawn(monkeypatch):
    ask, asked = boundary.Session.ask, []

    def time_out_once(session, *arguments):
        asked.append(1)
        if len(asked) == 3:
            session.options["time_limit"] = 1e-9
        return ask(session, *arguments)

    monkeypatch.setattr(boundary.Session, "ask", time_out_once)
    with pytest.raises(SolverError, match="bias the sample"):
        qrgame.solve(qrgame.generate("county", 20), sampler=XorSampler(every_cell=True))
    assert len(asked) == 3


def test_a_misspelt_option_is_named(name):
    with pytest.raises(SolverError, match="tiem_limit"):
        Solver(name, {"tiem_limit": 5}).check()


def test_a_missing_solver_is_named():
    with pytest.raises(SolverError, match="'no_such_solver' was not found"):
        Solver("no_such_solver").check()


@pytest.mark.parametrize("other", ["appsi_highs", "gurobi_direct", "cplex_persistent"])
def test_other_pyomo_names(other):
    if not any(found and each in other for each, found in installed_solvers().items()):
        pytest.skip(f"{other} is not installed")
    check_pool(random_model(0, 7, constrained=True), 0, Solver(other))


@pytest.mark.parametrize("free", ["gurobi", "cplex"])
def test_a_licence_limit_gets_a_plain_message(free, capfd):
    if not installed_solvers()[free]:
        pytest.skip(f"{free} is not installed")
    rows = Constraints(np.ones((2100, 2)), np.zeros(2100), np.ones(2100))
    try:
        Oracle(Solver(free), ChoiceModel.from_terms([1, 1], constraints=rows)).open(0).ask()
    except SolverError as error:
        assert "larger than this" in str(error)
    else:
        pytest.skip("this licence has no size limit")
    assert capfd.readouterr() == ("", "")


def test_gurobi_returns_several_points_from_one_solve():
    if not installed_solvers()["gurobi"]:
        pytest.skip("gurobi is not installed")
    assert len(Oracle(Solver("gurobi"), random_model(0, 4)).open(-100).ask()) == 16


@pytest.mark.parametrize("suffix", ["lp", "mps"])
def test_written_queries_can_be_solved_elsewhere(tmp_path, suffix):
    model = random_model(3, 6)
    best = BruteForce(model).utilities.max()
    Oracle(Solver(write_queries=tmp_path, query_format=suffix), model).open(best - 1).ask()
    (path,) = tmp_path.iterdir()
    highs = highspy.Highs()
    highs.silent()
    highs.readModel(str(path))
    highs.run()
    assert highs.getObjectiveValue() == pytest.approx(best)


def test_calls_from_two_threads_after_highs_ran_with_other_threads():
    game, results = qrgame.generate("county", 10), {}

    def work(threads):
        highs = highspy.Highs()
        highs.silent()
        highs.setOptionValue("threads", threads)
        highs.minimize(highs.addBinary())
        results[threads] = qrgame.solve(game).rewards

    callers = [threading.Thread(target=work, args=(count,), daemon=True) for count in (2, 3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join(120)
    assert (results[2] == results[3]).all()


@pytest.mark.parametrize("span", [1e6, 1e9])
def test_a_row_that_spans_far_loses_no_set(name, span):
    for seed in range(2 if name in ("cbc", "glpk") else 10):  # they start a process for each query
        rng, sets = np.random.default_rng(seed), every_set(8)
        weights = rng.integers(1, 9, 8) * np.where(np.arange(8) < 3, span, 1.0)
        weights *= rng.choice([1, 1, -1], 8) * (1 if seed % 2 else rng.uniform(1, 1.1, 8))
        used = weights @ (rng.random(8) < 0.5)
        rows = Constraints(weights[None], np.array([used - 2.5]), np.array([used + 3.5]))
        oracle = Oracle(Solver(name), replace(random_model(seed, 8), constraints=rows))
        parity = np.r_[True, rng.random(8) < 0.5]
        fits = np.abs(sets @ weights - used - 0.5) <= 3
        expected = sets[fits & (sets[:, parity[:-1]].sum(axis=1) % 2 == parity[-1])]
        assert as_keys(listed(oracle, parity[None])) == as_keys(expected)


def test_small_weights_beside_huge_ones_still_bind(name):
    """Were they lost in the tolerance, the solver would offer a billion forbidden sets."""
    weights = np.r_[6e6, 3e6, np.ones(30)]
    rows = Constraints(weights[None], np.array([3e6 + 29]), np.array([3e6 + 30]))
    model = ChoiceModel.from_terms(-np.ones(32), constraints=rows)
    assert len(listed(Oracle(Solver(name), model))) == 31


@pytest.mark.parametrize("big", [1e6, 1e9])
def test_a_big_m_lets_nothing_through(name, big):
    def only_with_second(block):
        block.load = pyo.Var(bounds=(0, None))
        block.open = pyo.Var(domain=pyo.Binary)
        block.needs = pyo.Constraint(expr=block.load >= block.x[0])
        block.opens = pyo.Constraint(expr=block.load <= big * block.open)
        block.staffed = pyo.Constraint(expr=block.open <= block.x[1])

    rules = replace(Constraints.none(3), custom=only_with_second)
    oracle = Oracle(Solver(name), ChoiceModel.from_terms([2, -2, 0], constraints=rules))
    sets = every_set(3)
    allowed = sets[:, 0] <= sets[:, 1]
    assert as_keys(listed(oracle)) == as_keys(sets[allowed])
    assert [oracle._completes(x) for x in sets] == list(allowed)


def test_a_point_returned_twice_is_an_error_and_not_a_loop(monkeypatch):
    monkeypatch.setattr(boundary.Session, "ask", lambda *_: [[1.0, 0.0]])
    with pytest.raises(SolverError, match="a point that the query excludes"):
        listed(Oracle(Solver(), ChoiceModel.from_terms([1, 1])))


def test_endless_forbidden_points_name_their_row(monkeypatch):
    rng, one = np.random.default_rng(0), np.ones(1)
    monkeypatch.setattr(boundary.Session, "ask", lambda *_: [rng.random(60).round()])
    model = ChoiceModel.from_terms(np.ones(60), constraints=Constraints(np.ones((1, 60)), one, one))
    with pytest.raises(SolverError, match=r"constraints\[0\]"):
        listed(Oracle(Solver(), model))


def test_a_solver_stops_at_a_point_long_before_the_optimum(name):
    """Proving the optimum of this model would take hours."""
    oracle = Oracle(Solver(name), random_model(0, 70, density=0.15, strength=3))
    oracle.model.parameters[:70] = -oracle.model.coupling_matrix().sum(axis=1) / 2
    with time_limit(60):
        assert len(oracle.open().ask())


@pytest.mark.parametrize("name", ["highs", "scip"], indirect=True)
def test_a_point_in_hand_at_a_limit_is_used(name):
    limits = {
        "highs": {"mip_abs_gap": 0, "mip_max_improving_sols": 1},
        "scip": {"limits/solutions": -1, "limits/bestsol": 1},
    }
    oracle = Oracle(Solver(name, limits[name]), random_model(0, 30, strength=3))
    assert len(oracle.open().ask())


USERS_SCIPY = """
import sys, threading, scipy
first, seen = scipy, []

class Watcher:
    def find_spec(self, name, *_):
        seen.append(sys.modules.get("scipy") is first)

if {threaded}:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
sys.meta_path.insert(0, Watcher())
import qrgame.models
assert all(seen) == {threaded}
from pyomo.common.dependencies import scipy as deferred, scipy_available
assert sys.modules["scipy"] is first and scipy_available
assert deferred.sparse is first.sparse and deferred.stats.norm.cdf(0) == 0.5
"""


@pytest.mark.parametrize("threaded", [False, True])
def test_loading_pyomo_leaves_scipy_whole_and_never_hides_it_from_a_thread(threaded):
    subprocess.run([sys.executable, "-c", USERS_SCIPY.format(threaded=threaded)], check=True)
