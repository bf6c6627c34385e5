"""How rewards reach the followers' utilities.

Reward k adds weight[k] * reward[k] * (theta[k] . statistics(x)) to the utility of a set x. Types
with the same weights form a *group*. Every objective is linear in the types of a group, so the
leader needs only each group's mean response.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from qrgame.game.followers import Follower
from qrgame.game.game import Game
from qrgame.runtime.arrays import Floats, Ints

_LEAST_UNIT = 1e-30
"""The unit of a reward that moves nobody: steps are divided by it."""


class Incentives:
    def __init__(self, game: Game, types: Sequence[Follower]) -> None:
        self.game = game
        self._theta = game.rewards.theta
        distinct = {(weight := game.reward_weight(each)).tobytes(): weight for each in types}
        self._numbers = {key: number for number, key in enumerate(distinct)}
        self.weights = np.array(list(distinct.values()))
        """Groups by rewards."""
        self.shares = np.bincount(self.groups(types), [each.share for each in types])
        """Each group's share of the crowd."""
        valued = game.leader.values != 0
        valued[game.rewarded] = False
        self.columns: Ints = np.append(game.rewarded, np.flatnonzero(valued))
        """The statistics that rewards touch, and then any others that the leader values."""
        self.units = np.maximum(np.abs(self.weights).max(axis=0) * game.rewards.reach, _LEAST_UNIT)
        """The most that one point of each reward adds to a set's utility."""

    def groups(self, followers: Sequence[Follower]) -> Ints:
        weights = map(self.game.reward_weight, followers)
        return np.array([self._numbers[each.tobytes()] for each in weights])

    def earned(self, moments: Floats) -> Floats:
        """How often each reward is earned."""
        return self._by_reward(self._theta, moments)

    def earned_variances(self, variances: Floats) -> Floats:
        """The variance of that, if the statistics were independent."""
        return self._by_reward(self._squares, variances)

    def spread(self, rewards: Floats) -> Floats:
        """What rewards add to each statistic: the transpose of `earned`."""
        added = np.zeros((*rewards.shape[:-1], len(self.columns)))
        if self.game.rewards.on != "sites":
            rewards = (self.game.rewards.theta_transposed @ rewards.T).T
        added[..., : self._theta.shape[1]] = rewards
        return added

    def _by_reward(self, matrix: Floats, values: Floats) -> Floats:
        values = values[..., : self._theta.shape[1]]
        return values if self.game.rewards.on == "sites" else (matrix @ values.T).T

    @cached_property
    def _squares(self) -> Floats:
        return self._theta.power(2)
