"""Play a checkpoint of tic-tac-toe or Connect Four against fixed players, from each seat."""

import argparse
import random
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pettingzoo

import lit_rl

type Player = Callable[[dict[str, Any]], list[int]]
"""From an observation to the moves among which it chooses at random."""

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def at_random(seen: dict[str, Any]) -> list[int]:
    return np.flatnonzero(seen["action_mask"]).tolist()


@cache
def worth(own: frozenset[int], other: frozenset[int]) -> int:
    """The result of perfect tic-tac-toe for the player who has just moved."""
    if any(own.issuperset(line) for line in LINES):
        return 1
    return -max((worth(other | {cell}, own) for cell in range(9) if cell not in own | other), default=0)


def perfect(seen: dict[str, Any]) -> list[int]:
    own, other = (frozenset(np.flatnonzero(seen["observation"][..., plane]).tolist()) for plane in (0, 1))
    values = {move: worth(own | {move}, other) for move in at_random(seen)}
    return [move for move, value in values.items() if value == max(values.values())]


def connects_four(board: Any, plane: int, column: int) -> bool:
    row = np.flatnonzero(board[:, column].sum(1) == 0).max()
    cells = {*map(tuple, np.argwhere(board[..., plane]).tolist()), (row, column)}
    ways = [(down, right, first) for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)) for first in range(-3, 1)]
    return any(
        all((row + down * i, column + right * i) in cells for i in range(first, first + 4))
        for down, right, first in ways
    )


def wins_or_blocks(seen: dict[str, Any]) -> list[int]:
    legal = at_random(seen)
    wins, blocks = ([move for move in legal if connects_four(seen["observation"], plane, move)] for plane in (0, 1))
    return wins or blocks or legal


def play(env: Any, agent: Any, seat: str, player: Player, seed: int) -> int:
    """1 if the agent wins, -1 if it loses, and otherwise 0."""
    choose = random.Random(seed).choice
    env.reset(seed=seed)
    agent.reset()
    while not env.terminations[seat]:
        seen = env.observe(mover := env.agent_selection)
        env.step(agent.act({seat: seen})[seat] if mover == seat else choose(player(seen)))
    return int(env.rewards[seat])


GAMES = {"classic/tictactoe-v3": (at_random, perfect), "classic/connect_four-v3": (at_random, wins_or_blocks)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=GAMES)
    parser.add_argument("checkpoint")
    parser.add_argument("--games", type=int, default=1000)
    args = parser.parse_args()
    game, trained = pettingzoo.make("aec", args.game), lit_rl.load(args.checkpoint).agent()
    print("| Opponent | Seat | Won | Drawn | Lost |\n|---|---|---|---|---|")
    for opponent in GAMES[args.game]:
        for name in game.possible_agents:
            results = Counter(play(game, trained, name, opponent, number) for number in range(args.games))
            print(f"| {opponent.__name__} | {name} | {results[1]} | {results[0]} | {results[-1]} |", flush=True)
