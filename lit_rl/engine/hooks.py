"""Whether a user's code wants to see the stages of an update, which then cannot be hidden in a compiled graph."""

from lightning import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_rl import internals


def watch_backward(trainer: Trainer) -> bool:
    """Whether a hook of Lightning's or PyTorch's runs around or inside the backward pass."""
    return (
        _overrides(trainer, "on_before_backward", "on_after_backward")
        or is_overridden("backward", trainer.lightning_module)
        or internals.has_backward_hooks(trainer.lightning_module)
    )


def watch_step(trainer: Trainer) -> bool:
    """Whether a hook of Lightning's or PyTorch's runs around an optimiser's step."""
    return _overrides(trainer, "on_before_optimizer_step") or any(map(internals.has_step_hooks, trainer.optimizers))


def _overrides(trainer: Trainer, *hooks: str) -> bool:
    owners = [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]
    return any(is_overridden(hook, owner) for hook in hooks for owner in owners)
