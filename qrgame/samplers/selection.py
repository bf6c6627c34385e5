"""The samplers by name, and the choice among them.

Each sampler predicts its time from operation counts, and gives up by counted work. So the choice,
like the answer, rests on the model and the seed alone, and never on the clock.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.runtime.threads import one_blas_thread
from qrgame.samplers.base import Draws, Estimate, Sampler
from qrgame.samplers.baselines.paws import PawsSampler
from qrgame.samplers.baselines.propagation import BpSampler, CbpSampler
from qrgame.samplers.envelope.sampler import EnvelopeSampler
from qrgame.samplers.exact import ExactSampler
from qrgame.samplers.mcmc.gibbs import GibbsSampler, moves_cross
from qrgame.samplers.mcmc.perfect import PerfectSampler
from qrgame.samplers.mcmc.tempered import TemperedSampler
from qrgame.samplers.reduction import Answer, reduced, restored
from qrgame.samplers.xor import XorSampler

SAMPLERS: dict[str, Callable[[XorSampler], Sampler]] = {
    # A run that does not name XOR-sampling gets it only with every hashed cell on the solver.
    "xor": lambda xor: xor if xor.every_cell else replace(xor, every_cell=True),
    "exact": lambda xor: ExactSampler(),
    "perfect": lambda xor: PerfectSampler(),
    "envelope": lambda xor: EnvelopeSampler(executor=xor.executor),
    "tempered": lambda xor: TemperedSampler(),
    "paws": lambda xor: PawsSampler(solver=xor.solver),
    "gibbs": lambda xor: GibbsSampler(),
    "bp": lambda xor: BpSampler(),
    "cbp": lambda xor: CbpSampler(),
}
"""Each is made from the user's settings for the oracle."""


class Candidate(NamedTuple):
    """A policy takes its first candidate that is quick, and otherwise the cheapest."""

    name: str
    quick: float
    """At this many predicted seconds or fewer, it is taken without asking the rest."""
    weight: float = 1.0
    """What a second of it counts for, when the cheapest is sought."""
    preferred: bool = False
    """Whether it stands first for its own sake. It must then be quick for the whole crowd."""


_XOR_FIRST = Candidate("xor", quick=0.5, weight=6, preferred=True)
"""A solve takes about eight estimates, so with its start-up this is five seconds in all."""
_CHEAPEST = (
    # An exact estimate serves one step, where a sample serves many.
    Candidate("exact", quick=0.01, weight=3),
    Candidate("perfect", quick=0.3),
    Candidate("envelope", quick=0.3),
)
_XOR_LAST = Candidate("xor", quick=0.0, weight=6)
"""Pyomo is slow to load, and its draws alone are biased."""
POLICIES = {"auto": (_XOR_FIRST, *_CHEAPEST), "fastest": (*_CHEAPEST, _XOR_LAST)}
_SUREST = tuple(Candidate(name, quick=0.3) for name in ("exact", "perfect", "envelope"))
"""A bound that holds for certain is worth a short wait."""
_NAMED = "named"


class Choice(NamedTuple):
    sampler: Sampler
    reason: str


@dataclass(frozen=True, eq=False)
class Selector:
    """A sampler that picks another for each model, and hands over if that one gives out."""

    name: str
    samplers: Mapping[str, Sampler] = field(repr=False)
    """One of each, with the user's settings. Derived selectors share them, and so their plans."""
    oracle: XorSampler = field(repr=False)
    """XOR-sampling just as the user set it."""
    candidates: tuple[Candidate, ...] = field(default=(), repr=False)
    named: Sampler | None = field(default=None, repr=False)
    """What the user asked for. It takes whatever no candidate reaches."""
    types: int = field(default=1, repr=False)
    """How many followers' models a round needs."""

    def fastest(self) -> "Selector":
        """`fastest` with these settings, for the figures that surround the main job."""
        return replace(self, name="fastest", candidates=POLICIES["fastest"])

    def scoring(self) -> "Selector":
        """Only the samplers that score an answer without bias."""
        hurried = self.candidates == POLICIES["fastest"]
        scorers = _CHEAPEST if hurried else _SUREST
        return replace(self, name="scoring", candidates=scorers, named=None)

    def for_paper(self) -> "Selector":
        """The paper's algorithms ask for XOR-sampling, so they get it as a run that names it."""
        return replace(self, samplers={**self.samplers, self.oracle.name: self.oracle})

    def only(self, name: str) -> "Selector":
        return replace(self, name=name, candidates=(), named=self.samplers[name])

    def each(self, change: Callable[[Sampler], Sampler]) -> "Selector":
        samplers = {name: change(sampler) for name, sampler in self.samplers.items()}
        return replace(self, samplers=samplers, named=self.named and change(self.named))

    def settings(self) -> list[str]:
        """All that results depend on: not the solver, nor where the work runs."""
        used = [self.named] if self.named else [self.samplers[c.name] for c in self.candidates]
        numbers = [
            f"{key}={value}"
            for sampler in used
            for key, value in getattr(sampler, "__dict__", {}).items()
            if type(value) in (int, float, bool) and not key.startswith(("_", "every_cell"))
        ]
        return [self.name, *numbers]

    @one_blas_thread()
    def choose(
        self, model: ChoiceModel, rng: Generator, refusals: Mapping[str, str] = {}
    ) -> Choice:
        """The sampler that will do the work, and why. Those in `refusals` have failed already."""
        model = reduced(model)
        refusals = dict(refusals)
        costs: dict[Candidate, float] = {}
        for candidate in self.candidates:
            if candidate.name in refusals:
                continue
            try:
                seconds = _suited(self.samplers[candidate.name], model).cost(model, rng.spawn(1)[0])
            except OutOfReach as refusal:
                refusals[candidate.name] = str(refusal)
                continue
            if seconds * (self.types if candidate.preferred else 1) <= candidate.quick:
                return self._chosen(candidate, refusals)
            costs[candidate] = seconds * candidate.weight
        if costs:
            return self._chosen(min(costs, key=costs.__getitem__), refusals)
        if self.named is not None:
            return Choice(_suited(self.named, model), _NAMED)
        raise _refusal(model, refusals)

    def _chosen(self, candidate: Candidate, refusals: Mapping[str, str]) -> Choice:
        sampler = self.samplers[candidate.name]
        if candidate.preferred:
            return Choice(sampler, "the MILP solver can carry this game")
        reason = "the quickest sampler with a guarantee"
        if (first := self.candidates[0]).preferred:
            why_not = refusals.get(first.name, "it would take more than a few seconds")
            reason += f"; XOR-sampling was passed over, as {why_not}"
        return Choice(sampler, reason)

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        return self.choose(model, rng).sampler.cost(reduced(model), rng)

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        return self._run(model, rng, lambda s, m: s.estimate(m, effort, rng, normalise=normalise))

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        return self._run(model, rng, lambda s, m: s.draw(m, count, rng))

    @one_blas_thread()
    def _run(
        self, model: ChoiceModel, rng: Generator, job: Callable[[Sampler, ChoiceModel], Answer]
    ) -> Answer:
        refusals: dict[str, str] = {}
        while True:
            sampler, reason = self.choose(model, rng, refusals)
            try:
                answer = job(sampler, reduced(model))
            except OutOfReach as refusal:
                if reason == _NAMED:
                    raise
                refusals[sampler.name] = str(refusal)
            else:
                return restored(model, replace(answer, sampler=sampler.name, reason=reason))


def _suited(sampler: Sampler, model: ChoiceModel) -> Sampler:
    if model.constraints.mixed and not getattr(sampler, "takes_cases", False):
        raise OutOfReach(f"{sampler.name} takes one trip or size at a time")
    return sampler


def _refusal(model: ChoiceModel, refusals: Mapping[str, str]) -> OutOfReach:
    reasons = "".join(f"\n  {name}: {why}" for name, why in refusals.items())
    advice = "For an answer with no guarantee, name the sampler 'tempered' (--sampler tempered)."
    if not moves_cross(model.constraints):
        advice = "Nor can a heuristic cross these constraints."
    return OutOfReach(f"no sampler with a guarantee reaches this game.{reasons}\n{advice}")


def resolve(sampler: str | Sampler, xor: XorSampler | None = None) -> Selector:
    """A sampler from its name, or around your own. `xor` holds the oracle's settings."""
    if isinstance(sampler, Selector):
        return sampler
    oracle = sampler if isinstance(sampler, XorSampler) else xor or XorSampler()
    samplers = {name: make(oracle) for name, make in SAMPLERS.items()}
    if not isinstance(sampler, str) and hasattr(sampler, "estimate"):
        return Selector(sampler.name, samplers | {sampler.name: sampler}, oracle, named=sampler)
    name = str(sampler).lower()
    if name in POLICIES:
        return Selector(name, samplers, oracle, candidates=POLICIES[name])
    if name not in samplers:
        raise InputError(f"sampler: no {sampler!r}; use {', '.join([*POLICIES, *samplers])}")
    return resolve(oracle if name == oracle.name else samplers[name], oracle)
