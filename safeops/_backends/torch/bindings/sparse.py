"""Making sparse tensors, and selecting from them."""

from __future__ import annotations

from math import inf
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.intercept import mechanism
from safeops._core.checks import rules
from safeops._core.checks.bindings import bind
from safeops._core.checks.rules import Bound, Rule
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state


def _compressed(by_rows: bool, pointers: Tensor, indices: Tensor, end: Any, in_order: bool) -> list[Bound]:
    if not BACKEND.holds_integers(pointers) or not BACKEND.is_integer(indices):
        return []
    outer, inner = ("crow_indices", "col_indices") if by_rows else ("ccol_indices", "row_indices")
    count = indices.shape[-1]
    found = rules.pointers(pointers, BACKEND.steps(pointers), outer, count)
    found.append(rules.index(indices, inner, end, negative=False))
    if in_order and not BACKEND.is_empty(indices):
        starts = indices.new_zeros((*indices.shape[:-1], count + 1)).scatter(-1, pointers.long().clamp(0, count), 1)
        steps = BACKEND.steps(indices).masked_fill(starts[..., :-1] == 1, 1)
        found.append(Bound(Rule("index_step", inner, 1, inf), steps, indices))
    return rules.at_once(found)


def _compressed_tensor(
    pointers: Tensor, indices: Tensor, values: Tensor, size: Any = None, *, layout: Any = None, **_: Any
) -> list[Bound]:
    if internals.is_loading_sparse():
        return []
    by_rows, batches = layout in (torch.sparse_csr, torch.sparse_bsr), pointers.dim() - 1
    dim = batches + 1 if by_rows else batches
    block = values.shape[dim + 1] if layout in (torch.sparse_bsr, torch.sparse_bsc) else 1
    end = inf if size is None else size[dim] // block
    return _compressed(by_rows, pointers, indices, end, torch.sparse.check_sparse_tensor_invariants.is_enabled())


def _invariants(by_rows: bool, pointers: Tensor, indices: Tensor, lines: int, end: int, count: int) -> list[Bound]:
    return _compressed(by_rows, pointers, indices, end, in_order=True)


# With no size, `sparse_coo_tensor` finds one that fits. The kernels beneath these two are not guarded, since torch also
# calls them on memory that it has yet to fill.
GUARDS = {
    "sparse_coo_tensor.indices_size": bind(
        "sparse_coo_tensor", "indices values size:shape", when=lambda _: not internals.is_loading_sparse(), at_once=True
    ),
    "sparse_compressed_tensor": bind("sparse_compressed_tensor", _compressed_tensor),
    "_validate_compressed_sparse_indices": bind("sparse_compressed_tensor", _invariants),
}
# Unlike a dense tensor, a sparse one lets the index count from the end.
_INDEX_SELECT = bind(
    "index_select", "self:source dim index", negative=True, at_once=True, cpu_checks=True, kernel="aten::index_select"
)


def install() -> None:
    if not mechanism.replaces_kernels():
        reason = "sparse tensors can be intercepted only since torch 2.9"
        state.status.update({("torch", guard.op): reason for guard in GUARDS.values()})
        return
    from safeops._backends.torch.intercept import layouts

    mechanism.install(GUARDS)
    with attempt("torch", ["sparse_coo_tensor"]):
        layouts.guard_sparse("index_select.default", _INDEX_SELECT)
