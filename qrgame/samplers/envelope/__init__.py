"""Exact draws, log Z and the likeliest sets of dense models, from a nested bound on Z."""
