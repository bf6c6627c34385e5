"""Dense games: fix some sites, skip the branches too light to show, and multiply out the rest.

Fixing sites bounds the memory of a product, narrows a range of utilities that exp could not hold,
and in a peaked game leaves so few sets that they can be listed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from qrgame.arrays import Floats, Ints, Sets
from qrgame.choice import ChoiceModel
from qrgame.deadline import check_deadline
from qrgame.errors import OutOfReach
from qrgame.samplers.exact.branching import NEGLIGIBLE, Branches, Brancher, branch_bytes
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
BRANCHING_PAYS_FROM = 25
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
    def __init__(self, size: int, nonempty: bool, max_bytes: int) -> None:
        if size > MOST_SITES:
            raise OutOfReach(f"matrix products reach {MOST_SITES} sites, not {size}")
        self.nonempty = nonempty
        self.largest = min(size, LARGEST_PRODUCT)
        # A product is still held while the next is made, and the branches get the other half.
        while self.largest and 4 * product_bytes(self.largest) > max_bytes:
            self.largest -= 1
        self.most_branches = min(max_bytes // 2 // branch_bytes(size), 2**18)
        if 2 ** (size - self.largest) > self.most_branches:
            raise OutOfReach(f"matrix products on {size} sites need more memory than that")

    def seconds(self, model: ChoiceModel) -> float:
        """As if no branch could be skipped."""
        return 2.0 ** (model.size - self.largest) * product_seconds(self.largest)

    def totals(self, model: ChoiceModel) -> tuple[float, Floats]:
        places, parts = self._partition(model)
        log_partition, rates = -math.inf, np.zeros((model.size, model.size))
        for log_partition, share, part in _with_shares(parts):  # noqa: B007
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
        linear, couplings = model.linear, model.coupling_matrix()
        if model.size == self.largest < BRANCHING_PAYS_FROM:
            whole = _Multiplied(Product(linear, couplings), self.nonempty)
            if whole.is_accurate(floor=linear.max()):
                return np.arange(model.size), iter([whole])
        brancher = Brancher(linear, couplings, self.nonempty)
        return np.argsort(brancher.order), self._parts(brancher)

    def _parts(self, brancher: Brancher) -> Iterator[Part]:
        pending = [brancher.root()]
        while pending:
            branches = self._cheapest_depth(brancher, pending.pop())
            if not len(branches.codes):
                continue
            fixed = brancher.size - len(branches.fields)
            if fixed == brancher.size:
                chances = branches.utilities.copy()
                listed = _Listed(fixed, branches.codes, chances, normalise(chances))
                brancher.raise_floor(listed.log_weight)
                yield listed
                continue
            unsafe = []
            for k in np.argsort(-brancher.bounds(branches)):
                check_deadline()
                code, utility = int(branches.codes[k]), float(branches.utilities[k])
                product = Product(branches.fields[:, k], brancher.couplings[fixed:, fixed:])
                # The free sites' 2^m sets are one of 2^fixed such branches.
                if utility + product.ceiling + brancher.size * math.log(2) < (
                    brancher.floor + NEGLIGIBLE
                ):
                    continue
                part = _Multiplied(product, self.nonempty and not code, fixed, code, utility)
                if part.is_accurate(brancher.floor):
                    brancher.raise_floor(part.log_weight)
                    yield part
                else:
                    unsafe.append(k)
            step = max(self.most_branches // 4, 1)
            for begin in reversed(range(0, len(unsafe), step)):
                pending.append(brancher.split(branches.take(unsafe[begin : begin + step])))

    def _cheapest_depth(self, brancher: Brancher, branches: Branches) -> Branches:
        """Fix more sites while that takes little time beside the products that it might save."""
        best, least, spent = branches, math.inf, 0.0
        while True:
            check_deadline()
            free, count = branches.fields.shape
            if not free or not count:
                return branches
            if free <= self.largest:
                if count * product_seconds(free) < least:
                    best, least = branches, count * product_seconds(free)
                spent += branches.seconds_to_split()
                if spent > least / 4 or 2 * count > self.most_branches:
                    return best
            branches = brancher.split(branches)


def _with_shares(parts: Iterator[Part]) -> Iterator[tuple[float, float, Part]]:
    """Each part, after the log of the weight so far and the part's share of that."""
    total = -math.inf
    for part in parts:
        total = float(np.logaddexp(total, part.log_weight))
        yield total, math.exp(part.log_weight - total), part
