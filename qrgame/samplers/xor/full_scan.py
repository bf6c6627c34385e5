"""Evaluating every point of a small cell, in under a nanosecond each however dense the model.

In spins s = 1 - 2x, each site and each pair is a Walsh function of the cell's coordinates, so
one Walsh-Hadamard transform gives u at every point. Linear constraints are evaluated alike.
"""

from collections.abc import Iterator

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.xor.parities import Parities

_LANE_BITS, _ROW_BITS = 5, 11
_BLOCKS_AT_ONCE = 1 << 9
_WALSH = 1.0 - 2 * (np.bitwise_count(np.arange(1 << _LANE_BITS)[:, None] & np.arange(32)) & 1)
_WALSH = _WALSH.astype(np.float32)


def full_scan_seconds(model: ChoiceModel, level: int) -> float:
    points = 2.0 ** min(model.size - level, 200)
    return 2e-4 + 5e-10 * points * (1 + len(model.constraints.lower))


def full_scan(
    model: ChoiceModel, parities: Parities, level: int, thresholds: Floats
) -> Iterator[Sets]:
    """The points that meet k >= `level` parities, the constraints and u >= thresholds[k]."""
    nest, rows = parities.nest, model.constraints.whole
    steps = nest.steps[nest.depths >= level]
    bits = len(steps)
    masks = steps.T @ (1 << np.arange(bits))
    spins = np.where(nest.origin, -1.0, 1.0)
    coupled = model.couplings != 0
    (first, second), couplings = model.graph.pairs[coupled].T, model.couplings[coupled]
    fields = model.linear + np.bincount(np.r_[first, second], np.tile(couplings, 2), model.size) / 2
    linear = np.r_[fields[None], rows.weights]
    means = linear.sum(axis=1) / 2
    means[0] += model.offset - couplings.sum() / 4
    terms = np.zeros((len(linear), model.size + len(couplings)))
    terms[:, : model.size] = -linear * spins / 2
    terms[0, model.size :] = couplings * spins[first] * spins[second] / 4
    # A point whose highest coordinate is the k-th meets exactly depths[k] parities.
    least = thresholds[np.r_[nest.end - 1, nest.depths[:bits]]] - means[0]
    # The most that the transform, in single precision, can round by.
    rounding = 1e-7 * (np.count_nonzero(terms, axis=1) + 20) * np.abs(terms).sum(axis=1)
    lower, upper = (np.r_[0, bound - means[1:]] for bound in (rows.lower, rows.upper))
    least, lower, upper = least - rounding[0], lower - rounding, upper + rounding
    term_masks = np.r_[masks, masks[first] ^ masks[second]]
    found = np.empty(2 << (_LANE_BITS + _ROW_BITS), dtype=np.int64)
    block, blocks = 0, 1 << max(bits - _LANE_BITS - _ROW_BITS, 0)
    while block < blocks:
        check_deadline()
        span = block, min(block + _BLOCKS_AT_ONCE // len(linear) + 1, blocks)
        block, count = _scan(term_masks, terms, model.size, least, lower, upper, *span, found)
        yield nest.origin ^ (np.bitwise_count(found[:count, None] & masks) & 1).view(bool)


@kernel
def _scan(
    masks: Ints,
    terms: Floats,
    size: int,
    least: Floats,
    lower: Floats,
    upper: Floats,
    start: int,
    stop: int,
    found: Ints,
) -> tuple[int, int]:
    """Scan blocks until `stop` or until `found` may fill. Returns the next block and the count."""
    bits, lanes, count = len(least) - 1, 1 << _LANE_BITS, 0
    points = 1 << min(max(bits, _LANE_BITS), _LANE_BITS + _ROW_BITS)
    values = np.empty(points, dtype=np.float32)

    def transform(function: int, block: int) -> None:
        for point in range(points):
            values[point] = 0.0
        for term in range(size if function else len(masks)):
            odd = (masks[term] >> (_LANE_BITS + _ROW_BITS)) & block
            for shift in (32, 16, 8, 4, 2, 1):
                odd ^= odd >> shift
            weight = np.float32(terms[function, term] * (1 - 2 * (odd & 1)))
            row = values[masks[term] & (points - lanes) :]
            signs = _WALSH[masks[term] & (lanes - 1)]
            for lane in range(lanes):
                row[lane] += weight * signs[lane]
        half = lanes
        while 2 * half < points:  # two stages in each pass over memory
            for base in range(0, points, 4 * half):
                a, b = values[base : base + half], values[base + half : base + 2 * half]
                c, d = values[base + 2 * half : base + 3 * half], values[base + 3 * half :]
                for k in range(half):
                    p, q, r, s = a[k] + b[k], a[k] - b[k], c[k] + d[k], c[k] - d[k]
                    a[k], b[k], c[k], d[k] = p + r, q + s, p - r, q - s
            half *= 4
        left, right = values[:half], values[half:]
        for k in range(half if half < points else 0):
            left[k], right[k] = left[k] + right[k], left[k] - right[k]

    for block in range(start, stop):
        if count + points > len(found):
            return block, count
        first, length = count, 0
        for function in range(len(terms)):
            transform(function, block)
            if function == 0:
                done = 0
                while done < min(points, 1 << bits):
                    while (block * points + done) >> length:
                        length += 1
                    end, bar = min(points, (1 << length) - block * points), least[length]
                    span, hits = values[done:end], 0
                    for k in range(len(span)):  # this loop is vectorised, and seldom hits
                        hits += span[k] >= bar
                    for point in range(done, end if hits else done):
                        if values[point] >= bar:
                            found[count] = block * points + point
                            count += 1
                    done = end
            else:
                kept = first
                for k in range(first, count):
                    found[kept] = found[k]
                    kept += lower[function] <= values[found[k] & (points - 1)] <= upper[function]
                count = kept
            if count == first:
                break
    return stop, count
