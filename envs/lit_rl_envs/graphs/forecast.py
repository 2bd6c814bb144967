"""A graph attention network (Veličković et al. 2018) that forecasts each node's next value."""

import csv
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.support.cells import as_cell
from lit_rl_envs.graphs import signals
from lit_rl_envs.graphs.network import Forecaster

SHARES = (0.7, 0.85)
"""The shares of the series at which the training times end, and the validation times."""
DEFAULTS = {"learning_rate": 3e-3, "width": 64, "heads": 4, "dropout": 0.1}


class GraphForecast:
    """Trains a network with the given settings, and returns its mean squared error on the validation times.

    The first 70% of the times train, the next 15% validate and the rest test. Values are standardised by the first.

    Args:
        data: A JSON file with `edges` and `FX`, or a CSV file with a row for each time and a column for each node. By
            default a generated signal.
        lags: The past values that the network reads.
        steps: Optimiser steps in a trial.
        batch_size: How many times each optimiser step learns from.
        seed: Every trial starts from this, so that equal settings give equal losses.
        adjacency: With a CSV file, another that has the weight of the edge from each row's node to each column's.
        decimal: The decimal mark of these two. Needed only where they do not show it.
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
        adjacency: str | Path | None = None,
        decimal: Literal[".", ","] | None = None,
    ) -> None:
        self.lags, self.steps = checks.count("lags", lags), checks.count("steps", steps)
        self.batch_size, self.seed = checks.count("batch_size", batch_size), checks.count("seed", seed, 0, 2**32)
        self._signal = signal = signals.of(data, adjacency, checks.choice("decimal", decimal, None, ".", ","))
        checksum = zlib.crc32(
            b"".join(part.tobytes() for part in (signal.edges, signal.values, signal.weights) if part is not None)
        )
        self.name = f"GraphForecast(data {checksum}, {lags=}, {steps=}, {batch_size=}, {seed=})"
        values, count = torch.from_numpy(signal.values), len(signal.values) - self.lags
        if count < 10:
            raise InputError(f"The series has {len(values)} times. With {self.lags} lags it needs {self.lags + 10}.")
        ends = [int(count * share) for share in SHARES]
        known = values[: ends[0] + self.lags]
        self._mean, self._deviation = known.mean(0), torch.where(known.std(0) > 0, known.std(0), 1.0)
        values = ((values - self._mean) / self._deviation).float()
        self.training, self.validation, self.testing = values.unfold(0, self.lags + 1, 1).tensor_split(ends)
        """[T, N, lags + 1] each."""
        self.edges, self._weights = _with_loops(signal)
        self._linear = self._least_squares(self._network(DEFAULTS).inputs)

    def __call__(self, settings: Mapping[str, Any]) -> float:
        return self._error(self.train(settings), self.validation)

    def test(self, settings: Mapping[str, Any]) -> float:
        """The same network's error on the test times."""
        return self._error(self.train(settings), self.testing)

    def report(self, settings: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
        """The errors of two baselines that know no graph. A `folder` gets the network, and its forecast."""
        with_one = partial(F.pad, pad=(0, 1), value=1.0)
        factors = self._least_squares(with_one)
        baselines: dict[str, Callable[[Tensor], Tensor]] = {
            "linear": lambda past: with_one(past) @ factors,
            "last_value": lambda past: past[..., -1],
        }
        parts = {"loss": self.validation, "test_loss": self.testing}
        errors = {name: {key: self._error(each, parts[key]) for key in parts} for name, each in baselines.items()}
        return {"baselines": errors} | ({} if folder is None else self._write(self.train(settings), folder))

    def train(self, settings: Mapping[str, Any]) -> Forecaster:
        chosen: Any = DEFAULTS | {checks.choice("a setting", key, *DEFAULTS): value for key, value in settings.items()}
        network = self._network(chosen)
        network.linear.copy_(self._linear)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(self.seed)
            optimizer = torch.optim.Adam(network.parameters(), chosen["learning_rate"], fused=True)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.steps)
            for times in torch.randint(len(self.training), (self.steps, self.batch_size)):
                optimizer.zero_grad()
                windows = self.training[times]
                F.mse_loss(network(windows[..., :-1]), windows[..., -1]).backward()
                optimizer.step()
                schedule.step()
        return network.eval()

    def _network(self, chosen: Mapping[str, Any]) -> Forecaster:
        sizes = self.lags, chosen["width"], chosen["heads"], chosen["dropout"]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            network = Forecaster(len(self._mean), self.edges, self._weights, *sizes)
        network.mean, network.deviation = self._mean, self._deviation
        return network

    def _least_squares(self, inputs: Callable[[Tensor], Tensor]) -> Tensor:
        """The factors of each node's `inputs` that fit the training times best."""
        parts = self.training.split(4 * self.batch_size)
        rows = (torch.cat([inputs(part[..., :-1]), part[..., -1:]], 2).flatten(0, 1).double() for part in parts)
        moments = torch.stack([part.T @ part for part in rows]).sum(0)
        return (torch.linalg.pinv(moments[:-1, :-1], rtol=1e-10, hermitian=True) @ moments[:-1, -1]).float()  # type: ignore[no-any-return]

    @torch.no_grad()
    def _error(self, model: Callable[[Tensor], Tensor], windows: Tensor) -> float:
        forecast = torch.cat([model(part[..., :-1]) for part in windows.split(4 * self.batch_size)])
        return float(F.mse_loss(forecast, windows[..., -1]))

    def _write(self, network: Forecaster, folder: Path) -> dict[str, str]:
        """The forecast has a row for each test time, and one for the time after the last."""
        values, paths = self._signal.values, {"model": folder / "model.pt", "forecast": folder / "forecast.csv"}
        folder.mkdir(parents=True, exist_ok=True)
        network.save(paths["model"])
        with paths["forecast"].open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["row", *map(as_cell, self._signal.names or range(values.shape[1]))])
            for time in range(len(values) - len(self.testing), len(values) + 1):
                writer.writerow([time, *(f"{each:.7g}" for each in network.forecast(values[:time]).tolist())])
        return {key: str(path) for key, path in paths.items()}


def _with_loops(signal: signals.Signal) -> tuple[Tensor, Tensor]:
    """The distinct [2, E] edges, with one from each node to itself, and their weights."""
    edges, loops = torch.from_numpy(signal.edges), torch.arange(signal.values.shape[1]).expand(2, -1)
    weights = torch.ones(edges.shape[1]) if signal.weights is None else torch.from_numpy(signal.weights).float()
    edges, places = torch.cat([edges, loops], 1).unique(dim=1, return_inverse=True)
    return edges, weights.new_zeros(edges.shape[1]).scatter(0, places[: len(weights)], weights)
