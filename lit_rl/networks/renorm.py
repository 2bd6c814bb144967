"""Batch renormalisation (Ioffe 2017, arXiv:1702.03275, algorithm 1)."""

import torch
from torch import Tensor, nn

from lit_rl.networks.heads import full_precision
from lit_rl.networks.layers import built_in

EPSILON, MOMENTUM = 1e-3, 0.01
MAX_RATIO, MAX_SHIFT = 3.0, 5.0
"""The paper's r_max and d_max."""


@built_in
class BatchRenorm(nn.Module):
    """Normalises [*members, B, width] inputs over `B`, with statistics and weights for each member.

    For `warmup_steps` passes in training mode it is BatchNorm. Later ones give what the running statistics would,
    within limits, though their gradient still goes through the batch's own.
    """

    track_running_stats = True
    running_mean: Tensor
    running_var: Tensor
    steps: Tensor

    def __init__(self, width: int, warmup_steps: int, members: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.width, self.warmup_steps, shape = width, warmup_steps, (*members, 1, width)
        self.weight, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.register_buffer("running_mean", torch.zeros(shape))
        self.register_buffer("running_var", torch.ones(shape))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs: Tensor) -> Tensor:
        inputs, running_scale = full_precision(inputs), (self.running_var + EPSILON).rsqrt()
        if not self.training:
            return torch.addcmul(self.bias, inputs - self.running_mean, running_scale * self.weight)
        mean = inputs.mean(-2, keepdim=True)
        centred = inputs - mean
        variance = centred.square().mean(-2, keepdim=True)
        scale = (variance + EPSILON).rsqrt()
        with torch.no_grad():
            corrects = self.steps >= self.warmup_steps
            ratio = torch.where(corrects, (running_scale / scale).clamp(1 / MAX_RATIO, MAX_RATIO), 1.0)
            shift = torch.where(corrects, ((mean - self.running_mean) * running_scale).clamp(-MAX_SHIFT, MAX_SHIFT), 0)
            self.steps += 1
            share = self.steps.to(mean.dtype).reciprocal().clamp(min=MOMENTUM)  # The first batches replace 0 and 1.
            self.running_mean.lerp_(mean, share)
            self.running_var.lerp_(variance, share)
        return centred * (scale * ratio * self.weight) + (shift * self.weight + self.bias)
