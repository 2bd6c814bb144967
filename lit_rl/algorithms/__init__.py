"""One file for each algorithm: its networks, its losses and the order of its updates."""
