"""The manual's examples run as they stand, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest

import qrgame

ROOT = Path(__file__).parents[1]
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
        solution = qrgame.solve(qrgame.Game(**keys))
        assert solution.objective < solution.initial_objective


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
