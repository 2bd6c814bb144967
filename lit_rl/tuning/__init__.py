"""Hyper-parameter search as an environment, in which a step is a trial."""
