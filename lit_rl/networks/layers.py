"""What can be known of any network's layers: whether they are built in or a user's own, and how wide they are."""

from torch import nn

from lit_rl import internals

BUILT_IN_TYPES: set[object] = {getattr(nn, name) for name in nn.modules.__all__}
"""PyTorch's stock layers, and the classes that are marked with `built_in`."""


def built_in[M: type[nn.Module]](cls: M) -> M:
    """Mark a class whose passes do nothing but PyTorch calls, and keep no state in Python objects.

    Such passes can be recorded once and replayed. A subclass may do anything, so it does not inherit the mark.
    """
    BUILT_IN_TYPES.add(cls)
    return cls


def is_built_in(network: nn.Module) -> bool:
    """Whether a network does nothing but its PyTorch calls. Of a user's own layers, that cannot be known."""
    return all(type(layer) in BUILT_IN_TYPES and not internals.has_forward_hooks(layer) for layer in network.modules())


def count_units(network: nn.Module) -> int:
    """About how many numbers its trained layers put out for one row. Each unit has one bias."""
    return sum(p.numel() for name, p in network.named_parameters() if p.requires_grad and name.endswith("bias"))
