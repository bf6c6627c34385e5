"""Scoring an answer: its objective, its visit rates and the bound on what is left to gain."""

from dataclasses import replace
from typing import Any

import numpy as np

from qrgame.arrays import Floats
from qrgame.errors import OutOfReach
from qrgame.leader.measurement import Measurement
from qrgame.leader.optimiser import State
from qrgame.leader.problem import Problem
from qrgame.samplers.base import Sampler
from qrgame.samplers.choose import referee

_LEAST_EFFORT = 4096


def verdict(problem: Problem, sampler: Sampler, first_effort: int, state: State) -> dict[str, Any]:
    """A Solution's figures, by `exact` or `perfect` where they reach and else by `sampler`."""
    game, effort = problem.game, max(state.effort // 2, _LEAST_EFFORT)
    judge = Problem(game, problem.kind, referee(sampler), problem.seed, branch=1, normalise=True)
    # Where the run measured the same way, this finds its measurements and does not repeat them.
    own = problem if problem.sampler is sampler else replace(judge, sampler=sampler, branch=2)

    def measure(rewards: Floats, own_effort: int, turn: int) -> Measurement:
        seen = problem.recall(rewards)
        if seen is not None and seen.exact:
            return seen
        try:
            return judge.measure(rewards, effort, turn)
        except OutOfReach:
            return own.measure(rewards, own_effort if own is problem else effort, turn)

    before = measure(game.rewards.initial, first_effort, 0)
    after = measure(state.answer, state.effort, state.turn)
    return figures(before, after)


def figures(before: Measurement | None, after: Measurement) -> dict[str, Any]:
    objective, error = after.objective(before)
    readings = {reading.sampler.name: None for reading in after.readings}
    return {
        "objective": objective,
        "objective_error": error,
        "initial_objective": before.objective(before)[0] if before else None,
        "gap_bound": after.gap_bound(),
        "gap_sampler": "+".join(readings | dict.fromkeys(after.aim.samplers)),
        "rates_before": before.visit_rates if before else None,
        "rates_after": after.visit_rates,
        "rates_wanted": None if after.aim.rates is None else np.clip(after.aim.rates, 0, 1),
    }
