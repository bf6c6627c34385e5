"""Wanted rates that no followers could have, whatever the rewards, are refused.

Rates are a mean of allowed sets. So they keep every linear row; and in any direction d they reach
no further than the largest d . x, which is at most log Z of the utility d . x.
"""

from dataclasses import replace

import numpy as np

from qrgame.followers.crowd import Crowd
from qrgame.game.game import Game
from qrgame.game.limits import Limits
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.errors import InputError, OutOfReach
from qrgame.runtime.seeds import stream

_ROUNDING = 0.03
"""Typed rates, such as three of 0.33, may miss the constraints by this share of themselves."""
_LEAST_MISS = 0.01
"""Rates that are met this nearly need no test."""
_STEEP = 1000
"""At utilities this large, log Z is the largest of them to within rounding of the rates."""
_EFFORT = 256
"""Such a steep model has few sets that matter."""
_NAMED = 3


def within_rows(crowd: Crowd, floors: Floats, ceilings: Floats) -> tuple[Floats, Floats]:
    """The rates with their rounding taken out, which would pay for rewards that change nothing."""
    rows = _mean_rows(crowd)
    if not len(rows.rows):
        return floors, ceilings
    steered = _steered(crowd.game)
    lower = np.where(steered, floors - _room(floors), 0)
    upper = np.where(steered, ceilings + _room(ceilings), 1)
    rows = replace(rows, lower=lower, upper=upper)
    if rows.allow(floors):
        return floors, ceilings
    freedom = np.where(steered, np.maximum(_room(floors), 1e3 * (ceilings - floors)), 1e3) + 1e-4
    nearest = rows.project(floors, freedom)
    if not rows.allow(nearest):
        raise _breach(crowd, rows, floors, ceilings)
    nearest = np.where(steered, nearest, floors)
    if crowd.game.wished is None:
        return nearest, nearest
    return np.minimum(nearest, floors), np.maximum(nearest, ceilings)


def refuse_if_ruled_out(crowd: Crowd, wanted: Floats, rates: Floats) -> None:
    """Rates can keep every row and still be no mix of allowed sets. The best rewards show it.

    What their `rates` leave unmet is then a direction in which `wanted` beats every set.
    """
    game = crowd.game
    unmet = (wanted - rates) * _steered(game)
    if np.abs(unmet).max() < _LEAST_MISS or _rows_decide(game):
        return
    steep = unmet * _STEEP / np.abs(unmet).max()
    crowd = crowd.using(crowd.selector.fastest())
    furthest = 0.0
    for follower in crowd.followers:
        model = follower.model.with_parameters(np.append(steep, 0 * follower.model.couplings))
        try:
            found = crowd.selector.estimate(model, _EFFORT, stream(0), normalise=True)
        except OutOfReach:
            return
        log_z = found.log_partition
        furthest += follower.share * (np.inf if log_z is None else log_z)
    if furthest + 1 < steep @ wanted - np.abs(steep) @ _room(wanted):
        worst = [game.sites[k] for k in np.argsort(-np.abs(unmet))[:_NAMED] if unmet[k]]
        raise InputError(
            "target.visit_rates: no mix of the allowed sets has them. "
            f"Look first at {', '.join(map(repr, worst))}"
        )


def _room(rates: Floats) -> Floats:
    return _ROUNDING * np.minimum(rates, 1 - rates) + 1e-9


def _steered(game: Game) -> Sets:
    """The sites whose wanted rate matters: a reward on them can move."""
    limits = game.rewards.limits
    return (abs(game.rewards.theta_transposed) @ (limits.upper > limits.lower)) > 0


def _rows_decide(game: Game) -> bool:
    """Whether all rates that keep the rows are a mix of sets: at most one row, which counts."""
    rules = game.constraints
    ends = np.nan_to_num(np.append(rules.lower, rules.upper), posinf=0, neginf=0)
    counts = len(rules.lower) <= 1 and np.isin(rules.weights, (0, 1)).all() and not any(ends % 1)
    return bool(counts and not rules.custom and not rules.route)


def _mean_rows(crowd: Crowd) -> Limits:
    """The rows that the whole crowd's rates keep."""
    rules = crowd.constraints
    size = len(crowd.sites)
    rows = Limits(
        np.zeros(size),
        np.ones(size),
        rows=rules.weights,
        row_lower=rules.lower,
        row_upper=rules.upper,
    )
    mean_size = 0.0
    for each in crowd.types:
        cases = each.model.constraints.cases
        if cases.sizes is None:
            return rows
        mean_size += each.share * float(cases.shares @ cases.sizes)
    return replace(
        rows,
        rows=np.vstack([rules.weights, np.ones(size)]),
        row_lower=np.append(rules.lower, mean_size),
        row_upper=np.append(rules.upper, mean_size),
    )


def _breach(crowd: Crowd, rows: Limits, floors: Floats, ceilings: Floats) -> InputError:
    """It names the row that the rates miss by most."""
    ends = rows.rows * floors, rows.rows * ceilings
    least = np.minimum(*ends).sum(axis=1)
    most = np.maximum(*ends).sum(axis=1)
    misses = np.maximum(rows.row_lower - most, least - rows.row_upper)
    row = int(np.argmax(misses / np.abs(rows.rows).max(axis=1)))
    rule = f"constraints[{row}], where every set holds"
    if row >= len(crowd.constraints.lower):
        rule = "the followers' sizes, where the mean set holds"
    used = least[row]
    limit = f"at most {rows.row_upper[row]:.4g}"
    if most[row] < rows.row_lower[row]:
        used = most[row]
        limit = f"at least {rows.row_lower[row]:.4g}"
    return InputError(
        f"target.visit_rates: no followers can have them. They add up to {used:.4g} under "
        f"{rule} {limit}"
    )
