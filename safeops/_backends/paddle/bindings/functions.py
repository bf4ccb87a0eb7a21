"""The ops that Paddle builds in Python, bound there so that errors and settings use the name that the user called."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from paddle import Tensor

from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.bindings import negatives
from safeops._backends.paddle.static.operands import Operand
from safeops._core.checks import rules
from safeops._core.checks.bindings import bind
from safeops._core.checks.rules import Bound


def _array(value: Any) -> Any:
    """The parts of a sparse tensor may be lists. Their checks raise at once, and so would wait for a tensor anyway."""
    if isinstance(value, Operand):
        return value
    return BACKEND.to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)


def _compressed(crows: Any, cols: Any, values: Any, shape: Any = None, *_: Any, **__: Any) -> list[Bound]:
    """In a batch, the matrices follow one another in flat lists, and each has its own count of values."""
    pointers, columns = _array(crows), _array(cols)
    if shape is None or len(shape) not in (2, 3) or pointers.size != math.prod(shape[:-2]) * (shape[-2] + 1):
        return []
    found = [rules.index(columns, "cols", int(shape[-1]), negative=False)]
    if len(shape) == 2:
        found += rules.pointers(pointers, BACKEND.steps(pointers), "crows", columns.size)
    else:
        pointers = pointers.reshape(shape[0], -1)
        found += rules.pointers(pointers, BACKEND.steps(pointers), "crows", columns.size)[:-1]
        found.append(rules.total(np.asarray(pointers[:, -1].sum()), crows, "the last crows", columns.size))
    return rules.at_once(found)


GUARDS = {
    # The other modes bring every index into range.
    "take": bind("take", "x:source index mode='raise'", when=lambda given: given["mode"] == "raise"),
    "index_fill index_fill_": bind("index_fill", "x:source index axis:dim"),
    "masked_scatter masked_scatter_": bind(
        "masked_scatter", "x:target mask value", supply={"available": lambda given: math.prod(given["value"].shape)}
    ),
    "scatter_reduce": bind(
        "scatter_reduce", "input:source dim index", negative=functools.partial(negatives.wraps, "put_along_axis")
    ),
    "nn.functional.multi_margin_loss": bind("multi_margin_loss", "input:scores label:labels"),
    "nn.functional.multi_label_margin_loss": bind("multilabel_margin_loss", "input:scores label:labels"),
    "sparse.sparse_coo_tensor": bind(
        "sparse_coo_tensor",
        "indices values shape=None",
        supply={"indices": lambda given: _array(given["indices"])},
        at_once=True,
    ),
    "sparse.sparse_csr_tensor": bind("sparse_compressed_tensor", _compressed),
}
