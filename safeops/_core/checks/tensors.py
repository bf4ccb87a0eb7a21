"""What a check asks of a framework's tensors. Each `Backend` is one of these, and the defaults work through NumPy."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Tensors(abc.ABC):
    @abc.abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abc.abstractmethod
    def is_floating(self, tensor: Any) -> bool: ...

    @abc.abstractmethod
    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        """The values on the host, with any float that NumPy lacks as float32."""

    @abc.abstractmethod
    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        """A tensor with the array's dtype, on the device of `like`."""

    def is_integer(self, tensor: Any) -> bool:
        """Whether it has a type that the framework takes for indices or labels."""
        return not self.is_floating(tensor)

    def is_mask(self, tensor: Any) -> bool:
        return False

    def unflattened(self, tensor: Any, rows: int) -> Any:
        """The table of `rows` rows that `tensor` is a flat view of, or else `tensor`."""
        return tensor

    def operand(self, tensor: Any) -> Any:
        """What a check derives values from, such as sums: a copy on the host, or the tensor itself."""
        return self.to_numpy(tensor)

    def sliceable(self, tensor: Any) -> Any:
        """What a check takes columns of."""
        return tensor

    def steps(self, operand: Any) -> Any:
        """Each value's rise from the one before it in its row. That of the first is 0."""
        import numpy as np

        return np.diff(operand, prepend=operand[..., :1])

    def without_padding(self, rows: Any, lengths: Any) -> Any:
        """A table of integers, with zeros beyond each row's length."""
        import numpy as np

        ends = self.to_numpy(lengths) if self.is_tensor(lengths) else np.asarray(lengths)
        return self.to_numpy(rows) * (np.arange(rows.shape[1]) < ends[:, None])

    def surely(self, condition: Any) -> bool:
        """For a condition on sizes. A compiler's sizes are symbols, and asking it more would cost a recompile."""
        return bool(condition)

    def is_empty(self, tensor: Any) -> bool:
        return 0 in tensor.shape

    def whole(self, number: Any) -> Any:
        """An integer argument, in whatever form the framework takes one."""
        return int(number)

    def holds_integers(self, value: Any) -> bool:
        return self.is_tensor(value) and self.is_integer(value) and not self.is_empty(value)
