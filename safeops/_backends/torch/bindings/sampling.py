"""Drawing at random, and sampling an image."""

from __future__ import annotations

import collections
from math import inf
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._core.checks.bindings import bind
from safeops._core.checks.rules import Bound, Rule
from safeops._core.runtime import location

_BILINEAR = 0
_ZEROS, _BORDER, _REFLECTION = range(3)
_forward_calls: collections.deque[tuple[int, location.Location]] = collections.deque(maxlen=256)
"""Where `grid_sample` was last called, by the address of its grid. A device's backward thread has no line to name."""


def _grid_backward(grad: Any, image: Tensor, grid: Tensor, mode: int, padding: int, *_: Any, **__: Any) -> list[Bound]:
    """This gradient trusts the padding to bring every point inside the image. The other forms test each point."""
    if mode != _BILINEAR or padding == _ZEROS or grid.dim() != 4 or not grid.is_floating_point():
        return []
    return [Bound(Rule("finite_point" if padding == _REFLECTION else "point", "grid", -inf, inf), grid, grid)]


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


# The forms that take a number are checked by torch on the host, and dropout calls one of them.
GUARDS = {
    "multinomial": bind("multinomial", "input:weights", cpu_checks=True),
    "bernoulli.default bernoulli.out": bind("bernoulli", "input:chances", cpu_checks=True),
    "bernoulli_.Tensor bernoulli.Tensor bernoulli.Tensor_out": bind("bernoulli", "self p:chances", cpu_checks=True),
    "poisson": bind("poisson", "input:rates", cpu_checks=True),
    "normal.float_Tensor normal.float_Tensor_out normal.Tensor_Tensor normal.Tensor_Tensor_out": bind(
        "normal", "mean std", cpu_checks=True
    ),
    "fractional_max_pool2d fractional_max_pool3d": bind("fractional_max_pool", "input:images kernel_size"),
    "grid_sampler_2d": bind("grid_sample", _grid),
    "grid_sampler_2d_backward": bind("grid_sample", _grid_backward, backward=True, stricter=_forward_call),
}
