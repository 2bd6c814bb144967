"""The median regret of each method of `tune` on standard test functions."""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

import lit_rl
from lit_rl.tuning.search import METHODS

type Point = NDArray[np.float64]

UNTRAINED = "untrained"
"""The pretrained method with a random choice among its candidates, which shows what the policy adds."""


class Function(NamedTuple):
    loss: Callable[[Point], float]
    bounds: list[tuple[float, float]]
    least: float


def branin(x: Point) -> float:
    bowl = (x[1] - 5.1 / (4 * np.pi**2) * x[0] ** 2 + 5 / np.pi * x[0] - 6) ** 2
    return bowl + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x[0]) + 10


def hartmann(x: Point) -> float:
    widths = [[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]]
    centres = 1e-4 * np.array([[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]])
    return -np.dot([1, 1.2, 3, 3.2], np.exp(-(widths * (x - centres) ** 2).sum(1)))


def rosenbrock(x: Point) -> float:
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def ackley(x: Point) -> float:
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2))) - np.exp(np.mean(np.cos(2 * np.pi * x)))


FUNCTIONS = {
    "Branin, 2": Function(branin, [(-5, 10), (0, 15)], 0.397887357),
    "Hartmann, 3": Function(hartmann, [(0, 1)] * 3, -3.862779788),
    "Rosenbrock, 4": Function(rosenbrock, [(-2.048, 2.048)] * 4, 0),
    "Ackley, 6": Function(ackley, [(-15, 30)] * 6, 0),  # off the middle, where an untrained agent begins
}


def regrets(function: Function, method: str, budgets: list[int], seed: int) -> list[float]:
    space = {f"x{axis}": {"low": low, "high": high} for axis, (low, high) in enumerate(function.bounds)}
    if method == UNTRAINED:
        rng = np.random.default_rng(seed)
        with mock.patch.object(
            lit_rl.PPO, "predict", lambda _, seen: rng.integers(seen["pair_state"].shape[1], size=(1, 1))
        ):
            return regrets(function, "pretrained", budgets, seed)
    search = lit_rl.tune(
        lambda at: function.loss(np.array([*at.values()])), space, max(budgets), method=method, seed=seed
    )
    return [min(trial.loss or np.inf for trial in search.trials[:budget]) - function.least for budget in budgets]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, UNTRAINED], default=[*METHODS, UNTRAINED])
    parser.add_argument("--budgets", nargs="+", type=int, default=[25, 50, 200])
    args = parser.parse_args()
    for name, chosen in FUNCTIONS.items():
        for each in args.methods:
            started = time.process_time()
            medians = np.median([regrets(chosen, each, args.budgets, number) for number in range(args.seeds)], 0)
            seconds = (time.process_time() - started) / args.seeds
            print(
                f"| {name} | {each} |",
                " | ".join(f"{median:.2g}" for median in medians),
                f"| {seconds:.0f} |",
                flush=True,
            )
