"""Fast Gibbs scans with no constraints, of one set or of a bound on every set at once.

Each site's field (what visiting it adds to the utility) is kept up to date, so an update that
changes nothing costs two comparisons. Random numbers are a hash of a key, the sweep and the site,
so a run can be replayed from further back without having stored them.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from qrgame.arrays import Floats, Ints, Sets, Words
from qrgame.choice import ChoiceModel
from qrgame.compiled import kernel
from qrgame.deadline import check_deadline

Codes = NDArray[np.uint8]
"""For each site: 0 if no chain visits it, 2 if every chain does, and 1 while they may differ."""

_SECONDS_AT_ONCE = 0.05
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_EDGES = np.r_[-np.inf, np.log(np.arange(1, 256) / np.arange(255, 0, -1)), np.inf]
"""The first byte b of a uniform number puts its log-odds between _EDGES[b] and _EDGES[b + 1]."""


class Terms(NamedTuple):
    """Site i adds couplings[starts[i]:starts[i + 1]] to the fields of the same span of `others`.

    A dense model has no `others`: its spans are whole rows, padded to suit vector instructions.
    """

    linear: Floats
    starts: Words
    others: NDArray[np.uint32]
    couplings: Floats
    least: Floats
    most: Floats
    """The extremes of each site's field."""


class Scanner:
    """A model laid out for scanning. Only `observe` looks at its constraints."""

    def __init__(self, model: ChoiceModel) -> None:
        self.model = model
        size, (first, second) = model.size, model.graph.pairs.T
        if 16 * len(first) > size * size:
            width = -(-size // 8) * 8
            starts, others = np.arange(size + 1) * width, np.zeros(0)
            self._places = np.array([first * width + second, second * width + first])
            seconds = 4e-9 + 5e-11 * width
        else:
            width, (starts, others, pairs) = size, model.graph.neighbours
            self._places = np.argsort(pairs, kind="stable").reshape(-1, 2).T.copy()
            seconds = 4e-9 + 2e-10 * len(others) / size
        self.sweep_seconds = 3e-8 + seconds * size
        """A rough cost, from operation counts."""
        linear, couplings = np.zeros(width), np.zeros(starts[-1] + 1)
        linear[:size], couplings[self._places] = model.linear, model.couplings
        least, most = (
            model.linear + np.add.reduceat(part, starts[:-1]) * (np.diff(starts) > 0)
            for part in (np.minimum(couplings, 0), np.maximum(couplings, 0))
        )
        spans = starts.astype(np.uint64), others.astype(np.uint32)
        self.terms = Terms(linear, *spans, couplings, least, most)

    def advance(self, starts: Sets, sweeps: int, rng: Generator) -> Sets:
        """Where a chain from each start stands after `sweeps` sweeps."""
        codes, step = starts * np.uint8(2), self._at_once(1)
        for done in range(0, sweeps, step):
            self._run(codes, new_keys(len(codes), rng), min(step, sweeps - done), False)
        return codes == 2

    def from_past(self, keys: Words, sweeps: int) -> tuple[Sets, Sets]:
        """Run every set at once from `sweeps` ago: the sets now, and which of them are unique."""
        codes = np.ones((len(keys), self.model.size), np.uint8)
        met = self._run(codes, keys, sweeps, False) <= sweeps
        return codes == 2, met

    def meeting_times(self, runs: int, limit: int, rng: Generator) -> Ints:
        """The sweeps until chains from every set agree, or limit + 1."""
        codes = np.ones((runs, self.model.size), np.uint8)
        return self._run(codes, new_keys(runs, rng), limit, True)

    def observe(
        self, starts: Sets, length: int, gap: int, keep: int, rng: Generator, share: float = 1
    ) -> tuple[Sets, Floats]:
        """Look at each chain every `gap` sweeps until it has shown `length` allowed sets.

        Gives the first `keep` of each chain, and Rao-Blackwellised moments of them all. A chain
        watched only while it is allowed (about `share` of the time) preserves the constrained P.
        """
        size, rows = self.model.size, self.model.constraints
        limits = np.ascontiguousarray(rows.weights, dtype=float), *rows.bounds
        codes, sets = starts * np.uint8(2), np.empty((len(starts), keep, size), bool)
        sums = np.zeros(size), np.zeros(len(self.terms.couplings))
        step = self._at_once(len(starts) * (gap + 1) / share)
        for done in range(0, length, step):
            check_deadline()
            keys, stop = new_keys(len(starts), rng), min(done + step, length)
            _observe(self.terms, *limits, codes, keys, done, stop, gap, sets, *sums)
        pairs = (sums[1][self._places[0]] + sums[1][self._places[1]]) / 2
        return sets.reshape(-1, size), np.concatenate([sums[0], pairs]) / (len(starts) * length)

    def _at_once(self, sweeps: float) -> int:
        return 1 + int(_SECONDS_AT_ONCE / (sweeps * self.sweep_seconds))

    def _run(self, codes: Codes, keys: Words, sweeps: int, stop_early: bool) -> Ints:
        times, step = np.empty(len(keys), np.int64), self._at_once(sweeps + 1)
        for first in range(0, len(keys), step):
            check_deadline()
            span = slice(first, first + step)
            _run(self.terms, codes[span], keys[span], sweeps, stop_early, times[span])
        return times


def new_keys(count: int, rng: Generator) -> Words:
    return rng.integers(1 << 64, size=count, dtype=np.uint64)


@kernel
def _random_word(key: np.uint64, place: int) -> np.uint64:
    """The SplitMix64 generator's output at this place in the stream."""
    word = key + np.uint64(place) * _GOLDEN
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def _scan(
    terms: Terms,
    codes: Codes,
    low: Floats,
    high: Floats,
    words: Words,
    key: np.uint64,
    time: int,
    unknown: int,
    fresh: bool,
) -> int:
    """One sweep, which returns how many sites are still unknown.

    `low` and `high` bound the fields, and are worked out first if `fresh`. With no site unknown,
    pass one array as both.
    """
    linear, starts, others, couplings, _, _ = terms
    size, bounding, dense = len(codes), unknown > 0, len(others) == 0 and len(couplings) > 1

    def change(site: int, old: int, new: int) -> None:
        surely, maybe = float((new >> 1) - (old >> 1)), float((new > 0) - (old > 0))
        first, last = starts[site], starts[site + 1]
        if dense and bounding:
            for other in range(last - first):
                coupling = couplings[first + other]
                low[other] += coupling * (surely if coupling > 0 else maybe)
                high[other] += coupling * (maybe if coupling > 0 else surely)
        elif dense:
            for other in range(last - first):
                low[other] += surely * couplings[first + other]
        elif bounding:
            for edge in range(first, last):
                middle = couplings[edge] * (maybe + surely) * 0.5
                spread = abs(couplings[edge]) * (maybe - surely) * 0.5
                low[others[edge]] += middle - spread
                high[others[edge]] += middle + spread
        else:
            for edge in range(first, last):
                low[others[edge]] += surely * couplings[edge]

    if fresh:
        for site in range(len(linear)):
            low[site] = linear[site]
        for site in range(len(linear)):
            high[site] = linear[site]
        for site in range(size):
            if codes[site]:
                change(site, 0, np.int64(codes[site]))

    for place in range(len(words)):
        words[place] = _random_word(key, 2 * size * time + place)
    leading = words.view(np.uint8)
    for site in range(size):
        byte, old = leading[site], np.int64(codes[site])
        new = (low[site] > _EDGES[byte + 1]) + (high[site] > _EDGES[byte])
        if (new ^ old) | (new & 1):
            if new == 1 and (low[site] > _EDGES[byte] or high[site] <= _EDGES[byte + 1]):
                # The first byte leaves it open, about once in 256 times: draw 52 more bits.
                word = _random_word(key, 2 * size * time + size + site)
                rest = ((word >> np.uint64(12)) + 0.5) * 2.0**-52
                threshold = math.log((byte + rest) / ((255 - byte) + (1 - rest)))
                new = (low[site] > threshold) + (high[site] > threshold)
            if new != old:
                codes[site] = new
                unknown += (new & 1) - (old & 1)
                change(site, old, new)
    return unknown


@kernel
def _run(
    terms: Terms, codes: Codes, keys: Words, sweeps: int, stop_early: bool, times: Ints
) -> None:
    """Sweep each row, which is all known or all unknown, from time -sweeps up to time 0."""
    size, least, most = codes.shape[1], terms.least, terms.most
    low, high = np.empty(len(terms.linear)), np.empty(len(terms.linear))
    words = np.empty((size + 7) // 8, np.uint64)
    leading = words.view(np.uint8)
    for run in range(len(keys)):
        row, key, first, unknown = codes[run], keys[run], 0, np.int64(0)
        if row[0] == 1:
            # The fields' extremes settle most sites in the first sweep with no bookkeeping.
            for place in range(len(words)):
                words[place] = _random_word(key, 2 * size * -sweeps + place)
            for site in range(size):
                byte = leading[site]
                row[site] = (least[site] > _EDGES[byte + 1]) + (most[site] > _EDGES[byte])
                unknown += row[site] & 1
            first = 1
        times[run] = first
        for step in range(first, sweeps):
            if unknown:
                times[run] = step + 1
            elif stop_early:
                break
            upper = high if unknown else low
            unknown = _scan(
                terms, row, low, upper, words, key, step - sweeps, unknown, step == first
            )
        if unknown:
            times[run] = sweeps + 1


@kernel
def _logistic(odds: float) -> float:
    """1 / (1 + exp(-odds)) to 12 digits. Unlike math.exp, a series compiles to vector code."""
    small, power = min(max(-odds, -700.0), 700.0) / 4096, 1.0
    for term in range(11, 0, -1):
        power = 1 + power * (small * (1 / term))
    for _ in range(12):
        power *= power
    return 1 / (1 + power)


@kernel
def _observe(
    terms: Terms,
    weights: Floats,
    lower: Floats,
    upper: Floats,
    codes: Codes,
    keys: Words,
    done: int,
    stop: int,
    gap: int,
    sets: Sets,
    site_sums: Floats,
    edge_sums: Floats,
) -> None:
    size, starts, others = codes.shape[1], terms.starts, terms.others
    field, chances = np.empty(len(terms.linear)), np.empty(len(terms.linear))
    words, visited = np.empty((size + 7) // 8, np.uint64), np.empty(size, np.uint64)
    used, known = np.empty(len(lower)), np.int64(0)
    for chain in range(len(keys)):
        row, time, seen = codes[chain], np.int64(0), done
        while seen < stop:
            for _ in range(gap):
                _scan(terms, row, field, field, words, keys[chain], time, known, time == 0)
                time += 1
            visits, allowed = np.uint64(0), True
            for site in range(size):
                visited[visits] = site
                visits += np.uint64(row[site] >> 1)
            for limit in range(len(used)):
                total = 0.0
                for place in range(visits):
                    total += weights[limit, visited[place]]
                used[limit] = total
                allowed &= lower[limit] <= total <= upper[limit]
            if not allowed:
                continue
            if seen < sets.shape[1]:
                for site in range(size):
                    sets[chain, np.uint64(seen), site] = row[site] > 0
            seen += 1

            for site in range(len(field)):
                chances[site] = _logistic(field[site])
            for limit in range(len(used)):
                total, least, most = used[limit], lower[limit], upper[limit]
                for site in range(size):
                    flipped = total + weights[limit, site] * (1.0 - row[site])
                    free = (flipped >= least) & (flipped <= most)
                    chances[site] = chances[site] if free else 0.5 * row[site]
            for site in range(size):
                site_sums[site] += chances[site]
            # E[x_i x_j] = E[x_i P(x_j | the rest)]
            for place in range(visits):
                first, last = starts[visited[place]], starts[visited[place] + np.uint64(1)]
                if len(others):
                    for edge in range(first, last):
                        edge_sums[edge] += chances[others[edge]]
                else:
                    for other in range(last - first):
                        edge_sums[first + other] += chances[other]
