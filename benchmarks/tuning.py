"""Search the graph objective with PPO, at random and with Optuna's TPE, and print the losses at equal budgets."""

import argparse
from typing import Any

import numpy as np
import optuna
import torch

import lit_rl
from lit_rl.tuning.space import SearchSpace
from lit_rl_envs.graphs.forecast import GraphForecast

Trials = list[tuple[float, dict[str, Any]]]


def ppo(objective: GraphForecast, budget: int, seed: int) -> Trials:
    return [(trial.loss or np.inf, trial.settings) for trial in lit_rl.tune(objective, trials=budget, seed=seed).trials]


def random(objective: GraphForecast, budget: int, seed: int) -> Trials:
    actions = np.random.default_rng(seed).uniform(-1, 1, (budget, len(objective.space)))
    return [(objective(settings), settings) for settings in map(SearchSpace(objective.space).settings, actions)]


def tpe(objective: GraphForecast, budget: int, seed: int) -> Trials:
    def suggest(
        trial: optuna.Trial, name: str, low: float, high: float, log: bool = False, integer: bool = False
    ) -> Any:
        return (trial.suggest_int if integer else trial.suggest_float)(name, low, high, log=log)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(lambda t: objective({name: suggest(t, name, **r) for name, r in objective.space.items()}), budget)
    return [(trial.value, trial.params) for trial in study.trials]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a graph and its series; by default generated")
    parser.add_argument("--seeds", type=int, default=10, help="each seeds the search and the objective's training")
    args, budgets = parser.parse_args(), (25, 50, 200)
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    results = {}
    for method in (random, ppo, tpe):
        rows = []
        for seed in range(args.seeds):
            trials = method(graph := GraphForecast(args.data, seed=seed), budgets[-1], seed)
            winners = [min(trials[:budget], key=lambda trial: trial[0]) for budget in budgets]
            rows.append([*(loss for loss, _ in winners), graph.test(winners[-1][1])])
        results[method.__name__] = np.array(rows)
    print("| Search | Best of 25 | Of 50 | Of 200 | Less random's | Seeds ahead of random | The winner's test loss |")
    print("|---|---|---|---|---|---|---|")
    for name, table in results.items():
        lead, means = table[:, 2] - results["random"][:, 2], [f"{mean:.4f}" for mean in table.mean(0)]
        difference = f"{lead.mean():.4f} ± {lead.std(ddof=1) / len(lead) ** 0.5:.4f}"
        print("|", " | ".join([name, *means[:3], difference, str((lead < 0).sum()), means[3]]), "|")
