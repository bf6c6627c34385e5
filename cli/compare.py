"""`qrgame compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import qrgame
from qrgame.cli import options
from qrgame.cli.generate import FAMILY
from qrgame.cli.options import INPUT, KIND, OUTPUT
from qrgame.cli.terminal import print_json, print_table, progress_bar
from qrgame.runtime.errors import InputError

_COLUMNS = {
    "sampler": ("Sampler", "{}"),
    "guarantee": ("Guarantee", "{}"),
    "normalised": ("Normalised", "{:.4f}"),
    "normalised_last": ("Last iterate", "{:.4f}"),
    "loss": ("Loss", "{:.4g}"),
    "loss_last": ("Last iterate", "{:.4g}"),
    "closed": ("Closed", "{:.2%}"),
    "seconds": ("Seconds", "{:.3g}"),
    "milp_solves": ("MILP solves", "{:.0f}"),
}


@click.command(cls=options.Sectioned)
@click.argument("files", metavar="[GAME]...", type=INPUT, nargs=-1)
@click.option("--game", "kind", type=KIND, default="dm")
@click.option(
    "--samplers",
    default="xor,exact,gibbs,bp",
    help="Names with commas between. With --paper, cbp:10 gives cbp a K of its own.",
)
@click.option("--family", type=FAMILY, default="benchmark", help="With no GAME, simulate these.")
@click.option("--sites", type=int, help="The simulated games' size.")
@click.option("--games", "count", type=click.IntRange(1, 1000), default=1, help="How many.")
@click.option("--gibbs-sweeps", default=300, help="Gibbs sweeps before each sample.")
@click.option("--points", default=11, help="How many iterations of each run to score.")
@click.option("--plot", type=OUTPUT, help="Draw the runs to this .png, .svg or .pdf file.")
@options.json_option
@options.seed_option
@options.with_optimiser
@options.with_oracle
def compare(
    files: tuple[Path, ...],
    kind: str,
    samplers: str,
    family: str,
    sites: int | None,
    count: int,
    gibbs_sweeps: int,
    points: int,
    plot: Path | None,
    as_json: bool,
    seed: int,
    optimiser: "qrgame.Descent | qrgame.PaperSgd",
    xor: "qrgame.XorSampler",
) -> None:
    """Run several samplers on the same games, from the same start."""
    from qrgame.paper.figures import blank_figure

    if plot:
        blank_figure(plot)
    labels = [label.strip() for label in samplers.split(",")]
    entrants = {label: _entrant(label, optimiser, xor, gibbs_sweeps) for label in labels}
    games = [qrgame.load_game(file) for file in files]
    games = games or [qrgame.generate(family, sites, seed + k) for k in range(count)]
    with progress_bar("Comparing") as update:
        result = qrgame.compare(
            games, kind, entrants, seed=seed, points=points, xor=xor, progress=update
        )
    if plot:
        result.save_plot(plot)
    if as_json:
        print_json({"results": result.rows(), "out_of_reach": result.refusals})
        return
    rows = ([form.format(row[key]) for key, (_, form) in _COLUMNS.items()] for row in result.rows())
    print_table([title for title, _ in _COLUMNS.values()], rows)
    for name, reason in result.refusals.items():
        click.echo(f"{name} is out of reach: {reason}")


def _entrant(label: str, optimiser: Any, xor: "qrgame.XorSampler", gibbs_sweeps: int) -> Any:
    name, _, draws = label.partition(":")
    paper = isinstance(optimiser, qrgame.PaperSgd)
    if draws and not (paper and draws.isdecimal()):
        raise InputError(f"--samplers: {label!r} needs --paper, and a whole number after the colon")
    if paper:
        optimiser = replace(optimiser, K=int(draws or optimiser.K), check_theorem=False)
    if name.lower() == "gibbs":
        return qrgame.GibbsSampler(sweeps=gibbs_sweeps), optimiser
    return qrgame.resolve(name, xor), optimiser
