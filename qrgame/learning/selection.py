"""Model selection: a list of ever richer models, and one rule.

Each model is fitted to the earlier periods and scored by its log-likelihood on the later ones. With
too few periods, a fifth of the visitors take their place. A model replaces the best so far only if
it `beats` it. The list is made of ladders, each climbed for as long as its rungs keep winning and
the counted work allows:

    given-size   one type, or three that differ in response; then ever more that differ in taste
    types        the same, but rewards can add visits
    coupled      ever weaker ridges on the couplings

Two things matter to a plan and hardly show in that score: whether rewards add visits, and whether
some visitors are far keener on them. Each is asked once, and says which ladders come first.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import Graph
from qrgame.learning.data import Data, beats, summing
from qrgame.learning.fitted import Fitted
from qrgame.learning.fitter import Fitter
from qrgame.learning.likelihood import Form, Point
from qrgame.learning.outlook import drift
from qrgame.learning.priors import coupling_graphs
from qrgame.learning.site_effects import SiteEffects
from qrgame.learning.sums import Family, Listed
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError, OutOfReach

_PRICE_OF_A_PAIR = 2e-6
_PRICE_OF_A_FOLLOWER = 1e-4
"""Pairs and followers slow every later solve, so each must earn this much log-likelihood a set."""
_PRICE_OF_LASTING_TASTES = 0.05
"""Tastes blur the keen type, on which a payout rests. Only strong neighbourhoods are worth that."""
_MOST_TYPES = 64
_MOST_FOLLOWERS = 200
_LARGEST_GIVEN_SIZE = 100
_MOST_CELLS = 20_000_000
"""Of one evaluation: schemes times sites times followers, or groups times types."""
_WORK = 4.0
_WORK_FOR_A_VISIT = 2e-5
"""In predicted seconds. Once `auto` has spent the sum, it starts no richer model."""
_RESPONSES = (0.2, 1.0, 2.5)
"""The multiples of the common weight from which three types start."""
_FEWEST_TASTES = 4
_TASTE_NOISE = 0.3
"""Enough to tell the copies of a type apart."""
_FEWEST_PEOPLE = 3
"""The tastes of a type of one or two people would show where those people go."""
_FIRST_COUPLING = 0.15
"""The first ridge holds every coupling to about this, which any sampler reaches."""
_RIDGE_STEP = 3.0
_WEAKEST_RIDGE = 0.05
_LEAST_GAIN = 3e-4
"""In log-likelihood a set. A ridge that gains less is the last."""
_BUSIEST = 1000
"""The sites among which pairs are screened."""
_SCREENING_RIDGES = 3.0 ** np.arange(6)
_RUNNERS_UP = 3
"""If the best model fails the check, those among this many of the best are checked too."""
_PRIOR_LOG_ODDS = 1.5
"""That rewards only move visits: in doubt, a forecast promises no new ones."""
_CLEAR_LOG_ODDS = 3.0


class Trial(NamedTuple):
    """A model fitted to the sets that were not held out."""

    form: Form
    point: Point
    scores: Floats
    """The log-likelihood of each held-out set."""
    followers: int

    @property
    def price(self) -> float:
        each = _PRICE_OF_A_FOLLOWER * self.followers + _PRICE_OF_A_PAIR * len(self.point.couplings)
        if self.form.lasting and self.form.tastes:
            each += _PRICE_OF_LASTING_TASTES
        return each * len(self.scores)


class Search:
    def __init__(self, fitter: Fitter, data: Data, model: str) -> None:
        self.fitter = fitter
        self.model = model
        frame = data.frame
        self.family = Family(Graph.joining(frame.size, []), frame.nonempty)
        self.plain = fitter.fit(data, Form(self.family))
        """Independent sites with one reward weight, fitted to all the sets."""
        fitted = fitter.with_site_effects(self.plain)[0] if self.plain.responds else self.plain
        self.data = fitted.data
        self.held, self.by_period = data.held_out(fitter.rng)
        self.train = self.data.take(~self.held)
        self.unseen = self.data.take(self.held)
        self.log_odds = _log_odds_of_moving(fitted) if frame.follows_time else 0.0
        self.independent = self._scored(fitter.fit(self.train, fitted.form, fitted.point))
        self.tried: list[Trial] = []
        self.limited = False
        """Whether couplings that might have helped were out of the sampler's reach."""
        self.out_of_work = False

    def ranked(self, on_leader: Callable[[Trial], None]) -> Iterator[Trial]:
        """The models to check, the best first. `on_leader` hears of each best so far."""
        for ladders in self._lists():
            trials = chain.from_iterable(ladders)
            simplest = best = next(trials)
            first = len(self.tried)
            for trial in chain([simplest], trials):
                self.tried.append(trial)
                if trial is best or self._beats(trial, best):
                    best = trial
                    on_leader(best)
            others = sorted(self.tried[first + 1 :], key=lambda trial: -trial.scores.sum())
            yield best
            yield from (trial for trial in [*others[:_RUNNERS_UP], simplest] if trial is not best)

    def final(self, trial: Trial, rng: Generator) -> tuple[Fitted, SiteEffects]:
        """The trial's model, fitted to all the sets."""
        fitter = replace(self.fitter, effort=2 * self.fitter.effort, rng=rng)
        fitted = fitter.fit(self.data, trial.form, trial.point)
        while fitted.form.tastes and fitted.form.types > 1:
            sets = summing(self.data.clusters) @ fitted.shares + 1e-12
            # As many people as it would take, if all gave as much as the two who give most.
            people = sets.sum(axis=0) / np.sort(sets, axis=0)[-2:].mean(axis=0)
            if people.min() >= _FEWEST_PEOPLE:
                break
            kept = np.argsort(-people)[: max(np.sum(people >= _FEWEST_PEOPLE), 1)]
            form = fitted.form._replace(types=len(kept))
            fitted = fitter.fit(self.data, form, fitted.point.of_types(kept))
        return fitter.with_site_effects(fitted)

    def best_scores(self) -> dict[str, float]:
        """The highest mean held-out score under each model's name."""
        trials = sorted([self.independent, *self.tried], key=lambda trial: trial.scores.sum())
        return {each.form.name: float(each.scores.mean()) for each in trials}

    @property
    def unsure(self) -> bool:
        """Whether the periods leave it open if rewards add visits."""
        asked = self.model == "auto" and self.data.frame.follows_time
        return asked and abs(self.log_odds - _PRIOR_LOG_ODDS) < _CLEAR_LOG_ODDS

    def _lists(self) -> Iterator[list[Iterable[Trial]]]:
        """The ladders to climb, and then those to fall back on while no model passes the check."""
        searched = self.held.any() and self.data.frame.size > 1
        if self.model == "coupled":
            yield [[self.independent], self._couplings()]
        elif self.model == "independent" or (self.model == "auto" and not searched):
            yield [[self.independent]]
        else:
            responses = [True, False] if self._responses_differ() else [False]
            for given_sizes, differ in product(self._given_sizes(), responses):
                ladders: list[Iterable[Trial]] = [self._types(each, differ) for each in given_sizes]
                if self.model == "auto" and not all(given_sizes):
                    ladders.append(self._couplings())
                yield ladders

    def _given_sizes(self) -> list[list[bool]]:
        """Whether to give the sizes: both ways compete, unless the periods clearly favour one."""
        if self.model == "given-size" and not self._sizes_can_be_given:
            raise InputError("model: these sets are too large for given-size")
        if self.model != "auto" or not self._sizes_can_be_given:
            return [[self.model == "given-size"]]
        likelier = self.log_odds > 0
        if abs(self.log_odds) > _CLEAR_LOG_ODDS:
            return [[likelier], [not likelier]]
        return [[likelier, not likelier]]

    @property
    def _sizes_can_be_given(self) -> bool:
        largest = self.data.frame.largest
        return largest <= min(_LARGEST_GIVEN_SIZE, _MOST_CELLS // self.data.posted.size)

    def _responses_differ(self) -> bool:
        """Whether some visitors are keener on rewards than others, by Schwarz's criterion.

        A few keen visitors can earn half of a payout, yet a fifth of the records has too few of
        their visits to judge by. So this asks all the records.
        """
        form = Form(self.family, given_size=self._sizes_can_be_given)
        if not (self.plain.responds and self._can_afford(form, len(_RESPONSES))):
            return False
        one = self.fitter.fit(self.data, form, self.independent.point)
        three = self._by_response(one)
        repeats = 1 if three.form.lasting else self.data.dependence
        return bool(three.value - one.value > repeats * (np.log(self.data.clusters.max() + 1) + 1))

    def _types(self, given_size: bool, responses: bool) -> Iterator[Trial]:
        """One type, or three that differ in response; then twice as many each time, by taste."""
        form = Form(self.family, given_size=given_size)
        fitted = self.fitter.fit(self.train, form, self.independent.point)
        if responses:
            fitted = self._by_response(fitted)
        last = self._scored(fitted)
        yield last
        while self._can_afford(form, types := max(2 * last.form.types, _FEWEST_TASTES)):
            fitted = self._by_taste(fitted, types)
            trial = self._scored(fitted)
            yield trial
            if not self._beats(trial, last):
                return
            last = trial

    def _by_response(self, one: Fitted) -> Fitted:
        start = one.point.of_types(np.zeros(len(_RESPONSES), dtype=np.int64))
        start = start._replace(weights=start.weights * _RESPONSES)
        form = one.form._replace(types=len(_RESPONSES), responses=True, lasting=self.data.panel)
        return self.fitter.fit(one.data, form, start)

    def _by_taste(self, fewer: Fitted, types: int) -> Fitted:
        """The commoner a type, the more of the new ones start as its copies."""
        shares = fewer.shares.mean(axis=0)
        new = types - len(shares)
        copied = np.searchsorted(shares.cumsum(), (np.arange(new) + 0.5) / new)
        parents = np.r_[np.arange(len(shares)), copied]
        start = fewer.point.of_types(parents)
        start.prevalence[0] -= np.log(np.bincount(parents))[parents]
        noise = self.fitter.rng.normal(0, _TASTE_NOISE, start.utilities.shape)
        start = start._replace(utilities=start.utilities + noise)
        return self.fitter.fit(self.train, fewer.form._replace(types=types, tastes=True), start)

    def _couplings(self) -> Iterator[Trial]:
        """On each graph, ever weaker ridges, until the score stalls or the sampler gives out."""
        if not self._can_go_on() or (self.model == "auto" and not self._pairs_are_left()):
            return
        plain = self.fitter.at(self.train, self.independent.form, self.independent.point)
        together = self.train.visits.T @ self.train.visits
        for graph in coupling_graphs(self.train):
            expected = len(self.train) * self.data.frame.rates[graph.pairs].prod(axis=1)
            excess = np.abs(together[tuple(graph.pairs.T)] - expected).max()
            ridge = max(float(excess), 1.0) / _FIRST_COUPLING
            form = Form(Family(graph, self.family.nonempty), ridge=ridge)
            fitted = plain
            uncoupled = plain.point._replace(couplings=np.zeros(len(graph.pairs)))
            last = self.independent._replace(point=uncoupled)
            while form.ridge >= _WEAKEST_RIDGE and self._can_go_on():
                try:
                    fitted = self.fitter.fit(self.train, form, last.point, near=fitted)
                except OutOfReach:
                    self.limited = True
                    break
                trial = self._scored(fitted)
                yield trial
                if np.mean(trial.scores - last.scores) < _LEAST_GAIN:
                    break
                last = trial
                form = form._replace(ridge=form.ridge / _RIDGE_STEP)

    def _pairs_are_left(self) -> bool:
        """Whether couplings could beat the best model so far, which is far cheaper than trying.

        If they add little on top of that model, then by themselves they will not catch up with it.
        """
        if Listed.takes(self.data):
            return True
        best = max(self.tried, key=lambda trial: trial.scores.sum())
        fitted = self.fitter.at(self.train, best.form, best.point)
        gains = _gains_from_pairs(fitted, self.unseen, self.fitter.effort, self.fitter.rng)
        lead = np.sum(best.scores - self.independent.scores)
        return beats(gains, self.data.clusters[self.held], price=lead / 2)

    def _scored(self, fitted: Fitted) -> Trial:
        point = fitted.point.at_level(fitted.recent_level)
        scores = fitted.scores(self.unseen, fitted.sums, point, fitted.mix(fitted.recency))
        return Trial(fitted.form, fitted.point, scores, self._followers(fitted.form))

    def _beats(self, one: Trial, other: Trial) -> bool:
        """More of the same, be it types or a weaker ridge, need only pay its price."""
        gains = one.scores - other.scores
        price = one.price - other.price
        if one.form._replace(types=other.form.types, ridge=other.form.ridge) == other.form:
            return bool(gains.sum() > price)
        return beats(gains, self.data.clusters[self.held], price)

    def _followers(self, form: Form) -> int:
        return form.types * (len(np.unique(self.data.sizes)) if form.given_size else 1)

    def _can_afford(self, form: Form, types: int) -> bool:
        followers = self._followers(form._replace(types=types))
        cells = max(followers * self.data.posted.size, types * len(self.train))
        small = types <= _MOST_TYPES and followers <= _MOST_FOLLOWERS and cells <= _MOST_CELLS
        return small and self._can_go_on()

    def _can_go_on(self) -> bool:
        allowed = _WORK + _WORK_FOR_A_VISIT * self.data.visits.nnz
        self.out_of_work = self.model == "auto" and self.fitter.work > allowed
        return bool(self.held.any()) and not self.out_of_work


def _gains_from_pairs(fitted: Fitted, unseen: Data, draws: int, rng: Generator) -> Floats:
    """To each unseen set, if every pair that the fit misses is mended alone, as a Poisson count."""
    data = fitted.data
    busy = np.argsort(-data.frame.rates, kind="stable")[:_BUSIEST]
    seen = data.pair_rates(busy)
    made = fitted.simulate(data, draws, rng).pair_rates(busy)
    ridges = _SCREENING_RIDGES[:, None] / len(data)
    steps = np.log((seen + ridges) / (made + ridges))
    # Many weak couplings are tried, and a few strong ones.
    strong = steps[0] * (seen - made) * len(data) > 2 * np.log(len(busy))
    steps = np.r_[steps, steps[:2] * strong]
    costs = np.expm1(steps) @ fitted.simulate(unseen, draws, rng).pair_rates(busy)
    best = np.argmax(steps @ unseen.pair_rates(busy) - costs)
    couplings = np.zeros((len(busy), len(busy)))
    couplings[np.triu_indices(len(busy), 1)] = steps[best]
    visits = unseen.visits[:, busy]
    return (visits * (visits @ couplings)).sum(axis=1) - costs[best]


def _log_odds_of_moving(independent: Fitted) -> float:
    """The posterior log-odds that rewards move visits, rather than add them.

    Sets cannot tell, since a period's level hides the difference. The series of levels can: under
    the right model, each period's total of visits is better forecast from those before it.
    """
    data = independent.data
    visits = data.seen.sum(axis=1) + 1
    point = independent.point.at_level(independent.point.levels.mean())
    added = independent.visits(point, data.counts[:, None, None].astype(float)).sum(axis=(1, 2))
    chance = data.sizes.var() / data.sizes.mean() / visits
    moving = drift(np.log(visits / (data.counts + 1)), chance)
    adding = drift(np.log(visits / (added + 1)), chance)
    return moving.evidence - adding.evidence + _PRIOR_LOG_ODDS
