"""Random road networks, and what tolls earn on them, from a list of every path."""

import functools
import itertools

import networkx
import numpy as np
from scipy.special import softmax

import qrgame


def random_network(rng, rows=3, columns=4, top=30):
    """A grid crossed from corner to corner, with some links two-way. The leader takes the tolls."""
    grid = networkx.convert_node_labels_to_integers(networkx.grid_2d_graph(rows, columns))
    links = [*grid.edges, *((head, tail) for tail, head in grid.edges if rng.random() < 0.3)]
    return qrgame.Game(
        sites=[f"{tail}-{head}" for tail, head in links],
        route={"links": links, "from": 0, "to": rows * columns - 1},
        follower={"utility": -rng.uniform(1, 6, len(links)), "reward_weight": -1},
        rewards={"upper": top},
        leader={"pays": -1},
    )


@functools.cache
def _paths(game):
    links = [tuple(map(int, name.split("-"))) for name in game.sites]
    paths = networkx.all_simple_edge_paths(networkx.DiGraph(links), 0, max(map(max, links)))
    return np.array([[link in path for link in links] for path in paths], dtype=float)


def revenues(game, tolls):
    """For each row of tolls."""
    uses = _paths(game)
    paid = np.atleast_2d(tolls) @ uses.T
    return (softmax(uses @ game.spec.follower.utility - paid, axis=1) * paid).sum(axis=1)


def best_revenue(game, levels, count=2):
    """Of any `count` tolls or fewer, each at one of these levels."""
    size = len(game.sites)
    choices = np.array(list(itertools.product([0, *levels], repeat=count)))
    best = 0.0
    for links in itertools.combinations(range(size), count):
        tolls = np.zeros((len(choices), size))
        tolls[:, links] = choices
        best = max(best, revenues(game, tolls).max())
    return best
