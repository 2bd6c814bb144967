"""The head for `Dict` and `Tuple` actions, made of the simple ones."""

from itertools import accumulate

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl.networks.heads import Density, Gaussian, MultiCategorical, SquashedGaussian, full_precision, unsquashed
from lit_rl.networks.layers import BUILT_IN_TYPES, built_in
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space, Tree, categories
from lit_rl_datamodules.spaces.mixed import MixedCodec

BUILT_IN_TYPES.add(MixedCodec)


@built_in
class Mixed(Density):
    """Makes all discrete choices, and then draws all Box components around means that depend on those choices.

    The outputs are the `C` logits of the choices, the `A` means, and for each of the `C` choices a shift of the means.
    Without the shifts, one value would have to serve whichever choice is drawn, or is left by a mask.
    """

    codec: MixedCodec
    firsts: Tensor
    """For each discrete component, the place of its first choice among all."""

    def __init__(self, space: Space, squash: bool, log_std_init: float) -> None:
        super().__init__()
        self.codec, sizes = MixedCodec(space), categories(space)[0]
        boxes = [leaf.space for leaf in self.codec.leaves if isinstance(leaf.space, spaces.Box)]
        if squash and not boxes:
            raise InputError(f"`squash_output` needs a Box among the actions, unlike {space}.")
        self.choices = MultiCategorical(spaces.MultiDiscrete(sizes)) if sizes else None
        self.gaussian = (SquashedGaussian if squash else Gaussian)(_joined(boxes), log_std_init) if boxes else None
        self.register_buffer("firsts", torch.tensor([0, *accumulate(sizes)][:-1], dtype=torch.int64), persistent=False)
        self._squashes, self._n_components, self._n_logits = squash, len(sizes), sum(sizes)
        self._n_means = self.codec.size - len(sizes)
        self.n_inputs = self._n_logits + self._n_means * (1 + self._n_logits)
        self._n_draws = len(sizes) * max(sizes, default=0)
        self.noise_shape = (self._n_draws + self._n_means,)
        self.clips = bool(boxes) and not squash

    def noise(self, batch: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        heads = (head for head in (self.choices, self.gaussian) if head is not None)
        return torch.cat([head.noise(batch, generator).flatten(len(batch)) for head in heads], -1)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        outputs = full_precision(outputs)
        sample = outputs[:, :0]
        if self.choices is not None:
            own = None if noise is None else noise[:, : self._n_draws].unflatten(1, self.choices.noise_shape)
            sample = self.choices.sample(outputs[:, : self._n_logits], mask, own).to(outputs.dtype)
        if self.gaussian is None:
            return sample
        own = None if noise is None else noise[:, self._n_draws :]
        return torch.cat([sample, self.gaussian.sample(self._means(outputs, sample), None, own)], 1)

    def evaluate(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor, Tensor]:
        results, (chosen, values) = [], self._split(sample)
        if self.choices is not None:
            results.append(self.choices.evaluate(outputs[:, : self._n_logits], mask, chosen.long()))
        if self.gaussian is not None:
            results.append(self.gaussian.evaluate(self._means(outputs, sample), None, values))
        log_prob, entropy = (torch.stack(parts).sum(0) for parts in zip(*results, strict=True))
        return log_prob, entropy

    def likelihood(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor | None, Tensor | None]:
        log_prob, entropy = self.evaluate(outputs, mask, sample)
        return log_prob, None if self._squashes else entropy

    def preference(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> Tensor:
        assert self.choices is not None
        return self.choices.preference(outputs[:, : self._n_logits], mask, self._split(sample)[0].long())

    def excess(self, outputs: Tensor, sample: Tensor) -> Tensor:
        assert self.gaussian is not None
        return self.gaussian.excess(self._means(outputs, sample), sample)

    def to_env(self, sample: Tensor) -> Tree:
        if self._squashes:
            chosen, values = self._split(sample)
            sample = torch.cat([chosen, values.tanh()], -1)
        return self.codec.decode(sample)

    def from_env(self, action: Tree) -> Tensor:
        chosen, values = self._split(self.codec.encode(action))
        return torch.cat([chosen, unsquashed(values) if self._squashes else values], -1)

    def _split(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        return sample[..., : self._n_components], sample[..., self._n_components :]

    def _means(self, outputs: Tensor, sample: Tensor) -> Tensor:
        """The [B, A] means, given the choices with which `sample` begins."""
        table = full_precision(outputs)[:, self._n_logits :].unflatten(1, (1 + self._n_logits, self._n_means))
        rows = 1 + self.firsts + self._split(sample)[0].long()
        means: Tensor = table[:, 0] + table.gather(1, rows[:, :, None].expand(-1, -1, self._n_means)).sum(1)
        return means


def _joined(boxes: list[spaces.Box]) -> spaces.Box:
    low, high = (np.concatenate([getattr(box, side).ravel() for box in boxes], dtype=float) for side in ("low", "high"))
    return spaces.Box(low, high, dtype=np.float64)
