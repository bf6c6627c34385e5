"""The one loop over the types of follower: it samples each, reweights it, and averages.

A crowd is a mixture, P(x) = sum over types t of share_t exp(u_t(x)) / Z_t. `Crowd` asks a sampler
about each type under given rewards. `CrowdEstimate` carries those answers to nearby rewards, as a
`Response` with a row for each group of types that have the same reward weights.

Each trip or size of a type has a Z of its own. A sampler that can answers for all of them in one
pass; for any other, each becomes a type by itself.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.followers.incentives import Incentives
from qrgame.game.choice import ChoiceModel
from qrgame.game.followers import Follower
from qrgame.game.game import Game
from qrgame.game.labels import is_a, label
from qrgame.results import ProvenanceLog
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline, time_limit
from qrgame.runtime.errors import InputError, NoAllowedSet, OutOfReach
from qrgame.runtime.seeds import stream
from qrgame.runtime.threads import one_blas_thread
from qrgame.samplers.base import Estimate, Sampler
from qrgame.samplers.reduction import reduced, restored
from qrgame.samplers.reweighting import Reweighted, covariance_product
from qrgame.samplers.selection import Selector, resolve

EFFORT = 16384
"""The default: it puts a rate's standard error below 0.004."""
MAX_EFFORT = 1 << 22
_LEAST_EFFORT = 256
"""Even the rarest type gets this much, so that its replicates can show an error."""
_NUDGE = 1e-6
"""The step, in utility, of the finite difference that gives an exact covariance product."""
_FAR_OFF = 4.0
"""A step that promises this much would leave too few of the sets with any weight."""
_NO_DRAWS = np.random.default_rng(0)


class Response(NamedTuple):
    """What followers do under some rewards: one type, or a row for each group."""

    log_partition: Floats
    """Where the sampler gives none, it is counted from the rewards that were sampled."""
    moments: Floats
    """Of the statistics at `Incentives.columns`."""
    covariance: Callable[[Floats], Floats]
    """Their covariance matrix within a type, times a vector: the derivative of `moments`."""
    resolution: float = 0.0
    """A rate below this may have gone unseen."""
    effective: float = 1.0
    """The effective sample size, as a share of what it is where the sample was drawn."""


class Crowd:
    """A game's followers under given rewards, or a bare model; and how to sample them.

    Every public call makes one, so its arguments are checked here.
    """

    def __init__(
        self, game: Any, rewards: object, sampler: str | Sampler, seed: int, effort: int = EFFORT
    ) -> None:
        self.game = game
        self.types: tuple[Follower, ...]
        if isinstance(game, Game):
            self.rewards = game.rewards.present if rewards is None else game.rewards.flat(rewards)
            self.sites = game.sites
            self.types = game.types
            self.constraints = game.constraints
        elif rewards is not None:
            raise InputError("rewards: a bare model has no reward weight, so it takes none")
        else:
            self.sites, model = _bare(game)
            self.types = (Follower("follower", 1.0, None, model),)
            self.constraints = model.constraints
        cases = sum(len(each.model.constraints.cases.shares) for each in self.types)
        self.selector = replace(resolve(sampler), types=cases)
        stream(seed)  # it refuses a bad one
        self.seed = seed
        self.purpose: tuple[int, ...] = ()
        """Crowds with different purposes draw independently."""
        self.effort = whole(effort, "effort", 2, MAX_EFFORT)
        self.provenance = ProvenanceLog()

    def using(self, selector: Selector) -> "Crowd":
        """A copy, with this selector and an account of its own."""
        crowd = copy.copy(self)
        for cached in "followers", "models", "groups", "mix":
            vars(crowd).pop(cached, None)
        crowd.selector = selector
        crowd.provenance = ProvenanceLog()
        return crowd

    def under(self, rewards: Floats, effort: int, purpose: tuple[int, ...]) -> "Crowd":
        crowd = self.using(self.selector)
        crowd.rewards = rewards
        crowd.effort = effort
        crowd.purpose = purpose
        return crowd

    def with_rationality(self, factor: float) -> "Crowd":
        """With every utility times `factor`. Below 1 the followers choose more noisily."""
        crowd = self.using(self.selector)
        crowd.types = tuple(
            replace(
                each,
                model=each.model.with_parameters(factor * each.model.parameters),
                reward_weight=factor * self.game.reward_weight(each),
            )
            for each in self.types
        )
        crowd.incentives = Incentives(self.game, crowd.types)
        return crowd

    def by_case(self) -> "Crowd":
        """A copy with a follower for each trip and size, for questions that need each one's Z."""
        crowd = self.using(self.selector)
        if isinstance(self.game, Game):
            crowd.followers = tuple(case for each in self.types for case in self.game.by_case(each))
        return crowd

    @cached_property
    def followers(self) -> tuple[Follower, ...]:
        """Those that the sampler is asked about: whole types where it can take them."""
        return tuple(case for each in self.types for case in self._as_sampled(each))

    def _as_sampled(self, follower: Follower) -> tuple[Follower, ...]:
        if follower.model.constraints.mixed and isinstance(self.game, Game):
            try:
                self.selector.cost(self.game.response(follower, self.rewards), stream(self.seed))
            except OutOfReach:
                return self.game.by_case(follower)
        return (follower,)

    @property
    def shares(self) -> Floats:
        return np.array([each.share for each in self.followers])

    @cached_property
    def groups(self) -> Ints:
        return self.incentives.groups(self.followers)

    @cached_property
    def mix(self) -> Floats:
        """Groups by followers: it turns the followers' figures into the groups' means."""
        shares = self.incentives.shares
        return np.eye(len(shares))[:, self.groups] * self.shares / shares[:, None]

    @cached_property
    def models(self) -> list[ChoiceModel]:
        if not isinstance(self.game, Game):
            return [each.model for each in self.followers]
        return [self.game.response(each, self.rewards) for each in self.followers]

    @cached_property
    def incentives(self) -> Incentives:
        return Incentives(self.game, self.types)

    @property
    def mean_parameters(self) -> Floats:
        """With no rewards posted."""
        return np.sum([each.share * each.model.parameters for each in self.types], axis=0)

    def cost(self) -> float:
        """The predicted seconds of `estimates`, from counts of operations."""
        return sum(self.selector.cost(model, stream(self.seed)) for model in self.models)

    def estimate(self, number: int, model: ChoiceModel, normalise: bool = True) -> Estimate:
        """Types split the effort by share, which leaves their mean as good as the whole."""
        share = self.followers[number].share
        effort = max(round(self.effort * share), min(self.effort, _LEAST_EFFORT))
        rng = stream(self.seed, *self.purpose, number)
        with _asking(model):
            found = self.selector.estimate(model, effort, rng, normalise=normalise)
        self.provenance.enter(found)
        return found

    def estimates(self, normalise: bool = True) -> list[Estimate]:
        return [self.estimate(number, model, normalise) for number, model in enumerate(self.models)]

    def measure(self, normalise: bool = True) -> "CrowdEstimate":
        return CrowdEstimate(self, self.estimates(normalise))

    def draw(self, count: int, rng: Generator) -> Sets:
        types = rng.choice(len(self.shares), size=count, p=self.shares)
        sets = np.empty((count, len(self.sites)), dtype=bool)
        for number in np.unique(types):
            own = types == number
            with _asking(self.models[number]):
                draws = self.selector.draw(self.models[number], int(own.sum()), rng)
            self.provenance.enter(draws)
            sets[own] = draws.sets
        return sets

    def mean(self, values: Any, errors: Any) -> tuple[Floats, Floats]:
        """Over the types, whose errors are independent. NaN stands for unknown."""
        mean = self.shares @ np.array(values, dtype=float)
        error = np.sqrt(self.shares**2 @ np.array(errors, dtype=float) ** 2)
        return mean, np.where(np.isnan(mean), np.nan, error)

    def summary(self) -> dict[str, Any]:
        """The fields of a Result."""
        return self.provenance.summary() | {"sites": self.sites}


@dataclass(frozen=True, eq=False)
class CrowdEstimate:
    """The crowd's response at the rewards where it was sampled, how sure that is, and nearby."""

    crowd: Crowd
    _estimates: list[Estimate]
    _products: dict[bytes, tuple[Floats, Floats]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """What is cached holds closures, which do not pickle."""
        return CrowdEstimate, (self.crowd, self._estimates)

    @property
    def provenance(self) -> ProvenanceLog:
        return self.crowd.provenance

    @property
    def centre(self) -> Response:
        """Its covariance is the sharpest that the samples allow, and may be dear."""
        return Response(*self._means, lambda v: self._product(v)[0], self.resolutions.max())

    def covariance_errors(self, vector: Floats) -> Floats:
        """The standard errors of `centre.covariance(vector)`."""
        return np.sqrt(self._product(vector)[1])

    @cached_property
    def log_partition_errors(self) -> Floats:
        """For each group. It is infinite where log Z or its error is not known."""
        errors = [
            np.nan if each.log_partition is None else each.log_partition_error
            for each in self._estimates
        ]
        pooled = np.sqrt(self.crowd.mix**2 @ np.square(errors))
        return np.where(np.isnan(pooled), np.inf, pooled)

    @cached_property
    def normalised(self) -> bool:
        """Whether log Z is known."""
        return all(each.log_partition is not None for each in self._estimates)

    @cached_property
    def resolutions(self) -> Floats:
        """For each group, about the probability of the rarest event that its sample would show."""
        return self.crowd.mix @ [each.resolution for each in self._estimates]

    @cached_property
    def replicates(self) -> Floats:
        """Independent copies of `centre.moments`, whose mean would have that figure's error."""
        incentives = self.crowd.incentives
        counts = [len(each.replicates) for each in self._estimates]
        count = min((each for each in counts if each > 1), default=1)
        copies = np.tile(self.centre.moments, (count, 1, 1))
        for number, group in enumerate(self.crowd.groups):
            own = self._estimates[number].replicates[:count, incentives.columns]
            weight = self.crowd.mix[group, number] * np.sqrt(count / counts[number])
            copies[:, group] += weight * (own - own.mean(axis=0))
        return copies

    def figures(self) -> dict[str, Floats]:
        """The whole crowd's log Z and visit rates, with their errors. NaN stands for unknown."""
        crowd = self.crowd
        log_z, log_z_error = crowd.mean(
            [each.log_partition for each in self._estimates],
            [each.log_partition_error for each in self._estimates],
        )
        rates, rate_errors = crowd.mean(
            [each.visit_rates for each in self._estimates],
            [each.moment_errors[: len(crowd.sites)] for each in self._estimates],
        )
        return {
            "log_partition": log_z,
            "log_partition_error": log_z_error,
            "visit_rates": rates.clip(0, 1),
            "visit_rate_errors": rate_errors,
        }

    def nearby(self, promise: float | None = None) -> Callable[[Floats], Response]:
        """The response as a function of the rewards. A type with no sample is computed again.

        With a `promise`, the gain that the caller expects of its steps, samples are stretched to
        reach that far, at a cost in accuracy that the next sample will show.
        """
        incentives = self.crowd.incentives
        mix = self.crowd.mix
        groups = self.crowd.groups
        types = [self._follow(each, promise) for each in self._estimates]
        centre = self.crowd.rewards
        resolution = self.resolutions.max()

        @lru_cache(maxsize=1)  # a value, a payout and a report often ask about the same point
        def respond(rewards: bytes) -> Response:
            changes = incentives.spread(incentives.weights * (np.frombuffer(rewards) - centre))
            parts = [own(changes[k]) for own, k in zip(types, groups, strict=True)]
            return Response(
                mix @ [each.log_partition for each in parts],
                mix @ [each.moments for each in parts],
                lambda vector: mix @ [each.covariance(vector) for each in parts],
                resolution,
                effective=min(each.effective for each in parts),
            )

        return lambda rewards: respond(rewards.astype(float).tobytes())

    @cached_property
    def _means(self) -> tuple[Floats, Floats]:
        logs = [each.log_partition or 0.0 for each in self._estimates]
        moments = [each.moments[self.crowd.incentives.columns] for each in self._estimates]
        return self.crowd.mix @ logs, self.crowd.mix @ moments

    def _product(self, vector: Floats) -> tuple[Floats, Floats]:
        """Each group's covariance matrix times the vector, and the variance of that."""
        incentives = self.crowd.incentives
        if (key := vector.tobytes()) not in self._products:
            parts = [
                (_recomputed(self.crowd, each, 0 * vector).covariance(vector), 0 * vector)
                if each.sets is None
                else covariance_product(each, incentives.columns, vector)
                for each in self._estimates
            ]
            products, variances = zip(*parts, strict=True)
            self._products[key] = self.crowd.mix @ products, self.crowd.mix**2 @ variances
        return self._products[key]

    def _follow(self, estimate: Estimate, promise: float | None) -> Callable[[Floats], Response]:
        """One type's response, as a function of the change in its parameters."""
        if estimate.sets is None:
            return partial(_recomputed, self.crowd, estimate)
        sample = Reweighted(estimate, self.crowd.incentives.columns, _stretch(estimate, promise))

        def reweighted(change: Floats) -> Response:
            near = sample(change)
            log_z = (estimate.log_partition or 0.0) + near.log_partition_change
            return Response(log_z, near.moments, near.covariance, effective=float(near.effective))

        return reweighted


@contextmanager
def _asking(model: ChoiceModel) -> Iterator[None]:
    """Whichever sampler finds that a trip or a size allows no set, the error names it."""
    check_deadline()
    constraints = model.constraints
    try:
        yield
    except NoAllowedSet:
        if constraints.mixed or (constraints.route is None and constraints.cases.sizes is None):
            raise
        raise constraints.no_set() from None


def _recomputed(crowd: Crowd, estimate: Estimate, change: Floats) -> Response:
    columns = crowd.incentives.columns
    sampler = crowd.selector.samplers[estimate.sampler]

    def after(change: Floats) -> Estimate:
        if not change.any():
            return estimate
        parameters = estimate.model.parameters.copy()
        parameters[columns] += change
        model = estimate.model.with_parameters(parameters)
        return restored(model, sampler.estimate(reduced(model), 1, _NO_DRAWS, normalise=True))

    def covariance(vector: Floats) -> Floats:
        step = _NUDGE / (np.abs(vector).max() or 1)
        return (after(change + step * vector).moments[columns] - moments) / step

    here = after(change)
    moments = here.moments[columns]
    return Response(np.array(here.log_partition or 0.0), moments, covariance)


def _stretch(estimate: Estimate, promise: float | None) -> float:
    """It grows with the sites in play. Far from the end, weak couplings are dropped."""
    if estimate.peaked or promise is None:
        return 1.0
    in_play = np.abs(estimate.visit_rates * (1 - estimate.visit_rates)).sum()
    stretch = max(float(np.sqrt(in_play)) / 2, 1.0)
    weakly_coupled = estimate.delta == 1 and not estimate.model.constraints
    return np.inf if weakly_coupled and promise > _FAR_OFF * stretch**2 else stretch


@contextmanager
def within(seconds: float | None) -> Iterator[None]:
    """The context of a public call: its time limit, and one thread for matrix products."""
    if seconds is not None and not (isinstance(seconds, Real) and seconds > 0):
        raise InputError(f"time_limit: must be a number of seconds above 0, not {seconds!r}")
    with time_limit(seconds), one_blas_thread():
        yield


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
    return game.sites, replace(game.types[0].model, offset=offset)
