"""The policy: a plain module from raw observations to actions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.networks.encoders import example
from lit_rl.networks.heads import Head
from lit_rl.networks.layers import is_built_in
from lit_rl.networks.lowering import Function, Lowered, lower
from lit_rl.networks.modes import evaluating
from lit_rl.networks.normalizers import ObservationNormalizer
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space, Tree, is_float, leaves, nest, tensors_of, tree_map
from lit_rl_datamodules.spaces.masks import MASK_KEY, MaskFormat
from lit_rl_datamodules.spaces.precision import check_precision, exact_dtype
from lit_rl_datamodules.spaces.values import has_fractions, value_checks
from lit_rl_datamodules.support.arrays import Array, like, on_host

_MAX_LOWERED_ROWS = 64
"""`predict` keeps a lowered network for each size of batch up to this."""


class Policy[H: Head](nn.Module):
    """Normaliser, encoder, actor and action head, in that order.

    Args:
        observation_space: What the policy reads.
        action_space: What it returns.
        normalizer: Raw observations to normalised ones.
        encoder: Normalised observations to features.
        actor: Features to the head's [B, n_inputs].
        head: The action distribution.
    """

    anchor: Tensor
    is_small = True
    """Whether the size of its layers tells how much work a row is."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        normalizer: ObservationNormalizer,
        encoder: nn.Module,
        actor: nn.Module,
        head: H,
    ) -> None:
        super().__init__()
        self.normalizer, self.encoder, self.actor, self.head = normalizer, encoder, actor, head
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows the device and the dtype
        self.needs_mask = False
        """Whether training used masks, so that illegal actions have meaningless logits."""
        self._without_gradients: Callable[[], Any] = torch.inference_mode if is_built_in(self) else torch.no_grad
        """Inference mode is faster, but a tensor that a user's layer caches in it could not be trained with."""
        self.use_spaces(observation_space, action_space)

    def use_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Check `predict`'s inputs against these."""
        self.observation_space, self.action_space = observation_space, action_space
        self._leaves, self._checks = leaves(observation_space), value_checks(observation_space)
        self._for_rollouts: Lowered[Function | None] = Lowered()
        self._for_predict: Lowered[dict[tuple[int, bool], Function | None]] = Lowered()
        self._masks = MaskFormat(action_space)
        self._reads_mask = self._masks.is_in(observation_space)

    def serves(self, observation_space: Space, action_space: Space) -> bool:
        """Whether it can act in these spaces, which are of another size than those it was built for."""
        return False

    def forward(self, observation: Tree, action_mask: Tensor | None = None, noise: Tensor | None = None) -> Tensor:
        """[B, ...] raw observations to [B, ...] actions: the most likely ones, unless `noise` is given."""
        flags = self._flags(observation, action_mask, self._leaves[0].of(observation).shape[0])
        # The normaliser rounds float64 itself, once it has taken the offset away.
        observation = tree_map(lambda part: part if part.dtype is torch.float64 else self.rounded(part), observation)
        return self.act(observation, flags, noise)[1]

    def rounded(self, observation: Tree) -> Tree:
        """Raw observations with their floats in the model's precision."""
        dtype = self.anchor.dtype
        return tree_map(lambda part: part.to(dtype) if part.is_floating_point() else part, observation)

    def act(self, observation: Tree, flags: Tensor | None, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`decide` on whole observations."""
        constant, changing = self.split(observation)
        return self.decide(self.encode(constant), changing, flags, noise)

    def split(self, observation: Tree) -> tuple[Tree, Tree]:
        """The part of raw observations that is encoded once for an episode, and the rest."""
        return {}, observation

    def encode(self, constant: Tree) -> Tree:
        """The memory of `B` instances."""
        return {}

    def memory_for(self, observation: Tree) -> Callable[[], Tree]:
        """A function that gives the memory of what the tensors of `observation` hold when it is called."""
        return dict

    def outputs(self, memory: Tree, changing: Tree, flags: Tensor | None) -> Tensor:
        """The head's inputs for [B * R, ...] rows, of which `R` adjacent ones belong to each instance."""
        outputs: Tensor = self.actor(self.encoder(self.normalizer(changing)))
        return outputs

    def decide(self, memory: Tree, changing: Tree, flags: Tensor | None, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The head's samples and the actions they stand for."""
        head = self.head
        sample = head.sample(self.outputs(memory, changing, flags), flags, noise)
        return sample, head.to_env(sample)

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        return self.head.noise((rows,), generator).to(self.anchor)

    def network(self) -> nn.Sequential:
        """Encoder and actor themselves, as one module from normalised observations to the head's inputs."""
        return nn.Sequential(self.encoder, self.actor)

    def sampler(self, observation: Tree, flags: Tensor | None) -> Callable[[Array], Sequence[Array]]:
        """From noise to what an `Actor` returns. Get a new one whenever layers or hooks may have changed."""
        anchor, rows = self.anchor, self._leaves[0].of(observation).shape[0]
        make = partial(
            lower, partial(self.act, observation, flags), self, anchor.new_zeros(rows, *self.head.noise_shape)
        )
        act = self.actor_for(observation, flags)
        return self._for_rollouts.get(self, make, observation, flags) or (lambda noise: act(like(noise, anchor)))

    def actor_for(self, observation: Tree, flags: Tensor | None) -> Callable[..., tuple[Tensor, Tensor]]:
        """An `Actor` that takes the most likely action, unless it is called with noise."""
        act: Callable[..., tuple[Tensor, Tensor]] = self._without_gradients()(partial(self.act, observation, flags))
        return act

    def predict(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """See `Algorithm.predict`."""
        if self.training:
            with evaluating(self):
                return self.predict(observation, deterministic, action_mask)
        if type(observation) is tuple and self.observation_space.shape and isinstance(observation[-1], dict):
            raise InputError("`reset` returns `(observation, info)`. Pass only the observation.")
        given = [leaf.of(observation) for leaf in self._leaves]
        wants_tensors = isinstance(given[0], Tensor)
        arrays = [value if isinstance(value, Tensor) else np.asarray(value) for value in given]
        batch = self._check(arrays)
        rows = math.prod(batch)
        in_numpy = deterministic and not wants_tensors and 0 < rows <= _MAX_LOWERED_ROWS
        flags = self._flags(observation, action_mask, rows, in_numpy)
        if flags is not None and self._masks.stuck(flags).any():
            raise InputError("The action mask allows no action.")
        if in_numpy and (shortcut := self._shortcut(rows, flags)):
            actions = shortcut(arrays if batch else [array[None] for array in arrays], flags)
            return actions if batch else actions[0]
        anchor = self.anchor
        device, tensors = anchor.device, []
        flags = None if flags is None else torch.as_tensor(flags, device=device)
        for leaf, array in zip(self._leaves, arrays, strict=True):
            part = _as_tensor(array if batch else array[None]).to(device, exact_dtype(leaf.space, anchor.dtype, device))
            check_precision(leaf, part, device)
            tensors.append(part)
        noise = None if deterministic else self.head.noise(batch or (1,)).to(anchor)
        with self._without_gradients():
            action: Any = self.act(nest(self.observation_space, tensors), flags, noise)[1]
        action = action.to(given[0].device, copy=True) if wants_tensors else on_host(action, self.action_space.dtype)
        return action if batch else action[0]

    def _check(self, arrays: list[Any]) -> tuple[int, ...]:
        """Refuse bad observations. Return the shape of the batch, which is () for a single one."""
        batch = tuple(arrays[0].shape[: arrays[0].ndim > len(self._leaves[0].shape)])
        for leaf, array in zip(self._leaves, arrays, strict=True):
            if array.shape != batch + leaf.shape:
                raise InputError(
                    f"{leaf.name} has shape {tuple(array.shape)}. The model reads {leaf.shape}, or a batch of "
                    "these with one leading axis that is the same for every part."
                )
            if not is_float(leaf.space) and has_fractions(array):
                raise InputError(f"{leaf.name} holds fractions; its space is {leaf.space}.")
        for field, problem, passes in self._checks:
            if not passes(arrays[field]):
                raise InputError(f"{problem}.")
        return batch

    def _shortcut(self, rows: int, flags: Array | None) -> Function | None:
        """From this many rows of NumPy leaves, and flags, to actions, if the network can be lowered."""
        known, key = self._for_predict.get(self, dict), (rows, flags is None)
        if key not in known and self.is_small and self.anchor.is_cpu and self.anchor.dtype != torch.bfloat16:
            space = self.observation_space
            samples = tensors_of(example(space, rows, self.anchor.dtype))
            samples = [
                sample.to(exact_dtype(leaf.space, self.anchor.dtype, self.anchor.device))
                for leaf, sample in zip(self._leaves, samples, strict=True)
            ]
            dtypes = [sample.numpy().dtype for sample in samples]
            samples += [] if flags is None else [torch.tensor(flags)]

            def act(*parts: Tensor) -> tuple[Tensor, Tensor]:
                return self.act(nest(space, parts), None if flags is None else parts[-1])

            lowered = lower(act, self, *samples)
            known[key] = lowered and partial(_act_on_arrays, lowered, dtypes, self.action_space.dtype)
        return known.get(key)

    def _flags(self, observation: Any, action_mask: Any, rows: int, in_numpy: bool = False) -> Array | None:
        if action_mask is None and self._reads_mask:
            action_mask = observation[MASK_KEY]
        if action_mask is None:
            if self.needs_mask:
                raise InputError("This policy was trained with action masks. Pass `action_mask`.")
            return None
        if not self._masks.width:
            raise InputError(f"`action_mask` needs discrete actions, not {self.action_space}.")
        shape = rows, self._masks.width
        flags = np.empty(shape, bool) if in_numpy else self.anchor.new_empty(shape, dtype=torch.bool)
        self._masks.write(action_mask, flags)
        return flags


def _as_tensor(array: Any) -> Tensor:
    # The copy admits read-only arrays and negative strides.
    return array if isinstance(array, Tensor) else torch.from_numpy(array.copy())


def _act_on_arrays(lowered: Function, dtypes: Any, action_dtype: Any, arrays: Any, flags: Array | None) -> Any:
    inputs = [np.asarray(array, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
    return (lowered(*inputs) if flags is None else lowered(*inputs, flags))[1].astype(action_dtype)
