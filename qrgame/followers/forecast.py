"""What one period will bring under given rewards, as counts for the whole crowd, with ranges."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError

from qrgame.followers.crowd import Crowd
from qrgame.game.game import Game
from qrgame.game.schema import Array, Number, Section, shaped
from qrgame.results import Result, Table
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve

_GUESSED_RESPONSE = 0.5
"""The relative error allowed for a reward weight that was stated, and not learned."""
_NINETY = 1.645
"""Standard deviations to either end of a 90% range."""


class Count(NamedTuple):
    """An expected count and its 90% range, whose ends are None if the game was not learned."""

    expected: float
    low: float | None = None
    high: float | None = None

    def rounded(self) -> dict[str, float | None]:
        """As plain data, to four significant figures."""
        return {key: value and float(f"{value:.4g}") for key, value in self._asdict().items()}


class Uncertainty(Section):
    """The game's `fit.uncertainty`. All but `dispersion` are relative standard deviations."""

    crowd: Number
    """Of the next period's visits, at all sites together."""
    sites: Array
    """Of each site's share of them."""
    response: Number
    """Of the change that rewards make."""
    dispersion: Number = 1.0
    """The variance that chance gives to a payout, over that of independent visits."""

    def deviation(
        self, level: ArrayLike, by_site: ArrayLike, moved: ArrayLike, chance: ArrayLike
    ) -> Floats:
        """Of a count of `level`, of which rewards made `moved`. The other two are variances."""
        drift = np.square(self.crowd * np.asarray(level))
        response = np.square(self.response * np.asarray(moved))
        return np.sqrt(drift + by_site + response + self.dispersion * np.asarray(chance))


class Tabular:
    """A Result's ways of showing `_figures` and `_tables`, without its account of samplers."""

    to_frame: Any = Result.to_frame
    _repr_html_: Any = Result._repr_html_


def _columns(name: str, counts: list[Count]) -> dict[str, Floats]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), np.array(counts, float).T, strict=True))


@dataclass(frozen=True, eq=False)
class Forecast(Tabular):
    """Counts for the whole crowd in one period. A change is against the present rewards.

    `to_frame()` gives each site's visits and their change; `to_frame("rewards")`, what is earned.
    """

    crowd: float
    visitors: int | None
    """In the records that the game was learned from, as are `periods`."""
    periods: int | None
    _rewards: Floats = field(repr=False)
    _visits: Floats = field(repr=False)
    """Now and with the rewards, by site."""
    _earned: Floats = field(repr=False)
    """The same by reward."""
    _errors: tuple[Floats, Floats] = field(repr=False)
    """Relative, by site and by reward."""
    _uncertainty: Uncertainty | None = field(repr=False)
    _names: tuple[tuple[str, ...], ...] = field(default=((), ()), repr=False)
    """Of the sites, and of the rewards."""

    @property
    def payout(self) -> Count:
        """The points earned."""
        return self._total(self._rewards, self._earned, self._errors[1])

    @property
    def visits(self) -> Count:
        """At all sites together."""
        return self.visits_at(slice(None))

    def visits_at(self, sites: ArrayLike | slice) -> Count:
        """At these sites together: their numbers, or a mask."""
        return self._total(self._chosen(sites), self._visits, self._errors[0])

    @property
    def site_visits(self) -> list[Count]:
        """One for each site."""
        return self._each(self._visits, self._errors[0])

    @property
    def earned(self) -> list[Count]:
        """How often each reward is earned, in the order of the flat rewards."""
        return self._each(self._earned, self._errors[1])

    @property
    def site_changes(self) -> list[Count]:
        """The change in visits at each site."""
        moved = self._visits[1] - self._visits[0]
        return self._counts(moved, (moved * self._errors[0]) ** 2, moved, np.abs(moved), False)

    def change(self, sites: ArrayLike | slice = slice(None)) -> Count:
        """The change in visits at these sites together: their numbers, or a mask. All if none."""
        moved = (self._visits[1] - self._visits[0]) * self._chosen(sites)
        by_site, total = np.sum((moved * self._errors[0]) ** 2), moved.sum(keepdims=True)
        return self._counts(total, by_site, total, np.abs(total), False)[0]

    def _figures(self) -> dict[str, Any]:
        totals = _columns("payout", [self.payout]) | _columns("visits", [self.visits])
        return {"crowd": self.crowd} | {name: each[0] for name, each in totals.items()}

    def _tables(self) -> dict[str, Table]:
        sites = _columns("visits", self.site_visits) | _columns("change", self.site_changes)
        rewards = {"rewards": self._rewards} | _columns("earned", self.earned)
        return {"sites": Table(self._names[0], sites), "rewards": Table(self._names[1], rewards)}

    def _chosen(self, sites: Any) -> Floats:
        chosen = np.zeros(self._visits.shape[1])
        chosen[sites if np.size(sites) else []] = 1
        return chosen

    def _total(self, values: Floats, counts: Floats, errors: Floats) -> Count:
        now, then = counts @ values[:, None]
        by_site, chance = np.sum((values * counts[1] * errors) ** 2), self._chance(counts[1])
        positive = bool((values * counts[1] >= 0).all())
        return self._counts(then, by_site, then - now, values**2 @ chance, positive)[0]

    def _each(self, counts: Floats, errors: Floats) -> list[Count]:
        now, then = counts
        return self._counts(then, (then * errors) ** 2, then - now, self._chance(then), True)

    def _chance(self, counts: Floats) -> Floats:
        return np.abs(counts) * np.clip(1 - np.abs(counts) / self.crowd, 0, 1)

    def _counts(
        self, level: Floats, by_site: ArrayLike, moved: Floats, chance: ArrayLike, positive: bool
    ) -> list[Count]:
        if self._uncertainty is None:
            return [Count(each) for each in level.tolist()]
        deviation = self._uncertainty.deviation(level, by_site, moved, chance)
        low, high = ninety_percent(level, deviation, positive)
        return list(map(Count, level.tolist(), low.tolist(), high.tolist()))


def ninety_percent(mean: Floats, deviation: Floats, positive: bool) -> tuple[Floats, Floats]:
    """The ends of the range: of a gamma law for what cannot be negative, else of a normal one."""
    if not positive:
        return mean - _NINETY * deviation, mean + _NINETY * deviation
    # Wilson and Hilferty: the cube root of a gamma variable is all but normal.
    spread = np.minimum(deviation / np.maximum(3 * mean, 1e-300), _NINETY / 2)
    low, high = (mean * (1 - spread**2 + way * _NINETY * spread).clip(0) ** 3 for way in (-1, 1))
    return low, high


def _moments(game: Game, rewards: Floats, sampler: str | Sampler, seed: int) -> Floats:
    """One follower's visit rates, and then the rates of the pairs that carry rewards."""
    crowd = Crowd(game, rewards, resolve(sampler).fastest(), seed)
    return crowd.shares @ np.array([each.moments[game.rewarded] for each in crowd.estimates()])


def forecast(
    game: Game,
    rewards: ArrayLike,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    *,
    rates: Floats | None = None,
    present_rates: Floats | None = None,
) -> Forecast:
    """The visits and the payout of the whole crowd in one period, each with a 90% range.

    The range holds the fit's error, the crowd's drift and chance, as `learn` measured them.
    Visit rates that are already known, at `rewards` or at the present rewards, save the work
    of finding them again. If rewards stand on pairs, give a solution's moments instead.
    """
    posted, size, fit = game.rewards.flat(rewards), len(game.sites), game.spec.fit or {}
    moments = game.crowd * np.array(
        [
            known
            if known is not None and len(known) == len(game.rewarded)
            else _moments(game, at, sampler, seed)
            for at, known in ((game.rewards.present, present_rates), (posted, rates))
        ]
    )
    uncertainty, errors = None, np.zeros(size)
    if "uncertainty" in fit:
        try:
            uncertainty = Uncertainty.model_validate(fit["uncertainty"])
        except ValidationError:
            raise InputError("fit.uncertainty: not as `learn` wrote it; learn again") from None
        if not fit.get("reward_weight_interval"):
            uncertainty = uncertainty.model_copy(update={"response": _GUESSED_RESPONSE})
        errors = shaped(uncertainty.sites, (size,), "fit.uncertainty.sites", spread=True)
    theta, pairs = game.rewards.theta, game.rewards.graph.pairs
    parts = moments[1] * np.r_[errors, np.hypot(*errors[pairs].T)]
    earned = (theta @ moments.T).T
    by_reward = np.sqrt(theta.power(2) @ parts**2) / np.maximum(np.abs(earned[1]), 1e-300)
    return Forecast(
        game.crowd,
        fit.get("visitors"),
        fit.get("periods"),
        posted,
        moments[:, :size],
        earned,
        (errors, by_reward),
        uncertainty,
        (tuple(game.sites), tuple(game.rewards.names)),
    )
