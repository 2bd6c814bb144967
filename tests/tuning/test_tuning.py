"""Hyper-parameter search."""

import json
import math
import random
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence

import lit_rl
from helpers import DATA, needs_data
from lit_rl import DDPG, DQN, PPO, SAC, TD3, InputError, SearchEnv, tune
from lit_rl.cli import main
from lit_rl.tuning import probing
from lit_rl.tuning.space import SearchSpace
from lit_rl_envs.graphs import signals
from lit_rl_envs.graphs.forecast import DEFAULTS, GraphForecast
from lit_rl_envs.graphs.network import Forecaster

SPACE = {
    "kind": {"choices": ["a", (1, 2), None]},
    "rate": {"low": 1e-5, "high": 1e-1, "log": True},
    "share": {"low": -2, "high": 6},
    "width": {"low": 32, "high": 35, "integer": True},
}
START = {"kind": None, "rate": 1e-3, "share": 0, "width": 33}


class Bowl:
    def __init__(self, scale=1.0, offset=0.0, stop_at=None):
        self.scale, self.offset, self.stop_at, self.calls = scale, offset, stop_at, 0

    def __call__(self, settings):
        self.calls += 1
        if self.calls == self.stop_at:
            signal.raise_signal(signal.SIGINT)
        error = (math.log10(settings["rate"]) + 2) ** 2 + (settings["share"] / 2) ** 2 + (settings["kind"] != "a")
        return self.offset + self.scale * (error + 1e-3 * random.random())


def history(search):
    return json.loads(json.dumps([trial[:4] for trial in search.trials]))


def test_actions_map_to_each_kind_of_range_and_back():
    space = SearchSpace(SPACE)
    assert space.settings([-1] * 4) == {"kind": "a", "rate": 1e-5, "share": -2, "width": 32}
    assert space.settings([0, 0, 0, 0.1]) == {"kind": (1, 2), "rate": 1e-3, "share": 2, "width": 34}
    assert space.settings([9] * 4) == {"kind": None, "rate": 0.1, "share": 6, "width": 35}
    drawn = [space.settings([action] * 4) for action in np.linspace(-0.999, 0.999, 120)]
    assert np.bincount([each["width"] - 32 for each in drawn]).tolist() == [30] * 4
    assert all(space.settings(space.action(each)) == each for each in drawn)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"low": 0, "high": 1, "log": True}, "above 0"),
        ({"low": 2, "high": 1}, "x.high"),
        ({"low": 0.5, "high": 2, "integer": True}, "whole"),
        ({"min": 0, "max": 1}, "'min'"),
        ({"choices": [print]}, "JSON"),
        ([0, 1], "low"),
    ],
)
def test_a_bad_range_is_named(given, message):
    with pytest.raises(InputError, match=message):
        tune(Bowl(), {"x": given})


def test_rewards_and_observations_by_hand():
    def play(reward):
        losses = iter([3.0, 1.0, math.nan, 2.0])
        env = SearchEnv(lambda _: next(losses), {"x": {"low": 0, "high": 1}}, 4, reward=reward)
        env.reset()
        steps = [env.step(np.float32([action])) for action in (0.5, -0.5, 0, 1)]
        with pytest.raises(InputError, match="budget of 4"):
            env.step(np.float32([0]))
        return steps

    observation, reward, ended, _, _ = zip(*play("inverse"), strict=True)
    assert (reward, ended) == (pytest.approx((0.75, 1, -0.5, 1 / 3)), (False, False, False, True))
    assert observation[-1] == pytest.approx([1, 1 / 3, -0.5, 0.5])
    assert [step[1] for step in play("rank")] == [0.5**2 + 0.5, 0.75**2 + 0.5, -0.5, 0.625**2]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("algorithm", [PPO, SAC, TD3, DDPG])
@pytest.mark.parametrize("budget", [1, 21])
def test_the_budget_is_spent_exactly_and_the_best_ever_wins(algorithm, budget):
    search = tune(bowl := Bowl(), SPACE, budget, algorithm=algorithm, initial=START)
    assert (bowl.calls, len(search.trials), search.trials[0].settings) == (budget, budget, START)
    assert search.best.loss == min(trial.loss for trial in search.trials)


def test_ppo_beats_random_search_whatever_the_losses_scale_and_sign():
    found = [tune(Bowl(), SPACE, 100, method="ppo", seed=seed) for seed in range(3)]
    space, rng = SearchSpace(SPACE), np.random.default_rng(0)
    chance = [min(Bowl()(space.settings(rng.uniform(-1, 1, 4))) for _ in range(100)) for _ in range(20)]
    assert np.mean([search.best.loss for search in found]) < np.mean(chance) / 2
    assert [t.settings for t in tune(Bowl(1e6, -1e9), SPACE, 100, method="ppo").trials] == [
        t.settings for t in found[0].trials
    ]


def test_the_default_method_needs_few_trials_and_goes_on_as_if_it_never_stopped():
    space = {"x": {"low": -5, "high": 9}, "kind": SPACE["kind"]}

    def loss(settings):
        return (settings["x"] - 2) ** 2 + (settings["kind"] != (1, 2))

    tune(loss, space, 15, log="log")
    search = tune(loss, space, 17, log="log", resume=True)
    assert search.best.loss < 0.01
    assert history(search) == history(tune(loss, space, 17))


def test_the_pretrained_method_closes_in_whatever_the_losses_scale_and_repeats_no_trial():
    found = [tune(Bowl(*scale), SPACE, 50, method="pretrained") for scale in ((), (1e6, -1e9))]
    assert found[0].best.loss < 0.02
    assert [trial.settings for trial in found[0].trials] == [trial.settings for trial in found[1].trials]
    few = tune(lambda settings: settings["width"], {"width": SPACE["width"]}, 4, method="pretrained")
    assert sorted(trial.loss for trial in few.trials) == [32, 33, 34, 35]


def test_the_tuners_task_rewards_the_fall_of_the_regret():
    env, total, ended = lit_rl.TaskEnv(probing.Probing()), 0.0, False
    env.reset(seed=0)
    while not ended:
        _, reward, ended, *_ = env.step(np.array([probing.ANYWHERE + 6, 0]))
        total += reward
    first, least = vars(env)["_state"]["losses"][0, 0].item(), vars(env)["_state"]["losses"].min().item()
    assert total == pytest.approx(math.log((first + 1e-4) / (least + 1e-4)), 1e-4)
    assert total > 1


@pytest.mark.filterwarnings("ignore:QMCSampler")
def test_any_of_optunas_samplers_can_be_given():
    space = {"width": SPACE["width"]}
    search = tune(
        lambda settings: settings["width"], space, 3, method=optuna.samplers.QMCSampler(), initial={"width": 35}
    )
    assert [trial.settings["width"] for trial in search.trials] == [35, 32, 34]


@pytest.mark.parametrize("method", ["gp", "ppo"])
def test_a_search_whose_first_trials_all_raise_ends_with_the_error(method):
    with pytest.raises(InputError, match=r"All 5 trials failed.*KeyError: 'typo'"):
        tune(lambda settings: settings["typo"], SPACE, 100, method=method)


@pytest.mark.parametrize("method", ["tpe", "ppo"])
def test_failures_count_as_bad_and_the_search_moves_away_from_them(method):
    def brittle(settings):
        return 1 / 0 if settings["share"] > 3 else -math.inf if settings["share"] > 2 else Bowl()(settings)

    search = tune(brittle, SPACE, 80, method=method)
    errors = [trial.error for trial in search.trials]
    assert {error[:17] for error in errors if error} == {"ZeroDivisionError", "The loss is -inf."}
    assert sum(map(bool, errors[40:])) < sum(map(bool, errors[:40]))
    with pytest.raises(InputError, match=r"All 3 trials failed.*KeyError"):
        tune(lambda settings: settings["typo"], SPACE, 3)


@pytest.mark.parametrize("method", ["tpe", "pretrained", "ppo"])
def test_a_stopped_search_goes_on_as_if_it_never_stopped(method):
    tune = partial(lit_rl.tune, method=method)
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        tune(Bowl(stop_at=14), SPACE, 30, log="log", initial=START)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with Path("log").open("a") as file:
        file.write('{"number": 14, "sett')
    whole = history(tune(Bowl(), SPACE, 40, initial=START))
    for budget, calls in ((30, 17), (30, 0), (40, 10)):
        assert history(tune(bowl := Bowl(), SPACE, budget, log="log", resume=True, initial=START)) == whole[:budget]
        assert bowl.calls == calls
    other = tune(bowl := Bowl(), SPACE, 45, log="log", resume=True, seed=1)
    assert (history(other)[:40], bowl.calls, len(Path("log").read_text().splitlines())) == (whole, 5, 46)


def test_another_file_or_search_is_refused_and_left_alone():
    tune(Bowl(), SPACE, 2, log="log")
    Path("notes").write_text("mine")
    Path("damaged").write_text(Path("log").read_text().replace('"loss"', "loss", 1))
    for objective, space, log, message in (
        (Bowl(), SPACE, "notes", "no log of trials"),
        (Bowl(), SPACE, "damaged", "trial 1 is damaged"),
        (Bowl(), SPACE | {"share": {"low": 0, "high": 1}}, "log", "another space"),
        (len, SPACE, "log", "another objective"),
    ):
        before = Path(log).read_text()
        with pytest.raises(InputError, match=message):
            tune(objective, space, 5, log=log, resume=True)
        assert Path(log).read_text() == before


def test_partials_and_graphs_have_logs_of_their_own():
    for log, (first, second) in enumerate(
        [(partial(len), partial(print)), (GraphForecast(steps=1), GraphForecast(steps=2))]
    ):
        tune(first, GraphForecast.space, 1, log=str(log))
        with pytest.raises(InputError, match="another objective"):
            tune(second, GraphForecast.space, 1, log=str(log), resume=True)


def test_a_script_that_exits_and_a_failing_test_lose_nothing():
    def script(settings):
        return sys.exit(2) if settings["share"] > 2 else 1.0

    script.test = lambda settings: 1 / 0
    with pytest.warns(UserWarning, match="ZeroDivision"):
        search = tune(script, SPACE, 10)
    assert ({trial.loss for trial in search.trials}, search.test_loss) == ({1, None}, None)


def test_the_objective_keeps_the_callers_modes_and_the_caller_its_generators():
    seen, before = set(), torch.get_rng_state()
    tune(lambda _: seen.add((torch.is_grad_enabled(), torch.get_num_threads())) or torch.rand(()), SPACE, 9)
    assert (seen, torch.equal(before, torch.get_rng_state())) == ({(True, torch.get_num_threads())}, True)
    with pytest.raises(InputError, match="Box"):
        tune(Bowl(), SPACE, algorithm=DQN)


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *flags: main(["tune", *flags]) or json.loads(capsys.readouterr().out)


def test_the_command_searches_a_users_function(run):
    Path("my_loss.py").write_text("def loss(settings):\n    return abs(settings['rate'] - 0.01)\n")
    Path("search.yaml").write_text("objective: my_loss:loss\nspace:\n  rate: {low: 1e-4, high: 1, log: true}\n")
    first = run("--config=search.yaml", "--trials=2e1", "--method=TPE")
    assert (first["trials"], first["loss"]) == (20, abs(first["settings"]["rate"] - 0.01))
    assert run("--config=search.yaml", "--trials=24", "--model=sac", "--resume")["loss"] <= first["loss"]


def test_an_earlier_search_is_continued_only_on_request():
    SearchEnv(Bowl(), SPACE, 2, log="log", name="Bowl")
    tune(Bowl(), SPACE, 2, log="log")
    before = Path("log").read_bytes()
    for start in (tune, SearchEnv):
        with pytest.raises(InputError, match=r"log already holds.*resume=True"):
            start(Bowl(offset=5), SPACE, 2, log="log")
    assert Path("log").read_bytes() == before
    assert len(SearchEnv(Bowl(), SPACE, 3, log="log", resume=True, name="Bowl").trials) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": True}, "needs the `log`"),
        ({"algorithm_kwargs": {"total_timesteps": 2}}, "give `trials`"),
        ({"method": "tpe", "reward": "rank"}, "`reward` is for the method 'ppo'"),
        ({"output": "folder"}, "`report` method"),
    ],
)
def test_an_argument_that_would_go_unused_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        tune(Bowl(), SPACE, 5, **options)


def test_the_command_starts_a_new_log_after_an_edit_and_resumes_the_latest(run):
    def search(loss, *flags):
        sys.modules.pop("edited", None)
        Path("edited.py").write_text(f"def loss(settings):\n    return {loss}\n")
        found = run("--objective=edited:loss", "--space={x: {low: 0, high: 1}}", "--trials=2", *flags)
        return found["loss"], found["trials"], found["log"]

    assert search(1) == (1, 2, "trials.jsonl")
    first = Path("trials.jsonl").read_bytes()
    assert search(20) == (20, 2, "trials_2.jsonl")
    for flag, message in (("--log=trials.jsonl", "--resume"), ("--model_kwargs.nosuch=1", "nosuch")):
        with pytest.raises(SystemExit, match=message):
            search(20, flag)
    assert search(300, "--resume", "--trials=3") == (20, 3, "trials_2.jsonl")
    assert Path("trials.jsonl").read_bytes() == first


# The graph objective


def test_the_command_reports_the_winners_test_loss(run):
    found = run("--objective=graph_attention", "--objective_kwargs.steps=5", "--trials=3")
    objective = GraphForecast(steps=5)
    assert (found["loss"], found["test_loss"]) == (objective(found["settings"]), objective.test(found["settings"]))
    assert found["loss"] != found["test_loss"]


def test_the_winner_beats_both_baselines_where_neighbours_matter_and_is_written(run):
    found = run("--objective=graph_attention", "--objective_kwargs.steps=5", "--trials=2", "--output=winner")
    linear, last = (found["baselines"][name]["test_loss"] for name in ("linear", "last_value"))
    assert found["test_loss"] < 0.8 * linear < 0.8 * last
    values, rows = signals.generate(0).values, np.loadtxt(found["forecast"], delimiter=",", skiprows=1)
    assert rows[-1] == pytest.approx([500, *Forecaster.load(found["model"]).forecast(values).tolist()], abs=1e-5)
    errors = (rows[:-1, 1:] - values[1 - len(rows) :]) / values[:351].std(0, ddof=1)
    assert np.mean(errors**2) == pytest.approx(found["test_loss"], 1e-3)


def test_attention_learns_what_the_linear_model_cannot():
    objective = GraphForecast(steps=100, batch_size=32)
    vars(objective)["_linear"].zero_()
    assert objective(DEFAULTS | {"learning_rate": 1e-2}) < objective(DEFAULTS | {"learning_rate": 1e-5}) / 2


@pytest.mark.parametrize(
    ("series", "adjacency", "names"),
    [
        ("1,2.5\n3,4\n5,6\n", "1,0.5\n0,1\n", []),
        ("week,7,9\n52,1,2.5\n1,3,4\n2,5,6\n", "id,9,7\n9,1,0\n7,0.5,1\n", ["7", "9"]),
        ("773869,767541\n1,2.5\n3,4\n5,6\n", "1,0.5\n0,1\n", ["773869", "767541"]),
        ("Speeds\ndate;u;v\n2024-01-03;5;6\n2024-01-01;1;2,5\n2024-01-02;3;4\n", ",v,u\nv,1,0\nu,0.5,1\n", ["u", "v"]),
    ],
)
def test_a_pair_of_sheets(series, adjacency, names):
    Path("series.csv").write_text(series)
    Path("edges.csv").write_text(adjacency)
    found = signals.of("series.csv", "edges.csv")
    assert (found.values.tolist(), found.names) == ([[1, 2.5], [3, 4], [5, 6]], names)
    assert (found.edges.tolist(), found.weights.tolist()) == ([[0, 0, 1], [0, 1, 1]], [1, 0.5, 1])
    with pytest.raises(InputError, match="Give both"):
        signals.of("series.csv", None)


def written(**record):
    Path("graph.json").write_text(json.dumps({"edges": [[0, 1]], "FX": [[step, 5] for step in range(24)]} | record))
    return Path("graph.json")


def test_the_split_is_in_time_order_and_later_values_do_not_leak():
    objective = GraphForecast(written())
    known = torch.arange(18.0)
    times = [
        (part[:, 0, -1] * known.std() + known.mean()).round().tolist()
        for part in vars(objective).values()
        if getattr(part, "ndim", 0) == 3
    ]
    assert times == [[*range(4, 18)], [18, 19, 20], [21, 22, 23]]
    assert math.isfinite(objective(DEFAULTS))


def test_edges_may_name_nodes_and_faults_are_named():
    assert signals.read(written(edges=[[1, 2]], node_ids=[1, 2])).edges.tolist() == [[0], [1]]
    for names in (["u", "v"], {"v": 1, "u": 0}):
        assert data_equivalence(
            signals.read(written(edges=[["u", "v"]], node_ids=names))[:2], signals.read(written())[:2]
        )
    for record, message in (
        ({"edges": [[0, 2]]}, "names 2"),
        ({"FX": [[1, None]]}, "row 0"),
        ({"FX": [[1, 2]]}, "needs 14"),
    ):
        with pytest.raises(InputError, match=message):
            GraphForecast(written(**record))


@needs_data
def test_the_public_signal_is_forecast_better_than_by_its_mean():
    objective = GraphForecast(DATA / "graphs" / "chickenpox.json")
    assert sum(map(len, (objective.training, objective.validation, objective.testing))) == 521 - 4
    assert objective(DEFAULTS) < 0.8 * objective.validation[..., -1].square().mean()
