"""The codecs between flat tensors and actions."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lit_rl_datamodules.spaces.actions import BoxCodec, ChoiceCodec


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1, seed=0),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 2], [3, 4]], seed=0),
        spaces.MultiBinary([2, 3], seed=0),
    ],
)
def test_choices_become_indices_from_zero_and_come_back(space):
    codec, actions = ChoiceCodec(space), torch.tensor(np.stack([space.sample() for _ in range(99)]))
    flat = codec.encode(actions)
    assert (flat.view(99, codec.size).amax(0) + 1).tolist() == codec.choices
    assert codec.decode(flat).tolist() == actions.tolist()


def test_a_box_scales_only_the_components_that_have_both_bounds():
    codec = BoxCodec(spaces.Box(np.float32([[0], [0]]), np.float32([[10], [np.inf]])))
    assert codec.decode(torch.tensor([[0.0, 30.0], [2.0, -1.0]])).tolist() == [[[5], [30]], [[10], [0]]]
    assert not codec.is_bounded
    assert not codec.state_dict()
