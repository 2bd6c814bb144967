"""CrossQ's renormalisation, and when its statistics move."""

import pytest
import torch
from torch import tensor
from torch.nn import functional as F

from helpers import fit, saved, small, task_for
from lit_rl import CrossQ
from lit_rl.networks.renorm import EPSILON, BatchRenorm


def test_it_is_batch_norm_until_the_warm_up_ends():
    layer, rows = BatchRenorm(3, warmup_steps=1), 5 + 2 * torch.randn(40, 3)
    torch.testing.assert_close(layer(rows), F.batch_norm(rows, None, None, training=True, eps=EPSILON))
    torch.testing.assert_close(layer.eval()(rows), F.batch_norm(rows, None, None, training=True, eps=EPSILON))
    other = 4 + 3 * torch.randn(40, 3)
    expected = layer(other)
    torch.testing.assert_close(layer.train()(other.requires_grad_()), expected)
    assert torch.autograd.grad(layer(other).sum(), other)[0].abs().max() < 1e-5  # the batch's own mean is taken away


def test_the_correction_is_limited():
    outputs = BatchRenorm(1, warmup_steps=0)(tensor([[90.0], [110.0]]))
    assert outputs.flatten().tolist() == pytest.approx([5 - 3, 5 + 3], abs=1e-4)


def test_both_pairs_pass_the_critics_at_once_and_only_their_own_update_moves_their_statistics():
    passes = []

    class Watched(CrossQ):
        def build(self, *spaces):
            super().build(*spaces)
            self.networks.critics.register_forward_pre_hook(lambda net, a: passes.append((len(a[1]), net.training)))

    model, path = saved(small(Watched, total_timesteps=28), task_for(CrossQ, eval_episodes=1))
    assert passes == [(32, True), (32, True), (32, True), (16, False)] * 2
    assert not hasattr(model.networks, "target_critics")
    loaded = CrossQ.load_from_checkpoint(path).networks
    for network, updates in ((loaded.critics, 6), (loaded.policy, 2)):
        assert {int(layer.steps) for layer in network.modules() if isinstance(layer, BatchRenorm)} == {updates}


def test_a_run_too_short_for_its_actor_says_so():
    with pytest.warns(UserWarning, match="policy_delay"):
        fit(small(CrossQ, total_timesteps=20), task_for(CrossQ))
