"""Recording steps, and learning from them."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning import seed_everything

import lit_rl
from helpers import SaveEach, fit, same, saved, small, task, weights
from lit_rl import BC, DQN, IQL, PPO, SAC, TD3, InputError, OfflineDataModule
from lit_rl.cli import main
from lit_rl_datamodules.offline.steps import Steps
from lit_rl_datamodules.replay.n_step import NStep
from lit_rl_datamodules.replay.samplers import UniformSampler
from recordings import SMALL, written
from toys import Orders


def test_a_recording_has_the_environments_own_steps():
    model = fit(small(), task(env_kwargs={"max_episode_steps": 9}))
    played, file = lit_rl.record(model, "demos.npz", episodes=2), np.load("demos.npz")
    env = gym.make("CartPole-v1", max_episode_steps=9)
    observation, _ = env.reset(seed=lit_rl.playback.recording.FIRST_SEED)
    for row in range(played[0].length):
        assert (file["observations"][row].tolist(), file["actions"][row]) == (
            observation.tolist(),
            model.predict(observation),
        )
        observation, reward, terminated, truncated, _ = env.step(file["actions"][row])
        assert file["next_observations"][row].tolist() == observation.tolist()
        assert [file[key][row] for key in ("rewards", "terminations", "truncations")] == [
            reward,
            terminated,
            truncated > terminated,
        ]
    assert Steps("demos.npz").returns().tolist() == [each.total_reward for each in played]


@pytest.mark.parametrize("env", ["Taxi-v4", "Pendulum-v1", "lit_rl/CartPole-v0", Orders])
def test_bc_learns_the_recorded_actions_in_any_space_without_an_environment(env):
    lit_rl.record(fit(small(), task(env, eval_max_steps=20)), "demos.npz", episodes=2)
    model = fit(BC(total_updates=150, batch_size=32, net_arch=[32], learning_rate=0.02), OfflineDataModule("demos.npz"))
    inputs = (steps := Steps("demos.npz")).observations(rows := np.arange(len(steps)), like := model.policy.anchor)
    target, outputs = model.target_for(steps.actions(rows, like)), model.networks(model.networks.normalize(inputs))
    assert model.surprise(outputs, steps.masks(rows, like), target).mean() < 0.15


def test_iql_prefers_the_better_of_the_recorded_actions_where_bc_takes_their_mean():
    actions, rows = np.resize(np.float32([[-1], [1]]), (64, 1)), 64
    ends = {"terminations": np.ones(rows, bool), "truncations": np.zeros(rows, bool)}
    file = written(rows, observations=np.zeros((rows, 3), np.float32), actions=actions, rewards=actions[:, 0], **ends)
    settings = {"total_updates": 200, "batch_size": 64, "net_arch": [16], "learning_rate": 0.01}
    models = BC(**settings), IQL(tau=0.1, **settings)
    cloned, improved = (fit(model, OfflineDataModule(file)).predict(np.zeros(3))[0] for model in models)
    assert (abs(cloned) < 0.3, improved > 0.7) == (True, True)
    # Rewards are scaled to 0.5 and -0.5, whose 0.7-expectile is 0.2.
    assert models[1].value(torch.zeros(1, 3)).item() == pytest.approx(0.2, abs=0.08)


@pytest.mark.parametrize("cls", [BC, IQL])
def test_a_run_validates_holds_out_whole_episodes_and_resumes_exactly(cls):
    def run(**options):
        data = OfflineDataModule(written(), "Pendulum-v1", eval_every=2, eval_episodes=1, eval_max_steps=3)
        return fit(cls(held_out=0.5, **SMALL), data, **options)

    whole = run(callbacks=[SaveEach()])
    assert {"val/return", "train/held_out_loss"} <= whole.trainer.callback_metrics.keys()
    assert whole.policy.normalizer.moments.mean.max() <= 2
    seed_everything(1)
    assert same(whole, run(ckpt_path="2.ckpt"))


@pytest.mark.parametrize("has_next", [False, True])
def test_demonstrations_fill_a_replay_and_a_truncated_step_is_not_terminal(has_next):
    following = {"next_observations": np.arange(1, 7, dtype=np.float32)[:, None].repeat(3, 1)} if has_next else {}
    model = fit(
        small(SAC, total_timesteps=2, learning_starts=0), task("Pendulum-v1", demonstrations=written(**following))
    )
    batch = NStep(UniformSampler(model.replay), 0.5).sample(500, np.random.default_rng(0))
    parts = batch.reward, batch.observation[:, 0], batch.action[:, 0] * 5, batch.discount, batch.next_observation[:, 0]
    rows = sorted({tuple(row) for row in torch.stack(parts, 1).round(decimals=3).tolist() if row[0] > 0})
    assert rows == [(n + 1, n, 2 * n - 5, 0.5 * (n != 2), n + 1) for n in range(5 + has_next)]


@pytest.mark.parametrize(
    ("cls", "env"), [(PPO, "Pendulum-v1"), (SAC, "Pendulum-v1"), (TD3, "Pendulum-v1"), (PPO, "CartPole-v1")]
)
def test_a_cloned_policy_starts_another_algorithm(cls, env):
    lit_rl.record(fit(small(), task(env, eval_max_steps=5)), "demos.npz", episodes=1)
    source, path = saved(BC(**SMALL), OfflineDataModule("demos.npz"))
    model = cls.init_from(
        path, total_timesteps=16, **{"n_steps": 8, "batch_size": 8} if cls is PPO else {"learning_starts": 8}
    )
    seen = np.load("demos.npz")["observations"]
    assert model.predict(seen) == pytest.approx(source.predict(seen), abs=1e-6)
    assert fit(model, task(env)).global_step > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.float32([[0], [0], [0], [2.5], [0], [0]])}, r"row 3 of `actions` is \[2.5\]"),
        ({"rewards": np.array([0, np.nan, 0, 0, 0, 0])}, "row 1 of `rewards`"),
        ({"observations": np.zeros((6, 4))}, r"`observations` must be numbers of shape \(6, 3\)"),
        ({"truncations": None}, "`truncations` is missing"),
        ({"dones": np.zeros(6)}, "`dones` is no field"),
        ({"rewards": np.array([{}] * 6)}, "plain arrays"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_field_and_row(changes, message):
    with pytest.raises(InputError, match=message):
        fit(BC(**SMALL), OfflineDataModule(written(**changes), "Pendulum-v1"))


def test_what_cannot_use_recorded_steps_says_what_can():
    for model, data, message in (
        (small(), task("Pendulum-v1", demonstrations=written()), "Train BC"),
        (small(SAC), OfflineDataModule("demos.npz"), "Use BC or IQL"),
        (BC(**SMALL), task("Pendulum-v1"), "OfflineDataModule"),
    ):
        with pytest.raises(InputError, match=message):
            fit(model, data)
    with pytest.raises(InputError, match="Use BC"):
        fit(IQL(**SMALL), OfflineDataModule(written(actions=np.arange(6))))
    with pytest.raises(InputError, match="does not fit this DQN"):
        DQN.init_from(saved(BC(**SMALL), OfflineDataModule("demos.npz"))[1])


@pytest.mark.slow
def test_the_commands_record_clone_validate_and_go_on(capsys):
    saved(small(), task(eval_max_steps=5))
    clone = "fit --model BC --model.total_updates 2 --data.demonstrations demos.npz"
    short = "--data.eval_episodes=1 --data.eval_max_steps=5"
    for command in (
        "record --ckpt_path model.ckpt --episodes 2 --output demos.npz",
        f"{clone} --run_dir alone",
        "fit --run_dir alone --model.total_updates 4",
        f"validate --ckpt_path alone/checkpoints/last.ckpt --data.env CartPole-v1 {short}",
        f"{clone} --data.env CartPole-v1 {short} --run_dir bc",
        "fit --model PPO --init_from bc/checkpoints/best.ckpt --model.n_steps 4 --model.total_timesteps 32 "
        "--run_dir ppo",
    ):
        main(command.split())
    assert "wrote demos.npz: 2 episodes, 10 steps" in capsys.readouterr().out
    assert (lit_rl.load("alone/checkpoints/last.ckpt").env_steps, lit_rl.RunDir("ppo").status()["state"]) == (
        4,
        "completed",
    )


def test_a_dataset_of_minaris(monkeypatch, tmp_path):
    minari = pytest.importorskip("minari", reason="needs the extra `minari`")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffer = minari.data_collector.EpisodeBuffer(
        observations=np.float32([[0] * 4, [1] * 4, [2] * 4]),
        actions=np.array([0, 1]),
        rewards=[1.0, 2.0],
        terminations=[False] * 2,
        truncations=[False, True],
    )
    minari.create_dataset_from_buffers("pole/two-v0", [buffer], "CartPole-v1")
    steps = Steps("minari:pole/two-v0")
    assert (steps.returns().tolist(), steps.next_observations(np.array([1]), torch.zeros(())).tolist()) == (
        [3],
        [[2] * 4],
    )


@pytest.mark.parametrize("cls", [BC, IQL])
def test_compiled_updates_equal_eager_ones(cls, traced):
    def run(compile):
        seed_everything(0)
        return fit(cls(compile=compile, **SMALL), OfflineDataModule(written()))

    eager, compiled = run(False), run(True)
    assert (eager.compiled, compiled.compiled) == (False, True)
    torch.testing.assert_close(weights(compiled), weights(eager))
