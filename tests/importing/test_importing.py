"""Agents of Stable-Baselines3, and the settings of its Zoo."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml

import lit_rl
from helpers import fit, task
from lit_rl import PPO, InputError
from lit_rl.cli import main
from lit_rl.importing.zoo import from_zoo

SAVED = Path(__file__).parent / "saved"
ZOO = """
default: {policy: MlpPolicy, n_timesteps: !!float 1e5}
Pendulum-v1:
  n_envs: 2
  n_timesteps: 1e3
  learning_rate: lin_1e-3
  normalize: "{'norm_obs': False}"
  use_sde: True
  frame_stack: 2
  policy_kwargs: "dict(log_std_init=-2, activation_fn=nn.GELU,
                       net_arch=dict(pi=[8], vf=[4, 4]))"
"""


class Sensors(gym.Env):
    def __init__(self, keys, is_discrete=False):
        parts = {
            "image": gym.spaces.Box(0, 255, (36, 36, 3), np.uint8),
            "mode": gym.spaces.Discrete(3),
            "pose": gym.spaces.Box(-5, 5, (2,)),
        }
        self.observation_space = (
            parts[keys[0]] if len(keys) == 1 else gym.spaces.Dict({key: parts[key] for key in keys})
        )
        self.action_space = (
            gym.spaces.Discrete(4) if is_discrete else gym.spaces.Box(np.float32([-2, 0]), np.float32([2, 9]))
        )

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, True, {}


@pytest.mark.filterwarnings("error:.*saved as code")
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_saved_agent_acts_the_same_and_trains_on_and_nothing_is_unpickled(name, monkeypatch):
    """Stable-Baselines3 2.9 saved these for Pendulum-v1, whose actions reach 2. Their large pickles are emptied."""
    monkeypatch.setattr(pickle, "loads", None)
    short = {"n_steps": 8, "batch_size": 8} if name == "ppo" else {"learning_starts": 8, "batch_size": 8}
    model, expected = (
        lit_rl.from_sb3(SAVED / f"{name}.zip", "Pendulum-v1", total_timesteps=16, **short),
        np.load(SAVED / f"{name}.npz"),
    )
    monkeypatch.undo()
    assert model.predict(expected["observation"]) == pytest.approx(expected["action"], abs=1e-5)
    assert fit(model, task("Pendulum-v1")).global_step > 0


def test_the_command_writes_a_checkpoint_and_a_zip_is_no_checkpoint():
    main(["import", "--sb3", str(SAVED / "ppo.zip"), "--env", "Pendulum-v1", "--output", "agent.ckpt"])
    expected = np.load(SAVED / "ppo.npz")
    assert lit_rl.load("agent.ckpt").predict(expected["observation"]) == pytest.approx(expected["action"], abs=1e-5)
    with pytest.raises(SystemExit, match=r"is from Stable-Baselines3.*`lit-rl import --sb3"):
        main(["validate", "--ckpt_path", str(SAVED / "ppo.zip")])
    for env, message in (("MountainCarContinuous-v0", "low bound"), ("CartPole-v1", "does not fit")):
        with pytest.raises(InputError, match=message):
            lit_rl.from_sb3(SAVED / "ppo.zip", env)


CASES = [(name, ["pose"], {}) for name in ("PPO", "A2C", "DQN", "QRDQN", "SAC", "TQC", "CrossQ", "TD3", "DDPG")]
CASES += [(name, keys, {}) for name in ("PPO", "DQN", "TD3") for keys in (["image"], ["image", "mode", "pose"])]
CASES += [(name, ["pose"], {"use_sde": True}) for name in ("PPO", "SAC")]


@pytest.mark.parametrize(("name", "keys", "settings"), CASES)
def test_each_shared_algorithm_acts_and_values_the_same(name, keys, settings):
    library = "sb3_contrib" if name in ("QRDQN", "TQC", "CrossQ") else "stable_baselines3"
    cls = getattr(pytest.importorskip(library, reason="needs the extra `benchmark`"), name)
    env, sizes = Sensors(keys, "DQN" in name), {} if name in ("PPO", "A2C") else {"buffer_size": 10}
    kind = "MultiInputPolicy" if len(keys) > 1 else "CnnPolicy" if keys == ["image"] else "MlpPolicy"
    theirs = cls(kind, env, policy_kwargs={"net_arch": [8, 6], "activation_fn": torch.nn.ELU}, **sizes, **settings)
    for key, weight in theirs.policy.state_dict().items():
        if weight.is_floating_point() and "extractor.cnn" not in key and weight.numel() < 1000:
            weight.add_(torch.rand_like(weight) - 0.4)
    theirs.save("agent.zip")
    ours = lit_rl.from_sb3("agent.zip", env)
    assert type(ours).__name__ == name
    assert name in ("PPO", "A2C") or ours.train_freq[0] == theirs.train_freq.frequency
    for seen in (env.observation_space.sample() for _ in range(8)):
        action = theirs.predict(seen, deterministic=True)[0]
        assert ours.predict(seen) == pytest.approx(action, abs=2e-5)
    batch = theirs.policy.obs_to_tensor(seen)[0]
    if name in ("PPO", "A2C"):
        value, *_ = theirs.policy.evaluate_actions(batch, torch.tensor(action)[None])
        assert ours.evaluate_actions(seen, action).value == pytest.approx(value.item(), abs=1e-4)
    elif name in ("SAC", "TD3", "CrossQ"):
        values = theirs.critic(batch, torch.tensor(theirs.policy.scale_action(action))[None])
        assert ours.evaluate_actions(seen, action).value == pytest.approx(min(values).item(), abs=1e-3)


@pytest.mark.parametrize(("flag", "taken"), [("--zoo=ppo.yml", "config.yaml"), ("--sb3=agent.zip", "agent.ckpt")])
def test_an_import_replaces_no_file_that_it_was_not_given(flag, taken):
    Path(taken).write_text("mine")
    with pytest.raises(SystemExit, match=f"{taken} exists"):
        main(["import", flag, "--env=Pendulum-v1"])
    assert Path(taken).read_text() == "mine"


def test_an_entry_of_the_zoo_becomes_a_config_that_trains():
    Path("ppo.yml").write_text(ZOO)
    main(["import", "--zoo=ppo.yml", "--env=Pendulum-v1", "--output=mine.yaml"])
    arguments = yaml.safe_load(Path("mine.yaml").read_text())["model"]["init_args"]
    assert arguments == {
        **{"normalize_observations": False, "normalize_rewards": True, "bounds_coef": 0, "total_timesteps": 1000},
        **{"learning_rate": {"kind": "linear", "start": 1e-3}, "n_steps": 2048, "batch_size": 64, "use_sde": True},
        **{"log_std_init": -2.6931, "activation_fn": "GELU", "net_arch": {"pi": [8], "vf": [4, 4]}},
    }
    main(
        [
            "fit",
            "--config=mine.yaml",
            "--model.n_steps=8",
            "--trainer.max_steps=1",
            "--data.eval_episodes=0",
            "--run_dir=run",
        ]
    )
    assert lit_rl.load("run/checkpoints/last.ckpt").spaces[0].shape == (2, 3)
    with pytest.warns(UserWarning, match="untuned `default`"):
        assert from_zoo("ppo.yml", "CartPole-v1")["model"]["init_args"]["learning_rate"] == 3e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy_kwargs": "dict(net_arch=open('written', 'w'))"}, "`policy_kwargs` has code"),
        ({"policy_kwargs": "dict(optimizer_class=RMSpropTFLike)"}, "`optimizer_class`"),
        ({"env_wrapper": ["rl_zoo3.wrappers.HistoryWrapper"]}, "`env_wrapper`"),
        ({"callback": "mine.Callback"}, "`callback`"),
        ({"gamma": 2}, "`gamma`"),
    ],
)
def test_an_entry_that_cannot_be_kept_to_is_refused_by_the_settings_name(change, message):
    Path("sac.yml").write_text(yaml.safe_dump({"Pendulum-v1": {"n_timesteps": 10} | change}))
    with pytest.raises(InputError, match=message):
        from_zoo("sac.yml", "Pendulum-v1")
    assert not Path("written").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model PPO --model.lr 0.1", "Write `--model.learning_rate`"),
        ("--model SAC --model.policy_kwargs {}", "`--model.net_arch`"),
        ("--model DQN --model.n_envs 2", "Write `--data.num_envs`"),
        ("--model QR-DQN", "Write `--model QRDQN`"),
        ("--model Muzero", "Use one of A2C"),
    ],
)
def test_a_habit_from_elsewhere_gets_one_line_that_says_what_to_write(flags, message):
    with pytest.raises(SystemExit, match=message) as stop:
        main(["fit", "--data.env=CartPole-v1", *flags.split()])
    assert "\n" not in stop.value.code


def test_so_does_one_in_python():
    for call, message in (
        (lambda: PPO("MlpPolicy", "CartPole-v1"), r"Trainer\(\).fit\(PPO\(\), EnvDataModule"),
        (lambda: PPO(policy_kwargs={}), "Give its keys directly"),
        (lambda: PPO().save("agent"), "trainer.save_checkpoint"),
        (lambda: PPO.load("agent"), "load_from_checkpoint"),
    ):
        with pytest.raises((TypeError, InputError), match=message):
            call()


def test_the_first_help_fits_one_screen_and_names_only_real_flags(capsys):
    pages = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            main(["fit", flag])
        pages.append(capsys.readouterr().out)
    flags = [line.split()[0] for line in pages[0].splitlines() if line.startswith("  --")]
    assert len(pages[0].splitlines()) <= 24
    assert all(flag in pages[1] for flag in flags[:-1] if not flag.startswith("--model."))
