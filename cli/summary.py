"""A plan in the terminal: the decision and what it buys, the sites, then technical details."""

from typing import Any

import click

import qrgame
from qrgame.cli.terminal import print_facts, print_table

LONGEST_TABLE = 120
LARGEST_SHOWN = 30
"""A longer table is cut to this many rows."""


def print_sites(columns: dict[str, list[str]], sizes: Any = None) -> None:
    """Every row of a short table; of a long one, the first, or those with the largest sizes."""
    rows = shown = list(zip(*columns.values(), strict=True))
    if len(rows) > LONGEST_TABLE:
        order = range(len(rows)) if sizes is None else (-abs(sizes)).argsort(kind="stable")
        shown = [rows[k] for k in order[:LARGEST_SHOWN]]
    print_table(list(columns), shown)
    if len(shown) < len(rows):
        click.echo(f"These are the top {len(shown)} of {len(rows):,}; --json gives them all.")


def print_plan(plan: "qrgame.Plan", spreading: bool) -> None:
    from qrgame.planning import wording

    game = plan.game
    found = plan.solution
    rewards = found.rewards.ravel()
    technical = wording.technical_facts(plan)
    facts = {
        "Game": game.spec.description,
        "Status": None if plan.finished else technical.pop("Status"),
        "Plan": wording.decision(plan),
        "Follower": wording.follower_in_words(plan),
        **wording.forecast_facts(game, rewards, plan.forecast, payoff=plan.kind == "payoff"),
        "Wish": wording.wish_in_words(plan, spreading),
        "Caution": wording.cautions(plan),
    }
    print_facts(facts)
    click.echo()
    rates = found.rates_before, found.rates_after, found.rates_wanted
    print_sites(
        wording.site_columns(game, rewards, *rates, plan.forecast), wording.site_sizes(plan)
    )
    if game.rewards.on != "sites" and wording.matter(rewards).any():
        click.echo()
        print_sites(wording.reward_columns(plan))
    click.echo("\nTechnical details", nl=False)
    print_facts(technical)
