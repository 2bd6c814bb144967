"""Action heads: the distribution that an actor's outputs stand for, and the way into the action space.

Noise comes in as an argument, so that a rollout's noise is drawn in one call and compiled code needs no
generator. `torch.distributions` is left out because its checks cost more than a small network does.
"""

import math
from abc import ABC, abstractmethod

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional as F

from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space, categories, is_float

ILLEGAL = -1e9
"""The logit of a masked choice. Unlike minus infinity, it keeps entropies and gradients finite."""
UNBOUNDED = 1e9
"""Bounds from this size on are stand-ins for infinity."""
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Head(nn.Module, ABC):
    """`outputs` are [B, n_inputs], and a `mask` holds [B, choices] flags that are true where legal."""

    n_inputs: int
    noise_shape: tuple[int, ...]

    @abstractmethod
    def noise(self, batch: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        """Noise for `sample`, on the CPU, of shape [*batch, *noise_shape]."""

    @abstractmethod
    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        """Draw from the distribution. Without noise, return its mode."""

    @abstractmethod
    def to_env(self, sample: Tensor) -> Tensor:
        """The members of the action space that samples stand for."""


class Density(Head):
    """A head that can say how likely a sample is, as policy gradients need."""

    @abstractmethod
    def evaluate(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor, Tensor]:
        """The [B] log-probabilities of `sample` and the [B] entropies, in at least float32."""


def make_head(space: Space, squash: bool = False, log_std_init: float = 0.0) -> Density:
    if isinstance(space, spaces.Box):
        return (SquashedGaussian if squash else Gaussian)(space, log_std_init)
    if squash:
        raise InputError(f"`squash_output` needs a Box action space, not {space}.")
    if isinstance(space, spaces.Discrete):
        return Categorical(space)
    return Bernoulli(space) if isinstance(space, spaces.MultiBinary) else MultiCategorical(space)


def full_precision(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


class Categorical(Density):
    """One choice among `n`."""

    start: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        sizes, starts = categories(space)
        self.n_inputs, self.noise_shape, self.shape = sum(sizes), (sum(sizes),), space.shape or ()
        self.shifted = any(starts)
        self.register_buffer("start", torch.tensor(starts).view(self.shape), persistent=False)

    def logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """[B, *noise_shape], with the choices of a component along the last axis."""
        outputs = full_precision(outputs)
        return outputs if mask is None else torch.where(mask, outputs, ILLEGAL)

    def noise(self, batch: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        uniform = torch.rand(*batch, *self.noise_shape, generator=generator)
        return -(-uniform.clamp(min=1e-30).log()).log()  # Gumbel: the largest noisy logit is a sample

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        logits = self.logits(outputs, mask)
        return (logits if noise is None else logits + noise).argmax(-1)

    def evaluate(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.logits(outputs, mask).log_softmax(-1)
        chosen = log_probs.gather(-1, sample.unsqueeze(-1))
        return chosen.flatten(1).sum(1), -(log_probs.exp() * log_probs).flatten(1).sum(1)

    def to_env(self, sample: Tensor) -> Tensor:
        if len(self.shape) > 1:
            sample = sample.unflatten(-1, self.shape)
        return sample + self.start if self.shifted else sample


class MultiCategorical(Categorical):
    """Independent choices, padded to the longest so that one softmax serves all."""

    columns: Tensor
    real: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        sizes = torch.tensor(categories(space)[0]).unsqueeze(1)
        within = torch.arange(int(sizes.max()))
        self.register_buffer("real", within < sizes, persistent=False)
        self.register_buffer("columns", (sizes.cumsum(0) - sizes + within) * self.real, persistent=False)
        self.noise_shape = tuple(self.real.shape)

    def logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return torch.where(self.real, super().logits(outputs, mask)[:, self.columns], ILLEGAL)


class Bernoulli(MultiCategorical):
    """Independent bits. Each output is the logit of 1 against 0."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.n_inputs //= 2

    def logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return super().logits(F.pad(outputs.unsqueeze(-1), (1, 0)).flatten(1), mask)


class BoxHead(Head):
    """Samples for a Box, which are clipped to its bounds.

    Where a component has both bounds, -1 and 1 stand for them, so exploration scales with its range.
    """

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.shape, self.n_inputs = space.shape, math.prod(space.shape)
        self.noise_shape = (self.n_inputs,)
        self.whole = not is_float(space)
        low, high = (torch.tensor(bound.ravel(), dtype=torch.float64) for bound in (space.low, space.high))
        bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        buffers = {
            "centre": torch.where(bounded, (high + low) / 2, 0.0),
            "radius": torch.where(bounded, (high - low) / 2, 1.0),
            "low": _round_towards(low, high),
            "high": _round_towards(high, low),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values.to(torch.get_default_dtype()), persistent=False)
        self.rescales = bool(self.centre.any() or (self.radius != 1).any())

    @staticmethod
    def is_bounded(space: spaces.Box) -> bool:
        """Whether every component has both bounds."""
        return bool((space.low > -UNBOUNDED).all() and (space.high < UNBOUNDED).all())

    def noise(self, batch: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        return torch.randn(*batch, *self.noise_shape, generator=generator)

    def to_env(self, sample: Tensor) -> Tensor:
        action = torch.addcmul(self.centre, self.radius, sample) if self.rescales else sample
        action = action.clamp(self.low, self.high)
        if self.whole:
            action = action.round().long()
        return action if len(self.shape) == 1 else action.reshape(action.shape[:-1] + self.shape)


class Gaussian(BoxHead, Density):
    """A diagonal Gaussian with a learned deviation."""

    def __init__(self, space: spaces.Box, log_std_init: float) -> None:
        super().__init__(space)
        self.log_std = nn.Parameter(torch.full(self.noise_shape, float(log_std_init)))

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        mean = full_precision(outputs)
        return mean if noise is None else torch.addcmul(mean, self.log_std.exp(), noise)

    def evaluate(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor, Tensor]:
        log_std = self.log_std
        noise = (sample - full_precision(outputs)) / log_std.exp()
        log_normaliser = log_std.sum() + self.n_inputs * LOG_SQRT_2PI
        log_prob = -0.5 * noise.square().sum(-1) - log_normaliser
        return log_prob, (log_normaliser + 0.5 * self.n_inputs).expand_as(log_prob)


class SquashedGaussian(Gaussian):
    """The tanh of a Gaussian. Samples are kept from before the tanh, whose inverse would lose precision."""

    def __init__(self, space: spaces.Box, log_std_init: float) -> None:
        super().__init__(space, log_std_init)
        if not self.is_bounded(space):
            raise InputError(f"`squash_output` needs finite bounds, but the action space is {space}.")

    def evaluate(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor, Tensor]:
        log_prob, entropy = super().evaluate(outputs, mask, sample)
        # The entropy has no closed form. Its estimate reuses the sample's noise, so that it has a gradient.
        noise = ((sample - outputs) / self.log_std.exp()).detach()
        return log_prob - log_slope(sample), entropy + log_slope(self.sample(outputs, mask, noise))

    def to_env(self, sample: Tensor) -> Tensor:
        return super().to_env(sample.tanh())


def log_slope(values: Tensor) -> Tensor:
    """The sum of log(1 - tanh²), in a form that does not overflow (Haarnoja et al. 2018, equation 21)."""
    return (2 * (math.log(2) - values - F.softplus(-2 * values))).sum(-1)


def _round_towards(bound: Tensor, other: Tensor) -> Tensor:
    """A float64 bound as float32, rounded inwards so that a clipped action is never outside the space."""
    rounded = bound.float()
    outside = (rounded - bound) * (other - bound).sign() < 0
    return torch.where(outside, rounded.nextafter(other.float()), rounded)
