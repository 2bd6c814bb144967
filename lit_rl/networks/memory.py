"""Memory: a recurrent cell after an encoder, and the policy that carries its state from step to step."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl import internals
from lit_rl.networks.cells import UNROLLED
from lit_rl.networks.heads import Head
from lit_rl.networks.layers import built_in
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import InputError
from lit_rl_datamodules.collection.state import History, State, on_steps
from lit_rl_datamodules.spaces import Tree, in_chunks, tensors_of, tree_map

CELLS: dict[str, type[nn.Module]] = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}


def cell_named(given: Any) -> Any:
    """The class that "lstm" or "gru" stands for, in any letter case. Other values pass through."""
    return CELLS.get(given.lower(), given) if isinstance(given, str) else given


@built_in
class Memory(nn.Module):
    """Maps a `History` to [B, n_features]: each observation's own features, then what the cell recalls with it.

    The cell stays out of mixed precision, whose rounding would add up over an episode.

    Args:
        encoder: From observations to [B, n_inputs].
        cell: Called as `cell(features, state)`. It returns the next state: a tensor, or a tuple that begins with its
            output. States start from zeros.
        n_inputs: The number of the encoder's features.
        size: The width of the state, if the cell cannot start without one.
    """

    anchor: Tensor

    def __init__(self, encoder: nn.Module, cell: nn.Module, n_inputs: int, size: int) -> None:
        super().__init__()
        self.encoder, self.cell = encoder, cell
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows the device and the dtype
        first = _first_state(cell, n_inputs, size)
        self._kind: Any = None if isinstance(first, Tensor) else type(first)
        """The type of the cell's state, if it is a tuple."""
        self.shapes = [part.shape[1:] for part in tensors_of(first)]
        """Of one row of each tensor in the carry, which is always a tuple."""
        self.n_features = n_inputs + self.shapes[0][0]

    def zero_carry(self, rows: int) -> tuple[Tensor, ...]:
        return tuple(self.anchor.new_zeros(rows, *shape) for shape in self.shapes)

    def step(self, observation: Tree, carry: Tree) -> tuple[Tensor, Tree]:
        """The [N, n_features] of one step of `N` episodes, and the next step's carry."""
        features = self._encode(observation)
        carry = self._advance(features, carry)
        return torch.cat([features, carry[0]], 1), carry

    def forward(self, history: History) -> Tensor:
        features = self._encode(history.observation)
        features = torch.cat([features, self._unroll(features, history, outputs_only=True)[0]], 1)
        return features if history.picks is None else features.index_select(0, history.picks)

    @torch.no_grad()
    def carries(self, history: History) -> tuple[Tensor, ...]:
        """The [T * S, ...] carry that each step hands on."""
        return self._unroll(in_chunks(self._encode, history.observation), history, outputs_only=False)

    def _encode(self, observation: Tree) -> Tensor:
        features: Tensor = self.encoder(observation).to(self.anchor.dtype)
        return features

    def _advance(self, features: Tensor, carry: Tree) -> tuple[Tensor, ...]:
        with torch.autocast(features.device.type, enabled=False):
            if self._kind is None:
                return (self.cell(features, carry[0]),)
            return tuple(self.cell(features, carry if self._kind is tuple else self._kind(*carry)))

    def _unroll(self, features: Tensor, history: History, outputs_only: bool) -> tuple[Tensor, ...]:
        """The [T * S, ...] states after each step. With `outputs_only`, all but the first tensor may be left out."""
        features = features.unflatten(0, (history.length, -1))
        count = features.shape[1]
        carry = tree_map(lambda part: part[:count], history.carry) or self.zero_carry(count)
        starts = history.starts.view(history.length, count)
        if history.length > 1 and self.has_fast_cell:
            with torch.autocast(features.device.type, enabled=False):
                states = UNROLLED[type(self.cell)](self.cell, features, (~starts).to(features.dtype)[..., None], *carry)
            return tuple(part.flatten(0, 1) for part in states)
        steps = []
        for inputs, start in zip(features.unbind(), starts.unbind(), strict=True):
            carry = self._advance(inputs, cleared(carry, start))
            steps.append(carry[:1] if outputs_only else carry)
        return tuple(torch.cat(parts) for parts in zip(*steps, strict=True))

    @property
    def has_fast_cell(self) -> bool:
        """Whether whole sequences can be computed without calling the cell."""
        return type(self.cell) in UNROLLED and bool(self.cell.bias) and not internals.has_forward_hooks(self.cell)


def cleared(carry: Tree, starts: Tensor) -> Tree:
    """An [N, ...] carry with zeros in the rows where an episode [N] `starts`."""
    return tree_map(lambda part: torch.where(starts.view(-1, *[1] * (part.ndim - 1)), 0, part), carry)


def _first_state(cell: Callable[..., Any], n_inputs: int, size: int) -> Tree:
    """Try a cell on two rows, to learn the form of its state."""
    if not isinstance(cell, nn.Module) or isinstance(cell, nn.RNNBase):
        raise InputError(
            f"`recurrent` must make a module that takes one step, such as torch.nn.GRUCell, not {type(cell).__name__}."
        )
    taken = [*inspect.signature(cell.forward).parameters.values()]
    needs_state = len(taken) > 1 and taken[1].default is inspect.Parameter.empty
    features = torch.zeros(2, n_inputs)
    try:
        with torch.no_grad():
            state = cell.eval()(features, *[torch.zeros(2, size)] * needs_state)
            again = cell(features, state)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"`recurrent` must make a cell that is called as `cell(features, state)` and returns the next state: "
            f"{error}. If its state is not one [batch, {size}] tensor, give `state` the default None."
        ) from error
    parts = [*state] if isinstance(state, tuple) else [state]
    fits = parts and all(isinstance(p, Tensor) and p.is_floating_point() and p.shape[:1] == (2,) for p in parts)
    if not fits or parts[0].ndim != 2 or [p.shape for p in parts] != [p.shape for p in tensors_of(again)]:
        raise InputError(
            "`recurrent` must make a cell that returns its [batch, size] output, or a tuple of that and further "
            "[batch, ...] floats whose shapes never change."
        )
    return state


@built_in
class RecurrentPolicy[H: Head](Policy[H]):
    """A policy whose encoder is a `Memory`."""

    encoder: Memory

    def zero_carry(self, rows: int) -> Tree:
        return self.encoder.zero_carry(rows)

    def outputs(self, encoding: Tree, observation: History, mask: Tensor | None) -> Tensor:
        outputs: Tensor = self.actor(self.encoder(on_steps(self.normalizer, observation)))
        return outputs

    def recall(self, observation: Tree, mask: Tensor | None, state: State) -> tuple[Tensor, State]:
        features, carry = self.encoder.step(self.normalizer(observation), state.carry)
        return self.actor(features), State(state.encoding, carry)
