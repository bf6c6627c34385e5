"""The arithmetic of the guarantee. docs/level-hashing.md has the proofs."""

import math
from collections.abc import Callable

BOUND_RISK = 0.05
"""The chance that `hashed_bound` is too high."""
_PROBE_WEIGHT = 4
"""A pool this heavy, in units of exp(tau), seldom comes of a tau above log Z."""
_PILOT_WEIGHT = 24
"""From a pool this heavy, Cantelli's inequality gives a bound of over 40% of Z."""
_PILOT_CAP = 64 * _PILOT_WEIGHT


def gamma_of(mu: float) -> float:
    """The most that a pool's chance of failure can be."""
    return 1 / (1 + mu / 4)


def delta_of(mu: float, *, rejecting: bool, may_fail: bool = True) -> float:
    """The most by which a draw's probability can be off. Rejection compounds the two sides.

    No pool can fail where the sets that are always in it weigh (1 - 1 / mu) Z_lo.
    """
    if may_fail:
        success = 1 - gamma_of(mu)
        below = (1 + 1 / mu) / success**2
        above = (1 + 2 / mu) / success
    else:
        below = 1 + 1 / mu
        above = 1 + 1 / (mu - 1)
    return below * above if rejecting else max(below, above)


def least_mu(delta: float, gamma: float, *, rejecting: bool) -> int:
    """The smallest whole pool size that achieves both."""
    for_gamma = math.ceil(4 / gamma - 4)
    mu = max(for_gamma, math.floor(9 / (delta - 1)), 4)  # delta is above 1 + 9 / mu
    while delta_of(mu, rejecting=rejecting) > delta:
        mu += 1
    return mu


def hashed_bound(weigh: Callable[[float, float], float], low: float, high: float) -> float:
    """A lower bound on log Z, which is known to lie between `low` and `high`.

    `weigh(tau, cap)` is a fresh pool's weight in units of exp(tau), or `cap` if that is less. The
    first pools only find the scale of Z, so that the last is independent of the choice of its tau.
    """
    tau = low - math.log(_PROBE_WEIGHT)
    while high - tau > 1:
        middle = (tau + high) / 2
        if weigh(middle, _PROBE_WEIGHT) == _PROBE_WEIGHT:
            tau = middle
        else:
            high = middle
    tau -= math.log(_PILOT_WEIGHT / _PROBE_WEIGHT)
    while weigh(tau, _PILOT_WEIGHT) < _PILOT_WEIGHT:
        tau -= math.log(2)
    weight = weigh(tau, _PILOT_CAP)
    # The weight has mean and variance at most Z, in its units. Solve Cantelli for the root of Z.
    reach = math.sqrt(1 / BOUND_RISK - 1)
    root = (math.sqrt(reach**2 + 4 * weight) - reach) / 2
    return max(tau + 2 * math.log(root), low) if root > 0 else low
