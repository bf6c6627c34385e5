"""A solve that is stopped keeps what it has found, and resumes to the unbroken answer."""

import itertools
import json
from pathlib import Path

import numpy as np
import pyomo.environ as pyo
import pytest

import qrgame
from qrgame import ExactSampler, InputError, OutOfTime
from tests.support.payoffs import random_payoff
from tests.support.truth import Truth

RELEASED = Path(__file__).parents[1] / "released"
COUNTY = qrgame.generate("county", 9)
CAPPED = COUNTY.replace(rewards={"upper": 9, "payout": {"upper": 3}})
PATROL = qrgame.generate("patrol", 10)


def stopping_at(call, error):
    """Exact inference that is stopped at that call, as a time limit or Ctrl-C would."""
    calls = itertools.count()

    class Stopping(ExactSampler):
        def estimate(self, *arguments, **named):
            if next(calls) == call:
                raise error
            return super().estimate(*arguments, **named)

    return Stopping()


def stopped(game, kind, call, error=OutOfTime, **options):
    try:
        return qrgame.solve(game, kind, sampler=stopping_at(call, error), **options)
    except qrgame.Interrupted as interruption:
        return interruption.solution


@pytest.mark.parametrize("error", [OutOfTime, KeyboardInterrupt])
def test_a_stop_before_the_first_round_gives_the_starting_rewards(error):
    start = np.linspace(0, 2, 9)
    for given, expected in ((None, COUNTY.rewards.initial), (start, start)):
        solution = stopped(COUNTY, "dm", 0, error, start=given)
        assert solution.status == "unfinished" and solution.rewards == pytest.approx(expected)
        assert solution.objective is solution.guarantee is None


@pytest.mark.parametrize("error", [OutOfTime, KeyboardInterrupt])
def test_a_stop_inside_a_round_keeps_its_exact_steps(error):
    solution = stopped(PATROL, "zero-sum", 3, error)
    truth = Truth(PATROL, "zero-sum")
    assert (solution.status, solution.trace) == ("unfinished", ())
    assert solution.objective == pytest.approx(truth(solution.rewards))
    assert solution.initial_objective == pytest.approx(truth(PATROL.rewards.present))
    assert solution.objective < solution.initial_objective
    assert solution.objective - truth.optimum <= solution.gap_bound + 1e-7


@pytest.mark.parametrize("call", [1, 3, 4, 9, 30])
@pytest.mark.parametrize(("game", "kind"), [(PATROL, "zero-sum"), (CAPPED, "dm")])
def test_a_stop_at_any_step_resumes_to_the_unbroken_answer(tmp_path, game, kind, call):
    unbroken = stopped(game, kind, None, starts=2)
    stopped(game, kind, call, starts=2, checkpoint=tmp_path / "run.json")
    resumed = stopped(game, kind, None, starts=2, checkpoint=tmp_path / "run.json")
    assert (resumed.rewards == unbroken.rewards).all() and resumed.objective == unbroken.objective


def test_stops_that_come_sooner_than_a_round_still_finish(tmp_path):
    unbroken = qrgame.solve(PATROL, "zero-sum", sampler="exact")
    runs = [stopped(PATROL, "zero-sum", 6, checkpoint=tmp_path / "run.json") for _ in range(20)]
    assert runs[0].trace == () and (runs[-1].rewards == unbroken.rewards).all()
    assert runs[-1].status == "converged"


@pytest.mark.parametrize(
    ("game", "kind", "sampler"),
    [
        (qrgame.generate("county", 14), "dm", "auto"),
        (CAPPED, "dm", "perfect"),
        (random_payoff(0), "payoff", "exact"),
    ],
)
def test_resuming_after_every_round_gives_the_unbroken_answer(tmp_path, game, kind, sampler):
    options = {"sampler": sampler, "starts": 6}
    unbroken = qrgame.solve(game, kind, **options)
    options |= {"checkpoint": tmp_path / "run.json", "callback": lambda step: True}
    stops = 0
    while (resumed := qrgame.solve(game, kind, **options)).status == "unfinished":
        stops += 1
    assert stops > 0 and len(resumed.trace) == len(unbroken.trace)
    repeated = {"milp_solves": None, "hashed_queries": None}
    assert resumed.to_dict() | repeated == unbroken.to_dict() | repeated
    with pytest.raises(InputError, match="another game, seed or settings"):
        qrgame.solve(game, kind, seed=1, **options)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_an_earlier_release_lends_its_rewards(tmp_path, version):
    old = (RELEASED / f"checkpoint-{version}.json").read_bytes()
    path = tmp_path / "run.json"
    path.write_bytes(old)
    with pytest.raises(InputError, match="another game"):
        qrgame.solve(qrgame.generate("county", 3), checkpoint=path)
    game = qrgame.load_game(RELEASED / "game-1.json")
    resumed = qrgame.solve(game, sampler="exact", checkpoint=path)
    assert resumed.trace[0].rewards == pytest.approx(json.loads(old)["state"]["answer"]["array"])
    Truth(game, "dm").check(resumed)
    assert (tmp_path / f"run.json.format-{version}").read_bytes() == old


def test_a_game_of_the_first_release_opens_whole():
    opened = qrgame.load_game(RELEASED / "game-1.json").to_dict()
    assert json.loads(json.dumps(opened)) == json.loads((RELEASED / "game-1.json").read_text())


@pytest.mark.parametrize(
    ("text", "cause"), [('{"checkpoint": 99}', "this version"), ('{"checkpoint": 3}', "damaged")]
)
def test_a_checkpoint_that_cannot_be_read_is_left_alone(tmp_path, text, cause):
    (path := tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        qrgame.solve(COUNTY, checkpoint=path)
    assert path.read_text() == text


def test_a_checkpoint_never_overwrites_another_file(tmp_path):
    qrgame.save_game(COUNTY, path := tmp_path / "game.json")
    with pytest.raises(InputError, match="not a checkpoint"):
        qrgame.solve(COUNTY, checkpoint=path)
    assert qrgame.load_game(path).sites == COUNTY.sites


def test_a_checkpoint_knows_its_custom_constraints_and_its_own_objective(tmp_path):
    def at_most(count):
        def rule(block):
            block.rule = pyo.Constraint(expr=sum(block.x.values()) <= count)

        return qrgame.generate("county", 4).replace(custom_constraints=rule)

    def own(weight):
        return qrgame.OwnObjective(lambda r, rates: (weight * rates[0], 0, weight * np.eye(4)[0]))

    for k, (first, second) in enumerate([((2, "dm"), (1, "dm")), ((2, own(1)), (2, own(-1)))]):
        for _ in range(2):
            qrgame.solve(at_most(first[0]), first[1], starts=1, checkpoint=tmp_path / str(k))
        with pytest.raises(InputError, match="another game"):
            qrgame.solve(at_most(second[0]), second[1], starts=1, checkpoint=tmp_path / str(k))


def test_a_game_that_moves_out_of_reach_returns_its_best_rewards_so_far():
    class GivesOut(qrgame.GibbsSampler):
        def estimate(self, model, effort, rng, *, normalise=False):
            if next(calls) > 1:
                raise qrgame.OutOfReach("too strong")
            return super().estimate(model, effort, rng)

    calls, game = itertools.count(), qrgame.generate("patrol", 10)
    solution = qrgame.solve(game, "zero-sum", sampler=GivesOut(), polish=False)
    assert solution.status == "out of reach" and "too strong" in solution.reason
    truth = Truth(game, "zero-sum")
    assert truth(solution.rewards) - truth.optimum < truth.gap / 2
