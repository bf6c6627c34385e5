"""XOR-sampling by level hashing, on the MILP oracle. docs/level-hashing.md has the method."""

from qrgame.samplers.xor.listing import likeliest
from qrgame.samplers.xor.sampler import XorSampler

__all__ = ["XorSampler", "likeliest"]
