"""A solve in progress, and its checkpoint file."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.formats.game_file import read_json
from qrgame.game.limits import Limits
from qrgame.leader.objectives import OwnObjective
from qrgame.leader.problem import Problem
from qrgame.leader.solution import Step
from qrgame.leader.starts import scattered
from qrgame.optimise.problem import Request
from qrgame.optimise.trust_region import Prediction, State
from qrgame.oracle.queries import fingerprint
from qrgame.results import Ledger
from qrgame.runtime.errors import InputError
from qrgame.runtime.files import write_whole

CHECKPOINT_FORMAT = 2


@dataclass(frozen=True, eq=False)
class Run:
    """All that the next round depends on, besides the game, the settings and the seed."""

    state: State
    ledger: Ledger = field(default_factory=Ledger)
    trace: tuple[Step, ...] = ()
    starts: int = 1
    """How many starting points have been tried."""


class Checkpoint:
    def __init__(self, path: str | Path, problem: Problem, *settings: Any) -> None:
        """The problem and the settings must be the same for a resumed run to be the same run."""
        self.path, game = Path(path), problem.game
        kind: Any = problem.kind
        if isinstance(problem.kind, OwnObjective):  # it is known by what it makes of one point
            point = scattered(problem, 2).reshape(game.rewards.shape)
            answer = problem.kind.function(point, np.linspace(0.2, 0.6, len(game.sites)))
            kind = [np.asarray(part, dtype=float) for part in answer]
        sampling = problem.selector.settings(), problem.seed, problem.polish
        identity = game.to_dict(), fingerprint(game.constraints), kind, sampling, settings
        self.fingerprint = hashlib.sha256(json.dumps(identity, default=_plain).encode()).hexdigest()

    def save(self, run: Run) -> None:
        content = {"checkpoint": CHECKPOINT_FORMAT, "fingerprint": self.fingerprint} | asdict(run)
        write_whole(self.path, json.dumps(content, default=_plain))

    def resume(self, fresh: Run, limits: Limits) -> Run:
        if not self.path.exists():
            self.save(fresh)  # a path that cannot be written should fail before any work
            return fresh
        saved = read_json(self.path)
        if not isinstance(saved, dict) or saved.get("checkpoint") not in (1, CHECKPOINT_FORMAT):
            raise InputError(f"{self.path} is not a checkpoint that this version can read")
        if (
            saved["checkpoint"] == CHECKPOINT_FORMAT
            and saved.get("fingerprint") != self.fingerprint
        ):
            raise self._foreign()
        try:
            saved = _with_arrays(saved)
            state, trace = saved["state"], tuple(Step(**step) for step in saved["trace"])
            if saved["checkpoint"] == 1:
                return self._from_format_1(fresh, state, limits)
            state |= {
                "request": Request(*state["request"]),
                "sampled": tuple(Request(*each) for each in state["sampled"]),
                "prediction": state["prediction"] and Prediction(*state["prediction"]),
            }
            return Run(
                type(fresh.state)(**state), Ledger(**saved["ledger"]), trace, saved["starts"]
            )
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{self.path} is damaged; delete it to start again") from None

    def _from_format_1(self, fresh: Run, state: dict[str, Any], limits: Limits) -> Run:
        """Its fingerprint cannot be checked, so it gives only a start, and a copy of it is kept."""
        if state["answer"].shape != fresh.state.answer.shape:
            raise self._foreign()
        write_whole(self.path.with_name(f"{self.path.name}.format-1"), self.path.read_bytes())
        start = limits.project(state["answer"])
        request = fresh.state.request._replace(point=start)
        return Run(replace(fresh.state, request=request, answer=start, gain=float(state["gain"])))

    def _foreign(self) -> InputError:
        return InputError(
            f"{self.path} is the checkpoint of another game, seed or settings; "
            "repeat that run's command, or name a new file"
        )


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"array": value.ravel().tolist(), "type": value.dtype.name, "shape": value.shape}
    return value.item()


def _with_arrays(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_arrays(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.array(value["array"], dtype=value["type"]).reshape(value["shape"])
    return {key: _with_arrays(each) for key, each in value.items()}
