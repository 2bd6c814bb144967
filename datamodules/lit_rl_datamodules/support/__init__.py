"""Helpers that know nothing of environments."""
