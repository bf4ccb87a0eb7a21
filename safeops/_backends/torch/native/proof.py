"""The trial that a newly built library must pass. It runs in a process of its own."""

from __future__ import annotations

import contextvars
import ctypes
import sys
from pathlib import Path
from types import FrameType
from typing import Any, Callable

import torch
from torch.nn import functional

from safeops._backends.torch.native import gates
from safeops._backends.torch.native.records import RECORDS
from safeops._core.errors import BadInputError
from safeops._core.runtime import pipeline, scopes, sync_points

# Each takes a table of 3 by 3 and indices into it. Between them they use each way to measure a range.
_CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "index": lambda table, ids: table[:, ids],
    "index_put": lambda table, ids: table.index_put((ids,), table[0]),
    "index_add": lambda table, ids: table.index_add(-1, ids, table[:, :2]),
    "put": lambda table, ids: table[0].put(ids, table[0, :2]),
    "embedding_bag": lambda table, ids: functional.embedding_bag(ids, table, ids.clamp(max=1)),
    "cross_entropy": lambda table, ids: functional.cross_entropy(table[:2], ids),
}


def _answers(last: int) -> list[Any]:
    found: list[Any] = []
    for call in _CALLS.values():
        table = torch.arange(9.0).reshape(3, 3).requires_grad_()
        try:
            result = call(table, torch.tensor([0, last]))
            found.append((result.tolist(), torch.autograd.grad(result.square().sum(), table)[0].tolist()))
            sync_points.check()
        except BadInputError as error:
            found.append((error.op, error.value, error.position))
    return found


def _read_thread() -> list[int]:
    assert RECORDS.library is not None
    found = (ctypes.c_longlong * 6)()
    RECORDS.library.read_thread(found)
    return list(found)


def _prove_layout() -> None:
    """The gate must see two lines of one function as two, and notice a change of context."""
    first = _read_thread()
    second = _read_thread()
    switches, *_ = contextvars.Context().run(_read_thread)
    codes = [id(_read_thread.__code__), id(_prove_layout.__code__)]
    if first[2::2] != codes or first[:5] != second[:5] or first[5] == second[5] or switches != first[0] + 1:
        raise RuntimeError("the gate cannot read this Python's frames")


def run(path: str) -> None:
    """Raises, or crashes, unless the library gives the portable answers and keeps clean calls out of Python."""
    entered: list[FrameType] = []
    expected = {}
    for mode in ("raise", "defer"):
        scopes.enable({"mode": mode, "native": "off"})
        expected[mode] = (_answers(2), _answers(3))
    gates.load(Path(path))
    _prove_layout()
    gates.cover()
    for mode in ("defer", "raise"):
        scopes.disable()
        scopes.enable({"mode": mode, "native": "on"})
        sys.setprofile(lambda frame, *_: entered.append(frame) if frame.f_code is pipeline.run.__code__ else None)
        valid = _answers(2)
        sys.setprofile(None)
        if entered:
            raise RuntimeError("a clean call entered Python")
        if (valid, _answers(3)) != expected[mode]:
            raise RuntimeError(f"the gate gave a wrong answer in mode {mode}")
