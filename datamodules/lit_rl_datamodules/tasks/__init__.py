"""Tensor tasks: simulators that run and compile with the policy."""
