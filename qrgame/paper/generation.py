"""Simulated games, the same for the same size and seed."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.random import Generator

from qrgame.game.fields import MAX_SITES_WITH_PAIR_REWARDS
from qrgame.game.game import Game
from qrgame.game.schema import MAX_SITES
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.errors import InputError
from qrgame.runtime.seeds import stream

Keys = dict[str, Any]


def generate(family: str = "benchmark", sites: int | None = None, seed: int = 0) -> Game:
    """A simulated game.

    The families are benchmark, avicaching, county, patrol, interdiction, trips and rival-tours.
    """
    if family not in _FAMILIES:
        raise InputError(f"family: no {family!r}; use {', '.join(_FAMILIES)}")
    make, usual, most = _FAMILIES[family]
    size = usual if sites is None else sites
    if not 1 <= size <= most:
        raise InputError(f"sites: the {family} family takes 1 to {most:,}, not {size:,}")
    names = [f"s{k:0{len(str(size))}}" for k in range(size)]
    description = f"Simulated: the {family} family, {size} sites, seed {seed}."
    keys: Keys = {"description": description, "sites": names} | make(names, stream(seed))
    return Game(**keys)


def _benchmark(names: list[str], rng: Generator) -> Keys:
    """The paper's appendix B.1: a tenth of W is near +-10, and every pair has a reward."""
    size = len(names)

    def chooser() -> Keys:
        strong = rng.uniform(-3, 3, (size, size)) + 20 * (rng.integers(2, size=(size, size)) - 0.5)
        return {
            "features": rng.uniform(-0.1, 0.1, (5, size)).round(4),
            "feature_weights": rng.uniform(-0.1, 0.1, 5).round(4),
            "interaction": np.where(rng.random((size, size)) < 0.1, strong, 0).round(4),
        }

    initial = rng.uniform(0.1, 1, (size, size)).round(4)
    return {
        "follower": chooser() | {"reward_weight": 0.2},
        "target": chooser(),
        "rewards": {"on": "pairs", "lower": 0, "upper": 1, "initial": initial},
    }


def _avicaching(names: list[str], rng: Generator) -> Keys:
    """Appendix B.2's sizes, target and rewards. Its follower is not public; this one is made up."""
    size = len(names)
    remote = rng.permutation(size) < round(size * 50 / 116)
    draws = rng.random((size, size))
    weaken = min(116 / size, 1)  # so that a larger game is no more strongly coupled
    pairs = np.where(np.outer(remote, remote), 0.01 + 0.01 * draws, -0.01 * draws)
    pairs = weaken * np.where(np.outer(~remote, ~remote), -0.01 - 0.01 * draws, pairs)
    np.fill_diagonal(pairs, np.where(remote, 0.05, -0.05) * draws.diagonal())
    return {
        "follower": {
            "utility": (np.where(remote, -4.5, -3) + rng.normal(0, 0.5, size)).round(4),
            "features": rng.normal(0, 1, (32, size)).round(3),
            "feature_weights": rng.normal(0, 0.1, 32).round(4),
            "interaction": np.triu(rng.normal(0, 0.03 * weaken, (size, size)), 1).round(5),
            "reward_weight": 0.1,
        },
        "target": {"interaction": pairs.round(5)},
        "rewards": {"lower": 0, "upper": 100, "initial": rng.uniform(5, 10, size).round(2)},
    }


def _county(names: list[str], rng: Generator, visits: float = 4.5) -> Keys:
    """A few popular sites and many neglected ones; neighbours interact; the target is more even."""
    size = len(names)
    typical = np.log(min(visits / size, 0.3))
    utility = (rng.normal(typical - 0.4, 1.2, size)).clip(max=0.5)
    pairs = _named_pairs(names, rng, 1.5, 0.6)
    return {
        "follower": {"utility": utility.round(4), "pairs": pairs, "reward_weight": 0.2},
        "target": {"utility": rng.normal(typical, 0.25, size).round(4), "pairs": pairs},
        "rewards": {"lower": 0, "upper": 15, "initial": 1, "total": {"upper": 3 * size}},
    }


def _trips(names: list[str], rng: Generator) -> Keys:
    """A county whose followers visit exactly four sites, within eight hours."""
    visits = min(4, len(names))
    hours = rng.uniform(0.5, 4, len(names)).round(1)
    rows = [
        {"weights": np.ones(len(names)), "lower": visits, "upper": visits},
        {"weights": hours, "upper": max(8, np.sort(hours)[:visits].sum().round(1))},
    ]
    return _county(names, rng, visits=0.3 * len(names)) | {"constraints": rows}


def _patrol(names: list[str], rng: Generator) -> Keys:
    """An intruder picks targets; patrol effort, which is scarce, deters."""
    size = len(names)
    return {
        "follower": {
            "utility": rng.normal(0.5, 1, size).round(4),
            "pairs": _named_pairs(names, rng, 2.5, 1.0),
            "reward_weight": -4.0,
        },
        "rewards": {"lower": 0, "upper": 1, "initial": 0.4, "total": {"upper": 2 * size / 5}},
    }


def _interdiction(names: list[str], rng: Generator) -> Keys:
    """A smuggler crosses a street grid from corner to corner; patrols on its links deter.

    The grid is up to five streets wide. Links are left out at random to give the size.
    """
    size = len(names)
    rows = min(5, round(np.sqrt(size / 3)))
    columns = max(2, -(-(size + 2 * rows) // (4 * rows - 2)))
    nodes = np.array([[f"{row}{k + 1}" for k in range(columns)] for row in "ABCDE"[:rows]])
    streets = [pair for line in [*nodes.tolist(), *nodes.T.tolist()] for pair in pairwise(line)]
    sure = set(pairwise([*nodes[0].tolist(), *nodes[1:, -1].tolist()]))
    links = streets + [street[::-1] for street in streets]
    links = sorted(sorted(links, key=lambda link: (link not in sure, rng.random()))[:size])
    return {
        "sites": [f"{tail}-{head}" for tail, head in links],
        "route": {"links": links, "from": "A1", "to": str(nodes[-1, -1])},
        "follower": {"utility": -rng.uniform(0.5, 2.5, size).round(4), "reward_weight": -3.0},
        "rewards": {"lower": 0, "upper": 1, "initial": 0.1, "total": {"upper": size / 10}},
    }


def _rival_tours(names: list[str], rng: Generator) -> Keys:
    """Followers take one whole tour of three, nearly always the first; the target takes any.

    No short chain of flips leads from one tour to another, which is what defeats local methods.
    """
    size = len(names)
    tours = rng.permutation(size) % 3
    together = np.where(tours[:, None] == tours, 2.0, -2.0) + rng.normal(0, 0.06, (size, size))
    interaction = np.triu(together, 1).round(4)
    within = (interaction * (tours[:, None] == tours)).sum(axis=1)
    lengths = np.bincount(tours)[tours]
    even = (32 - np.bincount(tours, within)[tours]) / lengths
    wobble = rng.normal(0, 0.2, size)
    even += wobble - np.bincount(tours, wobble)[tours] / lengths
    return {
        "follower": {
            "utility": (even - 6 * tours / lengths).round(4),
            "interaction": interaction,
            "reward_weight": 0.1,
        },
        "target": {"utility": even.round(4), "interaction": interaction},
        "rewards": {"lower": 0, "upper": 15},
    }


def _named_pairs(names: list[str], rng: Generator, per_site: float, spread: float) -> list[Any]:
    ends: Ints = np.sort(rng.integers(len(names), size=(round(per_site * len(names)), 2)), axis=1)
    ends = np.unique(ends[ends[:, 0] < ends[:, 1]], axis=0)
    values: Floats = rng.normal(0, spread, len(ends)).round(4)
    return [[names[i], names[j], value] for (i, j), value in zip(ends, values, strict=True)]


_FAMILIES: dict[str, tuple[Callable[[list[str], Generator], Keys], int, int]] = {
    "benchmark": (_benchmark, 30, MAX_SITES_WITH_PAIR_REWARDS),
    "avicaching": (_avicaching, 116, 1500),
    "county": (_county, 30, MAX_SITES),
    "patrol": (_patrol, 24, MAX_SITES),
    "interdiction": (_interdiction, 80, 5000),
    "trips": (_trips, 40, 1000),
    "rival-tours": (_rival_tours, 30, 300),
}
"""Each family's maker, its usual number of sites, and the most."""
