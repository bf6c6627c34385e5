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
from qrgame.leader.solution import Step
from qrgame.leader.starts import StartsTried, scattered
from qrgame.leader.surrogate import LeaderProblem
from qrgame.optimise.descent import Prediction, State
from qrgame.optimise.problem import Request
from qrgame.optimise.steps import Iterate
from qrgame.oracle.queries import fingerprint
from qrgame.results import ProvenanceLog
from qrgame.runtime.errors import InputError
from qrgame.runtime.files import check_output, write_whole
from qrgame.runtime.seeds import stream
from qrgame.samplers.base import Provenance

CHECKPOINT_FORMAT = 3
"""Every format keeps the best rewards so far under state.answer."""
_RECORDS = {"request": Request, "accepted": Request, "prediction": Prediction, "progress": Iterate}
"""The fields of a State that JSON holds as lists."""


@dataclass(frozen=True, eq=False)
class Run:
    """All that the next round depends on, besides the game, the settings and the seed."""

    state: State
    provenance: ProvenanceLog
    trace: tuple[Step, ...] = ()
    tally: StartsTried = field(default_factory=StartsTried)


class Checkpoint:
    def __init__(self, path: str | Path, problem: LeaderProblem, *settings: Any) -> None:
        """The problem and the settings must be the same for a resumed run to be the same run."""
        check_output(path, "checkpoint")
        self.path = Path(path)
        game = problem.game
        kind: Any = problem.kind
        if isinstance(problem.kind, OwnObjective):  # it is known by what it makes of one point
            point = scattered(problem, stream(0)).reshape(game.rewards.shape)
            answer = problem.kind.function(point, np.linspace(0.2, 0.6, len(game.sites)))
            kind = [np.asarray(part, dtype=float) for part in answer]
        sampling = problem.crowd.selector.settings(), problem.crowd.seed, problem.polish
        identity = game.to_dict(), fingerprint(game.constraints), kind, sampling, settings
        self.fingerprint = hashlib.sha256(json.dumps(identity, default=_plain).encode()).hexdigest()

    def save(self, run: Run) -> None:
        content = {"checkpoint": CHECKPOINT_FORMAT, "fingerprint": self.fingerprint} | asdict(run)
        write_whole(self.path, json.dumps(content, default=_plain))

    def resume(self, fresh: Run, limits: Limits) -> Run:
        if not (self.path.exists() and self.path.stat().st_size):
            self.save(fresh)
            return fresh
        saved: Any = read_json(self.path)
        if saved["checkpoint"] not in range(1, CHECKPOINT_FORMAT + 1):
            raise InputError(f"{self.path} is not a checkpoint that this version can read")
        try:
            saved = _with_arrays(saved)
            if saved["checkpoint"] < CHECKPOINT_FORMAT:
                return self._from_older(saved, fresh, limits)
            if saved["fingerprint"] != self.fingerprint:
                raise self._foreign()
            return _restored(saved, type(fresh.state))
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{self.path} is damaged; delete it to start again") from None

    def _from_older(self, saved: dict[str, Any], fresh: Run, limits: Limits) -> Run:
        """Its fingerprint cannot be checked, so it lends only its rewards, and a copy is kept."""
        answer = saved["state"]["answer"]
        if answer.shape != fresh.state.answer.shape:
            raise self._foreign()
        copy = self.path.with_name(f"{self.path.name}.format-{saved['checkpoint']}")
        write_whole(copy, self.path.read_bytes())
        start = limits.project(answer)
        request = fresh.state.request._replace(point=start)
        return replace(fresh, state=replace(fresh.state, request=request, answer=start))

    def _foreign(self) -> InputError:
        return InputError(
            f"{self.path} is the checkpoint of another game, seed or settings; "
            "repeat that run's command, or name a new file"
        )


def _restored(saved: dict[str, Any], state_type: type[State]) -> Run:
    state = saved["state"]
    state |= {name: state[name] and record(*state[name]) for name, record in _RECORDS.items()}
    account = saved["provenance"]
    total = Provenance(**account["total"] | {"doubts": tuple(account["total"]["doubts"])})
    return Run(
        state_type(**state),
        ProvenanceLog(
            total, account["reasons"], [(name, role) for name, role in account["assists"]]
        ),
        tuple(Step(**step) for step in saved["trace"]),
        StartsTried(**saved["tally"]),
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
