"""Whether an op lets an index count from the end. That changed op by op between 2.6 and 3.3, so we ask the op.

Some kernels that do not wrap do not check either. So each trial puts its index in the second row of a table,
where an unwrapped -1 still lands inside the table.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import paddle
from paddle import Tensor, to_tensor

from safeops._backends.paddle import tensors
from safeops._core.runtime import nesting

ASCEND_SOURCE = "backends/npu/kernels/{}_kernel.cc in github.com/PaddlePaddle/PaddleCustomDevice"


def _assign(table: Tensor, index: int) -> Tensor:
    table[to_tensor([1]), to_tensor([index])] = 9.0
    return table


_TRIALS: dict[str, Callable[[Any, int], Any]] = {
    "index": lambda table, index: table[to_tensor([1]), to_tensor([index])],
    "index_put": _assign,
    "gather": lambda table, index: paddle.gather(table, to_tensor([0, index]), 1),
    "gather_nd": lambda table, index: paddle.gather_nd(table, to_tensor([[1, index]])),
    "take_along_axis": lambda table, index: paddle.take_along_axis(table, to_tensor([[0], [index]]), 1),
    "put_along_axis": lambda table, index: paddle.put_along_axis(table, to_tensor([[0], [index]]), table[:, :1], 1),
    "index_sample": lambda table, index: paddle.index_sample(table, to_tensor([[0], [index]])),
    "index_select": lambda table, index: paddle.index_select(table, to_tensor([index]), 1),
    "index_add": lambda table, index: paddle.index_add(table, to_tensor([index]), 1, table[:, :1]),
    "scatter_nd_add": lambda table, index: paddle.scatter_nd_add(table, to_tensor([[1, index]]), table[0, :1]),
    # This one selects rows only, but its CPU kernel has always refused a negative index that it does not wrap.
    "scatter": lambda table, index: paddle.scatter(table, to_tensor([index]), table[:1]),
}


# In 3.3 these two wrap an index, but their gradients on the CPU do not, and can write out of bounds.
_DOUBTFUL_GRADIENTS = ("index_select", "put_along_axis")


def wraps(kernel: str, x: Tensor) -> bool:
    """Whether `kernel` takes negative indices into `x`."""
    if kernel in _DOUBTFUL_GRADIENTS and not x.stop_gradient and x.place.is_cpu_place() and paddle.is_grad_enabled():
        return _agree(kernel, False) and _agree(kernel, True)
    return _agree(kernel, False)


@functools.cache
def _agree(kernel: str, in_gradient: bool) -> bool:
    def trial(index: int) -> Any:
        table = to_tensor([[1.0, 2.0], [3.0, 4.0]], "float32", stop_gradient=not in_gradient)
        result = _TRIALS[kernel](table, index)
        return (paddle.grad(result, table)[0] if in_gradient else result).numpy().tolist()

    with nesting.unguarded(), tensors.eagerly(), tensors.on_cpu(), tensors.without_autocast():
        try:
            return bool(trial(-1) == trial(1))
        except (IndexError, ValueError, RuntimeError):
            return False
