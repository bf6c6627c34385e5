"""The kinds of value that a game's keys take, each with its check and its form in a file."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, PlainValidator

from qrgame.game import labels
from qrgame.game.labels import is_a, is_keyed, label
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError

MAX_SITES_WITH_PAIR_REWARDS = 300
MAX_NUMBER = 1e12


@dataclass
class Axes:
    """What labels are matched to while a game is checked."""

    rewards: Any
    sites: list[str]

    @cached_property
    def of_rewards(self) -> tuple[list[str], list[str]]:
        """The rewards' names, and the sites too if the rewards are on all pairs."""
        keys = keys_of(self.rewards)
        if str(keys.get("on")) == "terms":
            terms = keys["terms"] if isinstance(keys.get("terms"), list | tuple) else []
            return [label(keys_of(term).get("name")) for term in terms], []
        if str(keys.get("on")) == "pairs":
            return pair_names(self.sites), self.sites
        return self.sites, []


def keys_of(section: Any) -> dict[str, Any]:
    return dict(section) if isinstance(section, Mapping | BaseModel) else {}


def pair_names(sites: list[str]) -> list[str]:
    if len(sites) > MAX_SITES_WITH_PAIR_REWARDS:
        raise InputError(
            f"rewards.on: rewards on all pairs take at most {MAX_SITES_WITH_PAIR_REWARDS} "
            'sites; name the pairs that matter under "terms"'
        )
    return [f"{first} & {second}" for first in sites for second in sites]


def as_array(value: Any, field: str = "", gap: float | None = None) -> Floats:
    """With an infinite `gap`, that value is allowed, and a null stands for it."""
    try:
        given = np.asarray(value)
    except ValueError:
        raise InputError(f"{field}: its rows differ in length") from None
    if given.dtype == object:
        plain: Any = [gap if x is None else x for x in given.flat]
        given = np.reshape(plain, given.shape) if all(map(np.isscalar, plain)) else given
    if given.dtype.kind not in "biuf":
        raise InputError(f"{field}: must hold numbers only, without quotes")
    numbers = given.astype(np.float64)
    beyond = numbers[~(np.abs(numbers) <= MAX_NUMBER)]
    if len(bad := beyond[beyond != gap]):
        raise InputError(
            f"{field}: holds {bad[0]}; numbers must be finite and at most {MAX_NUMBER:g} in size"
        )
    return numbers


def shaped(array: Floats, shape: tuple[int, ...], field: str, spread: bool = False) -> Floats:
    """The array, if it has this shape. With `spread`, one number stands for all."""
    if spread and array.ndim == 0:
        return np.full(shape, array)
    if array.shape != shape:
        wanted, found = (" by ".join(map(str, s)) or "one" for s in (shape, array.shape))
        raise InputError(f"{field}: needs {wanted} numbers, not {found}")
    return array


def filled(given: Floats | None, default: float, shape: tuple[int, ...], field: str) -> Floats:
    """A flat array from a key that may be absent, or one number for all."""
    return shaped(np.array(default if given is None else given), shape, field, True).ravel()


def _number(value: Any) -> float:
    if type(value) is float and abs(value) <= MAX_NUMBER:
        return value
    number = as_array(value)
    if number.ndim or isinstance(value, bool):
        raise ValueError("must be one number")
    return float(number)


def _bound(gap: float, value: Any) -> float | None:
    return None if value is None or np.array_equal(value, gap) else _number(value)


def _per_site(value: Any, info: Any, fill: float | None = None) -> Floats:
    return as_array(labels.by_label(value, info.context.sites, "", fill=fill))


def _per_reward(
    value: Any, info: Any, fill: float | None = None, gap: float | None = None
) -> Floats:
    names, sites = info.context.of_rewards
    array = as_array(labels.per_reward(value, names, sites, "", fill), gap=gap)
    if array.ndim == 0 and array == -np.inf:  # a file would read a lone null as the default, 0
        return np.full((len(sites),) * 2 if sites else len(names), -np.inf)
    return array


def _per_size(value: Any, info: Any) -> Floats:
    if is_keyed(value):
        sizes = list(map(str, range(len(info.context.sites) + 1)))
        value = np.trim_zeros(as_array(labels.by_label(dict(value), sizes, "", "size", 0)), "b")
    return as_array(value)


def as_list(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        raise ValueError("a set has no order; give a list")
    if is_a(value, "pandas", "DataFrame"):
        return list(value.itertuples(index=False, name=None))
    if is_a(value, "networkx.classes.reportviews", "NodeView", "OutEdgeView"):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _name(value: Any) -> Any:
    return label(value) if isinstance(value, tuple | float | np.generic) else value


def as_pairs(value: Any, info: Any) -> Any:
    sites = info.context.sites
    matrix = is_a(value, "pandas", "DataFrame") and all(
        set(map(label, axis)) == set(sites) for axis in value.axes
    )
    if matrix or is_a(value, "dimod", "BinaryQuadraticModel"):
        raise ValueError("a matrix or a dimod model belongs under `interaction`")
    rows = labels.entries(value, sites, "")
    return as_list(value) if rows is None else rows


def _with_nulls(array: Floats) -> Any:
    return np.where(np.isinf(array), None, array).tolist()  # type: ignore[call-overload]


def distinct(names: list[str], field: str = "") -> list[str]:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"{field}: {name!r} is repeated")
    return names


Number = Annotated[float, PlainValidator(_number)]
Lower = Annotated[float | None, PlainValidator(partial(_bound, -np.inf))]
Upper = Annotated[float | None, PlainValidator(partial(_bound, np.inf))]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_name)]
Pairs = Annotated[list[tuple[Name, Name, Number]], BeforeValidator(as_pairs)]
_AS_LIST, _WITH_NULLS = PlainSerializer(as_list), PlainSerializer(_with_nulls)
Array = Annotated[Floats, PlainValidator(lambda value: as_array(value)), _AS_LIST]
Sizes = Annotated[Floats, PlainValidator(_per_size), _AS_LIST]
PerSite = Annotated[Floats, PlainValidator(_per_site), _AS_LIST]
PerReward = Annotated[Floats, PlainValidator(_per_reward), _AS_LIST]
# A dict may leave out whatever is zero in these two.
SomeSites = Annotated[Floats, PlainValidator(partial(_per_site, fill=0)), _AS_LIST]
SomeRewards = Annotated[Floats, PlainValidator(partial(_per_reward, fill=0)), _AS_LIST]
Floors = Annotated[Floats, PlainValidator(partial(_per_reward, gap=-np.inf)), _WITH_NULLS]
Ceilings = Annotated[Floats, PlainValidator(partial(_per_reward, gap=np.inf)), _WITH_NULLS]
