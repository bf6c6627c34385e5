"""Listing a pool: every allowed set that meets as many parities as its level."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from qrgame.oracle.queries import Oracle, Solver
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.xor.full_scan import full_scan
from qrgame.samplers.xor.parities import Parities
from qrgame.samplers.xor.plan import Plan
from qrgame.samplers.xor.pruned_scan import pruned_scan
from qrgame.samplers.xor.search import Known, best_first, search_width
from qrgame.samplers.xor.survey import LN2

_STRANGERS = 32
"""Known sets outside the pool that one query may have to exclude."""
_WASTED_FINDS = 2
_MOST_MEMBERS = 1 << 20
_ATTEMPTS = 64


class Overflow(OutOfReach):
    def __init__(self, message: str = "a pool grew too large to hold") -> None:
        super().__init__(message)


@dataclass(frozen=True, eq=False)
class Pool:
    sets: Sets
    log_weights: Floats
    """u(x) + level(x) ln 2. Their exponentials add up to an unbiased estimate of Z."""

    @property
    def log_total(self) -> float:
        return float(np.logaddexp.reduce(self.log_weights))

    @property
    def shares(self) -> Floats:
        return np.exp(self.log_weights - self.log_total)


def list_pools(solver: Solver, plan: Plan, seeds: list[int]) -> tuple[list[list[Pool]], int]:
    """A worker's job. For each seed, pools until one does not fail; and the MILP solves in all."""
    oracle = Oracle(solver, plan.model)

    def attempts(rng: Generator) -> Iterator[Pool]:
        for _ in range(_ATTEMPTS):
            yield (pool := PoolBuilder(oracle, plan, Parities(plan.model.size, rng)).run())
            if pool.log_total >= plan.survey.log_lower - LN2:
                return
        raise OutOfReach("every pool failed, so the lower bound misjudged Z; try another seed")

    return [list(attempts(np.random.default_rng(seed))) for seed in seeds], oracle.solves


class PoolBuilder:
    """The work on one pool. However a set turns up, `_admit` alone decides whether it belongs."""

    def __init__(
        self, oracle: Oracle, plan: Plan, parities: Parities, most: int = _MOST_MEMBERS
    ) -> None:
        self.oracle, self.plan, self.parities, self.most = oracle, plan, parities, most
        self.members = Known.among(oracle.model)
        self._width = 2

    def run(self) -> Pool:
        plan, model, last = self.plan, self.oracle.model, self.parities.nest.end
        known, level = plan.survey.known.sets, plan.first
        self._admit(known[self.parities.met(plan.survey.known.words) >= plan.known_levels])
        while level < last:
            band = plan.band(level)
            end = min(band.end, last)
            thresholds = plan.thresholds(np.arange(last + 1))
            batches: Iterator[Sets] = iter(())
            if band.method == "solver":
                end = self._ask_solver(level, end)
            elif band.budget is None:
                batches = full_scan(model, self.parities, level, thresholds[1:])
            else:
                scan = band.budget, band.groups, self.parities
                batches = pruned_scan(*scan, level, float(thresholds[end]))
            found, count = [known[:0]], 0
            for sets in batches:
                sets = sets[self._belong(sets)] if len(sets) else sets
                found.append(sets[self.oracle.allow(sets)])
                if (count := count + len(found[-1])) > self.most:
                    self._admit(np.concatenate(found))
                    found, count = [known[:0]], 0
            self._admit(np.concatenate(found))
            level = end
        utilities = self.members.utilities
        return Pool(self.members.sets, utilities + plan.levels(utilities) * LN2)

    def _belong(self, sets: Sets) -> Sets:
        return self.parities.met(sets) >= self.plan.levels(self.oracle.model.utility(sets))

    def _admit(self, sets: Sets) -> None:
        if len(sets) and len(sets := sets[self._belong(sets)]):
            self.members = Known.among(self.oracle.model, self.members.sets, sets)
        if len(self.members) > self.most:
            raise Overflow

    def _in_cell(self, sets: Sets, level: int) -> Sets:
        return sets[self.parities.met(sets) >= level]

    def _ask_solver(self, level: int, end: int) -> int:
        """List the levels from `level` to at most `end`. Returns the first that is left."""
        plan, model = self.plan, self.oracle.model
        seen = self._in_cell(plan.survey.known.sets, level)
        known = Known.among(model, seen, self._in_cell(self.members.sets, level))
        # Wide bands need fewer proofs, but each stranger in one costs a row or a query.
        strangers = plan.levels(known.utilities[~self._belong(known.sets)])
        crowded = strangers[_STRANGERS] if len(strangers) > _STRANGERS else math.inf
        end = int(max(level + 1, min(end, crowded, max(level, plan.searched) + self._width)))

        def threshold() -> float:
            return float(plan.thresholds(np.array(end)))

        # Pivots go to the sites that vary most among good sets; the rest are soon fixed.
        rates = plan.survey.known.sets[:1024].mean(axis=0)
        rows, _ = self.parities.reduced(level, np.argsort(np.abs(rates - 0.5), kind="stable"))
        cell, wasted = self.oracle.open(threshold(), rows), 0
        cell.exclude(known.above(threshold()).sets)
        self._width *= 2
        while len(found := cell.ask()):
            wasted += not self._belong(found).any()
            if wasted > _WASTED_FINDS and end > level + 1:
                self._width = max((end - level) // 2, 1)
                end, wasted = level + self._width, 0
                cell.raise_threshold(threshold())
            self._admit(found)
            if level < plan.searched:  # the search missed a hill, which may hold more
                nearby = best_first(model, found, search_width(model.size) // 8).above(threshold())
                cell.exclude(inside := self._in_cell(nearby.sets, level))
                self._admit(inside)
        return end
