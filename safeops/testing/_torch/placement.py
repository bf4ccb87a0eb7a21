"""CUDA's rules for when a call may mix host and device tensors, and when it makes the host wait."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from safeops.testing._torch.bad_input import TRAPS, Arguments, is_mask

_INDEXING = {"aten::index", "aten::_index_put_impl_"}
# The host needs a value, or the size of the result, before it can go on.
_SYNCING = {
    "aten::_local_scalar_dense",
    "aten::_unique",
    "aten::_unique2",
    "aten::bincount",
    "aten::equal",
    "aten::masked_select",
    "aten::nonzero",
    "aten::unique_consecutive",
    "aten::unique_dim",
    "aten::unique_dim_consecutive",
    "torchvision::nms",
}
CHECKED = {*_INDEXING, *_SYNCING, "aten::repeat_interleave"}


def tensors(value: Any) -> Iterator[torch.Tensor]:
    for item in value if isinstance(value, (list, tuple)) else (value,):
        if isinstance(item, torch.Tensor):
            yield item


def runs_on_host(kernel: str, arguments: Arguments) -> bool:
    """Whether only an index brought this call to the device."""
    return kernel in _INDEXING and arguments["self"].is_cpu


def check_mixed(kernel: str, arguments: Arguments, written: list[str], device: str) -> None:
    """Refuse a call whose host tensors CUDA would refuse."""
    if kernel == "aten::index" and arguments["self"].is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    if runs_on_host(kernel, arguments) and arguments["values"].is_cpu:
        return  # unlike a read, a write copies its indices to the host
    for name, value in arguments.items():
        if name.endswith("_lengths") or name == "p" or (name == "indices" and kernel in _INDEXING):
            continue
        takes_scalar = name not in written and (kernel not in TRAPS or name in ("value", "values"))
        if name == "values" and kernel in _INDEXING and _fills_mask(arguments):
            continue
        if any(tensor.is_cpu and not (takes_scalar and tensor.dim() == 0) for tensor in tensors(value)):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device}:0 and cpu! (when checking argument {name} of {kernel})"
            )


def syncs(kernel: str, arguments: Arguments) -> int:
    """How many times CUDA would make the host wait during this call."""
    if kernel == "aten::repeat_interleave":
        return int(arguments.get("output_size") is None)
    if kernel not in _INDEXING:
        return int(kernel in _SYNCING)
    if "values" in arguments and _fills_mask(arguments):
        return 0
    to_host = arguments["self"].is_cpu
    return sum(not index.is_cpu and (to_host or is_mask(index)) for index in tensors(arguments["indices"]))


def _fills_mask(arguments: Arguments) -> bool:
    """Whether this is `t[mask] = scalar`, which CUDA turns into `masked_fill_`."""
    indices, values = list(tensors(arguments["indices"])), arguments["values"]
    # torch leaves a Python number on the host for CUDA alone; for other devices it calls scalar_tensor.
    from_host = values.is_cpu or hasattr(values.untyped_storage(), "_from_number")
    return (
        len(indices) == 1
        and is_mask(indices[0])
        and indices[0].device == arguments["self"].device
        and values.numel() == 1
        and from_host
        and not arguments.get("accumulate")
    )
