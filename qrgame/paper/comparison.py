"""Samplers side by side on the same games and start, all scored by one with a guarantee."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.followers.evaluation import evaluate
from qrgame.game.game import Game
from qrgame.leader.solution import Solution
from qrgame.leader.solve import Optimiser, solve
from qrgame.optimise.descent import Descent
from qrgame.paper.algorithms import PaperSgd
from qrgame.paper.figures import blank_figure, write_figure
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.runtime.seeds import stream
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve
from qrgame.samplers.xor import XorSampler

Entrant = tuple[Sampler, Optimiser]
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"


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


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` found: each game's best objective, each entrant's curve, and who gave out."""

    optima: Floats
    curves: dict[str, Curve]
    refusals: dict[str, str]

    def rows(self) -> list[dict[str, Any]]:
        """Means over the games. A loss is measured from the best objective that anyone reached."""
        ends = [each[:, -1] for c in self.curves.values() for each in (c.last, c.answer)]
        best = np.min([self.optima, *ends], axis=0)
        return [
            {
                "sampler": name,
                "guarantee": curve.guarantee,
                "normalised_last": float(_normalised(curve.last)[-1]),
                "normalised": float(_normalised(curve.answer)[-1]),
                "loss_last": float(np.mean(curve.last[:, -1] - best)),
                "loss": float(np.mean(loss := curve.answer[:, -1] - best)),
                "closed": float(1 - np.mean(loss / np.maximum(curve.answer[:, 0] - best, 1e-12))),
                "seconds": float(curve.seconds[:, -1].mean()),
                "milp_solves": curve.milp_solves,
            }
            for name, curve in self.curves.items()
        ]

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
    optima = [solve(game, kind, sampler=scorer, seed=seed).objective for game in games]
    curves, refusals, sign = {}, {}, -1 if kind == "payoff" else 1
    for number, (name, (sampler, optimiser)) in enumerate(entrants.items()):
        runs, scores = [], []
        try:
            for done, game in enumerate(games):
                progress((number + done / len(games)) / len(entrants), name)
                first = game.response(game.followers[0], game.rewards.initial)
                sampler.cost(first, stream(seed))  # `xor` would otherwise try for ever
                runs.append(
                    solve(game, kind, sampler=sampler, optimiser=optimiser, seed=seed, polish=False)
                )
                if runs[-1].status == "out of reach":
                    raise OutOfReach(runs[-1].reason)
                scores.append(
                    _score(game, kind, runs[-1], scorer, isinstance(optimiser, PaperSgd), points)
                )
        except OutOfReach as refusal:
            refusals[name] = str(refusal)
            continue
        milp_solves = float(np.mean([run.milp_solves for run in runs]))
        curves[name] = Curve(runs[0].guarantee, milp_solves, *np.transpose(scores, (2, 0, 1)))
    return Comparison(sign * np.array(optima), curves, refusals)


def _score(
    game: Game, kind: str, run: Solution, scorer: Sampler, averaged: bool, points: int
) -> Floats:
    """Rows of (iteration, seconds, objective of the iterate, objective of the answer)."""
    scores = {}
    iterates = np.array([*(step.rewards for step in run.trace), run.last_rewards])
    seconds = [0.0, *(step.seconds for step in run.trace)]

    def objective(rewards: Floats) -> float | None:
        if rewards.tobytes() not in scores:
            scores[rewards.tobytes()] = evaluate(game, rewards, kind, sampler=scorer).objective
        return -(scores[rewards.tobytes()] or 0) if kind == "payoff" else scores[rewards.tobytes()]

    rows = []
    for t in np.linspace(0, len(run.trace), points).round().astype(int):
        answer = iterates[1 : t + 1].mean(axis=0) if averaged and t else iterates[t]
        rows.append((t, seconds[t], objective(iterates[t]), objective(answer)))
    return np.array(rows, dtype=float)
