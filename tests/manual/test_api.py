"""The public names have docstrings, a reference and types, and the worked pages run."""

import ast
import pickle
import re
import runpy

import pytest

import qrgame
from tests.manual.test_docs import ROOT, blocks

REFERENCE = runpy.run_path(str(ROOT / "docs" / "make_api.py"))


def test_every_public_name_has_a_docstring():
    assert [n for n in qrgame.__all__ if not ast.get_docstring(REFERENCE["definition"](n))] == []


def test_the_reference_is_complete_and_up_to_date():
    text = REFERENCE["PAGE"].read_text(encoding="utf-8")
    assert sorted(re.findall(r"^### (\w+)$", text, re.M)) == qrgame.__all__
    assert text == REFERENCE["page"](), "run: python docs/make_api.py"


@pytest.mark.parametrize("sampler", ["fastest", "xor"])
def test_an_objective_pickles(sampler):
    objective = qrgame.Objective(qrgame.generate("county", 10), sampler=sampler, effort=512)
    copy = pickle.loads(pickle.dumps(objective))
    for rewards in 0.1, 9:  # within the radius, and beyond it
        assert copy(rewards)[0] == objective(rewards)[0]


def test_the_typed_example_runs():
    assert runpy.run_path(str(ROOT / "docs/examples/typed.py"))["solution"].status == "converged"


def test_the_shop_page_says_what_its_code_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/shop.md", "python")), names := {})
    free, capped = names["free"], names["solution"]
    assert capped.local and capped.gap_bound is None
    assert 1000 * capped.rewards @ capped.rates_after == pytest.approx(250, rel=0.01)
    assert capped.rewards[2] == pytest.approx(capped.rewards[3])
    text = (ROOT / "docs/shop.md").read_text(encoding="utf-8")
    for figure in free.initial_objective, free.objective, capped.objective:
        assert f"{figure:.2f}" in text
