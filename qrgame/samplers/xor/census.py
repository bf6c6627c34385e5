"""The sets that custom constraints are known to allow.

Only the solver can see such constraints, but it checks one given set about a hundred times as fast
as it finds one. So the neighbours of allowed sets are checked, and queries are left for the rest.
"""

from dataclasses import dataclass

import numpy as np

from qrgame.arrays import Sets
from qrgame.choice import ChoiceModel
from qrgame.samplers.xor.oracle import Oracle
from qrgame.samplers.xor.search import Known

MOST_LISTED = 2000
_MOST_REMEMBERED = 1 << 16


@dataclass(eq=False)
class Census:
    sets: Sets
    complete: bool
    """True just when at most MOST_LISTED sets are allowed, whichever solver counts them."""

    @classmethod
    def take(cls, oracle: Oracle) -> "Census":
        model = oracle.model
        # With no utility there are no products, and the MILP is as small as it can be.
        bare = Oracle(
            oracle.solver, ChoiceModel.from_terms(np.zeros(model.size), (), (), model.constraints)
        )
        finder, checker = bare.open(bare.lowest), bare.open(bare.lowest)
        known = waiting = Known.among(model)
        tried: set[bytes] = set()
        while len(known) <= MOST_LISTED:
            if len(waiting):  # the best first: if the count is cut short, those save most queries
                near = [x for x in _neighbours(model, waiting.sets[0]) if x.tobytes() not in tried]
                tried.update(x.tobytes() for x in near)
                found = np.array([x for x in near if checker.allows(x)], dtype=bool)
            else:
                finder.exclude(known.sets)
                if not len(found := finder.ask()):
                    break
                tried.update(x.tobytes() for x in found)
            found = found.reshape(-1, model.size)
            known = Known.among(model, known.sets, found)
            waiting = Known.among(model, waiting.sets[1:], found)
        oracle.solves += bare.solves
        return cls(known.sets, len(known) <= MOST_LISTED)

    def add(self, model: ChoiceModel, *groups: Sets) -> None:
        self.sets = Known.among(model, self.sets, *groups).sets[:_MOST_REMEMBERED]


def _neighbours(model: ChoiceModel, centre: Sets) -> Sets:
    """The sets one flip away that meet the linear constraints; failing that, one swap away."""
    flips = np.eye(model.size, dtype=bool)
    near = centre ^ flips
    if not model.constraints.allow(near).any():
        near = (near[centre, None] ^ flips[~centre]).reshape(-1, model.size)
    return near[model.constraints.allow(near)]
