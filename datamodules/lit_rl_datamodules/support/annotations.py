"""Lets libraries read the signatures of a user's class whose annotations name what only a type checker imports."""

import annotationlib
import inspect


def settle_annotations(cls: type, below: type) -> None:
    """Turn such annotations into text, in the methods that `cls` has beyond those of its base class `below`.

    Lightning evaluates the signatures of hooks, and the command line's parser those of constructors. Both take text.
    """
    owners = [owner for owner in cls.__mro__ if owner not in below.__mro__]
    methods = [value for owner in owners for value in vars(owner).values() if inspect.isfunction(value)]
    for method in (*methods, *map(inspect.unwrap, methods)):
        try:
            annotationlib.get_annotations(method)
        except NameError:
            method.__annotations__ = annotationlib.get_annotations(method, format=annotationlib.Format.STRING)
