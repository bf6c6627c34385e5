"""What is each site's own: its reward weight, and how its level has drifted.

Given a fitted crowd, the visits to site i in period p are binomial, with log-odds

    the crowd's  +  level_ip  +  (multiplier_i - its present value) slope_ip  +  nugget_ip

The level is autoregressive, and the nugget is new in each period. The multiplier is normal around
exp(predictors_i . b), with a standard deviation of `spread` times that mean. This is a dynamic
generalised linear model (West, Harrison and Migon, 1985). Its filter forecasts each period from
those before it, and these forecasts choose each site's noise and how far to shrink.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, logit, softmax

from qrgame.learning.data import Data, beats, column_means
from qrgame.learning.fitted import Fitted
from qrgame.learning.priors import VAGUE
from qrgame.runtime.arrays import Floats
from qrgame.runtime.deadline import check_deadline

_PERSISTENCES = (0.7, 0.95)
"""The share of a level that lasts into the next period."""
_DRIFTS = (0.0, 0.03, 0.06, 0.1, 0.15, 0.25)
_NUGGETS = (0.01, 0.06, 0.11, 0.17, 0.25, 0.37, 0.55, 0.8)
"""The standard deviations that are tried, in log-odds a period."""
_RESPONSE_NUGGETS = (0.0, 0.15, 0.3)
"""The nugget also holds this share of what a reward adds: some promotions go better than others."""
_SPREADS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.9)
"""How far sites may differ beyond their predictors, relative to their prior means."""
_FEATURES_DEVIATION = 0.3
"""The prior's, for what all the features together add to the log of a multiplier."""
_LEAST_MULTIPLIER = 0.05
"""Of its prior mean. Noise must not make a reward repel at one site and attract at the rest."""
_REGRESSION_STEPS = 15
_EM_STEPS = 30
"""Both fits start near their answers, and have settled by then."""
_HORIZON = 4
"""The periods of drift that a range allows for: a game is seldom learned anew for every one."""


class SiteEffects(NamedTuple):
    multipliers: Floats
    multiplier_errors: Floats
    """Relative. Zero if one weight serves all sites."""
    own_weights: bool
    levels: Floats
    """By scheme and site: what the level adds to the log-odds, as known by the end of each."""
    recent: Floats
    """What the latest level adds to each site's utility."""
    errors: Floats
    """The standard deviation of the next period's level and nugget."""
    nuggets: Floats
    """Their variance, by scheme and site."""
    response_nuggets: Floats
    """The relative standard deviation of what a reward does, from one period to the next."""

    @classmethod
    def none(cls, data: Data) -> "SiteEffects":
        zeros = np.zeros(data.frame.size)
        return cls(
            multipliers=zeros + 1,
            multiplier_errors=zeros,
            own_weights=False,
            levels=np.zeros(data.posted.shape),
            recent=zeros,
            errors=zeros,
            nuggets=np.zeros(data.posted.shape),
            response_nuggets=zeros,
        )


class _Series(NamedTuple):
    """The records beside the crowd's fit, by scheme and site."""

    trials: Floats
    visits: Floats
    log_odds: Floats
    slopes: Floats
    """Of the log-odds in the multiplier, taken from the site's mean."""
    lifts: Floats
    """What the rewards add to the log-odds."""


class _Noise(NamedTuple):
    """Each has an entry for each site, or a row for each setting. All but one are variances."""

    persistence: Floats
    drift: Floats
    nugget: Floats
    response_nugget: Floats

    def nuggets(self, lifts: Floats) -> Floats:
        return self.nugget + self.response_nugget * lifts**2


class _Filtered(NamedTuple):
    """Each has a row for each setting that was tried, and a column for each site."""

    site_scores: Floats
    """The log-probability of the visits, each period's as forecast from those before."""
    scheme_scores: Floats
    """The same, but with a column for each scheme."""
    levels: list[Floats]
    """After each scheme; kept only for a single setting."""
    level_variance: Floats
    change: Floats
    """In the multiplier."""
    change_variance: Floats


def site_effects(fitted: Fitted, features: Floats) -> SiteEffects:
    """`features` has a standardised column for each."""
    data = fitted.data
    present = data.multipliers
    series, damping = _series(fitted)
    # With free multipliers, a site's own response cannot pass for noise.
    free = fitted.responds / (column_means(series.slopes**2, series.trials) + 1e-12)
    noise = _noise(series, free, data.frame.weekly)

    means = np.ones(len(present))
    spread = 0.0
    own_weights = False
    if fitted.responds:
        alone = _filter(series, noise, change=0 * free, change_variance=free)
        information = np.maximum(1 / alone.change_variance - 1 / free, 0)
        scaled = alone.change / alone.change_variance + information * present
        priors = _priors(scaled, information, _reward_scales(data), features)
        all_means, spreads, prices = (np.array(each) for each in zip(*priors, strict=True))
        variances = (spreads[:, None] * all_means) ** 2
        scores = _filter(series, noise, all_means - present, variances).scheme_scores
        best = 1 + (scores.sum(axis=1) - prices)[1:].argmax()
        gains = scores[best] - scores[0]
        own_weights = beats(gains, np.arange(len(gains)), price=prices[best] - prices[0])
        if own_weights:
            means = all_means[best]
            spread = spreads[best]

    final = _filter(series, noise, means - present, (spread * means) ** 2)
    # Where a reward never changed, nothing says which of the other sites its own is like.
    untried = np.log(means).std() * (np.ptp(data.posted, axis=0) == 0)
    ahead = final.level_variance + _HORIZON * noise.drift + noise.nugget
    return SiteEffects(
        multipliers=np.maximum(present + final.change, _LEAST_MULTIPLIER * means),
        multiplier_errors=np.hypot(np.sqrt(final.change_variance) / means, untried),
        own_weights=own_weights,
        levels=np.array(final.levels),
        recent=noise.persistence * final.levels[-1] / damping,
        errors=np.sqrt(np.maximum(ahead, np.median(ahead))),  # a calm site may not stay so
        nuggets=noise.nuggets(series.lifts),
        response_nuggets=np.sqrt(noise.response_nugget),
    )


def _noise(series: _Series, free: Floats, weekly: bool) -> _Noise:
    """Each site's posterior mean over the settings, whose prior EM learns from all the sites."""
    variances = map(np.square, (_DRIFTS, _NUGGETS, _RESPONSE_NUGGETS))
    settings = np.array(list(product(_PERSISTENCES, *variances)))
    if not weekly:
        return _Noise(*np.outer(settings[0], np.ones(len(free))))
    scores = _filter(series, _Noise(*settings.T[..., None]), 0 * free, free).site_scores
    likelihoods = softmax(scores, axis=0)
    posterior = likelihoods
    for _ in range(_EM_STEPS):
        posterior = likelihoods * posterior.mean(axis=1, keepdims=True)
        posterior /= posterior.sum(axis=0)
    return _Noise(*settings.T @ posterior)


def _series(fitted: Fitted) -> tuple[_Series, Floats]:
    """Also how far a change in a site's utility moves the whole crowd's log-odds."""
    data = fitted.data
    sets = fitted.likelihood.counts(fitted.posterior).sum(axis=2, keepdims=True)
    by_type = np.clip(fitted.expected * (1 - fitted.expected / (sets + 1e-12)), 1e-12, None)
    trials = data.counts[:, None] * (data.closures == 0.0)
    rates = np.clip(fitted.expected.sum(axis=1) / np.maximum(trials, 1), 1e-6, 1 - 1e-6)
    variances = np.maximum(trials * rates * (1 - rates), by_type.sum(axis=1))
    slopes = np.einsum("sti,t->si", by_type, fitted.point.weights) / variances * data.posted
    lifts = slopes * data.multipliers
    slopes -= column_means(slopes, variances)
    damping = by_type.sum(axis=(0, 1)) / variances.sum(axis=0)
    return _Series(trials, data.seen, logit(rates), slopes, lifts), np.maximum(damping, 0.2)


def _filter(series: _Series, noise: _Noise, change: Floats, change_variance: Floats) -> _Filtered:
    """A Kalman filter in which each count updates a beta law matched to the forecast log-odds."""
    level = np.zeros(np.broadcast_shapes(noise.drift.shape, change.shape))
    level_variance = level + noise.drift / (1 - noise.persistence**2)
    covariance = level
    site_scores = level
    scheme_scores = []
    levels = []
    for trials, visits, log_odds, slope, lift in zip(*series, strict=True):
        check_deadline()
        if trials.any():
            level = noise.persistence * level
            level_variance = noise.persistence**2 * level_variance + noise.drift
            covariance = noise.persistence * covariance
        with_level = level_variance + covariance * slope
        with_change = covariance + change_variance * slope
        mean = np.clip(log_odds + level + change * slope, -20, 20)
        variance = with_level + with_change * slope + noise.nuggets(lift)
        hits = (1 + np.exp(mean)) / variance
        misses = (1 + np.exp(-mean)) / variance
        score = -betaln(hits, misses)
        hits = hits + visits
        misses = misses + trials - visits
        score += betaln(hits, misses)
        site_scores = site_scores + score
        scheme_scores.append(score.sum(axis=-1))
        surprise = (np.log(hits / misses) - mean) / variance
        learned = (variance - 1 / hits - 1 / misses) / variance**2
        level = level + with_level * surprise
        change = change + with_change * surprise
        level_variance = level_variance - learned * with_level**2
        covariance = covariance - learned * with_level * with_change
        change_variance = change_variance - learned * with_change**2
        if level.ndim == 1:
            levels.append(level)
    return _Filtered(
        site_scores, np.array(scheme_scores).T, levels, level_variance, change, change_variance
    )


def _reward_scales(data: Data) -> Floats:
    """The log of each site's usual reward, from the mean of those logs; zero if it had none.

    A weight in inverse proportion to the usual reward is a response to a share off the price.
    """
    posted = np.abs(data.posted[data.counts > 0])
    usual = column_means(posted, posted)
    logs = np.log(usual, out=np.zeros_like(usual), where=usual > 0)
    return (logs - logs[usual > 0].mean()) * (usual > 0)


def _priors(
    scaled: Floats, information: Floats, scales: Floats, features: Floats
) -> list[tuple[Floats, float, float]]:
    """The multipliers' prior means, their spread, and how many parameters the means took.

    One weight for all sites comes first. By its own records alone, each site's multiplier is
    `scaled` / `information`, with a variance of 1 / `information`.
    """
    design = np.column_stack([np.ones(len(scales)), scales, features])
    each_feature = _FEATURES_DEVIATION / np.sqrt(max(features.shape[1], 1))
    deviations = np.r_[VAGUE, 1.0, np.full(features.shape[1], each_feature)]

    def regressed(design: Floats, spread: float) -> tuple[Floats, float, float]:
        """By iteratively reweighted least squares, with a log link."""
        coefficients = np.zeros(design.shape[1])
        for _ in range(_REGRESSION_STEPS):
            means = np.exp(design @ coefficients)
            pooling = means / (1 + information * (spread * means) ** 2)
            explained = design.T * (pooling * information * means) @ design
            gradient = design.T @ (pooling * (scaled - information * means)) - coefficients
            inverse = np.linalg.inv(explained + np.eye(len(coefficients)))
            step = inverse @ gradient
            coefficients += step / max(np.abs(design @ step).max(), 1)
        return np.exp(design @ coefficients), spread, float(np.sum(inverse * explained))

    design = design * deviations
    return [regressed(design[:, :1], 0.0), *(regressed(design, spread) for spread in _SPREADS)]
