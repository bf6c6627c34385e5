import ast
import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import qrgame
from qrgame.cli.main import main
from tests.support.truth import BruteForce

ROOT = Path(__file__).parents[2]


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.fixture
def game_file(tmp_path):
    run("generate", "county", "--sites", 8, "-o", tmp_path / "game.json")
    return tmp_path / "game.json"


@pytest.mark.parametrize(("kind", "name"), [("dm", "county"), ("zero-sum", "patrol")])
def test_the_bundled_games_are_solved_through_milp_queries(kind, name):
    result, game = json.loads(run("solve", "--game", kind, "--json")), qrgame.example_game(name)
    assert (result["sampler"], result["guarantee"]) == ("xor", "bounded")
    assert result["milp_solves"] > 0 and 1 < result["delta"] <= 1.15
    best = qrgame.solve(game, kind, sampler="exact")
    loss, gap = result["objective"] - best.objective, best.initial_objective - best.objective
    assert loss < min(0.005 * gap, result["gap_bound"])


def test_the_summary_and_the_trace(game_file, tmp_path):
    text = run("solve", game_file, "--trace", tmp_path / "trace.csv", "--delta", 1.05)
    for part in ("s7", "Visit rate before", "Wanted", "Objective", "delta = 1.0", "MILP solves"):
        assert part in text
    rows = list(csv.DictReader((tmp_path / "trace.csv").read_text().splitlines()))
    assert float(rows[-1]["objective"]) < float(rows[0]["objective"])


def test_evaluate_takes_the_rewards_that_solve_printed(game_file, tmp_path):
    (tmp_path / "out.json").write_text(solved := run("solve", game_file, "--json"))
    options = "--rewards", tmp_path / "out.json", "--game", "dm", "--sampler", "exact", "--json"
    result = json.loads(run("evaluate", game_file, *options))
    game, rewards = qrgame.load_game(game_file), np.array(json.loads(solved)["rewards"])
    truth = BruteForce(game.response(game.followers[0], rewards))
    assert result["log_partition"] == pytest.approx(truth.log_partition)
    assert result["objective"] == pytest.approx(json.loads(solved)["objective"])


def test_evaluate_and_sample_need_only_sites_and_a_follower(tmp_path):
    path = tmp_path / "game.json"
    path.write_text('{"sites": ["[b]x", "y"], "follower": {"utility": [50, -50]}}')
    assert json.loads(run("sample", path, "-n", 2, "--json"))["samples"] == [["[b]x"]] * 2
    assert "[b]x" in run("evaluate", path)


def test_a_uai_file_is_a_game(tmp_path):
    (tmp_path / "m.uai").write_text("MARKOV 2 2 2 1 2 1 0 4 1 2 3 4")
    result = json.loads(run("evaluate", tmp_path / "m.uai", "--sampler", "exact", "--json"))
    assert result["visit_rates"] == pytest.approx([0.6, 0.7])


def test_compare_scores_each_sampler(tmp_path):
    options = "--samplers", "xor,exact,bp,cbp:10", "--paper", "-T", 10, "-K", 20, "--eta", 20
    plot = tmp_path / "plot.png"
    games = "--family", "county", "--sites", 6, "--games", 2
    rows = json.loads(run("compare", *games, *options, "--plot", plot, "--json"))["results"]
    assert [row["guarantee"] for row in rows] == ["bounded", "exact", "heuristic", "heuristic"]
    sgd, games = qrgame.PaperSgd(T=10, eta=20), [qrgame.generate("county", 6, s) for s in (0, 1)]
    runs = [qrgame.solve(game, sampler="exact", optimiser=sgd) for game in games]
    expected = np.mean([each.objective / each.initial_objective for each in runs])
    assert rows[1]["normalised"] == pytest.approx(expected)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_compare_says_what_is_out_of_reach():
    text = run("compare", "--family", "rival-tours", "--samplers", "exact,perfect")
    assert "100.00%" in text and "perfect is out of reach" in text


def test_solvers_are_listed():
    assert json.loads(run("solvers", "--json"))["solvers"]["highs"] is True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--solver", "nonesuch"], "'nonesuch' was not found"),
        (["--solver-option", "presolv=off"], "no option 'presolv'"),
        (["--scheduler", "nonsense://x"], "no Dask scheduler"),
        (["--delta", "1"], "delta: must be at least"),
        (["--eta", "1"], "go with --paper"),
        (["--trace", "absent/trace.csv"], "its folder does not exist"),
        (["--time-limit", "nan"], "--time-limit"),
    ],
)
def test_bad_options_get_a_message(game_file, options, message):
    result = CliRunner().invoke(main, ["solve", str(game_file), *options], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (1, "") and message in result.stderr


def test_help_loads_nothing_heavy(unshifted):
    code = "import sys, qrgame.cli.main; print({'numpy', 'pyomo', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("models", lambda name: not name.startswith("qrgame") or name.startswith("qrgame.models")),
        ("qrgame", lambda name: not name.startswith(("qrgame.cli", "pyomo", "click"))),
        ("cli", lambda name: not name.startswith(("qrgame.models", "pyomo"))),
    ],
)
def test_imports_run_one_way(folder, allowed):
    paths = [p for p in (ROOT / folder).rglob("*.py") if p.resolve().is_relative_to(ROOT / folder)]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    assert names and [name for name in names if not allowed(name)] == []


def test_every_public_name_loads():
    assert all(getattr(qrgame, name).__name__ == name for name in qrgame.__all__)
