"""Run benchmarks: python -m tests.benchmarks [STUDY ...]

With no STUDY, it runs the comparisons with peers, which need the `bench` extra. Games are simulated
from --seed, which is fresh each time unless given. Both sides of a ratio are timed in the same run.
"""

import argparse
import random
from pathlib import Path

from tests.benchmarks import (
    commands,
    crowds,
    diagrams,
    envelope,
    inference,
    leaders,
    learning,
    monte_carlo,
    networks,
    oracle,
    planning,
    solving,
)

AGAINST_PEERS = [
    *(oracle.paws, inference.exact, inference.gibbs, solving.whole),
    *(diagrams.paths, diagrams.wide, leaders.slsqp, networks.trips),
]
OTHERS = [
    *(oracle.custom, oracle.block, oracle.table1, oracle.algorithm2),
    *(commands.defaults, commands.workers, commands.scaling),
    *(learning.recreation, learning.retail, learning.groceries, learning.shops),
    *(learning.interval, learning.xor_cd, learning.planning),
    *(learning.hidden, learning.many_schemes, learning.large),
    *(crowds.seasons, crowds.spring, crowds.weekly, crowds.county),
    *(leaders.optima, leaders.reachable, leaders.bounds),
    *(diagrams.growth, networks.cities, planning.week, planning.tolls),
    *(monte_carlo.tempered, monte_carlo.coverage),
    *(envelope.dense_games, envelope.dense_coverage),
]

if __name__ == "__main__":
    studies = {study.__name__: study for study in AGAINST_PEERS + OTHERS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(studies))
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    parser.add_argument("--seeds", type=int, default=20, help="repeats of the learning studies")
    parser.add_argument(
        "--data", type=Path, default=Path(), help="holds uai/, networks/ and the learning data"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(studies):
        parser.error(f"no such study: {', '.join(unknown)}")
    for study in [studies[name] for name in arguments.studies] or AGAINST_PEERS:
        print(f"\n{study.__name__}, seed {arguments.seed}", flush=True)
        study(arguments)
