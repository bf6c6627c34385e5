"""The contract that every sampler keeps."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal, Protocol, get_args

import numpy as np
from numpy.random import Generator
from scipy.special import stdtrit

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.numerics import UNSEEN

Guarantee = Literal["exact", "bounded", "heuristic"]
"""From strongest to weakest."""
_MOST_REPLICATES = 10
"""With this many, Student's t is within a sixth of the normal quantile."""


def weaker(one: Guarantee, other: Guarantee) -> Guarantee:
    return max(one, other, key=get_args(Guarantee).index)


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """How far an answer can be trusted, and what it took."""

    guarantee: Guarantee
    """It is "exact" to within rounding, "bounded" if sampled within `delta`, or "heuristic"."""
    delta: float | None = None
    """Each draw's probability is within this factor of the truth."""
    risk: float = 0.0
    """The chance that a step on which `delta` rests went wrong."""
    milp_solves: int = 0
    """The queries that went to the MILP solver."""
    hashed_queries: int = 0
    """How many of `milp_solves` held a parity."""
    scanned_cells: int = 0
    """Hashed cells that were listed without the solver."""
    hashed_sites: int = 0
    """The size of the core that was hashed. The other sites were filled in by rejection."""
    doubts: tuple[str, ...] = ()
    """A sentence for each of the sampler's own checks that failed."""
    sampler: str = ""
    """Who did the work. A sampler may leave this and the next empty."""
    reason: str = ""
    """Why it was chosen."""


@dataclass(frozen=True, kw_only=True)
class Draws(Provenance):
    """What a sampler's `draw` returns: a row of `sets` for each draw."""

    sets: Sets

    def as_estimate(self, model: ChoiceModel) -> "Estimate":
        """The draws' plain mean, in as many equal replicates as divide them."""
        count = len(self.sets)
        parts = next((k for k in range(_MOST_REPLICATES, 1, -1) if count % k == 0), count)
        shares = np.full(count // parts, parts / count)
        replicates = [model.moments(part, shares) for part in np.split(self.sets, parts)]
        return Estimate(
            model=model,
            replicates=np.array(replicates),
            sets=self.sets,
            weights=np.full(count, 1 / count),
            resolution=1 / count,
            **{key.name: getattr(self, key.name) for key in fields(Provenance)},
        )


@dataclass(frozen=True, kw_only=True)
class Estimate(Provenance):
    """What a sampler's `estimate` returns: the model's moments, and log Z if it has that."""

    model: ChoiceModel
    replicates: Floats
    """Independent, equally good estimates of the moments: one row if exact, else two or more."""
    errors: Floats | None = None
    """Each moment's standard error, where the sampler knows better than its replicates show."""
    log_partition: float | None = None
    log_partition_error: float = 0.0
    """One standard error. An error that is not known is NaN."""
    sets: Sets | None = None
    """A weighted sample, for reweighting to nearby models. An exact estimate has none."""
    weights: Floats | None = None
    """They sum to one."""
    strata: Ints | None = None
    """The case of each set, in rising order, where the model has several."""
    resolution: float = 0.0
    """1 / the number of draws: an event three times as likely shows in 95% of estimates."""
    peaked: bool = False
    """Whether `sets` lists the heavy sets, each once, with weights that are all but exact."""

    @cached_property
    def moments(self) -> Floats:
        return self.replicates.mean(axis=0)

    @cached_property
    def moment_errors(self) -> Floats:
        """Standard errors, such that about 95% of the moments lie within two of the truth."""
        if self.errors is not None:
            return self.errors
        if self.guarantee == "exact":
            return np.zeros(len(self.moments))
        count = len(self.replicates)
        if count < 2:
            return np.full(len(self.moments), np.nan)
        spread = self.replicates.std(axis=0, ddof=1) / np.sqrt(count)
        half_width = np.hypot(stdtrit(count - 1, 0.975) * spread, UNSEEN * self.resolution)
        return half_width / 2

    @property
    def visit_rates(self) -> Floats:
        return self.moments[: self.model.size]


class Sampler(Protocol):
    """Results depend on the model, the effort and the generator alone, never on the clock.

    A type with several trips or sizes reaches a sampler one case at a time, unless the sampler has
    a true attribute `takes_cases`.
    """

    @property
    def name(self) -> str:
        """As results and refusals show it."""

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        """Predicted seconds for an estimate worth 10,000 draws, from operation counts.

        It answers within a fraction of a second, or raises OutOfReach with the reason.
        """
        ...

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        """Moments about as good as `effort` independent draws would give.

        log Z comes too where it is free, and with `normalise` wherever it can be had.
        """
        ...

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        """`count` allowed sets, each drawn from the model."""
