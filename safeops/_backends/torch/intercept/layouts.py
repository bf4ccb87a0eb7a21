"""Intercept an op's kernels for sparse tensors, whose calls `dispatcher` lets pass. Dense calls pay nothing."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.remedies.host import Launcher, device_types
from safeops._core.checks.guards import Guard
from safeops._core.runtime import pipeline


@functools.cache
def _library() -> Any:
    """Its kernels last only as long as it does."""
    return torch.library.Library("aten", "IMPL")


def guard_sparse(name: str, guard: Guard) -> None:
    for op in internals.overloads(name):
        for key in ("SparseCPU", "SparseCUDA", "SparseXPU"):
            if internals.has_kernel(op, key):
                _replace(op, key, guard)


def _replace(op: Any, key: str, guard: Guard) -> None:
    original = torch.library.get_kernel(op, key).call_boxed

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return pipeline.run(BACKEND, guard, device_types(args), Launcher.of(op, original, keys), args, kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of any replaced kernel
        _library().impl(op, internals.hidden_from_compiler(kernel), key, with_keyset=True)
