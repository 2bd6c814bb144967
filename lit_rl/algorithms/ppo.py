"""Proximal Policy Optimization (Schulman et al. 2017, arXiv:1707.06347)."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import Code, factory, optional_factory
from lit_rl.core.hooks import inside_fit
from lit_rl.core.schedules import ScheduleLike
from lit_rl.engine import Clip, Stats, Update
from lit_rl.engine.compile.compiler import CompileChoice, Compiler
from lit_rl.engine.optimizers import make_optimizer
from lit_rl.networks import unused
from lit_rl.networks.actor_critic import ActorCritic
from lit_rl.networks.architecture import Architecture, NetArch, Networks
from lit_rl.networks.heads import Density, make_head
from lit_rl.networks.modes import update_batch_norm
from lit_rl.networks.normalizers import RewardNormalizer
from lit_rl.networks.policy import Policy
from lit_rl.networks.sets.attention import Sizes
from lit_rl.networks.sets.choice import set_networks
from lit_rl.returns import VALUE_ERRORS, advantages
from lit_rl_datamodules import Collector, Rollout, checks
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.spaces import Space, Tree, in_chunks, tree_map

MAX_N_STEPS, MAX_BATCH, MAX_EPOCHS = 10**8, 10**9, 10_000
MIN_SHARED_STEPS = 32
"""Ranks that share the default rollout keep this many steps of each environment, over which advantages add up."""


class Samples(NamedTuple):
    """`B` steps, with what the policy that took them thought of them."""

    observation: Tree
    """[B, ...] Normalised."""
    mask: Tensor | None
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    target: Tensor
    """[B] The return that the critic should predict."""
    valid: Tensor | None
    """[B] False for the rows that only fill the place of a vector environment's reset."""

    def mean(self, values: Tensor) -> Tensor:
        """The mean of [B] values over the real steps."""
        if self.valid is None:
            return values.mean()
        return torch.where(self.valid, values, 0.0).sum() / self.valid.sum().clamp(min=1)

    def variance(self, values: Tensor) -> Tensor:
        """The unbiased variance of [B] values over the real steps, or 0 if there is only one."""
        if self.valid is None:
            return values.var(correction=int(len(values) > 1))
        count = self.valid.sum()
        return self.mean((values - self.mean(values)).square()) * count / (count - 1).clamp(min=1)


class PPO(Algorithm):
    """Proximal Policy Optimization with a clipped objective.

    A schedule is a number, a description such as `{kind: linear, start: 3e-4, end: 0}`, or a function of the
    share of the run that remains. `total_timesteps` counts all ranks, and a size that you set is per rank. While
    `batch_size` is left to its default, the ranks share the default sizes, and make the updates of one device.

    Args:
        total_timesteps: Environment steps to train for, rounded up to whole rollouts.
        learning_rate: The optimiser's rate. A schedule.
        n_steps: Steps of each environment in a rollout. By default 256.
        batch_size: Steps in a minibatch. By default 256 over all ranks.
        n_epochs: Passes over each rollout.
        gamma: The discount.
        gae_lambda: Trades the advantages' bias for variance. 1 gives plain discounted returns.
        clip_range: How far the probability ratio may move from 1. A schedule.
        clip_range_vf: How far a value may move from its old estimate, in normalised reward. A schedule.
        normalize_advantage: Standardise the advantages of each minibatch.
        ent_coef: The weight of the entropy bonus. A schedule.
        vf_coef: The weight of the value loss.
        value_loss: The squared error, or Huber's loss with a threshold of 1.
        max_grad_norm: The limit on the gradient's norm. None turns clipping off.
        target_kl: Stop a rollout's updates when a minibatch's KL divergence exceeds 1.5 times this.
        critic_learning_rate: The critic's own rate. A schedule. Shared layers follow the actor.
        critic_max_grad_norm: Clip the critic's gradient on its own, to this norm.
        normalize_observations: Standardise Box observations, other than images, by running statistics.
        normalize_rewards: Divide rewards by the running deviation of the discounted return.
        attention: Sizes of the pointer network, the default where its keys include `node_state`: `width` (64),
            `layers` (3), `heads` (4), `hidden` (128), `decoder_hidden` (0), `state_layers` ([]) and `clip` (10).
        net_arch: Hidden widths for both actor and critic, or a dict of them under `pi`, `vf` and `shared`.
            By default [64, 64], and none after an image's CNN.
        activation_fn: The hidden layers' activation: a class, or its name in `torch.nn`.
        share_encoder: Actor and critic use one encoder. Not with `critic_keys`, `actor` or `critic`.
        ortho_init: Start the built-in layers with orthogonal weights.
        log_std_init: The first log-deviation of Box actions, in units of half their range.
        squash_output: Pass Box actions through tanh instead of clipping them.
        critic_keys: Keys of a Dict observation that only the critic sees.
        encoder: Your own encoder, made by `encoder(observation_space)`. It returns [B, features].
        encoder_kwargs: Further keywords for `encoder`.
        actor: Your own whole actor, made by `actor(observation_space, n_outputs)`. It returns
            [B, n_outputs] logits or means.
        actor_kwargs: Further keywords for `actor`.
        critic: Your own whole critic, made by `critic(observation_space)`. It returns [B] values.
        critic_kwargs: Further keywords for `critic`.
        optimizer: An optimiser class, or its name in `torch.optim`.
        optimizer_kwargs: Its keywords. Adam's `eps` is 1e-5 unless given.
        compile: Compile the update. "auto" does so for runs long enough to gain by it.
        num_threads: PyTorch's threads during the run. By default one for small networks.
    """

    n_steps: int
    batch_size: int
    default_num_envs = 8
    _sharing_ranks = 1
    _envs_alone: int | None = None
    transient = (*Algorithm.transient, "_assess")
    training_arguments = (
        *("learning_rate", "critic_learning_rate", "clip_range", "clip_range_vf", "ent_coef"),
        *("optimizer", "optimizer_kwargs"),
    )
    fixed_arguments = (
        "attention",
        "net_arch",
        "activation_fn",
        "squash_output",
        "critic_keys",
        "normalize_observations",
    )
    initial_arguments = ("log_std_init", "ortho_init")

    def __init__(
        self,
        *,
        total_timesteps: Count = 100_000,
        learning_rate: ScheduleLike = 1e-3,
        n_steps: Count | None = None,
        batch_size: Count | None = None,
        n_epochs: Count = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        clip_range_vf: ScheduleLike | None = None,
        normalize_advantage: bool = True,
        ent_coef: ScheduleLike = 0.0,
        vf_coef: float = 0.5,
        value_loss: Literal["mse", "huber"] = "mse",
        max_grad_norm: float | None = 0.5,
        target_kl: float | None = None,
        critic_learning_rate: ScheduleLike | None = None,
        critic_max_grad_norm: float | None = None,
        normalize_observations: bool = True,
        normalize_rewards: bool = True,
        attention: dict[str, Any] | None = None,
        net_arch: NetArch | None = None,
        activation_fn: Code = "Tanh",
        share_encoder: bool = True,
        ortho_init: bool = True,
        log_std_init: float = 0.0,
        squash_output: bool = False,
        critic_keys: list[str] | None = None,
        encoder: Code | None = None,
        encoder_kwargs: dict[str, Any] | None = None,
        actor: Code | None = None,
        actor_kwargs: dict[str, Any] | None = None,
        critic: Code | None = None,
        critic_kwargs: dict[str, Any] | None = None,
        optimizer: Code = "Adam",
        optimizer_kwargs: dict[str, Any] | None = None,
        compile: CompileChoice = "auto",
        num_threads: Count | None = None,
    ) -> None:
        super().__init__(total_timesteps=total_timesteps, compile=compile, num_threads=num_threads)
        setting, least = self.setting, 2 if normalize_advantage else 1
        self.size_setting("n_steps", n_steps, default=256, high=MAX_N_STEPS)
        self.size_setting("batch_size", batch_size, default=256, during_fit=True, low=least, high=MAX_BATCH)
        self.n_epochs = setting("n_epochs", n_epochs, checks.count, high=MAX_EPOCHS)
        self.gamma = setting("gamma", gamma, checks.number, high=1)
        self.gae_lambda = setting("gae_lambda", gae_lambda, checks.number, high=1)
        self.vf_coef = setting("vf_coef", vf_coef, checks.number)
        self.value_error = VALUE_ERRORS[checks.choice("value_loss", value_loss, *VALUE_ERRORS)]
        self.max_grad_norm = setting("max_grad_norm", max_grad_norm, checks.limit, during_fit=False)
        self.critic_max_grad_norm = setting(
            "critic_max_grad_norm", critic_max_grad_norm, checks.limit, during_fit=False
        )
        self.target_kl = setting("target_kl", target_kl, checks.limit)
        self.log_std_init = checks.number("log_std_init", log_std_init, -20, 20)
        self.normalize_advantage, self.squash_output = normalize_advantage, squash_output
        self.attention = copy.deepcopy(attention)
        Sizes.of(attention)
        self.reward_normalizer = RewardNormalizer() if normalize_rewards else None
        self.add_schedule("learning_rate", learning_rate)
        self.add_schedule("clip_range", clip_range)
        self.add_schedule("ent_coef", ent_coef)
        if clip_range_vf is not None:
            self.add_schedule("clip_range_vf", clip_range_vf)
        if critic_learning_rate is not None:
            self.add_schedule("critic_learning_rate", critic_learning_rate)
        self.critic_schedule = "learning_rate" if critic_learning_rate is None else "critic_learning_rate"
        self.optimizer_factory = factory("optimizer", optimizer, optimizer_kwargs)
        self.architecture = Architecture(
            copy.deepcopy(net_arch),
            factory("activation_fn", activation_fn),
            share_encoder,
            ortho_init,
            normalize_observations,
            critic_keys or (),
            optional_factory("encoder", encoder, encoder_kwargs),
            optional_factory("actor", actor, actor_kwargs),
            optional_factory("critic", critic, critic_kwargs),
        )
        self.refuse_unused(unused.beside_own_networks(self.architecture, {"pi": "actor", "vf": "critic"}))

    # The algorithm

    @inside_fit
    def learn(self, rollout: Rollout) -> None:
        samples = self.estimate(rollout)
        (update,), history = self.updates, []
        for rows in self.minibatches(len(samples.action)):
            stats = update(samples, rows, unless=None if self.target_kl is None else self.moved_too_far)
            if not stats:
                break
            history.append(stats)
        self.report.means(history)
        self.finish_cycle(rollout, samples)

    @torch.no_grad()
    def estimate(self, rollout: Rollout) -> Samples:
        """Old log-probabilities, values and advantages, from one pass over the whole rollout."""
        steps, envs = rollout.reward.shape
        seen = tree_map(lambda a: a.flatten(0, 1), rollout.observation)
        seen, size = self.networks.normalize(seen), steps * envs
        outputs, value = in_chunks(self._assess, seen)
        final_value = value.new_zeros(len(rollout.episodes))
        if rollout.truncated.any():
            final_value = in_chunks(self.networks, self.networks.normalize(rollout.final_observation))[1]
        value = value.view(steps + 1, envs)
        next_value, value = rollout.successors(value, final_value), value[:-1]
        reward = rollout.reward
        if self.reward_normalizer is not None:
            self.reward_normalizer.update(reward, rollout.done, rollout.valid, self.gamma)
            reward = self.reward_normalizer(reward)
        advantage = advantages(
            reward, value, next_value, rollout.terminated, rollout.truncated, self.gamma, self.gae_lambda
        )
        mask, action, value, advantage, valid = tree_map(
            lambda a: a[:steps].flatten(0, 1), (rollout.mask, rollout.action, value, advantage, rollout.valid)
        )
        log_prob, _ = self.policy.head.evaluate(outputs[:size], mask, action)
        observation = tree_map(lambda a: a[:size], seen)
        return Samples(observation, mask, action, log_prob, value, advantage, advantage + value, valid)

    def minibatches(self, size: int) -> Iterator[Tensor]:
        """Row numbers. Each epoch has every row exactly once."""
        for _ in range(self.n_epochs):
            rows = torch.randperm(size, generator=self.generator).to(self.device)
            yield from rows.tensor_split(self._minibatch_count()) if self._shares() else rows.split(self.batch_size)

    def loss(self, batch: Samples) -> tuple[Tensor, Stats]:
        """The negative of equation 9, and what to log."""
        outputs, value = self.networks(batch.observation)
        log_prob, entropy = self.policy.head.evaluate(outputs, batch.mask, batch.action)
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        actor_loss, critic_loss = self.actor_loss(ratio, batch), self.critic_loss(value, batch)
        entropy = batch.mean(entropy)
        loss = actor_loss + self.vf_coef * critic_loss - self.scheduled["ent_coef"] * entropy
        change = ratio.detach() - 1
        return loss, {
            "loss": loss,
            "policy_loss": actor_loss,
            "value_loss": critic_loss,
            "entropy": entropy,
            "approx_kl": batch.mean(change - log_ratio.detach()),
            "clip_fraction": batch.mean((change.abs() > self.scheduled["clip_range"]).to(change.dtype)),
        }

    def actor_loss(self, ratio: Tensor, batch: Samples) -> Tensor:
        """The negative of equation 7, for [B] ratios of new to old probability."""
        advantage, clip = batch.advantage, self.scheduled["clip_range"]
        if self.normalize_advantage:
            advantage = (advantage - batch.mean(advantage)) / (batch.variance(advantage).sqrt() + 1e-8)
        return -batch.mean(torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage))

    def critic_loss(self, value: Tensor, batch: Samples) -> Tensor:
        """The error of [B] values. Clipping takes the worse of two errors, as equation 7 does."""
        error = self.value_error(value, batch.target, reduction="none")
        if (clip := self.scheduled.get("clip_range_vf")) is not None:
            clipped = batch.value + (value - batch.value).clamp(-clip, clip)
            error = torch.maximum(error, self.value_error(clipped, batch.target, reduction="none"))
        return batch.mean(error)

    def moved_too_far(self, stats: Stats) -> Tensor:
        return stats["approx_kl"] > 1.5 * (self.target_kl or math.inf)

    def finish_cycle(self, rollout: Rollout, samples: Samples) -> None:
        """Update the running statistics, which stood still so that the first ratio was 1, and report."""
        steps, valid = len(rollout.reward), samples.valid

        def real(rows: Tensor) -> Tensor:
            return rows if valid is None else rows[valid]

        self.networks.update_normalizers(tree_map(lambda a: real(a[:steps].flatten(0, 1)), rollout.observation))
        parts = torch.arange(len(samples.action)).tensor_split(max(1, len(samples.action) // self.batch_size))
        update_batch_norm(self.networks, (_select(samples.observation, rows) for rows in parts))
        unexplained = samples.variance(samples.advantage) / samples.variance(samples.target)
        self.report.means([{"explained_variance": 1 - unexplained}])
        self.report.spreads(
            values=real(samples.value),
            advantages=real(samples.advantage),
            returns=real(samples.target),
            actions=self.policy.head.to_env(real(samples.action)).detach(),
        )

    # Its parts

    def build(self, observation_space: Space, action_space: Space) -> None:
        head = make_head(action_space, self.squash_output, self.log_std_init)
        for_sets = set_networks(observation_space, action_space, self.attention, self.architecture, critic=True)
        self.networks: Networks[Density] = for_sets or ActorCritic(
            observation_space, action_space, head, self.architecture
        )
        self.refuse_unused(unused.in_these_spaces(self.architecture, self.policy, observation_space))

    def reinitialise(self, name: str) -> None:
        if name == "log_std_init":
            self.policy.head.get_parameter("log_std").data.fill_(self.log_std_init)
        else:
            super().reinitialise(name)

    @property
    def policy(self) -> Policy[Density]:
        return self.networks.policy

    def share_sizes(self, world_size: int) -> None:
        self._sharing_ranks = world_size if "batch_size" in self.default_sizes else 1
        if self._envs_alone or self._sharing_ranks > 1:
            self._envs_alone = self._envs_alone or self.default_num_envs
            self.default_num_envs = max(1, self._envs_alone // self._sharing_ranks)

    def dataset(self, collector: Collector) -> Iterable[Rollout]:
        alone = num_envs = collector.envs.num_envs
        if self.task.num_envs is None and num_envs == self.default_num_envs:
            alone = self._envs_alone or num_envs
        # Where the ranks have more environments between them than one would have alone, each takes fewer steps.
        self.share_size("n_steps", max(1, num_envs * self._sharing_ranks / alone), MIN_SHARED_STEPS)
        self._rollout_size = num_envs * self.n_steps
        self._rollout_alone = alone * self.default_sizes.get("n_steps", self.n_steps)
        self.check_minibatch(self._rollout_size // self._minibatch_count())
        return self.rollouts(collector, self.n_steps)

    def _shares(self) -> bool:
        """Whether several ranks share the default minibatch. A callback may assign another."""
        return self._sharing_ranks > 1 and "batch_size" in self.default_sizes

    def _minibatch_count(self) -> int:
        """In one pass over a rollout. Ranks that share make at least as many for each step as one would alone."""
        if not self._shares():
            return math.ceil(self._rollout_size / self.batch_size)
        alone = math.ceil(self._rollout_alone / self.batch_size)
        wanted = math.ceil(alone * self._rollout_size * self._sharing_ranks / self._rollout_alone)
        return max(1, min(wanted, self._rollout_size // 2))  # a single advantage cannot be standardised

    def planned_updates(self) -> float:
        cycles = self.total_timesteps / (self._rollout_size * self.trainer.world_size)
        return cycles * self.n_epochs * self._minibatch_count()

    def configure_optimizers(self) -> Optimizer:
        actor = list(self.policy.parameters())
        shared = set(actor)
        critic = [parameter for parameter in self.parameters() if parameter not in shared]
        groups = [("learning_rate", actor), (self.critic_schedule, critic)]
        return make_optimizer(self.optimizer_factory, groups, self.schedules["learning_rate"](1.0), adam_eps=1e-5)

    def configure_updates(self, compiler: Compiler) -> Sequence[Update]:
        optimizer: Any = self.optimizers()
        actor, critic = (group["params"] for group in optimizer.param_groups)
        clips = [Clip("grad_norm", actor + critic, self.max_grad_norm)]
        if self.critic_max_grad_norm is not None:
            clips = [
                Clip("grad_norm", actor, self.max_grad_norm),
                Clip("critic_grad_norm", critic, self.critic_max_grad_norm),
            ]
        return [Update(self, self._loss_of_rows, optimizer, clips, compiler)]

    def start_training(self) -> None:
        super().start_training()
        self._assess = self.compiled_method(self._outputs)

    def _outputs(self, observation: Tree) -> Tree:
        return self.networks(observation)

    def _loss_of_rows(self, samples: Samples, rows: Tensor) -> tuple[Tensor, Stats]:
        return self.loss(_select(samples, rows))  # inside the update, where it is compiled


def _select(tree: Tree, rows: Tensor) -> Tree:
    return tree_map(lambda tensor: tensor.index_select(0, rows.to(tensor.device)), tree)
