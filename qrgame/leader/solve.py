"""Finding the leader's best rewards: the optimiser's rounds, further starts, and the figures."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from qrgame.followers.crowd import Crowd, within
from qrgame.followers.ruled_out import refuse_if_ruled_out
from qrgame.game.game import Game
from qrgame.game.keys import RewardsLike
from qrgame.leader.certificate import certify, figures, stationarity
from qrgame.leader.checkpoint import Checkpoint, Run
from qrgame.leader.objectives import Kind
from qrgame.leader.solution import Interrupted, Solution, Step, Theorem
from qrgame.leader.starts import (
    StartsTried,
    first_start,
    head_start,
    least_rewards,
    meets_the_target,
    try_start,
)
from qrgame.leader.surrogate import LeaderProblem, SampledObjective
from qrgame.optimise.descent import Descent, Keep, State
from qrgame.optimise.problem import Surrogate
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError, OutOfReach, OutOfTime
from qrgame.samplers.base import Sampler


class Optimiser(Protocol):
    """A method in place of the default `Descent`, such as the paper's."""

    def adapt(self, problem: LeaderProblem) -> LeaderProblem:
        """The problem as this method samples it. The answer is scored on the original."""

    def begin(self, point: Floats, gain: float = 0.0) -> State: ...

    def advance(
        self, problem: LeaderProblem, state: State, keep: Keep | None = None
    ) -> tuple[Surrogate, State]:
        """One round: what it sampled, and the state after it."""

    def theorem(self, problem: LeaderProblem, state: State, solution: Solution) -> Theorem | None:
        """What the method's own theory says of the finished run."""


def solve(
    game: Game,
    kind: Kind = "dm",
    *,
    sampler: str | Sampler = "auto",
    optimiser: Descent | Optimiser | None = None,
    seed: int = 0,
    start: RewardsLike | None = None,
    starts: int | None = None,
    callback: Callable[[Step], bool | None] | None = None,
    time_limit: float | None = None,
    checkpoint: str | Path | None = None,
    polish: bool = True,
) -> Solution:
    """The leader's best rewards.

    They minimise KL(target || follower) ("dm"), the follower's expected utility ("zero-sum") or an
    OwnObjective, or they maximise the leader's "payoff".

    `start` is an earlier solution or its rewards. A problem that is not convex is also solved from
    other points, `starts` in all; by default, until they agree or have had their share of work.

    `callback` sees each round, and stops the run by returning True. `checkpoint` is written after
    each round, and resumed from if it exists. Ctrl-C raises Interrupted, which carries the best
    solution so far. With `polish`, the sampler that scores the answer goes on from it if it
    disagrees; turn that off to compare samplers.
    """
    if not isinstance(game, Game):
        raise InputError(
            f"game: must be a Game, such as load_game gives, not {type(game).__name__}"
        )
    optimiser = optimiser or Descent()
    if starts is not None:
        if not isinstance(optimiser, Descent):
            raise InputError("starts: only the default optimiser takes further starts")
        optimiser = replace(optimiser, starts=starts)
    search = _Search(
        LeaderProblem(Crowd(game, None, sampler, seed), kind, polish=polish), optimiser
    )
    try:
        with within(time_limit):
            search.begin(start, checkpoint)
            while search.run.state.status == "unfinished" or search.try_further_starts():
                step = search.advance()
                if callback and callback(step) and search.run.state.status == "unfinished":
                    return search.stop("unfinished")
            return search.finish()
    except OutOfTime:
        return search.stop("unfinished")
    except OutOfReach as refusal:
        if not search.run.trace:
            raise
        solution = search.stop("out of reach")
        return replace(solution, reason=f"{solution.reason}; then {refusal}")
    except KeyboardInterrupt:
        raise Interrupted(search.stop("unfinished")) from None


class _Search:
    """A solve's rounds, and all that is kept between them."""

    def __init__(self, problem: LeaderProblem, optimiser: Descent | Optimiser) -> None:
        self.started = time.monotonic()
        self.scoring = problem
        if isinstance(optimiser, Descent):  # a payoff is in the leader's own units
            least_loss = optimiser.least_loss * problem.objective.magnitude
            optimiser = replace(optimiser, least_loss=least_loss)
        else:
            problem = optimiser.adapt(problem)
        self.problem = problem
        self.optimiser = optimiser
        self.run = Run(optimiser.begin(first_start(problem)), problem.provenance)
        self.first_effort = self.run.state.request.effort
        self.local = not problem.provable
        self.checkpoint: Checkpoint | None = None
        self.before: SampledObjective | None = None
        self.best: SampledObjective | None = None
        """The last measurement of an answer. With `before`, it gives a stopped run its figures."""

    def begin(self, start: RewardsLike | None, path: str | Path | None) -> None:
        """From the checkpoint, or else the caller's start, or else the game's own."""
        problem = self.problem
        if start is not None:
            point = problem.feasible.project(problem.game.rewards.flat(start, "start"))
            self.run = replace(self.run, state=self.optimiser.begin(point))
        if path is not None:
            checkpoint = Checkpoint(path, self.scoring, repr(self.optimiser), self.run.state.answer)
            self.run = checkpoint.resume(self.run, problem.feasible)
            self.checkpoint = checkpoint
            problem.provenance = self.run.provenance
            self.started -= self.run.trace[-1].seconds if self.run.trace else 0.0
        if self.run.trace or self.run.state.progress or not isinstance(self.optimiser, Descent):
            return
        request = self.run.state.request
        if problem.objective.has_plateau and (start is None or self.optimiser.starts != 1):
            request = request._replace(point=least_rewards(problem, self.optimiser))
        cold = np.array_equal(request.point, first_start(problem))
        gain = 0.0 if cold else head_start(problem, request)
        self.run = replace(self.run, state=self.optimiser.begin(request.point, gain))

    def advance(self) -> Step:
        run = self.run
        request = run.state.request
        now, state = self.optimiser.advance(self.problem, run.state, self._keep_step)
        assert isinstance(now, SampledObjective)
        if request.check and state.status == "unfinished":
            run.provenance.credit(now.followers.provenance, "took the last steps")
        step = Step(
            iteration=len(run.trace),
            seconds=time.monotonic() - self.started,
            sampler="+".join(now.followers.provenance.reasons),
            effort=request.effort,
            milp_solves=run.provenance.total.milp_solves,
            gain=state.gain,
            gap=stationarity(now),
            rewards=request.point.reshape(self.problem.game.rewards.shape),
        )
        self._note(now, state)
        self._save(replace(run, state=state, trace=(*run.trace, step)))
        return step

    def try_further_starts(self) -> bool:
        """Whether one has found a better optimum, from which the run then goes on."""
        descent = self.optimiser
        if self.problem.provable or not isinstance(descent, Descent):
            return False
        if meets_the_target(self.problem, descent, self.run.state):
            self.local = False
            return False
        if not self.run.tally.gains:
            self.run = replace(self.run, tally=StartsTried((self.run.state.gain,)))
        while not self.run.tally.is_enough(descent):
            state, tally = try_start(self.problem, descent, self.run.state, self.run.tally)
            self._save(replace(self.run, state=state, tally=tally))
            if state.status == "unfinished":
                return True
        return False

    def finish(self) -> Solution:
        problem = self.scoring
        state = self.run.state
        if state.status == "infeasible":
            assert state.accepted is not None
            cap = problem.game.rewards.payout
            least = cap + problem.measure(state.accepted).centre.excess * (abs(cap) or 1)
            raise InputError(
                f"rewards.payout: the cap of {cap:g} cannot be met; the least payout found "
                f"within the other limits is {least:.3g}"
            )
        found = certify(problem, state, self.first_effort)
        if problem.objective.has_target and isinstance(problem.game.target, np.ndarray):
            rates = found["rates_after"]
            wished = problem.game.wished
            wanted = found["rates_wanted"] if wished is None else rates.clip(*wished)
            refuse_if_ruled_out(problem.crowd, wanted, rates)
        solution = self._solution(state.status, found)
        if isinstance(self.optimiser, Descent):
            return solution
        return replace(solution, theorem=self.optimiser.theorem(problem, state, solution))

    def stop(self, status: str) -> Solution:
        """With only the figures that are already in hand."""
        if self.run.state.progress is not None:
            self._save(self.run)
        if self.best is None or not np.array_equal(self.best.rewards, self.run.state.answer):
            return self._solution(status, {})
        return self._solution(status, figures(self.before, self.best))

    def _keep_step(self, state: State, surrogate: Surrogate) -> None:
        assert isinstance(surrogate, SampledObjective) and state.progress is not None
        self._note(surrogate, state)
        self._note(surrogate.moved_to(state.progress.point), state)
        self.run = replace(self.run, state=state)

    def _note(self, measured: SampledObjective, state: State) -> None:
        present = self.problem.game.rewards.present
        if self.before is None and np.array_equal(measured.rewards, present):
            self.before = measured
        if np.array_equal(measured.rewards, state.answer):
            self.best = measured

    def _save(self, run: Run) -> None:
        self.run = run
        if self.checkpoint is not None:
            self.checkpoint.save(run)

    def _solution(self, status: str, found: dict[str, Any]) -> Solution:
        game = self.problem.game
        state = self.run.state
        sign = self.problem.objective.sign
        # Gains are estimated round by round and drift, so count back from the end where possible.
        origin = initial = found.get("initial_objective")
        if found.get("objective") is not None and state.accepted and not state.progress:
            origin = found["objective"] + sign * state.gain

        def objective(step: Step) -> float | None:
            if np.array_equal(step.rewards.ravel(), game.rewards.present):
                return initial
            return None if origin is None else origin - sign * step.gain

        tally = self.run.tally
        if self.local and tally.gains and isinstance(self.optimiser, Descent):
            found |= {"starts": len(tally.gains), "starts_at_best": tally.at_best(self.optimiser)}
        return Solution(
            **self.run.provenance.summary(),
            **found,
            status=status,
            local=self.local,
            rewards=state.answer.reshape(game.rewards.shape) + 0.0,  # no minus zero
            last_rewards=state.request.point.reshape(game.rewards.shape),
            trace=tuple(replace(step, objective=objective(step)) for step in self.run.trace),
            sites=game.sites,
            reward_names=game.rewards.names,
            game=game,
            kind=self.problem.kind,
        )
