"""Values that are held for K nodes at once."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np

from partialpool.numerics.arrays import Index

Value = TypeVar("Value")


class ByNode:
    """Each of its arrays has the nodes on its first axis, as have any `ByNode`s in it or in a plain tuple.

    Other attributes are the same at all nodes.
    """

    def take(self, nodes: Index) -> Self:
        taken = object.__new__(type(self))
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                value = value[nodes]
            elif isinstance(value, ByNode):
                value = value.take(nodes)
            elif type(value) is tuple:
                value = tuple(item.take(nodes) for item in value)
            vars(taken)[name] = value
        return taken

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The nodes of all the parts. A `lazy` value is kept only if every part has it."""
        if len(parts) == 1:
            return parts[0]
        whole = object.__new__(type(parts[0]))
        for name, value in vars(parts[0]).items():
            values = [vars(part)[name] for part in parts if name in vars(part)]
            if len(values) < len(parts):
                continue
            if isinstance(value, np.ndarray):
                value = np.concatenate(values)
            elif isinstance(value, ByNode):
                value = ByNode.joined(values)
            elif type(value) is tuple:
                value = tuple(map(ByNode.joined, zip(*values, strict=True)))
            vars(whole)[name] = value
        return whole


class lazy(Generic[Value]):
    """As `functools.cached_property`, which before Python 3.12 makes all threads wait for each other."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        value = vars(instance)[self.compute.__name__] = self.compute(instance)
        return value
