"""Twin Delayed DDPG (Fujimoto et al. 2018, arXiv:1802.09477)."""

from collections.abc import Sequence
from typing import Any, Literal

from numpy.typing import NDArray
from torch import Tensor, nn

from lit_rl.core.arguments import Code, inherits_docs, taken_by
from lit_rl.core.schedules import ScheduleLike
from lit_rl.engine import Stats
from lit_rl.engine.compile.compiler import CompileChoice
from lit_rl.networks.architecture import NetArch
from lit_rl.networks.q_networks import target_of
from lit_rl.networks.replay_heads import Deterministic
from lit_rl.off_policy.continuous import Continuous
from lit_rl.off_policy.exploration import ActionNoise, NoiseLike, check_noise
from lit_rl_datamodules import Transitions, checks
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.replay.pace import TrainFreq
from lit_rl_datamodules.spaces import Space

MAX_DELAY = 1_000_000


@inherits_docs
class TD3(Continuous[Deterministic]):
    """Twin Delayed DDPG, for a Box of actions with finite bounds.

    Noise is in units of half an action's range.

    Args:
        action_noise: The deviation of Gaussian exploration noise, or a description such as
            `{kind: ornstein-uhlenbeck, sigma: 0.5}`.
        policy_delay: Updates of the critics for each of the actor and the targets.
        target_policy_noise: The deviation of the noise that smooths the target's action.
        target_noise_clip: The limit on that noise.
    """

    def __init__(
        self,
        *,
        total_timesteps: Count = 100_000,
        learning_rate: ScheduleLike = 1e-3,
        buffer_size: Count = 1_000_000,
        learning_starts: Count = 1000,
        batch_size: Count = 256,
        gamma: float = 0.99,
        n_steps: Count = 1,
        tau: float = 0.005,
        train_freq: TrainFreq = 1,
        gradient_steps: Count | None = None,
        action_noise: NoiseLike | None = 0.1,
        policy_delay: Count = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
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
        self.policy_delay = self.setting("policy_delay", policy_delay, checks.count, high=MAX_DELAY)
        self.target_policy_noise = self.setting("target_policy_noise", target_policy_noise, checks.number)
        self.target_noise_clip = self.setting("target_noise_clip", target_noise_clip, checks.number)
        if not self.target_policy_noise:
            self.refuse_unused({"target_noise_clip": "while `target_policy_noise` is 0"})
        self.action_noise = ActionNoise(action_noise)
        self.add_schedule("action_noise", self.action_noise.sigma)
        self.setting("action_noise", action_noise, check_noise)

    def update(self, batch: Transitions) -> Stats:
        """The inner loop of algorithm 1."""
        update_critics, update_actor = self.updates
        stats = update_critics(batch, self.normal_noise(batch.action))
        if self.done.updates % self.policy_delay == 0:
            stats |= update_actor(batch, None)
            if self.done.updates % (self.policy_delay * self.target_update_interval) == 0:
                self.move_targets()
        return stats

    def next_value(self, batch: Transitions, noise: Tensor) -> Tensor:
        """Equations 10 and 14: the lowest target critic, at a smoothed action."""
        noise = (self.target_policy_noise * noise).clamp(-self.target_noise_clip, self.target_noise_clip)
        outputs = self.target_actor(self.networks.visible(batch.next_observation))
        action = self.policy.head.sample(outputs, None, noise)
        value: Tensor = self.networks.target_critics(batch.next_observation, action).amin(0)
        return value

    def actor_loss(self, batch: Transitions, noise: Tensor | None) -> tuple[Tensor, Stats]:
        """Equation 1: climb the first live critic."""
        action = self.policy.head.sample(self.networks(batch.observation), None, None)
        loss = -self.networks.critics(batch.observation, action, count=1).mean()
        return loss, {"actor_loss": loss}

    def exploration_noise(self, last: NDArray[Any]) -> NDArray[Any]:
        return self.action_noise.advance(last, self.scheduled_now("action_noise"), self.rng)

    def use_setting(self, name: str, value: Any) -> None:
        super().use_setting(name, value.sigma if name == "action_noise" else value)
        if name == "action_noise":
            vars(self)[name] = value
            if self.spaces:
                self.policy.head.sigma = self.schedules[name](0.0)

    def why_no_update(self) -> str | None:
        rounds = self.pace.rounds_left(self.done, self.total_timesteps, self.steps_per_tick)
        updates = self.done.updates + self.done.owed + rounds * self.pace.gradient_steps
        if rounds and self.pace.gradient_steps > 0 and updates < self.policy_delay:
            return f"it has at most {updates:,} updates of the critics, and `policy_delay` is {self.policy_delay:,}"
        return super().why_no_update()

    def build(self, observation_space: Space, action_space: Space) -> None:
        head = Deterministic(action_space, type(self).__name__, self.schedules["action_noise"](0.0))
        self.make_networks(observation_space, action_space, head)
        self.target_actor = target_of(self.policy.network())

    def targets(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        return [*super().targets(), (self.target_actor, self.policy.network())]
