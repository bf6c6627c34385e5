"""Fitting a follower to field records."""
