"""`qrgame generate` and `qrgame solvers`."""

from pathlib import Path

import click

import qrgame
from qrgame.cli.options import OUTPUT, json_option, seed_option
from qrgame.cli.terminal import print_json, print_table

FAMILY = click.Choice(
    ["benchmark", "avicaching", "county", "patrol", "interdiction", "trips", "rival-tours"],
    case_sensitive=False,
)


@click.command()
@click.argument("family", type=FAMILY, default="benchmark")
@click.option(
    "--sites", type=int, help="By default 116 for avicaching, 80 for interdiction, else 24 to 40."
)
@seed_option
@click.option("-o", "--output", type=OUTPUT, help="By default, standard output.")
def generate(family: str, sites: int | None, seed: int, output: Path | None) -> None:
    """Write a simulated game.

    benchmark and avicaching follow the paper's appendices B.1 and B.2. county has sparse
    interactions and a budget, trips adds constraints to it, and rival-tours has three far-apart
    modes. patrol and interdiction, whose follower takes a route, are for --game zero-sum.
    """
    from qrgame.formats.game_file import game_text
    from qrgame.runtime.files import check_output

    if output:
        check_output(output, "game")
    game = qrgame.generate(family, sites, seed)
    if output:
        qrgame.save_game(game, output)
    else:
        click.echo(game_text(game), nl=False)


@click.command()
@json_option
def solvers(as_json: bool) -> None:
    """List the MILP solvers found."""
    from qrgame.oracle.queries import installed_solvers

    found = installed_solvers()
    if as_json:
        print_json({"solvers": found})
    else:
        print_table(["Solver", "Found"], [(k, "yes" if v else "no") for k, v in found.items()])
