"""Dense games: fix some sites, skip the branches too light to show, and multiply out the rest.

Fixing sites bounds the memory of a product, narrows a range of utilities that exp could not hold,
and in a peaked game leaves so few sets that they can be listed. A branch's weight is bounded by
putting a plane above the couplings of its free sites, under which they are independent.
"""

import math
from collections.abc import Generator as Steps
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.special import softmax

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach
from qrgame.runtime.numerics import unpack
from qrgame.samplers.exact.products import (
    SAFE_RANGE,
    Product,
    product_bytes,
    product_seconds,
)

MOST_SITES = 38
"""Each one more doubles the time."""
_SMALLEST_PRODUCT, _LARGEST_PRODUCT = 9, 31
"""In sites. Smaller ones are all overhead. Larger ones gain no speed, and delay a time limit."""
_BRANCHING_PAYS_FROM = 25
_MOST_BRANCHES = 2**17
_SPLITTING_SHARE = 1 / 3
"""Of the time that the products would take, so much may go on looking for fewer."""
_RETREAT = 3
"""How many more sites to fix after a product proves unsafe."""
_LEAST_LOG_PARTITION = 0.1
"""Below this, taking the empty set out of a product would cost digits, and most draws."""
_NEGLIGIBLE = math.log(1e-14)
"""The branches skipped in one step hold at most this log share of Z between them."""
_CLIMBS = 32


@dataclass(frozen=True)
class _Listed:
    """Sets that are given one by one."""

    size: int
    codes: Ints
    chances: Floats
    log_weight: float

    def rates(self) -> Floats:
        sets = unpack(self.codes, self.size).astype(float)
        return (sets.T * self.chances) @ sets

    def draw(self, count: int, rng: Generator) -> Ints:
        return rng.choice(self.codes, count, p=self.chances)


@dataclass(frozen=True)
class _Multiplied:
    """The sets whose `fixed` first sites are those of `code`, and are worth `utility`."""

    product: Product
    without_empty: bool
    fixed: int = 0
    code: int = 0
    utility: float = 0.0

    def is_accurate(self, floor: float) -> bool:
        """Whether its sums are right to within rounding of a Z of at least exp(floor)."""
        if self.utility + self.product.ceiling - floor > SAFE_RANGE:
            return False
        return not self.without_empty or self.product.log_partition > _LEAST_LOG_PARTITION

    @property
    def _kept(self) -> float:
        return -math.expm1(-self.product.log_partition) if self.without_empty else 1.0

    @property
    def log_weight(self) -> float:
        return self.utility + self.product.log_partition + math.log(self._kept)

    def rates(self) -> Floats:
        free = self.product.rates() / self._kept
        if not self.fixed:
            return free
        means = np.concatenate([unpack(np.array([self.code]), self.fixed)[0], free.diagonal()])
        rates = np.outer(means, means)
        rates[self.fixed :, self.fixed :] = free
        return rates

    def draw(self, count: int, rng: Generator) -> Ints:
        codes = self.product.draw(count, rng)
        while self.without_empty and len(empty := np.flatnonzero(codes == 0)):
            codes[empty] = self.product.draw(len(empty), rng)
        return self.code | codes << self.fixed


Part = _Listed | _Multiplied


class Branches(NamedTuple):
    """Ways to visit the first few sites: the last axis has an entry for each."""

    codes: Ints
    utilities: Floats
    fields: Floats
    """What a visit to each free site would add."""

    def take(self, which: Ints) -> "Branches":
        return Branches(self.codes[which], self.utilities[which], self.fields.take(which, axis=1))

    def seconds_to_split(self) -> float:
        return 4e-5 + 8e-9 * (self.fields.size + 3 * len(self.codes))


def _branch_bytes(size: int) -> int:
    """A branch with its share of the temporary arrays and of the branches set aside."""
    return 64 * (size + 2)


class Brancher:
    """`order` renumbers the sites, the strongly coupled first: fixing them tightens bounds."""

    def __init__(self, linear: Floats, couplings: Floats, nonempty: bool) -> None:
        self.size = len(linear)
        self.nonempty = nonempty
        peak, height = _peak(linear, couplings)
        self.floor = height if peak.any() or not nonempty else float(linear.max())
        """A lower bound on log Z."""
        margins = np.abs(linear + couplings @ peak)
        influence = margins + 2 * np.abs(couplings).sum(axis=0)
        self.order = order = np.argsort(-influence, kind="stable")
        self.linear = linear[order]
        self.couplings = couplings[np.ix_(order, order)]
        self._slopes, self._constants = _planes(self.couplings, peak[order], margins[order])

    def root(self) -> Branches:
        return Branches(
            codes=np.zeros(1, np.int64), utilities=np.zeros(1), fields=self.linear[:, None]
        )

    def raise_floor(self, log_weight: float) -> None:
        self.floor = max(self.floor, log_weight)

    def could_matter(self, log_weights: ArrayLike, count: int) -> Sets:
        """Whether `count` such weights would show in Z."""
        return np.greater_equal(log_weights, self.floor + _NEGLIGIBLE - math.log(count))

    def split(self, branches: Branches) -> Branches:
        """Fix the next site both ways, and keep the branches that could matter."""
        codes, utilities, fields = branches
        site = self.size - len(fields)
        both = Branches(
            np.concatenate([codes, codes | 1 << site]),
            np.concatenate([utilities, utilities + fields[0]]),
            np.concatenate([fields[1:], fields[1:] + self.couplings[site + 1 :, site, None]], 1),
        )
        matters = self.could_matter(self.bounds(both), len(both.codes))
        if self.nonempty and site + 1 == self.size:
            matters &= both.codes != 0
        return both.take(np.flatnonzero(matters))

    def bounds(self, branches: Branches) -> Floats:
        """No branch has a greater log weight. Under a plane the free sites are independent."""
        fixed = self.size - len(branches.fields)
        odds = branches.fields + self._slopes[fixed:, fixed, None]
        # log(1 + exp(t)) <= (t + sqrt(t^2 + 2)) / 2, which is quicker and cannot overflow.
        linear = odds.sum(axis=0)
        odds *= odds
        odds += 2
        gains = (linear + np.sqrt(odds, out=odds).sum(axis=0)) / 2
        return branches.utilities + self._constants[fixed] + gains


def _peak(linear: Floats, couplings: Floats) -> tuple[Floats, float]:
    """A good set and its utility, by steepest ascent. It affects the speed alone."""
    sets = (np.random.default_rng(0).random((_CLIMBS, len(linear))) < 0.5).astype(float)
    climbs = np.arange(_CLIMBS)
    for _ in range(2 * len(linear)):
        gains = (1 - 2 * sets) * (linear + sets @ couplings)
        best = gains.argmax(axis=1)
        rising = gains[climbs, best] > 0
        if not rising.any():
            break
        sets[climbs, best] = sets[climbs, best] != rising
    heights = np.vecdot(sets, linear + sets @ couplings / 2)
    return sets[heights.argmax()], float(heights.max())


def _planes(couplings: Floats, peak: Floats, margins: Floats) -> tuple[Floats, Floats]:
    """For the sites from k on, x'Jx / 2 <= slopes[:, k].x + constants[k], with equality at peak.

    With y = |x - peak|, the quadratic part is a sum of c y_i y_j. Drop those with c < 0, and bound
    the others by c (w y_i + (1 - w) y_j), charging more to the site that is harder to flip.
    """
    signs = 1 - 2 * peak
    shares = (margins[:, None] + 1) / (margins[:, None] + margins + 2)
    charges = np.maximum(couplings * np.outer(signs, signs), 0) * shares
    slopes, pulls = np.zeros((2, len(peak), len(peak) + 1))
    pulls[:, -2::-1] = (couplings * peak)[:, ::-1].cumsum(axis=1)
    slopes[:, -2::-1] = signs[:, None] * charges[:, ::-1].cumsum(axis=1)
    slopes += pulls
    return slopes, peak @ np.tril(pulls / 2 - slopes)


class Dense:
    nbytes = 0

    def __init__(self, size: int, nonempty: bool, max_bytes: int) -> None:
        if size > MOST_SITES:
            raise OutOfReach(f"matrix products reach {MOST_SITES} sites, not {size}")
        self.nonempty = nonempty
        self.largest = min(size, _LARGEST_PRODUCT)
        # A product is still held while the next is made, and the branches get the other half.
        while self.largest and 4 * product_bytes(self.largest) > max_bytes:
            self.largest -= 1
        self.most_branches = min(max_bytes // 2 // _branch_bytes(size), _MOST_BRANCHES)
        if self.most_branches < 2 or self.largest < min(size, _SMALLEST_PRODUCT):
            raise OutOfReach(f"matrix products on {size} sites need more memory than that")
        self.most_seconds = 2.0 ** (size - self.largest) * product_seconds(self.largest)
        """As if no branch could be skipped."""

    def seconds(self, model: ChoiceModel) -> float:
        return self.most_seconds

    def totals(self, model: ChoiceModel) -> tuple[float, Floats]:
        places, parts = self._partition(model)
        log_partition = -math.inf
        rates = np.zeros((model.size, model.size))
        for so_far, share, part in _with_shares(parts):
            log_partition = so_far
            rates = (1 - share) * rates + share * part.rates()
        first, second = places[model.graph.pairs.T]
        return log_partition, np.concatenate([rates[places, places], rates[first, second]])

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Sets:
        """Each part takes over each draw with its share of the weight so far: one pass will do."""
        places, parts = self._partition(model)
        codes = np.zeros(count, np.int64)
        for _, share, part in _with_shares(parts):
            if taken := rng.binomial(count, share):
                codes[rng.choice(count, taken, replace=False)] = part.draw(taken, rng)
        return np.take(unpack(codes, model.size), places, axis=1)

    def _partition(self, model: ChoiceModel) -> tuple[Ints, Iterator[Part]]:
        """Parts that hold all the weight between them, and where each site stands in them."""
        linear = model.linear
        couplings = model.coupling_matrix()
        if model.size == self.largest < _BRANCHING_PAYS_FROM:
            whole = _Multiplied(Product(linear, couplings), without_empty=self.nonempty)
            if whole.is_accurate(floor=linear.max()):
                return np.arange(model.size), iter([whole])
        brancher = Brancher(linear, couplings, self.nonempty)
        return np.argsort(brancher.order), self._parts(brancher)

    def _parts(self, brancher: Brancher) -> Iterator[Part]:
        """Branches wait on a stack, each with the most sites that a product of it may have."""
        pending = [(brancher.root(), self.largest)]
        while pending:
            branches, largest = pending.pop()
            branches, no_room = self._cheapest_depth(brancher, branches, largest)
            free, count = branches.fields.shape
            if no_room:
                pending += [(branches.take(half), largest) for half in _halves(count)]
            elif free:
                unsafe = yield from self._multiply(brancher, branches)
                if len(unsafe.codes):
                    pending.append((unsafe, max(free - _RETREAT, 0)))
            elif count:
                chances = softmax(branches.utilities)
                log_weight = float(branches.utilities.max() - np.log(chances.max()))
                brancher.raise_floor(log_weight)
                yield _Listed(brancher.size, branches.codes, chances, log_weight)

    def _cheapest_depth(
        self, brancher: Brancher, branches: Branches, largest: int
    ) -> tuple[Branches, bool]:
        """Fix more sites while that takes little time beside the products that it might save.

        The flag says that it would have gone on, had there been room.
        """
        best = branches
        least = math.inf
        spent = 0.0
        while True:
            check_deadline()
            free, count = branches.fields.shape
            if not free or not count:
                return branches, False
            if free <= largest:
                if count * product_seconds(free) < least:
                    best = branches
                    least = count * product_seconds(free)
                spent += branches.seconds_to_split()
                if spent > _SPLITTING_SHARE * least:
                    return best, False
            if 2 * count > self.most_branches:
                return (branches, True) if best is branches or free > largest else (best, False)
            branches = brancher.split(branches)

    def _multiply(self, brancher: Brancher, branches: Branches) -> Steps[Part, None, Branches]:
        """A product for each branch, heaviest first. Return those left at the first unsafe one."""
        fixed = brancher.size - len(branches.fields)
        order = np.argsort(-brancher.bounds(branches))
        for done, k in enumerate(order):
            check_deadline()
            code = int(branches.codes[k])
            utility = float(branches.utilities[k])
            product = Product(branches.fields[:, k], brancher.couplings[fixed:, fixed:])
            if not brancher.could_matter(utility + product.ceiling, 2**brancher.size):
                continue
            part = _Multiplied(
                product,
                without_empty=self.nonempty and not code,
                fixed=fixed,
                code=code,
                utility=utility,
            )
            if not part.is_accurate(brancher.floor):
                return branches.take(order[done:])
            brancher.raise_floor(part.log_weight)
            yield part
        return branches.take(order[:0])


def _halves(count: int) -> list[Ints]:
    """The first half comes last, to be taken first from a stack."""
    return np.array_split(np.arange(count), 2)[::-1]


def _with_shares(parts: Iterator[Part]) -> Iterator[tuple[float, float, Part]]:
    """Each part, after the log of the weight so far and the part's share of that."""
    total = -math.inf
    for part in parts:
        total = float(np.logaddexp(total, part.log_weight))
        yield total, math.exp(part.log_weight - total), part
