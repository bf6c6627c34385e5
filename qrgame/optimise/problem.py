"""What the loop needs to know of a problem."""

from typing import NamedTuple, Protocol, Self

import numpy as np

from qrgame.runtime.arrays import Floats


class Local(NamedTuple):
    """A smooth function at one point."""

    value: float
    gradient: Floats
    curvature: Floats
    """The Hessian's diagonal, roughly, and above 0. It scales the steps."""
    effective: float = 1.0
    """The effective sample size here, as a share of what it is where the sample was drawn."""
    cap: "Local | None" = None
    """A second function, which must end at or below 0. It is 1 at twice its limit."""

    def lagrangian(self, multiplier: float) -> "Local":
        if self.cap is None or multiplier == 0:
            return self
        return Local(
            self.value + multiplier * self.cap.value,
            self.gradient + multiplier * self.cap.gradient,
            self.curvature + multiplier * self.cap.curvature,
        )

    @property
    def excess(self) -> float:
        return -np.inf if self.cap is None else self.cap.value


class Noise(NamedTuple):
    """What sampling leaves uncertain. All are zero with exact inference."""

    variances: Floats | float = 0.0
    """Of the gradient."""
    value: float = 0.0
    """The standard error of the value, or infinity if it is known only up to a constant."""
    cap_variances: Floats | float = 0.0
    cap: float = 0.0


class Surrogate(Protocol):
    """The objective near one point, from one sample; or everywhere, if it is exact."""

    @property
    def exact(self) -> bool: ...

    @property
    def noise(self) -> Noise: ...

    def __call__(self, point: Floats, /) -> Local: ...


class Request(NamedTuple):
    """The same request must give the same sample, so that a run can resume from its state."""

    point: Floats
    effort: int
    turn: int = 0
    check: bool = False
    """The run may end on this sample, so it should come from the most trusted source."""


class FeasibleSet(Protocol):
    """A convex set. `qrgame.game.limits.Limits` is one, and says what these methods do."""

    @property
    def lower(self) -> Floats: ...

    @property
    def upper(self) -> Floats: ...

    def around(self, point: Floats, radius: Floats) -> Self: ...

    def project(self, point: Floats, scale: Floats | None = None) -> Floats: ...

    def project_under(
        self, point: Floats, scale: Floats, weights: Floats, most: float
    ) -> tuple[Floats, float]: ...

    def gap(self, point: Floats, gradient: Floats) -> float: ...


class Problem(Protocol):
    @property
    def feasible(self) -> FeasibleSet: ...

    @property
    def units(self) -> Floats:
        """What a unit move in each coordinate counts for in the trust region's radius."""

    @property
    def provable(self) -> bool:
        """Whether the problem is convex and bounded, so that the Frank-Wolfe gap bounds loss."""

    def surrogate(self, request: Request, accepted: Request | None, /) -> Surrogate:
        """From the sample requested. Of earlier ones, only `accepted` may be asked for again."""
