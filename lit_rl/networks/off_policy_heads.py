"""The heads of the off-policy algorithms. A Box's samples run from -1 to 1, which is how critics read them."""

import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl.networks.heads import LOG_SQRT_2PI, BoxHead, Categorical, full_precision, log_slope
from lit_rl.networks.layers import built_in
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space
from lit_rl_datamodules.spaces.actions import BoxCodec

LOG_STD_RANGE = (-20.0, 2.0)


class Bounded(BoxHead):
    """A head for a Box with finite bounds. `algorithm` is the name that an error gives."""

    def __init__(self, space: Space, algorithm: str) -> None:
        if not (isinstance(space, spaces.Box) and BoxCodec(space).is_bounded):
            raise _wrong_space(algorithm, "a Box of actions with finite bounds", space)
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
class TanhGaussian(Bounded):
    """The tanh of a Gaussian. The outputs are its means, then its log-deviations."""

    def __init__(self, space: Space, algorithm: str) -> None:
        super().__init__(space, algorithm)
        self.n_inputs = 2 * self.n_actions

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return (outputs[:, : self.n_actions] if noise is None else self._draw(outputs, noise)[0]).tanh()

    def sample_with_log_prob(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Samples through which gradients flow, and their [B] log-densities (Haarnoja et al. 2018, equation 26)."""
        raw, log_std = self._draw(outputs, noise)
        return raw.tanh(), -(0.5 * noise.square() + log_std + LOG_SQRT_2PI).sum(-1) - log_slope(raw)

    def _draw(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        outputs = full_precision(outputs)
        log_std = outputs[:, self.n_actions :].clamp(*LOG_STD_RANGE)
        return torch.addcmul(outputs[:, : self.n_actions], log_std.exp(), noise), log_std


@built_in
class EpsilonGreedy(Categorical):
    """The legal action of the highest value, or at times any legal action.

    A row of noise holds uniform numbers from which the exploration rate was subtracted, so its first is below 0 at
    that rate. The others then replace the values, which makes the choice random. `noise` uses the rate `epsilon`.
    """

    def __init__(self, space: Space, algorithm: str, epsilon: float) -> None:
        if not isinstance(space, spaces.Discrete):
            raise _wrong_space(algorithm, "Discrete actions", space)
        super().__init__(space)
        self.epsilon, self.noise_shape = epsilon, (self.n_inputs + 1,)

    def noise(self, batch: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        return torch.rand(*batch, *self.noise_shape, generator=generator) - self.epsilon

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        if noise is not None:
            outputs = torch.where(noise[:, :1].lt(0), noise[:, 1:], outputs)
        return (outputs if mask is None else torch.where(mask, outputs, -torch.inf)).argmax(-1)

    def uniform(self, rows: int, mask: Tensor | None, generator: torch.Generator) -> Tensor:
        """`rows` uniformly random samples, for the steps before learning starts."""
        return self.sample(torch.rand(rows, self.n_inputs, generator=generator).to(self.codec.start.device), mask, None)


def _wrong_space(algorithm: str, needs: str, space: Space) -> InputError:
    """The error for an action space that `algorithm` cannot act in, which names those that can."""
    fitting = "PPO"
    if isinstance(space, spaces.Discrete):
        fitting = "DQN or PPO"
    elif isinstance(space, spaces.Box):
        fitting = "SAC, TD3, DDPG or PPO" if BoxCodec(space).is_bounded else "PPO, or give the Box finite bounds"
    return InputError(f"{algorithm} needs {needs}, but the action space is {space}. Use {fitting}.")
