"""Generalised state-dependent exploration, gSDE (Raffin et al. 2021, arXiv:2005.05719).

The noise is a random linear function of the actor's last features. While that function is kept, actions change
smoothly. A single action is still Gaussian, with a deviation that depends on the features.
"""

import torch
from torch import Tensor, nn

from lit_rl.networks.heads import Gaussian, Normal, SquashedGaussian, full_precision
from lit_rl.networks.layers import built_in
from lit_rl.networks.mlp import MLP
from lit_rl.networks.off_policy_heads import LOG_STD_RANGE, TanhGaussian
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space

MIN_VARIANCE = 1e-6


class StateDependent(Normal):
    """Its `outputs` are the [B, A] means followed by the [B, F] features, and a row's noise is an [A, F] matrix."""

    log_std_init: float
    learns_features: bool
    """Whether the deviation's gradient reaches the layers that make the features."""

    def attach(self, actor: nn.Module) -> nn.Module:
        if type(actor) is not MLP:
            raise InputError(
                "`use_sde` reads the last features of the one built-in actor. It takes neither your own `actor` nor "
                "agents with different spaces."
            )
        self.noise_shape = self.n_actions, actor[-1].get_parameter("weight").shape[1]
        self.log_std = nn.Parameter(torch.full(self.noise_shape, float(self.log_std_init)))
        return WithFeatures(*actor)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.n_actions]

    def log_deviation(self, outputs: Tensor) -> Tensor:
        return self._terms(outputs)[2]

    def draw(self, outputs: Tensor, noise: Tensor) -> Tensor:
        terms, log_norm, log_deviation = self._terms(outputs)
        return torch.addcmul(self.mean(outputs), (terms * noise).sum(-1), (log_deviation - log_norm).exp())

    def _terms(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The [B, A, F] factors of the noise, the logarithm of their [B, A] norms, and that under its limit.

        Features have no bound, so the limit must hold for the whole deviation, and not only for `log_std`.
        """
        features = outputs[:, None, self.n_actions :]
        if features.requires_grad and not self.learns_features:
            features = features.detach()
        terms = features * self.log_std.clamp(*LOG_STD_RANGE).exp()
        log_norm = ((terms * terms).sum(-1) + MIN_VARIANCE).log() * 0.5
        return terms, log_norm, log_norm.clamp(*LOG_STD_RANGE)


@built_in
class WithFeatures(nn.Sequential):
    """Returns the last layer's outputs, followed by its inputs."""

    def forward(self, input: Tensor) -> Tensor:
        for layer in self:
            features, input = input, layer(input)
        return torch.cat([full_precision(input), full_precision(features)], 1)


@built_in
class SdeGaussian(StateDependent, Gaussian):
    learns_features = False


@built_in
class SdeSquashedGaussian(StateDependent, SquashedGaussian):
    learns_features = False


@built_in
class SdeTanhGaussian(StateDependent, TanhGaussian):
    learns_features = True

    def __init__(self, space: Space, algorithm: str, log_std_init: float, clip_mean: float | None = None) -> None:
        super().__init__(space, algorithm)
        self.n_inputs, self.log_std_init, self.clip_mean = self.n_actions, log_std_init, clip_mean

    def mean(self, outputs: Tensor) -> Tensor:
        mean = super().mean(outputs)
        return mean if self.clip_mean is None else mean.clamp(-self.clip_mean, self.clip_mean)
