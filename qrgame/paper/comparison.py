"""Samplers side by side on the same games and start, all scored by one with a guarantee."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.game.game import Game
from qrgame.leader.function import evaluate
from qrgame.leader.solution import Solution
from qrgame.leader.solve import solve
from qrgame.optimise.descent import Descent
from qrgame.paper.algorithms import PaperSgd
from qrgame.paper.figures import blank_figure, write_figure
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.runtime.seeds import stream
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve
from qrgame.samplers.xor import XorSampler

Entrant = tuple[Sampler, Descent | PaperSgd]
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
"""Okabe and Ito's, which colour-blind readers can tell apart."""
_NO_GAP = 1e-12
"""A run that starts at the optimum has closed all of its gap."""


@dataclass(frozen=True, eq=False)
class Curve:
    """One entrant's objectives: a row for each game and a column for each scored iteration."""

    guarantee: str | None
    milp_solves: float
    iterations: Floats
    seconds: Floats
    last: Floats
    answer: Floats
    """Of what the optimiser would report by then: for the paper's, the mean of its iterates."""

    def figures(self, best: Floats) -> dict[str, Any]:
        loss = self.answer[:, -1] - best
        gap = np.maximum(self.answer[:, 0] - best, _NO_GAP)
        return {
            "guarantee": self.guarantee,
            "normalised_last": float(_normalised(self.last)[-1]),
            "normalised": float(_normalised(self.answer)[-1]),
            "loss_last": float(np.mean(self.last[:, -1] - best)),
            "loss": float(loss.mean()),
            "closed": float(1 - np.mean(loss / gap)),
            "seconds": float(self.seconds[:, -1].mean()),
            "milp_solves": self.milp_solves,
        }


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` found: each game's best objective, each entrant's curve, and who gave out."""

    optima: Floats
    curves: dict[str, Curve]
    refusals: dict[str, str]

    def rows(self) -> list[dict[str, Any]]:
        """Means over the games. A loss is measured from the best objective that anyone reached."""
        lasts = [curve.last[:, -1] for curve in self.curves.values()]
        answers = [curve.answer[:, -1] for curve in self.curves.values()]
        best = np.min([self.optima, *lasts, *answers], axis=0)
        return [{"sampler": name} | curve.figures(best) for name, curve in self.curves.items()]

    def save_plot(self, path: str | Path) -> None:
        """Draw the curves by iteration and by time, to a .png, .svg or .pdf file."""
        figure = blank_figure(path)
        figure.set_size_inches(9, 3.4)
        by_iteration, by_time = figure.subplots(1, 2, sharey=True)
        for k, (name, curve) in enumerate(self.curves.items()):
            colour = _COLOURS[k % len(_COLOURS)]
            averaged = not np.allclose(curve.last, curve.answer)
            for plot, along in ((by_iteration, curve.iterations), (by_time, curve.seconds)):
                plot.plot(along.mean(axis=0), _normalised(curve.last), c=colour, label=name)
                if averaged:
                    means = _normalised(curve.answer)
                    plot.plot(along.mean(axis=0), means, "--", c=colour, label=f"{name}, averaged")
        by_iteration.set(xlabel="iteration", ylabel="objective / initial objective")
        by_time.set(xlabel="seconds")
        by_time.set_xscale("log", nonpositive="mask")
        figure.legend(*by_iteration.get_legend_handles_labels(), loc="outside right upper")
        write_figure(figure, path)


def _normalised(objectives: Floats) -> Floats:
    """As in the paper, every game starts at 1. An objective that starts at 0 is only shifted."""
    initial = objectives[:, :1]
    return (1 + (objectives - initial) / np.where(initial == 0, 1, np.abs(initial))).mean(axis=0)


def compare(
    games: Sequence[Game],
    kind: str,
    entrants: Sequence[str] | Mapping[str, Entrant],
    *,
    seed: int = 0,
    points: int = 11,
    xor: XorSampler | None = None,
    progress: Callable[[float, str], None] = lambda share, name: None,
) -> Comparison:
    """`entrants` are samplers' names, or labels with a (sampler, optimiser) each.

    Every run is scored at `points` of its iterations, outside its own time, by `fastest` with
    the oracle's settings in `xor`. A payoff is shown as its negative, so that lower is better.
    """
    if not isinstance(entrants, Mapping):
        entrants = {name: (resolve(name, xor), Descent()) for name in entrants}
    if not games or not entrants or points < 2:
        raise InputError("a comparison needs a game, a sampler and two points or more")
    scorer = resolve("fastest", xor)
    judges = [_Judge(game, kind, scorer) for game in games]
    optima = [judge(solve(judge.game, kind, sampler=scorer, seed=seed).rewards) for judge in judges]
    curves = {}
    refusals = {}
    for number, (name, entrant) in enumerate(entrants.items()):
        runs = []
        try:
            for done, game in enumerate(games):
                progress((number + done / len(games)) / len(entrants), name)
                runs.append(_run(game, kind, entrant, seed))
            curves[name] = _curve(runs, judges, isinstance(entrant[1], PaperSgd), points)
        except OutOfReach as refusal:
            refusals[name] = str(refusal)
    return Comparison(np.array(optima), curves, refusals)


class _Judge:
    """One game's objective, lower being better. Runs share their start, which is scored once."""

    def __init__(self, game: Game, kind: str, scorer: Sampler) -> None:
        self.game = game
        self._evaluate = partial(evaluate, game, kind=kind, sampler=scorer)
        self._sign = -1 if kind == "payoff" else 1
        self._scores: dict[bytes, float] = {}

    def __call__(self, rewards: Floats) -> float:
        if (key := rewards.tobytes()) not in self._scores:
            objective = self._evaluate(rewards).objective
            self._scores[key] = np.nan if objective is None else self._sign * objective
        return self._scores[key]


def _run(game: Game, kind: str, entrant: Entrant, seed: int) -> Solution:
    sampler, optimiser = entrant
    # A named sampler would try for a long time where its prediction refuses at once.
    sampler.cost(game.response(game.followers[0], game.rewards.initial), stream(seed))
    run = solve(game, kind, sampler=sampler, optimiser=optimiser, seed=seed, polish=False)
    if run.status == "out of reach":
        raise OutOfReach(run.reason)
    return run


def _curve(runs: list[Solution], judges: list[_Judge], averaged: bool, points: int) -> Curve:
    scores = []
    for run, judge in zip(runs, judges, strict=True):
        iterates = np.array([*(step.rewards for step in run.trace), run.last_rewards])
        seconds = [0.0, *(step.seconds for step in run.trace)]
        for t in np.linspace(0, len(run.trace), points).round().astype(int):
            answer = iterates[1 : t + 1].mean(axis=0) if averaged and t else iterates[t]
            scores.append((t, seconds[t], judge(iterates[t]), judge(answer)))
    iterations, times, lasts, answers = np.transpose(scores).reshape(-1, len(runs), points)
    return Curve(
        guarantee=runs[0].guarantee,
        milp_solves=float(np.mean([run.milp_solves for run in runs])),
        iterations=iterations,
        seconds=times,
        last=lasts,
        answer=answers,
    )
