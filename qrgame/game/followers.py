"""The types of follower, with their utilities and constraints, from a game's keys.

A trip and a given size are both *cases* of a type: they share its utility, and each has constraints
of its own.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qrgame.game.choice import Cases, ChoiceModel, Constraints
from qrgame.game.fields import filled, shaped
from qrgame.game.names import Names
from qrgame.game.route import Route
from qrgame.game.schema import GameSpec, RouteSpec, UtilitySpec, linear_rows, numbered_pairs
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.errors import InputError

MAX_UTILITY = 1e6
"""Past this, rounding in a sum of utilities would show in the probabilities."""


@dataclass(frozen=True, eq=False)
class Follower:
    name: str
    share: float
    reward_weight: Floats | None
    """One for each reward."""
    model: ChoiceModel
    """The choice with no rewards posted."""


def check_size(parameters: Floats, field: str) -> None:
    if np.abs(parameters).max() > MAX_UTILITY:
        raise InputError(f"{field}: a site or pair gets a utility beyond {MAX_UTILITY:g} in size")


def read_constraints(spec: GameSpec, custom: Callable[[Any], None] | None) -> Constraints:
    """What binds every type. Each trip of the route is a case."""
    size = len(spec.sites)
    constraints = Constraints(*linear_rows(spec.constraints, (size,), "constraints"), custom)
    if spec.route is None:
        return constraints
    if (count := len(spec.route.links)) != size:
        raise InputError(f"route.links: needs {size}, one for each site, not {count}")
    nodes, ends = np.unique(spec.route.links, return_inverse=True)
    names = nodes.tolist()
    trips, demand = _read_trips(spec.route, names)
    tails, heads = ends.reshape(-1, 2).T.copy()
    source, sink = trips[0].tolist()
    constraints = replace(
        constraints,
        route=Route(tails, heads, source, sink, len(names), names),
        cases=Cases(demand / demand.sum(), trips),
    )
    constraints.usable_links(closed=np.zeros(size, dtype=bool))  # refuses a trip with no path
    return constraints


def _read_trips(spec: RouteSpec, names: list[str]) -> tuple[Ints, Floats]:
    """Each trip's source and sink, and its demand. Rows for the same trip add up."""
    numbers = {name: number for number, name in enumerate(names)}
    demand: dict[tuple[int, int], float] = defaultdict(float)
    rows: Any = spec.trips or [(spec.source, spec.to, 1.0)]
    for row, (source, sink, amount) in enumerate(rows):
        fields = [f"route.trips[{row}]"] * 2 if spec.trips else ["route.from", "route.to"]
        for field, node in zip(fields, (source, sink), strict=True):
            if node not in numbers:
                raise InputError(f"{field}: no link touches the node {node!r}")
        if amount == 0:
            continue
        if source == sink:
            raise InputError(
                f"{fields[1]}: must differ from where it starts, {source!r}. Leave out a trip that "
                "uses no link; for a round trip, split the node"
            )
        demand[numbers[source], numbers[sink]] += amount
    if not demand:
        raise InputError("route.trips: no trip has any demand")
    return np.array(list(demand)), np.array(list(demand.values()))


def read_types(spec: GameSpec, constraints: Constraints, shape: tuple[int, ...]) -> list[Follower]:
    if (spec.follower is None) == (spec.followers is None):
        raise InputError("follower: give either `follower` or a list of `followers`")
    fields = {f"followers[{k}]": each for k, each in enumerate(spec.followers or [])}
    fields = {"follower": spec.follower} if spec.follower else fields
    types = []
    for field, each in fields.items():
        share = 1.0 if each.share is None and len(fields) == 1 else each.share
        if share is None or share <= 0:
            raise InputError(f"{field}.share: each type of follower needs a share above 0")
        own = constraints if each.sizes is None else _with_sizes(constraints, each.sizes, field)
        model = read_utility(each, spec.sites, own, field)
        if (weight := each.reward_weight) is not None:
            weight = shaped(weight, shape, f"{field}.reward_weight", spread=True).ravel()
        types.append(Follower(each.name or field, share, weight, model))
    total = sum(each.share for each in types)
    return [replace(each, share=each.share / total) for each in types]


def _with_sizes(constraints: Constraints, given: Floats, field: str) -> Constraints:
    """A case for each size, on each trip."""
    if given.ndim != 1 or (given < 0).any() or not given.any():
        raise InputError(f"{field}.sizes: needs the shares of sets of 0, 1, 2... sites")
    # Those who would take more sites than are open take them all.
    always, never = constraints.forced
    taken = np.arange(len(given)).clip(always.sum(), constraints.size - never.sum())
    by_size = np.bincount(taken, given) / given.sum()
    sizes = np.flatnonzero(by_size)
    by_trip = constraints.cases.shares
    trips = constraints.cases.trips
    cases = Cases(
        shares=np.outer(by_trip, by_size[sizes]).ravel(),
        trips=None if trips is None else trips.repeat(len(sizes), axis=0),
        sizes=np.tile(sizes, len(by_trip)),
    )
    sized = replace(constraints, cases=cases)
    return sized if sized.mixed else sized.case(0)


def read_utility(
    spec: UtilitySpec, sites: list[str], constraints: Constraints, field: str
) -> ChoiceModel:
    size = len(sites)
    linear = filled(spec.utility, 0.0, (size,), f"{field}.utility")
    if (spec.features is None) != (spec.feature_weights is None):
        raise InputError(f"{field}.features and .feature_weights: give both or neither")
    if spec.features is not None and spec.feature_weights is not None and spec.features.size:
        count = len(np.atleast_2d(spec.features))
        features = shaped(spec.features, (count, size), f"{field}.features")
        linear += shaped(spec.feature_weights, (count,), f"{field}.feature_weights") @ features
    pairs, couplings = numbered_pairs(Names(sites), spec.pairs or [], f"{field}.pairs")
    if spec.interaction is not None:
        matrix = shaped(spec.interaction, (size, size), f"{field}.interaction")
        linear += matrix.diagonal()
        entries = np.argwhere(matrix)
        entries = entries[entries[:, 0] != entries[:, 1]]
        pairs = np.r_[pairs, entries]
        couplings = np.r_[couplings, matrix[tuple(entries.T)]]
    model = ChoiceModel.from_terms(linear, pairs, couplings, constraints)
    check_size(model.parameters, field)
    return model
