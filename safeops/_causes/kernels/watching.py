"""Debug mode: wait for the device on both sides of a call, so that a fault is pinned on the op that caused it."""

from __future__ import annotations

import re
from typing import Any, Callable, NamedTuple

from safeops._core import containers
from safeops._core.backend import Backend
from safeops._core.checks.guards import Guard, Launch
from safeops._core.checks.rules import KINDS
from safeops._core.errors import DeviceFaultError, is_out_of_memory
from safeops._core.evidence import events
from safeops._core.runtime import location, nesting
from safeops._core.runtime.location import Line
from safeops._core.runtime.state import state

_DEVICE_ERROR = re.compile(
    r"(CUDA|HIP|cuDNN|XPU|NPU|ACL)\W+(error|stream|function)|aclnn\w+ failed|Sync\w* ?stream", re.I
)


class _Watched(NamedTuple):
    backend: Backend
    guard: Guard
    device: str
    origin: str | None  # as `Backend.backward_origin` gives it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Reference(NamedTuple):
    """The call on copies of its arguments, and what the CPU made of it."""

    inputs: list[Any]
    indices: list[Any]
    results: list[Any]


def settle(backend: Backend, op: str, device: str) -> None:
    """Wait for earlier work. This comes before the checks, which would meet its fault in their own reads."""
    line = location.locate().user
    try:
        backend.synchronize(device)
    except Exception as error:
        if _is_fault(backend, device, error, trust_text=True):
            raise _already_faulted(op, device, line, error) from error
        raise
    state.last_sound[device] = (op, line)


def watch(
    backend: Backend,
    guard: Guard,
    device: str,
    origin: str | None,
    launch: Launch,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    run: Callable[[], Any],
) -> Any:
    """Make a checked call, wait for it and compare its result. `run` is `launch` on the arguments, or its rewrite."""
    from safeops._causes.kernels import agreement  # it imports NumPy, which other modes may never need

    call, arguments = _Watched(backend, guard, device, origin, args, kwargs), (args, kwargs)
    # First, because a faulted device has nothing left to copy, and an in-place op changes its input.
    reference = _on_cpu(call, launch) if agreement.is_repeatable(guard) else None
    try:
        result = run()
        with nesting.unguarded():
            backend.synchronize(device)
            tensors = _results(backend, result, arguments)
            wanted = reference is not None or agreement.draws_categories(guard)
            found = [backend.to_numpy(tensor) for tensor in tensors] if wanted else []
    except Exception as error:
        # A vendor's library words a wrong shape as it does a fault, so the CPU must have accepted the call.
        if _is_fault(backend, device, error, trust_text=reference is not None):
            raise _failed(call, f"The device reported: {_first_line(error)}") from error
        raise
    problem = None
    if reference is not None:
        dtypes = [str(tensor.dtype) for tensor in _tensors(backend, (arguments, result)) if backend.is_floating(tensor)]
        problem = agreement.disagreement(guard, dtypes, reference.inputs, reference.indices, found, reference.results)
    elif found:
        problem = agreement.impossible_draw(found[0], _tensors(backend, arguments)[0].shape[-1])
    if problem is not None:
        raise _failed(call, f"Its result is wrong: {problem}.")
    return result


def _tensors(backend: Backend, value: Any) -> list[Any]:
    return [leaf for _, leaf in containers.leaves(value) if backend.is_tensor(leaf)]


def _results(backend: Backend, result: Any, arguments: Any) -> list[Any]:
    """What an op returned or, if that is nothing, what it wrote to."""
    tensors = _tensors(backend, result) or _tensors(backend, arguments)[:1]
    return tensors if all(map(backend.has_values, tensors)) else []


def _on_cpu(call: _Watched, launch: Launch) -> _Reference | None:
    """None if the CPU cannot make the call. The copies have no history, so the program's graph gains nothing."""
    import numpy as np

    backend, arguments = call.backend, (call.args, call.kwargs)
    tensors = _tensors(backend, arguments)
    if not all(map(backend.has_values, tensors)):
        return None
    arrays: dict[int, Any] = {}
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if backend.is_tensor(value) and id(value) not in copies:
            array = backend.to_numpy(value)
            # Few CPU kernels take half precision.
            arrays[id(value)] = array = array.astype(np.float32 if array.dtype == np.float16 else array.dtype, "C")
            copies[id(value)] = backend.from_numpy(array.copy(), value)
        return copies.get(id(value), value)

    try:
        with nesting.unguarded():
            args, kwargs = containers.mapped(copied, arguments)
            indices = _indices(call)
            if indices is None or any(id(tensor) not in copies for tensor in tensors):
                return None
            result = backend.on_host(call.guard, launch, args, kwargs)
            results = [backend.to_numpy(tensor) for tensor in _results(backend, result, (args, kwargs))]
    except Exception:  # the CPU lacks the kernel, the copies do not fit, or the device will refuse the call too
        return None
    return _Reference([arrays.get(id(leaf), leaf) for _, leaf in containers.leaves(arguments)], indices, results)


def _indices(call: _Watched) -> list[Any] | None:
    """The positions that the call addresses. None if one is bad, as a gradient's can be: the CPU must not see it."""
    bounds = call.guard.bounds(call.backend, call.args, call.kwargs)
    indices = []
    for bound in bounds:
        if KINDS[bound.rule.kind].is_index:
            values = bound.rule.tested(call.backend.to_numpy(bound.values)).astype("int64")
            if bound.rule.offenders(values).any():
                return None
            indices.append(values + (values < 0) * -bound.rule.low)
    return indices


def _is_fault(backend: Backend, device: str, error: Exception, trust_text: bool) -> bool:
    if is_out_of_memory(error):
        return False
    try:
        backend.synchronize(device)
    except Exception:  # a fault lasts, and a refused call leaves the device usable
        return True
    return trust_text and not backend.is_missing_kernel(error) and _DEVICE_ERROR.search(str(error)) is not None


def _first_line(error: Exception) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def _failed(call: _Watched, evidence: str) -> DeviceFaultError:
    op, place = call.guard.op, location.locate()
    during = "" if call.origin is None else f", in the gradient of {call.origin or 'another op'}"
    through = f" (called from {place.library})" if place.library else ""
    setting = f"SAFEOPS_FALLBACK={op}"
    return _recorded(
        op,
        place.user,
        setting,
        f"{op}: this op failed on valid input; set {setting} to run it on the host\n"
        f"  at {place.user}{through}{during}, on {call.device}\n  {evidence}",
    )


def _already_faulted(op: str, device: str, line: Line, error: Exception) -> DeviceFaultError:
    earlier = state.last_sound.get(device)
    start = f"{earlier[1]} ({earlier[0]})" if earlier else "the start of the program"
    blocking = {"cuda": "CUDA_LAUNCH_BLOCKING=1", "npu": "ASCEND_LAUNCH_BLOCKING=1"}.get(device, "blocking launches")
    return _recorded(
        op,
        line,
        "SAFEOPS_MODE=debug",
        f"the device had already faulted, between {start} and {line} ({op}, which has not run)\n"
        f"  on {device}, which reported: {_first_line(error)}\n"
        f"  The cause is an op in between that safeops does not guard. To stop at it, run with {blocking}.",
    )


def _recorded(op: str, line: Line, setting: str, message: str) -> DeviceFaultError:
    events.record("fault", op, line, lambda: message, setting=setting)
    return DeviceFaultError(message)
