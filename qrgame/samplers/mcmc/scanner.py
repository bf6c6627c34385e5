"""Lays a model out for the compiled scans, and runs them in slices that heed the deadline."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.runtime.arrays import Floats, Sets, Words
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.mcmc.scans import BLOCK, Rows, Terms, bound_chains, observe_chains

_SECONDS_AT_ONCE = 0.05


class Scanner:
    """A model laid out for scanning. Only `observe` looks at its constraints."""

    def __init__(self, model: ChoiceModel) -> None:
        self.model = model
        size, (first, second) = model.size, model.graph.pairs.T
        width = _padded(size + BLOCK)
        if 16 * len(first) > size * size:
            starts, others = np.arange(size + 1) * _padded(size), np.zeros(0, np.uint32)
            places = np.array([starts[first] + second, starts[second] + first], np.uint32)
            seconds = 2e-9 + 2e-11 * size
        else:
            neighbours = model.graph.neighbours
            degrees = np.diff(neighbours.starts)
            starts = np.concatenate([[0], _padded(degrees).cumsum()])
            edges = np.arange(2 * len(first)) + (starts - neighbours.starts)[:-1].repeat(degrees)
            others = (size + np.arange(starts[-1]) % BLOCK).astype(np.uint32)
            others[edges], places = neighbours.sites, np.empty((2, len(first)), np.uint32)
            places[(neighbours.sites == first[neighbours.pairs]) * 1, neighbours.pairs] = edges
            seconds = 2e-9 + 1e-10 * len(others) / size
        self.sweep_seconds = 8e-8 + seconds * size
        """A rough cost, from operation counts."""
        linear, couplings = np.zeros(width), _aligned_zeros(starts[-1] + 1)
        linear[:size], couplings[places] = model.linear, model.couplings
        least, most = (
            model.linear + np.add.reduceat(part, starts[:-1]) * (np.diff(starts) > 0)
            for part in (np.minimum(couplings, 0), np.maximum(couplings, 0))
        )
        self.terms = Terms(linear, starts.astype(np.uint64), others, couplings, least, most, places)
        words = np.empty(_padded(size) // 8, np.uint64)
        scratch = _aligned_zeros(width), _aligned_zeros(width), words, words.view(np.uint8)
        self._fixed = self.terms, scratch

    def from_past(self, keys: Words, sweeps: int, stop_early: bool = False) -> tuple[Sets, Floats]:
        """Run every set at once from `sweeps` ago. Gives the sets now, which are unique where the
        chains met within `sweeps`, and two rows: the meeting times and the lags.
        """
        codes, out = np.empty((len(keys), self.model.size), np.uint8), np.empty((len(keys), 2))
        for runs, _, _ in _slices(len(keys), 1, (sweeps + 1) * self.sweep_seconds):
            out[runs] = bound_chains(*self._fixed, codes[runs], keys[runs], sweeps, stop_early)
        return codes == 2, out.T

    def observe(
        self,
        starts: Sets,
        length: int,
        keep: int,
        rng: Generator,
        replicates: int = 0,
        gap: int = 1,
        heats: Floats | None = None,
    ) -> tuple[Sets, Floats]:
        """Look at each chain every `gap` sweeps until it has shown `length` sets.

        Gives `keep` evenly spaced sets of each chain, and Rao-Blackwellised moments for each of
        `replicates` equal groups of chains, if any. `heats` has the utility's weight and the rows'
        penalty for each look. Without it a chain ignores the rows and is watched only while it is
        allowed, which preserves the constrained P too.
        """
        model, count, rows = self.model, len(starts), scaled(self.model.constraints)
        codes, sets = starts * np.uint8(2), np.empty((count, keep, model.size), bool)
        groups = np.arange(count) * replicates // max(count, 1)
        sums = np.zeros((replicates, len(model.parameters)) if replicates else (1, 0))
        counts, edges = np.zeros((len(sums), model.size)), _aligned_zeros(len(self.terms.couplings))
        seconds = self.sweep_seconds * (gap + 1) * (20 + len(rows[0]) if len(rows[0]) else 1)
        for chains, done, stop in _slices(count, length, seconds):
            own = codes[chains], new_keys(len(groups[chains]), rng), sets[chains], groups[chains]
            plan = done, stop, length, gap
            observe_chains(*self._fixed, rows, heats, own, plan, (sums, counts, edges))
        share = replicates / max(count * length, 1)
        sums *= share
        if replicates > 1:  # a caller who pools lone runs needs each of them unbiased
            _sharpen_pairs(model, sums, counts * share)
        return sets.reshape(-1, model.size), sums


def scaled(constraints: Constraints) -> Rows:
    """Each row in units of about its largest weight. Powers of two keep its sums exact."""
    weights, lower, upper, _ = constraints.whole
    unit = 2 ** np.log2(np.abs(weights).max(axis=1, initial=1)).round()
    return weights / unit[:, None], lower / unit, upper / unit


def _sharpen_pairs(model: ChoiceModel, moments: Floats, visits: Floats) -> None:
    """Make pair rates ratio estimates: P(i) times the mean chance of j while i is visited.

    That removes the luck in how often i was visited, which is most of their noise. Each row is the
    pooled ratio to first order.
    """
    (sites, pairs), (first, second) = np.hsplit(moments, [model.size]), model.graph.pairs.T
    rates = sites.mean(axis=0)
    luck = (1 + (visits - sites) / np.maximum(rates, 1e-300)) / 2
    seen = luck.mean(axis=0)[first] + luck.mean(axis=0)[second]
    scale = (seen > 1e-7) / np.maximum(seen, 1e-7)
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


def new_keys(count: int, rng: Generator) -> Words:
    return rng.integers(1 << 64, size=count, dtype=np.uint64)
