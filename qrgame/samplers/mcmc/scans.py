"""The compiled Gibbs sweeps: of one set, of a bound on every set at once, or under linear rows.

A site is visited with probability 1 / (1 + exp(-field)), where its field is what a visit adds to
the utility. Fields are kept up to date, so an update that changes nothing costs two comparisons.
Random numbers are a hash of a key, the sweep and the site, so a run can be replayed from further
back without having stored them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qrgame.runtime.arrays import Floats, Ints, Sets, Words
from qrgame.runtime.compiled import kernel
from qrgame.runtime.numerics import logistic

Codes = NDArray[np.uint8]
"""For each site: 0 if no chain visits it, 2 if every chain does, and 1 while they may differ."""

BLOCK = 8
"""Doubles in a cache line."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_EDGES = np.r_[-np.inf, np.log(np.arange(1, 256) / np.arange(255, 0, -1)), np.inf]
"""The first byte b of a uniform number puts its log-odds between _EDGES[b] and _EDGES[b + 1]."""
_integer: Callable[[Any], int] = np.int64  # type: ignore[assignment]
"""Numba compiles a kernel again for each literal integer that it is given, unless it is cast."""


class Terms(NamedTuple):
    """Site i adds couplings[starts[i]:starts[i + 1]] to the fields of the same span of `others`.

    Spans are padded to whole blocks with zeros aimed at spare fields, as a loop of uneven length
    is mispredicted. A dense model has no `others`: its spans are whole rows.
    """

    linear: Floats
    starts: Words
    others: NDArray[np.uint32]
    couplings: Floats
    least: Floats
    most: Floats
    """The extremes of each site's field."""
    places: NDArray[np.uint32]
    """Two rows: where each pair stands in the spans of its first site and of its second."""


class Scratch(NamedTuple):
    low: Floats
    high: Floats
    """Bounds on the fields. A single chain needs only `low`."""
    words: Words
    leading: Codes
    """A sweep's random bits, as words and as a first byte for each site."""


class ScaledRows(NamedTuple):
    weights: Floats
    lower: Floats
    upper: Floats


class Batch(NamedTuple):
    """Some chains, of `length` looks each, that are to run from look `first` up to `stop`."""

    codes: Codes
    keys: Words
    kept: Sets
    """Room for evenly spaced sets of each chain."""
    replicates: Ints
    """The row of the totals that each chain adds to."""
    first: int
    stop: int
    length: int
    gap: int
    """Sweeps between two looks."""


class Totals(NamedTuple):
    moments: Floats
    """Rao-Blackwellised sums for each replicate. They have no columns if none are wanted."""
    visits: Floats
    """Plain counts."""
    edges: Floats
    """One replicate's sums for pairs, laid out as the couplings are."""


@kernel
def _random_word(key: np.uint64, place: int) -> np.uint64:
    """The SplitMix64 generator's output at this place in the stream."""
    word = key + np.uint64(place) * _GOLDEN
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def _threshold(byte: Any, word: np.uint64) -> float:
    """The log-odds of the uniform number that starts with this byte and goes on with this word."""
    rest = ((word >> np.uint64(12)) + 0.5) * 2.0**-52
    return math.log((byte + rest) / ((255 - byte) + (1 - rest)))


@kernel
def _scan(
    terms: Terms,
    codes: Codes,
    low: Floats,
    high: Floats,
    words: Words,
    leading: Codes,
    key: np.uint64,
    time: int,
    unknown: int,
    fresh: bool,
) -> int:
    """One sweep. It takes and returns how many sites are unknown.

    `low` and `high` bound the fields, and are worked out first if `fresh`. With no site
    unknown, pass one array as both.
    """
    linear, starts, others, couplings = terms[:4]
    size = len(codes)
    bounding = unknown > 0
    dense = len(others) == 0 and len(couplings) > 1

    def change(site: int, old: int, new: int) -> None:
        """Update the neighbours' fields, as the site becomes more surely, or maybe, visited."""
        surely = float((new >> 1) - (old >> 1))
        maybe = float((new > 0) - (old > 0))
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
            while first < last:
                for place in range(BLOCK):
                    edge = first + np.uint64(place)
                    middle = couplings[edge] * ((maybe + surely) / 2)
                    spread = abs(couplings[edge]) * ((maybe - surely) / 2)
                    other = others[edge]
                    low[other] += middle - spread
                    high[other] += middle + spread
                first += np.uint64(BLOCK)
        else:
            while first < last:
                for place in range(BLOCK):
                    edge = first + np.uint64(place)
                    low[others[edge]] += surely * couplings[edge]
                first += np.uint64(BLOCK)

    if fresh:
        for site in range(len(linear)):
            low[site] = linear[site]
        for site in range(len(linear)):
            high[site] = linear[site]
        for site in range(size):
            if codes[site]:
                change(site, 0, _integer(codes[site]))

    for place in range(len(words)):
        words[place] = _random_word(key, 2 * size * time + place)
    for site in range(size):
        byte = leading[site]
        old = _integer(codes[site])
        new = (low[site] > _EDGES[byte + 1]) + (high[site] > _EDGES[byte])
        if (new ^ old) | (new & 1):
            if new == 1 and (low[site] > _EDGES[byte] or high[site] <= _EDGES[byte + 1]):
                # The first byte leaves it open, about once in 256 times: draw 52 more bits.
                threshold = _threshold(byte, _random_word(key, 2 * size * time + size + site))
                new = (low[site] > threshold) + (high[site] > threshold)
            if new != old:
                codes[site] = new
                unknown += (new & 1) - (old & 1)
                change(site, old, new)
    return unknown


@kernel
def _scan_with_rows(
    terms: Terms,
    codes: Codes,
    field: Floats,
    rows: ScaledRows,
    key: np.uint64,
    time: int,
    coldness: float,
    penalty: float,
) -> None:
    """One sweep for the log-weight coldness * u - penalty * violation, and then as many swaps.

    Swaps cross the gaps that a row such as "exactly four visits" leaves between sets.
    """
    linear, starts, others, couplings = terms[:4]
    weights, lower, upper = rows
    size = len(codes)
    dense = len(others) == 0 and len(couplings) > 1
    used = np.zeros(len(lower))
    order = np.empty(size, np.int64)  # visited sites first
    visits = 0

    def put(site: int, sign: int, in_fields: bool) -> None:
        """Add the site to the set, or with a sign of -1 drop it."""
        first = starts[site]
        span = (starts[site + 1] - first) * np.uint64(in_fields)
        for place in range(span):
            field[place if dense else others[first + place]] += sign * couplings[first + place]
        codes[site] = 1 + sign
        for row in range(len(used)):
            used[row] += sign * weights[row, site]

    def worsening(site: int, sign: int, dropped: int) -> float:
        """What the move adds to the violation. `dropped` is a second site, or -1."""
        worse = 0.0
        for row in range(len(used)):
            now = used[row]
            then = now + sign * weights[row, site] - (dropped >= 0) * weights[row, dropped]
            worse += max(then - upper[row], lower[row] - then, 0.0)
            worse -= max(now - upper[row], lower[row] - now, 0.0)
        return worse

    def accept(odds: float, place: int) -> bool:
        """By Barker's rule: Metropolis would alternate for ever between two equal sets."""
        word = _random_word(key, 3 * size * time + place)
        byte = word & np.uint64(255)
        return odds > _EDGES[byte] and (
            odds > _EDGES[byte + np.uint64(1)] or odds > _threshold(byte, word)
        )

    for site in range(len(linear) if time == 0 else 0):
        field[site] = linear[site]
    for site in range(size):
        if codes[site]:
            put(site, 1, time == 0)
    for site in range(size):
        sign = 1 - _integer(codes[site])
        if accept(coldness * sign * field[site] - penalty * worsening(site, sign, -1), site):
            put(site, sign, True)
        order[visits if codes[site] else size - 1 - site + visits] = site
        visits += codes[site] >> 1
    for swap in range(size if len(used) and 0 < visits < size else 0):
        word = _random_word(key, 3 * size * time + size + swap)
        # Its two halves pick a visited site and an unvisited one.
        here = _integer(word >> np.uint64(32)) * visits >> 32
        there = visits + (_integer(word & np.uint64(2**32 - 1)) * (size - visits) >> 32)
        old, new = order[here], order[there]
        shared = couplings[starts[old] + np.uint64(new)] if dense else 0.0
        for edge in range(starts[old], starts[old] if dense else starts[old + 1]):
            shared += couplings[edge] if others[edge] == new else 0.0
        odds = coldness * (field[new] - field[old] - shared) - penalty * worsening(new, 1, old)
        if accept(odds, 2 * size + swap):
            put(old, -1, True)
            put(new, 1, True)
            order[here] = new
            order[there] = old


@kernel
def bound_chains(
    terms: Terms, scratch: Scratch, codes: Codes, keys: Words, sweeps: int, stop_early: bool
) -> Floats:
    """Run a bounding chain in each row from time -sweeps up to time 0.

    For each it gives the sweeps that it took to know every site, or sweeps + 1; and its lag, the
    sweeps after the first that the average site stayed unknown.
    """
    size = codes.shape[1]
    low, high, words, leading = scratch
    out = np.empty((len(keys), 2))
    for run in range(len(keys)):
        row = codes[run]
        key = keys[run]
        time = 1
        lag = 0.0
        unknown = _integer(0)
        # The fields' extremes settle most sites in the first sweep with no bookkeeping.
        for place in range(len(words)):
            words[place] = _random_word(key, 2 * size * -sweeps + place)
        least, most = terms.least, terms.most
        for site in range(size):
            byte = leading[site]
            row[site] = (least[site] > _EDGES[byte + 1]) + (most[site] > _EDGES[byte])
            unknown += row[site] & 1
        for step in range(1, sweeps):
            if unknown:
                time = step + 1
                lag += unknown / size
            elif stop_early:
                break
            upper = high if unknown else low
            unknown = _scan(
                terms, row, low, upper, words, leading, key, step - sweeps, unknown, step == 1
            )
        out[run, 0] = sweeps + 1 if unknown else time
        out[run, 1] = lag
    return out


@kernel
def observe_chains(
    terms: Terms,
    scratch: Scratch,
    rows: ScaledRows,
    schedule: Floats | None,
    batch: Batch,
    totals: Totals,
) -> None:
    """Run each chain and record what it shows. `schedule` has each look's coldness and penalty.

    Without one, a chain ignores the rows, and a look counts only if it finds them met.
    """
    weights, lower, upper = rows
    codes, keys, kept, replicates, first_look, stop, length, gap = batch
    starts = terms.starts
    others = terms.others
    field, chances, words, leading = scratch
    edge_sums = totals.edges
    size = codes.shape[1]
    keep = kept.shape[1]
    measuring = totals.moments.shape[1] > 0
    visited = np.empty(size, np.uint64)
    used = np.empty(len(lower))
    none_unknown = _integer(0)

    def list_visits(state: Codes) -> np.uint64:
        visits = np.uint64(0)
        for site in range(size if measuring or len(used) else 0):
            visited[visits] = site
            visits += np.uint64(state[site] >> 1)
        return visits

    def rows_met(visits: np.uint64) -> bool:
        met = True
        for row in range(len(used)):
            total = 0.0
            for place in range(visits):
                total += weights[row, visited[place]]
            used[row] = total
            met &= lower[row] <= total <= upper[row]
        return met

    def find_chances(state: Codes) -> None:
        """P(a site is visited | the others). One that the rows keep from flipping is as it is."""
        for site in range(len(field)):
            chances[site] = logistic(field[site])[0]
        for row in range(len(used)):
            total = used[row]
            least = lower[row]
            most = upper[row]
            for site in range(size):
                flipped = total + weights[row, site] * (1.0 - state[site])
                free = (flipped >= least) & (flipped <= most)
                chances[site] = chances[site] if free else 0.5 * state[site]

    def add_chances(visits: np.uint64, moments: Floats, counts: Floats) -> None:
        """For pairs, E[x_i x_j] = E[x_i P(x_j | the rest)]."""
        for site in range(size):
            moments[site] += chances[site]
        for place in range(visits):
            counts[visited[place]] += 1
            first, last = starts[visited[place]], starts[visited[place] + np.uint64(1)]
            if len(others):
                for edge in range(first, last):
                    edge_sums[edge] += chances[others[edge]]
            else:
                for other in range(last - first):
                    edge_sums[first + other] += chances[other]

    def collect_pairs(pair_sums: Floats) -> None:
        there, back = terms.places[0], terms.places[1]
        for pair in range(len(pair_sums)):
            pair_sums[pair] += (edge_sums[there[pair]] + edge_sums[back[pair]]) / 2
        for edge in range(len(edge_sums)):
            edge_sums[edge] = 0.0

    for chain in range(len(keys)):
        state = codes[chain]
        key = keys[chain]
        replicate = replicates[chain]
        moments = totals.moments[replicate]
        counts = totals.visits[replicate]
        time = _integer(0)
        look = first_look
        while look < stop:
            for _ in range(gap):
                if schedule is None:
                    fresh = time == 0
                    _scan(
                        terms, state, field, field, words, leading, key, time, none_unknown, fresh
                    )
                else:
                    coldness = schedule[look, 0]
                    penalty = schedule[look, 1]
                    _scan_with_rows(terms, state, field, rows, key, time, coldness, penalty)
                time += 1
            visits = list_visits(state)
            if not rows_met(visits) and schedule is None:
                continue
            for slot in range(look * keep // length, (look + 1) * keep // length):
                for site in range(size):
                    kept[chain, np.uint64(slot), site] = state[site] > 0
            look += 1
            if measuring:
                find_chances(state)
                add_chances(visits, moments, counts)
        if measuring and (chain + 1 == len(keys) or replicates[chain + 1] != replicate):
            collect_pairs(moments[size:])
