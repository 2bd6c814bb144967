"""Agents of Stable-Baselines3, and settings of its Zoo. Nothing in their files is unpickled or evaluated."""
