"""Each folder imports only those that stand below it."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "qrgame"
FOLDERS = (
    "cli planning learning paper leader followers results optimise formats samplers oracle game "
    "runtime models data"
)
SAMPLERS = "selection reweighting baselines xor envelope mcmc exact reduction base"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


@pytest.mark.parametrize(("package", "parts"), [("", FOLDERS), ("samplers", SAMPLERS)])
def test_imports_run_one_way(package, parts):
    order, prefix = parts.split(), f"qrgame.{package}".rstrip(".") + "."
    present = {path.stem for path in (ROOT / package).iterdir() if path.name[0] != "_"}
    assert present - {"py"} == set(order)
    for place, part in enumerate(order):
        home = ROOT / package / part
        for path in home.rglob("*.py") if home.is_dir() else [home.with_suffix(".py")]:
            used = {
                n.removeprefix(prefix).split(".")[0] for n in imports(path) if n.startswith(prefix)
            }
            assert not used & set(order[:place]), path
            assert part == "cli" or used <= set(order), f"{path} goes through the top level"


def test_the_loop_knows_no_game():
    names = [name for path in (ROOT / "optimise").glob("*.py") for name in imports(path)]
    assert {name.split(".")[1] for name in names if "qrgame" in name} == {"optimise", "runtime"}
