"""Device memory is host memory under another label.

A device tensor is a plain `torch.Tensor` whose storage stands for a host storage, so that views, strides,
aliasing and autograd are all torch's own.
"""

from __future__ import annotations

from typing import Any

import torch

CPU = torch.device("cpu")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These change only how a tensor describes its memory, so the host's kernel works on a device tensor as it is.
METADATA = {
    "aten::_reshape_alias",
    "aten::as_strided",
    "aten::is_set_to",
    "aten::set_.source_Storage",
    "aten::set_.source_Storage_storage_offset",
    "aten::set_.source_Tensor",
    "aten::unfold",
    "aten::view",
    "aten::view_as_complex",
    "aten::view_as_real",
}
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
    backing = host.untyped_storage()
    if into is None:
        into = torch._C._acc.create_empty_tensor((0,), host.dtype)
    else:
        storage = into.untyped_storage()
        if (storage.data_ptr(), storage.nbytes()) == (backing.data_ptr(), backing.nbytes()):
            return _point(into, storage, host)  # its views stay its aliases
    return _point(into, _label(backing, into.device), host)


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
