"""`qrgame solve`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qrgame import deadline
from qrgame.cli.options import (
    INPUT,
    KIND,
    OUTPUT,
    check_outputs,
    given,
    json_option,
    sgd_options,
    with_sampler,
)
from qrgame.cli.planning import Wishes, plan_facts, solve_options, with_wishes
from qrgame.cli.summary import print_solution
from qrgame.cli.terminal import print_facts, print_json, progress_bar
from qrgame.errors import InputError

if TYPE_CHECKING:
    from qrgame.leader.optimiser import Optimiser
    from qrgame.leader.solution import Step
    from qrgame.samplers.base import Sampler


@click.command()
@click.argument("file", metavar="[GAME]", type=INPUT, required=False)
@click.option(
    "--game",
    "kind",
    type=KIND,
    default="dm",
    help="dm: steer visits towards a target. zero-sum: lower the follower's expected utility.",
)
@json_option
@with_wishes(solve_options)
@click.option("--trace", type=OUTPUT, help="Write a row for each round to this CSV file.")
@click.option("--start", type=INPUT, help="Start from these rewards: a sheet, or --json output.")
@click.option("--time-limit", type=float, metavar="SECONDS", help="Stop with the best so far.")
@click.option("--checkpoint", type=OUTPUT, help="Save each round here; resume if it exists.")
@click.option(
    "--tolerance", type=float, help="The share of the gap to leave open.  [default: 0.0005]"
)
@click.option("--paper", is_flag=True, help="Run the paper's Algorithm 1 or 2 as written.")
@sgd_options
@click.option("--share-pools", is_flag=True, help="With --paper: let draws share XOR pools.")
@with_sampler()
def solve(
    file: Path | None,
    kind: str,
    as_json: bool,
    wishes: Wishes,
    trace: Path | None,
    start: Path | None,
    time_limit: float | None,
    checkpoint: Path | None,
    sampler: "Sampler",
    seed: int,
    **tuning: Any,
) -> None:
    """Find the best rewards. With no GAME file, solve a simulated example."""
    import qrgame
    from qrgame.cli.evaluate import read_rewards

    check_outputs([trace, checkpoint, wishes.sheet, wishes.report], [file, start, *wishes.inputs])
    optimiser = _optimiser(**tuning)
    example = "county" if kind == "dm" else "patrol"
    game = qrgame.load_game(file) if file else qrgame.example_game(example)
    game, interrupted = wishes.applied(game, kind, sampler, seed), False
    with progress_bar("Solving") as update, deadline.time_limit(time_limit):
        try:
            solution = qrgame.solve(
                game,
                kind,
                sampler=sampler,
                optimiser=optimiser,
                seed=seed,
                start=read_rewards(start, game),
                callback=_progress(update, getattr(optimiser, "T", None)),
                time_limit=time_limit,
                checkpoint=checkpoint,
            )
        except qrgame.Interrupted as interruption:
            solution, interrupted = interruption.solution, True
        whole = wishes.whole_points
        plan = qrgame.make_plan(game, solution, kind, whole=whole, sampler=sampler, seed=seed)
    wishes.write(plan)
    if as_json:
        print_json(plan.to_dict())
    else:
        print_solution(game, kind, plan.solution)
        print_facts(plan_facts(plan))
    if trace:
        solution.write_trace(trace)
    if interrupted:
        raise SystemExit(130)


def _optimiser(paper: bool, tolerance: float | None, share_pools: bool, **sgd: Any) -> "Optimiser":
    import qrgame

    if not paper and (given(**sgd) or share_pools):
        raise InputError("-T, -K, -S, --eta and --share-pools go with --paper")
    if paper and tolerance is not None:
        raise InputError("--tolerance does not go with --paper, which always takes T steps")
    if paper:
        return qrgame.PaperSgd(**given(**sgd), share_pools=share_pools)
    return qrgame.Descent(**given(tolerance=tolerance))


def _progress(update: Callable[[float, str], None], steps: int | None) -> Callable[["Step"], None]:
    def show(step: "Step") -> None:
        done = (step.iteration + 1) / steps if steps else step.gain / (step.gain + step.gap or 1)
        update(done, f"round {step.iteration + 1}, {step.sampler}, {step.milp_solves} MILP solves")

    return show
