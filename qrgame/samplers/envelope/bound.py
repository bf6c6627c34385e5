"""An upper bound on Z from a sum of squares, and Newton's method to tighten it.

In spins s = 2x - 1, u = constant + b.s + s'As / 2. Every s_i^2 is 1, so any diagonal d may be added
and taken away. If diag(d) - A is positive definite, its Cholesky factor gives, exactly,

    u(s) = peak - sum_k p_k (s_k - m_k)^2 / 2,     with m_k linear in the spins after k.

Whatever m_k is, summing over s_k multiplies the weight by at most exp(psi(p_k)). So

    log Z <= peak + sum_k psi(p_k),

which is Jaakkola and Jordan's recursive bound. It is convex in d. Every d gives a true bound, so
nothing but speed rests on the fit.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dsyrk
from scipy.linalg.lapack import dlauum, dposv, dpotrf, dtrtri, dtrtrs

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline

_MOST_STEPS = 100
_STEP_LENGTHS = 0.5 ** np.arange(12)
_FIRST_BARRIER = 1 / 20
"""As a share of the median of the diagonal."""
_BARRIER_SHRINKS = 1 / 8
_LEAST_BARRIER = 0.25
"""Half the barrier that psi itself provides. Less is not worth a stage."""
_GROWTH = 1.4
_NUDGE = 1 / 64
_RIDGE = 1e-3
"""Keeps steps finite along a diagonal entry on which the bound hardly depends."""
_CEILING_MARGIN = 1e-11
"""Covers what is left of the error in the root of m = tanh(pm)."""


class Spins(NamedTuple):
    """u = constant + fields.s + s' couplings s / 2."""

    couplings: Floats
    fields: Floats
    """For `fit` alone it may have several columns, whose terms in the bound then add up."""
    constant: float

    @classmethod
    def of(cls, model: ChoiceModel) -> "Spins":
        couplings = model.coupling_matrix() / 4
        fields = model.linear / 2 + couplings.sum(axis=1)
        return cls(couplings, fields, model.offset + model.linear.sum() / 2 + couplings.sum() / 2)

    def plus(self, form: Floats) -> "Spins":
        """With z' form z / 2 added, where z is the spins and a final 1."""
        couplings = self.couplings + form[:-1, :-1]
        return Spins(couplings, self.fields + form[-1, :-1], self.constant + form[-1, -1] / 2)

    def given(self, fixed: Floats, free: Ints) -> "Spins":
        """The model of the `free` sites, in that order. `fixed` has the other spins, and zeros."""
        pull = self.couplings @ fixed
        return Spins(
            couplings=self.couplings.take(free, axis=0).take(free, axis=1),
            fields=(self.fields + pull)[free],
            constant=self.constant + float((self.fields + pull / 2) @ fixed),
        )


def spins_and_one(sets: Sets) -> Floats:
    return np.column_stack([2.0 * sets - 1, np.ones(len(sets))])


@dataclass(frozen=True, eq=False)
class Envelope:
    """The bound at one diagonal, with diag(d) - A = LL' and y = L^-1 b."""

    spins: Spins
    diagonal: Floats
    factor: Floats
    """L."""
    solved: Floats
    """y."""
    precisions: Floats
    """Each p_k."""
    ceilings: Floats
    """Each psi(p_k)."""
    variances: Floats
    """Of each spin where its ceiling is reached: 1 - m^2, which is -2 psi'(p)."""

    @classmethod
    def at(cls, spins: Spins, diagonal: Floats) -> "Envelope | None":
        """None unless diag(d) - A is positive definite."""
        matrix = -spins.couplings
        matrix.flat[:: len(matrix) + 1] += diagonal
        factor, failed = dpotrf(matrix.T, lower=True, overwrite_a=True)
        if failed:
            return None
        precisions = factor.diagonal() ** 2
        solved = dtrtrs(factor, spins.fields, lower=True)[0]
        return cls(spins, diagonal, factor, solved, precisions, *_ceilings(precisions))

    @cached_property
    def peak(self) -> float:
        return float(self.spins.constant + (self.diagonal.sum() + np.square(self.solved).sum()) / 2)

    @cached_property
    def log_bound(self) -> float:
        return self.peak + float(self.ceilings.sum())

    @cached_property
    def centre(self) -> Floats:
        """The real vector at which every square vanishes: a guess at the mean spins."""
        return np.asarray(dtrtrs(self.factor, self.solved, lower=True, trans=True)[0])

    def pseudo_moments(self) -> Floats:
        """What stands for E[zz'], with z the spins and a final 1: twice the bound's slope in u."""
        pulls = np.maximum(self.precisions, 1) * self.variances
        spread = dtrtri(self.factor, lower=True)[0] * np.sqrt(pulls)[:, None]
        mean = np.append(self.centre, 1)
        moments = np.outer(mean, mean)
        moments[:-1, :-1] += spread.T @ spread
        sizes = np.sqrt(moments.diagonal()).clip(min=0.5)  # a perfect fit would make them 1
        return np.asarray(moments / np.outer(sizes, sizes))

    def loss(self, barrier: float) -> float:
        """What the fit minimises: the bound, less `barrier` times log det.

        No p below 1 is of use, so there psi's straight line gives way to its tangent logarithm.
        """
        low = np.minimum(self.precisions, 1)
        bend = (low - 1 - np.log(low)).sum() / 2
        return float(self.log_bound + bend - barrier * np.log(self.precisions).sum())


def _ceilings(precisions: Floats) -> tuple[Floats, Floats]:
    """psi(p), the most over m of log sum_s exp(-p (s - m)^2 / 2); and 1 - m^2 at that m.

    It is the greatest root of m = tanh(pm), which is 0 up to p = 1.
    """
    excess = np.maximum(precisions - 1, 1e-9)
    above = 1 + excess
    mean = np.tanh(above * np.tanh(np.sqrt(3 * excess)))
    for _ in range(2):
        image = np.tanh(above * mean)
        mean -= (mean - image) / (above * image**2 - excess)
    mean *= precisions > 1
    ceilings = np.log1p(np.exp(-2 * precisions * mean)) - precisions * (1 - mean) ** 2 / 2
    return ceilings + _CEILING_MARGIN, 1 - mean**2


def first_diagonal(spins: Spins) -> Floats:
    """A rough diagonal from which to start: a multiple of the size of each site's field."""
    diagonal = 1 + np.linalg.norm(np.column_stack([spins.couplings, spins.fields]), axis=1)
    while Envelope.at(spins, diagonal) is None:
        diagonal *= _GROWTH
    return np.asarray(_GROWTH * diagonal)


def fit(
    spins: Spins, diagonal: Floats, tolerance: float = 0.2, enough: float = -math.inf
) -> tuple[Envelope, float]:
    """The envelope tightened from this diagonal, and that work in seconds, by operation counts.

    It stops after a step that promised under tolerance / 2, or once the bound is below `enough`.
    With strong couplings Newton's method would jam where the matrix turns singular, so a barrier
    on log det is let down in stages.
    """
    nudge = _NUDGE * (np.abs(diagonal) + 1)
    while (envelope := Envelope.at(spins, diagonal)) is None:  # it was fitted to other couplings
        diagonal = diagonal + nudge
        nudge *= 2
    barrier = _FIRST_BARRIER * float(np.sort(diagonal)[len(diagonal) // 2])
    steps = 0
    while envelope.log_bound > enough and steps < _MOST_STEPS:
        check_deadline()
        barrier *= barrier > _LEAST_BARRIER
        envelope, gain = _improve(envelope, barrier)
        steps += 1
        if gain < tolerance * (1 + 2 * barrier):
            if not barrier:
                break
            barrier *= _BARRIER_SHRINKS
    size = len(diagonal)
    return envelope, (steps + 1) * (8e-5 + 8e-9 * size**2 + 6e-11 * size**3)


def _improve(envelope: Envelope, barrier: float) -> tuple[Envelope, float]:
    """One Newton step with backtracking, and twice the gain that the full step promised."""
    step, gain = _newton_step(envelope, barrier)
    loss = envelope.loss(barrier)
    for length in _STEP_LENGTHS:
        trial = Envelope.at(envelope.spins, envelope.diagonal - length * step)
        if trial is not None and trial.loss(barrier) <= loss - length * gain / 10:
            return trial, gain
    return envelope, 0.0


def _newton_step(envelope: Envelope, barrier: float) -> tuple[Floats, float]:
    """With U = L^-1, the slope of log p_k in d_i is U_ki^2, and that of the peak (1 - c_i^2) / 2.

    The Hessian has a sum over pairs of pivots k < l, for which half the sum over all pairs stands
    in. That leaves matrix products alone, and takes no more steps.
    """
    precisions = envelope.precisions
    variances = envelope.variances
    centres = envelope.centre.reshape(len(precisions), -1)
    # The loss has -pulls / 2 and `curvatures` for p times, and p^2 times, its derivatives in p.
    pulls = np.maximum(precisions, 1) * variances + 2 * barrier
    curved = precisions**2 * variances * (1 - variances) / (1 - precisions * variances).clip(1e-9)
    curvatures = np.where(variances < 1, curved, 0.5) + barrier
    inverse = dtrtri(envelope.factor, lower=True)[0]
    squares = inverse**2
    gradient = (1 - np.vecdot(centres, centres) - pulls @ squares) / 2
    # Only the lower triangles are worked out, and read.
    pulled = inverse * np.sqrt(pulls / 2)[:, None]
    hessian = dsyrk(1.0, centres, lower=True)
    hessian = dsyrk(1.0, pulled, 1.0, hessian, trans=True, lower=True, overwrite_c=True)
    hessian *= dlauum(inverse, lower=True)[0]
    squares *= np.sqrt(np.maximum(curvatures - pulls / 2, 0))[:, None]
    hessian = dsyrk(1.0, squares, 1.0, hessian, trans=True, lower=True, overwrite_c=True)
    hessian.flat[:: len(centres) + 1] += _RIDGE / precisions
    _, step, failed = dposv(hessian, gradient, lower=True, overwrite_a=True)
    step = gradient if failed else step
    return step, float(step @ gradient)
