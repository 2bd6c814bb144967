"""What to write in place of an argument that an algorithm lacks, chiefly for those who know other libraries."""

import difflib
from collections.abc import Collection

_RENAMED = {
    **dict.fromkeys(("lr", "learning-rate", "alpha"), "learning_rate"),
    **dict.fromkeys(("n_timesteps", "timesteps", "total_steps", "steps", "max_steps"), "total_timesteps"),
    **{"discount": "gamma", "epochs": "n_epochs", "lam": "gae_lambda", "optimizer_class": "optimizer"},
    **{
        "features_extractor_class": "encoder",
        "replay_buffer_class": "hindsight",
        "normalize": "normalize_observations",
    },
}
_ELSEWHERE = {
    "policy": "Leave it out: the observation space picks the network",
    "policy_kwargs": "Give its keys directly, as in `{model}net_arch`",
    "env": "Write `{data}env`",
    "n_envs": "Write `{data}num_envs`",
    "num_envs": "Write `{data}num_envs`",
    "seed": "Use `seed_everything`",
    "device": "Write `{trainer}accelerator`",
    "verbose": "Leave it out, or write `{trainer}enable_progress_bar`",
    "tensorboard_log": "Leave it out: TensorBoard's files are in the run's folder",
}
IN_PYTHON = {"model": "", "data": "EnvDataModule's ", "trainer": "the Trainer's "}
AS_FLAGS = {"model": "--model.", "data": "--data.", "trainer": "--trainer."}
"""How the arguments of each part are spelled."""


def instead_of(name: str, known: Collection[str], spelling: dict[str, str]) -> str:
    """A sentence for an argument that is none of the `known` ones, or nothing if no guess is likely."""
    if name in _ELSEWHERE:
        sentence = _ELSEWHERE[name].format(**spelling)
        return f"{sentence if spelling is AS_FLAGS else sentence.replace('`', '')}."
    totals = [each for each in known if each.startswith("total_")]
    meant = _RENAMED.get(name.lower(), name.lower())
    close = difflib.get_close_matches(meant, known, 1, 0.8) or (totals if meant == "total_timesteps" else [])
    return f"Write `{spelling['model']}{close[0]}`." if close else ""
