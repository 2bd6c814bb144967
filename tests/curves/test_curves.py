"""Learning curves: the statistics, the grouping of runs and the picture."""

import json
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import yaml
from matplotlib.text import Text
from scipy import stats

from lit_rl import InputError
from lit_rl.cli import main
from lit_rl.curves.figure import plot_curves
from lit_rl.curves.summary import interval, iqm, learning_curves


def write(folder, values, seed=0, model="PPO", metric="val/return", data=(), trainer=(), **arguments):
    """A run whose `values` are by step, at ten steps a second."""
    Path(folder).mkdir(parents=True)
    rows = [{"env_steps": step, "seconds": step / 10, metric: value} for step, value in values.items()]
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "seed_everything": seed,
        "trainer": {"default_root_dir": folder, **dict(trainer)},
        "model": {"class_path": f"lit_rl.{model}", "init_args": {"gamma": 0.99} | arguments},
        "data": {"env": "Toy-v0", **dict(data)},
    }
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([7], 7), ([1, 2, 9], 4), ([100, 2, 4, -50], 3), ([0, 1, 2, 6, 99], 3), ([8, 1, 7, 2, 6, 3, 4, 1000], 5)],
)
def test_the_interquartile_mean(values, expected):
    assert iqm(values) == expected == stats.trim_mean(values, 0.25)


def test_the_interval_of_worked_cases():
    # Resamples of (0, 0, 3) have the means 0, 1, 2 and 3 with chances of 8, 12, 6 and 1 in 27.
    assert np.ravel(interval(np.array([[0.0, 0, 3]]), 0.8)).tolist() == [0, 2]
    assert np.ravel(interval(np.array([[0.0, 0, 3]]), 0.99)).tolist() == [0, 3]
    # Of (0, 0, 0, 8), the 8 is drawn at most once in 189 of 256, which gives 0; twice in 54, which gives 4.
    assert np.ravel(interval(np.array([[0.0, 0, 0, 8]]), 0.7)).tolist() == [0, 4]
    assert np.ravel(interval(np.array([[0.0, 0, 0, 8]]), 0.3)).tolist() == [0, 0]


def test_the_interval_agrees_with_scipy_and_only_the_seed_changes_it():
    values = np.random.default_rng(0).normal(size=(1, 20))
    reference = stats.bootstrap(
        values, lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", random_state=0
    ).confidence_interval
    assert np.ravel(interval(values)) == pytest.approx(reference, abs=0.04)
    assert np.array_equal(interval(values), interval(values[:, ::-1]))
    assert not np.array_equal(interval(values), interval(values, seed=1))


def test_runs_are_summarised_only_where_all_have_data():
    write("runs/a", {10: 0, 30: 20, 50: 40})
    write("runs/deep/b", {20: 100, 25: None, 40: 200}, seed=1)
    (curve,) = learning_curves(["runs", "runs/a"])
    assert (curve.x.tolist(), curve.iqm.tolist()) == ([20, 30, 40], [55, 85, 115])
    assert (curve.low.tolist(), curve.high.tolist()) == ([10, 20, 30], [100, 150, 200])
    assert learning_curves("runs", x="time")[0].x.tolist() == [2, 3, 4]
    lines = [line.get_xydata().tolist() for line in plot_curves("runs").axes[0].lines]
    assert lines == [[[20, 55], [30, 85], [40, 115]], [[10, 0], [20, 10]], [[40, 30], [50, 40]]]


def test_runs_that_do_not_overlap_are_drawn_one_by_one():
    write("runs/a", {10: 1})
    write("runs/b", {20: 2, 30: 3}, seed=1)
    assert learning_curves("runs")[0].x.size == 0
    assert [line.get_ydata().tolist() for line in plot_curves("runs", "out.svg").axes[0].lines] == [[], [1], [2, 3]]


def test_a_dense_run_is_averaged_and_not_sampled():
    write("run", {step: step % 2 for step in range(2000)}, metric="train/return")
    (curve,) = learning_curves("run")
    assert (curve.metric, set(curve.iqm), len(curve.x)) == ("train/return", {0.5}, 200)


def test_labels_show_what_differs():
    points = {1: 1}
    for seed in (0, 1):
        write(f"runs/{seed}", points, seed, trainer={"max_epochs": seed or None, "deterministic": None})
    write("runs/2", points, gamma=0.9, net_arch=[8, 8])
    write("runs/10", points, model="SAC", gamma=0.5, data={"env_kwargs": {"wind": 2.0}})
    write("runs/11", points, gamma=0.1, data={"env": "Other-v0"})
    write("runs/12", points)
    Path("runs/12/config.yaml").unlink()
    assert [(curve.label, curve.task, len(curve.runs)) for curve in learning_curves("runs")] == [
        ("PPO, gamma=0.99", "Toy-v0", 2),
        ("PPO, gamma=0.9, net_arch=[8, 8]", "Toy-v0", 1),
        ("SAC, env_kwargs.wind=2", "Toy-v0", 1),
        ("PPO", "Other-v0", 1),
        ("runs/12", "", 1),
    ]


def test_what_would_mislead_gets_a_warning():
    write("runs/a", {1: 1})
    write("runs/b", {1: 1})
    write("runs/c", {1: 1}, metric="train/return", gamma=0.5)
    with pytest.warns(UserWarning) as notes:
        learning_curves("runs")
        learning_curves(["runs/a", "runs/c"], "train/return", labels=["mine", "mine"])
    text = " ".join(str(note.message) for note in notes)
    for part in ("runs/a, runs/b share the seed 0", "want of val/return: runs/c", "'mine' differ in model.gamma"):
        assert part in text


def test_a_line_that_is_being_written_is_skipped_but_a_damaged_one_is_not():
    write("run", {1: 1, 2: 2})
    file = Path("run/metrics.jsonl")
    file.write_text(file.read_text() + '{"env_steps": 3, "seconds": 0.3, "val/return": 3')
    assert learning_curves("run")[0].iqm.tolist() == [1, 2]
    file.write_text(file.read_text() + "\n")
    with pytest.raises(InputError, match=r"Line 3 of run/metrics\.jsonl"):
        learning_curves("run")


def test_users_text_stays_text():
    odd = r"_$\frac{$ 5%"
    write("run", {1: 1, 2: 2}, metric=odd, data={"env": odd})
    figure = plot_curves("run", "out.png", odd, labels=[odd], title=odd)
    shown = [text for text in figure.findobj(Text) if odd in text.get_text()]
    assert (len(shown), any(text.get_parse_math() for text in shown)) == (4, False)
    assert not figure.axes[0].collections  # one run has no band


@pytest.fixture
def plot(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for seed in range(3):
        write(f"runs/{seed}", {10: 0, 20: seed}, seed)
    return lambda line: main(["plot", *line.split()])


def test_the_command_draws_and_prints_the_last_point(plot, capsys):
    plot("runs --output out/curves.png --x time --metric val/return")
    assert matplotlib.image.imread("out/curves.png").std() > 0.01
    last = {"label": "PPO", "task": "Toy-v0", "metric": "val/return", "runs": 3, "time": 2, "iqm": 1}
    assert json.loads(capsys.readouterr().out) == last | {"low": 0, "high": 2}


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("runs --metrics val/cost", "No run has logged val/cost. They have: val/return."),
        ("nowhere", "nowhere does not exist"),
        ("empty", "no run in empty"),
        ("runs --labels a b", "one label for each folder"),
        ("runs --output curves.txt", "must end in"),
        ("runs --confidence 95", "`confidence` must be between 0 and 1"),
    ],
)
def test_a_mistake_gets_a_message(plot, line, text):
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match=text):
        plot(line)
