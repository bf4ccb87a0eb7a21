"""Guards for drawing at random, and for sampling an image."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._core.checks import rules
from safeops._core.checks.declarations import Check, Checks
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound
from safeops._core.runtime import location

_BILINEAR = 0
_ZEROS, _BORDER, _REFLECTION = range(3)
_forward_calls: collections.deque[tuple[int, location.Location]] = collections.deque(maxlen=256)
"""Where `grid_sample` was last called, by the address of its grid. A device's backward thread has no line to name."""


def _weights(weights: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return rules.weights(weights, "input") if weights.is_floating_point() and not BACKEND.is_empty(weights) else []


def _grid_backward(grad: Any, image: Tensor, grid: Tensor, mode: int, padding: int, *_: Any, **__: Any) -> list[Bound]:
    """This gradient trusts the padding to bring every point inside the image. The other forms test each point."""
    if mode != _BILINEAR or padding == _ZEROS or grid.dim() != 4 or not grid.is_floating_point():
        return []
    return [rules.points(grid, "grid", finite=padding == _REFLECTION)]


def _grid(image: Tensor, grid: Tensor, *rest: Any, **_: Any) -> list[Bound]:
    """The forward kernel takes any point. It is checked only in a torch whose backward pass cannot be guarded."""
    if not (torch.is_grad_enabled() and (image.requires_grad or grid.requires_grad)):
        return []
    if not internals.HAS_PYTHON_KERNELS:
        return _grid_backward(None, image, grid, *rest)
    if BACKEND.has_values(grid):
        _forward_calls.append((grid.data_ptr(), location.locate()))
    return []


def _forward_call(grad: Any, image: Tensor, grid: Tensor, *_: Any, **__: Any) -> location.Location | None:
    return dict(_forward_calls.copy()).get(grid.data_ptr())


def _draws(op: str, parameters: str, kind: str) -> Guard:
    """The last of the parameters is the one that is checked."""
    return Guard(op, Checks(parameters, Check(kind, parameters.split()[-1])), cpu_checks=True)


# The forms that take a number are checked by torch on the host, and dropout calls one of them.
GUARDS = {
    "multinomial": Guard("multinomial", _weights, cpu_checks=True),
    "bernoulli.default bernoulli.out": _draws("bernoulli", "input", "probability"),
    "bernoulli_.Tensor bernoulli.Tensor bernoulli.Tensor_out": _draws("bernoulli", "self p", "probability"),
    "poisson": _draws("poisson", "input", "magnitude"),
    "normal.float_Tensor normal.float_Tensor_out normal.Tensor_Tensor normal.Tensor_Tensor_out": _draws(
        "normal", "mean std", "magnitude"
    ),
    "grid_sampler_2d": Guard("grid_sample", _grid),
    "grid_sampler_2d_backward": Guard("grid_sample", _grid_backward, backward=True, stricter=_forward_call),
}
