"""A datamodule whose arguments can be changed after it is made."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from lit_rl_datamodules.source import DataSource
from lit_rl_datamodules.support.annotations import settle_annotations
from lit_rl_datamodules.support.plain import to_plain


class AssignableDataModule(DataSource):
    """Each argument is an attribute. Assigning to it, or to `hparams`, is like having given it to the constructor."""

    code_arguments: ClassVar[tuple[str, ...]] = ()
    """The arguments whose classes are saved by name."""
    _given: dict[str, Any]
    """The arguments as they were given. `arguments` has them as plain data."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        settle_annotations(cls, DataSource)

    @abstractmethod
    def _configure(self, given: dict[str, Any]) -> dict[str, Any]:
        """Check the arguments, and return every attribute that follows from them."""

    def take_arguments(self, given: Mapping[str, Any]) -> None:
        """Use these arguments. If one is refused, all stays as it was."""
        own = {name: value.copy() if type(value) in (dict, list) else value for name, value in given.items()}
        vars(self).update(own | self._configure(own), _given=own, arguments=to_plain(own, self.code_arguments))
        self.save_hyperparameters(self.arguments)

    def take_changes(self) -> None:
        """Use what has been changed in place, in an argument's dict or list or in `hparams`."""
        shown = to_plain(self.hparams, self.code_arguments)
        edited = {name: self.hparams[name] for name in self._given if shown.get(name) != self._shown.get(name)}
        if edited or to_plain(self._given, self.code_arguments) != self.arguments:
            self.take_arguments(self._given | edited)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_given", ()):
            self.take_changes()
            self.take_arguments(self._given | {name: value})
        else:
            super().__setattr__(name, value)

    def save_hyperparameters(self, *args: Any, **kwargs: Any) -> None:
        """Note what `hparams` then holds, so that a subclass's own values do not count as a user's changes."""
        if len(args) == 1 and isinstance(args[0], Mapping) and not kwargs.get("ignore"):
            # Lightning would compare the dict with each argument of the constructor, which fails for an array.
            self.hparams.update(args[0])
            args = ({},)
        super().save_hyperparameters(*args, **kwargs)
        self._shown = to_plain(self.hparams, self.code_arguments)

    @property
    def hparams_initial(self) -> Any:
        """What loggers show. Lightning's own copy would miss what is assigned later."""
        return self.hparams
