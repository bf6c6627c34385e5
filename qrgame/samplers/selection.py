"""The samplers by name, and the choice among them.

A choice rests on the model and the seed alone. The clock only ends an oracle that has far
overrun its prediction.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.deadline import check_deadline, time_limit
from qrgame.runtime.errors import InputError, OutOfReach, OutOfTime
from qrgame.samplers.base import Draws, Estimate, Sampler
from qrgame.samplers.baselines.paws import PawsSampler
from qrgame.samplers.baselines.propagation import BpSampler, CbpSampler
from qrgame.samplers.exact import ExactSampler
from qrgame.samplers.mcmc.allowed import moves_cross
from qrgame.samplers.mcmc.gibbs import GibbsSampler
from qrgame.samplers.mcmc.perfect import PerfectSampler
from qrgame.samplers.mcmc.tempered import TemperedSampler
from qrgame.samplers.reduction import Answer, reduction
from qrgame.samplers.xor import XorSampler

SAMPLERS: dict[str, Callable[[XorSampler], Sampler]] = {
    "xor": lambda xor: xor,
    "exact": lambda xor: ExactSampler(),
    "perfect": lambda xor: PerfectSampler(),
    "tempered": lambda xor: TemperedSampler(),
    "paws": lambda xor: PawsSampler(solver=xor.solver),
    "gibbs": lambda xor: GibbsSampler(),
    "bp": lambda xor: BpSampler(),
    "cbp": lambda xor: CbpSampler(),
}
"""Each is made from the user's settings for the oracle."""


class Candidate(NamedTuple):
    name: str
    quick: float
    """At this many predicted seconds or fewer, it is taken without asking the rest."""
    weight: float = 1.0


_CROWD = 3
"""With this many types, a round repeats the oracle's searches too often for it to come first."""
_OVERRUN, _GRACE_SECONDS, _LAST_HOPE_SECONDS = 10, 15.0, 90.0
"""The oracle gets this multiple of its prediction, and a grace: longer if it has no rival."""
# An exact estimate serves one step where a sample serves many, and Pyomo is slow to load.
POLICIES = {
    "auto": (Candidate("xor", 2.0), Candidate("exact", 0.05, 3), Candidate("perfect", 0.3)),
    "fastest": (Candidate("exact", 0.01, 3), Candidate("perfect", 0.3), Candidate("xor", 0, 6)),
}
_SCORERS = Candidate("exact", 0.3), Candidate("perfect", 0.0)


class Choice(NamedTuple):
    sampler: Sampler
    reason: str
    seconds: float = math.inf
    """How long it may take."""


@dataclass(frozen=True, eq=False)
class Selector:
    """A sampler that picks another for each model, and hands over if that one gives out."""

    name: str
    samplers: Mapping[str, Sampler] = field(repr=False)
    """One of each, with the user's settings. Derived selectors share them, and so their plans."""
    candidates: tuple[Candidate, ...] = field(default=(), repr=False)
    named: Sampler | None = field(default=None, repr=False)
    """What the user asked for. It takes whatever no candidate reaches."""
    types: int = field(default=1, repr=False)
    """How many followers' models a round needs: predictions count them all."""

    def fastest(self) -> "Selector":
        """`fastest` with these settings, for the figures that surround the main job."""
        return replace(self, name="fastest", candidates=POLICIES["fastest"])

    def scoring(self) -> "Selector":
        """`exact` or else `perfect`: they score an answer without bias."""
        return replace(self, name="scoring", candidates=_SCORERS, named=None)

    def only(self, name: str) -> "Selector":
        return Selector(name, self.samplers, named=self.samplers[name])

    def each(self, change: Callable[[Sampler], Sampler]) -> "Selector":
        samplers = {name: change(sampler) for name, sampler in self.samplers.items()}
        return replace(self, samplers=samplers, named=self.named and change(self.named))

    def settings(self) -> list[str]:
        """All that results depend on: not the solver, nor where the work runs."""
        used = [self.named] if self.named else [self.samplers[c.name] for c in self.candidates]
        values = (item for sampler in used for item in getattr(sampler, "__dict__", {}).items())
        numbers = (f"{k}={v}" for k, v in values if type(v) in (int, float, bool) and k[0] != "_")
        return [self.name, *(each for each in numbers if not each.startswith("every_cell"))]

    def choose(
        self, model: ChoiceModel, rng: Generator, refusals: Mapping[str, str] = {}
    ) -> Choice:
        """The sampler that will do the work, and why. Those in `refusals` have failed already."""
        costs: dict[Candidate, float] = {}
        model, refusals = _reduced(model), dict(refusals)
        waiting = [each for each in self.candidates if each.name not in refusals]
        waiting.sort(key=lambda each: each.name == "xor" and self.types >= _CROWD)

        def reaches(candidate: Candidate) -> bool:
            try:
                costs[candidate] = self.samplers[candidate.name].cost(model, rng.spawn(1)[0])
            except OutOfReach as refusal:
                refusals[candidate.name] = str(refusal)
            return candidate in costs

        def quick(candidate: Candidate) -> bool:
            return (
                costs[candidate] * (self.types if candidate.name == "xor" else 1) <= candidate.quick
            )

        best = next((each for each in waiting if reaches(each) and quick(each)), None)
        best = best or min(costs, key=lambda each: costs[each] * each.weight, default=None)
        if best is None and self.named is not None:
            return Choice(self.named, "named")
        if best is None:
            raise _refusal(model, refusals)
        sampler, reason = self.samplers[best.name], "the cheapest sampler with a guarantee"
        if best.name != "xor":
            why_not = refusals.get("xor", "its queries would be slow")
            return Choice(
                sampler, f"{reason}; not xor: {why_not}" if self.name == "auto" else reason
            )
        reason = "the MILP oracle reaches this game" if self.name == "auto" else reason
        if model.constraints.custom is not None:  # their cost cannot be predicted
            return Choice(sampler, reason)
        rival = len(costs) > 1 or any(reaches(each) for each in waiting if each.name == "exact")
        grace = _GRACE_SECONDS if rival else _LAST_HOPE_SECONDS
        return Choice(sampler, reason, _OVERRUN * costs[best] + grace)

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        return self.choose(model, rng).sampler.cost(_reduced(model), rng)

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        return self._run(
            model, rng, effort, lambda s, m: s.estimate(m, effort, rng, normalise=normalise)
        )

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        return self._run(model, rng, 100 * count, lambda s, m: s.draw(m, count, rng))

    def _run(
        self,
        model: ChoiceModel,
        rng: Generator,
        effort: int,
        job: Callable[[Sampler, ChoiceModel], Answer],
    ) -> Answer:
        smaller, failures = reduction(model.graph, model.constraints), dict[str, str]()
        while True:
            sampler, reason, seconds = self.choose(model, rng, failures)
            try:
                with time_limit(seconds * max(effort / 65536, 1) ** 0.5):
                    answer = job(sampler, _reduced(model))
            except OutOfTime:
                check_deadline()
                failures[sampler.name] = f"it far overran its prediction, at {seconds:.0f} s"
            except OutOfReach as refusal:
                if reason == "named":
                    raise
                failures[sampler.name] = str(refusal)
            else:
                answer = replace(answer, sampler=sampler.name, reason=reason)
                return smaller.restore(model, answer) if smaller else answer


def _reduced(model: ChoiceModel) -> ChoiceModel:
    smaller = reduction(model.graph, model.constraints)
    return smaller.reduce(model) if smaller else model


def _refusal(model: ChoiceModel, refusals: Mapping[str, str]) -> OutOfReach:
    reasons = "".join(f"\n  {name}: {why}" for name, why in refusals.items())
    advice = "For an answer with no guarantee, name the sampler 'tempered' (--sampler tempered)."
    if not moves_cross(model.constraints):
        advice = "Nor can a heuristic cross these constraints. Try --sampler xor and --time-limit."
    return OutOfReach(f"no sampler with a guarantee reaches this game.{reasons}\n{advice}")


def resolve(sampler: str | Sampler, xor: XorSampler | None = None) -> Selector:
    """A sampler from its name, or around your own. `xor` holds the oracle's settings."""
    if isinstance(sampler, Selector):
        return sampler
    xor = xor or XorSampler()
    samplers = {name: make(xor) for name, make in SAMPLERS.items()}
    if not isinstance(sampler, str) and hasattr(sampler, "estimate"):
        return Selector(sampler.name, samplers | {sampler.name: sampler}, named=sampler)
    if (name := str(sampler).lower()) not in POLICIES and name not in samplers:
        raise InputError(f"sampler: no {sampler!r}; use {', '.join([*POLICIES, *samplers])}")
    return Selector(name, samplers, POLICIES.get(name, ()), samplers.get(name))
