"""Each function takes a game and one of the organiser's wishes, and gives a new game."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.formats import history
from qrgame.formats.sheet import reward_names
from qrgame.formats.tables import read_table
from qrgame.game.game import Game
from qrgame.game.keys import Values
from qrgame.game.labels import by_label, is_a, is_keyed
from qrgame.game.names import Names, some
from qrgame.game.schema import FollowerSpec, RewardsSpec, shaped
from qrgame.leader.solve import solve
from qrgame.planning.attainable import attainable
from qrgame.planning.forecast import visit_rates
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve

PROMOTION = 3.0
"""The usual factor on a promoted site's odds."""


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


def mean_weights(game: Game) -> Floats:
    """The crowd's mean weight for each reward."""
    return np.sum([each.share * game.reward_weight(each) for each in game.followers], axis=0)


def with_points_to_double(game: Game, points: float) -> Game:
    """State the reward weight: this many points at a site double the odds of a visit."""
    if not (points > 0 and math.isfinite(points)):
        raise InputError("points to double: must be a number above 0")
    # The interval and the replay were for the weight that this one replaces.
    stated = {"reward_weight_stated": True, "reward_weight_interval": None, "replay": None}
    fit = game.spec.fit and game.spec.fit | stated
    weight = {"reward_weight": np.array(math.log(2) / points)}
    return _with_followers(game, lambda spec: weight, fit=fit)


def on_top_of(game: Game, standing: Values) -> Game:
    """Take these rewards on sites, or costs if negative, as given: a plan then adds to them."""
    amounts = _by_site(game, standing, "standing rewards", 0.0)
    weights = [game.reward_weight(each) for each in game.followers]
    if game.rewards.on != "sites" and np.ptp(weights, axis=1).any():
        raise InputError("standing rewards: the reward weights are not those of sites")

    def shifted(spec: FollowerSpec) -> dict[str, Any]:
        weight = np.asarray(spec.reward_weight).ravel()[: None if game.rewards.on == "sites" else 1]
        return {"utility": (0 if spec.utility is None else spec.utility) + weight * amounts}

    in_all = (amounts + (game.details.standing or 0)).tolist()
    details = game.details.model_copy(update={"standing": in_all})
    return _with_followers(game, shifted, site_details=details)


def read_mean_rewards(path: str | Path, game: Game) -> Floats:
    """Each site's mean over the periods of a history, or its row in a table with no periods."""
    return history.read_mean_rewards(path, _site_names(game))


def _with_followers(
    game: Game, keys: Callable[[FollowerSpec], dict[str, Any]], **others: Any
) -> Game:
    if one := game.spec.follower:
        others["follower"] = one.model_copy(update=keys(one))
    else:
        others["followers"] = [t.model_copy(update=keys(t)) for t in game.spec.followers or []]
    return game.replace(**others)


def with_closed(game: Game, sites: Sequence[str]) -> Game:
    """Nobody can visit these sites, before or after, and they carry no points."""
    names, closed = _site_names(game), np.zeros(len(game.sites), dtype=bool)
    closed[[names.require(name, "closed") for name in sites]] = True
    if not closed.any():
        return game
    if closed.all():
        raise InputError("closed: every site is closed, so there is nothing to plan")
    rewardable = (~closed & (game.details.rewardable or True)).tolist()
    target: Any = game.spec.target
    rows: Any = game.spec.constraints or []
    if target and target.visit_rates is not None:  # constraints may send the lost visits elsewhere
        floors = target.at_least or any(each.model.constraints for each in game.followers)
        target = {"visit_rates": target.visit_rates * ~closed, "at_least": floors}
    return game.replace(
        constraints=[*rows, {"weights": closed * 1.0, "upper": 0}],
        site_details=game.details.model_copy(update={"rewardable": rewardable}),
        target=target,
    )


def stated_bounds(game: Game) -> tuple[Floats, Floats]:
    """The flat bounds as the game gives them, before the budget and the rows draw them in."""
    spec, shape = game.spec.rewards or RewardsSpec(), game.rewards.shape
    lower = np.full(shape, 0.0 if spec.lower is None else spec.lower)
    return lower.ravel(), np.full(shape, np.inf if spec.upper is None else spec.upper).ravel()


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


def with_least_rates(
    game: Game, rates: Values, sampler: str | Sampler = "fastest", seed: int = 0
) -> Game:
    """Want at least these visit rates. A site with none (NaN) keeps its present reward."""
    wanted, present = _by_site(game, rates, "wanted rates", np.nan), game.rewards.present
    listed = ~np.isnan(wanted)
    earns = game.rewards.theta[:, : len(listed)]
    if game.rewards.on != "sites":  # a term may reach unlisted sites, which are to stay as they are
        wanted = np.where(listed, wanted, visit_rates(game, None, sampler, seed))
    # No reward may push visitors away from a listed site, since more than its wish is welcome.
    pull, free = mean_weights(game) * (earns @ listed), abs(earns) @ listed > 0
    lower = np.where(free, np.where(pull > 0, np.minimum(present, 0), -np.inf), present)
    upper = np.where(free, np.where(pull < 0, np.maximum(present, 0), np.inf), present)
    target: Any = {"visit_rates": np.nan_to_num(wanted), "at_least": True}
    return narrowed(game, lower, upper).replace(target=target)


def wants_at_least(game: Game) -> bool:
    """Whether a rate above the wanted one is welcome."""
    return bool(game.spec.target and game.spec.target.at_least)


def read_wanted_rates(path: str | Path, game: Game, present: Values | None = None) -> Floats:
    """From rows of `site`, and `rate` or `visits` a period. Other sites get `present`, or NaN."""
    table, size = read_table(path, "site"), len(game.sites)
    given, visits = (table.numbers(column, blank=np.nan) for column in ("rate", "visits"))
    if "visits" in table.columns and game.spec.crowd is None:
        raise InputError(f"{path}: visits need a `crowd`, which `learn` writes; give rates")
    for wrong, reason in (
        (np.isnan(given) == np.isnan(visits), "give a rate or visits, in a column of that name"),
        ((given < 0) | (given > 1), "a rate is 0 to 1, or such as 15%; call counts `visits`"),
        ((visits < 0) | (visits > game.crowd), f"visits are 0 to the crowd, {game.crowd:.4g}"),
    ):
        if wrong.any():
            raise table.fault(np.argmax(wrong), reason)
    rates = np.full(size, np.nan) if present is None else _by_site(game, present, "present")
    rates[table.places(_site_names(game))] = np.fmax(given, visits / game.crowd)
    return rates


def spread_evenly(
    present: Values, game: Game | None = None, sampler: str | Sampler = "fastest", seed: int = 0
) -> Floats:
    """One rate for every site, with the same mean number of visits.

    Given the `game`, the rates are as even as its constraints allow.
    """
    if game is None:
        rates = np.asarray(present, dtype=float)
        return 0 * rates + rates.mean()
    present, free = _by_site(game, present, "present"), ~np.logical_or(*game.constraints.forced)
    even = np.where(free, present @ free / max(free.sum(), 1), present)
    return attainable(game, even, present, sampler, seed)


def quietest_first(game: Game, sampler: str | Sampler = "fastest", seed: int = 0) -> Game:
    """If the cap on the payout cannot buy the even rates wanted, want a floor that it about can.

    Aiming too high spends points on middling sites while quieter ones are still short. The floor
    is the mean rate of the sites whose points, in that plan, only the cap holds back.
    """
    cap, limits = game.rewards.payout, game.rewards.limits
    if not 0 < cap < math.inf or game.rewards.on != "sites" or limits.lower.min() < 0:
        return game
    found = solve(game, sampler=resolve(sampler).fastest(), seed=seed)
    points, rates = found.rewards, found.rates_after
    held = np.minimum(points - limits.lower, limits.upper - points) * mean_weights(game) > 1e-4
    if rates is None or held.sum() < 2 or game.crowd * points @ rates < 0.99 * cap:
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

    names, present = _site_names(game), _by_site(game, present, "present")
    chosen = sorted({names.require(name, "promote") for name in sites})
    if not 0 < len(chosen) < len(game.sites):
        raise InputError("promote: name some of the sites, so that visits can move from the rest")
    if not (factor > 1 and math.isfinite(factor)):
        raise InputError("promote: the factor must be a number above 1")
    if shut := [game.sites[k] for k in chosen if game.constraints.forced[1][k]]:
        raise InputError(f"promote: nobody can visit {some(shut)}")
    odds, lift = logit(np.clip(present, 1e-12, 1 - 1e-12)), math.log(factor)
    total = expit(odds).sum()
    odds[chosen] += lift
    rates = expit(odds - brentq(lambda fall: expit(odds - fall).sum() - total, -1, lift + 1))
    forced = np.logical_or(*game.constraints.forced)
    return attainable(game, np.where(forced, present, rates), present, sampler, seed)
