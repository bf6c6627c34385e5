"""The options that say how records are read. Their values go straight to `read_records`."""

import click

from qrgame.cli.options import INPUT, section


def _mapping(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [each.partition("=") for each in given]
    if not all(title.strip() for _, _, title in pairs):
        raise click.BadParameter("write it as in visitor=Name")
    return {name.strip().lower(): title for name, _, title in pairs}


record_options = section(
    "Reading the records",
    click.option(
        "--rewards",
        type=INPUT,
        multiple=True,
        help="Past rewards, as period,site,reward rows. May be repeated.",
    ),
    click.option(
        "--closed",
        type=INPUT,
        multiple=True,
        help="period,site rows: nobody could go there then. May be repeated.",
    ),
    click.option(
        "--features", type=INPUT, help="A row for each site and a column for each feature."
    ),
    click.option(
        "--sites", type=INPUT, help="A site list, which may add sites nobody has visited."
    ),
    click.option("--since", metavar="DATE", help="Keep visits on or after this day."),
    click.option("--until", metavar="DATE", help="Keep visits on or before this day."),
    click.option("--top", type=click.IntRange(min=1), help="Keep this many most visited sites."),
    click.option(
        "--group-by",
        type=click.Choice(["day", "week", "month"], case_sensitive=False),
        help="The periods that dated visits fall into. By default the rewards', or else weeks.",
    ),
    click.option("--week-start", metavar="DAY", help="By default the rewards', or else Monday."),
    click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="NAME=HEADER",
        callback=_mapping,
        help="Your header for visitor, period, site, chosen or reward. May be repeated.",
    ),
    click.option("--county", multiple=True, help="eBird: keep this county code. May be repeated."),
    click.option("--personal", is_flag=True, help="eBird: keep personal locations, often homes."),
)
