"""Keep one draw of a sampler compactly, without calling a method of the user's."""

from __future__ import annotations

import collections
import contextlib
import marshal
import operator
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from safeops._causes.rows.loaders import Loaders

if TYPE_CHECKING:
    from numpy.typing import NDArray

MOST_BYTES = 4 * 2**20
_MARSHAL_VERSION = 2  # later ones look for repeated objects, which takes longer than the copy
_MANY_KEYS = 2**13
_spare: collections.deque[bytearray] = collections.deque(maxlen=1)

# The form in which the dataset gets the keys.
ONE, LIST, ARRAY, TENSOR = "one", "list", "array", "tensor"


class Draw(NamedTuple):
    form: str
    kept: Any  # marshalled keys, a range, or an array or tensor of them
    size: int  # in bytes

    def keys(self, loaders: Loaders) -> list[Any]:
        if isinstance(self.kept, (bytes, range)):
            return list(marshal.loads(self.kept) if isinstance(self.kept, bytes) else self.kept)
        array = self.kept if isinstance(self.kept, np.ndarray) else loaders.backend.to_numpy(self.kept)
        return list(array.reshape(-1).tolist())


def keep(loaders: Loaders, drawn: Any, batched: bool) -> Draw | None:
    """None for keys that are not plain numbers, strings or tuples of those, and for those that are on a device."""
    kind = type(drawn)
    if kind is range:
        return Draw(LIST, drawn, 0)
    if kind is np.ndarray or kind is loaders.tensor:
        fits = len(drawn.shape) < 2 and _holds_integers(drawn)
        if kind is np.ndarray:
            copy = drawn.copy() if fits and drawn.nbytes <= MOST_BYTES else None
        else:
            copy = loaders.copy(drawn, MOST_BYTES) if fits else None
        if copy is not None and drawn.shape and drawn.shape[0] >= _MANY_KEYS:
            copy = _in_reused_memory(copy if isinstance(copy, np.ndarray) else loaders.backend.to_numpy(copy))
        form = ONE if not drawn.shape else ARRAY if kind is np.ndarray else TENSOR
        return None if copy is None else Draw(form, copy, 8 * (drawn.shape[0] if drawn.shape else 1))
    form, keys = (LIST, drawn) if kind is list or (batched and kind is tuple) else (ONE, [drawn])
    if keys and not _is_plain(keys[0]):
        keys = _numbers(loaders, keys)
    with contextlib.suppress(ValueError):  # a later key is an object of the user's
        packed = marshal.dumps(keys, _MARSHAL_VERSION)
        return Draw(form, packed, len(packed)) if keys and len(packed) <= MOST_BYTES else None
    return None


def _in_reused_memory(keys: NDArray[Any]) -> NDArray[Any]:
    """A new block for each draw would scatter the heap, and the process would hold several times as much."""
    memory = bytearray()
    with contextlib.suppress(IndexError):
        memory = _spare.pop()
    if len(memory) != keys.nbytes:
        memory = bytearray(keys.nbytes)
    kept = np.frombuffer(memory, keys.dtype)
    kept[:] = keys
    weakref.finalize(kept, _spare.append, memory)
    return kept


def _is_plain(key: Any) -> bool:
    kind = type(key)
    return kind is int or kind is str or (kind is tuple and all(map(_is_plain, key)))


def _numbers(loaders: Loaders, keys: Any) -> list[int]:
    """Empty unless all the keys are integers of NumPy's, or all are integer tensors on the host."""
    first, kind = keys[0], type(keys[0])
    is_tensor = kind is loaders.tensor and not first.shape and _holds_integers(first)
    is_known = issubclass(kind, np.integer) or (is_tensor and loaders.copy(first, 8) is not None)
    return list(map(int, keys)) if is_known and operator.countOf(map(type, keys), kind) == len(keys) else []


def _holds_integers(array: Any) -> bool:
    return "int" in str(array.dtype).lower()


def as_drawn(loaders: Loaders, form: str, keys: list[Any]) -> Any:
    """Some of a draw's keys, in the form that its sampler gave."""
    if form in (ONE, LIST):
        return keys[0] if form == ONE else list(keys)
    return np.array(keys) if form == ARRAY else loaders.to_tensor(np.array(keys))
