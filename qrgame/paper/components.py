"""The paper's Figure 3: records and simulated sets in two principal components, by rewards."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import sparse

from qrgame.paper.figures import blank_figure, write_figure
from qrgame.runtime.arrays import Floats, Sets

_PANELS = 16
_POINTS = 300


class Panel(NamedTuple):
    title: str
    observed: Sets
    simulated: Sets


def panels(
    observed: sparse.csr_array,
    observed_totals: Floats,
    simulated: sparse.csr_array,
    simulated_totals: Floats,
    rng: Generator,
) -> tuple[Panel, ...]:
    """One for each total of the rewards that a set met; many totals are put in bands."""

    def some(sets: sparse.csr_array, within: Sets) -> Sets:
        return sets[rng.permutation(np.flatnonzero(within))[:_POINTS]].astype(bool).toarray()

    made = []
    totals = np.unique(observed_totals)
    for band in np.array_split(totals, min(len(totals), _PANELS)):
        seen = some(observed, np.isin(observed_totals, band))
        drawn = some(simulated, np.isin(simulated_totals, band))
        ends = dict.fromkeys(f"{total:.4g}" for total in band[[0, -1]].round(9) + 0)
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
