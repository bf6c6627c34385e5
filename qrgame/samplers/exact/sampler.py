"""The exact sampler: it picks the cheapest method that fits, and remembers its plans.

With no rows that is variable elimination or matrix products. These also take "at least one visit",
and rows on two sites as penalties. Any other row, and a route, needs a decision diagram.
"""

import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel, Graph
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.exact.dense import Dense
from qrgame.samplers.exact.diagram import plan_diagram
from qrgame.samplers.exact.elimination import SECONDS_AN_ENTRY
from qrgame.samplers.exact.method import Method
from qrgame.samplers.exact.ordering import MOST_ENTRIES, best_order
from qrgame.samplers.exact.rows import SHORT, Penalised, Rows
from qrgame.samplers.exact.wide import plan_elimination

PLANNING_SECONDS = 2e-4
"""A game that matrix products finish sooner than this is not worth a plan, or a compiled loop."""
DIAGRAM_PAYS_FROM = 5e-3
"""Seconds of a call with penalties, past which a diagram is tried for about as long."""
BYTES_BUILT_A_SECOND = 2e8
LARGE_PLAN = 100_000
"""Bytes. A smaller plan is not worth a look at what the others hold."""


class _Kept(NamedTuple):
    method: Method | str
    """Or why there is none."""
    owners: list[object]
    """Weak references, which drop the plan when its graph or its constraints go."""

    @property
    def nbytes(self) -> int:
        return 0 if isinstance(self.method, str) else self.method.nbytes


_plans: dict[tuple[int, ...], _Kept] = {}
"""Shared by all samplers, oldest first. Threads that race at worst plan twice."""


@dataclass(frozen=True, eq=False)
class ExactSampler:
    """log Z, rates and independent draws, right to within rounding.

    It takes sparse games of width up to about 24, dense ones of up to 38 sites, and rows and routes
    whose decision diagram has up to some millions of nodes.
    """

    max_bytes: int = 500_000_000
    """The most memory for a call's tables, for the draws that it returns, and for kept plans."""

    takes_cases = True

    @property
    def name(self) -> str:
        return "exact"

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        return self._plan(model).seconds(model)

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        log_partition, moments = self._plan(model).totals(model)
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
                f"{count:,} draws of {model.size:,} sites need more than {self._allowance}; "
                "ask for fewer at a time"
            )
        sets = self._plan(model).draw(model, count, rng)
        return Draws(guarantee="exact", delta=1.0, sets=sets)

    @property
    def _allowance(self) -> str:
        return f"the {self.max_bytes / 1e6:g} MB allowed"

    def _plan(self, model: ChoiceModel) -> Method:
        owners: list[object] = [model.constraints] if model.constraints else []
        if len(model.graph.pairs) or not owners:
            owners.append(model.graph)
        key = self.max_bytes, *map(id, owners)
        plan = _plans.get(key)
        if plan is None:
            forget = _plans.pop  # bound now, since a watcher may fire as the interpreter ends
            watchers: list[object] = [weakref.ref(x, lambda _: forget(key, None)) for x in owners]
            try:
                plan = _Kept(self._method(model), watchers)
            except OutOfReach as refusal:
                plan = _Kept(str(refusal), watchers)
            if plan.nbytes > LARGE_PLAN:
                self._make_room(plan.nbytes)
            _plans[key] = plan
        if isinstance(plan.method, str):
            raise OutOfReach(plan.method)
        return plan.method

    def _make_room(self, needed: int) -> None:
        """Drop the oldest of the plans that were made under this allowance."""
        spare = self.max_bytes - needed
        for key, kept in reversed(_plans.copy().items()):
            spare -= kept.nbytes
            if spare < 0 and key[0] == self.max_bytes:
                _plans.pop(key, None)

    def _method(self, model: ChoiceModel) -> Method:
        graph = model.graph
        constraints = model.constraints
        if constraints.custom is not None:
            raise OutOfReach("only the MILP oracle can see custom constraints")
        if not constraints:
            return self._cheapest(graph, nonempty=False)
        rows = Rows.of(constraints)
        long = rows.lengths > SHORT
        coupled = len(graph.pairs) > 0 or (rows.lengths == SHORT).any()
        plain = constraints.route is None and not constraints.mixed
        if coupled and plain and rows.only_ask_for_a_visit(long, constraints):
            if long.all():
                return self._cheapest(graph, nonempty=bool(long.any()))
            with suppress(OutOfReach):  # So many rows may leave few sets.
                return self._with_short_rows(model, rows, nonempty=bool(long.any()))
        try:
            return plan_diagram(graph, constraints, self.max_bytes)
        except OutOfReach as refusal:
            raise OutOfReach(f"{refusal}, and would outgrow {self._allowance}") from None

    def _with_short_rows(self, model: ChoiceModel, rows: Rows, nonempty: bool) -> Method:
        """Zeros in the tables, unless that is slow and a diagram is soon built."""
        graph = model.graph
        violations = rows.violations(graph)
        places = np.r_[: graph.size, violations.graph.positions(graph.pairs)]
        method = Penalised(self._cheapest(violations.graph, nonempty), violations, places)
        seconds = method.seconds(model)
        if seconds > DIAGRAM_PAYS_FROM:
            with suppress(OutOfReach):
                allowance = min(self.max_bytes, int(seconds * BYTES_BUILT_A_SECOND))
                other = plan_diagram(graph, model.constraints, allowance)
                return other if other.seconds(model) < seconds else method
        return method

    def _cheapest(self, graph: Graph, nonempty: bool) -> Method:
        dense: Method | str
        try:
            dense = Dense(graph.size, nonempty, self.max_bytes)
            spare = dense.most_seconds - PLANNING_SECONDS
            most_entries = min(MOST_ENTRIES, int(spare / SECONDS_AN_ENTRY))
        except OutOfReach as refusal:
            dense = str(refusal)
            most_entries = MOST_ENTRIES
        order = best_order(graph, most_entries)
        method = plan_elimination(graph, order, nonempty, self.max_bytes, most_entries) or dense
        if isinstance(method, str):
            raise OutOfReach(
                f"variable elimination meets a width of {order.width} or more, which is too "
                f"wide for {self._allowance}, and {method}"
            )
        return method
