"""Copy what a step's forward and backward passes change, above all buffers, to put it back if the step is dropped."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training.skip import hook_states
from safeops._core.runtime import nesting, owners
from safeops._core.runtime.state import state

# Integer and bool buffers this large are masks and quantised weights, which would not fit in memory twice.
_CONSTANT_FROM = 2**20


_MOST_WEIGHT = 2**24  # elements; a larger weight that an op writes to is not copied at every step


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

    __slots__ = ("copies", "level", "module", "owner")

    def __init__(self, module: Module) -> None:
        key = id(module)
        self.module = weakref.ref(module, lambda _, pop=_layers.pop: pop(key, None))  # type: ignore[misc]
        self.copies: list[_Copy] = []
        self.level = UNSAVED
        self.owner: Callable[[], Any] = type(None)  # whose step the copies are for, held weakly


_layers: dict[int, _Layer] = {}
_other_state: weakref.WeakKeyDictionary[Any, dict[object, Callable[[], None]]] = weakref.WeakKeyDictionary()
# Modules that run inside compiled code, where no hook sees them. Each step ends by copying their buffers.
_compiled: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def _own_layers() -> list[_Layer]:
    """The caller's, and those of threads that have ended."""
    owners_now = (state.owner() or owners.running(), None)
    return [layer for layer in list(_layers.values()) if layer.level and layer.owner() in owners_now]


def _undos() -> dict[object, Callable[[], None]]:
    return _other_state.setdefault(state.owner() or owners.running(), {})


def are_saved() -> bool:
    return any(layer.copies for layer in _own_layers())


def save_weight(tensor: Tensor) -> bool:
    """An op is about to write to this weight. False if it is too large."""
    key = (tensor.data_ptr(), tensor.shape, tensor.stride())
    if key not in _undos() and tensor.numel() <= _MOST_WEIGHT:
        _undos()[key] = functools.partial(tensor.data.copy_, tensor.detach().clone())
    return key in _undos()


def level_of(module: Module) -> int:
    layer = _layers.get(id(module))
    return UNSAVED if layer is None else layer.level


def save(models: Iterable[Module], level: int) -> list[Module]:
    """Copy the buffers of these models and of the modules in them. Returns the modules that had not been copied."""
    saved = []
    groups: dict[tuple[torch.device, torch.dtype], list[tuple[_Layer, str, Tensor]]] = {}
    modules, owner = list(models), weakref.ref(state.owner() or owners.running())
    for module in modules:  # several times faster than `model.modules()`
        layer = _layers.get(id(module)) or _layers.setdefault(id(module), _Layer(module))
        if layer.level >= level:
            continue
        layer.level, layer.owner = level, owner
        saved.append(module)
        if isinstance(module, DistributedDataParallel):
            _undos().setdefault(id(module), hook_states.snapshot(internals.hook_states(module)))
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
    return saved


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
    for undo in reversed(_undos().values()):
        undo()
    layers = _own_layers()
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
    _undos().clear()
    for layer in _own_layers():
        layer.level = UNSAVED
        layer.copies.clear()
    if _compiled:
        save(_compiled.values(), PROVISIONAL)


def reloaded(model: Module) -> None:
    """The user has loaded other values, which a dropped step must not undo."""
    for module in model.modules():
        _layers.pop(id(module), None)
    _undos().clear()
    save(_compiled.values(), PROVISIONAL)


def forget() -> None:
    _layers.clear()
    _compiled.clear()
    _other_state.clear()
