"""Each kind of observation, action and mask trains, saves, loads and predicts."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

import lit_rl
from helpers import Batches, fit, saved, small, task
from lit_rl import InputError
from lit_rl.engine.compile.lowering import lower
from lit_rl_datamodules.collection.state import EpisodeState
from lit_rl_datamodules.spaces import describe, restore
from toys import Masked, Sampler, vector

VECTOR = Box(-1, 1, (3,))
OBSERVATIONS = [
    Box(-1, 1, (), np.float64),
    Box(-1, 1, (2, 3)),
    Box(0, 1000, (2,), np.int32),
    Discrete(3, start=-1),
    MultiDiscrete([[2, 3], [4, 2]], start=[[1, -2], [0, 0]]),
    MultiBinary([2, 2]),
    Box(0, 255, (3, 36, 40), np.uint8),
    Box(0, 255, (36, 40, 3), np.uint8),
    Box(0, 255, (2, 36, 40, 3), np.uint8),
    Box(0, 10, (7, 7, 3), np.uint8),
    Dict({"a.b": Tuple([Discrete(2), VECTOR]), "keys": Dict({"image": Box(0, 255, (36, 36), np.uint8)})}),
]
ACTIONS = [
    Discrete(3, start=-1),
    MultiDiscrete([[2, 3], [4, 2]], start=[[1, -2], [0, 0]]),
    MultiBinary([2, 2]),
    Box(np.float32([0, 10]), np.float32([1, 20])),
    Box(-0.1, 0.1, (2, 2), np.float64),
    Box(-1, 1, ()),
    Box(0, np.inf, (2,)),
    Box(-3, 3, (2,), np.int32),
]


@pytest.mark.parametrize(
    ("observations", "actions"), [*((space, Discrete(2)) for space in OBSERVATIONS), *((VECTOR, a) for a in ACTIONS)]
)
def test_train_reload_predict(observations, actions):
    model, path = saved(data=task(partial(Sampler, observations, actions), eval_episodes=2))
    loaded, one, many = lit_rl.load(path), observations.sample(), batch_space(observations, 5).sample()
    assert (restore(describe(observations)), loaded.spaces) == (observations, (observations, actions))
    assert np.array_equal(model.predict(many), loaded.predict(many))
    for deterministic in (True, False):
        assert actions.contains(np.asarray(loaded.predict(one, deterministic)))
        assert batch_space(actions, 5).contains(loaded.predict(many, deterministic))


def test_shifted_discrete_values_are_all_used_and_images_stay_bytes():
    space, batches = Dict({"n": Discrete(3, start=-1), "image": Box(0, 255, (8, 8, 3), np.uint8)}), Batches()
    model = fit(data=task(partial(Sampler, space, Discrete(3, start=-1))), callbacks=[batches])
    rollout = batches.seen[0]
    assert rollout.observation["n"].unique().tolist() == [-1, 0, 1]
    assert model.policy.head.to_env(rollout.action).unique().tolist() == [-1, 0, 1]
    assert rollout.observation["image"].dtype == torch.uint8


@pytest.mark.parametrize("kind", Masked.SPACES)
@pytest.mark.parametrize("via", ["info", "observation", "method"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_masks_bind_training_validation_and_predict(kind, via, mode):
    make = partial(Masked, kind, via)
    env = make if mode is None else lambda: vector(make, 2, mode)
    model = fit(small(total_timesteps=20, n_epochs=1), task(env, eval_episodes=3))
    assert model.trainer.callback_metrics["train/entropy"] == 0
    observation, _ = (single := make()).reset(seed=1)
    action = model.predict(observation, action_mask=None if via == "observation" else single.mask)
    assert np.array_equal(action, single.legal)


def test_masks_cross_from_workers():
    assert fit(data=task(Masked, num_workers=2, eval_episodes=3)).trainer.callback_metrics["val/return"] == 4


def test_a_free_bit_takes_both_values():
    model = fit(data=task(partial(Masked, "bits")))
    actions = model.predict(np.ones((200, 1)), False, np.tile([0, 1, 2], (200, 1)))
    assert [set(column) for column in actions.T.tolist()] == [{0}, {1}, {0, 1}]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({}, "trained with action masks"),
        ({"action_mask": [0, 0, 0, 0]}, "allows no action"),
        ({"action_mask": [1, 0]}, "needs 4"),
        ({"observation": [1.0, 2.0]}, r"shape \(2,\)"),
        ({"observation": (np.ones(1), {})}, "Pass only the observation"),
        ({"observation": [np.nan]}, "NaN"),
    ],
)
def test_predict_refuses_bad_input(arguments, text):
    model = lit_rl.load(saved(data=task(Masked))[1])
    with pytest.raises(InputError, match=text):
        model.predict(**{"observation": [1.0]} | arguments)


def test_predict_returns_what_it_was_given_and_the_policy_is_a_plain_module():
    model, rows = fit(data=task("Pendulum-v1")), torch.randn(4, 3)
    expected = model.policy(rows).detach()
    assert torch.equal(model.predict(rows), expected)
    assert torch.equal(model.policy(rows.double()), expected)
    assert torch.equal(torch.export.export(model.policy, (rows,)).module()(rows), expected)
    assert isinstance(model.predict(rows.tolist()), np.ndarray)
    np.testing.assert_allclose(model.predict(rows[0].tolist()), expected[0], atol=1e-6)
    assert model.predict(rows[0]).shape == (1,)


def test_predict_sees_every_change_to_the_networks():
    model, row = fit(data=task("Pendulum-v1")), np.float32([0.1, 0.2, 0.3])
    actor = model.policy.actor
    changes = [
        lambda: actor[-1].bias.data.add_(0.1),
        lambda: setattr(actor[-1].bias, "data", actor[-1].bias + 0.1),
        lambda: setattr(actor[-1], "bias", torch.nn.Parameter(actor[-1].bias + 0.1)),
        lambda: actor.append(torch.nn.Tanh()),
        lambda: actor[-1].register_forward_hook(lambda layer, inputs, output: -output),
    ]
    for change in changes:
        before = model.predict(row)
        change()
        assert model.predict(row) != before
        np.testing.assert_allclose(model.predict(row), model.predict(torch.tensor(row)), atol=1e-6)
    assert deepcopy(model).predict(row) == model.predict(row)


def test_threads_can_share_predict():
    model, rows = fit(data=task("Pendulum-v1")), np.random.normal(size=(3000, 3))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(model.predict, rows)), model.predict(rows), atol=1e-6)


@pytest.mark.parametrize(
    ("actions", "options"),
    [(Discrete(3, start=2), {"activation_fn": "ReLU"}), (ACTIONS[3], {}), (ACTIONS[3], {"squash_output": True})],
)
def test_the_lowered_policy_is_the_same_function(actions, options):
    policy = fit(small(**options), task(partial(Sampler, VECTOR, actions))).policy
    rows, mask = torch.zeros(50, 3), torch.ones(50, 3).bool() if isinstance(actions, Discrete) else None
    step = partial(EpisodeState(policy, 50).step, rows, mask)
    lowered = lower(step, policy, policy.head.noise((50,)))
    rows.normal_(0, 5)
    if mask is not None:
        mask[::2, 0] = False
    noise = policy.head.noise((50,))
    for got, expected in zip(lowered(noise.numpy()), step(noise), strict=True):
        np.testing.assert_allclose(got, expected.detach(), atol=1e-5)


@pytest.mark.parametrize("rows", [1, 5, 64, 65])
@pytest.mark.parametrize("actions", [Discrete(3), MultiDiscrete([1]), MultiDiscrete([2, 3])], ids=str)
def test_predict_on_arrays_is_predict_on_tensors(actions, rows):
    space = Dict(place=Discrete(5, start=2), flags=MultiBinary(2), grid=Box(-1, 1, (2, 2)))
    model, batch = fit(data=task(partial(Sampler, space, actions))), batch_space(space, rows).sample()
    tensors = {key: torch.tensor(part) for key, part in batch.items()}
    np.testing.assert_array_equal(model.predict(batch), model.predict(tensors).numpy(), strict=True)
    assert len(model.to(torch.bfloat16).predict(batch)) == rows


def test_an_image_scaled_to_fractions_is_refused():
    model = fit(data=task(partial(Sampler, Box(0, 255, (5, 5, 3), np.uint8), Discrete(2))))
    with pytest.raises(InputError, match="fractions"):
        model.predict(np.full((5, 5, 3), 0.5))
