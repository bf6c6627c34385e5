"""`qrgame learn`: from field records to a game file."""

import json
import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qrgame.cli.options import INPUT, OUTPUT, Sectioned, json_option, with_sampler
from qrgame.cli.records import record_options

if TYPE_CHECKING:
    from qrgame.learning.fit import Fit
    from qrgame.samplers.base import Sampler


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
    "coupled: sites go together. auto chooses by held-out score.",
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
        extra: dict[str, Any] = {"reward_weight": fit.reward_weight, "crowd": fit.game.crowd}
        extra["game"] = str(output) if written else None
        click.echo(json.dumps(fit.report | extra))
    else:
        click.echo(summary(fit))
    if not fit.check.passed:
        missed = "; ".join(each.what for each in fit.check.comparisons if not each.passed)
        outcome = f"{output} is marked as failed" if written else "no game was written"
        raise click.ClickException(f"the fit does not reproduce the records ({missed}): {outcome}")
    click.echo(f"Wrote {output}.", err=True)


def summary(fit: "Fit") -> str:
    report = fit.report
    lines = [
        f"Learned from {report['sets']:,} sets of visits by {report['visitors']:,} visitors, "
        f"over {len(fit.game.sites):,} sites and {report['periods']:,} periods.",
        "",
        f"Model: {report['model']}. {report['model_in_words']}",
        *_weights(fit),
        f"Crowd: the next period's visits are forecast as those of {fit.game.crowd:,.0f} such "
        "visitors.",
        f"Sampler: {report['sampler']} (guarantee: {fit.guarantee}).",
        "",
        f"Fit check: {report['status']}. The worst match of each kind:",
        f"  {'records':>9} {'simulated':>9}",
    ]
    for each in fit.check.comparisons:
        verdict = "ok" if each.passed else "MISS"
        lines.append(f"  {each.observed:9.3f} {each.simulated:9.3f}  {verdict:4}  {each.what}")
    for name, score in (("held-out", fit.held_out), ("test", fit.test)):
        if score:
            lines += [
                "",
                f"Log-likelihood of {score.sets:,} {name} sets (higher is better): "
                f"{score.fitted:.3f}, against {score.independent:.3f} for independent sites.",
            ]
    if len(report["models"]) > 2:
        tried = ", ".join(f"{name} {score:.3f}" for name, score in report["models"].items())
        lines.append(f"Held-out scores of the models tried: {tried}.")
    if report["replay"]:
        lines += ["", *_replay(report["replay"])]
    lines += [*([""] if fit.notes else []), *(f"- {note}" for note in fit.notes)]
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def _replay(rows: list[dict[str, Any]]) -> list[str]:
    def told(count: dict[str, float]) -> str:
        return "{expected:,.0f} ({low:,.0f} to {high:,.0f})".format(**count)

    width = max(6, *(len(row["period"]) for row in rows))
    layout = f"  {{:{width}}} {{:>7}}  {{:24}} {{:>6}}  {{:22}} {{:>14}}"
    lines = [
        "The latest rewarded periods, each forecast (90% range) from the records before it. "
        "Visits are those to rewarded sites:",
        layout.format("period", "paid", "forecast", "visits", "forecast", "with no points"),
    ]
    for row in rows:
        paid, visits = f"{row['paid']:,.0f}", f"{row['visited']:,}"
        cells = paid, told(row["payout"]), visits, told(row["visits"])
        lines.append(layout.format(row["period"], *cells, f"{row['without_rewards']:,.0f}"))
    return lines


def _weights(fit: "Fit") -> list[str]:
    types = fit.game.to_dict().get("followers", [])
    if len(types) > 8 or len({each.get("reward_weight") for each in types}) < 2:
        return [_reward_weight(fit)]
    listed = ", ".join("{reward_weight:.2g} ({share:.0%})".format(**each) for each in types)
    return [_reward_weight(fit), f"By type, with its share of the crowd: {listed}."]


def _reward_weight(fit: "Fit") -> str:
    if fit.reward_weight is None:
        return "Reward weight: not learned."
    text = f"Reward weight: {fit.reward_weight:.3g}"
    if fit.interval is None:
        return f"{text}."
    low, high = fit.interval
    text += f" (95% interval {low:.3g} to {high:.3g})."
    if low <= 0 <= high:
        return text
    points, verb = math.log(2) / abs(fit.reward_weight), "double" if low > 0 else "halve"
    return f"{text} About {points:.3g} points {verb} the odds of a visit."
