"""The kinds of value that a game's keys take, each with its check and its form in a file.

A check's error leaves its field empty, or gives only the end of it. `check_spec` adds the rest.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, PlainValidator

from qrgame.game import labels
from qrgame.game.labels import as_list, by_label, is_blank, is_keyed, label
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError

MAX_SITES_WITH_PAIR_REWARDS = 300
"""That is 90,000 rewards."""
MAX_NUMBER = 1e12
"""Leaves a float some digits after the point."""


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


def distinct(names: list[str], field: str = "") -> list[str]:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"{field}: {name!r} is repeated")
    return names


def as_array(value: Any, field: str = "", gap: float | None = None) -> Floats:
    """With an infinite `gap`, that value is allowed, and a null stands for it."""
    try:
        given = np.asarray(value)
    except ValueError:
        raise InputError(f"{field}: its rows differ in length") from None
    if given.dtype == object:
        plain: Any = [gap if x is None else np.nan if is_blank(x) else x for x in given.flat]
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
    array = np.array(default if given is None else given)
    return shaped(array, shape, field, spread=True).ravel()


def plain_utility(given: Any, sites: list[str]) -> Any:
    """A utility's keys with their matrices in order. Sparse ones become `utility` and `pairs`."""
    keys = {"interaction": given} if labels.is_dimod(given) else given
    if not isinstance(keys, dict):
        return given
    keys = dict(keys)
    linear = _take_features(keys, sites) + _take_interaction(keys, sites)
    if linear.any():
        utility = by_label(keys.get("utility"), sites, ".utility")
        utility = as_array(0 if utility is None else utility, ".utility")
        keys["utility"] = linear + shaped(utility, linear.shape, ".utility", spread=True)
    return keys


def _take_features(keys: dict[str, Any], sites: list[str]) -> Floats:
    """Put the three keys on features in order. Sparse ones leave, and their utility is returned."""
    table, names = labels.features(
        keys.get("features"), keys.get("feature_names"), sites, ".features"
    )
    weights = keys.get("feature_weights")
    if is_keyed(weights) and names is not None:
        weights = by_label(weights, list(map(label, names)), ".feature_weights", "feature")
    elif isinstance(weights, Mapping) or labels.own_labels(weights, -1):
        raise InputError(".feature_weights: they have labels, so the features need names")
    if not labels.is_sparse(table):
        keys |= {"features": table, "feature_names": names, "feature_weights": weights}
        return np.zeros(len(sites))
    keys |= dict.fromkeys(["features", "feature_names", "feature_weights"])
    weights = np.atleast_1d(as_array(weights, ".feature_weights"))
    return shaped(table, (len(weights), len(sites)), ".features").T @ weights


def _take_interaction(keys: dict[str, Any], sites: list[str]) -> Floats:
    """Put the matrix in order. A sparse one joins the pairs, and its diagonal is returned."""
    rows = labels.couplings(keys.get("interaction"), sites, ".interaction")
    if rows is None:
        keys["interaction"] = labels.square(keys.get("interaction"), sites, ".interaction")
        return np.zeros(len(sites))
    others = [] if keys.get("pairs") is None else labels.pairs(keys["pairs"], sites, ".pairs")
    keys |= {"interaction": None, "pairs": [*others, *(row for row in rows if row[0] != row[1])]}
    diagonal = [row for row in rows if row[0] == row[1]]
    places = labels.places((row[0] for row in diagonal), sites, ".interaction")
    values = as_array([row[2] for row in diagonal], ".interaction")
    return np.bincount(places, values, minlength=len(sites)).astype(np.float64)


def _number(value: Any) -> float:
    if type(value) is float and abs(value) <= MAX_NUMBER:  # the usual case, with no array made
        return value
    number = as_array(value)
    if number.ndim or isinstance(value, bool):
        raise InputError("must be one number")
    return float(number)


def _bound(gap: float, value: Any) -> float | None:
    return None if value is None or np.array_equal(value, gap) else _number(value)


def _name(value: Any) -> Any:
    if is_blank(value):
        raise InputError("a name is missing")
    return label(value) if isinstance(value, str | tuple | float | np.generic) else value


def _per_site(value: Any, axes: Axes, fill: float | None = None) -> Floats:
    return as_array(by_label(value, axes.sites, "", fill=fill))


def _per_reward(
    value: Any, axes: Axes, fill: float | None = None, gap: float | None = None
) -> Floats:
    names, sites = axes.of_rewards
    array = as_array(labels.per_reward(value, names, sites, "", fill), gap=gap)
    if array.ndim == 0 and array == -np.inf:  # a file would read a lone null as the default, 0
        return np.full((len(sites),) * 2 if sites else len(names), -np.inf)
    return array


def _per_size(value: Any, axes: Axes) -> Floats:
    if not is_keyed(value):
        return as_array(value)
    sizes = list(map(str, range(len(axes.sites) + 1)))
    return np.trim_zeros(as_array(by_label(dict(value), sizes, "", "size", fill=0)), "b")


def _weighted_names(value: Any) -> Any:
    if is_keyed(value):
        names = distinct([label(name) for name, _ in value.items()])
        return dict(zip(names, (weight for _, weight in value.items()), strict=True))
    if isinstance(value, Iterable) and not isinstance(value, str):
        return dict.fromkeys(distinct(list(map(label, value))), 1)
    return value


def _array(check: Callable[..., Floats], **options: float) -> PlainValidator:
    return PlainValidator(lambda value, info: check(value, info.context, **options))


def on_sites(adapt: Callable[[Any, list[str]], Any]) -> BeforeValidator:
    """A first step that needs the game's sites."""
    return BeforeValidator(lambda value, info: adapt(value, info.context.sites))


def _with_nulls(array: Floats) -> Any:
    return np.where(np.isinf(array), np.array(None), array).tolist()


_AS_LIST = PlainSerializer(as_list)
_WITH_NULLS = PlainSerializer(_with_nulls)

Number = Annotated[float, PlainValidator(_number)]
Lower = Annotated[float | None, PlainValidator(partial(_bound, -np.inf))]
Upper = Annotated[float | None, PlainValidator(partial(_bound, np.inf))]
Text = Annotated[str, BeforeValidator(_name)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_name)]
WeightedNames = Annotated[dict[Name, Number], BeforeValidator(_weighted_names)]
Pairs = Annotated[list[tuple[Name, Name, Number]], on_sites(partial(labels.pairs, field=""))]
Array = Annotated[Floats, PlainValidator(lambda value: as_array(value)), _AS_LIST]
Sizes = Annotated[Floats, _array(_per_size), _AS_LIST]
PerSite = Annotated[Floats, _array(_per_site), _AS_LIST]
PerReward = Annotated[Floats, _array(_per_reward), _AS_LIST]
# A dict may leave out whatever is zero in these two.
SomeSites = Annotated[Floats, _array(_per_site, fill=0), _AS_LIST]
SomeRewards = Annotated[Floats, _array(_per_reward, fill=0), _AS_LIST]
Floors = Annotated[Floats, _array(_per_reward, gap=-np.inf), _WITH_NULLS]
Ceilings = Annotated[Floats, _array(_per_reward, gap=np.inf), _WITH_NULLS]
