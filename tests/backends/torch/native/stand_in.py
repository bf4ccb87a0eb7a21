"""The stand-in driver, behind which the real gate and the real kernel source run on the simulated device."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch

import safeops
from safeops._backends.torch.native import cache, cuda
from safeops._backends.torch.native.records import RECORDS
from safeops._core.runtime import sync_points
from safeops._core.runtime.state import state
from tests.backends.torch import graphs

HERE = Path(__file__).parent
GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # CUDA's modes of capture
_other_devices = {}
_WAIT = ctypes.CFUNCTYPE(ctypes.c_int)
_CAPTURE = ctypes.CFUNCTYPE(None, ctypes.c_long)


class Panel(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("launches", "refusals", "spoil")),
        ("on_wait", _WAIT),
        ("on_capture", _CAPTURE),
    )


def build():
    sources = (HERE / "driver.cpp", HERE / "blocks.h", cache.SOURCES / "check.cu")
    key = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    library = Path(os.environ["XDG_CACHE_HOME"], f"stand-in-driver-{key}.so")
    if not library.exists():
        header = next((Path(torch.__file__).parent.parent / "nvidia").rglob("cuda.h"))
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = f"{library}.{os.getpid()}"
        # Fortified jumps refuse to change stacks.
        options = [
            "-std=c++17",
            "-O2",
            "-U_FORTIFY_SOURCE",
            "-shared",
            "-fPIC",
            f"-I{header.parent}",
            f"-I{cache.SOURCES}",
        ]
        subprocess.run(["c++", *options, sources[0], "-o", draft], check=True)
        os.replace(draft, library)
    return str(library)


@contextlib.contextmanager
def without_kernel():
    """Meanwhile the simulated device is an Ascend again. Enable safeops inside the block."""
    before = RECORDS.vendors, RECORDS._devices
    RECORDS.vendors, RECORDS._devices = {}, _other_devices
    try:
        if not _other_devices:  # its trial waits for the device, which a test that counts syncs must not see
            with safeops.guard():
                assert RECORDS.address("npu:0")
            safeops.disable()
        yield
    finally:
        safeops.disable()
        with contextlib.suppress(RuntimeError):  # the test may have killed its device
            sync_points.take(list(state.busy))
        RECORDS.vendors, RECORDS._devices = before


def bind_context(driver):
    """As torch does on a thread that uses the first GPU."""
    context = ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxSetCurrent(context)


@functools.cache
def attach():
    """Make the simulated device a GPU for the native checks. Returns the driver, with its `panel`."""
    path, simulator = build(), safeops.testing.simulate()
    driver = ctypes.CDLL(path)
    driver.has_work.restype = ctypes.c_bool
    driver.panel = Panel.in_dll(driver, "panel")
    bind_context(driver)
    sync, capturing = simulator._sync, simulator._capturing

    def on_wait():
        try:
            sync()
        except RuntimeError:
            return 1
        return 0

    def sync_both():
        sync()
        driver.finish()

    @contextlib.contextmanager
    def capturing_both():
        with capturing():
            driver.begin_capture(GLOBAL)
            try:
                yield
            finally:
                driver.end_capture()

    driver.panel.on_wait = _WAIT(on_wait)
    driver.panel.on_capture = _CAPTURE(lambda number: graphs.add_node(functools.partial(driver.run_captured, number)))
    simulator._sync, simulator._capturing = sync_both, capturing_both
    RECORDS.vendors["npu"] = cuda.Vendor(path, path)
    return driver
