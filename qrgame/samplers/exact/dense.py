"""Dense games: fix some sites, skip the branches too light to show, and multiply out the rest.

Fixing sites bounds the memory of a product, narrows a range of utilities that exp could not hold,
and in a peaked game leaves so few sets that they can be listed.
"""

import math
from collections.abc import Generator as Steps
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.exact.branching import Brancher, Branches, branch_bytes
from qrgame.samplers.exact.method import normalise, pick
from qrgame.samplers.exact.products import (
    SAFE_RANGE,
    Product,
    product_bytes,
    product_seconds,
    unpack,
)

MOST_SITES = 38
"""Each one more doubles the time."""
LARGEST_PRODUCT = 31
"""Larger ones gain no speed, and would keep a time limit waiting."""
SMALLEST_PRODUCT = 9
BRANCHING_PAYS_FROM = 25
RETREAT = 3
"""How many more sites to fix after a product proves unsafe."""
LEAST_LOG_PARTITION = 0.1
"""Below this, taking the empty set out of a product would cost digits, and most draws."""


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
        return self.codes[pick(self.chances.copy(), count, rng)]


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
        return not self.without_empty or self.product.log_partition > LEAST_LOG_PARTITION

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


class Dense:
    nbytes = 0

    def __init__(self, size: int, nonempty: bool, max_bytes: int) -> None:
        if size > MOST_SITES:
            raise OutOfReach(f"matrix products reach {MOST_SITES} sites, not {size}")
        self.nonempty = nonempty
        self.largest = min(size, LARGEST_PRODUCT)
        # A product is still held while the next is made, and the branches get the other half.
        while self.largest and 4 * product_bytes(self.largest) > max_bytes:
            self.largest -= 1
        self.most_branches = min(max_bytes // 2 // branch_bytes(size), 2**17)
        if self.most_branches < 2 or self.largest < min(size, SMALLEST_PRODUCT):
            raise OutOfReach(f"matrix products on {size} sites need more memory than that")

    def seconds(self, model: ChoiceModel) -> float:
        return self.most_seconds(model.size)

    def most_seconds(self, size: int) -> float:
        """As if no branch could be skipped."""
        return 2.0 ** (size - self.largest) * product_seconds(self.largest)

    def totals(self, model: ChoiceModel) -> tuple[float, Floats]:
        places, parts = self._partition(model)
        log_partition, rates = -math.inf, np.zeros((model.size, model.size))
        for so_far, share, part in _with_shares(parts):
            log_partition, rates = so_far, (1 - share) * rates + share * part.rates()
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
        linear, couplings = model.linear, model.coupling_matrix()
        if model.size == self.largest < BRANCHING_PAYS_FROM:
            whole = _Multiplied(Product(linear, couplings), self.nonempty)
            if whole.is_accurate(floor=linear.max()):
                return np.arange(model.size), iter([whole])
        brancher = Brancher(linear, couplings, self.nonempty)
        return np.argsort(brancher.order), self._parts(brancher)

    def _parts(self, brancher: Brancher) -> Iterator[Part]:
        pending = [(brancher.root(), self.largest)]
        while pending:
            branches, largest = pending.pop()
            branches, crowded = self._cheapest_depth(brancher, branches, largest)
            free, count = branches.fields.shape
            if crowded:
                pending += [(branches.take(half), largest) for half in _halves(count)]
            elif free:
                unsafe = yield from self._multiply(brancher, branches)
                if len(unsafe.codes):
                    pending.append((unsafe, max(free - RETREAT, 0)))
            elif count:
                chances = branches.utilities.copy()
                listed = _Listed(brancher.size, branches.codes, chances, normalise(chances))
                brancher.raise_floor(listed.log_weight)
                yield listed

    def _cheapest_depth(
        self, brancher: Brancher, branches: Branches, largest: int
    ) -> tuple[Branches, bool]:
        """Fix more sites while that takes little time beside the products that it might save.

        The flag says that it would have gone on, had there been room.
        """
        best, least, spent = branches, math.inf, 0.0
        while True:
            check_deadline()
            free, count = branches.fields.shape
            if not free or not count:
                return branches, False
            if free <= largest:
                if count * product_seconds(free) < least:
                    best, least = branches, count * product_seconds(free)
                spent += branches.seconds_to_split()
                if spent > least / 3:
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
            code, utility = int(branches.codes[k]), float(branches.utilities[k])
            product = Product(branches.fields[:, k], brancher.couplings[fixed:, fixed:])
            if not brancher.could_matter(utility + product.ceiling, 2**brancher.size):
                continue
            part = _Multiplied(product, self.nonempty and not code, fixed, code, utility)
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
