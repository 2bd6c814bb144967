"""The state of the acting step, on every path that acts, and the agent that holds it for a user."""

from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import lit_rl
from helpers import TINY, Batches, SaveEach, collector, fit, same, small, task, trainer
from lit_rl import DQN, POMO, PPO, InputError, TaskEnv, TensorTask
from lit_rl.core.acting import Acting, actor_for
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.networks.policy import Policy
from lit_rl.networks.sets.pointer import PointerNetwork
from lit_rl_datamodules.tasks.base import seeded
from lit_rl_envs.routing.tsp import TSP
from toys import Sampler

SEEN = np.zeros(1, np.float32)


class Ages(TensorTask):
    """Pays 1 for naming the episode's age, which it does not show. An episode lasts 3 to 5 steps."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(5)

    def __init__(self, padding=0):
        self.padding = padding

    def generate(self, count, rng):
        return {"length": torch.tensor(rng.integers(3, 6, count)), "padding": torch.zeros(count, self.padding)}

    def reset(self, instance):
        return {"age": torch.zeros_like(instance["length"])}

    def step(self, instance, state, action):
        return {"age": state["age"] + 1}, (action == state["age"]).float(), state["age"] + 1 == instance["length"]

    def observe(self, instance, state):
        return state["age"][:, None] * 0.0

    def render(self, instance, state):
        return np.zeros((8, 8, 3), np.uint8)


class Counting(Policy):
    """Its action is the number of steps since its state was cleared."""

    def zero_carry(self, rows):
        return {"age": self.anchor.new_zeros(rows, dtype=torch.int64)}

    def step(self, observation, mask, state, noise):
        age = state.carry["age"]
        return age % 5, age % 5, state._replace(carry={"age": age + 1})


@cache
def with_counting(cls):
    class Model(cls):
        def build(self, *spaces):
            super().build(*spaces)
            self.policy.__class__ = Counting

    return Model


def counting(cls=PPO, **kwargs):
    return small(with_counting(cls), **{"attention": None} | kwargs if cls is POMO else kwargs)


def perfect(episodes):
    return len(episodes) > 0 and all(episode.total_reward == episode.length for episode in episodes)


def vector(mode):
    return SyncVectorEnv([partial(TaskEnv, Ages())] * 2, autoreset_mode=mode)


@pytest.mark.parametrize("cls", [PPO, DQN, POMO])
@pytest.mark.parametrize(
    "make",
    [
        lambda: task(Ages()),
        lambda: task(Ages, wrappers=[gym.Wrapper]),
        lambda: task(vector(AutoresetMode.NEXT_STEP)),
        lambda: task(vector(AutoresetMode.SAME_STEP)),
    ],
    ids=["tensors", "local", "next step", "same step"],
)
def test_training_carries_and_clears_the_state(cls, make):
    model = counting(cls, total_timesteps=8 if cls is POMO else 64, **{"learning_starts": 0} if cls is DQN else {})
    fit(model, make(), callbacks=[batches := Batches()])
    assert perfect([episode for batch in batches.seen for episode in batch.episodes])


@pytest.mark.parametrize("way", ["rollout", "step"])
def test_compiled_steps_carry_and_clear_the_state(way, traced, messages):
    policy = fit(counting(total_timesteps=32), task(Ages())).policy
    acting = Acting(policy, collector(Ages(padding=40 * (way == "step"))))
    acting.compile(Compiler(True, 0, torch.device("cpu")))
    for _ in range(3):
        assert acting.collect(7, torch.Generator()).reward.all()
    assert "Compiling" in messages.text and "without compilation" not in messages.text


def test_the_state_follows_the_episode_through_the_warm_up():
    model = counting(DQN, total_timesteps=8, learning_starts=2)
    fit(model, task(Ages(), num_envs=1), callbacks=[batches := Batches()])
    assert torch.cat([batch.reward for batch in batches.seen])[2:].tolist() == [[1]] * 6


def test_a_resumed_run_has_the_state():
    whole = fit(counting(n_steps=7, total_timesteps=42), task(Ages()), callbacks=[saves := SaveEach()])
    for path in saves.paths[:2]:
        assert same(whole, fit(counting(n_steps=7, total_timesteps=42), task(Ages()), path))


@pytest.fixture
def model():
    return fit(counting(total_timesteps=32), task(Ages()))


def test_evaluation_and_play_carry_and_clear_the_state(model):
    (metrics,) = trainer().validate(model, task(Ages(), eval_episodes=5, eval_num_envs=2), verbose=False)
    assert metrics["val/return"] == metrics["val/length"] > 3
    assert perfect(lit_rl.play(model, "ages.gif", task=task(Ages()), episodes=2))


def test_what_has_no_state_points_to_the_agent(model):
    with pytest.raises(InputError, match=r"model\.agent\(\)"):
        model.predict(SEEN)


def test_an_exported_file_takes_and_returns_any_state(model):
    lit_rl.export(model, "policy.pt2")
    action, state = torch.export.load("policy.pt2").module()(torch.zeros(2, 1), torch.tensor([[0.0], [3.0]]))
    assert (action.tolist(), state.tolist()) == ([0, 3], [[1], [4]])


def test_an_agent_has_a_state_of_its_own(model):
    first, second = model.agent(), model.agent()
    assert [first.act(SEEN), first.act(SEEN), second.act(SEEN), first.act(SEEN)] == [0, 1, 0, 2]
    first.reset()
    batch = np.stack([SEEN] * 3)
    assert first.act(batch).tolist() == [0, 0, 0]
    steps = [([1], [1, 0, 1]), (np.array([True, False, False]), [0, 1, 2]), ([], [1, 2, 3]), (2, [2, 3, 0])]
    for rows, actions in steps:
        first.reset(rows)
        assert first.act(batch).tolist() == actions
    for rows in ([3], [True, False], [0.5]):
        with pytest.raises(InputError, match="`rows`"):
            first.reset(rows)
    with pytest.raises(InputError, match=r"3 episode.*reset\(\)"):
        first.act(SEEN)


def test_an_agent_without_state_is_predict():
    model, batch = fit(small(total_timesteps=32), task("Pendulum-v1")), np.linspace(-1, 1, 12).reshape(4, 3)
    assert np.array_equal(model.agent().act(batch), model.predict(batch))
    assert torch.equal(model.agent().act(torch.tensor(batch[0])), model.predict(torch.tensor(batch[0])))
    assert not np.array_equal(model.agent(deterministic=False).act(batch), model.predict(batch))


def test_an_agent_encodes_each_instance_once(monkeypatch):
    model, encoded, encode = fit(small(POMO, total_timesteps=8), task(TSP(4))), [], PointerNetwork.encode
    agent = model.agent()
    for cities in (4, 6):
        tour = TSP(cities)
        state = tour.reset(instance := seeded(tour, [0, 1]))
        for _ in range(cities - 1):
            expected = model.predict(seen := tour.observe(instance, state))
            with monkeypatch.context() as patch:
                patch.setattr(PointerNetwork, "encode", lambda *args: encoded.append(1) or encode(*args))
                assert torch.equal(agent.act(seen), expected)
            state = tour.step(instance, state, expected)[0]
    assert len(encoded) == 2


def test_the_encoding_follows_nodes_that_change_during_an_episode():
    parts = spaces.Dict(nodes=spaces.Box(0, 1, (6, 2)), action_mask=spaces.Box(1, 1, (6,), "int8"))
    make = partial(Sampler, parts, spaces.Discrete(6))
    model, source = fit(small(total_timesteps=32, attention=TINY), task(make)), collector(make)
    rollout = source.collect(actor_for(model.policy, source), 8)
    seen = {key: part[:-1].flatten(0, 1) for key, part in rollout.observation.items()}
    assert torch.equal(rollout.action.flatten(), model.predict(seen))
