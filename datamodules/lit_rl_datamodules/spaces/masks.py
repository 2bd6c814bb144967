"""Action masks in their several conventions, brought to one: a flag for each choice, true where legal."""

import math
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from lit_rl_datamodules.spaces import Space, categories
from lit_rl_datamodules.spaces.conversion import BadValue, as_array, parts_of

MASK_KEY = "action_mask"


class MaskFormat:
    """The flags of one action space, in the order of its codec's `choices`.

    Its methods take NumPy arrays or tensors, single or batched.
    """

    def __init__(self, action_space: Space) -> None:
        sizes, _ = categories(action_space)
        self.width = sum(sizes)
        """The number of flags, which is 0 for a Box."""
        self._space, self._sizes = action_space, sizes
        self._components = list(pairwise(accumulate(sizes, initial=0)))
        self._binary = isinstance(action_space, spaces.MultiBinary)
        # Gymnasium gives a MultiDiscrete mask as a tuple with one array for each component.
        self._in_parts = isinstance(action_space, spaces.MultiDiscrete)
        inside = parts_of(action_space) if isinstance(action_space, spaces.Dict | spaces.Tuple) else {}
        self._nested = {key: MaskFormat(part) for key, part in inside.items()}

    def is_in(self, space: Space) -> bool:
        """Whether the observations of `space` hold the mask."""
        return self.width > 0 and isinstance(space, spaces.Dict) and MASK_KEY in space.spaces

    def write(self, mask: Any, out: Any) -> None:
        """Fill the flags `out`, of shape [..., width], from an environment's or a user's mask."""
        if type(mask) is np.ndarray is type(out) and mask.shape == out.shape and mask.dtype.kind in "biu":
            out[...] = mask  # the commonest case, which runs for every single step
            return
        if self._nested and isinstance(mask, Mapping | tuple | list) and not _is_flat(mask, self.width):
            self._write_nested(mask, out)
            return
        batch = tuple(out.shape[:-1])
        if self._in_parts and isinstance(mask, tuple):
            rows = [_rows(part, out) for part in _flattened(mask)]
            if len(rows) > 1 and [row.shape[-1] for row in rows] != self._sizes:
                raise BadValue(f"The action mask's parts have other sizes than those of {self._space}.")
            mask = torch.cat(rows, -1) if isinstance(out, torch.Tensor) else np.concatenate(rows, -1)
        mask = _rows(mask, out)
        if mask.shape[-1] == self.width:
            out[...] = mask != 0
        elif self._binary and 2 * mask.shape[-1] == self.width:  # 0 = off, 1 = on, 2 = free
            if type(mask) is np.ndarray and ((mask != 0) & (mask != 1) & (mask != 2)).any():
                raise BadValue(f"An action mask with one entry for each bit takes 0, 1 and 2, not {mask}.")
            out[..., 0::2] = mask != 1
            out[..., 1::2] = mask != 0
        else:
            raise BadValue(
                f"The action mask has {mask.shape[-1]} entries for each of {math.prod(batch)} observation(s), "
                f"but {self._space} needs {self.width}."
            )

    def _write_nested(self, mask: Any, out: Any) -> None:
        """For a mask that is nested as mixed actions are. A part that is None or absent allows all of its choices."""
        given = dict(mask if isinstance(mask, Mapping) else enumerate(mask))
        if not isinstance(mask, Mapping) and (isinstance(self._space, spaces.Dict) or len(mask) != len(self._nested)):
            raise BadValue(f"The action mask must be nested as {self._space} is, or list all {self.width} flags.")
        start = 0
        for key, part in self._nested.items():
            own, flags = given.pop(key, None), out[..., start : start + part.width]
            present = given.pop(f"_{key}", None)  # by which a vector environment's `info` says which rows gave it
            if own is None or (getattr(own, "dtype", None) == np.dtype(object) and all(row is None for row in own)):
                flags[...] = True
            elif not part.width:
                raise BadValue(f"The action mask has flags for {key!r}, which has no discrete choices.")
            elif getattr(own, "dtype", None) == np.dtype(object) and out.ndim > 1:
                for row, each in zip(flags, own, strict=True):
                    part.write(np.ones(part.width, bool) if each is None else each, row)
            else:
                part.write(own, flags)
                if present is not None:
                    flags[~np.asarray(present)] = True
            start += part.width
        if given:
            raise BadValue(f"The action mask has the key {next(iter(given))!r}, which {self._space} lacks.")

    def stuck(self, flags: Any) -> Any:
        """For each row of `flags`, whether some component of the action has no legal choice."""
        result = False
        for start, end in self._components:
            result = result | ~flags[..., start:end].any(-1)
        return result


def _is_flat(mask: Any, width: int) -> bool:
    """Whether a list holds the flags themselves, or rows of them, and not the masks of an action's parts."""
    if not isinstance(mask, list) or not mask:
        return False
    rows = mask if isinstance(mask[0], list) else [mask]
    return all(isinstance(row, list) and len(row) == width and np.isscalar(row[0]) for row in rows)


def _flattened(parts: Any) -> list[Any]:
    return [leaf for part in parts for leaf in _flattened(part)] if isinstance(parts, tuple) else [parts]


def _rows(mask: Any, out: Any) -> Any:
    """`mask` as the same kind of array as `out`, with one flat row for each of its rows."""
    if not (isinstance(mask, torch.Tensor) and isinstance(out, torch.Tensor)):
        mask = _on_host(mask)
    if isinstance(out, torch.Tensor):
        mask = torch.as_tensor(mask, device=out.device)
    if out.ndim > 1 and len(out) > 1 and tuple(mask.shape[:1]) != (len(out),):
        raise BadValue(f"An action mask of shape {tuple(mask.shape)} does not fit {len(out)} observations.")
    return mask.reshape(*out.shape[:-1], -1)


def _on_host(mask: Any) -> Any:
    array = as_array(mask, "The action mask")
    if array.dtype.kind != "f":
        return array
    # A mask that is added to logits has 0 where an action is legal, so it would mean its opposite.
    if not (np.isfinite(array) & (array >= 0)).all():
        raise BadValue("The action mask holds NaN, infinity or a negative number. Use 1 for legal and 0 for illegal.")
    return array.astype(np.float32)
