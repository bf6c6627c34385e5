"""The NP oracle as samplers see it: which solver to ask, and questions about a choice model."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.oracle.presolve import ALLOWED, UNDECIDED, Presolver
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline, seconds_left
from qrgame.runtime.errors import InputError, SolverError
from qrgame.runtime.files import write_whole

if TYPE_CHECKING:  # Pyomo is slow to import
    from qrgame.models.block import Block
    from qrgame.models.query import Query

_MOST_FALSE_POINTS = 256


@dataclass(frozen=True)
class Solver:
    """A MILP solver: highs, gurobi, cplex, scip, cbc, glpk, or any other name in Pyomo."""

    name: str = "highs"
    options: Mapping[str, Any] = field(default_factory=dict)
    """Passed through, on top of ours."""
    write_queries: str | Path | None = None
    """A folder that receives every query as a file."""
    query_format: Literal["lp", "mps"] = "lp"

    def __post_init__(self) -> None:
        if self.write_queries is not None:
            try:
                Path(self.write_queries).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot write {self.write_queries}: {error.strerror}") from None

    def check(self) -> None:
        """Ask a tiny query, so that a missing solver or a misspelt option shows at once."""
        Oracle(Solver(self.name, self.options), ChoiceModel.from_terms([1.0])).open().ask()


def installed_solvers() -> dict[str, bool]:
    from qrgame.models.solvers import DIALECTS, is_installed

    return {name: is_installed(name) for name in DIALECTS}


def fingerprint(constraints: Constraints) -> str:
    """A hash of the rows and variables that the custom block builds; empty if there is none."""
    block = _read(constraints)
    return block.digest() if block else ""


def _read(constraints: Constraints) -> "Block | None":
    if constraints.custom is None:
        return None
    from qrgame.models.block import Block

    with plain_errors():
        return Block.read(constraints.custom, constraints.size)


@dataclass
class Tally:
    """Counted work, under the names that results give it."""

    milp_solves: int = 0
    hashed_queries: int = 0
    scanned_cells: int = 0

    def add(self, other: "Tally") -> None:
        self.milp_solves += other.milp_solves
        self.hashed_queries += other.hashed_queries
        self.scanned_cells += other.scanned_cells


@dataclass(eq=False)
class Oracle:
    """Questions about one model. Oracles that are derived from it add to the same tally."""

    solver: Solver
    model: ChoiceModel
    tally: Tally = field(default_factory=Tally)
    block: "Block | None" = None
    """The custom constraints as rows. They are read from the model unless given."""

    def __post_init__(self) -> None:
        self.block = self.block or _read(self.model.constraints)

    @property
    def solves(self) -> int:
        return self.tally.milp_solves

    @property
    def tolerance(self) -> float:
        """Thresholds are lowered by this much, which is well above any solver's rounding."""
        return 1e-4 + 1e-7 * float(np.abs(self.model.parameters).max())

    @property
    def lowest(self) -> float:
        """A threshold that every set passes."""
        return self.model.offset + float(np.minimum(self.model.parameters, 0).sum()) - 1

    @property
    def hidden(self) -> bool:
        """Whether there are constraints that a search on the linear rows cannot see."""
        return self.block is not None or self.model.constraints.route is not None

    @cached_property
    def touched(self) -> Sets:
        """Which sites the constraints mention."""
        constraints = self.model.constraints
        touched = np.asarray(constraints.whole.weights.any(axis=0))
        touched |= constraints.route is not None
        if self.block is not None:
            touched |= self.block.touched(constraints.size)
        touched[0] |= bool(constraints) and not touched.any()  # a query needs a site
        return touched

    def on_sites(self, sites: Ints, model: ChoiceModel) -> "Oracle":
        """Of a `model` on these sites, which include the touched, under these constraints."""
        constraints = self.model.constraints
        rows = constraints.whole
        own = replace(
            constraints, weights=rows.weights[:, sites], lower=rows.lower, upper=rows.upper
        )
        block = self.block and self.block.on(sites, constraints.size)
        return replace(self, model=replace(model, constraints=own), block=block)

    def on_touched_sites(self) -> "Oracle":
        sites = np.flatnonzero(self.touched)
        return self.on_sites(sites, ChoiceModel.from_terms(np.zeros(len(sites))))

    def without_utility(self) -> "Oracle":
        """With no products, the MILP is as small as it can be."""
        flat = ChoiceModel.from_terms(np.zeros(self.model.size), constraints=self.model.constraints)
        return replace(self, model=flat)

    def with_fresh_tally(self) -> "Oracle":
        """A copy that holds no solver object, and so can go to a worker."""
        return replace(self, tally=Tally())

    def open(
        self,
        threshold: float = -math.inf,
        parities: Sets | None = None,
        *,
        optional: Sets | None = None,
        buckets: tuple[float, ...] = (),
    ) -> "CellEnumerator":
        """The allowed sets that meet the parities and reach the threshold, as a `Cell` has it."""
        from qrgame.models.block import Row
        from qrgame.models.formulation import Cell
        from qrgame.models.query import Query

        model = self.model
        rows = []
        for weights, lower, upper, source in zip(*model.constraints.whole, strict=True):
            sites = np.flatnonzero(weights)
            rows.append(Row(f"constraints[{source}]", sites, weights[sites], lower, upper))
        no_rows = np.zeros((0, model.size + 1), dtype=bool)
        cell = Cell(
            linear=model.linear,
            pairs=model.graph.pairs,
            couplings=model.couplings,
            rows=rows,
            route=model.constraints.route,
            custom=self.block,
            threshold=self.lowered(threshold),
            parities=no_rows if parities is None else parities,
            optional=no_rows if optional is None else optional,
            buckets=tuple(map(self.lowered, buckets)),
        )
        with plain_errors():
            return CellEnumerator(self, Query(cell, self.solver.name, self.solver.options))

    def lowered(self, threshold: float) -> float:
        return float(max(threshold, self.lowest) - self.model.offset - self.tolerance)

    def allow(self, sets: Sets) -> Sets:
        """Which sets meet every constraint, the custom block included."""
        verdicts = self.presolve(sets)
        for k in np.flatnonzero(verdicts == UNDECIDED):
            verdicts[k] = self._completes(sets[k])
        return verdicts == ALLOWED

    def presolve(self, sets: Sets) -> Ints:
        """FORBIDDEN, ALLOWED or UNDECIDED for each set, with no query."""
        verdicts = (allowed := self.model.constraints.allow(sets)).astype(np.int64)
        if self._presolver is not None:
            verdicts[allowed] = self._presolver.decide(sets[allowed])
        return verdicts

    @cached_property
    def _presolver(self) -> Presolver | None:
        return Presolver(self.block) if self.block else None

    @cached_property
    def _checker(self) -> "Query":
        return self.without_utility().open().query

    def _completes(self, sites: Sets) -> bool:
        """Whether the solver has values for the block that still pass with the integers rounded."""
        block = self.block
        presolver = self._presolver
        assert block is not None and presolver is not None

        def solve(pinned: Sets, values: Floats) -> Floats | None:
            lower, upper = (np.where(pinned, values, end) for end in (block.lower, block.upper))
            with self.solving(self._checker) as seconds:
                found = self._checker.complete(lower, upper, seconds)
            return None if found is None else np.where(block.integer, found.round(), found)

        count = len(block.lower)
        values = solve(np.arange(count) < len(sites), np.resize(sites, count))
        if values is not None and (row := presolver.broken_row(values)):
            values = solve(block.integer, values)
            if values is None or presolver.broken_row(values):
                raise SolverError(
                    f"{row} holds only within the solver's tolerance; "
                    "rescale it, or bound its variables more tightly"
                )
        return values is not None

    @contextmanager
    def solving(self, query: "Query") -> Iterator[float]:
        """Surrounds each query, and gives the seconds that it may take."""
        check_deadline()
        if self.solver.write_queries is not None:
            name, content = query.as_file(self.solver.query_format)
            write_whole(Path(self.solver.write_queries, name), content)
        self.tally.milp_solves += 1
        self.tally.hashed_queries += query.hashed
        with plain_errors():
            # The solver's clock must run out after ours, or a time limit would look like a fault.
            yield max(seconds_left(), 0) + 0.05


@dataclass(eq=False)
class CellEnumerator:
    """The points of one cell. All are allowed, but callers test the threshold and parities."""

    oracle: Oracle
    query: "Query"

    def exclude(self, points: Sets, radius: int = 0) -> None:
        """Rule out these points, and all that are `radius` flips or fewer from one."""
        self.query.exclude(points, radius)

    def raise_threshold(self, threshold: float) -> None:
        self.query.raise_threshold(self.oracle.lowered(threshold))

    def ask(self) -> Sets:
        """New points, or none once the solver has proved that none is left."""
        oracle = self.oracle
        for _ in range(_MOST_FALSE_POINTS):
            with oracle.solving(self.query) as seconds:
                found = self.query.ask(seconds)
            allowed = oracle.allow(found[:, : oracle.model.size])
            if allowed.any() or not len(found):
                return found[allowed]
        rows = oracle.model.constraints.whole
        broken = rows.sources[~rows.met(found[:1, : oracle.model.size])[0]]
        raise SolverError(
            f"solver {oracle.solver.name!r} keeps returning sets that break "
            f"{f'constraints[{broken[0]}]' if len(broken) else 'the custom constraints'} "
            "by less than its tolerance; round or rescale the weights"
        )


@contextmanager
def plain_errors() -> Iterator[None]:
    from qrgame.models.block import BadRow
    from qrgame.models.solvers import SolverFault, Undecided

    try:
        yield
    except BadRow as fault:
        raise InputError(f"custom_constraints: {fault}") from None
    except SolverFault as fault:
        raise SolverError(str(fault)) from fault
    except Undecided as undecided:
        check_deadline()
        raise SolverError(
            f"{undecided}. Skipping or redrawing it would bias the sample: "
            "give the solver more time, or use another sampler"
        ) from None
