"""Put back what a call of compiled code changed in place, if that call turns out to have had bad input."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from safeops._backends.paddle import tensors
from safeops._backends.paddle.training import spoilt, steps
from safeops._core import patching
from safeops._core.errors import SafeOpsError
from safeops._core.runtime import nesting, programs, sync_points
from safeops._core.runtime.state import state


class SavedTensors:
    """The values of some tensors. All the flat ones of one type, such as a model's norm statistics, take one copy."""

    def __init__(self, held: Sequence[Any]) -> None:
        groups: dict[Any, list[Any]] = {}
        for tensor in held:
            key = (tensor.dtype, tensors.device(tensor)) if len(tensor.shape) == 1 else id(tensor)
            groups.setdefault(key, []).append(tensor)
        with nesting.unguarded(), tensors.without_autocast(), paddle.no_grad():
            self._groups = [(group, _copy(group)) for group in groups.values()]

    def restore(self) -> None:
        """Autograd does not see this, so a backward pass can still follow."""
        with nesting.unguarded(), tensors.eagerly(), tensors.without_autocast():
            for group, copy in self._groups:
                parts = paddle.split(copy, [tensor.shape[0] for tensor in group]) if len(group) > 1 else [copy]
                for tensor, part in zip(group, parts):
                    tensor.get_tensor()._copy_from(part.contiguous().get_tensor(), tensor.place)


def _copy(group: list[Any]) -> Any:
    return paddle.concat(group) if len(group) > 1 else tensors.copy(group[0])


@contextmanager
def undone_if_bad() -> Iterator[None]:
    """The bytecode compiler makes several programs of one call. A fault in the last must undo the first one too."""
    if steps.in_compiled_call.undos is not None:
        yield
        return
    undos: dict[int, Callable[[], None]] = {}
    steps.in_compiled_call.undos = undos
    try:
        yield
    except SafeOpsError:
        for undo in reversed(list(undos.values())):
            undo()
        raise
    else:
        for ledger in sync_points.pending() if undos and state.busy else ():
            for key, undo in list(undos.items()):
                ledger.undos.setdefault(key, undo)
    finally:
        steps.in_compiled_call.undos = None


def save(held: Sequence[Any]) -> SavedTensors:
    """Call it inside `undone_if_bad`, before a program changes these tensors."""
    snapshot, key = SavedTensors(held), hash(tuple(map(id, held)))
    for undos in steps.open_undos():
        undos.setdefault(key, snapshot.restore)
    return snapshot


def _call(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if programs.policy_in_force() is not None and type(function).__name__ == "SymbolicStaticFunction":
        steps.watch()  # the bytecode compiler leaves small graphs to eager mode
    with undone_if_bad():
        result = original(function, *args, **kwargs)
    spoilt.watch(result)
    return result


def _reraise(original: Callable[..., Any], data: Any) -> None:
    """`to_static` would bury our message under a traceback of its own."""
    if isinstance(data.error_value, SafeOpsError):
        vars(data.error_value).pop(sys.modules[type(data).__module__].ERROR_DATA, None)
        raise data.error_value from None
    original(data)


def install() -> None:
    translator = sys.modules.get("paddle.jit.dy2static.program_translator")  # private, since 2.5
    if translator is not None:
        patching.wrap(translator.StaticFunction, "__call__", _call)
        patching.wrap(translator.error.ErrorData, "raise_new_exception", _reraise)
