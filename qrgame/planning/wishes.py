"""Each function takes a game and one of the organiser's wishes, and gives a new game."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.followers.questions import sample
from qrgame.formats import history
from qrgame.formats.sheet import reward_names
from qrgame.formats.tables import read_table
from qrgame.game.fit_report import fit_report, with_weight_stated
from qrgame.game.game import Game
from qrgame.game.keys import Values
from qrgame.game.labels import by_label, is_a, is_keyed
from qrgame.game.names import Names, some
from qrgame.game.schema import FollowerSpec, LeaderSpec, RewardsSpec, shaped
from qrgame.leader.solve import solve
from qrgame.planning.attainable import attainable
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve

PROMOTION = 3.0
"""The usual factor on a promoted site's odds."""
SIZE_DRAWS = 16384
"""Enough to give a crowd's mean number of visits to about half a per cent."""
NEAR_CAP = 0.99
"""A plan that spends this share of the cap is held by it."""
LEAST_MOVE = 1e-4
"""In log-odds. A reward that is nearer to a bound is at it."""
LEAST_RATE = 1e-12
"""Rates are kept this far from 0 and 1, so that their odds are finite."""


def _site_names(game: Game) -> Names:
    return Names(game.sites, game.details.label)


def _by_site(game: Game, values: Any, field: str, missing: float | None = None) -> Floats:
    """With `missing`, a dict or Series may leave sites out."""
    if missing is not None and is_keyed(values) and not is_a(values.keys(), "pandas", "RangeIndex"):
        values = dict(values.items()) if len(set(values.keys())) == len(values) else values
    ordered = by_label(values, game.sites, field, fill=missing)
    try:
        return shaped(np.array(ordered, dtype=float), (len(game.sites),), field)
    except TypeError:
        raise InputError(f"{field}: must hold numbers only") from None


def _with_types(game: Game, keys: Callable[[int, FollowerSpec], Any], **others: Any) -> Game:
    """`keys(number, spec)` gives what changes in each type of follower."""
    specs: Any = game.spec.followers or [game.spec.follower]
    types = [spec.model_copy(update=keys(k, spec)) for k, spec in enumerate(specs)]
    others |= {"followers": types} if game.spec.followers else {"follower": types[0]}
    return game.replace(**others)


def mean_weights(game: Game) -> Floats:
    """The crowd's mean weight for each reward."""
    return np.sum([each.share * game.reward_weight(each) for each in game.types], axis=0)


def has_weights(game: Game) -> bool:
    """Whether the game says what a point does."""
    return all(each.reward_weight is not None for each in game.types)


def with_reward_weight(game: Game, weight: float) -> Game:
    """One stated weight for every follower and reward."""
    keys = {"reward_weight": np.array(weight)}
    return _with_types(game, lambda *_: keys, fit=with_weight_stated(game))


def with_points_to_double(game: Game, points: float) -> Game:
    """State the reward weight: this many points at a site double the odds of a visit.

    Records that show no effect of points cannot show that they add visits. In a game learned from
    those, each visitor keeps their number of visits, and points only move them.
    """
    if not (points > 0 and math.isfinite(points)):
        raise InputError("points to double: must be a number above 0")

    def sizes(number: int, spec: FollowerSpec) -> dict[str, Any]:
        if spec.sizes is not None:
            return {}
        sets = sample(game.types[number].model, SIZE_DRAWS).sets
        return {"sizes": np.bincount(sets.sum(axis=1)) / SIZE_DRAWS}

    fit = fit_report(game)
    if fit.status and (fit.effect_unclear or not has_weights(game)):
        game = _with_types(game, sizes)
    return with_reward_weight(game, math.log(2) / points)


def on_top_of(game: Game, standing: Values) -> Game:
    """Take these rewards on sites, or costs if negative, as given: a plan then adds to them."""
    amounts = _by_site(game, standing, "standing rewards", 0.0)
    weights = np.array([game.reward_weight(each) for each in game.types])
    if game.rewards.on != "sites":
        if np.ptp(weights, axis=1).any():
            raise InputError("standing rewards: the reward weights are not those of sites")
        weights = weights[:, :1]

    def shifted(number: int, spec: FollowerSpec) -> dict[str, Any]:
        utility = 0 if spec.utility is None else spec.utility
        return {"utility": utility + weights[number] * amounts}

    in_all = amounts + (game.details.standing or 0)
    details = game.details.model_copy(update={"standing": in_all.tolist()})
    return _with_types(game, shifted, site_details=details)


def read_mean_rewards(path: str | Path, game: Game) -> Floats:
    """Each site's mean over the periods of a history, or its row in a table with no periods."""
    return history.read_mean_rewards(path, _site_names(game))


def with_closed(game: Game, sites: Sequence[str]) -> Game:
    """Nobody can visit these sites, before or after, and they carry no points."""
    names = _site_names(game)
    closed = np.zeros(len(game.sites), dtype=bool)
    closed[[names.require(name, "closed") for name in sites]] = True
    if not closed.any():
        return game
    if closed.all():
        raise InputError("closed: every site is closed, so there is nothing to plan")
    rewardable = ~closed & (game.details.rewardable or True)
    target: Any = game.spec.target
    if target and target.visit_rates is not None:
        # Constraints may send the lost visits elsewhere, past the rates wanted there.
        floors = target.at_least or any(each.model.constraints for each in game.types)
        rates = target.visit_rates * ~closed
        target = target.model_copy(update={"visit_rates": rates, "at_least": floors})
    rows: Any = game.spec.constraints or []
    return game.replace(
        constraints=[*rows, {"weights": closed * 1.0, "upper": 0}],
        site_details=game.details.model_copy(update={"rewardable": rewardable.tolist()}),
        target=target,
    )


def with_values(game: Game, table: str | Path) -> Game:
    """What a visit to each site is worth to the leader, from rows of `site` and `value`.

    A site with no row keeps the game's own value, and must have one. Where nothing else limits a
    reward that the leader pays, it stops at the value of a visit.
    """
    rows = read_table(table, "site", "value")
    leader = game.spec.leader or LeaderSpec()
    values = game.leader.values[: len(game.sites)].copy()
    if leader.values is None:
        values[:] = np.nan
    values[rows.places(_site_names(game))] = rows.numbers("value")
    if missing := [game.sites[k] for k in np.flatnonzero(np.isnan(values))]:
        raise InputError(f"{table}: no value for {some(missing)}; write 0 if a visit has none")
    keys: Any = leader.model_copy(update={"values": values})
    game = game.replace(leader=keys)
    unbounded = np.isinf(game.rewards.limits.upper)
    if game.rewards.on != "sites" or not unbounded.any() or game.leader.pays.min() <= 0:
        return game
    break_even = np.maximum(values / game.leader.pays, game.rewards.limits.lower)
    return with_limits(game, upper=np.where(unbounded, break_even, stated_bounds(game)[1]))


def stated_bounds(game: Game) -> tuple[Floats, Floats]:
    """The flat bounds as the game gives them, before the budget and the rows draw them in."""
    spec = game.spec.rewards or RewardsSpec()
    lower = np.full(game.rewards.shape, 0.0 if spec.lower is None else spec.lower)
    upper = np.full(game.rewards.shape, np.inf if spec.upper is None else spec.upper)
    return lower.ravel(), upper.ravel()


def with_limits(
    game: Game,
    *,
    lower: Values | None = None,
    upper: Values | None = None,
    budget: float | None = None,
    payout: float | None = None,
    table: str | Path | None = None,
) -> Game:
    """Bounds on each reward, a budget on their sum, and a cap on the crowd's expected payout.

    What is not given stays as it was. The rows of `table` (site, lower, upper) take the place of
    `lower` and `upper` for their sites.
    """
    keys: Any = (game.spec.rewards or RewardsSpec()).model_dump(exclude_none=True)
    keys |= {key: value for key, value in (("lower", lower), ("upper", upper)) if value is not None}
    if budget is not None:
        least = keys.get("total", {}).get("lower")
        keys["total"] = {"upper": budget} | ({} if least is None else {"lower": min(least, budget)})
    if payout is not None:
        keys["payout"] = {"upper": payout}
    if table is not None:
        rows = read_table(table, "site")
        if not {"lower", "upper"} & set(rows.columns):
            raise InputError(f"{table}: needs a column called lower or upper")
        places = rows.places(reward_names(game))
        for key, default in (("lower", 0.0), ("upper", np.inf)):
            usual = np.array(by_label(keys.get(key), game.rewards.names, key, fill=default), float)
            keys[key] = np.full(game.rewards.shape, np.where(np.isnan(usual), default, usual))
            given = rows.numbers(key, blank=np.nan)
            keys[key].flat[places[~np.isnan(given)]] = given[~np.isnan(given)]
    return game.replace(rewards=keys)


def narrowed(game: Game, lower: Floats, upper: Floats) -> Game:
    """Draw each reward's bounds in to these flat ones, but never widen them."""
    least, most = stated_bounds(game)
    lower, upper = (np.clip(end, least, most).reshape(game.rewards.shape) for end in (lower, upper))
    return with_limits(game, lower=lower, upper=upper)


def with_wanted_rates(game: Game, rates: Values) -> Game:
    """Want these visit rates, one for each site: no more and no less."""
    return game.replace(target={"visit_rates": rates})


def with_least_rates(game: Game, rates: Values, *, at_most: Values | None = None) -> Game:
    """Want at least these visit rates, and `at_most` those. NaN, or a site left out, is no wish.

    With floors alone, a site that has none keeps its present reward. With a ceiling, every reward
    may move, since that is how visits are drawn away.
    """
    floors = _by_site(game, rates, "wanted rates", np.nan)
    ceilings = _by_site(game, {} if at_most is None else at_most, "at_most", np.nan)
    target: Any = {"visit_rates": np.nan_to_num(floors), "at_least": True}
    if not np.isnan(ceilings).all():
        return game.replace(target=target | {"at_most": np.nan_to_num(ceilings, nan=1.0)})
    listed = ~np.isnan(floors)
    earns = game.rewards.theta[:, : len(listed)]
    free = abs(earns) @ listed > 0
    # No reward may push visitors away from a listed site, since more than its wish is welcome.
    pull = mean_weights(game) * (earns @ listed)
    present = game.rewards.present
    lower = np.where(free, np.where(pull > 0, np.minimum(present, 0), -np.inf), present)
    upper = np.where(free, np.where(pull < 0, np.maximum(present, 0), np.inf), present)
    return narrowed(game, lower, upper).replace(target=target)


def read_wanted_rates(path: str | Path, game: Game) -> Floats:
    """The least rates in a table of wishes."""
    return read_wishes(path, game)[0]


def read_wishes(path: str | Path, game: Game) -> tuple[Floats, Floats]:
    """Each site's least rate, from `rate` or `visits`, and its most, from `at_most`; or NaN."""
    table = read_table(path, "site")
    rate, visits, most = (table.numbers(key, blank=np.nan) for key in ("rate", "visits", "at most"))
    is_share = np.array(["%" in cell for cell in table.columns.get("at most", [""] * len(most))])
    floor = np.fmax(rate, visits / game.crowd)
    ceiling = np.where(is_share, most, most / game.crowd)
    if game.spec.crowd is None and (~np.isnan(visits) | (ceiling > 1) & ~is_share).any():
        raise InputError(f"{path}: visits need a `crowd`, which `learn` writes; give rates, as 15%")
    counts = f"visits are 0 to the crowd, {game.crowd:.4g}"
    faults = {
        "give `visits`, `rate` or `at_most`": np.isnan(floor) & np.isnan(ceiling),
        "give a rate or visits, not both": ~np.isnan(rate) & ~np.isnan(visits),
        "a rate is 0 to 1, or such as 15%; call counts `visits`": (rate < 0) | (rate > 1),
        counts: (visits < 0) | (visits > game.crowd),
        "at_most cannot be below 0 or above 100%": (most < 0) | (most > 1) & is_share,
        "at_most is below one visit; write a rate with %, as 15%": (ceiling > 0)
        & (ceiling < most)
        & (most < 1),
        "at_most is below the least that is wanted": ceiling < floor,
    }
    for reason, wrong in faults.items():
        if wrong.any():
            raise table.fault(int(np.argmax(wrong)), reason)
    ends = np.full((2, len(game.sites)), np.nan)
    ends[:, table.places(_site_names(game))] = floor, np.minimum(ceiling, 1)
    return ends[0], ends[1]


def spread_evenly(
    present: Values, game: Game | None = None, sampler: str | Sampler = "fastest", seed: int = 0
) -> Floats:
    """One rate for every site, with the same mean number of visits.

    Given the `game`, the rates are as even as its constraints allow.
    """
    if game is None:
        rates = np.asarray(present, dtype=float)
        return np.full(rates.shape, rates.mean())
    present = _by_site(game, present, "present")
    free = ~np.logical_or(*game.constraints.forced)
    even = np.where(free, present @ free / max(free.sum(), 1), present)
    return attainable(game, even, present, sampler, seed)


def quietest_first(game: Game, sampler: str | Sampler = "fastest", seed: int = 0) -> Game:
    """If the cap on the payout cannot buy the even rates wanted, want a floor that it about can.

    Aiming too high spends points on middling sites while quieter ones are still short. The floor
    is the mean rate of the sites whose points, in that plan, only the cap holds back.
    """
    cap = game.rewards.payout
    limits = game.rewards.limits
    if not 0 < cap < math.inf or game.rewards.on != "sites" or limits.lower.min() < 0:
        return game
    found = solve(game, sampler=resolve(sampler).fastest(), seed=seed)
    rates = found.rates_after
    if rates is None or game.crowd * found.rewards @ rates < NEAR_CAP * cap:
        return game
    room = np.minimum(found.rewards - limits.lower, limits.upper - found.rewards)
    held = room * mean_weights(game) > LEAST_MOVE
    if held.sum() < 2:
        return game
    floor = np.minimum(np.asarray(game.target), rates[held].mean())
    return game.replace(target={"visit_rates": floor, "at_least": True})


def promoted(
    game: Game,
    sites: Sequence[str],
    present: Values,
    factor: float = PROMOTION,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
) -> Floats:
    """These sites' odds times `factor` against the others', with the same mean number of visits.

    Where the constraints rule that out, the nearest rates that they allow.
    """
    from scipy.optimize import brentq
    from scipy.special import expit, logit

    names = _site_names(game)
    chosen = sorted({names.require(name, "promote") for name in sites})
    if not 0 < len(chosen) < len(game.sites):
        raise InputError("promote: name some of the sites, so that visits can move from the rest")
    if not (factor > 1 and math.isfinite(factor)):
        raise InputError("promote: the factor must be a number above 1")
    always, never = game.constraints.forced
    if shut := [game.sites[k] for k in chosen if never[k]]:
        raise InputError(f"promote: nobody can visit {some(shut)}")
    present = _by_site(game, present, "present")
    odds = logit(np.clip(present, LEAST_RATE, 1 - LEAST_RATE))
    total = expit(odds).sum()
    lift = math.log(factor)
    odds[chosen] += lift
    fall = brentq(lambda fall: expit(odds - fall).sum() - total, -1, lift + 1)
    wanted = np.where(always | never, present, expit(odds - fall))
    return attainable(game, wanted, present, sampler, seed)
