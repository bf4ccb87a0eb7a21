"""Captured graphs. Our CUDA kernel is captured with the work, and each replay leaves its faults for a sync point.

Another device's graphs carry no checks. They are watched so that nothing waits during a capture, and the log says so.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.native.records import RECORDS
from safeops._core import catalog, patching
from safeops._core.evidence import console
from safeops._core.identity import ByIdentity
from safeops._core.runtime import scopes, sync_points
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.ledger import Ledger
from safeops._core.runtime.modes import MODES
from safeops._core.runtime.signals import CAPTURES, signals
from safeops._core.runtime.state import innermost, state

_Original = Callable[..., Any]
_devices: ByIdentity[Any, str | None] = ByIdentity()
"""For each graph that safeops saw captured: its device, if it carries checks."""
_policies: ByIdentity[Any, object] = ByIdentity()  # they keep its sites
_never_replayed: ByIdentity[Any, str] = ByIdentity()
"""The device of each that carries checks, and may be launched by other means."""
_open: ByIdentity[Any, None] = ByIdentity()  # those that are being captured


def _begin(kind: str, original: _Original, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    scope, device = state.current(), f"{kind}:{getattr(torch, kind).current_device()}"
    _devices.pop(graph, None)
    if scope is not None and scope.policy.mode.guards:
        wanted = scope.policy.settings.native != "off" and not scope.policy.disables([catalog.COMPILED])
        _devices[graph] = device if wanted and RECORDS.begin_capture(device) else None
        if _devices[graph]:
            scopes.expect_late_faults()
    signals[CAPTURES] += graph not in _open
    _open[graph] = None
    try:
        return original(graph, *args, **kwargs)
    except BaseException:
        _close(graph)
        raise


def _close(graph: Any) -> None:
    if graph in _open:
        del _open[graph]
        signals[CAPTURES] -= 1
        if device := _devices.get(graph):
            _policies[graph] = state.scope_policies()
            _never_replayed[graph], state.adopt_launches = device, _adopt_launches
            RECORDS.end_capture(device)


def _end(original: _Original, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(graph, *args, **kwargs)
    finally:
        _close(graph)


def _replay(original: _Original, graph: Any, /) -> Any:
    device = _devices.get(graph)
    if device is None or not BACKEND.may_sync(catalog.device_type(device)):  # within a capture, it becomes a part
        if graph not in _devices:
            _say_unchecked()
        return original(graph)
    scopes.expect_late_faults()
    _never_replayed.pop(graph, None)
    with RECORDS.replaying(device, _ledger(device)):
        return original(graph)


def _adopt_launches(may_wait: bool) -> None:
    """A server may launch a graph through the driver, as SGLang does. Whoever reads the device next gets its fault.

    Only a graph that `replay` has never launched is waited for. Any other's fault is found once it has arrived.
    """
    suspected = {_never_replayed.get(graph) for graph in _never_replayed} if may_wait else ()
    for device in RECORDS.gpus():
        is_wanted = RECORDS.replayer(device) is None and (device in suspected or RECORDS.graphs_show_fault(device))
        if is_wanted and BACKEND.may_sync(catalog.device_type(device)):
            with RECORDS.replaying(device, sync_points.ledger_in(state.ledger_groups[MODES["async"]], state.caller())):
                pass  # the launch has already happened


def _say_unchecked() -> None:
    scope = state.current()
    if scope is not None and scope.checks and not scope.policy.disables([catalog.COMPILED]):
        text = "safeops: a graph that was captured while it was off runs unchecked. Enable it before the capture."
        console.notice("captured early", text)


def _ledger(device: str) -> Ledger:
    """The replacements are part of the graph, so even with safeops off, its fault must raise, as in `async`."""
    in_backward = BACKEND.in_backward()
    if in_backward and (forward := RECORDS.replayer(device)) is not None:
        return forward
    scope = (innermost.get() or state.backward if in_backward else None) or state.current()
    group = scope.group if scope is not None and scope.checks and scope.policy.mode.guards else None
    steps = state.training["torch"]
    if group is None or (group.mode.votes and (steps.why_no_vote() or not steps.step_follows(()))):
        group = state.ledger_groups[MODES["async"]]
    return sync_points.ledger_in(group, state.caller())


def watch(module: Any, kind: str) -> None:
    """Wrap the graphs of a type of device, if it has any."""
    graph = getattr(module, f"{kind.upper()}Graph", None)
    if graph is not None:
        patching.wrap(graph, "capture_begin", functools.partial(_begin, kind))
        patching.wrap(graph, "capture_end", _end)
        patching.wrap(graph, "replay", _replay)


def _new_device(register: _Original, kind: str, module: Any) -> None:
    register(kind, module)
    with attempt("torch", [catalog.COMPILED]):
        watch(module, kind)


def install() -> None:
    for kind in ("cuda", "xpu", internals.added_device_type()):
        watch(vars(torch).get(kind), kind)
    if hasattr(torch, internals.ON_NEW_DEVICE):
        patching.wrap(torch, internals.ON_NEW_DEVICE, _new_device)
