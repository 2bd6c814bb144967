"""With sizes left at their defaults, more ranks make no fewer updates for each step."""

import pytest
from lightning import Callback, Trainer
from torch import distributed

from helpers import TINY, Batches, fit, task, task_for
from lit_rl import DQN, POMO, PPO, SAC


@pytest.fixture
def ranks(monkeypatch):
    """Let this process believe that it is the first of many, each on a machine of its own."""

    def pretend(count):
        for name in ("world_size", "num_nodes"):
            monkeypatch.setattr(Trainer, name, property(lambda trainer: count))

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield pretend
    distributed.destroy_process_group()


class OneCycle(Callback):
    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop = True


def first_rollout(num_envs=None, **sizes):
    """The shape of a rank's first rollout, and the updates in one pass over it."""
    model, data = PPO(n_epochs=1, net_arch=[4], **sizes), task("lit_rl/CartPole-v0", num_envs=num_envs)
    fit(model, data, callbacks=[batches := Batches(), OneCycle()])
    return tuple(batches.seen[0].reward.shape), model.global_step


@pytest.mark.parametrize(
    ("count", "sizes", "expected"),
    [
        (1, {}, ((256, 8), 8)),
        (3, {}, ((256, 2), 6)),
        (8, {}, ((256, 1), 8)),
        (16, {}, ((128, 1), 8)),
        (4, {"num_envs": 8}, ((64, 8), 8)),
        (4, {"n_steps": 32}, ((32, 2), 1)),
        (4, {"n_steps": 25, "num_envs": 4}, ((25, 4), 4)),
        (4, {"n_steps": 16, "batch_size": 64}, ((16, 8), 2)),
    ],
)
def test_ppos_ranks_share_the_sizes_that_were_left_open(ranks, count, sizes, expected):
    ranks(count)
    assert first_rollout(**sizes) == expected


@pytest.mark.parametrize(("cls", "sizes", "updates"), [(SAC, {}, 32), (DQN, {}, 8), (SAC, {"gradient_steps": 1}, 4)])
@pytest.mark.parametrize("count", [1, 8])
def test_replay_makes_one_update_for_each_rank_unless_told_otherwise(ranks, count, cls, sizes, updates):
    ranks(count)
    model = cls(total_timesteps=64, learning_starts=32, net_arch=[4], buffer_size=100, **sizes)

    class AtTotal(Callback):  # the other ranks' steps never reach `env_steps`
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = model.counters.steps >= 64

    fit(model, task_for(cls, num_envs=None), callbacks=[AtTotal()])
    assert model.counters.updates == (32 if sizes and count == 1 else updates)


@pytest.mark.parametrize(("sizes", "instances"), [({}, 8), ({"batch_size": 4}, 4)])
def test_pomos_ranks_share_the_default_batch(ranks, sizes, instances):
    ranks(8)
    model = POMO(total_instances=32, attention=TINY, **sizes)
    fit(model, task_for(POMO), callbacks=[batches := Batches()])
    assert len(batches.seen[0].total_reward) == instances
    assert model.arguments["batch_size"] == sizes.get("batch_size")
