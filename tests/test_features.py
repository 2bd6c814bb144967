"""Each optional feature together with each of the promises that hold for every run."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning import seed_everything

import lit_rl
from helpers import FEATURES, SaveEach, featured, fit, same, slow, trainer, weights
from lit_rl.engine.compile.lowering import lower
from lit_rl_datamodules.spaces import tree_map

each_feature = pytest.mark.parametrize("feature", FEATURES)
OFTEN_COMPILED = ("discrete-sac-masks", "lstm-mixed-actions-masks-ppo")


@each_feature
def test_it_resumes_exactly_under_mixed_precision(feature):
    run = partial(fit, precision="bf16-mixed")
    whole = run(*featured(feature), callbacks=[saves := SaveEach()])
    assert same(whole, run(*featured(feature), saves.paths[len(saves.paths) // 2]))


@pytest.mark.parametrize("feature", [name if name in OFTEN_COMPILED else slow(name) for name in FEATURES])
def test_compiling_changes_nothing(feature, traced):
    results = []
    for compile in (False, True):
        seed_everything(0)
        results.append(weights(fit(*featured(feature, compile=compile, total_timesteps=40))))
    # Adam turns the rounding of a gradient near 0 into a whole step.
    assert torch.isclose(*results, atol=1e-4).float().mean() > 0.95


@each_feature
def test_a_loaded_model_validates_plays_and_is_exported(feature):
    model, data = featured(feature, total_timesteps=40)
    fit(model, data).trainer.save_checkpoint("model.ckpt")
    loaded, data.eval_episodes = lit_rl.load("model.ckpt"), 1
    (episode,) = lit_rl.play(loaded, "played.gif", task=data)
    assert trainer().validate(loaded, data, verbose=False)[0]["val/return"] == pytest.approx(episode.total_reward)
    lit_rl.export(loaded, "policy.pt2")  # which refuses a file that acts otherwise
    if not (loaded.policy.needs_mask or loaded.team):
        seen = gym.vector.utils.batch_space(loaded.spaces[0], 4).sample()
        np.testing.assert_array_equal(loaded.agent().act(seen), model.agent().act(seen))


@pytest.mark.parametrize("feature", [name for name in FEATURES if not {"lstm", "gru", "agents"} & set(name.split("-"))])
def test_it_acts_on_numpy_as_on_pytorch(feature):
    policy = fit(*featured(feature, total_timesteps=40)).policy
    seen = gym.vector.utils.batch_space(policy.observation_space, 4).sample()
    seen = {key: torch.tensor(part) for key, part in seen.items()} if isinstance(seen, dict) else torch.tensor(seen)
    noise, step = policy.head.noise((4,)), partial(policy.step, seen, None, policy.start(seen))
    on_numpy = lower(lambda noise: step(noise)[:2], policy, torch.zeros_like(noise))
    torch.testing.assert_close(
        [*map(torch.tensor, on_numpy(noise.numpy()))], [*tree_map(torch.detach, step(noise)[:2])]
    )
