"""Returns, schedules, statistics and distributions against worked values and plain references."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, tensor
from torch.testing import assert_close

from lit_rl import InputError
from lit_rl.core.schedules import schedule
from lit_rl.networks.heads import make_head
from lit_rl.networks.normalizers import Moments, RewardNormalizer
from lit_rl.returns import advantages, discounted_sum


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(0, 1, 5.5), (1, 1, 1.0), (1, 0, 1.0)])
def test_an_ending_bootstraps_only_if_truncated_and_stops_the_advantage(terminated, truncated, target):
    value, ends = tensor([2.0, 0.0]), tensor([[terminated, 0], [truncated, 0]]).bool()
    advantage = advantages(tensor([1.0, 1000.0]), value, tensor([5.0, 0.0]), *ends, 0.9, 0.95)
    assert (advantage + value)[0].item() == pytest.approx(target)


def test_gae_worked_example():
    never, value, next_value = torch.zeros(2).bool(), tensor([1.0, 2.0]), tensor([2.0, 4.0])
    # The errors are 1 + 1 - 1 = 1 and 3 + 2 - 2 = 3.
    assert advantages(tensor([1.0, 3.0]), value, next_value, never, never, 0.5, 0.5).tolist() == [1.75, 3.0]
    plain = advantages(tensor([1.0, 3.0]), value, next_value, never, never, 0.5, 1.0) + value
    assert plain.tolist() == [1 + 0.5 * 3 + 0.25 * 4, 3 + 0.5 * 4]


@pytest.mark.parametrize("length", [1, 2, 3, 7, 64, 100])
def test_discounted_sum_equals_the_recurrence(length):
    values, discounts = torch.randn(length, 3), torch.rand(length, 3) * (torch.rand(length, 3) > 0.1)
    expected = torch.zeros(length + 1, 3)
    for t in reversed(range(length)):
        expected[t] = values[t] + discounts[t] * expected[t + 1]
    assert_close(discounted_sum(values, discounts), expected[:-1])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (2, [2, 2, 2, 2]),
        ({"kind": "constant", "start": 2}, [2, 2, 2, 2]),
        ({"kind": "linear", "start": 1}, [1, 0.75, 0.5, 0]),
        ({"kind": "linear", "start": 1, "end": 3, "end_fraction": 0.5}, [1, 2, 3, 3]),
        ({"kind": "cosine", "start": 1}, [1, 0.5 + math.sqrt(2) / 4, 0.5, 0]),
        ({"kind": "step", "start": 8, "factor": 0.5, "every": 0.5}, [8, 8, 4, 2]),
        (lambda remaining: remaining**2, [1, 0.5625, 0.25, 0]),
    ],
)
def test_schedules(given, expected):
    assert [schedule("x", given)(remaining) for remaining in (1, 0.75, 0.5, 0)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("given", "named"),
    [({"kind": "linear", "strat": 1}, "strat"), ({"kind": "exp"}, "exp"), ({"kind": "step"}, "start"), (-1, "-1")],
)
def test_a_bad_schedule_is_named(given, named):
    with pytest.raises(InputError, match=named):
        schedule("x", given)


@pytest.mark.parametrize("seed", range(5))
def test_moments_do_not_depend_on_the_batching(seed):
    rng = np.random.default_rng(seed)
    data, moments = tensor(rng.normal(1000, 2, (500, 3))).float(), Moments((3,))
    for part in data.tensor_split(sorted(rng.integers(0, 500, 6).tolist())):
        moments.update(part)
    assert_close(moments.mean, data.mean(0))
    assert_close(moments.variance, data.var(0, correction=0), rtol=1e-3, atol=0)


def test_a_constant_feature_normalises_to_zero():
    moments, rows = Moments((1,)), torch.full((999, 1), 1000.1)
    moments.update(rows)
    assert not moments(rows).any()


def test_reward_scale_follows_discounted_returns_across_rollouts():
    normalizer, ones = RewardNormalizer(), torch.ones(2, 1)
    normalizer.update(ones, tensor([[False], [False]]), None, 0.5)
    normalizer.update(ones, tensor([[True], [False]]), None, 0.5)
    assert normalizer(tensor(1.0)).item() == pytest.approx(1 / np.std([1, 1.5, 1.75, 1]))


@pytest.mark.parametrize("base", [0.0, 10.0, -2000.0])
def test_normalised_rewards_keep_their_order_and_a_moderate_size(base):
    normalizer, rewards = RewardNormalizer(), base + tensor([[0.0], [1.0]])
    normalizer.update(rewards, torch.ones(2, 1).bool(), None, 0.99)
    worse, better = normalizer(rewards).flatten().tolist()
    assert -11 < worse < better < 11


def reference(space, head, outputs):
    if isinstance(space, spaces.Box):
        return [distributions.Normal(column, head.log_std[0].exp()) for column in outputs.T]
    if isinstance(space, spaces.MultiBinary):
        return [distributions.Bernoulli(logits=column) for column in outputs.T]
    sizes = space.nvec.tolist() if isinstance(space, spaces.MultiDiscrete) else [4]
    return [distributions.Categorical(logits=part) for part in outputs.split(sizes, 1)]


@pytest.mark.parametrize(
    "space", [spaces.Discrete(4), spaces.MultiDiscrete([2, 5, 3]), spaces.MultiBinary(3), spaces.Box(-1, 1, (2,))]
)
def test_heads_agree_with_torch_distributions(space):
    head = make_head(space, log_std_init=-0.3)
    outputs = torch.randn(1, head.n_inputs).expand(20_000, -1)
    sample = head.sample(outputs, None, head.noise((20_000,)))
    parts, columns = reference(space, head, outputs), sample.reshape(20_000, -1).T.float()
    log_prob, entropy = head.evaluate(outputs, None, sample)
    assert_close(log_prob, sum(part.log_prob(column) for part, column in zip(parts, columns, strict=True)))
    assert_close(entropy, sum(part.entropy() for part in parts))
    assert -log_prob.mean().item() == pytest.approx(entropy[0].item(), abs=0.03)  # the samples follow it too


def test_squashed_density_and_entropy():
    head, outputs = make_head(spaces.Box(-1, 1, (1,)), squash=True), torch.full((20_000, 1), 0.5, requires_grad=True)
    sample = head.sample(outputs, None, head.noise((20_000,))).detach()
    log_prob, entropy = head.evaluate(outputs, None, sample)
    squashed = distributions.TransformedDistribution(distributions.Normal(0.5, 1), distributions.TanhTransform())
    assert_close(log_prob, squashed.log_prob(sample.double().tanh())[:, 0].float(), atol=1e-4, rtol=1e-4)
    assert entropy.mean().item() == pytest.approx(-log_prob.mean().item(), abs=0.03)
    assert torch.autograd.grad(entropy.mean(), outputs)[0].sum() < -0.3  # it is highest in the middle
    assert head.evaluate(outputs[:1], None, tensor([[50.0]]))[0].isfinite().all()


@pytest.mark.parametrize("squash", [False, True])
def test_zero_is_the_middle_of_a_box_and_noise_scales_with_it(squash):
    head = make_head(spaces.Box(np.float32([0, 10]), np.float32([1, 20])), squash, log_std_init=-3)
    assert head.to_env(torch.zeros(1, 2)).tolist() == [[0.5, 15.0]]
    spread = head.to_env(head.sample(torch.zeros(5000, 2), None, head.noise((5000,)))).std(0)
    assert (spread[1] / spread[0]).item() == pytest.approx(10, rel=0.1)


def test_clipped_actions_stay_inside_float64_bounds():
    space = spaces.Box(-0.1, 0.1, (2,), np.float64)
    assert space.contains(make_head(space).to_env(tensor([[-9.0, 9.0]]))[0].double().numpy())


@pytest.mark.parametrize("space", [spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)])
def test_squashing_needs_bounds(space):
    with pytest.raises(InputError, match="squash_output"):
        make_head(space, squash=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_one_legal_action_of_1400_in_half_precision(dtype):
    head, outputs = make_head(spaces.Discrete(1400)), torch.randn(3, 1400, dtype=dtype, requires_grad=True)
    mask = (torch.arange(1400) == 700).expand(3, -1)
    sample = head.sample(outputs, mask, head.noise((3,)))
    log_prob, entropy = head.evaluate(outputs, mask, sample)
    assert (sample.tolist(), log_prob.tolist(), entropy.tolist()) == ([700] * 3, [0] * 3, [0] * 3)
    assert torch.autograd.grad((log_prob + entropy).sum(), outputs)[0].isfinite().all()
