"""Have the library read the host's small tensors for `skip`, hundreds in one call. It leaves any other to torch."""

from __future__ import annotations

import array
import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.native.keeper import KEEPER, LETTERS
from safeops._backends.torch.native.library import GateLibrary
from safeops._core.runtime.state import state

_DTYPES = {ord(letter): dtype for dtype, letter in LETTERS.items()}
_PLAIN = {Tensor, torch.nn.Parameter}  # a subclass may keep its gradient elsewhere
_FIELDS = 3  # of `Copied`, in small.h


def _library() -> GateLibrary | None:
    policy = state.skip_policy()
    return None if policy is None or policy.settings.native == "off" else KEEPER.library


def _addresses(tensors: Sequence[Tensor]) -> array.array[int]:
    with internals.no_subclasses():  # a mode would be asked for each
        return array.array("Q", map(internals.address_of, tensors))


def _left(tensors: Sequence[Tensor], answers: array.array[int]) -> list[Tensor]:
    return list(itertools.compress(tensors, map(operator.not_, answers)))


def in_doubt(weights: list[Tensor]) -> list[Tensor]:
    """Those that may have a gradient that is not finite."""
    library = _library()
    if library is None or not _PLAIN.issuperset(map(type, weights)):
        return weights
    addresses, cleared = _addresses(weights), array.array("B", [0]) * len(weights)
    library.clear_gradients(len(weights), addresses.buffer_info()[0], cleared.buffer_info()[0])
    return _left(weights, cleared)


class Statistics:
    """Copies of the short vectors and the scalars among some tensors. False if there are none."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors, self._memory = tensors, bytearray()
        self._copied = array.array("q", [0]) * (_FIELDS * len(tensors))
        library = _library()
        if library is not None:
            addresses = _addresses(tensors)
            self._memory = library.copy(len(tensors), addresses.buffer_info()[0], self._copied.buffer_info()[0])
        self.left = _left(tensors, self._copied[::_FIELDS])

    def __bool__(self) -> bool:
        return bool(self._memory)

    def values(self) -> dict[int, Tensor]:
        """By the `id` of each tensor that was copied."""
        found, start = {}, 0
        for tensor, letter, dims, count in zip(self._tensors, *(self._copied[at::_FIELDS] for at in range(_FIELDS))):
            if letter:
                end = start + count * _DTYPES[letter].itemsize
                # The slice is a copy, and so is aligned.
                values = torch.frombuffer(self._memory[start:end], dtype=_DTYPES[letter])
                found[id(tensor)], start = values if dims else values[0], end
        return found
