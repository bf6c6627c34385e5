"""Whole solves to 99.5% of the gap, against what a user could assemble from other packages.

Each side is stopped at its first good iterate by someone who knows the optimum. SGD gets the best
of a grid of settings, and qrgame its defaults.
"""

import itertools
import math
import time
from dataclasses import replace
from operator import itemgetter
from unittest.mock import patch

import numpy as np
from scipy.optimize import minimize

import qrgame
from qrgame.followers.crowd import Crowd
from qrgame.leader.surrogate import LeaderProblem, SampledObjective
from qrgame.optimise.problem import Request
from tests.benchmarks.timing import report

CASES = [
    ("county", 12, "dm"),
    ("county", 30, "dm"),
    ("patrol", 24, "zero-sum"),
    ("trips", 40, "dm"),
    ("rival-tours", 30, "dm"),
    ("benchmark", 30, "dm"),
    ("avicaching", 116, "dm"),
]
PATIENCE = 3.0
"""Seconds that one setting of SGD may run."""


class Case:
    def __init__(self, family, sites, kind, seed):
        self.game, self.kind = qrgame.generate(family, sites, seed), kind
        self.follower, self.rewards = self.game.followers[0], self.game.rewards
        self.weight = self.follower.reward_weight[0]
        best = qrgame.solve(self.game, kind, sampler="fastest", seed=1)
        problem = LeaderProblem(Crowd(self.game, None, "fastest", seed=2), kind)
        at = problem.measure(Request(best.rewards.ravel(), 1 << 16))
        self.score = replace(at, stretched=False)  # exact, or one frozen sample at the optimum
        self.bar = at.centre.value + 0.005 * (best.initial_objective - best.objective)

    def good(self, rewards):
        there = self.score(self.rewards.limits.project(np.ravel(rewards)))
        return there.value <= self.bar and there.effective > 0.1

    def model(self, rewards):
        return self.game.response(self.follower, rewards)

    def pull(self, moments):
        return self.weight * (self.rewards.theta @ moments[self.game.rewarded])

    @property
    def target(self):
        return self.game.target if self.kind == "dm" else None

    def target_pull(self, moments):
        shared = np.r_[: len(self.game.sites), self.target.graph.positions(self.game.graph.pairs)]
        return self.pull(moments[shared])


def by_cvxpy(case, limit):
    import cvxpy

    started, size, rows = time.perf_counter(), len(case.game.sites), case.game.constraints
    if rows:
        chosen = np.array(list(itertools.combinations(range(size), int(rows.upper[0]))))
        sets = np.eye(size, dtype=bool)[chosen].any(axis=1)
        sets = sets[rows.allow(sets)]
    elif size <= 12:
        sets = np.array(list(itertools.product([False, True], repeat=size)))
    else:
        return math.inf
    first, second = case.rewards.graph.pairs.T
    earned = np.c_[sets, sets[:, first] & sets[:, second]] @ case.rewards.theta.T
    earned, limits = case.weight * earned, case.rewards.limits
    rewards = cvxpy.Variable(len(limits.lower), bounds=[limits.lower, limits.upper])
    objective = cvxpy.log_sum_exp(earned @ rewards + case.follower.model.utility(sets))
    if case.target:
        wanted = np.exp(case.target.utility(sets))
        objective -= wanted / wanted.sum() @ earned @ rewards
    budget = [cvxpy.sum(rewards) <= min(limits.most, limits.upper.sum())]
    try:
        cvxpy.Problem(cvxpy.Minimize(objective), budget).solve()
    except cvxpy.SolverError:
        return math.inf
    seconds = time.perf_counter() - started
    return seconds if rewards.value is not None and case.good(rewards.value) else math.inf


def by_marginals(case, limit):
    from dwave.samplers.tree.utilities import min_fill_heuristic

    from tests.benchmarks.peers import as_energy, tree_marginals

    if case.game.constraints or len(case.game.sites) > 200:
        return math.inf
    started, tried = time.perf_counter(), []
    width, order = min_fill_heuristic(as_energy(case.follower.model))
    if width > 20:
        return math.inf

    def infer(model):
        log_z, rates, tables = tree_marginals(as_energy(model), order)
        pairs = map(tuple, case.rewards.graph.pairs.tolist())
        both = [(tables.get(pair) or tables[pair[::-1]])[1, 1] for pair in pairs]
        return log_z, case.weight * (case.rewards.theta @ np.r_[rates, both])

    wanted = infer(case.target)[1] if case.target else 0 * case.rewards.initial
    weight, limits = abs(case.weight), case.rewards.limits

    def objective(utilities):  # in units of utility, where SciPy's first step is about right
        tried.append((time.perf_counter() - started, utilities / weight))
        log_z, pull = infer(case.model(utilities / weight))
        return log_z - wanted @ utilities / weight, (pull - wanted) / weight

    budget = {
        "type": "ineq",
        "fun": lambda u: weight * limits.most - u.sum(),
        "jac": lambda u: -np.ones(len(u)),
    }
    box, rows = weight * np.c_[limits.lower, limits.upper], [budget] * math.isfinite(limits.most)
    minimize(objective, weight * case.rewards.initial, jac=True, bounds=box, constraints=rows)
    return next((seconds for seconds, rewards in tried if case.good(rewards)), math.inf)


def by_gibbs(case, limit):
    if case.game.constraints:
        return math.inf
    best = math.inf
    for chains, step in itertools.product((32, 256), (1, 4, 16, 1000)):
        best = min(best, sgd(case, chains, step, min(best, limit, PATIENCE)))
    return best


def sgd(case, chains, step, limit):
    """Persistent chains, five sweeps a step, and the mean of the later half of the iterates."""
    from tests.benchmarks.peers import as_energy, gibbs_sets

    shares, iterates, spent = np.full(chains, 1 / chains), [case.rewards.initial], 0.0
    sets = target_sets = None
    wanted, energy = 0.0, case.target and as_energy(case.target)
    while spent < limit:
        started, turn = time.perf_counter(), len(iterates)
        if case.target:
            target_sets = gibbs_sets(energy, chains, 5, 2 * turn, target_sets)
            wanted += (case.target_pull(case.target.moments(target_sets, shares)) - wanted) / turn
        model = case.model(iterates[-1])
        sets = gibbs_sets(as_energy(model), chains, 5, 2 * turn + 1, sets)
        slope = (case.pull(model.moments(sets, shares)) - wanted) / case.weight**2
        iterates.append(case.rewards.limits.project(iterates[-1] - step * slope))
        spent += time.perf_counter() - started
        looks = turn < 10 or turn % (turn // 5) == 0
        if looks and case.good(np.mean(iterates[(turn + 1) // 2 :], axis=0)):
            return spent
    return math.inf


def by_qrgame(case):
    """Seconds to the first good point that a step tries, as for the peers; and to the end."""
    tried, respond = [], SampledObjective.__call__

    def recorded(measurement, rewards):
        tried.append((time.perf_counter() - started, rewards))
        return respond(measurement, rewards)

    def round_begins(problem, request, accepted):
        tried.append((time.perf_counter() - started, request.point))
        return surrogate(problem, request, accepted)

    surrogate, game = (
        LeaderProblem.surrogate,
        case.game.replace(),
    )  # a copy, so that no plan is reused
    with (
        patch.object(SampledObjective, "__call__", recorded),
        patch.object(LeaderProblem, "surrogate", round_begins),
    ):
        started = time.perf_counter()
        solution = qrgame.solve(game, case.kind, sampler="fastest")
        whole = time.perf_counter() - started
    return next(seconds for seconds, rewards in tried if case.good(rewards)), whole, solution


def whole(arguments):
    """Seconds in the library, with everything loaded. "inf" is no answer that good."""
    for family, sites, kind in CASES:
        case = Case(family, sites, kind, arguments.seed)
        ours, certified, solution = min((by_qrgame(case) for _ in range(4)), key=itemgetter(0))
        peers = {}
        for peer in (by_marginals, by_cvxpy, by_gibbs):
            peers[peer.__name__] = first = peer(case, min(peers.values(), default=math.inf))
            for _ in range(3 if first < 0.5 else 0):
                peers[peer.__name__] = min(peers[peer.__name__], peer(case, first))
        name = min(peers, key=peers.get)
        remark = f"{solution.sampler}, certified in {certified:.2g}; {name}"
        report(f"{family} {sites} {kind}", ours, peers[name], remark)
