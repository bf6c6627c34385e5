"""A game: sites, followers, the leader's rewards and, for distribution matching, a target."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np

from qrgame.game.choice import ChoiceModel, Constraints, Graph
from qrgame.game.fields import filled, shaped
from qrgame.game.followers import (
    Follower,
    check_size,
    read_constraints,
    read_types,
    read_utility,
)
from qrgame.game.keys import GameKeys, RewardsLike
from qrgame.game.rewards import Rewards, read_rewards
from qrgame.game.schema import GameSpec, LeaderSpec, SiteDetails, UtilitySpec, check_spec
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.errors import InputError, NoRewardWeight


@dataclass(frozen=True, eq=False)
class Leader:
    """The leader gains values . statistics(x), and pays for each point earned and each posted."""

    values: Floats
    pays: Floats
    cost: Floats


class Game:
    """Sites, followers and the leader's rewards, from the keys of a game file.

    Lists and arrays are in the order of `sites`. Dicts and pandas objects are matched by label.
    Couplings may also be a scipy.sparse matrix, a networkx graph or a dimod model.

    `custom_constraints(block)` may add Pyomo variables and constraints on `block.x`, the
    binaries of the sites in order. They bind followers and target alike.
    """

    sites: tuple[str, ...]
    types: tuple[Follower, ...]
    """Each has a `name`, a `share` and its `model` with no rewards, for all its trips and sizes."""
    rewards: Rewards
    """Their `names`, `shape` and `limits`, and the `present` ones."""
    constraints: Constraints
    crowd: float
    """Followers in a period."""

    def __init__(self, /, **keys: Unpack[GameKeys]) -> None:
        self._read(keys, constraints=None)

    def _read(self, keys: Any, constraints: Constraints | None) -> None:
        custom = keys.pop("custom_constraints", None)
        if custom is not None and not callable(custom):
            raise InputError("custom_constraints: must be a function of a Pyomo block")
        spec = check_spec(keys)
        self.sites = tuple(spec.sites)
        self.details = (spec.site_details or SiteDetails()).of(len(spec.sites), "site_details")
        self.constraints = read_constraints(spec, custom) if constraints is None else constraints
        self.spec = _with_crowd(spec)
        self.crowd = self.spec.crowd or 1.0
        self.rewards = read_rewards(spec)
        types = read_types(spec, self.constraints, self.rewards.shape)
        leader = spec.leader or LeaderSpec()
        valued = UtilitySpec.model_construct(pairs=leader.pairs)
        values = read_utility(valued, spec.sites, self.constraints, "leader")
        # Followers share one graph, which the target's contains, so their moments line up.
        self.graph = _union(self.rewards.graph, values.graph, *(each.model.graph for each in types))
        self.types = tuple(replace(each, model=each.model.on_graph(self.graph)) for each in types)
        self._cases: dict[object, Constraints] = {}
        """Types share these, and so share the samplers' plans."""
        self.leader = _read_leader(leader, values.on_graph(self.graph), self.rewards.shape)
        self.rewarded: Ints = np.r_[
            np.arange(len(self.sites)), self.graph.positions(self.rewards.graph.pairs)
        ]
        """Where the columns of `rewards.theta` stand among a follower's parameters."""
        self.target = self._read_target()
        self.wished = self._read_wished()
        """The floors and ceilings of a one-sided wish for rates. 0 and 1 stand for no wish."""

    @cached_property
    def followers(self) -> tuple[Follower, ...]:
        """The `types`, with one for each size and each trip."""
        return tuple(case for each in self.types for case in self.by_case(each))

    def by_case(self, follower: Follower) -> tuple[Follower, ...]:
        """One of the `types`, as a follower for each of its sizes and trips."""
        constraints = follower.model.constraints
        if not constraints.mixed:
            return (follower,)
        cases = constraints.cases
        followers = []
        for number, share in enumerate(cases.shares.tolist()):
            key = tuple(k is not None and k[number].tobytes() for k in (cases.trips, cases.sizes))
            if key not in self._cases:
                self._cases[key] = constraints.case(number)
            model = replace(follower.model, constraints=self._cases[key])
            followers.append(replace(follower, share=follower.share * share, model=model))
        return tuple(followers)

    @property
    def sized(self) -> bool:
        """Whether some type has `sizes`."""
        return any(each.model.constraints.cases.sizes is not None for each in self.types)

    def __repr__(self) -> str:
        return f"<Game: {len(self.sites)} sites, rewards on {self.rewards.on}>"

    def to_dict(self) -> dict[str, Any]:
        """The game as its file holds it. Custom constraints are code, and are left out."""
        return {"format": 1} | self.spec.model_dump(
            exclude_none=True, exclude_unset=True, by_alias=True
        )

    def replace(self, /, **keys: Unpack[GameKeys]) -> "Game":
        """A game like this one, with these top-level keys in place of its own."""
        kept = {key: getattr(self.spec, key) for key in self.spec.model_fields_set}
        merged: Any = {"custom_constraints": self.constraints.custom, **kept, **keys}
        # Samplers keep their plans for as long as they meet the same constraints.
        same = keys.keys().isdisjoint({"sites", "constraints", "route", "custom_constraints"})
        game = Game.__new__(Game)
        game._read(merged, self.constraints if same else None)
        by_place = kept.keys() - keys.keys() - {"format", "description", "crowd", "fit"}
        if by_place and game.sites != self.sites and set(game.sites) == set(self.sites):
            raise InputError(
                f"sites: a new order would leave the values of {', '.join(sorted(by_place))} "
                "at the wrong sites; give those keys again"
            )
        return game

    def response(self, follower: Follower, rewards: RewardsLike) -> ChoiceModel:
        """The follower's choice under these rewards."""
        if not isinstance(rewards, np.ndarray) or rewards.shape != self.rewards.present.shape:
            rewards = self.rewards.flat(rewards)
        if not rewards.any():
            return follower.model
        parameters = follower.model.parameters.copy()
        parameters[self.rewarded] += self.rewards.theta_transposed @ (
            self.reward_weight(follower) * rewards
        )
        check_size(parameters, "rewards")
        return follower.model.with_parameters(parameters)

    def reward_weight(self, follower: Follower) -> Floats:
        """The follower's weight for each reward, or an error if the game gives none."""
        if follower.reward_weight is None:
            raise NoRewardWeight(
                f"{follower.name}.reward_weight: missing, so the effect of rewards is unknown. "
                "It is what one point adds to the log-odds of a visit: 0.0693 if 10 points "
                "double them"
            )
        return follower.reward_weight

    def _read_target(self) -> ChoiceModel | Floats | None:
        """A model, or the wanted visit rates. Of a one-sided wish, the floors."""
        spec = self.spec.target
        if spec is None:
            return None
        if spec.visit_rates is None and spec.at_least:
            raise InputError("target.at_least: needs visit_rates")
        if spec.visit_rates is None and spec.at_most is None:
            model = read_utility(spec, self.spec.sites, self.constraints, "target")
            return model.on_graph(_union(model.graph, self.graph))
        if any(getattr(spec, key) is not None for key in UtilitySpec.model_fields):
            raise InputError("target.visit_rates: give either visit rates or a model, not both")
        if len(self.rewards.graph.pairs):
            raise InputError(
                "target.visit_rates: they say nothing about pairs; with rewards on pairs, "
                "give the target as a model"
            )
        return self._rates(spec.visit_rates, 0.0, "target.visit_rates")

    def _read_wished(self) -> tuple[Floats, Floats] | None:
        spec = self.spec.target
        if spec is None or not (spec.at_least or spec.at_most is not None):
            return None
        if spec.visit_rates is not None and not spec.at_least:
            raise InputError("target.at_most: visit_rates beside it are floors; set at_least")
        floors = np.asarray(self.target)
        ceilings = self._rates(spec.at_most, 1.0, "target.at_most")
        if (floors > ceilings).any():
            site = self.sites[np.argmax(floors > ceilings)]
            raise InputError(f"target.at_most: it is below the least rate wanted at {site!r}")
        return floors, ceilings

    def _rates(self, given: Floats | None, default: float, field: str) -> Floats:
        size = len(self.sites)
        rates = np.full(size, default) if given is None else shaped(given, (size,), field)
        if ((rates < 0) | (rates > 1)).any():
            raise InputError(f"{field}: each must be between 0 and 1")
        return rates


def _with_crowd(spec: GameSpec) -> GameSpec:
    """The crowd defaults to the total demand. It stays unset, so that it follows new trips."""
    if spec.crowd is not None or spec.route is None or spec.route.trips is None:
        return spec
    total = sum(demand for _, _, demand in spec.route.trips)
    given = spec.model_fields_set - {"crowd"}
    return GameSpec.model_construct(given, **dict(spec) | {"crowd": total})


def _union(*graphs: Graph) -> Graph:
    return Graph.joining(graphs[0].size, np.concatenate([graph.pairs for graph in graphs]))


def _read_leader(spec: LeaderSpec, pairs: ChoiceModel, shape: tuple[int, ...]) -> Leader:
    return Leader(
        np.r_[filled(spec.values, 0.0, (pairs.size,), "leader.values"), pairs.couplings],
        filled(spec.pays, 1.0, shape, "leader.pays"),
        filled(spec.cost, 0.0, shape, "leader.cost"),
    )
