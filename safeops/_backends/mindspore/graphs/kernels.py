"""The ops that checks are made of, under the names that generated code uses. MindSpore compiles the functions here.

On Ascend all of them run on the AI Core, for int32, float32 and bool. So int64 is only ever cast there.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import numpy_type
from safeops._backends.mindspore.intercept import sources

_cast, _concat, _gather, _shape = ops.Cast(), ops.Concat(-1), ops.Gather(), ops.TensorShape()


@ops.constexpr
def constant(values: Any) -> Any:
    return Tensor(np.array(values, np.int32))


def sizes(tensor: Any) -> Any:
    return _cast(_shape(tensor), ms.int32)


def size(tensor: Any, dim: int) -> Any:
    return _gather(sizes(tensor), constant(dim), 0)


def steps(values: Any) -> Any:
    return values - _concat((values[..., :1], values))[..., :-1]


def without_padding(rows: Any, lengths: Any) -> Any:
    counts = ops.cumsum(_cast(ops.ones_like(rows), ms.float32), 1)
    return ops.select(counts <= _cast(lengths, ms.float32).reshape((-1, 1)), rows, ops.zeros_like(rows))


def spread(condition: Any, like: Any) -> Any:
    """One condition for each element, whatever the shape turns out to be."""
    return ops.logical_or(_cast(ops.zeros_like(ops.stop_gradient(like)), ms.bool_), condition)


NAMES = {
    **{function.__name__: function for function in (sizes, size, steps, without_padding, spread)},
    "constant": constant,
    "assign": ops.Assign(),
    "add_to": ops.AssignAdd(),
    "cast": _cast,
    "concat": _concat,
    "gather": _gather,
    "reshape": ops.Reshape(),
    "after": ops.Depend(),
    "detached": ops.stop_gradient,
    "minimum": ops.Minimum(),
    "maximum": ops.Maximum(),
    "select": ops.Select(),
    "equal": ops.Equal(),
    "differs": ops.NotEqual(),
    "above": ops.Greater(),
    "at_least": ops.GreaterEqual(),
    "both": ops.LogicalAnd(),
    "either": ops.LogicalOr(),
    "negated": ops.LogicalNot(),
    "every": ops.ReduceAll(),
    "some": ops.ReduceAny(),
    "total": ops.ReduceSum(),
    "first_largest": ops.ArgMaxWithValue(0, keep_dims=True),
    "is_nan": ops.IsNan(),
    "is_finite": ops.IsFinite(),
    "floor": ops.Floor(),
    "zeros_like": ops.ZerosLike(),
    "int32": ms.int32,
    "float32": ms.float32,
}


class Code:
    """A function that is written line by line, for the compiler to read."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._values: dict[str, Any] = {}

    def use(self, value: Any) -> str:
        """The name by which the function can refer to an object."""
        name = f"given{len(self._values)}"
        self._values[name] = value
        return name

    def number(self, value: Any, dtype: Any) -> str:
        return self.use(Tensor(np.array(value, numpy_type(dtype))))

    def let(self, expression: str) -> str:
        name = f"step{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def spread(self, condition: str, like: str, dims: Sequence[int]) -> str:
        """A scalar condition, in a shape that `select` takes. 2.0's does not broadcast."""
        if -1 in dims:
            return f"spread({condition}, {like})"
        return condition if _SELECT_BROADCASTS or not dims else f"{self.use(ops.BroadcastTo(tuple(dims)))}({condition})"

    def function(self, parameters: str, result: str) -> Any:
        body = [*self.lines, f"return {result}"]
        used = set(re.findall(r"\w+", " ".join(body)))
        known = {**NAMES, **self._values}
        return sources.define("checked", parameters, body, {name: known[name] for name in known if name in used})


_SELECT_BROADCASTS = internals.RELEASE >= (2, 10)
