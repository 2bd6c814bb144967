"""Every way of running environments gives the same transitions, and bad values stop at the door."""

import multiprocessing
from contextlib import closing
from functools import partial

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from helpers import Memory, always, collector, fit, small, task, weights
from lit_rl import InputError
from toys import Counter, Faulty, Masked, TensorCounter, vector


def copying():
    return gym.wrappers.TransformObservation(Counter(), lambda observation: observation.copy(), None)


COUNTERS = {
    "local": lambda: collector(Counter),
    "workers": lambda: collector(Counter, num_workers=2),
    "async": lambda: collector(lambda: AsyncVectorEnv([Counter] * 2, context="fork")),
    **{
        f"sync-{mode.value}": lambda mode=mode: collector(SyncVectorEnv([Counter] * 2, autoreset_mode=mode))
        for mode in AutoresetMode
    },
    **{f"wrapped-{mode.value}": lambda mode=mode: collector(vector(copying, 2, mode)) for mode in AutoresetMode},
    **{f"tensor-{mode.value}": lambda mode=mode: collector(TensorCounter(mode=mode)) for mode in AutoresetMode},
}


@pytest.mark.parametrize("kind", COUNTERS)
@pytest.mark.parametrize("n_steps", [1, 3, 4, 12])
def test_transitions_are_the_same_everywhere(kind, n_steps):
    source, transitions, episodes = COUNTERS[kind](), [], []
    with closing(source.envs):
        for _ in range(12 // n_steps):
            rollout = source.collect(always(0), n_steps)
            successor = rollout.successors(rollout.observation, rollout.final_observation)
            table = torch.stack([rollout.observation[:-1, 1, 0], successor[:, 1, 0], rollout.reward[:, 1]], 1)
            real = table if rollout.valid is None else table[rollout.valid[:, 1]]
            assert rollout.steps == 2 * len(real)
            transitions, episodes = transitions + real.tolist(), episodes + rollout.episodes
    assert transitions[:9] == [[0, 1, 1], [1, 2, 2], [2, 3, 3]] * 3
    assert {(episode.total_reward, episode.length, episode.info["cost"]) for episode in episodes} == {(6, 3, 7)}


def test_terminated_and_truncated_together_is_terminated():
    rollout = collector(lambda: gym.wrappers.TimeLimit(Counter(), 3)).collect(always(0), 3)
    assert rollout.terminated[2].all()
    assert not rollout.truncated.any()


def test_workers_change_no_result():
    runs = []
    for workers in (0, 2):
        torch.manual_seed(0)
        log = Memory()
        model = fit(small(total_timesteps=240), task(num_envs=5, num_workers=workers, eval_episodes=13), logger=log)
        runs.append((weights(model).tolist(), log.series("val/return")))
    assert runs[0] == runs[1]
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("length", [3, 5])
@pytest.mark.parametrize(("fault", "field"), [("nan", "observation holds NaN"), ("inf", "reward is inf")])
@pytest.mark.parametrize("batched", [False, True])
def test_a_non_finite_value_is_named_before_any_update(fault, field, length, batched):
    make, model = partial(Faulty, fault, length), small()
    with pytest.raises(InputError, match=rf"\(environment 0\), at step 3 of its episode: {field}"):
        fit(model, task(vector(make) if batched else make))
    assert model.global_step == 0


def test_a_mask_without_a_legal_action_is_named():
    with pytest.raises(InputError, match=r"Masked \(environment 0\), at step 2 .* allows no action"):
        fit(data=task(Masked, env_kwargs={"stuck_at": 2}))


@pytest.mark.parametrize(
    ("fault", "workers", "error", "text"),
    [
        ("crash", 0, KeyError, "while stepping Faulty"),
        ("crash", 2, RuntimeError, "(?s)the simulator broke.*Faulty"),
        ("exit", 2, RuntimeError, "Worker 0 of Faulty died with exit code 3"),
    ],
)
def test_a_crash_names_the_environment_and_leaves_no_process(fault, workers, error, text):
    with pytest.raises(error, match=text):
        fit(data=task(Faulty, env_kwargs={"fault": fault}, num_workers=workers))
    assert not multiprocessing.active_children()


class Learner(Counter):
    def step(self, action):
        layer = torch.nn.Linear(1, 1)
        output = layer(torch.ones(1))
        output.backward()
        assert (output.dtype, layer.weight.grad.item()) == (torch.float32, 1)
        return super().step(action)


def test_an_environment_can_train_a_network_of_its_own():
    model = fit(data=task(Learner, eval_episodes=1), precision="bf16-mixed")
    assert model.trainer.validate(model, task(Learner, eval_episodes=1), verbose=False)[0]["val/return"] == 6


class Parent(Counter):
    def reset(self, **kwargs):
        (child := multiprocessing.Process(target=int)).start()
        child.join()
        return super().reset(**kwargs)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, observation.copy(), *rest  # a reward of shape (1,)


def test_an_environment_in_a_worker_may_start_a_process():
    with closing((source := collector(Parent, num_workers=1)).envs):
        assert source.collect(always(0), 3).episodes[0].total_reward == 6
