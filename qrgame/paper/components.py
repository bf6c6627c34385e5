"""The paper's Figure 3: records and simulated sets in two principal components, by rewards."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.learning.data import Data
from qrgame.paper.figures import blank_figure, write_figure
from qrgame.runtime.arrays import Sets

_PANELS = 16
_POINTS = 300


class Panel(NamedTuple):
    title: str
    observed: Sets
    simulated: Sets


def panels(data: Data, simulated: Data, rng: Generator) -> tuple[Panel, ...]:
    """One for each sheet of rewards, in order of their total; many sheets are put in bands."""
    frame, made = data.frame, []
    totals = np.full(data.sheets.max() + 1, frame.mean_rewards.sum())
    if frame.reward_unit:
        totals[data.sheets] = frame.reward_unit * data.posted.sum(axis=1)
    for band in np.array_split(np.argsort(totals), min(len(totals), _PANELS)):
        seen, drawn = (
            each.sets[
                rng.permutation(np.isin(data.sheets[each.schemes], band).nonzero()[0])[:_POINTS]
            ]
            for each in (data, simulated)
        )
        ends = dict.fromkeys(f"{total:.4g}" for total in totals[band[[0, -1]]].round(9) + 0)
        made.append(Panel(f"total reward {' to '.join(ends)}", seen, drawn[: len(seen)]))
    return tuple(made)


def save_figure(shown: tuple[Panel, ...], path: str | Path) -> None:
    figure = blank_figure(path)
    observed = np.concatenate([panel.observed for panel in shown]).astype(float)
    centre = observed.mean(axis=0)
    axes = np.zeros((2, len(centre)))
    leading = np.linalg.svd(observed - centre, full_matrices=False)[2][:2]
    axes[: len(leading)] = leading
    columns = min(len(shown), 4)
    rows = -(-len(shown) // columns)
    figure.set_size_inches(2.6 * columns + 2, 2.4 * rows + 1.5)
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for plot, panel in zip(grid, shown, strict=False):
        plot.plot(*axes @ (panel.observed - centre).T, "o", c="#009e73", alpha=0.4, label="records")
        plot.plot(*axes @ (panel.simulated - centre).T, "x", c="#d55e00", ms=4, label="simulated")
        plot.set_title(panel.title, fontsize=10)
    for plot in grid[len(shown) :]:
        plot.remove()
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.supxlabel("first principal component")
    figure.supylabel("second principal component")
    write_figure(figure, path)
