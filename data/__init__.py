"""Example games and records, all simulated."""
