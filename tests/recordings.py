"""A tiny file of recorded steps, and sizes to learn from it with."""

import numpy as np

SMALL = {"total_updates": 6, "batch_size": 8, "net_arch": [8]}


def written(rows=6, **changes):
    """Two episodes for Pendulum: the first terminates after three steps, and the second is truncated."""
    arrays = {
        "observations": np.arange(rows, dtype=np.float32)[:, None].repeat(3, 1),
        "actions": np.linspace(-2, 2, rows, dtype=np.float32)[:, None],
        "rewards": np.arange(rows) + 1.0,
        "terminations": np.arange(rows) == 2,
        "truncations": np.arange(rows) == rows - 1,
    }
    np.savez("demos.npz", **{key: value for key, value in (arrays | changes).items() if value is not None})
    return "demos.npz"
