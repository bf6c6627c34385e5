"""Samplers: each estimates and draws from a choice model, and knows nothing of rewards."""
