"""Soft Actor-Critic with a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lit_rl.checkpoints.models import too_late
from lit_rl.core.arguments import Code, inherits_docs, taken_by
from lit_rl.core.schedules import ScheduleLike
from lit_rl.engine import Stats
from lit_rl.engine.compile.compiler import CompileChoice
from lit_rl.networks.architecture import NetArch
from lit_rl.networks.replay_heads import TanhGaussian
from lit_rl.off_policy import Objective
from lit_rl.off_policy.continuous import Continuous
from lit_rl_datamodules import InputError, Transitions, checks
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.replay.pace import TrainFreq
from lit_rl_datamodules.spaces import Space, Tree
from lit_rl_datamodules.support.checkpoint_file import MODEL_KEY, Source


@inherits_docs
class SAC(Continuous[TanhGaussian]):
    """Soft Actor-Critic, for a Box of actions with finite bounds.

    Args:
        ent_coef: The temperature. "auto" learns it from 1, and "auto_0.1" from 0.1. Otherwise a schedule.
        target_entropy: What a learned temperature holds the entropy to. "auto" is minus the number of actions.
    """

    def __init__(
        self,
        *,
        total_timesteps: Count = 100_000,
        learning_rate: ScheduleLike = 3e-4,
        buffer_size: Count = 1_000_000,
        learning_starts: Count = 1000,
        batch_size: Count = 256,
        gamma: float = 0.99,
        n_steps: Count = 1,
        tau: float = 0.005,
        train_freq: TrainFreq = 1,
        gradient_steps: Count | None = None,
        ent_coef: float | str | ScheduleLike = "auto",  # after a callable, `--print_config` would lose a string
        target_entropy: float | Literal["auto"] = "auto",
        target_update_interval: Count = 1,
        n_critics: Count = 2,
        prioritized_replay: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: ScheduleLike | None = None,
        value_loss: Literal["mse", "huber"] = "mse",
        max_grad_norm: float | None = None,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        net_arch: NetArch | None = None,
        activation_fn: Code = "ReLU",
        layer_norm: bool = False,
        encoder: Code | None = None,
        encoder_kwargs: dict[str, Any] | None = None,
        critic_learning_rate: ScheduleLike | None = None,
        critic_keys: list[str] | None = None,
        actor: Code | None = None,
        actor_kwargs: dict[str, Any] | None = None,
        critic: Code | None = None,
        critic_kwargs: dict[str, Any] | None = None,
        optimizer: Code = "Adam",
        optimizer_kwargs: dict[str, Any] | None = None,
        compile: CompileChoice = "auto",
        num_threads: Count | None = None,
    ) -> None:
        super().__init__(**taken_by(Continuous, locals()))
        self.learns_temperature = isinstance(ent_coef, str)
        self.log_temperature = nn.ParameterList([torch.tensor(math.log(_first_temperature(ent_coef)))])
        if not isinstance(ent_coef, str):
            self.log_temperature.requires_grad_(False)
            self.add_schedule("ent_coef", ent_coef)
            self.refuse_unused({"target_entropy": 'unless `ent_coef` is "auto"'})
        self._entropy = None if target_entropy == "auto" else checks.number("target_entropy", target_entropy, -math.inf)

    def update(self, batch: Transitions) -> Stats:
        """The inner loop of algorithm 1."""
        update_critics, update_actor = self.updates
        stats = update_critics(batch, self.normal_noise(batch.action))
        stats |= update_actor(batch, self.normal_noise(batch.action))
        if self.done.updates % self.target_update_interval == 0:
            self.move_targets()
        return stats

    def next_value(self, batch: Transitions, noise: Tensor) -> Tensor:
        """Equation 3, with the lowest target critic."""
        return self.soft_value(self.networks.target_critics, batch.next_observation, noise)[0]

    def actor_loss(self, batch: Transitions, noise: Tensor | None) -> tuple[Tensor, Stats]:
        """Equation 9, plus equation 18 for the temperature. Neither has a gradient in the other's weights."""
        assert noise is not None
        value, log_prob = self.soft_value(self.networks.critics, batch.observation, noise)
        loss, entropy = -value.mean(), -log_prob.detach().mean()
        stats = {"actor_loss": loss, "entropy": entropy}
        if self.learns_temperature:
            stats["ent_coef"] = self.temperature
            loss = loss + self.log_temperature[0] * (entropy - self.target_entropy)
        return loss, stats

    def soft_value(self, critics: nn.Module, observation: Tree, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The [B] values, with the entropy bonus, of actions drawn from the policy, and their log-densities."""
        action, log_prob = self.policy.head.sample_with_log_prob(self.networks(observation), noise)
        return critics(observation, action).amin(0) - self.temperature * log_prob, log_prob

    @property
    def temperature(self) -> Tensor:
        return self.log_temperature[0].detach().exp() if self.learns_temperature else self.scheduled["ent_coef"]

    def exploration_noise(self, last: NDArray[Any]) -> NDArray[Any]:
        return self.rng.standard_normal(dtype=last.dtype, out=last)

    def build(self, observation_space: Space, action_space: Space) -> None:
        head = TanhGaussian(action_space, type(self).__name__)
        self.make_networks(observation_space, action_space, head)
        self.target_entropy = float(-head.n_actions if self._entropy is None else self._entropy)

    @classmethod
    def init_from(cls, checkpoint_path: Source, **kwargs: Any) -> Self:
        """The learned temperature stays with the weights, unless `ent_coef` is given."""
        model = super().init_from(checkpoint_path, **kwargs)
        if "ent_coef" in kwargs:
            model.log_temperature[0].data.fill_(math.log(_first_temperature(kwargs["ent_coef"])))
        return model

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        old, new = checkpoint[MODEL_KEY].get("ent_coef"), self.arguments.get("ent_coef")
        if not self.learns_temperature or old == new:
            return
        if not str(old).startswith("auto"):  # there is no learned temperature to load
            first = {"log_temperature.0": torch.tensor(math.log(_first_temperature(new)))}
            checkpoint["state_dict"] = checkpoint["state_dict"] | first
        elif "ent_coef" in self.given_arguments:
            raise too_late("ent_coef")
        else:
            self.record_argument("ent_coef", old)

    def objectives(self) -> Sequence[Objective]:
        critics, actor = super().objectives()
        return [critics, actor._replace(networks={**actor.networks, "ent_coef_grad_norm": self.log_temperature})]


def _first_temperature(ent_coef: object) -> float:
    if not isinstance(ent_coef, str) or ent_coef == "auto":
        return 1.0
    with suppress(ValueError):
        if ent_coef.startswith("auto_") and 0 < (value := float(ent_coef.removeprefix("auto_"))) < math.inf:
            return value
    raise InputError(f"`ent_coef` must be 'auto', 'auto_' and a positive number, or a schedule, not {ent_coef!r}.")
