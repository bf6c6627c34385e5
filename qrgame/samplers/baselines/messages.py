"""Loopy belief propagation. Beliefs are exact on a tree, and a guess on other graphs.

In log-odds, a site's belief is its utility plus the messages that it has heard. Where c is the
sender's belief less what the hearer told it, and J their coupling, a message is

    log(1 + exp(c + J)) - log(1 + exp(c))

The loops are compiled: in NumPy, `cbp` is over ten times slower, which flatters its rivals.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline

_PASSES = 200
_TOLERANCE = 1e-10
_CONDITIONED_PASSES = 30
_CONDITIONED_TOLERANCE = 2e-3
"""In log-odds: a site passes on its news once its belief has moved this far."""
_UNDAMPED_PASSES = 10
"""Damping calms messages that have failed to settle by themselves."""
_MESSAGES_AT_ONCE = 1 << 21
"""Between two looks at the time limit."""


class Network(NamedTuple):
    """Directed edges in the order of `Graph.neighbours`, and room to list the sites with news."""

    starts: Ints
    others: Ints
    reverse: Ints
    couplings: Floats
    queue: Ints
    queued: Sets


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
        queue = np.empty(2 * model.size, np.int64), np.zeros(model.size, bool)
        self._network = Network(starts, others, reverse, couplings, *queue)
        self.state = np.concatenate([model.linear, np.full(model.size, np.inf), 0.0 * others])
        step = 1 + _MESSAGES_AT_ONCE // (len(others) + 1)
        for done in range(0, _PASSES, step):
            check_deadline()
            passes = done, min(done + step, _PASSES)
            _propagate(self._network, self.state, 0, np.arange(model.size), *passes, _TOLERANCE)
        self.rates = np.exp(-np.logaddexp(0, -self.state[: model.size]))

    @cached_property
    def bethe(self) -> tuple[float, Floats]:
        """log Z and the moments."""
        model = self.model
        size = model.size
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
            site, visitors = _descend(self._network, state, site, sets[first:last], rng)
            if visitors:
                middle = first + visitors
                other = state.copy()
                state[site] = np.inf
                other[site] = -np.inf
                halves = [(state, site, first, middle), (other, site, middle, last)]
                # With the smaller half first, at most log2(count) states wait.
                groups += halves if middle - first > last - middle else halves[::-1]
            elif site < size:
                groups.append((state, site, first, last))
        return sets[rng.permutation(count)]


@kernel
def _propagate(
    network: Network,
    state: Floats,
    first: int,
    disturbed: Ints,
    done: int,
    passes: int,
    tolerance: float,
) -> int:
    """Spread news from the `disturbed` sites among those from `first` on, and count the work."""
    starts, others, reverse, couplings, queue, queued = network
    size = len(queued)
    odds = state[:size]
    sent = state[size : 2 * size]
    heard = state[2 * size :]
    work = count = 0
    for site in disturbed:
        if site >= first and abs(odds[site] - sent[site]) > tolerance:
            queue[count] = site
            queued[site] = True
            count += 1
    for step in range(done, passes):
        if count == 0:
            break
        trust = 1.0 if step < _UNDAMPED_PASSES else 0.5
        end = count
        for place in range(count):
            site = queue[place]
            queued[site] = False
            largest = 0.0
            for edge in range(starts[site + 1] - 1, starts[site] - 1, -1):
                other = others[edge]
                if other < first:
                    break
                cavity = odds[site] - heard[edge]
                joint = cavity + couplings[edge]
                tails = (1 + math.exp(-abs(joint))) / (1 + math.exp(-abs(cavity)))
                message = max(joint, 0.0) - max(cavity, 0.0) + math.log(tails)
                change = trust * (message - heard[reverse[edge]])
                heard[reverse[edge]] += change
                odds[other] += change
                if not queued[other] and abs(odds[other] - sent[other]) > tolerance:
                    queue[end] = other
                    queued[other] = True
                    end += 1
                largest = max(largest, abs(change))
                work += 1
            sent[site] = odds[site]
            if trust < 1 and largest > tolerance:  # its messages have only gone half way
                queue[end] = site
                queued[site] = True
                sent[site] = math.inf
                end += 1
        for place in range(count, end):
            queue[place - count] = queue[place]
        count = end - count
    for place in range(count):
        queued[queue[place]] = False
    return work


@kernel
def _descend(
    network: Network,
    state: Floats,
    first: int,
    sets: Sets,
    rng: Generator,
) -> tuple[int, int]:
    """Draw sites from `first` on for as long as all `sets` agree, or until it is time for a pause.

    Gives the next site, and how many of the sets visit it if they disagree there.
    """
    starts, others, reverse, couplings = network[:4]
    size = len(starts) - 1
    count = len(sets)
    work = 0
    for site in range(first, size):
        if work > _MESSAGES_AT_ONCE:
            return site, 0
        chance = 1 / (1 + math.exp(-state[site]))
        visitors = 0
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
        near = others[starts[site] : starts[site + 1]]
        work += _propagate(
            network, state, site + 1, near, 0, _CONDITIONED_PASSES, _CONDITIONED_TOLERANCE
        )
    return size, 0
