"""The frameworks' monkeypatches. Each is installed when the user imports its framework, never before.

Patches are installed once and stay. `disable` only turns them into pass-throughs: removing a kernel while
another thread runs it crashes, and unwrapping a function would drop any other library's wrapper around it.

A backend is a package with:
- `install()`, which patches the framework, making each patch inside `attempt`;
- `adapter.BACKEND`, its `Backend`;
- `bindings.OPS`, the names of the ops that it has kernels for;
- optionally `prepare(policy)`, for what only some settings need.
"""

from __future__ import annotations

import importlib
import sys
import threading
from types import ModuleType
from typing import Callable, NamedTuple

from safeops._core.backend import Backend, NumpyBackend
from safeops._core.catalog import FRAMEWORKS, OPS
from safeops._core.errors import ConfigError
from safeops._core.evidence import console
from safeops._core.policy.policy import Policy
from safeops._core.runtime.installation import attempt, warn
from safeops._core.runtime.state import state


class _Extension(NamedTuple):
    """A library that adds ops to a framework."""

    framework: str
    patcher: str  # the module here that has its `install()`
    ops: tuple[str, ...]


EXTENSIONS = {
    "torchvision": _Extension(
        "torch", "torch.bindings.vision", ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "nms", "batched_nms")
    )
}

_UNGUARDED = {"jax": ("JAX", "jax.experimental.checkify"), "tensorflow": ("TensorFlow", "tf.debugging")}

_NUMPY = NumpyBackend()
_adapters: dict[str, Backend] = {}
_packages: dict[str, ModuleType] = {}
_policies: list[Policy] = []
_waiting: dict[str, list[Callable[[], None]]] = {}
_lock = threading.RLock()
_watching = False


def activate(policy: Policy) -> None:
    """Patch the frameworks that are imported, watch for the others, and get them ready for `policy`."""
    global _watching
    with _lock:
        if not _watching:
            import wrapt  # slow to import, and `off` never needs it

            _watching = True
            # All at once: a hook added while its module is half imported would fire too early.
            for name in (*FRAMEWORKS, *EXTENSIONS):
                wrapt.register_post_import_hook(_on_import, name)
            for name in _UNGUARDED:
                wrapt.register_post_import_hook(_on_unguarded_import, name)
        for package in _packages.values():
            _prepare(package, policy)
        if all(known.lasting_settings != policy.lasting_settings for known in _policies):
            _policies.append(policy.lasting())


def _prepare(package: ModuleType, policy: Policy) -> None:
    if hasattr(package, "prepare"):
        package.prepare(policy)


def _on_import(module: ModuleType) -> None:
    name = module.__name__
    framework, patcher, ops = EXTENSIONS.get(name, (name, name, OPS))
    with _lock, attempt(framework, ops, whole=True):
        package = importlib.import_module(f"{__name__}.{patcher}")
        package.install()
        if patcher == framework:
            state.backends.append(_adapter(framework))
            _packages[framework] = package
        for policy in _policies:
            try:
                _prepare(_packages[framework], policy)
            except ConfigError as error:
                warn(str(error))
        for callback in _waiting.pop(framework, ()):
            callback()


def _on_unguarded_import(module: ModuleType) -> None:
    if sys.modules.keys().isdisjoint(FRAMEWORKS):
        name, checks = _UNGUARDED[module.__name__]
        console.notice(name, f"safeops guards PyTorch, MindSpore and Paddle, but not {name}. For that, use {checks}.")


def _adapter(framework: str) -> Backend:
    if framework not in _adapters:
        _adapters[framework] = importlib.import_module(f"{__name__}.{framework}.adapter").BACKEND
    return _adapters[framework]


def when_installed(framework: str, callback: Callable[[], None]) -> None:
    """Call it now if the framework is patched, and otherwise as soon as it is."""
    with _lock:
        if framework not in _packages:
            _waiting.setdefault(framework, []).append(callback)
            return
    callback()


def loaded() -> list[Backend]:
    """Those of the frameworks that are imported, whether or not safeops is on."""
    return [_adapter(name) for name in FRAMEWORKS if hasattr(sys.modules.get(name), "Tensor")]


def inner_layer(layer: object) -> object | None:
    return next((inner for adapter in loaded() if (inner := adapter.inner_layer(layer)) is not None), None)


def backend_of(value: object) -> Backend | None:
    """The backend whose tensor `value` is, NumPy's for an array, or None. It imports and patches no framework."""
    for framework in FRAMEWORKS:
        tensor = getattr(sys.modules.get(framework), "Tensor", None)
        if tensor is not None and _adapter(framework).is_tensor(value):
            return _adapter(framework)
    return _NUMPY if "numpy" in sys.modules and _NUMPY.is_tensor(value) else None
