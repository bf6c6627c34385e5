"""The core: the few sites that are hashed. The rest are summed out, and filled in by rejection.

Hashing n sites takes about as many parities as the model has bits of entropy, and no solver copes
with a hundred. So the other sites are summed out under a bound (see envelope/marginal.py), which
leaves a small choice model whose weight at each core is at least that of all its completions.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.oracle.presolve import UNDECIDED
from qrgame.oracle.queries import Oracle
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.errors import NoAllowedSet, OutOfReach
from qrgame.runtime.numerics import every_set
from qrgame.samplers.envelope.marginal import Marginal, sum_out
from qrgame.samplers.envelope.top import likeliest
from qrgame.samplers.xor.listing import Allowed
from qrgame.samplers.xor.top import TopSets

SMALL_CORE = 10
"""A query on this many sites takes a few milliseconds."""
_GROWTH = 0, 4
"""The numbers of further sites that are tried. Beyond these, a few more seldom mend the bound."""
_FEW_LEFT = 2
"""So few sites are not worth summing out."""
_MOST_LISTED = 1 << 16
"""A core with this many allowed sets takes a few milliseconds to rank."""
_SHORT_LIST = 512
"""How many top sets show what a larger core is like."""
_LEAST_PASSING = _SHORT_LIST // 16
"""If a custom block allows fewer of those, its best sets lie elsewhere."""
_GOOD_ACCEPTANCE = 0.5
"""A larger core costs more than it could then save."""
_LEAST_ACCEPTANCE = 0.02
_TRIAL_DRAWS = 256
_TUNINGS = 2
"""The bound is first tuned to a guess, and then to draws of the core that this gave."""


@dataclass(frozen=True, eq=False)
class Core:
    oracle: Oracle
    """Of the core's own model."""
    top: TopSets
    marginal: Marginal | None = None
    """None if every site is in the core."""
    judge: Oracle | None = None
    """Of the whole model, if the core ignores the constraints and leaves them to rejection."""
    acceptance: float = 1.0
    """About what share of the proposals is accepted."""

    @property
    def model(self) -> ChoiceModel:
        return self.oracle.model

    @property
    def rejecting(self) -> bool:
        return self.marginal is not None

    def propose(self, cores: Sets, rng: Generator) -> tuple[Sets, Floats]:
        """A whole set for each core, and the chance with which it must be accepted."""
        if self.marginal is None:
            return cores, np.ones(len(cores))
        sets, log_chances = self.marginal.fill(cores, rng)
        chances = np.exp(log_chances)
        return sets, chances if self.judge is None else chances * self.judge.allow(sets)


def choose_core(oracle: Oracle, allowed: Allowed, most: int, rng: Generator) -> Core:
    """The smallest core at which most proposals are accepted; failing that, the best; or all sites.

    `allowed` lists sets of the sites that the constraints touch. A core has at most `most` sites.
    """
    if allowed.complete and not len(allowed.sets):
        raise NoAllowedSet
    model = oracle.model
    touched = oracle.touched
    strengths = np.bincount(model.graph.pairs.ravel(), model.couplings.repeat(2) ** 2, model.size)
    strongest = np.argsort(-strengths, kind="stable")
    touched_first = np.r_[np.flatnonzero(touched), strongest[~touched[strongest]]]
    least = max(SMALL_CORE, int(touched.sum()))
    sizes = [least + more for more in _GROWTH if least + more <= most]
    constrained = (_tuned(oracle, touched_first[:size], allowed, rng) for size in sizes)
    relaxed = (_tuned(oracle, strongest[: SMALL_CORE + more], None, rng) for more in _GROWTH)
    # Where the constraints allow too many sets to list, rejection may enforce them more cheaply.
    few_allowed = allowed.complete and len(allowed.sets) <= _MOST_LISTED
    may_relax = not few_allowed and model.constraints.route is None and model.size > SMALL_CORE
    core = (_best(relaxed) if may_relax else None) or _best(constrained)
    if core is None and model.size > most:
        raise OutOfReach(f"its couplings or constraints leave over {most} sites to hash")
    return core or Core(oracle, _top_sets(oracle, allowed))


def _best(cores: Iterator[Core]) -> Core | None:
    tried = []
    for core in cores:
        if core.acceptance >= _GOOD_ACCEPTANCE:
            return core
        tried.append(core)
    best = max(tried, key=lambda core: core.acceptance, default=None)
    return best if best and best.acceptance >= _LEAST_ACCEPTANCE else None


def _tuned(oracle: Oracle, sites: Ints, allowed: Allowed | None, rng: Generator) -> Core:
    """The core on these sites. With no `allowed` sets it ignores the constraints."""
    if allowed is not None and len(sites) + _FEW_LEFT >= oracle.model.size:
        return Core(oracle, _top_sets(oracle, allowed))
    cores = (oracle.model.linear[sites] > 0)[None]
    for _ in range(_TUNINGS):
        marginal = sum_out(oracle.model, sites, cores)
        if allowed is None:
            own = Oracle(oracle.solver, marginal.model, oracle.tally)
            top = TopSets.among(own.model, every_set(len(sites)), -math.inf)
        else:
            own = oracle.on_sites(sites, marginal.model)
            top = _top_sets(own, allowed)
        cores = top.pick(rng.random(_TRIAL_DRAWS)) if len(top) else cores
    core = Core(own, top, marginal)
    sets, chances = core.propose(cores, rng)
    if allowed is not None:
        return replace(core, acceptance=float(chances.mean()))
    if (oracle.presolve(sets) == UNDECIDED).any():  # such proposals would cost a query each
        return replace(core, acceptance=0.0)
    return replace(core, judge=oracle, acceptance=float(np.mean(chances * oracle.allow(sets))))


def _top_sets(oracle: Oracle, allowed: Allowed) -> TopSets:
    """All the allowed sets; or else the best, proved; or else those that a search has reached."""
    model = oracle.model
    free = ~oracle.touched
    count = len(allowed.sets) << int(free.sum())
    if allowed.complete and (count <= _MOST_LISTED or not free.any()):
        return TopSets.among(
            model, _joined(allowed.sets, every_set(int(free.sum())), free), -math.inf
        )
    if model.constraints.route is None:
        with suppress(OutOfReach):
            top = proved_top_sets(oracle, _SHORT_LIST)
            if top.complete or len(top) >= _LEAST_PASSING:
                return top
    unvisited = np.zeros((1, free.sum()), dtype=bool)
    return TopSets.among(model, _joined(allowed.sets, unvisited, free), math.inf)


def _joined(constrained: Sets, others: Sets, free: Sets) -> Sets:
    """Each set of the constrained sites, with each set of the `free` ones."""
    sets = np.empty((len(constrained), len(others), len(free)), dtype=bool)
    sets[:, :, ~free] = constrained[:, None]
    sets[:, :, free] = others
    return sets.reshape(-1, len(free))


def proved_top_sets(oracle: Oracle, count: int) -> TopSets:
    """The allowed ones among the `count` best sets that meet the linear rows."""
    model = oracle.model
    sets = likeliest(model, count)
    floor = float(model.utility(sets).min()) if len(sets) == count else -math.inf
    top = TopSets.among(model, sets[oracle.allow(sets)], floor)
    if top.complete and not len(top):
        raise NoAllowedSet
    return top
