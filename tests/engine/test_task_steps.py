"""A tensor task's steps, compiled together with the policy."""

import math
import random

import pytest
import torch
from gymnasium import spaces
from lightning import Callback
from torch._dynamo.utils import counters

from helpers import TINY, Batches, SaveEach, fit, same, slow, small, task, weights
from lit_rl import DQN, PPO, SAC, InputError, TensorTask
from lit_rl.engine.compile.task_steps import TaskSteps
from lit_rl_envs.routing.tsp import TSP

WHOLE = "_turn_on_tape"


class Walk(TensorTask):
    """Walks up from a random height by 1 or 2, of which 2 is illegal just below the goal at 10. Time runs out too."""

    max_steps, gain = 6, 1.0
    action_space = spaces.Discrete(2, start=1)
    observation_space = spaces.Dict(height=spaces.Box(0, 10, (1,)), action_mask=spaces.MultiBinary(2))

    def __init__(self, padding=0, fault=None):
        self.padding, self.fault = padding, fault

    def generate(self, count, rng):
        assert self.fault != "few" or count <= 2
        return {"start": torch.tensor(rng.integers(0, 3, count) * 1.0), "padding": torch.zeros(count, self.padding)}

    def reset(self, instance):
        return {"height": instance["start"].clone()}

    def step(self, instance, state, action):
        if self.fault == "in place":
            state["height"] += action
            action -= 3
            return state, action + 3.0, state["height"] >= 10
        height = state["height"] + action
        if self.fault == "untraceable":
            height = torch.tensor(height.tolist()) if height.sum() > 0 else height
        reward = torch.where(height > 4, math.nan, 0.0) if self.fault == "reward" else self.gain * action
        return {"height": height}, reward, height >= 10

    def observe(self, instance, state):
        height = state["height"][:, None]
        limit = 6 if self.fault == "mask" else 10
        seen = torch.where(height > 4, math.nan, height) if self.fault == "observation" else height
        return {"height": seen, "action_mask": height + torch.tensor([1, 2]) <= limit}

    def info(self, instance, state):
        return {"climbed": state["height"] - instance["start"]}


def graphs(monkeypatch):
    """The names of the methods of `TaskSteps` that get compiled."""
    from lit_rl.engine.compile.compiler import Compiler

    names, original = [], Compiler._compile  # noqa: SLF001

    def noted(self, method, *args):
        names.extend([method.__name__] if isinstance(method.__self__, TaskSteps) else [])
        return original(self, method, *args)

    monkeypatch.setattr(Compiler, "_compile", noted)
    return names


def check_rollouts(rollouts):
    """Follow each row by the rules, across the rollouts' borders."""
    starts, ages, ends = rollouts[0].observation["height"][0, :, 0].tolist(), [0, 0], set()
    heights = list(starts)
    for rollout in rollouts:
        seen = rollout.observation["height"][..., 0]
        endings = zip(rollout.episodes, rollout.final_observation["height"], rollout.final_mask, strict=True)
        assert torch.equal(rollout.mask, rollout.observation["action_mask"] != 0)
        assert seen[0].tolist() == heights and rollout.steps == rollout.reward.numel()
        for time, row in torch.ones_like(rollout.done).nonzero().tolist():
            action = int(rollout.action[time, row]) + 1
            heights[row], ages[row] = heights[row] + action, ages[row] + 1
            assert heights[row] <= 10 and rollout.reward[time, row] == action
            assert rollout.terminated[time, row] == (heights[row] == 10)
            assert rollout.truncated[time, row] == (ages[row] == 6 and heights[row] < 10)
            if rollout.done[time, row]:
                episode, final, mask = next(endings)
                climbed = heights[row] - starts[row]
                assert episode[:3] == (climbed, ages[row], {"climbed": climbed})
                assert (final, mask.tolist()) == (heights[row], [heights[row] < 10, heights[row] < 9])
                ends.add((heights[row] == 10, starts[row]))
                starts[row] = heights[row] = seen[time + 1, row].item()
                ages[row] = 0
            assert seen[time + 1, row] == heights[row]
        assert next(endings, None) is None
    assert {end for end, _ in ends} == {True, False} and {start for _, start in ends} == {0, 1, 2}


@pytest.mark.parametrize(
    ("kwargs", "compiled"),
    [
        ({}, [WHOLE]),
        ({"padding": 40}, ["_step"]),
        slow({"fault": "untraceable"}, [WHOLE]),
        slow({"fault": "in place"}, [WHOLE]),
        ({"fault": "few"}, []),
    ],
    ids=["whole", "by step", "untraceable", "in place", "few instances"],
)
def test_rollouts_follow_the_rules(kwargs, compiled, traced, monkeypatch, messages):
    names, batches = graphs(monkeypatch), Batches()
    model = fit(small(total_timesteps=256, compile=True), task(Walk(**kwargs)), callbacks=[batches])
    check_rollouts(batches.seen)
    assert names == compiled and model.compiled
    gives_up = "fault" in kwargs
    assert ("The task's steps run without compilation" in messages.text) == gives_up


@pytest.mark.slow
def test_generated_code_follows_the_rules_and_resumes_exactly(messages):
    batches, saves = Batches(), SaveEach()
    whole = fit(small(total_timesteps=256, compile=True), task(Walk()), callbacks=[batches, saves])
    check_rollouts(batches.seen)
    counters.clear()
    assert same(whole, fit(small(total_timesteps=256, compile=True), task(Walk()), saves.paths[2]))
    assert counters["aot_autograd"]["autograd_cache_hit"] >= 2  # the update and the steps are not compiled again
    assert "without compilation" not in messages.text


@pytest.mark.parametrize(
    ("cls", "env", "kwargs"),
    [(DQN, Walk(), {}), (SAC, "lit_rl/Pendulum-v0", {}), slow(PPO, TSP(4), {"attention": TINY})],
    ids=["DQN", "SAC", "pointer"],
)
def test_single_steps_give_the_eager_run(cls, env, kwargs, traced, monkeypatch, messages):
    names, models = graphs(monkeypatch), []
    for compile in (False, True):
        torch.manual_seed(0)
        models.append(fit(small(cls, compile=compile, **kwargs), task(env)))
    assert names == ["_step"] and "without compilation" not in messages.text
    torch.testing.assert_close(*map(weights, models), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("fault", "problem"), [("reward", "reward is nan"), ("observation", "holds NaN"), ("mask", "allows no action")]
)
def test_a_bad_value_inside_a_rollout_is_named_as_in_an_eager_run(fault, problem, traced):
    errors = []
    for compile in (False, True):
        torch.manual_seed(0)
        with pytest.raises(InputError, match=problem) as error:
            fit(small(compile=compile), task(Walk(fault=fault)))
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_a_curriculum_reaches_the_compiled_steps(traced):
    class Doubles(Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, index):
            gains.append((batch.reward / (batch.action + 1)).unique().item())
            trainer.datamodule.set_attr("gain", 2.0)

    gains = []
    fit(small(compile=True), task(Walk()), callbacks=[Doubles()])
    assert gains == [1, 2]


class Counts(Walk):
    def step(self, instance, state, action):
        self.steps.append(1)
        return super().step(instance, state, action)


class Draws(Walk):
    def step(self, instance, state, action):
        state, reward, terminated = super().step(instance, state, action)
        return state, reward + random.random(), terminated


def test_a_task_that_changes_itself_does_so_at_every_step(traced, monkeypatch, messages):
    monkeypatch.setattr(Counts, "steps", steps := [], raising=False)
    fit(small(total_timesteps=128, compile=True), task(Counts(), eval_episodes=0))
    assert len(steps) >= 64 and "The task's steps run without compilation" in messages.text


def test_a_number_that_python_draws_is_new_at_every_step(traced):
    fit(small(total_timesteps=128, compile=True), task(Draws()), callbacks=[batches := Batches()])
    drawn = torch.cat([batch.reward[:, 0] % 1 for batch in batches.seen])
    assert len(drawn.round(decimals=5).unique()) >= len(drawn) - 1


@pytest.mark.parametrize("fault", [None, "untraceable"])
@pytest.mark.slow
def test_a_run_whose_steps_become_eager_resumes_exactly(fault, traced, monkeypatch, messages):
    class Raises(Callback):
        def on_train_batch_end(self, trainer, model, *args):
            trainer.datamodule.set_attr("gain", model.env_steps / 16)

    def run(path, *callbacks):
        return fit(
            small(total_timesteps=128, compile=True), task(Walk(0, fault)), path, callbacks=[Raises(), *callbacks]
        )

    monkeypatch.setattr("lit_rl.engine.compile.task_steps.MAX_CHANGES", 1)
    whole = run(None, saves := SaveEach())
    assert all(same(whole, run(path)) for path in saves.paths[:2])
    assert ("Data-dependent" if fault else "keeps changing the task") in messages.text
