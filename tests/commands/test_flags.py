"""Each flag is used or refused, and a malformed config gets a message."""

import sys
from pathlib import Path

import pytest

from helpers import saved, small
from lit_rl import InputError, RunDir
from lit_rl.cli import main
from lit_rl.runs.yaml_text import read_yaml

SMALL = "--model PPO --model.total_timesteps 32 --model.n_steps 16 --model.batch_size 16 --data.num_envs 2"
FIT = f"fit {SMALL} --data.env CartPole-v1 --trainer.accelerator cpu"
VALIDATE = "validate --ckpt_path model.ckpt --data.eval_episodes 1"
DEEP = "[" * 1000 + "]" * 1000


def bomb(opening, closing):
    levels = (f"a{n}: &a{n} {opening}{', '.join([f'*a{n - 1}'] * 9)}{closing}" for n in range(1, 20))
    return "\n".join(["a0: &a0 {x: 1}", *levels])


@pytest.fixture
def refusal(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(line, *more):
        with pytest.raises(SystemExit) as exit:
            main([*line.split(), *more])
        assert exit.value.code
        return f"{exit.value.code}{capsys.readouterr().err}"

    return command


@pytest.mark.parametrize(
    "flag",
    ["run_dir=a", "init_from=a", "snapshot_every=5", "best.mode=min", "trainer.max_steps=1", "model.gamma=0.5"],
)
def test_a_flag_for_training_is_refused_elsewhere(refusal, flag):
    saved()
    assert f"--{flag.partition('=')[0]} is for `fit`" in refusal(f"{VALIDATE} --{flag}")


def test_validation_may_be_told_not_to_compile(capsys):
    saved(small(compile="auto"))
    main(f"{VALIDATE} --model.compile false".split())
    assert "val/return" in capsys.readouterr().out


def test_a_runs_own_config_serves_to_validate_it(capsys):
    saved(small(total_timesteps=32))
    main(f"{FIT} --init_from model.ckpt --run_dir run --snapshot_every 32 --data.eval_episodes 1".split())
    capsys.readouterr()
    main(["validate", "--config=run/config.yaml", "--ckpt_path=run/checkpoints/best.ckpt"])
    score = RunDir("run").status()["best"]["score"]
    assert capsys.readouterr().out == f"val/length {score}\nval/return {score}\nval/return_std 0.0\n"


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--best.mode min --data.eval_episodes 0", "validation is off"),
        ("--best.monitor train/loss --trainer.enable_checkpointing false", "--best needs checkpoints"),
        ("--snapshot_every 5 --trainer.barebones true", "--snapshot_every needs"),
        ("--run_dir a --trainer.default_root_dir b", "Give only one"),
        ("--run_d a", "nrecognized"),
        ("--seed_everything -1", "`seed_everything` must be"),
        ('--config {"trainer":null}', "`trainer` in a config"),
        ("--model.dict_kwargs.wings 2", "no argument `wings`"),
        ("--run_dir nowhere://a", "cannot be used"),
        ("--run_dir=", "--run_dir is empty"),
        ("--trainer.num_sanity_val_steps 2", "would change nothing"),
    ],
)
def test_a_flag_that_would_go_unused_is_refused(refusal, flags, text):
    assert text in refusal(f"{FIT} {flags}")


def test_the_folder_is_found_in_a_config_that_is_no_file():
    main([*FIT.split(), "--data.eval_episodes=0", "--config={run_dir: a}"])
    assert RunDir("a").last


def test_a_checkpoint_of_the_stock_trainer_continues_without_a_warning(recwarn):
    saved(enable_checkpointing=True)
    main(["fit", "--ckpt_path=model.ckpt", "--model.total_timesteps=96"])
    assert [str(warning.message) for warning in recwarn] == []


@pytest.mark.parametrize("later", ["--model=dqn", "--model.class_path=DQN", "--config=dqn.yaml"])
def test_a_later_algorithm_uses_or_refuses_the_earlier_ones_arguments(refusal, capsys, recwarn, later):
    Path("ppo.yaml").write_text("model: {class_path: PPO, init_args: {gamma: 0.5}}\ndata: {env: CartPole-v1}")
    Path("dqn.yaml").write_text("model: DQN")
    with pytest.raises(SystemExit):
        main(["fit", "--config=ppo.yaml", later, "--print_config"])
    model = read_yaml(capsys.readouterr().out, "")["model"]
    assert (model["class_path"].rpartition(".")[2], model["init_args"]["gamma"]) == ("DQN", 0.5)
    assert [str(warning.message) for warning in recwarn] == []
    Path("ppo.yaml").write_text(Path("ppo.yaml").read_text().replace("gamma", "clip_range"))
    assert "clip_range" in refusal("fit --config ppo.yaml", later)


def test_the_model_must_be_an_algorithm(refusal):
    saved()
    assert "is no algorithm" in refusal("export --ckpt_path model.ckpt --output a.pt2 --model toys:Counter")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"a: {DEEP}", "nested more than"),
        ("\n".join(f"{' ' * n}a:" for n in range(1000)), "line 33: it is nested"),
        ("\n".join(["- &a0 []", *(f"- &a{n + 1} [*a{n}]" for n in range(300))]), "nested more than"),
        (bomb("[", "]"), "aliases repeat"),
        (bomb("{<<: [", "]}"), "aliases repeat"),
        ("a: &a [*a]", "inside the value"),
        ("a: {b: 1}\nc: {b: 1, d: b, b: 2}", "line 2: the key `b` is given twice"),
        ("a: [", "not valid YAML"),
    ],
    ids=range(8),
)
def test_malformed_yaml_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        read_yaml(text, "mine.yaml")


def test_aliases_and_merges_of_a_usual_size_pass():
    assert read_yaml("a: &a {x: x, y: 1}\nb: {<<: *a, y: 2}", "")["b"] == {"x": "x", "y": 2}


@pytest.mark.parametrize("command", ["fit", "validate", "tune"])
@pytest.mark.parametrize(
    ("content", "text"),
    [
        (f"model: {DEEP}".encode(), "mine.yaml, line 1: it is nested"),
        (b"model: PPO\nmodel: SAC", "mine.yaml, line 2: the key `model`"),
        ("model: PPO".encode("utf-16"), "UTF-8"),
    ],
    ids=range(3),
)
def test_every_command_checks_its_config(refusal, command, content, text):
    Path("mine.yaml").write_bytes(content)
    assert text in refusal(f"{command} --config mine.yaml")


@pytest.mark.parametrize("command", ["fit", "play", "solve"])
def test_every_command_checks_the_values_of_its_flags(refusal, command):
    assert "--data.env_kwargs, line 1: it is nested" in refusal(f"{command} --data.env_kwargs", f"{{a: {DEEP}}}")
    assert "given twice" in refusal(command, "--data.env_kwargs={a: 1, a: 2}")
