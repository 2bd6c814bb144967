"""A search of a config's settings, in which a trial is a training run for each of several seeds."""
