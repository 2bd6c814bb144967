"""The loop between a policy and its environments, and the batches that it makes."""
