"""Deep Deterministic Policy Gradient (Lillicrap et al. 2016, arXiv:1509.02971)."""

from typing import Any, Literal

from lit_rl.algorithms.td3 import TD3
from lit_rl.core.arguments import Code, inherits_docs, taken_by
from lit_rl.core.schedules import ScheduleLike
from lit_rl.engine.compile.compiler import CompileChoice
from lit_rl.networks.architecture import NetArch
from lit_rl.off_policy.exploration import NoiseLike
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.replay.pace import TrainFreq


@inherits_docs
class DDPG(TD3):
    """Deep Deterministic Policy Gradient, for a Box of actions with finite bounds.

    It is TD3 with one critic, no delay and no smoothing. Noise is in units of half an action's range.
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
        target_update_interval: Count = 1,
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
        super().__init__(**taken_by(TD3, locals()), n_critics=1, policy_delay=1, target_policy_noise=0.0)
