"""The utility of every point of a cell, by the Walsh-Hadamard transform.

In spins s = 1 - 2x, u is a constant plus a term for each site and each pair. On an affine subspace
with coordinates z, each term is a Walsh function c (-1)^(mask . z). So one transform of the c's,
placed at their masks, gives u at every z in a few nanoseconds each, however dense the model.
"""

from collections.abc import Iterator

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.xor.parities import Subspace

_BLOCK_BITS = 15
"""A block of this many coordinates stays in the processor's cache."""
_RADIX = 32
"""The transform is a few products with the Hadamard matrix of this order."""


def scan(model: ChoiceModel, cell: Subspace, thresholds: Floats) -> Iterator[Sets]:
    """The points that meet k parities and have u >= thresholds[k], whatever the constraints."""
    bits = len(cell.basis)
    site_masks = cell.basis.T @ (1 << np.arange(bits))
    masks, coefficients = _walsh_terms(model, cell.origin, site_masks)
    # A point's highest coordinate says how many parities it meets. The origin meets them all.
    by_length = np.r_[thresholds[-1], thresholds[cell.depths]]
    low_bits = min(bits, _BLOCK_BITS)
    points = 1 << low_bits
    first_block = by_length[: low_bits + 1].repeat(np.r_[1, 1 << np.arange(low_bits)])
    for start in range(0, 1 << bits, points):
        check_deadline()
        spectrum = np.bincount(masks % points, coefficients * _signs(masks & start), points)
        least = by_length[start.bit_length()] if start else first_block
        found = start + np.flatnonzero(_transform(np.asarray(spectrum, float)) >= least)
        if len(found):
            yield cell.origin ^ (_signs(found[:, None] & site_masks) < 0)


def _walsh_terms(model: ChoiceModel, origin: Sets, site_masks: Ints) -> tuple[Ints, Floats]:
    first, second = model.graph.pairs.T
    spins = np.where(origin, -1.0, 1.0)
    couplings = model.couplings
    fields = model.linear + np.bincount(np.r_[first, second], np.tile(couplings, 2), model.size) / 2
    constant = model.offset + model.linear.sum() / 2 + couplings.sum() / 4
    masks = np.concatenate([[0], site_masks, site_masks[first] ^ site_masks[second]])
    terms = [constant], -fields * spins / 2, couplings * spins[first] * spins[second] / 4
    return masks, np.concatenate(terms)


def _signs(words: Ints) -> Floats:
    return 1.0 - 2 * (np.bitwise_count(words) & 1)


_HADAMARD = _signs(np.arange(_RADIX)[:, None] & np.arange(_RADIX))


def _transform(values: Floats) -> Floats:
    """Each product transforms the leading digit of the index, and moves it to the end."""
    left = len(values)
    while left > 1:
        order = min(left, _RADIX)
        values = values.reshape(order, -1).T @ _HADAMARD[:order, :order]
        left //= order
    return values.ravel()
