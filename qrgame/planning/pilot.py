"""Trial rewards, chosen by lot, from which the reward weight can be learnt."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from qrgame.followers.forecast import forecast
from qrgame.game.game import Game
from qrgame.leader.solution import check_limits
from qrgame.planning.forecast import visit_rates
from qrgame.planning.rules import AllowedPlans, Rules
from qrgame.planning.wishes import LEAST_RATE, has_weights, with_reward_weight
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.errors import InputError, UnboundedRewards
from qrgame.runtime.seeds import stream
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve

FEWEST_RAISED = 4
"""A tight budget is shared by this many sites, so that no one site decides the weight."""
LIFT = 3
"""With no reward weight yet, a pilot is costed as if its top reward multiplied the odds by this."""
HALVINGS = 10
"""They find the points that a cap can pay for to a thousandth."""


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
    if not isinstance(periods, int | np.integer) or periods < 1:
        raise InputError(f"periods: must be a whole number, 1 or more, not {periods!r}")
    if np.isinf(game.rewards.limits.upper).any():
        raise UnboundedRewards("rewards.upper: a pilot needs a bound on each site's points")
    plans = AllowedPlans(Rules(whole), game, resolve(sampler).oracle.solver)
    limits = plans.limits
    room = limits.upper - limits.lower
    order = stream(seed).permutation(np.flatnonzero(room > 0))
    if game.details.unvisited:
        order = order[np.argsort(np.array(game.details.unvisited)[order], kind="stable")]
    spare = limits.most - limits.lower.sum()
    if not len(order) or spare <= 0 or limits.least >= limits.upper.sum():
        raise InputError("rewards: the limits leave no room to vary any site's points")

    fewest = min(FEWEST_RAISED, (len(order) + 1) // 2)
    share = np.full(len(room), spare / fewest)
    cap = game.rewards.payout
    present = visit_rates(game, None, sampler, seed) if cap < math.inf else None
    if present is not None:
        lifted = game.crowd * LIFT * present / (1 + (LIFT - 1) * present)
        share = np.minimum(share, max(cap, 0) / fewest / np.maximum(lifted, LEAST_RATE))
    step = np.minimum(room, np.ceil(share) if whole else share)

    def affordable(posted: Floats) -> bool:
        if present is None:
            return True
        outlook = forecast(costed(game, posted), posted, sampler, seed, present_rates=present)
        return outlook.payout.expected <= cap

    sheets = []
    for period in range(periods):
        half = order[: (len(order) + 1 - period % 2) // 2]
        sheet = partial(_sheet, plans, order, half, step)
        posted = _dearest(sheet, min(spare, step[half].sum()), affordable)
        if posted is None:
            raise InputError(f"rewards.payout: the fewest points cost more than {cap:g}")
        check_limits(game, posted)
        sheets.append(posted)
        raised = int((posted[half] > limits.lower[half]).sum())
        order = np.roll(order, -max(raised, 1))
    if cap < math.inf and (np.array(sheets) == limits.lower).all():
        raise InputError(f"rewards.payout: a cap of {cap:g} leaves no room to vary any points")
    return np.array(sheets)


def costed(game: Game, sheet: Floats) -> Game:
    """The game by which a pilot's sheet is costed: with a cautious reward weight if it has none."""
    if has_weights(game):
        return game
    return with_reward_weight(game, math.log(LIFT) / (np.abs(sheet).max() or 1))


def _sheet(plans: AllowedPlans, order: Ints, half: Ints, step: Floats, points: float) -> Floats:
    """These points go to `half` of the sites. Any more that must be spent go to all, in `order`."""
    limits = plans.limits
    whole = plans.rules.whole
    posted = limits.lower.copy()
    posted[half] += _in_turn(step[half], np.floor(points) if whole else points)
    owed = limits.least - posted.sum()
    posted[order] += _in_turn((limits.upper - posted)[order], np.ceil(owed) if whole else owed)
    if plans.holds(posted):
        return posted
    return plans.nearest(posted) if whole else limits.project(posted)


def _dearest(
    sheet: Callable[[float], Floats], points: float, affordable: Callable[[Floats], bool]
) -> Floats | None:
    """The affordable sheet with the most of these points, by bisection."""
    if affordable(posted := sheet(points)):
        return posted
    low = 0.0
    high = points
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        if affordable(sheet(middle)):
            low = middle
        else:
            high = middle
    return posted if affordable(posted := sheet(low)) else None


def _in_turn(wanted: Floats, total: float) -> Floats:
    """Each gets what it wants until the total is spent."""
    return np.clip(total - (wanted.cumsum() - wanted), 0, wanted)
