"""What makes training and evaluation differ: `train_wrappers` and `eval_deterministic`."""

import ast
import re
from functools import partial

import gymnasium as gym
import pytest
from gymnasium import spaces
from lightning import seed_everything

import lit_rl
from helpers import fit, same, saved, small, task, trainer
from lit_rl import EnvDataModule, InputError
from lit_rl.playback.episodes import saved_datamodule
from lit_rl_envs.control.throw import Throw
from toys import Counter, Reach, Sampler, ShortOrLong


class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 10


def test_train_wrappers_shape_training_alone():
    metrics = fit(small(), task(Counter, train_wrappers=[Bonus], eval_episodes=1)).trainer.callback_metrics
    assert (metrics["train/return"], metrics["val/return"]) == (36, 6)


def test_train_wrappers_belong_to_the_run_and_are_not_needed_to_play():
    doubled = [lambda env: gym.wrappers.TransformReward(env, lambda reward: 2 * reward)]
    path = saved(small(), task(Counter, train_wrappers=doubled))[1]
    with pytest.raises(InputError, match="`train_wrappers` is not that of"):
        fit(small(total_timesteps=96), task(Counter), path)
    with pytest.raises(InputError, match=r"--data\.train_wrappers"):
        EnvDataModule.load_from_checkpoint(path)
    assert saved_datamodule(path, {}).train_wrappers is None


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"train_wrappers": [Bonus], "eval_num_envs": 0}, "takes no `train_wrappers`"),
        ({"train_wrappers": Bonus}, "`train_wrappers` must be a list"),
        ({"train_wrappers": [{"FrameStackObservation": {"stack_size": 2}}], "eval_episodes": 1}, "spaces do not match"),
        ({"eval_deterministic": "no"}, "eval_deterministic"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(InputError, match=words):
        fit(small(), task(Counter, **settings))


def test_sampled_validation_repeats_and_leaves_training_alone():
    data = partial(task, partial(Reach, False), eval_episodes=8, eval_every=32)
    model = fit(small(), data(eval_deterministic=False))
    seed_everything(0)
    assert same(model, fit(small(), data()))
    sampled, again, likeliest = (
        trainer().validate(model, data(eval_deterministic=flag), verbose=False)[0] for flag in (False, False, True)
    )
    assert sampled == again and sampled["val/return"] != likeliest["val/return"]


def test_play_samples_where_validation_does():
    model, data = fit(small(), task(Throw)), task(Throw, eval_episodes=1, eval_deterministic=False)
    (episode,) = lit_rl.play(model, "played.gif", task=data)
    assert trainer().validate(model, data, verbose=False)[0]["val/return"] == pytest.approx(episode.total_reward)


def test_validation_reports_the_deviation_of_its_returns():
    (metrics,) = trainer().validate(fit(small(), task(ShortOrLong)), task(ShortOrLong, eval_episodes=4), verbose=False)
    assert (metrics["val/return"], metrics["val/return_std"]) == (28, 27)  # of 1, 55, 1 and 55


def test_the_wrapper_that_the_error_names_leaves_text_out():
    space = spaces.Dict(image=spaces.Box(0, 255, (3, 3, 3), "uint8"), mission=spaces.Text(5))
    make = partial(Sampler, space, spaces.Discrete(2))
    with pytest.raises(InputError, match="'mission'") as caught:
        fit(small(), task(make))
    wrappers = ast.literal_eval(re.search(r"`wrappers=(.*?)`", str(caught.value))[1])
    assert [*fit(small(), task(make, wrappers=wrappers)).spaces[0]] == ["image"]
