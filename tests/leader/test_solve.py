"""Solves against an independent optimum: brute force under SciPy's SLSQP."""

import inspect
import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime, minimize

import qrgame
from qrgame import Descent, Game, Objective, PaperSgd
from tests.support.truth import BruteForce, Truth, reference


def county(**changes):
    return qrgame.generate("county", 10, seed=2).replace(**changes)


def with_terms():
    names = county().sites
    terms = [{"name": f"region {k}", "sites": names[k::3]} for k in range(3)]
    terms.append({"name": "tour", "sites": {names[0]: -1}, "pairs": [[names[1], names[5], 2]]})
    return county(rewards={"on": "terms", "terms": terms, "lower": -5, "upper": 10})


def with_two_types():
    locals_ = county().to_dict()["follower"] | {"name": "locals", "share": 3}
    visitors = {"name": "visitors", "share": 1, "utility": -2, "reward_weight": 0.5}
    return county(follower=None, followers=[locals_, visitors])


GAMES = {
    "budget": (county, "dm"),
    "rates": (lambda: county(target={"visit_rates": np.linspace(0, 0.6, 10)}), "dm"),
    "terms": (with_terms, "dm"),
    "types": (with_two_types, "dm"),
    "constraints": (lambda: qrgame.generate("trips", 12), "dm"),
    "patrol": (lambda: qrgame.generate("patrol", 10), "zero-sum"),
    "pairs": (lambda: qrgame.generate("benchmark", 6, seed=1), "dm"),
    "pairs, zero-sum": (lambda: qrgame.generate("benchmark", 6), "zero-sum"),
    "one site": (lambda: qrgame.generate("county", 1).replace(target={"utility": 1}), "dm"),
}


@pytest.mark.parametrize("name", GAMES)
def test_default_settings_reach_the_optimum(name):
    make, kind = GAMES[name]
    truth = Truth(game := make(), kind)
    for sampler in ("auto", "exact"):
        solution = qrgame.solve(game, kind, sampler=sampler)
        truth.check(solution)
        assert (solution.status, solution.gap_sampler) == ("converged", "exact")
        assert (solution.sampler == "xor") == (sampler == "auto")
        assert (solution.hashed_queries > 0) == (solution.hashed_sites > 0)
        assert solution.scanned_cells == 0


@pytest.mark.parametrize("sampler", ["perfect", "gibbs"])
def test_other_samplers_reach_it_on_an_easy_game(sampler):
    solution = qrgame.solve(county(), sampler=sampler)
    Truth(county(), "dm").check(solution)
    assert solution.guarantee == {"perfect": "bounded", "gibbs": "heuristic"}[sampler]


def test_many_rarely_visited_sites():
    """Most are seen a few times or never in a round's sample."""
    size, rng = 1000, np.random.default_rng(0)
    utility, wanted = rng.normal(-7, 1, size), rng.normal(-5.5, 0.3, size)
    game = Game(
        sites=[str(k) for k in range(size)],
        follower={"utility": utility, "reward_weight": 1},
        target={"utility": wanted},
        rewards={"upper": 3},
    )
    solution = qrgame.solve(game, sampler="perfect")
    assert solution.rewards == pytest.approx((wanted - utility).clip(0, 3), abs=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_a_run_never_ends_on_a_long_step_that_no_sample_has_seen(seed):
    game = qrgame.generate("benchmark", 7, seed).replace(rewards={"on": "pairs", "upper": 150})
    best, found = (qrgame.solve(game, sampler=name) for name in ("exact", "xor"))
    assert (
        found.objective - best.objective < 0.005 * (best.initial_objective - best.objective) + 1e-3
    )


def test_the_same_seed_gives_the_same_answer():
    runs = (qrgame.solve(county(), sampler="perfect", seed=seed) for seed in (5, 5, 6))
    first, again, other = (run.rewards for run in runs)
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize("sampler", ["xor", "exact"])
def test_rewards_in_other_units_give_the_same_answer(sampler):
    follower = county().to_dict()["follower"] | {"reward_weight": 0.2 / 1000}
    rewards = {"upper": 15_000, "initial": 1000, "total": {"upper": 30_000}}
    scaled = qrgame.solve(county(follower=follower, rewards=rewards), sampler=sampler)
    plain = qrgame.solve(county(), sampler=sampler)
    assert scaled.rewards / 1000 == pytest.approx(plain.rewards, abs=1e-6)


def test_rewards_that_do_nothing_stay_where_they_are():
    solution = qrgame.solve(county(follower={"utility": -1, "reward_weight": 0}))
    assert (solution.rewards == 1).all() and solution.gap_bound == 0


def test_a_warm_start_and_a_callback():
    cold, seen = qrgame.solve(county()), []
    warm = qrgame.solve(county(), start=cold, callback=seen.append)
    assert (seen[0].rewards == pytest.approx(cold.rewards)) and len(seen) < len(cold.trace)
    Truth(county(), "dm").check(warm)
    stopped = qrgame.solve(county(), callback=lambda step: step.iteration == 0)
    assert (stopped.status, len(stopped.trace)) == ("unfinished", 1)


def test_brqr_is_projected_gradient_descent_with_averaging():
    game, sgd = qrgame.generate("benchmark", 5), PaperSgd(T=30, eta=0.5)
    truth, iterates = Truth(game, "dm"), [game.rewards.initial]
    for _ in range(sgd.T):
        slope = approx_fprime(iterates[-1], truth, 1e-7)
        iterates.append((iterates[-1] - sgd.eta * slope).clip(0, 1))
    solution = qrgame.solve(game, sampler="exact", optimiser=sgd)
    assert solution.rewards.ravel() == pytest.approx(np.mean(iterates[1:], axis=0), abs=1e-5)
    assert solution.last_rewards.ravel() == pytest.approx(iterates[-1], abs=1e-5)


@pytest.mark.parametrize(("kind", "name"), [("zero-sum", "3.1"), ("dm", "3.3")])
def test_a_paper_run_reports_its_theorem(kind, name):
    game = qrgame.generate("benchmark", 4, seed=1)
    solution = qrgame.solve(game, kind, optimiser=PaperSgd(T=5, K=3, S=5))
    truth, theorem = Truth(game, kind), solution.theorem
    assert (solution.sampler, solution.status, len(solution.trace)) == ("xor", "completed", 5)
    assert theorem.name == name and theorem.step_condition and theorem.sign_condition
    loss = truth(solution.rewards) - truth.optimum
    assert theorem.measured_loss == pytest.approx(loss, abs=2e-3) and loss < theorem.bound


def test_the_theorems_conditions_can_fail():
    sgd = PaperSgd(T=2, eta=1000)
    theorem = qrgame.solve(with_terms(), sampler="exact", optimiser=sgd).theorem
    assert not theorem.step_condition and not theorem.sign_condition


@pytest.mark.parametrize("sampler", ["exact", "xor", "perfect"])
@pytest.mark.parametrize("name", ["terms", "types"])
def test_the_objective_function_has_its_own_gradient(name, sampler):
    objective = Objective(game := GAMES[name][0](), sampler=sampler, effort=2048)
    point = game.rewards.initial + 0.3
    slope = approx_fprime(point, lambda rewards: objective(rewards)[0], 1e-6)
    assert objective(point)[1] == pytest.approx(slope, abs=1e-5)
    assert objective(point)[0] == pytest.approx(Truth(game, "dm")(point), abs=0.2)


@pytest.mark.parametrize("sampler", ["exact", "perfect"])
def test_scipy_minimises_the_objective_function(sampler):
    game = county(rewards={"upper": 15})
    objective, rewards = Objective(game, sampler=sampler), game.rewards.initial
    assert np.isinf(objective.radius) == (sampler == "exact")
    for _ in range(6):
        rewards = minimize(objective, rewards, jac=True, bounds=objective.bounds).x
        objective.refresh(rewards)
    truth = Truth(game, "dm")
    assert truth(rewards) - truth.optimum < 0.005 * truth.gap


@pytest.mark.parametrize("name", ["rates", "types", "patrol"])
def test_evaluate_and_sample_match_brute_force(name):
    game, kind = GAMES[name][0](), GAMES[name][1]
    rewards = np.linspace(0, 1, 10)
    models = [game.response(each, rewards) for each in game.followers]
    rates = np.array([each.share for each in game.followers]) @ [
        BruteForce(m).visit_rates for m in models
    ]
    result = qrgame.evaluate(game, rewards, kind, sampler="exact")
    assert result.objective == pytest.approx(Truth(game, kind)(rewards))
    assert result.visit_rates == pytest.approx(rates)
    drawn = qrgame.sample(game, 10_000, rewards).sets.mean(axis=0)
    assert drawn == pytest.approx(rates, abs=5 * 0.5 / 100)


@pytest.mark.parametrize("name", ["table1-16", "patrol-24", "rival-tours-30"])
def test_reference_games(name):
    expected = json.loads(reference("cases/expected.json").read_text())[f"{name}.json"]
    kind = "dm" if "dm" in expected else "zero-sum"
    solution = qrgame.solve(qrgame.load_game(reference(f"cases/{name}.json")), kind)
    initial, optimum = expected[kind]["initial"], expected[kind]["optimum"]
    error = 4 * solution.objective_error + 1e-6
    assert solution.initial_objective == pytest.approx(initial, abs=error)
    assert -error < solution.objective - optimum < 0.001 * (initial - optimum)


def test_a_solution_lends_another_game_only_its_rewards():
    def shop(unit, seed):
        values = unit * np.random.default_rng(seed).uniform(3, 12, 10)
        return county(leader={"values": values, "pays": unit}, rewards={"upper": 8})

    options = {"sampler": "exact", "starts": 1}
    earlier = qrgame.solve(shop(1e4, 0), "payoff", **options)
    game = shop(1, 1)
    warm = qrgame.solve(game, "payoff", start=earlier, **options)
    assert (
        warm.rewards == qrgame.solve(game, "payoff", start=earlier.rewards, **options).rewards
    ).all()
    Truth(game, "payoff").check(warm)
    assert warm.is_for(shop(1, 1), "payoff")
    assert not warm.is_for(game, "dm") and not earlier.is_for(game, "payoff")


def test_no_solution_holds_rewards_that_break_a_limit():
    solution = qrgame.solve(county(), sampler="exact")
    with pytest.raises(qrgame.QrgameError, match=r"rewards\.total"):
        replace(solution, rewards=np.full(10, 14.0))


@pytest.mark.parametrize("call", [qrgame.solve, qrgame.evaluate, Objective])
def test_bad_settings_are_named(call):
    bad = {"sampler": "best", "seed": -1, "effort": 0, "time_limit": 0}
    for name in bad.keys() & inspect.signature(call).parameters.keys():
        with pytest.raises(qrgame.InputError, match=f"{name}: "):
            call(county(), **{name: bad[name]})


def test_the_default_tolerance_is_the_default():
    usual, named = (
        qrgame.solve(county(), sampler="perfect", optimiser=each)
        for each in (None, Descent(tolerance=0.0005))
    )
    assert (usual.rewards == named.rewards).all()
