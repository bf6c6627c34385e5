"""Gibbs chains on a choice model: the one way to run them, for every sampler that does.

A sweep preserves P, so chains that start from P give unbiased moments. Each visit is replaced by
its chance given the other sites (Rao-Blackwellisation). Chains see linear rows, and no route.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import stdtrit

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Sets, Words
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.base import Estimate
from qrgame.samplers.mcmc import scans
from qrgame.samplers.mcmc.scans import BLOCK

REPLICATES = 16
"""A sampled estimate comes in so many independent parts, whose spread gives its errors."""
STUDENT = float(stdtrit(REPLICATES - 1, 0.975)) / 2
"""Widens their standard error, so that two errors hold 95%."""
FORBIDDING = 1e200
"""A penalty that no utility outweighs. Infinity would give NaN where nothing is violated."""
_KEPT_BYTES = 50_000_000
"""For the sets that an estimate hands on, to be reweighted."""
_CELLS_AT_ONCE = 1 << 20
_PRODUCT_GAIN = 40
"""A matrix product does about so many terms in the time that a loop over pairs does one."""
_SECONDS_AT_ONCE = 0.05
"""Of compiled work, by operation counts, between two looks at the time limit."""
_DENSE_FROM = 1 / 16
"""Pairs over sites squared, past which updating every field beats following the neighbours."""
_SWEEP_SECONDS, _SITE_SECONDS = 8e-8, 2e-9
_DENSE_COUPLING_SECONDS, _SPARSE_COUPLING_SECONDS = 2e-11, 1e-10
_ROWS_SLOWDOWN = 20
"""A sweep under rows, with its swaps, takes at most about this many plain ones."""
_LEAST_SEEN = 1e-7
"""A pair neither of whose sites was visited more than this, for its rate, has no ratio estimate."""


class Observed(NamedTuple):
    sets: Sets
    """Each chain's kept states, together and in order."""
    moments: Floats
    """A row for each replicate."""


class Chains:
    """A model laid out for the compiled sweeps."""

    def __init__(self, model: ChoiceModel) -> None:
        self.model = model
        self.terms = terms = _lay_out(model)
        per_coupling = _SPARSE_COUPLING_SECONDS if len(terms.others) else _DENSE_COUPLING_SECONDS
        updating = _SITE_SECONDS * model.size + per_coupling * len(terms.couplings)
        self.sweep_seconds = _SWEEP_SECONDS + updating
        """A rough cost, from operation counts."""
        words = np.empty(_padded(model.size) // 8, np.uint64)
        self._scratch = scans.Scratch(
            low=_aligned_zeros(len(terms.linear)),
            high=_aligned_zeros(len(terms.linear)),
            words=words,
            leading=words.view(np.uint8),
        )
        # Each row is in units of about its largest weight. Powers of two keep its sums exact.
        weights, lower, upper, _ = model.constraints.whole
        unit = 2 ** np.log2(np.abs(weights).max(axis=1, initial=1)).round()
        self._rows = scans.ScaledRows(weights / unit[:, None], lower / unit, upper / unit)

    def violation(self, sets: Sets) -> Floats:
        """How far each set oversteps the rows, in the units that a penalty is charged on."""
        weights, lower, upper = self._rows
        used = sets @ weights.T if len(lower) else np.zeros((len(sets), 0))
        return np.abs(used - used.clip(lower, upper)).sum(axis=1)

    def run(
        self,
        starts: Sets,
        length: int,
        rng: Generator,
        *,
        keep: int = 1,
        replicates: int = 0,
        gap: int = 1,
        penalty: float | Floats | None = FORBIDDING,
        coldness: float | Floats = 1.0,
    ) -> Observed:
        """Run a chain from each start, and look at it `length` times, `gap` sweeps apart.

        It keeps `keep` evenly spaced sets of each chain, ending with the last, and gives moments
        for each of `replicates` equal groups of chains. A set's log-weight is
        coldness * u - penalty * violation, and each may have a value for every look. With no
        penalty a chain ignores the rows and is seen only while it meets them, which preserves the
        constrained P too.
        """
        model = self.model
        count = len(starts)
        row_count = len(self._rows.lower)
        schedule = None
        if penalty is not None and (row_count or np.any(coldness != 1)):
            schedule = np.empty((length, 2))
            schedule[:, 0] = coldness
            schedule[:, 1] = penalty
        codes = starts * np.uint8(2)
        kept = np.empty((count, keep, model.size), bool)
        groups = np.arange(count) * replicates // max(count, 1)
        totals = scans.Totals(
            moments=np.zeros((replicates, len(model.parameters)) if replicates else (1, 0)),
            visits=np.zeros((max(replicates, 1), model.size)),
            edges=_aligned_zeros(len(self.terms.couplings)),
        )
        slowdown = _ROWS_SLOWDOWN + row_count if row_count else 1
        for some, first, stop in _slices(count, length, self.sweep_seconds * (gap + 1) * slowdown):
            keys = new_keys(len(groups[some]), rng)
            batch = scans.Batch(
                codes[some], keys, kept[some], groups[some], first, stop, length, gap
            )
            scans.observe_chains(self.terms, self._scratch, self._rows, schedule, batch, totals)
        share = replicates / max(count * length, 1)
        moments = share * totals.moments
        if replicates > 1:  # a caller who pools lone runs needs each of them unbiased
            _pairs_as_ratios(model, moments, share * totals.visits)
        return Observed(kept.reshape(-1, model.size), moments)

    def from_past(self, keys: Words, sweeps: int, stop_early: bool = False) -> tuple[Sets, Floats]:
        """Run every set at once from `sweeps` ago, ignoring the rows.

        It gives the sets now, which are unique where the chains met within `sweeps`, and two rows:
        the meeting times and the lags.
        """
        codes = np.empty((len(keys), self.model.size), np.uint8)
        out = np.empty((len(keys), 2))
        for some, _, _ in _slices(len(keys), 1, (sweeps + 1) * self.sweep_seconds):
            out[some] = scans.bound_chains(
                self.terms, self._scratch, codes[some], keys[some], sweeps, stop_early
            )
        return codes == 2, out.T


def per_chain(model: ChoiceModel, effort: int, chains: int) -> tuple[int, int]:
    """Each chain's share of the effort, and how many of those sets there is room to keep."""
    draws = max(-(-effort // chains), 1)
    return draws, min(draws, max(_KEPT_BYTES // (model.size + 8) // chains, 1))


def pooled(model: ChoiceModel, sets: Sets, replicates: Floats, draws: float) -> Estimate:
    """An estimate from sets of equal weight. It is heuristic until the caller says otherwise."""
    return Estimate(
        guarantee="heuristic",
        model=model,
        replicates=replicates,
        sets=sets,
        weights=np.full(len(sets), 1 / len(sets)),
        resolution=1 / draws,
    )


def utilities(model: ChoiceModel, sets: Sets) -> Floats:
    """As model.utility, in slices, and by a matrix product where that is quicker."""
    visit_rate = sets[:: 1 + len(sets) // 64].mean()
    dense = len(model.couplings) * visit_rate > model.size**2 / _PRODUCT_GAIN
    half = model.coupling_matrix() / 2 if dense else None
    values = []
    for some in np.array_split(sets, 1 + sets.size // _CELLS_AT_ONCE):
        check_deadline()
        if half is None:
            values.append(model.utility(some))
        else:
            values.append(np.vecdot(some @ half + model.linear, some) + model.offset)
    return np.concatenate(values)


def new_keys(count: int, rng: Generator) -> Words:
    return rng.integers(1 << 64, size=count, dtype=np.uint64)


def _lay_out(model: ChoiceModel) -> scans.Terms:
    size = model.size
    first, second = model.graph.pairs.T
    if len(first) > _DENSE_FROM * size * size:
        starts = np.arange(size + 1) * _padded(size)
        others = np.zeros(0, np.uint32)
        places = np.array([starts[first] + second, starts[second] + first], np.uint32)
    else:
        neighbours = model.graph.neighbours
        degrees = np.diff(neighbours.starts)
        starts = np.concatenate([[0], _padded(degrees).cumsum()])
        edges = np.arange(2 * len(first)) + (starts - neighbours.starts)[:-1].repeat(degrees)
        others = (size + np.arange(starts[-1]) % BLOCK).astype(np.uint32)
        others[edges] = neighbours.sites
        from_second = neighbours.sites == first[neighbours.pairs]
        places = np.empty((2, len(first)), np.uint32)
        places[from_second.astype(int), neighbours.pairs] = edges
    linear = np.zeros(_padded(size + BLOCK))
    linear[:size] = model.linear
    couplings = _aligned_zeros(starts[-1] + 1)
    couplings[places] = model.couplings

    def field_with(chosen: Floats) -> Floats:
        return model.linear + np.add.reduceat(chosen, starts[:-1]) * (np.diff(starts) > 0)

    return scans.Terms(
        linear=linear,
        starts=starts.astype(np.uint64),
        others=others,
        couplings=couplings,
        least=field_with(np.minimum(couplings, 0)),
        most=field_with(np.maximum(couplings, 0)),
        places=places,
    )


def _pairs_as_ratios(model: ChoiceModel, moments: Floats, visits: Floats) -> None:
    """Make pair rates ratio estimates: P(i) times the mean chance of j while i is visited.

    That removes the luck in how often i was visited, which is most of their noise. Each row becomes
    the pooled ratio to first order.
    """
    sites, pairs = np.hsplit(moments, [model.size])
    first, second = model.graph.pairs.T
    rates = sites.mean(axis=0)
    luck = (1 + (visits - sites) / np.maximum(rates, 1e-300)) / 2
    seen = luck.mean(axis=0)[first] + luck.mean(axis=0)[second]
    scale = (seen > _LEAST_SEEN) / np.maximum(seen, _LEAST_SEEN)
    ratio = np.where(scale, scale * pairs.mean(axis=0), rates[first] * rates[second])
    for row, own in zip(pairs, luck, strict=True):
        row[:] = ratio + scale * (row - ratio * (own[first] + own[second]))


def _slices(chains: int, steps: int, seconds: float) -> Iterator[tuple[slice, int, int]]:
    """Some chains with a first and a last step, for steps that take about `seconds` each."""
    steps_at_once = 1 + int(_SECONDS_AT_ONCE / seconds)
    chains_at_once = 1 + steps_at_once // max(steps, 1)
    for first in range(0, chains, chains_at_once):
        for done in range(0, steps, steps_at_once):
            check_deadline()
            yield slice(first, first + chains_at_once), done, min(done + steps_at_once, steps)


def _aligned_zeros(count: int) -> Floats:
    """They start on a cache line, as vector loads and stores that straddle two are slow."""
    spare = np.zeros(count + 8)
    return spare[-spare.ctypes.data % 64 // 8 :][:count]


def _padded(count: Any) -> Any:
    return -(-count // BLOCK) * BLOCK
