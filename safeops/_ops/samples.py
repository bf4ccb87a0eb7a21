"""A sample is valid input for an op, its known answer in NumPy, and one value that would make the input bad.

The probe, the benchmarks and the tests all run these. Values are small whole numbers or binary fractions, so that
every dtype holds them exactly.
"""

from __future__ import annotations

import importlib
import math
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

if TYPE_CHECKING:
    import numpy as np
else:

    class _NumpyWhenUsed:
        """`import safeops` loads the descriptions, and must leave NumPy for the user's script to import."""

        def __getattr__(self, name: str) -> Any:
            return getattr(importlib.import_module("numpy"), name)

    np = _NumpyWhenUsed()

Array = Any
ANY_DTYPE = ("float", "int", "bool")
FILL = 7
CLASSES = 5
IOU = 0.5


class Bad(NamedTuple):
    """What turns a good sample into a bad one."""

    argument: int  # a position among the inputs and the constants that follow them
    value: float
    at: int = -1  # the element that gets the value, in row-major order
    in_gradient: bool = False  # only the gradient's kernel fails on it


class OpSample(NamedTuple):
    inputs: tuple[Array, ...]
    answer: Callable[..., Array]
    """A function of the inputs."""
    bad: Bad | None = None
    values: tuple[int, ...] = (0,)
    """The inputs that take the dtype under test. The others are indices or masks."""
    differentiable: tuple[int, ...] = (0,)
    dtypes: tuple[str, ...] = ("float",)
    """The kinds of dtype that make sense for `values`."""
    constants: tuple[Any, ...] = ()
    """Plain Python arguments, which follow the inputs."""

    def spoiled(self) -> OpSample:
        """The bad sample."""
        assert self.bad is not None
        arguments, position = [*self.inputs, *self.constants], self.bad.argument
        if position < len(self.inputs):
            arguments[position] = arguments[position].copy()
            arguments[position].flat[self.bad.at] = self.bad.value
        else:
            arguments[position] = self.bad.value
        return self._replace(
            inputs=tuple(arguments[: len(self.inputs)]), constants=tuple(arguments[len(self.inputs) :])
        )


class SampleDraw:
    """The sizes and random numbers of one shape of input: "plain", "duplicates", "empty" or "large".

    A benchmark gives a `size` instead, which is about the number of values to check.
    """

    def __init__(self, shape: str = "plain", size: int | None = None) -> None:
        self.shape = shape
        self.random = np.random.RandomState(0)  # its stream never changes
        # Kernels change their method with size; Ascend's IndexPut does at 20,000 indices.
        self.rows, self.count = {"duplicates": (5, 8), "empty": (5, 0), "large": (1000, 21_000)}.get(shape, (5, 4))
        self.width, self.boxes, self.regions = 3, min(3 * self.count, 1500), min(self.count, 100)
        self.copies = 1
        """How often a sample of a fixed shape is repeated."""
        if size is not None:
            self.rows, self.width, self.copies = 1000, 16, size // 4
            self.count = self.boxes = self.regions = size

    def values(self, *shape: int, odd: bool = False) -> Array:
        """All different, so that a misplaced one shows and a maximum has no tie."""
        size = math.prod(shape)
        return (2.0 * (self.random.permutation(size) - size // 2) + odd).reshape(shape)

    def picks(self, size: int) -> Array:
        if self.count > size:
            return self.random.randint(size, size=self.count, dtype=np.int64)
        return self.random.permutation(size)[: self.count].astype(np.int64)

    def fractions(self, *shape: int) -> Array:
        return self.random.randint(1, 16, shape) / 16
