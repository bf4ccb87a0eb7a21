"""PyTorch's workloads."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable

import torch
import torch._dynamo  # an optimizer imports it, which would cost each forked worker seconds

from benchmarks.workloads.torch.modes import Counter


def select(device: str) -> str:
    torch.set_num_threads(1)
    if device.startswith("npu"):
        importlib.import_module("torch_npu")
    torch.manual_seed(0)
    return device


def simulate() -> str:
    from safeops import testing

    select("cpu")
    testing.simulate("npu")
    os.environ["SAFEOPS_DEVICES"] = "npu"  # the device computes with CPU kernels, which must not be guarded again
    return "npu"


def synchronizer(device: str) -> Callable[[], object]:
    if device == "cpu":
        return lambda: None
    module = getattr(torch, torch.device(device).type)
    return (lambda: module.synchronize(device)) if ":" in device else module.synchronize


def count_syncs(call: Callable[[], object]) -> int:
    from safeops import testing

    device = testing.simulate("npu")
    before = device.syncs
    call()
    return device.syncs - before


def count_selected(call: Callable[[], object]) -> int:
    """Calls of ops with a `BackendSelect` kernel. Those that safeops adds to stock's count are the guarded calls."""
    with Counter() as counter:
        call()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return sum(count for name, count in counter.calls.items() if has_kernel(name, "BackendSelect"))


def training(optimizer: torch.optim.Optimizer, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step
