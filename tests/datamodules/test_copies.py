"""How many copies of an environment are made, what they draw, and the arguments that say so."""

import random
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils import seeding
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import ClipReward, vector
from lightning import Callback

from helpers import Memory, SaveEach, always, collector, fit, same, saved, small, task, trainer
from lit_rl import DQN, POMO, EnvDataModule, InputError
from lit_rl_datamodules import EvaluationDataset
from lit_rl_datamodules.collection.playing import TaskPlayer
from lit_rl_datamodules.tasks.base import rows_of
from lit_rl_envs.control.cartpole import CartPole
from toys import Counter, Honest

if TYPE_CHECKING:
    from nowhere import Config


class Scenarios(Counter):
    """Serves its scenarios in turn, whatever the seed. Each pays its number."""

    def __init__(self, count=10, shown=False, seeds=False):
        super().__init__()
        self.count, self.shown, self.seeds, self.served = count, shown, seeds, -1

    def reset(self, *, seed=None, options=None):
        self.served += 1
        if self.seeds:
            super().reset(seed=seed)
        return np.float32([self.served % self.count * self.shown]), {}

    def step(self, action):
        return self.state, float(self.served % self.count), True, False, {}


@pytest.mark.parametrize(
    ("options", "mean"),
    [
        ({}, 4.5),
        ({"num_workers": 2}, 4.5),
        ({"env_kwargs": {"count": 25}}, 4.5),
        ({"env_kwargs": {"count": 25, "seeds": True}}, 4.5),
        ({"env_kwargs": {"count": 7, "shown": True, "seeds": True}}, 2.4),
    ],
)
def test_every_validation_plays_the_same_stored_scenarios(options, mean):
    fit(
        small(total_timesteps=96), task(Scenarios, eval_episodes=10, eval_every=32, **options), logger=(log := Memory())
    )
    assert log.series("val/return") == pytest.approx({32: mean, 64: mean, 96: mean})


def test_ranks_share_stored_scenarios_without_repeating_them():
    def share(rank):
        dataset = EvaluationDataset(collector(Scenarios, 1), lambda *_: always(0, 1), 10, 0, 5, rank, 2, in_order=True)
        return [episode.total_reward for episode in next(iter(dataset))]

    assert sorted(share(0) + share(1)) == list(range(10))


def counted(base):
    class Counted(base):
        running = most = 0

        def __init__(self):
            super().__init__(length=7)
            Counted.running += 1
            Counted.most = max(Counted.most, Counted.running)

        def close(self):
            Counted.running -= 1

    return Counted


@pytest.mark.parametrize(
    ("base", "asked", "most"), [(Counter, None, 2), (Honest, None, 11), (Counter, 3, 4), (Counter, 0, 1)]
)
def test_evaluation_opens_one_copy_of_an_unknown_environment(base, asked, most):
    env = counted(base)
    model = fit(small(total_timesteps=32), EnvDataModule(env, num_envs=1, eval_num_envs=asked, eval_every=16))
    assert (env.most, env.running, model.trainer.callback_metrics["val/return"]) == (most, 0, 28)


def test_validating_in_the_training_environment_stores_no_false_step_and_resumes_exactly():
    def run(path=None):
        data = EnvDataModule(Honest(7), eval_num_envs=0, eval_episodes=2, eval_every=10)
        return fit(small(DQN, total_timesteps=40, n_steps=1), data, path, callbacks=[SaveAfter()])

    class SaveAfter(SaveEach):
        def on_train_batch_end(self, *args):
            pass

        def on_validation_end(self, trainer, module):
            super().on_train_batch_end(trainer, module)

    model = run()
    batch = model.minibatches.sample(999, np.random.default_rng(0))
    assert torch.equal(batch.observation + 1, batch.next_observation)
    assert torch.equal(batch.next_observation[:, 0], batch.reward)
    assert model.trainer.callback_metrics["train/return"] == 28
    assert same(model, run("20.ckpt"))


def test_a_cut_episode_is_announced():
    with pytest.warns(UserWarning, match=r"2 of 2 .* cut off after 2 steps.*`eval_max_steps`"):
        trainer().validate(small(), task(Counter, eval_episodes=2, eval_max_steps=2), verbose=False)


class Draws(Counter):
    """Draws from every generator that it can reach, and does not pass its seed on."""

    def __init__(self):
        super().__init__()
        self.made = [random.random(), np.random.rand(), torch.rand(()).item(), self.np_random.random()]
        self.made.append(spaces.Box(0, 1, (1,)).sample().item())

    def reset(self, *, seed=None, options=None):
        self.own = [self.np_random.random(), self.observation_space.sample().item()]
        self.shared = [random.random(), np.random.rand(), torch.rand(()).item()]
        return self.state, {}


def draws(seed, **options):
    torch.manual_seed(seed)
    (data := task(**{"env": Draws, "num_envs": 4} | options)).setup("fit")
    with closing(data.train_envs) as envs:
        envs.reset(seed)
        return {name: np.ravel(envs.get_attr(name)).tolist() for name in ("made", "own", "shared")}


def test_one_seed_decides_every_draw_and_no_copy_repeats_another():
    here, there, again, other = draws(0), draws(0, num_workers=2), draws(0, num_workers=2), draws(9, num_workers=2)
    assert there == again
    assert (here["made"], here["own"]) == (there["made"], there["own"])
    for name, values in there.items():
        assert len({*values, *other[name]}) == 2 * len(values)


def test_the_seed_decides_no_draw_after_the_constructor():
    usual, kept = seeding.np_random, []

    def make():
        kept.append(seeding.np_random)  # as a module does that is imported by the constructor
        return Draws()

    draws(0, env=make, num_envs=1), draws(0, env=make, num_envs=1)
    assert seeding.np_random is usual
    assert len({function()[1] for function in kept}) == len(kept) > 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_seed_reaches_the_processes_of_a_users_vector():
    first, second = (draws(0, env=partial(AsyncVectorEnv, [Draws] * 4, context="fork")) for _ in range(2))
    assert (first["own"], first["shared"]) == (second["own"], second["shared"])
    assert len(set(first["shared"])) == 12


class Wide(CartPole):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 1, (10**6,))


class Heavy(Counter):
    def __init__(self):
        super().__init__()
        self.ballast = np.ones(10**8, np.uint8)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"env": Heavy, "num_envs": 6e4}, "60,000 copies of Heavy would need.*`num_envs`"),
        ({"num_envs": 1e6, "num_workers": 1}, "`num_envs` is 1,000,000, but .* allows 65,536"),
        ({"env": Wide, "num_envs": 1e6}, "would need.*`num_envs`"),
        ({"eval_episodes": 1e8}, "`eval_episodes` must be between"),
        ({"wrappers": {"TimeLimit": {"max_episode_steps": 3}}}, "`wrappers` must be a list"),
        ({"wrappers": [{"TimeLimit": 3}]}, "takes a dict of keywords"),
        ({"env_kwargs": "length=3"}, "`env_kwargs` must be a dict"),
        ({"eval_num_envs": 0, "eval_env": Counter}, "takes no `eval_env`"),
        ({"eval_num_envs": 2, "eval_env": Counter(), "eval_episodes": 2}, "`eval_num_envs` is 2"),
    ],
)
def test_an_argument_that_cannot_be_used_is_refused(options, text):
    with pytest.raises(InputError, match=text):
        task(**options).setup("fit")


def test_an_assigned_argument_is_used_and_saved():
    class Meddles(Callback):
        def on_train_start(self, trainer, module):
            assert data.train_envs.num_envs == 4
            with pytest.raises(InputError, match="cannot change during a run"):
                data.eval_episodes = 5

    data = task("CartPole-v1")
    data.env, data.num_envs, data.env_kwargs = Counter, 4, {"length": 9}
    with pytest.raises(InputError, match="`num_envs` must be"):
        data.num_envs = 0
    data.env_kwargs["length"] = 2
    data.hparams.eval_episodes = 3
    model, path = saved(small(), data, callbacks=[Meddles()])
    loaded = EnvDataModule.load_from_checkpoint(path)
    assert (loaded.env, loaded.num_envs, loaded.env_kwargs, loaded.eval_episodes) == (Counter, 4, {"length": 2}, 3)
    assert model.trainer.callback_metrics["val/length"] == 2


def test_annotations_need_not_be_importable():
    class Annotated(Counter):
        def reset(self, *, seed=None, options: Config | None = None) -> Config:
            return super().reset(seed=seed)

    class Mine(EnvDataModule):
        def __init__(self, num_envs, config: Config | None = None):
            super().__init__(Annotated, 2 * num_envs, eval_episodes=1)
            self.save_hyperparameters()

    model = fit(data=(data := Mine(1)))
    assert (model.trainer.callback_metrics["val/return"], data.num_envs, data.hparams.config) == (6, 2, None)


@pytest.mark.parametrize("what", [(), ("table",), ({"table": "mine"},)])
def test_a_subclass_may_save_arguments_that_are_arrays(what):
    class Mine(EnvDataModule):
        def __init__(self, table):
            super().__init__(Counter, 2, eval_episodes=0)
            self.save_hyperparameters(*what)

    data = Mine(np.arange(3))
    data.num_envs = 4
    assert {"table", "env"} <= data.hparams_initial.keys()
    assert torch.load(saved(small(), data)[1])["datamodule_hyper_parameters"]["num_envs"] == 4


@pytest.mark.parametrize("form", ["single", "vector"])
def test_a_ready_environment_gets_its_own_step_back(form):
    tapped = [inner := Counter()]
    env = ClipReward(inner, 0, 1)
    if form == "vector":
        tapped.append(SyncVectorEnv([partial(ClipReward, inner, 0, 1)]))
        env = vector.ClipReward(tapped[-1], 0, 1)
    fit(data=task(env, num_envs=1))
    assert not any("step" in vars(layer) for layer in tapped)


def test_task_changed_is_checked_when_assigned():
    with pytest.raises(InputError, match="task_changed"):
        task().task_changed = "no"


@pytest.mark.parametrize(("num_envs", "widths"), [(None, [7]), (3, [3, 3, 1])])
def test_pomo_plays_num_envs_instances_of_a_tensor_task_at_once(num_envs, widths, monkeypatch):
    played, play = [], TaskPlayer.play

    def watched(self, instance, grouping):
        played.append(rows_of(instance))
        return play(self, instance, grouping)

    monkeypatch.setattr(TaskPlayer, "play", watched)
    model = small(POMO, total_timesteps=7, batch_size=2)
    model.batch_size = 7
    fit(model, task("lit_rl/TSP-v0", env_kwargs={"cities": 4}, num_envs=num_envs))
    assert (played, model.instances) == (widths, 7)
