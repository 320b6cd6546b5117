"""Giving a user's subclass of an MMEngine or torch class the behaviour of mmext's subclass."""

from typing import Any


def combine_subclasses(theirs: type, ours: type) -> Any:
    """Return a class that inherits from two subclasses of one base.

    The methods of ``theirs`` come first, and their ``super()`` calls reach those of ``ours``.
    """
    if issubclass(theirs, ours):
        return theirs
    if issubclass(ours, theirs):
        return ours
    return type(theirs.__name__, (theirs, ours), {"__module__": theirs.__module__})


def with_subclass(instance: object, ours: type) -> Any:
    """Return ``instance`` if it is one of ``ours``, or else a twin of the combined class.

    The two share their attributes, so whoever holds the first still sees and sets their values.
    """
    if isinstance(instance, ours):
        return instance
    # No constructor is called, since that of a subclass may take any arguments.
    twin = object.__new__(combine_subclasses(type(instance), ours))
    twin.__dict__ = instance.__dict__
    return twin
