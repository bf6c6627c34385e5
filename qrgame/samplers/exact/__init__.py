"""Exact inference: variable elimination, three matrix products, or a list of the allowed sets."""

from qrgame.samplers.exact.sampler import ExactSampler

__all__ = ["ExactSampler"]
