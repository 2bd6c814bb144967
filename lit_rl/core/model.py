"""`Model`: the part of an algorithm that needs no Trainer. It has networks, acts with them and is loaded."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor

from lit_rl.checkpoints.format import NOTE_DEFAULTS, Checkpoint, WeightsNote
from lit_rl.core import loading, transfer
from lit_rl.core.acting import actor_for
from lit_rl.core.agent import Agent, Predictor
from lit_rl.core.assessment import Assessment, assess
from lit_rl.core.configurable import Configurable
from lit_rl.core.team_agent import TeamAgent, predict_for_team
from lit_rl.networks.architecture import Architecture
from lit_rl.networks.modes import evaluating
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import Actor, Collector, InputError
from lit_rl_datamodules.source import Spaces
from lit_rl_datamodules.spaces import Space, Tree, describe, restore, same_layout
from lit_rl_datamodules.spaces.team import Team
from lit_rl_datamodules.support.checkpoint_file import Source


class Model(Configurable):
    """A policy's networks, made once the spaces are known. Its state dict has all that it takes to make them again."""

    saved_counts: ClassVar[dict[str, Any]] = {}
    """Attributes that are saved with the weights, each with the value from which a new run starts."""
    transient: ClassVar[tuple[str, ...]] = ("trainer_phase",)
    """Attributes that belong to one call of the Trainer, and that a copy of the model goes without."""
    has_critic: ClassVar[bool] = False
    """Whether it has networks beside the policy, which may see more than the policy does."""
    lends_policy: ClassVar[bool] = False
    """Whether other algorithms can start from its policy."""
    spaces: tuple[Space, Space] | None = None
    """The observation and action spaces, once the networks are built."""
    team: Team | None = None
    """The agents that they were built for, if the environment has several."""
    _predictor: Predictor | None = None

    @abstractmethod
    def build(self, observation_space: Space, action_space: Space) -> None:
        """Make the networks."""

    @property
    @abstractmethod
    def policy(self) -> Policy[Any]:
        """A plain module from raw observations to actions, normaliser included."""

    def use_spaces(self, spaces: Spaces) -> None:
        """Build the networks for these spaces or, if there are networks, refuse spaces that they cannot act in."""
        observation_space, action_space, owner, _, team = spaces
        if self.spaces is None:
            self.team = team
            # The Trainer makes its device the default here. On the CPU, one seed gives the same weights everywhere.
            with torch.device("cpu"), self.setting_up():
                self.build(observation_space, action_space)
            self.spaces = observation_space, action_space
            self.eval()
        elif team and self.team:  # Training notes which groups have masks in the environments' own object.
            team.masked = self.team.masked if team.groups == self.team.groups else team.masked
        fit = same_layout(self.spaces[0], observation_space) and self.spaces[1] == action_space
        if not (fit or self.policy.serves(observation_space, action_space)):
            raise InputError(
                f"The spaces do not match. The model observes {self.spaces[0]} and acts in {self.spaces[1]}; "
                f"{owner} observes {observation_space} and acts in {action_space}."
            )

    @property
    def reads_state(self) -> bool:
        """Whether its networks take the state of an environment with several agents."""
        return bool(self.team and self.team.state_space is not None) if self.spaces else self.has_critic

    def check_built(self) -> None:
        if self.spaces is None:
            raise InputError("The model has no networks yet. Fit it, or load a checkpoint.")

    def exploit(self, collector: Collector) -> Actor:
        """The `Actor` that validation and testing play with."""
        return actor_for(self.policy, collector)

    def sample_in(self, collector: Collector) -> Actor:
        """The same for an evaluation that samples. Its draws follow from the seed of the episodes at hand."""
        return actor_for(self.policy, collector, torch.Generator().manual_seed(torch.initial_seed()))

    def opponent_from(self, checkpoint: Source, spaces: Spaces) -> Policy[Any]:
        """The policy in another checkpoint, to play against in these spaces."""
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            try:
                other = loading.rebuild(Model, checkpoint, {})  # type: ignore[type-abstract]
                other.use_spaces(spaces)
            except InputError as error:
                raise InputError(
                    f"`eval_opponent` cannot play. Any code of its own must be imported. {error}"
                ) from error
            return other.policy.to(self.policy.anchor)

    def value_at(self, observation: Tree, sample: Tensor) -> Tensor | None:
        """The [B] values for `evaluate_actions`, given raw observations and the head's samples."""
        return None

    # What a user calls

    def predict(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """Choose an action. This needs no environment and no Trainer, and changes nothing in the model.

        Args:
            observation: One raw observation, or a batch with a leading axis on each of its arrays.
            deterministic: Take the most likely action rather than a sample.
            action_mask: The legal actions, in any form that an environment may give them.

        Returns:
            A member of the action space, or a batch of them: tensors for tensors, and otherwise NumPy. A model for
            several agents also takes and returns dicts by agent.
        """
        self.check_built()
        if self._predictor is None or self._predictor.policy is not self.policy:
            self._predictor = Predictor(self.policy)
        if self.team:
            return predict_for_team(self._predictor, self.team, observation, deterministic, action_mask)
        return self._predictor.predict(observation, deterministic, action_mask)

    def evaluate_actions(self, observation: Any, action: Any = None, action_mask: Any = None) -> Assessment:
        """The value, the action's log-probability and the policy's entropy. It changes nothing in the model.

        Args:
            observation: As for `predict`, but with any `critic_keys`. A model with memory reads a batch as the steps of
                one episode, from its first.
            action: One for each observation. By default the most likely.
            action_mask: As for `predict`.
        """
        self.check_built()
        assert self.spaces is not None
        with evaluating(self):
            return assess(self.policy, self.spaces[0], self.value_at, observation, action, action_mask)

    def agent(self, deterministic: bool = True) -> Agent:
        """An object that acts through episodes with this model, and holds what the policy remembers of them."""
        self.check_built()
        if self.team:
            return TeamAgent(Predictor(self.policy), self.team, deterministic)
        return Agent(self.policy, deterministic)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Source, map_location: str | torch.device = "cpu", **kwargs: Any
    ) -> Self:
        """Load a model from a path, URL or open file. Keywords replace its saved arguments."""
        return loading.rebuild(cls, checkpoint_path, kwargs).to(map_location)

    @classmethod
    def init_from(cls, checkpoint_path: Source, **kwargs: Any) -> Self:
        """A model at step 0 with a checkpoint's arguments, weights and observation normaliser.

        From a checkpoint of BC or IQL, another algorithm takes the policy alone.
        """
        checkpoint = Checkpoint.read(checkpoint_path)
        saved = loading.saved_class(checkpoint) or cls
        if saved.lends_policy and not (issubclass(cls, saved) or issubclass(saved, cls)):
            code: dict[str, Any] = {name: kwargs[name] for name in ("encoder", "actor") if name in kwargs}
            started: Self = transfer.start_from(loading.rebuild(saved, checkpoint.entries, code), cls, kwargs)
            return started
        model = loading.rebuild(cls, checkpoint.entries, kwargs, new_run=True)
        for name, first in model.saved_counts.items():
            setattr(model, name, first)
        model.policy.needs_mask = False
        return model

    def save(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Only tells those who come from Stable-Baselines3 what to write."""
        raise InputError("The Trainer saves a model. Write `trainer.save_checkpoint(path)`.")

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Likewise."""
        raise InputError(
            f"Write `{cls.__name__}.load_from_checkpoint(path)`, or for a zip `lit_rl.from_sb3(path, env)`."
        )

    # Saving and loading

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self.transient}

    def get_extra_state(self) -> dict[str, Any]:
        if self.spaces is None:
            return {}
        note = WeightsNote(
            spaces=[describe(space) for space in self.spaces],
            needs_mask=self.policy.needs_mask,
            double=self.policy.anchor.dtype == torch.float64,
            grids=getattr(getattr(self, "architecture", None), "grids", True),
        )
        if self.team:
            note["team"] = self.team.describe()
        return {**note, **{name: getattr(self, name) for name in self.saved_counts}}

    def set_extra_state(self, state: Any) -> None:
        note, design = NOTE_DEFAULTS | state, getattr(self, "architecture", None)
        team = Team.restore(note["team"]) if "team" in note else None
        spaces = Spaces(restore(note["spaces"][0]), restore(note["spaces"][1]), "the checkpoint", team=team)
        like = self.policy.anchor if self.spaces else None
        with torch.random.fork_rng(devices=[]):
            self.use_spaces(spaces)
            if isinstance(design, Architecture) and design.grids != note["grids"] and design.meets_grid(spaces[0]):
                design.grids, self.spaces = note["grids"], None  # the saved weights are those of the other encoder
                self.use_spaces(spaces)
                if like is not None:
                    self.to(like.device, like.dtype)
        if note["double"] and (like is None or like.dtype == torch.float64):
            self.double()  # now, or the parts that the constructor made would round what they load
        self.policy.needs_mask = note["needs_mask"]
        if team and self.team:
            self.team.masked.update(note["team"]["masked"])
        for name in self.saved_counts:
            setattr(self, name, note[name])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        try:
            with self.setting_up():
                return super().load_state_dict(state_dict, strict, assign)
        except RuntimeError as error:
            raise InputError(f"The saved weights do not fit the model's networks. {error}") from error
