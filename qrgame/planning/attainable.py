"""The visit rates nearest to a wish that the followers' constraints allow.

They are the rates of a follower with no tastes of its own, whose utilities are tilted towards the
wish by proximal steps on log Z(tilt) - wanted . tilt. So they are a mix of allowed sets.
"""

from typing import Any

import numpy as np

from qrgame.game.game import Game
from qrgame.leader.function import Objective
from qrgame.runtime.arrays import Floats
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve

STIFFNESS = 0.01
"""Of the tie to the last tilt, against a site's own curvature. It keeps the tilt finite."""
PROXIMAL_STEPS = 2
MOST_TILT = 2e3
"""In one step. It is far past what any rate needs, and within what a game's utilities may be."""
LEAST_RATE = 1e-4
EFFORT = 4096
LBFGS_OPTIONS = {"maxfun": 3000, "ftol": 1e-11}
"""Long paths take many steps, and stopping short can leave rates far from the wish."""


def attainable(
    game: Game, wanted: Floats, present: Floats, sampler: str | Sampler, seed: int
) -> Floats:
    """`wanted` has the total of the `present` rates, and so has the answer."""
    if _counts_allow(game, wanted):
        return wanted
    from scipy.optimize import minimize

    types: Any = game.spec.followers or [game.spec.follower]
    reach = (PROXIMAL_STEPS + 1) * MOST_TILT
    plain = game.replace(
        follower=None,
        leader=None,
        site_details=None,
        followers=[{"share": t.share, "sizes": t.sizes, "reward_weight": 1} for t in types],
        rewards={"lower": -reach, "upper": reach},
        target={"visit_rates": present},
    )
    objective = Objective(plain, sampler=resolve(sampler).fastest(), seed=seed, effort=EFFORT)
    near = wanted.clip(LEAST_RATE, 1 - LEAST_RATE)
    tilt = np.log(near / (1 - near))
    spread = np.sqrt(near * (1 - near))

    def mismatch(step: Floats) -> tuple[float, Floats]:
        # A step that is the same at every site is free, which holds the total.
        tied = step - spread * (spread @ step) / (spread @ spread)
        check_deadline()
        value, slope = objective(tilt + step / spread)
        value += (present - wanted) @ (step / spread) + STIFFNESS * tied @ tied / 2
        return value, (slope + present - wanted) / spread + STIFFNESS * tied

    bounds = np.outer(spread, [-MOST_TILT, MOST_TILT])
    for _ in range(PROXIMAL_STEPS):
        found = minimize(mismatch, 0 * tilt, jac=True, bounds=bounds, options=LBFGS_OPTIONS)
        tilt = tilt + found.x / spread
    return (objective(tilt)[1] + present).clip(0, 1)


def _counts_allow(game: Game, wanted: Floats) -> bool:
    """Whether the constraints only count the free sites, and allow these rates."""
    rows = game.constraints
    free = ~np.logical_or(*rows.forced)
    if not free.any():
        return True
    if rows.custom or rows.route or np.ptp(rows.weights[:, free], axis=1).any():
        return False
    # A set of a given size holds at most that many of the most wanted sites.
    tops = np.arange(1, len(wanted) + 1)
    room = np.zeros(len(wanted))
    for each in game.types:
        cases = each.model.constraints.cases
        own = tops if cases.sizes is None else cases.shares @ np.minimum.outer(cases.sizes, tops)
        room += each.share * own
    return bool((np.sort(wanted)[::-1].cumsum() <= room + 1e-6).all())
