"""Policies for sets of any size."""
