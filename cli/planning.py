"""The organiser's options, and the game that they make. Each has its keyword's name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import qrgame
from qrgame.cli.options import INPUT, section
from qrgame.runtime.errors import InputError

setting_options = section(
    "The period and the visitors",
    click.option("--closed", type=INPUT, help="A table with a column `site`: nobody can go there."),
    click.option(
        "--points-to-double",
        type=float,
        metavar="N",
        help="State the reward weight: N points double the odds of a visit.",
    ),
    click.option(
        "--on-top-of",
        type=INPUT,
        help="Rewards or costs that stay in place: site,reward rows, or the mean of a history.",
    ),
)
limit_options = section(
    "Limits",
    click.option(
        "--max-payout",
        "payout",
        type=float,
        help="The most that the crowd is expected to earn in a period.",
    ),
    click.option("--budget", type=float, help="The most that the posted points may add up to."),
    click.option("--max-points", "upper", type=float, help="The most for any one reward."),
    click.option("--min-points", "lower", type=float, help="The least for any one reward."),
    click.option("--limits", "table", type=INPUT, help="Some sites' own: site,lower,upper rows."),
)
whole_option = section(
    "Limits", click.option("--whole-points", "whole", is_flag=True, help="Post whole numbers only.")
)
wish_options = section(
    "Wishes (give one)",
    click.option(
        "--spread-evenly", is_flag=True, help="Want even visits; the quietest sites first."
    ),
    click.option(
        "--wanted",
        type=INPUT,
        help="A table of `site`, with the least `visits` or `rate` wanted, or `at_most`, or both.",
    ),
    click.option(
        "--promote", multiple=True, metavar="SITE", help="Want more visits here. Repeatable."
    ),
    click.option("--promote-list", type=INPUT, help="A table of `site`s to promote."),
    click.option("--promote-by", type=float, help="The factor on their odds.  [default: 3]"),
    click.option(
        "--values", type=INPUT, help="For --game payoff, what a visit is worth: site,value rows."
    ),
)


def _numbers(_: click.Context, __: click.Parameter, text: str | None) -> tuple[float, ...]:
    try:
        return () if text is None else tuple(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter("write numbers with commas between, such as 0,1,2,5,10") from None


rule_options = section(
    "Limits",
    whole_option,
    click.option("--points", metavar="LIST", callback=_numbers, help="Only 0 or these: 1,2,5,10."),
    click.option("--max-sites", type=int, help="Post points at no more sites than this."),
    click.option(
        "--last-sheet", "last", type=INPUT, help="Count change from this sheet or history."
    ),
    click.option("--max-change", type=float, help="The most that any one reward may change."),
    click.option("--max-total-change", type=float, help="The most that changes may add up to."),
)


def in_setting(
    game: "qrgame.Game",
    periods: Sequence[str],
    closed: Path | None = None,
    points_to_double: float | None = None,
    on_top_of: Path | None = None,
    **limits: Any,
) -> "qrgame.Game":
    """The game with the stated closures, reward weight, standing rewards and limits."""
    from qrgame.formats.sheet import read_closed
    from qrgame.planning import wishes

    if closed:
        game = wishes.with_closed(game, read_closed(closed, periods))
    if points_to_double is not None:
        game = wishes.with_points_to_double(game, points_to_double)
    if on_top_of:
        game = wishes.on_top_of(game, wishes.read_mean_rewards(on_top_of, game))
    return wishes.with_limits(game, **limits) if limits else game


def with_wish(
    game: "qrgame.Game",
    kind: str,
    sampler: "qrgame.Sampler",
    seed: int,
    spread_evenly: bool,
    promote: Sequence[str],
    promote_list: Path | None = None,
    promote_by: float | None = None,
    wanted: Path | None = None,
    values: Path | None = None,
) -> "qrgame.Game":
    """The game with the target or the values that were wished for, if any were."""
    from qrgame.formats.tables import read_table
    from qrgame.planning import wishes
    from qrgame.planning.forecast import visit_rates

    if promote_list:
        promote = [*promote, *read_table(promote_list, "site").text("site")]
    if promote_by is not None and not promote:
        raise InputError("--promote-by goes with --promote or --promote-list")
    if values and kind != "payoff":
        raise InputError("--values goes with --game payoff")
    if not (count := bool(wanted) + spread_evenly + bool(promote)):
        return wishes.with_values(game, values) if values else game
    if count > 1:
        raise InputError("give one of --wanted, --spread-evenly and --promote")
    if kind != "dm":
        raise InputError("--wanted, --spread-evenly and --promote go with --game dm")
    if wanted:
        floors, ceilings = wishes.read_wishes(wanted, game)
        return wishes.with_least_rates(game, floors, at_most=ceilings)
    present = visit_rates(game, None, sampler, seed)
    if spread_evenly:
        return wishes.with_wanted_rates(game, wishes.spread_evenly(present, game, sampler, seed))
    factor = wishes.PROMOTION if promote_by is None else promote_by
    rates = wishes.promoted(game, promote, present, factor, sampler, seed)
    return wishes.with_wanted_rates(game, rates)
