"""The leader's problem as the optimiser sees it: a game, an objective and its samplers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.game.game import Game
from qrgame.game.limits import Limits
from qrgame.leader.measurement import Measurement
from qrgame.leader.objectives import Cost, Incentives, Kind, Smooth, make_objective
from qrgame.leader.target import Target
from qrgame.optimise.problem import Request
from qrgame.results import Ledger
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach, UnboundedRewards
from qrgame.runtime.seeds import stream
from qrgame.samplers.base import Estimate
from qrgame.samplers.selection import Selector

_LEAST_CHECK = 4096
SATURATED = 40.0
"""Under a cap on the payout, a reward with no bound is not raised past this much utility."""
_FOLLOWER, _TARGET = range(2)
_Key = tuple[bytes, int, int, bool]


@dataclass(eq=False)
class Problem:
    game: Game
    kind: Kind
    selector: Selector
    seed: int
    ledger: Ledger = field(default_factory=Ledger)
    """The selector's work goes in here. A check by another sampler does not."""
    branch: int = 0
    """Problems on different branches draw independently."""
    polish: bool = True
    """Whether the optimiser's checks go to the scoring samplers."""
    normalise: bool = False
    """Whether log Z is worth extra work even outside a check."""

    def __post_init__(self) -> None:
        self.selector = replace(self.selector, types=len(self.game.followers))
        self.incentives = incentives = Incentives(self.game)
        self.objective, self.units = make_objective(incentives, self.kind), incentives.units
        self.payout = Smooth(incentives, Cost(incentives, self.game.crowd))
        self.capped = self.game.rewards.payout < np.inf
        self.provable = self.objective.convex and not self.capped
        self.sign = -1 if self.kind == "payoff" else 1
        """Users see the payoff, and the optimiser its negative."""
        self._samples: dict[_Key, list[Estimate]] = {}
        self._targets: dict[tuple[int, bool], Target] = {}

    @cached_property
    def feasible(self) -> Limits:
        limits = self.game.rewards.limits
        if self.capped:
            most = np.maximum(self.game.rewards.initial, 0) + SATURATED / self.units
            limits = replace(limits, upper=np.where(np.isinf(limits.upper), most, limits.upper))
        for end in ("upper", "lower"):
            if np.isinf(getattr(limits, end)).any():
                raise UnboundedRewards(
                    f"rewards.{end}: solving needs a finite {end} bound, or a budget"
                )
        return limits

    @cached_property
    def relative(self) -> bool:
        """Whether the objective is no KL, and so is counted from the present rewards."""
        rows, weights = len(self.game.constraints.lower), self.incentives.weights
        sized = any(len(each.model.constraints.lower) > rows for each in self.game.followers)
        by_rates = not isinstance(self.game.target, ChoiceModel)
        return self.kind == "dm" and bool(by_rates or sized or (weights != weights[0]).any())

    @property
    def is_kl(self) -> bool:
        return self.kind == "dm" and not self.relative

    @property
    def magnitude(self) -> float:
        """About what a visit is worth to the objective, or a unit of utility if that is less."""
        leader = self.game.leader
        sizes = np.abs(leader.values).max(), np.abs(leader.pays / self.units).min()
        worth = min((size for size in sizes if 0 < size < 1e12), default=1.0)
        return float(worth) if self.kind == "payoff" else 1.0

    def surrogate(self, request: Request, pooled: Sequence[Request]) -> Measurement:
        request, *pooled = (r._replace(check=r.check and self.polish) for r in (request, *pooled))
        now = self.measure(request)
        # Samples can be pooled only where log Z comes free. Others just hold memory.
        first = now.estimates[0]
        free = first.log_partition is not None and first.sets is not None and not request.check
        pools = first.peaked or free
        self.forget([request, *(pooled if pools else pooled[:1])])
        if not pools:
            return now
        samples = [self.followers(each) for each in pooled]
        return replace(now, pooled=[each for each in samples if each is not now.estimates])

    def forget(self, but: Sequence[Request]) -> None:
        """Drop other samples. The first stays, since a solve ends by asking for it again."""
        kept = [key[:3] for key in (*list(self._samples)[:1], *map(_key, but))]
        self._samples = {key: each for key, each in self._samples.items() if key[:3] in kept}

    def measure(self, request: Request, target: Target | None = None) -> Measurement:
        estimates = self.followers(request)
        target = target or self.target(request.effort, request.check)
        payout = self.payout if self.capped else None
        return Measurement(
            self.incentives, self.objective, payout, self.selector, request.point, estimates, target
        )

    def credit(self, request: Request, ledger: Ledger, deed: str) -> None:
        """Say that a sampler took a part in the run's work. It must not pass for a heuristic's."""
        searcher = next(iter(ledger.reasons))
        for each in self.measure(request._replace(check=request.check and self.polish)).sources:
            note = f"{each.sampler} {deed}"
            if each.sampler in ledger.reasons or note in ledger.reasons[searcher]:
                continue
            if ledger.guarantee == "heuristic":
                ledger.reasons[each.sampler] = note
            else:
                ledger.reasons[searcher] += f"; {note}"

    def followers(self, request: Request) -> list[Estimate]:
        if (key := _key(request)) not in self._samples:
            own = self._samples.get((*key[:3], False))
            if own is None or any(each.guarantee != "exact" for each in own):
                models = [self.game.response(each, request.point) for each in self.game.followers]
                own = self._estimates(
                    models, request.effort, request.check, _FOLLOWER, request.turn
                )
            self._samples[key] = own or self.followers(request._replace(check=False))
        return self._samples[key]

    def target(self, effort: int, check: bool = False) -> Target:
        exact = next((each for each in self._targets.values() if each.exact), None)
        if exact is None and (effort, check) not in self._targets:
            self._targets[effort, check] = self._target(effort, check)
        return exact or self._targets[effort, check]

    def _target(self, effort: int, check: bool) -> Target:
        incentives, wanted = self.incentives, self.game.target
        if self.kind != "dm" or wanted is None:
            constant = np.euler_gamma * (self.kind == "zero-sum")
            return Target(np.zeros((1, len(incentives.columns))), np.array([constant]))
        if not isinstance(wanted, ChoiceModel):
            return Target.from_rates(incentives, wanted)
        estimates = self._estimates([wanted], effort, check, _TARGET, effort)
        return Target.from_estimate(incentives, estimates[0]) if estimates else self.target(effort)

    def _estimates(
        self, models: list[ChoiceModel], effort: int, check: bool, *purpose: int
    ) -> list[Estimate]:
        """Empty if no scoring sampler can make this check: the run's own sample then stands."""
        selector, estimates = self.selector.scoring() if check else self.selector, []
        # Rewards cannot take a game out of `exact`'s reach, so that choice stands.
        if purpose[0] == _FOLLOWER and list(self.ledger.reasons) == ["exact"]:
            selector = self.selector.only("exact")
        effort = max(effort, _LEAST_CHECK) if check else effort
        normalise = (check or self.normalise) and bool(self.objective.log_weights.any())
        for number, model in enumerate(models):
            check_deadline()
            rng = stream(self.seed, self.branch, check, *purpose, number)
            try:
                estimates.append(selector.estimate(model, effort, rng, normalise=normalise))
            except OutOfReach:
                if check:
                    return []
                raise
        for each in [] if check else estimates:
            self.ledger.enter(each)
        return estimates


def _key(request: Request) -> _Key:
    return request.point.tobytes(), request.effort, request.turn, request.check
