"""Where a solver's weights and its task come from."""

from importlib.metadata import entry_points
from importlib.resources import files
from pathlib import Path
from typing import Any

from lit_rl.checkpoints.format import Checkpoint
from lit_rl_datamodules import EnvDataModule, InputError, TensorTask, checks
from lit_rl_datamodules.adapters.tensor import TensorEnvs
from lit_rl_datamodules.spaces.mixed import is_mixed


def pretrained(name: str) -> Path:
    """The checkpoint that comes with lit_rl, or with a plugin, under this name."""
    found = pretrained_files()
    return found[checks.choice("pretrained", str(name).lower(), *found)]


def pretrained_files() -> dict[str, Path]:
    folders = [Path(str(files(entry.value))) for entry in entry_points(group="lit_rl.pretrained")]
    return {path.stem.lower(): path for folder in folders for path in sorted(folder.glob("*.ckpt"))}


def saved_task(checkpoint: Checkpoint, data: dict[str, Any]) -> TensorTask:
    """The checkpoint's task, with the changes in `data`."""
    if unused := data.keys() - {"env", "env_kwargs", "wrappers"}:
        raise InputError(f"Solving has no use for `{min(unused)}`. It takes `env`, `env_kwargs` and `wrappers`.")
    saved, given = checkpoint.data_arguments.get("env_kwargs"), data.get("env_kwargs") or {}
    saved = saved if isinstance(saved, dict) else {}
    if "env_kwargs" in data:
        data = data | {"env_kwargs": saved | given}
    left_out = dict.fromkeys(("eval_env", "eval_env_kwargs", "train_wrappers"))
    datamodule = EnvDataModule.load_from_checkpoint(checkpoint.entries, **left_out, **data)
    envs = datamodule.factory.open(1, 0)
    envs.close()
    if not isinstance(envs, TensorEnvs):
        raise InputError(f"Solving needs a tensor task without wrappers, which {envs.name} is not.")
    if is_mixed(envs.action_space):
        raise InputError(f"Solving cannot take the mixed actions of {envs.name}. Use `play` or `model.agent()`.")
    for name in envs.task.generator_keywords:
        if name in given and given[name] != saved.get(name):
            raise InputError(
                f"`{name}` in `env_kwargs` only shapes generated instances. When solving, the files decide."
            )
    return envs.task
