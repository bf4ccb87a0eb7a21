"""Copy each model's buffers before a step's first forward pass, to put them back if the step is dropped."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._core.runtime import nesting

# Integer and bool buffers this large are masks and quantised weights, which would not fit in memory twice.
_CONSTANT_FROM = 2**20


class _Copy(NamedTuple):
    name: str
    buffer: Tensor
    shape: torch.Size
    flat: Tensor  # shared by a model's buffers of one dtype, so that copying them takes one kernel
    offset: int

    @property
    def values(self) -> Tensor:
        return self.flat[self.offset : self.offset + self.shape.numel()].view(self.shape)


# A pass without gradients may belong to the step (a teacher's) or not (BatchNorm's recalibration), so its
# copies are provisional. They give way to those of the first pass with gradients.
UNSAVED, PROVISIONAL, FINAL = range(3)


class _Layer:
    """What this step has saved of a module. It lasts as long as the module, to spare each step making it."""

    __slots__ = ("copies", "level", "module")

    def __init__(self, module: Module) -> None:
        key = id(module)
        self.module = weakref.ref(module, lambda _, pop=_layers.pop: pop(key, None))  # type: ignore[misc]
        self.copies: list[_Copy] = []
        self.level = UNSAVED


_layers: dict[int, _Layer] = {}
# Modules that run inside compiled code, where no hook sees them. Each step ends by copying their buffers.
_compiled: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def level_of(module: Module) -> int:
    layer = _layers.get(id(module))
    return UNSAVED if layer is None else layer.level


def save(models: Iterable[Module], level: int) -> None:
    """Copy the buffers of these models and of the modules in them, unless this step has done so."""
    groups: dict[tuple[torch.device, torch.dtype], list[tuple[_Layer, str, Tensor]]] = {}
    modules = list(models)
    for module in modules:  # several times faster than `model.modules()`
        layer = _layers.get(id(module)) or _layers.setdefault(id(module), _Layer(module))
        if layer.level >= level:
            continue
        layer.level = level
        for name, buffer in internals.buffers_of(module).items():
            if _may_change(buffer):
                groups.setdefault((buffer.device, buffer.dtype), []).append((layer, name, buffer))
        for _, child in internals.children_of(module).items():  # a script module's have no `values`
            if child is not None:
                modules.append(child)
    for (device, _), group in groups.items():
        if not BACKEND.may_sync(device.type):  # a captured copy would hold nothing yet
            continue
        with torch.no_grad(), nesting.at_level(nesting.CHECKED):
            buffers = [buffer for _, _, buffer in group]
            flat = internals.flattened(buffers) if len(buffers) > 1 else buffers[0].flatten().clone()
        offset = 0
        for layer, name, buffer in group:
            layer.copies.append(_Copy(name, buffer, buffer.shape, flat, offset))
            offset += buffer.numel()


def _may_change(buffer: Any) -> bool:
    if type(buffer) is not Tensor:  # unset, lazy, fake or sharded
        return False
    if buffer.is_complex():
        return not buffer.is_meta
    return BACKEND.has_values(buffer) and (buffer.is_floating_point() or buffer.numel() < _CONSTANT_FROM)


def save_compiled(module: Module) -> None:
    _compiled[id(module)] = module
    save([module], PROVISIONAL)


def restore() -> None:
    layers = list(_layers.values())
    # A NaN that was there before the first pass with gradients shows that the passes without had the bad batch.
    earliest = any(_was_spoilt(layer.copies) for layer in layers)
    for layer in layers:
        module = layer.module()
        if module is not None:
            for copy in {copy.name: copy for copy in (layer.copies[::-1] if earliest else layer.copies)}.values():
                _put_back(module, copy)


def _was_spoilt(copies: list[_Copy]) -> bool:
    first = {copy.name: copy for copy in reversed(copies)}
    later = (copy for copy in copies if copy is not first[copy.name])
    return any(first[copy.name].values.isfinite().all() and not copy.values.isfinite().all() for copy in later)


def _put_back(module: Module, copy: _Copy) -> None:
    now, buffer, values = dict(internals.buffers_of(module).items()).get(copy.name), copy.buffer, copy.values
    # One that was resized or moved is a cache, or the user's doing, and the old values do not fit it.
    if now is None or len({(each.shape, each.dtype, each.device) for each in (now, buffer, values)}) > 1:
        return
    if not torch.equal(buffer, values):  # a constant may be expanded, and so refuse any write
        buffer.data.copy_(values)  # through `data`, since a later backward pass may have saved it
    if now is not buffer:
        internals.buffers_of(module)[copy.name] = buffer


def begin_step() -> None:
    for layer in list(_layers.values()):
        layer.level = UNSAVED
        layer.copies.clear()
    if _compiled:
        save(_compiled.values(), PROVISIONAL)


def reloaded(model: Module) -> None:
    """The user has loaded other values, which a dropped step must not undo."""
    for module in model.modules():
        _layers.pop(id(module), None)
    save(_compiled.values(), PROVISIONAL)


def forget() -> None:
    _layers.clear()
    _compiled.clear()
