"""Copy what a step's forward and backward passes change, above all buffers, to put it back if the step is dropped."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from safeops._backends.torch import internals
from safeops._backends.torch.training.skip import hook_states
from safeops._backends.torch.training.skip.copies import Copies
from safeops._core.runtime import sync_points
from safeops._core.runtime.state import state

_MOST_WEIGHT = 2**24  # elements; a larger weight that an op writes to is not copied at every step


class _Copy(NamedTuple):
    name: str
    buffer: Tensor
    values: Tensor


# A pass without gradients may belong to the step (a teacher's) or not (BatchNorm's recalibration), so its
# copies are provisional. They give way to those of the first pass with gradients.
UNSAVED, PROVISIONAL, FINAL = range(3)


class _Save:
    """What one call of `save` copied. Its modules share it, so that a step ends without a visit to each."""

    def __init__(self, level: int = UNSAVED, owner: Callable[[], Any] = type(None)) -> None:
        self.level = level
        self.owner = owner  # whose step the copies are for, held weakly
        self.buffers: dict[int, dict[str, Any]] = {}  # by the `id` of their module
        self.copies: Copies | None = None
        self.is_late = False  # a check was already waiting, so the copies may hold made-up values

    def copies_of(self, module: Module) -> list[_Copy]:
        values, buffers = self.copies.values if self.copies else {}, self.buffers.get(id(module), {})
        return [_Copy(name, buffer, values[id(buffer)]) for name, buffer in buffers.items() if id(buffer) in values]

    def end(self) -> None:
        self.level, self.buffers, self.copies = UNSAVED, {}, None


class _Layer:
    """The two latest saves of a module, one for each level. It lasts as long as the module."""

    __slots__ = ("earlier", "latest", "module")

    def __init__(self, module: Module) -> None:
        key = id(module)
        self.module = weakref.ref(module, lambda _, pop=layers.pop: pop(key, None))  # type: ignore[misc]
        self.earlier = self.latest = _NOTHING


_NOTHING = _Save()
layers: dict[int, _Layer] = {}
_saves: set[weakref.ref[_Save]] = set()
_other_state: weakref.WeakKeyDictionary[Any, dict[object, Callable[[], None]]] = weakref.WeakKeyDictionary()
# Modules that run inside compiled code, where no hook sees them. Each step ends by copying their buffers.
_compiled: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
# Modules that this step entered through a method such as `training_step`. They may write before any hook sees them.
_entered: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def _own_saves() -> list[_Save]:
    """Those that the caller's step answers for."""
    saves = (reference() for reference in list(_saves))
    return [each for each in saves if each and each.level != UNSAVED and sync_points.step_answers_for(each.owner())]


def _undos() -> dict[object, Callable[[], None]]:
    return _other_state.setdefault(state.caller(), {})


def _own_undos() -> list[dict[object, Callable[[], None]]]:
    found = filter(None, (reference() for reference in _other_state.keyrefs()))
    return [_other_state[owner] for owner in found if sync_points.step_answers_for(owner)]


def are_saved() -> bool:
    return any(each.copies for each in _own_saves())


def save_weight(tensor: Tensor) -> bool:
    """An op is about to write to this weight. False if it is too large."""
    key = (tensor.data_ptr(), tensor.shape, tensor.stride())
    if key not in _undos() and tensor.numel() <= _MOST_WEIGHT:
        _undos()[key] = functools.partial(tensor.data.copy_, tensor.detach().clone())
    return key in _undos()


def save(models: Iterable[Module], level: int, *, children: bool = True) -> list[Module]:
    """Copy the buffers of these models and of their children. Returns the modules that had not been copied."""
    this, modules, saved = _Save(level, weakref.ref(state.caller())), list(models), []
    _saves.add(weakref.ref(this, _saves.discard))
    for module in modules:  # several times faster than `model.modules()`
        layer = layers.get(id(module)) or layers.setdefault(id(module), _Layer(module))
        if layer.latest.level >= level:
            continue
        layer.earlier, layer.latest = layer.latest, this
        saved.append(module)
        if buffers := internals.buffers_of(module):
            this.buffers[id(module)] = dict(buffers)
        if children and (parts := internals.children_of(module)):
            modules += [child for _, child in parts.items() if child is not None]  # a script's have no `values`
            if isinstance(module, DistributedDataParallel):
                _undos().setdefault(id(module), hook_states.snapshot(internals.hook_states(module)))
    if this.buffers:
        this.copies = Copies(itertools.chain.from_iterable(map(dict.values, this.buffers.values())))
    return saved


def save_compiled(module: Module) -> None:
    _compiled[id(module)] = module
    save([module], PROVISIONAL)


def save_entered(modules: list[Module], level: int) -> None:
    """This step also ends by copying their buffers, for the next."""
    for module in save(modules, level, children=False):
        if internals.buffers_of(module):
            _entered[id(module)] = module
            layers[id(module)].latest.is_late = bool(sync_points.pending(votes=True))


def restore() -> None:
    for undos in _own_undos():
        for undo in reversed(list(undos.values())):
            undo()
    own = set(_own_saves())
    saved = [
        (module, layer.earlier.copies_of(module) + layer.latest.copies_of(module))
        for layer in list(layers.values())
        if layer.latest in own and (module := layer.module()) is not None
    ]
    # A NaN that was there before the first pass with gradients shows that the passes without had the bad batch.
    earliest = any(each.is_late for each in own) or any(_was_spoilt(copies) for _, copies in saved)
    for module, copies in saved:
        for copy in {copy.name: copy for copy in (copies[::-1] if earliest else copies)}.values():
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
    for undos in _own_undos():
        undos.clear()
    for each in _own_saves():
        each.end()
    if _compiled:
        save(_compiled.values(), PROVISIONAL)
    if _entered:
        save(_entered.values(), PROVISIONAL, children=False)
        _entered.clear()


def reloaded(model: Module) -> None:
    """The user has loaded other values, which a dropped step must not undo."""
    for module in model.modules():
        layers.pop(id(module), None)
    _undos().clear()
    save(_compiled.values(), PROVISIONAL)


def forget() -> None:
    layers.clear()
    _saves.clear()
    _compiled.clear()
    _entered.clear()
    _other_state.clear()
