"""Options that several commands share, and what every command does with its options."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any

import click

import qrgame
from qrgame.runtime import deadline
from qrgame.runtime.errors import InputError, NoRewardWeight, NoTarget, UnboundedRewards

Options = Callable[[Callable[..., Any]], Callable[..., Any]]
"""A decorator that adds options to a command."""
_GUARANTEED = ("xor", "exact", "perfect", "envelope")
_HEURISTIC = ("tempered", "paws", "gibbs", "bp", "cbp")
SAMPLERS = ("auto", "fastest", *_GUARANTEED, *_HEURISTIC)
KIND = click.Choice(["dm", "zero-sum", "payoff"], case_sensitive=False)
INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT = click.Path(dir_okay=False, path_type=Path)
HINTS: dict[type[InputError], tuple[str, str]] = {
    NoRewardWeight: (
        "--points-to-double",
        "State it with --points-to-double, or learn it with `qrgame pilot`",
    ),
    NoTarget: ("--wanted", "Use --spread-evenly, --promote or --wanted, or another --game"),
    UnboundedRewards: ("--budget", "Use --max-points or --budget"),
}
"""What to add to an error, in a command that has the option."""

seed_option = click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="The same seed gives the same answer."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class Sectioned(click.Command):
    """Its help comes in sections, its outputs are checked first, and its errors name options."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                sections.setdefault(getattr(option, "section", "Options"), []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        self._check_outputs(ctx)
        try:
            return super().invoke(ctx)
        except tuple(HINTS) as error:
            option, hint = HINTS[type(error)]
            if any(option in each.opts for each in self.params):
                raise InputError(f"{error}. {hint}") from None
            raise

    def _check_outputs(self, ctx: click.Context) -> None:
        """Refuse, before any long work, a path that cannot be written or is already in use."""

        def paths(kind: click.Path) -> Iterator[Path]:
            for parameter in self.params:
                if parameter.type is kind and (value := ctx.params[str(parameter.name)]):
                    yield from value if isinstance(value, tuple) else [value]

        taken = {path.resolve() for path in paths(INPUT)}
        for path in paths(OUTPUT):
            if path.resolve() in taken:
                raise InputError(f"cannot write {path}: this command already uses that file")
            if not path.resolve().parent.is_dir():
                raise InputError(f"cannot write {path}: its folder does not exist")
            taken.add(path.resolve())


def section(title: str | None, *options: Options) -> Options:
    """These options together. With a title, the help lists them under it."""

    def decorate(command: Any) -> Any:
        earlier = len(getattr(command, "__click_params__", ()))
        for option in reversed(options):
            command = option(command)
        for added in command.__click_params__[earlier:] if title else ():
            added.section = title
        return command

    return decorate


def bundle(name: str, *options: Options, make: Callable[..., Any] = dict) -> Options:
    """Options that reach the command as one argument, which `make` builds from those that are set.

    The library's defaults are thus the only ones. A context manager is open while the command runs.
    """

    def decorate(command: Any) -> Any:
        @wraps(command)
        def run(**values: Any) -> Any:
            own = {key: value for key in keys if (value := values.pop(key)) is not None}
            made = make(**own)
            with made if isinstance(made, AbstractContextManager) else nullcontext(made) as ready:
                return command(**values, **{name: ready})

        earlier = len(getattr(command, "__click_params__", ()))
        bundled: Any = section(None, *options)(run)
        keys = [option.name for option in bundled.__click_params__[earlier:]]
        return bundled

    return decorate


_oracle_options = section(
    "The MILP oracle",
    click.option("--delta", type=float, help="XOR draws are within this factor of the truth."),
    click.option("--gamma", type=float, help="An XOR pool fails with at most this probability."),
    click.option(
        "--solver",
        default="highs",
        help="highs, gurobi, cplex, scip, cbc, glpk or another Pyomo name.",
    ),
    click.option(
        "--solver-option",
        "solver_options",
        multiple=True,
        metavar="KEY=VALUE",
        help="Passed through to the solver. Repeat it for more.",
    ),
    click.option(
        "--every-cell",
        is_flag=True,
        help="With --sampler xor or --paper: never scan a cell, however slow the solver is.",
    ),
    click.option(
        "--write-queries",
        type=click.Path(file_okay=False, path_type=Path),
        help="Write every MILP query into this folder.",
    ),
    click.option("--query-format", type=click.Choice(["lp", "mps"]), default="lp"),
    click.option(
        "--workers",
        type=click.IntRange(1, 256),
        help="Processes that list pools. By default, every core once that pays.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="List pools on this Dask cluster."),
)


@contextmanager
def _oracle(
    solver: str,
    solver_options: tuple[str, ...],
    query_format: Any,
    write_queries: Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **settings: Any,
) -> Iterator["qrgame.XorSampler"]:
    from qrgame.runtime.cluster import dask_executor
    from qrgame.runtime.workers import LocalWorkers

    # Workers start first, so that they load while this process does.
    with dask_executor(scheduler) if scheduler else LocalWorkers(workers) as executor:
        options = dict(map(_key_and_value, solver_options))
        chosen = qrgame.Solver(solver.lower(), options, write_queries, query_format)
        if chosen.name != "highs" or options:
            chosen.check()
        yield qrgame.XorSampler(solver=chosen, executor=executor, **settings)


def _key_and_value(option: str) -> tuple[str, Any]:
    key, equals, text = option.partition("=")
    if not equals:
        raise InputError(f"--solver-option: write {option!r} as KEY=VALUE")
    try:
        return key.strip(), json.loads(text)
    except ValueError:
        return key.strip(), text.strip()


with_oracle = bundle("xor", _oracle_options, make=_oracle)


@contextmanager
def _sampler(
    sampler: str, time_limit: float | None = None, **oracle: Any
) -> Iterator["qrgame.Sampler"]:
    if time_limit is not None and not time_limit > 0:
        raise InputError(f"--time-limit: must be above 0, not {time_limit}")
    with deadline.time_limit(time_limit), _oracle(**oracle) as xor:
        yield qrgame.resolve(sampler, xor)


def with_sampler(default: str = "auto") -> Options:
    """The command gets `sampler` and `seed`, and all of it runs under the time limit."""
    running = section(
        "Running",
        click.option(
            "--time-limit",
            type=float,
            metavar="SECONDS",
            help="For the whole command. A solve stops with its best so far.",
        ),
        click.option(
            "--sampler",
            type=click.Choice(SAMPLERS, case_sensitive=False),
            metavar="NAME",
            default=default,
            help="auto is xor wherever the MILP oracle is quick; fastest is the cheapest with a "
            f"guarantee. {', '.join(_GUARANTEED)} have one; {', '.join(_HEURISTIC)} have none.",
        ),
    )
    sampler = bundle("sampler", running, _oracle_options, make=_sampler)
    return section(None, section("Running", seed_option), sampler)


def _optimiser(
    paper: bool, share_pools: bool, tolerance: float | None = None, **sgd: Any
) -> "qrgame.Descent | qrgame.PaperSgd":
    if not paper and (sgd or share_pools):
        raise InputError("-T, -K, -S, --eta and --share-pools go with --paper")
    if tolerance is None:
        return qrgame.PaperSgd(**sgd, share_pools=share_pools) if paper else qrgame.Descent()
    if paper:
        raise InputError("--tolerance does not go with --paper, which always takes T steps")
    return qrgame.Descent(tolerance=tolerance)


_optimiser_options = section(
    "The optimiser",
    click.option(
        "--tolerance", type=float, help="The share of the gap to leave open.  [default: 0.0005]"
    ),
    click.option("--paper", is_flag=True, help="Run the paper's Algorithm 1 or 2 as written."),
    click.option("-T", "--T", "T", type=int, help="With --paper: steps.  [default: 100]"),
    click.option("-K", "--K", "K", type=int, help="Draws for each step.  [default: 100]"),
    click.option("-S", "--S", "S", type=int, help="Draws of the target.  [default: 100]"),
    click.option("--eta", type=float, help="The step size.  [default: 0.1]"),
    click.option("--share-pools", is_flag=True, help="Let a step's XOR draws share pools."),
)
with_optimiser = bundle("optimiser", _optimiser_options, make=_optimiser)
