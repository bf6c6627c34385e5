"""The defender's page runs as it stands, and its roster keeps the coverage."""

import re
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="module")
def page():
    text = (Path(__file__).parents[2] / "docs" / "defender.md").read_text(encoding="utf-8")
    names = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(block, names)
        assert names["solution"].status == "converged"
    return names


def test_every_rider_of_the_demand_table_arrives(page):
    riders = dict(zip(page["minutes"], page["riders"], strict=True))
    assert riders["centre", "airport"] + riders["campus", "airport"] >= 600 - 1e-6
    assert riders["harbour", "centre"] + riders["harbour", "market"] >= 1300
    arriving = sum(
        count * ((to == "campus") - (at == "campus")) for (at, to), count in riders.items()
    )
    assert arriving == pytest.approx(900 - 500)


def test_the_roster_keeps_the_coverage_and_the_budget(page):
    rng, coverage = np.random.default_rng(0), page["solution"].rewards
    days = np.array([page["roster"](coverage, rng) for _ in range(10_000)])
    assert (days.sum(axis=1) == 2).all()
    assert days.mean(axis=0) == pytest.approx(coverage, abs=5 * 0.5 / np.sqrt(len(days)))
