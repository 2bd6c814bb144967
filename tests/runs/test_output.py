"""All that a default run prints, read from a real process."""

import logging
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from lightning import Callback
from lightning.pytorch.callbacks import ModelSummary
from lightning.pytorch.utilities import rank_zero_info

from helpers import fit

NUMBER = r"-?[\d.]+"
BAR = r" *\d+%\|.*\| [\d.k]+/[\d.k]+ \[.*\] *"
HEADLINE = r"Training PPO \(9,155 parameters\) on {}, using cpu"


def run(*arguments):
    """The lines of stdout, and those of stderr other than the progress bar."""
    environment = {name: value for name, value in os.environ.items() if name != "PL_GLOBAL_SEED"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "JSONARGPARSE_DEPRECATION_WARNINGS": "all"}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), [line for line in done.stderr.splitlines() if not re.fullmatch(f"{BAR}| *", line)]


def check(lines, *patterns):
    assert len(lines) == len(patterns), lines
    assert all(map(re.fullmatch, patterns, lines, strict=True)), lines


def test_the_default_run_prints_only_what_it_does_and_found():
    out, err = run("-m", "lit_rl", "fit", "--model=PPO", "--data.env=CartPole-v1", "--model.total_timesteps=2048")
    folder = re.escape(str(Path("lightning_logs/version_0/checkpoints").resolve()))
    check(
        out,
        f"Finished at 2,048 steps, val/return {NUMBER}, train/return {NUMBER}",
        rf"best: {folder}.best\.ckpt \(val/return {NUMBER}\)",
        rf"last: {folder}.last\.ckpt",
    )
    check(err, "Seed set to 0", HEADLINE.format("CartPole-v1"))


@pytest.mark.slow
def test_a_users_own_warnings_show_to_the_very_end():
    code = """
        import warnings
        from gymnasium.envs.classic_control import CartPoleEnv

        class Late:
            def __del__(self):
                raise RuntimeError("at the end")

        class Own(CartPoleEnv):
            late = Late()

            def step(self, action):
                warnings.warn("the pole is loose")
                return super().step(action)
    """
    Path("pole.py").write_text(textwrap.dedent(code))
    flags = "--model PPO --data.env pole:Own --model.total_timesteps 1 --model.n_steps 8 --data.eval_episodes 0"
    err = "\n".join(run("-m", "lit_rl", "fit", *flags.split())[1])
    assert ("the pole is loose" in err, "RuntimeError: at the end" in err, "nanobind" in err) == (True, True, False)


@pytest.mark.slow
def test_the_quick_start_in_python_is_as_quiet_without_rich():
    code = """
        import lightning.pytorch.trainer.connectors.callback_connector as connector
        connector._RICH_AVAILABLE = False
        from lightning import Trainer
        import lit_rl

        trainer = Trainer()
        from lit_rl import PPO, EnvDataModule
        trainer.fit(PPO(total_timesteps=2048), EnvDataModule("CartPole-v1"))
        trainer.save_checkpoint("cartpole.ckpt")
        PPO.load_from_checkpoint("cartpole.ckpt").predict([0.0, 0.1, 0.0, -0.1])
    """
    out, err = run("-c", textwrap.dedent(code))
    assert out == []
    check(err, HEADLINE.format("CartPole-v1"))


def test_a_message_does_not_share_the_line_of_the_bar(capsys, monkeypatch):
    class Says(Callback):
        def on_train_batch_start(self, *args):
            rank_zero_info("a message")

    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [logging.StreamHandler()])
    fit(callbacks=Says(), enable_progress_bar=True)
    assert capsys.readouterr().err.splitlines().count("a message") == 2


def test_a_summary_that_the_user_has_set_up_stays(messages):
    fit(callbacks=ModelSummary(max_depth=2), enable_model_summary=True)
    assert "Trainable params" in messages.text
