"""Demand tables: one evaluation against AequilibraE's, and whole solves on real road networks."""

import itertools
import os
import time
import timeit
from functools import partial

import numpy as np

import qrgame
from tests.benchmarks.timing import report, timed


def network(arguments, name):
    return qrgame.load_game(arguments.data / "networks" / f"{name}.json")


def with_every_trip(game, seed):
    """Made-up demand between every two of Anaheim's 38 zones: 1,406 trips."""
    pairs = list(itertools.permutations(range(1, 39), 2))
    demand = np.random.default_rng(seed).lognormal(3, 1.5, len(pairs))
    trips = [[a, f"{b} in", amount] for (a, b), amount in zip(pairs, demand, strict=True)]
    return game.replace(route={"links": game.spec.route.links, "trips": trips})


def route_choice(game):
    """AequilibraE's path-size logit on five paths a trip, ready to run on one core."""
    import pandas as pd
    from aequilibrae.matrix import from_df
    from aequilibrae.route_choice import RouteChoice
    from aequilibrae.routing import Network

    constraints = game.constraints
    links = pd.DataFrame(
        {
            "link_id": 1 + np.arange(len(game.sites)),
            "a_node": 1 + constraints.route.tails,
            "b_node": 1 + constraints.route.heads,
            "direction": 1,
            "modes": "c",
            "cost": -game.types[0].model.linear,
        }
    )
    trips = pd.DataFrame(1 + constraints.trips, columns=["from", "to"])
    zones = np.unique(trips)
    graph = Network(links, centroids=zones).build_graph("c", "cost", block_centroid_flows=False)
    choice = RouteChoice(graph)
    choice.set_cores(1)
    choice.set_choice_set_generation("bfsle", max_routes=5)
    choice.set_demand(
        from_df(trips.assign(cars=constraints.cases.shares), "from", "to", index=zones)
    )
    return choice


def trips(arguments):
    """CPU seconds to load all the trips, planning done. By the clock, the peer also sleeps."""
    os.environ["AEQ_SHOW_PROGRESS"] = "FALSE"
    anaheim = with_every_trip(network(arguments, "anaheim"), arguments.seed)
    games = {"Sioux Falls": network(arguments, "sioux-falls-patrols"), "Anaheim": anaheim}
    for name, game in games.items():
        choice = route_choice(game)
        ours, theirs = (
            min(timeit.repeat(work, timer=time.process_time, number=1, repeat=10))
            for work in (partial(qrgame.evaluate, game), choice.execute)
        )
        loads = choice.get_load_results().filter(like="tot").to_numpy().ravel()
        alike = np.corrcoef(loads, qrgame.evaluate(game).visit_rates)[0, 1]
        report(name, ours, theirs, f"the loads' correlation is {alike:.3f}")


def cities(arguments):
    """Seconds for a whole solve, planning included."""
    anaheim = network(arguments, "anaheim")
    for name, game, kind in (
        ("Sioux Falls, tolls", network(arguments, "sioux-falls-tolls"), "payoff"),
        ("Sioux Falls, patrols", network(arguments, "sioux-falls-patrols"), "zero-sum"),
        ("Anaheim, 100 trips", anaheim, "zero-sum"),
        ("Anaheim, 1,406 trips", with_every_trip(anaheim, arguments.seed), "zero-sum"),
    ):
        seconds, found = timed(partial(qrgame.solve, game, kind, seed=arguments.seed))
        print(
            f"{name:28} {seconds:6.2f} s  {found.initial_objective:.6f} to {found.objective:.6f}  "
            f"gap {found.gap_bound}  {found.status}",
            flush=True,
        )
