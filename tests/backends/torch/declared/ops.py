"""Ops of a user's own. Each kernel notes its indices and wraps them, where a real one would go out of bounds."""

import itertools
from typing import Optional

import torch
from torch import Tensor

import safeops
from safeops import checks
from safeops._core.runtime import nesting

_numbers = itertools.count()
RULES = {"ids": checks.index("table", ignore=-1), "starts": checks.offsets("table")}


def lookup_op(seen=None, **rules):
    """A new op with a gradient. `seen` gets the ids of its forward and of its backward kernel."""
    seen = [] if seen is None else seen

    @torch.library.custom_op(f"mine::lookup{next(_numbers)}", mutates_args=())
    def lookup(table: Tensor, ids: Tensor, starts: Optional[Tensor] = None) -> Tensor:
        seen.append(ids.clone())
        with nesting.unguarded():
            return table.index_select(0, ids.reshape(-1) % table.shape[0])

    if rules:  # before the rest is registered, as a decorator would be
        assert safeops.checked(**rules)(lookup) is lookup

    def backward(ctx, gradient):
        table, ids = ctx.saved_tensors
        seen.append(ids.clone())
        with nesting.unguarded():
            return torch.zeros_like(table).index_add(0, ids.reshape(-1) % table.shape[0], gradient), None, None

    lookup.register_fake(lambda table, ids, starts=None: table.new_empty(ids.numel(), table.shape[1]))
    lookup.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]))
    return lookup


def name_of(op):
    return op._qualname


def rows(device, count=4):
    return torch.arange(count * 2.0).reshape(count, 2).to(device).requires_grad_()


def ints(device, *values):
    return torch.tensor(values).to(device)
