"""`t[i]`, `t[i] = v` and `index_put`."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import INTEGERS, device_types
from safeops._backends.mindspore.intercept import eager
from safeops._backends.mindspore.symbols import TENSORS
from safeops._core.checks import subscripts
from safeops._core.checks.bindings import bind
from safeops._core.checks.guards import Guard, Launch
from safeops._core.checks.rules import Bound
from safeops._core.runtime import nesting
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state

_PLAIN = frozenset({int, slice, type(None), type(...), bool})
_WRAPS_IN_GRAPHS = internals.RELEASE > (2, 0)


def _width(item: Any) -> int:
    """How many dimensions one item of a subscript uses up."""
    if isinstance(item, TENSORS):
        return int(item.ndim) if item.dtype == ms.bool_ else 1
    if isinstance(item, np.ndarray):
        return item.ndim if item.dtype == bool else 1
    depth = 0
    while isinstance(item, list) and item:
        item, depth = item[0], depth + 1
    return depth if isinstance(item, bool) else 1


def _items(subscript: Any) -> tuple[Any, ...]:
    return subscript if isinstance(subscript, tuple) else (subscript,)


def _bounds(tensor: Any, subscript: Any, *_: Any, **__: Any) -> list[Bound]:
    placed = subscripts.placed(_items(subscript), len(tensor.shape), _width)
    integers = [entry for entry in placed if isinstance(entry[2], TENSORS) and entry[2].dtype in INTEGERS]
    return subscripts.bounds(tensor.shape, integers)


def _read_bounds_in_graph(tensor: Any, subscript: Any) -> list[Bound]:
    """A graph looks a tuple up with `GatherNd`, which takes no negative index, and a lone index with `Gather`.

    Releases after 2.0 first count a lone index, or a tuple of scalars, from the end themselves.
    """
    found = _bounds(tensor, subscript)
    if isinstance(subscript, tuple):
        wraps = _WRAPS_IN_GRAPHS and not any(bound.values.shape for bound in found)
        wraps = wraps and not any(isinstance(item, (list, tuple)) for item in subscript)
    else:
        wraps = _WRAPS_IN_GRAPHS or device_types() == ("cpu",)
    if wraps or internals.subscripts_by_views():
        return found
    return [bound._replace(rule=bound.rule._replace(low=0)) for bound in found]


def _exposed(tensor: Any, items: tuple[Any, ...]) -> tuple[Any, ...]:
    """`items`, with each number, list or array that is out of range as a tensor that the core can check and replace."""
    shape, exposed = tensor.shape, items
    for position, dim, item in subscripts.placed(items, len(shape), _width):
        numbers = _numbers(item)
        if numbers and dim < len(shape) and not -shape[dim] <= min(numbers) <= max(numbers) < shape[dim]:
            exposed = (*exposed[:position], Tensor(np.array(item)), *exposed[position + 1 :])
    return exposed


def _numbers(item: Any) -> list[int]:
    """The integers of a number, a nested list or an array, or just their extremes; none if it holds anything else."""
    if type(item) is int:
        return [item]
    if isinstance(item, (np.ndarray, np.integer)):
        return [int(item.min()), int(item.max())] if item.size and item.dtype.kind == "i" else []
    parts = [_numbers(part) for part in item] if isinstance(item, (list, tuple)) else []
    return [number for part in parts for number in part] if all(parts) else []


def _subscripting(guard: Guard) -> eager.Wrap:
    def wrap(original: Launch) -> Launch:
        def guarded(self: Any, subscript: Any, *value: Any) -> Any:
            if state.current() is None:
                return original(self, subscript, *value)
            # MindSpore checks a lone number on the host, and iteration ends on the IndexError that it raises.
            if type(subscript) in _PLAIN:
                return _unchecked(original, self, subscript, *value)
            items = _items(subscript)
            exposed = items if nesting.thread.level else _exposed(self, items)
            if exposed is not items:

                def launch(tensor: Any, checked: Any, *value: Any) -> Any:  # with the guard off, as the user wrote it
                    return original(tensor, subscript if checked is exposed else checked, *value)

                return eager.call(guard, launch, (self, exposed, *value), {})
            if _PLAIN.issuperset(map(type, items)):
                return _unchecked(original, self, subscript, *value)
            return eager.call(guard, original, (self, subscript, *value), {})

        return guarded

    return wrap


def _unchecked(original: Launch, *args: Any) -> Any:
    """A view or a slice cannot go out of range, whichever primitives MindSpore builds it from."""
    thread = nesting.thread
    level = thread.level
    thread.level = level or nesting.CHECKED
    try:
        return original(*args)
    finally:
        thread.level = level


def _put_bounds(_: Any, tensor: Any, values: Any, indices: Any) -> list[Bound]:
    # This primitive lines its indices up with the first dimensions.
    return _bounds(tensor, tuple(indices))


def _listed_bounds(_: Any, input: Any, indices: Any, *__: Any, **___: Any) -> list[Bound]:
    return _bounds(input, tuple(indices))


def _index_put_on_host(_: Any, input: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    return input.copy_(input.index_put(indices, values, accumulate))


PRIMITIVES = {
    "IndexPut": bind("index_put", _put_bounds),
    "InplaceIndexPut": bind("index_put", _listed_bounds, host=_index_put_on_host, writes=True),
    "Index": bind("index", _listed_bounds, host=lambda _, input, indices: input[tuple(indices)]),
}
# Where subscripts are written in C++, these private methods are the same thing made of Python primitives.
METHODS = {
    "__getitem__": bind("index", _bounds, host=getattr(Tensor, "_getitem_origin", None)),
    "__setitem__": bind("index_put", _bounds, writes=True, host=getattr(Tensor, "_setitem_origin", None)),
}

IN_GRAPHS = {"__getitem__": bind("index", _read_bounds_in_graph), "__setitem__": bind("index_put", _bounds)}


def install() -> None:
    for name, guard in METHODS.items():
        with attempt("mindspore", [guard.op]):
            for owner in internals.tensor_classes():
                if hasattr(owner, name):
                    eager.patch(owner, name, _subscripting(guard))
