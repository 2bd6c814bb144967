"""Solutions as files and pictures."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lit_rl.runs.outputs import PathLike, output_format, write_table
from lit_rl.solving.results import Result
from lit_rl_datamodules import Problem, TensorTask
from lit_rl_datamodules.tasks.base import Figure

type Solved = Sequence[tuple[Problem, Result]]


def suffixes(task: TensorTask) -> list[str]:
    """Those of the files that a task's solutions can be written to."""
    return [*task.formats, *([".csv"] if type(task).table is not TensorTask.table else []), ".json"]


def numbered(path: PathLike, count: int) -> list[Path]:
    """The path itself for one file, and for several the same with `_1`, `_2` and so on."""
    first = Path(path)
    return [first] if count == 1 else [first.with_stem(f"{first.stem}_{number + 1}") for number in range(count)]


def write(task: TensorTask, solved: Solved, path: PathLike) -> None:
    """JSON and CSV have all solutions in one file. A task's own format has a file for each."""
    if (suffix := output_format(path, suffixes(task))) == ".csv":
        tables = ((problem.name, task.table(problem, result.solution)) for problem, result in solved)
        write_table(path, [{"instance": name, **row} for name, rows in tables for row in rows])
        return
    if suffix in task.formats:
        texts = [task.formats[suffix](problem, result.solution, result.cost) for problem, result in solved]
    else:
        texts = [json.dumps([result.as_json() for _, result in solved])]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    for target, text in zip(numbered(path, len(texts)), texts, strict=True):
        target.write_text(text, encoding="utf-8", newline="")


def plot_solution(task: TensorTask, problem: Problem, result: Result, path: PathLike) -> None:
    with _figure(path) as figure:
        task.plot(problem, result.solution, figure)
        others = {"policy": result.policy_cost, "baseline": result.baseline_cost}
        beside = ", ".join(f"{name} {cost:,.6g}" for name, cost in others.items() if cost is not None)
        figure.suptitle(f"{result.name[:60]}: cost {result.cost:,.6g} ({beside})", parse_math=False)


def plot_front(
    task: TensorTask,
    name: str,
    found: Sequence[Mapping[str, Any]],
    baseline: Sequence[Mapping[str, Any]],
    path: PathLike,
) -> None:
    """`found` and `baseline` are the `details` of solutions."""
    with _figure(path) as figure:
        axes, (across, up) = figure.subplots(), task.objectives
        for label, points, style in (("best found", found, "o-"), ("baseline", baseline, "x")):
            axes.plot([each[across] for each in points], [each[up] for each in points], style, label=label)
        axes.set(xlabel=across, ylabel=up)
        axes.set_title(name[:60], parse_math=False)
        axes.grid(alpha=0.3)
        axes.legend()


@contextmanager
def _figure(path: PathLike) -> Iterator[Figure]:
    import matplotlib.figure  # slow to import

    yield (figure := matplotlib.figure.Figure(figsize=(7, 6), layout="constrained"))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
