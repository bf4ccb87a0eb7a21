"""The ways to run a workload. Each needs a process of its own, since safeops never removes its kernels."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.workloads import Case

# Those that begin with `import safeops.auto`, and their settings.
SETTINGS = {
    "safeops": {},
    "off": {"SAFEOPS_MODE": "off"},
    "defer": {"SAFEOPS_MODE": "defer"},
    "skip": {"SAFEOPS_MODE": "skip"},
    "rewrite": {},
    "fallback": {"SAFEOPS_FALLBACK": "index_put,index,gather,embedding,nms"},
}
_REWRITE = 'summary = "Benchmark"\nframework = "torch"\nops = ["index_put"]\ndevices = ["{}"]\nremedy = "rewrite"\n'


@contextlib.contextmanager
def in_force(variant: str, framework: str, device: str) -> Iterator[None]:
    """Set this process up as `variant`, and afterwards make sure that what ran is what the name says."""
    with contextlib.ExitStack() as stack:
        if variant == "rewrite":
            patch = Path(stack.enter_context(tempfile.TemporaryDirectory()), "benchmark.toml")
            patch.write_text(_REWRITE.format(device.partition(":")[0]))
            os.environ["SAFEOPS_PATCHES"] = str(patch)
        if variant in SETTINGS:
            os.environ.update(SETTINGS[variant])
            importlib.import_module("safeops.auto")
        if variant == "dispatch mode":
            stack.enter_context(importlib.import_module("benchmarks.workloads.torch.modes").Checker())
        yield
    _verify(variant, framework)


def _verify(variant: str, framework: str) -> None:
    status = getattr(getattr(sys.modules.get("safeops._core.runtime.state"), "state", None), "status", {})
    guards = {op: problem for (owner, op), problem in status.items() if owner == framework}
    if bool(guards) != (variant in SETTINGS and variant != "off") or any(guards.values()):
        raise RuntimeError(f"{variant} ran with the wrong guards: {guards}")
    kinds = {event.kind for event in sys.modules["safeops"].events()} if guards else set()
    if kinds & {"fault", "skip"} or (variant in ("rewrite", "fallback") and variant not in kinds):
        raise RuntimeError(f"{variant} ran with the wrong events: {kinds}")


def call_of(variant: str, case: Case) -> Callable[[], object]:
    if variant != "assert":
        return case.call
    check, call = case.check, case.call
    assert check is not None, f"{case.name} has no assert"

    def checked() -> object:
        assert check()
        return call()

    return checked
