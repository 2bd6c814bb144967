"""Which of the datamodule's arguments for several agents apply to which kind of environment."""

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces.team import Team

OPPONENT_EVERY = 20_000


def refuse_unused(
    team: Team | None, *, central_critic: bool, opponent_every: int, eval_opponent: object, shares_envs: bool
) -> None:
    """Refuse those that have no effect. With `shares_envs`, validation plays in the training environments."""
    in_turns = team is not None and team.in_turns
    if not central_critic and (team is None or in_turns):
        raise InputError("`central_critic` has no effect unless several agents act at once. Leave it out.")
    for_games = {"opponent_every": opponent_every != OPPONENT_EVERY, "eval_opponent": eval_opponent is not None}
    for name, is_set in for_games.items():
        if is_set and not in_turns:
            raise InputError(f"`{name}` has no effect unless the environment is a game of turns. Leave it out.")
    if in_turns and shares_envs:
        raise InputError(
            "A game is evaluated against other opponents than it trains with. Leave out `eval_num_envs=0`."
        )
