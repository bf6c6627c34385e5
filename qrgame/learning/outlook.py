"""The crowd that the next period will bring, and the errors of a forecast made for it."""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from qrgame.followers.forecast import Visits
from qrgame.game.fit_report import Predicted, Replayed, Uncertainty
from qrgame.learning.data import doubly_centred, summing
from qrgame.learning.fitted import Fitted
from qrgame.learning.fitter import Fitter
from qrgame.learning.likelihood import Point
from qrgame.learning.site_effects import SiteEffects, site_effects
from qrgame.runtime.arrays import Floats

_REPLAYED = 4
_RAREST = 1e-4
"""A follower with a smaller share of the sets is left out of the game."""
_EXTRAPOLATION = 0.1
"""The relative error in a response that comes of posting other rewards than before."""
_UNVISITED_ERROR = 3.0
"""Relative. Points on a site that nobody has visited also tell people that it is there."""
_PRIOR_PAYOUTS = 4
"""The payout's dispersion is shrunk towards 1 as if by this many periods."""
_MEMORY = 52
_SPANS = (3.0, 8.0, 20.0)
_AMPLITUDES = (0.01, 0.03, 0.1, 0.2, 0.4, 0.8)
_NUGGETS = (0.01, 0.03, 0.06, 0.1, 0.16, 0.25, 0.4)
"""The Gaussian process's grid. A span is in periods, and the others are deviations of logs."""


class Outlook(NamedTuple):
    point: Point
    """At the recent level, the crowd's and each site's."""
    mix: Floats
    """The share of the sets by type and, where sizes are given, by size."""
    crowd: float
    uncertainty: Uncertainty


def outlook(fitted: Fitted, effects: SiteEffects, response_error: float) -> Outlook:
    """Types and sizes come from recent sets, and the crowd is what makes the visits come out."""
    data = fitted.data
    frame = data.frame
    sizes = _sizes_at_usual_spread(fitted)
    mix = _mix(fitted, sizes)
    point = fitted.point.at_level(fitted.recent_level)
    by_level = summing(data.levels)[: data.set_levels.max() + 1]
    expected = by_level @ (data.counts[:, None] * fitted.visits(point, mix).sum(axis=1))
    visits = np.bincount(data.set_levels, np.vecdot(sizes, fitted.shares))
    crowds = (by_level @ data.counts) * (visits + 0.5) / (expected.sum(axis=1) + 0.5)
    periods = np.bincount(frame.levels[np.unique(data.periods)])
    chance = min(data.sizes.var() / (data.sizes.mean() + 1e-9), 1) / (visits + 1)
    trend = drift(np.log(crowds / periods), chance)
    crowd = np.exp(trend.mean + frame.follows_time * trend.deviation**2 / 2)

    errors = effects.errors
    if frame.follows_time:
        point = point._replace(utilities=point.utilities + effects.recent)
    else:
        errors = np.hypot(errors, effects.recent)
    errors = np.sqrt(errors**2 + 1 / (data.seen.sum(axis=0) + 1.5))
    responses = np.hypot(effects.multiplier_errors, effects.response_nuggets)
    uncertainty = Uncertainty(
        crowd=round(trend.deviation, 3),
        sites=np.where(frame.visits, errors, _UNVISITED_ERROR).round(2).tolist(),
        response=round(float(np.hypot(response_error, _EXTRAPOLATION)), 3),
        site_responses=responses.round(2).tolist() if responses.any() else 0.0,
        dispersion=round(_dispersion(fitted, effects), 2),
    )
    return Outlook(point, mix, float(crowd), uncertainty)


def replay(
    fitter: Fitter, fitted: Fitted, response_error: float, periods: list[str]
) -> list[Replayed]:
    """Forecast the latest rewarded periods, each from the sets before it."""
    data = fitted.data
    unit = data.frame.reward_unit
    if not (unit and data.frame.weekly):
        return []
    rows = []
    for period in np.flatnonzero(data.posted.any(axis=1))[-_REPLAYED:]:
        if period < 2 or not np.ptp(data.posted[:period], axis=0).any():
            continue
        past = fitter.refit(fitted, data.take(data.schemes < period))
        effects = site_effects(past, fitter.features)
        if effects.own_weights:
            past = past.with_multipliers(effects.multipliers)
        ahead = outlook(past, effects, response_error * past.weight_scale / fitted.weight_scale)
        unrewarded = ahead.point._replace(weights=0 * ahead.point.weights)
        before, after = (
            ahead.crowd * past.visits(point, ahead.mix)[period].sum(axis=0)
            for point in (unrewarded, ahead.point)
        )
        points = unit * data.posted[period]
        counts = Visits(ahead.crowd, before, after, np.zeros((0, 2), int), ahead.uncertainty)
        payout, visits = counts.totals(np.array([points, points != 0]))
        rows.append(
            Replayed(
                period=periods[period],
                payout=Predicted.model_validate(payout.rounded()),
                paid=round(data.seen[period] @ points, 6),
                visits=Predicted.model_validate(visits.rounded()),
                visited=int(data.seen[period] @ (points != 0)),
                without_rewards=round(before @ (points != 0), 1),
            )
        )
    return rows


def _sizes_at_usual_spread(fitted: Fitted) -> Floats:
    """Each set's size, for each type, had visits been spread as in recent periods together.

    A visitor who goes to one site twice has a smaller set. So sets shrink where rewards crowd a
    type onto a few sites, as a pilot's do, and they will grow again under a plan that spreads
    visits. If two visits meet with chance c, a set of k loses a share of about b (k - 1) c. The
    records give b, by how each type's sizes moved against the others'.
    """
    data = fitted.data
    sizes = np.tile(data.sizes[:, None], fitted.form.types).astype(float)
    if not (fitted.form.given_size and data.frame.follows_time):
        return sizes
    by_period = summing(data.schemes, len(data.levels))
    sets = by_period @ fitted.shares + 1e-9
    visits = by_period @ (sizes * fitted.shares) + 1e-9
    where = fitted.expected / visits[..., None]
    usual = np.average(where, axis=0, weights=by_period @ fitted.recency)
    crowding = (where**2).sum(axis=2) - (usual**2).sum(axis=1)
    others = np.maximum(visits.sum(axis=0) / sets.sum(axis=0) - 1, 0)
    cause = doubly_centred(others * crowding, visits, np.arange(len(visits)))
    effect = np.log((visits + 0.5) / (sets + 0.5))
    # With a standard normal prior on b.
    loss = max(-np.sum(visits * cause * effect) / (np.sum(visits * cause**2) + 1), 0)
    grown = sizes * np.exp(loss * (others * crowding)[data.schemes])
    return grown.clip(sizes.clip(max=1), data.frame.largest)


def _mix(fitted: Fitted, sizes: Floats) -> Floats:
    """A size between two whole ones is shared between them."""
    weights = fitted.recency[:, None] * fitted.shares
    mix = weights.sum(axis=0)[:, None]
    if fitted.form.given_size:
        wholes = range(fitted.data.frame.largest + 1)
        mix = np.transpose([np.sum(weights * (1 - abs(sizes - k)).clip(0), axis=0) for k in wholes])
    mix = np.where(mix < _RAREST * mix.sum(), 0, mix)
    return mix / mix.sum()


def _dispersion(fitted: Fitted, effects: SiteEffects) -> float:
    """How much more than independent visits the payout varied, once a period's total is known."""
    data = fitted.data
    if not data.frame.follows_time:
        return 1.0
    # Who turns up is not known beforehand.
    mix = fitted.mix(np.ones(len(data)))
    expected = fitted.visits(fitted.point, mix).sum(axis=1) * np.exp(effects.levels)
    expected *= data.seen.sum(axis=1, keepdims=True) / (expected.sum(axis=1, keepdims=True) + 1e-9)
    chance = expected * (1 - expected / data.counts[:, None].clip(1)).clip(0.05)
    variances = np.vecdot(data.posted**2, chance + effects.nuggets * expected**2)
    misses = np.vecdot(data.posted, data.seen - expected)
    ratios = misses[variances > 0] ** 2 / variances[variances > 0]
    return max(float(ratios.sum() + _PRIOR_PAYOUTS) / (len(ratios) + _PRIOR_PAYOUTS), 1.0)


class Drift(NamedTuple):
    mean: float
    """Of the next value, leaving out its chance, as does `deviation`."""
    deviation: float
    evidence: float
    """The log-probability of the series, each value predicted from those before it."""


def drift(logs: Floats, chance: Floats) -> Drift:
    """Read a series of logs as a constant, a smooth season, a nugget, and chance of known variance.

    This is a Gaussian process with a Matérn 3/2 kernel, averaged over a grid of its three scales.
    """
    latest = logs[-1]
    logs = logs[-_MEMORY:] - latest
    grid = np.array(list(product(_SPANS, _AMPLITUDES, _NUGGETS)))
    span, amplitude, nugget = grid.T[..., None, None]
    times = np.arange(len(logs) + 1)
    apart = np.sqrt(3) * np.abs(times - times[:, None]) / span
    constant = 100
    kernel = constant + amplitude**2 * (1 + apart) * np.exp(-apart) + nugget**2 * np.eye(len(times))
    lower = np.linalg.cholesky(kernel + np.diag(np.r_[chance[-_MEMORY:], 0]))
    past = lower[:, :-1, :-1]
    across = lower[:, -1, :-1]
    surprises = np.linalg.solve(past, np.broadcast_to(logs, across.shape)[..., None])[..., 0]
    fits = -(surprises**2 / 2 + np.log(past.diagonal(axis1=1, axis2=2))).sum(axis=1)
    evidence = logsumexp(fits)
    weights = np.exp(fits - evidence)
    means = np.vecdot(across, surprises)
    mean = weights @ means
    variance = weights @ (lower[:, -1, -1] ** 2 + (means - mean) ** 2)
    return Drift(float(latest + mean), float(np.sqrt(variance)), float(evidence))
