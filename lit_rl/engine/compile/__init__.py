"""The speed machinery. It changes how long a run takes, and not what it means."""
