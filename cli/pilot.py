"""`qrgame pilot`."""

from pathlib import Path
from typing import Any
from zlib import crc32

import click

import qrgame
from qrgame.cli.options import INPUT, OUTPUT, Sectioned, bundle, json_option, with_sampler
from qrgame.cli.planning import in_setting, limit_options, setting_options, whole_option
from qrgame.cli.terminal import print_facts, print_json, print_table


@click.command(cls=Sectioned)
@click.argument("file", metavar="GAME", type=INPUT)
@click.option("-o", "--output", type=OUTPUT, required=True, help="The CSV sheet to write.")
@click.option(
    "--period",
    "periods",
    multiple=True,
    required=True,
    help="A period of the pilot. Repeat it: two or more give more sites a turn.",
)
@json_option
@whole_option
@bundle("setting", limit_options, setting_options)
@with_sampler("fastest")
def pilot(
    file: Path,
    output: Path,
    periods: tuple[str, ...],
    as_json: bool,
    whole: bool,
    setting: dict[str, Any],
    sampler: "qrgame.Sampler",
    seed: int,
) -> None:
    """Write a sheet that varies points by lot, so that their effect can be learnt."""
    from qrgame.formats.sheet import check_replaceable, sheet_periods, write_sheet
    from qrgame.planning.forecast import visit_rates
    from qrgame.planning.pilot import LIFT, costed
    from qrgame.planning.wishes import has_weights
    from qrgame.planning.wording import figure, matter, span, tally, whom

    labels = sheet_periods(periods)
    check_replaceable(output, labels)
    game = in_setting(qrgame.load_game(file), labels, **setting)
    # A pilot that is written a week at a time must not repeat itself.
    lot = seed + crc32(labels[0].encode())
    sheets = list(qrgame.pilot(game, len(labels), whole=whole, seed=lot, sampler=sampler))
    present = visit_rates(game, None, sampler, seed)
    assumed = not has_weights(game)
    outlooks = [
        qrgame.forecast(costed(game, s), s, sampler, seed, present_rates=present) for s in sheets
    ]
    write_sheet(output, game, labels, sheets, None if assumed else [o.earned for o in outlooks])
    # A range that rests on an assumed weight would look surer than it is.
    costs = [o.payout._replace(low=None, high=None) if assumed else o.payout for o in outlooks]
    total = sum(cost.expected for cost in costs)
    if as_json:
        rows = zip(labels, sheets, costs, strict=True)
        each = [{"period": p, "rewards": s.tolist(), "payout": c._asdict()} for p, s, c in rows]
        print_json({"periods": each, "total_payout": total, "assumed_weight": assumed})
    else:
        idle = game.crowd * float(sum(sheets) @ present)
        caution = (
            "What a point does is not known yet, so this assumes that the top reward makes the "
            f"odds of a visit {LIFT} times as high. If points do nothing, the payout is "
            f"{tally(idle)}; if they do more, it is higher. --points-to-double states a guess."
        )
        payout = f"{tally(total)} points to {whom(game)}, over all the periods."
        print_facts({"Payout": payout, "Caution": caution if assumed else None})
        columns = {
            "Period": labels,
            "Sites with points": [f"{matter(sheet).sum():,}" for sheet in sheets],
            "Points posted": [figure(sheet.sum()) for sheet in sheets],
            "Payout": [tally(cost.expected) for cost in costs],
        }
        if costs[0].low is not None:
            columns["90% range"] = [span(cost) for cost in costs]
        click.echo()
        print_table(list(columns), zip(*columns.values(), strict=True))
    click.echo(
        f"Wrote {output}. Post it, record the visits, then run `qrgame learn` with --rewards.",
        err=True,
    )
