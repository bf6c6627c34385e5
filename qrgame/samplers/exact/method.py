"""What each exact method offers the sampler."""

from typing import Protocol

from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Sets


class Method(Protocol):
    @property
    def nbytes(self) -> int:
        """What the plan holds between calls."""
        ...

    def seconds(self, model: ChoiceModel) -> float:
        """The predicted time of `totals`."""
        ...

    def totals(self, model: ChoiceModel) -> tuple[float, Floats]:
        """log Z, without the model's offset, and the moments."""
        ...

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Sets: ...
