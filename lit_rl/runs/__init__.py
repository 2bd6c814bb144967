"""A run under the Trainer: its folder, its callbacks and how it stops."""
