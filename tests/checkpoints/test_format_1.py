"""What a released lit_rl has saved opens whole, and goes on."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import lit_rl
from helpers import same, small, trainer
from toys import SEARCH_SPACE, bowl

FIXTURES = Path(__file__).parents[1] / "format_1"
CHECKPOINTS = sorted(FIXTURES.glob("*.ckpt"))


@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: path.stem)
def test_a_checkpoint_acts_and_goes_on(path, messages):
    model, saved = lit_rl.load(path), torch.load(path, weights_only=True)
    assert type(model).__name__ == saved["lit_rl"]["algorithm"]
    assert torch.allclose(model.predict(saved["expected"]["observation"]), saved["expected"]["action"], atol=1e-5)
    longer = lit_rl.load(path, **{model.budget.argument: 128})
    trainer().fit(longer, lit_rl.EnvDataModule.load_from_checkpoint(path), ckpt_path=path)
    assert longer.budget.spent >= 128
    assert longer.global_step > saved["global_step"] > 0
    assert "New episodes begin" not in messages.text


@pytest.mark.parametrize(("cls", "name"), [(lit_rl.DQN, "dqn"), (lit_rl.PPO, "bytes"), (lit_rl.SAC, "pendulum")])
def test_a_run_saved_under_earlier_defaults_keeps_them_unless_the_user_says_otherwise(cls, name):
    former = {key: each.former for key, each in cls.declared.items() if each.former is not None}
    data, path = lit_rl.EnvDataModule.load_from_checkpoint(FIXTURES / f"{name}.ckpt"), "old.ckpt"
    settings = {key: value for key, value in small(cls).arguments.items() if key in ("learning_starts", "n_epochs")}
    settings |= {"compile": False}
    torch.manual_seed(0)
    trainer(max_steps=2).fit(first := cls(total_timesteps=64, **settings, **former), data)
    first.trainer.save_checkpoint(path)
    old = torch.load(path)
    for added in ("bounds_coef", "exploration_steps"):
        old["hyper_parameters"].pop(added, None)
    torch.save(old, path)
    assert lit_rl.load(path).arguments.items() >= former.items()
    spelled_out, by_default = (cls(total_timesteps=2100, **settings, **given) for given in (former, {}))
    for model in (spelled_out, by_default):
        trainer(max_steps=6).fit(model, data, ckpt_path=path)
    assert same(spelled_out, by_default)
    assert by_default.arguments == spelled_out.arguments
    chosen = cls(learning_rate=cls.declared["learning_rate"].default, **settings)
    trainer(max_steps=6).fit(chosen, data, ckpt_path=path)
    assert chosen.arguments["learning_rate"] != former["learning_rate"]


def test_every_algorithm_and_bundled_task_has_a_checkpoint():
    import gymnasium

    import lit_rl_envs  # noqa: F401

    headers = [torch.load(path, weights_only=True)["lit_rl"] for path in CHECKPOINTS]
    assert {header["algorithm"] for header in headers} == {"PPO", "DQN", "DDPG", "TD3", "SAC", "POMO"}
    assert {header["task"] for header in headers} >= {key for key in gymnasium.registry if key.startswith("lit_rl/")}


def test_a_trial_log_opens_and_goes_on():
    log = shutil.copy(FIXTURES / "trials.jsonl", "trials.jsonl")
    logged = [json.loads(line) for line in Path(log).read_text().splitlines()[1:]]
    search = lit_rl.tune(bowl, SEARCH_SPACE, trials=22, log=log, resume=True)
    assert [trial._asdict() for trial in search.trials[:20]] == logged
    assert len(search.trials) == 22
