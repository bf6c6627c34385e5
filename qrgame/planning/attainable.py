"""The visit rates nearest to a wish that the followers' constraints allow."""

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


def attainable(
    game: Game, wanted: Floats, present: Floats, sampler: str | Sampler, seed: int
) -> Floats:
    """`wanted` has the total of the `present` rates, and so has the answer.

    The answer is the rates of some mix of allowed sets, whatever the constraints: those of a
    follower with no tastes, whose utilities are tilted towards the wish by proximal steps.
    """
    if _counts_allow(game, wanted):
        return wanted
    from scipy.optimize import minimize

    types: Any = game.spec.followers or [game.spec.follower]
    plain = game.replace(
        follower=None,
        leader=None,
        site_details=None,
        followers=[{"share": t.share, "sizes": t.sizes, "reward_weight": 1} for t in types],
        rewards={"lower": -1e4, "upper": 1e4},
        target={"visit_rates": present},
    )
    objective = Objective(plain, sampler=resolve(sampler).fastest(), seed=seed, effort=4096)
    near = wanted.clip(1e-4, 1 - 1e-4)
    tilt, spread = np.log(near / (1 - near)), np.sqrt(near * (1 - near))

    def mismatch(step: Floats) -> tuple[float, Floats]:
        # A step that is the same at every site is free, which holds the total.
        tied = step - spread * (spread @ step) / (spread @ spread)
        check_deadline()
        value, slope = objective(tilt + step / spread)
        value += (present - wanted) @ (step / spread) + STIFFNESS * tied @ tied / 2
        return value, (slope + present - wanted) / spread + STIFFNESS * tied

    # Long paths take many steps, and stopping short can leave rates far from the wish.
    bounds, options = np.outer(spread, [-2e3, 2e3]), {"maxfun": 3000, "ftol": 1e-11}
    for _ in range(2):
        step = minimize(mismatch, 0 * tilt, jac=True, bounds=bounds, options=options).x
        tilt = tilt + step / spread
    return (objective(tilt)[1] + present).clip(0, 1)


def _counts_allow(game: Game, wanted: Floats) -> bool:
    """Whether the constraints only count the free sites, and allow these rates."""
    rows, free = game.constraints, ~np.logical_or(*game.constraints.forced)
    if not free.any():
        return True
    if rows.custom or rows.route or np.ptp(rows.weights[:, free], axis=1).any():
        return False
    sized = [each for each in game.followers if len(each.model.constraints.upper) > len(rows.upper)]
    if not sized:
        return True
    # A set of a given size holds at most that many of the most wanted sites.
    tops = np.arange(1, len(wanted) + 1)
    room = sum(each.share * np.minimum(tops, each.model.constraints.upper[-1]) for each in sized)
    return bool((np.sort(wanted)[::-1].cumsum() <= room + 1e-6).all())
