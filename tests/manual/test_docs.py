"""The manual's examples run as they stand, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest

import qrgame

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert names["solution"].status == "converged"


def test_the_example_game_files():
    whole, *parts = blocks("docs/game-file.md", "json")
    for part in ["", *parts]:
        keys = json.loads(whole) | json.loads(f"{{{part}}}")
        keys["follower"] = None if "followers" in keys else keys["follower"]
        solution = qrgame.solve(qrgame.Game(**keys), "payoff" if "leader" in keys else "dm")
        assert (solution.initial_objective - solution.objective) * (-1) ** ("leader" in keys) > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for target, anchor in links:
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M) if anchor else []
        slugs = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
        assert not anchor or anchor in slugs, (target, anchor)
