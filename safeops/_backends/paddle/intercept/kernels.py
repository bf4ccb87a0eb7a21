"""Paddle's private modules of kernels, which have two calling conventions."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any


def modules() -> list[tuple[ModuleType, bool]]:
    """Each module, and whether its kernels are legacy ones, which take their attributes as name-value pairs.

    Up to 2.3 `_C_ops` held the legacy kernels. 2.4 moved them to `_legacy_C_ops`.
    """
    current = importlib.import_module("paddle._C_ops")
    try:
        return [(current, False), (importlib.import_module("paddle._legacy_C_ops"), True)]
    except ModuleNotFoundError:
        return [(current, True)]


def split_legacy(args: tuple[Any, ...]) -> tuple[list[Any], dict[str, Any]]:
    """The tensors of a legacy call, without the optional ones that were left out, and its attributes."""
    start = next((position for position, value in enumerate(args) if isinstance(value, str)), len(args))
    inputs = list(args[:start])
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs, {name.lower(): value for name, value in zip(args[start::2], args[start + 1 :: 2])}
