"""`qrgame evaluate` and `qrgame sample`."""

import csv
import sys
from pathlib import Path
from typing import Any

import click

import qrgame
from qrgame.cli.options import INPUT, KIND, Sectioned, bundle, json_option, with_sampler
from qrgame.cli.planning import in_setting, setting_options
from qrgame.cli.summary import print_sites
from qrgame.cli.terminal import print_facts, print_json, progress_bar
from qrgame.runtime.errors import InputError

situation_options = bundle(
    "situation",
    click.argument("file", metavar="GAME", type=INPUT),
    click.option(
        "--rewards",
        type=INPUT,
        help="A sheet, site,reward rows, or a solve's --json output. By default, the present ones.",
    ),
    click.option("--period", help="Which period of --rewards or --closed, if it has several."),
    setting_options,
)


@click.command(cls=Sectioned)
@situation_options
@click.option("--game", "kind", type=KIND, help="Give this game's objective too.")
@click.option("--effort", default=16384, help="Sampled figures are worth this many draws.")
@json_option
@with_sampler("fastest")
def evaluate(
    situation: dict[str, Any],
    kind: str | None,
    effort: int,
    as_json: bool,
    sampler: "qrgame.Sampler",
    seed: int,
) -> None:
    """What if I post these rewards? Visit rates, payout and log Z. GAME may be a .uai file."""
    from qrgame.planning import wording
    from qrgame.planning.forecast import visit_rates
    from qrgame.planning.plan import forecast_keys

    game, posted = _read(**situation)
    outlook = None
    facts = {}
    with progress_bar("Evaluating"):
        result = qrgame.evaluate(game, posted, kind, sampler=sampler, seed=seed, effort=effort)
        before = after = result.visit_rates
        columns = {"Site": list(result.sites), "Visit rate": [f"{rate:.2%}" for rate in after]}
        if isinstance(game, qrgame.Game):
            columns["Site"] = wording.site_labels(game)
        if isinstance(game, qrgame.Game) and (posted is not None or game.spec.crowd):
            flat = game.rewards.present if posted is None else game.rewards.flat(posted)
            # In JSON, only a range and the payoff's change depend on the rates before.
            if posted is not None and (game.spec.fit or game.spec.leader or not as_json):
                before = visit_rates(game, None, sampler, seed)
            outlook = qrgame.forecast(game, flat, sampler, seed, rates=after, present_rates=before)
            columns = wording.site_columns(game, flat, before, after, None, outlook)
            facts = wording.forecast_facts(game, flat, outlook, payoff=bool(game.spec.leader))
    if as_json:
        print_json(result.to_dict() | forecast_keys(game, outlook))
        return
    if facts:
        print_facts(facts)
        click.echo()
    print_sites(columns, after if posted is None else after - before)
    technical = {"log Z": wording.with_error(result.log_partition, result.log_partition_error)}
    if kind and isinstance(game, qrgame.Game):
        figures = result.objective, result.objective_error
        technical["Objective"] = wording.objective_in_words(game, kind, *figures)
    click.echo("\nTechnical details", nl=False)
    print_facts(technical | wording.provenance_facts(result))


@click.command(cls=Sectioned)
@click.option("-n", "--count", default=10, help="How many sets to draw.")
@situation_options
@json_option
@with_sampler("fastest")
def sample(
    situation: dict[str, Any], count: int, as_json: bool, sampler: "qrgame.Sampler", seed: int
) -> None:
    """Draw sets of sites as followers would, one to a line. GAME may be a .uai file."""
    import numpy as np

    from qrgame.game.names import as_text
    from qrgame.planning.wording import provenance_facts

    game, posted = _read(**situation)
    with progress_bar("Sampling"):
        result = qrgame.sample(game, count, posted, sampler=sampler, seed=seed)
    names = np.array(result.sites, dtype=object)
    samples = [names[row].tolist() for row in result.sets]
    if as_json:
        print_json({"samples": samples} | result.to_dict())
        return
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(as_text, row) for row in samples)
    for label, text in provenance_facts(result).items():
        if text:
            click.echo(f"{label}: {text}", err=True)


def _read(
    file: Path, rewards: Path | None = None, period: str | None = None, **setting: Any
) -> tuple["qrgame.Game | qrgame.ChoiceModel", Any]:
    """The game or bare model, and the rewards to post."""
    from qrgame.formats.uai import evidence_note

    if file.suffix.lower() != ".uai":
        game = in_setting(qrgame.load_game(file), [period] if period else [], **setting)
        return game, read_rewards(rewards, game, period)
    if rewards or period or setting:
        raise InputError(f"{file} is a bare model: options for rewards and closures need a game")
    model = qrgame.read_uai(file)
    if note := evidence_note(file):
        click.echo(note, err=True)
    return model, None


def read_rewards(path: Path | None, game: "qrgame.Game", period: str | None = None) -> Any:
    """From a table, or from JSON: the rewards alone, or all of a solve's output."""
    from qrgame.formats.game_file import read_json
    from qrgame.formats.sheet import is_table, read_sheet

    if path is None:
        return None
    if is_table(path):
        return read_sheet(path, game, period)
    content = read_json(path)
    if isinstance(content, dict) and "rewards" not in content:
        raise InputError(f"{path} has no `rewards`")
    return content["rewards"] if isinstance(content, dict) else content
