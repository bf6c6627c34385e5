"""The visit rates from which wishes start."""

from qrgame.game.game import Game
from qrgame.game.keys import RewardsLike
from qrgame.leader.function import evaluate
from qrgame.runtime.arrays import Floats
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve


def visit_rates(
    game: Game,
    rewards: RewardsLike | None = None,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
) -> Floats:
    """The chance that one follower visits each site; by default, at the present rewards."""
    return evaluate(game, rewards, sampler=resolve(sampler).fastest(), seed=seed).visit_rates
