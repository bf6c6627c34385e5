"""The exact sampler: it picks the cheapest method that fits, and remembers its plans."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.random import Generator

from qrgame.choice import ChoiceModel, Constraints, Graph
from qrgame.errors import OutOfReach
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.exact.dense import Dense
from qrgame.samplers.exact.elimination import BYTES_AN_ENTRY, SECONDS_AN_ENTRY, Elimination, Tree
from qrgame.samplers.exact.listing import Listing, reach
from qrgame.samplers.exact.method import Method
from qrgame.samplers.exact.ordering import best_order

Plan = TypeVar("Plan")

PLANNING_SECONDS_A_SITE = 1.5e-5


class _Recent(Generic[Plan]):
    """Plans, or refusals, for the last few keys. Threads that race at worst plan twice."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._known: dict[object, Plan | str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Keys go by identity, so a copy could never use them."""
        return type(self), (self._room,)

    def get(self, key: object, make: Callable[[], Plan]) -> Plan:
        plan = self._known.get(key)
        if plan is None:
            try:
                plan = make()
            except OutOfReach as refusal:
                plan = str(refusal)
            self._known = dict([*self._known.items(), (key, plan)][-self._room :])
        if isinstance(plan, str):
            raise OutOfReach(plan)
        return plan


@dataclass(frozen=True, eq=False)
class ExactSampler:
    """log Z, rates and independent draws, right to within rounding.

    It takes sparse games of small width, dense ones of up to 38 sites, either of them with "at
    least one visit", and games whose constraints allow up to some millions of sets.
    """

    max_bytes: int = 600_000_000
    """The most memory that a call may use for its tables, and for the draws that it returns."""

    _methods: _Recent[Method] = field(default_factory=lambda: _Recent(8), init=False, repr=False)
    _lists: _Recent[Listing] = field(default_factory=lambda: _Recent(1), init=False, repr=False)

    @property
    def name(self) -> str:
        return "exact"

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        return self._method(model).seconds(model)

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        log_partition, moments = self._method(model).totals(model)
        return Estimate(
            guarantee="exact",
            delta=1.0,
            model=model,
            replicates=np.minimum(moments, 1.0)[None],
            log_partition=log_partition + model.offset,
        )

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        if count * model.size > self.max_bytes:
            raise OutOfReach(
                f"exact: {count:,} draws of {model.size:,} sites need more than {self._allowance}; "
                "ask for fewer at a time"
            )
        return Draws(guarantee="exact", delta=1.0, sets=self._method(model).draw(model, count, rng))

    @property
    def _allowance(self) -> str:
        return f"the {self.max_bytes / 1e6:g} MB allowed"

    def _method(self, model: ChoiceModel) -> Method:
        graph, constraints = model.graph, model.constraints
        if constraints.custom is not None:
            raise OutOfReach("only the MILP oracle can see custom constraints")
        nonempty = False
        if constraints:
            if not _allows_every_visit(constraints):
                return self._lists.get(
                    constraints, lambda: Listing.search(constraints, self.max_bytes)
                )
            nonempty = not constraints.allow(np.zeros((1, model.size), bool))[0]
        return self._methods.get((graph, nonempty), lambda: self._cheapest(model, nonempty))

    def _cheapest(self, model: ChoiceModel, nonempty: bool) -> Method:
        most_entries = self.max_bytes // BYTES_AN_ENTRY
        try:
            dense = Dense(model.size, nonempty, self.max_bytes)
        except OutOfReach as refusal:
            try:
                return self._elimination(model.graph, nonempty, most_entries)
            except OutOfReach as other:
                raise OutOfReach(f"{other}, and {refusal}") from None
        spare = dense.seconds(model) - PLANNING_SECONDS_A_SITE * model.size
        try:
            worthwhile = min(most_entries, int(spare / SECONDS_AN_ENTRY))
            return self._elimination(model.graph, nonempty, worthwhile)
        except OutOfReach:
            return dense

    def _elimination(self, graph: Graph, nonempty: bool, most_entries: int) -> Elimination:
        order = best_order(graph, most_entries)
        if order.entries > most_entries:
            raise OutOfReach(
                f"variable elimination meets a width of {order.width} or more, "
                f"whose tables outgrow {self._allowance}"
            )
        return Elimination(Tree(graph, order), nonempty)


def _allows_every_visit(constraints: Constraints) -> bool:
    """Whether the rows forbid no set but, perhaps, the empty one."""
    (least, most), (lower, upper) = reach(constraints.weights), constraints.bounds
    return bool(((least[0] >= lower) & (most[0] <= upper)).all())
