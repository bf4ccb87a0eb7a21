"""Paddle's workloads."""

from __future__ import annotations

from collections.abc import Callable

import paddle


def select(device: str) -> str:
    paddle.set_device(device.replace("cuda", "gpu"))
    paddle.seed(0)
    return device


def synchronizer(device: str) -> Callable[[], object]:
    return (lambda: None) if device == "cpu" else paddle.device.synchronize
