"""The crowd's choice beyond its visit rates: draws, pairs of sites, and whole sets."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qrgame.followers.crowd import Crowd, whole, within
from qrgame.game.choice import ONE_CASE, ChoiceModel
from qrgame.game.game import Game
from qrgame.game.keys import Model, RewardsLike
from qrgame.game.labels import read_sets
from qrgame.oracle.queries import Oracle, Solver
from qrgame.results import Result, Table
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.runtime.seeds import stream
from qrgame.samplers import xor
from qrgame.samplers.base import Estimate, Sampler

MAX_SAMPLE_CELLS = 500_000_000
MAX_SITES_IN_PAIRS = 3000
MAX_LIKELIEST = 10_000
_EXACT_SECONDS = 10.0
"""Past this prediction, `fastest` counts pairs in draws."""
_BATCH = 16384


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PairRates(Result):
    """What `pair_rates` returns. Each array is sites by sites, and is a table of the same name."""

    pair_rates: Floats
    """The probability that a set holds both sites. The diagonal holds the visit rates."""
    pair_rate_errors: Floats | None
    """One standard error; None from a heuristic."""
    covariance: Floats
    """Of the visits of a follower of unknown type, so it includes how the types differ."""

    def _tables(self) -> dict[str, Table]:
        arrays = {k: v for k, v in self._figures().items() if isinstance(v, np.ndarray)}
        return {name: Table.of(array, self.sites, self.sites) for name, array in arrays.items()}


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

    def _tables(self) -> dict[str, Table]:
        columns = {k: v for k, v in self._figures().items() if isinstance(v, np.ndarray | list)}
        return {"sets": Table(range(len(self.sets)), columns)}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Sample(Result):
    """What `sample` returns."""

    sets: Sets = field(repr=False)
    """Booleans, with a row for each set and a column for each site."""

    def _tables(self) -> dict[str, Table]:
        return {"sets": Table.of(self.sets, self.sites)}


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
    effort: int = 16384,
    time_limit: float | None = None,
) -> PairRates:
    """How often each two sites are visited together, and their covariance, at up to 3,000 sites.

    Exact inference takes up to a pass for each site and type. Where that would take over ten
    seconds and you have not named "exact", and with any other sampler, pairs are counted in
    `effort` draws.
    """
    crowd = Crowd(game, rewards, sampler, seed, effort)
    if (size := len(crowd.sites)) > MAX_SITES_IN_PAIRS:
        raise InputError(f"pair_rates: takes up to {MAX_SITES_IN_PAIRS:,} sites; use `sample`")
    rates, errors, effort = np.zeros((size, size)), np.zeros((size, size)), crowd.effort
    with within(time_limit):
        if _soon_exact(cases := crowd.by_case()):
            crowd = cases
            for number, share in enumerate(crowd.shares):
                rates += share * _exact_pairs(crowd, number)
        else:
            for done in range(0, effort, _BATCH):
                sets = crowd.draw(min(_BATCH, effort - done), stream(seed, done)).astype(np.float32)
                rates += (sets.T @ sets).astype(float) / effort
            errors = np.hypot(np.sqrt((rates * (1 - rates)).clip(0) / effort), 1.5 / effort)
            crowd.provenance.weaken("bounded")
    return PairRates(
        **crowd.summary(),
        pair_rates=rates,
        pair_rate_errors=None if crowd.provenance.guarantee == "heuristic" else errors,
        covariance=rates - np.outer(rates.diagonal(), rates.diagonal()),
    )


def _soon_exact(crowd: Crowd) -> bool:
    selector, rng = crowd.selector, stream(crowd.seed)
    if any(selector.choose(model, rng).sampler.name != "exact" for model in crowd.models):
        return False
    seconds = (len(_needing_a_pass(model)) * selector.cost(model, rng) for model in crowd.models)
    return selector.name == "exact" or sum(seconds) < _EXACT_SECONDS


def _exact_pairs(crowd: Crowd, number: int) -> Floats:
    """Pair rates from visit rates, which keeps the graph and constraints, and so the plan.

    If two sites can swap places in any set, (p_i - p_ij) / (p_j - p_ij) is exp(u_i - u_j). Any
    other site i takes a pass: with its odds times 1 + 1 / p_i, p_j becomes (p_j + p_ij / p_i) / 2.
    """
    model = crowd.models[number]
    alone = crowd.estimate(number, model).visit_rates
    with np.errstate(all="ignore"):
        pairs = alone + (alone - alone[:, None]) / np.expm1(model.linear[:, None] - model.linear)
    pairs = np.where(model.linear[:, None] > model.linear, pairs, pairs.T)
    for site in _needing_a_pass(model):
        pairs[site] = 0
        if alone[site] > 1e-300:
            parameters = model.parameters.copy()
            parameters[site] += np.log1p(1 / alone[site])
            tilted = crowd.estimate(number, model.with_parameters(parameters)).visit_rates
            pairs[site] = alone[site] * (2 * tilted - alone)
        pairs[:, site] = pairs[site]
    np.fill_diagonal(pairs, alone)
    return pairs.clip(0, np.minimum.outer(alone, alone))


def _needing_a_pass(model: ChoiceModel) -> Ints:
    """All sites but the most that can swap places, and whose utilities are not all but equal."""
    _, kinds = np.unique(model.constraints.weights.T, axis=0, return_inverse=True)
    free = (kinds == np.bincount(kinds).argmax()) & (model.constraints.route is None)
    free[model.graph.pairs[model.couplings != 0]] = False
    ranked = np.flatnonzero(free)[np.argsort(model.linear[free])]
    free[ranked[1:][np.diff(model.linear[ranked]) < 1e-4]] = False
    return np.flatnonzero(~free)


def log_probability(
    game: Game | Model,
    sets: Iterable[Any],
    rewards: RewardsLike | None = None,
    *,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    effort: int = 16384,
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
            oracle = Oracle(_solver(crowd), replace(crowd.models[0], constraints=block))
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
    effort: int = 16384,
    time_limit: float | None = None,
) -> SetProbabilities:
    """The crowd's k likeliest sets, best first, or all the allowed sets if there are fewer.

    The MILP oracle proves each type's best sets. The sampler gives log Z, on which the
    probabilities rest, and with several types their order too.
    """
    crowd = Crowd(game, rewards, sampler, seed, effort).by_case()
    k = whole(k, "k", 1, MAX_LIKELIEST)
    with within(time_limit):
        estimates = _normalised(crowd)
        sets = _candidates(crowd, estimates, k)
        logs, errors = _mixture(crowd, estimates, sets)
    best = np.argsort(-logs, kind="stable")[:k]
    found: Any = {"log_probability": logs[best], "log_probability_errors": errors[best]}
    return SetProbabilities(**crowd.summary(), sets=sets[best], **found)


def _candidates(crowd: Crowd, estimates: list[Estimate], k: int) -> Sets:
    """List more of the types' best sets until no other set can be among the crowd's best k.

    A set has one size, so only that size's types, and those of any size, add to its probability.
    """
    models, sets = crowd.models, np.zeros((0, len(crowd.sites)), dtype=bool)
    extra = [m.constraints.lower[len(crowd.constraints.lower) :] for m in models]
    sizes = np.array([int(row[0]) if len(row) else -1 for row in extra])
    scales = np.log(crowd.shares) - np.array([each.log_partition for each in estimates])
    # The most that each type adds to the log-probability of a set that it has not listed.
    tails = scales + [_most_utility(*each) for each in zip(models, sizes, strict=True)]
    groups, depths = [(sizes == s) | (sizes < 0) for s in np.unique(sizes)], 0 * sizes
    while True:
        group = max(groups, key=lambda each: np.logaddexp.reduce(tails[each]))
        ranked = np.sort(np.append(_mixture(crowd, estimates, sets)[0], np.full(k, -np.inf)))
        if ranked[-k] >= np.logaddexp.reduce(tails[group]) - 1e-9:
            return sets
        number = int(np.where(group, tails, -np.inf).argmax())
        depths[number] = depth = max(k, 4 * int(depths[number]))
        if depth > 4 * MAX_LIKELIEST:
            raise OutOfReach("the types share too many likely sets to rank; ask for each alone")
        found, solves = xor.likeliest(models[number], depth, _solver(crowd), stream(crowd.seed))
        crowd.provenance.add(milp_solves=solves)
        last = models[number].utility(found[-1:])[0] if len(found) == depth else -np.inf
        tails[number], sets = scales[number] + last, np.unique(np.r_[sets, found], axis=0)


def _most_utility(model: ChoiceModel, size: int) -> float:
    linear = model.linear.clip(0) if size < 0 else np.sort(model.linear)[::-1][:size]
    return float(model.offset + linear.sum() + model.couplings.clip(0).sum())


def _solver(crowd: Crowd) -> Solver:
    return getattr(crowd.selector.samplers["xor"], "solver", Solver())


def _normalised(crowd: Crowd) -> list[Estimate]:
    estimates = crowd.estimates()
    if any(each.log_partition is None for each in estimates):
        raise InputError(f"sampler: {estimates[0].sampler!r} gives no log Z here; use 'fastest'")
    return estimates


def _mixture(crowd: Crowd, estimates: list[Estimate], sets: Sets) -> tuple[Floats, Floats]:
    """Each type's error in log Z counts by the chance that the set came from that type."""
    total, squares = np.full((2, len(sets)), -np.inf)
    for share, model, found in zip(crowd.shares, crowd.models, estimates, strict=True):
        check_deadline()
        logs = np.log(share) + model.utility(sets) - found.log_partition
        logs[~model.constraints.allow(sets)] = -np.inf
        total = np.logaddexp(total, logs)
        if found.log_partition_error != 0:
            with np.errstate(invalid="ignore"):
                squares = np.logaddexp(squares, 2 * (logs + np.log(found.log_partition_error)))
    return total, np.exp(squares / 2 - np.where(np.isinf(total), 0, total))
