"""Guards for gather, scatter and their kin, as primitives, `mint` functions and tensor methods."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import mindspore as ms
from mindspore import Tensor, ops

from safeops._backends.mindspore.adapter import INTEGERS
from safeops._backends.mindspore.intercept import eager
from safeops._backends.mindspore.ops import devices
from safeops._core.checks import rules
from safeops._core.checks.guards import Guard, Launch
from safeops._core.checks.ranges import DeviceRange
from safeops._core.checks.rules import Bound
from safeops._core.runtime.installation import attempt

Bounds = Callable[..., list[Bound]]


def along(tensor: Any, dim: Any, index: Any, argument: str, *, negative: bool) -> list[Bound]:
    if index.dtype not in INTEGERS:
        return []
    shape, dim = tensor.shape or (1,), int(dim)
    return [rules.index(index, argument, shape[dim], negative=negative, dim=dim % len(shape))]


class _HostView:
    """Part of a tensor, cut on the host: on the device, each column of coordinates would cost an op and a sync."""

    def __init__(self, read: Callable[[], Any], shape: tuple[int, ...], dtype: Any) -> None:
        self.asnumpy, self.shape, self.dtype = read, shape, dtype

    def __getitem__(self, column: Any) -> _HostView:
        return _HostView(lambda: self.asnumpy()[column], self.shape[:-1], self.dtype)


def _coordinates(indices: Any, shape: Sequence[int]) -> list[Bound]:
    if indices.dtype not in INTEGERS:
        return []
    rows = _HostView(functools.cache(indices.asnumpy), indices.shape, indices.dtype)
    bounds = rules.coordinates(rows, "indices", tuple(shape), negative=False)
    return [bound._replace(source=indices) for bound in bounds]


def _gather(_: Any, input_params: Any, input_indices: Any, axis: Any) -> list[Bound]:
    return along(input_params, axis, input_indices, "input_indices", negative=True)


def _gather_d(_: Any, x: Any, dim: Any, index: Any) -> list[Bound]:
    return along(x, dim, index, "index", negative=True)


def _by_dim(_: Any, input: Any, dim: Any, index: Any, *__: Any, **___: Any) -> list[Bound]:
    return along(input, dim, index, "index", negative=True)


def _by_axis(*, negative: bool) -> Bounds:
    def bounds(primitive: Any, data: Any, indices: Any, *_: Any, **__: Any) -> list[Bound]:
        return along(data, getattr(primitive, "axis", 0), indices, "indices", negative=negative)

    return bounds


def _by_coordinates(_: Any, input_x: Any, indices: Any, *__: Any, **___: Any) -> list[Bound]:
    return _coordinates(indices, input_x.shape)


def _into_shape(_: Any, indices: Any, updates: Any, shape: Any) -> list[Bound]:
    return _coordinates(indices, [int(size) for size in shape])


def _flat(_: Any, input: Any, index: Any, *__: Any, **___: Any) -> list[Bound]:
    return [rules.index(index, "index", input.size, negative=True)] if index.dtype in INTEGERS else []


# The `mint` primitives have no CPU kernels, so the `cpu` remedy is built from the older ones, which do.


def _select(input: Any, dim: int, index: Any) -> Any:
    return ops.gather(input, index, dim)


def _take(input: Any, index: Any) -> Any:
    return ops.gather(input.reshape(-1), index, 0)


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
    return lambda input, *args, **kwargs: input.copy_(function(input, *args, **kwargs))


def _mint(op: str, host: Launch, bounds: Bounds = _by_dim, ranges: tuple[DeviceRange, ...] = ()) -> Guard:
    return Guard(op, bounds, ranges, host=lambda _, *args, **kwargs: host(*args, **kwargs))


def _each(prefixes: str, suffixes: str) -> str:
    return " ".join(prefix + suffix for prefix in prefixes.split() for suffix in suffixes.split())


_rows = _by_axis(negative=False)
_REDUCTIONS = "Sub Mul Div Max Min"

PRIMITIVES = {
    "Gather SparseGatherV2": Guard("gather", _gather, devices.GATHER),
    "GatherD": Guard("gather", _gather_d, devices.GATHER_ELEMENTS),
    "GatherNd": Guard("gather_nd", _by_coordinates),
    "Scatter ScatterValue": Guard("scatter", _by_dim, devices.SCATTER),
    "TensorScatterElements": Guard("scatter", _by_axis(negative=True), devices.SCATTER_ELEMENTS),
    "ScatterAddWithAxis": Guard("scatter_add", _by_axis(negative=True)),
    "ScatterNd": Guard("scatter", _into_shape),
    "ScatterUpdate": Guard("scatter", _rows),
    "ScatterAdd": Guard("scatter_add", _rows),
    _each("Scatter", _REDUCTIONS): Guard("scatter_reduce", _rows),
    _each("TensorScatter ScatterNd", "Update"): Guard("scatter", _by_coordinates),
    "ScatterNdAdd": Guard("scatter_add", _by_coordinates),
    _each("ScatterNd", _REDUCTIONS): Guard("scatter_reduce", _by_coordinates),
    "TensorScatterAdd": Guard("scatter_add", _by_coordinates, devices.TENSOR_SCATTER),
    _each("TensorScatter", _REDUCTIONS): Guard("scatter_reduce", _by_coordinates, devices.TENSOR_SCATTER),
    "IndexAdd InplaceIndexAdd": Guard("index_add", _rows),
    "IndexFill": Guard("index_fill", _by_dim),
    "NonZero": Guard("nonzero"),
    "MaskedSelect": Guard("masked_select"),
    "IndexSelect": _mint("index_select", _select, ranges=devices.INDEX_SELECT),
    "Take": _mint("take", _take, _flat),
    "ScatterAddExt": _mint("scatter_add", _scatter_add),
    "InplaceScatterAdd": _mint("scatter_add", _in_place(_scatter_add)),
    "IndexAddExt": _mint("index_add", _index_add),
    "InplaceIndexAddExt": _mint("index_add", _in_place(_index_add)),
    "IndexFillScalar IndexFillTensor": _mint("index_fill", _index_fill),
}


def _has_dim_and_index(tensor: Any, dim: Any = None, index: Any = None, *_: Any, **__: Any) -> bool:
    return isinstance(dim, int) and isinstance(index, Tensor)


def _method(op: str, host: Launch, bounds: Bounds = _by_dim, ranges: tuple[DeviceRange, ...] = ()) -> Guard:
    return Guard(op, lambda *args, **kwargs: bounds(None, *args, **kwargs), ranges, host=host)


# Recent releases write these in C++, where the form that takes a `dim` launches with no Python primitive.
METHODS = {
    "gather": _method("gather", ops.gather_elements, ranges=devices.GATHER_ELEMENTS),
    "scatter": _method("scatter", _scatter, ranges=devices.SCATTER),
    "scatter_": _method("scatter", _in_place(_scatter), ranges=devices.SCATTER),
    "scatter_add": _method("scatter_add", _scatter_add),
    "index_select": _method("index_select", _select, ranges=devices.INDEX_SELECT),
    "index_add": _method("index_add", _index_add),
    "index_copy_": _method("index_copy", _in_place(_index_copy)),
    "index_fill_": _method("index_fill", _in_place(_index_fill)),
    "put_": _method("put", _in_place(_put), _flat),
}


def install() -> None:
    eager.guard_primitives(PRIMITIVES)
    for name, guard in METHODS.items():
        if hasattr(Tensor.__base__, name):
            with attempt("mindspore", [guard.op]):
                eager.patch(Tensor, name, eager.guarding(guard, None if name == "put_" else _has_dim_and_index))
    if hasattr(getattr(ms, "mint", None), "index_add"):  # in C++ too
        with attempt("mindspore", ["index_add"]):
            eager.patch(ms.mint, "index_add", eager.guarding(METHODS["index_add"], _has_dim_and_index))
