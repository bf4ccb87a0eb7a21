"""The code that runs in doctor's children. It reports each step before taking it, as any may be its last.

It must run on Python 3.7, with only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from typing import Callable

Report = Callable[..., None]


@contextlib.contextmanager
def _step(report: Report, name: str) -> Iterator[None]:
    report(step=name)
    try:
        yield
    except Exception as error:
        report(failed=name, message=f"{type(error).__name__}: {error}")


def locate(report: Report, *names: str) -> None:
    """Where each package is. A bare folder of that name, left by an uninstall, is no package."""
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and spec.has_location:
            report(**{name: os.path.dirname(spec.origin)})


def framework(report: Report, name: str) -> None:
    with _step(report, "import"):
        module = importlib.import_module(name)
        report(version=module.__version__)
        {"torch": _torch, "mindspore": _mindspore, "paddle": _paddle}[name](report)
    report(step=None)


def _torch(report: Report) -> None:
    import torch

    report(cuda=torch.version.cuda)
    with _step(report, "numpy"):
        (torch.from_numpy(importlib.import_module("numpy").ones(2)) + 1).numpy()
    if torch.version.cuda:
        # The public functions are silent without a GPU, or raise instead of naming the two versions.
        # torch 2.14 has these; a release without them is only compared less.
        with contextlib.suppress(AttributeError):
            report(architectures=(torch._C._cuda_getArchFlags() or "").split())
        with _step(report, "cudnn"), contextlib.suppress(AttributeError):
            report(cudnn=".".join(map(str, torch._C._cudnn.getCompileVersion())), cudnn_file=_loaded_cudnn())
            torch._C._cudnn.getRuntimeVersion()
        with _step(report, "device"):
            if torch.cuda.is_available():
                (torch.ones(2, device="cuda") + 1).cpu()
    if importlib.util.find_spec("torch_npu"):
        with _step(report, "torch_npu"):
            importlib.import_module("torch_npu")
            with _step(report, "device"):
                if torch.npu.is_available():
                    (torch.ones(2).npu() + 1).cpu()
    if importlib.util.find_spec("torchvision"):
        with _step(report, "torchvision"):
            importlib.import_module("torchvision").ops.nms(torch.ones(1, 4), torch.ones(1), 0.5)


def _mindspore(report: Report) -> None:
    import mindspore

    # A MindSpore process has one device, which is the accelerator if there is one.
    with _step(report, "numpy" if mindspore.get_context("device_target") == "CPU" else "device"):
        (mindspore.Tensor(importlib.import_module("numpy").ones(2, "float32")) + 1).asnumpy()


def _paddle(report: Report) -> None:
    import paddle

    ones = importlib.import_module("numpy").ones(2, "float32")
    if paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm():
        bundled = getattr(paddle.version, "with_pip_cuda_libraries", "OFF") == "ON"
        folder = os.environ.get("FLAGS_cudnn_dir")  # noqa: SIM112
        with contextlib.suppress(ValueError):  # old releases do not export the flag
            folder = paddle.get_flags("FLAGS_cudnn_dir")["FLAGS_cudnn_dir"]
        report(
            cuda=str(paddle.version.cuda()),
            cudnn=str(paddle.version.cudnn()),
            cudnn_bundled=bundled,
            cudnn_folder=folder,
            architectures=[f"sm_{number}" for number in getattr(paddle.version, "compiled_cuda_archs", ())],
        )
    with _step(report, "numpy"):
        paddle.to_tensor(ones, place=paddle.CPUPlace()).numpy()
    with _step(report, "device"):
        (paddle.to_tensor(ones) + 1).numpy()


def _loaded_cudnn() -> str | None:
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        match = re.search(r" (/.*/libcudnn(?:-\w+)?\.so[.\d]*)$", maps.read(), re.MULTILINE)
        return match[1] if match else None
    return None


def imports(report: Report, *names: str) -> None:
    for name in names:
        importlib.import_module(name)


def cudnn(report: Report, path: str) -> None:
    with _step(report, "load"):
        library = ctypes.CDLL(path)
        report(version=library.cudnnGetVersion())
        if hasattr(library, "cudnnGetCudartVersion"):
            report(cuda=library.cudnnGetCudartVersion())


def runtime(report: Report, path: str) -> None:
    with _step(report, "load"):
        number = ctypes.c_int()
        ctypes.CDLL(path).cudaRuntimeGetVersion(ctypes.byref(number))
        report(cuda=number.value)


def driver(report: Report) -> None:
    """Ask the driver's library. It knows of compatibility packages, and of GPUs that nvidia-smi does not."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return
    number, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(number))
    report(cuda=number.value)
    status = library.cuInit(0)
    report(status=status)
    if status == 0 and library.cuDeviceGetCount(ctypes.byref(number)) == 0:
        capabilities = []
        for device in range(number.value):
            library.cuDeviceGetAttribute(ctypes.byref(major), 75, device)  # COMPUTE_CAPABILITY_MAJOR
            library.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)
            capabilities.append((major.value, minor.value))
        report(capabilities=capabilities)
