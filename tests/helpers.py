"""Short runs, and ways to look inside them."""

import signal
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision

from lit_rl import A2C, DDPG, DQN, POMO, PPO, QRDQN, SAC, TD3, TQC, CrossQ, EnvDataModule
from lit_rl_datamodules import Collector
from lit_rl_datamodules.adapters.factory import EnvFactory
from toy_agents import Matches, Shifts
from toys import Bits, Encoder, Orders

RISING = {"kind": "linear", "start": 0.5, "end": 0.9}
SMALL_REPLAY = {"action_noise": {"kind": "ornstein-uhlenbeck", "sigma": 0.5}, "buffer_size": 40}
ALGORITHMS = {
    PPO: {"learning_rate": {"kind": "linear", "start": 1e-2}},
    DQN: {"train_freq": 3, "gradient_steps": 2, "target_update_interval": 10, "prioritized_replay": True, "n_steps": 3},
    DDPG: SMALL_REPLAY,
    TD3: SMALL_REPLAY | {"policy_delay": 3, "encoder": Encoder, "encoder_kwargs": {"noisy": True}},
    SAC: {"learning_rate": {"kind": "cosine", "start": 1e-2}, "prioritized_replay": True, "gamma": RISING},
    POMO: {"learning_rate": {"kind": "linear", "start": 1e-2, "warmup": 0.2}, "ent_coef": 0.01, "chunk_size": 3},
}
"""Every test of the Trainer's promises runs for each of these, with settings that give it much state to lose."""

VARIANTS = {
    A2C: {"learning_rate": {"kind": "linear", "start": 1e-2}, "n_steps": 1, "residual": True, "net_arch": [8]},
    QRDQN: {"target_update_interval": 10, "prioritized_replay": True, "dueling": True, "n_quantiles": 3},
    TQC: {"use_sde": True, "sde_sample_freq": 5, "n_quantiles": 4, "top_quantiles_to_drop_per_net": 1},
    CrossQ: {"renorm_warmup_steps": 40, "n_steps": 2},
}
"""Each shares most of its code with one above. They are in `FEATURES`, and take other tests only with `--variants`."""

FEATURES = {
    "sde-ppo": (PPO, "Pendulum-v1", {"use_sde": True, "sde_sample_freq": 3, "squash_output": True, "n_steps": 8}),
    "sde-a2c-tensor-task": (A2C, "lit_rl/Pendulum-v0", {"use_sde": True}),
    "sde-tqc": (TQC, "Pendulum-v1", {"use_sde": True, "sde_sample_freq": 5, "prioritized_replay": True}),
    "crossq": (CrossQ, "Pendulum-v1", {"renorm_warmup_steps": 15}),
    "discrete-sac-masks": (SAC, "Taxi-v4", {"prioritized_replay": True}),
    "hindsight-residual-sac": (SAC, Bits, {"hindsight": True, "residual": True, "n_steps": 2, "optimizer": "AdamW"}),
    "qrdqn-masks": (QRDQN, "Taxi-v4", {"dueling": True}),
    "lstm-mixed-actions-masks-ppo": (PPO, Orders, {"recurrent": "lstm", "recurrent_size": 4, "sequence_length": 6}),
    "groups-of-agents-sac": (SAC, Shifts, {"n_steps": 2}),
    "game-gru-ppo": (PPO, Matches, {"recurrent": "gru", "recurrent_size": 4}),
    "gru-sac": (SAC, "Pendulum-v1", {"recurrent": "gru", "recurrent_size": 4, "sequence_length": 4, "burn_in": 2}),
}
"""Optional features, each with an algorithm and an environment to try it on."""

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"the public instance files are not in {DATA}")
TINY = {"width": 8, "layers": 1, "heads": 2, "hidden": 8}

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def slow(*values):
    """A test's case that only `-m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def trainer(**kwargs):
    return Trainer(**QUIET | kwargs)


def scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=5))]}


def small(cls=PPO, **kwargs):
    """For POMO, `total_timesteps` stands for instances."""
    if issubclass(cls, POMO):
        kwargs.pop("normalize_rewards", None)
        total = kwargs.pop("total_timesteps", 64)
        return cls(**{"total_instances": total, "batch_size": 8, "attention": TINY} | kwargs)
    if issubclass(cls, A2C):
        return cls(**{"total_timesteps": 64, "n_steps": 4} | kwargs)
    own = {"learning_starts": 16, "buffer_size": 1000, "net_arch": [16], "train_freq": 1}
    if issubclass(cls, PPO):
        own = {"n_steps": 16, "n_epochs": 2}
    return cls(**{"total_timesteps": 64, "batch_size": 16} | own | kwargs)


def rich(cls, **kwargs):
    """A small model with its settings from `ALGORITHMS`."""
    own = next(filter(None, map((ALGORITHMS | VARIANTS).get, cls.__mro__)))
    both = {"total_timesteps": 128, "normalize_observations": True, "normalize_rewards": True}
    return small(cls, **both | own | kwargs)


def task(env="CartPole-v1", **kwargs):
    return EnvDataModule(env, **{"num_envs": 2, "eval_episodes": 0} | kwargs)


def task_for(cls, **kwargs):
    """Its episodes are short, and their length divides no cycle."""
    if issubclass(cls, POMO):
        return task("lit_rl/CVRP-v0", **{"num_envs": None, "env_kwargs": {"customers": 4, "capacity": 12}} | kwargs)
    env = "CartPole-v1" if issubclass(cls, PPO | A2C | DQN) else "Pendulum-v1"
    return task(env, **{"env_kwargs": {"max_episode_steps": 13}} | kwargs)


def featured(name, **kwargs):
    """A small model with one of `FEATURES`, and its task."""
    cls, env, settings = FEATURES[name]
    return small(cls, **{"normalize_observations": True} | settings | kwargs), task(env, eval_max_steps=5)


def fit(model=None, data=None, ckpt_path=None, **kwargs):
    model = model or small()
    trainer(**kwargs).fit(model, data or task(), ckpt_path=ckpt_path)
    return model


def saved(model=None, data=None, path="model.ckpt", **kwargs):
    fit(model := model or small(), data, **kwargs).trainer.save_checkpoint(path)
    return model, path


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def same(first, second):
    """Whether all weights and statistics are bit-identical."""
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b for a, b in pairs)


def collector(env, num_envs=2, num_workers=0):
    result = Collector(EnvFactory(env, None, []).open(num_envs, num_workers), torch.device("cpu"), torch.float32)
    result.reset(0)
    return result


def always(action, rows=2):
    return lambda: (torch.full((rows,), action),) * 2


class SaveEach(Callback):
    """Saves `<steps>.ckpt` after every cycle."""

    def __init__(self):
        self.paths = []

    def on_train_batch_end(self, trainer, module, *args):
        self.paths.append(f"{module.budget.spent}.ckpt")
        trainer.save_checkpoint(self.paths[-1], weights_only=False)


class Send(Callback):
    """Raises a signal as the cycle after `steps` steps begins."""

    def __init__(self, number, steps=32, times=1):
        self.number, self.steps, self.times = number, steps, times

    def on_train_batch_start(self, trainer, model, *args):
        while model.budget.spent >= self.steps and self.times:
            self.times -= 1
            signal.raise_signal(self.number)


class Batches(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.seen.append(batch)


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        self.params = params

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def series(self, name):
        return {step: row[name] for step, row in self.rows if name in row}
