"""Each algorithm, kind of environment and command works on a device that is not the CPU."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning import Callback, seed_everything

import lit_rl
from helpers import (
    ALGORITHMS,
    FEATURES,
    ROOT,
    SaveEach,
    featured,
    fit,
    rich,
    same,
    saved,
    small,
    task,
    task_for,
    trainer,
    weights,
)
from lit_rl import BC, DQN, IQL, POMO, PPO, SAC, TD3, OfflineDataModule
from lit_rl.cli import main
from lit_rl_datamodules.spaces import tree_map
from manual_files import supply
from recordings import SMALL, written
from toys import Bytes, Doubles, Encoder, Masked, Sampler, TensorCounter, vector

FIXTURES = ROOT / "tests" / "format_1"
EVALUATED = {"eval_episodes": 2, "eval_max_steps": 15}


class Places(Callback):
    """Notes where the weights are while they train, since the Trainer moves them back afterwards."""

    def on_train_batch_end(self, trainer, model, *args):
        self.seen = {parameter.device.type for parameter in model.parameters()}


def test_fit_resume_validate_and_test(algorithm, device):
    make = partial(rich, algorithm, total_timesteps=48), partial(task_for, algorithm, **EVALUATED)
    callbacks = saves, places = SaveEach(), Places()
    whole = fit(make[0](), make[1](), callbacks=[*callbacks], **device.trainer)
    assert places.seen == {device.type}
    assert same(whole, fit(make[0](), make[1](), saves.paths[-2], **device.trainer))
    for command, name in (("validate", "val/return"), ("test", "test/return")):
        (there,) = getattr(trainer(**device.trainer), command)(lit_rl.load(saves.paths[-1]), make[1]())
        (here,) = getattr(trainer(), command)(lit_rl.load(saves.paths[-1]), make[1]())
        assert there[name] == pytest.approx(here[name], rel=1e-3)


def test_a_run_moves_between_the_device_and_the_cpu(algorithm, device):
    path = None
    for total, place in ((32, device.trainer), (48, {}), (64, device.trainer)):
        model = fit(rich(algorithm, total_timesteps=total), task_for(algorithm), path, **place)
        assert model.budget.spent >= total
        model.trainer.save_checkpoint(path := f"{total}.ckpt")
        assert same(model, lit_rl.load(path))


@pytest.mark.parametrize("cls", [BC, IQL])
def test_learning_from_recorded_steps(cls, device):
    data = partial(OfflineDataModule, written(), "Pendulum-v1", eval_every=2, **EVALUATED)
    whole = fit(cls(held_out=0.5, **SMALL), data(), callbacks=[SaveEach(), places := Places()], **device.trainer)
    assert places.seen == {device.type}
    assert same(whole, fit(cls(held_out=0.5, **SMALL), data(), "2.ckpt", **device.trainer))


def test_demonstrations_reach_the_replay(device):
    model = fit(small(SAC, total_timesteps=20), task("Pendulum-v1", demonstrations=written()), **device.trainer)
    assert len(model.replay) == 25


NESTED = spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-1, 1, (2,))]))
CASES = {
    "float64": (SAC, Doubles, {}),
    "float64-ppo": (PPO, Doubles, {"squash_output": True, "target_kl": 0.01, "clip_range_vf": 0.2}),
    "bytes": (DQN, Bytes, {"dueling": True}),
    "image": (PPO, partial(Sampler, spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.MultiBinary(2)), {}),
    "nested": (PPO, partial(Sampler, NESTED, spaces.Box(0, 9, (2,), np.int32)), {"critic_keys": ["a"]}),
    "masks-in-info": (DQN, Masked, {}),
    "masks-in-parts": (PPO, partial(Masked, "multi-tuple", "observation"), {}),
    "masks-of-groups": (POMO, Masked, {"attention": None, "batch_size": 2, "total_timesteps": 4}),
    "batch-norm": (PPO, "CartPole-v1", {"encoder": Encoder, "encoder_kwargs": {"noisy": True}}),
    "next-step-vector": (DQN, partial(vector, Masked), {}),
    "vector-of-tensors": (PPO, TensorCounter, {}),
    "tensor-cartpole": (DQN, "lit_rl/CartPole-v0", {}),
    "tensor-pendulum": (PPO, "lit_rl/Pendulum-v0", {}),
    "tsp": (PPO, "lit_rl/TSP-v0", {}),
    "coalition": (POMO, "lit_rl/Coalition-v0", {"batch_size": 2, "total_timesteps": 2}),
    "workflow": (PPO, "lit_rl/Workflow-v0", {}),
    "energy": (TD3, "lit_rl/EnergyDispatch-v0", {"encoder_kwargs": None}),
}
SIZES = {"tsp": {"cities": 5}, "coalition": {"tasks": 3}, "workflow": {"tasks": 5}}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_environment_trains_as_on_the_cpu(case, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # PyTorch's default rounds a convolution's inputs
    cls, env, settings = CASES[case]
    results = []
    for place in (device.trainer, {}):
        seed_everything(0, verbose=False)
        model = rich(cls, **{"total_timesteps": 32} | settings)
        data = task(env, env_kwargs=SIZES.get(case), eval_episodes=2, eval_max_steps=25)
        results.append(weights(fit(model, data, **place)))
        assert np.isfinite(float(model.trainer.callback_metrics["val/return"]))
    # Adam turns the rounding of a gradient near 0 into a whole step, so a few weights differ on a real device.
    assert torch.isclose(*results, atol=1e-3).float().mean() > 0.9


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_trains_as_on_the_cpu(feature, device):
    results = []
    for place in (device.trainer, {}):
        seed_everything(0, verbose=False)
        results.append(weights(fit(*featured(feature, total_timesteps=24), **place)))
    assert torch.isclose(*results, atol=1e-3).float().mean() > 0.9


def test_workers(device):
    alone = fit(small(), task(**EVALUATED), **device.trainer)
    seed_everything(0, verbose=False)
    assert same(alone, fit(small(), task(num_workers=2, **EVALUATED), **device.trainer))


@pytest.mark.parametrize("cls", [DQN, SAC])
def test_replay_on_the_device_gives_what_replay_on_the_host_gives(cls, device, monkeypatch):
    results = []
    for place in (torch.device(device.name), torch.device("cpu")):
        seed_everything(0, verbose=False)
        monkeypatch.setattr("lit_rl_datamodules.replay.storage.place_buffer", lambda *args, place=place: place)
        make = partial(rich, cls, total_timesteps=48), partial(task_for, cls)
        model = fit(make[0](), make[1](), callbacks=[saves := SaveEach()], **device.trainer)
        assert model.replay.device == place
        assert same(model, fit(make[0](), make[1](), saves.paths[-2], **device.trainer))
        results.append(weights(model))
    assert torch.isclose(*results, atol=1e-3).float().mean() > 0.9


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.ckpt")), ids=lambda path: path.stem)
def test_predict(path, device):
    model, expected = lit_rl.load(path, device.name), torch.load(path, weights_only=True)["expected"]
    observation, action = expected["observation"], expected["action"]
    assert model.device.type == device.type
    assert np.allclose(model.predict(tree_map(torch.Tensor.numpy, observation)), action, atol=1e-4)
    assert np.allclose(model.predict(tree_map(lambda part: part[0].numpy(), observation)), action[0], atol=1e-4)
    assert torch.allclose(model.predict(observation), action, atol=1e-4)
    there = tree_map(lambda part: part.to(device.name), observation)
    assert model.predict(there, deterministic=False).device.type == device.type
    assert torch.allclose(model.policy(there).cpu(), action, atol=1e-4)


RELEASED = pytest.mark.parametrize("cls", ALGORITHMS)


@RELEASED
def test_play(cls, device):
    pytest.importorskip("imageio_ffmpeg", reason="needs the extra `video`")
    path = FIXTURES / f"{cls.__name__.lower()}.ckpt"
    if cls is POMO:  # the bundled tasks for it draw only whole solutions
        _, path = saved(small(POMO, attention=None, batch_size=2, total_timesteps=2), task("lit_rl/CartPole-v0"))
    data = lit_rl.EnvDataModule.load_from_checkpoint(path)
    there, here = (
        lit_rl.play(lit_rl.load(path, place), task=data, output="a.gif", max_steps=2) for place in (device.name, "cpu")
    )
    assert there[0].total_reward == pytest.approx(here[0].total_reward, rel=1e-3)


@RELEASED
def test_export(cls, device):
    path = FIXTURES / f"{cls.__name__.lower()}.ckpt"
    model, expected = lit_rl.load(path, device.name), torch.load(path, weights_only=True)["expected"]
    lit_rl.export(model, "policy.pt2")
    assert model.device.type == device.type
    observation = expected["observation"]
    if cls is POMO:
        observation["action_mask"] = observation["action_mask"].to(torch.int8)  # as its space says
    action = torch.export.load("policy.pt2").module()(observation)
    assert torch.allclose(action, expected["action"], atol=1e-4)


@pytest.mark.parametrize(
    ("checkpoint", "instances"),
    [
        ("tests/format_1/tsp.ckpt", "a.tsp"),
        ("tests/format_1/pomo.ckpt", "a.vrp"),
        ("configs/pretrained/coalition.ckpt", "team.json"),
        ("tests/format_1/workflow.ckpt", "montage.json"),
        ("tests/format_1/energy.ckpt", "next_week.csv"),
    ],
)
def test_solve(checkpoint, instances, device, capsys):
    supply(words := ["lit-rl", "solve", "--ckpt_path", str(ROOT / checkpoint), "--instances", instances])
    for place in (device.name, "cpu"):
        main([*words[1:], f"--samples={2 * ('energy' not in checkpoint)}", "--iterations=0", f"--device={place}"])
    there, *_, here = map(json.loads, capsys.readouterr().out.splitlines())
    assert there["policy_cost"] == pytest.approx(here["policy_cost"], rel=0.02)


def test_the_command_line(device):
    run = "fit --model=PPO --model.n_steps=8 --data.env=CartPole-v1 --data.eval_episodes=2 --run_dir=run"
    for total in (64, 128):
        main([*run.split(), f"--model.total_timesteps={total}", *device.flags])
    status = lit_rl.RunDir("run").status()
    assert (status["accelerator"], status["env_steps"]) == (device.type, 128)
    for command in ("validate", "test"):
        main([command, "--ckpt_path=run/checkpoints/last.ckpt", f"--episodes_file={command}.json", *device.flags])
        assert len(json.loads(Path(f"{command}.json").read_text())) == 2


def test_double_precision(algorithm, device):
    if not device.has_float64:
        pytest.skip("the device has no float64")
    make = partial(rich, algorithm, total_timesteps=48), partial(task_for, algorithm, **EVALUATED)
    whole = fit(make[0](), make[1](), callbacks=[saves := SaveEach()], precision="64-true", **device.trainer)
    assert weights(whole).dtype == torch.float64
    assert same(whole, fit(make[0](), make[1](), saves.paths[-2], precision="64-true", **device.trainer))
