"""What followers do under given rewards: their rates, and sets drawn from their choice."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qrgame.followers.crowd import Crowd, whole, within
from qrgame.game.game import Game
from qrgame.game.keys import Model, RewardsLike
from qrgame.game.labels import is_a
from qrgame.leader.certificate import objective_at
from qrgame.leader.objectives import Kind
from qrgame.results import Ledger, Result, Table
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.errors import InputError
from qrgame.runtime.seeds import stream
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve

MAX_SAMPLE_CELLS = 500_000_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluation(Result):
    """What `evaluate` returns. With several types of follower, figures are means by share."""

    log_partition: float | None
    """log Z."""
    log_partition_error: float | None
    """One standard error, as are the other errors. None where the sampler cannot tell."""
    visit_rates: Floats
    """The probability that each site is in a follower's set."""
    visit_rate_errors: Floats | None
    objective: float | None = None
    """The leader's objective, if a `kind` was given."""
    objective_error: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluations(Result):
    """What `evaluate_many` returns: an Evaluation's figures, with a row for each reward vector.

    NaN stands for None. Its tables are "visit_rates" and "figures".
    """

    log_partition: Floats
    log_partition_error: Floats
    visit_rates: Floats
    visit_rate_errors: Floats
    objective: Floats
    objective_error: Floats
    rows: Sequence[Any] = field(default=(), repr=False)
    """The index of the DataFrame that held the rewards, if one did."""

    def _tables(self) -> dict[str, Table]:
        rates = Table.of(self.visit_rates, self.sites, self.rows)
        figures = {k: v for k, v in self._figures().items() if getattr(v, "ndim", 0) == 1}
        return {"visit_rates": rates, "figures": Table(rates.rows, figures)}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Sample(Result):
    """What `sample` returns."""

    sets: Sets = field(repr=False)
    """Booleans, with a row for each set and a column for each site."""

    def _tables(self) -> dict[str, Table]:
        return {"sets": Table.of(self.sets, self.sites)}


def evaluate(
    game: Game | Model,
    rewards: RewardsLike | None = None,
    kind: Kind | None = None,
    *,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    effort: int = 16384,
    time_limit: float | None = None,
) -> Evaluation:
    """log Z and visit rates, at the present rewards by default; with `kind`, the objective too.

    A sampled answer is about as good as `effort` independent draws. After `time_limit` seconds it
    raises OutOfTime.
    """
    crowd = Crowd(game, rewards, sampler, seed, effort)
    with within(time_limit):
        figures = _figures(game, kind, crowd)
    known: Any = {
        k: None if np.isnan(v).all() else v if v.ndim else float(v) for k, v in figures.items()
    }
    return Evaluation(**crowd.summary(), **known)


def evaluate_many(
    game: Game,
    rewards: Iterable[RewardsLike],
    kind: Kind | None = None,
    *,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    effort: int = 16384,
    time_limit: float | None = None,
) -> Evaluations:
    """`evaluate` at each of several reward vectors: a list, or an array's or DataFrame's rows.

    They share the samplers' plans and the random numbers, and all are checked before any work.
    """
    if not isinstance(game, Game):
        raise InputError("game: only a Game takes rewards")
    given: Any = rewards
    labelled = is_a(given, "pandas", "DataFrame")
    vectors = [row for _, row in given.iterrows()] if labelled else given
    vectors = list(vectors) if isinstance(vectors, Iterable) else []
    if not vectors or any(map(np.isscalar, vectors)):
        raise InputError("rewards: needs a list of reward vectors; `evaluate` takes one")
    vectors = [game.rewards.flat(each, f"rewards[{k}]") for k, each in enumerate(vectors)]
    selector, ledger, found = resolve(sampler), Ledger(), []
    with within(time_limit):
        for vector in vectors:
            crowd = Crowd(game, vector, selector, seed, effort)
            crowd.ledger = ledger
            found.append(_figures(game, kind, crowd))
    stacked: Any = {key: np.array([each[key] for each in found]) for key in found[0]}
    return Evaluations(**crowd.summary(), **stacked, rows=list(given.index) if labelled else ())


def sample(
    game: Game | Model,
    count: int,
    rewards: RewardsLike | None = None,
    *,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
    time_limit: float | None = None,
) -> Sample:
    """Draw `count` sets as the crowd would, at the present rewards by default."""
    crowd = Crowd(game, rewards, sampler, seed)
    count = whole(count, "count", 1, MAX_SAMPLE_CELLS // max(len(crowd.sites), 50))
    with within(time_limit):
        sets = crowd.draw(count, stream(seed))
    return Sample(**crowd.summary(), sets=sets)


def _figures(game: object, kind: Kind | None, crowd: Crowd) -> dict[str, Any]:
    """An Evaluation's own fields as arrays, with NaN for what is unknown."""
    objective, error, size = None, None, len(crowd.sites)
    if kind is None:
        estimates = crowd.estimates()
    elif isinstance(game, Game):
        objective, error, estimates = objective_at(
            game, kind, crowd.rewards, crowd.selector, crowd.seed, crowd.effort, crowd.ledger
        )
    else:
        raise InputError("game: a bare model has no leader, and so no objective")
    log_z, log_z_error = crowd.mean(
        [each.log_partition for each in estimates], [each.log_partition_error for each in estimates]
    )
    rates, rate_errors = crowd.mean(
        [each.visit_rates for each in estimates], [each.moment_errors[:size] for each in estimates]
    )
    return {
        "log_partition": log_z,
        "log_partition_error": log_z_error,
        "visit_rates": rates.clip(0, 1),
        "visit_rate_errors": rate_errors,
        "objective": np.array(objective, dtype=float),
        "objective_error": np.array(None if objective is None else error, dtype=float),
    }
