"""A game's keys as an editor sees them, with every type that a caller may give.

schema.py holds the checks and the types that come out. A test keeps the two lists of keys alike.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from numpy.typing import ArrayLike

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats


class _Solved(Protocol):
    @property
    def rewards(self) -> Floats: ...


class _Sparse(Protocol):
    def tocoo(self) -> Any: ...


class _Network(Protocol):
    def is_directed(self) -> bool: ...


class _Quadratic(Protocol):
    def iter_quadratic(self) -> Any: ...


Model: TypeAlias = ChoiceModel | _Quadratic
Values: TypeAlias = ArrayLike | Mapping[Any, float] | _Sparse
RewardsLike: TypeAlias = Values | _Solved
Couplings: TypeAlias = Iterable[Sequence[Any]] | Values | _Network | _Quadratic


class RangeKeys(TypedDict, total=False):
    lower: float | None
    upper: float | None


class RowKeys(RangeKeys):
    weights: Values


class UtilityKeys(TypedDict, total=False):
    utility: Values
    features: Values | Mapping[str, Values]
    feature_names: Iterable[str]
    feature_weights: Values
    interaction: Couplings
    pairs: Couplings


class FollowerKeys(UtilityKeys, total=False):
    reward_weight: Values
    sizes: Values
    name: str
    share: float


class TargetKeys(UtilityKeys, total=False):
    visit_rates: Values
    at_least: bool
    at_most: Values


class TermKeys(TypedDict, total=False):
    name: str
    sites: Iterable[Any]
    pairs: Couplings


class RewardsKeys(TypedDict, total=False):
    on: Literal["sites", "pairs", "terms"]
    terms: Sequence[TermKeys]
    lower: Values | Sequence[float | None]
    upper: Values | Sequence[float | None]
    initial: RewardsLike
    total: RangeKeys
    constraints: Sequence[RowKeys]
    payout: Mapping[Literal["upper"], float]


class LeaderKeys(TypedDict, total=False):
    values: Values
    pairs: Couplings
    pays: Values
    cost: Values


RouteKeys = TypedDict(
    "RouteKeys", {"links": Iterable[Any], "from": Any, "to": Any, "trips": Any}, total=False
)


class GameKeys(TypedDict, total=False):
    format: Literal[1]
    description: str | None
    sites: Iterable[Any]
    site_details: Any
    follower: FollowerKeys | _Quadratic | None
    followers: Sequence[FollowerKeys] | None
    target: TargetKeys | _Quadratic | None
    rewards: RewardsKeys | None
    constraints: Sequence[RowKeys] | None
    route: RouteKeys | None
    leader: LeaderKeys | None
    crowd: float | None
    fit: dict[str, Any] | None
    custom_constraints: Callable[[Any], None] | None
