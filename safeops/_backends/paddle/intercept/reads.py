"""For `async`: a program's fault raises when the host next reads a device, or waits for it."""

from __future__ import annotations

import functools
from typing import Any, Callable

import paddle

from safeops._backends.paddle import tensors
from safeops._core import patching
from safeops._core.runtime import sync_points
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state


def _read(original: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if state.busy and tensors.device(tensor) != "cpu":
        sync_points.before_read()
    return original(tensor, *args, **kwargs)


def _copy(original: Callable[..., Any], tensor: Any, place: Any, /, *args: Any) -> Any:
    if state.busy and tensors.place_name(place) == "cpu":
        return _read(original, tensor, place, *args)
    return original(tensor, place, *args)


def _synchronize(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if state.busy:
        sync_points.before_read()
    return original(*args, **kwargs)


@functools.cache
def install() -> None:
    with attempt("paddle", ["reads of a program's results"]):
        # `float`, `bool`, `tolist`, `print`, `item`, `cpu`, `to` and `paddle.save` all end in one of these three.
        patching.wrap(paddle.Tensor, "numpy", _read)
        patching.wrap(paddle.Tensor, "_getitem_from_offset", _read)
        patching.wrap(paddle.Tensor, "_copy_to", _copy)
        for owner in (paddle.device, paddle.device.cuda):
            patching.wrap(owner, "synchronize", _synchronize)
