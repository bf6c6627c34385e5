"""The paper's baselines that draw from loopy belief propagation. They meet rows by rejection.

In log-odds, a site's belief is its utility plus the messages that it has heard. Where c is the
sender's belief less what the hearer told it, and J their coupling, a message is

    log(1 + exp(c + J)) - log(1 + exp(c))

Beliefs are exact on a tree, and a guess on other graphs.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.mcmc.allowed import Proposer, allowed_share, by_rejection, refuse_unseen
from qrgame.samplers.mcmc.chains import REPLICATES, per_chain, pooled

_PASSES, _TOLERANCE = 200, 1e-10
"""In log-odds: a site sends its messages again once its belief has moved this far."""
_CONDITIONED_PASSES, _CONDITIONED_TOLERANCE = 30, 2e-3
"""The same after each site is drawn, which must be quick."""
_UNDAMPED_PASSES, _DAMPING = 10, 0.5
"""Damping calms messages that have failed to settle by themselves."""
_MESSAGES_AT_ONCE = 1 << 21
"""It bounds the memory of a batch of draws."""
_MESSAGE_SECONDS = 1e-8


class Beliefs:
    """Messages are passed until they settle or the passes are spent. Constraints are ignored.

    Arrays have a row for each site, or each directed edge, and a column for each case in hand.
    """

    def __init__(self, model: ChoiceModel) -> None:
        self.model = model
        self._starts, self._senders, pairs = model.graph.neighbours
        self._hearers = np.arange(model.size).repeat(np.diff(self._starts))
        self._couplings = model.couplings[pairs, None]
        self._pair_edges = np.argsort(pairs, kind="stable").reshape(-1, 2).T
        self._reverse = np.empty_like(pairs)
        self._reverse[self._pair_edges] = self._pair_edges[::-1]
        self._odds = model.linear[:, None].astype(float)
        self._heard = np.zeros((len(pairs), 1))
        everywhere = np.full(model.size, np.finfo(float).max)
        self._settle(self._odds, self._heard, everywhere, 0, _PASSES, _TOLERANCE)
        self.rates = expit(self._odds[:, 0])

    @cached_property
    def bethe(self) -> tuple[float, Floats]:
        """log Z and the moments."""
        model = self.model
        odds = self._odds[:, 0]
        first, second = odds[model.graph.pairs.T] - self._heard[self._pair_edges, 0]
        both = first + second + model.couplings
        pair_totals = np.logaddexp(np.logaddexp(0, first), np.logaddexp(second, both))
        site_totals = (1 - np.diff(self._starts)) * np.logaddexp(0, odds)
        value = model.offset + pair_totals.sum() + site_totals.sum()
        return float(value), np.concatenate([self.rates, np.exp(both - pair_totals)])

    def independent(self, rng: Generator, count: int) -> Sets:
        check_deadline()
        return rng.random((count, self.model.size)) < self.rates

    def conditioned(self, rng: Generator, count: int) -> Sets:
        """Draw one site at a time, and propagate again."""
        batch = 1 + _MESSAGES_AT_ONCE // (len(self._heard) + self.model.size)
        sets = np.empty((count, self.model.size), bool)
        for some in np.split(sets, range(batch, count, batch)):
            self._fill(some, rng)
        return sets

    def _fill(self, sets: Sets, rng: Generator) -> None:
        """Draws that agree so far are one case, and share their messages."""
        odds = self._odds.repeat(len(sets), axis=1)
        heard = self._heard.repeat(len(sets), axis=1)
        cases = np.zeros(len(sets), np.int64)
        count = 1
        for site in range(self.model.size if len(sets) else 0):
            sets[:, site] = visits = rng.random(len(sets)) < expit(odds[site, cases])
            # A case whose draws disagree gives those that visit a new column.
            visited = np.bincount(cases, visits, count)
            split = np.flatnonzero((visited > 0) & (visited < np.bincount(cases)))
            columns = np.arange(count)
            columns[split] = count + np.arange(len(split))
            odds[site:, columns[split]] = odds[site:, split]
            heard[self._starts[site] :, columns[split]] = heard[self._starts[site] :, split]
            cases = np.where(visits, columns[cases], cases)
            count += len(split)
            # A site that is drawn sends its neighbours just its coupling, or nothing.
            own = np.arange(*self._starts[site : site + 2])
            edges = self._reverse[own[self._senders[own] > site]]
            messages = self._couplings[edges] * (np.bincount(cases, visits) > 0)
            change = messages - heard[edges, :count]
            odds[self._hearers[edges], :count] += change
            news = np.zeros(self.model.size)
            news[self._hearers[edges]] = np.abs(change).max(axis=1)
            effort = _CONDITIONED_PASSES, _CONDITIONED_TOLERANCE
            self._settle(odds[:, :count], heard[:, :count], news, site + 1, *effort)

    def _settle(
        self, odds: Floats, heard: Floats, news: Floats, first: int, passes: int, tolerance: float
    ) -> None:
        """Pass messages among the sites from `first` on, in place.

        `news` is how far each site's belief has moved since it last sent any.
        """
        start = self._starts[first]
        for done in range(passes):
            check_deadline()
            sending = news > tolerance
            edges: Ints = start + np.flatnonzero(sending[self._senders[start:]])
            if not len(edges):
                return
            cavity = odds[self._senders[edges]] - heard[self._reverse[edges]]
            messages = _softplus(cavity + self._couplings[edges]) - _softplus(cavity)
            damping = _DAMPING if done >= _UNDAMPED_PASSES else 0.0
            change = (1 - damping) * (messages - heard[edges])
            heard[edges] += change
            hearers, spans = np.unique(self._hearers[edges], return_index=True)
            moved = np.add.reduceat(change, spans)
            odds[hearers] += moved
            news[sending] *= damping
            news[hearers] += np.abs(moved).max(axis=1)


def _softplus(odds: Floats) -> Floats:
    """As np.logaddexp(0, odds), and several times quicker."""
    return np.maximum(odds, 0) + np.log1p(np.exp(-np.abs(odds)))


class _BeliefSampler:
    name: ClassVar[str]
    _conditions: ClassVar[bool]

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        refuse_unseen(model, self.name)
        share = 1.0
        if model.constraints:
            # Independent draws stand in for conditioned ones, which are too slow for a pilot here.
            propose = partial(Beliefs(model).independent, rng)
            share = allowed_share(model.constraints, propose, self.name, strict=True)
        settling = _PASSES / 5 * len(model.couplings) * _MESSAGE_SECONDS
        messages = float(((1 + np.diff(model.graph.neighbours.starts)) ** 2).sum()) / 3
        each = _MESSAGE_SECONDS * (model.size + messages * self._conditions)
        return settling + 10_000 * each / share

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        _, draw = self._prepare(model, rng)
        return Draws(guarantee="heuristic", sets=draw(count))

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        """log Z is Bethe's, which knows nothing of constraints, so with them there is none.

        There are no errors: more draws do not shrink the beliefs' bias, and nothing measures it.
        """
        beliefs, draw = self._prepare(model, rng)
        draws, keep = per_chain(model, effort, REPLICATES)
        if not (self._conditions or model.constraints):  # counting draws would only add noise
            sets = draw(REPLICATES * keep)
            moments = np.tile(beliefs.bethe[1], (REPLICATES, 1))
        else:
            # All at once if they are all kept, since conditioned draws are cheaper in bulk.
            whole = np.split(draw(REPLICATES * draws), REPLICATES) if keep == draws else None
            parts = whole or (draw(draws) for _ in range(REPLICATES))
            shares = np.full(draws, 1 / draws)
            seen = [(part[:keep].copy(), model.moments(part, shares)[None]) for part in parts]
            sets, moments = map(np.concatenate, zip(*seen, strict=True))
        return replace(
            pooled(model, sets, moments, draws=REPLICATES * draws),
            errors=np.full(len(model.parameters), np.nan),
            log_partition=None if model.constraints else beliefs.bethe[0],
            log_partition_error=np.nan,
        )

    def _prepare(self, model: ChoiceModel, rng: Generator) -> tuple[Beliefs, Proposer]:
        refuse_unseen(model, self.name)
        beliefs = Beliefs(model)
        propose = partial(beliefs.conditioned if self._conditions else beliefs.independent, rng)
        share = allowed_share(model.constraints, propose, self.name, strict=False)
        return beliefs, partial(by_rejection, model, propose, share=share)


@dataclass(frozen=True)
class BpSampler(_BeliefSampler):
    """Propagates once, then draws each site from its own belief."""

    name = "bp"
    _conditions = False


@dataclass(frozen=True)
class CbpSampler(_BeliefSampler):
    """For each site in turn: propagates, draws the site and conditions on it."""

    name = "cbp"
    _conditions = True
