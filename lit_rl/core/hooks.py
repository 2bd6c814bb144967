"""Methods that are for the Trainer to call."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from lit_rl_datamodules import InputError


def inside_fit[F: Callable[..., None]](learn: F) -> F:
    """Say how to train when `learn` is called as in Stable-Baselines3, where it starts the run."""

    @wraps(learn)
    def checked(model: Any, *args: Any, **kwargs: Any) -> None:
        if not model.updates:
            raise InputError(
                "`learn` makes one cycle's updates, inside `fit`. Train with "
                f"`Trainer().fit({type(model).__name__}({model.budget.argument}=...), EnvDataModule(...))`."
            )
        learn(model, *args, **kwargs)

    return cast(F, checked)
