"""Gather, scatter and their kin, as primitives, `mint` functions and tensor methods."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from safeops._backends.mindspore.bindings import devices
from safeops._backends.mindspore.symbols import TENSORS
from safeops._core.checks.bindings import bind
from safeops._core.checks.guards import Guard, Launch

# The `mint` primitives have no CPU kernels, so the `cpu` remedy is built from the older ones, which do.
# A graph compiles these, and the compiler takes no lambda.


def _select(input: Any, dim: int, index: Any) -> Any:
    return ops.gather(input, index, dim)


def _take(_: Any, input: Any, index: Any) -> Any:
    return ops.gather(input.reshape(-1), index, 0)


def _gather_nd(_: Any, input: Any, indices: Any) -> Any:
    return ops.gather_nd(input, indices)


def _scatter(input: Any, dim: int, index: Any, src: Any = None, reduce: str = "none", value: Any = None) -> Any:
    if not isinstance(src, Tensor):
        src = ops.full(index.shape, value if src is None else src, dtype=input.dtype)
    return ops.tensor_scatter_elements(input, index, src[tuple(map(slice, index.shape))], dim, reduce)


def _scatter_add(input: Any, dim: int, index: Any, src: Any) -> Any:
    return _scatter(input, dim, index, src, "add")


def _spread(index: Any, dim: int, source: Any) -> Any:
    shape = [1] * source.ndim
    shape[dim] = -1
    return index.reshape(shape).broadcast_to(source.shape)


def _index_add(input: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> Any:
    return _scatter_add(input, dim, _spread(index, dim, source), source * alpha)


def _index_copy(input: Any, dim: int, index: Any, tensor: Any) -> Any:
    return _scatter(input, dim, _spread(index, dim, tensor), tensor)


def _index_fill(input: Any, dim: int, index: Any, value: Any) -> Any:
    return ops.index_fill(input, dim, index.astype(ms.int32), value)


def _put(input: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    flat = _scatter(input.reshape(-1), 0, index.reshape(-1), source.reshape(-1), "add" if accumulate else "none")
    return flat.reshape(input.shape)


def _in_place(function: Launch) -> Launch:
    def write(input: Any, *args: Any, **kwargs: Any) -> Any:
        return input.copy_(function(input, *args, **kwargs))

    return write


def _mint(op: str, host: Launch, **options: Any) -> Guard:
    def on_host(_: Any, *args: Any, **kwargs: Any) -> Any:
        return host(*args, **kwargs)

    return bind(op, f"self {_BY_DIM}", negative=True, host=on_host, **options)


def _method(op: str, host: Launch, **options: Any) -> Guard:
    return bind(op, _BY_DIM, negative=True, host=host, **options)


def _by_axis(op: str, **options: Any) -> Guard:
    """The primitive holds the axis, or has none and selects rows."""
    axis = {"dim": lambda given: getattr(given["self"], "axis", 0)}
    return bind(op, "self data:source indices:index", supply=axis, **options)


def _each(prefixes: str, suffixes: str) -> str:
    return " ".join(prefix + suffix for prefix in prefixes.split() for suffix in suffixes.split())


_BY_DIM = "input:source dim index"
_BY_COORDINATES = "self input_x|input:source indices:coordinates"
_REDUCTIONS = "Sub Mul Div Max Min"

PRIMITIVES = {
    "Gather SparseGatherV2": bind(
        "gather", "self input_params:source input_indices:index axis:dim", negative=True, ranges=devices.GATHER
    ),
    "GatherD": bind("gather", "self x:source dim index", negative=True, ranges=devices.GATHER_ELEMENTS),
    "GatherNd": bind("gather_nd", _BY_COORDINATES),
    "GatherNdExt": bind("gather_nd", _BY_COORDINATES, host=_gather_nd),
    "Scatter ScatterValue": bind("scatter", f"self {_BY_DIM}", negative=True, ranges=devices.SCATTER),
    "TensorScatterElements": _by_axis("scatter", negative=True, ranges=devices.SCATTER_ELEMENTS),
    "ScatterAddWithAxis": _by_axis("scatter_add", negative=True),
    "ScatterNd": bind("scatter", "self indices:coordinates updates shape"),
    "ScatterUpdate": _by_axis("scatter", writes=True),
    "ScatterAdd": _by_axis("scatter_add", writes=True),
    _each("Scatter", _REDUCTIONS): _by_axis("scatter_reduce", writes=True),
    "ScatterNdUpdate": bind("scatter", _BY_COORDINATES, writes=True),
    "ScatterNdAdd": bind("scatter_add", _BY_COORDINATES, writes=True),
    _each("ScatterNd", _REDUCTIONS): bind("scatter_reduce", _BY_COORDINATES, writes=True),
    "TensorScatterUpdate": bind("scatter", _BY_COORDINATES),
    "TensorScatterAdd": bind("scatter_add", _BY_COORDINATES, ranges=devices.TENSOR_SCATTER),
    _each("TensorScatter", _REDUCTIONS): bind("scatter_reduce", _BY_COORDINATES, ranges=devices.TENSOR_SCATTER),
    "IndexAdd InplaceIndexAdd": _by_axis("index_add", writes=True),
    "IndexFill": bind("index_fill", f"self {_BY_DIM}"),
    "NonZero": bind("nonzero"),
    "MaskedSelect": bind("masked_select"),
    "IndexSelect": _mint("index_select", _select, ranges=devices.INDEX_SELECT),
    "Take": bind("take", "self input:source index", host=_take),
    "ScatterAddExt": _mint("scatter_add", _scatter_add),
    "InplaceScatterAdd": _mint("scatter_add", _in_place(_scatter_add), writes=True),
    "IndexAddExt": _mint("index_add", _index_add),
    "InplaceIndexAddExt": _mint("index_add", _in_place(_index_add), writes=True),
    "IndexFillScalar IndexFillTensor": _mint("index_fill", _index_fill),
}
METHODS = {
    "gather": _method("gather", ops.gather_elements, ranges=devices.GATHER_ELEMENTS),
    "scatter": _method("scatter", _scatter, ranges=devices.SCATTER),
    "scatter_": _method("scatter", _in_place(_scatter), ranges=devices.SCATTER, writes=True),
    "scatter_add": _method("scatter_add", _scatter_add),
    "index_select": _method("index_select", _select, ranges=devices.INDEX_SELECT),
    "index_add": _method("index_add", _index_add),
    "index_copy_": _method("index_copy", _in_place(_index_copy), writes=True),
    "index_fill_": _method("index_fill", _in_place(_index_fill), writes=True),
}
FUNCTIONS = {"mint:index_add": METHODS["index_add"]}  # it is written in C++ too
COMPILED_METHODS = {
    *("gather", "gather_elements", "gather_nd", "scatter", "nonzero", "multinomial", "bernoulli"),
    *_each("masked_", "scatter select").split(),
    *_each("index_", "select add fill put").split(),
    *_each("scatter_", f"add {_REDUCTIONS.lower()}").split(),
}
"""The tensor methods for which the compiler has a function that ends in a guarded primitive."""


def has_dim_and_index(tensor: Any, dim: Any = None, index: Any = None, *_: Any, **__: Any) -> bool:
    """Only this form of `METHODS` and `FUNCTIONS` launches from C++. The others call a Python primitive."""
    return isinstance(dim, int) and isinstance(index, TENSORS)


PUT = {"put_": bind("put", "input:source index", host=_in_place(_put), writes=True)}
