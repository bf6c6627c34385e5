"""Trial rewards, chosen by lot, from which the reward weight can be learnt."""

import math
from dataclasses import replace

import numpy as np

from qrgame.followers.forecast import forecast
from qrgame.game.game import Game
from qrgame.planning.forecast import visit_rates
from qrgame.planning.rules import Rules
from qrgame.planning.wishes import with_points_to_double
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.errors import InputError, UnboundedRewards
from qrgame.samplers.base import Sampler

FEWEST_RAISED = 4
"""A tight budget is shared by this many sites, so that no one site decides the weight."""
LIFT = 3
"""With no reward weight yet, a pilot is costed as if its top reward multiplied the odds by this."""


def pilot(
    game: Game,
    periods: int = 2,
    *,
    whole: bool = False,
    seed: int = 0,
    sampler: str | Sampler = "fastest",
) -> Floats:
    """Periods by sites. The sites take turns at their upper bound, at most half at a time.

    What is learnt grows with the square of the change in a site's points, so a budget or a cap on
    the payout goes on a few large rewards. Unvisited sites come last, since no past rate is there
    to compare with.
    """
    if game.rewards.on != "sites":
        raise InputError(f"rewards.on: a pilot varies points on sites, not on {game.rewards.on}")
    limits, rules, cap = game.rewards.limits, Rules(whole), game.rewards.payout
    if np.isinf(limits.upper).any():
        raise UnboundedRewards("rewards.upper: a pilot needs a bound on each site's points")
    if whole:
        rules.nearest(game, game.rewards.initial)  # it names what leaves no whole points
        lower, upper = np.ceil(limits.lower - 1e-9), np.floor(limits.upper + 1e-9)
        least, most = np.ceil(limits.least - 1e-9), np.floor(limits.most + 1e-9)
        limits = replace(limits, lower=lower + 0.0, upper=upper, least=least, most=most)
    room = limits.upper - limits.lower
    order = np.random.default_rng(seed).permutation(np.flatnonzero(room > 0))
    if game.details.unvisited:
        order = order[np.argsort(np.array(game.details.unvisited)[order], kind="stable")]
    spare, owed = limits.most - limits.lower.sum(), limits.least - limits.lower.sum()
    if not len(order) or spare <= 0 or owed >= room.sum():
        raise InputError("rewards: the limits leave no room to vary any site's points")
    fewest, present = min(FEWEST_RAISED, (len(order) + 1) // 2), None
    share = np.full(len(room), spare / fewest)
    if cap < math.inf:
        present = visit_rates(game, None, sampler, seed)
        lifted = game.crowd * LIFT * present / (1 + (LIFT - 1) * present)
        share = np.minimum(share, max(cap, 0) / fewest / np.maximum(lifted, 1e-12))
    step = np.minimum(room, np.ceil(share) if whole else share)

    def sheet(half: Ints, points: float) -> Floats:
        posted = limits.lower.copy()
        posted[half] += _in_turn(step[half], math.floor(points) if whole else points)
        posted[order] += _in_turn((limits.upper - posted)[order], limits.least - posted.sum())
        return posted if limits.allow(posted) else rules.nearest(game, posted)

    def affordable(posted: Floats) -> bool:
        if present is None:
            return True
        outlook = forecast(costed(game, posted), posted, sampler, seed, present_rates=present)
        return outlook.payout.expected <= cap

    sheets = []
    for period in range(periods):
        half = order[: (len(order) + 1 - period % 2) // 2]
        low, high = 0.0, min(spare, step[half].sum())
        if not affordable(posted := sheet(half, high)):
            for _ in range(10):
                middle = (low + high) / 2
                low, high = (middle, high) if affordable(sheet(half, middle)) else (low, middle)
            if not affordable(posted := sheet(half, low)):
                raise InputError(f"rewards.payout: the fewest points cost more than {cap:g}")
        sheets.append(posted)
        order = np.roll(order, -int((posted[half] > limits.lower[half]).sum() or 1))
    if cap < math.inf and (np.array(sheets) == limits.lower).all():
        raise InputError(f"rewards.payout: a cap of {cap:g} leaves no room to vary any points")
    return np.array(sheets)


def costed(game: Game, sheet: Floats) -> Game:
    """The game by which a pilot's sheet is costed: with a cautious reward weight if it has none."""
    if all(each.reward_weight is not None for each in game.followers):
        return game
    return with_points_to_double(game, (np.abs(sheet).max() or 1) / math.log2(LIFT))


def _in_turn(wanted: Floats, total: float) -> Floats:
    """Each gets what it wants until the total is spent."""
    return np.clip(total - (wanted.cumsum() - wanted), 0, wanted)
