"""Twin Delayed DDPG (Fujimoto et al. 2018, arXiv:1802.09477)."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor, nn

from lit_rl.core.arguments import Converted, Kind, Size, argument, takes_arguments
from lit_rl.engine import Stats
from lit_rl.networks.layers import built_in
from lit_rl.networks.off_policy_heads import Deterministic
from lit_rl.networks.targets import target_of
from lit_rl.off_policy.continuous import Continuous
from lit_rl.off_policy.exploration import ActionNoise, NoiseLike, check_noise
from lit_rl_datamodules import Transitions, checks
from lit_rl_datamodules.spaces import Space


@built_in
@takes_arguments
class TD3(Continuous[Deterministic]):
    """Twin Delayed DDPG, for a Box of actions with finite bounds.

    Noise is in units of half an action's range.
    """

    action_noise: Converted[NoiseLike | None, ActionNoise] = argument(
        default=0.1, check=check_noise, kind=Kind.LIVE, training_only=True
    )
    """The deviation of Gaussian exploration noise, or a description like `{kind: ornstein-uhlenbeck, sigma: 0.5}`."""
    policy_delay: Size = argument(default=2, check=checks.count, high=1_000_000, kind=Kind.LIVE)
    """Updates of the critics for each of the actor and the targets."""
    target_policy_noise: float = argument(default=0.2, check=checks.number, kind=Kind.LIVE)
    """The deviation of the noise that smooths the target's action."""
    target_noise_clip: float = argument(default=0.5, check=checks.number, kind=Kind.LIVE)
    """The limit on that noise."""

    def use_arguments(self) -> None:
        super().use_arguments()
        self.schedules.put("action_noise", self.action_noise.sigma)
        if not self.target_policy_noise:
            self.refuse_unused({"target_noise_clip": "while `target_policy_noise` is 0"})

    def update(self, batch: Transitions) -> Stats:
        """The inner loop of algorithm 1."""
        update_critics, update_actor = self.updates
        stats = update_critics(batch, self.normal_noise(batch.action))
        if self.counters.updates % self.policy_delay == 0:
            stats |= update_actor(batch, None)
            if self.counters.updates % (self.policy_delay * self.target_update_interval) == 0:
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
        """Of `action_noise`, only the deviation is a schedule. Its last value is what `predict` samples with."""
        super().use_setting(name, value.sigma if name == "action_noise" else value)
        if name == "action_noise":
            vars(self)[name] = value
            if self.spaces:
                self.policy.head.sigma = self.schedules[name](0.0)

    def why_no_update(self) -> str | None:
        return self.pace.why_no_update(self.policy_delay)

    def build(self, observation_space: Space, action_space: Space) -> None:
        head = Deterministic(action_space, type(self).__name__, self.schedules["action_noise"](0.0))
        self.make_networks(observation_space, action_space, head)
        self.target_actor = target_of(self.policy.network())

    def targets(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        return [*super().targets(), (self.target_actor, self.policy.network())]
