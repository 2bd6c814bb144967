"""Sizes that cannot work, which are refused before a run's first step."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lit_rl.networks.layers import count_units
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.memory import check_fits

LONG_ROUND = 1_000_000
"""A collection of more steps than this is refused if it is also over ten times the whole run."""
STEP_BYTES = 300
"""About what the objects take that record one step of a batch of environments."""


def check_round(name: str, steps: int, total_timesteps: int) -> None:
    """Refuse to collect so many steps between updates that the run would go on far beyond its total."""
    if steps > max(LONG_ROUND, 10 * total_timesteps):
        raise InputError(
            f"With this `{name}`, one round of collection has {steps:,} steps, but `total_timesteps` is "
            f"{total_timesteps:,}. Lower `{name}` or `num_envs`."
        )


def check_rollout(n_steps: int, step: Sequence[Tensor]) -> None:
    """Refuse a rollout that cannot fit in memory, given the tensors of one `step`."""
    size = n_steps * (STEP_BYTES + sum(field.nbytes for field in step))
    check_fits(size, "A rollout", "Lower `n_steps` or `num_envs`")


def check_minibatch(rows: int, networks: nn.Module, device: torch.device) -> None:
    """Refuse a minibatch for which the layers' float32 outputs cannot fit in memory."""
    check_fits(4 * rows * count_units(networks), "A minibatch", "Lower `batch_size` or the layers' widths", device)


def check_sequences(rows: int, step: Sequence[Tensor], width: int, device: torch.device) -> None:
    """Refuse a minibatch of sequences whose `rows` observations, and a cell's ten numbers for each unit, cannot fit."""
    size = rows * (sum(field[0].nbytes for field in step) + 40 * width)
    check_fits(size, "A minibatch of sequences", "Lower `burn_in` or `batch_size`", device)
