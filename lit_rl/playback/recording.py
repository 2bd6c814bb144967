"""A model's episodes as a file of steps, to learn from offline."""

from collections import defaultdict
from contextlib import closing
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl.algorithms import load
from lit_rl.core.acting import actor_for
from lit_rl.core.algorithm import Algorithm
from lit_rl.networks.policy import Policy
from lit_rl.playback.episodes import last_datamodule, saved_datamodule
from lit_rl.runs.outputs import PathLike, output_format
from lit_rl_datamodules import Collector, EnvDataModule, Episode, InputError, checks
from lit_rl_datamodules.adapters.base import seed_globals
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.collection.rollout import Step
from lit_rl_datamodules.datamodule import spaces_of
from lit_rl_datamodules.offline import files
from lit_rl_datamodules.spaces import leaves
from lit_rl_datamodules.support.checkpoint_file import Source, read_checkpoint

MAX_EPISODES, MAX_SEED = 100_000, 1000
FIRST_SEED = 2**28 + 2**27
"""No validation or test has the seeds from here on, so a policy that learns from a recording has not seen theirs."""


def record(
    model: Algorithm | Source,
    output: PathLike,
    *,
    task: EnvDataModule | None = None,
    episodes: Count = 20,
    seed: Count = 0,
    deterministic: bool = True,
) -> list[Episode]:
    """Play episodes, and write their steps to a `.npz` file. This changes neither the model nor the global generators.

    Args:
        model: A trained model, or its checkpoint.
        output: The file to write.
        task: Its evaluation environment is played. By default the checkpoint's, or the one the model last ran with.
        episodes: How many to play.
        seed: Decides the episodes. They are not those of validation, nor of another seed.
        deterministic: Take the most likely actions rather than samples.
    """
    output_format(output, (".npz",))
    episodes = checks.count("episodes", episodes, high=MAX_EPISODES)
    first = FIRST_SEED + MAX_EPISODES * checks.count("seed", seed, 0, MAX_SEED)
    with isolate_rng():
        if not isinstance(model, Algorithm):
            checkpoint = read_checkpoint(model)
            model, task = load(checkpoint), task or saved_datamodule(checkpoint, {})
        model.check_built()
        (datamodule := task or last_datamodule(model)).take_changes()
        with closing(datamodule.eval_factory.open(1, 0, 1, datamodule.eval_seed)) as envs:
            if envs.team:
                raise InputError(f"A recording has the steps of one agent, but {envs.name} has several.")
            model.use_spaces(spaces_of(envs))
            policy = model.policy.eval()
            recorder = _Recorder(policy, Collector(envs, policy.anchor.device, policy.anchor.dtype))
            cap = datamodule.eval_max_steps or envs.step_cap
            played = [recorder.play(number, cap, deterministic) for number in range(first, first + episodes)]
    arrays = {key: np.concatenate(parts) for key, parts in recorder.episodes.items()}
    files.write(output, arrays, (envs.observation_space, envs.action_space))
    return played


class _Recorder:
    """Plays in the first of a collector's environments."""

    def __init__(self, policy: Policy[Any], collector: Collector) -> None:
        self._policy, self._collector = policy, collector
        self.episodes: dict[str, list[Any]] = defaultdict(list)
        """For each array of the file, each episode's rows."""

    def play(self, seed: int, max_steps: int, deterministic: bool) -> Episode:
        collector, envs, rows = self._collector, self._collector.envs, defaultdict[str, list[Any]](list)
        seed_globals(seed)
        collector.reset(seed, [0])
        choose = actor_for(self._policy, collector, None if deterministic else torch.Generator().manual_seed(seed))

        def keep(key: str, value: Any, dtype: Any = None) -> None:
            rows[key].append(np.array(torch.as_tensor(value).cpu().numpy(), dtype))

        def act() -> Any:
            action, sample = choose()
            for leaf, seen in zip(envs.leaves, envs.seen, strict=False):
                keep(files.key_of("observations", leaf), seen[0], leaf.space.dtype)
            for leaf in leaves(envs.action_space):
                keep(files.key_of("actions", leaf), leaf.of(action)[0], leaf.space.dtype)
            if envs.mask_source:
                keep("action_masks", envs.seen[-1][0])
            return action, sample

        def after(step: Step) -> None:
            ending = next((each for each in step.endings if each.row == 0), None)
            for leaf, seen in zip(
                envs.leaves, ending.final if ending else [each[0] for each in envs.seen], strict=False
            ):
                keep(files.key_of("next_observations", leaf), seen, leaf.space.dtype)
            keep("rewards", step.reward[0])
            keep("terminations", bool(ending and ending.terminated))
            keep("truncations", False)

        episode = collector.play(act, max_steps, after)[0]
        rows["truncations"][-1] = ~rows["terminations"][-1]
        for key, values in rows.items():
            self.episodes[key].append(np.stack(values))
        return episode
