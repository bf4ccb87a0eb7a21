"""Device memory is host memory under another label.

A device tensor is a plain `torch.Tensor` whose storage stands for a host storage, so that views, strides,
aliasing and autograd are all torch's own.
"""

from __future__ import annotations

from typing import Any

import torch

CPU = torch.device("cpu")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A host tensor over the memory of a device tensor."""
    storage = tensor.untyped_storage()
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    backing = getattr(storage, "_backing", None)
    if backing is None:  # a slice of a storage, made by torch
        backing = _label(storage, CPU)
    return _point(host, backing, tensor)


def on_device(host: torch.Tensor, into: torch.Tensor | None = None) -> torch.Tensor:
    """A device tensor over the memory of a host tensor: a new one, or `into` pointed there."""
    if into is None:
        into = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(into, _label(host.untyped_storage(), into.device), host)


def _label(backing: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    storage = torch._C._construct_storage_from_data_pointer(backing.data_ptr(), device, backing.nbytes())
    storage._backing = backing
    return storage


def _point(tensor: torch.Tensor, storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    _SET(CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())
    if like.is_conj():
        torch._C._set_conj(tensor, True)
    if like.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def install() -> None:
    """Allocate device storages through tensors: a Python device has no allocator, and torch would crash."""
    name = torch._C._get_privateuse1_backend_name()
    allocate = torch.UntypedStorage.__new__

    def new(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != name:
            return allocate(cls, *args, **kwargs)
        return _label(allocate(cls, *args), torch.device(name, 0))

    torch.UntypedStorage.__new__ = staticmethod(new)
