"""dwave-samplers behind the same inputs and outputs as ours."""

import dimod
import numpy as np
from dwave.samplers import SimulatedAnnealingSampler, TreeDecompositionSampler


def as_energy(model):
    # A pair with no coupling at all would get no marginal.
    terms = -model.linear, (*model.graph.pairs.T, 1e-14 - model.couplings), -model.offset
    return dimod.BinaryQuadraticModel.from_numpy_vectors(*terms, "BINARY")


def tree_marginals(energy, order=None):
    """log Z, each site's rate, and the pairs' tables."""
    info = TreeDecompositionSampler().sample(energy, elimination_order=order).info
    rates = np.array([info["variable_marginals"][site] for site in range(len(energy.linear))])
    return info["log_partition_function"], rates, info["interaction_marginals"]


def gibbs_sets(energy, chains, sweeps, seed, starts=None):
    """The annealer, held at beta 1 with Gibbs acceptance."""
    sites = list(range(len(energy.linear)))
    drawn = SimulatedAnnealingSampler().sample(
        energy,
        num_reads=chains,
        beta_schedule_type="custom",
        beta_schedule=[1.0],
        num_sweeps_per_beta=sweeps,
        proposal_acceptance_criteria="Gibbs",
        initial_states=None if starts is None else (starts.astype(np.int8), sites),
        seed=seed,
    )
    return drawn.record.sample[:, np.argsort(list(drawn.variables))] > 0
