"""Listing a large cell in which every set of interest is cheap by some linear measure.

A budget is a cost for each site that differs from a base set, and a limit on the sum. The
parities fix some sites from the others, so a depth-first search over the others is complete.
With the sites dealt into a ring of g groups, the cycle lemma says that from some starting group,
the first t groups spend at most t/g of the limit for every t: g narrow searches cover the cell.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets, Words
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.xor.parities import Parities

_NODES_AT_ONCE = 1 << 23
_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SLOPES = np.geomspace(1e-3, 100, 48)


@dataclass(frozen=True, eq=False)
class Budget:
    """Each allowed x has costs . (x xor base) <= allowance - rate * u(x)."""

    costs: Floats
    base: Sets
    allowance: float
    rate: float

    @classmethod
    def from_row(cls, weights: Floats, upper: float, rate: float) -> "Budget":
        """From weights . x <= upper - rate * u(x)."""
        allowance = upper - np.minimum(weights, 0).sum() + 1e-9 * np.abs(weights).sum()
        return cls(np.abs(weights), weights < 0, allowance, rate)

    def seconds(self, level: int, thresholds: Floats, groups: int) -> Floats:
        """The predicted time to list the cell at `level` down to each threshold."""
        limits, free = self.allowance - self.rate * thresholds, max(len(self.costs) - level, 0)
        if groups == 1:
            nodes = _count(np.sort(self.costs)[::-1][:free], limits, 1)
        else:
            nodes = _count(self.costs, limits, free / len(self.costs)) * groups / 4
        survivors = _count(self.costs, limits, 1) / 2.0 ** min(level, 64)
        return groups * (3e-4 + 2e-7 * level**2) + 2.5e-9 * nodes + 3e-7 * survivors


def _count(costs: Floats, limits: Floats, share: float) -> Floats:
    """About how many subsets of a share of the sites cost at most that share of each limit."""
    slopes = _SLOPES / (costs.mean() + 1e-12 if len(costs) else 1)
    logs = np.log1p(np.exp(-slopes[:, None] * costs)).sum(axis=1) + limits[:, None] * slopes
    return np.exp(np.clip(share * logs.min(axis=1), 0, 200)) / 6  # Chernoff's bound runs high


def budgets(model: ChoiceModel, best: Sets) -> list[Budget]:
    """One from the utility around the `best` set, and one from each side of each constraint."""
    signs = np.where(best, -1.0, 1.0)
    couplings = model.coupling_matrix()
    losses = -signs * (model.linear + couplings @ best)
    couplings *= np.outer(signs, signs)
    # Two ways to bound what flipped sites gain from each other.
    shared, spectral = np.maximum(couplings, 0).sum(axis=1), np.linalg.eigvalsh(couplings)[-1]
    costs = losses - (shared if shared.mean() < spectral else spectral) / 2
    top = float(model.utility(best[None])[0])
    found = [Budget.from_row(costs * signs, top - costs @ best, 1)]
    rows = model.constraints.whole
    for weights, lower, upper in list(zip(rows.weights, rows.lower, rows.upper, strict=True))[:8]:
        sides = (weights, upper), (-weights, -lower)
        found += [Budget.from_row(row, end, 0) for row, end in sides if np.isfinite(end)]
    return found


def pruned_scan(
    budget: Budget, groups: int, parities: Parities, level: int, threshold: float
) -> Iterator[Sets]:
    """Points that meet `level` parities, among them every allowed one with u >= threshold."""
    limit = budget.allowance - budget.rate * threshold
    size, by_cost = len(budget.costs), np.argsort(budget.costs, kind="stable")
    for turn in range(groups if limit >= 0 else 0):
        group = np.empty(size, dtype=np.int64)
        group[by_cost] = (np.arange(size) - turn) % groups
        # The cheapest sites of the last groups would branch most, so the parities fix those.
        rows, pivots = parities.reduced(level, by_cost[np.argsort(-group[by_cost], kind="stable")])
        free = by_cost[np.argsort(group[by_cost], kind="stable")]
        free = free[~np.isin(free, pivots)]
        effects = rows[:, free].T
        unflipped = (rows[:, :-1] & budget.base).sum(axis=1) % 2 != rows[:, -1]
        watched = np.argsort(-budget.costs[pivots])[:64]
        words = np.r_[effects, unflipped[None]][:, watched] @ (
            np.uint64(1) << np.arange(len(watched), dtype=np.uint64)
        )
        prices = np.pad(budget.costs[pivots[watched]], (0, 64 - len(watched))).reshape(8, 8)
        search = (
            budget.costs[free],
            limit * (group[free] + 1) / groups,
            np.searchsorted(group[free], group[free], side="right"),
            words,
            prices @ _BYTES.T,
            limit,
        )
        path = np.full(len(free) + 2, -1, dtype=np.int64)
        depth = 0
        while depth >= 0:
            check_deadline()
            found = np.zeros((4096, len(free)), dtype=bool)
            depth, count = _search(*search, path, depth, found)
            flips = np.empty((count, size), dtype=bool)
            flips[:, free] = found[:count]
            sums = found[:count].astype(np.float32) @ effects.astype(np.float32)
            flips[:, pivots] = (sums.astype(np.int32) & 1) != unflipped
            yield flips ^ budget.base


@kernel
def _search(
    costs: Floats,
    limits: Floats,
    next_group: Ints,
    words: Words,
    prices: Floats,
    limit: float,
    path: Ints,
    depth: int,
    found: Sets,
) -> tuple[int, int]:
    """Resume at the node path[:depth], not yet tested. Returns the next depth and the count."""
    size, count = len(costs), 0
    spent = np.empty(size + 1)
    word = np.empty(size + 1, dtype=np.uint64)
    spent[0], word[0] = 0.0, words[size]
    for k in range(depth):
        spent[k + 1], word[k + 1] = spent[k] + costs[path[k]], word[k] ^ words[path[k]]
    for _ in range(_NODES_AT_ONCE):
        total = spent[depth]
        for byte in range(8):
            total += prices[byte, (word[depth] >> np.uint64(8 * byte)) & np.uint64(255)]
        if total <= limit:
            for k in range(depth):
                found[count, path[k]] = True
            count += 1
        site = path[depth - 1] + 1 if depth else 0
        while site == size or spent[depth] + costs[site] > limits[site]:
            if site < size:
                site = next_group[site]  # costs rise within a group
            elif depth:
                depth -= 1
                site = path[depth] + 1
            else:
                return -1, count
        path[depth] = site
        spent[depth + 1], word[depth + 1] = spent[depth] + costs[site], word[depth] ^ words[site]
        depth += 1
        if count == len(found):
            break
    return depth, count
