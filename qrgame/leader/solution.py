"""What a solve returns."""

import csv
import io
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qrgame.game.game import Game
from qrgame.leader.objectives import Kind
from qrgame.results import Result
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import QrgameError
from qrgame.runtime.files import write_output

_TRACED = "iteration", "seconds", "sampler", "effort", "milp_solves", "objective", "gain", "gap"


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """One round, at the rewards where it sampled. Its figures are the run's own estimates."""

    iteration: int
    seconds: float
    sampler: str
    effort: int
    milp_solves: int
    gain: float
    """How much better the objective has become so far."""
    gap: float
    """The most that is left to gain to first order, if this round's gradient were exact."""
    objective: float | None = None
    """Filled in once the run has ended."""
    rewards: Floats = field(repr=False)


@dataclass(frozen=True)
class Theorem:
    """Theorem 3.1 or 3.3 for one run. Its constants are the largest that the run met."""

    name: str
    sigma_squared: float
    G: float
    R: float
    largest_step: float | None
    step_condition: bool
    sign_condition: bool
    bound: float | None
    """On the expected loss. It holds only if both conditions do; None without a delta."""
    measured_loss: float | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Solution(Result):
    """The rewards that `solve` found, their figures, and how far they can be trusted."""

    status: str
    """"converged", "completed" (the paper's T steps), "noise limit", "out of rounds",
    "unfinished" (a time limit, Ctrl-C or the callback) or "out of reach" (of every sampler)."""
    rewards: Floats
    """In the game's shape: one for each site or term, or n by n for pairs."""
    objective: float | None = None
    """Lower is better, but for "payoff"."""
    objective_error: float = 0.0
    """One standard error."""
    initial_objective: float | None = None
    """At the present rewards: none, unless the game gives `initial`."""
    gap_bound: float | None = None
    """No allowed rewards have an objective lower than this one's by more."""
    gap_sampler: str | None = None
    """Whose gradient gave the bound and the objective. Unless "exact", it holds at about 95%."""
    local: bool = False
    """Whether the problem is not convex, so that the answer is a local optimum with no bound."""
    stationarity: float | None = None
    """For a local optimum, the most that allowed rewards could gain to first order."""
    starts: int | None = None
    """For a problem that is not convex, how many starts were followed to an optimum."""
    starts_at_best: int | None = None
    """How many of them reached this one."""
    rates_before: Floats | None = None
    """The crowd's visit rates at the present rewards."""
    rates_after: Floats | None = None
    """The same at `rewards`."""
    rates_wanted: Floats | None = None
    """The target's, in "dm"."""
    theorem: Theorem | None = None
    """With PaperSgd, what the paper's theorem says of the run."""
    moments_before: Floats | None = field(default=None, repr=False)
    """`rates_before`, and then the rates of the pairs that carry rewards."""
    moments_after: Floats | None = field(default=None, repr=False)
    """The same at `rewards`."""
    last_rewards: Floats = field(repr=False)
    """The last iterate, which PaperSgd averages with the others."""
    trace: tuple[Step, ...] = field(default=(), repr=False)
    game: Game = field(repr=False)
    """The game that was solved. The rewards keep its limits."""
    kind: Kind = field(repr=False)
    """Its objective, as `solve` took it."""

    def __post_init__(self) -> None:
        check_limits(self.game, self.rewards)

    @classmethod
    def unstarted(cls, game: Game, kind: Kind) -> "Solution":
        rewards = game.rewards.initial.reshape(game.rewards.shape)
        return cls(
            status="unfinished",
            guarantee=None,
            sampler=None,
            rewards=rewards,
            last_rewards=rewards,
            sites=game.sites,
            reward_names=game.rewards.names,
            game=game,
            kind=kind,
        )

    def is_for(self, game: Game, kind: Kind) -> bool:
        """Whether the figures are this game's. To any other, a solution is only its rewards."""
        if kind != self.kind or game.constraints.custom != self.game.constraints.custom:
            return False
        return game is self.game or game.to_dict() == self.game.to_dict()

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"theorem": self.theorem and asdict(self.theorem)}

    def write_trace(self, path: str | Path) -> None:
        """Write a CSV row for each round."""
        text = io.StringIO()
        rows = ([getattr(step, column) for column in _TRACED] for step in self.trace)
        csv.writer(text, lineterminator="\n").writerows([_TRACED, *rows])
        write_output(path, text.getvalue(), "trace")


def check_limits(game: Game, rewards: Floats) -> None:
    """The last check on all rewards that leave the package."""
    if broken := game.rewards.limits.broken(rewards.ravel()):
        raise QrgameError(f"{broken}: the rewards found would break this limit")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C in a solve. `solution` holds the best rewards so far."""

    def __init__(self, solution: Solution) -> None:
        super().__init__()
        self.solution = solution
