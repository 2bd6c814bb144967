"""`OnPolicy`: the networks, arguments and advantages of PPO and A2C."""

from typing import Any, ClassVar

import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import Kind, argument, takes_arguments
from lit_rl.core.shared_arguments import (
    CriticArguments,
    Keywords,
    MemoryArguments,
    PolicyGradientArguments,
    SdeArguments,
    ValueArguments,
)
from lit_rl.engine import Clip, Loss, Update
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.engine.optimizers import make_optimizer
from lit_rl.networks.architecture import NetArch
from lit_rl.networks.choice import choose_networks
from lit_rl.networks.heads import make_head
from lit_rl.networks.mixed import Mixed
from lit_rl.networks.modes import update_batch_norm
from lit_rl.networks.sde import SdeGaussian, SdeSquashedGaussian
from lit_rl.on_policy.histories import observations_of
from lit_rl.on_policy.samples import Samples, Segment
from lit_rl.returns import advantages
from lit_rl_datamodules import InputError, Rollout, checks
from lit_rl_datamodules.collection.state import with_length
from lit_rl_datamodules.source import Spaces
from lit_rl_datamodules.spaces import Space, Tree, in_chunks, tensors_of, tree_map
from lit_rl_datamodules.spaces.mixed import is_mixed


@takes_arguments
class OnPolicy(MemoryArguments, SdeArguments, PolicyGradientArguments, CriticArguments, ValueArguments, Algorithm):
    """An actor and a state-value critic under one optimiser. A subclass adds the loss, `dataset` and `learn`."""

    default_num_envs = 8
    whole_networks: ClassVar[dict[str, str]] = {"pi": "actor", "vf": "critic"}
    adam_defaults: ClassVar[dict[str, Any]] = {"eps": 1e-5}

    gamma: float = argument(default=0.99, check=checks.number, high=1, kind=Kind.LIVE)
    """The discount."""
    gae_lambda: float = argument(default=0.95, check=checks.number, high=1, kind=Kind.LIVE)
    """Trades the advantages' bias for variance. 1 gives plain discounted returns."""
    normalize_advantage: bool = argument(default=True)
    """Standardise the advantages of each minibatch."""
    vf_coef: float = argument(default=0.5, check=checks.number, kind=Kind.LIVE)
    """The weight of the value loss."""
    max_grad_norm: float | None = argument(default=0.5)
    critic_max_grad_norm: float | None = argument(default=None, check=checks.limit, kind=Kind.BETWEEN_RUNS)
    """Clip the critic's gradient on its own, to this norm."""
    normalize_rewards: bool = argument(default=True)
    optimizer_kwargs: Keywords = argument(default=None)
    """Its keywords. Adam's `eps` is 1e-5 unless given."""
    net_arch: NetArch | None = argument(default=None)
    """Hidden widths for both actor and critic, or a dict of them under `pi`, `vf` and `shared`. By default [64, 64],
    and none after an image's CNN."""
    share_encoder: bool = argument(default=True)
    """Actor and critic use one encoder. Not with `critic_keys`, `actor` or `critic`."""
    ortho_init: bool = argument(default=True, kind=Kind.FIRST_WEIGHTS)
    """Start the built-in layers with orthogonal weights."""
    squash_output: bool = argument(default=False, kind=Kind.WEIGHTS)
    """Pass Box actions through tanh instead of clipping them."""
    bounds_coef: float = argument(default=0.1, former=0.0, check=checks.number)
    """The weight of a penalty on means that lie outside a Box, where clipping would hide every sample's effect."""

    def use_spaces(self, spaces: Spaces) -> None:
        super().use_spaces(spaces)
        if self.bounds_coef and not self.policy.head.clips:
            self.refuse_unused({"bounds_coef": "unless actions are clipped to a Box"})

    def architecture_options(self) -> dict[str, Any]:
        own = {"parts": ("shared", "pi", "vf"), "share_encoder": self.share_encoder, "ortho_init": self.ortho_init}
        return super().architecture_options() | own

    def build(self, observation_space: Space, action_space: Space) -> None:
        head = (Mixed if is_mixed(action_space) else make_head)(action_space, self.squash_output, self.log_std_init)
        if self.use_sde:
            if not isinstance(action_space, Box):
                raise InputError(f"`use_sde` needs a Box action space, not {action_space}.")
            head = (SdeSquashedGaussian if self.squash_output else SdeGaussian)(action_space, self.log_std_init)
        self.networks = choose_networks(observation_space, action_space, head, self.architecture, self.attention, True)

    def noise_steps(self, n_steps: int) -> int:
        """For how many steps of a rollout one draw of the noise serves."""
        return 1 if not self.use_sde else n_steps if self.sde_sample_freq < 0 else self.sde_sample_freq

    @torch.no_grad()
    def segment(self, rollout: Rollout) -> Segment:
        final_value, (seen, last) = torch.zeros_like(rollout.reward), observations_of(rollout, self.networks)
        if rollout.truncated.any():
            values = in_chunks(self.networks, self.networks.normalize(last))[1]
            final_value[rollout.done] = values.to(final_value.dtype)
        ends = rollout.terminated, rollout.truncated, rollout.valid
        return Segment(seen, rollout.mask, rollout.action, rollout.reward, *ends, final_value)

    def samples(self, segment: Segment, seen: Tree, outputs: Tensor, value: Tensor) -> tuple[Samples, Tensor]:
        """A segment's steps, and the policy's [T * N] entropies. Only these and `log_prob` have a gradient.

        Args:
            segment: The steps.
            seen: Its observations, normalised.
            outputs: The actor's for them.
            value: The critic's for them.
        """
        reward, terminated, truncated = segment.reward, segment.terminated, segment.truncated
        (steps, envs), size = reward.shape, reward.numel()
        value = value.detach().view(steps + 1, envs)
        value, next_value = value[:-1], torch.where(truncated, segment.final_value, value[1:])
        if self.reward_normalizer is not None:
            reward = self.reward_normalizer(reward)
        advantage = advantages(reward, value, next_value, terminated, truncated, self.gamma, self.gae_lambda)
        mask, action, value, advantage, valid = tree_map(
            lambda part: part[:steps].flatten(0, 1), (segment.mask, segment.action, value, advantage, segment.valid)
        )
        log_prob, entropy = self.policy.head.evaluate(outputs[:size], mask, action)
        observation = with_length(tree_map(lambda part: part[:size], seen), 1)
        return Samples(observation, mask, action, value, advantage, advantage + value, valid, log_prob), entropy

    def advantage(self, batch: Samples) -> Tensor:
        """The [B] advantages that the actor learns from."""
        if not self.normalize_advantage:
            return batch.advantage
        return (batch.advantage - batch.mean(batch.advantage)) / (batch.variance(batch.advantage).sqrt() + 1e-8)

    def penalised(self, loss: Tensor, outputs: Tensor, batch: Samples) -> Tensor:
        """`loss` with the penalty of `bounds_coef` on the actor's [B, ...] `outputs`."""
        if not (self.bounds_coef and self.policy.head.clips):
            return loss
        return loss + self.bounds_coef * batch.mean(self.policy.head.excess(outputs, batch.action).square().sum(-1))

    def value_at(self, observation: Tree, sample: Tensor) -> Tensor:
        value: Tensor = self.networks(self.networks.normalize(observation))[1]
        return self.in_rewards(value)

    def update_statistics(self, raw: Tree, seen: Tree, valid: Tensor | None, batch_size: int) -> None:
        """Show [B, ...] observations to the normalisers as they were `raw`, and to BatchNorm as they were `seen`."""
        self.networks.update_normalizers(raw if valid is None else tree_map(lambda part: part[valid], raw))
        size = len(tensors_of(seen)[0])
        parts = torch.arange(size).tensor_split(max(1, size // batch_size))
        update_batch_norm(self.networks, (select(seen, rows) for rows in parts))

    def configure_optimizers(self) -> Optimizer:
        actor = list(self.policy.parameters())
        shared = set(actor)
        critic = [parameter for parameter in self.parameters() if parameter not in shared]
        groups = [("learning_rate", actor), (self.critic_schedule, critic)]
        return make_optimizer(self.optimizer_factory, groups, self.schedules["learning_rate"](1.0), self.adam_defaults)

    def update_for(self, loss: Loss, compiler: Compiler) -> Update:
        optimizer: Any = self.optimizers()
        actor, critic = (group["params"] for group in optimizer.param_groups)
        clips = [Clip("grad_norm", actor + critic, self.max_grad_norm)]
        if self.critic_max_grad_norm is not None:
            clips = [
                Clip("grad_norm", actor, self.max_grad_norm),
                Clip("critic_grad_norm", critic, self.critic_max_grad_norm),
            ]
        return Update(self, loss, optimizer, clips, compiler)


def select(tree: Tree, rows: Tensor) -> Tree:
    return tree_map(lambda tensor: tensor.index_select(0, rows.to(tensor.device)), tree)


def select_sequences(samples: Samples, rows: Tensor) -> Samples:
    """The steps of the [T, S] `rows` that `SequenceMinibatches` gives."""
    real = rows.flatten() >= 0
    batch: Samples = select(samples, rows.flatten().clamp(min=0))
    history = batch.observation._replace(length=len(rows))
    return batch._replace(observation=history, valid=real if batch.valid is None else real & batch.valid)
