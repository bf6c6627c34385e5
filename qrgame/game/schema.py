"""The keys of a game and the type of each. Files and library calls are checked alike.

keys.py repeats the keys with the wider types that a caller may give, for editors.
"""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from qrgame.game import fields, labels
from qrgame.game.fields import Array, Name, Number, Pairs, Text, keys_of, on_sites, shaped
from qrgame.game.names import Names, printable
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.errors import InputError

MAX_SITES = 20_000


class Section(BaseModel):
    model_config = ConfigDict(
        arbitrary_types_allowed=True, coerce_numbers_to_str=True, frozen=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in keys:
                close = get_close_matches(str(key).lower(), keys, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(keys)}"
                raise ValueError(f"unknown key {key!r}; {hint}")
        return given


class Range(Section):
    lower: fields.Lower = None
    upper: fields.Upper = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.ends[0] > self.ends[1]:
            raise ValueError(f"lower ({self.lower:g}) is above upper ({self.upper:g})")
        return self

    @property
    def ends(self) -> tuple[float, float]:
        return (
            -np.inf if self.lower is None else self.lower,
            np.inf if self.upper is None else self.upper,
        )


class ConstraintSpec(Range):
    weights: fields.SomeSites


class RewardRowSpec(Range):
    weights: fields.SomeRewards


def _binding(rows: Any) -> Any:
    """Infinite bounds become none, and a row that has only those is dropped."""
    for k, row in enumerate(rows):
        if not {"lower", "upper"} & row.model_fields_set:
            raise ValueError(f"row {k} needs a lower or an upper bound")
    return [row for row in rows if np.isfinite(row.ends).any()]


class UtilitySpec(Section):
    utility: fields.PerSite | None = None
    features: Array | None = None
    feature_names: list[Name] | None = None
    feature_weights: Array | None = None
    interaction: Array | None = None
    pairs: Pairs | None = None

    @model_validator(mode="before")
    @classmethod
    def _plain(cls, given: Any, info: Any) -> Any:
        return fields.plain_utility(given, info.context.sites)


class FollowerSpec(UtilitySpec):
    reward_weight: fields.PerReward | None = None
    sizes: fields.Sizes | None = None
    name: Name | None = None
    share: Number | None = None


class TargetSpec(UtilitySpec):
    visit_rates: fields.PerSite | None = None
    at_least: bool | None = None
    """The rates are floors, and a higher rate is welcome."""
    at_most: fields.PerSite | None = None
    """Ceilings on the rates."""


class TermSpec(Section):
    name: Name
    sites: fields.WeightedNames = {}
    pairs: Pairs = []


class PayoutSpec(Section):
    upper: fields.Upper = None


class RewardsSpec(Section):
    on: Literal["sites", "pairs", "terms"] = "sites"
    terms: list[TermSpec] | None = None
    lower: fields.Floors | None = None
    upper: fields.Ceilings | None = None
    initial: fields.SomeRewards | None = None
    total: Range | None = None
    constraints: Annotated[list[RewardRowSpec], AfterValidator(_binding)] | None = None
    payout: PayoutSpec | None = None


class LeaderSpec(Section):
    values: fields.SomeSites | None = None
    pairs: Pairs | None = None
    pays: fields.PerReward | None = None
    cost: fields.SomeRewards | None = None


def _trips(value: Any, info: Any) -> Any:
    return labels.trips(value, {node for link in info.data.get("links", ()) for node in link})


Trip = tuple[Name, Name, Annotated[Number, Field(ge=0)]]


class RouteSpec(Section):
    links: Annotated[list[tuple[Name, Name]], on_sites(labels.links)]
    source: Name | None = Field(None, alias="from")
    to: Name | None = None
    trips: Annotated[list[Trip], Field(min_length=1), BeforeValidator(_trips)] | None = None
    """Rows of origin, destination and demand."""

    @model_validator(mode="after")
    def _one_way_to_say_where(self) -> Self:
        ends = sum(end is not None for end in (self.source, self.to))
        if ends != (0 if self.trips else 2):
            raise ValueError("give either `from` and `to`, or `trips`")
        return self


class SiteDetails(Section):
    """What reports show of each site. None of it changes the follower's choice."""

    label: list[Text] | None = None
    latitude: list[Annotated[float, Field(ge=-90, le=90)] | None] | None = None
    longitude: list[Annotated[float, Field(ge=-180, le=180)] | None] | None = None
    rewardable: list[bool] | None = None
    """A site that may not carry points has its reward held at zero."""
    unvisited: list[bool] | None = None
    """Nobody has been recorded there, so its utility comes from its features."""
    standing: list[Number] | None = None
    """Rewards or costs that the utilities already include. Sheets record them."""

    @field_validator("*", mode="before")
    @classmethod
    def _in_order(cls, given: Any, info: Any) -> Any:
        if info.context:
            given = labels.by_label(given, info.context.sites, "")
        given = labels.as_list(given)
        if not isinstance(given, list):
            return given
        return [None if labels.is_blank(each) else each for each in given]

    def of(self, size: int, field: str) -> Self:
        """These details, if they are for that many sites."""
        for key, values in self:
            if values is not None and len(values) != size:
                raise InputError(f"{field}.{key}: needs {size} entries, not {len(values)}")
        return self


def _remembered(sites: list[str], info: Any) -> list[str]:
    info.context.sites = sites
    return fields.distinct(sites)


def _columns(value: Any) -> Any:
    return dict(value.items()) if labels.is_frame(value) else value


class GameSpec(Section):
    format: Literal[1] = 1
    description: Text | None = None
    sites: Annotated[
        list[Name],
        Field(min_length=1, max_length=MAX_SITES),
        BeforeValidator(labels.as_list),
        AfterValidator(_remembered),
    ]
    site_details: Annotated[SiteDetails | None, BeforeValidator(_columns)] = None
    follower: FollowerSpec | None = None
    followers: Annotated[list[FollowerSpec], Field(min_length=1)] | None = None
    target: TargetSpec | None = None
    rewards: RewardsSpec | None = None
    constraints: Annotated[list[ConstraintSpec], AfterValidator(_binding)] | None = None
    route: RouteSpec | None = None
    leader: LeaderSpec | None = None
    crowd: Annotated[Number, Field(gt=0)] | None = None
    fit: dict[str, Any] | None = None
    """What `learn` found out about its own fit."""


def check_spec(given: Any) -> GameSpec:
    keys = keys_of(given)
    network = keys_of(keys.get("route")).get("links")
    if "sites" not in keys and labels.is_graph(network):
        given = {"sites": list(labels.named_links(network))} | keys
    try:
        return GameSpec.model_validate(given, context=fields.Axes(keys.get("rewards"), []))
    except ValidationError as error:
        raise InputError(_message(error.errors()[0])) from None


def _message(fault: Any) -> str:
    field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"])
    reason: str = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "model_type":
        reason = "must be an object with named keys"
    if reason.startswith("rewards.on:"):  # met while another key was checked
        return reason
    # Our own errors begin with the rest of the field's name, if there is any.
    joint = "" if reason.startswith((":", ".")) else ": "
    return printable(f"{field[1:] or 'game'}{joint}{reason}")


def linear_rows(
    rows: Sequence[ConstraintSpec | RewardRowSpec] | None, shape: tuple[int, ...], field: str
) -> tuple[Floats, Floats, Floats]:
    """The rows' flat weights, and their lower and upper bounds."""
    rows = rows or []
    for k, row in enumerate(rows):
        shaped(row.weights, shape, f"{field}[{k}].weights")
    lower, upper = np.array([row.ends for row in rows]).reshape(-1, 2).T.copy()
    return np.array([row.weights for row in rows]).reshape(-1, np.prod(shape)), lower, upper


def numbered_pairs(sites: Names, pairs: Pairs, field: str) -> tuple[Ints, Floats]:
    """Rows of [site, site, value] as pairs of site numbers, and their values."""
    ends = [
        (sites.require(first, field), sites.require(second, field)) for first, second, _ in pairs
    ]
    for first, second in ends:
        if first == second:
            raise InputError(f"{field}: site {sites.names[first]!r} is paired with itself")
    return np.array(ends, dtype=np.int64).reshape(-1, 2), np.array([row[2] for row in pairs])
