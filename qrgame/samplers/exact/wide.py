"""Elimination for wide models: transfer matrices on a grid, and conditioning.

Transfer matrices sum out several sites at once. The *front* is a table over the latest sites, with
the oldest in its highest bits. A small matrix adds a few sites to it and sums out the oldest. That
needs an order in which new sites meet only the oldest of the front, as a grid's diagonals do.

Conditioning fixes a few sites in every way, and eliminates the rest each time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import softmax

from qrgame.game.choice import ChoiceModel, Constraints, Graph
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.numerics import UNDERFLOW
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.exact.elimination import Elimination, EliminationTree
from qrgame.samplers.exact.method import Method
from qrgame.samplers.exact.ordering import Order, follow
from qrgame.samplers.exact.products import subsets
from qrgame.samplers.reduction import Reduction

_BAND_PAYS_FROM = 2**14
"""Table entries a site."""
_SITES_AT_ONCE, _MOST_MET = 4, 8
"""A transfer adds so many sites, which may meet at most so many of the front."""
_HEADROOM = 1e40
"""The way back is scaled by this, so that it overflows if a weight lost to underflow matters."""
_CACHED_ENTRIES, _NEARLY_ALL = 2**21, 0.9
"""Past so many, a site that this share of the entries depends on is fixed even if they fit."""


def plan_elimination(
    graph: Graph, order: Order, nonempty: bool, max_bytes: int, most_entries: int
) -> Method | None:
    """Fix sites until the rest fit. None if that would take more than `most_entries` in all."""
    free = np.ones(graph.size, bool)
    while order.entries << int(np.count_nonzero(~free)) <= most_entries:
        tree = EliminationTree(graph, order, max_bytes)
        fits = bool(tree.segments)
        wide = order.entries > _BAND_PAYS_FROM * graph.size
        banded = fits and wide and free.all() and not nonempty
        if banded and (transfers := plan_transfers(graph, order.sites, max_bytes)):
            return Band(tree, nonempty, transfers)
        cached = order.entries < _CACHED_ENTRIES
        if fits and (cached or _loads(tree, power=1).max() < _NEARLY_ALL * order.entries):
            return Elimination(tree, nonempty) if free.all() else Conditioned(tree, nonempty, free)
        if not order.width:
            break
        site = tree.sites[_loads(tree, power=2).argmax()]
        free[np.flatnonzero(free)[site]] = False
        pairs = graph.pairs[(graph.pairs != site).all(axis=1)]
        graph = Graph(graph.size - 1, pairs - (pairs > site))
        order = follow(graph, [k - int(k > site) for k in order.sites if k != site], most_entries)
    return None


def _loads(tree: EliminationTree, power: float) -> Floats:
    """For each step, the sum of size^power over the tables that depend on its site."""
    weights = np.repeat(tree.sizes ** float(power), np.diff(tree.starts))
    return np.bincount(tree.members, weights).astype(float)


@dataclass(frozen=True)
class Conditioned(Elimination):
    free: Sets

    def seconds(self, model: ChoiceModel) -> float:
        return 2.0 ** np.count_nonzero(~self.free) * (3e-4 + super().seconds(model))

    def totals(self, model: ChoiceModel) -> tuple[float, Floats]:
        total = -math.inf
        moments = np.zeros(len(model.parameters))
        for case, method, rest in self._cases(model):
            log_weight, found = method.totals(rest)
            whole = case.restore(
                model, Estimate(guarantee="exact", model=rest, replicates=found[None])
            )
            total = float(np.logaddexp(total, log_weight + rest.offset))
            moments += math.exp(log_weight + rest.offset - total) * (whole.moments - moments)
        return total - model.offset, moments

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Sets:
        logs = [method.totals(rest)[0] + rest.offset for _, method, rest in self._cases(model)]
        picked = rng.choice(len(logs), count, p=softmax(logs))
        sets = np.empty((count, model.size), bool)
        for number, (case, method, rest) in enumerate(self._cases(model)):
            if len(rows := np.flatnonzero(picked == number)):
                drawn = Draws(guarantee="exact", sets=method.draw(rest, len(rows), rng))
                sets[rows] = case.restore(model, drawn).sets
        return sets

    def _cases(self, model: ChoiceModel) -> Iterator[tuple[Reduction, Elimination, ChoiceModel]]:
        """For each way to visit the fixed sites: the way back, the method, and what is left."""
        weights = 1.0 * (np.flatnonzero(~self.free)[:, None] == np.arange(model.size))
        for visits in map(np.array, product([0.0, 1.0], repeat=len(weights))):
            case = Reduction(model.graph, Constraints(weights, visits, visits), self.free)
            method = Elimination(self.tree, nonempty=self.nonempty and not visits.any())
            yield case, method, case.reduce(model)


class Transfer(NamedTuple):
    shape: tuple[int, int, int]
    """The ways to visit the old sites that are summed out, those that stay, and the new ones."""
    terms: Ints
    """The parameters of the new sites and of their pairs with earlier ones."""
    bits: Ints
    """The two sites of each term, as bits of the matrix's entries."""

    def statistics(self) -> Floats:
        return subsets(math.prod(self.shape).bit_length() - 1)[:, self.bits].prod(axis=2)


def plan_transfers(graph: Graph, order: list[int], max_bytes: int) -> list[Transfer] | None:
    """None unless the order suits them and all the fronts fit."""
    places = np.argsort(order)
    # Each term's two places in the order. A site's own term has the same one twice.
    earlier, later = np.sort(np.r_[np.c_[places, places], places[graph.pairs]], axis=1).T
    by_later = np.argsort(later, kind="stable")
    starts = np.searchsorted(later[by_later], np.arange(graph.size + 1))
    # The oldest place that any term from each place on still needs.
    needed = np.minimum.accumulate(np.r_[earlier[by_later], graph.size][::-1])[::-1][starts]
    transfers = []
    oldest = 0
    for begin in range(0, graph.size, _SITES_AT_ONCE):
        end = min(begin + _SITES_AT_ONCE, graph.size)
        terms = by_later[starts[begin] : starts[end]]
        ends = np.c_[earlier[terms], later[terms]]
        # The front's sites before `kept` are summed out, and those from `unmet` on meet no new one.
        kept = min(int(needed[end]), begin)
        unmet = int(ends[ends < begin].max(initial=kept - 1)) + 1
        front_bytes = 8 * 2 ** (end - kept)
        max_bytes -= front_bytes
        if unmet - oldest > _MOST_MET or max_bytes < front_bytes:
            return None
        shape = 2 ** (kept - oldest), 2 ** (unmet - kept), 2 ** (end - begin)
        bits = end - 1 - ends - (ends < begin) * (begin - unmet)
        transfers.append(Transfer(shape, terms, bits))
        oldest = kept
    return transfers


@dataclass(frozen=True)
class Band(Elimination):
    """Elimination still makes the draws, and takes utilities whose range exp cannot hold."""

    transfers: list[Transfer]

    def seconds(self, model: ChoiceModel) -> float:
        return 1e-4 * len(self.transfers) + super().seconds(model) / 4

    @np.errstate(over="ignore", invalid="ignore")
    def totals(self, model: ChoiceModel) -> tuple[float, Floats]:
        return self._multiply(model) or super().totals(model)

    def _multiply(self, model: ChoiceModel) -> tuple[float, Floats] | None:
        front = np.ones(1)
        log_partition = 0.0
        kept = []
        for transfer in self.transfers:
            check_deadline()
            logs = transfer.statistics() @ model.parameters[transfer.terms]
            if logs.min() - logs.max() < UNDERFLOW:
                return None
            scale = logs.max() + math.log(front.max())
            matrix = np.exp(logs - scale).reshape(transfer.shape).swapaxes(0, 1)
            before = front.reshape(*transfer.shape[:2], -1).swapaxes(0, 1)
            front = before.mT @ matrix
            log_partition += scale
            kept.append((transfer, matrix, before))
        total = front.sum()
        moments = np.empty(len(model.parameters))
        front[:] = _HEADROOM / total  # From here on it holds the weight of what lies ahead.
        for transfer, matrix, before in reversed(kept):
            check_deadline()
            after = front.reshape(len(before), -1, transfer.shape[2])
            joint = (before @ after * matrix).swapaxes(0, 1)
            moments[transfer.terms] = joint.ravel() @ transfer.statistics() / _HEADROOM
            front = np.matmul(matrix, after.mT, out=before).swapaxes(0, 1)
        return (log_partition + math.log(total), moments) if np.isfinite(moments).all() else None
