"""Soft Actor-Critic with a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self

from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from lit_rl.checkpoints.format import Checkpoint
from lit_rl.core import loading
from lit_rl.core.arguments import Kind, Size, argument, takes_arguments
from lit_rl.core.schedules import ScheduleLike
from lit_rl.core.shared_arguments import SdeArguments
from lit_rl.engine import Stats
from lit_rl.networks.layers import built_in
from lit_rl.networks.off_policy_heads import SoftChoice, TanhGaussian
from lit_rl.networks.sde import SdeTanhGaussian
from lit_rl.off_policy import Objective
from lit_rl.off_policy.continuous import Continuous
from lit_rl.off_policy.temperature import Temperature, first_logarithm
from lit_rl_datamodules import InputError, Transitions, checks
from lit_rl_datamodules.spaces import Space, Tree
from lit_rl_datamodules.support.checkpoint_file import Source


def _check_entropy(name: str, given: object) -> object:
    return given if given == "auto" else checks.number(name, given, -math.inf)


@built_in
@takes_arguments
class SAC(SdeArguments, Continuous[TanhGaussian | SoftChoice]):
    """Soft Actor-Critic, for a Box of actions with finite bounds or for Discrete ones."""

    learning_rate: ScheduleLike = argument(default=1e-3, former=3e-4)
    # `str` comes before the callable in `ScheduleLike`, or `--print_config` would lose the text.
    ent_coef: float | str | ScheduleLike = argument(default="auto", training_only=True)
    """The temperature. "auto" learns it from 1, and "auto_0.1" from 0.1. Otherwise a schedule."""
    wanted_entropy: float | Literal["auto"] = argument(default="auto", alias="target_entropy", check=_check_entropy)
    """What a learned temperature holds the entropy to. "auto" is minus the size of a Box, and for Discrete actions a
    share of the most that the legal ones allow."""
    policy_delay: Size = argument(default=1, check=checks.count, high=1_000_000, kind=Kind.LIVE)
    """Updates of the critics for each of the actor and the temperature."""
    target_update_interval: Size = argument(default=1)
    """Updates of the critics between moves of their targets."""
    log_std_init: float = argument(default=-3.0, check=checks.number, low=-20, high=2, kind=Kind.FIRST_WEIGHTS)
    """With `use_sde`, the first log-deviation of each feature's noise."""
    clip_mean: float | None = argument(default=None, check=checks.limit, kind=Kind.WEIGHTS)
    """With `use_sde`, a limit on the size of the means, before the tanh. Stable-Baselines3's is 2."""

    def use_arguments(self) -> None:
        super().use_arguments()
        self._temperature = Temperature(self.ent_coef, self.scheduled)
        self.log_temperature = self._temperature.logarithm
        if not isinstance(self.ent_coef, str):
            self.add_schedule("ent_coef", self.ent_coef)
            self.refuse_unused({"target_entropy": 'unless `ent_coef` is "auto"'})
        if not self.use_sde:
            self.refuse_unused(dict.fromkeys(("log_std_init", "clip_mean"), "without `use_sde`"))

    def update(self, batch: Transitions) -> Stats:
        """The inner loop of algorithm 1."""
        update_critics, update_actor = self.updates
        stats = update_critics(batch, self.normal_noise(batch.action))
        if self.counters.updates % self.policy_delay == 0:
            stats |= update_actor(batch, self.normal_noise(batch.action))
        if self.counters.updates % self.target_update_interval == 0:
            self.move_targets()
        return stats

    def next_value(self, batch: Transitions, noise: Tensor) -> Tensor:
        """Equation 3, with the lowest target critic."""
        return self.soft_value(self.networks.target_critics, batch.next_observation, noise, batch.next_mask)[0]

    def actor_loss(self, batch: Transitions, noise: Tensor | None) -> tuple[Tensor, Stats]:
        """Equation 9, plus equation 18 for the temperature. Neither has a gradient in the other's weights."""
        assert noise is not None
        value, log_prob = self.soft_value(self.networks.critics, batch.observation, noise, batch.mask)
        loss, entropy = -value.mean(), -log_prob.detach().mean()
        stats = {"actor_loss": loss, "entropy": entropy}
        if self._temperature.is_learned:
            stats["ent_coef"] = self.temperature
            wanted = self.wanted_entropy
            target = self.policy.head.usual_entropy(batch.mask) if wanted == "auto" else wanted
            loss = loss + self._temperature.loss(entropy, target)
        return loss, stats

    def soft_value(
        self, critics: nn.Module, observation: Tree, noise: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The [B] values, with the entropy bonus, of actions drawn from the policy, and their log-densities."""
        outputs = self.networks(observation)
        values, log_prob = self.policy.head.expected(outputs, mask, noise, partial(critics, observation))
        return self.combine(values) - self.temperature * log_prob, log_prob

    def combine(self, values: Tensor) -> Tensor:
        """One [B] estimate from the critics' [n_critics, B] values."""
        return values.amin(0)

    @property
    def temperature(self) -> Tensor:
        return self._temperature.value()

    @property
    def target_entropy(self) -> float:
        return float(self.policy.head.usual_entropy(None) if self.wanted_entropy == "auto" else self.wanted_entropy)

    def exploration_noise(self, last: NDArray[Any]) -> NDArray[Any]:
        counters, period = self.counters, self.sde_sample_freq
        if self.use_sde and (counters.collected if period < 0 else counters.ticks % period):
            began = last[:, 0, 0] == 0  # gSDE's noise is kept, except where an episode has begun.
            last[began] = self.rng.standard_normal(last[began].shape)
        else:
            self.policy.head.fill_noise(last, self.rng)
        return last

    def why_no_update(self) -> str | None:
        return self.pace.why_no_update(self.policy_delay)

    def build(self, observation_space: Space, action_space: Space) -> None:
        if not isinstance(action_space, spaces.Discrete):
            self.make_networks(observation_space, action_space, self.box_head(action_space))
            return
        if self.use_sde:
            raise InputError(f"`use_sde` needs a Box action space, not {action_space}.")
        self.architecture.default = 64, 64
        self.make_networks(observation_space, action_space, SoftChoice(action_space, type(self).__name__))

    def box_head(self, space: Space) -> TanhGaussian:
        name = type(self).__name__
        return (
            SdeTanhGaussian(space, name, self.log_std_init, self.clip_mean)
            if self.use_sde
            else TanhGaussian(space, name)
        )

    @classmethod
    def init_from(cls, checkpoint_path: Source, **kwargs: Any) -> Self:
        """The learned temperature stays with the weights, unless `ent_coef` is given."""
        model = super().init_from(checkpoint_path, **kwargs)
        if "ent_coef" in kwargs:
            model.log_temperature[0].data.copy_(first_logarithm(kwargs["ent_coef"]))
        return model

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        saved = Checkpoint(checkpoint)
        old = saved.arguments.get("ent_coef")
        if self._temperature.is_learned and old != self.arguments.get("ent_coef"):
            if str(old).startswith("auto"):
                loading.keep_saved(self, "ent_coef", old)
            else:  # there is no learned temperature to load
                saved.weights = saved.weights | {"log_temperature.0": first_logarithm(self.ent_coef)}

    def objectives(self) -> Sequence[Objective]:
        critics, actor = super().objectives()
        return [critics, actor._replace(networks={**actor.networks, "ent_coef_grad_norm": self.log_temperature})]
