"""`qrgame solve`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import qrgame
from qrgame.cli import options, planning
from qrgame.cli.evaluate import read_rewards
from qrgame.cli.options import INPUT, KIND, OUTPUT, bundle, section
from qrgame.cli.summary import print_plan
from qrgame.cli.terminal import INTERRUPTED, holding_ctrl_c, print_json, progress_bar
from qrgame.runtime.deadline import seconds_left
from qrgame.runtime.errors import InputError, OutOfTime
from qrgame.runtime.files import check_output

EXAMPLES = {"dm": "county", "zero-sum": "patrol", "payoff": "security"}


@click.command(cls=options.Sectioned)
@click.argument("file", metavar="[GAME]", type=INPUT, required=False)
@click.option(
    "--game",
    "kind",
    type=KIND,
    default="dm",
    help="dm: steer visits towards a target. zero-sum: lower the follower's expected utility. "
    "payoff: raise the leader's own payoff.",
)
@options.json_option
@bundle("release_ctrl_c", make=holding_ctrl_c)
@bundle("wish", planning.wish_options)
@section(
    "Limits",
    click.option(
        "--safe-payout", type=float, help="As --max-payout, but for the top of the 90% range."
    ),
)
@bundle("limits", planning.limit_options)
@bundle("rules", planning.rule_options)
@section(
    "Outputs",
    click.option("--sheet", type=OUTPUT, help="Write the rewards to post to this CSV file."),
    click.option("--period", help="The period of the sheet, such as the week's first day."),
    click.option("--report", type=OUTPUT, help="Write a report to this HTML file."),
)
@bundle("setting", planning.setting_options)
@section(
    "Running",
    click.option("--start", type=INPUT, help="Start from a sheet, or from --json output."),
    click.option(
        "--starts",
        type=click.IntRange(min=1),
        help="How many starts to try if the problem is not convex. By default, more if cheap.",
    ),
    click.option("--checkpoint", type=OUTPUT, help="Save each round here; resume if it exists."),
    click.option("--trace", type=OUTPUT, help="Write a row for each round to this CSV file."),
)
@options.with_sampler()
@options.with_optimiser
def solve(
    file: Path | None,
    kind: str,
    as_json: bool,
    release_ctrl_c: Callable[[], None],
    wish: dict[str, Any],
    safe_payout: float | None,
    limits: dict[str, Any],
    rules: dict[str, Any],
    sheet: Path | None,
    period: str | None,
    report: Path | None,
    setting: dict[str, Any],
    start: Path | None,
    starts: int | None,
    checkpoint: Path | None,
    trace: Path | None,
    sampler: "qrgame.Sampler",
    seed: int,
    optimiser: "qrgame.Descent | qrgame.PaperSgd",
) -> None:
    """Find the best rewards. With no GAME file, solve a simulated example."""
    from qrgame.formats.sheet import read_sheet
    from qrgame.planning import wishes
    from qrgame.planning.plan import safe_plan
    from qrgame.planning.rules import Rules

    if safe_payout is not None and checkpoint:
        raise InputError("--safe-payout solves several games, so it takes no --checkpoint")
    _check_outputs(sheet, period, report, trace, checkpoint)
    game = qrgame.load_game(file) if file else qrgame.example_game(EXAMPLES[kind])
    game = planning.in_setting(game, [period] if period else [], **setting, **limits)
    _check_effect(game)
    if "last" in rules:
        rules["last"] = read_sheet(rules["last"], game, latest=True)
    first = read_rewards(start, game)
    spreading = wish["spread_evenly"]
    interrupted = False

    def show(step: "qrgame.Step") -> None:
        turn = step.iteration + 1
        steps = getattr(optimiser, "T", None)
        done = turn / steps if steps else step.gain / (step.gain + step.gap or 1)
        update(done, f"round {turn}, {step.sampler}, {step.milp_solves} MILP solves")

    def spread_under_cap(capped: "qrgame.Game") -> "qrgame.Game":
        return wishes.quietest_first(capped.replace(target=game.to_dict()["target"]), sampler, seed)

    def posted(solution: "qrgame.Solution") -> "qrgame.Plan":
        return qrgame.make_plan(solution.game, solution, **rules, sampler=sampler, seed=seed)

    def plan_under(cap: float | None) -> "qrgame.Plan":
        capped = game if cap is None else wishes.with_limits(game, payout=cap)
        solution = qrgame.solve(
            spread_under_cap(capped) if spreading else capped,
            kind,
            sampler=sampler,
            optimiser=optimiser,
            seed=seed,
            start=first,
            starts=starts,
            callback=show,
            # If the time ran out while the wish was set, this is not the game to resume.
            checkpoint=checkpoint if seconds_left() > 0 else None,
        )
        return posted(solution)

    game = Rules(**rules).narrow(game)
    with progress_bar("Solving") as update:
        try:
            release_ctrl_c()
            game = planning.with_wish(game, kind, sampler, seed, **wish)
            if safe_payout is None:
                plan = plan_under(None)
            else:
                plan = safe_plan(game, safe_payout, plan_under)
        except qrgame.Interrupted as interruption:
            interrupted = True
            plan = posted(interruption.solution)
        except (KeyboardInterrupt, OutOfTime) as stop:
            interrupted = isinstance(stop, KeyboardInterrupt)
            plan = posted(qrgame.Solution.unstarted(game, kind))
    try:
        if sheet and period and not interrupted:
            plan.write_sheet(sheet, period)
            click.echo(f"Wrote {sheet}.", err=True)
        if report and not interrupted:
            qrgame.write_report(report, plan, period, spread_under_cap if spreading else None)
            click.echo(f"Wrote {report}.", err=True)
    finally:  # a file that cannot be written must not cost the answer, or the other files
        if as_json:
            print_json(plan.to_dict())
        else:
            print_plan(plan, spreading)
        if trace:
            plan.solution.write_trace(trace)
    if interrupted:
        raise SystemExit(INTERRUPTED)


def _check_outputs(
    sheet: Path | None,
    period: str | None,
    report: Path | None,
    trace: Path | None,
    checkpoint: Path | None,
) -> None:
    from qrgame.formats.sheet import check_replaceable, sheet_periods

    if sheet and not period:
        raise InputError("--sheet needs --period: the label that its visits will have")
    if sheet and period:
        check_replaceable(sheet, sheet_periods([period]))
    if report:
        check_output(report, "report")
    if trace:
        check_output(trace, "trace")
    if checkpoint:
        check_output(checkpoint, "checkpoint")


def _check_effect(game: "qrgame.Game") -> None:
    from qrgame.game.fit_report import fit_report

    if fit_report(game).effect_unclear:
        raise InputError(
            "the records cannot tell the effect of points from zero, so a plan might buy nothing. "
            "Measure it with `qrgame pilot`, or state it with --points-to-double"
        )
