"""Games as JSON files."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from qrgame.game.game import Game
from qrgame.game.names import some
from qrgame.game.schema import check_spec
from qrgame.runtime.errors import InputError
from qrgame.runtime.files import write_output

EXAMPLES = ("county", "patrol", "security")


def read_json(path: str | Path) -> Any:
    def no_repeats(entries: list[tuple[str, Any]]) -> dict[str, Any]:
        section: dict[str, Any] = {}
        for key, value in entries:
            if key in section:
                raise ValueError(f"the key {key!r} is repeated")
            section[key] = value
        return section

    try:
        return json.loads(Path(path).read_bytes(), object_pairs_hook=no_repeats)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON in UTF-8: {error}") from None


def load_game(path: str | Path) -> Game:
    """Read a game file."""
    return Game(**dict(check_spec(read_json(path))))


def save_game(game: Game, path: str | Path) -> None:
    """Write a game file. It replaces only another game, and if it fails, that is left as it was."""
    if game.constraints.custom is not None:
        raise InputError("custom_constraints: a game file cannot hold Python code")
    write_output(path, game_text(game), "game")


def game_text(game: Game) -> str:
    """JSON with a line for each key, so that people can read and edit it."""

    def layout(value: Any, indent: str) -> str:
        if not isinstance(value, dict) or not value:
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
        inner = indent + "  "
        lines = [f"{inner}{layout(k, '')}: {layout(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    return layout(game.to_dict(), "") + "\n"


def example_game(name: str) -> Game:
    """A bundled, simulated game.

    "county" is for `dm`, "patrol" for `zero-sum` and "security" for `payoff`.
    """
    if name not in EXAMPLES:
        raise InputError(f"no example game is called {name!r}; use one of {some(EXAMPLES)}")
    with resources.as_file(resources.files("qrgame.data") / f"{name}.json") as path:
        return load_game(path)
