"""What one period will bring under given rewards, as counts for the whole crowd, with ranges.

Every count is a weighted sum a . v of the visits v to sites and pairs. If rewards moved d of them,
its variance adds five independent errors, whose sizes `learn` measured:

    (crowd a.v)^2 + |sites a v|^2 + (response a.d)^2 + |site_responses a d|^2 + dispersion a^2.var v
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from qrgame.followers.crowd import Crowd
from qrgame.game.fields import shaped
from qrgame.game.fit_report import Uncertainty, fit_report
from qrgame.game.game import Game
from qrgame.results import Result, ResultTable
from qrgame.runtime.arrays import Floats, Ints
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


@dataclass(frozen=True, eq=False)
class Visits:
    """The crowd's expected visits to each site, and then to each of `pairs`."""

    crowd: float
    before: Floats
    after: Floats
    pairs: Ints
    uncertainty: Uncertainty | None

    def totals(self, values: Any) -> list[Count]:
        """For each row of `values`, what the visits are worth with the new rewards."""
        rows = sparse.csr_array(values)
        chance = self.after * np.clip(1 - self.after / self.crowd, 0, 1)
        positive = (rows < 0).sum(axis=1) == 0
        return self._counts(rows, rows * self.after, rows.power(2) @ chance, positive)

    def changes(self, values: Any, values_before: Any = None) -> list[Count]:
        """The same, less what they were worth. Only the visits that move are left to chance."""
        rows = sparse.csr_array(values)
        rows_before = rows if values_before is None else sparse.csr_array(values_before)
        parts = rows * self.after - rows_before * self.before
        chance = np.abs(rows.power(2) @ (self.after - self.before))
        return self._counts(rows, parts, chance, positive=False)

    def _counts(self, rows: Any, parts: Any, chance: Floats, positive: ArrayLike) -> list[Count]:
        """Each count is the sum of a row of `parts`."""
        means = parts.sum(axis=1)
        errors = self.uncertainty
        if errors is None:
            return [Count(mean) for mean in means.tolist()]
        moved = rows * (self.after - self.before)
        variances = (
            (errors.crowd * means) ** 2
            + parts.power(2) @ self._squared(errors.sites)
            + (errors.response * moved.sum(axis=1)) ** 2
            + moved.power(2) @ self._squared(errors.site_responses)
            + errors.dispersion * chance
        )
        deviations = np.sqrt(variances)
        ends = [
            np.where(positive, _gamma_quantile(means, deviations, z), means + z * deviations)
            for z in (-_NINETY, _NINETY)
        ]
        return [Count(*row) for row in np.column_stack([means, *ends]).tolist()]

    def _squared(self, site_errors: list[float] | float) -> Floats:
        """A pair has the errors of both its sites."""
        size = len(self.after) - len(self.pairs)
        squares = shaped(np.square(site_errors), (size,), "fit.uncertainty", spread=True)
        return np.r_[squares, squares[self.pairs].sum(axis=1)]


def _gamma_quantile(mean: Floats, deviation: Floats, z: float) -> Floats:
    """By Wilson and Hilferty: the cube root of a gamma variable is all but normal."""
    widest = _NINETY / 2  # past this the formula's upper end would turn back
    spread = np.minimum(deviation / np.maximum(3 * mean, 1e-300), widest)
    return mean * (1 - spread**2 + z * spread).clip(0) ** 3


class Tabular:
    """A Result's ways of showing `_figures` and `_tables`, without its account of samplers."""

    to_frame: Any = Result.to_frame
    _repr_html_: Any = Result._repr_html_


@dataclass(frozen=True, eq=False)
class Forecast(Tabular):
    """Counts for the whole crowd in one period. A change is against the present rewards.

    `to_frame()` gives each site's visits and their change; `to_frame("rewards")`, what is earned.
    """

    crowd: float
    visitors: int | None
    """In the records that the game was learned from, as are `periods`."""
    periods: int | None
    _game: Game = field(repr=False)
    _rewards: Floats = field(repr=False)
    _visits: Visits = field(repr=False)
    _earns: sparse.csr_array = field(repr=False)
    """How often a visit to each site or pair earns each reward."""
    _values: Floats = field(repr=False)
    """What it is worth to the leader."""

    @property
    def payout(self) -> Count:
        """The points earned."""
        return self._visits.totals([self._rewards @ self._earns])[0]

    @property
    def payoff(self) -> Count:
        """What the visits are worth to the leader, less what it pays, by the game's `leader`."""
        gross = self._visits.totals([self._margins(self._rewards)])[0]
        return self._less_posting(gross, self._rewards)

    @property
    def payoff_change(self) -> Count:
        """The change in that payoff."""
        present = self._game.rewards.present
        gross = self._visits.changes([self._margins(self._rewards)], [self._margins(present)])[0]
        return self._less_posting(gross, self._rewards - present)

    @property
    def visits(self) -> Count:
        """At all sites together."""
        return self.visits_at(slice(None))

    def visits_at(self, sites: ArrayLike | slice) -> Count:
        """At these sites together: their numbers, or a mask."""
        return self._visits.totals([self._chosen(sites)])[0]

    @property
    def site_visits(self) -> list[Count]:
        """One for each site."""
        return self._visits.totals(self._each_site)

    @property
    def earned(self) -> list[Count]:
        """How often each reward is earned, in the order of the flat rewards."""
        return self._visits.totals(self._earns)

    @property
    def site_changes(self) -> list[Count]:
        """The change in visits at each site."""
        return self._visits.changes(self._each_site)

    def change(self, sites: ArrayLike | slice = slice(None)) -> Count:
        """The change in visits at these sites together: their numbers, or a mask. All if none."""
        return self._visits.changes([self._chosen(sites)])[0]

    @property
    def _each_site(self) -> sparse.csr_array:
        return sparse.eye_array(len(self._game.sites), len(self._values), format="csr")

    def _chosen(self, sites: Any) -> Floats:
        chosen = np.zeros(len(self._game.sites))
        chosen[sites if np.size(sites) else []] = 1
        return chosen @ self._each_site

    def _margins(self, rewards: Floats) -> Floats:
        return self._values - (self._game.leader.pays.ravel() * rewards) @ self._earns

    def _less_posting(self, count: Count, rewards: Floats) -> Count:
        cost = self.crowd * float(self._game.leader.cost.ravel() @ rewards)
        low, high = (None if end is None else end - cost for end in (count.low, count.high))
        return Count(count.expected - cost, low, high)

    def _figures(self) -> dict[str, Any]:
        totals = _columns("payout", [self.payout]) | _columns("visits", [self.visits])
        if self._game.spec.leader:
            totals |= _columns("payoff", [self.payoff])
        return {"crowd": self.crowd} | {name: each[0] for name, each in totals.items()}

    def _tables(self) -> dict[str, ResultTable]:
        sites = _columns("visits", self.site_visits) | _columns("change", self.site_changes)
        rewards = {"rewards": self._rewards} | _columns("earned", self.earned)
        return {
            "sites": ResultTable(self._game.sites, sites),
            "rewards": ResultTable(self._game.rewards.names, rewards),
        }


def _columns(name: str, counts: list[Count]) -> dict[str, Floats]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), np.array(counts, float).T, strict=True))


def forecast(
    game: Game,
    rewards: ArrayLike,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    *,
    rates: Floats | None = None,
    present_rates: Floats | None = None,
) -> Forecast:
    """The visits, the payout and the payoff of the whole crowd in one period, with 90% ranges.

    The range holds the fit's error, the crowd's drift and chance, as `learn` measured them.
    Visit rates that are already known, at `rewards` or at the present rewards, save the work
    of finding them again. If rewards stand on pairs, give a solution's moments instead.
    """
    posted = game.rewards.flat(rewards)
    size = len(game.sites)
    valued = np.setdiff1d(np.flatnonzero(game.leader.values), game.rewarded)
    columns = np.r_[game.rewarded, valued]

    def counts(at: Floats, known: Floats | None) -> Floats:
        if known is not None and len(known) == len(columns):
            return game.crowd * np.asarray(known)
        crowd = Crowd(game, at, resolve(sampler).fastest(), seed)
        moments = np.array([each.moments[columns] for each in crowd.estimates()])
        return game.crowd * crowd.shares @ moments

    fit = fit_report(game)
    uncertainty = fit.uncertainty
    if uncertainty and not fit.reward_weight_interval:
        uncertainty = uncertainty.model_copy(update={"response": _GUESSED_RESPONSE})
    visits = Visits(
        game.crowd,
        before=counts(game.rewards.present, present_rates),
        after=counts(posted, rates),
        pairs=game.graph.pairs[columns[size:] - size],
        uncertainty=uncertainty,
    )
    earns = sparse.csr_array(game.rewards.theta, copy=True)
    earns.resize(len(posted), len(columns))
    values = game.leader.values[columns]
    return Forecast(game.crowd, fit.visitors, fit.periods, game, posted, visits, earns, values)
