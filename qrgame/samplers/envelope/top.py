"""The likeliest sets, proved by branch and bound on the envelope.

With no sum to bound, a node's bound is the peak less its squares. A beam search gives a floor that
the k-th best set cannot be below, and then every node above the floor is expanded.
"""

import math

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.envelope.cells import MAX_SPREAD, NODE_SECONDS, Fitted, Relaxation
from qrgame.samplers.envelope.tree import Nodes, grow

_MOST_SECONDS = 30.0
"""By operation counts."""
_MOST_TIES = 100_000
"""For the last place. No bound can tell them apart, so each must be listed."""
_ROUNDING = 1e-6
"""In scaled utility. Sets this near the floor are kept, and their own utilities decide."""
_FIRST_SCALE = 4.0
"""What a typical site's field is scaled to, before a floor is known."""
_GAP_PER_SITE = 1.0
"""The scale then makes the peak this far above the floor, which gives the smallest trees."""
_BEAM = 2
_LEAST_BEAM = 512


def likeliest(model: ChoiceModel, k: int) -> Sets:
    """The k best sets that meet the linear rows, best first, or all of them if there are fewer.

    Routes and custom constraints are not looked at.
    """
    largest = MAX_SPREAD / 2 / max(np.abs(model.parameters).sum(), 1e-100)
    typical = np.abs(model.parameters).sum() / model.size
    scale = _FIRST_SCALE / typical if typical else 1.0
    relaxation = Relaxation(model, scale)
    root = relaxation.open(relaxation.root)
    lowest = _beam_floor(root, k)
    if 0 < (gap := _root(root).logs[0] - lowest) < math.inf:
        rescaled = min(scale * _GAP_PER_SITE * model.size / gap, largest)
        lowest *= rescaled / scale
        relaxation = Relaxation(model, rescaled)
    sets = _branch_and_bound(relaxation, k, lowest)
    return sets[np.argsort(-model.utility(sets), kind="stable")[:k]]


def _root(fitted: Fitted) -> Nodes:
    envelope = fitted.envelope
    return Nodes.root(len(fitted.cell.free), envelope.log_bound - envelope.ceilings.sum())


def _leaves(fitted: Fitted, nodes: Nodes) -> tuple[Sets, Floats]:
    sets = fitted.whole(nodes.sets(len(fitted.cell.free)))
    allowed, excess = fitted.relaxation.allowed(sets)
    return sets[allowed], (nodes.logs - excess)[allowed]


def _kth(values: Floats, k: int) -> float:
    return float(np.partition(values, -k)[-k]) if len(values) >= k else -math.inf


def _beam_floor(fitted: Fitted, k: int) -> float:
    size, width = len(fitted.cell.free), max(_BEAM * k, _LEAST_BEAM)
    tree = fitted.tree()._replace(ceilings=np.zeros(size))
    depth, nodes = 0, _root(fitted)
    while depth < size:
        check_deadline()
        if len(nodes.logs) > width:
            nodes = nodes.take(np.argpartition(nodes.logs, -width)[-width:])
        depth, nodes, *_ = grow(tree, nodes, depth, -math.inf, width)
    return _kth(_leaves(fitted, nodes)[1], k)


def _branch_and_bound(relaxation: Relaxation, k: int, floor: float) -> Sets:
    """The sets that are above the floor and as good as the k-th best, to within rounding."""
    sets, utilities = np.zeros((0, len(relaxation.root.fixed)), dtype=bool), np.zeros(0)
    cells = [relaxation.root]
    while cells:
        check_deadline()
        if relaxation.seconds > _MOST_SECONDS or len(sets) > k + _MOST_TIES:
            raise OutOfReach("envelope cannot rank these sets: too many are nearly the best")
        fitted = relaxation.open(cells.pop(), enough=floor)
        size = len(fitted.cell.free)
        tree = fitted.tree()._replace(ceilings=np.zeros(size))
        growth = grow(tree, _root(fitted), 0, floor - _ROUNDING, max(4 * fitted.width, 4 * k))
        relaxation.seconds += growth.steps * NODE_SECONDS
        if growth.depth < size:
            cells += fitted.split()
        elif len(growth.heavy.logs):
            more, theirs = _leaves(fitted, growth.heavy)
            sets, utilities = np.r_[sets, more], np.r_[utilities, theirs]
            floor = max(floor, _kth(utilities, k))
            kept = utilities >= floor - _ROUNDING
            sets, utilities = sets[kept], utilities[kept]
    return sets
