"""The command line, in this process and once in a new one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from jsonargparse import get_loader

import lit_rl
from helpers import saved, slow, small, task, weights
from lit_rl.cli import main
from lit_rl_datamodules.support import extras

SMALL = "--model PPO --model.total_timesteps 64 --model.n_steps 16 --model.batch_size 16 --data.num_envs 2"
CARTPOLE = f"fit {SMALL} --data.env CartPole-v1"
CONFIGS = sorted(Path(__file__).parents[2].glob("configs/**/*.yaml"))
OFTEN_RUN = {path.parent: path for path in CONFIGS}.values()
"""One of each folder."""
NEEDED = {"half_cheetah": "mujoco", "hopper": "mujoco", "lunar_lander": "Box2D", "atari": "ale_py"}
NEEDED |= {"parking": "highway_env", "door_key": "minigrid"}


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(line, *more):
        main([*line.split(), "--trainer.accelerator=cpu", *more])
        return capsys.readouterr().out

    return command


def file(name, version=0):
    return f"lightning_logs/version_{version}/checkpoints/{name}.ckpt"


def shell(*command):
    environment = {key: value for key, value in os.environ.items() if key != "PL_GLOBAL_SEED"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True, timeout=200)
    assert not re.search(r"\.py:\d+: ", done.stderr)  # as every warning has
    return done.stdout


def test_two_processes():
    flags = "--trainer.accelerator cpu --trainer.devices 2 --model.total_timesteps 128"
    output = shell(sys.executable, "-m", "lit_rl", *CARTPOLE.split(), *flags.split())
    assert output.count("Finished at 128 steps") == 1
    assert torch.load(file("last"))["global_step"] == 2 * 2 * 10


@pytest.mark.slow
def test_a_users_own_folder_from_fit_to_predict():
    Path("envs").mkdir()
    Path("envs/pole.py").write_text(
        "from gymnasium.envs.classic_control import CartPoleEnv\nclass Own(CartPoleEnv): ..."
    )
    script = Path(sys.executable).with_name("lit-rl")
    output = shell(script, "fit", *SMALL.split(), "--data.env", "envs.pole:Own", "--trainer.accelerator=cpu")
    assert f"best: {Path(file('best')).resolve()}" in output
    code = f"import lit_rl; print(lit_rl.PPO.load_from_checkpoint({file('best')!r}).predict([0, 0, 0, 0]))"
    assert shell(sys.executable, "-c", code) in ("0\n", "1\n")


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_validate_reproduces_both_checkpoints(run, precision):
    output = run(f"fit {SMALL} --data.env Pendulum-v1 --data.eval_every 32 --trainer.precision {precision}")
    for name, score in zip(("last", "best"), re.findall(r"val/return ([-\d.]+)", output), strict=True):
        again = re.search(r"val/return\W+?(-[\d.]+)", run(f"validate --ckpt_path {file(name)}"))[1]
        assert f"{float(again):.6g}" == score
    assert "test/return" in run(f"test --ckpt_path {file('best')}")
    assert [path.name for path in Path("lightning_logs").iterdir()] == ["version_0"]


def test_the_checkpoint_supplies_the_rest_and_flags_win(run):
    run(f"{CARTPOLE} --model.gamma 0.9 --model.learning_rate 1e-3 --model.net_arch [8]")
    run(f"fit --ckpt_path {file('last')} --model.total_timesteps 1.28e2 --model.learning_rate 3e-4")
    checkpoint = torch.load(file("last", 1))
    model = lit_rl.load(file("last", 1))
    assert (model.env_steps, model.gamma, checkpoint["optimizer_states"][0]["param_groups"][0]["lr"]) == (
        128,
        0.9,
        3e-4,
    )
    config = yaml.safe_load(Path("lightning_logs/version_1/config.yaml").read_text())
    assert (config["model"]["init_args"]["gamma"], config["data"]["env"]) == (0.9, "CartPole-v1")


def test_a_checkpoint_from_python_works_and_can_be_named_in_a_config(run):
    saved(small(gamma=0.5))
    Path("more.yaml").write_text("ckpt_path: model.ckpt\nmodel:\n  init_args:\n    total_timesteps: 96\n")
    assert "Finished at 96 steps" in run("fit --config more.yaml")
    assert lit_rl.load(file("last")).gamma == 0.5
    assert "val/return" in run("validate --ckpt_path model.ckpt --data.eval_episodes 2")


def test_the_saved_config_repeats_the_run(run):
    run(f"{CARTPOLE} --seed_everything 5")
    run("fit --config lightning_logs/version_0/config.yaml")
    assert torch.equal(*(weights(lit_rl.load(file("last", version))) for version in (0, 1)))


def test_init_from_starts_over_on_another_task(run):
    model, path = saved(data=task("toys:Counter"))
    run(f"fit --init_from {path} --data.env toys:ShortOrLong --model.learning_rate 0 --model.total_timesteps 1")
    tuned = lit_rl.load(file("last"))
    assert tuned.env_steps == 8 * 16
    assert torch.equal(weights(tuned), weights(model))


def test_any_logged_value_can_choose_the_best(run):
    assert "(val/cost 7)" in run(f"fit {SMALL} --data.env toys:Counter --best.monitor val/cost --best.mode min")
    more = f"fit --ckpt_path {file('last')} --data.env toys:Counter --model.total_timesteps 96"
    assert "(val/cost 7)" in run(more)


def test_last_knows_the_best_score_and_the_saved_config_does_not_cancel_a_resume(run):
    run(CARTPOLE)
    scores = [state["best_model_score"] for state in torch.load(file("last"))["callbacks"].values()]
    assert scores[0] is not None
    Path("null.yaml").write_text("ckpt_path: null")
    configs = "--config lightning_logs/version_0/config.yaml --config null.yaml"
    run(f"fit --ckpt_path {file('last')} {configs} --model.total_timesteps 96 --model.learning_rate 0")
    assert torch.equal(*(weights(lit_rl.load(file("last", version))) for version in (0, 1)))


def test_a_flag_for_one_key_leaves_the_others(run):
    saved(small(learning_rate={"kind": "linear", "start": 0.1, "end": 0.01}))
    run("fit --ckpt_path model.ckpt --model.learning_rate.start 0.02 --model.total_timesteps 96")
    assert lit_rl.load(file("last")).arguments["learning_rate"] == {"kind": "linear", "start": 0.02, "end": 0.01}


def test_a_saved_evaluation_environment_does_not_silently_beat_a_flag(run):
    saved(data=task("toys:Counter", eval_env="toys:Counter", eval_episodes=2))
    line = "validate --ckpt_path model.ckpt --data.env toys:ShortOrLong"
    with pytest.raises(SystemExit, match="eval_env"):
        run(line)
    assert "5.5" in run(f"{line} --data.eval_env null")


def test_runs_without_a_logger_do_not_overwrite_each_other(run):
    outputs = [run(f"{CARTPOLE} --trainer.logger false --data.eval_episodes 0") for _ in range(2)]
    assert all(file("last", version) in output and "best" not in output for version, output in enumerate(outputs))


@pytest.mark.parametrize("million", ["1e6", "1_000_000", "1.0e+6"])
@pytest.mark.parametrize("as_yaml", [False, True])
def test_numbers_as_people_write_them(run, million, as_yaml):
    rate = "{kind: linear, start: 3e-4}"
    Path("c.yaml").write_text(f"model:\n  init_args:\n    total_timesteps: {million}\n    learning_rate: {rate}")
    flags = ["--config=c.yaml"] if as_yaml else [f"--model.total_timesteps={million}", f"--model.learning_rate={rate}"]
    run(f"{CARTPOLE} --trainer.max_steps 1 --model.compile false --data.eval_episodes 0", *flags)
    model = lit_rl.load(file("last"))
    assert (repr(model.total_timesteps), model.hparams.learning_rate["start"]) == ("1000000", 0.0003)


def test_networks_and_optimiser_from_yaml(run):
    arguments = {"encoder": "toys:Encoder", "encoder_kwargs": {"width": 3}, "optimizer": "torch.optim.SGD"}
    Path("c.yaml").write_text(yaml.safe_dump({"model": {"class_path": "PPO", "init_args": arguments}}))
    run(f"{CARTPOLE} --config c.yaml")
    assert lit_rl.load(file("last")).policy.encoder[0].out_features == 3
    assert "momentum" in torch.load(file("last"))["optimizer_states"][0]["param_groups"][0]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        (f"{CARTPOLE} --model.n_steps 1.5", "`n_steps` must be a whole number"),
        (f"{CARTPOLE} --model.n_stpes 3", "n_stpes"),
        (f"{CARTPOLE} --best.monitor val/cots", "val/cots"),
        (f"{CARTPOLE} --trainer.gradient_clip_val 1", "max_grad_norm"),
        (f"fit {SMALL} --data.env Cartpole-v1", "Did you mean CartPole-v1"),
        (f"fit {SMALL}", "data.env"),
        ("validate", "needs --ckpt_path"),
        ("validate --ckpt_path none.ckpt", "cannot be opened"),
        ("fit --ckpt_path model.ckpt --model.net_arch [3]", "do not fit"),
        ("fit --ckpt_path model.ckpt --data.env MountainCar-v0", "spaces do not match"),
        ("fit --ckpt_path weights.ckpt", "--init_from"),
    ],
)
def test_a_mistake_gets_a_message(run, capsys, line, text):
    saved()[0].trainer.save_checkpoint("weights.ckpt", weights_only=True)
    with pytest.raises(SystemExit) as exit:
        run(line)
    assert exit.value.code
    assert text in f"{exit.value.code}{capsys.readouterr().err}"


def test_saved_values_never_reach_the_importing_parser(run, tmp_path):
    (tmp_path / "unloaded.py").write_text("class Thing: ...")
    saved(data=task(lambda **kwargs: __import__("toys").Counter(), env_kwargs={"x": {"class_path": "unloaded.Thing"}}))
    with pytest.raises(SystemExit, match="unexpected keyword argument 'x'"):
        run("fit --ckpt_path model.ckpt --data.env toys:Counter")
    assert "unloaded" not in sys.modules


@pytest.mark.parametrize(
    "config",
    [path if path in OFTEN_RUN else slow(path) for path in CONFIGS],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_shipped_configs_run(run, config):
    short = "--model.n_steps 8" if config.parent.name == "ppo" else "--model.learning_starts 0 --model.train_freq 1"
    if library := NEEDED.get(config.stem):
        pytest.importorskip(library, reason=extras.advice(ImportError(name=library)))
    short += " --model.total_timesteps 1" + " --model.sequence_length 8" * ("recurrent:" in config.read_text())
    short += {"discrete": " --data.env CartPole-v1", "continuous": " --data.env Pendulum-v1"}.get(config.stem, "")
    if config.parent.name == "pomo":
        short = "--model.total_instances 1 --model.batch_size 2 --model.compile auto"
    Path("configs").symlink_to(config.parents[1])  # some go on from the weights there
    assert "val/return" in run(f"fit --config {config} {short}", "--data.eval_episodes=1")


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_printed_config_keeps_the_models_arguments(run, config, capsys):
    Path("configs").symlink_to(config.parents[1])  # for `init_from`
    with pytest.raises(SystemExit):
        run(f"fit --config {config} --data.env CartPole-v1 --print_config")
    printed = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]
    given = get_loader("yaml")(config.read_text())["model"]["init_args"]
    assert {name: printed[name] for name in given} == given


def test_off_policy_arguments_from_flags(run):
    flags = "--model TD3 --model.total_timesteps 30 --model.learning_starts 1e1 --model.buffer_size 1e3"
    noise = "--model.action_noise={kind: ornstein-uhlenbeck, sigma: 3e-1}"
    run(f"fit {flags} --data.env Pendulum-v1 --data.eval_episodes 0", noise, "--model.train_freq=[5, step]")
    run(f"fit --ckpt_path {file('last')} --model.total_timesteps 40")
    model = lit_rl.load(file("last", 1))
    assert (model.env_steps, model.train_freq[0], model.action_noise.sigma, model.buffer_size) == (40, 5, 0.3, 1000)
    for given, learns in (("auto_0.5", True), ("1e-1", False)):
        run(f"fit {flags} --model SAC --data.env Pendulum-v1 --model.ent_coef {given} --run_dir {given}")
        assert lit_rl.load(f"{given}/checkpoints/last.ckpt").log_temperature[0].requires_grad == learns


def test_a_run_dir_takes_its_first_weights_from_init_from_and_then_continues(run):
    _, path = saved()
    line = f"fit --init_from {path} --run_dir tuned --model.total_timesteps 128 --data.eval_every 64"
    assert "Finished at 64 steps" in run(line, "--trainer.max_epochs=1")
    assert "Finished at 128 steps" in run(line)
    assert torch.load("tuned/checkpoints/last.ckpt")["global_step"] == 16
    assert "Finished at 128 steps" in run(line)
    config = yaml.safe_load(Path("tuned/config.yaml").read_bytes())
    assert (config["init_from"], {"run_dir", "ckpt_path"} & set(config)) == (path, set())


def test_an_optimiser_that_needs_a_closure_gets_a_message(run):
    with pytest.raises(SystemExit, match="LBFGS evaluates"):
        run("fit --model DQN --data.env CartPole-v1 --model.optimizer LBFGS")
