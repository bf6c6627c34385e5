"""The crowd that the next period will bring, and how the same forecast did in past periods."""

from typing import Any, NamedTuple

import numpy as np

from qrgame.followers.forecast import Visits
from qrgame.game.fit_report import Uncertainty
from qrgame.learning.data import summing
from qrgame.learning.drift import drift
from qrgame.learning.fitter import Fitter
from qrgame.learning.likelihood import Fitted
from qrgame.runtime.arrays import Floats

REPLAYED = 4
_HALF_LIFE = 3.0
"""In periods, of a set's say in who the next period's visitors are."""
_RAREST = 1e-4
"""A follower with a smaller share of the sets is left out of the game."""
_EXTRAPOLATION = 0.1
"""The relative error in a response that comes of posting other rewards than before."""


class Outlook(NamedTuple):
    weights: Floats
    """Each set's say."""
    mix: Floats
    level: float
    crowd: float
    uncertainty: Uncertainty


def outlook(fitted: Fitted, response_error: float) -> Outlook:
    """Types and sizes come from recent sets, and the crowd is what makes the visits come out."""
    data = fitted.likelihood.data
    frame, levels = data.frame, data.set_levels
    # With no rewards to learn from, the game describes the records as a whole.
    recent = frame.weekly and frame.reward_unit is not None
    weights = 0.5 ** (recent * (levels.max() - levels) / _HALF_LIFE)
    mix, level = fitted.mix(weights), np.average(fitted.point.levels[levels], weights=weights)
    mix = np.where(mix < _RAREST, 0, mix) / mix[mix >= _RAREST].sum()
    by_level = summing(levels)
    expected = by_level @ summing(data.schemes, len(data.levels)).T @ fitted.rates(level, mix)
    seen, counts = (by_level @ data.visits).toarray(), by_level.sum(axis=1)[:, None]
    visits = seen.sum(axis=1, keepdims=True)
    busy = (visits + 0.5) / (expected.sum(axis=1, keepdims=True) + 0.5)
    lengths = np.bincount(frame.levels[np.unique(data.periods)])
    noise = min(data.sizes.var() / (data.sizes.mean() + 1e-9), 1) / (visits[:, 0] + 1)
    trend = drift(np.log((busy * counts)[:, 0] / lengths), noise)

    # What the sites' shares do beyond chance, once each period's total is known.
    expected *= busy
    chance = expected * (1 - expected / counts).clip(0.05)
    jolts = max(np.sum((seen - expected) ** 2 - chance) / (np.sum(expected**2) + 1), 0)
    points = summing(data.levels)[: len(seen)] @ (data.posted * frame.weekly)
    variances = (points**2 * (chance + jolts * expected**2)).sum(axis=1)
    misses = ((seen - expected) * points).sum(axis=1)[variances > 0] ** 2 / variances[variances > 0]
    uncertainty = Uncertainty(
        crowd=round(trend.deviation, 3),
        sites=np.sqrt(jolts + 1 / (seen.sum(axis=0) + 1.5)).round(2).tolist(),
        response=round(float(np.hypot(response_error, _EXTRAPOLATION)), 3),
        dispersion=round(max((misses.sum() + 4) / (len(misses) + 4), 1), 2),
    )
    crowd = np.exp(trend.mean + recent * trend.deviation**2 / 2)
    return Outlook(weights, mix, level, float(crowd), uncertainty)


def replay(
    fitter: Fitter, fitted: Fitted, response_error: float, periods: list[str]
) -> list[dict[str, Any]]:
    """Forecast the latest rewarded periods, each from the sets before it."""
    data, rows = fitted.likelihood.data, []
    if not (data.frame.weekly and (unit := data.frame.reward_unit)):
        return []
    # Here a scheme is a period.
    for period in np.flatnonzero(data.posted.any(axis=1))[::-1][:REPLAYED]:
        before, points = data.schemes < period, unit * data.posted[period]
        if period < 2 or not np.ptp(data.posted[:period], axis=0).any():
            break
        past = fitter.refit(fitted, data.take(before))
        ahead = outlook(past, response_error * past.weight_scale / fitted.weight_scale)
        visits = ahead.crowd * np.array(
            [past.rates(ahead.level, ahead.mix, rewarded)[period] for rewarded in (False, True)]
        )
        went = data.sets[data.schemes == period].sum(axis=0)
        told = Visits(ahead.crowd, *visits, np.zeros((0, 2), int), ahead.uncertainty)
        payout, rewarded = told.totals(np.array([points, points != 0]))
        rows.append(
            {
                "period": periods[period],
                "payout": payout.rounded(),
                "paid": round(float(went @ points), 6),
                "visits": rewarded.rounded(),
                "visited": int(went @ (points != 0)),
                "without_rewards": round(float(visits[0] @ (points != 0)), 1),
            }
        )
    return rows[::-1]
