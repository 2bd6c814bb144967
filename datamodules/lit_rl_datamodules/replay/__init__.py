"""Stored transitions, and the minibatches that are drawn from them."""
