"""How each band of levels is best listed, and how long a pool should take.

Predictions come from operation counts. They steer the work and never change a pool.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints
from qrgame.samplers.xor.full_scan import full_scan_seconds
from qrgame.samplers.xor.pruned_scan import Budget, budgets
from qrgame.samplers.xor.survey import LN2, Survey

PAST_ALL = 10_000
"""A level that no pool reaches."""
_WIDTHS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 32, PAST_ALL])
_LONGEST_SCAN = 120.0


class Band(NamedTuple):
    method: Literal["solver", "full scan", "pruned scan"]
    end: int
    """The first level that it leaves for later."""
    seconds: float
    budget: Budget | None = None
    groups: int = 1


@dataclass(eq=False)
class Plan:
    """Set x has level max(0, floor((tau - u(x)) / ln 2)), and must meet that many parities."""

    survey: Survey
    tau: float
    every_cell: bool = False
    _scans: dict[int, Band | None] = field(default_factory=dict)

    @property
    def model(self) -> ChoiceModel:
        return self.survey.model

    def levels(self, utilities: Floats) -> Ints:
        return np.floor(np.maximum(self.tau - utilities, 0) / LN2).astype(np.int64)

    def thresholds(self, ends: Ints) -> Floats:
        """Utilities that every set of a level before each of `ends` has, despite rounding."""
        return self.tau - ends * LN2 - 1e-6 - 1e-12 * np.abs(self.model.parameters).sum()

    @cached_property
    def first(self) -> int:
        """The first level that the known sets are not proved to cover."""
        return PAST_ALL if self.survey.complete else int(self.levels(np.array(self.survey.floor)))

    @cached_property
    def searched(self) -> int:
        """The level down to which the search has probably found every set."""
        return int(self.levels(self.survey.known.utilities[-1]))

    @cached_property
    def known_levels(self) -> Ints:
        return self.levels(self.survey.known.utilities)

    def band(self, level: int) -> Band:
        """The band that starts at `level`."""
        if scan := self._scan(level):
            return scan
        end = level + 1
        while end <= self.model.size and self._scan(end) is None:
            end += 1
        return Band(
            "solver", end if end <= self.model.size else PAST_ALL, self._solver_seconds(end)
        )

    @cached_property
    def query_seconds(self) -> float:
        """A rough fit to HiGHS."""
        base = 0.03 * 2 ** min(max((self.model.size - 30) / 6, -2), 100)
        return base + 0.15 * (2 ** min(self._doublings, 100) - 1)

    def _solver_seconds(self, level: int) -> float:
        """Past the search's depth the solver has to find members, and each costs a query."""
        unsearched = max(min(level, 60) - self.searched, 0)
        return float(self.query_seconds * (2**unsearched + self._unknown_members))

    @cached_property
    def _unknown_members(self) -> float:
        known, log_lower = self.survey.known, self.survey.log_lower
        share = max(known.worse_half, 1 - np.exp(known.log_weight - log_lower))
        return float(np.exp(np.clip(log_lower - self.tau, -50, 50)) * share)

    @cached_property
    def _doublings(self) -> float:
        """Of the solver's tree. They go by how many typical couplings the relaxation gains over
        the best set at x = 1/2, and are fewer where the sites lean one way there.
        """
        model, sizes = self.model, np.abs(self.model.couplings)
        relaxed = model.offset + (model.linear.sum() + np.maximum(model.couplings, 0).sum()) / 2
        rows = model.constraints.whole
        used = rows.weights.sum(axis=1) / 2
        if not sizes.any() or (used != used.clip(rows.lower, rows.upper)).any():
            return 0.0
        gained = (relaxed - self.survey.known.utilities[0]) / max(sizes @ sizes / sizes.sum(), 0.5)
        fields = 2 * model.linear + model.coupling_matrix().sum(axis=1)
        leaning = min(np.sqrt(fields @ fields / (2 * sizes @ sizes)), 1)
        return max(float(gained / (4 + 3 * leaning)), 0.0)

    def seconds(self) -> float:
        level, total = self.first, 0.0
        while level <= self.model.size:
            band = self.band(level)
            level, total = band.end, total + band.seconds
        return total

    def _scan(self, level: int) -> Band | None:
        if self.every_cell or not self.survey.scannable:
            return None
        if level not in self._scans:
            band = Band("full scan", PAST_ALL, full_scan_seconds(self.model, level))
            if band.seconds > 2e-3:
                pruned = self._pruned(level)
                # A full scan also covers every later level.
                band = pruned if pruned.seconds < band.seconds / 3 else band
            worth = min(max(self._solver_seconds(level) / 2, 0.02), _LONGEST_SCAN)
            self._scans[level] = band if band.seconds <= worth else None
        return self._scans[level]

    def _pruned(self, level: int) -> Band:
        """The pruned scan that covers the most levels for its time."""
        ends, options = level + _WIDTHS, []
        for budget in self._budgets:
            for groups in {1, min(max(self.model.size // 8, 1), 16)}:
                seconds = budget.seconds(level, self.thresholds(ends), groups)
                rates = seconds / np.minimum(_WIDTHS, 12)
                k = len(ends) - 1 - int(np.argmin(rates[::-1]))
                band = Band("pruned scan", int(ends[k]), float(seconds[k]), budget, groups)
                options.append((rates[k], band))
        return min(options, key=lambda option: option[0])[1]

    @cached_property
    def _budgets(self) -> list[Budget]:
        return budgets(self.model, self.survey.known.sets[0])
