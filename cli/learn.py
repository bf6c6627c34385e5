"""`qrgame learn`: from field records to a game file."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qrgame.cli.options import INPUT, OUTPUT, Sectioned, json_option, with_sampler
from qrgame.cli.records import record_options
from qrgame.cli.terminal import print_facts, print_json, print_table

if TYPE_CHECKING:
    from qrgame.game.fit_report import FitReport, Predicted
    from qrgame.learning.fit import Fit
    from qrgame.samplers.base import Sampler

_KEEN = 1.5
"""A type is worth a mention if it responds this many times as much as the average."""


def _xor_by_default(context: click.Context, _: click.Parameter, paper: bool) -> bool:
    if paper:
        context.default_map = {"sampler": "xor"}
    return paper


@click.command(cls=Sectioned)
@click.argument("visits", type=INPUT, nargs=-1, required=True)
@click.option("-o", "--output", type=OUTPUT, required=True, help="The game file to write.")
@record_options
@click.option(
    "--model",
    type=click.Choice(["auto", "independent", "types", "given-size", "coupled"]),
    default="auto",
    help="types: visitors differ. given-size: they differ, and points move visits but add none. "
    "coupled: sites go together. auto takes the one that best forecasts records it has not seen.",
)
@click.option("--test", type=INPUT, help="More visits, to score the fit on but not to fit.")
@click.option("--figure", type=OUTPUT, help="Draw records against simulated sets (.png .svg .pdf).")
@click.option(
    "--paper",
    is_flag=True,
    is_eager=True,
    callback=_xor_by_default,
    help="Use the paper's XOR-CD settings (B.2.1); the sampler defaults to xor.",
)
@click.option("--keep-failed", is_flag=True, help="Write the game even if it fails the fit check.")
@click.option("--effort", type=click.IntRange(min=1), help="Draws behind each gradient.")
@with_sampler("fastest")
@json_option
def learn(
    visits: tuple[Path, ...],
    output: Path,
    test: Path | None,
    figure: Path | None,
    model: str,
    paper: bool,
    keep_failed: bool,
    sampler: "Sampler",
    effort: int | None,
    seed: int,
    as_json: bool,
    **reading: Any,
) -> None:
    """Fit a game to VISITS: visitor,period,site rows, or an eBird download."""
    from qrgame.formats.game_file import save_game
    from qrgame.formats.records import read_held_out, read_records
    from qrgame.learning import fit as fitting
    from qrgame.paper.figures import blank_figure
    from qrgame.runtime.files import check_output

    check_output(output, "game")
    if figure:
        blank_figure(figure)
    records = read_records(visits, **reading)
    unseen = read_held_out(test, records, **reading) if test else None
    fit = fitting.learn(
        records,
        sampler=sampler,
        seed=seed,
        test=unseen,
        paper=paper,
        effort=effort,
        model=model,
    )
    written = fit.check.passed or keep_failed
    if written:
        save_game(fit.game, output)
    if figure:
        fit.save_figure(figure)
    if as_json:
        game = str(output) if written else None
        extra = {"reward_weight": fit.reward_weight, "crowd": fit.game.crowd, "game": game}
        print_json(fit.report | extra)
    else:
        _print_summary(fit)
    if not fit.check.passed:
        outcome = f"{output} is marked as failed" if written else "no game was written"
        raise click.ClickException(
            f"the fit does not reproduce the records ({_missed(fit)}): {outcome}"
        )
    click.echo(f"Wrote {output}.", err=True)


def _missed(fit: "Fit") -> str:
    return "; ".join(each.what for each in fit.check.comparisons if not each.passed)


def _print_summary(fit: "Fit") -> None:
    """What was learned and whether to trust it, then how it forecast, then the technical block."""
    from qrgame.game.fit_report import fit_report
    from qrgame.planning.wording import plural

    report = fit_report(fit.game)
    visitors = plural(report.visitors or 0, "visitor")
    periods = plural(report.periods or 0, "period")
    click.echo(f"Learned from {visitors} at {plural(len(fit.game.sites), 'site')} over {periods}.")
    verdict = "Passed: visitors simulated from the fit behave like the recorded ones."
    if not fit.check.passed:
        verdict = f"FAILED: visitors simulated from the fit miss the {_missed(fit)}."
    print_facts(
        {
            "Points": _points(fit, report),
            "Visitors": [report.model_in_words or "", *_types(fit)],
            "Fit check": verdict,
            "Notes": list(fit.notes),
        }
    )
    if report.replay:
        click.echo("\nThe latest rewarded periods, each forecast from the records before it:\n")
        _print_replay(report)
    click.echo("\nTechnical details. The fit check's worst match of each kind:\n")
    rows = [
        (each.what, *(f"{x:.3f}" for x in (each.observed, each.simulated, each.allowed_miss)))
        for each in fit.check.comparisons
    ]
    print_table(("Compared", "Records", "Fit", "May differ by"), rows)
    print_facts(_technical(fit, report))


def _points(fit: "Fit", report: "FitReport") -> list[str]:
    from qrgame.planning.wishes import mean_weights
    from qrgame.planning.wording import site_labels

    if fit.reward_weight is None:
        return ["Their effect was not learned."]
    if report.effect_unclear or not fit.reward_weight:
        return ["The records show no clear effect."]
    verb = "double" if fit.reward_weight > 0 else "halve"
    text = f"About {_to_double(fit.reward_weight)} points {verb} the odds of a visit"
    if fit.interval:
        most, least = map(_to_double, sorted(fit.interval, key=abs))
        text += f" (95% interval: {least} to {most})"
    if not report.site_weights:
        return [f"{text}."]
    weights = mean_weights(fit.game)
    sites = sorted(zip(weights, site_labels(fit.game), strict=True), key=lambda x: -abs(x[0]))
    easiest, hardest = (f"{_to_double(weight)} at {site}" for weight, site in (sites[0], sites[-1]))
    return [f"{text}, on average.", f"Sites differ: it takes from {easiest} to {hardest}."]


def _to_double(weight: float) -> str:
    """The points that double or halve the odds."""
    return f"{float(f'{math.log(2) / abs(weight):.2g}'):,.10g}"


def _types(fit: "Fit") -> list[str]:
    """How much keener than the average the keenest type is, if they differ."""
    if fit.reward_weight is None:
        return []
    weights = [abs(fit.game.reward_weight(each).mean()) for each in fit.game.types]
    mean = sum(each.share * weight for each, weight in zip(fit.game.types, weights, strict=True))
    keenest = fit.game.types[weights.index(max(weights))]
    if max(weights) < _KEEN * mean:
        return []
    times = max(weights) / mean
    return [f"The keenest {keenest.share:.0%} respond {times:.1f} times as much as the average."]


def _print_replay(report: "FitReport") -> None:
    def ranged(count: "Predicted") -> str:
        return f"{count.expected:,.0f} ({count.low:,.0f} to {count.high:,.0f})"

    header = "Period", "Paid", "Forecast (90% range)", "Rewarded visits", "Forecast", "If no points"
    rows = [
        (
            row.period,
            f"{row.paid:,.0f}",
            ranged(row.payout),
            f"{row.visited:,}",
            ranged(row.visits),
            f"{row.without_rewards:,.0f}",
        )
        for row in report.replay or []
    ]
    print_table(header, rows)


def _technical(fit: "Fit", report: "FitReport") -> dict[str, str | None]:
    facts: dict[str, str | None] = {"Fitted as": f"--model {report.model}"}
    if fit.reward_weight is not None:
        interval = " (95% interval: {:.3g} to {:.3g})".format(*fit.interval) if fit.interval else ""
        facts["Weight"] = f"a point adds {fit.reward_weight:.3g} to the log-odds{interval}"
    if report.held_out and len(report.models) > 1:
        which = "latest periods" if report.held_out["later_periods"] else "held-out visitors"
        scores = ", ".join(f"{name} {score:.3f}" for name, score in report.models.items())
        facts["Models"] = f"mean log-likelihood of the {which} (higher is better): {scores}"
    if fit.test:
        facts["Test"] = (
            f"mean log-likelihood of {fit.test.sets:,} records (higher is better): this fit "
            f"{fit.test.fitted:.3f}, the simplest model {fit.test.independent:.3f}"
        )
    return facts | {"Sampler": f"{report.sampler} (guarantee: {fit.guarantee})"}
