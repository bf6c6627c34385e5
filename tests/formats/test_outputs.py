"""An output replaces only a file of its own kind, and what releases wrote still opens."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import qrgame
from qrgame.formats.sheet import read_sheet, write_sheet
from qrgame.formats.tables import read_table
from qrgame.runtime.errors import InputError
from qrgame.runtime.files import SIGNATURES, check_output, write_output

RELEASED = Path(__file__).parents[1] / "released"
GAME = qrgame.Game(sites=["a", "b"], follower={"reward_weight": 1})


def picture(form):
    content = io.BytesIO()
    Figure(figsize=(1, 1)).savefig(content, format=form)
    return content.getvalue()


def test_each_kind_replaces_only_its_own(tmp_path):
    files = [
        ("game", (RELEASED / "game-0.2.0.json").read_bytes()),
        ("game", b'{"follower": {},\n "sites": ["typed by hand"]}'),
        ("sheet", (RELEASED / "sheet-0.1.0.csv").read_bytes()),
        ("checkpoint", (RELEASED / "checkpoint-1.json").read_bytes()),
        ("trace", b"iteration,seconds,sampler,effort\n0,0.1,exact,1\n"),
        ("report", b'<!DOCTYPE html>\n<head>\n<meta name="generator" content="qrgame">'),
        *(("figure", picture(form)) for form in ("png", "svg", "pdf")),
        (None, b"visitor,period,site\nv,1,a\n"),
        (None, b'{"sites": ["a"], "rewards": [1]}'),
        (None, b"<!DOCTYPE html>\n<title>Our club</title>"),
        (None, b"%PDF-1.5\n%\xd0\xd4\xc5\xd8\n A thesis with a figure by Matplotlib"),
        (None, "period,site,reward\n".encode("utf-16")),
    ]
    path = tmp_path / "file"
    for own, content in files:
        for kind in SIGNATURES:
            path.write_bytes(content)
            if kind == own:
                write_output(path, "new", kind)
            else:
                with pytest.raises(InputError, match=f"it is not a {kind}"):
                    write_output(path, "new", kind)
            assert path.read_bytes() == (b"new" if kind == own else content)


def test_a_path_is_checked_before_the_work(tmp_path, monkeypatch):
    path = tmp_path / "file"
    check_output(path, "game")
    assert not path.exists()
    path.write_text("\n")
    check_output(path, "game")
    for place, cause in (tmp_path, "it is a folder"), (tmp_path / "no" / "file", "does not exist"):
        with pytest.raises(InputError, match=cause):
            check_output(place, "game")

    def deny(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "open", deny)
    with pytest.raises(InputError, match="Permission denied"):
        qrgame.save_game(GAME, path)


@pytest.mark.parametrize(
    "history",
    [
        "period,a,b\nweek 1,4,0\nweek 2,0,4\n",
        "period,site,reward\nweek 1,a,4\n",
        'period,site,reward\nweek 1,"a,4\nweek 2,b,4\n',
        "period,site,reward,expected_payout\nweek 1,a,4,1\nweek 2,b,4,1\n",
        "site,period,reward\na,week 3,4\n",
    ],
)
def test_a_sheet_never_replaces_a_history(tmp_path, history):
    (path := tmp_path / "points.csv").write_text(history)
    with pytest.raises(InputError, match="cannot write"):
        write_sheet(path, GAME, ["week 3"], [np.ones(2)])
    assert path.read_text() == history


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_release_s_game_and_sheet_open_whole(tmp_path, release):
    stored = RELEASED / f"game-{release}.json"
    game = qrgame.load_game(stored)
    qrgame.save_game(game, tmp_path / "game.json")
    assert json.loads((tmp_path / "game.json").read_bytes()) == json.loads(stored.read_bytes())

    sheet = tmp_path / "sheet.csv"
    sheet.write_bytes((RELEASED / f"sheet-{release}.csv").read_bytes())
    table = read_table(sheet, "site")
    rewards = read_sheet(sheet, game) + table.numbers("on top of", blank=0)
    rates = qrgame.evaluate(game, rewards, sampler="exact").visit_rates
    assert rates == pytest.approx(table.numbers("expected rate"), rel=1e-3)

    write_sheet(sheet, game, ["2026-05-18"], [rewards])
    assert read_sheet(sheet, game, "18 May 2026") == pytest.approx(rewards)
