"""An argument is used and saved, or refused, on every way in."""

import copy
import pickle
import warnings
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import pytest
import torch
from lightning import Callback, seed_everything
from torch import nn

import lit_rl
from helpers import ALGORITHMS, TINY, Memory, SaveEach, fit, same, saved, slow, small, task, task_for, weights
from lit_rl import DDPG, DQN, POMO, PPO, SAC, TD3, InputError
from lit_rl.cli import main
from lit_rl.core.arguments import keywords, parameters
from toys import Encoder

if TYPE_CHECKING:
    from decimal import Decimal


class Actor(nn.Linear):
    def __init__(self, space, n_outputs=1):
        super().__init__(space.shape[0], n_outputs)


# Another value for every argument of every algorithm.
OTHER = {
    **{"total_timesteps": 32, "total_instances": 16, "n_steps": 4, "batch_size": 4, "n_epochs": 1, "group_size": 3},
    **{"learning_rate": 0.02, "critic_learning_rate": 0.03, "gamma": 0.5, "gae_lambda": 0.5, "tau": 0.5},
    **{"clip_range": 1e-3, "clip_range_vf": 1e-3, "ent_coef": 0.5, "vf_coef": 0.1, "target_kl": 1e-9},
    **{"max_grad_norm": 1e-4, "critic_max_grad_norm": 1e-4, "value_loss": "huber", "starts": "sampled"},
    **{"buffer_size": 8, "learning_starts": 4, "train_freq": 2, "gradient_steps": 2, "target_update_interval": 2},
    **{"policy_delay": 4, "target_policy_noise": 0.9, "target_noise_clip": 0.01, "action_noise": 0.9},
    **{"priority_alpha": 0.1, "priority_beta": 0.1, "target_entropy": 5.0, "n_critics": 3, "log_std_init": -1.0},
    **{"exploration_initial_eps": 0.1, "exploration_final_eps": 0.5, "exploration_fraction": 0.9},
    **{"net_arch": [4], "activation_fn": "ELU", "attention": TINY | {"heads": 1}, "critic_keys": ["secret"]},
    **dict.fromkeys(("actor", "critic", "q_network"), Actor),
    **{f"{name}_kwargs": {"width": 3} for name in ("encoder", "actor", "critic", "q_network")},
    **{"encoder": Encoder, "optimizer": "SGD", "optimizer_kwargs": {"eps": 1.0}, "compile": False},
    **{"chunk_size": 3, "num_threads": 2, "sde_sample_freq": 2, "bounds_coef": 50.0, "exploration_steps": 9.0},
    **{"n_quantiles": 3, "top_quantiles_to_drop_per_net": 1, "renorm_warmup_steps": 1},
    **{"recurrent": "gru", "recurrent_size": 4, "sequence_length": 4, "burn_in": 2},
    **{"clip_mean": 1.5, "variants": [{"customers": 3}]},
}


def other_value(cls, name):
    default = parameters(cls)[name].default
    return not default if isinstance(default, bool) else OTHER[name]


def brief(cls, **kwargs):
    seed_everything(0, verbose=False)
    return small(cls, **{"total_timesteps": 8 if cls is POMO else 24} | kwargs)


def test_every_assignment_is_refused_or_is_what_the_constructor_would_have_done(algorithm):
    accepted = {}
    for name in sorted(keywords(algorithm)):
        value, by_attribute, by_hparams = other_value(algorithm, name), brief(algorithm), brief(algorithm)
        before = copy.deepcopy(by_attribute.arguments)
        try:
            setattr(by_attribute, name, value)
        except InputError as error:
            assert f"{algorithm.__name__}({name}=...)" in str(error)
            assert by_attribute.arguments == before
            with pytest.raises(InputError, match=name):
                by_hparams.hparams.update({name: [value]})
            continue
        setattr(by_hparams.hparams, name, accepted.setdefault(name, value))
        assert by_attribute.arguments == by_hparams.arguments == by_attribute.hparams == before | {name: value}
        with pytest.raises(InputError, match=name):
            setattr(by_attribute, name, "many")
    assert {"learning_rate", "batch_size", "max_grad_norm"} & keywords(algorithm) < accepted.keys()
    accepted.pop("target_kl", None)  # which would stop every update
    model = brief(algorithm)
    for name, value in accepted.items():
        setattr(model, name, value)
    _, path = saved(model, task_for(algorithm), logger=(log := Memory()))
    accepted["total_timesteps"] = accepted.pop("total_instances", None) or accepted["total_timesteps"]
    assert same(model, twin := fit(brief(algorithm, **accepted), task_for(algorithm)))
    assert lit_rl.load(path).arguments == twin.arguments
    assert log.params.items() >= twin.arguments.items()


def test_on_loading_every_argument_is_refused_or_recorded(algorithm):
    model, path = saved(brief(algorithm), task_for(algorithm))
    checkpoint, refused = torch.load(path), set()
    for name in sorted(keywords(algorithm) - {"actor", "critic", "critic_keys"}):
        value = other_value(algorithm, name)
        try:
            loaded = lit_rl.load(checkpoint, **{name: value})
        except InputError:
            refused.add(name)
        else:
            assert loaded.arguments == model.arguments | {name: value}
            assert torch.equal(weights(loaded), weights(model))
    shaping = {"net_arch", "activation_fn", "attention", "layer_norm", "n_critics", "dueling", "encoder"}
    assert refused >= (shaping | {"log_std_init", "ortho_init", "squash_output"}) & keywords(algorithm)
    assert not refused & {"learning_rate", "gamma", "batch_size"}


@pytest.mark.parametrize("cls", [PPO, slow(TD3)])
def test_on_continuing_every_argument_is_refused_or_changes_the_result(cls):
    _, path = saved(brief(cls), data := task_for(TD3))
    unchanged, without_effect = weights(fit(brief(cls, total_timesteps=64), data, path)), set()
    for name in sorted(keywords(cls) - {"total_timesteps", "critic"}):
        with suppress(InputError):
            model = fit(brief(cls, total_timesteps=64, **{name: other_value(cls, name)}), data, path)
            without_effect |= {name} if torch.equal(weights(model), unchanged) else set()
    # The warm-up is over, and no mean is at a bound yet.
    assert without_effect <= {"compile", "num_threads", "learning_starts", "bounds_coef"}


@pytest.mark.parametrize("cls", [PPO, DQN, SAC])
def test_an_assignment_between_two_fits_is_used(cls):
    model = fit(brief(cls), task_for(cls))
    before = weights(model.policy)
    model.total_timesteps, model.learning_rate = 64, 0.0
    assert fit(model, task_for(cls)).env_steps == 64
    assert torch.equal(weights(model.policy), before)


class Assigns(Callback):
    def __init__(self, **values):
        self.values = values

    def on_train_batch_end(self, trainer, model, *args):
        for name, value in self.values.items() if model.env_steps == 32 else ():
            setattr(model, name, value)


@pytest.mark.parametrize(("cls", "values"), [(PPO, {"gamma": 0.5, "n_epochs": 1}), (TD3, {"action_noise": 0.5})])
def test_an_assignment_from_a_callback_is_used_at_once_and_outlasts_a_resume(cls, values):
    values, log = values | {"learning_rate": 0.02}, Memory()
    callbacks = [Assigns(**values), saves := SaveEach()]
    data = task_for(cls, eval_every=32)
    make = partial(small, cls, total_timesteps=96, learning_rate=1e-3)
    whole = fit(make(), data, callbacks=callbacks, logger=log, log_every_n_steps=1)
    assert all(rate == (0.02 if step > 32 else 1e-3) for step, rate in log.series("train/learning_rate").items())
    assert "64.ckpt" in saves.paths
    assert lit_rl.load("64.ckpt").arguments.items() >= values.items()
    assert same(whole, fit(make(), data, "64.ckpt"))
    assert fit(small(cls, total_timesteps=66, learning_rate=0.5), data, "64.ckpt").learning_rate == 0.5


@pytest.mark.parametrize("values", [{"n_steps": 4}, {"total_timesteps": 999}, {"learning_rate": lambda left: 0.1}])
def test_what_a_run_cannot_take_up_is_refused_during_it(values):
    with pytest.raises(InputError, match=r"[Dd]uring `fit`"):
        fit(callbacks=[Assigns(**values)])


def test_a_change_in_place_is_refused_or_does_not_reach_the_model():
    model = small(optimizer_kwargs={"eps": 1e-3})
    model.hparams.optimizer_kwargs["eps"] = 1.0
    with pytest.raises(InputError, match="in place"):
        fit(model)
    model = small(net_arch=(widths := [4]))
    widths.append(4)
    assert same(model, lit_rl.load(saved(model)[1]))


def test_a_copy_has_hyperparameters_of_its_own():
    model = small()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.hparams.gamma = 0.5
        assert (twin.gamma, model.gamma, model.hparams.gamma) == (0.5, 0.99, 0.99)


def test_a_schedule_that_is_no_argument_cannot_be_assigned():
    with pytest.raises(InputError, match="follows from other arguments"):
        DQN().exploration_rate = 0.0


def test_assignment_supplies_what_a_checkpoint_could_not_hold():
    model = lit_rl.load(saved(small(learning_rate=lambda left: 1e-3))[1], total_timesteps=96)
    model.learning_rate = 1e-3
    assert fit(model).env_steps == 96


# Subclasses


class Own(PPO):
    def __init__(self, heat: float = 1.0, unit: Decimal | None = None, cools: bool = True, **kwargs):
        heat *= 2
        self.width = kwargs.pop("width", 8)
        super().__init__(gae_lambda=0.5, net_arch=[self.width], **kwargs)
        self.save_hyperparameters()
        self.heat, self.unit = heat, unit
        self.cools = self.setting("cools", cools, lambda name, value: bool(value))

    def learn(self, rollout):
        super().learn(rollout)
        self.heat /= 2 if self.cools else 1


def test_a_subclass_comes_back_as_it_was_called():
    model, path = saved(small(Own, heat=4.0, width=3))
    assert (model.heat, (loaded := lit_rl.load(path)).heat, loaded.width) == (2, 8, 3)


def test_assignment_on_a_subclass():
    model = small(Own)
    for name in ("heat", "gae_lambda"):  # the first may have been used already, and the second is fixed
        with pytest.raises(InputError, match=f"`{name}` cannot be assigned"):
            setattr(model, name, 0.9)
    model.gamma, model.cools = 0.5, False
    loaded = lit_rl.load(saved(model)[1])
    assert (model.heat, loaded.gamma, loaded.cools) == (2, 0.5, False)


def test_what_a_subclass_sets_for_itself_is_used_or_refused():
    class Frozen(PPO):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.learning_rate = 0.0

    class Declares(PPO):
        learning_rate = 0.0

    assert fit(small(Frozen)).trainer.callback_metrics["train/learning_rate"] == 0
    with pytest.raises(InputError, match=r"Declares\.learning_rate"):
        Declares()


def test_a_callback_can_change_the_state_of_a_subclass():
    class Buffered(PPO):
        def __init__(self, bonus=1.0, **kwargs):
            super().__init__(**kwargs)
            self.register_buffer("bonus", torch.tensor(bonus))

    assert fit(small(Own, cools=False), callbacks=[Assigns(heat=7.0)]).heat == 7
    model = small(Buffered)
    model.bonus *= 3
    assert model.state_dict()["bonus"] == 3
    for name in ("normalize_advantage", "compile"):
        with pytest.raises(InputError, match="cannot be assigned"):
            fit(small(Own), callbacks=[Assigns(**{name: False})])


def test_a_constructor_can_leave_its_attributes_to_a_function():
    def configure(model, heat):
        model.heat = heat

    class Delegates(PPO):
        def __init__(self, heat=2.0, **kwargs):
            super().__init__(**kwargs)
            configure(self, heat)

    assert Delegates().heat == 2


def test_a_subclass_can_fit_a_size_to_the_task():
    class Adapts(PPO):
        def dataset(self, collector):
            self.n_steps = 8 // collector.envs.num_envs
            return super().dataset(collector)

    assert fit(small(Adapts, total_timesteps=8)).env_steps == 8


def test_a_subclass_cannot_change_what_its_run_has_taken_up():
    class Forgets(DQN):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)

        def learn(self, cycle):
            self.gamma = 0.1

    with pytest.raises(InputError, match="`gamma` cannot change during"):
        fit(small(Forgets), task_for(DQN))


def test_lazy_annotations_work_on_hooks():
    class Hooked(PPO):
        def training_step(self, batch: Decimal, batch_idx: int = 0):
            super().training_step(batch, batch_idx)

    assert fit(small(Hooked)).env_steps == 64


@pytest.mark.slow
def test_a_compiled_loss_follows_an_assignment(traced):
    def trained(**kwargs):
        seed_everything(0, verbose=False)
        return weights(fit(small(**kwargs), callbacks=[Assigns(vf_coef=0.0)]))

    torch.testing.assert_close(trained(compile=True), trained(compile=False), atol=1e-4, rtol=0)


def test_a_compiled_loss_can_read_the_hyperparameters(traced):
    class Reads(PPO):
        def actor_loss(self, ratio, batch):
            return self.hparams.gamma * super().actor_loss(ratio, batch)

    assert fit(small(Reads, total_timesteps=32, compile=True)).compiled


def test_lazy_annotations_work_on_the_command_line():
    flags = ["--model.heat=3", "--model.total_timesteps=16", "--model.n_steps=2", "--data.eval_episodes=0"]
    main(["fit", "--model=test_settings:Own", "--data.env=CartPole-v1", "--run_dir=run", *flags])
    assert lit_rl.load("run/checkpoints/last.ckpt").heat == 6


# Arguments without effect

WHOLE = {"actor": Actor, "critic": Actor}


@pytest.mark.parametrize(
    ("cls", "name", "beside"),
    [
        (DQN, "priority_alpha", {}),
        (SAC, "priority_beta", {}),
        (SAC, "target_entropy", {"ent_coef": 0.1}),
        (TD3, "target_noise_clip", {"target_policy_noise": 0}),
        (DQN, "net_arch", {"q_network": Actor}),
        (DQN, "activation_fn", {"q_network": Actor}),
        (DDPG, "layer_norm", {"critic": Actor}),
        (SAC, "net_arch", WHOLE),
        (PPO, "activation_fn", WHOLE),
        (POMO, "encoder", {"actor": Actor}),
    ],
)
def test_an_argument_that_others_leave_without_effect_is_refused(cls, name, beside):
    cls(**beside, **{name: parameters(cls)[name].default})  # as the command line passes it
    with pytest.raises(InputError, match=f"`{name}` has no effect"):
        cls(**beside, **{name: other_value(cls, name)})


@pytest.mark.parametrize(
    ("cls", "name", "beside"),
    [
        (PPO, "log_std_init", {}),
        (POMO, "activation_fn", {}),
        (DQN, "layer_norm", {"net_arch": []}),
    ],
)
def test_an_argument_that_the_spaces_leave_without_effect_is_refused(cls, name, beside):
    with pytest.raises(InputError, match=f"`{name}` has no effect"):
        fit(small(cls, **beside, **{name: other_value(cls, name)}), task_for(cls))


def test_widths_for_a_part_that_is_the_users_own_are_refused():
    PPO(actor=Actor, net_arch={"vf": [8]})
    with pytest.raises(InputError, match="key `pi`"):
        PPO(actor=Actor, net_arch={"pi": [8], "vf": [8]})


def test_a_checkpoint_with_such_arguments_still_loads_and_continues():
    model, path = saved()
    checkpoint = torch.load(path)
    checkpoint["hyper_parameters"].update(log_std_init=-1, normalize_observations="yes")
    torch.save(checkpoint, path)
    assert same(model, lit_rl.load(path))
    assert fit(lit_rl.load(path, total_timesteps=96), ckpt_path=path).env_steps == 96
    assert fit(small(total_timesteps=96), ckpt_path=path).env_steps == 96


@pytest.mark.parametrize("cls", [*ALGORITHMS, Own])
def test_text_is_no_boolean(cls):
    flags = [name for name, parameter in parameters(cls).items() if isinstance(parameter.default, bool)]
    assert flags
    for name in flags:
        with pytest.raises(InputError, match=f"`{name}` must be True or False"):
            cls(**{name: "false"})


def test_the_first_deviation_can_change_only_for_a_new_run():
    model, path = saved(small(log_std_init=-1), data := task("Pendulum-v1"))
    assert PPO.init_from(path, log_std_init=-2).policy.head.log_std.tolist() == [-2]
    assert torch.equal(weights(PPO.init_from(path, log_std_init=-1)), weights(model))
    assert fit(small(), data, path).arguments["log_std_init"] == -1
    with pytest.raises(InputError, match="first weights"):
        fit(small(log_std_init=-2), data, path)
    with pytest.raises(InputError, match="first weights"):
        PPO.init_from(path, ortho_init=False)


def test_the_first_temperature_applies_unless_one_was_learned():
    _, path = saved(brief(SAC, ent_coef=0.5), task_for(SAC))
    assert lit_rl.load(path, ent_coef="auto_0.1").temperature.item() == pytest.approx(0.1)
    _, path = saved(brief(SAC), task_for(SAC))
    with pytest.raises(InputError, match="first weights"):
        lit_rl.load(path, ent_coef="auto_0.1")


def test_default_attention_does_not_stand_in_for_other_sizes():
    _, path = saved(brief(POMO, attention={"heads": 2}), task_for(POMO))
    with pytest.raises(InputError, match="`attention`"):
        lit_rl.load(path, attention=None)


# Sizes

SIZES = ("n_steps", "batch_size", "n_epochs", "gradient_steps", "train_freq", "group_size", "n_critics", "policy_delay")


def test_a_size_that_cannot_work_is_refused_at_once(algorithm):
    for name in keywords(algorithm) & {*SIZES, "num_threads"}:
        with pytest.raises(InputError, match=name):
            algorithm(**{name: 1e10})
    for name in keywords(algorithm) & {"total_timesteps", "total_instances", "buffer_size", "learning_starts"}:
        for value in (1e30, 10**400):
            with pytest.raises(InputError, match=name):
                algorithm(**{name: value})


@pytest.mark.parametrize(
    ("cls", "sizes", "text"),
    [
        (PPO, {"n_steps": 1e7}, "Lower `n_steps`"),
        (PPO, {"n_steps": 1e8, "total_timesteps": 1e12}, "GB of memory"),
        (DQN, {"train_freq": 1e7}, "Lower `train_freq`"),
        (DQN, {"batch_size": 1e7, "net_arch": [60_000]}, "GB of memory"),
        (POMO, {"batch_size": 1e6, "group_size": 1e4}, "GB of memory"),
    ],
)
def test_sizes_that_cannot_work_together_are_refused_before_the_first_step(cls, sizes, text):
    data = task("lit_rl/CartPole-v0", num_envs=10_000) if cls is PPO else task_for(cls)
    with pytest.raises(InputError, match=text):
        fit(small(cls, **sizes), data)


@pytest.mark.parametrize(
    ("cls", "options", "cause"),
    [
        (DQN, {"total_timesteps": 20, "learning_starts": 1000}, "learning_starts"),
        (SAC, {"total_timesteps": 16}, "learning_starts"),
        (DDPG, {"gradient_steps": 0}, "gradient_steps"),
        (TD3, {"policy_delay": 1000}, "policy_delay"),
    ],
)
def test_a_run_that_will_make_no_update_says_so_before_its_first_step(cls, options, cause):
    with pytest.raises(UserWarning, match=f"no update.*{cause}"), warnings.catch_warnings():
        warnings.filterwarnings("error", "This run will make no update")
        fit(model := small(cls, **options), task_for(cls))
    assert model.env_steps == 0


@pytest.mark.filterwarnings("error:This run will make no update")
def test_a_run_whose_last_round_passes_the_warm_up_says_nothing():
    assert fit(small(DQN, total_timesteps=15, train_freq=5)).global_step == 1
