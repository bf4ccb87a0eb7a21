"""A program's values in the form that the op descriptions expect, so that the eager bindings give its bounds too."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import paddle

from safeops._backends.paddle import tensors
from safeops._backends.paddle.static import ir
from safeops._core.checks.tensors import Tensors

if TYPE_CHECKING:
    from numpy.typing import NDArray

PERHAPS = "perhaps"
"""The outcome of comparing a size that is not known yet. It counts as true, but not as `surely` true."""


@dataclasses.dataclass(frozen=True)
class VaryingSize:
    """`factor * n + offset`, where `n` is known only when the program runs."""

    name: tuple[int, ...]
    build: Callable[[], ir.Value] = dataclasses.field(compare=False)  # adds the ops that give `n`
    factor: int = 1
    offset: int = 0

    def __neg__(self) -> VaryingSize:
        return self * -1

    def __add__(self, number: int) -> VaryingSize:
        return dataclasses.replace(self, offset=self.offset + number)

    def __mul__(self, other: Any) -> VaryingSize:
        if isinstance(other, VaryingSize):
            return VaryingSize((hash(self), hash(other)), lambda: self.value("int32") * other.value("int32"))
        return dataclasses.replace(self, factor=self.factor * other, offset=self.offset * other)

    __rmul__ = __mul__

    def __le__(self, other: Any) -> Any:
        return PERHAPS

    __ge__ = __le__

    def value(self, dtype: Any) -> ir.Value:
        """As a tensor of one element."""
        value = self.build().astype(dtype)
        return value if (self.factor, self.offset) == (1, 0) else paddle.scale(value, self.factor, self.offset)


class Operand:
    """A value of a program. With a `view`, it is a part of that value, which the host picks out after a fault."""

    def __init__(self, value: ir.Value, place: Any, view: Callable[[NDArray[Any]], NDArray[Any]] | None = None) -> None:
        """`place` is from `tensors.general_place`, as a tensor's is."""
        self.value, self.place, self.view = value, place, view
        self.dtype, self.stop_gradient = value.dtype, value.stop_gradient
        self.shape = [size if size >= 0 else self._size(dim) for dim, size in enumerate(value.shape)]

    def _size(self, dim: int) -> VaryingSize:
        key = self.value.hash() if ir.is_value(self.value) else id(self.value)  # Paddle 2 has variables instead
        return VaryingSize((key, dim), lambda: paddle.shape(self.value).astype("int32")[dim : dim + 1])

    def derived(self, derive: Callable[[ir.Value], ir.Value]) -> Operand:
        if not ir.is_value(self.value):
            raise NotImplementedError("a program of Paddle 2 takes no new ops")
        return Operand(derive(self.value), self.place)

    def __getitem__(self, key: Any) -> Operand:
        is_column = type(key) is tuple and key[0] is ... and type(key[1]) is int
        if is_column:
            return Operand(self.value, self.place, lambda array: array[key])
        return self.derived(lambda value: value[key])

    def squeeze(self, axis: int) -> Operand:
        return Operand(self.value, self.place, lambda array: array.squeeze(axis) if array.shape[axis] == 1 else array)

    def reshape(self, size: int) -> Operand:
        return self if len(self.shape) == 1 else self.derived(lambda value: value.reshape([size]))

    def sum(self, axis: int | None = None) -> Operand:
        is_half = self.dtype in tensors.HALVES
        return self.derived(lambda value: (value.astype("float32") if is_half else value).sum(axis))

    def __mul__(self, number: int) -> Operand:
        return self.derived(lambda value: value * int(number))

    def __int__(self) -> int:
        return int(self._constant())

    def sizes(self) -> Iterator[int]:
        return iter(self._constant())

    def _constant(self) -> Any:
        found = ir.constant(self.value)
        if found is None:
            raise ValueError("an axis or a size is known only when the program runs")
        return found


class ProgramTensors(Tensors):
    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Operand)

    def is_floating(self, tensor: Any) -> bool:
        return tensor.dtype in tensors.FLOATS

    def is_integer(self, tensor: Any) -> bool:
        return tensor.dtype in tensors.INTEGERS

    def is_mask(self, tensor: Any) -> bool:
        return bool(tensor.dtype == paddle.bool)

    def to_numpy(self, tensor: Any) -> Any:
        """The values do not exist yet, so whatever a check derives from them becomes ops of the program."""
        return tensor

    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        return like.derived(lambda _: paddle.assign(array))

    def steps(self, operand: Any) -> Any:
        return operand.derived(lambda flat: paddle._C_ops.subtract(flat, paddle.concat([flat[:1], flat])[:-1]))

    def without_padding(self, rows: Any, lengths: Any) -> Any:
        return rows.derived(lambda value: tensors.without_padding(value, lengths.value))

    def surely(self, condition: Any) -> bool:
        return condition is not PERHAPS and bool(condition)

    def whole(self, number: Any) -> Any:
        if isinstance(number, Operand) and ir.constant(number.value) is None:
            return VaryingSize((number.value.hash(),), lambda: number.value.reshape([1]))
        return int(number)


TENSORS = ProgramTensors()
