"""The heads of the off-policy algorithms. A Box's samples run from -1 to 1, which is how critics read them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from lit_rl.networks.heads import LOG_SQRT_2PI, BoxHead, Categorical, Normal, full_precision, log_slope, unsquashed
from lit_rl.networks.layers import built_in
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space
from lit_rl_datamodules.spaces.actions import BoxCodec

LOG_STD_RANGE = (-20.0, 2.0)
ENTROPY_SHARE = 0.25
"""The share of the largest possible entropy that a policy over Discrete actions usually keeps."""

type Judge = Callable[[Tensor | None], Tensor]
"""From actions to the critics' values of them in the states at hand."""


class Bounded(BoxHead):
    """A head for a Box with finite bounds. `algorithm` is the name that an error gives."""

    def __init__(self, space: Space, algorithm: str) -> None:
        if not (isinstance(space, spaces.Box) and BoxCodec(space).is_bounded):
            raise wrong_space(algorithm, "a Box of actions with finite bounds", space)
        super().__init__(space)

    def uniform(self, rows: int, mask: Tensor | None, generator: torch.Generator) -> Tensor:
        """`rows` uniformly random samples, for the steps before learning starts."""
        return (2 * torch.rand(rows, self.n_actions, generator=generator) - 1).to(self.codec.low)


@built_in
class Deterministic(Bounded):
    """The tanh of the outputs. Noise is added after it, and `noise` is Gaussian with the deviation `sigma`."""

    def __init__(self, space: Space, algorithm: str, sigma: float) -> None:
        super().__init__(space, algorithm)
        self.sigma = sigma

    def noise(self, batch: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        return self.sigma * super().noise(batch, generator)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        action = full_precision(outputs).tanh()
        return action if noise is None else (action + noise).clamp(-1.0, 1.0)


@built_in
class TanhGaussian(Bounded, Normal):
    """The tanh of a Gaussian. The outputs are its means, then its log-deviations."""

    def __init__(self, space: Space, algorithm: str) -> None:
        super().__init__(space, algorithm)
        self.n_inputs = 2 * self.n_actions

    def mean(self, outputs: Tensor) -> Tensor:
        return full_precision(outputs)[:, : self.n_actions]

    def log_deviation(self, outputs: Tensor) -> Tensor:
        return full_precision(outputs)[:, self.n_actions :].clamp(*LOG_STD_RANGE)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return super().sample(outputs, mask, noise).tanh()

    def sample_with_log_prob(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Samples through which gradients flow, and their [B] log-densities (Haarnoja et al. 2018, equation 26)."""
        log_std = self.log_deviation(outputs)
        raw = torch.addcmul(self.mean(outputs), log_std.exp(), noise)
        return raw.tanh(), -(0.5 * noise.square() + log_std + LOG_SQRT_2PI).sum(-1) - log_slope(raw)

    def likelihood(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor | None, Tensor | None]:
        noise = (unsquashed(sample) - self.mean(outputs)) / self.log_deviation(outputs).exp()
        return self.sample_with_log_prob(outputs, noise)[1], None

    def expected(self, outputs: Tensor, mask: Tensor | None, noise: Tensor, judge: Judge) -> tuple[Tensor, Tensor]:
        """Estimates of the [n_critics, B, ...] values and the [B] log-density, from one sample for each row."""
        action, log_prob = self.sample_with_log_prob(outputs, noise)
        return judge(action), log_prob

    def usual_entropy(self, mask: Tensor | None) -> Tensor | float:
        return -float(self.n_actions)

    def fill_noise(self, noise: NDArray[Any], generator: np.random.Generator) -> None:
        generator.standard_normal(dtype=noise.dtype, out=noise)


class Choice(Categorical):
    """A head for Discrete actions. `algorithm` is the name that an error gives."""

    def __init__(self, space: Space, algorithm: str) -> None:
        if not isinstance(space, spaces.Discrete):
            raise wrong_space(algorithm, "Discrete actions", space)
        super().__init__(space)
        self.n_actions = self.n_inputs

    def best(self, values: Tensor, mask: Tensor | None) -> Tensor:
        """The [B] legal actions of the highest [B, n_actions] values."""
        return (values if mask is None else torch.where(mask, values, -torch.inf)).argmax(-1)

    def uniform(self, rows: int, mask: Tensor | None, generator: torch.Generator) -> Tensor:
        """`rows` uniformly random samples, for the steps before learning starts."""
        return self.best(torch.rand(rows, self.n_actions, generator=generator).to(self.codec.start.device), mask)


@built_in
class SoftChoice(Choice):
    """The softmax of the outputs over the legal actions (Christodoulou 2019, arXiv:1910.07207)."""

    def expected(self, outputs: Tensor, mask: Tensor | None, noise: Tensor, judge: Judge) -> tuple[Tensor, Tensor]:
        """The exact [1, B] means of the lowest critic's values, and the [B] means of the log-probability."""
        log_probs = self.logits(outputs, mask).log_softmax(-1)
        probs = log_probs.exp()
        return (probs * judge(None).detach().amin(0, keepdim=True)).sum(-1), (probs * log_probs).sum(-1)

    def usual_entropy(self, mask: Tensor | None) -> Tensor | float:
        """It goes by the legal actions, since a target that they cannot meet would raise a temperature for ever."""
        return ENTROPY_SHARE * (math.log(self.n_actions) if mask is None else mask.sum(1).log().mean())

    def fill_noise(self, noise: NDArray[Any], generator: np.random.Generator) -> None:
        noise[:] = generator.gumbel(size=noise.shape)


@built_in
class EpsilonGreedy(Choice):
    """The legal action of the highest value, or at times any legal action.

    A row of noise holds uniform numbers from which the exploration rate was subtracted, so its first is below 0 at
    that rate. The others then replace the values, which makes the choice random. `noise` uses the rate `epsilon`.
    """

    def __init__(self, space: Space, algorithm: str, epsilon: float) -> None:
        super().__init__(space, algorithm)
        self.epsilon, self.noise_shape = epsilon, (self.n_inputs + 1,)

    def noise(self, batch: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        return torch.rand(*batch, *self.noise_shape, generator=generator) - self.epsilon

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        if noise is not None:
            outputs = torch.where(noise[:, :1].lt(0), noise[:, 1:], outputs)
        return self.best(outputs, mask)

    def likelihood(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return None, None  # its outputs are values, and not logits


@built_in
class QuantileGreedy(EpsilonGreedy):
    """Its outputs are [B, n_quantiles * n_actions], and an action's value is the mean of its quantiles."""

    def __init__(self, space: Space, algorithm: str, epsilon: float, n_quantiles: int) -> None:
        super().__init__(space, algorithm, epsilon)
        self.n_quantiles, self.n_inputs = n_quantiles, n_quantiles * self.n_actions

    def quantiles(self, outputs: Tensor) -> Tensor:
        """[B, n_quantiles, n_actions]"""
        return full_precision(outputs).reshape(-1, self.n_quantiles, self.n_actions)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return super().sample(self.quantiles(outputs).mean(1, keepdim=False), mask, noise)

    def preference(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> Tensor:
        return super().preference(self.quantiles(outputs).mean(1), mask, sample)


def wrong_space(algorithm: str, needs: str, space: Space, instead: str = "") -> InputError:
    """The error for an action space that `algorithm` cannot act in, which names those that can."""
    fitting = "PPO"
    if isinstance(space, spaces.Discrete):
        fitting = "DQN, SAC or PPO"
    elif isinstance(space, spaces.Box):
        fitting = "SAC, TD3, DDPG or PPO" if BoxCodec(space).is_bounded else "PPO, or give the Box finite bounds"
    return InputError(f"{algorithm} needs {needs}, but the action space is {space}. Use {instead or fitting}.")
