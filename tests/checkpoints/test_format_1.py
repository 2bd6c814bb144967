"""What a released lit_rl has saved opens whole, and goes on."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import lit_rl
from helpers import trainer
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


def test_every_algorithm_and_bundled_task_has_a_checkpoint():
    import gymnasium

    import lit_rl_envs  # noqa: F401

    headers = [torch.load(path, weights_only=True)["lit_rl"] for path in CHECKPOINTS]
    assert {header["algorithm"] for header in headers} == {"PPO", "DQN", "DDPG", "TD3", "SAC", "POMO"}
    assert {header["task"] for header in headers} >= {key for key in gymnasium.registry if key.startswith("lit_rl/")}


def test_a_trial_log_opens_and_goes_on():
    log = shutil.copy(FIXTURES / "trials.jsonl", "trials.jsonl")
    logged = [json.loads(line) for line in Path(log).read_text().splitlines()[1:]]
    search = lit_rl.tune(bowl, SEARCH_SPACE, trials=24, log=log, resume=True)
    assert [trial._asdict() for trial in search.trials[:20]] == logged
    assert len(search.trials) == 24
