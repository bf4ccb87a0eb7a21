"""index_put on the device without the IndexPut kernel, from `where`, `index_copy_` and `index_add_`.

Each step is differentiable, because on an old torch this runs above autograd.
The indices have been checked. A malformed call gives NotImplemented, and torch then refuses it on the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import MASK_TYPES

_Indices = Sequence[Optional[Tensor]]


def index_put(tensor: Tensor, indices: _Indices, values: Tensor, *rest: Any, out: Tensor | None = None) -> Any:
    result = index_put_(tensor.clone(), indices, values, *rest)
    return result if out is None or result is NotImplemented else out.resize_(result.shape).copy_(result)


def index_put_(tensor: Tensor, indices: _Indices, values: Tensor, accumulate: bool = False, *_: Any) -> Any:
    by_dim = _by_dimension(tensor, indices)
    if not by_dim or (values.device != tensor.device and (values.numel() != 1 or values.device.type != "cpu")):
        return NotImplemented
    (dim, first), *others = by_dim.items()
    if not others and first.dtype in MASK_TYPES and _put_masked(tensor, dim, first, values, accumulate):
        return tensor
    if values.dtype != tensor.dtype:
        return NotImplemented
    positions: dict[int, Tensor] = {}
    for dim, index in by_dim.items():
        columns = index.nonzero().unbind(1) if index.dtype in MASK_TYPES else (index,)
        positions.update({dim + offset: column for offset, column in enumerate(columns)})
    arranged = _arrange(tensor, positions, values.to(tensor.device)) if positions else None
    if arranged is None:
        return NotImplemented
    if arranged.numel() and not tensor.numel():  # an index into an empty dimension
        return NotImplemented
    # With nothing to write, the values must still get a gradient: DDP waits for every parameter's.
    if tensor.numel() and (arranged.numel() or arranged.grad_fn is not None):
        _put_rows(tensor, positions, arranged, accumulate)
    elif arranged.grad_fn is not None:
        tensor.copy_(arranged.sum())
    return tensor


def _by_dimension(tensor: Tensor, indices: _Indices) -> dict[int, Tensor] | None:
    """Each index by the first dimension that it selects along; a mask spans several."""
    by_dim, dim = {}, 0
    for index in indices:
        span = index.dim() if index is not None and index.dtype in MASK_TYPES else 1
        if index is not None:
            if index.dtype in MASK_TYPES:
                if index.shape != tensor.shape[dim : dim + span]:
                    return None
            elif index.dtype not in (torch.int64, torch.int32):
                return None
            by_dim[dim] = index
        dim += span
    return by_dim if dim <= tensor.dim() else None


def _broadcasts_to(values: Tensor, shape: Sequence[int]) -> bool:
    return values.dim() <= len(shape) and all(
        have in (1, want) for have, want in zip(reversed(values.shape), reversed(shape))
    )


def _put_masked(tensor: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool) -> bool:
    """Write through one mask with no host sync, if every selected place gets the same values."""
    before, after = tensor.shape[:dim], tensor.shape[dim + mask.dim() :]
    one_selected = (*before, 1, *after)
    if 0 in tensor.stride() or not (values.numel() == 1 or _broadcasts_to(values, one_selected)):
        return False
    spread = mask.to(tensor.device, torch.bool).reshape((*mask.shape, *[1] * len(after)))
    if values.numel() == 1 and values.device.type == "cpu" and not (accumulate or values.requires_grad):
        tensor.masked_fill_(spread, values.item())
        return True
    if values.dtype != tensor.dtype:
        return False
    values = values.to(tensor.device)
    values = values.reshape(()) if values.numel() == 1 else values
    values = values.expand(one_selected).reshape((*before, *[1] * mask.dim(), *after))
    # Not a product with the mask, which would turn inf into NaN.
    tensor.copy_(torch.where(spread, tensor + values if accumulate else values, tensor))
    return True


def _arrange(tensor: Tensor, positions: dict[int, Tensor], values: Tensor) -> Tensor | None:
    """The values in the shape (*broadcast indices, *other dimensions), or None if they do not fit."""
    try:
        selected = torch.broadcast_tensors(*positions.values())[0].shape
    except RuntimeError:
        return None
    others = [size for dim, size in enumerate(tensor.shape) if dim not in positions]
    dims = list(positions)
    # As in NumPy, adjacent indices put their dimensions where they stood; separated ones put them first.
    start = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    shape = (*others[:start], *selected, *others[start:])
    if not _broadcasts_to(values, shape):
        return None
    front = range(start, start + len(selected))
    return values.expand(shape).permute([*front, *(dim for dim in range(len(shape)) if dim not in front)])


def _put_rows(tensor: Tensor, positions: dict[int, Tensor], values: Tensor, accumulate: bool) -> None:
    """Address the tensor by its own strides, so that any layout is written in place and never copied."""
    sizes, strides = tensor.shape, tensor.stride()
    others = [dim for dim in range(tensor.dim()) if dim not in positions]
    # Trailing dimensions that lie densely move as whole rows, which keeps the index small.
    width = 1
    while others and strides[others[-1]] == width:
        width *= sizes[others.pop()]
    outer = [*positions, *others]
    if any(strides[dim] % width for dim in outer if sizes[dim] > 1):
        others, width = [dim for dim in range(tensor.dim()) if dim not in positions], 1
        outer = [*positions, *others]

    rows: Any = 0
    for dim, index in positions.items():
        index = index.to(tensor.device, torch.int64, non_blocking=True)
        rows = rows + torch.where(index < 0, index + sizes[dim], index) * (strides[dim] // width)
    for dim in others:
        rows = rows[..., None] + torch.arange(sizes[dim], device=tensor.device) * (strides[dim] // width)

    height = 1 + sum((sizes[dim] - 1) * (strides[dim] // width) for dim in outer)
    table = tensor.as_strided((height, width), (width, 1))
    source = values.reshape(rows.numel(), width)
    if width == 1:  # the one-dimensional kernels are much faster
        table, source = table[:, 0], source[:, 0]
    if internals.share_memory(source, tensor):  # the table spans more memory than the tensor, perhaps theirs
        source = source.clone()
    (table.index_add_ if accumulate else table.index_copy_)(0, rows.reshape(-1), source)
