"""Gymnasium spaces: their leaves, the tensors that hold them, and their plain description."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces.conversion import BadValue, parts_of

type Space = spaces.Space[Any]

type Tree = Any
"""A tensor, or dicts and tuples of tensors nested as their space is."""

LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf(NamedTuple):
    """One array of an observation, or of an action."""

    path: tuple[Any, ...]
    """The keys and indices that lead to it from the whole observation."""
    space: Space
    shape: tuple[int, ...]
    kind: str = "observation"

    @property
    def name(self) -> str:
        return self.kind + "".join(f"[{key!r}]" for key in self.path)

    def of(self, tree: Any) -> Any:
        """This leaf's part of `tree`."""
        try:
            for key in self.path:
                tree = tree[key]
        except KeyError, IndexError, TypeError:
            raise BadValue(f"{self.name} is in the {self.kind} space but not in the data.") from None
        return tree


def leaves(space: Space, path: tuple[Any, ...] = (), kind: str = "observation") -> list[Leaf]:
    """The arrays of a space, depth first. Its `kind` is "observation" or "action"."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [leaf for key, part in parts_of(space).items() for leaf in leaves(part, (*path, key), kind)]
    leaf = Leaf(path, space, space.shape or (), kind)
    if not isinstance(space, LEAF_SPACES):
        raise InputError(
            f"The {kind} space {space}{f' of {leaf.name}' * bool(path)} is not supported. Use a wrapper to turn it "
            "into Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of these."
        )
    return [leaf]


def is_supported(space: Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(is_supported, parts_of(space).values()))
    return isinstance(space, LEAF_SPACES)


def nest(space: Space, values: Iterable[Any]) -> Tree:
    """Arrange one value for each of `leaves(space)` in the space's structure."""
    remaining: Iterator[Any] = iter(values)
    if space.shape is not None:
        return next(remaining)
    if isinstance(space, spaces.Dict):
        return {key: nest(part, remaining) for key, part in space.items()}
    assert isinstance(space, spaces.Tuple)
    return tuple(nest(part, remaining) for part in space)


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each tensor of `tree` and its counterparts in `others`. Other values stay."""
    if isinstance(tree, Tensor):
        return function(tree, *others)
    if isinstance(tree, dict):
        return {key: tree_map(function, part, *(o[key] for o in others)) for key, part in tree.items()}
    if isinstance(tree, tuple):
        parts = [tree_map(function, part, *(o[i] for o in others)) for i, part in enumerate(tree)]
        return tuple(parts) if type(tree) is tuple else type(tree)(*parts)
    return tree


def tensors_of(tree: Tree) -> list[Tensor]:
    """Its tensors, depth first."""
    found: list[Tensor] = []
    tree_map(found.append, tree)
    return found


def own_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy."""
    return tensor.clone(memory_format=torch.contiguous_format)


GPU_CHUNK_FACTOR = 16
"""A chunk that fits a processor's caches would leave most of a GPU idle."""


def in_chunks(function: Callable[[Tree], Tree], batch: Tree, max_elements: int = 2**21) -> Tree:
    """Apply `function` to a few rows of `batch` at a time, which bounds the memory it takes.

    The last chunk overlaps the one before, so that all have one shape and share a compiled graph.
    """
    tensors = tensors_of(batch)
    total = len(tensors[0])
    fitting = min(4096, max_elements * total // sum(tensor.numel() for tensor in tensors))
    count = math.ceil(total / max(1, fitting * (GPU_CHUNK_FACTOR if tensors[0].is_cuda else 1)))
    if count <= 1:
        return function(batch)
    rows = math.ceil(total / count)
    starts = range(0, total, rows)
    parts = [function(tree_map(itemgetter(slice(end - rows, end)), batch)) for end in (*starts[1:], total)]
    parts[-1] = tree_map(itemgetter(slice(starts[-1] - total, None)), parts[-1])
    return tree_map(lambda *pieces: torch.cat(pieces), *parts)


def is_float(space: Space) -> bool:
    return space.dtype is not None and space.dtype.kind == "f"


def storage_dtype(space: Space, float_dtype: torch.dtype) -> torch.dtype:
    """How a leaf is stored: floats as the model's, bytes as bytes and other integers as int64."""
    if is_float(space):
        return float_dtype
    return torch.uint8 if isinstance(space, spaces.Box) and space.dtype == np.uint8 else torch.int64


def categories(space: Space) -> tuple[list[int], list[int]]:
    """The number of choices and the first value of each discrete component of a space."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)], [int(space.start)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist(), space.start.ravel().tolist()
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = [categories(part) for part in parts_of(space).values()]
        return [size for sizes, _ in parts for size in sizes], [start for _, starts in parts for start in starts]
    if isinstance(space, spaces.MultiBinary):
        bits = int(np.prod(space.shape))
        return [2] * bits, [0] * bits
    return [], []


def describe(space: Space) -> dict[str, Any]:
    """`space` as plain data; `restore` is the inverse."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, describe(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe(part) for part in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    dtype = str(space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        kind, n = ("Discrete", space.n) if isinstance(space, spaces.Discrete) else ("MultiDiscrete", space.nvec)
        return {"type": kind, "n": np.asarray(n).tolist(), "start": np.asarray(space.start).tolist(), "dtype": dtype}
    assert isinstance(space, spaces.Box)
    low, high = (b.flat[0].item() if np.unique(b).size == 1 else b.tolist() for b in (space.low, space.high))
    return {"type": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": dtype}


def restore(description: Mapping[str, Any]) -> Space:
    match description:
        case {"type": "Dict", "parts": parts}:
            return spaces.Dict([(key, restore(part)) for key, part in parts])
        case {"type": "Tuple", "parts": parts}:
            return spaces.Tuple([restore(part) for part in parts])
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Discrete" | "MultiDiscrete" as kind, "n": n, "start": start, "dtype": dtype}:
            return (spaces.Discrete if kind == "Discrete" else spaces.MultiDiscrete)(n, start=start, dtype=dtype)
        case {"type": "Box", "low": low, "high": high, "shape": shape, "dtype": dtype}:
            return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
    raise InputError(f"{description!r} does not describe a space.")


def same_layout(first: Space, second: Space) -> bool:
    """Whether one network can read both observation spaces: only the bounds of a Box may differ."""
    return [*map(_layout, leaves(first))] == [*map(_layout, leaves(second))]


def _layout(leaf: Leaf) -> tuple[Any, ...]:
    return leaf.path, leaf.shape, storage_dtype(leaf.space, torch.float32), categories(leaf.space)
