"""A 95% interval for the types' mean reward weight, by a cluster-robust sandwich.

To first order its error is v . (the sets' scores) - v . (the penalty's pull on the truth), where v
is the loss's inverse Hessian times the mean weight's gradient. Conjugate gradients find v, on
finite differences of the gradient.
"""

import numpy as np
from scipy.special import stdtrit

from qrgame.learning.data import variance_of_sum
from qrgame.learning.fitted import Fitted
from qrgame.learning.site_effects import SiteEffects
from qrgame.learning.sums import Parameters, Totals
from qrgame.runtime.arrays import Floats

_SMALL = 1e-5
"""The step of the finite differences."""
_HIGHEST_RATE = 0.6
"""Above this, a rate has little room to be multiplied."""


def weight_margin(fitted: Fitted, effects: SiteEffects) -> tuple[float, bool]:
    """Half the interval's width, in the frame's unit, and whether its solver converged."""
    from scipy.sparse.linalg import LinearOperator, cg

    likelihood = fitted.likelihood
    data = fitted.data
    at = fitted.coordinates
    scales = fitted.scales
    gradient = likelihood.loss(at, fitted.sums)[1]
    # Types trade their shares against their own weights, in ways that leave the mean alone.
    known = fitted.posterior if fitted.form.responses else None

    def curvature(step: Floats) -> Floats:
        small = _SMALL / (np.abs(scales * step).max() + 1e-30)
        moved = likelihood.loss(at + small * scales * step, fitted.sums, known)[1]
        return scales * (moved - gradient) / small

    wanted = likelihood.filled(weight=1, responses=fitted.visit_shares)
    hessian = LinearOperator((len(at),) * 2, curvature, dtype=float)
    solved, failed = cg(hessian, scales * wanted, rtol=1e-2, maxiter=300)
    row = scales * solved
    pull = likelihood.pull(row)
    model_variance = row @ wanted

    small = _SMALL / np.abs(row).max()
    up, down = (_log_chances(fitted, at + way * small * row) for way in (1, -1))
    scores = (up - down) / (2 * small)
    clustered = [variance_of_sum(scores, labels) for labels in (data.clusters, data.periods)]
    # Few clusters can give a variance that is far too low, so the model's own is a floor.
    sampling = max(*clustered, model_variance - pull @ row)
    shrinkage = pull @ row + (pull @ at) ** 2
    saturation = _SMALL * _saturation(fitted)

    def saturated(plain: Parameters) -> Totals:
        return fitted.sums(plain._replace(fields=plain.fields + saturation))

    seasons = row @ (likelihood.loss(at, saturated, fitted.posterior)[1] - gradient) / _SMALL
    draws = fitted.sums.variance * len(data) * abs(model_variance)
    site_weights = fitted.weight * data.multipliers * data.frame.visits / data.frame.visits.sum()
    sites = np.sum((site_weights * effects.multiplier_errors) ** 2)
    variance = sampling + shrinkage + seasons**2 + draws + sites
    margin = stdtrit(max(data.clusters.max(), 1), 0.975) * np.sqrt(variance)
    return float(margin), not failed and model_variance > 0


def _log_chances(fitted: Fitted, at: Floats) -> Floats:
    """Of each set and its type, averaged over the types as they were fitted."""
    likelihood = fitted.likelihood
    labels = likelihood.groups.labels
    point = likelihood.point(at)
    logs = fitted.sums(point.parameters(fitted.data)).log_partitions
    prior = likelihood.log_prior(point) / np.bincount(labels)[:, None]
    chances = point.log_chances(fitted.data, fitted.form, logs)
    return np.vecdot(chances + prior[labels], fitted.shares)


def _saturation(fitted: Fitted) -> Floats:
    """What the fields would gain if a busy period multiplied visit rates, and not their odds.

    The records can seldom tell which it does, and points on quiet sites would take the blame.
    """
    data = fitted.data
    rates = data.frame.rates.clip(max=_HIGHEST_RATE)
    log_visits = fitted.point.levels * (rates @ (1 - rates) / rates.sum())
    if fitted.form.given_size:
        visits = np.bincount(data.set_levels, data.sizes + 0.01)
        log_visits = np.log(visits / np.bincount(data.set_levels))
    busy = (log_visits - log_visits.mean())[data.levels]
    return np.outer(busy, rates / (1 - rates)).repeat(fitted.form.types, axis=0)
