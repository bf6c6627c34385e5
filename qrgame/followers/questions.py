"""The crowd's choice beyond its visit rates: draws, pairs of sites, and whole sets.

A set's probability is the sum over types t of share_t exp(u_t(x)) / Z_t.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qrgame.followers.crowd import EFFORT, Crowd, whole, within
from qrgame.game.choice import ONE_CASE, ChoiceModel
from qrgame.game.game import Game
from qrgame.game.keys import Model, RewardsLike
from qrgame.game.labels import read_sets
from qrgame.oracle.queries import Oracle
from qrgame.results import Result, ResultTable
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.runtime.numerics import UNSEEN
from qrgame.runtime.seeds import stream
from qrgame.samplers import xor
from qrgame.samplers.base import Estimate, Sampler
from qrgame.samplers.envelope import top
from qrgame.samplers.exact import ExactSampler

MAX_SAMPLE_CELLS = 500_000_000
MAX_SITES_IN_PAIRS = 3000
MAX_LIKELIEST = 10_000
_EXACT_SECONDS = 10.0
"""Past this prediction, `fastest` counts pairs in draws."""
_LEAST_RATE = 1e-300
"""Its inverse is still a float."""
_DRAWS_AT_ONCE = 16384
_ANY_SIZE = -1
_TIE = 1e-9
_DEEPER = 4
"""Each time that a type is asked again, it lists this many times as many sets."""
_SPARSE_PAIRS_A_SITE = 8
_SOLVER_SECONDS_A_SET = 0.05
"""About, on sparse couplings. The envelope gets no longer than the solver would need."""
_DENSE_SECONDS = 120.0
"""On dense couplings the solver is a hundred times slower, so the envelope gets long."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PairRates(Result):
    """What `pair_rates` returns. Each array is sites by sites, and is a table of the same name."""

    pair_rates: Floats
    """The probability that a set holds both sites. The diagonal holds the visit rates."""
    pair_rate_errors: Floats | None
    """One standard error; None from a heuristic."""
    covariance: Floats
    """Of the visits of a follower of unknown type, so it includes how the types differ."""

    def _tables(self) -> dict[str, ResultTable]:
        arrays = {k: v for k, v in self._figures().items() if isinstance(v, np.ndarray)}
        return {
            name: ResultTable.of(array, self.sites, self.sites) for name, array in arrays.items()
        }


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SetProbabilities(Result):
    """What `log_probability` and `likeliest` return."""

    sets: Sets = field(repr=False)
    """Booleans, with a row for each set and a column for each site."""
    log_probability: Floats
    """Minus infinity for a set that is not allowed."""
    log_probability_errors: Floats
    """One standard error, which comes from log Z. NaN if it is unknown."""

    @property
    def names(self) -> list[tuple[str, ...]]:
        """Each set as the names of its sites."""
        return [tuple(self.sites[k] for k in np.flatnonzero(row).tolist()) for row in self.sets]

    def _figures(self) -> dict[str, Any]:
        return super()._figures() | {"sets": self.names}

    def _tables(self) -> dict[str, ResultTable]:
        columns = {k: v for k, v in self._figures().items() if isinstance(v, np.ndarray | list)}
        return {"sets": ResultTable(range(len(self.sets)), columns)}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Sample(Result):
    """What `sample` returns."""

    sets: Sets = field(repr=False)
    """Booleans, with a row for each set and a column for each site."""

    def _tables(self) -> dict[str, ResultTable]:
        return {"sets": ResultTable.of(self.sets, self.sites)}


def sample(
    game: Game | Model,
    count: int,
    rewards: RewardsLike | None = None,
    *,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    time_limit: float | None = None,
) -> Sample:
    """Draw `count` sets as the crowd would, at the present rewards by default."""
    crowd = Crowd(game, rewards, sampler, seed)
    count = whole(count, "count", 1, MAX_SAMPLE_CELLS // max(len(crowd.sites), 50))
    with within(time_limit):
        sets = crowd.draw(count, stream(seed))
    return Sample(**crowd.summary(), sets=sets)


def pair_rates(
    game: Game | Model,
    rewards: RewardsLike | None = None,
    *,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    effort: int = EFFORT,
    time_limit: float | None = None,
) -> PairRates:
    """How often each two sites are visited together, and their covariance, at up to 3,000 sites.

    Exact inference takes a pass for each site and type. Where that would take over ten seconds and
    you have not named "exact", and with any other sampler, pairs are counted in `effort` draws.
    """
    crowd = Crowd(game, rewards, sampler, seed, effort)
    if len(crowd.sites) > MAX_SITES_IN_PAIRS:
        raise InputError(f"pair_rates: takes up to {MAX_SITES_IN_PAIRS:,} sites; use `sample`")
    with within(time_limit):
        if _soon_exact(cases := crowd.by_case()):
            crowd = cases
            rates = _exact_pairs(crowd)
            errors = np.zeros_like(rates)
        else:
            rates, errors = _counted_pairs(crowd)
    return PairRates(
        **crowd.summary(),
        pair_rates=rates,
        pair_rate_errors=None if crowd.provenance.guarantee == "heuristic" else errors,
        covariance=rates - np.outer(rates.diagonal(), rates.diagonal()),
    )


def _soon_exact(crowd: Crowd) -> bool:
    selector = crowd.selector
    rng = stream(crowd.seed)
    chosen = (selector.choose(model, rng).sampler for model in crowd.models)
    if not all(isinstance(each, ExactSampler) for each in chosen):
        return False
    named = not selector.candidates
    return named or len(crowd.sites) * crowd.cost() < _EXACT_SECONDS


def _exact_pairs(crowd: Crowd) -> Floats:
    """From visit rates alone, which keeps the graph and the constraints, and so the plan.

    With site i's odds times 1 + 1 / p_i, each p_j becomes (p_j + p_ij / p_i) / 2.
    """
    rates = np.zeros((len(crowd.sites),) * 2)
    for number, (share, model) in enumerate(zip(crowd.shares, crowd.models, strict=True)):
        alone = crowd.estimate(number, model).visit_rates
        pairs = np.zeros_like(rates)
        for site in np.flatnonzero(alone > _LEAST_RATE):
            parameters = model.parameters.copy()
            parameters[site] += np.log1p(1 / alone[site])
            tilted = crowd.estimate(number, model.with_parameters(parameters)).visit_rates
            pairs[site] = alone[site] * (2 * tilted - alone)
        pairs = ((pairs + pairs.T) / 2).clip(0, np.minimum.outer(alone, alone))
        np.fill_diagonal(pairs, alone)
        rates += share * pairs
    return rates


def _counted_pairs(crowd: Crowd) -> tuple[Floats, Floats]:
    """The rates in `effort` draws, and their standard errors."""
    rates = np.zeros((len(crowd.sites),) * 2)
    for done in range(0, crowd.effort, _DRAWS_AT_ONCE):
        count = min(_DRAWS_AT_ONCE, crowd.effort - done)
        sets = crowd.draw(count, stream(crowd.seed, done)).astype(np.float32)
        rates += sets.T @ sets
    rates /= crowd.effort
    crowd.provenance.weaken("bounded")
    return rates, np.hypot(np.sqrt(rates * (1 - rates) / crowd.effort), UNSEEN / 2 / crowd.effort)


def log_probability(
    game: Game | Model,
    sets: Iterable[Any],
    rewards: RewardsLike | None = None,
    *,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    effort: int = EFFORT,
    time_limit: float | None = None,
) -> SetProbabilities:
    """The log-probability that a follower from the crowd chooses each of these sets.

    Give rows of booleans or of 0 and 1, a DataFrame with a column for each site, or a list of
    collections of site names.
    """
    crowd = Crowd(game, rewards, sampler, seed, effort).by_case()
    chosen = read_sets(sets, crowd.sites)
    with within(time_limit):
        logs, errors = _mixture(crowd, _normalised(crowd), chosen)
        if crowd.models[0].constraints.custom is not None:
            block = replace(crowd.constraints, route=None, cases=ONE_CASE)
            oracle = Oracle(
                crowd.selector.oracle.solver, replace(crowd.models[0], constraints=block)
            )
            logs[~oracle.allow(chosen)] = -np.inf
            crowd.provenance.add(milp_solves=oracle.solves)
    return SetProbabilities(
        **crowd.summary(), sets=chosen, log_probability=logs, log_probability_errors=errors
    )


def likeliest(
    game: Game | Model,
    k: int = 10,
    rewards: RewardsLike | None = None,
    *,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    effort: int = EFFORT,
    time_limit: float | None = None,
) -> SetProbabilities:
    """The crowd's k likeliest sets, best first, or all the allowed sets if there are fewer.

    Each type's best sets are proved by the envelope, or else by the MILP solver. The sampler gives
    log Z, on which the probabilities rest, and with several types their order too.
    """
    crowd = Crowd(game, rewards, sampler, seed, effort).by_case()
    k = whole(k, "k", 1, MAX_LIKELIEST)
    with within(time_limit):
        estimates = _normalised(crowd)
        sets = _candidates(crowd, estimates, k)
        logs, errors = _mixture(crowd, estimates, sets)
    best = np.argsort(-logs, kind="stable")[:k]
    return SetProbabilities(
        **crowd.summary(),
        sets=sets[best],
        log_probability=logs[best],
        log_probability_errors=errors[best],
    )


def _candidates(crowd: Crowd, estimates: list[Estimate], k: int) -> Sets:
    """List more of the types' best sets until no other set can be among the crowd's best k.

    This is Fagin's threshold algorithm. A set has one size, so only that size's types, and those of
    any size, add to its probability.
    """
    models = crowd.models
    sizes = np.array([_given_size(model) for model in models])
    groups = [(sizes == size) | (sizes == _ANY_SIZE) for size in np.unique(sizes)]
    scales = np.log(crowd.shares) - np.array([each.log_partition for each in estimates])
    # The most that each type adds to the log-probability of a set that it has not listed.
    tails = scales + [_most_utility(model) for model in models]
    listed = [0] * len(models)
    sets = np.zeros((0, len(crowd.sites)), dtype=bool)
    while True:
        logs, _ = _mixture(crowd, estimates, sets)
        kth = np.sort(logs)[-k] if len(logs) >= k else -np.inf
        group = max(groups, key=lambda each: np.logaddexp.reduce(tails[each]))
        if kth >= np.logaddexp.reduce(tails[group]) - _TIE:
            return sets
        number = int(np.where(group, tails, -np.inf).argmax())
        listed[number] = max(k, _DEEPER * listed[number])
        if listed[number] > _DEEPER * MAX_LIKELIEST:
            raise OutOfReach("the types share too many likely sets to rank; ask for each alone")
        found = _best_sets(crowd, models[number], listed[number])
        sets = np.unique(np.r_[sets, found], axis=0)
        if len(found) < listed[number]:
            tails[number] = -np.inf
        else:
            tails[number] = scales[number] + models[number].utility(found[-1:])[0]


def _best_sets(crowd: Crowd, model: ChoiceModel, k: int) -> Sets:
    """Only the solver sees routes and custom constraints. It is good on sparse couplings too."""
    if model.constraints.route is None and model.constraints.custom is None:
        sparse = len(model.couplings) <= _SPARSE_PAIRS_A_SITE * model.size
        seconds = 1 + k * _SOLVER_SECONDS_A_SET if sparse else _DENSE_SECONDS
        with suppress(OutOfReach):
            return top.likeliest(model, k, most_seconds=seconds)
    sets, solves = xor.likeliest(model, k, crowd.selector.oracle.solver)
    crowd.provenance.add(milp_solves=solves)
    return sets


def _given_size(model: ChoiceModel) -> int:
    sizes = model.constraints.cases.sizes
    return _ANY_SIZE if sizes is None else int(sizes[0])


def _most_utility(model: ChoiceModel) -> float:
    size = _given_size(model)
    linear = model.linear.clip(0) if size == _ANY_SIZE else np.sort(model.linear)[::-1][:size]
    return float(model.offset + linear.sum() + model.couplings.clip(0).sum())


def _normalised(crowd: Crowd) -> list[Estimate]:
    estimates = crowd.estimates()
    if any(each.log_partition is None for each in estimates):
        raise InputError(f"sampler: {estimates[0].sampler!r} gives no log Z here; use 'fastest'")
    return estimates


def _mixture(crowd: Crowd, estimates: list[Estimate], sets: Sets) -> tuple[Floats, Floats]:
    """The sets' log-probabilities, and their standard errors.

    Each type's error in log Z counts by the chance that the set came from that type.
    """
    log_total = np.full(len(sets), -np.inf)
    log_variance = np.full(len(sets), -np.inf)
    for share, model, estimate in zip(crowd.shares, crowd.models, estimates, strict=True):
        check_deadline()
        logs = np.log(share) + model.utility(sets) - estimate.log_partition
        logs[~model.constraints.allow(sets)] = -np.inf
        log_total = np.logaddexp(log_total, logs)
        if estimate.log_partition_error != 0:
            with np.errstate(invalid="ignore"):  # an unknown error is NaN
                log_error = logs + np.log(estimate.log_partition_error)
                log_variance = np.logaddexp(log_variance, 2 * log_error)
    return log_total, np.exp(log_variance / 2 - np.where(np.isinf(log_total), 0, log_total))
