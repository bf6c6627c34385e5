"""The likeliest sets, proved by branch and bound on the envelope.

With no sum to bound, a node's bound is the peak less its squares. A beam search gives a floor that
the k-th best set cannot be below, and then every node above the floor is expanded. Scaling u
changes no rank, so it is scaled to whatever makes the trees small.
"""

import math

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.envelope.relaxation import MAX_UTILITY, Relaxation, relax
from qrgame.samplers.envelope.subtrees import Subtree
from qrgame.samplers.envelope.tree import STEP_SECONDS, beam, grow

_MOST_SITES = 2000
_MOST_TIES = 100_000
"""For the last place. No bound can tell them apart, so each must be listed."""
_ROUNDING = 1e-4
"""In scaled utility. Sets this near the floor are kept, and their own utilities decide."""
_FIRST_SCALE = 32.0
"""What the terms of a typical site add up to in the beam search."""
_GAP_PER_SITE = 2.0
"""In the proof, the peak is this far above the floor. Half or five times this is about as good."""
_TOO_MANY = "envelope cannot rank these sets: too many are nearly the best"
_LEAST_BEAM = 512
_WIDER = 4
"""Than a sampler's tree, which must pay for walkers too."""


def likeliest(model: ChoiceModel, k: int, most_seconds: float = 60.0) -> Sets:
    """The k best sets that meet the linear rows, best first, or all of them if there are fewer.

    Routes and custom constraints are not looked at. It gives up once it has counted, or can
    foresee, `most_seconds` of work.
    """
    if model.size > _MOST_SITES:
        raise OutOfReach(f"envelope ranks the sets of at most {_MOST_SITES:,} sites")
    sizes = np.abs(model.linear) + np.abs(model.coupling_matrix()).sum(axis=1) / 2
    sizes = sizes[sizes > 0] if sizes.any() else np.ones(1)
    largest = MAX_UTILITY / 2 / sizes.sum()
    scale = min(_FIRST_SCALE / np.median(sizes), largest)
    relaxation = relax(ChoiceModel(model.graph, scale * model.parameters, model.constraints))
    root = Subtree.whole(relaxation).fitted(relaxation)
    leaves = beam(root.tree.of_maxima(), width=max(k, _LEAST_BEAM))
    floor = _kth(root.allowed(leaves.sets(), leaves.logs)[1], k)
    if 0 < (gap := root.envelope.peak - floor) < math.inf:
        growth = min(_GAP_PER_SITE * model.size / gap, largest / scale)
        relaxation = relaxation.scaled(growth)
        floor *= growth
    sets = _branch_and_bound(relaxation, k, floor, most_seconds)
    return sets[np.argsort(-model.utility(sets), kind="stable")[:k]]


def _branch_and_bound(relaxation: Relaxation, k: int, floor: float, most_seconds: float) -> Sets:
    """The sets that are above the floor and as good as the k-th best, to within rounding."""
    sets = np.zeros((0, len(relaxation.diagonal)), dtype=bool)
    utilities = np.zeros(0)
    subtrees = [Subtree.whole(relaxation)]
    seconds = 0.0
    while subtrees:
        check_deadline()
        if seconds > most_seconds or len(sets) > k + _MOST_TIES:
            raise OutOfReach(_TOO_MANY)
        fitted = subtrees.pop().fitted(relaxation, floor)
        tree = fitted.tree.of_maxima()
        width = _WIDER * max(fitted.width, k)
        growth = grow(tree, tree.root, floor - _ROUNDING, width=width, light=False)
        seconds += fitted.seconds + growth.steps * STEP_SECONDS
        if growth.heavy.depth < fitted.size:
            foreseeable = not fitted.fixed.any() and floor > -math.inf
            if foreseeable and fitted.predicted_seconds(floor) > most_seconds:
                raise OutOfReach(_TOO_MANY)
            subtrees += fitted.split()
        elif len(growth.heavy.logs):
            more, theirs = fitted.allowed(growth.heavy.sets(), growth.heavy.logs)
            seconds += len(more) * fitted.size * STEP_SECONDS
            sets = np.r_[sets, more]
            utilities = np.r_[utilities, theirs]
            floor = max(floor, _kth(utilities, k))
            kept = utilities >= floor - _ROUNDING
            sets = sets[kept]
            utilities = utilities[kept]
    return sets


def _kth(values: Floats, k: int) -> float:
    return float(np.partition(values, -k)[-k]) if len(values) >= k else -math.inf
