"""Loopy belief propagation. Beliefs are exact on a tree, and a guess on other graphs."""

import math
from functools import cached_property

import numpy as np
from numpy.random import Generator

from qrgame.arrays import Floats, Ints, Sets
from qrgame.choice import ChoiceModel
from qrgame.compiled import kernel
from qrgame.deadline import check_deadline

_PASSES = 200
_TOLERANCE = 1e-10
_CONDITIONED_PASSES = 30
_CONDITIONED_TOLERANCE = 2e-3
"""In log-odds: a site passes on its news once its belief has moved this far."""
_UNDAMPED_PASSES = 10
_MESSAGES_AT_ONCE = 1 << 21


class Beliefs:
    """Messages are passed until they settle or the passes are spent. Constraints are ignored.

    A state is one vector: each site's log-odds, its log-odds when it last sent messages, and the
    message that each site has had from each neighbour.
    """

    def __init__(self, model: ChoiceModel) -> None:
        self.model = model
        starts, others, pairs = model.graph.neighbours
        self._ends = np.argsort(pairs, kind="stable").reshape(-1, 2).T
        reverse = np.empty_like(others)
        reverse[self._ends] = self._ends[::-1]
        couplings = model.couplings[pairs]
        self._edges = starts, others, reverse, couplings, np.expm1(couplings.clip(max=10))
        self.state = np.concatenate([model.linear, np.full(model.size, np.inf), 0.0 * others])
        step = 1 + _MESSAGES_AT_ONCE // (len(others) + 1)
        for done in range(0, _PASSES, step):
            check_deadline()
            _propagate(*self._edges, self.state, 0, done, min(done + step, _PASSES), _TOLERANCE)
        self.rates = np.exp(-np.logaddexp(0, -self.state[: model.size]))

    @cached_property
    def bethe(self) -> tuple[float, Floats]:
        """log Z and the moments."""
        model, size = self.model, self.model.size
        odds = self.state[:size]
        first, second = odds[model.graph.pairs.T] - self.state[2 * size :][self._ends]
        both = first + second + model.couplings
        pair_totals = np.logaddexp(np.logaddexp(0, first), np.logaddexp(second, both))
        site_totals = (1 - np.diff(model.graph.neighbours.starts)) * np.logaddexp(0, odds)
        value = model.offset + pair_totals.sum() + site_totals.sum()
        return float(value), np.concatenate([self.rates, np.exp(both - pair_totals)])

    def independent(self, rng: Generator, count: int) -> Sets:
        check_deadline()
        return rng.random((count, self.model.size)) < self.rates

    def conditioned(self, rng: Generator, count: int) -> Sets:
        """Draws that agree so far share their messages, and part ways by a binomial draw."""
        size = self.model.size
        sets = np.zeros((count, size), bool)
        groups = [(self.state.copy(), 0, 0, count)]
        while groups:
            check_deadline()
            state, site, first, last = groups.pop()
            site, visitors = _descend(*self._edges, state, site, sets[first:last], rng)
            if visitors:
                middle, other = first + visitors, state.copy()
                state[site], other[site] = np.inf, -np.inf
                halves = [(state, site, first, middle), (other, site, middle, last)]
                # With the smaller half first, at most log2(count) states wait.
                groups += halves if middle - first > last - middle else halves[::-1]
            elif site < size:
                groups.append((state, site, first, last))
        return sets[rng.permutation(count)]


@kernel
def _propagate(
    starts: Ints,
    others: Ints,
    reverse: Ints,
    couplings: Floats,
    gains: Floats,
    state: Floats,
    first: int,
    done: int,
    passes: int,
    tolerance: float,
) -> int:
    """Pass messages among the sites from `first` on, and count the work."""
    size, work = len(starts) - 1, 0
    odds, sent, heard = state[:size], state[size : 2 * size], state[2 * size :]
    for step in range(done, passes):
        # Damping calms messages that have failed to settle by themselves.
        trust, before = 1.0 if step < _UNDAMPED_PASSES else 0.5, work
        for site in range(first, size):
            if abs(odds[site] - sent[site]) <= tolerance:
                continue
            largest = 0.0
            for edge in range(starts[site + 1] - 1, starts[site] - 1, -1):
                if others[edge] < first:
                    break
                cavity, coupling = odds[site] - heard[edge], couplings[edge]
                if abs(coupling) < 10:
                    message = math.log(1 + gains[edge] / (1 + math.exp(-cavity)))
                else:
                    joint = cavity + coupling
                    tails = (1 + math.exp(-abs(joint))) / (1 + math.exp(-abs(cavity)))
                    message = max(joint, 0.0) - max(cavity, 0.0) + math.log(tails)
                change = trust * (message - heard[reverse[edge]])
                heard[reverse[edge]] += change
                odds[others[edge]] += change
                largest, work = max(largest, abs(change)), work + 1
            # A damped message has only gone half way, so its site must send again.
            sent[site] = odds[site] if trust == 1 or largest <= tolerance else math.inf
        if work == before:
            break
    return work


@kernel
def _descend(
    starts: Ints,
    others: Ints,
    reverse: Ints,
    couplings: Floats,
    gains: Floats,
    state: Floats,
    first: int,
    sets: Sets,
    rng: Generator,
) -> tuple[int, int]:
    """Draw sites from `first` on for as long as all `sets` agree, or until it is time for a pause.

    Gives the next site, and how many of the sets visit it if they disagree there.
    """
    size, work, count = len(starts) - 1, 0, len(sets)
    edges = starts, others, reverse, couplings, gains
    for site in range(first, size):
        if work > _MESSAGES_AT_ONCE:
            return site, 0
        chance, visitors = 1 / (1 + math.exp(-state[site])), 0
        for _ in range(count):
            visitors += rng.random() < chance
        if 0 < visitors < count:
            return site, visitors
        for row in range(count):
            sets[row, site] = visitors > 0
        for edge in range(starts[site], starts[site + 1]):
            if others[edge] > site:
                message = couplings[edge] if visitors else 0.0
                state[others[edge]] += message - state[2 * size + reverse[edge]]
        passes = np.int64(0), np.int64(_CONDITIONED_PASSES)
        work += _propagate(*edges, state, site + 1, *passes, _CONDITIONED_TOLERANCE)
    return size, 0
