"""The penalised likelihood of a crowd: a finite mixture of logit models over sets.

A visitor of type t, in a period with rewards r, chooses the set x with probability proportional to

    exp((utilities_t + weight_t multipliers r + level) . x + couplings . pairs(x))

A *point* holds each type's own parameters. *Coordinates* hold what the types share and how each
departs from it, with a site's utility taken at its mean reward and with the other sites at their
mean rates. A change in a coupling or the weight then leaves visit rates nearly alone, which speeds
the descent, and sites with many partners and with none can lean on the same features.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax, logit, softmax

from qrgame.learning.data import Data, summing
from qrgame.learning.priors import VAGUE, SitePrior
from qrgame.learning.sums import Family, Parameters, Totals
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.deadline import check_deadline

_PRIOR_DEVIATIONS = {
    "weight": VAGUE,
    "levels": 1.0,
    "intercepts": 2.0,
    "responses": 1.0,
    "prevalence": 3.0,
}
"""In log-odds, with rewards in the frame's unit: wide enough to bind only where data are scarce."""
_TASTE_SCALE = 0.7
_TASTE_DEGREES = 2
"""Most tastes are slight and a few are strong, so their prior is Student's t."""


class Form(NamedTuple):
    """Which model is fitted."""

    family: Family
    given_size: bool = False
    types: int = 1
    tastes: bool = False
    """Whether each type has its own taste for each site."""
    responses: bool = False
    """Whether each type has its own reward weight."""
    lasting: bool = False
    """Whether a visitor keeps one type throughout."""
    ridge: float = 0.0

    @property
    def name(self) -> str:
        if len(self.family.graph.pairs):
            return "coupled"
        if self.given_size:
            return "given-size"
        return "types" if self.types > 1 else "independent"


class Point(NamedTuple):
    utilities: Floats
    """Types by sites, with no rewards."""
    weights: Floats
    levels: Floats
    couplings: Floats
    prevalence: Floats
    """The types' log-odds, and below them their slopes in how active a visitor is."""

    def parameters(self, data: Data) -> Parameters:
        """Of each type in each scheme, a scheme at a time."""
        shared = self.levels[data.levels, None] + data.closures
        fields = self.utilities + self.weights[:, None] * data.felt[:, None] + shared[:, None]
        return Parameters(fields.reshape(-1, data.frame.size), self.couplings)

    def of_types(self, types: Ints) -> "Point":
        return self._replace(
            utilities=self.utilities[types],
            weights=self.weights[types],
            prevalence=self.prevalence[:, types],
        )

    def at_level(self, level: float) -> "Point":
        return self._replace(levels=np.full(len(self.levels), level))

    def log_chances(self, data: Data, form: Form, log_partitions: Floats) -> Floats:
        """Of each set, for each type."""
        logs = log_partitions.reshape(len(data.levels), form.types, -1)
        shared = self.levels[data.set_levels] * data.sizes
        if len(self.couplings):
            couplings = form.family.upper_triangle(self.couplings)
            shared = shared + (data.visits * (data.visits @ couplings)).sum(axis=1)
        own = data.visits @ self.utilities.T + np.outer(data.earned(data.felt), self.weights)
        return own + shared[:, None] - logs[data.schemes, :, data.sizes * form.given_size]


class Coordinates(NamedTuple):
    sites: Floats
    weight: Floats
    levels: Floats
    couplings: Floats
    intercepts: Floats
    """How much more each type visits. It, `responses` and `tastes` are random effects."""
    responses: Floats
    prevalence: Floats
    tastes: Floats

    def flat(self) -> Floats:
        return np.concatenate(self, axis=None)


class Groups:
    """The sets that must be of one type, summed: all that the likelihood needs of the data."""

    def __init__(self, data: Data, form: Form) -> None:
        self.labels = data.clusters if form.lasting else np.arange(len(data))
        if form.types == 1:
            self.labels = np.zeros(len(data), dtype=np.int64)
        members = summing(self.labels)
        self.visits = members @ data.visits
        self.by_site = self.visits.T.tocsr()
        self.earned = members @ data.earned(data.felt)
        self.columns = data.frame.largest + 1 if form.given_size else 1
        cells = data.schemes * self.columns + data.sizes * form.given_size
        self.by_cell = summing(cells, len(data.levels) * self.columns) @ members.T
        """A cell is a scheme and, where sizes are given, a size."""
        self.cells = self.by_cell.T.tocsr()
        activity = np.log((members @ data.sizes + 1) / (members.sum(axis=1) + 1))
        # Where sizes are not given, they are what the types have to explain.
        activity = (activity - activity.mean()) * form.given_size
        self.design = np.column_stack([np.ones(len(activity)), activity])
        if not form.given_size:
            self.design = np.array([[1.0, 0.0]])


def _log_shares(logs: Floats) -> Floats:
    """Of each row. NumPy reduces short rows several times faster if they are stored by column."""
    return log_softmax(np.asfortranarray(logs), axis=1)


class Likelihood:
    def __init__(
        self, data: Data, prior: SitePrior, form: Form, start: Point | None = None
    ) -> None:
        self.data = data
        self.prior = prior
        self.form = form
        self.groups = Groups(data, form)
        self.cells_evaluated = 0
        """A count of the work that `loss` has done."""
        frame = data.frame
        pairs = form.family.graph.pairs
        levels = data.levels.max() + 1
        self._level_visits = np.bincount(data.set_levels, data.sizes, levels)
        self._by_level = summing(data.levels)
        self._pair_visits = np.zeros(0)
        if len(pairs):
            self._pair_visits = (data.visits.T @ data.visits)[tuple(pairs.T)]
        self._mean_rewards = data.multipliers * frame.mean_rewards / (frame.reward_unit or np.inf)
        # Types with the same tastes agree where rewards are nearest to zero.
        self._least_rewards = np.clip(0, data.felt.min(axis=0), data.felt.max(axis=0))
        self._partner_rates = frame.rates[pairs[:, ::-1]]
        self._zero = Coordinates(
            sites=np.zeros(frame.size),
            weight=np.zeros(1),
            levels=np.zeros(levels),
            couplings=np.zeros(len(pairs)),
            intercepts=np.zeros(form.types),
            responses=np.zeros(form.types),
            prevalence=np.zeros((2, form.types)),
            tastes=np.zeros((form.types, frame.size)),
        )
        self._ends = np.cumsum([0, *(block.size for block in self._zero)]).tolist()
        several = form.types > 1
        self._free = self.filled(
            sites=True,
            weight=bool(frame.reward_unit),
            levels=not form.given_size,
            couplings=True,
            intercepts=several and not form.given_size,
            responses=several and form.responses,
            prevalence=several,
            tastes=several and form.tastes,
        )
        self.start = self.filled(sites=logit(frame.rates)) if start is None else self.nearest(start)
        # This is one EM step for the Student prior.
        spread = _TASTE_DEGREES * _TASTE_SCALE**2 + self.split(self.start).tastes ** 2
        precisions = self.filled(
            tastes=(_TASTE_DEGREES + 1) / spread,
            **{name: deviation**-2 for name, deviation in _PRIOR_DEVIATIONS.items()},
        )
        # A habit repeats its evidence. Unless the prior weighs as much, it passes for a type that
        # is set in its ways, which takes a larger reward weight to move.
        if several and frame.reward_unit and not form.lasting:
            precisions *= data.dependence
        self.precisions = precisions + self.filled(couplings=form.ridge)

    def filled(self, **blocks: ArrayLike) -> Floats:
        """Flat coordinates, from a number or an array for each block that is not zero."""
        given = {name: getattr(self._zero, name) + value for name, value in blocks.items()}
        return self._zero._replace(**given).flat()

    def split(self, flat: Floats) -> Coordinates:
        blocks = zip(self._ends, self._ends[1:], self._zero, strict=False)
        return Coordinates(*(flat[start:end].reshape(like.shape) for start, end, like in blocks))

    def nearest(self, point: Point) -> Floats:
        """The coordinates of this point, or of the nearest that the form allows."""
        weight = point.weights.mean()
        flat = self._free * self.filled(
            weight=weight,
            levels=point.levels,
            couplings=point.couplings,
            responses=point.weights - weight,
            prevalence=point.prevalence,
        )
        left = point.utilities - self.point(flat).utilities
        sites = softmax(point.prevalence[0]) @ left
        intercepts = (left - sites).mean(axis=1)
        tastes = left - sites - intercepts[:, None]
        return flat + self._free * self.filled(sites=sites, intercepts=intercepts, tastes=tastes)

    def point(self, flat: Floats) -> Point:
        at = self.split(flat)
        graph = self.form.family.graph
        lent = (at.couplings[:, None] * self._partner_rates).ravel()
        shared = at.sites - at.weight * self._mean_rewards
        shared -= np.bincount(graph.pairs.ravel(), lent, graph.size)
        own = at.tastes + at.intercepts[:, None] - at.responses[:, None] * self._least_rewards
        return Point(shared + own, at.weight + at.responses, at.levels, at.couplings, at.prevalence)

    def _chain_rule(self, slope: Point) -> Floats:
        """A gradient in the point, as one in the coordinates."""
        sites = slope.utilities.sum(axis=0)
        lent = sites[self.form.family.graph.pairs] * self._partner_rates
        return Coordinates(
            sites=sites,
            weight=slope.weights.sum(keepdims=True) - sites @ self._mean_rewards,
            levels=slope.levels,
            couplings=slope.couplings - lent.sum(axis=1),
            intercepts=slope.utilities.sum(axis=1),
            responses=slope.weights - slope.utilities @ self._least_rewards,
            prevalence=slope.prevalence,
            tastes=slope.utilities,
        ).flat()

    def log_prior(self, point: Point) -> Floats:
        """Each group's log-chance of each type, before its sets are seen."""
        return _log_shares(self.groups.design @ point.prevalence)

    def classify(
        self, point: Point, log_partitions: Floats, log_prior: Floats
    ) -> tuple[float, Floats]:
        """The log-likelihood, and each group's chance of each type given its sets."""
        groups = self.groups
        by_type = log_partitions.reshape(len(self.data.levels), self.form.types, -1)
        by_cell = by_type.transpose(0, 2, 1).reshape(-1, self.form.types)
        joint = groups.visits @ point.utilities.T - groups.cells @ by_cell
        joint += np.outer(groups.earned, point.weights) + log_prior
        posterior = _log_shares(joint)
        shared = point.levels @ self._level_visits + point.couplings @ self._pair_visits
        return shared + np.sum(joint[:, 0] - posterior[:, 0]), np.exp(posterior)

    def counts(self, posterior: Floats) -> Floats:
        """Of the sets, by scheme, type and column."""
        shape = len(self.data.levels), self.groups.columns, self.form.types
        return (self.groups.by_cell @ posterior).reshape(shape).transpose(0, 2, 1)

    def loss(
        self, flat: Floats, sums: Callable[[Parameters], Totals], known: Floats | None = None
    ) -> tuple[float, Floats, float]:
        """Minus the penalised log-likelihood, its gradient, and what is left of the sample.

        With the groups' types `known`, the gradient is that of the likelihood given those.
        """
        check_deadline()
        data = self.data
        groups = self.groups
        point = self.point(flat)
        totals = sums(point.parameters(data))
        log_prior = self.log_prior(point)
        value, posterior = self.classify(point, totals.log_partitions, log_prior)
        self.cells_evaluated += totals.cells + posterior.size + flat.size
        if known is not None:
            posterior = known
        visits, pair_visits = totals.expected(self.counts(posterior).reshape(-1, groups.columns))
        visits = visits.reshape(len(data.levels), self.form.types, -1)
        surplus = np.exp(log_prior) - posterior
        if len(groups.design) == 1:
            surplus = surplus.sum(axis=0, keepdims=True)
        slope = Point(
            utilities=visits.sum(axis=0) - (groups.by_site @ posterior).T,
            weights=np.einsum("sti,si->t", visits, data.felt) - groups.earned @ posterior,
            levels=self._by_level @ visits.sum(axis=(1, 2)) - self._level_visits,
            couplings=pair_visits - self._pair_visits,
            prevalence=groups.design.T @ surplus,
        )
        pull = self.pull(flat)
        gradient = self._free * (self._chain_rule(slope) + pull)
        return float(pull @ flat / 2 - value), gradient, totals.effective

    def pull(self, flat: Floats) -> Floats:
        """The gradient of the penalty."""
        pull = self.precisions * flat
        size = self.data.frame.size
        pull[:size] = self.prior.precision_times(flat[:size])
        return pull

    def scales(self, posterior: Floats) -> Floats:
        """Each coordinate's rough standard error, or zero if it is held fixed."""
        data = self.data
        rates = data.frame.rates
        spread = rates * (1 - rates)
        sets = self.counts(posterior).sum(axis=(0, 2))
        visits = (self.groups.by_site @ posterior).T + rates
        own = visits * (1 - visits / (sets[:, None] + 1))
        squares = len(posterior) * (self.groups.design**2).mean(axis=0)
        information = self.filled(
            sites=len(data) * spread + self.prior.precisions,
            weight=data.counts @ (data.felt - self._mean_rewards) ** 2 @ spread,
            levels=np.bincount(data.levels, data.counts) * spread.sum(),
            couplings=len(data) * spread[self.form.family.graph.pairs].prod(axis=1),
            intercepts=own.sum(axis=1),
            responses=own @ (data.counts @ (data.felt - self._least_rewards) ** 2) / len(data),
            prevalence=np.outer(squares, sets) / len(data) / 2,
            tastes=own,
        )
        return self._free * (information + self.precisions + 1e-9) ** -0.5
