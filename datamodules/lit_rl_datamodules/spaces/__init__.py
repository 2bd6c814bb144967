"""Gymnasium spaces, and the tensors that hold their members."""

from lit_rl_datamodules.spaces.structure import (
    LEAF_SPACES,
    Leaf,
    Space,
    Tree,
    categories,
    describe,
    in_chunks,
    is_float,
    leaves,
    nest,
    own_copy,
    restore,
    same_layout,
    storage_dtype,
    tensors_of,
    tree_map,
)

__all__ = [
    "LEAF_SPACES",
    "Leaf",
    "Space",
    "Tree",
    "categories",
    "describe",
    "in_chunks",
    "is_float",
    "leaves",
    "nest",
    "own_copy",
    "restore",
    "same_layout",
    "storage_dtype",
    "tensors_of",
    "tree_map",
]
