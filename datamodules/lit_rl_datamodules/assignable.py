"""A datamodule whose arguments can be changed after it is made."""

import inspect
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar

from lightning import LightningDataModule

from lit_rl_datamodules.support.plain import no_constructor, to_plain


class AssignableDataModule(LightningDataModule):
    """Each argument is an attribute. Assigning to it, or to `hparams`, is like having given it to the constructor."""

    code_arguments: ClassVar[tuple[str, ...]] = ()
    """Those whose classes are saved by name."""
    arguments: dict[str, Any]
    """The arguments as a checkpoint holds them."""
    _given: dict[str, Any]

    def _configure(self, given: dict[str, Any]) -> dict[str, Any]:
        """Check the arguments, and return every attribute that follows from them."""
        raise NotImplementedError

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

    def save_hyperparameters(
        self, *args: Any, ignore: Sequence[str] | str | None = None, frame: FrameType | None = None, logger: bool = True
    ) -> None:
        """As Lightning's, which would evaluate a subclass's annotations and fail on a name that is not imported."""
        if all(isinstance(name, str) for name in args):
            found = self._constructor_arguments(frame or inspect.currentframe())
            args = ({name: found[name] for name in args or found},)
        super().save_hyperparameters(*args, ignore=ignore, frame=no_constructor(), logger=logger)
        self._shown = to_plain(self.hparams, self.code_arguments)

    def _constructor_arguments(self, frame: FrameType | None) -> dict[str, Any]:
        found: dict[str, Any] = {}
        while frame:
            call = inspect.getargvalues(frame)
            if frame.f_code.co_name == "__init__" and call.args and call.locals.get(call.args[0]) is self:
                found |= {name: call.locals[name] for name in call.args[1:]} | call.locals.get(call.keywords or "", {})
            frame = frame.f_back
        return found
