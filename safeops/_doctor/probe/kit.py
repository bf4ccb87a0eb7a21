"""What the probe needs from a framework: a table of calls, and a way to make tensors and gradients."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from safeops._core.backend import Backend
from safeops._doctor.probe.problems import FILL


class Row(NamedTuple):
    op: str
    label: str  # the call, as a user would write it
    problem: str  # a key of `PROBLEMS`
    call: Callable[..., Any]

    def suits(self, device: str) -> bool:
        """Most devices have no sparse tensors at all, which is no defect that a patch could mend."""
        return not self.op.startswith("sparse") or device in ("cpu", "cuda")


class Variant(NamedTuple):
    shape: str = "plain"
    dtype: str = "float32"
    indices: str = "int64"
    strided: bool = False
    backward: bool = False

    def __str__(self) -> str:
        words = {
            self.dtype: True,
            f"{self.indices} indices": self.indices != "int64",
            self.shape: self.shape != "plain",
            "non-contiguous": self.strided,
            "backward": self.backward,
        }
        return ", ".join(word for word, applies in words.items() if applies)

    @property
    def is_plain(self) -> bool:
        return self == Variant()

    @property
    def has_usual_dtypes(self) -> bool:
        return (self.dtype, self.indices) == ("float32", "int64")


class AbsentError(Exception):
    """The framework has no such device here."""


class Kit(abc.ABC):
    backend: Backend
    rows: Sequence[Row]
    """An op comes after those that it may be built from."""
    one_device = False
    """A process cannot change its device."""

    def avoids(self, row: Row, variant: Variant) -> bool:
        """Whether the framework is known to fail this on the CPU too, in a way that would spoil later cases."""
        return False

    @abc.abstractmethod
    def accelerator(self) -> str | None:
        """The type of the accelerator that the framework sees, by its safeops name."""

    @abc.abstractmethod
    def select(self, kind: str, number: int | None) -> None:
        """Make later tensors on this device, or raise `AbsentError`."""

    @abc.abstractmethod
    def tensor(self, array: Any, dtype: str) -> Any: ...

    @abc.abstractmethod
    def gradients(self, function: Callable[..., Any], inputs: Sequence[Any], weights: Any) -> Sequence[Any]:
        """For each input, the gradient of the sum of `function(*inputs) * weights`. `function` may work in place."""


def assign(tensor: Any, key: Any, value: Any) -> Any:
    tensor[key] = value
    return tensor


SUBSCRIPTS = (
    Row("index", "x[i]", "read rows", lambda x, i: x[i]),
    Row("index", "x[i, j]", "read pairs", lambda x, i, j: x[i, j]),
    Row("index", "x[i, :, j]", "read grid", lambda x, i, j: x[i, :, j]),
    Row("index", "x[mask]", "read mask", lambda x, mask: x[mask]),
    Row("index_put", "x[i] = v", "write rows", assign),
    Row("index_put", "x[i, j] = v", "write pairs", lambda x, i, j, v: assign(x, (i, j), v)),
    Row("index_put", "x[i, :, j] = v", "write grid", lambda x, i, j, v: assign(x, (i, slice(None), j), v)),
    Row("index_put", "x[mask] = number", "fill mask", lambda x, mask: assign(x, mask, FILL)),
)
"""The calls that every framework writes alike."""
