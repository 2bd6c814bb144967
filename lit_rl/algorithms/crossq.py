"""CrossQ (Bhatt et al. 2024, arXiv:1902.05605)."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lit_rl.algorithms.sac import SAC
from lit_rl.core.arguments import Size, argument, takes_arguments
from lit_rl.engine import Stats
from lit_rl.networks.blocks import norm_first_blocks, residual_blocks
from lit_rl.networks.layers import built_in
from lit_rl.networks.renorm import BatchRenorm
from lit_rl_datamodules import InputError, Transitions, checks
from lit_rl_datamodules.spaces import Space, tree_map


@built_in
@takes_arguments
class CrossQ(SAC):
    """CrossQ, for a Box of actions with finite bounds.

    It is SAC with batch renormalisation in place of target networks, and learns more from each step.
    """

    adam_defaults: ClassVar[dict[str, Any]] = {"betas": (0.5, 0.999)}

    policy_delay: Size = argument(default=3)
    renorm_warmup_steps: Size = argument(default=100_000, check=checks.count, low=0)
    """For how many updates of a network its renormalisation is plain BatchNorm."""
    tau: float = argument(default=1.0, init=False)
    target_update_interval: Size = argument(default=1, init=False)
    layer_norm: bool = argument(default=False, init=False)

    def architecture_options(self) -> dict[str, Any]:
        if self.recurrent:
            raise InputError("CrossQ cannot be `recurrent`, since its two batches must pass as one. Use SAC or TQC.")
        norm = partial(BatchRenorm, warmup_steps=self.renorm_warmup_steps)
        blocks = partial(residual_blocks if self.residual else norm_first_blocks, norm=norm)
        return super().architecture_options() | {"blocks": {"pi": blocks, "qf": blocks}}

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Stats]:
        """Present and next pairs pass the critics as one batch, so that the same statistics normalise both."""
        with torch.no_grad():
            next_action, log_prob = self.policy.head.sample_with_log_prob(self.networks(batch.next_observation), noise)
        pairs = (batch.observation, batch.action), (batch.next_observation, next_action)
        value, next_value = self.networks.critics(*tree_map(lambda *parts: torch.cat(parts), *pairs)).chunk(2, 1)
        return self.td_loss(value, self.combine(next_value) - self.temperature * log_prob, batch)

    def build(self, observation_space: Space, action_space: Space) -> None:
        self.make_networks(observation_space, action_space, self.box_head(action_space), with_targets=False)

    def targets(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        return []
