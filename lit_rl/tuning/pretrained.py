"""A policy that was trained on generated functions proposes a search's settings."""

import math
from pathlib import Path

import numpy as np
import torch

from lit_rl.algorithms import load
from lit_rl.tuning import probing
from lit_rl.tuning.history import History

WEIGHTS = Path(__file__).with_name("tuner.ckpt")
MEMORY = 256
"""The policy reads the best so many trials, so that a trial's cost does not grow."""


def search(history: History) -> None:
    """Spend the budget. What is proposed follows from the seed and the trials so far alone."""
    space, model = history.space, load(WEIGHTS)
    while not history.is_spent:
        rng = np.random.default_rng([history.seed, len(history.trials)])
        draws = torch.from_numpy(rng.uniform(-1, 1, (1, probing.ANYWHERE + probing.NEARBY, len(space.ranges))))
        if history.best is None:
            history.attempt(
                history.initial if history.initial and not history.trials else space.settings(draws[0, 0].tolist())
            )
            continue
        points, losses = _known(history)
        # Whole numbers and choices are rounded first, so that the policy sees when it would repeat a trial.
        options = [*map(space.settings, probing.candidates(points, losses, draws)[0].tolist())]
        offered = torch.tensor([[*map(space.action, options)]], dtype=points.dtype)
        is_new = (offered[0, :, None] != points[0]).any(2).all(1)
        seen = probing.view(points, losses, offered, points.new_full((1, 1), len(space.ranges)))
        seen["action_mask"][0, :-1] = is_new | ~is_new.any()
        history.attempt(options[int(model.predict(seen)[0, 0])])


def _known(history: History) -> tuple[torch.Tensor, torch.Tensor]:
    """The [1, T, D] trials in their order, and their [1, T] ranks. A failure is the worst."""
    losses = np.array([math.inf if trial.loss is None else trial.loss for trial in history.trials])
    kept = np.sort(losses.argsort(kind="stable")[:MEMORY])
    points = [history.space.action(history.trials[index].settings) for index in kept]
    return torch.tensor([points], dtype=torch.float64), torch.from_numpy(
        np.unique(losses[kept], return_inverse=True)[1]
    )[None].double()
