"""Street grids, with their links and nodes in a random order."""

from dataclasses import replace

import numpy as np

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.game.route import Route


def street_grid(side, two_way, seed=0):
    rng = np.random.default_rng(seed)
    nodes = rng.permutation(side**2).reshape(side, side)
    links = np.r_[
        np.c_[nodes[:-1].ravel(), nodes[1:].ravel()],
        np.c_[nodes[:, :-1].ravel(), nodes[:, 1:].ravel()],
    ]
    links = rng.permutation(np.r_[links, links[:, ::-1]] if two_way else links)
    return Route(*links.T.copy(), int(nodes[0, 0]), int(nodes[-1, -1]), side**2)


def on_route(route, spread=1.0, seed=0):
    size = len(route.tails)
    utility = spread * np.random.default_rng(seed).normal(-1, 1, size)
    return ChoiceModel.from_terms(utility, constraints=replace(Constraints.none(size), route=route))


def as_flow_rows(model):
    """The same sets, if the network has no cycle."""
    route = model.constraints.route
    nodes = np.arange(route.nodes)
    weights = (route.tails == nodes[:, None]) * 1.0 - (route.heads == nodes[:, None])
    supply = (nodes == route.source) * 1.0 - (nodes == route.sink)
    return replace(model, constraints=Constraints(weights, supply, supply))
