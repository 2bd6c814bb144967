"""Observations and rewards teach the same, however large or small their numbers are."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import lit_rl
from helpers import ROOT, Batches, fit, same, saved, small, task, weights
from lit_rl import DQN, POMO, PPO, SAC, TD3, InputError
from lit_rl.networks.encoders import CNN, SCALE_ROWS
from lit_rl.networks.normalizers import ObservationNormalizer, RewardNormalizer
from lit_rl.networks.reward_unit import raised_unit, reward_unit
from lit_rl_datamodules.spaces import leaves
from lit_rl_datamodules.spaces.precision import check_precision, exact_dtype
from toys import Bytes, Doubles


class Echo(gym.Env):
    """One step, whose action must echo the cue that `show` hides in an observation."""

    metadata = {"replayable": True}

    def __init__(self, space, show, continuous=False, pay=1.0):
        self.observation_space, self.show, self.pay = space, show, pay
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.show(self.cue), {}

    def step(self, action):
        return self.show(self.cue), self.pay * ((np.sum(action) > 0) == self.cue), True, False, {}


def timestamp(cue):
    return np.array([1.7e9 + 20 * cue])


def code(cue, channels=1):
    grid = np.full((4, 4, channels), 2, np.uint8)
    grid[1, 1, 0] += cue
    return grid


CUES = {
    "plain": (spaces.Box(-1, 1, (1,)), lambda cue: np.float32([2 * cue - 1])),
    "float64": (spaces.Box(-np.inf, np.inf, (1,), np.float64), timestamp),
    "int64": (spaces.Box(0, 2**62, (1,), np.int64), lambda cue: np.array([17 * 10**17 + cue])),
    "int32": (spaces.Box(0, 2**31 - 1, (1,), np.int32), lambda cue: np.int32([17 * 10**8 + cue])),
    "dict": (
        spaces.Dict(time=spaces.Box(0, 1e10, (1,), np.float64), other=spaces.Discrete(2)),
        lambda cue: {"time": timestamp(cue), "other": 0},
    ),
    "codes": (spaces.Box(0, 255, (4, 4, 1), np.uint8), code),
    "grid": (spaces.Box(0, 255, (4, 4, 3), np.uint8), partial(code, channels=3)),
    "colours": (spaces.Box(0, 255, (4, 4, 3), np.uint8), lambda cue: 80 * code(cue, channels=3)),
    "brightness": (spaces.Box(0, 255, (3, 3, 1), np.uint8), lambda cue: np.full((3, 3, 1), 20 + 200 * cue, np.uint8)),
}


def echoing(cls, kind, pay=1.0, **kwargs):
    """A model that has trained on `Echo`, and whether it has learned."""
    env = partial(Echo, *CUES[kind], continuous=issubclass(cls, SAC | TD3), pay=pay)
    options = {"total_timesteps": 400, "learning_rate": 1e-2, "net_arch": [16]}
    options |= {"attention": None, "total_timesteps": 96} if cls is POMO else {}
    model = fit(small(cls, **options | kwargs), task(env))
    return model, [bool(np.sum(model.predict(CUES[kind][1](cue))) > 0) for cue in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("cls", "kind"), [(PPO, "float64"), (PPO, "int32"), (DQN, "int64"), (DQN, "dict"), (SAC, "float64"), (POMO, "dict")]
)
def test_a_cue_in_the_last_digits_is_learned(cls, kind):
    model, learned = echoing(cls, kind, **{"normalize_observations": True} if kind == "int64" else {})
    assert learned
    model.trainer.save_checkpoint("model.ckpt")
    assert same(lit_rl.load("model.ckpt"), model)


def test_the_last_digits_reach_every_way_of_acting():
    model, _ = echoing(PPO, "dict")
    model.trainer.save_checkpoint("model.ckpt")
    lit_rl.export("model.ckpt", "policy.pt2")
    batch = {"other": torch.zeros(2, dtype=torch.int64), "time": torch.tensor(np.array([timestamp(0), timestamp(1)]))}
    ways = model.predict, model.policy, lit_rl.load("model.ckpt").predict, torch.export.load("policy.pt2").module()
    assert [way(batch).tolist() for way in ways] == [[0, 1]] * 4
    assert model.trainer.validate(model, task(partial(Echo, *CUES["dict"]), eval_episodes=8))[0]["val/return"] == 1


def test_replay_with_an_offset_resumes_exactly():
    def run(total, path=None):
        torch.manual_seed(0)
        model = small(SAC, total_timesteps=total)
        return fit(model, task(partial(Echo, *CUES["float64"], continuous=True, pay=1e12)), path)

    run(32).trainer.save_checkpoint("half.ckpt")
    assert same(run(64, "half.ckpt"), run(64))


def test_float64_without_an_offset_is_kept_as_float32():
    fit(small(), task(Doubles), callbacks=[batches := Batches()])
    rollout = batches.seen[0]
    assert rollout.observation.dtype == rollout.final_observation.dtype == torch.float32


def test_statistics_with_and_without_an_offset_load_into_each_other():
    rows = {offset: offset + torch.arange(4.0, dtype=torch.float64)[:, None] for offset in (0, 1.7e9)}
    trained = {offset: ObservationNormalizer(CUES["float64"][0]) for offset in rows}
    loaded = ObservationNormalizer(CUES["float64"][0])
    for offset, normalizer in trained.items():
        normalizer.update(rows[offset])
    for offset in (0, 1.7e9, 0):
        loaded.load_state_dict(trained[offset].state_dict())
        assert (loaded.moments.origin is None) == (offset == 0)
        assert_close(loaded(rows[offset]), trained[0](rows[0].float()))


def test_a_device_without_float64_refuses_only_what_it_would_lose():
    (leaf,), mps = leaves(CUES["float64"][0]), torch.device("mps")
    assert exact_dtype(leaf.space, torch.float32, mps) == torch.float32
    check_precision(leaf, torch.tensor([[1e5]]), mps)
    with pytest.raises(InputError, match=r"near 1.7e\+09.*mps"):
        check_precision(leaf, torch.tensor([[1.7e9]]), mps)


@pytest.mark.parametrize(("cls", "kind"), [(PPO, "grid"), (DQN, "grid"), (DQN, "colours")])
def test_a_small_grid_is_learned_with_the_default_network(cls, kind):
    model, learned = echoing(cls, kind, learning_rate=1e-3, net_arch=None, total_timesteps=200)
    assert learned
    assert model.policy.encoder.moments.count > 0


def test_weights_that_were_trained_with_a_cnn_keep_it():
    old = lit_rl.load(ROOT / "tests/format_1/bytes.ckpt")
    new = lit_rl.load(saved(old, task(Bytes))[1])
    assert same(old, new) and new.policy.encoder.scale == 1 / 255


@pytest.mark.parametrize(("cls", "kind"), [(PPO, "codes"), (DQN, "codes"), (PPO, "brightness")])
def test_a_cnn_scales_codes_up_and_real_pixels_by_their_bound(cls, kind):
    model, learned = echoing(cls, kind, learning_rate=1e-3, net_arch=None)
    assert learned
    assert (model.policy.encoder.scale == 1 / 255) == (kind == "brightness")


@pytest.mark.parametrize(("dark_rows", "scale"), [(1, 1 / 255), (SCALE_ROWS, 0.4)])
def test_a_bright_pixel_corrects_a_dark_start_but_leaves_a_trained_cnn_alone(dark_rows, scale):
    cnn = CNN(CUES["codes"][0], 8, orthogonal=False)
    for rows, pixel in (dark_rows, 10), (1, 255):
        cnn.update(torch.full((rows, 4, 4, 1), pixel, dtype=torch.uint8))
    assert cnn.scale == scale


@pytest.mark.parametrize(
    ("cls", "options"), [(DQN, {}), (DQN, {"normalize_rewards": True}), (SAC, {}), (TD3, {}), (POMO, {})]
)
def test_the_size_of_rewards_changes_nothing_that_is_learned(cls, options):
    def run(pay):
        torch.manual_seed(0)
        return weights(echoing(cls, "plain", pay, total_timesteps=48, learning_rate=1e-3, **options)[0])

    assert_close(run(1e12), run(1e6 if options or cls is POMO else 1), atol=1e-4, rtol=1e-3)


class Prize(Echo):
    """Costs 1 a step. Only after the first updates does the right action begin to pay."""

    steps = 0

    def step(self, action):
        seen, reward, *rest = super().step(action)
        self.steps += 1
        return seen, reward if reward and self.steps > 20 else -1.0, *rest


def test_a_huge_prize_among_ordinary_costs_raises_the_unit():
    model = fit(small(SAC, total_timesteps=96), task(partial(Prize, *CUES["plain"], continuous=True, pay=1e12)))
    assert model.reward_unit == 1e12
    assert model.trainer.callback_metrics["train/critic_loss"] < 100


def test_only_rewards_that_are_usually_huge_get_a_unit():
    units = [reward_unit(torch.tensor(batch)) for batch in ([0.0, 0.0], [1.0, -5000, -1e9], [0.0, 0.0, -2e12])]
    assert units == [None, 1, 1e12]
    assert [raised_unit(1, 1e5), raised_unit(1, 2e12), raised_unit(1e12, 9e12)] == [1, 1e12, 1e12]


def test_a_reward_that_the_statistics_have_not_seen_stays_moderate():
    normalizer = RewardNormalizer()
    normalizer.update(torch.zeros(100, 1), torch.zeros(100, 1, dtype=torch.bool), None, 0.99)
    assert 1 < normalizer(torch.tensor(1e12)) < 100
