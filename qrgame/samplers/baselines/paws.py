"""PAWS (Ermon, Gomes, Sabharwal and Selman, 2013): XOR-sampling as the paper ran it.

Weights are rounded into buckets, and a set gets one copy for each setting of the extra bits that
its bucket leaves free. Parities over sites and extra bits then cut the copies down to a few.
"""

import math
from dataclasses import asdict, dataclass, field

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.oracle.queries import Oracle, Solver
from qrgame.runtime.arrays import Sets
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.xor import likeliest
from qrgame.samplers.xor.parities import Parities
from qrgame.samplers.xor.plan import OFF_TIES

_MOST_DRAWS = 128
"""Each draw takes several hard queries, so an estimate stops at about the paper's count."""
_MOST_CELLS = 1000
"""For one draw."""
_ONE_SECOND_SITES = 25
_DOUBLING_SITES = 5
"""A query takes about a second at the one size, and twice as long for each so many sites more."""


@dataclass(frozen=True, kw_only=True)
class PawsSampler:
    """The usual settings carry no guarantee: they cut off light sets and round the rest by 2."""

    bits: int = 1
    """b: each bucket is lighter than the last by 2^b / (2^b - 1)."""
    buckets: int = 15
    pivot: int = 4
    alpha: int = 1
    trials: int = 5
    """How many hashes vote on the number of parities."""
    solver: Solver = field(default_factory=Solver)
    name = "paws"

    def __post_init__(self) -> None:
        if min(self.bits, self.buckets, self.pivot - 1, self.alpha + 1, self.trials) < 1:
            raise InputError("paws: needs a pivot of 2 or more, and no other setting below 1")

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        doublings = (model.size - _ONE_SECOND_SITES) / _DOUBLING_SITES
        return _MOST_DRAWS * self.pivot * 2 ** min(doublings, 100)

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        return self.draw(model, min(max(effort, 2), _MOST_DRAWS), rng).as_estimate(model)

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        oracle = Oracle(self.solver, model)
        best, oracle.tally.milp_solves = likeliest(model, 1, self.solver)
        top = model.utility(best)[0] + OFF_TIES
        ratio = -math.log1p(-(0.5**self.bits))
        steps = tuple(top - ratio * np.arange(1, self.buckets + 1))
        bits = model.size + self.bits * (self.buckets - 1)

        def cell(parities: int) -> Sets:
            return self._cell(oracle, steps, Parities(bits, rng), parities)

        def small(parities: int) -> bool:
            votes = sum(len(cell(parities)) < self.pivot for _ in range(self.trials))
            return 2 * votes > self.trials

        parities = next((k for k in range(bits) if small(k)), bits) + self.alpha
        drawn: list[Sets] = []
        for _ in range(_MOST_CELLS * count):
            copies = cell(parities)
            pick = rng.integers(self.pivot)
            if pick < len(copies) < self.pivot:
                drawn.append(copies[pick, : model.size])
            if len(drawn) == count:
                return Draws(
                    guarantee="heuristic",
                    sets=np.array(drawn),
                    hashed_sites=model.size,
                    **asdict(oracle.tally),
                )
        raise OutOfReach("paws: nearly every cell came out empty or too large")

    def _cell(self, oracle: Oracle, steps: tuple[float, ...], hash_: Parities, count: int) -> Sets:
        """The copies that meet `count` parities, sorted; or any `pivot` of them."""
        model = oracle.model
        copies = np.zeros((0, hash_.bits), dtype=bool)
        if count > len(hash_):
            return copies
        rows, _ = hash_.reduced(count, np.arange(hash_.bits)[::-1])
        cell = oracle.open(steps[-1], rows, buckets=steps[:-1])
        while len(copies) < self.pivot and len(found := cell.ask()):
            sets = found[:, : model.size]
            raised = found[:, model.size :].reshape(len(found), -1, self.bits).any(axis=2)
            heavy = model.utility(sets)[:, None] > np.array(steps)
            valid = heavy[:, -1] & (heavy[:, :-1] | raised).all(axis=1)
            valid &= hash_.met(found) >= count
            copies = np.unique(np.r_[copies, found[valid]], axis=0)
        return copies
