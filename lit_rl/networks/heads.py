"""Action heads: the distributions that an actor's outputs stand for. A head's codec turns its samples into actions.

Noise comes in as an argument, so that a rollout's noise is drawn in one call and compiled code needs no
generator. `torch.distributions` is left out because its checks cost more than a small network does.
"""

import math
from abc import ABC, abstractmethod

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional as F

from lit_rl.networks.layers import BUILT_IN_TYPES, built_in
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space, Tree
from lit_rl_datamodules.spaces.actions import ActionCodec, BoxCodec, ChoiceCodec

ILLEGAL = -1e9
"""The logit of a masked choice. Unlike minus infinity, it keeps entropies and gradients finite."""
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

BUILT_IN_TYPES.update([ChoiceCodec, BoxCodec])


class Head(nn.Module, ABC):
    """`outputs` are [B, n_inputs], and a `mask` holds [B, choices] flags that are true where legal."""

    codec: ActionCodec
    n_inputs: int
    """How many outputs the actor must have."""
    noise_shape: tuple[int, ...]
    """Of one row's noise."""
    clips = False
    """Whether samples may lie outside a Box, and are then clipped."""

    @abstractmethod
    def noise(self, batch: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        """Noise for `sample`, on the CPU, of shape [*batch, *noise_shape]."""

    @abstractmethod
    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        """Draw flat values, as the codec takes them, from the distribution. Without noise, return its mode."""

    def to_env(self, sample: Tensor) -> Tree:
        """The members of the action space that samples stand for."""
        return self.codec.decode(sample)

    def from_env(self, action: Tree) -> Tensor:
        """The inverse of `to_env`, for [B, ...] actions."""
        return self.codec.encode(action)

    def likelihood(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The [B] log-probabilities of `sample` and the [B] entropies, as far as the head has a distribution."""
        return None, None

    def attach(self, actor: nn.Module) -> nn.Module:
        """The module whose outputs this head reads, given the layers that make `n_inputs` numbers."""
        return actor


class Density(Head):
    """A head that can say how likely a sample is, as policy gradients need."""

    @abstractmethod
    def evaluate(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor, Tensor]:
        """The [B] log-probabilities of `sample` and the [B] entropies, in at least float32."""

    def likelihood(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return self.evaluate(outputs, mask, sample)

    def excess(self, outputs: Tensor, sample: Tensor) -> Tensor:
        """For a head that `clips`: by how much the [B, A] means behind `sample` lie outside their bounds."""
        raise NotImplementedError


def make_head(space: Space, squash: bool = False, log_std_init: float = 0.0) -> Density:
    """The head with which policy gradients act in a simple `space`. The other arguments are for a Box."""
    if isinstance(space, spaces.Box):
        return (SquashedGaussian if squash else Gaussian)(space, log_std_init)
    if squash:
        raise InputError(f"`squash_output` needs a Box action space, not {space}.")
    if isinstance(space, spaces.Discrete):
        return Categorical(space)
    return Bernoulli(space) if isinstance(space, spaces.MultiBinary) else MultiCategorical(space)


def full_precision(tensor: Tensor) -> Tensor:
    """`tensor` in at least float32, whatever mixed precision made of it."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


@built_in
class Categorical(Density):
    """One choice among `n`."""

    codec: ChoiceCodec

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.codec = ChoiceCodec(space)
        self.n_inputs = sum(self.codec.choices)
        self.noise_shape = (self.n_inputs,)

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

    def preference(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> Tensor:
        """[B] numbers in the unit of the outputs, which are the highest for the most likely choices."""
        return self.evaluate(outputs, mask, sample)[0]


@built_in
class MultiCategorical(Categorical):
    """Independent choices, padded to the longest so that one softmax serves all."""

    columns: Tensor
    """[components, longest] Which of the actor's outputs is each choice's logit."""
    real: Tensor
    """[components, longest] False for the padding."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        sizes = torch.tensor(self.codec.choices).unsqueeze(1)
        within = torch.arange(int(sizes.max()))
        self.register_buffer("real", within < sizes, persistent=False)
        self.register_buffer("columns", (sizes.cumsum(0) - sizes + within) * self.real, persistent=False)
        self.noise_shape = tuple(self.real.shape)

    def logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return torch.where(self.real, super().logits(outputs, mask)[:, self.columns], ILLEGAL)


@built_in
class Bernoulli(MultiCategorical):
    """Independent bits. Each output is the logit of 1 against 0."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.n_inputs //= 2

    def logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return super().logits(F.pad(outputs.unsqueeze(-1), (1, 0)).flatten(1), mask)


class BoxHead(Head):
    """A head for a Box, with one output and one standard Gaussian number of noise for each component."""

    codec: BoxCodec

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.codec = BoxCodec(space)
        self.n_inputs = self.n_actions = self.codec.size
        self.noise_shape = (self.n_actions,)

    def noise(self, batch: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        return torch.randn(*batch, *self.noise_shape, generator=generator)


class Normal(BoxHead):
    """A head that draws from a diagonal Gaussian, whose values a subclass may then squash."""

    log_std: nn.Parameter
    """What the deviation is learned through, unless the actor gives it."""

    def mean(self, outputs: Tensor) -> Tensor:
        """[B, A]"""
        return full_precision(outputs)

    @abstractmethod
    def log_deviation(self, outputs: Tensor) -> Tensor:
        """[B, A], or [A] if it is the same in every state."""

    def draw(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """[B, A] values of the Gaussian, for what `noise` gives."""
        return torch.addcmul(self.mean(outputs), self.log_deviation(outputs).exp(), noise)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return self.mean(outputs) if noise is None else self.draw(outputs, noise)

    def reset_log_std(self, value: float) -> None:
        self.log_std.data.fill_(value)


@built_in
class Gaussian(Normal, Density):
    """A diagonal Gaussian with a learned deviation."""

    clips = True

    def __init__(self, space: spaces.Box, log_std_init: float) -> None:
        super().__init__(space)
        self.log_std_init = log_std_init
        self.log_std = nn.Parameter(torch.full(self.noise_shape, float(log_std_init)))

    def log_deviation(self, outputs: Tensor) -> Tensor:
        return self.log_std

    def evaluate(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor, Tensor]:
        log_std = self.log_deviation(outputs)
        noise = (sample - self.mean(outputs)) / log_std.exp()
        log_normaliser = log_std.sum(-1) + self.n_actions * LOG_SQRT_2PI
        log_prob = -0.5 * noise.square().sum(-1) - log_normaliser
        return log_prob, (log_normaliser + 0.5 * self.n_actions).expand_as(log_prob)

    def excess(self, outputs: Tensor, sample: Tensor) -> Tensor:
        return self.codec.excess(self.mean(outputs))


@built_in
class SquashedGaussian(Gaussian):
    """The tanh of a Gaussian. Samples are kept from before the tanh, whose inverse would lose precision."""

    clips = False

    def __init__(self, space: spaces.Box, log_std_init: float) -> None:
        super().__init__(space, log_std_init)
        if not self.codec.is_bounded:
            raise InputError(f"`squash_output` needs finite bounds, but the action space is {space}.")

    def evaluate(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor, Tensor]:
        log_prob, entropy = super().evaluate(outputs, mask, sample)
        # The entropy has no closed form. Its estimate reuses the sample's noise, so that it has a gradient.
        mean, deviation = self.mean(outputs), self.log_deviation(outputs).exp()
        noise = ((sample - mean) / deviation).detach()
        return log_prob - log_slope(sample), entropy + log_slope(torch.addcmul(mean, deviation, noise))

    def likelihood(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return self.evaluate(outputs, mask, sample)[0], None  # the estimate holds only for the head's own samples

    def to_env(self, sample: Tensor) -> Tree:
        return super().to_env(sample.tanh())

    def from_env(self, action: Tree) -> Tensor:
        return unsquashed(super().from_env(action))


def unsquashed(values: Tensor) -> Tensor:
    """The inverse of tanh, which is finite at -1 and 1 too."""
    limit = 1 - torch.finfo(values.dtype).eps
    return values.clamp(-limit, limit).atanh()


def log_slope(values: Tensor) -> Tensor:
    """The sum of log(1 - tanh²), in a form that does not overflow (Haarnoja et al. 2018, equation 21)."""
    return (2 * (math.log(2) - values - F.softplus(-2 * values))).sum(-1)
