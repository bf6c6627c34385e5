"""The search for the best rewards within the rules.

The rules' MILP chooses levels on a model in which the rewards act separately. Its choice is scored
on the true objective and payout, whose gradients there give the next model.
"""

import math
from typing import NamedTuple

import numpy as np

from qrgame.followers.crowd import Crowd
from qrgame.game.game import Game
from qrgame.leader.function import Objective
from qrgame.leader.objectives import Kind
from qrgame.leader.solution import Solution
from qrgame.planning.rules import TOLERANCE, Levels, Rules
from qrgame.planning.wishes import mean_weights, wants_at_least
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import InputError
from qrgame.samplers.base import Guarantee, Sampler
from qrgame.samplers.selection import resolve

ROUNDS = 12
FEW = 10
"""Among so few rewards, moves offset each other more than the model sees: try its runners-up."""
OVERRUN = 0.005
"""The share of its cap by which sampling error may leave the payout over it."""


class _Trial(NamedTuple):
    """Rewards with their true figures. The first two rank them."""

    excess: float
    merit: float
    rewards: Floats
    value: float
    slope: Floats
    payout: float
    payout_slope: Floats


class _Response:
    """A rough model of how often each reward is earned as it alone changes.

    Each type's odds grow with the reward by the type's own weight, from a start that all share.
    """

    def __init__(self, game: Game, rewards: Floats, rates: Floats) -> None:
        self.game = game
        weights, types = np.unique(
            [game.reward_weight(each) for each in game.followers], axis=0, return_inverse=True
        )
        self.weights = np.where(np.abs(weights) < 1e-6, 1e-6, weights)
        self.shares = np.bincount(types.ravel(), [each.share for each in game.followers])
        theta, self.reach = game.rewards.theta, np.maximum(game.rewards.reach, 1e-300)
        moments = np.r_[rates, rates[game.rewards.graph.pairs].prod(axis=1)]
        chance = (abs(theta) @ moments / self.reach).clip(1e-9, 1 - 1e-9)
        # A term on several sites varies more than one visit does.
        self.scale = theta.power(2) @ (moments * (1 - moments)) / (chance * (1 - chance))
        self.odds, everywhere = -(self.shares @ self.weights) * rewards, np.arange(len(rewards))
        for _ in range(20):
            rate = self.at(everywhere, rewards)[1].clip(1e-12, 1 - 1e-12)
            self.odds += np.log(chance / (1 - chance) * (1 - rate) / rate)

    def at(self, place: Ints, level: Floats) -> Floats:
        """The rate's integral, the rate and its slope."""
        weights = self.weights[:, place]
        odds = self.odds[place] + weights * level
        total = np.logaddexp(0, odds)
        rates = np.exp(odds - total)
        return self.shares @ np.array([total / weights, rates, weights * rates * (1 - rates)])

    def bends(self, centre: _Trial, levels: Levels, kind: Kind) -> tuple[Floats, ...]:
        """What each move adds: to the objective and payout past first order, and to the slope."""
        (place, level), leader, crowd = levels, self.game.leader, self.game.crowd
        total, rate, slope = self.at(np.arange(len(self.odds)), centre.rewards)[:, place]
        step, (new_total, new_rate, _) = level - centre.rewards[place], self.at(place, level)
        scale, weight = self.scale[place], (self.shares @ self.weights)[place]
        relative = (new_rate - rate - slope * step) / np.where(slope == 0, np.inf, slope)

        def payment(gradient: Floats, pays: Floats | float) -> Floats:
            """Of pays * reward * earned plus some value on visits, which the gradient reveals."""
            valued = gradient[place] - pays * self.reach[place] * rate
            return pays * scale * step * (new_rate - rate) + valued * relative

        if kind in ("dm", "zero-sum"):
            bend = scale * np.abs(weight * (new_total - total - rate * step))
        elif kind == "payoff":
            bend = payment(centre.slope - leader.cost, leader.pays[place])
        else:
            bend = np.abs(payment(centre.slope, 0.0))
        paid = crowd * payment(centre.payout_slope / crowd, 1.0)
        return bend, paid, scale * weight * (new_rate - rate)


def _floor_prices(game: Game, kind: Kind, free: Solution) -> Floats:
    """For "at least", a high price on falling below a wish that `free` meets.

    It multiplies the objective's slope, which is the reward weight times the rate above the wish.
    """
    if kind != "dm" or game.rewards.on != "sites" or not wants_at_least(game):
        return np.zeros(free.rewards.size)
    # At the cap, rounding up the wishes that are nearly met would starve the others.
    rates = np.asarray(free.rates_after)
    capped = game.crowd * free.rewards @ rates >= 0.99 * game.rewards.payout
    met = rates >= (1 if capped else 0.95) * np.asarray(free.rates_wanted)
    return -50 * (1 + np.abs(free.rewards).max()) * np.sign(mean_weights(game)) * met


def _sampled_payout(game: Game, rewards: Floats, sampler: Sampler, seed: int) -> float:
    """The payout, and what two errors add past `OVERRUN`. Near the cap it takes more draws.

    An `Objective`'s reweighted sample is smooth, but may be several per cent out.
    """
    cap, paid = game.rewards.payout, game.crowd * (game.rewards.theta_transposed @ rewards)
    for effort in (1 << 14, 1 << 16, 1 << 18):
        crowd = Crowd(game, rewards, sampler, seed, effort)
        found = (crowd.estimate(k, model, normalise=False) for k, model in enumerate(crowd.models))
        payouts = [each.replicates[:, game.rewarded] @ paid for each in found]
        errors = [each.std() / math.sqrt(len(each) - 1 or 1) for each in payouts]
        payout, error = map(float, crowd.mean([each.mean() for each in payouts], errors))
        if 2 * error <= max(OVERRUN * abs(cap), abs(payout - cap) / 2):
            break
    return payout + max(2 * error - OVERRUN * abs(cap), 0)


def best_within(
    rules: Rules, game: Game, kind: Kind, free: Solution, sampler: str | Sampler, seed: int
) -> tuple[Floats, float, Guarantee]:
    """The best rewards found within all limits, their loss against `free`, and how sure that is."""
    fastest = resolve(sampler).fastest()
    objective = Objective(game, kind, sampler=fastest, seed=seed)
    assert free.rates_after is not None
    cap, response = game.rewards.payout, _Response(game, free.rewards.ravel(), free.rates_after)
    prices, limits = _floor_prices(game, kind, free), game.rewards.limits

    def trial(at: Floats) -> _Trial:
        check_deadline()
        value, slope = objective(at)
        payout, payout_slope = objective.payout(at) if cap < math.inf else (0.0, 0 * at)
        if cap < math.inf and objective.guarantee != "exact":
            payout = _sampled_payout(game, at, fastest, seed)
        merit, excess = value + (prices * slope).clip(0).sum(), max(payout - cap - 1e-12, 0)
        return _Trial(excess, merit, at, value, slope, payout, payout_slope)

    best = start = trial(free.rewards.ravel())
    gain = abs((free.objective or 0) - (free.initial_objective or 0))
    unit = max(gain, 1e-3 * np.abs(start.slope).max() * (1 + np.abs(start.rewards).max()), 1e-9)
    # Blended levels meet the cap only in the limit, so they aim a little under it.
    cap_unit, margin = abs(cap) or 1.0, 1e-8 if rules.discrete else 1e-4
    thorough = rules.discrete and (limits.upper > limits.lower).sum() <= FEW
    stiffness, tried = 0.0, list[Floats]()
    for _ in range(ROUNDS):
        allowed = best is not start and not best.excess
        place, level = levels = rules.levels(game, best.rewards)
        *bends, rise = response.bends(best, levels, kind)
        shunned = tried if allowed and thorough else []
        bend, paid = (each if shunned else each + stiffness * np.abs(each) for each in bends)
        step, slope = level - best.rewards[place], best.slope[place]
        short = (prices[place] * (slope + rise)).clip(0) - (prices[place] * slope).clip(0)
        cost = ((slope * step + bend + short) / unit).clip(-1e6, 1e6)
        paid += best.payout_slope[place] * step + (best.payout - cap) / len(best.rewards)
        excess = paid / cap_unit + margin / len(best.rewards) if cap < math.inf else 0 * step
        try:
            rewards, change = rules.choose(game, levels, cost, excess.clip(-1e6, 1e6), shunned)
        except InputError:
            if not allowed:
                raise
            break
        if allowed and change > -TOLERANCE and not thorough:
            break
        tried.append(rewards)
        new = trial(rewards)
        better = best is start or new[:2] < best[:2]
        best, stiffness = (new, stiffness / 2) if better else (best, 2 * stiffness + 0.5)
        if not best.excess and best.merit - start.value < TOLERANCE * unit:
            break
    if best.excess:
        raise InputError(f"{rules}: found no such rewards whose payout is at most {cap:g}")
    return best.rewards, best.value - start.value, objective.guarantee
