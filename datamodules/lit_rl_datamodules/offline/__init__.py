"""Recorded steps: their files, their checks, and their way into minibatches or a replay buffer."""
