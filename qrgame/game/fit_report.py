"""A game's `fit` key: what `learn` found out about its own fit.

The file keeps it as plain data, so that one from any release opens whole. This is its one reader.
"""

from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from qrgame.game.game import Game
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.errors import InputError


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


class Uncertainty(_Record):
    """The errors of a forecast. All but `dispersion` are relative standard deviations."""

    crowd: float
    """Of the next period's visits, at all sites together."""
    sites: list[float] | float
    """Of each site's share of them."""
    response: float
    """Of the change that rewards make, at all sites alike."""
    site_responses: list[float] | float = 0.0
    """Of that change at each site by itself."""
    dispersion: float = 1.0
    """The variance that chance gives to a payout, over that of independent visits."""


class Predicted(_Record):
    """A count's forecast and its 90% range."""

    expected: float
    low: float
    high: float


class Replayed(_Record):
    """A past period beside its forecast. Visits are those to the sites that carried rewards."""

    period: str
    payout: Predicted
    paid: float
    visits: Predicted
    visited: int
    without_rewards: float | None = None


class FitReport(_Record):
    """The defaults stand for a game that was not learned."""

    status: Literal["passed", "failed"] | None = None
    sets: int | None = None
    visitors: int | None = None
    periods: int | None = None
    model: str | None = None
    types: int | None = None
    model_in_words: str | None = None
    models: dict[str, float] = {}
    """The best held-out score of each model that was tried."""
    reward_weight_interval: tuple[float, float] | None = None
    reward_weight_stated: bool = False
    site_weights: bool = False
    """Whether each site has a reward weight of its own."""
    most_rewards: list[float] | None = None
    """The most that each site carried in the records."""
    converged: bool = True
    pairs: int = 0
    ridge: float | None = None
    limited_by_reach: bool = False
    sampler: str | None = None
    guarantee: str | None = None
    held_out: dict[str, Any] | None = None
    test: dict[str, Any] | None = None
    check: list[dict[str, Any]] = []
    replay: list[Replayed] | None = None
    uncertainty: Uncertainty | None = None
    notes: list[str] = []

    @property
    def effect_unclear(self) -> bool:
        """Whether the reward weight was learned, and cannot be told from zero."""
        interval = self.reward_weight_interval
        return interval is not None and interval[0] <= 0 <= interval[1]

    def beyond_records(self, points: Floats) -> Sets:
        """Which sites get more of these points than the records ever saw there."""
        if self.most_rewards is None or len(self.most_rewards) != len(points):
            return np.zeros(len(points), dtype=bool)
        return (points > self.most_rewards) & ~np.isclose(points, self.most_rewards)


def fit_report(game: Game) -> FitReport:
    try:
        return FitReport.model_validate(game.spec.fit or {})
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise InputError(f"fit.{key}: not as `learn` wrote it; learn again") from None


def with_weight_stated(game: Game) -> dict[str, Any] | None:
    """The game's `fit` key once a stated reward weight replaces the learned one."""
    outdated = {"reward_weight_interval": None, "replay": None, "site_weights": False}
    return game.spec.fit and game.spec.fit | outdated | {"reward_weight_stated": True}
