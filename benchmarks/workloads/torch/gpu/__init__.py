"""Steps of the size that people run on a GPU. On the CPU each shrinks, only to show that it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from benchmarks.workloads.torch import training

T = TypeVar("T")


def sized(device: str, full: T, small: T) -> T:
    return small if device == "cpu" else full


def loader(device: str, *batch: Tensor) -> Callable[[], list[Tensor]]:
    """Copies from pinned memory do not wait for the device, so the host can run ahead as it does in training."""
    staged = batch if device == "cpu" else [tensor.pin_memory() for tensor in batch]
    return lambda: [tensor.to(device, non_blocking=True) for tensor in staged]


def in_bfloat16(device: str, loss: Callable[[], Tensor]) -> Callable[[], Tensor]:
    return torch.autocast(torch.device(device).type, torch.bfloat16)(loss)


def with_adamw(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], None]:
    """The rate is tiny so that the model, and with it the work of a step, stays the same throughout a run."""
    return training(torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True), loss)
