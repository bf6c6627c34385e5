"""The solver boundary. Every outcome becomes found, proved empty or undecided here."""

import logging
import math
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from io import StringIO
from typing import Any, NamedTuple

from pyomo.common.errors import ApplicationError
from pyomo.common.log import LoggingIntercept
from pyomo.common.tee import capture_output

Points = list[list[float]]


class SolverFault(Exception):
    """The solver is missing, refused the query or its options, or broke."""


class Undecided(Exception):
    """The solver stopped with neither a point nor a proof that there is none."""


class Dialect(NamedTuple):
    interface: str
    """Pyomo's name for the interface that works with the maker's own Python package."""
    install: str
    time_limit: str
    options: Mapping[str, Any]
    native: bool = False
    """Whether `interface` is in pyomo.contrib.solver, and not only in the legacy factory."""
    large_options: Mapping[str, Any] = {}
    minimising: Mapping[str, Any] = {}
    """In place of `options`, for a model that has a real objective."""


# The gaps are endless because the first point will do. A pool is proved complete by an
# infeasible query, so the time goes into proofs, where heuristics and restarts cannot help.
ANY_GAP = 1e20
# The rules' MILP only proposes plans, which are then scored: it needs no long proof.
SMALL_GAP = 5e-4
MOST_NODES = 500
DIALECTS = {
    "highs": Dialect(
        "highs",
        "pip install highspy",
        "time_limit",
        {
            "presolve": "off",  # it has called feasible queries infeasible
            "output_flag": False,
            "parallel": "off",  # `threads` stays unset: it would clash with a caller's own value
            "mip_abs_gap": ANY_GAP,
            "mip_heuristic_effort": 0.0,
            "mip_heuristic_run_feasibility_jump": False,
            "mip_heuristic_run_rins": False,
            "mip_heuristic_run_rens": False,
            "mip_heuristic_run_root_reduced_cost": False,
            "mip_find_analytic_centre": False,
            "mip_allow_restart": False,
            "mip_detect_symmetry": False,
            "mip_allow_cut_separation_at_nodes": False,
            "mip_pscost_minreliable": 0,
            "mip_pool_soft_limit": 1,
        },
        native=True,
        large_options={"mip_pscost_minreliable": 1},  # strong branching pays only in deep trees
        minimising={
            "presolve": "off",
            "output_flag": False,
            "parallel": "off",
            "mip_abs_gap": SMALL_GAP,
            "mip_max_nodes": MOST_NODES,
            "mip_feasibility_tolerance": 1e-9,
            "mip_heuristic_run_feasibility_jump": False,
            "mip_heuristic_run_rins": False,
            "mip_heuristic_run_rens": False,
            "mip_heuristic_run_root_reduced_cost": False,
            "mip_allow_restart": False,
            "mip_detect_symmetry": False,
        },
    ),
    "gurobi": Dialect(
        "gurobi_persistent",
        "pip install gurobipy",
        "TimeLimit",
        {"Threads": 1, "MIPGapAbs": ANY_GAP, "PoolSearchMode": 2}
        | {"PoolSolutions": 32, "SolutionLimit": 32},
        native=True,
        minimising={"Threads": 1, "MIPGapAbs": SMALL_GAP},
    ),
    "cplex": Dialect(
        "cplex_direct",
        "pip install cplex",
        "timelimit",
        {"threads": 1, "mip_tolerances_absmipgap": ANY_GAP},
        minimising={"threads": 1, "mip_tolerances_absmipgap": SMALL_GAP},
    ),
    "scip": Dialect(
        "scip_direct",
        "pip install pyscipopt",
        "limits/time",
        {"limits/solutions": 1},
        native=True,
        minimising={"limits/absgap": SMALL_GAP},
    ),
    "cbc": Dialect(
        "cbc",
        "put the cbc program on the PATH",
        "sec",
        {"allowableGap": ANY_GAP, "preprocess": "off"},  # it has lost sets
        minimising={"allowableGap": SMALL_GAP, "preprocess": "off"},
    ),
    "glpk": Dialect(
        "glpk",
        "put the glpsol program on the PATH",
        "tmlim",
        {"mipgap": ANY_GAP},
        minimising={"mipgap": SMALL_GAP},
    ),
}
_CPLEX_INTERRUPTED = (113, 114)
_MAY_HOLD_A_POINT = ("optimal", "feasible", "maxTimeLimit", "maxIterations", "maxEvaluations")
# Pyomo redirects the process's output during a solve, and two threads doing so hang.
_one_solve_at_a_time = threading.Lock()


class Session:
    """One solver object, kept for a run of queries on one model."""

    def __init__(
        self, name: str, options: Mapping[str, Any], large: bool = False, minimise: bool = False
    ) -> None:
        self.name = name
        self.own_options = list(options)
        self.dialect = DIALECTS.get(name) or Dialect(name, "see Pyomo's list of solvers", "", {})
        # Any route to HiGHS needs its settings, or presolve would be on.
        ours = DIALECTS["highs"] if "highs" in name else self.dialect
        usual = ours.minimising if minimise else ours.options
        self.options = {**usual, **(ours.large_options if large else {}), **options}
        with _one_solve_at_a_time, _quiet():
            self.solver = _open(self.dialect)
            if "highs" in name:
                _check_highs_options(options)
        if self.solver is None:
            raise SolverFault(f"solver {name!r} was not found; {self.dialect.install}")
        if name == "highs":  # queries only add rows and move bounds, and looking for more is slow
            for part in ("constraints", "named_expressions", "objective", "parameters"):
                self.solver.config.auto_updates[f"update_{part}"] = False

    def ask(self, model: Any, bits: list[Any], seconds: float) -> Points:
        """The values of `bits` at each point in hand, or none if there is proved to be none."""
        with _one_solve_at_a_time, _quiet() as log, _keeping_interrupts():
            try:
                solve = self._solve_native if self.dialect.native else self._solve_legacy
                status, points = solve(model, bits, seconds)
            except Exception as error:  # each solver has error classes of its own
                raise SolverFault(self._explain(error, log.getvalue())) from error
        if status == "interrupted":
            raise KeyboardInterrupt
        # The objective is bounded, so "infeasible or unbounded" means infeasible.
        if status in ("provenInfeasible", "infeasible", "infeasibleOrUnbounded"):
            return []
        if not points:
            raise Undecided(f"solver {self.name!r} left a query undecided (status {status})")
        return points

    def _with_limit(self, seconds: float) -> dict[str, Any]:
        key = self.dialect.time_limit
        if not key or math.isinf(seconds):
            return self.options
        limit = math.ceil(seconds) if self.name == "glpk" else seconds  # it takes whole seconds
        return {**self.options, key: min(limit, self.options.get(key, limit))}

    def _solve_native(self, model: Any, bits: list[Any], seconds: float) -> tuple[str, Points]:
        results = self.solver.solve(
            model,
            load_solutions=False,
            raise_exception_on_nonoptimal_result=False,
            solver_options=self._with_limit(seconds),
        )
        status = results.termination_condition.name
        loader = results.solution_loader
        points = []
        if results.solution_status.name in ("optimal", "feasible"):
            for number in loader.get_solution_ids():
                with loader.solution(number):
                    values = loader.get_vars()
                points.append([values.get(bit, 0.0) for bit in bits])
        return status, points

    def _solve_legacy(self, model: Any, bits: list[Any], seconds: float) -> tuple[str, Points]:
        portable = {} if self.dialect.time_limit or math.isinf(seconds) else {"timelimit": seconds}
        if hasattr(self.solver, "set_instance") and self.name.endswith("_persistent"):
            self.solver.set_instance(model)  # the old persistent interfaces see no changes
        solve = partial(self.solver.solve, model, load_solutions=False, **portable)
        try:
            results = solve(options=self._with_limit(seconds))
        except ApplicationError:
            if self.name != "cbc":
                raise
            # Without preprocessing, CBC 2.10 crashes once bound tightening proves a query empty.
            results = solve(options={**self._with_limit(seconds), "preprocess": "on"})
        status = results.solver.termination_condition.name
        if self.name == "cbc" and "No match for" in self.solver._log:
            raise ValueError(self.solver._log.partition("No match for")[2].split()[0] + "?")
        if self.name == "cplex" and status == "error":
            code = self.solver._solver_model.solution.get_status()
            status = "interrupted" if code in _CPLEX_INTERRUPTED else f"CPLEX {code}"
        if status not in _MAY_HOLD_A_POINT or not any(each.variable for each in results.solution):
            return status.replace("resourceInterrupt", "interrupted"), []
        for bit in bits:
            bit.set_value(None)
        model.solutions.load_from(results)
        return status, [[bit.value or 0.0 for bit in bits]]

    def _explain(self, error: Exception, log: str) -> str:
        if "size-limited" in str(error) or "size limits exceeded" in str(error):
            return (
                f"the query is larger than this {self.name} licence allows; "
                "use a full licence, or the solver 'highs'"
            )
        own = self.own_options
        hint = f". Check the spelling and values of its options: {', '.join(own)}" if own else ""
        return f"solver {self.name!r} failed: {str(error).strip() or log.strip()}{hint}"


def is_installed(name: str) -> bool:
    with _one_solve_at_a_time, _quiet():
        return _open(DIALECTS[name]) is not None


def _open(dialect: Dialect) -> Any:
    if dialect.interface == "highs":  # the narrow import starts faster
        from pyomo.contrib.solver.solvers.highs import Highs

        return Highs()
    import pyomo.environ
    from pyomo.contrib.solver.common.factory import SolverFactory

    solver = (SolverFactory if dialect.native else pyomo.environ.SolverFactory)(dialect.interface)
    found = solver.available() if dialect.native else solver.available(exception_flag=False)
    return solver if found else None


def _check_highs_options(options: Mapping[str, Any]) -> None:
    """Pyomo would drop a misspelt option in silence."""
    import highspy

    for key, value in options.items():
        if highspy.Highs().setOptionValue(key, value) != highspy.HighsStatus.kOk:
            raise SolverFault(f"solver 'highs' has no option {key!r} that takes {value!r}")


@contextmanager
def _quiet() -> Iterator[StringIO]:
    log = StringIO()
    with LoggingIntercept(log, "pyomo", logging.WARNING), capture_output(log):
        yield log


@contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """HiGHS swallows the KeyboardInterrupt that stops it, so note it and raise it again."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupted = False

    def note(*_: Any) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupted:
            raise KeyboardInterrupt
