"""A checked call's arguments, as a dump needs them: named, measured and, if the check is deferred, copied."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple, Optional

from safeops._core import containers
from safeops._core.backend import Backend

MOST_ARGUMENTS = 256
_MOST_WALKED = 2**16
_LONGEST_TEXT = 100
_PLAIN = (type(None), bool, int, float, str)  # only these have a repr that is sure to run none of the user's code
_COPY_BYTES = 128 * 2**20
_LEAST_CHARGE = 16 * 2**10  # so that tiny copies are bounded in number too

BackendOf = Callable[[object], Optional[Backend]]
"""Finds the backend of a tensor, of whichever framework."""


class Argument(NamedTuple):
    name: str
    text: str  # a tensor's dtype and device, a plain value's repr, or any other object's type
    shape: tuple[int, ...] | None = None  # None unless it is a tensor
    size: int = 0  # in bytes, on the host
    tensor: Any = None  # None if its values are not to be had
    backend: Backend | None = None


class Inputs(NamedTuple):
    """What a dump saves of a call."""

    checked: Argument | None = None
    arguments: Sequence[Argument] = ()
    batch: Sequence[Argument] = ()  # what the loader delivered


def describe(backend_of: BackendOf, name: str, value: Any) -> Argument:
    name, kind = name[:_LONGEST_TEXT], f"<{type(value).__name__}>"
    try:
        owner = backend_of(value)
        if owner is None:
            return Argument(name, (repr(value) if type(value) in _PLAIN else kind)[:_LONGEST_TEXT])
        dtype, shape = str(value.dtype).rpartition(".")[2].lower(), tuple(map(int, value.shape))
        readable = value if owner.has_values(value) else None
        size = math.prod(shape) * _item_size(dtype)
        return Argument(name, f"{dtype} on {owner.device(value)}", shape, size, readable, owner)
    except Exception:  # such as a nested tensor, which has no shape
        return Argument(name, kind[:_LONGEST_TEXT])


def _item_size(dtype: str) -> int:
    if dtype.startswith(("bfloat", "float8")):  # they reach the host as float32
        return 4
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def listed(backend_of: BackendOf, inputs: Any) -> list[Argument]:
    """`inputs` are a call's `(args, kwargs)`, its arguments by name, or just its positional ones."""
    walk = (leaf for name, value in _named(inputs) for leaf in containers.leaves(value, name))
    leaves: list[tuple[str, Any]] = []
    with contextlib.suppress(Exception):  # a container may hold itself, or be the user's own and fail
        leaves.extend(itertools.islice(walk, _MOST_WALKED))
    if len(leaves) > MOST_ARGUMENTS:  # a long list of numbers or names must not crowd out the tensors
        leaves.sort(key=lambda leaf: type(leaf[1]) in _PLAIN)
    return [describe(backend_of, name, value) for name, value in leaves[:MOST_ARGUMENTS]]


def _named(inputs: Any) -> Iterator[tuple[str, Any]]:
    args: Sequence[Any]
    if isinstance(inputs, Mapping):
        args, kwargs = (), inputs
    elif len(inputs) == 2 and isinstance(inputs[0], (tuple, list)) and isinstance(inputs[1], Mapping):
        args, kwargs = inputs
    else:
        args, kwargs = inputs, {}
    yield from ((f"args[{position}]", value) for position, value in enumerate(args))
    yield from ((str(name), value) for name, value in kwargs.items())


class Copier:
    """Makes private copies for the checks that wait for one sync point: the user may reuse a buffer before it.

    The host cannot know which call is bad, so every call is copied, from one fixed allowance. Each copy may
    take only a share of what is left, so that large tensors leave room for the ids and labels that follow.
    """

    def __init__(self) -> None:
        self._left = _COPY_BYTES

    def inputs(self, backend_of: BackendOf, checked: Sequence[Any], inputs: Any) -> list[Inputs]:
        """For each of the `checked` tensors. They share their copies, and get none once the allowance is spent."""
        if self._left < 2 * _LEAST_CHARGE:
            return []
        copies: dict[int, Any] = {}
        values = [self._copied(describe(backend_of, "", tensor), 2, copies) for tensor in checked]
        arguments = [self._copied(argument, 16, copies) for argument in listed(backend_of, inputs)]
        self._left -= _LEAST_CHARGE  # for the descriptions
        return [Inputs(value, arguments) for value in values]

    def _copied(self, argument: Argument, share: int, copies: dict[int, Any]) -> Argument:
        tensor, backend, charge = argument.tensor, argument.backend, max(argument.size, _LEAST_CHARGE)
        if tensor is None or backend is None:
            return argument
        if id(tensor) not in copies and charge * share <= self._left:
            try:
                ops = backend.device_ops
                copies[id(tensor)] = ops.copy(tensor) if ops else _host_copy(backend, tensor)
                self._left -= charge
            except Exception:  # the device is out of memory, say, and a clean step must not fail for a dump
                pass
        return argument._replace(tensor=copies.get(id(tensor)))


def _host_copy(backend: Backend, tensor: Any) -> Any:
    on_host = backend.device(tensor) == "cpu"  # reading any other would be a sync
    return backend.from_numpy(backend.to_numpy(tensor).copy(), tensor) if on_host else None
