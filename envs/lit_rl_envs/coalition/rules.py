"""Which tasks the deciding agent may join, such that no deadlock can arise."""

import torch
from torch import Tensor

from lit_rl_datamodules.tasks.base import Batch
from lit_rl_envs.plane import pick

FREE, HOME = 0.0, 1e6
"""The values of the state's `waits` for an agent that is at no task. They lie before and after every task's rank."""


def legal(instance: Batch, state: Batch) -> Tensor:
    """[B, N + 1] 1 or 0 for the tasks, and last for going home.

    Tasks can always be completed in the order of their ranks, if each one's missing skills are held by agents that
    are free or wait at an earlier one. An agent without whom that fails for some task must join it or an earlier one.
    Tasks without members come last, and everyone who is not home counts for them.
    """
    skills, missing = instance["skills"], state["missing"]
    own = pick(skills, state["agent"]).unsqueeze(1)
    rank = torch.where(state["rank"] > 0, state["rank"], HOME - 1)
    available = torch.where(state["waits"][:, None, :, None] < rank[:, :, None, None], skills.unsqueeze(1), 0.0).sum(2)
    useful = (missing * own).sum(2) > 0
    essential = torch.where(missing > available - own, missing * own, 0.0).sum(2) > 0
    last_rank = torch.where(essential, rank, HOME).amin(1, keepdim=True)
    return torch.cat([part.to(skills.dtype).T for part in (useful & (rank <= last_rank), last_rank == HOME)]).T
