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

# Each names its path, since the default depends on whether the native one happens to be built.
_PORTABLE, _NATIVE = {"SAFEOPS_NATIVE": "off"}, {"SAFEOPS_NATIVE": "on"}
# Those that begin with `import safeops.auto`, and their settings.
SETTINGS = {
    "portable": _PORTABLE,
    "portable async": {**_PORTABLE, "SAFEOPS_MODE": "async"},
    "portable defer": {**_PORTABLE, "SAFEOPS_MODE": "defer"},
    "portable skip": {**_PORTABLE, "SAFEOPS_MODE": "skip"},
    "native": _NATIVE,
    "native async": {**_NATIVE, "SAFEOPS_MODE": "async"},
    "native defer": {**_NATIVE, "SAFEOPS_MODE": "defer"},
    "native skip": {**_NATIVE, "SAFEOPS_MODE": "skip"},
    "trace": {**_PORTABLE, "SAFEOPS_TRACE": "nan"},
    "off": {"SAFEOPS_MODE": "off"},
    "rewrite": _PORTABLE,
    "fallback": {**_PORTABLE, "SAFEOPS_FALLBACK": "index_put,index,gather,embedding,nms"},
}
CACHES = "BENCHMARK_CACHES"
"""A variable that names a folder for the compiler's caches, if they must outlast one comparison."""
NATIVE_STATUS = "native checks"
_REWRITE = 'summary = "Benchmark"\nframework = "torch"\nops = ["index_put"]\ndevices = ["{}"]\nremedy = "rewrite"\n'


def in_each_mode(path: str) -> list[str]:
    """The variants for `raise`, `async`, `defer` and `skip`."""
    return [path, f"{path} async", f"{path} defer", f"{path} skip"]


def before_framework(variant: str) -> None:
    """Set what a framework reads as it starts."""
    if variant == "blocking":
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    # With one cache, a variant could run the graph that another had compiled.
    name = f"inductor-{'stock' if variant == 'control' and CACHES in os.environ else variant.replace(' ', '-')}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(os.path.join(os.environ.get(CACHES, ""), name))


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
        if variant == "detect anomaly":
            stack.enter_context(importlib.import_module("torch").autograd.set_detect_anomaly(True))
        yield
    verify(variant, framework)


def verify(variant: str, framework: str) -> None:
    status = getattr(getattr(sys.modules.get("safeops._core.runtime.state"), "state", None), "status", {})
    guards = {op: problem for (owner, op), problem in status.items() if owner == framework}
    why_portable = guards.pop(NATIVE_STATUS, "safeops reports no native path")
    if bool(guards) != (variant in SETTINGS and variant != "off") or any(guards.values()):
        raise RuntimeError(f"{variant} ran with the wrong guards: {guards}")
    if variant.startswith("native") and why_portable is not None:
        raise RuntimeError(f"{variant} ran on the portable path ({why_portable}); --portable-only leaves it out")
    if not variant.startswith("native") and why_portable is None:
        raise RuntimeError(f"{variant} ran on the native path")
    if variant == "trace" and not importlib.import_module("safeops._backends.torch.internals").dispatch_modes():
        raise RuntimeError("trace ran with no tracer")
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
