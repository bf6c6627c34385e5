"""`qrgame pilot`."""

from pathlib import Path
from zlib import crc32

import click

from qrgame.cli.options import INPUT, OUTPUT, check_outputs, seed_option
from qrgame.cli.planning import Wishes, limit_options, with_wishes


@click.command()
@click.argument("file", metavar="GAME", type=INPUT)
@click.option("-o", "--output", type=OUTPUT, required=True, help="The CSV sheet to write.")
@click.option(
    "--period",
    "periods",
    multiple=True,
    required=True,
    help="A period of the pilot. Repeat it: two or more give more sites a turn.",
)
@seed_option
@with_wishes(limit_options)
def pilot(file: Path, output: Path, periods: tuple[str, ...], seed: int, wishes: Wishes) -> None:
    """Write a sheet that varies points by lot, so that their effect can be learnt."""
    import qrgame
    from qrgame.formats.sheet import check_replaceable, sheet_periods, write_sheet
    from qrgame.planning.forecast import visit_rates

    check_outputs([output], [file, *wishes.inputs])
    labels = sheet_periods(periods)
    check_replaceable(output, labels)
    game = wishes.limited(qrgame.load_game(file))
    # A pilot that is written a week at a time must not repeat itself.
    lot = seed + crc32(labels[0].encode())
    sheets = list(qrgame.pilot(game, len(labels), whole=wishes.whole_points, seed=lot))
    rates = None
    if all(follower.reward_weight is not None for follower in game.followers):
        rates = [visit_rates(game, sheet, seed=seed) for sheet in sheets]
    write_sheet(output, game, labels, sheets, rates)
    click.echo(
        f"Wrote {output}. Post it, record the visits, then run `qrgame learn` with --rewards.",
        err=True,
    )
