"""Policies in the other seats of a game."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules.adapters.agents.turns import Turn, TurnEnvs
from lit_rl_datamodules.spaces import nest, tensors_of, tree_map
from lit_rl_datamodules.support.arrays import Array
from lit_rl_datamodules.support.packing import pack

POOL_SIZE = 32


class Players:
    """One policy has all the other seats, and samples its moves. See `Opponents`.

    Args:
        envs: The games.
        policy: A module with the methods of `PolicyLike`, and `start` and `anchor`.
    """

    def __init__(self, envs: TurnEnvs, policy: Any) -> None:
        self._envs, self._policy, self._seats, self._generator = envs, policy, len(envs.agents), torch.Generator()
        with torch.inference_mode(False):
            self._carry = policy.zero_carry(envs.num_envs * self._seats)

    def player(self, game: int) -> Any:
        """The policy that plays the episode with this seed."""
        return self._policy

    def begin(self, row: int) -> None:
        for part in tensors_of(self._carry):
            part[row * self._seats : (row + 1) * self._seats] = 0

    def act(self, turns: Sequence[Turn], seen: Sequence[Array]) -> Sequence[Any]:
        by_player: dict[Any, list[Turn]] = {}
        for turn in turns:
            by_player.setdefault(self.player(turn.game), []).append(turn)
        moves: dict[Turn, Any] = {}
        for policy, own in by_player.items():
            moves.update(zip(own, self._moves(policy, own, seen), strict=True))
        return [moves[turn] for turn in turns]

    @torch.no_grad()
    def _moves(self, policy: Any, turns: Sequence[Turn], seen: Sequence[Array]) -> Any:
        envs, device, rows = self._envs, policy.anchor.device, [turn.row for turn in turns]
        fields = [torch.from_numpy(array[rows]).to(device) for array in seen]
        observation, places = nest(envs.observation_space, fields), [t.row * self._seats + t.seat for t in turns]
        noise = torch.cat([policy.noise(1, self._generator.manual_seed(_mixed(*turn[2:]))) for turn in turns])
        state = policy.start(observation)._replace(carry=tree_map(lambda part: part[places], self._carry))
        action, _, state = policy.step(observation, fields[-1] if envs.mask_source else None, state, noise)
        for whole, part in zip(tensors_of(self._carry), tensors_of(state.carry), strict=True):
            whole[places] = part
        return envs.actions.members(envs.actions.batch(action))

    def count(self, steps: int) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"carry": pack(tensors_of(self._carry))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for own, saved in zip(tensors_of(self._carry), state["carry"], strict=True):
            if own.shape == saved.shape:  # otherwise the number of environments has changed, and new episodes begin
                own.copy_(saved)


class SelfPlay(Players):
    """Half of the episodes are against the learner as it is, and half against one of its earlier selves.

    The pool keeps the untrained policy, which plays about at random, and a uniform sample of the later ones. So the
    learner does not forget how to beat what it has left behind.

    Args:
        envs: The games.
        policy: The one that learns.
        every: This rank's steps between two selves.
    """

    def __init__(self, envs: TurnEnvs, policy: Any, every: int) -> None:
        super().__init__(envs, policy)
        self._every, self._steps, self.pool = every, 0, [self._frozen()]

    def _frozen(self) -> Any:
        return copy.deepcopy(self._policy).requires_grad_(False).eval()

    def player(self, game: int) -> Any:
        index, is_earlier = divmod(_mixed(game), 2)
        return self.pool[index % len(self.pool)] if is_earlier else self._policy

    def count(self, steps: int) -> None:
        before, self._steps = self._steps // self._every, self._steps + steps
        if (selves := self._steps // self._every) == before:
            return
        if len(self.pool) < POOL_SIZE:
            self.pool.append(self._frozen())
        elif (place := 1 + _mixed(selves) % selves) < POOL_SIZE:
            self.pool[place] = self._frozen()

    def state_dict(self) -> dict[str, Any]:
        pool: list[dict[str, Tensor]] = [dict(each.state_dict()) for each in self.pool]
        return super().state_dict() | {"steps": self._steps, "pool": pack(pool)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._steps, self.pool = state["steps"], [self._frozen() for _ in state["pool"]]
        for each, weights in zip(self.pool, state["pool"], strict=True):
            each.load_state_dict(dict(weights))


def _mixed(*numbers: int) -> int:
    """A random number that follows from these."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
