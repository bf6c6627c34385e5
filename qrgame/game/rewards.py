"""What the leader's rewards attach to, and the limits on them.

A set x earns r . (theta @ statistics(x)), so a reward may be on a site, a pair, or a sum of them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from qrgame.game.choice import Graph
from qrgame.game.fields import as_array, distinct, filled, pair_names
from qrgame.game.labels import per_reward
from qrgame.game.limits import Limits
from qrgame.game.names import Names
from qrgame.game.schema import GameSpec, Range, RewardsSpec, linear_rows, numbered_pairs
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.errors import InputError

MAX_ROWS = 1000
"""The rows are held as a dense matrix, and each projection solves equations among them."""
_ROUNDING = 1e-12
"""Bounds that are to add up to the budget may miss it by this share."""


@dataclass(frozen=True, eq=False)
class Rewards:
    on: str
    shape: tuple[int, ...]
    """The shape that users see. Inside, rewards are flat."""
    names: tuple[str, ...]
    sites: tuple[str, ...]
    limits: Limits
    payout: float
    """The cap on what the whole crowd is expected to earn in a period."""
    present: Floats
    """What "before" means: no reward, unless the game gives initial ones."""
    initial: Floats
    """The allowed rewards nearest to those, where a solve starts."""
    graph: Graph
    theta: sparse.csr_array
    """Reward k is earned theta[k] . statistics(x) times, with the statistics of `graph`."""

    @cached_property
    def theta_transposed(self) -> sparse.csr_array:
        return self.theta.T.tocsr()

    @cached_property
    def reach(self) -> Floats:
        """The most that the times each reward is earned can differ between two sets."""
        return abs(self.theta).sum(axis=1)

    def flat(self, rewards: object, field: str = "rewards") -> Floats:
        """A caller's rewards, or a solution's, as a flat vector. They may break the limits."""
        rewards = per_reward(rewards, self.names, self.sites * (self.on == "pairs"), field, fill=0)
        array = as_array(rewards, field)
        return array if array.shape == self.initial.shape else filled(array, 0, self.shape, field)


def read_rewards(game: GameSpec) -> Rewards:
    spec = game.rewards or RewardsSpec()
    size = len(game.sites)
    names, rows, ends, values = _terms(spec, game.sites)
    shape = (size, size) if spec.on == "pairs" else (len(names),)
    paired = ends[:, 0] != ends[:, 1]
    graph = Graph.joining(size, ends[paired])
    columns = np.where(paired, graph.positions(ends), ends[:, 0])
    theta = sparse.csr_array((values, (rows, columns)), shape=(len(names), size + len(graph.pairs)))

    lower = filled(spec.lower, 0.0, shape, "rewards.lower")
    upper = filled(spec.upper, np.inf, shape, "rewards.upper")
    if (lower > upper).any():
        k = np.argmax(lower > upper)
        raise InputError(
            f"rewards.lower: {lower[k]:g} is above rewards.upper ({upper[k]:g}) for {names[k]!r}"
        )
    barred = np.zeros(len(names), dtype=bool)
    if game.site_details and game.site_details.rewardable:
        barred[rows[~np.array(game.site_details.rewardable)[ends].all(axis=1)]] = True
    lower[barred] = upper[barred] = 0
    limits = _with_rows(lower, upper, spec, shape)
    present = np.where(barred, 0, filled(spec.initial, 0.0, shape, "rewards.initial"))
    initial = present if limits.allow(present) else limits.project(present)
    if not limits.allow(initial):
        raise InputError("rewards.constraints: no rewards within the bounds meet them all")
    payout = np.inf if spec.payout is None or spec.payout.upper is None else spec.payout.upper
    return Rewards(
        on=spec.on,
        shape=shape,
        names=tuple(names),
        sites=tuple(game.sites),
        limits=limits.tightened(),
        payout=payout,
        present=present,
        initial=initial,
        graph=graph,
        theta=theta,
    )


def _with_rows(lower: Floats, upper: Floats, spec: RewardsSpec, shape: tuple[int, ...]) -> Limits:
    least, most = (spec.total or Range()).ends
    if lower.sum() > most + _ROUNDING * abs(most):
        raise InputError(
            f"rewards.total: the budget of {most:g} is below the {lower.sum():g} "
            "that rewards.lower already spends"
        )
    if upper.sum() < least - _ROUNDING * abs(least):
        raise InputError(
            f"rewards.total: {least:g} must be spent, but rewards.upper allows only {upper.sum():g}"
        )
    if len(spec.constraints or []) > MAX_ROWS:
        raise InputError(f"rewards.constraints: there may be at most {MAX_ROWS:,} rows")
    rows, row_lower, row_upper = linear_rows(spec.constraints, shape, "rewards.constraints")
    return Limits(lower, upper, least, most, rows, row_lower, row_upper)


def _terms(spec: RewardsSpec, sites: list[str]) -> tuple[list[str], Ints, Ints, Floats]:
    """Each reward's name, and entries (reward, two sites, value); a lone site stands twice."""
    size = len(sites)
    if (spec.on == "terms") != bool(spec.terms):
        raise InputError('rewards.terms: needed when, and only when, rewards.on is "terms"')
    if spec.on == "sites":
        return sites, np.arange(size), np.arange(size)[:, None].repeat(2, axis=1), np.ones(size)
    if spec.on == "pairs":
        rows = np.arange(size * size)
        return pair_names(sites), rows, np.column_stack(np.divmod(rows, size)), np.ones(len(rows))
    known = Names(sites)
    entries = []
    for row, term in enumerate(spec.terms or []):
        field = f"rewards.terms[{row}]"
        if not term.sites and not term.pairs:
            raise InputError(f"{field}: names no sites and no pairs")
        for name, value in term.sites.items():
            entries.append((row, [known.require(name, f"{field}.sites")] * 2, value))
        for pair, value in zip(*numbered_pairs(known, term.pairs, f"{field}.pairs"), strict=True):
            entries.append((row, pair, value))
    names = [term.name for term in spec.terms or []]
    distinct(names, "rewards.terms")
    rows, ends, values = map(np.array, zip(*entries, strict=True))
    return names, rows, ends, values
