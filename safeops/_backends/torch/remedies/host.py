"""The `cpu` remedy: run any torch op on the host, and bring its results and its writes back."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Callable

import torch

from safeops._backends.torch import internals
from safeops._core import containers
from safeops._core.checks.guards import Guard

# Batch norm's kernels update these without saying so in their schemas.
SILENTLY_WRITTEN = ("running_mean", "running_var")


class Launcher(functools.partial):
    """Launches an op's own kernel, and remembers what is needed to run the op elsewhere."""

    op: Callable[..., Any]
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that the op changes

    @classmethod
    def of(cls, op: Any, launch: Callable[..., Any], *leading: Any) -> Launcher:
        call = cls(launch, *leading)
        call.op, call.written = op, _written_by(op)
        return call

    @classmethod
    def of_function(cls, function: Callable[..., Any], written: Iterable[tuple[int, str]] = ()) -> Launcher:
        """For a Python function, which serves on any device."""
        call = cls(function)
        call.op, call.written = function, tuple(written)
        return call

    def on_host(self, guard: Guard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _run(guard, self, args, kwargs)


@functools.cache
def _written_by(op: Any) -> tuple[tuple[int, str], ...]:
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(internals.schema_of(op).arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in SILENTLY_WRITTEN
    )


def devices_of(arguments: Any) -> list[torch.device]:
    """The devices that a call involves, an accelerator first."""
    leaves = [leaf for _, leaf in containers.leaves(arguments)]
    found = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
    found += [leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return sorted(dict.fromkeys(found), key=lambda device: device.type == "cpu")


def device_types(arguments: Any) -> tuple[str, ...]:
    # By type, not `is_cuda`: torch_npu's `transfer_to_npu` aliases that.
    return tuple(dict.fromkeys(device.type for device in devices_of(arguments)))


def readable_devices(leaves: Iterable[Any]) -> tuple[str, ...]:
    """A call's device types, an accelerator first, or none unless all its tensors are dense and hold values."""
    types: list[str] = []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            if not _is_dense(leaf):
                return ()
            leaf = leaf.device
        if isinstance(leaf, torch.device) and leaf.type not in types:
            types.append(leaf.type)
    return tuple(sorted(types, key="cpu".__eq__))


def _is_dense(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.is_quantized or getattr(tensor, "is_nested", False):
        return False
    try:
        return bool(tensor.data_ptr() or not tensor.numel())
    except RuntimeError:  # no storage: it is sparse, or wrapped by a transform such as vmap
        return False


def _run(guard: Guard, call: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = devices_of((args, kwargs))[0]
    copies: dict[int, torch.Tensor] = {}

    def down(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in copies:
                copies[id(value)] = value.cpu()
            return copies[id(value)]
        if isinstance(value, torch.Generator) and value.device.type != "cpu":
            seed = torch.randint(2**62, (), generator=value, device=value.device)
            return torch.Generator().manual_seed(int(seed))
        return torch.device("cpu") if isinstance(value, torch.device) else value

    result = (guard.host or call.op)(*containers.mapped(down, args), **containers.mapped(down, kwargs))

    originals: dict[int, torch.Tensor] = {}
    written = [args[position] if position < len(args) else kwargs.get(name) for position, name in call.written]
    for _, original in containers.leaves(written):
        if isinstance(original, torch.Tensor):
            copy = copies[id(original)]
            originals[id(copy)] = original
            if copy is not original:
                _write_back(original, copy)

    def up(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else value.to(device)

    if guard.op == "pack_padded_sequence":  # its batch sizes belong on the host
        return up(result[0]), result[1]
    if isinstance(result, tuple):  # perhaps one with names, as `sort` returns
        return type(result)(containers.mapped(up, tuple(result)))
    return containers.mapped(up, result)


def _write_back(original: torch.Tensor, copy: torch.Tensor) -> None:
    if original.shape != copy.shape:  # an `out=` argument that the op resized
        original.resize_(copy.shape)
    original.copy_(copy)
