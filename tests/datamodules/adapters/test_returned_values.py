"""What an environment returns is used as it is, or refused."""

from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from helpers import always, collector, fit, small, task
from lit_rl import POMO, InputError, TaskEnv, TensorTask
from lit_rl_datamodules.adapters.factory import EnvFactory
from toys import Counter, TensorCounter, vector

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

FIELDS = ("observation", "reward", "terminated", "truncated", "info")


def forked(make, mode=AutoresetMode.NEXT_STEP):
    return AsyncVectorEnv([make] * 2, context="fork", autoreset_mode=mode)


FORMS = {
    "local": lambda make: collector(make),
    "workers": lambda make: collector(make, num_workers=2),
    **{mode.value: lambda make, mode=mode: collector(lambda: vector(make, 2, mode)) for mode in AutoresetMode},
    "async": lambda make: collector(lambda: forked(make, AutoresetMode.SAME_STEP)),
}


def collect(source, steps=3):
    with closing(source.envs):
        return source.collect(always(0), steps)


class Gives(gym.Env):
    """The copy that was seeded with 1 returns `given` at its second step, or from its second reset."""

    observation_space, action_space = spaces.Box(0, 255, (2,), np.uint8), spaces.Discrete(2)

    def __init__(self, at_reset=False, **given):
        self.at_reset, self.given, self.odd = at_reset, given, False

    def reset(self, *, seed=None, options=None):
        self.odd, self.steps = self.odd or seed == 1, 0
        wrong = self.odd and self.at_reset and seed is None
        return self.given["observation"] if wrong else np.zeros(2, np.uint8), {"action_mask": np.ones(2)}

    def step(self, action):
        self.steps += 1
        usual = dict(zip(FIELDS, (np.ones(2, np.uint8), 1.0, self.steps == 3, False, {}), strict=True))
        result = usual | {"info": {"action_mask": np.ones(2)}}
        return (*(result | (self.given if self.odd and self.steps == 2 and not self.at_reset else {})).values(),)


@pytest.mark.parametrize(
    ("given", "text", "forms"),
    [
        ({"observation": [0.4, 0.7]}, "observation holds 0.4", FORMS),
        ({"observation": np.array([1, 300])}, "observation holds 300", ["local", "async"]),
        ({"observation": np.array([np.nan, 1])}, "observation holds nan", ["local"]),
        ({"observation": np.uint8([1])}, r"observation has shape \(1,\)", ["local", "SameStep"]),
        ({"observation": 1}, r"observation has shape \(\)", ["local"]),
        ({"observation": ["1", "2"]}, "observation is .* not a real number", ["local"]),
        ({"observation": np.ones(2, complex)}, "observation is .* not a real number", ["local"]),
        ({"reward": None}, "reward is None", ["local", "NextStep"]),
        ({"reward": "1"}, "reward is '1'", ["local"]),
        ({"reward": np.ones(2)}, r"reward has shape \(2,\)", ["local", "workers"]),
        ({"reward": 1e39}, r"reward is 1e\+39, which is too large", ["local"]),
        ({"terminated": 0.5}, "terminated holds 0.5", ["local", "Disabled"]),
        ({"terminated": "False"}, "terminated is 'False'", ["local"]),
        ({"truncated": {}}, "truncated is {}", ["local"]),
        ({"info": None}, "info is None", ["local", "NextStep"]),
        ({"info": {"action_mask": [0, -np.inf]}}, "The action mask holds", ["local", "workers"]),
        ({"info": {"action_mask": [1, 1, 1]}}, "The action mask has 3 entries", ["local"]),
    ],
)
def test_a_value_that_storing_would_change_is_named(given, text, forms):
    for form in forms:
        with pytest.raises(InputError, match=rf"\(environment 1\), at step 2 of its episode: {text}"):
            collect(FORMS[form](partial(Gives, **given)))


@pytest.mark.parametrize("form", FORMS)
def test_every_reset_is_checked(form):
    with pytest.raises(InputError, match=r"\(environment 1\), at step 0 of its episode: observation holds 0.5"):
        collect(FORMS[form](partial(Gives, at_reset=True, observation=[0.5, 1])), 5)


@pytest.mark.parametrize("form", ["local", "NextStep"])
def test_numbers_in_any_form_pass(form):
    leaf = torch.tensor([3.0, 4.0], requires_grad=True)
    given = {"observation": leaf, "reward": Decimal("2.5"), "terminated": np.array([0]), "truncated": torch.tensor(1)}
    rollout = collect(FORMS[form](partial(Gives, **given)), 2)
    assert (rollout.final_observation.tolist(), rollout.truncated[1].tolist()) == ([[3, 4]], [False, True])
    assert rollout.episodes[0].total_reward == 3.5


def test_a_part_that_the_space_lacks_is_refused():
    space = spaces.Dict(x=Counter.observation_space)
    with pytest.raises(InputError, match=r"observation\['action_mask'\] is in the data but not in the .* space"):
        collector(lambda: wrappers.TransformObservation(Counter(), lambda x: {"x": x, "action_mask": [1, 0]}, space))


class Batched(TensorCounter):
    single_observation_space = spaces.Box(0, 100, (1,), np.int64)

    def __init__(self, change):
        super().__init__()
        self.change = change

    def step(self, actions):
        result = dict(zip(FIELDS, super().step(actions), strict=True))
        return (*(result | self.change(SimpleNamespace(**result))).values(),)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda r: {"observation": r.observation + torch.tensor([[0], [0.5]])}, r"1\), at step 1 .* holds 1.5"),
        (lambda r: {"observation": r.observation.T}, r"observation has shape \(1, 2\)"),
        (lambda r: {"reward": 1.0}, r"reward has shape \(\)"),
        (lambda r: {"terminated": r.reward / 2}, "terminated holds 0.5"),
        (lambda r: {"info": {"final_obs": r.observation}}, "step 3 .* shares its memory"),
    ],
)
def test_a_batch_is_checked_too(change, text):
    with pytest.raises(InputError, match=text):
        collect(collector(Batched(change)))


def test_a_vector_may_list_its_infos_and_have_a_spec_of_its_own_kind():
    env = Batched(lambda r: {"info": r.info | {"final_info": {"each": [1, Decimal(2)], "all": 3, "text": "ab"}}})
    env.spec = SimpleNamespace(config=SimpleNamespace(max_episode_steps=20_000))  # as in EnvPool
    source = collector(env)
    assert [episode.info for episode in collect(source).episodes] == [{"each": 1, "all": 3}, {"each": 2, "all": 3}]
    assert source.envs.step_cap == 20_000


@pytest.mark.parametrize("form", ["local", "workers", "SameStep"])
def test_numbers_in_info_count_in_any_form(form):
    ones = [True, np.True_, np.ones(1), np.ones((1, 1)), torch.ones(1).bfloat16(), Decimal(1), Fraction(1), [1]]
    others = {"text": "1", "none": None, "many": np.ones(2), "complex": 1j, "nested": {"a": 1}}
    numbers = {str(index): one for index, one in enumerate(ones)}
    rollout = collect(FORMS[form](partial(Gives, terminated=True, info=numbers | others)), 2)
    assert rollout.episodes[0].info == dict.fromkeys(numbers, 1)


@pytest.mark.parametrize("form", ["SameStep", "async"])
def test_a_reset_may_overwrite_the_last_observation(form):
    assert collect(FORMS[form](Counter)).final_observation.tolist() == [[3], [3]]


def test_a_truncated_episode_keeps_its_last_mask_through_a_reset():
    def make():
        env = Counter(truncates=True)
        env.action_masks = lambda: [True, env.state[0] != 3]
        return env

    assert collect(FORMS["SameStep"](make)).final_mask.tolist() == [[True, False]] * 2


def test_a_ready_vector_is_left_as_it_was():
    with closing(forked(Counter)) as env:
        collect(collector(env))
        env.reset()
        assert env.step([0, 0])[1].tolist() == [1, 1]
        assert env.call("has_wrapper_attr", "lit_rl_member") == (False, False)


# Tensor tasks


class Steps(TensorTask):
    observation_space, action_space, max_steps = spaces.Box(0, 9, (1,), np.int64), spaces.Discrete(2), 3

    def __init__(self, fault=None, pay=1.0):
        self.fault, self.pay = fault, pay

    def generate(self, count, rng):
        return {"start": torch.zeros(count)}

    def reset(self, instance):
        return {"at": instance["start"]}

    def step(self, instance, state, action):
        at = state["at"] + 1
        reward = torch.full_like(at, self.pay)
        return {"at": at}, reward[:, None] if self.fault == "reward" else reward, at * (self.fault == "flag") / 2

    def observe(self, instance, state):
        at = state["at"][:, None]
        return at[:1] if self.fault == "rows" else at + (at == 2) * (self.fault == "fraction") / 2

    def held_out(self):
        return Steps(pay=100.0)


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("fraction", "at step 2 of its episode: observation holds a value that is not a whole number"),
        ("flag", "at step 1 of its episode: terminated is neither"),
        ("rows", r"observation has shape \(1, 1\)"),
        ("reward", r"reward has shape \(2, 1\)"),
    ],
)
def test_a_tensor_task_is_checked_too(fault, text):
    with pytest.raises(InputError, match=text):
        collect(collector(Steps(fault)))


def test_a_tensor_task_is_checked_when_compiled_and_as_an_environment(traced):
    with pytest.raises(InputError, match="at step 2 of its episode: observation holds"):
        fit(small(compile=True), task(Steps("fraction")))
    with pytest.raises(InputError, match=r"at step 2 of its episode: observation holds 2\.5"):
        collect(collector(lambda: gym.Wrapper(TaskEnv(Steps("fraction")))))


@pytest.mark.parametrize("batch", [forked, vector, lambda make: make()])
def test_evaluation_plays_held_out_data_in_any_form_and_training_does_not(batch):
    with closing(batch(lambda: TaskEnv(Steps()))) as env:
        for evaluates, pay in ((True, 100), (False, 1)):
            with closing(EnvFactory(env, None, [], evaluates).open(2, 0)) as envs:
                envs.reset(0)
                assert set(envs.step(np.zeros(envs.num_envs))[0]) == {pay}


# Wrappers


class Clip(wrappers.ClipReward):
    def __init__(self, env):
        super().__init__(env, -1, 1)


def clipped():
    return Clip(Counter())


@pytest.mark.parametrize(
    "open_envs",
    [
        *(partial(form, clipped) for form in FORMS.values()),
        lambda: collector(SyncVectorEnv([clipped] * 2)),
        lambda: collector(lambda: wrappers.TransformReward(wrappers.NormalizeReward(Counter()), np.sign)),
        lambda: collector(wrappers.vector.ClipReward(vector(Counter), -1, 1)),
        lambda: collector(wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(vector(Counter)), 1, 1)),
    ],
)
def test_the_learner_gets_scaled_rewards_and_returns_are_raw(open_envs):
    rollout = collect(open_envs(), 8)
    assert (rollout.reward.max(), [episode.total_reward for episode in rollout.episodes]) == (1, [6] * 4)


@pytest.mark.parametrize("make", [small, partial(small, POMO, attention=None, total_timesteps=8, batch_size=2)])
def test_logged_returns_are_raw(make):
    data = task(Counter, wrappers=[{"ClipReward": {"max_reward": 1}}], eval_episodes=1)
    metrics = fit(make(), data).trainer.callback_metrics
    assert (metrics["train/return"], metrics["val/return"]) == (6, 6)


def test_a_raw_return_and_the_reward_statistics_are_saved():
    make = partial(collector, lambda: wrappers.ClipReward(gym.make("Pendulum-v1", max_episode_steps=4), -0.1, 0))
    first, second = make(), make()

    def act():
        return (torch.zeros(2, 1),) * 2

    first.collect(act, 2)
    second.load_state_dict(first.state_dict())
    assert first.collect(act, 2).episodes == second.collect(act, 2).episodes

    first, second = (collector(lambda: wrappers.NormalizeReward(Counter())) for _ in range(2))
    first.collect(always(0), 5)
    second.envs.restore(first.envs.state(), episodes=False)
    assert second.envs.envs[0].return_rms.var == first.envs.envs[0].return_rms.var != 1


class Normalize(wrappers.NormalizeObservation):
    pass


@pytest.mark.parametrize(
    "open_envs",
    [
        lambda: EnvFactory(Counter, None, ["NormalizeObservation"]).open(1, 0),
        lambda: collector(wrappers.TimeLimit(Normalize(Counter()), 5)),
        lambda: collector(wrappers.vector.NormalizeObservation(vector(Counter))),
        *(partial(FORMS[form], lambda: Normalize(Counter())) for form in ("workers", "NextStep", "async")),
    ],
)
def test_a_wrapper_that_normalises_observations_is_refused(open_envs):
    with pytest.raises(InputError, match="normalize_observations"):
        open_envs()


def test_frozen_statistics_are_an_ordinary_transformation():
    (env := Normalize(Counter())).update_running_mean = False
    assert collector(env).collect(always(0, 1), 3).final_observation.item() == pytest.approx(3)


@pytest.mark.parametrize("form", ["local", "workers", "NextStep", "async"])
def test_an_environments_own_time_limit_holds(form):
    with closing(FORMS[form](lambda: wrappers.TimeLimit(Counter(), 12_000)).envs) as envs:
        assert envs.step_cap == 12_000
