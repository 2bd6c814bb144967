"""`Dict` and `Tuple` actions."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch.distributions import Categorical, Normal

import lit_rl
from helpers import fit, small, task
from lit_rl import A2C, DQN, POMO, PPO, SAC, InputError, TensorTask
from lit_rl.networks.mixed import Mixed
from lit_rl_datamodules.spaces.masks import MaskFormat
from toys import Orders, Sampler, vector

PAIR = spaces.Dict([("amount", spaces.Box(0, 4, (1,))), ("kind", spaces.Discrete(3, start=1))])


def test_log_probabilities_and_entropies_add():
    head, mask = Mixed(PAIR, False, math.log(0.5)), torch.tensor([[True, False, True]])
    outputs = torch.tensor([[0.0, 5.0, 1.0, 0.1, -0.3, 9.0, 0.4]])  # logits, the mean, and its shift for each kind
    kind, amount = Categorical(logits=torch.tensor([0.0, 1.0])), Normal(0.5, 0.5)
    sample = head.from_env({"kind": torch.tensor([3]), "amount": torch.tensor([[1.0]])})
    log_prob, entropy = head.evaluate(outputs, mask, sample)
    assert log_prob.item() == pytest.approx(float(kind.log_prob(torch.tensor(1)) + amount.log_prob(torch.tensor(-0.5))))
    assert entropy.item() == pytest.approx(float(kind.entropy() + amount.entropy()))
    best = head.to_env(head.sample(outputs, mask, None))
    assert (best["kind"].tolist(), best["amount"].tolist()) == ([3], [[3.0]])
    drawn = head.sample(outputs.expand(4000, -1), mask, head.noise((4000,)))
    assert (drawn[:, 0] == 2).float().mean().item() == pytest.approx(float(kind.probs[1]), abs=0.03)
    assert drawn[drawn[:, 0] == 0, 1].mean().item() == pytest.approx(-0.2, abs=0.05)


def test_the_best_amount_is_learned_for_each_choice():
    model = fit(PPO(total_timesteps=4000, n_steps=50, gamma=0, learning_rate=1e-2), task(Orders, num_envs=8))
    for supplier, best in Orders.BEST.items():
        action = model.predict([2.0], action_mask={"supplier": np.arange(1, 4) == supplier})
        assert Orders.action_space.contains(action) and action["supplier"] == supplier
        assert action["terms"][0] == pytest.approx(best, abs=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: task(Orders, env_kwargs={"flat_mask": True}, num_workers=2),
        lambda: task(vector(Orders)),
        lambda: task(vector(Orders, mode=AutoresetMode.SAME_STEP)),
    ],
    ids=["workers", "next step", "same step"],
)
def test_each_adapter_gives_legal_members(make):
    assert fit(small(A2C, squash_output=True), make()).env_steps >= 64  # the environment checks each action


class Guess(TensorTask):
    action_space = PAIR
    observation_space = spaces.Dict(x=spaces.Box(0, 1, (1,)), action_mask=spaces.Dict(kind=spaces.MultiBinary(3)))

    def generate(self, count, rng):
        return {"kind": torch.tensor(rng.integers(3, size=count))}

    def reset(self, instance):
        return {"x": torch.zeros(len(instance["kind"]), 1)}

    def step(self, instance, state, action):
        right = action["kind"] == instance["kind"] + 1
        return {"x": action["amount"] / 4}, right.float(), torch.ones_like(right)

    def observe(self, instance, state):
        return {"x": state["x"], "action_mask": {"kind": torch.eye(3, dtype=torch.int8)[instance["kind"]]}}


@pytest.mark.parametrize("wrappers", [None, [gym.Wrapper]])
def test_a_tensor_task_with_a_nested_mask_in_its_observation(wrappers):
    model = fit(small(), task(Guess(), wrappers=wrappers))
    assert model.trainer.callback_metrics["train/return"] == 1


@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([spaces.Box(-1, 1, (2, 2)), spaces.Box(0, 9, (), np.int32)]),
        spaces.Dict(a=spaces.Dict(b=spaces.MultiDiscrete([[2, 3]], start=[[1, -1]])), c=spaces.Discrete(2)),
    ],
)
def test_parts_of_one_kind(space):
    model = fit(small(), task(partial(Sampler, spaces.Box(0, 1, (1,)), space)))
    assert space.contains(model.predict([0.5])) and space.contains(model.predict([0.5], deterministic=False))
    assert gym.vector.utils.batch_space(space, 3).contains(model.predict(np.zeros((3, 1))))


def test_onnx_has_an_output_for_each_part_and_the_state():
    onnxruntime = pytest.importorskip("onnxruntime")
    model = fit(small(recurrent="lstm", recurrent_size=2), task(Orders))
    signature = lit_rl.export(model, "policy.onnx")
    assert [port.name for port in signature.inputs] == ["observation", "action_mask", "state"]
    names = ["action.supplier", "action.terms.0", "action.terms.1", "action.terms.2", "next_state"]
    assert [port.name for port in signature.outputs] == names
    inputs = {
        "observation": np.ones((1, 1), "f"),
        "action_mask": np.ones((1, 12), bool),
        "state": np.zeros((1, 4), "f"),
    }
    amount = onnxruntime.InferenceSession("policy.onnx").run(["action.terms.0"], inputs)[0]
    np.testing.assert_allclose(amount[0], model.agent().act([1.0], np.ones(12))["terms"][0], atol=1e-4)


@pytest.mark.parametrize(
    ("mask", "flags"),
    [
        ({"kind": [0, 1, 0]}, [0, 1, 0]),
        ({"amount": None}, [1, 1, 1]),
        ([1, 0, 1], [1, 0, 1]),
        ({"knd": [0, 1, 0]}, "the key 'knd'"),
        ({"amount": [1]}, "no discrete choices"),
        ({"kind": [0, 1]}, "2 entries"),
        ((None, [0, 1, 0]), "must be nested as"),
    ],
)
def test_forms_of_a_mask(mask, flags):
    write = partial(MaskFormat(PAIR).write, mask, out := np.zeros(3, bool))
    if isinstance(flags, str):
        with pytest.raises(InputError, match=flags):
            write()
    else:
        write()
        assert out.tolist() == flags


@pytest.mark.parametrize("cls", [DQN, SAC, POMO])
def test_other_algorithms_point_to_ppo(cls):
    with pytest.raises(InputError, match="Use PPO"):
        fit(small(cls, **{"attention": None} if cls is POMO else {}), task(Orders))
