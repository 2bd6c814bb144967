"""One declaration gives an argument's signature, help, check and saved value."""

import dataclasses
import inspect
import pickle
import pydoc

import pytest
import torch
from lightning import Callback

import lit_rl
from helpers import fit, saved, small, task_for
from lit_rl import DDPG, DQN, POMO, PPO, InputError
from lit_rl.cli import main
from lit_rl.core.arguments import Kind, Size, argument, takes_arguments
from lit_rl_datamodules import checks


@takes_arguments
class Cautious(DQN):
    """A DQN with one more argument, and another default."""

    caution: float = argument(default=0.5, check=checks.number, high=1, kind=Kind.LIVE)
    """How far to distrust
    high values."""
    batch_size: Size = argument(default=32)


def test_every_argument_has_a_type_a_default_and_a_description(algorithm):
    text = pydoc.render_doc(algorithm, renderer=pydoc.plaintext)
    for name, parameter in inspect.signature(algorithm).parameters.items():
        assert inspect.Parameter.empty not in (parameter.annotation, parameter.default)
        assert (description := algorithm.declared[name].description)
        assert f"{name}: {description}" in text


def test_a_declared_argument_is_checked_assigned_and_saved():
    with pytest.raises(InputError, match="`caution` must be between 0 and 1"):
        Cautious(caution=2)
    model = small(Cautious, total_timesteps=8, learning_starts=0)
    model.caution = 0.25
    assert lit_rl.load(saved(model, task_for(DQN))[1]).caution == 0.25


def test_another_default_keeps_the_check_and_leaves_the_parent_alone():
    assert (Cautious().batch_size, DQN().batch_size) == (32, 128)
    with pytest.raises(InputError, match="whole number"):
        Cautious(batch_size=1.5)


def test_the_command_line_shows_own_and_inherited_arguments(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--model.help", "test_arguments:Cautious"])
    text = " ".join(capsys.readouterr().out.split())
    assert "How far to distrust high values. (type: float, default: 0.5)" in text
    assert "Transitions in a minibatch. (type: int | float, default: 32)" in text


@pytest.mark.parametrize(("cls", "name"), [(DDPG, "policy_delay"), (POMO, "total_timesteps"), (PPO, "tau")])
def test_an_argument_that_a_class_lacks_is_refused(cls, name):
    with pytest.raises(TypeError, match=name):
        cls(**{name: 1})


def test_a_subclass_can_use_an_arguments_name_for_a_method_or_a_part():
    class Lightning(PPO):
        def value_loss(self):
            return "mine"

        def configure_optimizers(self):
            self.optimizer = super().configure_optimizers()
            return self.optimizer

    model = fit(small(Lightning))
    assert (model.value_loss(), type(model.optimizer), model.hparams.optimizer) == ("mine", torch.optim.Adam, "Adam")


def test_a_subclass_can_change_a_value_that_it_fixes_during_its_run():
    class Anneals(PPO):
        def __init__(self, **kwargs):
            super().__init__(gae_lambda=0.8, **kwargs)

        def on_train_batch_end(self, *args):
            self.gae_lambda /= 2

    assert fit(small(Anneals)).gae_lambda == 0.2


def test_a_size_can_be_assigned_until_the_run_has_read_it():
    class Shortens(Callback):
        def on_fit_start(self, trainer, model):
            model.n_steps = 4

    assert fit(small(total_timesteps=8), callbacks=[Shortens()]).env_steps == 8


@dataclasses.dataclass(eq=False)
class Fields(PPO):
    width: int = 8

    def __post_init__(self):
        super().__init__(net_arch=[self.width], total_timesteps=16, n_steps=8)


def test_a_subclass_may_be_a_dataclass():
    assert lit_rl.load(saved(Fields(3))[1]).width == 3


class Middle(PPO):
    def __init__(self, heat: float = 1.0, bonus: float = 0.0, cools: bool = True, **kwargs):
        super().__init__(**kwargs)
        self.heat = heat


class Outer(Middle):
    def __init__(self, cools=False, **kwargs):
        super().__init__(3.0, cools=cools, **kwargs)


def test_the_arguments_of_a_constructor_in_the_middle_are_saved_and_checked():
    model = Outer()
    assert (model.hparams.heat, model.hparams.bonus, model.hparams.cools) == (3, 0, False)
    with pytest.raises(InputError, match="`heat` cannot be assigned"):
        model.heat = 5.0
    with pytest.raises(InputError, match="`cools` must be True or False"):
        Outer(cools="false")


def test_a_mixin_has_its_arguments_saved():
    class Warm:
        def __init__(self, warmth=2.0, **kwargs):
            super().__init__(**kwargs)
            self.warmth = warmth

    class Mixed(Warm, Middle):
        pass

    assert Mixed(bonus=1.0).arguments.items() >= {"warmth": 2, "heat": 1, "bonus": 1, "gamma": 0.99}.items()


def test_our_names_hide_no_method_or_network_of_a_subclass():
    class Own(PPO):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.agent = torch.nn.Linear(1, 3)

        def normalize_rewards(self):
            return "mine"

    model = Own()
    assert (model.agent.out_features, model.normalize_rewards(), model.hparams.normalize_rewards) == (3, "mine", True)
    assert "agent.weight" in model.state_dict()


@takes_arguments
class Unchecked(PPO):
    note: str = argument(default="", kind=Kind.LIVE)


def test_a_model_with_an_unchecked_argument_can_be_pickled():
    assert pickle.loads(pickle.dumps(Unchecked(note="kept"))).note == "kept"
