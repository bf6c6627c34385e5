"""Finding the leader's best rewards."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.followers.crowd import within
from qrgame.game.game import Game
from qrgame.game.keys import RewardsLike
from qrgame.leader.certificate import certify, figures, stationarity
from qrgame.leader.checkpoint import Checkpoint, Run
from qrgame.leader.measurement import Measurement
from qrgame.leader.objectives import Kind
from qrgame.leader.problem import Problem
from qrgame.leader.solution import Interrupted, Solution, Step
from qrgame.leader.starts import first_start, try_start
from qrgame.leader.target import refuse_if_ruled_out
from qrgame.optimise.descent import Descent
from qrgame.paper.algorithms import PaperSgd, Theorem
from qrgame.runtime.errors import InputError, OutOfReach, OutOfTime
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve

Optimiser = Descent | PaperSgd


def solve(
    game: Game,
    kind: Kind = "dm",
    *,
    sampler: str | Sampler = "auto",
    optimiser: Optimiser | None = None,
    seed: int = 0,
    start: RewardsLike | None = None,
    callback: Callable[[Step], bool | None] | None = None,
    time_limit: float | None = None,
    checkpoint: str | Path | None = None,
    polish: bool = True,
) -> Solution:
    """The leader's best rewards.

    They minimise KL(target || follower) ("dm"), the follower's expected utility ("zero-sum") or an
    OwnObjective, or they maximise the leader's "payoff".

    `start` is an earlier solution or its rewards. `callback` sees each round, and stops the run by
    returning True. `checkpoint` is written after each round, and resumed from if it exists.
    Ctrl-C raises Interrupted, which carries the best solution so far. With `polish`, the sampler
    that scores the answer goes on from it if it disagrees; turn that off to compare samplers.
    """
    if not isinstance(game, Game):
        raise InputError(
            f"game: must be a Game, such as load_game gives, not {type(game).__name__}"
        )
    limit = within(time_limit)  # a bad one is refused before a checkpoint is written
    problem = Problem(game, kind, resolve(sampler), seed, polish=polish)
    search = _Search(problem, optimiser or Descent(), start, checkpoint)
    try:
        with limit:
            while search.run.state.status == "unfinished" or search.try_further_starts():
                step = search.advance()
                if callback and callback(step) and search.run.state.status == "unfinished":
                    return search.so_far("unfinished")
            return search.finish()
    except OutOfTime:
        return search.so_far("unfinished")
    except OutOfReach as refusal:
        if not search.run.trace:
            raise
        solution = search.so_far("out of reach")
        return replace(solution, reason=f"{solution.reason}; then {refusal}")
    except KeyboardInterrupt:
        raise Interrupted(search.so_far("unfinished")) from None


class _Search:
    """A solve's rounds, and all that is kept between them."""

    def __init__(
        self,
        problem: Problem,
        optimiser: Optimiser,
        start: RewardsLike | None,
        checkpoint: str | Path | None,
    ) -> None:
        self.started, self.scoring = time.monotonic(), problem
        if isinstance(optimiser, PaperSgd):
            problem = optimiser.adapt(problem)
        elif not problem.provable:  # a payoff is in the leader's own units
            least = optimiser.least_loss * problem.magnitude
            optimiser = replace(optimiser, small_loss=np.inf, least_loss=least)
        self.problem, self.optimiser, self.saved = problem, optimiser, None
        self.run = Run(optimiser.begin(*first_start(problem, start)))
        self.first = self.run.state.request
        if checkpoint is not None:
            self.saved = Checkpoint(checkpoint, self.scoring, repr(optimiser), self.first)
            self.run = self.saved.resume(self.run, problem.feasible)
            self.started -= self.run.trace[-1].seconds if self.run.trace else 0.0
        problem.ledger = self.run.ledger
        self.before: Measurement | None = None
        self.best: Measurement | None = None

    def advance(self) -> Step:
        run, request, rewards = self.run, self.run.state.request, self.problem.game.rewards
        now, state = self.optimiser.advance(self.problem, run.state)
        assert isinstance(now, Measurement)
        if request.check and state.status == "unfinished":
            self.problem.credit(request, run.ledger, "took the last steps")
        step = Step(
            iteration=len(run.trace),
            seconds=time.monotonic() - self.started,
            sampler="+".join(dict.fromkeys(each.sampler for each in now.estimates)),
            effort=request.effort,
            milp_solves=run.ledger.milp_solves,
            gain=state.gain,
            gap=stationarity(self.problem, now),
            rewards=request.point.reshape(rewards.shape),
        )
        if self.before is None and np.array_equal(now.rewards, rewards.present):
            self.before = now
        self.best = now if np.array_equal(now.rewards, state.answer) else self.best
        self._keep(replace(run, state=state, trace=(*run.trace, step)))
        return step

    def try_further_starts(self) -> bool:
        """Whether one has found a better optimum, from which the run then goes on."""
        descent = self.optimiser
        while (
            not self.problem.provable
            and isinstance(descent, Descent)
            and self.run.starts < descent.starts
        ):
            state = try_start(self.problem, descent, self.run.state, self.run.starts)
            self._keep(replace(self.run, state=state, starts=self.run.starts + 1))
            if state.status == "unfinished":
                return True
        return False

    def finish(self) -> Solution:
        problem, game, state = self.scoring, self.problem.game, self.run.state
        if state.status == "over":
            cap, excess = game.rewards.payout, problem.measure(state.sampled[0]).centre.excess
            raise InputError(
                f"rewards.payout: the cap of {cap:g} cannot be met; the least payout found "
                f"within the other limits is {cap + excess * (abs(cap) or 1):.3g}"
            )
        found = certify(problem, self.first, state)
        if isinstance(game.target, np.ndarray) and problem.kind == "dm":
            rates = found["rates_wanted"], found["rates_after"]
            refuse_if_ruled_out(game, *rates, problem.selector.fastest())
        if isinstance(self.optimiser, PaperSgd) and self.optimiser.check_theorem:
            found["theorem"] = self._theorem(self.optimiser, found["objective"])
        return self._solution(state.status, found)

    def so_far(self, status: str) -> Solution:
        """With only the figures that are already in hand."""
        best = self.best
        if best is None or not np.array_equal(best.rewards, self.run.state.answer):
            return self._solution(status, {})
        return self._solution(status, figures(self.problem, self.before, best))

    def _keep(self, run: Run) -> None:
        self.run = run
        if self.saved is not None:
            self.saved.save(run)

    def _solution(self, status: str, found: dict[str, Any]) -> Solution:
        game, state, sign = self.problem.game, self.run.state, self.problem.sign
        # Gains are estimated round by round and drift, so count back from the end where possible.
        origin = initial = found.get("initial_objective")
        if found.get("objective") is not None and state.sampled:
            origin = found["objective"] + sign * state.gain

        def objective(step: Step) -> float | None:
            if np.array_equal(step.rewards.ravel(), game.rewards.present):
                return initial
            return None if origin is None else origin - sign * step.gain

        return Solution(
            **self.run.ledger.summary(),
            **found,
            status=status,
            local=not self.problem.provable,
            rewards=state.answer.reshape(game.rewards.shape),
            last_rewards=state.request.point.reshape(game.rewards.shape),
            trace=tuple(replace(step, objective=objective(step)) for step in self.run.trace),
            sites=game.sites,
            reward_names=game.rewards.names,
        )

    def _theorem(self, sgd: PaperSgd, objective: float | None) -> Theorem | None:
        """The theorem needs the optimum, for which the default optimiser's answer stands in."""
        problem, state, fastest = self.problem, self.run.state, self.scoring.selector.fastest()
        try:
            best = solve(problem.game, problem.kind, sampler=fastest, seed=problem.seed)
        except OutOfReach:
            return None
        if best.status in ("unfinished", "out of reach"):
            return None
        iterates = [*(step.rewards.ravel() for step in self.run.trace), state.request.point]
        loss = None if objective is None or best.objective is None else objective - best.objective
        return sgd.theorem(problem, state, np.array(iterates), best.rewards.ravel(), loss)
