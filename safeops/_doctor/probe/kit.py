"""What the probe needs from a framework: a table of calls, and a way to make tensors and gradients."""

from __future__ import annotations

import abc
import functools
from collections.abc import Collection, Sequence
from typing import Any, Callable, NamedTuple

from safeops._core import catalog
from safeops._core.backend import Backend
from safeops._ops.samples import FILL, OpSample, SampleDraw


class Row(NamedTuple):
    op: str
    label: str  # the call, as a user would write it
    call: Callable[..., Any]  # of the sample's inputs and constants
    sample: str = ""  # its name in the op's description, unless it is the first

    def drawn(self, draw: SampleDraw) -> OpSample:
        samples = catalog.OPS[self.op].samples
        sample: OpSample = samples[self.sample or next(iter(samples))](draw)
        return sample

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


def with_plain_calls(rows: Sequence[Row], bound: Collection[str], modules: Sequence[Any]) -> tuple[Row, ...]:
    """`rows`, and one for each other op that the framework binds: a call of the function of that name in `modules`."""
    listed, added = {row.op for row in rows}, []
    for op in catalog.OPS:
        module = next((module for module in modules if hasattr(module, op)), None)
        if op in bound and op not in listed and module is not None:
            added.append(Row(op, op, functools.partial(_call_by_name, module, op)))
    return (*rows, *added)


def _call_by_name(module: Any, name: str, *args: Any) -> Any:
    """Enabling safeops may replace the function, so it is looked up at each call."""
    return getattr(module, name)(*args)


def assign(tensor: Any, key: Any, value: Any) -> Any:
    tensor[key] = value
    return tensor


SUBSCRIPTS = (
    Row("index", "x[i]", lambda x, i: x[i]),
    Row("index", "x[i, j]", lambda x, i, j: x[i, j], "read pairs"),
    Row("index", "x[i, :, j]", lambda x, i, j: x[i, :, j], "read grid"),
    Row("index", "x[mask]", lambda x, mask: x[mask], "read mask"),
    Row("index_put", "x[i] = v", assign),
    Row("index_put", "x[i, j] = v", lambda x, i, j, v: assign(x, (i, j), v), "write pairs"),
    Row("index_put", "x[i, :, j] = v", lambda x, i, j, v: assign(x, (i, slice(None), j), v), "write grid"),
    Row("index_put", "x[mask] = number", lambda x, mask: assign(x, mask, FILL), "fill mask"),
)
"""The calls that every framework writes alike."""
