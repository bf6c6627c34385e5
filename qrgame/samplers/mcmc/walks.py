"""Exact draws of simple paths: draw walks with no U-turn, and reject any that meets a node twice.

Let y[e] be the total weight of the walks that begin with link e and end at a destination. With
w = exp(utility), and A[e, f] = 1 where link f may follow link e,

    y = w * ([e enters the destination] + A y).

One sparse LU solves this for every destination, and a walk picks each link in proportion to y.
Every simple path is such a walk, with its own weight, so those that are accepted follow the model
exactly. If a share p of a trip's walks is accepted, its log Z is the walks' plus log p; and if n
walks fail before one is accepted, then 1 + 1/2 + ... + 1/n has a mean of exactly -log p.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy import sparse
from scipy.special import digamma

from qrgame.game.choice import ONE_CASE, ChoiceModel, Constraints
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach
from qrgame.runtime.numerics import systematic
from qrgame.samplers.base import Estimate
from qrgame.samplers.mcmc.chains import REPLICATES, STUDENT, per_chain, pooled

_PILOT_DRAWS = 128
_PILOT_TRIES, _MOST_TRIES = 40, 240
"""Walks a draw, on average. The pilot is strict, so that what it accepts is not refused later."""
_MOST_FAILURES = 5000
"""Of any one draw, since a rare trip can be hopeless though the average is good."""
_SMALLEST = 1e-200
"""A trip whose weight is below this share of the largest may have lost walks to underflow."""
_MOST_CELLS = 20_000_000
"""Turns, or destinations times links. A few such tables are held at once."""
_CELLS_AT_ONCE = 1 << 22
_SECONDS_A_TURN, _SECONDS_A_LINK, _SECONDS_A_STEP = 2e-8, 1e-9, 3e-8
"""To solve for one destination, to write and count a draw, and to take one step of a walk."""
_ADVISED_FACTORS = 1.5, 2, 3, 5, 10, 30
_ADVISED_COSTS = 1, 3, 10


class _TooFewPaths(OutOfReach):
    """Sharper followers might be within reach."""


class _Network:
    """The links that the trips can use, sorted by their tails, and the turns between them."""

    def __init__(self, constraints: Constraints) -> None:
        assert constraints.route is not None
        route = constraints.route
        usable = np.flatnonzero(constraints.usable_links(closed=constraints.forced[1]))
        self.sites = usable[np.argsort(route.tails[usable], kind="stable")]
        self.route = replace(route, tails=route.tails[self.sites], heads=route.heads[self.sites])
        self.starts = np.searchsorted(self.route.tails, np.arange(route.nodes + 1))
        """Where the links out of each node start."""
        self.sources = constraints.trips[:, 0]
        self.sinks, self.destinations = np.unique(constraints.trips[:, 1], return_inverse=True)

        tails, heads = self.route.tails, self.route.heads
        count = len(self.sites)
        if max(np.diff(self.starts)[heads].sum(), len(self.sinks) * count) > _MOST_CELLS:
            raise OutOfReach(f"walks take up to {_MOST_CELLS:,} turns, or destinations times links")
        self.exits = sparse.csr_array((np.ones(count), np.arange(count), self.starts))
        """Nodes by the links that leave them."""
        first, second = self.exits[heads].nonzero()
        onward = heads[second] != tails[first]
        self.turns = first[onward], second[onward]

    def totals(self, utility: Floats) -> tuple[Floats, Floats]:
        """y, with a row for each destination, and the log of each trip's total weight."""
        route = self.route
        utility = utility[self.sites]
        onward = self._solve(utility, self.sinks)
        shifts = np.zeros((len(self.sinks), route.nodes))
        if self._by_trip(onward).min() < _SMALLEST * max(onward.max(), 1):
            # Counting costs from those of the shortest paths leaves every walk's chance as it was.
            shifts = route.distances(np.maximum(-utility, 0), self.sinks, backwards=True)
            for row, distance in enumerate(shifts):
                with np.errstate(invalid="ignore"):
                    shifted = utility + distance[route.tails] - distance[route.heads]
                shifted[np.isinf(distance[route.heads])] = -np.inf
                onward[row] = self._solve(shifted, self.sinks[[row]])
        return onward, np.log(self._by_trip(onward)) - shifts[self.destinations, self.sources]

    def _by_trip(self, onward: Floats) -> Floats:
        return (self.exits @ onward.T)[self.sources, self.destinations]

    def _solve(self, utility: Floats, sinks: Ints) -> Floats:
        """The sum converges just where I - w A has positive pivots, taken from its diagonal."""
        from scipy.sparse.linalg import splu

        check_deadline()
        with np.errstate(over="ignore"):
            weights = np.exp(utility)
        count = len(weights)
        steps = sparse.csc_array((weights[self.turns[0]], self.turns), shape=(count, count))
        with suppress(RuntimeError):  # a pivot of exactly zero
            factors = splu(
                sparse.eye_array(count, format="csc") - steps,
                permc_spec="MMD_AT_PLUS_A",
                diag_pivot_thresh=0,
                options={"SymmetricMode": True},
            )
            arrivals = np.where(self.route.heads[:, None] == sinks, weights[:, None], 0)
            onward = factors.solve(arrivals)
            if (factors.U.diagonal() > 0).all() and ((onward >= 0) & (onward < np.inf)).all():
                return np.ascontiguousarray(onward.T)
        raise _TooFewPaths(
            "perfect draws paths from among walks, and the sum over walks diverges: going round "
            "in loops costs these followers too little"
        )


class Walks:
    """Draws for all of a model's trips, which are dealt out by demand."""

    def __init__(self, model: ChoiceModel, rng: Generator) -> None:
        constraints = model.constraints
        if model.couplings.any():
            raise OutOfReach("perfect follows a route only where no links are coupled")
        self.model = model
        self.rng = rng
        self.shares = constraints.cases.shares
        self.rows = replace(constraints, route=None, cases=ONE_CASE)
        self.network = _Network(constraints)
        self.onward, self.log_totals = self.network.totals(model.linear)

    def cost(self) -> float:
        """Predicted seconds for 10,000 draws, from a pilot."""
        sets, failures = self._paths(
            systematic(self.shares, _PILOT_DRAWS, self.rng), most_tries=_PILOT_TRIES
        )
        solving = _SECONDS_A_TURN * len(self.network.turns[0]) * len(self.network.sinks)
        walk = _SECONDS_A_LINK * self.model.size + _SECONDS_A_STEP * sets.sum(axis=1).mean()
        return float(solving + 10_000 * (1 + failures.mean()) * walk)

    def draw(self, count: int) -> Sets:
        return self._paths(self.rng.choice(len(self.shares), size=count, p=self.shares))[0]

    def estimate(self, effort: int) -> Estimate:
        """Each replicate deals out the trips afresh. The sets of the last batch are kept."""
        wanted, room = per_chain(self.model, effort, REPLICATES)
        batches = math.ceil(wanted / room)
        # Trips are dealt in twos, so that each shows some variance of its own.
        length = 2 * math.ceil(wanted / batches / 2)
        weights = np.full(length, 1 / (length * batches))
        moments = np.zeros((REPLICATES, len(self.model.parameters)))
        log_accepted = np.zeros(REPLICATES)
        for _ in range(batches):
            hands = [systematic(self.shares, length // 2, self.rng) for _ in range(REPLICATES)]
            dealt = np.concatenate(hands).repeat(2)
            order = np.argsort(dealt, kind="stable")
            trips = dealt[order]
            replicates = order // length
            sets, failures = self._paths(trips)
            moments += [
                self.model.moments(sets[replicates == k], weights) for k in range(REPLICATES)
            ]
            harmonic = digamma(1 + failures) + np.euler_gamma
            log_accepted -= np.bincount(replicates, harmonic) / (length * batches)
        draws = REPLICATES * length * batches
        spread = STUDENT * log_accepted.std(ddof=1) / math.sqrt(REPLICATES)
        log_partition = self.model.offset + self.shares @ self.log_totals + log_accepted.mean()
        return replace(
            pooled(self.model, sets, moments, draws),
            guarantee="bounded",
            delta=1.0,
            strata=trips if self.model.constraints.mixed else None,
            log_partition=float(log_partition),
            log_partition_error=math.hypot(spread, 1 / draws),
        )

    def _paths(self, trips: Ints, most_tries: int = _MOST_TRIES) -> tuple[Sets, Ints]:
        """An allowed path for each of these trips, and how many walks failed before it."""
        sets = np.zeros((len(trips), self.model.size), bool)
        failures = np.zeros(len(trips), np.int64)
        spare = most_tries * max(len(trips), _PILOT_DRAWS)
        waiting = np.arange(len(trips))
        while len(waiting):
            some, waiting = np.split(waiting, [1 + _CELLS_AT_ONCE // self.model.size])
            sets[some], accepted = self._try(trips[some])
            failed = some[~accepted]
            failures[failed] += 1
            spare -= len(some)
            if len(failed) and (spare < 0 or failures[failed].max() > _MOST_FAILURES):
                worst = self.model.constraints.case(trips[failures.argmax()]).route
                assert worst is not None
                ruled = bool(self.rows) or self.model.constraints.cases.sizes is not None
                raise _TooFewPaths(
                    f"perfect draws paths from among walks, and too few walks {worst.trip_name()} "
                    f"avoid loops{' and meet the constraints' * ruled}"
                )
            waiting = np.r_[failed, waiting]
        return sets, failures

    def _try(self, trips: Ints) -> tuple[Sets, Sets]:
        check_deadline()
        network = self.network
        sets = np.zeros((len(trips), self.model.size), bool)
        accepted = _walk(
            network.starts,
            network.route.heads,
            network.sites,
            network.sinks,
            self.onward,
            network.sources[trips],
            network.destinations[trips],
            self.rng,
            sets,
        )
        if (sizes := self.model.constraints.cases.sizes) is not None:
            accepted &= sets.sum(axis=1) == sizes[trips]
        return sets, accepted & self.rows.allow(sets)


@contextmanager
def walking(model: ChoiceModel, rng: Generator) -> Iterator[Walks]:
    """The model's walks. A refusal says what would bring it within reach."""
    try:
        yield Walks(model, rng)
    except _TooFewPaths as refusal:
        raise OutOfReach(f"{refusal}{_advice(model, rng)}") from None


def _advice(model: ChoiceModel, rng: Generator) -> str:
    """The first change with which all the game's trips pass a pilot."""
    model = replace(model, constraints=model.constraints.cases.among or model.constraints)
    utility = model.linear
    changes = {
        f"utilities {factor:g} times as large": factor * utility for factor in _ADVISED_FACTORS
    }
    for cost in _ADVISED_COSTS:
        lower = math.ceil(max(utility.max(), 0)) + cost
        changes[f"every link's utility lower by {lower}"] = utility - lower
    for change, linear in changes.items():
        with suppress(OutOfReach):
            Walks(model.with_parameters(np.r_[linear, model.couplings]), rng).cost()
            return f". It takes the same game with {change}"
    return ""


@kernel
def _walk(
    starts: Ints,
    heads: Ints,
    sites: Ints,
    sinks: Ints,
    onward: Floats,
    sources: Ints,
    destinations: Ints,
    rng: Generator,
    sets: Sets,
) -> Sets:
    """Put one walk in each row of `sets`, and say which are simple paths."""
    simple = np.zeros(len(sets), np.bool_)
    last_met_by = np.full(len(starts), -1)
    for draw in range(len(sets)):
        weights = onward[destinations[draw]]
        node = sources[draw]
        previous = -1
        while last_met_by[node] != draw:
            last_met_by[node] = draw
            total = 0.0
            for link in range(starts[node], starts[node + 1]):
                total += weights[link] * (heads[link] != previous)
            if node == sinks[destinations[draw]]:
                # Stopping has a weight of 1. A walk that went on would have to come back.
                simple[draw] = rng.random() * (1 + total) < 1
                break
            rest = rng.random() * total
            chosen = starts[node]
            for link in range(starts[node], starts[node + 1]):
                if rest >= 0 and weights[link] > 0 and heads[link] != previous:
                    rest -= weights[link]
                    chosen = link
            sets[draw, sites[chosen]] = True
            previous = node
            node = heads[chosen]
    return simple
