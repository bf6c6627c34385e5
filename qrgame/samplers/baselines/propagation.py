"""The paper's baselines that draw from loopy belief propagation. They meet rows by rejection."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.baselines.messages import Beliefs
from qrgame.samplers.mcmc.allowed import Proposer, allowed_share, by_rejection, refuse_unseen
from qrgame.samplers.mcmc.chains import REPLICATES, per_chain, pooled

_MESSAGE_SECONDS = 1e-8
_USUAL_PASSES = 40


class _BeliefSampler:
    name: ClassVar[str]
    _conditions: ClassVar[bool]

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        refuse_unseen(model, self.name)
        share = 1.0
        if model.constraints:
            # Independent draws stand in for conditioned ones, which are too slow for a pilot here.
            propose = partial(Beliefs(model).independent, rng)
            share = allowed_share(model.constraints, propose, self.name, strict=True)
        settling = _USUAL_PASSES * len(model.couplings) * _MESSAGE_SECONDS
        messages = float(((1 + np.diff(model.graph.neighbours.starts)) ** 2).sum()) / 3
        each = _MESSAGE_SECONDS * (model.size + messages * self._conditions)
        return settling + 10_000 * each / share

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        _, draw = self._prepare(model, rng)
        return Draws(guarantee="heuristic", sets=draw(count))

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        """log Z is Bethe's, which knows nothing of constraints, so with them there is none.

        There are no errors: more draws do not shrink the beliefs' bias, and nothing measures it.
        """
        beliefs, draw = self._prepare(model, rng)
        draws, keep = per_chain(model, effort, REPLICATES)
        if not (self._conditions or model.constraints):  # counting draws would only add noise
            sets = draw(REPLICATES * keep)
            moments = np.tile(beliefs.bethe[1], (REPLICATES, 1))
        else:
            parts = (draw(draws) for _ in range(REPLICATES))
            shares = np.full(draws, 1 / draws)
            seen = [(part[:keep].copy(), model.moments(part, shares)[None]) for part in parts]
            sets, moments = map(np.concatenate, zip(*seen, strict=True))
        return replace(
            pooled(model, sets, moments, draws=REPLICATES * draws),
            errors=np.full(len(model.parameters), np.nan),
            log_partition=None if model.constraints else beliefs.bethe[0],
            log_partition_error=np.nan,
        )

    def _prepare(self, model: ChoiceModel, rng: Generator) -> tuple[Beliefs, Proposer]:
        refuse_unseen(model, self.name)
        beliefs = Beliefs(model)
        propose = partial(beliefs.conditioned if self._conditions else beliefs.independent, rng)
        share = allowed_share(model.constraints, propose, self.name, strict=False)
        return beliefs, partial(by_rejection, model, propose, share=share)


@dataclass(frozen=True)
class BpSampler(_BeliefSampler):
    """Propagates once, then draws each site from its own belief."""

    name = "bp"
    _conditions = False


@dataclass(frozen=True)
class CbpSampler(_BeliefSampler):
    """For each site in turn: propagates, draws the site and conditions on it."""

    name = "cbp"
    _conditions = True
