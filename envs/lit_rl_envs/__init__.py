"""The import package for bundled tasks, which register as plugins in the entry-point group `lit_rl.envs`."""
