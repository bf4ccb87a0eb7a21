"""Which of MindSpore's primitives and functions is which op. `intercept.eager` says how each kind of table is read."""

from __future__ import annotations

from safeops._backends.mindspore.bindings import indexing, layers, nms, subscripts, values
from safeops._backends.mindspore.intercept import eager

PRIMITIVES = {
    names: guard for part in (indexing, subscripts, layers, values, nms) for names, guard in part.PRIMITIVES.items()
}
_OTHERS = (indexing.METHODS, indexing.PUT, layers.FUNCTIONS, values.METHODS, values.FUNCTIONS, values.SPARSE)
OPS = {guard.op for table in (PRIMITIVES, *_OTHERS) for guard in table.values()}


def install() -> None:
    eager.guard_primitives(PRIMITIVES)
    eager.guard_methods(indexing.METHODS, indexing.has_dim_and_index)
    eager.guard_methods({**indexing.PUT, **values.METHODS})
    eager.guard_functions(indexing.FUNCTIONS, indexing.has_dim_and_index)
    eager.guard_functions({**layers.FUNCTIONS, **values.FUNCTIONS})
    eager.guard_functions(values.SPARSE, values.is_made_of_values)
    subscripts.install()
    nms.install()
