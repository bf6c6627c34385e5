"""XOR-sampling by level hashing, on the MILP oracle."""

from qrgame.samplers.xor.sampler import XorSampler

__all__ = ["XorSampler"]
