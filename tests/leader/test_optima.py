"""Problems that are not convex: far optima, wanted rates for any crowd, and caps."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import expit, logit, rel_entr

import qrgame
from qrgame import Game, InputError, Objective
from tests.support.payoffs import ListedPayoff, mixed_crowd, random_payoff
from tests.support.truth import reference


def test_further_starts_find_the_best_of_many_on_random_payoffs():
    """One start misses about a sixth of these."""
    missed = 0
    for seed in range(10):
        payoff = ListedPayoff(game := random_payoff(seed))
        solution = qrgame.solve(game, "payoff", sampler="exact")
        best = payoff.best(starts=50, steps=60, polished=2)
        assert solution.objective == pytest.approx(payoff(solution.rewards.ravel())[0])
        assert 1 <= solution.starts_at_best <= solution.starts >= 4
        missed += best - solution.objective > 0.01 * (best - payoff(game.rewards.initial)[0]) + 1e-6
    assert missed <= 1


@pytest.mark.parametrize("seed", [2312, 2572, 2702])
def test_a_plan_earns_as_much_as_the_least_rewards_do(seed):
    """In these games few random points lead there."""
    payoff = ListedPayoff(game := random_payoff(seed))
    least = game.rewards.limits.project(game.rewards.limits.lower)
    solution = qrgame.solve(game, "payoff", sampler="exact")
    gain = solution.objective - payoff(game.rewards.initial)[0]
    assert solution.objective >= payoff(least)[0] - 0.01 * gain


def test_the_solution_counts_the_starts_that_reached_it():
    """A few buy at full price. Far more buy, but only at a deep discount."""
    game = Game(
        sites=["bread"],
        followers=[
            {"share": 1, "utility": 5, "reward_weight": 1},
            {"share": 9, "utility": -12, "reward_weight": 3},
        ],
        leader={"values": 10},
        rewards={"upper": 10},
    )
    single = qrgame.solve(game, "payoff", sampler="exact", starts=1)
    assert single.rewards[0] < 1 and single.local and single.gap_bound is None
    assert (single.starts, single.starts_at_best) == (1, 1)
    grid = np.linspace(0, 10, 2001)
    payoffs = (10 - grid) * (0.1 * expit(5 + grid) + 0.9 * expit(3 * grid - 12))
    many = qrgame.solve(game, "payoff", sampler="exact", starts=9)
    assert many.objective == pytest.approx(payoffs.max(), rel=1e-3)
    assert 0 < many.starts_at_best < many.starts == 9
    with pytest.raises(InputError, match="starts: must be"):
        qrgame.solve(game, "payoff", starts=0)


@pytest.mark.parametrize(("name", "best"), [("pairs", 49.85), ("security", -0.458)])
def test_reference_payoffs_with_far_optima(name, best):
    game = qrgame.load_game(reference(f"faults/0.2.0/local-{name}.json"))
    assert qrgame.solve(game, "payoff", sampler="exact").objective > best - 0.01 * abs(best)


def test_reachable_rates_are_met_for_any_crowd():
    met = 0
    for seed in range(20):
        solution = qrgame.solve(game := mixed_crowd(seed), sampler="exact")
        rates = qrgame.evaluate(game, solution, sampler="exact").visit_rates
        distance = rel_entr([game.target, 1 - game.target], [rates, 1 - rates]).sum()
        assert solution.gap_bound == pytest.approx(distance, abs=1e-5)
        met += np.abs(rates - game.target).max() < 0.005 and not solution.local
    assert met >= 19


def test_the_distance_has_its_own_gradient():
    game = mixed_crowd(1)
    game = game.replace(
        target={"visit_rates": game.target / 2, "at_least": True, "at_most": game.target}
    )
    objective = Objective(game, sampler="exact")
    point = np.ones(len(game.sites))
    assert not objective.convex
    assert objective(point)[1] == pytest.approx(
        approx_fprime(point, objective.value, 1e-6), abs=1e-4
    )


@pytest.mark.parametrize("sampler", ["exact", "perfect"])
def test_ranges_are_met_by_the_least_rewards(sampler):
    """A floor that is passed, one that is not, a ceiling that is broken, and no wish."""
    game = Game(
        sites=list("abcd"),
        follower={"utility": [0, -2, 1, 0], "reward_weight": 0.5},
        target={"visit_rates": [0.1, 0.3, 0, 0], "at_least": True, "at_most": [1, 1, 0.4, 1]},
        rewards={"lower": -9, "upper": 9},
    )
    least = [0, 2 * (logit(0.3) + 2), 2 * (logit(0.4) - 1), 0]
    for start in (None, [-3, 9, -9, 5]):
        solution = qrgame.solve(game, sampler=sampler, start=start)
        assert solution.rewards == pytest.approx(least, abs=0.1)
        assert solution.rates_wanted == pytest.approx([0.1, 0.3, 0.4, 0])


def test_a_crowded_site_is_relieved_by_points_elsewhere():
    game = Game(
        sites=list("abc"),
        follower={"utility": [2, 0, 0], "reward_weight": 1, "sizes": [0, 1]},
        target={"at_most": [0.4, 1, 1]},
        rewards={"upper": 9},
    )
    each = 2 + np.log(0.3 / 0.4)
    assert qrgame.solve(game, sampler="exact").rewards == pytest.approx([0, each, each], abs=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_a_cap_under_equality_limits_is_kept_or_refused(seed):
    """The rewards must be equal and add up to a total, so that the payout is known."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 6))
    utility = rng.normal(-1, 1, size)
    weight = rng.choice([-1, 1]) * rng.uniform(0.1, 0.5)
    each = rng.uniform(1, 6)
    payout = 100 * each * expit(utility + weight * each).sum()
    cap = payout * (rng.uniform(0.2, 0.95) if seed % 3 else 1.01)
    differences = np.eye(size)[1:] - np.eye(size)[0]
    game = Game(
        sites=list(map(str, range(size))),
        crowd=100,
        follower={"utility": utility, "reward_weight": weight},
        leader={"values": rng.uniform(0, 9, size)},
        rewards={
            "lower": -2,
            "upper": 8,
            "total": {"lower": size * each, "upper": size * each},
            "constraints": [{"weights": row, "lower": 0, "upper": 0} for row in differences],
            "payout": {"upper": cap},
        },
    )
    kind = ("zero-sum", "payoff")[seed % 2]
    if cap > payout:
        assert qrgame.solve(game, kind, sampler="exact").rewards == pytest.approx(each)
    else:
        with pytest.raises(InputError, match="cannot be met") as refusal:
            qrgame.solve(game, kind, sampler="exact")
        assert float(str(refusal.value).split()[-1]) == pytest.approx(payout, rel=0.01)


@pytest.mark.parametrize("seed", range(8))
def test_every_round_keeps_the_limits_under_a_cap_that_cannot_be_met(seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(-2, 3, 5) + np.eye(5)[0] / 2
    inside = rng.uniform(1, 4, 5)
    row = {"weights": weights, "lower": weights @ inside, "upper": weights @ inside}
    total = {"lower": inside.sum(), "upper": inside.sum()}
    game = Game(
        sites=list("abcde"),
        follower={"utility": rng.normal(0, 0.5, 5), "reward_weight": 0.2},
        rewards={"upper": 8, "total": total, "constraints": [row], "payout": {"upper": 0.5}},
    )
    steps = []
    with pytest.raises(InputError, match="cannot be met"):
        qrgame.solve(
            game, "zero-sum", sampler=("exact", "perfect")[seed % 2], callback=steps.append
        )
    for step in steps:
        assert [step.rewards.sum(), weights @ step.rewards] == pytest.approx(
            [total["lower"], row["lower"]]
        )
    assert 0 < len(steps) < 40
