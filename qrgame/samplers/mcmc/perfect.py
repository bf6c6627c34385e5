"""Exact draws by coupling from the past (Propp and Wilson) with a bounding chain (Huber).

Rows are met by rejection. log Z comes by bridge sampling (Bennett's acceptance ratio), starting
from independent sites. On a route, draws and log Z come from walks instead: see walks.py.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.special import expit, logit

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.errors import OutOfReach
from qrgame.runtime.numerics import UNSEEN
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.mcmc.allowed import allowed_share, by_rejection, refuse_unseen
from qrgame.samplers.mcmc.chains import (
    REPLICATES,
    STUDENT,
    Chains,
    new_keys,
    per_chain,
    pooled,
    utilities,
)
from qrgame.samplers.mcmc.walks import walking

_PILOT_RUNS, _FIRST_RUNS = 16, 4
"""The first few are enough to refuse a hopeless model."""
_PILOT_SECONDS = 0.15
"""By operation counts, never by the clock."""
_PILOT_SWEEPS = 24, 1000
_PILOT_DRAWS = 32, 1024
"""The least and the most that a pilot may use, whatever it can afford."""
_HURRIED_SWEEPS_A_SITE = 8
"""Where a small model's chains take longer to meet, the envelope is the quicker."""
_LENIENCE = 4
"""A later pilot gets this many times the work of the one that accepted the model."""
_MEAN_FIELD_STEPS = 20
_LEAST_OVERLAP = 0.5
"""Two models that overlap less get another between them. Equal models overlap by 1."""
_WEAK_DIVERGENCE, _WEAK_SAVING = 0.1, 4
"""A bridge as short as this leaves so little noise that a part of the effort will do."""
_LEAST_BRIDGE_DRAWS, _LEAST_COUNTED_DRAWS = 256, 2048
"""The second is for when the share of allowed sets must be counted too."""
_LEAST_ALLOWED_DRAWS = 200
"""That share's log is then right to about 0.07."""


@dataclass(frozen=True)
class PerfectSampler:
    """For weak or sparse couplings, and constraints that one draw in twenty or more meets; and for
    routes on which loops are costly.
    """

    name = "perfect"
    takes_cases = True

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        if model.constraints.route and not model.constraints.custom:
            with walking(model, rng) as walks:
                return walks.cost()
        past = _Past(_centred(model), rng, strict=True)
        starting = 4 * REPLICATES * past.sweeps  # two bounds, and about one more look back
        return (10_000 * (past.gap + 1) + starting) * past.chains.sweep_seconds / past.share

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        if model.constraints.route and not model.constraints.custom:
            with walking(model, rng) as walks:
                sets = walks.draw(count)
        else:
            sets = _Past(_centred(model), rng).draw(count)
        return Draws(guarantee="bounded", delta=1.0, sets=sets)

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        """Each replicate is a Gibbs chain from an exact draw, so every state follows P exactly."""
        if model.constraints.route and not model.constraints.custom:
            with walking(model, rng) as walks:
                return walks.estimate(effort)
        past = _Past(_centred(model), rng)
        length, keep = per_chain(model, effort, REPLICATES)
        sets, replicates = past.observe(length, keep)
        estimate = pooled(model, sets, replicates, draws=REPLICATES * length / past.clump)
        estimate = replace(estimate, guarantee="bounded", delta=1.0)
        estimate = replace(estimate, errors=_errors(estimate, past.chains))
        if not normalise:
            return estimate
        effort = max(effort, int(_LEAST_ALLOWED_DRAWS / past.share))
        value, error = _log_partition(past, estimate.moments, effort)
        return replace(estimate, log_partition=value, log_partition_error=error)


def _centred(model: ChoiceModel) -> ChoiceModel:
    """The same model, restated so that free draws often have the size that a row demands.

    Where every set holds k sites, t can go on each site's utility and k t come off the offset.
    Mean field finds the t at which the free sites add up to k.
    """
    rows = model.constraints
    counts = (rows.lower == rows.upper) & (rows.weights == rows.weights[:, :1]).all(axis=1)
    counts &= rows.weights[:, 0] != 0
    if not counts.any():
        return model
    from scipy.optimize import brentq

    row = counts.argmax()
    size = round(rows.lower[row] / rows.weights[row, 0])
    wanted = np.clip(size, 0.1, model.size - 0.1)  # no finite t gives none of the sites, or all
    ends = model.graph.pairs
    rates = np.full(model.size, wanted / model.size)
    for _ in range(_MEAN_FIELD_STEPS):
        pulls = model.couplings[:, None] * rates[ends[:, ::-1]]
        fields = model.linear + np.bincount(ends.ravel(), pulls.ravel(), model.size)
        even = logit(wanted / model.size)
        bracket = even - fields.max() - 1, even - fields.min() + 1
        tilt = brentq(lambda t, fields: expit(fields + t).sum() - wanted, *bracket, args=(fields,))
        rates = (rates + expit(fields + tilt)) / 2
    parameters = np.r_[model.linear + tilt, model.couplings]
    return replace(model, parameters=parameters, offset=model.offset - size * tilt)


class _Past:
    """What pilot runs say of a model. They are then discarded, so judging by them biases nothing.

    A `strict` pilot allows less work, so that a model accepted beforehand is hardly ever refused.
    """

    def __init__(self, model: ChoiceModel, rng: Generator, *, strict: bool = False) -> None:
        refuse_unseen(model, "perfect")
        if model.constraints.mixed:
            raise OutOfReach("perfect takes one size at a time")
        self.chains = Chains(model)
        self.rng = rng
        lenience = 1 if strict else _LENIENCE
        affordable = int(_PILOT_SECONDS / self.chains.sweep_seconds)
        limit = int(np.clip(affordable // _PILOT_RUNS, *_PILOT_SWEEPS)) * lenience
        if strict:
            limit = min(limit, max(_HURRIED_SWEEPS_A_SITE * model.size, min(_PILOT_SWEEPS)))
        times, lags = self._meeting_times(limit)
        quick = int(times[2])
        slow = int(times[-3])
        self.sweeps = slow
        """How far back a draw first looks: far enough for most."""
        # Meeting times spread over about twice the time in which the slowest site forgets its
        # state. States are spaced to suit the average site, within a factor of 4 of the slowest's
        # need; Rao-Blackwellising pays for the 2 sweeps saved.
        spread = slow - quick
        self.gap = max(min(int(2 * lags.mean()) - 1, spread - 2), spread // 4, 1)
        self.clump = 1 + 2 / 3 * spread / self.gap
        """At most how many times running a chain shows a rare event, once it shows it at all."""
        least, most = _PILOT_DRAWS
        draws = min(max(affordable // (2 * self.sweeps), least) * lenience, most)
        self.share = allowed_share(
            model.constraints, self._propose, "perfect", strict=strict, most=draws
        )

    def _meeting_times(self, limit: int) -> tuple[Floats, Floats]:
        """The pilot runs' times in order, and their lags; or OutOfReach if most pass the limit."""
        first, rest = np.split(new_keys(_PILOT_RUNS, self.rng), [_FIRST_RUNS])
        _, (times, lags) = self.chains.from_past(first, limit, stop_early=True)
        if times.min() <= limit:
            _, (more, lags) = self.chains.from_past(rest, limit, stop_early=True)
            times = np.sort(np.concatenate([times, more]))
        if times[len(times) // 2] > limit:
            raise OutOfReach(
                f"couplings too strong for perfect: its chains did not meet in {limit} sweeps"
            )
        return times, lags

    def draw(self, count: int) -> Sets:
        return by_rejection(self.chains.model, self._propose, count, self.share)

    def observe(self, length: int, keep: int, *, moments: bool = True) -> tuple[Sets, Floats]:
        """Sets and moments from a chain for each replicate, begun at an exact draw."""
        starts = self.draw(REPLICATES)
        replicates = REPLICATES if moments else 0
        return self.chains.run(
            starts, length, self.rng, keep=keep, replicates=replicates, gap=self.gap, penalty=None
        )

    def _propose(self, count: int) -> Sets:
        """Every run goes back until it meets, with the same random numbers: dropping slow runs
        would bias the rest. It ends, as each stretch of sweeps has the pilot's chance to meet.
        """
        keys = new_keys(count, self.rng)
        sets = np.empty((count, self.chains.model.size), bool)
        waiting = np.arange(count)
        sweeps = self.sweeps
        while len(waiting):
            sets[waiting], (times, _) = self.chains.from_past(keys[waiting], sweeps)
            waiting = waiting[times > sweeps]
            sweeps *= 2
        return sets


def _errors(estimate: Estimate, chains: Chains) -> Floats | None:
    """Sets too rare to have been seen move a rate no further than the site's chance can range."""
    model = estimate.model
    if model.constraints:
        return None
    rounding = 1e-5  # of the chances that the scans add up
    ranges = expit(chains.terms.most) - expit(chains.terms.least) + rounding
    ranges = np.concatenate([ranges, np.maximum(*ranges[model.graph.pairs.T])])
    spread = replace(estimate, resolution=0.0).moment_errors
    unseen = UNSEEN * estimate.resolution  # which two errors must cover
    return np.maximum(spread, unseen * ranges / 2)


def _log_partition(past: _Past, moments: Floats, effort: int) -> tuple[float, float]:
    """log Z and its standard error, which comes from the spread between independent chains.

    The path leads from independent sites with the same rates to the model without its constraints.
    """
    model = past.chains.model
    terms = past.chains.terms
    free = ChoiceModel(model.graph, model.parameters, Constraints.none(model.size))
    if model.constraints:
        _, rough = _Past(free, past.rng).observe(length=32, keep=0)
        moments = rough.mean(axis=0)
    rates = moments[: model.size].clip(0, 1)
    odds = logit(rates).clip(terms.least, terms.most)
    # This is the two ends' symmetric KL, and its root the path's length in standard deviations.
    covariances = moments[model.size :] - rates[model.graph.pairs].prod(axis=1)
    divergence = abs(model.couplings @ covariances)
    stages = max(math.sqrt(divergence), 1)
    weak = divergence <= _WEAK_DIVERGENCE and not model.constraints
    draws = int(effort / (_WEAK_SAVING if weak else stages))
    least = _LEAST_COUNTED_DRAWS if model.constraints else _LEAST_BRIDGE_DRAWS
    _, length = per_chain(model, max(draws, least), REPLICATES)
    start = np.concatenate([odds, np.zeros(len(model.couplings))])
    path = free.with_parameters(model.parameters - start)

    def sample(position: float) -> Sets:
        stage = _Past(free.with_parameters(start + position * path.parameters), past.rng)
        return stage.observe(length, keep=length, moments=False)[0]

    def slopes(sets: Sets) -> Floats:
        return utilities(path, sets).reshape(REPLICATES, -1)

    def climb(low: float, below: Floats, high: float, above: Floats) -> Floats:
        step, overlap = _bridge((high - low) * below, (high - low) * above)
        if overlap >= _LEAST_OVERLAP:
            return step
        middle = (low + high) / 2
        between = slopes(sample(middle))
        return climb(low, below, middle, between) + climb(middle, between, high, above)

    sets = sample(1)
    allowed = np.array([model.constraints.allow(own).mean() for own in np.split(sets, REPLICATES)])
    views = climb(0, slopes(sample(0)), 1, slopes(sets))
    views += np.log(allowed.mean()) + allowed / allowed.mean() - 1
    # An event too rare to have been drawn adds nothing to the spread, yet can move log Z this far.
    error = np.hypot(STUDENT * views.std(ddof=1) / np.sqrt(REPLICATES), 1 / len(sets))
    return float(model.offset + np.logaddexp(0, odds).sum() + views.mean()), float(error)


def _bridge(below: Floats, above: Floats) -> tuple[Floats, float]:
    """The log ratio of two models' Z, as each chain sees it to first order, and their overlap.

    The arguments are the upper model's utility less the lower's, on draws from each. At Bennett's
    ratio, the two samples have the same mean chance of having come from the other model.
    """
    least = min(below.min(), above.min())
    most = max(below.max(), above.max())
    ratio = (below.mean() + above.mean()) / 2
    for _ in range(100):  # Newton's method, kept within a bracket
        up = expit(below - ratio)
        down = expit(ratio - above)
        imbalance = (up - down).mean(axis=1)
        slope = max(float((up * (1 - up) + down * (1 - down)).mean()), 1e-12)
        if abs(imbalance.mean()) < 1e-5:
            break
        least, most = (ratio, most) if imbalance.mean() > 0 else (least, ratio)
        newton = ratio + imbalance.mean() / slope
        ratio = newton if least < newton < most else (least + most) / 2
    return ratio + imbalance / slope, float((up + down).mean())
