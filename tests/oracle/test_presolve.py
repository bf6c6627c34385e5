"""Membership of a custom block at any scale, against exact fractions; and faulty blocks."""

from fractions import Fraction
from itertools import pairwise

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.optimize import linprog

import qrgame
from qrgame.models.block import Block
from qrgame.oracle.presolve import ALLOWED, FORBIDDEN, Presolver
from tests.game.test_rows import SETS, SIZE, wide_rows
from tests.oracle.test_custom_constraints import as_keys, listed, oracle_for
from tests.support.truth import every_set


def chain(seed):
    """need . x <= v0, each v at most M times the next, and the last at most supply . (x, 1).

    It gives the block, and the sets of four sites that it allows by exact arithmetic.
    """
    rng = np.random.default_rng(seed)
    need = [Fraction(int(k), 10) for k in rng.choice([0, 1, 3, 10, 25], 4)]
    factors = [
        int(rng.integers(1, 10)) * Fraction(10) ** int(rng.choice([-12, -7, 3, 7, 9, 12]))
        for _ in range(rng.integers(1, 5))
    ]
    scale = Fraction(int(rng.choice([1, 3, 10])), 10) / np.prod(factors) ** int(rng.integers(2))
    supply = scale * np.array([[0, 0, 1, 0, 0], [0, 0, -1, 0, 1], [0, 0, 1, 2, 0]][rng.integers(3)])
    divided = rng.random(len(factors)) < 0.5
    order = rng.permutation(len(factors) + 2)
    least = [0, None][rng.integers(2)]

    def custom(block):
        def weigh(weights):
            return sum(float(w) * x for w, x in zip(weights, [*block.x.values(), 1], strict=False))

        block.v = pyo.Var(range(len(factors) + 1), bounds=(least, None))
        values = list(block.v.values())
        rules = [weigh(need) <= values[0], values[-1] <= weigh(supply)]
        for (one, other), big, divide in zip(pairwise(values), factors, divided, strict=True):
            rules.append(one / float(big) <= other if divide else one <= float(big) * other)
        block.rules = pyo.ConstraintList()
        for k in order:
            block.rules.add(rules[k])

    visits = np.c_[every_set(4), np.ones(16)].astype(int).astype(object)
    return custom, visits[:, :4] @ need <= visits @ supply * np.prod(factors)


def verdicts(custom, sets):
    return Presolver(Block.read(custom, sets.shape[1])).decide(sets)


def test_a_chain_of_big_ms_is_decided_as_exact_fractions_decide_it():
    for seed in range(100):
        custom, allowed = chain(seed)
        assert (verdicts(custom, every_set(4)) == np.where(allowed, ALLOWED, FORBIDDEN)).all(), seed


def test_xor_draws_just_the_sets_that_a_chain_of_big_ms_allows():
    for seed in range(4):
        custom, allowed = chain(seed)
        game = qrgame.Game(sites=list("abcd"), follower={"utility": 0}, custom_constraints=custom)
        drawn = qrgame.sample(game, 600).sets @ [8, 4, 2, 1]
        assert set(drawn) == set(np.flatnonzero(allowed)), seed


def test_the_solver_loses_no_set_to_a_chain_of_big_ms():
    for seed in range(15):
        custom, allowed = chain(seed)
        assert as_keys(listed(oracle_for(custom, 4))) == as_keys(every_set(4)[allowed]), seed


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_equations_that_only_a_solver_can_meet_are_not_refused(scale):
    rng = np.random.default_rng(0)
    on_reals, on_sites = rng.uniform(-3, 3, (3, 7)), rng.uniform(-2, 2, (3, 3))
    totals = on_reals @ rng.uniform(0, 1, 7)

    def custom(block):
        block.v = pyo.Var(range(7), bounds=(0, scale))
        block.rules = pyo.ConstraintList()
        for weights, total in zip(np.c_[on_reals, scale * on_sites], scale * totals, strict=True):
            terms = zip(weights.tolist(), [*block.v.values(), *block.x.values()], strict=True)
            block.rules.add(sum(weight * each for weight, each in terms) == total)

    oracle, sets = oracle_for(custom, 3), every_set(3)
    truth = [
        linprog(np.zeros(7), A_eq=on_reals, b_eq=totals - on_sites @ x, bounds=(0, 1)).success
        for x in sets
    ]
    assert oracle.allow(sets).tolist() == truth


@pytest.mark.parametrize("through_a_real", [False, True])
def test_a_wide_row_in_a_block_allows_the_sets_that_meet_it(through_a_real):
    for seed in range(40):
        rows, exactly, nearly = wide_rows(seed, 1)

        def custom(block, rows=rows):
            used = sum(rows.weights[0, k] * block.x[k] for k in range(SIZE))
            if through_a_real:
                block.used = pyo.Var()
                block.sum = pyo.Constraint(expr=block.used == used)
                used = block.used
            block.rule = pyo.Constraint(expr=(rows.lower[0], used, rows.upper[0]))

        found = verdicts(custom, SETS)
        assert (found[exactly] == ALLOWED).all() and (found[~nearly] == FORBIDDEN).all(), seed


def test_a_solvers_values_count_only_if_they_can_be_made_to_meet_the_rows():
    def custom(block):
        block.load, block.open = pyo.Var(), pyo.Var(bounds=(0, 1))
        block.needs = pyo.Constraint(expr=block.load >= block.x[0])
        block.opens = pyo.Constraint(expr=block.open >= block.load / 1e12)
        block.staffed = pyo.Constraint(expr=block.open <= block.x[1])

    presolver = Presolver(Block.read(custom, 2))
    assert presolver.broken_row(np.array([1, 1, 1 - 1e-8, 0])) is None
    assert presolver.broken_row(np.array([1.0, 0, 1, 0])) in ("custom.opens", "custom.staffed")


def test_a_block_can_be_taken_on_the_sites_that_it_touches():
    def custom(block):
        block.spare = pyo.Var(bounds=(0, 1))
        block.rule = pyo.Constraint(expr=block.x[3] + block.spare >= 2 * block.x[1])
        block.x[4].fix(0)

    block = Block.read(custom, 6)
    assert block.touched(6).tolist() == [0, 1, 0, 1, 1, 0]
    sets, sites = every_set(6), np.array([4, 3, 0, 1])
    found = Presolver(block.on(sites, 6)).decide(sets[:, sites])
    assert (found == (sets[:, 1] <= sets[:, 3]) & ~sets[:, 4]).all()


def weighing(odd):
    def custom(block):
        block.cap = pyo.Constraint(expr=3 * block.x[0] + odd * block.x[1] <= 6)

    return custom


def nan_bound(block):
    block.cap = pyo.Constraint(expr=block.x[0] <= float("nan"))


def bare_rule(block):
    block.real = pyo.Constraint(expr=block.x[0] <= 1)
    block.cap = block.x[0] + block.x[1] <= 1


def unset_param(block):
    block.most = pyo.Param(mutable=True)
    block.cap = pyo.Constraint(expr=block.x[0] + block.x[1] <= block.most)


def unset_weight(block):
    block.cost = pyo.Param(mutable=True)
    block.cap = pyo.Constraint(expr=block.cost * block.x[0] <= 1)


def variable_end(block):
    block.least = pyo.Var(bounds=(1, 2))
    block.cap = pyo.Constraint(expr=(block.least, block.x[0] + block.x[1], 2))


def own_sites(block):
    block.del_component("x")
    block.x = pyo.Var(range(2), domain=pyo.Binary)
    block.cap = pyo.Constraint(expr=block.x[0] + block.x[1] <= 1)


@pytest.mark.parametrize(
    ("custom", "message"),
    [
        (weighing(np.nan), "custom.cap has a weight"),
        (weighing(np.inf), "custom.cap has a weight"),
        (nan_bound, "custom.cap .*(NaN|nan)"),
        (bare_rule, "custom.cap is a rule that has no effect"),
        (unset_param, "custom.cap .*custom.most"),
        (unset_weight, "custom.cap .*custom.cost"),
        (variable_end, "custom.cap .*variable"),
        (own_sites, "custom.x"),
        (lambda block: block.x[0] <= block.x[1], "returned a rule"),
        (lambda block: [pyo.Constraint(expr=block.x[0] <= block.x[1])], "returned a rule"),
        (lambda block: None, "added no constraint"),
    ],
)
def test_a_faulty_block_is_refused_by_name(custom, message, caplog):
    with pytest.raises(qrgame.InputError, match=message):
        qrgame.sample(qrgame.Game(sites=["a", "b"], follower={}, custom_constraints=custom), 1)
    assert not caplog.records


def test_an_empty_list_of_rules_allows_every_set():
    def custom(block):
        block.conflicts = pyo.ConstraintList()

    assert (verdicts(custom, every_set(2)) == ALLOWED).all()
