"""Every type of follower under given rewards, and the sampler that answers for them."""

from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.game.game import Game
from qrgame.game.labels import is_a, label
from qrgame.results import Ledger
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.deadline import check_deadline, time_limit
from qrgame.runtime.errors import InputError
from qrgame.runtime.seeds import stream
from qrgame.samplers.base import Estimate, Sampler
from qrgame.samplers.selection import resolve

MAX_EFFORT = 1 << 22
_LEAST_EFFORT = 256
"""Even the rarest type gets this much, so that its replicates can show an error."""


class Crowd:
    def __init__(
        self, game: Any, rewards: object, sampler: str | Sampler, seed: int, effort: int = 16384
    ) -> None:
        self.effort, self.seed, self.ledger = whole(effort, "effort", 2, MAX_EFFORT), seed, Ledger()
        if isinstance(game, Game):
            self.rewards = game.rewards.present if rewards is None else game.rewards.flat(rewards)
            self.sites, self.shares = game.sites, np.array([f.share for f in game.followers])
            self.models = [game.response(each, self.rewards) for each in game.followers]
            self.constraints = game.constraints
        elif rewards is not None:
            raise InputError("rewards: a bare model has no reward weight, so it takes none")
        else:
            self.sites, model = _bare(game)
            self.shares, self.models, self.constraints = np.ones(1), [model], model.constraints
        self.selector = replace(resolve(sampler), types=len(self.models))

    def estimate(self, number: int, model: ChoiceModel, normalise: bool = True) -> Estimate:
        """Types split the effort by share, which leaves their mean as good as the whole."""
        check_deadline()
        effort = max(round(self.effort * self.shares[number]), min(self.effort, _LEAST_EFFORT))
        found = self.selector.estimate(
            model, effort, stream(self.seed, number), normalise=normalise
        )
        self.ledger.enter(found)
        return found

    def estimates(self) -> list[Estimate]:
        return [self.estimate(number, model) for number, model in enumerate(self.models)]

    def draw(self, count: int, rng: Generator) -> Sets:
        types = rng.choice(len(self.shares), size=count, p=self.shares)
        sets = np.empty((count, len(self.sites)), dtype=bool)
        for number in np.unique(types):
            check_deadline()
            own = types == number
            draws = self.selector.draw(self.models[number], int(own.sum()), rng)
            self.ledger.enter(draws)
            sets[own] = draws.sets
        return sets

    def mean(self, values: Any, errors: Any) -> tuple[Floats, Floats]:
        """Over the types, whose errors are independent. NaN stands for unknown."""
        values, errors = np.array(values, dtype=float), np.array(errors, dtype=float)
        mean = self.shares @ values
        return mean, np.where(np.isnan(mean), np.nan, np.sqrt(self.shares**2 @ errors**2))

    def summary(self) -> dict[str, Any]:
        """The fields of a Result."""
        return self.ledger.summary() | {"sites": self.sites}


def within(seconds: float | None) -> AbstractContextManager[None]:
    if seconds is not None and not (isinstance(seconds, Real) and seconds > 0):
        raise InputError(f"time_limit: must be a number of seconds above 0, not {seconds!r}")
    return time_limit(seconds)


def whole(number: Any, field: str, least: int, most: int) -> int:
    if not isinstance(number, Real) or not least <= float(number) <= most or float(number) % 1:
        raise InputError(f"{field}: must be from {least} to {most:,}, and whole, not {number!r}")
    return int(float(number))


def _bare(model: Any) -> tuple[tuple[str, ...], ChoiceModel]:
    if isinstance(model, ChoiceModel):
        return tuple(map(str, range(model.size))), model
    if not is_a(model, "dimod", "BinaryQuadraticModel"):
        raise InputError(
            f"game: needs a Game, a ChoiceModel or a dimod model, not a {type(model).__name__}; "
            "load_game reads a file"
        )
    game = Game(sites=list(map(label, model.variables)), follower={"interaction": model})
    offset = -float(model.change_vartype("BINARY", inplace=False).offset)
    return game.sites, replace(game.followers[0].model, offset=offset)
