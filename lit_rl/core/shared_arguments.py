"""The arguments that several algorithms take, in groups. An algorithm inherits the groups that it needs."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

from torch import Tensor

from lit_rl.checkpoints.arguments import CODE
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import Converted, Kind, Size, argument, takes_arguments
from lit_rl.core.schedules import ScheduleLike
from lit_rl.networks import unused_arguments
from lit_rl.networks.architecture import MAX_WIDTH, Architecture, NetArch
from lit_rl.networks.base import Networks
from lit_rl.networks.heads import Normal
from lit_rl.networks.memory import cell_named
from lit_rl.networks.normalizers import RewardNormalizer
from lit_rl.networks.policy import Policy
from lit_rl.networks.sets.attention import Sizes
from lit_rl.returns import VALUE_ERRORS
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.source import Spaces
from lit_rl_datamodules.spaces.team import STATE_KEY
from lit_rl_datamodules.support.names import import_named

Code = str | Callable[..., Any]
"""A class or function, or its name as `module:Name`."""
Keywords = dict[str, Any] | None

MAX_SEQUENCE = 100_000


def factory(name: str, given: Code, kwargs: Keywords = None) -> partial[Any]:
    """The callable that the argument `name` stands for, with its keywords."""
    found = import_named(name, given, CODE[name][1])
    if isinstance(found, CODE[name][0]) or not callable(found):
        raise InputError(f"`{name}` takes a class or a function that makes the object, not {found!r}.")
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"`{name}_kwargs` must be a dict of keywords, not {kwargs!r}.")
    return partial(found, **(kwargs or {}))


def optional_factory(name: str, given: Code | None, kwargs: Keywords) -> partial[Any] | None:
    if given is None and kwargs:
        raise InputError(f"`{name}_kwargs` is given without `{name}`.")
    return None if given is None else factory(name, given, kwargs)


@takes_arguments
class NetworkArguments(Algorithm):
    """Those of the networks and their optimiser. They give `self.architecture` and `self.optimizer_factory`.

    A subclass's `build` makes `self.networks`, which hold the policy.
    """

    whole_networks: ClassVar[dict[str, str]] = {"pi": "actor"}
    """Each key of `net_arch`, with the argument that replaces that part by a user's whole network."""
    adam_defaults: ClassVar[dict[str, Any]] = {}
    """Where the algorithm's Adam differs from PyTorch's."""

    learning_rate: ScheduleLike = argument(default=1e-3, kind=Kind.SCHEDULE)
    """The optimiser's rate. A schedule."""
    max_grad_norm: float | None = argument(default=None, check=checks.limit, kind=Kind.BETWEEN_RUNS)
    """The limit on the gradient's norm. None turns clipping off."""
    optimizer_class: Code = argument(default="Adam", alias="optimizer", training_only=True)
    """An optimiser class, or its name in `torch.optim`."""
    optimizer_kwargs: Keywords = argument(default=None, training_only=True)
    """Its keywords."""
    normalize_observations: bool = argument(default=False, kind=Kind.WEIGHTS)
    """Standardise Box observations, other than images, by running statistics."""
    net_arch: NetArch | None = argument(default=None, kind=Kind.WEIGHTS)
    """Hidden widths. By default [64, 64], and none after an image's CNN."""
    residual: bool = argument(default=False, kind=Kind.WEIGHTS)
    """Make each width of `net_arch` a normalised residual block, as in SimBa. It is four times as wide inside."""
    activation_fn: Code = argument(default="ReLU", kind=Kind.WEIGHTS)
    """The hidden layers' activation: a class, or its name in `torch.nn`."""
    own_encoder: Code | None = argument(default=None, alias="encoder")
    """Your own encoder, made by `encoder(observation_space)`. It returns [B, features]."""
    encoder_kwargs: Keywords = argument(default=None)
    """Further keywords for `encoder`."""

    def use_arguments(self) -> None:
        super().use_arguments()
        self.networks: Networks[Any]
        self.optimizer_factory = factory("optimizer", self.optimizer_class, self.optimizer_kwargs)
        self.architecture = Architecture(**self.architecture_options())
        self.refuse_unused(unused_arguments.beside_own_networks(self.architecture, self.whole_networks))

    def use_spaces(self, spaces: Spaces) -> None:
        design, has_state = self.architecture, spaces.team and spaces.team.state_space is not None
        if self.spaces is None and has_state and STATE_KEY not in design.critic_keys:
            if design.hidden("shared", None):
                raise InputError(
                    "A critic that sees the state shares no layers. For those, set `central_critic=False`."
                )
            self.architecture = replace(design, critic_keys=[*design.critic_keys, STATE_KEY])
        super().use_spaces(spaces)
        self.refuse_unused(unused_arguments.in_these_spaces(self.architecture, self.policy, spaces.observation))

    def use_former(self, name: str, value: Any) -> None:
        super().use_former(name, value)
        if self.declared[name].kind is Kind.WEIGHTS:  # Loading the weights builds the networks anew.
            self.architecture, self.spaces = Architecture(**self.architecture_options()), None

    @property
    def policy(self) -> Policy[Any]:
        return self.networks.policy

    def architecture_options(self) -> dict[str, Any]:
        """The fields of `Architecture`. Other groups and algorithms add theirs."""
        return {
            "net_arch": self.net_arch,
            "residual": self.residual,
            "parts": tuple(self.whole_networks),
            "activation": factory("activation_fn", self.activation_fn),
            "normalize_observations": self.normalize_observations,
            "encoder": optional_factory("encoder", self.own_encoder, self.encoder_kwargs),
        }


@takes_arguments
class ActorArguments(NetworkArguments):
    """Those of an algorithm with an actor."""

    own_actor: Code | None = argument(default=None, alias="actor")
    """Your own whole actor, made by `actor(observation_space, n_outputs)`. It returns [B, n_outputs] logits or means,
    from before any tanh."""
    actor_kwargs: Keywords = argument(default=None)
    """Further keywords for `actor`."""

    def architecture_options(self) -> dict[str, Any]:
        return super().architecture_options() | {"actor": optional_factory("actor", self.own_actor, self.actor_kwargs)}

    def reinitialise(self, name: str) -> bool:
        for head in self.policy.head.modules():
            if name == "log_std_init" and isinstance(head, Normal) and hasattr(head, "log_std"):
                head.reset_log_std(getattr(self, name))
        return name == "log_std_init"


@takes_arguments
class CriticArguments(ActorArguments):
    """Those of an algorithm that has critics beside its actor."""

    has_critic: ClassVar[bool] = True

    critic_learning_rate: ScheduleLike | None = argument(default=None, kind=Kind.SCHEDULE)
    """The critics' own rate. A schedule. Layers that they share with the actor follow its rate."""
    critic_keys: list[str] | None = argument(default=None, kind=Kind.WEIGHTS)
    """Keys of a Dict observation that only critics see."""
    own_critic: Code | None = argument(default=None, alias="critic")
    """Your own whole critic, made by `critic(observation_space)`. It returns [B] values."""
    critic_kwargs: Keywords = argument(default=None)
    """Further keywords for `critic`."""

    @property
    def critic_schedule(self) -> str:
        """The name of the critics' rate."""
        return "learning_rate" if self.critic_learning_rate is None else "critic_learning_rate"

    def architecture_options(self) -> dict[str, Any]:
        critic = optional_factory("critic", self.own_critic, self.critic_kwargs)
        return super().architecture_options() | {"critic": critic, "critic_keys": self.critic_keys or ()}


def _check_attention(name: str, given: Keywords) -> Keywords:
    Sizes.of(given)
    return copy.deepcopy(given)


@takes_arguments
class PolicyGradientArguments(ActorArguments):
    """Those of an algorithm that raises the probability of good actions."""

    normalize_observations: bool = argument(default=True)
    activation_fn: Code = argument(default="Tanh")
    ent_coef: ScheduleLike = argument(default=0.0, kind=Kind.SCHEDULE)
    """The weight of the entropy bonus. A schedule."""
    log_std_init: float = argument(default=0.0, check=checks.number, low=-20, high=20, kind=Kind.FIRST_WEIGHTS)
    """The first log-deviation of Box actions, in units of half their range."""
    attention: Keywords = argument(default=None, check=_check_attention, kind=Kind.WEIGHTS)
    """Sizes of the pointer network, which is the default for observations with its keys: `width` (64), `layers` (3),
    `heads` (4), `hidden` (128), `decoder_hidden` (0), `state_layers` ([]) and `clip` (10)."""


@takes_arguments
class MemoryArguments(NetworkArguments):
    """Those of an algorithm whose networks can remember the earlier steps of an episode."""

    recurrent: Code | None = argument(default=None, kind=Kind.WEIGHTS)
    """Give the networks a memory: "lstm", "gru", or your own cell, made by `recurrent(n_inputs, recurrent_size)`."""
    recurrent_size: Size = argument(default=128, check=checks.count, high=MAX_WIDTH, kind=Kind.WEIGHTS)
    """The width of its state."""
    sequence_length: Size = argument(default=32, check=checks.count, high=MAX_SEQUENCE)
    """Consecutive steps that are learned from together. Gradients reach no further back."""

    def use_arguments(self) -> None:
        super().use_arguments()
        if self.recurrent is None:
            self.refuse_unused(dict.fromkeys(("recurrent_size", "sequence_length", "burn_in"), "without `recurrent`"))

    def architecture_options(self) -> dict[str, Any]:
        cell = None if self.recurrent is None else factory("recurrent", cell_named(self.recurrent))
        return super().architecture_options() | {"cell": cell, "recurrent_size": self.recurrent_size}


def _check_period(name: str, given: Any) -> int:
    return -1 if given == -1 else checks.count(name, given)


@takes_arguments
class SdeArguments(Algorithm):
    """Those of an algorithm that can explore with gSDE."""

    use_sde: bool = argument(default=False, kind=Kind.WEIGHTS)
    """Explore a Box of actions with noise that is a function of the state, and so is smooth from step to step."""
    sde_sample_freq: Size = argument(default=-1, check=_check_period)
    """Steps of each environment for which that function is kept. With -1 it is drawn anew after each round of
    updates."""

    def use_arguments(self) -> None:
        super().use_arguments()
        if not self.use_sde:
            self.refuse_unused({"sde_sample_freq": "without `use_sde`"})


def _value_error(name: str, given: str) -> Callable[..., Tensor]:
    return VALUE_ERRORS[checks.choice(name, given, *VALUE_ERRORS)]


ValueLoss = Converted[Literal["mse", "huber"], Callable[..., Tensor]]


@takes_arguments
class ValueArguments(Algorithm):
    """Those of an algorithm that learns values."""

    value_error: ValueLoss = argument(default="mse", alias="value_loss", check=_value_error)
    """The squared error, or Huber's loss with a threshold of 1."""
    normalize_rewards: bool = argument(default=False)
    """Divide rewards by the running deviation of the discounted return."""

    def use_arguments(self) -> None:
        super().use_arguments()
        self.reward_normalizer = RewardNormalizer() if self.normalize_rewards else None

    def in_rewards(self, value: Tensor) -> Tensor:
        """A value that the networks have learned, in the unit of the environment's rewards."""
        return value if self.reward_normalizer is None else value / self.reward_normalizer.factor()
