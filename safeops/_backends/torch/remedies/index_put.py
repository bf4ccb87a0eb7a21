"""index_put on the device without the IndexPut kernel, from `where`, `put_` and `index_add_`.

On Ascend those launch Select, ScatterNdUpdate and InplaceIndexAdd, which take floats on the AI Core of every chip
(`index/*/op_api` in github.com/hicann/ops-nn). `index_copy_` would be the natural choice, but torch_npu makes it a
host loop with a sync for each index, and its release for torch 1.11 gets the one-dimensional case wrong.

Each step is differentiable, because on an old torch this runs above autograd.
The indices have been checked. A malformed call gives NotImplemented, and torch then refuses it on the host.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from safeops._backends.torch.adapter import MASK_TYPES

Indices = Sequence[Optional[Tensor]]
_INT32_ROWS = 2**31  # torch_npu narrows the index of `index_add_` to int32


def index_put(tensor: Tensor, indices: Indices, values: Tensor, *rest: Any, out: Tensor | None = None) -> Any:
    result = index_put_(tensor.clone(), indices, values, *rest)
    return result if out is None or result is NotImplemented else out.resize_(result.shape).copy_(result)


def index_put_(tensor: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, *_: Any) -> Any:
    by_dim = by_dimension(tensor, indices)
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
    _warn_of_byte_masks(by_dim.values())
    return tensor


def _warn_of_byte_masks(indices: Iterable[Tensor]) -> None:
    """torch warns once for each uint8 mask. Indexing an empty host tensor has it do so in its own words."""
    for index in indices:
        if index.dtype == torch.uint8:
            torch.empty(0, device="cpu")[torch.empty(0, dtype=torch.uint8, device="cpu")]


def by_dimension(tensor: Tensor, indices: Indices) -> dict[int, Tensor] | None:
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
    spread = mask.to(tensor.device).reshape((*mask.shape, *[1] * len(after)))
    if values.numel() == 1 and values.device.type == "cpu" and not (accumulate or values.requires_grad):
        tensor.masked_fill_(spread, values.item())  # as torch does, so a uint8 mask gets the same warning or error
        return True
    if values.dtype != tensor.dtype:
        return False
    values = values.to(tensor.device)
    values = values.reshape(()) if values.numel() == 1 else values
    values = values.expand(one_selected).reshape((*before, *[1] * mask.dim(), *after))
    # Not a product with the mask, which would turn inf into NaN.
    tensor.copy_(torch.where(spread.bool(), tensor + values if accumulate else values, tensor))
    _warn_of_byte_masks([mask])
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
    # Trailing dimensions that lie densely count as whole rows, which keeps the arithmetic on the indices small.
    width = 1
    while others and strides[others[-1]] == width:
        width *= sizes[others.pop()]
    outer = [*positions, *others]
    if any(strides[dim] % width for dim in outer if sizes[dim] > 1):
        others, width = [dim for dim in range(tensor.dim()) if dim not in positions], 1
        outer = [*positions, *others]

    rows: Any = 0
    for dim, index in positions.items():
        rows = rows + offsets(
            index.to(tensor.device, torch.int64, non_blocking=True), sizes[dim], strides[dim] // width
        )
    for dim in others:
        rows = spread_along(rows, sizes[dim], strides[dim] // width)

    height = 1 + sum((sizes[dim] - 1) * (strides[dim] // width) for dim in outer)
    flat = tensor.as_strided((height * width,), (1,))
    source, rows = values.reshape(rows.numel(), width), rows.reshape(-1)
    if _overlap(source, flat):  # `flat` spans more memory than the tensor, perhaps theirs
        source = source.clone()
    if accumulate and height <= _INT32_ROWS:
        row = (width,) if width > 1 else ()  # the one-dimensional kernels are much faster
        flat.view(height, *row).index_add_(0, rows, source.reshape(len(rows), *row))
    else:
        places = rows if width == 1 else spread_along(rows * width, width, 1)
        _put_elements(flat, places.reshape(-1), source.reshape(-1), accumulate)
    if flat.data_ptr() != tensor.data_ptr():  # for some of its layouts, torch_npu's `as_strided` gives a copy
        tensor.copy_(flat.as_strided(sizes, strides))


def offsets(index: Tensor, size: int, stride: int) -> Tensor:
    return torch.where(index < 0, index + size, index) * stride


def spread_along(starts: Tensor, size: int, stride: int) -> Tensor:
    """The offsets of a whole dimension from each start."""
    return starts[..., None] + torch.arange(size, device=starts.device) * stride


def _put_elements(flat: Tensor, places: Tensor, source: Tensor, accumulate: bool) -> None:
    if torch.are_deterministic_algorithms_enabled():  # torch then refuses `put_`
        (flat.scatter_add_ if accumulate else flat.scatter_)(0, places, source)
    else:
        flat.put_(places, source, accumulate)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """By address, because on torch_npu 1.11 a tensor's `storage()` tells only its size."""

    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return int(tensor.data_ptr() + (last + 1) * tensor.element_size())

    return bool(first.data_ptr() < end(second) and second.data_ptr() < end(first))
