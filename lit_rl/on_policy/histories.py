"""A rollout as a recurrent policy reads it."""

import torch

from lit_rl.networks.base import Networks
from lit_rl.networks.heads import Density
from lit_rl.networks.memory import Memory, cleared
from lit_rl_datamodules import Rollout
from lit_rl_datamodules.collection.state import History
from lit_rl_datamodules.spaces import Tree, tree_map


def observations_of(rollout: Rollout, networks: Networks[Density]) -> tuple[Tree, Tree]:
    """The raw [(T + 1) * N, ...] observations and the [K, ...] last ones of its episodes, as `networks` take them.

    For a policy with memory each is a `History`, in which every row has the carry that the policy met it with. Any run
    of rows can then be read on its own.
    """
    seen = tree_map(lambda part: part.flatten(0, 1), rollout.observation)
    if not isinstance(memory := networks.policy.encoder, Memory):
        return seen, rollout.final_observation
    done = rollout.done
    over = done if rollout.valid is None else done | ~rollout.valid
    starts = torch.cat([torch.zeros_like(over[:1]), over]).flatten()  # the rollout's own carry is cleared already
    history = History(seen, starts, rollout.carry, len(done) + 1)
    after = tree_map(lambda part: part[: done.numel()], memory.carries(networks.visible(networks.normalize(history))))
    before = tree_map(lambda first, later: torch.cat([first, later]), rollout.carry, after)
    ended = done.flatten()
    last = History(rollout.final_observation, ~ended[ended], tree_map(lambda part: part[ended], after))
    return history._replace(carry=cleared(before, starts)), last
