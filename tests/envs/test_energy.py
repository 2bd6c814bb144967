"""The microgrid: its simulator, baselines and CSV files."""

import itertools
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lit_rl
from helpers import DATA, fit, needs_data, saved, small, task
from lit_rl import PPO, SAC, InputError
from lit_rl.cli import main
from lit_rl_datamodules.tasks.base import follow, seeded
from lit_rl_envs.energy import baselines, dispatch, schedules
from lit_rl_envs.energy.task import EnergyDispatch

TIMES = pd.date_range("2024-03-13", periods=48, freq="h")
COLUMNS = {"load": 1200.5 + 3 * np.arange(48), "pv": np.arange(48) % 24 * 1.25, "price": np.arange(48) / 4 - 1}


def table(times=TIMES, **columns):
    return pd.DataFrame({"time": times, **(columns or COLUMNS)})


def text(frame=None, **options):
    return (table() if frame is None else frame).to_csv(index=False, **options)


def read(*texts, **kwargs):
    for number, content in enumerate(texts):
        Path(f"{number}.csv").write_text(content, encoding="utf-8", newline="")
    return EnergyDispatch(**kwargs).read_all([Path(f"{number}.csv") for number in range(len(texts))])


def flat_day(load, price=2.0, **kwargs):
    return EnergyDispatch(**kwargs), read(text(table(TIMES[:24], load=load, pv=0, price=price)), **kwargs)[0]


def first_step(action, load=300, **kwargs):
    grid, problem = flat_day(load, **kwargs)
    state, reward, _ = grid.step(problem.instance, grid.reset(problem.instance), torch.tensor([action]))
    return {key: part[0].tolist() for key, part in state.items()}, reward.item()


# The simulator


def test_an_hours_cost_by_hand():
    state, reward = first_step([0.5, 1, 0.1, 0], load=180)
    assert (state["outputs"], state["imbalance"]) == ([100, 50, 0], 0)
    assert state["charge"] == pytest.approx(0.5 + 45 / 500)
    assert -1000 * reward == pytest.approx((34 + 300 + 30) + (2.5 + 500 + 40) + 80 * 2 - 45 * 2)


def test_exports_earn_half_and_what_the_battery_loses_counts():
    state, reward = first_step([-1.0, -1, -1, -1], load=60, charge_value=9)
    assert state["charge"] == pytest.approx(0.5 - 100 / 0.9 / 500)
    assert -1000 * reward == pytest.approx(-40 * 1 + 9 * 100 / 0.9)


@pytest.mark.parametrize(
    ("action", "load", "outputs", "battery", "imbalance"),
    [
        ([0, 0.5, -1, -1], 180, [80, 0, 0], 0, 0),
        ([0, 0.5, -1, -1], 250, [100, 0, 0], -50, 0),
        ([1, -1, -1, -1], 420, [100, 100, 100], -20, 0),
        ([0, 1, 1, 1], 30, [10, 50, 100], 30, 0),
        ([0, 0, 0, 0], 700, [100, 100, 200], -100, 100),
    ],
)
def test_an_action_is_corrected_where_the_grid_cannot_take_the_rest(action, load, outputs, battery, imbalance):
    state, _ = first_step([*map(float, action)], load)
    assert state["imbalance"] == pytest.approx(imbalance)
    if action[0] != 1:
        assert (state["outputs"], state["battery"]) == (pytest.approx(outputs), pytest.approx(battery))


@pytest.mark.parametrize("hours", [1, 0.25])
def test_no_action_leaves_an_imbalance_that_some_choice_of_generators_avoids(hours):
    grid, rows = EnergyDispatch().grid, 5000
    low, high = dispatch.table(grid, draws := torch.rand(rows, 12, dtype=torch.float64))[3:5]
    outputs, steps = (low + draws[:, :3] ** 3 * (high - low)) * (draws[:, 3:6] < 0.6), torch.full((rows,), hours)
    can, net = (
        dispatch.ranges(grid, outputs, 0.2 + 0.6 * draws[:, 6].round(decimals=1), steps),
        900 * draws[:, 7:8] - 200,
    )
    battery, outputs = dispatch.balanced(
        grid, can, net, *dispatch.decided(grid, can, outputs, steps, 2 * draws[:, 8:] - 1)
    )
    is_possible = torch.zeros(rows, dtype=torch.bool)
    for on in map(torch.tensor, itertools.product([False, True], repeat=3)):
        least, most = (can.least * on).sum(1) - can.battery[1] - 100, (can.most * on).sum(1) - can.battery[0] + 100
        is_possible |= (on | can.may_stop).all(1) & (least <= net[:, 0]) & (net[:, 0] <= most)
    assert torch.equal((net[:, 0] + battery - outputs.sum(1)).abs() <= 100.001, is_possible)


@pytest.mark.parametrize(("charge", "action", "power"), [(0.21, -1.0, -4.5), (0.782, 1.0, 10), (0.2, -1.0, 0)])
def test_the_battery_stops_at_its_limits(charge, action, power):
    assert first_step([action, 0, 0, 0], 50, initial_charge=charge)[0]["battery"] == pytest.approx(power)


def test_random_actions_create_no_energy_and_the_checker_agrees():
    grid = EnergyDispatch()
    for problem in [*read(text()), *read(text(finer(**COLUMNS | {"load": COLUMNS["load"] / 4})))]:
        played = follow(grid, problem.instance, lambda *_: torch.rand(1, 4, dtype=torch.float64) * 3 - 1.5)
        schedule = grid.solution(problem, played.action[:, 0])
        assert grid.check(problem, schedule) == pytest.approx(played.info["cost"].item())
        assert (
            np.cumsum(schedule["battery"]) * problem.source.hours >= 500 * (np.array(schedule["charge"]) - 0.5) - 1e-3
        ).all()


@pytest.mark.parametrize(
    ("battery", "output", "message"),
    [(101, 0, "battery's power"), (-10, 0, "energy is out of range in step 13"), (0, 5, "output"), (0, 120, "ramp")],
)
def test_the_checker_refuses_what_the_equipment_cannot_do(battery, output, message):
    grid, problem = flat_day(300)
    with pytest.raises(InputError, match=message):
        grid.check(problem, {"battery": [battery] * 24, "generators": [[output] * 24, [0] * 24, [0] * 24]})


# Baselines


def test_merit_order_fills_the_cheapest_sources_first():
    grid, problem = flat_day(400)
    schedule = grid.solution(problem, follow(grid, problem.instance, grid.baseline(problem.instance)).action[:, 0])
    assert [row[:2] for row in schedule["generators"]] == [[100, 150], [100, 150], [0, 0]]
    assert (schedule["grid"][:2], schedule["battery"][:2], any(schedule["imbalance"])) == ([100, 100], [-100, 0], False)


SLOW = {"generators": [{"a": 0.01, "b": 2, "c": 9, "low": 80, "high": 300, "ramp": 50}], "battery_power": 0}


@pytest.mark.parametrize(("settings", "factor"), [({}, 1), ({}, -3), ({"penalty": 5}, 3), (SLOW, 1)])
def test_the_optimum_replays_at_its_cost_and_beats_the_rule(settings, factor):
    grid = EnergyDispatch(**settings)
    values, _ = grid.calendar.values(np.array(["2021-06-01"], "datetime64[D]"), np.random.default_rng(0))
    day = {name: part[0, :, 0] for name, part in values.items()}
    (problem,) = read(text(table(TIMES[:24], **day | {"price": factor * day["price"]})), **settings)
    cost, bound = grid.check(problem, grid.optimum(problem)), baselines.optimum(grid.grid, problem.source)[2]
    assert cost == pytest.approx(bound, 1e-3)
    assert cost < follow(grid, problem.instance, grid.baseline(problem.instance)).info["cost"].item()


def test_the_optimum_by_hand():
    """Power from the grid at 2 is cheapest, and the battery's 135 kWh replace some of it if they have no value."""
    grid, problem = flat_day(90)
    assert grid.check(problem, grid.optimum(problem)) == pytest.approx(2 * 24 * 90)
    grid, problem = flat_day(90, charge_value=0)
    assert schedules.cost(grid.grid, problem.source, grid.optimum(problem)) == pytest.approx(2 * (24 * 90 - 135))


def test_a_rolling_horizon_buys_ahead_of_a_dear_evening_and_knows_nothing_beyond_its_forecasts():
    def plans(late_price):
        prices = np.select([TIMES.hour[:24] < 18, TIMES.hour[:24] < 20], [1, 5], late_price)
        grid, problem = flat_day(50, prices, generators=[], horizon=3, initial_charge=0.2)
        return grid, problem, grid.baselines(problem)

    (grid, problem, found), (*_, other) = plans(1), plans(9)
    assert grid.check(problem, found["rolling_horizon"]) < grid.check(problem, found["merit_order"]) - 300
    assert found["rolling_horizon"]["battery"][:17] == other["rolling_horizon"]["battery"][:17]


# Days


def test_the_charge_and_the_generators_carry_over_to_the_next_day():
    idle = {"a": 0, "b": 1, "c": 0, "low": 0, "high": 2000, "ramp": 100}
    (first, second), grid = read(text(), generators=[idle]), EnergyDispatch(generators=[idle])
    plan = grid.solution_by(first, grid.baseline(first.instance))
    second = grid.carry_over(second, first, plan)
    assert (second.source.charge, second.instance["charge"].item()) == (plan["charge"][-1],) * 2 != (0.5, 0.5)
    following = grid.solution_by(second, grid.baseline(second.instance))
    assert (plan["generators"][0][0], any(plan["imbalance"]), any(following["imbalance"])) == (100, True, False)
    assert grid.check(second, following) < grid.check(first, plan)


def test_generators_may_be_running_when_the_first_day_begins():
    grid, problem = flat_day(900, initial_outputs=[150, 375, 300])
    assert not any(grid.solution_by(problem, grid.baseline(problem.instance))["imbalance"])


def test_a_day_may_run_from_noon_to_noon():
    (problem,) = read(text(table()[12:36]))
    assert (problem.source.times[::24], problem.instance["first_hour"].item()) == (
        ["2024-03-13 12:00", "2024-03-14 12:00"],
        12,
    )
    assert problem.source.load.tolist() == COLUMNS["load"][12:36].tolist()


def test_evaluation_keeps_to_the_days_that_training_never_sees():
    times = pd.date_range("2024-01-01", "2024-02-28 23:00", freq="h")
    table(times, demand=times.day).to_csv("load.csv", index=False)
    days = {}

    class Looks(PPO):
        def exploit(self, *args):
            for name, envs in (("training", self.data_source.train_envs), ("evaluation", self.data_source.eval_envs)):
                days[name] = set(seeded(envs.task, range(300))["net"][:, 0].tolist())
            return super().exploit(*args)

    fit(small(Looks), task("lit_rl/EnergyDispatch-v0", env_kwargs={"load": "load.csv", "pv_scale": 0}, eval_episodes=2))
    assert days == {"training": set(range(1, 20)), "evaluation": set(range(20, 32))}


def test_series_without_evaluation_days_say_so():
    Path("short.csv").write_text(text())
    with pytest.raises(InputError, match="no day for evaluation"):
        EnergyDispatch("short.csv").held_out().generate(1, np.random.default_rng(0))


def test_the_forecast_is_noisy_and_prices_are_exact():
    instance = seeded(grid := EnergyDispatch(horizon=3), range(200))
    seen = grid.observe(instance, grid.reset(instance))
    assert seen.shape[1:] == grid.observation_space.shape
    assert (seen[:, -6:-3] / instance["price"][:, 1:4]).std() < 1e-9
    assert (instance["forecast"] / instance["net"])[:, 1].std().item() == pytest.approx(0.05, abs=0.01)


# Files


def finer(**columns):
    return table(pd.date_range(TIMES[0], periods=192, freq="15min"), **{k: v.repeat(4) for k, v in columns.items()})


@pytest.mark.parametrize(
    ("texts", "settings"),
    [
        ([text(sep=";", decimal=",", date_format="%d.%m.%y %H:%M").replace("\n", ";;\r\n")], {}),
        (["\ufeffSite 4, exported 01.04.2024\n\n" + text(sep="\t").upper().replace("\n", "\n\t\t\n")], {}),
        ([text(date_format="%m/%d/%Y %I:%M %p")], {}),
        ([text(date_format="%d %b %Y %H:%M")], {}),
        ([text(date_format="%Y-%m-%dT%H:%M:%S+01:00")], {}),
        ([text(table(TIMES - pd.Timedelta(hours=1)), date_format="%Y-%m-%dT%H:%MZ")], {"timezone": "Europe/Berlin"}),
        ([text(table(TIMES + pd.Timedelta(hours=1)))], {"stamps": "end"}),
        ([text(finer(**COLUMNS)).replace("load", "Whole building load (kW)")], {}),
        ([text(table(TIMES + pd.Timedelta(hours=1)).assign(Start=TIMES))], {}),
        ([text(table(TIMES - pd.Timedelta(hours=1))).replace("time", "HourUTC")], {"timezone": "Europe/Berlin"}),
        ([text(table().iloc[:, ::-1])], {}),
        ([text().replace("price\n", "price\n,kW,[kW],EUR/kWh\n") + "Total,1,2,3"], {}),
        ([text(float_format="{:,.2f}".format)], {}),
        ([text(table()[::-1]) + text(header=False)], {}),
        ([text(table(TIMES.date).assign(hour=TIMES.strftime("%H:%M")))], {}),
        ([text(table(**{name: values})) for name, values in COLUMNS.items()], {}),
        ([text(table()[:24]), text(finer(**COLUMNS)[96:])], {}),
        ([text(finer(**COLUMNS | {"load": COLUMNS["load"] / 4})).replace("load", "Consumption (kWh)")], {}),
        ([text(table(**COLUMNS | {"pv": COLUMNS["pv"] / 1000})).replace("pv", "Solar [MW]")], {"pv_scale": 1000}),
        ([text(table([f"{t:%d.%m.%Y %H:%M} - {t + pd.Timedelta(hours=1):%d.%m.%Y %H:%M} (CET)" for t in TIMES]))], {}),
        ([text(table(TIMES.date).assign(period=[f"{t.hour}:00-{t.hour + 1}:00" for t in TIMES]))], {}),
        ([text(table(TIMES.date).assign(Hour=TIMES.hour))], {}),
        ([text(table([f"{t:%Y-%m-%d %H:%M}-{(t.hour + 1) % 24:02}:00" for t in TIMES]))], {}),
        ([text(table(TIMES.date).assign(end=[f"{(t.hour + 1) % 24}:00" for t in TIMES]))], {"stamps": "end"}),
        ([text(table(TIMES.date).assign(Hour=TIMES.hour + 1))], {}),
        ([text(table(**COLUMNS | {"price": [f"€ {price}" for price in COLUMNS["price"]]}))], {}),
        ([text().replace("load", "Verbrauch")], {"columns": {"load": "verbrauch"}}),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(texts, settings):
    with warnings.catch_warnings(action="error"):
        problems = read(*texts, **settings)
    assert [problem.name for problem in problems] == ["2024-03-13", "2024-03-14"]
    for name, values in COLUMNS.items():
        hourly = [getattr(problem.source, name).reshape(24, -1).mean(1) for problem in problems]
        assert np.concatenate(hourly) == pytest.approx(values)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([text(table(TIMES - pd.Timedelta(days=9)), date_format="%d/%m/%Y %H:%M")], "line 2.*`day_first`"),
        ([text(table(load=["950", "1.050"] * 24, pv=0, price=2), sep="\t")], "line 3.*`decimal`"),
        ([text().replace("1203.5", "12o3")], "line 3: '12o3' is not a number"),
        ([text().replace("1203.5", "inf")], "line 3: 'inf' is not a number"),
        ([text().replace("1203.5", "1203,5")], "line 3 has more values"),
        ([text().replace("03-13 01", "03-33 01")], "line 3.*not a date"),
        ([text().replace("03-14 00", "03-13 24")], "`stamps`"),
        ([text(table().assign(local=TIMES))], "all hold times"),
        ([text().replace("pv", "load 2")], "Name its column"),
        ([text(table(pv=1, price=2))], "no column for the load"),
        ([text(), text()], "an earlier file also has the load"),
        ([text(table(load=1, pv=1), date_format="%Y-%m-%d %H:%MZ"), text(table(price=1))], "`timezone`"),
        ([text(table(load=1, pv=1)), text(table(TIMES + pd.Timedelta(days=9), price=1))], "no whole day in common"),
        ([text(table()[::2])], "no whole day"),
        ([text(table(load=1, pv=0, price=["$2", "€2"] * 24))], "several currencies"),
        (["time,load"], "no row has a date"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_ambiguous_file_is_refused_with_the_cause(texts, message):
    with pytest.raises(InputError, match=message):
        read(*texts)


@pytest.mark.parametrize("form", ["zoned", "plain", "reversed", "counted", "ends in UTC"])
@pytest.mark.parametrize(("day", "hours"), [("03-31", 23), ("10-27", 25)])
def test_a_day_on_which_the_clocks_change_has_all_its_hours(form, day, hours):
    times = pd.date_range(
        pd.Timestamp(f"2024-{day}") - pd.Timedelta(days=1), periods=48 + hours, freq="h", tz="Europe/Berlin"
    )
    frame = table(times if form == "zoned" else times.tz_localize(None), load=np.arange(len(times)), pv=0, price=2)
    if form == "counted":
        frame = frame.assign(time=times.date, hour=frame.groupby(times.date).cumcount() + 1)
    settings = {"stamps": "end", "timezone": "Europe/Berlin"} if form == "ends in UTC" else {}
    if settings:
        frame = frame.assign(time=times.tz_convert("UTC") + pd.Timedelta(hours=1))[::-1]
    with warnings.catch_warnings(action="error"):
        days = [problem.source for problem in read(text(frame[::-1] if form == "reversed" else frame), **settings)]
    assert [len(each.load) for each in days] == [24, hours, 24]
    assert np.concatenate([each.load for each in days]).tolist() == [*range(len(times))]
    assert [time for each in days for time in each.times[:-1]] == [*times.strftime("%Y-%m-%d %H:%M")]


def test_one_column_shows_the_decimal_mark_for_all():
    (problem,) = read(text(table(TIMES[:24], load=["950", "1.050"] * 12, pv="10,5", price=3), sep="\t"))
    assert problem.source.load[:2].tolist() == [950, 1050]


def test_training_never_makes_up_a_series_whose_header_it_does_not_know():
    Path("site.csv").write_text(text().replace("load", "Verbrauch"))
    with pytest.raises(InputError, match="no column for the load"):
        seeded(EnergyDispatch("site.csv"), [0])


def test_a_missing_value_is_named_and_costs_only_its_day():
    with pytest.warns(UserWarning, match="2024-03-13") as notes:
        (problem,) = read(text().replace("1203.5", "n/a"))
    assert (problem.name, "missing in hour 1" in str(notes[0].message)) == ("2024-03-14", True)


@needs_data
def test_the_public_year_reads_whole():
    paths = [DATA / "energy" / name for name in ("PV.csv", "Prices.csv")]
    with warnings.catch_warnings(action="error"):
        days = EnergyDispatch(pv_scale=200, price_scale=0.1, price_floor=0.5, fill_in=True).read_all(paths)
    assert (len(days), days[59].name) == (365, "2016-03-01")
    assert (days[0].source.pv[12], days[0].source.price[0]) == pytest.approx((5.2, 2.239))
    assert min(day.source.price.min() for day in days) == 0.5


# Training and solving


@pytest.mark.parametrize("cls", [PPO, SAC])
def test_each_family_of_algorithms_solves_days_beside_the_optimum(cls, capsys):
    Path("train.csv").write_text(text())
    _, path = saved(
        small(cls), task("lit_rl/EnergyDispatch-v0", env_kwargs={"series": Path("train.csv"), "horizon": 2})
    )
    Path("train.csv").unlink()
    Path("day.csv").write_text(text(table(TIMES[:25], load=0.4, pv=0, price=2)))
    flags = ["--data.env_kwargs.load_scale=1000", *["--plot=day.png", "--output=plan.csv"] * (cls is PPO)]
    main(["solve", f"--ckpt_path={path}", "--instances=day.csv", *flags])
    output = capsys.readouterr()
    line = json.loads(output.out)
    assert line["optimum_cost"] <= line["cost"] == line["rolling_horizon_cost"] < line["policy_cost"]
    with pytest.raises(SystemExit, match="`samples` would use the future"):
        main(["solve", f"--ckpt_path={path}", "--instances=day.csv", "--samples=2"])
    if cls is PPO:
        assert pd.read_csv("plan.csv")[["battery", "optimum_battery"]].shape == (24, 2)
    assert ("2024-03-14" in output.err, Path("day.png").exists()) == (True, cls is PPO)


def test_ppo_learns_to_dispatch():
    model = lit_rl.PPO(total_timesteps=50_000, n_steps=24, n_epochs=4, learning_rate=3e-3, gamma=0.8, log_std_init=-1)
    metrics = fit(
        model, task("lit_rl/EnergyDispatch-v0", num_envs=64, eval_episodes=50, eval_every=1e9)
    ).trainer.callback_metrics
    assert (metrics["val/cost_ratio"] < 1.05, metrics["val/unbalanced"] < 0.002) == (True, True)
