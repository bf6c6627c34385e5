"""The plan of a call's pools: their size mu, which sets go in unhashed, and who lists the rest.

With tau = log(Z_lo / mu) a hashed member weighs about Z / mu. If the hashed sets hold a share t of
Z, a pool has about t mu of them, and is worth mu / t independent draws.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from qrgame.runtime.errors import NoAllowedSet, OutOfReach
from qrgame.samplers.xor.bounds import hashed_bound
from qrgame.samplers.xor.core import SMALL_CORE, Core, proved_top_sets
from qrgame.samplers.xor.pool import LN2, Hashing, Overflow, list_pool
from qrgame.samplers.xor.top import TopSets

OFF_TIES = 0.0123456789
"""Shifts tau, so that round utilities do not sit on the border of two levels."""
_EASY_BITS = 8
"""A solver goes through a cell of this many bits in a few milliseconds."""
_SCANNED_BITS = 28
"""A scan goes through a cell of this many bits in about a second."""
_QUICK_SCAN_BITS = 24
"""Pools are made larger than delta needs only while their cells stay this small."""
_LEAST_TOP_SETS = 64
"""A mode that is too rare to be hashed into a pool may matter under other rewards."""
_QUICK_TOP_SETS = 1 << 13
"""So many are listed in a few hundredths of a second."""
_AMPLE_TOP_SETS = 1 << 15
"""A list is made longer than this only to save time on scans."""
_MOST_TOP_SETS = 1 << 19
_LONGER = 4
"""A list of top sets that is too short is made this many times as long."""
_TOP_SET_SECONDS = 8e-6
_FLAT = 0.2
"""With this share of Z unlisted, the top sets are too loose a lower bound on it."""
_QUERY_SECONDS = 0.02
"""On such a cell of a small core. The rows, and so the time, grow with the square of its size."""
_SCAN_SECONDS = 3e-4
_POINT_SECONDS = 4e-9


@dataclass(frozen=True, eq=False)
class PoolPlan:
    hashing: Hashing
    mu: float
    log_lower: float
    """At most log Z, but for a pilot's error. A pool that weighs less than half as much fails."""
    by_pilot: bool = False
    """Whether `log_lower` comes from pools. Otherwise it is the weight of the known sets."""
    hashed_share: float = 0.0
    """A guess at the share of Z that is not in the top sets."""
    most_hashed: float = 0.0
    """A bound on it."""

    @property
    def seconds(self) -> float:
        """For one pool, predicted from operation counts."""
        bits = self.hashing.cell_bits
        if self.hashing.top.complete:
            return 0.0
        if self.hashing.by_scan:
            return _scan_seconds(bits)
        queries = 1 + self.mu * self.hashed_share
        rows = max(self.hashing.model.size / SMALL_CORE, 1) ** 2
        return queries * _QUERY_SECONDS * rows * 2 ** max(bits - _EASY_BITS, 0)

    def scanned_past(self, patience: float) -> "PoolPlan":
        """With a scan in place of the solver, if that is predicted to need more seconds a pool."""
        if self.seconds <= patience:
            return self
        return replace(self, hashing=_scanned_if_small(self.hashing))


def rough_plan(core: Core, mu: float) -> PoolPlan:
    """A plan to predict the time by. It takes no query, and no long search."""
    top = _long_enough(core, mu, worth=1, pools=1, most=_QUICK_TOP_SETS)
    return _plan(core, top, mu, top.log_weight)


def plan_pools(
    core: Core, mu: float, *, worth: float, pools: int, patience: float, rng: Generator
) -> PoolPlan:
    """For `pools` pools of size `mu` or more, each as good as `worth` draws where that is cheap.

    They are scanned if the solver would need over `patience` seconds for them all.
    """
    top = _long_enough(core, mu, worth=worth, pools=pools, most=_MOST_TOP_SETS)
    may_scan = patience < math.inf and _scannable(core)
    log_lower = top.log_weight
    if top.unlisted_share > _FLAT:
        log_lower = max(log_lower, _pilot_bound(core, top, may_scan, rng))
    plan = _plan(core, top, mu, log_lower)
    if may_scan and not top.complete:
        # Each doubling of mu doubles the cell.
        affordable = mu * 2.0 ** (_QUICK_SCAN_BITS - plan.hashing.cell_bits)
        mu = max(mu, min(plan.most_hashed * worth, affordable))
        plan = _plan(core, top, mu, log_lower)
    if may_scan:
        plan = plan.scanned_past(patience / pools)
    if plan.hashing.cell_bits > _SCANNED_BITS and not core.model.constraints:
        raise _too_large(plan.hashing)
    return replace(plan, by_pilot=log_lower > top.log_weight)


def _plan(core: Core, top: TopSets, mu: float, log_lower: float) -> PoolPlan:
    """Of the known sets, the lightest are hashed, as long as that leaves the solver little work."""
    hashing = Hashing(core.model, top, tau=log_lower - math.log(mu) - OFF_TIES)
    # Where no filling in adds noise, a longer list makes an estimate all but exact.
    share = 1 / mu if core.rejecting else 1 / mu**2
    heavy = min(int(np.sum(top.shares_from > share)), len(top) - 1)
    levels = hashing.levels(top.utilities)
    shallow = int(np.sum(levels < core.model.size - _EASY_BITS))
    count = max(heavy, shallow, min((len(top) + 1) // 2, _LEAST_TOP_SETS))
    lightest = float(top.shares_from[max(count, np.count_nonzero(levels == 0)) :][:1].sum())
    unlisted = max(top.unlisted_share, -math.expm1(top.log_weight - log_lower))
    return PoolPlan(
        hashing=replace(hashing, top=top.head(count)),
        mu=mu,
        log_lower=log_lower,
        hashed_share=min(lightest + unlisted, 1),
        most_hashed=min(lightest + top.most_unlisted, 1),
    )


def _long_enough(core: Core, mu: float, *, worth: float, pools: int, most: int) -> TopSets:
    """More top sets leave less weight to hash, and a smaller cell to find it in."""
    top = core.top
    count = len(top)
    while math.isfinite(top.floor) and count < most:
        bits = Hashing(core.model, top, top.log_weight - math.log(mu)).cell_bits
        count *= _LONGER
        if count <= _AMPLE_TOP_SETS:
            pays = bits > _EASY_BITS or top.most_unlisted * worth > 1
        else:
            pays = pools * _scan_seconds(bits) > count * _TOP_SET_SECONDS
        if not pays:
            break
        try:
            top = proved_top_sets(core.oracle, count)
        except OutOfReach:
            break
    return top


def _scan_seconds(bits: int) -> float:
    return _SCAN_SECONDS + _POINT_SECONDS * 2.0**bits


def _pilot_bound(core: Core, top: TopSets, may_scan: bool, rng: Generator) -> float:
    model = core.model
    oracle = core.oracle
    if not len(top) and not len(oracle.open().ask()):
        raise NoAllowedSet

    def weigh(tau: float, cap: float) -> float:
        hashing = Hashing(model, top, tau - OFF_TIES)
        hashing = _scanned_if_small(hashing) if may_scan else hashing
        if hashing.cell_bits > _SCANNED_BITS and not model.constraints:
            raise _too_large(hashing)
        if top.log_weight - tau >= math.log(cap):
            return cap
        try:  # each hashed member weighs about half a unit or more
            pool = list_pool(oracle, hashing, rng, most=3 * cap)
        except Overflow:
            return cap
        log_weight = pool.log_total(top) - tau
        return cap if log_weight >= math.log(cap) else math.exp(log_weight)

    best = min(top.floor, model.offset + model.parameters.clip(min=0).sum())
    high = np.logaddexp(top.log_weight, best + model.size * LN2)
    return hashed_bound(weigh, low=max(top.log_weight, oracle.lowest), high=float(high))


def _scannable(core: Core) -> bool:
    """A scan sees no constraints, so it is no use where nearly all that it finds is forbidden."""
    return not core.oracle.hidden or core.top.floor < math.inf


def _scanned_if_small(hashing: Hashing) -> Hashing:
    return replace(hashing, by_scan=hashing.cell_bits <= _SCANNED_BITS)


def _too_large(hashing: Hashing) -> OutOfReach:
    return OutOfReach(
        f"its couplings are too strong to sum out most of the {hashing.model.size} sites, "
        f"and hashing them all leaves cells of 2^{hashing.cell_bits} sets"
    )
