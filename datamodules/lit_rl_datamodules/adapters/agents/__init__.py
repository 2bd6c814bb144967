"""PettingZoo environments: `parallel.py` for agents that act at once, and `turns.py` for games."""
