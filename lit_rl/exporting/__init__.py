"""Policies as files that run without lit_rl."""
