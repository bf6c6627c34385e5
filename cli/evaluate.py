"""`qrgame evaluate` and `qrgame sample`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qrgame.cli.options import INPUT, KIND, json_option, with_sampler
from qrgame.cli.terminal import (
    assurance,
    print_facts,
    print_json,
    print_table,
    progress_bar,
    with_error,
)
from qrgame.errors import InputError

if TYPE_CHECKING:
    from qrgame.choice import ChoiceModel
    from qrgame.game import Game
    from qrgame.samplers.base import Sampler

rewards_option = click.option(
    "--rewards", type=INPUT, help="A solve's --json output. By default, the initial rewards."
)


@click.command()
@click.argument("file", metavar="GAME", type=INPUT)
@rewards_option
@click.option("--game", "kind", type=KIND, help="Give this game's objective too.")
@click.option("--effort", default=16384, help="Sampled figures are worth this many draws.")
@json_option
@with_sampler()
def evaluate(
    file: Path,
    rewards: Path | None,
    kind: str | None,
    effort: int,
    as_json: bool,
    sampler: "Sampler",
    seed: int,
) -> None:
    """Visit rates and log Z under given rewards. GAME may be a .uai file."""
    import qrgame

    game, sites = _read(file)
    posted = read_rewards(rewards, game)
    with progress_bar("Evaluating"):
        result = qrgame.evaluate(game, posted, kind, sampler=sampler, seed=seed, effort=effort)
    if as_json:
        print_json(result.to_dict())
        return
    print_table(
        ["Site", "Visit rate"], zip(sites, map("{:.2%}".format, result.visit_rates), strict=True)
    )
    print_facts(
        {
            "log Z": with_error(result.log_partition, result.log_partition_error),
            "Objective": kind and with_error(result.objective, result.objective_error),
            **assurance(result),
        }
    )


@click.command()
@click.argument("file", metavar="GAME", type=INPUT)
@click.option("-n", "--count", default=10, help="How many sets to draw.")
@rewards_option
@json_option
@with_sampler()
def sample(
    file: Path, count: int, rewards: Path | None, as_json: bool, sampler: "Sampler", seed: int
) -> None:
    """Draw sets of sites as followers would, one to a line. GAME may be a .uai file."""
    import csv
    import sys

    import numpy as np

    import qrgame

    game, sites = _read(file)
    with progress_bar("Sampling"):
        result = qrgame.sample(game, count, read_rewards(rewards, game), sampler=sampler, seed=seed)
    names = np.array(sites, dtype=object)
    samples = [names[row].tolist() for row in result.sets]
    if as_json:
        print_json({"samples": samples} | result.to_dict())
        return
    csv.writer(sys.stdout, lineterminator="\n").writerows(samples)
    for label, text in assurance(result).items():
        click.echo(f"{label}: {text}", err=True)


def _read(file: Path) -> tuple["Game | ChoiceModel", list[str]]:
    import qrgame

    if file.suffix.lower() == ".uai":
        model = qrgame.read_uai(file)
        return model, [str(k) for k in range(model.size)]
    game = qrgame.load_game(file)
    return game, list(game.sites)


def read_rewards(path: Path | None, game: "Game | ChoiceModel") -> Any:
    from qrgame.formats.game_file import read_json

    if path is None:
        return None
    content = read_json(path)
    if isinstance(content, dict) and "rewards" not in content:
        raise InputError(f"{path} has no `rewards`")
    return content["rewards"] if isinstance(content, dict) else content
