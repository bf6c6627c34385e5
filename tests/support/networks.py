"""Street grids with their links and nodes in a random order, and every path of a small network."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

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


def simple_paths(route, node, seen=(), links=()):
    if node == route.sink:
        yield frozenset(links)
        return
    for link in np.flatnonzero(route.tails == node):
        if route.heads[link] not in (*seen, node):
            yield from simple_paths(route, route.heads[link], (*seen, node), (*links, link))


def random_trips(seed, mean=-1.0, spread=1.0):
    """The keys of a game on a ring with chords, parallel links and loops, with a demand table."""
    rng = np.random.default_rng(seed)
    nodes = int(rng.integers(3, 7))
    ring = np.c_[np.arange(nodes), np.roll(np.arange(nodes), 1)]
    links = rng.permutation(np.r_[ring, rng.integers(nodes, size=(rng.integers(2, 9), 2))])
    ends = [rng.choice(nodes, 2, replace=False).tolist() for _ in range(rng.integers(1, 9))]
    return {
        "sites": [f"link {k}" for k in range(len(links))],
        "route": {"links": links.tolist(), "trips": [[*each, rng.uniform(1, 9)] for each in ends]},
        "follower": {"utility": rng.normal(mean, spread, len(links)), "reward_weight": -1},
    }


class ListedTrips:
    """The crowd of a demand table, from a list of each row's paths. It has no pairs or sizes."""

    def __init__(self, keys, utility=None, allowed=lambda path: True):
        utility = keys["follower"]["utility"] if utility is None else utility
        tails, heads = np.array(keys["route"]["links"]).T
        total = sum(demand for _, _, demand in keys["route"]["trips"])
        self.log_partition = 0.0
        chances = {}
        for source, sink, demand in keys["route"]["trips"]:
            paths = simple_paths(Route(tails, heads, source, sink, nodes=0), source)
            paths = [path for path in paths if allowed(path)]
            logs = np.array([utility[list(path)].sum() for path in paths])
            log_z = logsumexp(logs) if paths else -np.inf
            self.log_partition += demand / total * log_z
            for path, chance in zip(paths, np.exp(logs - log_z), strict=True):
                chances[path] = chances.get(path, 0) + demand / total * chance
        self.sets = np.array([np.isin(np.arange(len(tails)), list(path)) for path in chances])
        self.probabilities = np.array(list(chances.values()))
        self.moments = self.probabilities @ self.sets

    def counts(self, draws):
        """How often each path was drawn. Any other set raises KeyError."""
        place = {x.tobytes(): k for k, x in enumerate(self.sets)}
        return np.bincount([place[x.tobytes()] for x in draws], minlength=len(self.sets))
