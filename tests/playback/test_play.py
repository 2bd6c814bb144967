"""Episodes are shown and recorded as validation plays them."""

import io
import os
import sys
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning import seed_everything
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_rl
from helpers import ROOT, Memory, fit, rich, same, saved, small, task, trainer
from lit_rl import DQN, PPO, InputError, TaskEnv, TensorTask, ValidationVideo
from lit_rl.cli import main
from toys import Counter, Masked, vector


class Lamp(Counter):
    """Brighter at each step, in a picture with odd sides. It draws from the global generators."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=3, render_mode=None):
        super().__init__(length)
        self.render_mode = self.built_for = render_mode

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.rand() + float(torch.rand(())) + action, *rest

    def render(self):
        np.random.rand()
        return np.full((15, 21, 3), 40 * self.state[0], np.uint8) if self.built_for else None


class MaskedLamp(Masked):
    def render(self):
        return np.zeros((8, 8, 4), np.uint8)


class Bar(TensorTask):
    observation_space, action_space, render_fps = spaces.Box(0, 9, (1,)), spaces.Discrete(2), 5

    def generate(self, count, rng):
        return {"start": torch.zeros(count, 1)}

    def reset(self, instance):
        return {"x": instance["start"]}

    def step(self, instance, state, action):
        return {"x": state["x"] + 1}, torch.ones(len(action)), state["x"][:, 0] == 1

    def observe(self, instance, state):
        return state["x"]

    def render(self, instance, state):
        return (40 * state["x"]).byte().expand(8, 8, 3)


class Videos(Memory):
    def log_video(self, key, videos, step):
        self.rows.append((step, {key: shades(videos[0])}))


def shades(path):
    """Each frame's first value, in units of 40."""
    frames = imageio_ffmpeg.read_frames(str(path))
    next(frames)
    return [round(frame[0] / 40) for frame in frames]


@pytest.fixture(autouse=True)
def headless(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def lamp():
    return saved(small(total_timesteps=8), task(Lamp))[1]


@pytest.mark.parametrize("path", ["new/a.mp4", "a.gif"])
def test_every_state_is_recorded(lamp, path):
    environment, state = dict(os.environ), torch.get_rng_state()
    episodes = lit_rl.play(lamp, path, episodes=2)
    assert [episode.length for episode in episodes] == [3, 3]
    assert shades(path) == [0, 1, 2, 3] * 2
    assert next(imageio_ffmpeg.read_frames(path))["duration"] == pytest.approx(0.8)
    assert dict(os.environ) == environment and torch.equal(state, torch.get_rng_state())


def test_the_command_plays_the_validation_episodes(capsys):
    model, path = saved(small(total_timesteps=8), task(eval_episodes=2, eval_seed=7))
    main(["play", "--ckpt_path", path, "--output", "a.mp4", "--episodes", "2"])
    out = capsys.readouterr().out
    assert "seed 7: return" in out and "seed 8: return" in out
    assert f"mean return {model.trainer.callback_metrics['val/return']:.6g} over 2" in out
    frames = imageio_ffmpeg.read_frames("a.mp4")
    assert next(frames)["size"] == (600, 400) and np.frombuffer(next(frames), np.uint8).std() > 10


def test_the_command_takes_another_environment_and_a_cap(capsys):
    path = saved(small(total_timesteps=8), task(Counter, env_kwargs={"truncates": True}))[1]
    flags = ["play", "--ckpt_path", path, "--output", "a.gif"]
    with pytest.raises(SystemExit, match="Counter draws no picture"):
        main(flags)
    main([*flags, "--data.env", "test_play:Lamp", "--data.env_kwargs", "{length: 9}", "--max_steps", "5", "--seed=3"])
    assert "5 steps, cut off" in capsys.readouterr().out and shades("a.gif") == [0, 1, 2, 3, 4, 5]
    with pytest.raises(SystemExit, match="spaces do not match"):
        main([*flags, "--data.env", "Pendulum-v1"])


def test_samples_follow_the_seed():
    model = fit(small(total_timesteps=8), task(Lamp, env_kwargs={"length": 40}))
    first, again, greedy = (lit_rl.play(model, "a.gif", deterministic=choice) for choice in (False, False, True))
    assert first == again != greedy


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Bar, [0, 1, 2]),
        (MaskedLamp, [0] * 5),
        (lambda: gym.wrappers.TimeLimit(Lamp(render_mode="rgb_array"), 2), [0, 1, 2]),
        (lambda **kwargs: vector(lambda: Lamp(**kwargs)), [0, 1, 2, 3]),
        (Lamp(render_mode="rgb_array"), [0, 1, 2, 3]),
    ],
)
def test_forms_of_environment(env, expected):
    lit_rl.play(fit(small(total_timesteps=8), task(env, num_envs=None)), "a.gif")
    assert shades("a.gif") == expected


def test_a_task_draws_through_gymnasium_or_points_to_solve():
    env = TaskEnv(Bar(), "rgb_array")
    env.reset()
    env.step(0)
    assert env.metadata == {"render_modes": ["rgb_array"], "render_fps": 5}
    np.testing.assert_array_equal(env.render(), np.full((8, 8, 3), 40, np.uint8), strict=True)
    with pytest.raises(InputError, match="solve --plot"):
        lit_rl.play(ROOT / "configs/pretrained/tsp20.ckpt", "a.gif")


def test_a_failure_leaves_the_old_video(lamp, monkeypatch):
    Path("a.mp4").write_text("old")
    monkeypatch.setattr(Lamp, "render", lambda self: np.zeros((8 + int(self.state[0]), 8, 3), np.uint8))
    with pytest.raises(InputError, match="change size"):
        lit_rl.play(lamp, "a.mp4")
    monkeypatch.setattr(Lamp, "render", lambda self: np.zeros((2, 40_000, 3), np.uint8))
    with pytest.raises(InputError, match="FFmpeg cannot write"):
        lit_rl.play(lamp, "a.mp4", episodes=20)
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(InputError, match="extra `video`"):
        lit_rl.play(lamp, "a.mp4")
    assert Path("a.mp4").read_text() == "old"


def test_the_window_shows_frames_until_it_is_closed(lamp, monkeypatch):
    import pygame

    if sys.platform == "linux":
        with pytest.raises(InputError, match="--output"):
            lit_rl.play(lamp)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []

    def close(seed, episode):
        shown.append(pygame.surfarray.array3d(pygame.display.get_surface()))
        pygame.event.post(pygame.event.Event(pygame.QUIT))

    assert len(lit_rl.play(lamp, episodes=5, fps=1000, on_episode=close)) == 1
    assert shown[0].shape == (21, 15, 3) and (shown[0] == 120).all()


@pytest.mark.parametrize("cls", [PPO, DQN])
def test_the_callback_changes_nothing_in_training(cls):
    models, logger = [], Videos()
    for callbacks in ([], [ValidationVideo(episodes=2, every_n_epochs=2)]):
        seed_everything(0, verbose=False)
        data = task(Lamp, eval_episodes=1, eval_every=32)
        models.append(fit(rich(cls, total_timesteps=96), data, callbacks=callbacks, logger=logger))
    assert same(*models)
    videos = logger.series("val/video")
    assert [*videos] == [*logger.series("val/return")][1:] and [*videos.values()] == [[0, 1, 2, 3] * 2] * 2
    files = Path("memory/version_0/videos").iterdir()  # a logger without a folder must not make runs share one
    assert sorted(path.name for path in files) == [f"val_{step:09d}.mp4" for step in videos]


def test_the_callback_reaches_tensorboard_from_the_command_line():
    flags = "--model PPO --model.total_timesteps 16 --model.n_steps 16 --data.num_envs 1 --model.batch_size 16"
    flags += " --data.env test_play:Lamp --trainer.callbacks+=lit_rl.ValidationVideo --trainer.callbacks.format gif"
    main(["fit", *flags.split(), "--run_dir", "run", "--trainer.accelerator", "cpu"])
    assert shades("run/videos/val_000000016.gif") == [0, 1, 2, 3]
    (event,) = EventAccumulator("run").Reload().Images("val/video")
    assert event.step == 16 and Image.open(io.BytesIO(event.encoded_image_string)).n_frames == 4


def test_the_callback_refuses_early_and_later_only_warns(monkeypatch):
    for data, cause in ((task(Lamp), "validation, which is off"), (task(Counter, eval_episodes=1), "no picture")):
        with pytest.raises(InputError, match=cause):
            fit(model := small(), data, callbacks=[ValidationVideo()])
        assert model.env_steps == 0
    Path("videos").touch()
    with pytest.warns(UserWarning, match="Training goes on without"):
        assert fit(small(), task(Lamp, eval_episodes=1), callbacks=[ValidationVideo()]).env_steps == 64


def test_only_the_first_rank_records(monkeypatch):
    model = fit(small(total_timesteps=8), data := task(Lamp, eval_episodes=1))
    validator = trainer(callbacks=[ValidationVideo()])
    with monkeypatch.context() as patch:
        patch.setattr(type(validator), "is_global_zero", False)
        validator.validate(model, data, verbose=False)
    assert not Path("videos").exists()
    validator.validate(model, data, verbose=False)
    assert len([*Path("videos").iterdir()]) == 1
