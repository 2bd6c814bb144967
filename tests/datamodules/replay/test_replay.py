"""The replay buffer against worked values, and against a plain list of everything that happened."""

from collections import Counter as Tally
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from helpers import always, collector
from lit_rl import InputError
from lit_rl_datamodules import PrioritizedSampler, Replay, UniformSampler
from lit_rl_datamodules.replay import n_step, priorities, undo
from lit_rl_datamodules.replay import storage as replay
from lit_rl_datamodules.replay.n_step import NStep
from lit_rl_datamodules.replay.priorities import Priorities
from lit_rl_datamodules.replay.storage import Fields
from lit_rl_datamodules.support import memory
from lit_rl_datamodules.support.packing import map_tensors
from toys import Counter, Sampler, TensorCounter, vector


@pytest.fixture(params=["arrays", "tensors"])
def storage(request, monkeypatch):
    """Also run on tensors, as the buffer does on a GPU."""
    if request.param == "tensors":
        for module in (replay, priorities, n_step):
            monkeypatch.setattr(module, "writable", lambda tensor: tensor)


class Buffer(Replay):
    """A replay together with the minibatches of a built-in sampler."""

    def __init__(self, fields, size, n_steps=1, alpha=None):
        super().__init__(fields, size)
        self.sampler = UniformSampler(self) if alpha is None else PrioritizedSampler(self, alpha)
        minibatches = NStep(self.sampler, 0.5, n_steps)
        self.sample, self.reprioritise = minibatches.sample, minibatches.feed_back


def filled(env, steps, size=100, num_envs=1, **kwargs):
    source = collector(env, num_envs)
    buffer = Buffer(Fields.of(source.envs, torch.tensor(0)), size, **kwargs)
    buffer.begin(source.arrays)
    for _ in range(steps):
        buffer.add(source.step(always(0, source.envs.num_envs)), source.arrays)
    return buffer


def windows(buffer, count=3000):
    """How often each (observation, reward, discount, next observation) is drawn."""
    batch = buffer.sample(count, np.random.default_rng(0))
    columns = batch.observation[:, 0], batch.reward, batch.discount, batch.next_observation[:, 0]
    return Tally(map(tuple, torch.stack(columns, 1).tolist()))


@pytest.mark.parametrize(("truncates", "last_discount"), [(True, 0.5), (False, 0.0)])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_every_autoreset_mode_gives_the_same_transitions(storage, mode, truncates, last_discount):
    class Fresh(Counter):
        def step(self, action):
            observation, *rest = super().step(action)
            return observation.copy(), *rest

    env = partial(Counter, truncates=truncates) if mode is None else vector(partial(Fresh, 3, truncates), 2, mode)
    drawn = windows(filled(env, 12, num_envs=2))
    assert set(drawn) == {(0, 1, 0.5, 1), (1, 2, 0.5, 2), (2, 3, last_discount, 3)}
    assert max(drawn.values()) < 1.2 * min(drawn.values())


def test_an_environment_of_tensors_fills_it(storage):
    assert set(windows(filled(TensorCounter(), 7))) == {(0, 1, 0.5, 1), (1, 2, 0.5, 2), (2, 3, 0, 3)}


@pytest.mark.parametrize(
    ("n_steps", "expected"),
    [
        (1, {(2, 3, 0.5, 3), (0, 1, 0.5, 1), (1, 2, 0.5, 2)}),
        # From 2 the window ends at the truncation, and from 0 and 1 at the write head.
        (3, {(2, 3, 0.5, 3), (0, 1 + 0.5 * 2, 0.25, 2), (1, 2, 0.5, 2)}),
    ],
)
def test_a_wrapped_buffer_of_four_keeps_the_final_observation(storage, n_steps, expected):
    assert set(windows(filled(partial(Counter, truncates=True), 8, size=4, n_steps=n_steps))) == expected


class Numbered(gym.Env):
    """Episodes of random lengths and ends, in which no observation repeats. It notes every transition."""

    observation_space, action_space = spaces.Box(0, 1e6, (1,)), spaces.Discrete(2)

    def __init__(self, log, numbers):
        self.log, self.numbers = log, numbers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now = next(self.numbers)
        return np.float32([self.now]), {}

    def step(self, action):
        before, self.now, chance = self.now, next(self.numbers), self.np_random.random()
        reward = float(self.np_random.integers(1, 9))
        self.log[before] = reward, chance < 0.15, self.now
        return np.float32([self.now]), reward, chance < 0.15, 0.1 < chance < 0.35, {}


def true_window(log, start, n_steps):
    total, discount, now = 0.0, 1.0, start
    for _ in range(n_steps):
        if now in log:
            reward, terminated, now = log[now]
            total, discount = total + discount * reward, 0.0 if terminated else discount * 0.5
    return start, total, discount, now


@pytest.mark.parametrize("seed", range(12))
def test_any_window_is_one_that_happened(storage, seed):
    rng, log = np.random.default_rng(seed), {}
    num_envs, n_steps = int(rng.integers(1, 5)), int(rng.integers(1, 5))
    make = partial(Numbered, log, iter(range(10**6)))
    env = vector(make, num_envs) if seed % 3 == 0 else make
    size, alpha = 3 * num_envs + int(rng.integers(20)), 0.6 if seed % 2 else None
    buffer = filled(env, int(rng.integers(1, 80)), size, num_envs, n_steps=n_steps, alpha=alpha)
    drawn = windows(buffer)
    assert len(drawn) == len(buffer) <= size
    assert all(window[0] in log and window == true_window(log, window[0], n_steps) for window in drawn)
    assert set(buffer.latest(1).flatten().tolist()) == {max(log)} or num_envs > 1

    for other_size in (size, 3 * num_envs, 2 * size):
        copy = Buffer(buffer.fields, other_size, n_steps, alpha)
        copy.load_state_dict(buffer.state_dict())
        assert set(windows(copy)) == set(drawn) if other_size >= size else set(windows(copy)) <= set(drawn)


def test_priorities_give_the_papers_probabilities_and_weights(storage):
    buffer, rng = filled(partial(Counter, 50), 3, alpha=0.5), np.random.default_rng(0)
    batch = buffer.sample(64, rng)
    buffer.reprioritise(torch.tensor([1.0, 4.0, 25.0])[batch.observation[:, 0].long()])
    buffer.sampler.beta = lambda: 0.5
    batch = buffer.sample(40_000, rng)
    which = batch.observation[:, 0].long()
    assert (which.bincount() / 40_000).tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)
    assert torch.allclose(batch.weight, torch.tensor([1, 2**-0.5, 5**-0.5])[which], atol=1e-5)


def test_a_new_transition_gets_the_highest_priority_so_far(storage):
    source = collector(partial(Counter, 50), 1)
    buffer = Buffer(Fields.of(source.envs, torch.tensor(0)), 10, alpha=1.0)
    buffer.begin(source.arrays)
    buffer.add(source.step(always(0, 1)), source.arrays)
    for error in (9.0, 1.0):
        buffer.sample(1, np.random.default_rng(0))
        buffer.reprioritise(torch.tensor([error]))
    buffer.add(source.step(always(0, 1)), source.arrays)
    assert windows(buffer, 10_000)[1, 2, 0.5, 2] == pytest.approx(9000, abs=150)


@pytest.mark.parametrize("size", [1, 16, 17, 5000])
def test_a_leaf_of_zero_is_never_drawn(size):
    tree, rng = Priorities(size, torch.device("cpu")), np.random.default_rng(size)
    for _ in range(20):
        leaves = rng.integers(size, size=5)
        tree[np.arange(size)] = 0.0
        tree[leaves] = 10.0 ** rng.uniform(-20, 20, 5)
        assert set(tree.draw(500, rng)) <= set(leaves)


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_a_million_half_cheetah_steps_fit_in_120_megabytes(alpha):
    source = collector(partial(Sampler, spaces.Box(-9, 9, (17,), np.float64), spaces.Box(-1, 1, (6,))), 1)
    assert 96e6 < Buffer(Fields.of(source.envs, torch.zeros(6)), 10**6, alpha=alpha).nbytes <= 120e6


def test_images_are_stored_once_as_bytes():
    buffer = filled(partial(Sampler, spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.Discrete(2)), 4, size=1000)
    assert buffer.nbytes < 1.01 * 1000 * 40 * 40 * 3
    assert buffer.sample(2, np.random.default_rng(0)).next_observation.dtype == torch.uint8


def test_a_buffer_that_cannot_fit_is_refused_with_its_size(monkeypatch, tmp_path):
    with pytest.raises(InputError, match=r"needs 25,000\.0 GB.*buffer_size"):
        filled(Counter, 0, size=10**12)
    (limit := tmp_path / "limit").write_text("3000000000\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMIT", limit)
    with pytest.raises(InputError, match=r"needs 5\.0 GB"):
        filled(Counter, 0, size=2 * 10**8)


@pytest.mark.parametrize("seed", range(12))
def test_a_roll_back_takes_back_every_step_and_priority(storage, seed, monkeypatch):
    monkeypatch.setattr(undo, "BLOCK_BYTES", 30 * (1 + seed % 4))
    rng = np.random.default_rng(seed)
    source = collector(partial(Numbered, {}, iter(range(10**6))), rows := int(rng.integers(1, 4)))
    buffer = Buffer(Fields.of(source.envs, torch.tensor(0)), 31, alpha=0.6)
    buffer.begin(source.arrays)

    def train():
        for _ in range(rng.integers(1, 25)):
            buffer.add(source.step(always(0, rows)), source.arrays)
            buffer.sample(4, rng)
            buffer.reprioritise(5 * torch.rand(4))

    def content():
        state = buffer.state_dict()
        actions = state["columns"].pop(1)[state["columns"][-1] != 0]  # other slots hold none
        return repr(map_tensors(torch.Tensor.tolist, [state, actions])), windows(buffer)

    train()
    before = content()
    buffer.remember()
    train()
    buffer.roll_back()
    assert content() == before


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_the_buffers_of_several_ranks_join_as_far_as_they_fit(storage, alpha):
    make = partial(Numbered, log := {}, iter(range(10**6)))
    parts = [filled(make, steps, 20, n_steps=2, alpha=alpha) for steps in (3, 47, 33)]
    drawn, (*others, own) = [set(windows(part)) for part in parts], [part.state_dict() for part in parts]
    for size in (60, 30):
        joined = Buffer(parts[0].fields, size, 2, alpha)
        joined.load_state_dict(own | {"others": others})
        found = set(windows(joined))
        assert all(window == true_window(log, window[0], 2) for window in found)
        assert found == set.union(*drawn) if size == 60 else drawn[0] | {*map(max, drawn)} < found
    assert len(joined.state_dict()["columns"][0]) == joined.capacity
