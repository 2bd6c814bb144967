"""What a sweep leaves: the winner's config and its score on fresh seeds, a table and a plot."""

import json
import math
from statistics import fmean
from typing import Any

import optuna
import yaml
from optuna.trial import FrozenTrial, TrialState

from lit_rl.runs.outputs import write_table
from lit_rl.tuning.samplers import settings_of
from lit_rl.tuning.sweep.runs import Failed
from lit_rl.tuning.sweep.study import Sweep, counted
from lit_rl_datamodules import InputError

FRESH_SEEDS = 1000
"""Is added to the seeds of the winner's further runs. The best of many scores is partly luck, and these are not."""
STATES = {TrialState.COMPLETE: "completed", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
_MARKERS = {"completed": ("o", "C0"), "pruned": ("x", "grey")}


def conclude(sweep: Sweep, study: optuna.Study) -> dict[str, Any]:
    """Write the files, and return a summary."""
    trials = [trial for trial in counted(study) if trial.state in STATES]
    write_table(sweep.folder / "trials.csv", [_row(sweep, trial) for trial in trials])
    settings = settings_of(sweep.space, (best := sweep.best(study)).params)
    config = {key: value for key, value in best.user_attrs["config"].items() if key != "seed_everything"}
    config["trainer"] = {key: value for key, value in config["trainer"].items() if key != "enable_progress_bar"}
    (sweep.folder / "best.yaml").write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")
    _draw(sweep, trials)
    seeds, folder = range(sweep.seed + FRESH_SEEDS, sweep.seed + FRESH_SEEDS + sweep.seeds), f"winner_{best.number}"
    try:
        fresh = [
            sweep.runner.run(sweep.folder / folder / f"seed_{n}", settings | {"seed_everything": n}) for n in seeds
        ]
    except Failed as failure:
        raise InputError(f"{sweep.folder / 'best.yaml'} is written, but fails on a fresh seed. {failure}") from None
    counts = {name: sum(trial.state is state for trial in trials) for state, name in STATES.items()}
    counts["running"] = sum(trial.state is TrialState.RUNNING for trial in counted(study))
    scores = {"score": best.value, "fresh_score": fmean(fresh), "fresh_scores": fresh}
    return {"trial": best.number, "settings": settings, **scores, **counts, "config": str(sweep.folder / "best.yaml")}


def _row(sweep: Sweep, trial: FrozenTrial) -> dict[str, Any]:
    row = {"trial": trial.number, "state": STATES[trial.state], "score": trial.value}
    row |= {key: _cell(value) for key, value in settings_of(sweep.space, trial.params).items()}
    row |= {f"seed_{sweep.seed + at}": score for at, score in enumerate(trial.user_attrs.get("scores", ()))}
    seconds = round(trial.duration.total_seconds(), 1) if trial.duration else None
    return row | {"seconds": seconds, "folder": trial.user_attrs["folder"], "error": trial.user_attrs.get("error")}


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | tuple | dict) else value


def _draw(sweep: Sweep, trials: list[FrozenTrial]) -> None:
    """The scores by trial, and by each setting. A pruned trial has the score at which it was stopped."""
    from matplotlib.figure import Figure  # slow to import

    names = ["trial", *sweep.space.ranges][:16]
    columns, rows = min(4, len(names)), math.ceil(len(names) / 4)
    figure = Figure(figsize=(3.4 * columns, 3 * rows + 0.4), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for name, axes in zip(names, panels.flat, strict=False):
        for state, (marker, colour) in _MARKERS.items():
            own = [trial for trial in trials if STATES[trial.state] == state and trial.value is not None]
            places = [trial.params.get(name, trial.number) for trial in own]
            axes.plot(places, [trial.value for trial in own], marker, color=colour, label=state)
        axes.set_xlabel(name, parse_math=False)
        axes.grid(alpha=0.3)
        if (each := sweep.space.ranges.get(name)) and each.choices:
            labels = [str(_cell(choice))[:14] for choice in each.choices]
            axes.set_xticks(range(len(labels)), labels, parse_math=False)
        elif each and each.log and each.high >= 10 * each.low:
            axes.set(xscale="log", xlim=(each.low / 1.3, each.high * 1.3))
            axes.tick_params("x", which="minor", labelbottom=False)  # they would run into each other
        elif not each or each.integer:
            axes.locator_params("x", integer=True)
    for axes in panels.flat[len(names) :]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel(sweep.runner.monitor, parse_math=False)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(sweep.folder / "sweep.png", dpi=110)
