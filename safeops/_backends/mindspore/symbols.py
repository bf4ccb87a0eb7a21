"""What the bindings see in place of a graph's tensors, which have no values yet.

A rule that derives values from one, such as a sum, gets another `Symbol`, whose text says how to compute them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import mindspore as ms
import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Extent:
    """A size that varies from run to run. Its text computes it, as a tensor. No comparison with it surely holds."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text

    def __neg__(self) -> Extent:
        return Extent(f"(-{self})")

    def __add__(self, other: Any) -> Extent:
        return Extent(f"({self} + {other})")

    def __sub__(self, other: Any) -> Extent:
        return Extent(f"({self} - {other})")

    def __mul__(self, other: Any) -> Extent:
        return self if other == 1 else Extent(f"({self} * {other})")

    def _is_unknown(self, other: object) -> bool:
        return False

    __radd__, __rmul__ = __add__, __mul__
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _is_unknown
    __hash__ = object.__hash__


class Symbol:
    def __init__(self, text: str, shape: tuple[Any, ...], dtype: Any, value: NDArray[Any] | None = None) -> None:
        self.text, self.shape, self.dtype = text, shape, dtype
        self.value = value  # if it is a constant
        self.origin = self  # the argument that it is derived from

    def __repr__(self) -> str:
        return f"Symbol({self.text}, {self.dims}, {self.dtype})"

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape, with -1 for each size that varies."""
        return tuple(-1 if isinstance(size, Extent) else size for size in self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __int__(self) -> int:
        if self.value is None:
            raise TypeError("a size or an axis is not a constant")
        return int(self.value.item())

    def __iter__(self) -> Any:
        if self.value is None:
            raise TypeError("a shape is not a constant")
        return iter(self.value.tolist())

    def __getitem__(self, key: Any) -> Symbol:
        """For numbers, slices and an ellipsis."""
        items = key if isinstance(key, tuple) else (key,)
        shape, rest = [], list(self.shape)
        for item in items:
            if item is ...:
                shape += [rest.pop(0) for _ in range(self.ndim - len(items) + 1)]
            elif isinstance(item, slice):
                size = rest.pop(0)
                shape.append(size if isinstance(size, Extent) else len(range(size)[item]))
            else:
                rest.pop(0)
        return self._derived(f"{self.text}[{', '.join(map(_spelled, items))}]", (*shape, *rest), lambda x: x[key])

    def _derived(self, text: str, shape: tuple[Any, ...], compute: Any = None) -> Symbol:
        known = compute is not None and self.value is not None
        derived = Symbol(text, shape, self.dtype, np.asarray(compute(self.value)) if known else None)
        derived.origin = self.origin
        return derived

    def __sub__(self, other: Symbol) -> Symbol:
        return self._derived(f"({self.text} - {other.text})", self.shape)

    def __mul__(self, factor: Any) -> Symbol:
        return self._derived(f"({self.text} * {factor})", self.shape, lambda x: x * factor)

    def reshape(self, size: int) -> Symbol:
        return self._derived(f"reshape({self.text}, ({size},))", (self.size,), np.ravel)

    def sum(self, axis: int | None = None) -> Symbol:
        """Over all values, or over the last axis."""
        if axis is None:
            return self._derived(f"total({self.text})", (), np.sum)
        return self._derived(f"total({self.text}, -1)", self.shape[:-1], lambda x: x.sum(-1))

    def steps(self) -> Symbol:
        return self._derived(f"steps({self.text})", self.shape, lambda x: np.diff(x, prepend=x[..., :1]))

    def without_padding(self, lengths: Any) -> Symbol:
        ends = lengths.text if isinstance(lengths, Symbol) else f"constant({tuple(map(int, lengths))})"
        return self._derived(f"without_padding({self.text}, {ends})", self.shape)


def _spelled(item: Any) -> str:
    if isinstance(item, slice):
        return ":".join("" if end is None else str(end) for end in (item.start, item.stop))
    return "..." if item is ... else str(item)


TENSORS = (ms.Tensor, Symbol)
