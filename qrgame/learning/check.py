"""A posterior predictive check: does the fitted model, when simulated, look like the records?

Each statistic may miss by an amount that matters in practice, plus what chance explains.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit, ndtri

from qrgame.learning.data import Data
from qrgame.learning.fitted import Fitted
from qrgame.learning.site_effects import SiteEffects
from qrgame.runtime.arrays import Floats, Ints

# The misses that fail a fit: first as shares of the sets, then in proportion.
_PAIR_MISS = 0.05
_EMPTY_MISS = 0.03
_SIZES_MISS = 0.1
_RATE_MISS = 0.15
_MEAN_SIZE_MISS = 0.1
_SPREAD_MISS = 0.2
_PAYOUT_MISS = 0.1
_PERIOD_PAYOUT_MISS = 0.5
_ERRORS = 3.0
"""The standard errors that are put down to chance."""
_FALSE_ALARMS = 0.002
"""The chance that one of the many sites' rates passes its own number of standard errors."""
_BUSIEST = 300
"""Pairs are compared among this many sites; a rarer site's pairs are rarer still."""


@dataclass(frozen=True)
class Statistic:
    """One thing measured in the records and in the simulation; of many, the worst miss."""

    what: str
    observed: float
    simulated: float
    allowed_miss: float

    @property
    def passed(self) -> bool:
        return abs(self.observed - self.simulated) <= self.allowed_miss


@dataclass(frozen=True)
class Check:
    """The records beside sets simulated from the fit."""

    comparisons: tuple[Statistic, ...]

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.comparisons)


def check_fit(
    fitted: Fitted, effects: SiteEffects, made: Data, sites: Sequence[str], periods: Sequence[str]
) -> Check:
    """`made` was simulated from the fit. `periods` names the levels."""
    data = fitted.data
    noise = data.dependence / len(data) + 1 / len(made) + fitted.sums.variance
    comparisons = (
        *_site_rates(fitted, effects, sites),
        *_pair_rates(data, made, noise, sites),
        *_sizes(data, made, noise),
        *_payouts(data, made, noise, periods),
    )
    return Check(comparisons)


def _site_rates(fitted: Fitted, effects: SiteEffects, sites: Sequence[str]) -> Iterator[Statistic]:
    """These need no simulation. A site is rewarded in the periods where it is above its mean."""
    data = fitted.data
    trials = data.counts[:, None] * (data.closures == 0)
    rates = np.clip(fitted.expected.sum(axis=1) / np.maximum(trials, 1), 1e-9, 1 - 1e-9)
    rates = expit(logit(rates) + effects.levels)
    spreads = trials * rates * (1 - rates)
    rewarded = data.posted > data.frame.mean_rewards / (data.frame.reward_unit or np.inf) + 1e-9
    parts = {"": np.ones_like(rewarded)}
    if rewarded.any():
        parts = {" when its reward is low or none": ~rewarded, " when its reward is high": rewarded}
    errors = max(_ERRORS, -ndtri(_FALSE_ALARMS / len(sites)))
    for when, cells in parts.items():
        sets = np.maximum((trials * cells).sum(axis=0), 1)
        seen = (data.seen * cells).sum(axis=0) / sets
        drawn = (trials * rates * cells).sum(axis=0) / sets
        chance = _variance(seen, drawn, (data.dependence + fitted.sums.variance * len(data)) / sets)
        odd_periods = (effects.nuggets * spreads**2 * cells).sum(axis=0) / sets**2
        allowed = _RATE_MISS * np.maximum(seen, drawn) + errors * np.sqrt(chance + odd_periods)
        yield _worst([f"visit rate of {site}{when}" for site in sites], seen, drawn, allowed)


def _pair_rates(data: Data, made: Data, noise: float, sites: Sequence[str]) -> Iterator[Statistic]:
    busy = np.sort(np.argsort(-data.frame.rates, kind="stable")[:_BUSIEST])
    if len(busy) > 1:
        pairs = busy[np.transpose(np.triu_indices(len(busy), 1))].tolist()
        labels = [f"rate of {sites[i]} with {sites[j]}" for i, j in pairs]
        yield _shares(labels, data.pair_rates(busy), made.pair_rates(busy), _PAIR_MISS, noise)


def _sizes(data: Data, made: Data, noise: float) -> Iterator[Statistic]:
    both = data.sizes, made.sizes
    means = [each.mean() for each in both]
    spreads = [each.std() for each in both]
    chance = _ERRORS * np.sqrt(noise)
    allowed = _MEAN_SIZE_MISS * means[0] + chance * max(spreads)
    yield _worst(["mean number of sites visited"], means[0], means[1], allowed)
    of_squares = max(np.std((each - each.mean()) ** 2) for each in both)
    of_spread = of_squares / (2 * max(spreads) + 1e-9)
    allowed = _SPREAD_MISS * max(spreads) + chance * of_spread + _ERRORS * noise
    yield _worst(["spread of that number"], spreads[0], spreads[1], allowed)
    longest = max(each.max() for each in both) + 1
    seen, drawn = (np.bincount(each, minlength=longest).cumsum() / len(each) for each in both)
    if not data.frame.nonempty:
        yield _shares(["share who visit no site"], seen[:1], drawn[:1], _EMPTY_MISS, noise)
    labels = [f"share who visit {size} or fewer" for size in range(1, longest)]
    yield _shares(labels, seen[1:], drawn[1:], _SIZES_MISS, noise)


def _payouts(data: Data, made: Data, noise: float, periods: Sequence[str]) -> Iterator[Statistic]:
    unit = data.frame.reward_unit
    if not unit:
        return
    paid, owed = (unit * each.earned(data.posted) for each in (data, made))

    def compared(name: str, levels: Ints, miss: float) -> Statistic:
        seen = paid[np.isin(data.set_levels, levels)]
        drawn = owed[np.isin(made.set_levels, levels)]
        # A habit cannot repeat itself more often than there are periods.
        repeats = min(noise * len(data), np.size(levels) + len(seen) / len(drawn))
        error = np.sqrt(np.mean(np.r_[seen, drawn] ** 2) * repeats / len(seen))
        allowed = miss * max(np.abs(seen).mean(), np.abs(drawn).mean()) + _ERRORS * error
        return _worst([f"payout to a visitor in {name}"], seen.mean(), drawn.mean(), allowed)

    rewarded = np.intersect1d(data.levels[data.posted.any(axis=1)], made.set_levels)
    if len(rewarded):
        yield compared("rewarded periods", rewarded, _PAYOUT_MISS)
    if len(rewarded) and data.frame.weekly:
        each = [compared(periods[level], level, _PERIOD_PAYOUT_MISS) for level in rewarded]
        yield max(each, key=lambda one: abs(one.observed - one.simulated) / one.allowed_miss)


def _shares(labels: list[str], seen: Floats, drawn: Floats, miss: float, noise: float) -> Statistic:
    return _worst(labels, seen, drawn, miss + _ERRORS * np.sqrt(_variance(seen, drawn, noise)))


def _variance(seen: Floats, drawn: Floats, noise: Floats | float) -> Floats:
    """Of a share of 1 / `noise` independent sets, which is kept one set away from 0 and 1."""
    one_set = np.minimum(noise, 0.5)
    share = np.clip((seen + drawn) / 2, one_set, 1 - one_set)
    return share * (1 - share) * noise


def _worst(labels: list[str], seen: ArrayLike, drawn: ArrayLike, allowed: ArrayLike) -> Statistic:
    seen, drawn, allowed = np.atleast_1d(seen, drawn, np.add(allowed, 1e-9))
    k = np.argmax(np.abs(seen - drawn) / allowed)
    return Statistic(labels[k], float(seen[k]), float(drawn[k]), float(allowed[k]))
