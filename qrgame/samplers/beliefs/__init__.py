"""Loopy belief propagation, and the two baselines that draw from it."""
