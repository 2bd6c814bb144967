"""The units, columns and resolution of the energy task's CSV files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lit_rl
from helpers import fit, saved, small, task
from lit_rl import InputError
from lit_rl_datamodules.tasks.base import follow, seeded
from lit_rl_envs.energy import baselines
from lit_rl_envs.energy.task import EnergyDispatch

PLAIN = {"load": 80, "pv": 20, "price": 0.1}


def day(columns, name="day.csv", minutes=60, title=""):
    """A day with these columns in place of the plain ones whose names they begin with."""
    kept = {key: value for key, value in PLAIN.items() if not any(header.lower().startswith(key) for header in columns)}
    times = pd.date_range("2024-03-13", periods=1440 // minutes, freq=f"{minutes}min")
    values = {header: np.resize(value, len(times)) for header, value in (kept | columns).items() if value is not None}
    Path(name).write_text(title + pd.DataFrame({"time": times, **values}).to_csv(index=False), encoding="utf-8")
    return Path(name)


def first_hour(problem):
    return {name: getattr(problem.source, name)[0] for name in PLAIN}


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"Load (MW)": 0.08, "pv [W]": 20_000, "PriceEURperMWh": 100}, {}),
        ({"load_megawatts": 0.08, "pv_w": 20_000, "price (€/MWh)": 100}, {"price_scale": 0.001}),
        ({"Load (k W)": 80, "pv (kWh/h)": 20, "price incl. 19% VAT (EUR/kWh)": 0.1}, {"price_scale": 0.001}),
        ({"load (kWh)": 20, "pv (Wh)": 5000, "price (ct/kWh)": 10}, {"price_scale": 0.01}),
        ({"load (kWh)": 80, "pv (kW)": 20}, {"readings": "power"}),
        ({"load of the factory w/o cars": 20, "pv (kW)": 20}, {"readings": "energy"}),
        ({"load": 0.02, "price": 100}, {"units": {"load": "MWh", "price": "EUR/MWh"}}),
        ({"price (EUR/kWh)": 1}, {"units": {"price": "EUR/MWh"}, "price_scale": 1e-4}),
        ({"wind": 9, "Comment": "fine", "Temperature (°C)": 4}, {"ignore_columns": "Wind"}),
        ({"pv": -20}, {"pv_scale": -1}),
        ({"pv": None, "solar (W/m2)": 200}, {"columns": {"pv": "solar (W/m2)"}, "pv_scale": 0.1}),
    ],
)
def test_a_headers_unit_decides(columns, settings):
    assert first_hour(EnergyDispatch(**settings).read(day(columns, minutes=15))[0]) == pytest.approx(PLAIN)


@pytest.mark.parametrize(
    ("trained", "scale", "solved", "price"),
    [
        ({"price (EUR/MWh)": 100}, 0.1, {"price (EUR/kWh)": 0.1}, 10),
        ({"price (EUR/MWh)": 100}, 0.1, {"price": 100}, 10),
        ({"price (EUR/kWh)": 0.1}, None, {"price (ct/kWh)": 10}, 0.1),
        ({"price (ct/kWh)": 10}, None, {"price (€/MWh)": 100}, 10),
        ({"price": 100}, 0.001, {"price (EUR/kWh)": 0.1}, 0.1),
    ],
)
def test_a_file_to_solve_is_converted_to_the_unit_of_training(trained, scale, solved, price):
    grid = EnergyDispatch(day(trained, "train.csv"), price_scale=scale)
    assert seeded(grid, [0])["price"][0, 0].item() == pytest.approx(price)
    assert first_hour(grid.read(day(solved))[0])["price"] == pytest.approx(price)


@pytest.mark.parametrize(
    ("trained", "settings", "solved", "message"),
    [
        ({"price (EUR/MWh)": 100}, {}, {"price (USD/MWh)": 100}, "another currency"),
        ({"load (MW)": 0.08}, {}, {"load": 0.08}, "'load' has no unit"),
        ({"price": 100}, {"price_scale": 0.1}, {"price (EUR/kWh)": 0.1}, "which unit the `price_scale`"),
        ({"load": 0.08}, {"load_scale": 1000}, {"load (kW)": 80}, "which unit the `load_scale`"),
        ({}, {}, {"price (ct/kWh)": 10}, "cents"),
        ({}, {}, {"price_ct": 10}, "cents"),
    ],
)
def test_a_unit_that_cannot_be_related_to_trainings_is_refused(trained, settings, solved, message):
    seeded(grid := EnergyDispatch(day(trained, "train.csv"), **settings), [0])
    with pytest.raises(InputError, match=message):
        grid.read(day(solved))


def test_a_checkpoint_remembers_the_unit_that_its_scale_is_for():
    settings = {"series": day({"price (EUR/MWh)": 100}, "train.csv"), "price_scale": 0.1}
    _, path = saved(small(), task("lit_rl/EnergyDispatch-v0", env_kwargs=settings))
    Path("train.csv").unlink()
    for changed in ({}, {"initial_charge": 0.3}, {"price_scale": 100}):
        (problem,) = lit_rl.Solver.load(path, env_kwargs=changed).read(day({"price (EUR/kWh)": 0.1}))
        assert problem.source.price[0] == pytest.approx(10)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"pv": -20}, "'pv' goes down to -20"),
        ({"load": -80}, "'load' goes down to -80"),
        ({"wind": 9}, "'wind'"),
        ({"unit": "MW"}, "'unit'"),
        ({"pv": None, "solar_radiation": 200}, "'solar_radiation'"),
        ({"pv (W/m²)": 200}, "'pv .W/m².'"),
        ({"load (kVA)": 80}, "'load .kVA.'"),
        ({"load": None, "net load": 60}, "'net load'"),
        ({"price": None, "feed-in tariff": 0.05}, "'feed-in tariff'"),
        ({"price per 100 kWh": 10}, "no unit that is known"),
        ({"load of BMW": 80}, "no unit that is known"),
        ({"pv 2 MW plant": 1}, "no unit that is known"),
    ],
)
def test_a_column_that_would_be_misread_or_dropped_is_named(columns, message):
    with pytest.raises(InputError, match=message):
        EnergyDispatch(fill_in=True).read(day(columns))


def test_a_unit_in_the_title_and_a_file_of_another_series_are_named():
    with pytest.raises(InputError, match="title 'Values in MW'"):
        EnergyDispatch().read(day({}, title="Values in MW\n"))
    with pytest.raises(InputError, match="named as the load"):
        seeded(EnergyDispatch(load=day({"load": None, "pv": None})), [0])


def test_an_inverters_draw_at_night_passes():
    assert EnergyDispatch().read(day({"pv": [-0.2] * 8 + [20] * 16}))[0].source.pv[0] == -0.2


def test_a_repeated_hour_with_equal_values_is_not_dropped():
    times = pd.date_range("2024-10-27", periods=49, freq="h", tz="Europe/Berlin")
    pd.DataFrame({"time": times, **PLAIN}).to_csv("change.csv", index=False)
    assert [len(problem.source.load) for problem in EnergyDispatch().read(Path("change.csv"))] == [25, 24]


@pytest.mark.slow
def test_quarter_hours_train_compiled(traced):
    settings = {"series": day({"load": [2000, 0, 0, 0]}, minutes=15), "days": "all"}
    model = fit(small(compile=True), task("lit_rl/EnergyDispatch-v0", env_kwargs=settings, eval_episodes=2))
    assert model.trainer.callback_metrics["val/unbalanced"] > 0.1


@pytest.mark.parametrize(("minutes", "steps"), [(15, 96), (5, 96), (30, 48)])
def test_imbalance_and_prices_count_at_the_files_resolution(minutes, steps):
    path = day({"load": [114, 86, 100, 100], "pv": 0, "price": [1, 2, 3, 4]}, minutes=minutes)
    grid = EnergyDispatch(path, generators=[], battery_power=0)
    (problem,) = grid.read(path)
    idle, cost = torch.zeros(1, 1), 24 * ((100 + 172 + 300 + 400) / 4 + 50 * 14 / 4)
    for instance in (problem.instance, seeded(grid, [0])):
        played = follow(grid, instance, lambda *_: idle)
        assert (played.info["cost"].item(), played.info["unbalanced"].item()) == pytest.approx((cost, 0.035))
    schedule = grid.solution(problem, idle.expand(steps, 1))
    assert (grid.check(problem, schedule), played.length.item()) == (pytest.approx(cost), steps)
    assert grid.details(problem, schedule)["unbalanced_kwh"] == 84
    assert baselines.optimum(grid.grid, problem.source)[2] == pytest.approx(cost)


PER_MWH, PER_KWH = {"price (EUR/MWh)": 100}, {"price (EUR/kWh)": 0.1}


def trained(columns, scale, notes=True, **data):
    """A checkpoint. Those of earlier releases have no notes."""
    settings = {"series": str(day(columns, "train.csv")), "price_scale": scale, "days": "all"}
    _, path = saved(small(), task("lit_rl/EnergyDispatch-v0", env_kwargs=settings, eval_episodes=1, **data))
    checkpoint = torch.load(path)
    if not notes:
        del checkpoint["EnvDataModule"]
        torch.save(checkpoint, path)
    return path, settings


def price_in(factory):
    return seeded(factory.make(1, 0).unwrapped.task, [0])["price"][0, 0].item()


def test_validation_files_are_converted_to_the_unit_of_training():
    settings = {"series": day(PER_MWH, "train.csv"), "price_scale": 0.1, "days": "all"}
    data = task("lit_rl/EnergyDispatch-v0", env_kwargs=settings, eval_env_kwargs={"series": day(PER_KWH)})
    assert (price_in(data.factory), price_in(data.eval_factory)) == pytest.approx((10, 10))


@pytest.mark.parametrize(("notes", "wrappers"), [(True, None), (True, ["ClipAction"]), (False, None)])
def test_new_training_files_are_converted_to_the_unit_of_the_saved_scale(notes, wrappers):
    path, settings = trained(PER_MWH, 0.1, notes, wrappers=wrappers)
    if notes:
        Path("train.csv").unlink()
    data = lit_rl.EnvDataModule.load_from_checkpoint(path, env_kwargs=settings | {"series": str(day(PER_KWH))})
    assert (price_in(data.factory), price_in(data.eval_factory)) == pytest.approx((10, 10))
    _, path = saved(small(), data)
    assert lit_rl.Solver.load(path, wrappers=None).read("day.csv")[0].source.price[0] == pytest.approx(10)


@pytest.mark.parametrize("changed", [{}, {"initial_charge": 0.3}])
@pytest.mark.parametrize(
    ("columns", "scale", "price", "without_files"),
    [(PER_MWH, 0.001, 0.1, 0.1), (PER_MWH, 0.1, 10, None), ({"price (ct/kWh)": 10}, 0.1, 1, None)],
)
def test_a_checkpoint_without_notes_finds_its_unit_or_asks(columns, scale, price, without_files, changed):
    def solved(**more):
        return lit_rl.Solver.load(path, env_kwargs=changed | more).read(day(PER_KWH))[0].source.price[0]

    path, _ = trained(columns, scale, notes=False)
    assert solved() == pytest.approx(price)
    Path("train.csv").unlink()
    assert solved(units={"price": next(iter(columns))}) == pytest.approx(price)
    if without_files:
        assert solved() == pytest.approx(without_files)
    else:
        with pytest.raises(InputError, match="which unit the `price_scale`"):
            solved()
