"""Policy Optimization with Multiple Optima (Kwon et al. 2020, arXiv:2010.16011)."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.core.algorithm import Algorithm, inside_fit
from lit_rl.core.arguments import Kind, OptionalSize, SharedSize, Size, argument, takes_arguments
from lit_rl.core.schedules import ScheduleLike
from lit_rl.core.shared_arguments import PolicyGradientArguments
from lit_rl.engine import Clip, Stats, Update
from lit_rl.engine.chunks import Chunks
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.engine.optimizers import make_optimizer
from lit_rl.networks.choice import choose_networks
from lit_rl.networks.heads import make_head
from lit_rl.networks.layers import built_in
from lit_rl.networks.modes import update_batch_norm
from lit_rl.networks.sets.base import AnySizePolicy
from lit_rl.runs.learner import Budget
from lit_rl_datamodules import Collector, Decisions, EnvDataModule, GroupDataset, Groups, InputError, TensorTask, checks
from lit_rl_datamodules.adapters.tensor import TensorEnvs
from lit_rl_datamodules.collection.groups import SAMPLED_SIZE
from lit_rl_datamodules.spaces import Space, Tree, tree_map
from lit_rl_datamodules.spaces.mixed import is_mixed
from lit_rl_datamodules.support.memory import check_fits

EPISODE_BYTES, CHOICE_BYTES = 200, 64
"""A batch takes at least so much for each episode, and for each choice in one of its masks."""
UPDATES_PER_BATCH = 10
"""For `compile="auto"`: compiling a batch's steps and its update saves about as much as on this many small updates."""


@built_in
@takes_arguments
class POMO(PolicyGradientArguments, Algorithm):
    """REINFORCE against the mean return of a group of episodes of one instance.

    A schedule is a number, a description such as `{kind: cosine, start: 1e-3, end: 0}`, or a function of the
    share of the run that remains. `total_instances` counts all ranks, and a size that you set is per rank.
    """

    saved_counts: ClassVar[dict[str, Any]] = Algorithm.saved_counts | {"instances": 0}
    transient = (*Algorithm.transient, "_groups", "_chunks")

    total_timesteps: Size = argument(default=None, check=checks.optional_count, init=False)
    total_instances: Size = argument(default=100_000, check=checks.count, kind=Kind.BETWEEN_RUNS)
    """Instances to train on, rounded up to whole batches."""
    batch_size: SharedSize = argument(
        default=None, size=64, check=checks.optional_count, high=1_000_000, kind=Kind.BETWEEN_RUNS
    )
    """Instances in an update. By default 64 over all ranks."""
    group_size: OptionalSize = argument(
        default=None, check=checks.optional_count, low=2, high=10_000, kind=Kind.BETWEEN_RUNS
    )
    """Episodes of each instance. By default one for each legal first action with distinct starts, and otherwise 8."""
    starts: Literal["auto", "distinct", "sampled"] = argument(default="auto")
    """Whether a group's episodes start with distinct actions or are sampled throughout. With "auto", they are distinct
    where a tensor task says that any start can be the best."""
    variants: list[dict[str, Any]] | None = argument(default=None, check=checks.keyword_sets, kind=Kind.BETWEEN_RUNS)
    """For a tensor task, changes to its generator's keywords, such as `[{cities: 20}, {cities: 50}]`. Each batch comes
    from a random one, and validation from the task as it is."""
    chunk_size: OptionalSize = argument(default=None, check=checks.optional_count, kind=Kind.LIVE)
    """Instances whose gradient is computed at once, which bounds memory and leaves the update the same. By default it
    follows their size."""
    normalize_advantage: bool = argument(default=False, check=checks.flag, kind=Kind.LIVE)
    """Divide each group's advantages by their deviation."""
    ent_coef: ScheduleLike = argument(default=0.0)
    """The weight of the bonus for an episode's summed entropy. A schedule."""
    max_grad_norm: float | None = argument(default=1.0)

    def use_arguments(self) -> None:
        super().use_arguments()
        checks.choice("starts", self.starts, "auto", "distinct", "sampled")
        self.instances = 0
        """Instances so far, over all ranks."""

    def architecture_options(self) -> dict[str, Any]:
        return super().architecture_options() | {"ortho_init": True}

    # The algorithm

    @inside_fit
    def learn(self, groups: Groups) -> None:
        advantage = self.advantage(groups.total_reward)
        (update,) = self.updates
        chunks = self._chunks.of(groups, advantage, self.chunk_size, whole_passes=update.watches_backward)
        self.report.means([update.in_chunks(chunks)])
        self.instances += len(advantage) * self.trainer.world_size
        self.finish_cycle(groups, advantage)

    def advantage(self, total_reward: Tensor) -> Tensor:
        """[B, G] returns less their group's mean, the shared baseline of equation 4."""
        advantage = total_reward - total_reward.mean(1, keepdim=True)
        return advantage / (advantage.std(1, keepdim=True) + 1e-4) if self.normalize_advantage else advantage

    def loss(self, encoding: Tree, decisions: Decisions, advantage: Tensor) -> tuple[Tensor, Stats]:
        """Its gradient is the negative of equation 3. An episode's log-probability is the sum over its steps."""
        policy = self.policy
        observation, mask, sample, _, real = tree_map(lambda part: part.flatten(0, 1), decisions)
        log_prob, entropy = policy.head.evaluate(policy.outputs(encoding, observation, mask), mask, sample)
        weight = advantage.gather(1, decisions.episode).flatten()
        policy_loss = -torch.where(real, weight * log_prob, 0.0).sum() / advantage.numel()
        entropy = torch.where(real, entropy, 0.0).sum() / advantage.numel()
        loss = policy_loss - self.scheduled["ent_coef"] * entropy
        return loss, {"loss": loss, "policy_loss": policy_loss, "entropy": entropy}

    def finish_cycle(self, groups: Groups, advantage: Tensor) -> None:
        """Update the running statistics, which stood still so that the policy that acted has learned, and report."""
        if not isinstance(self.policy, AnySizePolicy):
            observation = tree_map(itemgetter(groups.decisions.real), groups.decisions.observation)
            self.networks.update_normalizers(observation)
            update_batch_norm(self.policy.network(), map(self.networks.normalize, [observation]))
        self.report.means([{"best_return": groups.total_reward.amax(1).mean()}])
        self.report.spreads(advantages=advantage, returns=groups.total_reward)

    # Its parts

    def build(self, observation_space: Space, action_space: Space) -> None:
        if self.team:
            raise InputError("POMO cannot train several agents. Use PPO.")
        if is_mixed(action_space):
            raise InputError(f"POMO cannot take the mixed actions {action_space}. Use PPO or A2C.")
        head = make_head(action_space, log_std_init=self.log_std_init)
        self.networks = choose_networks(observation_space, action_space, head, self.architecture, self.attention, False)

    @property
    def budget(self) -> Budget:
        return Budget("total_instances", "instances", self.instances, self.total_instances)

    def envs_wanted(self) -> int:
        self.share_size("batch_size", self.trainer.world_size)
        return self.batch_size

    def dataset(self, collector: Collector) -> GroupDataset:
        episode = EPISODE_BYTES + CHOICE_BYTES * collector.envs.masks.width
        size = self.batch_size * (self.group_size or SAMPLED_SIZE) * episode
        check_fits(size, "A batch of groups", "Lower `batch_size` or `group_size`", self.device)
        length = self.data_source.cycles_per_epoch(self.total_instances, self.batch_size * self.trainer.world_size)
        distinct = None if self.starts == "auto" else self.starts == "distinct"
        sizes = self.batch_size, self.group_size
        variants = [self._variant(collector, keywords) for keywords in self.variants or ()]
        self._groups = GroupDataset(collector, self.policy, self.generator, *sizes, distinct, length, variants)
        return self._groups

    def _variant(self, collector: Collector, keywords: dict[str, Any]) -> TensorTask:
        data, envs = self.data_source, collector.envs
        if not (isinstance(data, EnvDataModule) and isinstance(envs, TensorEnvs)):
            raise InputError("`variants` need a tensor task without wrappers or workers.")
        if others := keywords.keys() - set(envs.task.generator_keywords):
            raise InputError(f"`variants` can change {envs.name}'s `generator_keywords`, which `{min(others)}` is not.")
        if not self.policy.acts_in((task := data.factory.task_with(keywords)).observation_space, task.action_space):
            raise InputError(f"The variant {keywords} has other spaces, which only the policies for sets can serve.")
        return task

    def planned_updates(self) -> float:
        return UPDATES_PER_BATCH * self.total_instances / (self.batch_size * self.trainer.world_size)

    def configure_optimizers(self) -> Optimizer:
        groups = [("learning_rate", list(self.parameters()))]
        return make_optimizer(self.optimizer_factory, groups, self.schedules["learning_rate"](1.0))

    def configure_updates(self, compiler: Compiler) -> Sequence[Update]:
        optimizer: Any = self.optimizers()
        self._chunks = Chunks(self.policy, compiler, mixed_precision="mixed" in str(self.trainer.precision))
        self._groups.speed_up(compiler.wrap, lambda constant: self._chunks.encode_to_act(constant, self.chunk_size))
        clip = Clip("grad_norm", [*self.parameters()], self.max_grad_norm)
        return [Update(self, self.loss, optimizer, [clip], compiler)]
