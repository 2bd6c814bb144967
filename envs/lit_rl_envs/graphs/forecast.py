"""A graph attention network (Veličković et al. 2018) that forecasts each node's next value."""

import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_rl_datamodules import InputError, checks
from lit_rl_envs.graphs import signals
from lit_rl_envs.graphs.attention import GraphAttention

SHARES = (0.7, 0.85)
"""The shares of the series at which the training times end, and the validation times."""
DEFAULTS = {"learning_rate": 3e-3, "width": 64, "heads": 4, "dropout": 0.1}


class Network(nn.Module):
    """One attention layer beside a linear one for the node itself. `width` is rounded up to whole heads."""

    def __init__(self, lags: int, edges: Tensor, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        each = math.ceil(width / heads)
        self.edges, self.attention = edges, GraphAttention(lags, heads, each)
        self.head = nn.Sequential(nn.ELU(), nn.Dropout(dropout), nn.Linear(each * heads, 1))

    def forward(self, past: Tensor) -> Tensor:
        """From [B, N, lags] to [B, N]."""
        forecast: Tensor = self.head(self.attention(past, self.edges))
        return forecast.squeeze(2)


class GraphForecast:
    """Trains a network with the given settings, and returns its mean squared error on the validation times.

    The first 70% of the times train, the next 15% validate and the rest test. Values are standardised by the first.

    Args:
        data: A JSON file with `edges` and `FX`. By default a generated signal.
        lags: The past values that the network reads.
        steps: Optimiser steps in a trial.
        batch_size: How many times each optimiser step learns from.
        seed: Every trial starts from this, so that equal settings give equal losses.
    """

    space: ClassVar[dict[str, Any]] = {
        "learning_rate": {"low": 1e-5, "high": 1e-2, "log": True},
        "width": {"low": 32, "high": 128, "integer": True},
        "heads": {"low": 2, "high": 8, "integer": True},
        "dropout": {"low": 0.1, "high": 0.5},
    }

    def __init__(
        self,
        data: str | Path | None = None,
        lags: checks.Count = 4,
        steps: checks.Count = 60,
        batch_size: checks.Count = 16,
        seed: checks.Count = 0,
    ) -> None:
        self.lags, self.steps = checks.count("lags", lags), checks.count("steps", steps)
        self.batch_size, self.seed = checks.count("batch_size", batch_size), checks.count("seed", seed, 0, 2**32)
        signal = signals.generate(0) if data is None else signals.read(Path(data))
        checksum = zlib.crc32(signal.edges.tobytes() + signal.values.tobytes())
        self.name = f"GraphForecast(data {checksum}, {lags=}, {steps=}, {batch_size=}, {seed=})"
        values, count = torch.from_numpy(signal.values), len(signal.values) - self.lags
        if count < 10:
            raise InputError(f"The series has {len(values)} times. With {self.lags} lags it needs {self.lags + 10}.")
        ends = [int(count * share) for share in SHARES]
        known = values[: ends[0] + self.lags]
        values = ((values - known.mean(0)) / torch.where(known.std(0) > 0, known.std(0), 1.0)).float()
        self.training, self.validation, self.testing = values.unfold(0, self.lags + 1, 1).tensor_split(ends)
        """[T, N, lags + 1] each."""
        loops = torch.arange(values.shape[1]).expand(2, -1)
        self.edges = torch.cat([torch.from_numpy(signal.edges), loops], 1).unique(dim=1)

    def __call__(self, settings: Mapping[str, Any]) -> float:
        return self._error(self.train(settings), self.validation)

    def test(self, settings: Mapping[str, Any]) -> float:
        """The same network's error on the test times."""
        return self._error(self.train(settings), self.testing)

    def train(self, settings: Mapping[str, Any]) -> Network:
        chosen: Any = DEFAULTS | {checks.choice("a setting", key, *DEFAULTS): value for key, value in settings.items()}
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(self.seed)
            batches = torch.randint(len(self.training), (self.steps, self.batch_size))
            network = Network(self.lags, self.edges, chosen["width"], chosen["heads"], chosen["dropout"])
            optimizer = torch.optim.Adam(network.parameters(), chosen["learning_rate"], fused=True)
            for times in batches:
                optimizer.zero_grad()
                windows = self.training[times]
                F.mse_loss(network(windows[..., :-1]), windows[..., -1]).backward()
                optimizer.step()
        return network.eval()

    @torch.no_grad()
    def _error(self, network: Network, windows: Tensor) -> float:
        forecast = torch.cat([network(part[..., :-1]) for part in windows.split(4 * self.batch_size)])
        return float(F.mse_loss(forecast, windows[..., -1]))
