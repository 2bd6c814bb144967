"""What the stock Trainer lacks for reinforcement learning."""
