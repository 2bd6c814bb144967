"""Searching generated functions as a tensor task, on which a policy learns to read a history of trials.

An action picks one of some random candidates. The policy sees only distances and the ranks of losses, so it serves any
number of settings, and any scale of the loss.
"""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl_datamodules import TensorTask
from lit_rl_datamodules.tasks.base import Batch

ANYWHERE, NEARBY = 8, 24
"""How many candidates are uniform, and how many lie around the best trial, at radii from 1 down to `LEAST_RADIUS`."""
LEAST_RADIUS = 0.004
FEATURES, CONTEXT = 10, 4
SETTINGS, TRIALS = 6, 48
"""The most settings of a generated function, and the length of an episode."""


def candidates(points: Tensor, losses: Tensor, draws: Tensor) -> Tensor:
    """[B, K, D] from the [B, T, D] trials in [-1, 1], their [B, T] losses, and [B, K, D] uniform draws in [-1, 1]."""
    radii = LEAST_RADIUS ** torch.linspace(0, 1, NEARBY, device=draws.device, dtype=draws.dtype).unsqueeze(1)
    nearby = _of_best(points, losses) + radii * draws[:, ANYWHERE:] * draws[:, ANYWHERE:].abs()
    return torch.cat([draws[:, :ANYWHERE], nearby.clamp(-1, 1)], 1)


def view(points: Tensor, losses: Tensor, offered: Tensor, settings: Tensor) -> Batch:
    """What the policy over pairs sees of [B, K, D] candidates. A trial that is still to come has an infinite loss."""
    known = losses.isfinite().to(points.dtype)
    count, best = known.sum(1, keepdim=True), _of_best(points, losses)
    score = (losses.unsqueeze(2) > losses.unsqueeze(1)).to(points.dtype).sum(2).log1p() / count.log1p()  # 0 is best
    squares = (offered.unsqueeze(2) - points.unsqueeze(1)).square().sum(3) + 1e-8 + 1e3 * (1 - known.unsqueeze(1))
    closeness = squares.amin(2, keepdim=True) / squares
    guesses = [((each * score.unsqueeze(1)).sum(2) / each.sum(2)) for each in (closeness, closeness**2, closeness**6)]
    away, step = points - best, offered - best
    gaps, reach = away.square().sum(2) + 1e-8, step.square().sum(2) + 1e-8
    gaps = gaps + 1e3 * (score == 0) + 1e3 * (1 - known)
    # How much worse the trials are that lie in a candidate's direction, among those about as far from the best.
    along = (step @ away.mT) * (reach.unsqueeze(2) * gaps.unsqueeze(1)).rsqrt()
    weights = known.unsqueeze(1) / (1 + (gaps.unsqueeze(1) / reach.unsqueeze(2)) ** 2) + 1e-12
    weights = weights / weights.sum(2, keepdim=True)
    slope = (weights * along * (score.unsqueeze(1) - (weights * score.unsqueeze(1)).sum(2, keepdim=True))).sum(2)
    nearest, spacing = squares.amin(2), gaps.amin(1, keepdim=True).clamp(max=4)
    is_runner_up = (score > 0) & (score < 1.2 / count.log1p())
    features = [
        *(2 * guess for guess in guesses),
        nearest.log() / 4,
        reach.log() / 4,
        (nearest / reach).log().clamp(-4, 4) / 2,
        (reach / spacing).log().clamp(-8, 8) / 4,
        2 * (weights * along).sum(2),
        10 * slope,
        (along * (is_runner_up * known).unsqueeze(1)).sum(2),
    ]
    waited = count - 1 - losses.argmin(1, keepdim=True)
    context = [
        count.clamp(max=TRIALS).log() / 2,
        settings.clamp(max=SETTINGS) / 3,
        spacing.log() / 4,
        waited.clamp(max=20) / 10,
    ]
    mask = offered.new_ones(len(offered), offered.shape[1] + 1)
    return {"pair_state": torch.stack(features, 2).unsqueeze(2), "context": torch.cat(context, 1), "action_mask": mask}


def _of_best(points: Tensor, losses: Tensor) -> Tensor:
    """[B, 1, D]"""
    return points.gather(1, losses.argmin(1).view(-1, 1, 1).expand(-1, 1, points.shape[2]))


class Probing(TensorTask):
    """Find the least of two skewed, rippled bowls. A reward is by how much the logarithm of the regret falls."""

    observation_space = spaces.Dict(
        pair_state=spaces.Box(-1e6, 1e6, (ANYWHERE + NEARBY, 1, FEATURES)),
        context=spaces.Box(-1e6, 1e6, (CONTEXT,)),
        action_mask=spaces.MultiBinary(ANYWHERE + NEARBY + 1),
    )
    action_space = spaces.MultiDiscrete([ANYWHERE + NEARBY, 1])

    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        used = np.arange(SETTINGS) < rng.integers(1, SETTINGS + 1, (count, 1, 1))
        skew = np.eye(SETTINGS) + rng.random((count, 1, 1, 1)) * rng.normal(0, 0.4, (count, 2, SETTINGS, SETTINGS))
        arrays = {
            "used": used[:, 0],
            "centres": rng.uniform(-0.9, 0.9, (count, 2, SETTINGS)) * used,
            "axes": skew * rng.lognormal(0, 0.6, (count, 2, 1, SETTINGS)),
            "floors": rng.lognormal(-1.5, 1.2, (count, 2)) * [0, 1],
            "ripple": rng.lognormal(-3, 1, count) * (rng.random(count) < 0.5),
            "frequency": rng.uniform(5, 40, count),
            "draws": (2 * rng.random((count, TRIALS + 1, ANYWHERE + NEARBY, SETTINGS), np.float32) - 1) * used[:, None],
        }
        return {key: torch.from_numpy(array.astype(np.float32)) for key, array in arrays.items()}

    def reset(self, instance: Batch) -> Batch:
        first = instance["draws"][:, 0, :1]
        losses = torch.nn.functional.pad(_loss(instance, first), (0, TRIALS - 1), value=math.inf)
        return _offering(instance, first.repeat(1, TRIALS, 1), losses, torch.ones_like(first[:, 0, 0]).long())

    def step(self, instance: Batch, state: Batch, action: Tensor) -> tuple[Batch, Tensor, Tensor]:
        chosen = state["offered"].gather(1, action[:, :1, None].expand(-1, 1, SETTINGS))
        is_next = torch.arange(TRIALS, device=action.device) == state["count"].unsqueeze(1)
        losses = torch.where(is_next, _loss(instance, chosen), state["losses"])
        stepped = _offering(
            instance, torch.where(is_next.unsqueeze(2), chosen, state["points"]), losses, state["count"] + 1
        )
        before, after = ((each.amin(1) + 1e-4).log() for each in (state["losses"], losses))
        return stepped, before - after, stepped["count"] == TRIALS

    def observe(self, instance: Batch, state: Batch) -> Batch:
        return view(state["points"], state["losses"], state["offered"], instance["used"].sum(1, keepdim=True))


def _offering(instance: Batch, points: Tensor, losses: Tensor, count: Tensor) -> Batch:
    draws = instance["draws"][torch.arange(len(count), device=count.device), count]
    return {"points": points, "losses": losses, "count": count, "offered": candidates(points, losses, draws)}


def _loss(instance: Batch, point: Tensor) -> Tensor:
    """[B, 1] for [B, 1, D] points. The least is 0."""
    offsets = ((point - instance["centres"]).unsqueeze(2) @ instance["axes"])[:, :, 0]
    waves = (1 - (instance["frequency"].view(-1, 1, 1) * offsets).cos()).mean(2) * instance["ripple"].unsqueeze(1)
    return (offsets.square().sum(2) + waves + instance["floors"]).amin(1, keepdim=True)
