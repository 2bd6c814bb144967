"""POMO's loss, its groups, and the pointer policy."""

import math
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning import Callback, seed_everything

import lit_rl
from helpers import TINY, Batches, Memory, fit, same, saved, small, task, task_for, weights
from lit_rl import DQN, POMO, PPO, InputError
from lit_rl.networks.sets.attention import SetEncoder
from lit_rl.networks.sets.base import Pointer
from lit_rl.networks.sets.pointer_policy import PointerPolicy
from lit_rl_datamodules.tasks.base import moved, seeded
from lit_rl_envs.coalition.task import Coalition
from lit_rl_envs.routing.cvrp import CVRP
from lit_rl_envs.routing.tsp import TSP
from toys import Counter, Masked, Table

SMALL_TASKS = [TSP(6), CVRP(5, 12), Coalition(4, 2, 2)]
each_task = pytest.mark.parametrize("problem", SMALL_TASKS, ids=lambda problem: type(problem).__name__)


def plain(**kwargs):
    return small(POMO, **{"attention": None} | kwargs)


def batches(model, data):
    fit(model, data, callbacks=[seen := Batches()])
    return seen.seen


class Stops(Counter):
    """Action 0 ends the episode, as the third step does. Each step earns 1."""

    def step(self, action):
        observation, _, ended, *rest = super().step(action)
        return observation, 1.0, ended or action == 0, *rest


# The loss


def test_log_probabilities_are_summed_over_each_episodes_own_steps():
    model = plain(total_timesteps=8, learning_rate=0, actor=Table, actor_kwargs={"values": (0.0, math.log(3))})
    (groups,) = batches(model, task(Stops))
    length, real = groups.length.float(), groups.decisions.real
    assert torch.equal(groups.total_reward, length)
    assert (set(length.flatten().tolist()), real.sum()) == ({1, 2, 3}, model.env_steps)
    ones = torch.zeros_like(length).scatter_add(1, groups.decisions.episode, (groups.decisions.sample * real).float())
    log_prob = ones * math.log(0.75) + (length - ones) * math.log(0.25)
    advantage = length - length.mean(1, keepdim=True)
    assert torch.equal(model.advantage(groups.total_reward), advantage)
    loss, stats = model.loss({}, groups.decisions, advantage)
    assert loss.item() == pytest.approx(-(advantage * log_prob).mean().item())
    assert stats["entropy"].item() == pytest.approx(0.562335 * length.mean().item(), 1e-5)


def test_advantages_are_normalised_within_each_group():
    advantage = POMO(normalize_advantage=True).advantage(torch.tensor([[1.0, 2, 3], [10, 30, 50], [4, 4, 4]]))
    assert torch.allclose(advantage, torch.tensor([[-1.0, 0, 1], [-1, 0, 1], [0, 0, 0]]), atol=1e-3)


@pytest.mark.parametrize(
    "problem",
    SMALL_TASKS,
    ids=lambda problem: type(problem).__name__,
)
@pytest.mark.slow
def test_chunks_pieces_hooks_and_compilation_leave_the_update_the_same(problem, monkeypatch, traced):
    class Watches(Callback):
        def on_after_backward(self, trainer, model):
            assert model.policy.encoder.encoder.nodes.weight.grad is not None

    def run(callbacks=(), **kwargs):
        seed_everything(0)
        attention = TINY | {"state_layers": [4], "decoder_hidden": 4}
        model = small(POMO, total_timesteps=16, optimizer="SGD", learning_rate=0.1, attention=attention, **kwargs)
        return weights(fit(model, task(problem, num_envs=None), callbacks=[*callbacks], precision="64-true"))

    whole, others = run(), [run(chunk_size=3), run(compile=True)]
    monkeypatch.setattr("lit_rl.engine.chunks.PIECE_ROWS", [7])
    others += [run(), run(chunk_size=5), run([Watches()])]
    assert all(torch.allclose(whole, other, atol=1e-10) for other in others)


def test_a_batch_is_encoded_once_unless_the_weights_change_after_it_is_collected(monkeypatch):
    class Shrinks(Callback):
        def on_train_batch_start(self, trainer, model, *args):
            with torch.no_grad():
                model.policy.encoder.project.weight.mul_(0.9)

    calls, forward = [], SetEncoder.forward
    monkeypatch.setattr(SetEncoder, "forward", lambda *args: calls.append(1) or forward(*args))
    fit(small(POMO, total_timesteps=16), task_for(POMO, num_envs=None))
    assert len(calls) == 2
    fit(small(POMO, total_timesteps=16), task_for(POMO, num_envs=None), callbacks=[Shrinks()])
    assert len(calls) == 2 + 4


# Groups


@pytest.mark.parametrize("wrappers", [None, [gym.Wrapper]], ids=["tensors", "gymnasium"])
@pytest.mark.parametrize("size", [None, 3, 9])
def test_distinct_starts_are_the_legal_ones(wrappers, size):
    model = small(POMO, total_timesteps=8, starts="distinct", group_size=size)
    starts, step = [], PointerPolicy.step

    def watched(policy, observation, mask, state, noise):
        result = step(policy, observation, mask, state, noise)
        if (observation["context"][:, 2] == 1).all() and (observation["context"][:, 1] == 0).all():
            starts.append(result[0].view(len(state.encoding.keys), -1))
        return result

    class Heavy(CVRP):
        def generate(self, count, rng):
            return (made := super().generate(count, rng)) | {"demand": made["demand"].sign() * 9}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PointerPolicy, "step", watched)
        (groups,) = batches(model, task(Heavy(4, 9), num_envs=8, wrappers=wrappers))
    assert groups.total_reward.shape == (8, size or 4)
    for row in torch.cat(starts, 1).tolist():
        assert set(row) <= {1, 2, 3, 4}
        assert len(set(row)) == min(size or 4, 4)


@pytest.mark.parametrize("kind", ["discrete", "multi", "bits"])
def test_groups_of_gymnasium_episodes_keep_to_masks(kind):
    (groups,) = batches(plain(total_timesteps=5, batch_size=5, group_size=3), task(partial(Masked, kind)))
    assert torch.equal(groups.total_reward, torch.full((5, 3), 4.0))


def test_an_environment_that_a_seed_does_not_reproduce_is_refused():
    class Global(Counter):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0] + random.random(), {}

    with pytest.raises(InputError, match="starts differently from the same seed"):
        fit(plain(), task(Global))


@pytest.mark.parametrize(
    ("key", "factor", "message"),
    [
        ("action_mask", 0, "Spoilt: the action mask at step 2 allows no"),
        ("context", math.nan, "observation at step 2 holds NaN"),
    ],
)
def test_a_tensor_tasks_faults_are_named(key, factor, message):
    class Spoilt(TSP):
        def observe(self, instance, state):
            seen = super().observe(instance, state)
            return seen | {key: torch.where(state["left"].sum(1, keepdim=True) == 3, seen[key] * factor, seen[key])}

    with pytest.raises(InputError, match=message):
        fit(small(POMO), task(Spoilt(5)))


def test_an_episode_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr("lit_rl_datamodules.adapters.base.MAX_STEPS", 20)
    with pytest.raises(InputError, match="did not end"):
        fit(plain(), task(partial(Counter, 99)))


@pytest.mark.parametrize(
    ("settings", "env", "message"),
    [
        ({"attention": {"with": 8}}, "lit_rl/TSP-v0", "with"),
        ({"attention": {"width": 10}}, "lit_rl/TSP-v0", "must divide"),
        ({"net_arch": [8]}, "lit_rl/TSP-v0", "whole network"),
        ({"group_size": 1}, "lit_rl/TSP-v0", "group_size"),
        ({}, "CartPole-v1", "needs a Dict observation"),
        ({"attention": None, "starts": "distinct"}, "Pendulum-v1", "Distinct starts need Discrete"),
    ],
)
def test_bad_settings_are_named(settings, env, message):
    with pytest.raises(InputError, match=message):
        fit(small(POMO, **settings), task(env))


# Learning


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (partial(POMO, total_instances=1024, batch_size=16), 1.05),
        (partial(PPO, total_timesteps=8192, n_steps=16, batch_size=256, n_epochs=4, gamma=1.0), 1.12),
    ],
    ids=["POMO", "PPO"],
)
def test_the_pointer_policy_learns_short_tours(make, limit):
    model = make(learning_rate=1e-2, attention=TINY | {"width": 16})
    fit(model, task(TSP(8), num_envs=32, eval_episodes=64), logger=(log := Memory()))
    (cost,), (baseline,), (ratio,) = (log.series(f"val/{k}").values() for k in ("cost", "baseline_cost", "cost_ratio"))
    assert ratio == pytest.approx(cost / baseline, 0.02)
    assert cost == pytest.approx(-model.trainer.callback_metrics["val/return"].item())
    assert 0.99 < ratio < limit  # a random tour has 1.55


def test_pomo_learns_on_a_gymnasium_environment():
    model = plain(total_timesteps=64, learning_rate=1e-2, actor=Table, batch_size=2, group_size=4)
    fit(model, task(Stops, eval_episodes=1))
    assert model.trainer.callback_metrics["val/return"] == 3


@pytest.mark.parametrize("cls", [PPO, DQN])
def test_other_algorithms_resume_exactly_on_a_tensor_task(cls):
    data = partial(task, "lit_rl/CVRP-v0", env_kwargs={"customers": 5}, eval_every=32)
    _, path = saved(small(cls), data(), max_epochs=1)
    resumed = fit(small(cls), data(), path)
    seed_everything(0)
    assert same(resumed, fit(small(cls), data()))


# The pointer policy


def first_observations(problem, count=3):
    instance = moved(seeded(problem, range(count)), torch.device("cpu"), torch.float32)
    return problem.observe(instance, problem.reset(instance))


@pytest.mark.parametrize(("trained", "other"), list(zip(SMALL_TASKS, [TSP(9), CVRP(3), Coalition(7, 4)], strict=True)))
def test_one_checkpoint_serves_other_sizes(trained, other):
    model = lit_rl.load(saved(small(POMO, total_timesteps=8), task(trained, eval_env=other, eval_episodes=2))[1])
    env = lit_rl.TaskEnv(other)
    (observation, _), ended = env.reset(seed=0), False
    while not ended:
        observation, _, ended, _, info = env.step(model.predict(observation, deterministic=False))
        assert "illegal" not in info
    assert model.predict(batch := first_observations(other)).shape == model.policy(batch).shape == (3,)


def test_logits_follow_the_nodes_order_and_ignore_other_instances():
    policy = fit(small(POMO, total_timesteps=8), task(Coalition(6))).policy

    def logits(seen):
        constant, changing = policy.split(seen)
        return policy.outputs(policy.encode(constant), changing, seen["action_mask"] != 0)

    seen, order = first_observations(Coalition(6)), torch.randperm(7)
    shuffled = seen | {key: seen[key][:, order] for key in ("nodes", "positions", "node_state", "action_mask")}
    assert torch.allclose(logits(seen)[:, order], logits(shuffled), atol=1e-4)
    assert torch.allclose(logits(seen)[:1], logits({key: part[:1] for key, part in seen.items()}), atol=1e-4)
    assert policy.encoder.clip >= logits(seen | {"node_state": seen["node_state"] * 1e4}).abs().max() > 9


def test_the_pointer_samples_legal_choices_by_their_probabilities():
    head, mask = Pointer(spaces.Discrete(5)), torch.tensor([[False, True, False, True, False]])
    logits = torch.tensor([[9.0, 0, 9, math.log(3), 9]])
    noise = torch.cat([torch.tensor([[1e-30], [1.0]]), head.noise((4000,))])
    counts = head.sample(logits.expand(4002, -1), mask.expand(4002, -1), noise).bincount(minlength=5) / 4002
    assert counts.tolist() == [0, pytest.approx(0.25, abs=0.02), 0, pytest.approx(0.75, abs=0.02), 0]


class Largest(gym.Env):
    """A user's environment: pick the largest of some numbers."""

    def __init__(self, count=4):
        self.action_space = spaces.Discrete(count)
        self.observation_space = spaces.Dict(nodes=spaces.Box(0, 1, (count, 1)), action_mask=spaces.MultiBinary(count))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        nodes = self.np_random.random((self.action_space.n, 1), np.float32)
        self.seen = {"nodes": nodes, "action_mask": np.ones(len(nodes), np.int8)}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.seen["nodes"].argmax()), True, False, {}


@pytest.mark.parametrize("cls", [POMO, PPO])
def test_a_users_environment_feeds_the_pointer_through_its_keys(cls):
    model = small(cls, total_timesteps=512, learning_rate=3e-3, attention=TINY)
    fit(model, task(Largest, num_envs=8, eval_env_kwargs={"count": 6}, eval_episodes=40))
    assert model.trainer.callback_metrics["val/return"] > 0.7
