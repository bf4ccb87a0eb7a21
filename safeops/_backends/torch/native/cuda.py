"""Load the kernel on a GPU, with the NVRTC that torch ships and with the driver. No CUDA toolkit is needed."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from safeops._backends.torch.native.library import GateLibrary, NativeError

ENTRY_POINTS = (
    "cuLaunchKernel",
    "cuStreamSynchronize",
    "cuStreamIsCapturing",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuThreadExchangeStreamCaptureMode",
    "cuEventCreate",
    "cuEventRecord",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuStreamWaitEvent",
    "cuMemAlloc_v2",
    "cuMemHostAlloc",
    "cuMemsetD32Async",
)
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class Vendor(NamedTuple):
    """The libraries behind a type of device."""

    driver: str
    streams: str  # it has `aoti_torch_get_current_cuda_stream`


NVIDIA = Vendor("libcuda.so.1", str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))


def _call(library: ctypes.CDLL, name: str, *arguments: Any) -> None:
    code = getattr(library, name)(*arguments)
    if code:
        raise NativeError(f"{name} failed with error {code}")


@functools.cache
def machine_code(major: int, minor: int) -> bytes:
    """Not PTX, which would not load if NVRTC were newer than the driver."""
    nvrtc = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")
    program, size = c_void_p(), c_size_t()
    source = Path(__file__).with_name("check.cu")
    _call(nvrtc, "nvrtcCreateProgram", byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    try:
        options = (ctypes.c_char_p * 1)(f"--gpu-architecture=sm_{major}{minor}".encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            _call(nvrtc, "nvrtcGetProgramLogSize", program, byref(size))
            log = ctypes.create_string_buffer(size.value)
            _call(nvrtc, "nvrtcGetProgramLog", program, log)
            raise NativeError(f"NVRTC cannot compile the kernel for sm_{major}{minor}: {log.value.strip()[:200]!r}")
        _call(nvrtc, "nvrtcGetCUBINSize", program, byref(size))
        image = ctypes.create_string_buffer(size.value)
        _call(nvrtc, "nvrtcGetCUBIN", program, image)
        return image.raw
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def load(library: GateLibrary, vendor: Vendor, index: int) -> int:
    """The address of the library's `Gpu` for a GPU that torch has started, once its kernel has proved itself."""
    try:
        driver, streams = ctypes.CDLL(vendor.driver), ctypes.CDLL(vendor.streams)
        entries = [*(driver[name] for name in ENTRY_POINTS), streams.aoti_torch_get_current_cuda_stream]
        context, kernel = _load_kernel(driver, index)
    except (OSError, AttributeError) as error:
        raise NativeError(f"a CUDA library does not load ({error})") from None
    table = (c_void_p * len(entries))(*(ctypes.cast(entry, c_void_p) for entry in entries))
    return library.tried(library.new_gpu, "the kernel", table, index, context, kernel)


def _load_kernel(driver: ctypes.CDLL, index: int) -> tuple[c_void_p, c_void_p]:
    device, capability = c_int(), (c_int(), c_int())
    before, context, module, kernel = c_void_p(), c_void_p(), c_void_p(), c_void_p()
    _call(driver, "cuDeviceGet", byref(device), index)
    for number, attribute in zip(capability, _CAPABILITY):
        _call(driver, "cuDeviceGetAttribute", byref(number), attribute, device)
    image = machine_code(*(number.value for number in capability))
    _call(driver, "cuCtxGetCurrent", byref(before))
    _call(driver, "cuDevicePrimaryCtxRetain", byref(context), device)
    _call(driver, "cuCtxSetCurrent", context)
    mode = c_int(_RELAXED)  # another thread may be capturing
    _call(driver, "cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        _call(driver, "cuModuleLoadData", byref(module), image)
        _call(driver, "cuModuleGetFunction", byref(kernel), module, b"check")
    finally:
        driver.cuThreadExchangeStreamCaptureMode(byref(mode))
        driver.cuCtxSetCurrent(before)  # the current context, or the lack of one, is also torch's current device
    return context, kernel
