"""PyTorch's LSTM and GRU cells over whole sequences, in which episodes may begin at any step.

`nn.LSTM` cannot clear its state in the middle of a sequence. A loop over the cell takes several times as long as the
loops here, and the compiler would spend minutes on its copies. These loops are operators that the compiler leaves
closed, and all that does not depend on the step before is computed outside them, for all steps at once.

Tensors are [T, S, ...] for `S` sequences of `T` steps, and `keep` is [T, S, 1], with 0 where an episode begins.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_rl_datamodules.support.arrays import writable


def _library(tensor: Tensor) -> Any:
    """The module whose functions take what `writable` returns. The loops keep to those that both have."""
    return np if tensor.is_cpu else torch


def _earlier(first: Tensor, states: Tensor, keep: Tensor) -> Tensor:
    """What each step starts from."""
    return torch.cat([first[None], states[:-1]]) * keep


def _halved_sigmoids(weight: Tensor, size: int, tanh_gate: int) -> Tensor:
    """A factor for each of the gates' inputs. As sigmoid(x) = 1/2 + tanh(x/2)/2, one tanh then serves all gates."""
    factor = weight.new_full((len(weight),), 0.5)
    factor[tanh_gate * size : (tanh_gate + 1) * size] = 1
    return factor


def _empty_results(inputs: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Two tensors with a state for each step, and one with its gates."""
    shape = len(inputs), *hidden.shape
    return inputs.new_empty(shape), inputs.new_empty(shape), inputs.new_empty(inputs.shape)


# LSTM. Its gates are input, forget, candidate and output.


@torch.library.custom_op("lit_rl::lstm", mutates_args=())
def _lstm(inputs: Tensor, weight: Tensor, keep: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From the inputs' share of the gates to the hidden states, the cell states and the gates."""
    xp, (outputs, cells, gates) = _library(inputs), _empty_results(inputs, hidden)
    factor = _halved_sigmoids(weight, hidden.shape[1], 2)
    torch.mul(inputs, factor, out=gates)
    columns, kept, product = (
        (weight.T * factor).contiguous(),
        hidden.new_empty(hidden.shape),
        inputs.new_empty(inputs.shape[1:]),
    )
    h, c, before, added, scale, shift = map(
        writable, (hidden.detach(), cell.detach(), kept, product, factor, 1 - factor)
    )
    for goes_on, h_now, c_now, row, i, f, g, o in zip(
        *map(writable, (keep.detach(), outputs, cells, gates, *gates.chunk(4, 2))), strict=True
    ):
        xp.multiply(h, goes_on, out=before)
        torch.mm(kept, columns, out=product)  # NumPy's product would wake its threads, which compete with PyTorch's
        row += added
        xp.tanh(row, out=row)
        row *= scale
        row += shift
        c = xp.add(f * c * goes_on, i * g, out=c_now)
        h = xp.multiply(o, xp.tanh(c), out=h_now)
    return outputs, cells, gates


@torch.library.custom_op("lit_rl::lstm_back", mutates_args=())
def _lstm_back(grad: Tensor, slopes: Tensor, to_cell: Tensor, forget: Tensor, weight: Tensor, keep: Tensor) -> Tensor:
    """The gradient of the gates' inputs, given their [T, S, 4, H] `slopes` in the cell and the hidden state."""
    xp, result = _library(grad), slopes.new_empty(slopes.shape)
    product = grad.new_zeros(grad.shape[1:])
    from_later, of_cell, rows = writable(product), writable(torch.zeros_like(product)), result.flatten(2).unbind()
    given = grad, to_cell, forget, keep, slopes[:, :, :3], slopes[:, :, 3], result[:, :, :3], result[:, :, 3]
    steps = zip(rows, *(writable(tensor.detach()) for tensor in given), strict=True)
    for row, own, into_cell, carried, goes_on, of_three, of_last, three, last in reversed([*steps]):
        of_hidden = own + from_later
        of_cell += of_hidden * into_cell
        xp.multiply(of_cell[:, None], of_three, out=three)
        xp.multiply(of_hidden, of_last, out=last)
        of_cell *= carried
        torch.mm(row, weight, out=product)
        from_later *= goes_on
    return result


def _lstm_gradients(context: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    weight, keep, hidden, cell, outputs, cells, gates = context.saved_tensors
    (i, f, g, o), squashed, before = gates.chunk(4, 2), cells.tanh(), _earlier(cell, cells, keep)
    slopes = torch.stack([g * i * (1 - i), before * f * (1 - f), i * (1 - g * g), squashed * o * (1 - o)], 2)
    of_gates = _lstm_back(grad, slopes, o * (1 - squashed * squashed), f * keep, weight, keep).flatten(2)
    return of_gates, of_gates.flatten(0, 1).T @ _earlier(hidden, outputs, keep).flatten(0, 1), None, None, None


# GRU. Its gates are reset, update and candidate.


@torch.library.custom_op("lit_rl::gru", mutates_args=())
def _gru(inputs: Tensor, weight: Tensor, bias: Tensor, keep: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From the inputs' share of the gates to the states, the states' share of the candidate, and the gates."""
    xp, size, (outputs, shares, gates) = (
        _library(inputs),
        hidden.shape[1],
        _empty_results(inputs, hidden),
    )
    factor = _halved_sigmoids(weight, size, 2)
    torch.mul(inputs, factor, out=gates)
    columns, offset = (weight.T * factor).contiguous(), bias * factor
    kept, product = hidden.new_empty(hidden.shape), inputs.new_empty(inputs.shape[1:])
    h, before, of_both, of_candidate = map(writable, (hidden.detach(), kept, *product.split(2 * size, 1)))
    for goes_on, h_now, share, both, r, z, n in zip(
        *map(writable, (keep.detach(), outputs, shares, gates[..., : 2 * size], *gates.chunk(3, 2))), strict=True
    ):
        xp.multiply(h, goes_on, out=before)
        torch.addmm(offset, kept, columns, out=product)
        both[...] = 0.5 + 0.5 * xp.tanh(both + of_both)
        share[...] = of_candidate
        xp.tanh(n + r * share, out=n)
        h = xp.add(n, z * (before - n), out=h_now)
    return outputs, shares, gates


@torch.library.custom_op("lit_rl::gru_back", mutates_args=())
def _gru_back(grad: Tensor, slopes: Tensor, update: Tensor, weight: Tensor, keep: Tensor) -> Tensor:
    """Each state's whole gradient, given the [T, S, 3, H] `slopes` of its share of the gates."""
    xp, result = _library(grad), grad.new_empty(grad.shape)
    product, row = grad.new_zeros(grad.shape[1:]), slopes.new_empty(slopes.shape[1:])
    from_later, by_gate, flat = writable(product), writable(row), row.flatten(1)
    steps = zip(*(writable(tensor.detach()) for tensor in (grad, slopes, update, keep, result)), strict=True)
    for own, slope, carried, goes_on, total in reversed([*steps]):
        xp.add(own, from_later, out=total)
        xp.multiply(total[:, None], slope, out=by_gate)
        torch.mm(flat, weight, out=product)
        from_later += total * carried
        from_later *= goes_on
    return result


def _gru_gradients(context: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    weight, _, keep, hidden, outputs, shares, gates = context.saved_tensors
    (r, z, n), before = gates.chunk(3, 2), _earlier(hidden, outputs, keep)
    candidate = (1 - z) * (1 - n * n)
    slopes = torch.stack([candidate * shares * r * (1 - r), (before - n) * z * (1 - z), candidate * r], 2)
    total = _gru_back(grad, slopes, z, weight, keep)
    by_gate = total[:, :, None] * slopes
    of_inputs, of_states = (
        torch.cat([by_gate[:, :, :2].flatten(2), total * candidate], 2),
        by_gate.flatten(2).flatten(0, 1),
    )
    return of_inputs, of_states.T @ before.flatten(0, 1), of_states.sum(0), None, None


def _keep_for_gradients(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    """Gradients flow back from the hidden states alone, and not into the state before the sequence."""
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[1:], *output)


# The compiler needs to know each operator's results without running it.
_lstm.register_fake(lambda inputs, weight, keep, hidden, cell: _empty_results(inputs, hidden))
_gru.register_fake(lambda inputs, weight, bias, keep, hidden: _empty_results(inputs, hidden))
_lstm_back.register_fake(lambda grad, slopes, *others: slopes.new_empty(slopes.shape))
_gru_back.register_fake(lambda grad, *others: grad.new_empty(grad.shape))
_lstm.register_autograd(_lstm_gradients, setup_context=_keep_for_gradients)
_gru.register_autograd(_gru_gradients, setup_context=_keep_for_gradients)


def _unroll_lstm(cell: nn.LSTMCell, features: Tensor, keep: Tensor, *carry: Tensor) -> tuple[Tensor, ...]:
    inputs = F.linear(features, cell.weight_ih, cell.bias_ih + cell.bias_hh)
    return tuple(_lstm(inputs, cell.weight_hh, keep, *carry)[:2])


def _unroll_gru(cell: nn.GRUCell, features: Tensor, keep: Tensor, *carry: Tensor) -> tuple[Tensor, ...]:
    return tuple(_gru(F.linear(features, cell.weight_ih, cell.bias_ih), cell.weight_hh, cell.bias_hh, keep, *carry)[:1])


UNROLLED: dict[type, Callable[..., tuple[Tensor, ...]]] = {nn.LSTMCell: _unroll_lstm, nn.GRUCell: _unroll_gru}
"""For a type of cell: from the cell, the features, `keep` and the first state's tensors to the states' tensors."""
